"""A trained instance segmentation model."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.data.images import read_image
from foveal.files import as_json, encoded, json_list, replacing, write_bytes
from foveal.geometry import masks
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.tasks.dense.network import Architecture
from foveal.tasks.dense.saved import DenseModel
from foveal.tasks.instances.decode import find_objects
from foveal.tasks.instances.metrics import SURE
from foveal.tasks.instances.model import InstanceNetwork
from foveal.tasks.instances.task import InstancesTask


@dataclass(frozen=True)
class Instance:
    label: str
    category_id: int
    """As the training data numbered it."""
    score: float
    rle: masks.Rle
    """The mask, as COCO's run-length encoding."""

    @property
    def mask(self) -> np.ndarray:
        """[H, W] of bool, at the image's own size."""
        return masks.decode(self.rle)

    @property
    def box_xywh(self) -> tuple[int, int, int, int]:
        return masks.box_xywh(self.rle)


@dataclass(frozen=True)
class Instances:
    objects: list[Instance]
    """Best first."""
    size: tuple[int, int]
    """The image's (width, height)."""


class InstancesModel(DenseModel[Instances]):
    module: InstanceNetwork
    min_score = SURE
    """Predictions below it are dropped. `evaluate` always keeps them down to 0.01."""
    _task = InstancesTask
    _flags = ("min_score",)
    _outputs = ("annotations.json",)
    _network_outputs = ("logits", "cells_16", "cells_8", "cells_4", "log_sharpness")

    def _build(self, architecture: Architecture) -> InstanceNetwork:
        return InstanceNetwork(architecture, len(self.classes))

    def _predict(self, image: Image.Image) -> Instances:
        found, _ = find_objects(self.module, image, sorted(self._category_ids))
        objects = [
            Instance(self.classes[each.category], self._category_ids[each.category], each.score, each.rle)
            for each in found
            if each.score >= self.min_score
        ]
        return Instances(objects, image.size)

    def _write(self, results: Iterable[tuple[Path, Instances]], stems: dict[Path, str], out: Path, draw: bool) -> None:
        categories = [{"id": own, "name": self.classes[index]} for index, own in self._category_ids.items()]
        images, ids = list[dict[str, Any]](), itertools.count(1)
        with replacing(out / "annotations.json") as file:
            file.write(encoded(f'{{"categories": {as_json(categories)}, "annotations": '))
            with json_list(file) as add:
                for number, (path, result) in enumerate(results, start=1):
                    width, height = result.size
                    images.append({"id": number, "file_name": path.as_posix(), "width": width, "height": height})
                    for each in result.objects:
                        place = {"id": next(ids), "image_id": number, "category_id": each.category_id}
                        add({**place, **masks.as_annotation(each.rle), "score": each.score})
                    if draw:
                        write_bytes(out / "overlays" / f"{stems[path]}.jpg", jpeg(_overlay(path, result.objects)))
            file.write(encoded(f', "images": {as_json(images)}}}\n'))


def _overlay(path: Path, objects: list[Instance]) -> Image.Image:
    captions = [f"{each.label} {each.score:.2f}" for each in objects]
    return drawing.objects(read_image(path, drawing.LARGEST), [each.rle for each in objects], captions)
