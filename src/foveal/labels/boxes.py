"""Boxes [N, 4] of left, top, right and bottom."""

import numpy as np
import shapely


def sides(xyxy: np.ndarray) -> np.ndarray:
    """The widths and heights [..., 2]. A box whose corners are the wrong way round has none."""
    return (xyxy[..., 2:] - xyxy[..., :2]).clip(min=0)


def areas(xyxy: np.ndarray) -> np.ndarray:
    return sides(xyxy).prod(-1)


def centres(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def clipped(xyxy: np.ndarray, window: np.ndarray | tuple[float, ...]) -> np.ndarray:
    """The part of each box that lies in the box `window`."""
    return xyxy.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))


def paired_iou(ones: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """The IoU [N] of each box with the other of its row. With a crowd, it is the share of the box that lies in it."""
    shared = areas(np.hstack([np.maximum(ones, others)[:, :2], np.minimum(ones, others)[:, 2:]]))
    union = np.where(is_crowd, areas(ones), areas(ones) + areas(others) - shared)
    return np.divide(shared, union, out=np.zeros(len(ones)), where=shared > 0)


def touching(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The indices [2, P] of the pairs that touch, in the order of `ones`. The work grows with P, and not with N × M."""
    return shapely.STRtree(shapely.box(*others.T)).query(shapely.box(*ones.T))


def intersections(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area [N, M] that each pair shares."""
    width = np.minimum.outer(ones[:, 2], others[:, 2]) - np.maximum.outer(ones[:, 0], others[:, 0])
    height = np.minimum.outer(ones[:, 3], others[:, 3]) - np.maximum.outer(ones[:, 1], others[:, 1])
    return width.clip(min=0) * height.clip(min=0)


def iou(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over union [N, M] of each pair. It is 0 for two empty boxes."""
    shared = intersections(ones, others)
    return shared / np.maximum(np.add.outer(areas(ones), areas(others)) - shared, np.finfo(np.float32).tiny)
