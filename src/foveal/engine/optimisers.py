"""What updates the weights: the optimiser and its groups, the gradients, and the loss scale of fp16."""

import functools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from foveal.base.grouping import grouped
from foveal.engine.world import World

_UNDECAYED = ("weight_hh", "pos_embed", "cls_token", "dist_token", "reg_token", "bias")
"""Embeddings are added, as a bias is, and decay on recurrent weights would shorten the memory."""
_GROWTH_INTERVAL = 1000
"""The number of steps without an overflow after which the loss scale doubles."""


def build_optimiser(
    model: nn.Module, rates: Mapping[nn.Parameter, float], name: str, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    """An optimiser with a group for each rate and decay. A group's `peak_lr` is its rate in `rates`."""
    undecayed = {parameter for key, parameter in model.named_parameters() if _is_undecayed(key, parameter)}
    members = grouped(rates, lambda each: (rates[each], 0.0 if each in undecayed else weight_decay))
    groups = [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in members.items()
    ]
    fused = all(parameter.is_floating_point() for parameter in rates)
    if name in ("adam", "adamw"):
        adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
        return adam(groups, betas=(momentum, 0.999), fused=fused)
    sgd = torch.optim.SGD(groups, momentum=momentum, nesterov=name == "nesterov", fused=fused)
    if momentum:  # a skipped first step would leave the buffers uninitialised
        for parameter in rates:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def _is_undecayed(name: str, parameter: nn.Parameter) -> bool:
    is_norm_or_bias = parameter.ndim < 2
    return is_norm_or_bias or any(word in name.rpartition(".")[2] for word in _UNDECAYED)


def step_if(is_finite: Tensor, optimiser: torch.optim.Optimizer) -> None:
    """Step if the flag is true. A fused optimiser reads it on the device, so the host need not wait for it."""
    if optimiser.defaults["fused"] and is_finite.device.type in ("cpu", "cuda"):
        vars(optimiser)["found_inf"] = (~is_finite).float()
        optimiser.step()
    elif is_finite:
        optimiser.step()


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
    """The factor that keeps fp16 gradients from vanishing. It halves at an overflow, and doubles when none comes."""

    def __init__(self, device: torch.device, value: float = 2.0**14, calm_steps: int = 0) -> None:
        self.value = torch.tensor(value, device=device)
        self._calm_steps = torch.tensor(calm_steps, device=device)

    def update(self, loss: Tensor, is_finite: Tensor) -> Tensor:
        """Return whether the scale is to blame for a step that is not finite. At 1 it never is."""
        overflowed = ~is_finite & loss.isfinite() & (self.value > 1)
        calm_steps = (self._calm_steps + is_finite) * ~overflowed
        self.value = self.value * torch.where(overflowed, 0.5, 1 + (calm_steps == _GROWTH_INTERVAL))
        self._calm_steps = calm_steps % _GROWTH_INTERVAL
        return overflowed

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value.item(), "calm_steps": self._calm_steps.item()}
