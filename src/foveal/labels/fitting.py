"""The polygon that encloses the most gain for the fewest vertices.

By the divergence theorem, the gain inside a polygon is a sum over its edges. So dynamic programming can choose
among the points of a contour, and then move the chosen ones, which takes them into corners that a mask rounds off.
"""

import functools

import cv2
import numpy as np

from foveal.labels.polygons import cross, signed_area, untangled

_CANDIDATES = 56
"""The least number of a contour's points to choose among. The time of choosing grows with its square."""
_SAMPLES = 8
"""The number of samples along each edge. The field is smooth, so few are enough."""
_PADDING = 8
_MOVES = np.array([(x, y) for x in (0, -1, 1) for y in (0, -1, 1)], np.float32)
_PASSES = ((2.0, 1.0), (1.0, 0.4))
"""The strides by which vertices move, after each choice of them."""
_SMALLEST_PART = 0.12
"""A part with less than this share of the largest one's area is not worth the vertices of a bridge."""


def fit_polygon(
    gain: np.ndarray, vertex_cost: float, fixed: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Vertices [N, 2] around the positive part of `gain` [H, W], and each one's row in `fixed` [K, 2] or -1.

    `vertex_cost` is a share of the positive area. The free vertices stay within `bounds`, [[x0, y0], [x1, y1]].
    None if no pixel has a gain.
    """
    contour = _contour(gain)
    if contour is None:
        return None
    edges = _EdgeGains(gain)
    cost = vertex_cost * np.count_nonzero(gain > 0)
    points, sources = _with_fixed(_thinned(contour, _CANDIDATES + int(0.02 / max(vertex_cost, 2e-4))), fixed)
    for strides in _PASSES:  # a vertex that has moved into a corner may make its neighbour idle
        chosen = _best_cycle(edges, points, sources >= 0, cost)
        if (order := untangled(points[chosen], sources[chosen] >= 0)) is not None:
            chosen = chosen[order][:: 1 if signed_area(points[chosen][order]) > 0 else -1]
        points, sources = points[chosen], sources[chosen]
        for stride in strides:
            points = _kept_simple(points, _moved(edges, points, sources >= 0, stride, bounds))
            if stride == 1:
                points, sources = _sharpened(edges, points, sources, cost, bounds)
    return points.astype(float), sources


class _EdgeGains:
    """The flux through a segment of a field whose divergence is the gain."""

    def __init__(self, gain: np.ndarray) -> None:
        padded = np.pad(gain, _PADDING, constant_values=gain.min())
        self._mean = float(padded.mean())
        field = np.fft.irfft2(np.fft.rfft2(padded) * _inverse_divergence(padded.shape), padded.shape)
        self._field = np.ascontiguousarray(field.transpose(1, 2, 0), np.float32)

    def __call__(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The gain of each segment [..., 2] of a polygon that runs clockwise on the screen."""
        starts, ends = np.broadcast_arrays(starts, ends)
        a, b = starts.reshape(-1, 2), ends.reshape(-1, 2)
        shares = (np.arange(_SAMPLES, dtype=np.float32) + 0.5) / _SAMPLES
        x, y = (a[:, [axis]] + (b - a)[:, [axis]] * shares + np.float32(_PADDING - 0.5) for axis in (0, 1))
        sampled = cv2.remap(self._field, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        field = np.einsum("nsc->nc", sampled) / _SAMPLES
        flux = cross(field, b - a)
        # A periodic field cannot carry the mean, so that goes by the area.
        return (flux + self._mean * cross(a, b) / 2).reshape(starts.shape[:-1])


@functools.lru_cache(maxsize=4)
def _inverse_divergence(shape: tuple[int, int]) -> np.ndarray:
    x, y = np.meshgrid(2 * np.pi * np.fft.rfftfreq(shape[1]), 2 * np.pi * np.fft.fftfreq(shape[0]))
    return (-1j * np.stack([x, y]) / np.maximum(x * x + y * y, 1e-12)).astype(np.complex64)


def _contour(gain: np.ndarray) -> np.ndarray | None:
    """One ring, clockwise on the screen, around the larger parts and the bridges between them."""
    inside = (gain > 0).astype(np.uint8)
    rings = sorted(_rings(inside), key=cv2.contourArea, reverse=True)
    if not rings or cv2.contourArea(rings[0]) < 2:
        return None
    joined = rings[0]
    for ring in rings[1:]:
        if cv2.contourArea(ring) > _SMALLEST_PART * cv2.contourArea(rings[0]):
            distances = np.square(joined[:, None] - ring).sum(axis=2)
            own, other = np.unravel_index(distances.argmin(), distances.shape)
            cv2.line(inside, joined[own].tolist(), ring[other].tolist(), 1, 3)
            joined = np.concatenate([joined, ring])
    return max(_rings(inside), key=cv2.contourArea)[::-1].astype(np.float32) + 0.5


def _rings(inside: np.ndarray) -> list[np.ndarray]:
    return [ring[:, 0] for ring in cv2.findContours(inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]]


def _thinned(contour: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced points, starting from the outermost, which is a corner if there is any."""
    first = np.square(contour - contour.mean(axis=0)).sum(axis=1).argmax()
    steps = np.unique(np.arange(count) * len(contour) // count)
    return contour[(first + steps) % len(contour)]


def _with_fixed(points: np.ndarray, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Insert each fixed vertex where it lengthens the ring least. Each vertex's row in `fixed`, or -1, comes too."""
    sources = np.full(len(points), -1)
    for row, vertex in enumerate(fixed):
        reach = np.linalg.norm(points - vertex, axis=1)
        detours = reach + np.roll(reach, -1) - np.linalg.norm(points - np.roll(points, -1, axis=0), axis=1)
        at = int(detours.argmin()) + 1
        points, sources = np.insert(points, at, vertex, axis=0), np.insert(sources, at, row)
    return points, sources


def _best_cycle(edges: _EdgeGains, points: np.ndarray, is_fixed: np.ndarray, cost: float) -> np.ndarray:
    """The positions of the best three or more of `points`, among them all that are fixed."""
    count = len(points)
    first = int(is_fixed.argmax()) if is_fixed.any() else _sharpest(points)
    order = (first + np.arange(count + 1)) % count
    starts, ends = np.triu_indices(count + 1, 1)
    passed = np.cumsum(is_fixed[order])
    allowed = passed[ends - 1] == passed[starts]
    starts, ends = starts[allowed], ends[allowed]
    gains = np.full((count + 1, count + 1), -np.inf)
    gains[starts, ends] = edges(points[order[starts]], points[order[ends]])

    totals = gains[0]
    parents = []
    best, best_total = 0, -np.inf
    for vertices in range(2, count + 1):
        paths = totals[:, None] + gains
        parents.append(paths.argmax(axis=0))
        totals = paths.max(axis=0)
        if vertices >= 3 and totals[-1] - vertices * cost > best_total:
            best, best_total = len(parents), totals[-1] - vertices * cost
        elif best and len(parents) > best + 4:
            break
    path = [count]
    for parent in reversed(parents[:best]):
        path.append(parent[path[-1]])
    return order[[0, *path[:0:-1]]]


def _sharpest(points: np.ndarray) -> int:
    """The vertex that spans the largest triangle with its neighbours; of a dense ring, the first."""
    if len(points) > _CANDIDATES // 2:
        return 0
    before, after = points - np.roll(points, 1, axis=0), np.roll(points, -1, axis=0) - points
    return int(cross(before, after).argmax())


def _sharpened(
    edges: _EdgeGains, points: np.ndarray, sources: np.ndarray, cost: float, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where an edge only cuts a corner off, its ends become the one vertex in which its neighbours meet."""
    while len(points) > 3:
        before, start, end, after = (np.roll(points, -shift, axis=0) for shift in (-1, 0, 1, 2))
        entering, leaving, across = start - before, after - end, end - start
        turns = cross(entering, leaving)
        reach = cross(across, leaving) / np.where(np.abs(turns) < 1e-3, np.inf, turns)
        corners = np.clip(start + reach[:, None] * entering, *bounds).astype(np.float32)
        sides = edges(np.stack([before, corners, before, start, end]), np.stack([corners, after, start, end, after]))
        is_near = np.linalg.norm(corners - start, axis=1) < 3 * np.linalg.norm(across, axis=1)
        is_free = (sources < 0) & (np.roll(sources, -1) < 0)
        changes = np.where(is_near & is_free, sides[:2].sum(axis=0) - sides[2:].sum(axis=0) + cost, 0)
        for at in np.argsort(-changes)[: np.count_nonzero(changes > 0)]:
            kept = np.arange(len(points)) != (at + 1) % len(points)
            merged = np.where(np.arange(len(points))[:, None] == at, corners, points)[kept]
            if signed_area(merged) > 0 and not _crossing(merged).any():
                points, sources = merged, sources[kept]
                break
        else:
            break
    return points, sources


def _kept_simple(points: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Take back the moves that make edges cross: a loop that runs backwards would gain by what it should avoid."""
    while (crossing := _crossing(moved)).any():
        taken_back = (crossing | np.roll(crossing, 1)) & (moved != points).any(axis=1)
        if not taken_back.any():
            break
        moved = np.where(taken_back[:, None], points, moved)
    return moved if signed_area(moved) > 0 else points


def _crossing(points: np.ndarray) -> np.ndarray:
    """Which edges meet one that is not their neighbour."""
    ring = np.concatenate([points, points[:1]])
    sides = cross(np.diff(ring, axis=0)[:, None], ring - points[:, None])
    straddles = (sides[:, :-1] * sides[:, 1:] <= 0) & (sides[:, :-1] != sides[:, 1:])
    gaps = np.subtract.outer(*[np.arange(len(points))] * 2) % len(points)
    return (straddles & straddles.T & (gaps > 1) & (gaps < len(points) - 1)).any(axis=1)


def _moved(
    edges: _EdgeGains, points: np.ndarray, is_fixed: np.ndarray, stride: float, bounds: np.ndarray
) -> np.ndarray:
    """The best joint move of all free vertices by up to one stride."""
    options = np.clip(points[:, None] + stride * _MOVES, *bounds.astype(np.float32))
    options[is_fixed] = points[is_fixed, None]
    starts, ends = options[:, :, None], np.roll(options, -1, axis=0)[:, None]
    # The pull of length keeps the two sides of a thin bridge from passing each other for a sliver of gain.
    gains = edges(starts, ends) - 0.02 * np.linalg.norm(ends - starts, axis=-1)
    totals = gains[0]  # by the first vertex's move, and the latest one's
    parents = []
    for gain in gains[1:]:
        paths = totals[:, :, None] + gain
        parents.append(paths.argmax(axis=1))
        totals = paths.max(axis=1)
    moves = [int(totals.diagonal().argmax())]
    for parent in reversed(parents):
        moves.append(parent[moves[0], moves[-1]])
    return options[np.arange(len(points)), [moves[0], *moves[:0:-1]]]
