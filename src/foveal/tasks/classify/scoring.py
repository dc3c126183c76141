"""How a classifier is scored, and what its report shows."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, Self

from foveal.base.errors import Findings
from foveal.base.pictures import Picture
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet, decoded_side
from foveal.engine.task import Counts
from foveal.metrics.classes import ClassMetric, Outcome, coverage
from foveal.metrics.multi_label import MultiLabelMetric
from foveal.predict.classify import squashed
from foveal.predict.predictor import Description
from foveal.recipe.scoring import ImageScoring, Request
from foveal.report.panels import Confusion, Panel, Table, per_class_table
from foveal.tasks.classify.mistakes import mistake_panels

MULTI_LABEL_METRIC = "map"
_CONFIDENCES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_EVAL_CACHE_MB = 2048


class ClassifyScoring(ImageScoring):
    metric = "top1"
    largest_batch = sys.maxsize
    chooses_thresholds = False
    """Whether it validates a multi-label model in training, whose thresholds are still to be chosen."""

    def __init__(
        self, description: Description[Any], labelled: LabelledSet, images: list[LabelledImage], cache: ImageCache
    ) -> None:
        super().__init__(description, labelled, images, functools.partial(_read, cache, description.architecture.size))
        self._cache = cache
        self._multi_label = description.architecture.multi_label
        if self._multi_label:
            self.metric = MULTI_LABEL_METRIC

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        cache = ImageCache(decoded_side(request.description.architecture.size), _EVAL_CACHE_MB)
        checked = request.checked(cache=cache)
        scoring = cls(request.description, checked.data, checked.images, cache)
        return scoring, scoring.with_unknown_classes(request, checked.findings)

    @property
    def measure(self) -> ClassMetric | MultiLabelMetric:
        return MultiLabelMetric(self.names, self.chooses_thresholds) if self._multi_label else ClassMetric(self.names)

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        measure, tally = self.measure, counts["tally"]
        per_class = self.score(counts)["per_class"]
        scored = outcomes = measure.outcomes(tally)
        if isinstance(measure, MultiLabelMetric):
            scored = measure.scored_outcomes(tally)
            thresholds = dict(zip(self.names, measure.thresholds(tally).tolist(), strict=False))
            per_class = {name: scores | {"threshold": thresholds.get(name)} for name, scores in per_class.items()}
            first: list[Panel] = []
        else:
            first = [Confusion("Confusion matrix", self.names, measure.confusion(tally))]
        images = [self.data.images[index] for _, index in counts["ranks"]]
        return [
            *first,
            per_class_table(per_class),
            _coverage_table(scored),
            *mistake_panels(images, outcomes, self.names, self._cache.read),
        ]


def _coverage_table(outcomes: Sequence[Outcome]) -> Table:
    """What trusting the model only from some confidence on would give. An image is right if all its labels are."""
    header = ["threshold", "coverage", "accuracy", "images kept", "mistakes kept"]
    table = Table("Coverage and accuracy at a threshold of confidence", header, [])
    for threshold in _CONFIDENCES:
        kept, right = coverage(outcomes, threshold)
        table.rows.append(
            [f"{threshold:.2f}", kept / len(outcomes), right / kept if kept else None, kept, kept - right]
        )
    return table


def _read(cache: ImageCache, size: int, image: LabelledImage) -> Picture:
    """What the predictor's own `read` gives, without decoding the image again."""
    return squashed(cache.read(image), size)
