"""What an exported network takes and gives."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Signature:
    """Of a network's `infer`. Every input is fp32, and has a batch of any size before its shape."""

    inputs: dict[str, tuple[int | str, ...]]
    """A side with a name may be any multiple of 32."""
    outputs: tuple[str, ...]
    preprocessing: dict[str, Any]
    """How an image becomes the inputs, for a program that has only the file."""

    def noise(self, batch: int, **sides: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(batch)
        shapes = ([sides[side] if isinstance(side, str) else side for side in each] for each in self.inputs.values())
        return [torch.rand(batch, *shape, generator=generator) for shape in shapes]


def as_floats(tensor: Tensor) -> Tensor:
    """Images of bytes go from 0 to 1."""
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor
