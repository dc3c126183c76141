"""Raw `.bin` scans: 32-bit floats with no header, so the values must show how many fields a point has."""

from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.clouds.attributes import Contents
from foveal.clouds.fields import FEWEST_POINTS, AmbiguousFields, Fields, require_few

_COUNTS = range(3, 13)
_MOST_USUAL = 7
_KITTI_FIELDS = 4
_NUSCENES_FIELDS = 5
_AGAINST_UNUSUAL = 0.3
"""How much more information, in nats, a count past the usual ones must show."""
_SAMPLES = 20_000
_BINS = 12
_SLIGHT = 0.01
"""A gain in information, in nats, that is no sign of more fields."""
_BY_ALTERNATION = 0.4
"""A scanner that alternates between high and low lasers makes two points look like one, by up to this many nats."""


def read_raw(path: Path, fields: Fields | None, with_attributes: bool) -> Contents:
    with path.open("rb") as file:
        if file.read(4) == b"CCB2":
            raise UsageError(f"{path} is a CloudCompare project, which foveal does not read. Save it as PLY or E57.")
    if path.stat().st_size % 4:
        raise ValueError("a raw scan has 4 bytes for each field, such as 16 bytes for x, y, z and intensity")
    values = np.memmap(path, "<f4", "r")
    counts = [fields.count] if fields else _plausible_counts(values)
    whole = [count for count in counts if len(values) % count == 0]
    if len(counts) > 2 and _KITTI_FIELDS in whole:  # the values show nothing, as in generated points
        whole = [_KITTI_FIELDS]
    if not whole:
        raise ValueError(f"its points have {counts[0]} fields, and its {len(values):,} numbers end within a point")
    require_few(len(values) // whole[0])
    rows = values.reshape(-1, whole[0])
    points = rows[:, fields.xyz if fields else slice(3)]
    # The bits of other types, taken for floats, have any exponent. The largest float marks a missing return.
    sizes = np.abs(points[:: len(points) // _SAMPLES + 1])
    if np.mean(((sizes > 1e12) & (sizes < 3e38)) | ((sizes > 0) & (sizes < 1e-30))) > 0.05:
        raise UsageError(f"{path} does not hold its points as little-endian 32-bit floats. Save them as PLY or .npy.")
    if len(whole) > 1 and len(points) >= FEWEST_POINTS:
        readings = [f"{len(values) // n:,} points of {n} fields (--fields {'xyz'.ljust(n, 'i')})" for n in whole]
        raise AmbiguousFields(f"{path} may hold {' or '.join(readings)}. Pass the flag that is right.")
    usual = {"intensity": 3} if whole[0] in (_KITTI_FIELDS, _NUSCENES_FIELDS) else {}
    columns = (fields.attributes if fields else usual) if with_attributes else {}
    return Contents(points, {name: np.array(rows[:, at]) for name, at in columns.items()})


def _plausible_counts(values: np.ndarray) -> list[int]:
    """Under the right count each column has values of its own kind. Under a wrong one, all are much the same mix."""
    places = np.random.default_rng(0).choice(len(values), min(len(values), _SAMPLES), replace=False)
    sample = values[places]
    bins = np.searchsorted(np.sort(sample), sample) * _BINS // len(sample)
    chance = _BINS / len(sample)  # twice the information that each further column has by chance
    scores = {
        count: _information(places % count, bins) - count * chance - _AGAINST_UNUSUAL * (count > _MOST_USUAL)
        for count in _COUNTS
    }

    def only_repeats(count: int) -> bool:
        return any(count % part == 0 and scores[count] < scores[part] + _SLIGHT for part in range(3, count))

    counts = [count for count in scores if not only_repeats(count)]
    best = max(counts, key=scores.__getitem__)
    if best == 6 and 3 in counts and scores[6] - scores[3] < _BY_ALTERNATION:
        lengths = np.linalg.norm(values[: min(len(values) // 6, _SAMPLES) * 6].reshape(-1, 6)[:, 3:], axis=1)
        are_normals = np.mean(np.abs(lengths - 1) < 0.01) > 0.5
        return [6] if are_normals else [3, 6]
    return [count for count in counts if scores[count] > scores[best] - 4 * chance]


def _information(columns: np.ndarray, bins: np.ndarray) -> float:
    """The mutual information of a value's column and its size, in nats."""

    def entropy(labels: np.ndarray) -> float:
        shares = np.unique(labels, return_counts=True)[1] / len(labels)
        return float(-shares @ np.log(shares))

    return entropy(columns) + entropy(bins) - entropy(columns * _BINS + bins)
