"""A task's score is `metric(truth, predictor(image))`, in validation and `eval` alike: the score of what ships."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

from foveal.base.errors import Findings, UsageError, some
from foveal.base.pictures import Picture
from foveal.base.text import as_typed
from foveal.datasets import TableSettings
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.scoring import check_for_scoring
from foveal.datasets.splits import History
from foveal.engine.evaluation import add_counts
from foveal.engine.task import Counts, Scorer, Task
from foveal.labels.labels import BACKGROUND, VOID, Labels
from foveal.metrics.metric import Metric, Scores
from foveal.nn.inference import TorchNetwork
from foveal.predict.predictor import Description, Predictor
from foveal.recipe.spec import TaskSpec
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg

_MOST_WORST_SHOWN = 8


@dataclass(frozen=True)
class Request:
    """Which data a trained model is to be scored on."""

    spec: TaskSpec
    predictor: Predictor[Any, Any]
    history: History
    data: Path
    split: str | None
    limit: int | None
    """About how many samples to take, if not all."""
    flags: Any
    """An instance of the task's `eval_flags`."""

    @property
    def description(self) -> Description[Any]:
        return self.predictor.description

    def checked(self, **options: Any) -> CheckedSet:
        assert self.spec.need
        labels = self.description.reading(self.description.labels)
        labels = dataclasses.replace(labels, rotated=bool(labels.rotated))  # whatever kind of boxes this data has
        if isinstance(self.flags, TableSettings):
            labels = self.flags.applied_to(labels)
        reading = self.data, self.spec.need, labels, self.description.contrast
        checked = check_for_scoring(*reading, self.split, self.history, self.limit, self.spec.has_classes, **options)
        if checked.data.multi_label and not self.description.labels.multi_label:
            raise UsageError(
                f"{self.data} has several labels an image, and the model gives one. Train on this data, or keep one "
                "label for each image. If each cell is the name of one class, pass --no-multi-label."
            )
        return checked


class Scoring(Scorer):
    """Labelled data, and how a predictor is measured on it. The predictor takes the place of the model."""

    data: Dataset[Any]

    @classmethod
    @abstractmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        """The scoring of a split, and what its check found."""

    @staticmethod
    def collate(samples: list[Any]) -> list[Any]:
        return samples


class ScoredTask(Task):
    """A built-in task. Its `prepare` sets `description` and `scoring`, from which validation follows."""

    description: Description[Any]
    scoring: Scoring

    def __init__(self, spec: TaskSpec, data: Path) -> None:
        self.spec = spec
        self.data = data
        self.metric = spec.scoring.load().metric
        self.lower_is_better = spec.scoring.load().lower_is_better

    @property
    def name(self) -> str:
        return self.spec.name

    def predictor(self, model: nn.Module) -> Predictor[Any, Any]:
        return self.spec.predictor.load().of(TorchNetwork(model), self.description)

    def val_data(self) -> Dataset[Any]:
        return self.scoring.data

    def count(self, model: Any, batch: Any, samples: int) -> Counts:
        return self.scoring.count(self.predictor(model), batch, samples)

    def score(self, counts: Counts) -> Scores:
        return self.scoring.score(counts)

    def panels(self, model: Any, counts: Counts) -> Sequence[Panel]:
        return self.scoring.panels(self.predictor(model), counts)

    def describe(self) -> dict[str, Any]:
        return self.description.as_json()


@dataclass(frozen=True)
class ScoredImage:
    index: int
    image: Picture
    labels: Labels


