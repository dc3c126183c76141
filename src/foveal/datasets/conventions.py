"""The ways to write a box as four numbers, and how to tell that a file uses another one than its format does.

Read in the wrong way, many boxes leave their images or turn inside out. So each other way is tried, and one that
mends those boxes without breaking the rest is the likely one.
"""

import enum
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_SLACK_PIXELS = 2
_SLACK_SHARE = 0.01
"""A box may pass an edge by this many pixels or this share of the image: tools round, and some count from 1."""
_LARGEST_FRACTION = 1.05
_FEWEST_TO_SUSPECT = 3
_FEWEST_TO_BE_SURE = 8
"""Sound boxes are as often broken by another reading as mended, so 8 mended and none broken is a chance of 1 in 256."""
_MENDED_SHARE = 0.8
"""The right reading mends this share of the boxes that do not fit. The others may be faults of their own."""
_STRAY_SHARE = 0.1
"""Evidence stands if no more than this share of it points the other way."""
_OVERSIZED_SHARE = 0.25
"""Boxes drawn around hidden parts pass an edge too, but fewer than this share of them do so on just two sides."""
_FEWEST_IN_A_CORNER = 20
_CORNER = 0.7
"""Twenty boxes at random places all end within this share of the width and height less than once in a million sets."""
_REWRITE_THEM = "Write the numbers as the format means them, or export the labels again."
_TURN_THEM = "Images are read as displayed, after any EXIF turn: swap or turn the boxes to match, or clear that tag."


class Layout(enum.Enum):
    XYXY = "left, top, right and bottom"
    XYWH = "left, top, width and height"
    CENTRED = "centre x, centre y, width and height"


class Unit(enum.Enum):
    PIXELS = "in pixels"
    FRACTIONS = "as fractions of the image"
    PERCENT = "in percent of the image"


