"""Polygons [N, 2] of x, y in pixels, where the first pixel spans (0, 0) to (1, 1)."""

import itertools

import numpy as np


def rectangle(corner: np.ndarray, opposite: np.ndarray) -> np.ndarray:
    (x0, y0), (x1, y1) = corner, opposite
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def ellipse(centre: np.ndarray, radius_x: float, radius_y: float, radians: float = 0.0) -> np.ndarray:
    """An ellipse turned clockwise on the screen, with enough vertices to stay within 0.05 px of the curve."""
    count = max(16, int(10 * np.sqrt(max(abs(radius_x), abs(radius_y)))) + 1)
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    points = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * radians)
    return np.column_stack([points.real, points.imag]) + centre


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
