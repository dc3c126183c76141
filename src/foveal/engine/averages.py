"""What follows training without a gradient: the moving average of the weights, and batch norm's statistics."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from foveal.base.grouping import grouped
from foveal.engine.world import World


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