@dataclass
class ScoredImages(Dataset[ScoredImage]):
    """Whole images, with their labels numbered as the model's classes are."""

    images: list[LabelledImage]
    read: Callable[[LabelledImage], Picture]
    numbers: np.ndarray
    """The model's number for each class of the data, and last of all `VOID` for itself."""
    largest_batch: int
    has_pixels: bool
    class_count: int
    """How many classes the model and the data have together."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> ScoredImage:
        image = self.read(self.images[index])
        return ScoredImage(index, image, self.labels_of(index, image.size))

    def labels_of(self, index: int, size: tuple[int, int]) -> Labels:
        labels = self.images[index].labels_for(size)
        if labels.classes is not None:
            return Labels(size, classes=np.bincount(self.numbers[labels.classes.nonzero()], minlength=self.class_count))
        objects = dataclasses.replace(labels.objects, class_id=self.numbers[labels.objects.class_id])
        return Labels(size, objects=objects, pixels=self.numbers[labels.class_map] if self.has_pixels else None)

    def is_leaked(self, index: int) -> bool:
        return self.images[index].is_leaked


class ImageScoring(Scoring):
    """The scoring of a predictor that needs nothing but an image."""

    data: ScoredImages
    largest_batch: ClassVar[int] = 1
    """Whole images are predicted one by one anyway, and workers would hold hundreds."""
    has_pixels: ClassVar[bool] = True
    """Whether pixels are scored. If only boxes are, the background is no class."""

    def __init__(
        self,
        description: Description[Any],
        labelled: LabelledSet,
        images: list[LabelledImage],
        read: Callable[[LabelledImage], Picture] = LabelledImage.read_image,
    ) -> None:
        declared = labelled.classes if self.has_pixels else [labelled.classes[at] for at in labelled.category_ids]
        self._present = sorted({name for image in images for name in image.class_names or ()}) or declared
        known = list(map(as_typed, description.classes))  # a model of format 1 may have a no-break space in a name
        self.names = [*known, *(name for name in dict.fromkeys(self._present) if name not in known)]
        """The model's classes, and then any that only the data has."""
        places = {name: at for at, name in enumerate(self.names)}
        numbers = np.array([*(places.get(name, VOID) for name in labelled.classes), VOID], np.int16)
        self.things = sorted(
            {at for at, _ in description.category_ids} | {int(numbers[at]) for at in labelled.category_ids}
        )
        """The classes that have objects."""
        self.data = ScoredImages(images, read, numbers, self.largest_batch, self.has_pixels, len(self.names))

    @property
    @abstractmethod
    def measure(self) -> Metric[Any]: ...

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        checked = request.checked()
        scoring = cls(request.description, checked.data, checked.images)
        return scoring, scoring.with_unknown_classes(request, checked.findings)

    def with_unknown_classes(self, request: Request, findings: Findings) -> Findings:
        """`findings`, with a warning of the classes that only the data has. Data that has no other is refused."""
        known = self.names[: len(request.description.classes)]
        if unknown := self.names[len(known) :]:
            if set(known).isdisjoint(set(self._present) - {BACKGROUND}):
                raise UsageError(
                    f"{request.data} has the classes {some(unknown)}, and the model knows only {some(known)}."
                )
            findings.warnings.append(
                f"The model does not know these classes, so they count as wrong: {findings.some(unknown, 20)}."
            )
        return findings

    def count(self, predictor: Any, batch: list[ScoredImage], samples: int) -> Counts:
        predictions = predictor([each.image for each in batch])
        return self.counts_of([each.index for each in batch], [each.labels for each in batch], predictions)

    def counts_of(self, indices: Iterable[int], truths: Iterable[Labels], predictions: Iterable[Labels]) -> Counts:
        return counts_of(self.measure, indices, truths, predictions)

    def score(self, counts: Counts) -> Scores:
        return self.measure.score(counts["tally"])

    def worst_images(
        self,
        predictor: Any,
        counts: Counts,
        measure: str,
        draw: Callable[[Image.Image, Labels], Image.Image],
        describe: Callable[[Labels, Labels], str],
    ) -> tuple[Gallery, Table]:
        """The worst images beside their truth and prediction, and a list of all images by their own score.

        `draw` paints labels on a small copy of an image, and `describe` compares a truth with its prediction in words.
        """
        ranked = sorted(counts["ranks"])
        pictures = []
        # Each is predicted again, which must stay cheap beside the validation itself.
        for own_score, index in ranked[: min(_MOST_WORST_SHOWN, 2 + len(self.data) // 8)]:
            sample = self.data[index]
            (predicted,) = predictor([sample.image])
            small = drawing.fitted(sample.image, drawing.PANE)
            panes = {"image": small, "truth": draw(small, sample.labels), "prediction": draw(small, predicted)}
            strip = drawing.side_by_side([drawing.captioned(pane, name) for name, pane in panes.items()])
            heading = f"{self.data.images[index].name}: {measure} {own_score:.2f}"
            pictures.append((jpeg(strip), f"{heading}\n{describe(sample.labels, predicted)}"))
        rows = [[self.data.images[index].name, own_score] for own_score, index in ranked]
        gallery = Gallery("The worst images", pictures, drawing.legend(self.names))
        return gallery, Table("Every image, worst first", ["image", measure], rows)


def counts_of(
    metric: Metric[Any], indices: Iterable[int], truths: Iterable[Labels], predictions: Iterable[Labels]
) -> Counts:
    """The metric's `tally`, and in the same order the `ranks`: pairs of a sample's own score and its index."""
    counted = zip(indices, map(metric.count, truths, predictions), strict=True)
    return add_counts({"tally": tally, "ranks": [(own_score, index)]} for index, (tally, own_score) in counted)
