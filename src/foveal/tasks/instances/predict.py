"""A trained instance segmentation model."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from foveal.base.files import as_json, encoded, json_list
from foveal.base.images import read_image
from foveal.labels import masks
from foveal.labels.masks import Size
from foveal.nn.inference import TorchNetwork
from foveal.predict.architectures import DenseArchitecture
from foveal.predict.output_folder import Input, Layout, OutputFolder, Rows
from foveal.predict.pyramids import find_objects
from foveal.report import drawing
from foveal.tasks.dense.saved import DenseModel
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
    _flags = ("min_score", "scale")
    _network_outputs = ("logits", "cells_16", "cells_8", "cells_4", "log_sharpness")

    def _build(self, architecture: DenseArchitecture) -> InstanceNetwork:
        return InstanceNetwork(architecture, len(self.classes))

    def _predict(self, image: Image.Image, working: Size) -> Instances:
        found = find_objects(TorchNetwork(self.module), image, working, sorted(self._category_ids))
        objects = [
            Instance(self.classes[each.class_id], self._category_ids[each.class_id], each.score or 0, each.rle)
            for each in found.objects.scoring_at_least(self.min_score)
        ]
        return Instances(objects, image.size)

    @property
    def _categories(self) -> list[dict[str, Any]]:
        return [{"id": own, "name": self.classes[index]} for index, own in self._category_ids.items()]

    def _layout(self) -> Layout:
        return Layout(tables={"annotations.json": self._write_coco}, legend=self._categories)

    def _outputs(self, image: Input, result: Instances, folder: OutputFolder) -> tuple[Any, dict[str, bytes]]:
        width, height = result.size
        entry = {"file_name": image.absolute.as_posix(), "width": width, "height": height}
        annotations = [
            {"category_id": each.category_id, **masks.as_annotation(each.rle), "score": each.score}
            for each in result.objects
        ]
        return {"image": entry, "annotations": annotations}, {}

    def _overlay(self, path: Path, result: Instances) -> Image.Image:
        captions = [f"{each.label} {each.score:.2f}" for each in result.objects]
        return drawing.objects(read_image(path, drawing.LARGEST), [each.rle for each in result.objects], captions)

    def _write_coco(self, file: BinaryIO, rows: Rows) -> None:
        images, ids = list[dict[str, Any]](), itertools.count(1)
        file.write(encoded(f'{{"categories": {as_json(self._categories)}, "annotations": '))
        with json_list(file) as add:
            for number, row in enumerate(rows(), start=1):
                images.append({"id": number, **row["image"]})
                for annotation in row["annotations"]:
                    add({"id": next(ids), "image_id": number, **annotation})
        file.write(encoded(f', "images": {as_json(images)}}}\n'))
