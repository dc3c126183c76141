"""What follows from a skeleton and its labelled keypoints: which point mirrors which, and how the objects lie."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from foveal.labels.labels import Skeleton

_SIDES = ("left", "right"), ("左", "右")
_SHORT_SIDES = ("l", "r"), *((f"l{end}", f"r{end}") for end in "fhb"), *((f"{end}l", f"{end}r") for end in "fhbt")
"""These count only as whole words. The second letter is for front, hind, back or bottom, and top."""
_OPPOSITES = {one: other for pair in (*_SIDES, *_SHORT_SIDES) for one, other in (pair, pair[::-1])}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]")
_SIDE = re.compile(f"({'|'.join(side for pair in _SIDES for side in pair)})")
_OFF_AXIS = 0.25
"""A point lies to one side if its median offset is this share of the way from the axis to the paired points."""


def point_names(skeletons: Iterable[Skeleton]) -> list[str]:
    """Each name once. Classes share the keypoints that they call alike."""
    return list(dict.fromkeys(name for each in skeletons for name in each.names))


def point_table(skeletons: Sequence[Skeleton]) -> np.ndarray:
    """[classes, K] of each keypoint's place in `point_names`, or -1 past the end of its skeleton."""
    names = point_names(skeletons)
    table = np.full((len(skeletons), max(len(each.names) for each in skeletons)), -1)
    for row, each in zip(table, skeletons, strict=True):
        row[: len(each.names)] = [*map(names.index, each.names)]
    return table


def places_among(names: Sequence[str], others: Sequence[str]) -> list[int]:
    """The place of each keypoint among `others`, or -1. If either side only numbers them, they go by their order."""
    is_numbered = Skeleton.numbered(len(names)).names in (tuple(names), tuple(others))
    if is_numbered and len(names) == len(others) and set(names) != set(others):
        return list(range(len(names)))
    return [others.index(name) if name in others else -1 for name in names]


def mirror_order(skeleton: Skeleton) -> tuple[int, ...] | None:
    """For each keypoint, the one that it becomes in a mirror, as the label file says or else as the names show.

    It is None if no name has a side, or if one that has lacks its opposite.
    """
    if skeleton.mirrored is not None:
        return skeleton.mirrored
    order = forced_mirror_order(skeleton)
    sided = [at for at, name in enumerate(skeleton.names) if _OPPOSITES.keys() & _words(name)]
    return order if sided and all(order[at] != at for at in sided) else None


def forced_mirror_order(skeleton: Skeleton) -> tuple[int, ...]:
    """As `mirror_order`, but a keypoint that lacks its opposite stays itself, and the other pairs still swap."""
    if skeleton.mirrored is not None:
        return skeleton.mirrored
    names = list(map(_words, skeleton.names))
    counts = Counter(names)
    places = {words: at for at, words in enumerate(names) if counts[words] == 1}
    opposites = {words: tuple(_OPPOSITES.get(word, word) for word in words) for words in places}
    return tuple(places.get(opposites[words], at) if words in places else at for at, words in enumerate(names))


def _words(name: str) -> tuple[str, ...]:
    return tuple(part for word in _WORD.findall(name) for part in _SIDE.split(word.lower()) if part)


def one_sided(order: tuple[int, ...], keypoints: np.ndarray) -> list[int]:
    """The keypoints that `order` leaves unpaired, though objects [N, K, 3] have them to one side of their axis."""
    places, opposites = _places(keypoints[:, : len(order)]), np.array(order)
    firsts = np.flatnonzero(opposites > np.arange(len(order)))
    if not len(firsts):
        return []
    # Each pair measures on its own, since a file may list one pair's left first and another's right.
    ones, others = places[:, firsts, None], places[:, opposites[firsts], None]
    offsets = np.ma.median(((2 * places[:, None] - ones - others) / (others - ones)).real, axis=0)
    is_aside = (np.abs(offsets) > _OFF_AXIS).all(0).filled(False)
    return np.flatnonzero(is_aside & (opposites == np.arange(len(order)))).tolist()


def alignment(keypoints: np.ndarray) -> float:
    """How alike objects [N, K, 3] lie: 1 if all along one line, whichever way they face, and 0 if every way."""
    places = _places(keypoints)
    shapes = (places - places.mean(1, keepdims=True)).filled(0)
    turns = shapes @ shapes[places.count(1).argmax()].conj()  # the angle of each is its Procrustes rotation
    turns = turns[turns != 0]
    return float(abs(np.mean(np.square(turns / abs(turns))))) if len(turns) else 1.0


def _places(keypoints: np.ndarray) -> np.ma.MaskedArray:
    """[N, K] of x + iy, masked where a keypoint is not labelled."""
    return np.ma.array(keypoints[..., 0] + 1j * keypoints[..., 1], mask=~(keypoints[..., 2] > 0))
