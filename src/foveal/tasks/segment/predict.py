"""A trained semantic segmentation model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from foveal.data.images import read_image
from foveal.files import replacing, write_bytes, write_text
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.tasks.dense.network import Architecture, DenseNetwork
from foveal.tasks.dense.saved import DenseModel
from foveal.tasks.dense.tiles import class_map
from foveal.tasks.segment.task import SegmentTask, image_logits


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
    _outputs = ("masks", "classes.txt")
    _network_outputs = ("logits",)

    def _build(self, architecture: Architecture) -> DenseNetwork:
        return DenseNetwork(architecture, len(self.classes))

    def _predict(self, image: Image.Image) -> Segmentation:
        return Segmentation(class_map(image_logits(self.module, image), image.size), self.classes)

    def _write(
        self, results: Iterable[tuple[Path, Segmentation]], stems: dict[Path, str], out: Path, draw: bool
    ) -> None:
        for path, result in results:
            with replacing(out / "masks" / f"{stems[path]}.png") as file:
                Image.fromarray(result.mask).save(file, "PNG")
            if draw:
                picture = drawing.overlay(read_image(path, drawing.LARGEST), result.mask, self.classes)
                write_bytes(out / "overlays" / f"{stems[path]}.jpg", jpeg(picture))
        write_text(out / "classes.txt", "".join(f"{name}\n" for name in self.classes))
