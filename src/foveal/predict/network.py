"""All that a predictor knows of a network, be it PyTorch's or an ONNX file's: its architecture, inputs and outputs."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import numpy as np

from foveal.labels.masks import Size

GREY = 114
"""The value that a network sees outside the image."""
GRID = 32
"""Every side that a dense network sees is a multiple of it."""
STRIDES = (16, 8, 4)
"""The strides of a dense network's feature maps. Its logits usually have the last."""


@dataclass(frozen=True)
class Architecture:
    backbone: str
    size: int
    """The side of the network's input, in pixels."""
    blocks: int | None = None
    """How many of the backbone's blocks are kept, where it can be cut short."""
    channels: int = field(default=3, kw_only=True)

    def of_student(self, backbone: str) -> Self:
        """About what a student of this network is built from."""
        return replace(self, backbone=backbone, blocks=None)


@dataclass(frozen=True)
class ClassifierArchitecture(Architecture):
    multi_label: bool = False
    """Whether each class is given or not on its own, by a threshold."""
    familiarity: Literal["features", "stages"] | None = None
    """What tells an unfamiliar image: the pooled features, or the backbone's inner stages. Format 1 has neither."""

    def of_student(self, backbone: str) -> Self:
        return replace(super().of_student(backbone), familiarity=self.familiarity and "features")

    @property
    def outputs(self) -> tuple[str, ...]:
        return "logits", *["familiarity"] * bool(self.familiarity), *["thresholds"] * self.multi_label


@dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """A network that takes images of any shape. `size` is the mean side that a typical image is resized to."""

    scale: float | None = None
    """One factor for every image. None resizes each to `size`, as suits photos from many cameras."""
    cell: int = field(default=STRIDES[-1], kw_only=True)
    """The side of a cell of the logits, in working pixels. It is 1 for thin structures."""

    def working_size(self, size: Size) -> Size:
        return scaled_size(size, self.scale or self.size / (size[0] * size[1]) ** 0.5)


@dataclass(frozen=True)
class BoxArchitecture(DenseArchitecture):
    width: int = 96
    """The channels of the heads."""
    proposals: int = 25
    """How many boxes are refined for every 100 tokens of an image."""
    looks: int = 2
    """How often each of them is refined."""
    rotated: bool = False
    """Whether its boxes may lie at any angle."""

    def of_student(self, backbone: str) -> Self:
        return replace(super().of_student(backbone), proposals=max(1, self.proposals // 5), looks=1)


@dataclass(frozen=True)
class OutlineArchitecture(Architecture):
    preset: str | None = None
    """The size of the recurrent model, or None for the default model."""


def scaled_size(size: Size, factor: float) -> Size:
    return on_grid(size[0] * factor), on_grid(size[1] * factor)


def on_grid(side: float) -> int:
    return max(1, round(side / GRID)) * GRID


class Network(Protocol):
    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The outputs for one batch. Images are bytes [B, C, H, W] or floats from 0 to 1, and all else is float32."""


@dataclass(frozen=True)
class Signature:
    """What an exported network takes and gives. Every input is float32, with a batch of any size before its shape."""

    inputs: dict[str, tuple[int | str, ...]]
    """The shape of each input. A side that has a name may be any multiple of 32."""
    outputs: tuple[str, ...]
    preprocessing: dict[str, Any]
    """How an image becomes the inputs, for a program that has only the file."""

    def noise(self, batch: int, **sides: int) -> list[np.ndarray]:
        generator = np.random.default_rng(batch)
        shapes = ([sides[side] if isinstance(side, str) else side for side in each] for each in self.inputs.values())
        return [generator.random((batch, *shape), np.float32) for shape in shapes]


def as_floats(array: np.ndarray) -> np.ndarray:
    """An input as an exported network takes it: contiguous, and with bytes scaled to run from 0 to 1."""
    return np.divide(array, np.float32(255), order="C") if array.dtype == np.uint8 else np.ascontiguousarray(array)
