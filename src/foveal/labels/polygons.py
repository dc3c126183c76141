"""Polygons [N, 2] of x, y in pixels, where the first pixel spans (0, 0) to (1, 1)."""

import itertools
from collections.abc import Iterable

import cv2
import numpy as np
import shapely

_ROUNDING = 1e-9
"""What arithmetic leaves of no difference at all, as a share of a length."""
_TIE = 1e-6
"""Areas that differ by less than this share are equal, as those of a right triangle's two rectangles are."""
_LEAST_TURN = 1e-4
"""An edge that is within this many radians of an axis lies along it, but for the rounding of its file."""


def rectangle(corner: np.ndarray, opposite: np.ndarray) -> np.ndarray:
    (x0, y0), (x1, y1) = corner, opposite
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def extent(points: np.ndarray) -> np.ndarray:
    """The top left and bottom right corners [2, 2] of the smallest upright box around `points` [N, 2]."""
    return np.array([points.min(axis=0), points.max(axis=0)])


def turned(points: np.ndarray, radians: float) -> np.ndarray:
    """Points [N, 2] turned clockwise on the screen, about the origin."""
    moved = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * radians)
    return np.column_stack([moved.real, moved.imag])


def smallest_rectangle(points: np.ndarray) -> np.ndarray:
    """The corners [4, 2] of the rectangle of least area around `points` [N, 2], at any angle.

    They run clockwise on the screen, from the one nearest to the first point. A rectangle comes back as it is.
    Of several with that area, it has the least perimeter.
    """
    if len(points) == 4 and are_rectangles(points):
        return points.astype(float)
    places = points[:, 0] + 1j * points[:, 1]
    hull = places[cv2.convexHull((points - points[0]).astype(np.float32), returnPoints=False).ravel()]
    # One side of it lies along an edge of the hull.
    directions = np.exp(1j * np.angle(np.roll(hull, -1) - hull))
    aligned = hull / directions[:, None]
    widths, heights = np.ptp(aligned.real, axis=1), np.ptp(aligned.imag, axis=1)
    is_least = widths * heights <= (widths * heights).min() * (1 + _TIE)
    best = np.where(is_least, widths + heights, np.inf).argmin()
    upright = rectangle(*extent(np.column_stack([aligned[best].real, aligned[best].imag])))
    corners = turned(upright, np.angle(directions[best]))
    return np.roll(corners, -np.square(corners - points[0]).sum(axis=1).argmin(), axis=0)


def are_rectangles(corners: np.ndarray) -> np.ndarray:
    """Whether each quadrilateral [..., 4, 2] is a rectangle, whose corners are equally far from its centre."""
    spokes = corners - corners.mean(axis=-2, keepdims=True)
    lengths = np.linalg.norm(spokes, axis=-1)
    misses = np.linalg.norm(spokes[..., 0, :] + spokes[..., 2, :], axis=-1) + np.ptp(lengths, axis=-1)
    return misses <= _ROUNDING * lengths.max(axis=-1)


def are_turned(corners: np.ndarray) -> np.ndarray:
    """Whether each quadrilateral [..., 4, 2] has an edge that is neither level nor plumb."""
    edges = np.abs(np.roll(corners, -1, axis=-2) - corners)
    return (edges.min(axis=-1) > _LEAST_TURN * edges.max(axis=-1)).any(axis=-1)


def rectangle_around(mask: np.ndarray) -> np.ndarray:
    """The `smallest_rectangle` [4, 2] that holds the whole of each pixel of `mask` [H, W], which has some."""
    rows = np.flatnonzero(mask.any(axis=1))
    ends = mask[rows].argmax(axis=1), mask.shape[1] - mask[rows, ::-1].argmax(axis=1)
    return smallest_rectangle(np.concatenate([np.column_stack([x, y]) for x in ends for y in (rows, rows + 1)]))


def ellipse(centre: np.ndarray, radius_x: float, radius_y: float, radians: float = 0.0) -> np.ndarray:
    """An ellipse turned clockwise on the screen, with enough vertices to stay within 0.05 px of the curve."""
    count = max(16, int(10 * np.sqrt(max(abs(radius_x), abs(radius_y)))) + 1)
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return turned(np.column_stack([radius_x * np.cos(angles), radius_y * np.sin(angles)]), radians) + centre


