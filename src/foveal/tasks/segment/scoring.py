"""How `segment` is scored, and what its report shows."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image

from foveal.engine.task import Counts
from foveal.labels.labels import Labels
from foveal.metrics.pixels import PixelMetric
from foveal.recipe.scoring import ImageScoring
from foveal.report import drawing
from foveal.report.panels import Confusion, Panel, per_class_table

_MISTAKES_NAMED = 3


class SegmentScoring(ImageScoring):
    metric = "miou"

    @property
    def measure(self) -> PixelMetric:
        return PixelMetric(self.names)

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        worst, every = self.worst_images(predictor, counts, "pixel accuracy", self._draw, self._mistakes)
        return [
            per_class_table(self.score(counts)["per_class"]),
            dataclasses.replace(worst, legend=[*worst.legend, drawing.VOID_ENTRY]),
            every,
            Confusion("Confusion matrix, in pixels", self.names, counts["tally"].confusion.tolist()),
        ]

    def _draw(self, image: Image.Image, labels: Labels) -> Image.Image:
        return drawing.overlay(image, labels.class_map, self.names)

    def _mistakes(self, truth: Labels, predicted: Labels) -> str:
        """The commonest confusions in an image, each with its share of the labelled pixels."""
        confusion = self.measure.count(truth, predicted)[0].confusion
        wrong = confusion - np.diag(confusion.diagonal())
        worst = np.argsort(-wrong, axis=None, kind="stable")[: min(_MISTAKES_NAMED, np.count_nonzero(wrong))]
        return "; ".join(
            f"{self.names[true]} taken for {self.names[said]} ({wrong[true, said] / confusion.sum():.1%})"
            for true, said in zip(*np.unravel_index(worst, wrong.shape), strict=True)
        )