@dataclass(frozen=True)
class Convention:
    layout: Layout
    unit: Unit = Unit.PIXELS

    def __str__(self) -> str:
        return f"{self.layout.value} {self.unit.value}"

    def corners(self, numbers: np.ndarray) -> np.ndarray:
        """The left, top, right and bottom [..., 4] that four numbers mean, in their own unit."""
        first, second = numbers[..., :2], numbers[..., 2:]
        if self.layout is Layout.XYXY:
            return numbers
        start = first - second / 2 if self.layout is Layout.CENTRED else first
        return np.concatenate([start, start + second], axis=-1)

    def xyxy(self, numbers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The boxes [N, 4] in pixels that `numbers` [N, 4] mean in images of `sizes` [N, 2]."""
        return self.corners(numbers) * self._pixels_in_a_unit(sizes)

    def numbers(self, xyxy: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The numbers [N, 4] that boxes are written as."""
        start, end = np.hsplit(xyxy / self._pixels_in_a_unit(sizes), 2)
        first = (start + end) / 2 if self.layout is Layout.CENTRED else start
        return np.hstack([first, end if self.layout is Layout.XYXY else end - start])

    def _pixels_in_a_unit(self, sizes: np.ndarray) -> np.ndarray | int:
        return 1 if self.unit is Unit.PIXELS else np.tile(sizes, 2) / (100 if self.unit is Unit.PERCENT else 1)


PIXEL_CORNERS = Convention(Layout.XYXY)


class Suspicion(NamedTuple):
    text: str
    """What the boxes seem to be and how to mend them, as the rest of a sentence about the boxes."""
    is_plain: bool
    """Whether the evidence is too strong to train on them."""


def overshoots(xyxy: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each box passes the left, top, right and bottom edge [N, 4] of its image, by more than rounding does."""
    slack = np.maximum(_SLACK_PIXELS, _SLACK_SHARE * sizes)
    return np.hstack([xyxy[:, :2] < -slack, xyxy[:, 2:] > sizes + slack])


def are_fractions(numbers: np.ndarray) -> np.ndarray:
    """Whether the four numbers [N, 4] of each box are all small enough to be fractions of an image."""
    return (np.abs(numbers) <= _LARGEST_FRACTION).all(axis=1) & numbers.any(axis=1)


def suspect(xyxy: np.ndarray, sizes: np.ndarray, own: Convention) -> Suspicion | None:
    """What is amiss with the boxes [N, 4] of one source, which were read by `own` for images of `sizes` [N, 2]."""
    written_otherwise = _in_percent(xyxy, sizes, own) or _written_otherwise(xyxy, sizes, own)
    return written_otherwise or misscaled(xyxy, sizes, own)


def misscaled(xyxy: np.ndarray, sizes: np.ndarray, own: Convention) -> Suspicion | None:
    """`suspect` for the boxes around rotated ones, whose files do not hold those four numbers."""
    return _too_large(xyxy, sizes) or _in_one_corner(xyxy, sizes, own)


def _misfits(numbers: np.ndarray, sizes: np.ndarray, convention: Convention) -> np.ndarray:
    """Whether each box [N] is inside out, leaves its image, or shrinks into the first pixel when it is read so."""
    xyxy = convention.xyxy(numbers, sizes)
    is_shrunk = are_fractions(numbers) & (convention.unit is not Unit.FRACTIONS)
    return (xyxy[:, 2:] <= xyxy[:, :2]).any(axis=1) | overshoots(xyxy, sizes).any(axis=1) | is_shrunk


def _written_otherwise(xyxy: np.ndarray, sizes: np.ndarray, own: Convention) -> Suspicion | None:
    numbers = own.numbers(xyxy, sizes)
    misfits = _misfits(numbers, sizes, own)
    if misfits.sum() < _FEWEST_TO_SUSPECT:
        return None
    units = dict.fromkeys([own.unit, Unit.PIXELS, Unit.FRACTIONS])
    others = [
        Convention(layout, unit) for unit, layout in itertools.product(units, dict.fromkeys([own.layout, *Layout]))
    ]
    readings = {
        f"seem to be {other}, where {own} belong": _misfits(numbers, sizes, other) for other in others if other != own
    }
    turned = "seem to have x and y swapped, or to be made for the images before a quarter turn"
    readings[turned] = _misfits(numbers, sizes[:, ::-1], own)
    text, left = min(readings.items(), key=lambda reading: reading[1].sum())
    mended, broken = int((misfits & ~left).sum()), int((left & ~misfits).sum())
    if mended < max(_FEWEST_TO_SUSPECT, _MENDED_SHARE * misfits.sum()) or broken > _STRAY_SHARE * mended:
        return None
    evidence = (
        f"{misfits.sum():,} of {len(xyxy):,} do not fit their images, and read like that {left.sum():,} would not"
    )
    fix = _TURN_THEM if text == turned else _REWRITE_THEM
    return Suspicion(f"{text}: {evidence}. {fix}", mended >= _FEWEST_TO_BE_SURE or mended > len(xyxy) / 2)


def _too_large(xyxy: np.ndarray, sizes: np.ndarray) -> Suspicion | None:
    """Boxes of images that were shrunk afterwards pass the right and bottom edges, and never the other two."""
    edges = overshoots(xyxy, sizes)
    before, beyond = edges[:, :2].any(axis=1).sum(), edges[:, 2:].any(axis=1).sum()
    if beyond < max(_FEWEST_TO_BE_SURE, _OVERSIZED_SHARE * len(xyxy)) or before > _STRAY_SHARE * beyond:
        return None
    across, down = (xyxy[:, 2:] / sizes).max(axis=0)
    passes_both = (edges[:, 2:].sum(axis=0) > _STRAY_SHARE * beyond).all()
    lie_outside = (xyxy[:, :2] >= sizes).any(axis=1).sum() > _STRAY_SHARE * beyond
    return Suspicion(
        f"seem to be made for larger images: {beyond:,} of {len(xyxy):,} pass the right or bottom edge, up to "
        f"{across:.0%} of the width and {down:.0%} of the height. Scale the boxes as the images were scaled, or use "
        "the images that were labelled. If the boxes are right, clip them to their images.",
        bool(passes_both or lie_outside),
    )


def _in_one_corner(xyxy: np.ndarray, sizes: np.ndarray, own: Convention) -> Suspicion | None:
    """Boxes of images that were enlarged afterwards all lie at the top left."""
    if len(xyxy) < _FEWEST_IN_A_CORNER or own.unit is not Unit.PIXELS:
        return None
    across, down = (xyxy[:, 2:] / sizes).max(axis=0)
    if max(across, down) > _CORNER:
        return None
    return Suspicion(
        f"may be made for smaller images: all {len(xyxy):,} end within {across:.0%} of the width and {down:.0%} of "
        "the height. Look at them with foveal check --out, and if so, scale them as the images were scaled.",
        False,
    )


def _in_percent(xyxy: np.ndarray, sizes: np.ndarray, own: Convention) -> Suspicion | None:
    """Boxes in percent that are taken for pixels crowd the top left, and read as percent they span their images."""
    if len(xyxy) < _FEWEST_IN_A_CORNER or own.unit is not Unit.PIXELS:
        return None
    numbers = own.numbers(xyxy, sizes)
    # Objects in the middle of small images have numbers below 100 too, but they pass that middle.
    passes_middle = (xyxy > np.tile(sizes, 2) / 2).any(axis=1)
    if numbers.max() > 100 * _LARGEST_FRACTION or passes_middle.mean() > _STRAY_SHARE:
        return None
    readings = [Convention(layout, Unit.PERCENT) for layout in (own.layout, *Layout)]
    best = min(readings, key=lambda reading: _misfits(numbers, sizes, reading).sum())
    spans_images = (best.corners(numbers)[:, 2:].max(axis=0) > 100 * _CORNER).all()
    if not spans_images or _misfits(numbers, sizes, best).mean() > _STRAY_SHARE:
        return None
    return Suspicion(
        f"seem to be {best}, where {own} belong: all {len(xyxy):,} lie at the top left, with numbers up to about 100. "
        + _REWRITE_THEM,
        True,
    )
