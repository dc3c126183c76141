"""A model's stored buffers, such as batch norm's, which change in the forward pass and not in the update."""

import torch
from torch import Tensor, nn

from foveal.base.grouping import grouped
from foveal.engine.average import copy_into
from foveal.engine.world import World


class Statistics:
    """Handled as one flat tensor a dtype, since a GPU would take longer over hundreds of tiny ones than over a step."""

    def __init__(self, model: nn.Module) -> None:
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = ((each, *named) for each in model.modules() for named in each.named_buffers(recurse=False))
        self._slots = [(module, name) for module, name, buffer in buffers if id(buffer) in stored]
        self._before: list[Tensor] = []

    @property
    def tensors(self) -> list[Tensor]:
        """Looked up each time, since a module may replace one where batch norm updates it."""
        return [getattr(module, name).detach() for module, name in self._slots]

    def remember(self) -> None:
        self._before = [_flat(group) for group in self._groups()]

    def restore(self) -> None:
        for group, before in zip(self._groups(), self._before, strict=True):
            _unflatten_into(group, before)

    def settle(self, is_sound: Tensor, weight: float, world: World) -> None:
        """Undo a step that is not sound. Average any other over the processes, so that all hold one model."""
        if world.size == 1 and is_sound.is_cpu and is_sound:
            return
        for group, before in zip(self._groups(), self._before, strict=True):
            now = _flat(group)
            if world.size > 1 and now.is_floating_point():
                change = (now - before).nan_to_num_() * weight  # a constant mask may hold infinities
                world.add_up(change)
                now = before + change
            _unflatten_into(group, torch.where(is_sound, now, before))

    def _groups(self) -> list[list[Tensor]]:
        return list(grouped(self.tensors, lambda tensor: tensor.dtype).values())


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    copy_into(tensors, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)])
