"""The IoU of each predicted polygon with the whole mask of its object, at the image's own resolution."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveal.labels import masks
from foveal.labels.labels import Labels
from foveal.metrics.metric import Scores, Tally


class Outcome(NamedTuple):
    class_id: int
    iou: float
    vertices: int
    is_degenerate: bool


@dataclass(frozen=True)
class OutlineCounts(Tally):
    outcomes: list[Outcome]


@dataclass(frozen=True)
class OutlineMetric:
    names: list[str]

    def count(self, truth: Labels, predicted: Labels) -> tuple[OutlineCounts, float]:
        """The objects are paired by their order. One with a score of 0 is just its box, and has an IoU of 0."""
        outcomes = []
        for true, drawn in zip(truth.objects, predicted.objects, strict=True):
            iou = float(masks.iou([drawn.rle], true.rle)[0]) if drawn.score else 0.0
            outcomes.append(Outcome(true.class_id, iou, len(drawn.polygons[0]), not drawn.score))
        return OutlineCounts(outcomes), float(np.mean([each.iou for each in outcomes]))

    def score(self, counts: OutlineCounts) -> Scores:
        class_ids, ious, vertices, are_degenerate = map(np.array, zip(*counts.outcomes, strict=True))
        labels = np.array(self.names)[class_ids]

        def means(chosen: np.ndarray | slice) -> Scores:
            return {"iou": float(ious[chosen].mean()), "vertices": float(vertices[chosen].mean())}

        per_class = {
            str(name): means(labels == name) | {"objects": int((labels == name).sum())} for name in np.unique(labels)
        }
        return means(slice(None)) | {"degenerate": int(are_degenerate.sum()), "per_class": per_class}
