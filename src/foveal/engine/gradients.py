"""The gradients of an objective, and the scale that keeps fp16 ones from vanishing."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from foveal.base.grouping import grouped
from foveal.engine.world import World

_CALM_STEPS = 1000


class Gradients:
    """All gradients as views of one tensor a dtype, so that each of zero, sum, norm and clip is one call.

    A parameter that a batch did not reach has a zero gradient, on any number of processes.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._flats: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for group in grouped(parameters, lambda parameter: parameter.dtype).values():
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

    def norm(self) -> Tensor:
        return functools.reduce(torch.hypot, (torch.linalg.vector_norm(flat).float() for flat in self._flats))

    def scale(self, factor: Tensor) -> None:
        for flat in self._flats:
            flat.mul_(factor)


class LossScale:
    """Halves when gradients overflow, and doubles after a long calm. At 1, an overflow is a real fault."""

    def __init__(self, device: torch.device, value: float = 2.0**14, calm_steps: int = 0) -> None:
        self.value, self._calm_steps = (torch.tensor(each, device=device) for each in (value, calm_steps))

    def update(self, loss: Tensor, is_sound: Tensor) -> Tensor:
        """Returns whether a step that is not sound only overflowed."""
        overflowed = ~is_sound & loss.isfinite() & (self.value > 1)
        calm_steps = (self._calm_steps + is_sound) * ~overflowed
        self.value = self.value * torch.where(overflowed, 0.5, 1 + (calm_steps == _CALM_STEPS))
        self._calm_steps = calm_steps % _CALM_STEPS
        return overflowed

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value.item(), "calm_steps": self._calm_steps.item()}
