"""Binary masks as COCO run-length encodings, which stay small however large the image is.

An RLE is `{"size": [height, width], "counts": str}`. Its runs go down each column in turn, and
alternate between outside and inside, starting outside. Sizes passed as arguments are (width, height).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco

Rle = dict[str, Any]
Size = tuple[int, int]


def encode(mask: np.ndarray) -> Rle:
    """The RLE of the non-zero pixels of `mask` [H, W]."""
    return _as_text(coco.encode(np.asfortranarray(mask.astype(bool, copy=False), dtype=np.uint8)))


def decode(rle: Rle) -> np.ndarray:
    """The mask [H, W] of bool."""
    height, width = rle["size"]
    lengths = runs(rle)
    columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height)
    return np.ascontiguousarray(columns.T)


def area(rle: Rle) -> int:
    return int(coco.area(rle))


def runs(rle: Rle) -> np.ndarray:
    """The lengths of the runs.

    Each is stored as signed groups of five bits, lowest first, in which a sixth bit says that more
    follow. From the fourth on, it is the difference from the length two places before.
    """
    codes = np.frombuffer(rle["counts"].encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its run lengths are damaged")
    ends = np.flatnonzero(codes & 32 == 0) + 1
    groups = np.diff(ends, prepend=0)
    starts = ends - groups
    place = np.arange(len(codes)) - np.repeat(starts, groups)
    lengths = np.add.reduceat((codes & 31) << 5 * place, starts)
    lengths -= (codes[ends - 1] >> 4 & 1) << 5 * groups
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def from_runs(lengths: Sequence[int] | np.ndarray, size: Size) -> Rle:
    """The RLE with these run lengths, which must cover the image exactly."""
    width, height = size
    counts = np.asarray(lengths, np.int64)
    if min(size) < 1 or counts.ndim != 1 or (counts < 0).any() or counts.sum() != width * height:
        raise ValueError(f"its run lengths do not add up to {width}×{height} pixels")
    return _as_text(coco.frPyObjects([{"size": [height, width], "counts": counts.tolist()}], height, width)[0])


def from_polygons(polygons: Sequence[np.ndarray], size: Size) -> Rle:
    """The union of polygons [N, 2] of x, y, with N of 3 or more, filled as pycocotools fills them."""
    width, height = size
    flat = [polygon.astype(float).ravel().tolist() for polygon in polygons]
    return union([_as_text(rle) for rle in coco.frPyObjects(flat, height, width)])


def from_patch(patch: np.ndarray, left: int, top: int, size: Size) -> Rle:
    """The RLE of a small mask placed in an image. What falls outside is cut off."""
    width, height = size
    columns, rows = np.nonzero(patch.T)
    x, y = columns + left, rows + top
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    positions = (x * height + y)[inside]
    starts = positions[np.diff(positions, prepend=-2) != 1]
    ends = positions[np.diff(positions, append=-2) != 1] + 1
    return _from_spans(starts, ends, size)


def from_ids(ids: np.ndarray) -> dict[int, Rle]:
    """The RLE of each value in `ids` [H, W], in rising order, from one pass over the pixels."""
    height, width = ids.shape
    flat = ids.ravel(order="F")
    edges = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    order = np.argsort(flat[edges[:-1]], kind="stable")
    values, firsts = np.unique(flat[edges[order]], return_index=True)
    return {
        int(value): _from_spans(edges[own], edges[own + 1], (width, height))
        for value, own in zip(values, np.split(order, firsts[1:]), strict=True)
    }


def union(rles: Sequence[Rle]) -> Rle:
    return rles[0] if len(rles) == 1 else _as_text(coco.merge(list(rles)))


def pixels(rle: Rle) -> np.ndarray:
    """The positions of the mask's pixels in `image.ravel(order="F")`."""
    lengths = runs(rle)
    inside = lengths[1::2]
    outside_before = lengths[::2].cumsum()[: len(inside)]
    return np.arange(inside.sum()) + np.repeat(outside_before, inside)


def box_xywh(rle: Rle) -> tuple[int, int, int, int]:
    """The smallest box that holds the mask."""
    x, y, width, height = (int(value) for value in coco.toBbox(rle))
    return x, y, width, height


def patch(rle: Rle) -> tuple[np.ndarray, int, int]:
    """The mask within its box, and that box's left and top."""
    left, top, width, height = box_xywh(rle)
    columns, rows = np.divmod(pixels(rle), rle["size"][0])
    inside = np.zeros((height, width), bool)
    inside[rows - top, columns - left] = True
    return inside, left, top


def iou(rles: Sequence[Rle], other: Rle) -> np.ndarray:
    """The intersection over union [N] of each of `rles` with `other`."""
    return np.asarray(coco.iou(list(rles), [other], [0])).reshape(len(rles))


def polygon_ious(polygons: Sequence[np.ndarray], other: Rle) -> np.ndarray:
    """The IoU [N] of each of `polygons` with `other`. One of under three vertices has none of it."""
    filled = [at for at, polygon in enumerate(polygons) if len(polygon) >= 3]
    ious = np.zeros(len(polygons))
    if filled:
        ious[filled] = iou(coco.frPyObjects([polygons[at].ravel().tolist() for at in filled], *other["size"]), other)
    return ious


def paint(rles: Sequence[Rle], values: Sequence[int], size: Size, background: int = 0) -> np.ndarray:
    """A map [H, W] of int32 with each mask's value on its pixels; later masks cover earlier ones."""
    width, height = size
    canvas = np.full(width * height, background, np.int32)
    for rle, value in zip(rles, values, strict=True):
        canvas[pixels(rle)] = value
    return np.ascontiguousarray(canvas.reshape(width, height).T)


def _from_spans(starts: np.ndarray, ends: np.ndarray, size: Size) -> Rle:
    lengths = np.diff(np.column_stack([starts, ends]).ravel(), prepend=0, append=size[0] * size[1])
    return from_runs(lengths if lengths[-1] else lengths[:-1], size)


def _as_text(rle: Rle) -> Rle:
    counts = rle["counts"]
    return {
        "size": [int(side) for side in rle["size"]],
        "counts": counts if isinstance(counts, str) else counts.decode("ascii"),
    }
