"""Optimisers, with parameter groups by rate and by decay."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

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
        sgd = torch.optim.SGD(groups, momentum=momentum, nesterov=name == "nesterov", fused=fused)
        for parameter in rates if momentum else ():  # or a skipped first step would leave them uninitialised
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    adam = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return adam(groups, betas=(momentum, 0.999), fused=fused)


def step_if(is_sound: Tensor, optimiser: torch.optim.Optimizer) -> None:
    """A fused optimiser reads the flag on the device, as it does a loss scaler's, so the host need not wait for it."""
    if optimiser.defaults["fused"] and is_sound.device.type in ("cpu", "cuda"):
        vars(optimiser)["found_inf"] = (~is_sound).float()
        optimiser.step()
    elif is_sound:
        optimiser.step()


def _is_spared(name: str, parameter: nn.Parameter) -> bool:
    """Norms' scales and biases are vectors. Decay on recurrent weights shortens the memory."""
    return parameter.ndim < 2 or any(word in name.rpartition(".")[2] for word in _UNDECAYED)
