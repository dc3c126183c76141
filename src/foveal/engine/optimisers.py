"""Optimisers, with parameter groups by rate and by decay."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn

# Matrices and tables that are added, not multiplied, and so are no more weights than a bias is.
_UNDECAYED = ("weight_hh", "pos_embed", "cls_token", "dist_token", "reg_token", "bias")


def build_optimiser(
    model: nn.Module, rates: Mapping[nn.Parameter, float], name: str, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Each group's `peak_lr` is the rate that `rates` gives its parameters."""
    spared = {id(p) for key, p in model.named_parameters() if _is_spared(key, p)}
    members: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for parameter, rate in rates.items():
        members[rate, 0.0 if id(parameter) in spared else weight_decay].append(parameter)
    groups = [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in members.items()
    ]
    fused = all(parameter.is_floating_point() for parameter in rates)
    if name in ("sgd", "nesterov"):
        return torch.optim.SGD(groups, momentum=momentum, nesterov=name == "nesterov", fused=fused)
    adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return adam(groups, betas=(momentum, 0.999), fused=fused)


def _is_spared(name: str, parameter: nn.Parameter) -> bool:
    """Norms' scales and biases are vectors. Decay on recurrent weights shortens the memory."""
    return parameter.ndim < 2 or any(word in name.rpartition(".")[2] for word in _UNDECAYED)
