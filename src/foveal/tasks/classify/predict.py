"""A trained classifier."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from PIL import Image
from torch import Tensor

from foveal.base.images import ImageSource, read_image
from foveal.base.tables import write_table
from foveal.datasets import Need
from foveal.datasets.dataset import ImageCache, decoded_side
from foveal.datasets.findings import Findings
from foveal.predict.architectures import Architecture
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows, write_list
from foveal.predict.signature import Signature
from foveal.report.drawing import captioned
from foveal.tasks.classify.data import Images, as_input
from foveal.tasks.classify.model import Classifier
from foveal.tasks.classify.task import ClassifyTask
from foveal.tasks.image_model import ImageModel, Tell


@dataclass(frozen=True)
class Classification:
    label: str
    confidence: float
    probabilities: dict[str, float]
    """For every class, likeliest first."""


class ClassifyModel(ImageModel[Classification]):
    module: Classifier
    _architecture = Architecture
    _reads_ahead = True

    def _build(self, architecture: Architecture) -> Classifier:
        return Classifier(architecture, len(self.classes))

    def _signature(self) -> Signature:
        size = self.module.architecture.size
        steps = {"short_side": decoded_side(size), "squash_to": size, "resample": "bicubic"}
        return Signature({"image": (3, size, size)}, ("logits",), steps)

    def _read(self, source: ImageSource) -> Tensor:
        size = self.module.architecture.size
        return as_input(read_image(source, decoded_side(size)), size)

    def _stream(
        self, images: Iterable[tuple[Any, Tensor]], tell: Tell | None = None
    ) -> Iterator[tuple[Any, Classification]]:
        images = iter(images)
        while batch := list(itertools.islice(images, self._batch_size)):
            keys, pixels = zip(*batch, strict=True)
            logits = self.module.infer(torch.stack(pixels).to(self._hardware.device))
            for key, row in zip(keys, logits.cpu().double().softmax(1).tolist(), strict=True):
                ranked = sorted(zip(self.classes, row, strict=True), key=lambda pair: -pair[1])
                yield key, Classification(*ranked[0], dict(ranked))

    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[ClassifyTask, Images, Findings]:
        size = self.module.architecture.size
        cache = ImageCache(decoded_side(size), 2048)
        checked = self._checked(data, Need.CLASSES, split, limit, cache=cache)
        task = ClassifyTask(data)
        task.names = list(self.classes)
        images = task.images(checked.images, size, cache)
        are_all = min(images.labels, default=0) >= len(self.classes)
        self._note_unknown(task.names[len(self.classes) :], are_all, data, checked.findings)
        return task, images, checked.findings

    def _layout(self) -> Layout:
        return Layout(
            tables={"predictions.csv": _write_csv, "predictions.json": write_list}, legend=sorted(self.classes)
        )

    def _outputs(self, image: Input, result: Classification, folder: OutputFolder) -> tuple[Any, dict[str, bytes]]:
        top = [{"label": name, "confidence": p} for name, p in list(result.probabilities.items())[:5]]
        return {"path": str(image.absolute), **top[0], "top5": top}, {}

    def _overlay(self, path: Path, result: Classification) -> Image.Image:
        return captioned(read_image(path, 512), f"{result.label} {result.confidence:.0%}")


def _write_csv(file: BinaryIO, rows: Rows) -> None:
    cells = ((row["path"], row["label"], f"{row['confidence']:.6f}") for row in rows())
    write_table(file, ("path", "label", "confidence"), cells)
