"""Two opinions on the class of each labelled object, besides a detector's: that of its crop, and that of its company.

A detector says nothing of an object that it misses, and a classifier of crops tells like classes apart better.
"""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.base.errors import UsageError
from foveal.base.grouping import grouped
from foveal.base.reading import read_each
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage, shuffled
from foveal.labels import boxes
from foveal.recipe.ridge import held_out_probabilities
from foveal.tasks.classify.data import as_tensor
from foveal.workflows.config import MOST_IMAGES, EmbeddingSettings
from foveal.workflows.embeddings import Embedder

_CROP_SIZE = 70
_CONTEXT, _MARGIN = 1.3, 4
"""A crop has this many times the sides of its box, and this many pixels more all round."""
_COMPANY_SMOOTHING = 5.0
"""Each class is taken to have been seen this many more times beside a random object."""
_LONE_WEIGHT = 0.2
"""The classes' shares of the data count as much as this many neighbours in an image."""
_LEAST_CHANCE = 1e-6
_MOST_LEFT_OUT = 1500
"""Leaving crops out together is cubic in their number, so those of a crowded clip are left out in parts."""


def class_opinions(
    checked: CheckedSet,
    units: Sequence[int],
    settings: EmbeddingSettings,
    seconds: float | None,
    progress: Callable[[int], None],
) -> dict[LabelledImage, np.ndarray]:
    """For as many images as time and memory allow, log odds [objects, the data's classes] of all but their crowds."""
    deadline = time.monotonic() + (np.inf if seconds is None else seconds)
    embedder = Embedder(checked.images, settings, _CROP_SIZE)
    class_ids: dict[LabelledImage, np.ndarray] = {}
    rows: list[Tensor] = []
    images = shuffled(checked.images)
    for image, cut in zip(images, read_each(lambda each: _crops(each, embedder.size), images), strict=True):
        if isinstance(cut, UsageError):
            raise cut
        class_ids[image], crops = cut
        for start in range(0, len(crops), embedder.batch_size):
            rows += embedder.rows(crops[start : start + embedder.batch_size])
        progress(1)
        if len(rows) >= MOST_IMAGES or time.monotonic() > deadline:
            break

    sizes = [len(each) for each in class_ids.values()]
    is_train = torch.tensor(np.repeat([image.split == "train" for image in class_ids], sizes))
    if not is_train.any():
        return {}
    unit_of = dict(zip(checked.images, units, strict=True))
    own_units = [unit_of[image] for image in class_ids]
    one_hot = np.eye(len(checked.data.classes), dtype=np.float32)
    targets = [one_hot[each] for each in class_ids.values()]
    own_groups = torch.zeros(len(rows), dtype=torch.long)
    for members in grouped(range(len(rows)), np.repeat(own_units, sizes).tolist().__getitem__).values():
        for part in torch.tensor(members).split(_MOST_LEFT_OUT):
            own_groups[part] = part[0]
    chances = held_out_probabilities(torch.stack(rows), torch.tensor(np.vstack(targets)), False, own_groups, is_train)
    by_crop = np.split(chances.clip(min=_LEAST_CHANCE).log().numpy(), list(itertools.accumulate(sizes))[:-1])
    by_company = _company_odds(targets, [image.split == "train" for image in class_ids], own_units)
    return {image: one + other for image, one, other in zip(class_ids, by_crop, by_company, strict=True)}


def _crops(image: LabelledImage, size: int) -> tuple[np.ndarray, list[Tensor]]:
    picture, labels = image.read()
    objects = labels.objects.without_crowds()
    reaches = boxes.sides(objects.xyxy) * _CONTEXT / 2 + _MARGIN
    centres = boxes.centres(objects.xyxy).clip(0, picture.size)
    windows = boxes.clipped(np.hstack([centres - reaches, centres + reaches]), (0, 0, *picture.size))
    crops = (picture.resize((size, size), Image.Resampling.BICUBIC, tuple(each)) for each in windows.tolist())
    return objects.class_id, list(map(as_tensor, crops))


def _company_odds(targets: list[np.ndarray], is_train: list[bool], units: list[int]) -> list[np.ndarray]:
    """For each image's one-hot objects [N, C]: how much likelier the others' labels make each class, as a logarithm.

    How often two classes meet is counted in the training images, less those of the image's own unit.
    """

    def meetings(own: np.ndarray) -> np.ndarray:
        """[C, C] of how many objects of each class there are beside one of each class. An object counts once."""
        counts = own.sum(0)
        return (np.outer(counts, counts) - np.diag(counts)) / max(1, len(own) - 1)

    trained = list(itertools.compress(targets, is_train))
    shares = (totals := np.vstack(trained).sum(0) + 1) / totals.sum()
    met = sum(map(meetings, trained))
    odds = {}
    for members in grouped(range(len(targets)), units.__getitem__).values():
        table = met - sum(meetings(targets[at]) for at in members if is_train[at]) + _COMPANY_SMOOTHING * shares
        beside = table / table.sum(1, keepdims=True)
        for at in members:
            odds[at] = np.log((targets[at].sum(0) - targets[at]) @ beside / shares + _LONE_WEIGHT)
    return [odds[at] for at in range(len(targets))]
