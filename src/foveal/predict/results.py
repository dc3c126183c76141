"""What `Model.predict` returns for one image or one frame."""

from dataclasses import dataclass

import numpy as np

from foveal.labels import masks
from foveal.labels.masks import Size


@dataclass(frozen=True)
class Classification:
    label: str
    confidence: float
    probabilities: dict[str, float]
    """The probability of every class, likeliest first."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    mask: np.ndarray
    """[H, W] at the image's own size: each pixel's index into `classes`."""
    classes: list[str]
    probabilities: np.ndarray | None = None
    """[classes, H, W] of float32, if the model's option of that name is on."""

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
