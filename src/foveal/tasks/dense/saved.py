"""What the trained models of both tasks share: lining labelled data up with their classes."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.datasets.dataset import LabelledSet
from foveal.datasets.findings import Findings
from foveal.labels.labels import VOID, Labels
from foveal.labels.masks import Size
from foveal.predict.architectures import GRID, DenseArchitecture, scaled_size
from foveal.predict.scale import Resizer
from foveal.predict.signature import Signature
from foveal.predict.tiles import OVERLAP, TILE
from foveal.recipe.dense.data import WholeImages
from foveal.recipe.dense.task import DenseTask
from foveal.tasks.image_model import ImageModel, Tell
from foveal.tasks.labelled.saved import LabelledModel
from foveal.tasks.saved import Result


class DenseModel(LabelledModel[Result], ImageModel[Result]):
    scale: float | None = None
    """The factor that images are resized by. 0 fits each to the size of training, and None works it out from each."""
    _flags: tuple[str, ...] = ("scale",)
    _batch_size = 1
    _architecture = DenseArchitecture
    _task: type[DenseTask]
    _network_outputs: tuple[str, ...]

    @property
    def _category_ids(self) -> dict[int, int]:
        return dict(self._description.get("category_ids", ()))

    @property
    def _resizer(self) -> Resizer:
        architecture: Any = self.module.architecture
        return Resizer.described(architecture, self._description, self.scale)

    def _signature(self) -> Signature:
        architecture: Any = self.module.architecture
        resizing = {"scale": architecture.scale, "mean_side": architecture.size, "multiple_of": GRID}
        steps = resizing | {"resample": "bilinear", "tile": TILE, "overlap": OVERLAP}
        return Signature({"image": (3, "height", "width")}, self._network_outputs, steps)

    @abstractmethod
    def _predict(self, image: Image.Image, working: Size) -> Result: ...

    def _stream(
        self, images: Iterable[tuple[Any, Image.Image]], tell: Tell | None = None
    ) -> Iterator[tuple[Any, Result]]:
        for key, image in images:
            resizer = self._resizer
            factor = resizer.factor(image)
            if tell and (remark := resizer.remark(image, factor)):
                tell(key, remark)
            yield key, self._predict(image, scaled_size(image.size, factor))

    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[DenseTask, WholeImages, Findings]:
        task = self._task(data)
        task.resizer = self._resizer
        checked = self._checked(data, task.need, split, limit)
        labelled = checked.data
        task.names, task.category_ids = self._names_with(labelled, checked.findings), self._category_ids
        numbers = np.array([*map(task.names.index, labelled.classes), VOID], np.int16)
        task.category_ids |= {int(numbers[at]): own for at, own in labelled.category_ids.items()}
        return task, WholeImages(checked.images, functools.partial(_renumbered, numbers)), checked.findings

    def _names_with(self, labelled: LabelledSet, findings: Findings) -> list[str]:
        unknown = [name for name in labelled.classes if name not in self.classes]
        are_all = len(unknown) >= max(1, len(labelled.classes) - ("background" in labelled.classes))
        self._note_unknown(unknown, are_all, labelled.root, findings)
        return [*self.classes, *unknown]


def _renumbered(numbers: np.ndarray, labels: Labels) -> Labels:
    objects = dataclasses.replace(labels.objects, class_id=numbers[labels.objects.class_id])
    return Labels(labels.size, objects=objects, pixels=numbers[labels.class_map])
