"""Boxes [N, 4] of left, top, right and bottom."""

import numpy as np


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


def intersections(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area [N, M] that each pair shares."""
    width = np.minimum.outer(ones[:, 2], others[:, 2]) - np.maximum.outer(ones[:, 0], others[:, 0])
    height = np.minimum.outer(ones[:, 3], others[:, 3]) - np.maximum.outer(ones[:, 1], others[:, 1])
    return width.clip(min=0) * height.clip(min=0)


def iou(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over union [N, M] of each pair. It is 0 for two empty boxes."""
    shared = intersections(ones, others)
    return shared / np.maximum(np.add.outer(areas(ones), areas(others)) - shared, np.finfo(np.float32).tiny)
