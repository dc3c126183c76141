"""How `segment` is scored, and what its report shows."""

import dataclasses
from typing import Any

from PIL import Image

from foveal.engine.task import Counts
from foveal.labels.labels import Labels
from foveal.metrics.pixels import PixelMetric
from foveal.recipe.scoring import ImageScoring
from foveal.report import drawing
from foveal.report.panels import Confusion, Panel, per_class_table


class SegmentScoring(ImageScoring):
    metric = "miou"

    @property
    def measure(self) -> PixelMetric:
        return PixelMetric(self.names)

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        def draw(image: Image.Image, labels: Labels) -> Image.Image:
            return drawing.overlay(image, labels.class_map, self.names)

        worst = self.worst_images(predictor, counts, "Image, truth and prediction, worst first", "pixel accuracy", draw)
        return [
            dataclasses.replace(worst, legend=drawing.legend(self.names)),
            per_class_table(self.score(counts)["per_class"]),
            Confusion("Confusion matrix, in pixels", self.names, counts["tally"].confusion.tolist()),
        ]
