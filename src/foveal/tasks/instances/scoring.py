"""How `instances` is scored, and what its report shows."""

import dataclasses
from collections import Counter
from typing import Any

from PIL import Image

from foveal.engine.task import Counts
from foveal.labels.labels import Labels
from foveal.labels.palette import palette
from foveal.metrics.objects import MaskMetric
from foveal.predict.network import STRIDES
from foveal.predict.options import SURE_SCORE
from foveal.predict.pyramids import AP_MIN_SCORE, PyramidLabels
from foveal.recipe.scoring import ImageScoring, ScoredImage
from foveal.report import drawing
from foveal.report.panels import Confusion, Panel, Table, per_class_table, tally_text


class InstancesScoring(ImageScoring):
    metric = "mask_ap"

    @property
    def measure(self) -> MaskMetric:
        return MaskMetric(self.names, self.things, SURE_SCORE)

    def count(self, predictor: Any, batch: list[ScoredImage], samples: int) -> Counts:
        """Average precision takes the doubtful predictions too."""
        found = predictor.with_options(min_score=AP_MIN_SCORE)([each.image for each in batch])
        sure_roots = (each.roots[: len(each.objects.scoring_at_least(SURE_SCORE))] for each in found)
        strides = Counter(int(stride) for roots in sure_roots for stride in roots[:, 2])
        counts = self.counts_of([each.index for each in batch], [each.labels for each in batch], found)
        return counts | {"strides": strides}

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        rows: list[Any] = [[f"stride {stride}", counts["strides"][stride]] for stride in STRIDES]
        worst, every = self.worst_images(predictor, counts, "F1", self._draw, self._objects)
        legend = [entry for entry in worst.legend if self.names.index(entry[0]) in self.things]
        return [
            per_class_table(self.score(counts)["per_class"]),
            dataclasses.replace(worst, legend=[*legend, ("a dot is the root of a predicted mask", "white")]),
            every,
            Confusion("Confusion matrix, in pixels", self.names, counts["tally"].pixels.confusion.tolist()),
            Table(f"Pyramids by the level of their root (score {SURE_SCORE} or more)", ["level", "pyramids"], rows),
        ]

    def _draw(self, image: Image.Image, labels: Labels) -> Image.Image:
        """Each mask has the colour of its class, and a white edge that sets it off from its neighbours."""
        objects = labels.objects
        picture = drawing.objects(image, objects.rles, colours=palette(len(self.names))[objects.class_id])
        if not isinstance(labels, PyramidLabels):
            return picture
        scale = image.width / labels.size[0]
        return drawing.with_roots(picture, [(x * scale, y * scale, int(stride)) for x, y, stride in labels.roots])

    def _objects(self, truth: Labels, predicted: Labels) -> str:
        true, said = (tally_text(self.names[at] for at in each.objects.class_id) for each in (truth, predicted))
        return f"truth: {true or 'no object'}; prediction: {said or 'no object'}"
