"""Finding the images that show the same thing: copies, edited copies, and the frames of a clip.

Each image is reduced to a thumbnail. Its coarse layout names a few candidates, and a candidate is a near copy if the
fine detail of the two agrees once they are aligned. Layout alone would join all objects on one white ground.
Near copies and the frames of a clip then form a group. Distinct things before one fixed camera do not.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy import fft
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from foveal.base.folders import natural_key
from foveal.base.grouping import grouped
from foveal.base.pictures import BandStack, Picture
from foveal.datasets.splits import ImageDescriptor

SIDE = 32
"""The side of a thumbnail, in pixels. That makes a kilobyte for each image."""
DECODED_SIDE = 2 * SIDE
"""A JPEG that is decoded to at least this size gives the thumbnail of the whole."""
_LEAST_CORRELATION = 0.7
"""The correlation of aligned detail from which two images are near copies. Distinct photos stay under it."""
_LEAST_GRADIENT_AGREEMENT = 0.75
"""Their gradients must agree this well too. That tells apart two like shapes on smooth grounds that differ."""
_FINEST, _COARSEST = 0.7, 2.0
"""Detail lies between blurs of these many pixels. What is finer changes with how an image was resized."""
_ECC_STEPS = 6
_WORTH_ALIGNING = 0.35
"""A copy that is cropped by a tenth correlates this well after a plain shift."""
_MOST_SHIFT = 4
"""The largest shift that is tried, in pixels of a thumbnail. It is an eighth of the image."""
_MOST_STRETCH = 0.2
"""A larger change of scale or angle would fit one plain shape onto another."""
_FAINT = 1.0
"""Detail of fewer grey levels than this is rounding and compression, and is not amplified."""
_FULL_MASK = np.ones((SIDE, SIDE), np.uint8)
_BORDER = 2
_RESAMPLING_ERROR = 0.4
"""Resampling changes a pixel by up to this share of the contrast around it."""
_LAYOUT_SIDE = 8
_CANDIDATES = 4
"""This many images of like layout are tried for each image, in each round."""
_CELL, _CELLS_SEARCHED = 500, 3
"""An image is compared with those in its nearest cells of about this many, so the search is not quadratic."""
_BLOCK_ROWS = 512
"""This many images are worked on at once, which bounds the memory."""

_SAME_VIEW = 0.45
"""Neighbours by name whose detail agrees this well show one view, though much in it may have moved."""
_FEWEST_TO_JUDGE = 12
"""Fewer images of one view cannot be told from a clip, and are taken for one."""
_FIXED_CAMERA_SHARE = 1 / 3
"""A view that more of the data shares may be that of a fixed camera, as on a production line."""
_UNCHANGED = 5
"""Compression, noise and resampling change a thumbnail by fewer grey levels than this."""
_LEAST_DISTINCT_SHARE = 1 / 3
"""Where fewer of a view's images show something new, it is a clip in which little happens."""
_FAR = 8
"""Frames this many places apart differ clearly more than neighbours do."""
_NEIGHBOURS_BY_NAME = 0.85
"""In a clip, neighbours differ by less than this share of what far frames do: 0.2 to 0.75, and 1 in no order."""
_NEIGHBOURS_ON_A_PATH = 0.5
"""In a clip, the second nearest image is within this share of the eighth's distance. A plane gives a half."""
_PROBES = 64
"""This many images of a view are enough to judge it by."""


class Link(NamedTuple):
    """Two images, by position, that are near copies."""

    first: int
    second: int
    similarity: float
    change: float
    """The largest difference that is left anywhere once they are aligned, in grey levels."""


def thumbnail(picture: Picture) -> bytes:
    """The picture in grey, squashed to a small square. Every band has a share in it."""
    if isinstance(picture, BandStack):
        parts = [np.frombuffer(thumbnail(each), np.uint8) for each in picture.triples]
        return np.mean(parts, axis=0).round().astype(np.uint8).tobytes()
    return picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3).tobytes()


def find_groups(images: Sequence[ImageDescriptor], wanted: Iterable[int]) -> list[Link]:
    """The links that join each of the `wanted` images to the others of its group.

    Images of one view are a group, unless they are much of the data and no sequence. Then only copies are joined.
    """
    links = _find_links([each.thumbnail for each in images], wanted) + _links_by_name(images)
    unchanged = [link for link in links if link.change <= _UNCHANGED]
    representatives = {members[0] for members in connected(len(images), unchanged)}
    before_fixed_camera: set[int] = set()
    for members in connected(len(images), links):
        is_large = len(members) > _FIXED_CAMERA_SHARE * len(images)
        distinct = len(representatives.intersection(members))
        if is_large and distinct >= max(_FEWEST_TO_JUDGE, _LEAST_DISTINCT_SHARE * len(members)):
            views = list({images[at].thumbnail: images[at] for at in members}.values())
            if not (_drift_by_name(views) or _lie_on_a_path(views)):
                before_fixed_camera.update(members)
                links += _shifted_copies(images, members)
    return [link for link in links if link.first not in before_fixed_camera or link.change <= _UNCHANGED]


