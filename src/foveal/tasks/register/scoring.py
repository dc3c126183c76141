"""How `register` is scored, pair by pair."""

from typing import Self

import numpy as np

from foveal.datasets.findings import Findings
from foveal.engine.evaluation import add_counts
from foveal.engine.hardware import Hardware
from foveal.engine.task import Counts, total_of
from foveal.metrics.metric import Scores
from foveal.recipe.scoring import Request, Scoring
from foveal.report.panels import Panel
from foveal.tasks.register import metrics, pictures
from foveal.tasks.register.aligner import Aligner
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.data import Case, Cases, labelled
from foveal.tasks.register.loss import losses
from foveal.tasks.register.predict import RegisterPredictor
from foveal.tasks.register.scenes import ScanReader, find_scenes
from foveal.tasks.register.seen import scenes_to_score


class RegisterScoring(Scoring):
    metric = "inlier_ratio"
    """It picks the best weights, since recall on a few dozen pairs is mostly luck."""
    lower_is_better = frozenset({"loss", "rre_degrees", "rte"})
    data: Cases

    def __init__(self, cases: Cases) -> None:
        self.data = cases

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        predictor, findings = request.predictor, Findings()
        assert isinstance(predictor, RegisterPredictor)
        scenes = find_scenes(request.data, request.flags.poses)
        reader = ScanReader(request.data, predictor.architecture.cells, predictor.voxel_size)
        split, scenes = scenes_to_score(scenes, request.split, request.history, reader, findings)
        checked = check_scenes(scenes, reader, (split,), request.history)
        checked.findings.notes += findings.notes
        return cls(Cases.of(checked.splits[split], reader, request.limit, request.flags.rotate)), checked.findings

    def count(self, predictor: RegisterPredictor, batch: list[Case], samples: int) -> Counts:
        return add_counts(_count(predictor.aligner, case) for case in batch)

    def score(self, counts: Counts) -> Scores:
        sums = {name: total for name, total in counts.items() if name not in ("results", "samples")}
        return metrics.score(counts["results"]) | {name: total / counts["samples"] for name, total in sums.items()}

    def panels(self, predictor: RegisterPredictor, counts: Counts) -> list[Panel]:
        return pictures.panels(predictor.aligner, self.data, counts["results"])


def _count(aligner: Aligner, case: Case) -> Counts:
    alignment = aligner(case.source, case.target)
    source, target = (side.points for side in alignment.sides)
    truth = metrics.truth_in_cells(case, alignment.cell)
    sample = labelled(alignment.levels, source, target, truth, np.random.default_rng(case.index))
    terms = losses(Hardware(alignment.levels[0].points.device).place(sample), alignment.described)
    logged = {name[1:]: float(value) for name, value in terms.items() if name[0] == "_"}
    return {"results": [metrics.result_of(case, alignment)], "loss": float(total_of(terms)), **logged}
