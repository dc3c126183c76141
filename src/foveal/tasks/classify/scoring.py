"""How a classifier is scored, and what its report shows."""

import functools
import sys
from typing import Any, Self

from PIL import ImageOps

from foveal.base.errors import Findings
from foveal.base.pictures import Picture, shown
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet, decoded_side
from foveal.engine.task import Counts
from foveal.metrics.classes import ClassMetric
from foveal.predict.classify import squashed
from foveal.predict.predictor import Description
from foveal.recipe.scoring import ImageScoring, Request
from foveal.report.panels import Confusion, Gallery, Panel, jpeg, per_class_table

_MISTAKES_SHOWN = 24
_PICTURE = (168, 168)
_EVAL_CACHE_MB = 2048


class ClassifyScoring(ImageScoring):
    metric = "top1"
    largest_batch = sys.maxsize

    def __init__(
        self, description: Description[Any], labelled: LabelledSet, images: list[LabelledImage], cache: ImageCache
    ) -> None:
        super().__init__(description, labelled, images, functools.partial(_read, cache, description.architecture.size))
        self._cache = cache

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        cache = ImageCache(decoded_side(request.description.architecture.size), _EVAL_CACHE_MB)
        checked = request.checked(cache=cache)
        scoring = cls(request.description, checked.data, checked.images, cache)
        return scoring, scoring.with_unknown_classes(request, checked.findings)

    @property
    def measure(self) -> ClassMetric:
        return ClassMetric(self.names)

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        images = (self.data.images[index] for _, index in counts["ranks"])
        outcomes = zip(counts["tally"].outcomes, images, strict=True)
        mistakes = [(outcome, image) for outcome, image in outcomes if outcome.truth != outcome.predicted]
        pictures = [
            (
                jpeg(ImageOps.pad(shown(self._cache.read(image)), _PICTURE, color="white")),
                f"said {self.names[predicted]} ({confidence:.0%})\nlabelled {self.names[truth]}\n{image.name}",
            )
            for (truth, predicted, confidence), image in sorted(mistakes, key=lambda each: -each[0].confidence)[
                :_MISTAKES_SHOWN
            ]
        ]
        return [
            Confusion("Confusion matrix", self.names, self.measure.confusion(counts["tally"])),
            per_class_table(self.score(counts)["per_class"]),
            Gallery("Most confident mistakes", pictures),
        ]


def _read(cache: ImageCache, size: int, image: LabelledImage) -> Picture:
    """What the predictor's own `read` gives, without decoding the image again."""
    return squashed(cache.read(image), size)
