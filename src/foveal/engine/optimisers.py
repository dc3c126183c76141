"""What a step updates the weights with: the optimiser, the gradients, the loss scale and the moving averages."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from foveal.base.grouping import grouped
from foveal.engine.muon import Muon, suits_muon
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
    # Muon is for new layers. Pretrained ones, which have lower rates, keep more of what they know under AdamW.
    top = max(rates.values())
    orthogonal = {
        each for each in rates.keys() - undecayed if name == "muon" and rates[each] == top and suits_muon(each)
    }
    members = grouped(rates, lambda each: (rates[each], 0.0 if each in undecayed else weight_decay, each in orthogonal))
    groups = [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay, "is_orthogonal": is_orthogonal}
        for (rate, decay, is_orthogonal), parameters in members.items()
    ]
    fused = all(parameter.is_floating_point() for parameter in rates)
    if name == "muon":
        return Muon(groups, momentum, fused)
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


class MovingAverage:
    """An exponential moving average of the `live` tensors. With a decay of 0 it holds nothing and does nothing."""

    def __init__(self, live: list[Tensor], decay: float) -> None:
        self._live = [tensor.detach() for tensor in live if decay and tensor.is_floating_point()]
        self._decay = decay
        self.tensors = [tensor.clone() for tensor in self._live]

    def update(self, steps_taken: int) -> None:
        if self._live:
            # A short memory at first, or the initial weights would linger for thousands of steps.
            decay = min(self._decay, (1 + steps_taken) / (10 + steps_taken))
            torch._foreach_lerp_(self.tensors, self._live, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights, and a change to them is a change to the average."""
        originals = [tensor.clone() for tensor in self._live]
        copy_into(self._live, self.tensors)
        try:
            yield
        finally:
            copy_into(self.tensors, self._live)
            copy_into(self._live, originals)


class Buffers:
    """A model's stored buffers, such as batch norm's statistics, which change in the forward pass.

    They are handled as one flat tensor a dtype: a GPU takes longer over hundreds of tiny ones than over a step.
    """

    def __init__(self, model: nn.Module) -> None:
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = ((each, *named) for each in model.modules() for named in each.named_buffers(recurse=False))
        self._slots = [(module, name) for module, name, buffer in buffers if id(buffer) in stored]
        self._before: list[Tensor] = []

    @property
    def tensors(self) -> list[Tensor]:
        """The buffers are looked up each time, since a module may replace one with a new tensor."""
        return [getattr(module, name).detach() for module, name in self._slots]

    def remember(self) -> None:
        self._before = [_flat(group) for group in self._groups()]

    def restore(self) -> None:
        for group, before in zip(self._groups(), self._before, strict=True):
            _unflatten_into(group, before)

    def commit(self, is_finite: Tensor, weight: float, world: World) -> None:
        """Undo a step that is not finite. Average any other over the processes, so that all hold one model."""
        if world.size == 1 and is_finite.is_cpu and is_finite:
            return
        for group, before in zip(self._groups(), self._before, strict=True):
            now = _flat(group)
            if world.size > 1 and now.is_floating_point():
                change = (now - before).nan_to_num_() * weight  # a constant mask may hold infinities
                world.add_up(change)
                now = before + change
            _unflatten_into(group, torch.where(is_finite, now, before))

    def _groups(self) -> list[list[Tensor]]:
        return list(grouped(self.tensors, lambda tensor: tensor.dtype).values())


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    copy_into(tensors, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)])


def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
