"""Scoring alignments. Distances are multiples of `Case.unit`."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.clouds import geometry, rigid
from foveal.tasks.register.aligner import Alignment
from foveal.tasks.register.data import Case

RIGHT = 4.0
"""The largest RMSE of a right alignment."""
HIGH_OVERLAP = 0.3
_PARTNER, _INLIER = 1.5, 2.0
_ENOUGH_INLIERS = 0.05


class Result(NamedTuple):
    number: int
    overlap: float
    is_right: bool
    is_officially_right: bool | None
    degrees: float
    shift: float
    confidence: float
    inlier_ratio: float
    is_leaked: bool


def judged(case: Case, transform: np.ndarray) -> Result:
    """Of a transform between the files' coordinates, without what only foveal's own alignments have."""
    source, target = (geometry.at_most(scan.points, 20_000) + scan.centre for scan in (case.source, case.target))
    truly = rigid.moved(source, case.truth)

    def shared(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.isfinite(geometry.tree_of(other).query(own, distance_upper_bound=_PARTNER * case.unit)[0])

    has_partner = shared(truly, target)
    chosen = has_partner if has_partner.any() else slice(None)
    rmse = np.sqrt(np.square(rigid.moved(source[chosen], transform) - truly[chosen]).sum(axis=1).mean())
    overlap = float(shared(target, truly).mean()) if case.pair.overlap is None else case.pair.overlap
    # The benchmarks measure the shift at the origin, which says nothing of a cloud that lies far from it.
    pivot = case.source.centre[None] * (np.linalg.norm(case.source.centre) > 1000 * case.unit)
    shift = float(np.linalg.norm(rigid.moved(pivot, transform) - rigid.moved(pivot, case.truth)))
    degrees = rigid.degrees_between(transform, case.truth)
    verdicts = bool(rmse < RIGHT * case.unit), _officially(case, transform)
    return Result(case.index, overlap, *verdicts, degrees, shift, 0, 0, case.pair.is_leaked)


def _officially(case: Case, transform: np.ndarray) -> bool | None:
    """3DMatch's own estimate of the RMSE, from its information matrix."""
    pair = case.pair
    if pair.information is None or pair.transform is None:
        return None
    error = np.linalg.inv(pair.transform) @ transform @ np.linalg.inv(case.truth) @ pair.transform
    twist = np.concatenate([error[:3, 3], Rotation.from_matrix(error[:3, :3]).as_quat(canonical=True)[:3]])
    return bool(twist @ pair.information @ twist / pair.information[0, 0] <= (RIGHT * case.unit) ** 2)


def truth_in_cells(case: Case, cell: float) -> np.ndarray:
    return case.target.to_cells(cell) @ case.truth @ np.linalg.inv(case.source.to_cells(cell))


def result_of(case: Case, alignment: Alignment) -> Result:
    matches, cell = alignment.pose.matches, alignment.cell
    misses = np.linalg.norm(rigid.moved(matches.source, truth_in_cells(case, cell)) - matches.target, axis=1)
    inliers = float(np.mean(misses * cell < _INLIER * case.unit))
    return judged(case, alignment.transform)._replace(confidence=alignment.pose.confidence, inlier_ratio=inliers)


def score(results: list[Result]) -> dict[str, Any]:
    """A share of no pairs is None."""

    def mean(values: list[Any]) -> float | None:
        return float(np.mean(values)) if values else None

    right = [each for each in results if each.is_right]
    official = [each.is_officially_right for each in results if each.is_officially_right is not None]
    unseen = [each.is_right for each in results if not each.is_leaked]
    return {
        "recall": len(right) / len(results),
        **({"recall_without_copies": mean(unseen)} if 0 < len(unseen) < len(results) else {}),
        "recall_high_overlap": mean([each.is_right for each in results if each.overlap >= HIGH_OVERLAP]),
        "recall_low_overlap": mean([each.is_right for each in results if each.overlap < HIGH_OVERLAP]),
        **({"recall_official": mean(official)} if official else {}),
        "inlier_ratio": mean([each.inlier_ratio for each in results]),
        "feature_match_recall": mean([each.inlier_ratio > _ENOUGH_INLIERS for each in results]),
        "rre_degrees": float(np.median([each.degrees for each in right])) if right else None,
        "rte": float(np.median([each.shift for each in right])) if right else None,
        "confident_precision": mean([each.is_right for each in results if each.confidence > 0.5]),
        "confident_recall": mean([each.confidence > 0.5 for each in right]),
    }
