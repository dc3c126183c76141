"""The predictors that see an image of any size in tiles, and give its pixels' classes, its masks or its boxes."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import numpy as np
from PIL import Image

from foveal.labels import masks
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict.boxes import SCORE_STEPS, find_boxes
from foveal.predict.network import GRID, BoxArchitecture, DenseArchitecture, Network, Signature, scaled_size
from foveal.predict.options import DenseOptions, ObjectOptions
from foveal.predict.predictor import Description, ImagePredictor
from foveal.predict.pyramids import find_objects
from foveal.predict.scale import Resizer
from foveal.predict.tiles import OVERLAP, TILE, class_map, image_logits
from foveal.predict.writers import MaskWriter, ObjectWriter

Options = TypeVar("Options", bound=DenseOptions)


@dataclass(frozen=True, eq=False)
class Segmentation:
    mask: np.ndarray
    """[H, W] at the image's own size: each pixel's index into `classes`."""
    classes: list[str]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Segmentation) and self.classes == other.classes and np.array_equal(self.mask, other.mask)
        )


@dataclass(frozen=True)
class Instance:
    label: str
    category_id: int
    """The id that the training data gave its class."""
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
    """The objects, best first."""
    size: Size
    """The image's width and height."""


@dataclass(frozen=True)
class Detection:
    label: str
    category_id: int
    """The id that the training data gave its class."""
    score: float
    xyxy: tuple[float, float, float, float]
    """Its left, top, right and bottom, in pixels of the image."""

    @property
    def box_xywh(self) -> tuple[float, float, float, float]:
        left, top, right, bottom = self.xyxy
        return left, top, round(right - left, 2), round(bottom - top, 2)


@dataclass(frozen=True)
class Detections:
    objects: list[Detection]
    """The objects, best first."""
    size: Size
    """The image's width and height."""


class DensePredictor(ImagePredictor[DenseArchitecture, Options]):
    architecture_type: ClassVar[type] = DenseArchitecture
    batch_size = 1
    outputs: ClassVar[tuple[str, ...]]

    @abstractmethod
    def labels_at(self, image: Image.Image, working: Size) -> Labels:
        """The labels at the image's own size, from the image as the network sees it at the size `working`."""

    def __call__(self, images: Sequence[Image.Image], warn: Callable[[str], None] | None = None) -> list[Labels]:
        resizer = Resizer(self.architecture, self.description.scale_gauge, self.options.scale)
        labels = []
        for image in images:
            factor = resizer.factor(image)
            if warn and (remark := resizer.remark(image, factor)):
                warn(remark)
            labels.append(self.labels_at(image, scaled_size(image.size, factor)))
        return labels

    def signature(self) -> Signature:
        resizing = {"scale": self.architecture.scale, "mean_side": self.architecture.size, "multiple_of": GRID}
        steps = resizing | {"resample": "bilinear", "tile": TILE, "overlap": OVERLAP}
        return Signature({"image": (3, "height", "width")}, self.outputs, steps)


class SegmentPredictor(DensePredictor[DenseOptions]):
    options_type = DenseOptions
    outputs = ("logits",)

    def labels_at(self, image: Image.Image, working: Size) -> Labels:
        logits = image_logits(self.network, image, working)
        return Labels(image.size, pixels=class_map(logits, image.size), logits=logits)

    def result(self, labels: Labels) -> Segmentation:
        return Segmentation(labels.class_map, self.description.classes)

    def writer(self) -> MaskWriter:
        return MaskWriter(self.description.classes)


class InstancesPredictor(DensePredictor[ObjectOptions]):
    options_type = ObjectOptions
    outputs = ("logits", "cells_16", "cells_8", "cells_4", "log_sharpness")

    def labels_at(self, image: Image.Image, working: Size) -> Labels:
        things = sorted(index for index, _ in self.description.category_ids)
        found = find_objects(self.network, image, working, things)
        kept = found.objects.scoring_at_least(self.options.min_score)
        return dataclasses.replace(found, objects=kept, roots=found.roots[: len(kept)])

    def result(self, labels: Labels) -> Instances:
        classes, ids = self.description.classes, dict(self.description.category_ids)
        found = [
            Instance(classes[each.class_id], ids[each.class_id], each.score or 0, each.rle) for each in labels.objects
        ]
        return Instances(found, labels.size)

    def writer(self) -> ObjectWriter:
        return ObjectWriter(self.description.classes, dict(self.description.category_ids))


class DetectPredictor(DensePredictor[ObjectOptions]):
    architecture_type = BoxArchitecture
    options_type = ObjectOptions
    outputs = ("scores", "boxes", "min_score")

    @classmethod
    def of(cls, network: Network, description: Description[DenseArchitecture]) -> Self:
        """Its `min_score` is the one that was chosen on val, which the network gives with any image."""
        *_, min_score = network(np.zeros((1, 3, GRID, GRID), np.uint8))
        return cls(network, description, ObjectOptions(min_score=round(min_score.item() * SCORE_STEPS) / SCORE_STEPS))

    def signature(self) -> Signature:
        return dataclasses.replace(super().signature(), ranks_cells=True)

    def labels_at(self, image: Image.Image, working: Size) -> Labels:
        objects = find_boxes(self.network, image, working)
        return Labels(image.size, objects=objects.scoring_at_least(self.options.min_score))

    def result(self, labels: Labels) -> Detections:
        classes, ids = self.description.classes, dict(self.description.category_ids)
        found = [
            Detection(classes[each.class_id], ids[each.class_id], each.score or 0, tuple(each.xyxy.tolist()))
            for each in labels.objects
        ]
        return Detections(found, labels.size)

    def writer(self) -> ObjectWriter:
        return ObjectWriter(self.description.classes, dict(self.description.category_ids))
