"""How `register` is scored, pair by pair. Distances are multiples of `Case.unit`."""

import itertools
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.base.errors import Findings
from foveal.clouds import geometry
from foveal.engine.evaluation import add_counts
from foveal.engine.hardware import Hardware
from foveal.engine.task import Counts, total_of
from foveal.metrics.metric import Scores
from foveal.recipe.scoring import Request, Scoring
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Plot, Table, jpeg
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.data import Case, Cases, labelled
from foveal.tasks.register.loss import losses
from foveal.tasks.register.predict import COLOURS, RegisterPredictor, before_and_after, picture_of
from foveal.tasks.register.scenes import ScanReader, find_scenes
from foveal.tasks.register.seen import scenes_to_score

# For rooms in metres, these are the thresholds that are usual on 3DMatch.
_RIGHT_RMSE = 4.0
_INLIER_DISTANCE = 2.0
_ENOUGH_INLIERS = 0.05
HIGH_OVERLAP = 0.3

_PARTNER_DISTANCE = 1.5
_OVERLAP_BANDS = (0, 10, 20, 30, 50, 70, 101)
_PAIRS_SHOWN = 4
_GREY, _RED = (190, 195, 205), (235, 50, 110)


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


class RegisterScoring(Scoring):
    metric = "inlier_ratio"
    """It picks the best weights, since recall on a few dozen pairs is mostly luck."""
    lower_is_better = frozenset({"loss", "rre_degrees", "rte"})
    data: Cases

    def __init__(self, cases: Cases) -> None:
        self.data = cases

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        predictor = request.predictor
        findings = Findings()
        assert isinstance(predictor, RegisterPredictor)
        scenes = find_scenes(request.data, request.flags.poses)
        options = predictor.options
        reader = ScanReader(request.data, predictor.architecture.cells, options.voxel_size or None, options.fields)
        split, scenes = scenes_to_score(scenes, request.split, request.history, reader, findings)
        checked = check_scenes(scenes, reader, (split,), request.history)
        checked.findings.notes += findings.notes
        return cls(Cases.of(checked.splits[split], reader, request.limit, request.flags.rotate)), checked.findings

    def count(self, predictor: RegisterPredictor, batch: list[Case], samples: int) -> Counts:
        return add_counts(_count(predictor, case) for case in batch)

    def score(self, counts: Counts) -> Scores:
        sums = {name: total for name, total in counts.items() if name not in ("results", "samples")}
        return score(counts["results"]) | {name: total / counts["samples"] for name, total in sums.items()}

    def panels(self, predictor: RegisterPredictor, counts: Counts) -> list[Panel]:
        results: list[Result] = counts["results"]
        rows: list[list[Any]] = []
        line = []
        for low, high in itertools.pairwise(_OVERLAP_BANDS):
            if band := [each for each in results if low <= 100 * each.overlap < high]:
                recall = float(np.mean([each.is_right for each in band]))
                rows.append([f"{low}% to {min(high, 100)}%", len(band), recall])
                line.append((100 * float(np.mean([each.overlap for each in band])), recall))
        ranked = sorted(results, key=lambda each: each.overlap)
        # Each is aligned again, which must stay cheap beside the validation itself.
        shown = ranked[:: max(8, len(ranked) // _PAIRS_SHOWN)][:_PAIRS_SHOWN]
        legend = [(name, f"rgb{colour}") for name, colour in (COLOURS | {"overlap": _RED}).items()]
        return [
            Plot("Recall against overlap, in percent", "recall", {"": line}),
            Table("Recall by overlap", ["overlap", "pairs", "recall"], rows),
            Gallery(
                "Sample pairs, least overlap first", [self._picture(predictor, result) for result in shown], legend
            ),
            self._every_pair(results),
        ]

    def _every_pair(self, results: list[Result]) -> Table:
        """Wrong pairs come first, and of those the ones that the model was surest of."""
        ranked = sorted(results, key=lambda each: (each.is_right, each.confidence * (1 if each.is_right else -1)))
        rows: list[list[Any]] = [
            [
                self.data.name_of(each.number),
                "right" if each.is_right else "wrong",
                each.confidence,
                each.overlap,
                each.degrees,
                each.shift,
            ]
            for each in ranked
        ]
        return Table(
            "Every pair, worst first", ["pair", "result", "confidence", "overlap", "degrees off", "shift off"], rows
        )

    def _picture(self, predictor: RegisterPredictor, result: Result) -> tuple[bytes, str]:
        case = self.data[result.number]
        alignment = predictor.align(case.source, case.target)
        overlap = np.concatenate([cloud.overlap for cloud in alignment.clouds])
        colours = _GREY + overlap[:, None] * np.subtract(_RED, _GREY)
        heat = picture_of(alignment, alignment.pose.transform, colours, drawing.PANE)
        panes = [before_and_after(alignment, np.eye(4), drawing.PANE), drawing.captioned(heat, "predicted overlap")]
        verdict = f"{'right' if result.is_right else 'wrong'}, confidence {result.confidence:.2f}"
        caption = f"{self.data.name_of(result.number)}: overlap {result.overlap:.0%}, {verdict}"
        return jpeg(drawing.side_by_side(panes)), caption


def _count(predictor: RegisterPredictor, case: Case) -> Counts:
    alignment = predictor.align(case.source, case.target)
    cell, pose = alignment.cell, alignment.pose
    truth = case.target.to_cells(cell) @ case.truth @ np.linalg.inv(case.source.to_cells(cell))
    misses = np.linalg.norm(geometry.moved(pose.matches.source, truth) - pose.matches.target, axis=1)
    inlier_ratio = float(np.mean(misses * cell < _INLIER_DISTANCE * case.unit))
    result = judged(case, alignment.transform, pose.confidence, inlier_ratio)

    source, target = (cloud.shape.points for cloud in alignment.clouds)
    sample = labelled(alignment.levels, source, target, truth, np.random.default_rng(case.index))
    terms = losses(Hardware(alignment.levels[0].points.device).place(sample), alignment.outputs)
    logged = {name[1:]: float(value) for name, value in terms.items() if name[0] == "_"}
    return {"results": [result], "loss": float(total_of(terms)), **logged}


def judged(case: Case, transform: np.ndarray, confidence: float = 0, inlier_ratio: float = 0) -> Result:
    """Compare a transform between the files' coordinates with the truth."""
    source, target = (geometry.at_most(scan.points, 20_000) + scan.centre for scan in (case.source, case.target))
    truly = geometry.moved(source, case.truth)
    radius = _PARTNER_DISTANCE * case.unit
    has_partner = geometry.has_partner(truly, target, radius)
    chosen = has_partner if has_partner.any() else slice(None)
    rmse = np.sqrt(np.square(geometry.moved(source[chosen], transform) - truly[chosen]).sum(axis=1).mean())
    overlap = case.pair.overlap
    if overlap is None:
        overlap = float(geometry.has_partner(target, truly, radius).mean())
    # The benchmarks measure the shift at the origin, which says nothing of a cloud that lies far from it.
    pivot = case.source.centre[None] * (np.linalg.norm(case.source.centre) > 1000 * case.unit)
    shift = float(np.linalg.norm(geometry.moved(pivot, transform) - geometry.moved(pivot, case.truth)))
    degrees = geometry.degrees_between(transform, case.truth)
    verdicts = bool(rmse < _RIGHT_RMSE * case.unit), _is_officially_right(case, transform)
    return Result(case.index, overlap, *verdicts, degrees, shift, confidence, inlier_ratio, case.pair.is_leaked)


def _is_officially_right(case: Case, transform: np.ndarray) -> bool | None:
    """The verdict by 3DMatch's own estimate of the RMSE, or None without its information matrix."""
    pair = case.pair
    if pair.information is None or pair.transform is None:
        return None
    error = np.linalg.inv(pair.transform) @ transform @ np.linalg.inv(case.truth) @ pair.transform
    twist = np.concatenate([error[:3, 3], Rotation.from_matrix(error[:3, :3]).as_quat(canonical=True)[:3]])
    return bool(twist @ pair.information @ twist / pair.information[0, 0] <= (_RIGHT_RMSE * case.unit) ** 2)


def score(results: list[Result]) -> Scores:
    """The metrics of a split. A share of no pairs is None."""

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
