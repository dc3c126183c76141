"""The gradients of an objective, and the scale that keeps fp16 ones from vanishing."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foveal.engine.world import World


class Gradients:
    """All gradients as views of one tensor a dtype, so that each of zero, sum, norm and clip is one call.

    A parameter that a batch did not reach has a zero gradient, on any number of processes.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        by_dtype: dict[torch.dtype, list[nn.Parameter]] = defaultdict(list)
        for parameter in parameters:
            by_dtype[parameter.dtype].append(parameter)
        self._flats: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for group in by_dtype.values():
            sizes = [parameter.numel() for parameter in group]
            self._flats.append(group[0].new_zeros(sum(sizes)))
            for parameter, piece in zip(group, self._flats[-1].split(sizes), strict=True):
                self._views.append((parameter, piece.as_strided(parameter.shape, parameter.stride())))

    def reset(self) -> None:
        for flat in self._flats:
            flat.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:  # another objective may train the same parameter
                parameter.grad = view

    def add_up(self, world: World) -> None:
        for flat in self._flats:
            world.add_up(flat)

    def norm(self) -> float:
        return math.hypot(*(torch.linalg.vector_norm(flat).item() for flat in self._flats))

    def scale(self, factor: float) -> None:
        if factor != 1:
            for flat in self._flats:
                flat.mul_(factor)


@dataclass
class LossScale:
    """Halves when gradients overflow, and doubles after a long calm. At 1, an overflow is a real fault."""

    value: float
    calm_steps: int = 0

    def overflowed(self) -> None:
        self.value, self.calm_steps = max(1.0, self.value / 2), 0

    def stepped(self) -> None:
        self.calm_steps += 1
        if self.calm_steps == 1000:
            self.value, self.calm_steps = self.value * 2, 0
