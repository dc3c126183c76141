"""Whether YOLO's lines hold polygons, or boxes with keypoints. Both are a class and then a row of fractions."""

import re
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError
from foveal.base.text import read_text
from foveal.datasets.parsing.documents import mentions

_FILES_TO_TELL_BY = 50
_ENOUGH_LINES = 8
"""A polygon's points often lie in the box that its first four numbers would make, but seldom on this many lines."""
_MOSTLY = 0.8
"""Lines have keypoints if this share of those in the first files fits that reading."""
_REACH = 0.6
"""Keypoints lie within this share of their box's sides from its centre, and so does the box in its image."""
_SPREAD = 0.25
"""Keypoints span at least this share of their box. A polygon's points span less of what its first four would make."""


def fields_of(line: str) -> list[str]:
    """The numbers of a line as text. Between spaces, a comma is a decimal comma."""
    return line.partition("#")[0].replace(",", ".").split()


def has_visibilities(fields: list[str]) -> bool:
    """Whether every third number after the box is 0, 1 or 2, and one is 2, which no polygon has."""
    return len(fields) % 3 == 0 and {2} <= set(map(float, fields[2::3])) <= {0, 1, 2}


def likely_keypoint_shape(paths: list[Path]) -> tuple[int, int] | None:
    """The `kpt_shape` of lines that no data.yaml describes, if they are of one length and no polygons."""
    rows = [fields_of(line)[1:] for path in paths[:_FILES_TO_TELL_BY] for line in _numeric_lines(path)]
    rows = [row for row in rows if len(row) > 5 and all(re.fullmatch(r"-?\d*\.?\d+([eE]-?\d+)?", each) for each in row)]
    if len({len(row) for row in rows}) != 1:
        return None
    centres, sides, rest = np.hsplit(np.array(rows, float), [2, 4])
    if any(has_visibilities(row[4:]) for row in rows):
        return rest.shape[1] // 3, 3
    are_enough = len(rows) >= _ENOUGH_LINES
    for numbers in (2, 3):
        if rest.shape[1] % numbers:
            continue
        keypoints = rest.reshape(len(rows), -1, numbers)
        lie_inside, are_spread = _fit(keypoints[..., :2], centres, sides)
        has_confidences = not np.isin(keypoints[..., 2:], (0, 1)).all()  # as in saved predictions
        if lie_inside and are_spread and (are_enough or not has_confidences):
            return keypoints.shape[1], numbers
        if lie_inside and are_enough:
            raise UsageError(
                f"The lines of {paths[0]} and the other label files may be polygons, or boxes with keypoints. Add a "
                f"data.yaml with the `names` of the classes, and for keypoints `kpt_shape: {[*keypoints.shape[1:]]}`."
            )
    return None


def _numeric_lines(path: Path) -> list[str]:
    """The lines of a file that has only numbers. The reader names the faults of any other."""
    return read_text(path).split("\n") if mentions(path, r"\A(\xef\xbb\xbf)?[\s\d.,eE-]+\Z") else []


def _fit(points: np.ndarray, centres: np.ndarray, sides: np.ndarray) -> tuple[bool, bool]:
    """Whether most objects' points [N, K, 2] lie in their box, and spread over it. The origin is no keypoint."""
    places = np.ma.masked_array(points, np.repeat(~points.any(axis=2, keepdims=True), 2, axis=2))
    lie_inside = np.abs(places - centres[:, None]).max(axis=1) <= _REACH * sides
    lie_inside &= np.abs(centres - 0.5) + sides / 2 <= _REACH
    are_spread = places.max(axis=1) - places.min(axis=1) >= _SPREAD * sides
    least = _MOSTLY * points.any(axis=(1, 2)).sum()
    return lie_inside.filled(False).all(axis=1).sum() > least, are_spread.filled(False).all(axis=1).sum() > least