def stroke(path: np.ndarray, width: float) -> list[np.ndarray]:
    """Polygons whose union is a line of this width along `path` [N, 2], with round joints."""
    pieces = [ellipse(joint, width / 2, width / 2) for joint in path[1:-1]]
    for start, end in itertools.pairwise(path):
        dx, dy = end - start
        if length := np.hypot(dx, dy):
            side = np.array([-dy, dx]) * (width / 2 / length)
            pieces.append(np.array([start + side, end + side, end - side, start - side]))
    return pieces


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Rings along the pixel edges of `mask` [H, W], which give it back exactly under the even-odd rule."""
    padded = np.pad(mask.astype(bool), 1)
    # The boundary turns where an odd number of the four pixels around a grid point is inside. Along
    # each row, and along each column, such corners pair up in order as the two ends of an edge.
    y, x = np.nonzero(padded[:-1, :-1] ^ padded[:-1, 1:] ^ padded[1:, :-1] ^ padded[1:, 1:])
    by_column = np.lexsort((y, x))
    vertical = np.empty_like(by_column)
    vertical[by_column] = by_column[np.arange(len(x)) ^ 1]

    rings = []
    visited = np.zeros(len(x), bool)
    for corner in range(len(x)):
        ring = []
        while not visited[corner]:
            ring += [corner, corner ^ 1]
            visited[corner] = visited[corner ^ 1] = True
            corner = vertical[corner ^ 1]
        if ring:
            rings.append(np.column_stack([x[ring], y[ring]]).astype(float))
    return rings


def bridge(rings: list[np.ndarray]) -> np.ndarray:
    """One polygon that fills as all the rings do: each is reached by a bridge of no width, there and back."""
    joined = rings[0]
    for ring in rings[1:]:
        nearest = int(np.square(joined - ring[0]).sum(axis=1).argmin())
        joined = np.concatenate([joined[: nearest + 1], ring, ring[:1], joined[nearest:]])
    return joined


def clipped(rings: Iterable[np.ndarray], size: tuple[int, int]) -> list[np.ndarray]:
    """The pieces of polygons that lie in an image of `size`."""
    pieces = []
    for ring in rings:
        if np.array_equal(ring, ring.clip(0, size)):
            pieces.append(ring)
            continue
        inside = shapely.make_valid(shapely.Polygon(ring)).intersection(shapely.box(0, 0, *size))
        for piece in shapely.get_parts(inside):
            if piece.area:
                pieces.append(bridge([np.array(each.coords[:-1]) for each in shapely.get_rings(piece)]))
    return pieces


def signed_area(polygon: np.ndarray) -> float:
    """The area, which is positive if the polygon runs clockwise on the screen."""
    return float(cross(polygon - polygon[0], np.roll(polygon, -1, axis=0) - polygon[0]).sum() / 2)


def clockwise(polygon: np.ndarray) -> np.ndarray:
    return polygon if signed_area(polygon) >= 0 else polygon[::-1]


def simplified(polygon: np.ndarray, most: int, smallest: float = 0.0) -> np.ndarray:
    """At most `most` of the vertices, none of which spans less than the area `smallest` with its neighbours."""
    while len(polygon) > 3:
        areas = np.abs(cross(polygon - np.roll(polygon, 1, axis=0), np.roll(polygon, -1, axis=0) - polygon)) / 2
        if len(polygon) <= most and areas.min() >= smallest:
            break
        polygon = np.delete(polygon, areas.argmin(), axis=0)
    return polygon


def nearest_on_edges(polygon: np.ndarray, point: np.ndarray) -> np.ndarray:
    """For each edge, which starts at the vertex of its number, the place [N, 2] on it that is nearest to `point`.

    Several points [K, 1, 2] give places [K, N, 2].
    """
    along = np.roll(polygon, -1, axis=0) - polygon
    shares = ((point - polygon) * along).sum(axis=-1) / np.maximum(np.square(along).sum(axis=1), 1e-24)
    return polygon + shares.clip(0, 1)[..., None] * along


def nearest_edge(polygon: np.ndarray, point: np.ndarray) -> int:
    return int(np.square(nearest_on_edges(polygon, point) - point).sum(axis=1).argmin())


def with_inserted(
    polygon: np.ndarray, marks: np.ndarray, points: np.ndarray, rows: Iterable[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Insert these `rows` of `points`, each into the nearest edge, and insert its row at that place of `marks` [N]."""
    for row in rows:
        at = nearest_edge(polygon, points[row]) + 1
        polygon, marks = np.insert(polygon, at, points[row], axis=0), np.insert(marks, at, row)
    return polygon, marks


def is_simple(polygon: np.ndarray) -> bool:
    """Whether it has an area, and no edge meets another but at their shared end."""
    repeats = (polygon == np.roll(polygon, 1, axis=0)).all(axis=1).any()
    return len(polygon) >= 3 and not repeats and bool(shapely.Polygon(polygon).is_valid)


def untangled(polygon: np.ndarray, keep: np.ndarray) -> np.ndarray | None:
    """Positions of vertices, among them all that `keep` marks, that form a simple polygon. None if none is found."""
    order = np.arange(len(polygon))
    while len(order) >= 3:
        ring = polygon[order]
        if is_simple(ring):
            return order
        lines = shapely.linestrings(np.stack([ring, np.roll(ring, -1, axis=0)], axis=1))
        # Two vertices in one place, or an edge that touches or runs back along another: drop a vertex there.
        touching = shapely.intersects(shapely.points(ring)[:, None], lines).sum(axis=1) > 2
        if len(loose := np.flatnonzero(touching & ~keep[order])):
            order = np.delete(order, loose[0])
        elif len(crossings := np.argwhere(np.triu(shapely.crosses(lines[:, None], lines[None])))):
            first, second = crossings[0] + 1  # reversing what lies between shortens the ring, so this ends
            order[first:second] = order[first:second][::-1]
        else:
            around = ring - ring.mean(axis=0)
            order = order[np.argsort(np.arctan2(around[:, 1], around[:, 0]))]
            return order if is_simple(polygon[order]) else None
    return None


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
