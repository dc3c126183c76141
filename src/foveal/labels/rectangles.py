"""Rotated boxes, by their corners [N, 4, 2].

Their other form is "turned" [N, 5]: the left, top, right and bottom of an upright box, and the angle in radians by
which it is turned clockwise about its centre. Points are complex numbers in between, as a product turns those.
"""

import numpy as np
import shapely

from foveal.labels import boxes
from foveal.labels.labels import Objects

CORNERS = ((0, 1), (2, 1), (2, 3), (0, 3))
"""The columns of `xyxy` that hold each corner, clockwise from the top left."""


def corners_of(objects: Objects) -> np.ndarray:
    """Each object's corners, which are those of its upright box if it has no others."""
    upright = objects.xyxy[:, CORNERS]
    return upright if objects.corners is None else np.where(np.isnan(objects.corners), upright, objects.corners)


def as_turned(corners: np.ndarray) -> np.ndarray:
    """The nearest rectangle to each quadrilateral by least squares, turned by at most 45° either way."""
    a, b, c, d = _complex(corners).T
    centre, one, other = (a + b + c + d) / 4, (b + c - a - d) / 4, (c + d - a - b) / 4
    exact = np.angle(one**2 - other**2) / 2
    halves = np.abs([(one * np.exp(-1j * exact)).real, (other * np.exp(-1j * exact)).imag])
    quarters = np.round(exact / (np.pi / 2))
    halves = np.where(quarters % 2, halves[::-1], halves).T
    return np.column_stack([_real(centre) - halves, _real(centre) + halves, exact - quarters * np.pi / 2])


def as_corners(turned: np.ndarray) -> np.ndarray:
    centre = _complex(boxes.centres(turned[:, :4]))[:, None]
    return _real(centre + (_complex(turned[:, CORNERS]) - centre) * np.exp(1j * turned[:, 4:]))


def rectified(corners: np.ndarray) -> np.ndarray:
    """True rectangles, which a mirror or an uneven resize does not leave, in the order of `CORNERS` before the turn."""
    return as_corners(as_turned(corners))


def around(corners: np.ndarray) -> np.ndarray:
    """The upright box [N, 4] around each."""
    return np.hstack([corners.min(1), corners.max(1)])


def shapes(corners: np.ndarray, windows: np.ndarray | None = None) -> np.ndarray:
    """Each as shapely's polygon, or the part of it that lies in the upright box of its row of `windows` [N, 4]."""
    whole = shapely.convex_hull(shapely.linestrings(corners))
    return whole if windows is None else shapely.intersection(whole, shapely.box(*windows.T))


def areas(objects: Objects) -> np.ndarray:
    """The area of each object's rotated box, or of its upright one."""
    return boxes.areas(objects.xyxy) if objects.corners is None else shapely.area(shapes(corners_of(objects)))


def paired_iou(ones: Objects, others: Objects, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """As `boxes.paired_iou`, but the exact IoU of the rotated boxes if both sides have them."""
    if ones.corners is None or others.corners is None:
        return boxes.paired_iou(ones.xyxy, others.xyxy, is_crowd)
    return iou_of_shapes(shapes(corners_of(ones)), shapes(corners_of(others)), is_crowd)


def iou_of_shapes(ones: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    shared = shapely.area(shapely.intersection(ones, others))
    union = shapely.area(ones) + np.where(is_crowd, 0, shapely.area(others) - shared)
    return np.divide(shared, union, out=np.zeros(len(ones)), where=shared > 0)


def cut(turned: np.ndarray, window: tuple[float, ...]) -> np.ndarray:
    """Each turned box, shrunk at its own angle until it just holds its part of `window`. It is empty if it has none."""
    corners, direction = as_corners(turned), np.exp(1j * turned[:, 4])
    points, rows = shapely.get_coordinates(shapes(corners, np.array([window])), return_index=True)
    upright = _real(_complex(points) / direction[rows])
    least, most = np.zeros((2, len(turned), 2))
    present, firsts = np.unique(rows, return_index=True)
    least[present], most[present] = np.minimum.reduceat(upright, firsts), np.maximum.reduceat(upright, firsts)
    centre, halves = _real(_complex(least + most) / 2 * direction), (most - least) / 2
    return np.column_stack([centre - halves, centre + halves, turned[:, 4]])


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]


def _real(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)
