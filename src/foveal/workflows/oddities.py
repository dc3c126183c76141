"""What an audit finds from the images alone: near copies, outliers, and the sets that must be left out together."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.base.folders import natural_key
from foveal.base.grouping import grouped
from foveal.datasets.dataset import LabelledImage
from foveal.metrics.suspects import Reason, Suspect
from foveal.workflows.audit_page import Flagged
from foveal.workflows.embeddings import Features
from foveal.workflows.selection import LARGEST_SET_OF_COPIES, Embeddings

_STRETCHES = 3
_LONGEST_STRETCH = 100
_SAME_PICTURE = 0.99
"""Images whose embeddings have this cosine stay together, even where their clip is cut."""
_CONFLICT, _LEAK, _PLAIN = 0.5, 0.4, 0.2
"""The scores of copies. Of two that differ in their class, the wrong one has a row of its own too."""
_NEIGHBOURS = 5
_FEWEST_FOR_OUTLIERS = 20
_OUTLIER_DEVIATIONS = 3.5
"""An outlier is this many robust standard deviations further from its neighbours than a typical image is."""
_MOST_OUTLIER_SCORE = 0.5


def held_out_together(images: Sequence[LabelledImage], embeddings: Embeddings) -> list[int]:
    """For each image, a number that it shares with those that its judge must not learn from: its near copies.

    A clip that is much of train, or of a class there, is cut into stretches. Its judge would have too little left.
    """
    units = embeddings.groups.copy()
    totals = Counter(image.label for image in images if image.split == "train")
    for group in grouped(range(len(images)), units.tolist().__getitem__).values():
        frames = sorted(
            (at for at in group if images[at].split == "train"), key=lambda at: natural_key(images[at].name)
        )
        if len(frames) <= LARGEST_SET_OF_COPIES:
            continue
        for label, own in grouped(frames, lambda at: images[at].label).items():
            count = math.ceil(len(own) / min(_LONGEST_STRETCH, math.ceil(totals[label] / _STRETCHES)))
            for stretch in np.array_split(own, count):
                units[stretch] = -1 - stretch[0]  # which is no group's number
        by_name, vectors = units[frames], embeddings.vectors[frames]
        for at in group:  # a copy joins the first of its kind, and a val frame the nearest in train
            cosines = vectors @ embeddings.vectors[at]
            units[at] = by_name[cosines.clip(max=_SAME_PICTURE).argmax()]
    return units.tolist()


def near_copies(images: Sequence[LabelledImage], embeddings: Embeddings) -> Iterator[Flagged]:
    """Each image that has an earlier copy, where train comes before val. Of a set of copies, one is not listed."""
    ranks = np.argsort(sorted(range(len(images)), key=lambda at: (images[at].split, images[at].name)))
    _, labels = np.unique([image.label or "" for image in images], return_inverse=True)
    is_val = np.array([image.split == "val" for image in images])
    for at in np.flatnonzero(np.bincount(embeddings.groups)[embeddings.groups] > 1).tolist():
        copies = embeddings.copies_of(at)
        if len(earlier := copies[ranks[copies] < ranks[at]]):
            harms = np.select(
                [labels[earlier] != labels[at], is_val[earlier] != is_val[at]], [_CONFLICT, _LEAK], _PLAIN
            )
            scores = harms * (embeddings.vectors[earlier] @ embeddings.vectors[at]).clip(0.1, 1)
            original = images[earlier[scores.argmax()]]
            suspect = Suspect(Reason.NEAR_COPY, float(scores.max()), images[at].label or "", str(original.files[0]))
            yield Flagged(images[at], suspect, original)


def outliers(images: Sequence[LabelledImage], features: Features) -> Iterator[Flagged]:
    if len(set(features.embeddings.groups)) < _FEWEST_FOR_OUTLIERS:
        return
    distances = features.distances_to_nearest(_NEIGHBOURS)
    median = np.median(distances)
    deviations = (distances - median) / max(1.4826 * np.median(np.abs(distances - median)), 1e-6)
    for at in np.flatnonzero(deviations > _OUTLIER_DEVIATIONS).tolist():
        score = _MOST_OUTLIER_SCORE * (1 - _OUTLIER_DEVIATIONS / 2 / deviations[at])
        yield Flagged(images[at], Suspect(Reason.OUTLIER, float(score), images[at].label or ""))
