"""How `outline` is scored, object by object, and what its report shows."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from PIL import Image

from foveal.base.errors import Findings
from foveal.engine.task import Counts
from foveal.labels.labels import Labels, Objects
from foveal.metrics.metric import Scores
from foveal.metrics.outlines import BOX_CLICKS, OutlineMetric, Truth
from foveal.predict.outline import NO_VERTICES, OutlinePredictor
from foveal.recipe.scoring import Request, Scoring, counts_of
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg, per_class_table
from foveal.tasks.outline.config import SMALLEST_AREA
from foveal.tasks.outline.data import Case, Cases

_EVAL_CACHE_MB = 1024
_MOST_SHOWN = 12
_PICTURE_SIDE = 168
_COLOURS = {"truth": "#22e07a", "prediction": "#ff3d8b"}
_EFFORTS = ("edits", "clicks_by_hand", "reached")


class OutlineScoring(Scoring):
    metric = "iou"
    lower_is_better = frozenset({"loss", "vertices", "degenerate"})
    data: Cases

    def __init__(self, cases: Cases, threshold: float | None = None) -> None:
        """With a `threshold`, the simulated annotator also mends each polygon up to that IoU."""
        self.data = cases
        self._threshold = threshold
        self._measure = OutlineMetric(cases.classes)

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        checked = request.checked()
        cases = Cases.of(checked, checked.images, request.description.architecture.size)
        if checked.findings.ok and not len(cases):
            checked.findings.errors.append(
                f"{request.data} has no object of {SMALLEST_AREA} pixels or more in that split."
            )
        threshold = request.flags.threshold if request.flags.clicks else None
        return cls(cases.first(request.limit, _EVAL_CACHE_MB), threshold), checked.findings

    def count(self, predictor: OutlinePredictor, batch: list[Case], samples: int) -> Counts:
        truths = [Labels(case.size, objects=Objects.of([case.item])) for case in batch]
        predictions = _predictions(predictor, batch)
        counts = counts_of(self._measure, [case.index for case in batch], truths, predictions)
        effort = Counter[str]()
        if self._threshold is not None:
            for case, predicted in zip(batch, predictions, strict=True):
                effort.update(_effort(predictor, case, predicted.objects[0].polygons[0], self._threshold))
        return counts | effort

    def score(self, counts: Counts) -> Scores:
        scores = self._measure.score(counts["tally"])
        if self._threshold is not None:
            scores |= {name: counts[name] / len(counts["ranks"]) for name in _EFFORTS}
            scores["clicks"] = scores["edits"] + BOX_CLICKS
        return scores

    def panels(self, predictor: OutlinePredictor, counts: Counts) -> list[Panel]:
        classes = (self.data.classes[each.class_id] for each in counts["tally"].outcomes)
        ranked = sorted((iou, index, name) for (iou, index), name in zip(counts["ranks"], classes, strict=True))
        shown = min(_MOST_SHOWN, 1 + len(ranked) // 8)  # each is outlined again, which must stay cheap
        groups = {"Worst objects": ranked[:shown], "Typical objects": ranked[len(ranked) // 2 :][:shown]}
        galleries = [
            Gallery(title, [self._picture(predictor, *each) for each in ranks], list(_COLOURS.items()))
            for title, ranks in groups.items()
        ]
        rows = [[self.data.name_of(index), name, iou] for iou, index, name in ranked]
        every = Table("Every object, worst first", ["object", "class", "IoU"], rows)
        return [per_class_table(self.score(counts)["per_class"]), *galleries, every]

    def _picture(self, predictor: OutlinePredictor, iou: float, index: int, class_name: str) -> tuple[bytes, str]:
        example = self.data[index].example
        crop = Image.fromarray(example.plain().pixels[..., :3]).resize((_PICTURE_SIDE, _PICTURE_SIDE))
        rings = [example.polygon * _PICTURE_SIDE, predictor.rings([example])[0].points * _PICTURE_SIDE]
        picture = drawing.polygons(crop, rings, list(_COLOURS.values()))
        return jpeg(picture), f"{class_name}, IoU {iou:.2f}\n{self.data.name_of(index)}"


def _predictions(predictor: OutlinePredictor, cases: Sequence[Case], fixed: np.ndarray = NO_VERTICES) -> list[Labels]:
    """Each case's polygon in its own image, from its cached crop. `fixed` vertices are for a single case."""
    rings = predictor.rings([case.example for case in cases], cases[0].frame.to_unit(fixed))
    return [
        Labels(case.size, objects=Objects.of([ring.as_object(case.frame, case.size, fixed)]))
        for case, ring in zip(cases, rings, strict=True)
    ]


def _effort(predictor: OutlinePredictor, case: Case, polygon: np.ndarray, threshold: float) -> dict[str, int]:
    def redraw(fixed: np.ndarray) -> np.ndarray:
        return _predictions(predictor, [case], fixed)[0].objects[0].polygons[0]

    truth = Truth(case.item.rle, case.frame.to_image(case.example.polygon))
    mended = truth.mend(polygon, threshold, redraw)
    return {
        "edits": mended.edits,
        "clicks_by_hand": truth.clicks_by_hand(threshold),
        "reached": mended.iou >= threshold,
    }
