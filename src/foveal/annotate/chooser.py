"""Choosing the next images of the queue: most by their embeddings, and a share at random, to validate on."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from foveal.base.folders import natural_key
from foveal.base.grouping import grouped
from foveal.datasets.splits import hold_out
from foveal.workflows.selection import Embeddings, alike_order, class_doubt, next_images

VAL_SHARES = {"classify": 0.1, "detect": 0.2, "keypoints": 0.2, "segment": 0.2, "instances": 0.2}
"""The share of the queue that is drawn at random for validation. A classifier needs nearly every label to learn from,
while a dense task also takes its threshold and its best weights from val."""
_MOST_PIECES = 20
_LEAST_PIECE = 12
"""A group of near copies is kept whole up to this size, or up to a twentieth of all images. A longer clip is cut."""


class Chooser:
    """It sets a random share of the images aside before it chooses any, so val is a fair sample however far one gets.

    `names` has the image of each row of `embeddings`, and is in a random order.
    """

    def __init__(self, names: Sequence[str], embeddings: Embeddings, task: str, splits: Mapping[str, str]) -> None:
        self.embeddings = embeddings
        self.task = task
        self._names = names
        self._rows = {name: row for row, name in enumerate(names)}
        self._is_known = embeddings.is_known
        self._sides = self._divided(splits)

    def _divided(self, splits: Mapping[str, str]) -> dict[str, str]:
        """The split of every image. It keeps the one that it has, or else follows a near copy that has one."""
        largest = max(_LEAST_PIECE, len(self._names) // _MOST_PIECES)
        keys: dict[str, str] = {}
        for group in grouped(self._names, lambda name: self.embeddings.groups[self._rows[name]]).values():
            frames = sorted(group, key=natural_key)
            keys |= {name: frames[at - at % largest] for at, name in enumerate(frames)}
        settled: dict[str, str] = {}
        for side in ("test", "val", "train"):  # where copies differ in their split, the last of these counts
            settled |= {key: side for name, key in keys.items() if splits.get(name) == side}
        held = hold_out(list(keys.values()), settled=settled, share=VAL_SHARES[self.task])
        return {
            name: splits.get(name) or settled.get(key) or ("val" if at in held else "train")
            for at, (name, key) in enumerate(keys.items())
        }

    def splits_of(self, names: Collection[str]) -> dict[str, str]:
        """The splits of those of `names` that are embedded. The near copies of the others are not known yet."""
        return {name: self._sides[name] for name in names if name in self._rows and self._is_known[self._rows[name]]}

    def choose(
        self,
        count: int,
        done: Mapping[str, Collection[int]],
        queued: Sequence[str],
        barred: Collection[str],
        doubts: Mapping[str, float],
    ) -> list[str]:
        """Up to `count` images to follow the `queued` ones. `done` has the classes of each image that is labelled."""
        if self.task == "classify":
            trained = {self._rows[name]: classes for name, classes in done.items() if self._sides[name] == "train"}
            doubt = class_doubt(self.embeddings, trained)
        else:
            doubt = np.array([doubts.get(name, np.nan) for name in self._names])
        taken = [self._rows[name] for name in (*done, *queued)]
        start = len(taken)
        barred_rows = {self._rows[name] for name in barred if name in self._rows}
        for with_copies in (False, True):
            if lacking := start + count - len(taken):
                taken += list(islice(self._mixed(lacking, taken, barred_rows, doubt, with_copies), lacking))
        return [self._names[row] for row in taken[start:]]

    def _mixed(
        self, count: int, taken: list[int], barred: set[int], doubt: np.ndarray | None, with_copies: bool
    ) -> Iterator[int]:
        """The chosen images, with a draw wherever val is below its share. At most every other image is a draw."""
        held = {row for row, name in enumerate(self._names) if self._sides[name] != "train"}
        trained = [row for row in taken if row not in held]
        best = next_images(self.embeddings, trained, count, doubt, barred=held | barred, with_copies=with_copies)
        chosen = deque(best)
        closed = {*taken, *barred, *best}
        others = [row for row in range(len(self._names)) if row not in closed and (with_copies or self._is_known[row])]
        draws: Iterator[int] = (row for row in others if row in held)
        if with_copies:
            chosen += (row for row in others if row not in held)
        else:
            draws = self._without_copies(draws, set(taken))

        validated = sum(self._sides[self._names[row]] == "val" for row in taken)
        is_draw = False
        for position in range(len(taken) + 1, len(self._names) + 1):
            is_due = not is_draw and validated < VAL_SHARES[self.task] * position
            draw = next(draws, None) if is_due or not chosen else None
            if is_draw := draw is not None:
                validated += 1
            elif not chosen:
                return
            yield chosen.popleft() if draw is None else draw

    def _without_copies(self, rows: Iterator[int], seen: set[int]) -> Iterator[int]:
        for row in rows:
            if seen.isdisjoint(self.embeddings.copies_of(row).tolist()):
                seen.add(row)
                yield row

    def arranged(self, names: Sequence[str]) -> list[str]:
        """The same images, with like ones side by side."""
        return [self._names[row] for row in alike_order(self.embeddings, [self._rows[name] for name in names])]
