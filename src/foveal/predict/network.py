"""All that a predictor knows of a network, be it PyTorch's or an ONNX file's."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Network(Protocol):
    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The outputs for one batch. Images are bytes [B, 3, H, W] or floats from 0 to 1, and all else is float32."""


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
    return np.ascontiguousarray(array / np.float32(255) if array.dtype == np.uint8 else array)