def group_numbers(images: Sequence[ImageDescriptor]) -> list[int]:
    """A number for each image, which the others of its group share."""
    groups = connected(len(images), find_groups(images, range(len(images))))
    numbers = {at: number for number, members in enumerate(groups) for at in members}
    return [numbers[at] for at in range(len(images))]


def connected(
    count: int, links: Iterable[Link], may_join: Callable[[Link, int], bool] | None = None
) -> list[list[int]]:
    """The groups of `count` positions. `may_join` takes a link and the size of the group that it would make."""
    groups = DisjointSet(range(count))
    for link in links:
        if not may_join or may_join(link, groups.subset_size(link.first) + groups.subset_size(link.second)):
            groups.merge(link.first, link.second)
    return list(grouped(range(count), groups.__getitem__).values())


def _shifted_copies(images: Sequence[ImageDescriptor], members: list[int]) -> list[Link]:
    """Before a fixed camera, the original of a shifted copy stands out only once the shift is undone."""
    thumbnails = [images[at].thumbnail for at in members]
    moved = _realigned(thumbnails)
    links = _find_links([moved.get(place, each) for place, each in enumerate(thumbnails)], moved)
    return [
        Link(members[link.first], members[link.second], link.similarity, link.change / 2)  # it was resampled twice
        for link in links
        if link.first in moved or link.second in moved
    ]


def _links_by_name(images: Sequence[ImageDescriptor]) -> list[Link]:
    """Frames that were taken far apart are no near copies, but they follow each other in a folder and share a view."""
    order = _in_name_order(images)
    folders = [images[at].name.rpartition("/")[0] for at in order]
    links = [
        Link(order[place], order[place + 1], agreement, math.inf)
        for place, agreement in enumerate(_agreement_with_next([images[at].thumbnail for at in order]))
        if agreement >= _SAME_VIEW and folders[place] == folders[place + 1]
    ]
    frames = {
        at
        for chain in connected(len(images), links)
        if len(chain) < _FEWEST_TO_JUDGE or _drift_by_name([images[at] for at in chain])
        for at in chain
    }
    return [link for link in links if link.first in frames]


def _in_name_order(images: Sequence[ImageDescriptor]) -> list[int]:
    return sorted(range(len(images)), key=lambda at: (natural_key(images[at].name), images[at]))


def _drift_by_name(images: Sequence[ImageDescriptor]) -> bool:
    """Whether images are more alike the closer their names are, as numbered frames are."""
    greys = _as_array(images[at].thumbnail for at in _in_name_order(images))
    far = min(_FAR, len(greys) // 3)
    starts = _evenly_spaced(len(greys) - far, _FAR * _PROBES)
    near_gap, far_gap = (
        np.linalg.norm(greys[starts + step].astype(np.float32) - greys[starts], axis=(1, 2)).mean() for step in (1, far)
    )
    return bool(near_gap < _NEIGHBOURS_BY_NAME * far_gap)


def _lie_on_a_path(images: Collection[ImageDescriptor]) -> bool:
    """Whether each image has only two close neighbours, the frames before and after it, whatever they are named."""
    greys = _as_array(sorted(each.thumbnail for each in images)).reshape(len(images), -1)
    probes = greys[_evenly_spaced(len(greys), _PROBES)]
    blocks = np.array_split(greys, math.ceil(len(greys) / _PROBES**2))
    distances = np.sort(np.hstack([cdist(probes, block) for block in blocks]))
    return bool(np.median(distances[:, 2] / distances[:, _FAR]) < _NEIGHBOURS_ON_A_PATH)


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    return np.arange(0, count, math.ceil(count / most))


def _as_array(thumbnails: Iterable[bytes]) -> np.ndarray:
    """The thumbnails as one array [N, SIDE, SIDE] of bytes."""
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, SIDE, SIDE)


def _find_links(thumbnails: Sequence[bytes], wanted: Iterable[int]) -> list[Link]:
    """Enough links to connect the `wanted` images to all their near copies, directly or in a chain.

    The order of the images makes no difference to which are connected.
    """
    first: dict[bytes, int] = {}
    links = [Link(first[each], at, 1, 0) for at, each in enumerate(thumbnails) if first.setdefault(each, at) != at]
    distinct = sorted(first)
    sought = {thumbnails[at] for at in wanted}
    if len(distinct) > 1:
        for a, b, *measures in _links(_as_array(distinct), np.array([each in sought for each in distinct])):
            links.append(Link(first[distinct[a]], first[distinct[b]], *measures))
    return links


