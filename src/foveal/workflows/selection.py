"""Which images to label next: those that cover the most of what is not covered yet, above all where a model doubts.

This is MaxHerding (Bae, Noh and Sutherland, 2024). Each image is covered by its kernel value to the nearest labelled
one, and the next to label is the image that raises the weighted sum of those values the most. It needs only NumPy.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.cluster import hierarchy
from scipy.special import softmax

from foveal.base.grouping import grouped
from foveal.labels.labels import Labels

WEAK_SCORE = 0.1
"""`doubt_of` wants the objects that score at least this."""
_LEAST_TARGETS = 4000
"""Coverage is summed over a sample of at least this many images, so that the work grows linearly with the pool."""
_BLOCK_ROWS = 1024
LARGEST_SET_OF_COPIES = 12
_COPY_COSINE = 0.8
"""A larger group may be a clip, whose frames drift apart. Only those that are this alike are copies of each other."""
_PENALTY = 0.1
_MOST_FITTED = 4000
_DOUBT_RATE = 4.0
"""Doubt falls by a factor of e for each quarter of margin. At 1 the model has little say, and at 16 outliers win."""
_LEAST_DOUBT = 0.02
_SHARPNESS_WITH_DOUBT = 2
"""The first labels should each stand for many images. Later ones settle doubts, which are local."""


@dataclass(frozen=True)
class Embeddings:
    """What is known of N images, in the order that they were given in."""

    vectors: np.ndarray
    """[N, D] of unit length, or zeros for an image that could not be read or has not been yet."""
    details: np.ndarray
    """[N, D] on which a linear head behaves as a trained classifier does. `vectors` say more of what an image shows."""
    groups: np.ndarray
    """[N] numbers, equal for near copies and for the frames of a clip."""

    @property
    def is_known(self) -> np.ndarray:
        return np.asarray(self.vectors.any(axis=1))

    def copies_of(self, index: int) -> np.ndarray:
        """The indices of an image and its near copies."""
        members = np.flatnonzero(self.groups == self.groups[index])
        if len(members) <= LARGEST_SET_OF_COPIES:
            return members
        return members[self.vectors[members] @ self.vectors[index] >= _COPY_COSINE]

    def is_copy_of_any(self, indices: Collection[int]) -> np.ndarray:
        """[N] of whether each image is one of these, or a near copy of one."""
        found = np.isin(self.groups, self.groups[list(indices)])
        sizes = np.bincount(self.groups)
        for group, own in grouped(indices, self.groups.__getitem__).items():
            if sizes[group] > LARGEST_SET_OF_COPIES:
                for block in _blocks(np.flatnonzero(self.groups == group)):
                    found[block] = (self.vectors[block] @ self.vectors[own].T).max(1) >= _COPY_COSINE
        return found


def _blocks(indices: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, range(_BLOCK_ROWS, len(indices), _BLOCK_ROWS))


def next_images(
    embeddings: Embeddings,
    labelled: Collection[int],
    count: int,
    doubt: np.ndarray | None = None,
    *,
    barred: Collection[int] = (),
    with_copies: bool = True,
) -> list[int]:
    """The indices of up to `count` known images to label, best first.

    `doubt` [N] is from 0 to 1, or NaN where no model has spoken. The `barred`, such as validation images, cover
    nothing. Neither they nor their copies are chosen. Copies of labelled or chosen images come last, or not at all.
    """
    is_open = embeddings.is_known & ~embeddings.is_copy_of_any(barred)
    is_open[list(labelled)] = False
    coverage = _Coverage(embeddings, doubt, max(_LEAST_TARGETS, 2 * count))
    is_copy = embeddings.is_copy_of_any(labelled)
    for index in labelled:
        coverage.add(index)

    chosen: list[int] = []
    for index in islice(coverage.best_first(is_open, is_copy), count):
        chosen.append(index)
        is_open[index] = False
        is_copy[embeddings.copies_of(index)] = True
    if with_copies and len(chosen) < count:
        chosen += islice(coverage.best_first(is_open, np.zeros_like(is_open)), count - len(chosen))
    return chosen


class _Coverage:
    """How near each of a sample of the images is to a labelled one."""

    def __init__(self, embeddings: Embeddings, doubt: np.ndarray | None, most_targets: int) -> None:
        self._vectors = embeddings.vectors
        targets = np.random.default_rng(0).permutation(np.flatnonzero(embeddings.is_known))[:most_targets]
        self._targets = np.ascontiguousarray(self._vectors[targets].T)
        self._covered = np.zeros(len(targets), np.float32)
        self._weights = np.ones(len(targets), np.float32)
        self._sharpness = 1
        if doubt is not None and len(judged := np.flatnonzero(~np.isnan(doubt))):
            self._weights[:] = doubt[targets]
            if (is_open := np.isnan(self._weights)).any():  # it takes the doubt of the nearest judged image
                judged = judged[:most_targets]
                self._weights[is_open] = doubt[judged[(self._vectors[judged] @ self._targets[:, is_open]).argmax(0)]]
            self._weights = self._weights.clip(min=_LEAST_DOUBT)
            self._sharpness = _SHARPNESS_WITH_DOUBT

    def add(self, index: int) -> None:
        if self._vectors[index].any():
            np.maximum(self._covered, self._kernel(index), out=self._covered)

    def best_first(self, is_open: np.ndarray, is_passed_over: np.ndarray) -> Iterator[int]:
        """Add and yield the open image that gains the most, again and again. The caller may pass over more meanwhile.

        A gain only ever shrinks, so an image whose renewed gain still leads the old ones of the others is the best.
        """
        candidates = np.flatnonzero(is_open & ~is_passed_over)
        losses = -np.concatenate([self._gain(block) for block in _blocks(candidates)])
        heap = sorted(zip(losses.tolist(), candidates.tolist(), strict=True))
        while heap:
            _, index = heapq.heappop(heap)
            if is_passed_over[index]:
                continue
            loss = -float(self._gain(index))
            if heap and loss > heap[0][0]:
                heapq.heappush(heap, (loss, index))
            else:
                self.add(index)
                yield index

    def _kernel(self, rows: int | np.ndarray) -> np.ndarray:
        """A Gaussian of the distance, since the vectors have unit length."""
        return np.exp(self._sharpness * (self._vectors[rows] @ self._targets - 1))

    def _gain(self, rows: int | np.ndarray) -> np.ndarray:
        return np.maximum(self._kernel(rows) - self._covered, 0) @ self._weights


def class_doubt(embeddings: Embeddings, classes: Mapping[int, Collection[object]]) -> np.ndarray | None:
    """The doubt [N] of a ridge head that is fitted on the spot, or None until two images differ in their classes.

    `classes` has the classes of each labelled image, by its index. They may be names or ids.
    """
    is_known = embeddings.is_known
    rows = [index for index in classes if is_known[index]][-_MOST_FITTED:]
    if len({frozenset(classes[index]) for index in rows}) < 2:
        return None
    names = list(dict.fromkeys(name for index in rows for name in classes[index]))
    targets = np.array([[name in classes[index] for name in names] for index in rows], np.float32)
    known, prior = embeddings.details[rows], targets.mean(0)
    gram = known.T @ known + _PENALTY * np.eye(known.shape[1], dtype=np.float32)
    scores = embeddings.details @ np.linalg.solve(gram, known.T @ (targets - prior)) + prior
    is_multi_label = bool((targets.sum(1) != 1).any())
    return np.exp(-_DOUBT_RATE * _margins(scores, is_multi_label))


def doubt_of(prediction: Labels) -> float:
    """How much a model doubts its prediction for an image, from 0 to 1."""
    if prediction.classes is not None:
        return float(1 - _margins(prediction.classes[None], prediction.thresholds is not None)[0])
    if prediction.pixels is None:
        scores = np.zeros(0) if prediction.objects.score is None else prediction.objects.score
        # The variance of the number of true objects, were the scores chances. It is 1 for four that may or may not be.
        variance = float((scores * (1 - scores)).sum())
        return variance / (1 + variance)
    assert prediction.logits is not None
    chances = softmax(prediction.logits.astype(np.float32), axis=0).reshape(len(prediction.logits), -1).T
    return float(np.sqrt(1 - _margins(chances, False).mean()))


def _margins(scores: np.ndarray, is_multi_label: bool) -> np.ndarray:
    """For scores [N, C] from 0 to 1: the best one's lead, or with several labels how far the least sure is from 1/2."""
    if is_multi_label or scores.shape[1] < 2:
        return np.abs(2 * scores - 1).min(1)
    second, best = np.partition(scores, -2, axis=1)[:, -2:].T
    return best - second


def alike_order(embeddings: Embeddings, indices: Sequence[int]) -> list[int]:
    """The same images, with like ones side by side. It is meant for a screenful, as its work is cubic."""
    if len(indices) < 3:
        return list(indices)
    tree = hierarchy.linkage(embeddings.vectors[list(indices)], "average", optimal_ordering=True)
    return [indices[at] for at in hierarchy.leaves_list(tree)]
