"""What `model.json` says of an image network: enough to build it, and to size its input."""

from dataclasses import dataclass

from foveal.labels.masks import Size

GREY = 114
"""The value that a network sees outside the image."""
GRID = 32
"""Every side that a dense network sees is a multiple of it."""
STRIDES = (16, 8, 4)
"""The strides of a dense network's feature maps. Its logits have the last."""


@dataclass(frozen=True)
class Architecture:
    backbone: str
    size: int
    """The side of the network's input, in pixels."""
    blocks: int | None = None
    """How many of the backbone's blocks are kept, where it can be cut short."""


@dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """A network that takes images of any shape. `size` is the mean side that a typical image is resized to."""

    scale: float | None = None
    """One factor for every image. None resizes each to `size`, as suits photos from many cameras."""

    def working_size(self, size: Size) -> Size:
        return scaled_size(size, self.scale or self.size / (size[0] * size[1]) ** 0.5)


@dataclass(frozen=True)
class OutlineArchitecture(Architecture):
    preset: str | None = None
    """The size of the recurrent model, or None for the default model."""


def scaled_size(size: Size, factor: float) -> Size:
    return on_grid(size[0] * factor), on_grid(size[1] * factor)


def on_grid(side: float) -> int:
    return max(1, round(side / GRID)) * GRID
