"""Giving a mask its values back after JPEG, anti-aliasing or resizing has blurred its edges.

Colours are [..., 3] of 8-bit red, green and blue, and `levels` [K, 3] are those that the mask was painted in.
"""

import functools

import cv2
import numpy as np

_LEAST_GAP = 32
"""Levels that are closer than this cannot be told apart, since JPEG's ripples are half as high."""
_FEWEST_STRAYS = 3
"""One or two values besides the levels are classes, such as the grey border in a map of 0, 128 and 255."""
MANY_VALUES = 16
"""More values than this, none of which fills a region, are no classes."""
_FLAT = 40
"""The most that JPEG's ripples differ by within a few pixels of one region."""
_REGIONS = 0.05
"""Of the pixels that are far from every level, this share may lie in flat regions, as where thin lines blur."""
_SLOPES = 0.9
"""Of those pixels, this share lies between darker and brighter ones if they are edges, and few if they are lines."""
_LEAST_SLOPES = 0.25
"""Any blur has this share. Small objects that each have an id of their own have next to none."""
# Brightness and two colour differences. JPEG keeps those at half the resolution, so they count for less.
_LUMA_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.085, -0.165, 0.25], [0.25, -0.21, -0.04]])
_PLACE_VALUES = np.array([1 << 16, 1 << 8, 1])
"""They make one number of a colour."""


def are_distinct(levels: np.ndarray) -> bool:
    return len(levels) > 1 and _least_gap(levels) >= _LEAST_GAP


def _least_gap(levels: np.ndarray) -> int:
    """The least that any two levels differ by, in the channel in which they differ the most."""
    gaps = _most(np.abs(levels[:, None].astype(np.int16) - levels))
    return int(gaps[np.triu_indices(len(levels), 1)].min())


def looks_blurred(present: np.ndarray, levels: np.ndarray) -> bool:
    """Whether the distinct colours [N, 3] of a mask scatter about its levels. Class indices all lie near black."""
    strays = present[~np.isin(present @ _PLACE_VALUES, levels @ _PLACE_VALUES)]
    return len(strays) >= _FEWEST_STRAYS and len(np.unique(_nearest(strays, levels))) > 1


def sharpened(colours: np.ndarray, levels: np.ndarray, may_be_exact: bool) -> np.ndarray | None:
    """The index [H, W] of each pixel's level. None if the mask has more in it than blur can explain.

    `may_be_exact` says that it has few values and no lossy format, so that they could as well be thin classes.
    """
    nearest = _nearest(colours, levels)
    # With several levels, a blend of two may be a third, so the reach of each is set by the least gap.
    reach = min(_LEAST_GAP, _least_gap(levels) / 2)
    is_far = _most(cv2.absdiff(colours, levels.take(nearest, axis=0))) >= reach
    low, high = _extremes(colours, 5)
    is_region = _inner(is_far, 5) & (_most(high - low) <= _FLAT)
    if is_far.mean() > 0.5 or is_region.sum() > _REGIONS * is_far.sum() or _has_close_levels(colours, nearest):
        return None
    slopes = _most((low < colours) & (colours < high))[is_far].sum()
    if slopes < (_SLOPES if may_be_exact else _LEAST_SLOPES) * is_far.sum():
        return None
    return _without_blends(colours, levels, nearest) if len(levels) > 2 else nearest


def _nearest(colours: np.ndarray, levels: np.ndarray) -> np.ndarray:
    red, green, blue = (channel.astype(np.int32) >> 2 for channel in np.moveaxis(colours, -1, 0))
    return _nearest_table(levels.tobytes()).take(red << 12 | green << 6 | blue)


@functools.cache
def _nearest_table(levels: bytes) -> np.ndarray:
    """The nearest level of each colour, at six bits a channel."""
    centres = np.moveaxis(np.indices((64, 64, 64)), 0, -1).reshape(-1, 3) * 4 + 1.5
    table = _distances(centres, np.frombuffer(levels, np.uint8).reshape(-1, 3)).argmin(axis=1)
    return table.astype(np.uint16)


def _distances(colours: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The squared distances [N, K], less the square of each colour's own length, which no choice of a level changes."""
    points, centres = colours @ _LUMA_CHROMA.T, levels @ _LUMA_CHROMA.T
    distances = points @ (-2 * centres.T)
    distances += np.square(centres).sum(axis=1)
    return distances


def _has_close_levels(colours: np.ndarray, nearest: np.ndarray) -> bool:
    """Whether areas wider than a JPEG's blocks have several values near one level, as 0, 1 and 2 are near black."""
    grey = cv2.cvtColor(colours, cv2.COLOR_RGB2GRAY)
    is_even = np.equal(*_extremes(grey, 9))
    pairs = np.flatnonzero(np.bincount(nearest[is_even].astype(int) << 8 | grey[is_even]))
    return len(np.unique(pairs >> 8)) < len(pairs)


def _without_blends(colours: np.ndarray, levels: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Where regions meet, choose among just their levels: between black and white, grey is no class of its own."""
    present = np.flatnonzero(np.bincount(nearest.ravel()))
    is_near = np.stack([~_inner(~_inner(nearest == level, 3), 7) for level in present])
    on_border = is_near.sum(axis=0) > 1
    distances = _distances(colours[on_border], levels[present])
    chosen = nearest.copy()
    chosen[on_border] = present[np.where(is_near[:, on_border].T, distances, np.inf).argmin(axis=1)]
    return chosen


def _most(values: np.ndarray) -> np.ndarray:
    """The greatest of three channels, which `max` is slow to find along so short an axis."""
    return functools.reduce(np.maximum, np.moveaxis(values, -1, 0))


def _extremes(values: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value in the square around each pixel."""
    square = np.ones((side, side), np.uint8)
    return cv2.erode(values, square), cv2.dilate(values, square)


def _inner(mask: np.ndarray, side: int) -> np.ndarray:
    """The pixels whose whole square lies in the mask."""
    return cv2.erode(mask.view(np.uint8), np.ones((side, side), np.uint8)).view(bool)