def _agreement_with_next(thumbnails: Sequence[bytes]) -> list[float]:
    """For each image but the last, the correlation of its detail with that of the next, with no alignment."""
    agreements = []
    for rows in _blocks(len(thumbnails) - 1):
        details = _detail(_as_array(thumbnails[rows.start : rows.stop + 1]).astype(np.float32))
        agreements += (details[:-1] * details[1:]).sum((1, 2)).tolist()
    return agreements


def _realigned(thumbnails: Sequence[bytes]) -> dict[int, bytes]:
    """Among images of one view, find those that are shifted against the rest. Gives each moved back, by position."""
    greys = _as_array(thumbnails)
    view = np.median(greys[:: math.ceil(len(greys) / _BLOCK_ROWS)], axis=0).astype(np.float32)
    moved = {}
    for rows in _blocks(len(greys)):
        block = np.concatenate([view[None], greys[rows]], dtype=np.float32)
        details = _detail(block)
        pairs = np.array([(0, at) for at in range(1, len(block))])
        for _, _, at, shift_xy in _best_shifts(details, pairs):
            aligned = _aligned(block[[0, at]], details[[0, at]], shift_xy)
            if aligned is not None and np.nanmean(np.abs(aligned[1] - block[at])) > _FAINT:
                back = np.where(np.isfinite(aligned[1]), aligned[1], view)
                moved[rows.start + at - 1] = back.round().astype(np.uint8).tobytes()
    return moved


def _links(greys: np.ndarray, is_searching: np.ndarray) -> Iterator[Link]:
    """Each round looks outside the groups so far, since a frame's nearest images are soon all in its own."""
    details = np.empty(greys.shape, np.float16)
    layouts = np.empty((len(greys), _LAYOUT_SIDE**2), np.float32)
    for rows in _blocks(len(greys)):
        block = greys[rows].astype(np.float32)
        details[rows], layouts[rows] = _detail(block), _layout(block)
    cells = _cells(layouts)
    groups = DisjointSet(range(len(greys)))
    group_ids = np.arange(len(greys))
    while is_searching.any():
        pairs = _candidates(layouts, cells, group_ids, is_searching)
        is_searching[:] = False
        refused: set[int] = set()
        for correlation, a, b, shift_xy in _best_shifts(details, pairs):
            # Aligning is the slow part, and an image whose best candidate failed hardly has a copy among the rest.
            if not groups.connected(a, b) and refused.isdisjoint((a, b)):
                aligned = _aligned(greys[[a, b]], details[[a, b]], shift_xy)
                if aligned is not None and _gradients_agree(aligned):
                    groups.merge(a, b)
                    yield Link(a, b, correlation, _largest_change(aligned))
                else:
                    refused.update((a, b))
            is_searching[[a, b]] |= groups.connected(a, b)
        group_ids = np.array([groups[at] for at in range(len(greys))])


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS))


def _blurred(images: np.ndarray, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * np.square(np.subtract.outer(range(SIDE), range(SIDE)) / sigma)).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return weights @ images @ weights.T


def _normalised(rows: np.ndarray) -> np.ndarray:
    """Each of `rows` [N, ...] at length 1, unless it is all but zero."""
    lengths = np.sqrt(np.square(rows).sum(tuple(range(1, rows.ndim)), keepdims=True))
    return rows / np.maximum(lengths, 0.01)


def _detail(grey: np.ndarray) -> np.ndarray:
    """Edges and texture [N, SIDE, SIDE] at one contrast everywhere, so that no single outline decides a match."""
    band = _blurred(grey, _FINEST)
    for _ in range(2):  # once would leave the curve of a smooth shading
        band -= _blurred(band, _COARSEST)
    return _normalised(band / np.sqrt(_blurred(np.square(band), _COARSEST) + _FAINT**2))


def _layout(grey: np.ndarray) -> np.ndarray:
    """The lowest frequencies [N, 64], which a small shift hardly changes, without brightness and contrast."""
    frequencies = np.hypot(*np.indices((_LAYOUT_SIDE, _LAYOUT_SIDE), np.float32))
    spectrum = fft.dctn(grey, axes=(1, 2), norm="ortho")[:, :_LAYOUT_SIDE, :_LAYOUT_SIDE]
    return _normalised((spectrum * np.sqrt(frequencies)).reshape(len(grey), -1))


