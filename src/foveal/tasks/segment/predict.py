"""A trained semantic segmentation model."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from foveal.base.files import encoded
from foveal.base.images import read_image
from foveal.base.tables import write_table
from foveal.labels.labels import BACKGROUND
from foveal.labels.masks import Size
from foveal.labels.palette import with_palette
from foveal.nn.inference import TorchNetwork
from foveal.predict.architectures import DenseArchitecture
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows
from foveal.predict.tiles import class_map, image_logits
from foveal.recipe.dense.network import DenseNetwork
from foveal.report import drawing
from foveal.tasks.dense.saved import DenseModel
from foveal.tasks.segment.task import SegmentTask

_MASK = "masks/{}.png"


@dataclass(frozen=True, eq=False)
class Segmentation:
    mask: np.ndarray
    """[H, W] at the image's own size: each pixel's index into `classes`."""
    classes: list[str]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Segmentation) and self.classes == other.classes and np.array_equal(self.mask, other.mask)
        )


class SegmentModel(DenseModel[Segmentation]):
    module: DenseNetwork
    _task = SegmentTask
    _network_outputs = ("logits",)

    def _build(self, architecture: DenseArchitecture) -> DenseNetwork:
        return DenseNetwork(architecture, len(self.classes))

    def _predict(self, image: Image.Image, working: Size) -> Segmentation:
        return Segmentation(
            class_map(image_logits(TorchNetwork(self.module), image, working), image.size), self.classes
        )

    def _layout(self) -> Layout:
        return Layout([_MASK], {"classes.txt": self._write_classes, "masks.csv": _write_index}, legend=self.classes)

    def _outputs(self, image: Input, result: Segmentation, folder: OutputFolder) -> tuple[Any, dict[str, bytes]]:
        png = io.BytesIO()
        with_palette(result.mask, self.classes[0] == BACKGROUND).save(png, "PNG")
        return [str(image.absolute), folder.name(image, _MASK)], {_MASK: png.getvalue()}

    def _overlay(self, path: Path, result: Segmentation) -> Image.Image:
        return drawing.overlay(read_image(path, drawing.LARGEST), result.mask, self.classes)

    def _write_classes(self, file: BinaryIO, _: Rows) -> None:
        file.write(encoded("".join(f"{name}\n" for name in self.classes)))


def _write_index(file: BinaryIO, rows: Rows) -> None:
    write_table(file, ("path", "mask"), rows())
