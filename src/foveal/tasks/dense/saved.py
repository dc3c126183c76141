"""What the trained models of both tasks share: reading images, and lining labelled data up with their classes."""

import dataclasses
import functools
import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.data.findings import Findings
from foveal.data.formats import read_labelled
from foveal.data.images import ImageSource, read_image
from foveal.data.label_check import CheckedSet, check_labelled
from foveal.data.labels import VOID, LabelledImage, LabelledSet, LabelOptions, Labels
from foveal.errors import UsageError, some
from foveal.tasks.dense.data import WholeImages
from foveal.tasks.dense.task import DenseTask
from foveal.tasks.image_model import ImageModel
from foveal.tasks.saved import Model, Result


class LabelledModel(Model[Result]):
    """A model that is measured on masks or polygons, which it reads as its run did."""

    def __init__(self, folder: Path, description: dict[str, Any], device: str = "auto") -> None:
        labels = description.get("labels", {})
        self._label_options = LabelOptions(tuple(labels.get("mask_values", ())) or None, labels.get("ignore"))
        super().__init__(folder, description, device)

    def _read(self, source: ImageSource) -> Image.Image:
        return read_image(source)

    def _checked(self, data: Path, split: str | None, **needs: Any) -> tuple[CheckedSet, list[LabelledImage]]:
        labelled = read_labelled(data, self._label_options)
        digests = {image.name: functools.partial(_digest, image) for image in labelled.images}
        named = {image.split for image in labelled.images}
        split = split or self._default_split(named, digests, labelled.findings)
        if split == "all" or (split == "val" and named == {"val"} and not self._was_trained_on(digests)):
            split, labelled.images = "test", [dataclasses.replace(image, split="test") for image in labelled.images]
        checked = check_labelled(labelled, splits=(split,), **needs)
        return checked, checked.splits[split]


class DenseModel(LabelledModel[Result], ImageModel[Result]):
    _batch_size = 1
    _task: type[DenseTask]

    def __init__(self, folder: Path, description: dict[str, Any], device: str = "auto") -> None:
        self._category_ids: dict[int, int] = dict(description.get("category_ids", ()))
        super().__init__(folder, description, device)

    @abstractmethod
    def _predict(self, image: Image.Image) -> Result: ...

    def _stream(self, images: Iterable[tuple[Any, Image.Image]]) -> Iterator[tuple[Any, Result]]:
        return ((key, self._predict(image)) for key, image in images)

    def _labelled(self, data: Path, split: str | None) -> tuple[DenseTask, WholeImages, Findings]:
        task = self._task(data)
        checked, images = self._checked(data, split, need_objects=task.finds_objects)
        labelled = checked.data
        task.names, task.category_ids = self._names_with(labelled, checked.findings), dict(self._category_ids)
        numbers = np.array([*map(task.names.index, labelled.classes), VOID], np.int16)
        task.category_ids |= {int(numbers[at]): own for at, own in labelled.category_ids.items()}
        return task, WholeImages(images, functools.partial(_renumbered, numbers)), checked.findings

    def _names_with(self, labelled: LabelledSet, findings: Findings) -> list[str]:
        unknown = [name for name in labelled.classes if name not in self.classes]
        if len(unknown) >= max(1, len(labelled.classes) - ("background" in labelled.classes)):
            raise UsageError(
                f"{labelled.root} has the classes {some(unknown)}, and the model knows only {some(self.classes)}."
            )
        if unknown:
            findings.warnings.append(
                f"The model does not know these classes, so they count as wrong: {some(unknown, 20)}."
            )
        return [*self.classes, *unknown]


def _digest(image: LabelledImage) -> str:
    return hashlib.sha256(image.read_bytes()).hexdigest()[:16]


def _renumbered(numbers: np.ndarray, labels: Labels) -> Labels:
    objects = tuple(dataclasses.replace(each, category=int(numbers[each.category])) for each in labels.objects)
    return Labels(numbers[labels.semantic], objects)