def _cells(layouts: np.ndarray) -> list[np.ndarray]:
    """Overlapping sets of positions, such that images of like layout share one."""
    centres = layouts[::_CELL]
    if len(centres) <= _CELLS_SEARCHED**2:
        return [np.arange(len(layouts))]
    nearest = np.concatenate([_top_k(layouts[rows] @ centres.T, _CELLS_SEARCHED) for rows in _blocks(len(layouts))])
    return [np.flatnonzero((nearest == cell).any(1)) for cell in range(len(centres))]


def _top_k(scores: np.ndarray, count: int) -> np.ndarray:
    """The columns [N, count] of each row's largest `scores`, which are overwritten."""
    columns = []
    for _ in range(count):
        columns.append(scores.argmax(1))
        scores[np.arange(len(scores)), columns[-1]] = -np.inf
    return np.stack(columns, axis=1)


def _candidates(
    layouts: np.ndarray, cells: list[np.ndarray], group_ids: np.ndarray, is_searching: np.ndarray
) -> np.ndarray:
    """Pairs [N, 2] of each image that is searching, and the images of other groups that are most like it."""
    found = []
    for cell in cells:
        searching = cell[is_searching[cell]]
        others = layouts[cell].T
        for rows in _blocks(len(searching)):
            own = searching[rows]
            scores = layouts[own] @ others
            scores[group_ids[own, None] == group_ids[cell]] = -np.inf
            found.append(np.stack([own.repeat(_CANDIDATES), cell[_top_k(scores, _CANDIDATES)].ravel()], axis=1))
    pairs = np.concatenate(found)
    return np.unique(np.sort(pairs[group_ids[pairs[:, 0]] != group_ids[pairs[:, 1]]]), axis=0)


def _best_shifts(details: np.ndarray, pairs: np.ndarray) -> list[tuple[float, int, int, tuple[int, int]]]:
    """The pairs that are worth aligning, best first: their correlation at the best whole shift, and that shift."""
    shifts = np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1)
    promising = []
    for rows in _blocks(len(pairs)):
        first, second = (fft.rfft2(details[column].astype(np.float32)) for column in pairs[rows].T)
        table = fft.irfft2(first.conj() * second)[:, shifts[:, None], shifts].reshape(len(first), -1)
        for at in np.flatnonzero(table.max(1) >= _WORTH_ALIGNING):
            y, x = divmod(table[at].argmax(), len(shifts))
            a, b = pairs[rows][at].tolist()
            promising.append((float(table[at].max()), a, b, (shifts[x], shifts[y])))
    return sorted(promising, reverse=True)


def _aligned(greys: np.ndarray, details: np.ndarray, shift_xy: tuple[int, int]) -> np.ndarray | None:
    """Two images [2, SIDE, SIDE] under the slight affine map that fits best, or None if their detail disagrees.

    The second is NaN where it does not reach.
    """
    warp: np.ndarray = np.column_stack([np.eye(2), shift_xy]).astype(np.float32)
    steps = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, _ECC_STEPS, 0.005)
    first, second = details.astype(np.float32)
    try:
        correlation, warp = cv2.findTransformECC(first, second, warp, cv2.MOTION_AFFINE, steps, _FULL_MASK, 1)
    except cv2.error as error:
        if error.code != cv2.Error.StsNoConv:
            raise
        return None  # OpenCV's way to say that no map fits
    if correlation < _LEAST_CORRELATION or np.abs(warp[:, :2] - np.eye(2)).max() > _MOST_STRETCH:
        return None
    first, second = greys.astype(np.float32)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.stack([first, cv2.warpAffine(second, warp, (SIDE, SIDE), flags=flags, borderValue=(np.nan,))])


def _gradients_agree(aligned: np.ndarray) -> bool:
    slopes = np.stack(np.gradient(aligned, axis=(1, 2)), axis=1).reshape(2, 2, -1)
    slopes = slopes[..., np.isfinite(slopes).all((0, 1))]
    directions = _normalised(slopes / np.sqrt(np.square(slopes).sum(1, keepdims=True) + _FAINT**2))
    return bool(directions.prod(0).sum() >= _LEAST_GRADIENT_AGREEMENT)


def _largest_change(aligned: np.ndarray) -> float:
    """The largest difference of two images, apart from exposure, resampled edges and the border that a shift fills."""
    first, second = aligned[:, _BORDER:-_BORDER, _BORDER:-_BORDER]
    shared = np.isfinite(second)
    own, other = first[shared], second[shared]
    gain = (own.std() + _FAINT) / (other.std() + _FAINT)
    second = np.where(shared, (second - other.mean()) * gain + own.mean(), first)
    edges = np.maximum(*(cv2.morphologyEx(each, cv2.MORPH_GRADIENT, np.ones((3, 3))) for each in (first, second)))
    return float((np.abs(first - second) - _RESAMPLING_ERROR * edges).max())
