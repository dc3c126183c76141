"""Muon (Jordan et al., 2024): a layer's step is its momentum with every singular value set to about 1.

The directions that a gradient is weak in then learn as fast as the strong ones, which a short run has no time to wait
for. PyTorch's own Muon takes no convolutions, and works in bf16, which most CPUs only emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_RANKS = range(16, 257)
"""A thinner matrix has too few directions to even out. A wider one takes a CPU longer than it saves in steps."""
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2
"""Steps are scaled to the typical size of AdamW's, so that both take the same rate and decay."""


def suits_muon(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) in _RANKS


class Muon(torch.optim.AdamW):
    """Groups that say `is_orthogonal` take Muon's step, and all others AdamW's."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, fused: bool) -> None:
        super().__init__(groups, betas=(momentum, 0.999), fused=fused)
        for group in self._orthogonal_groups():
            for parameter in group["params"]:  # AdamW loads no state without a `step`
                self.state[parameter] = {"step": torch.zeros(()), "momentum": torch.zeros_like(parameter)}

    def _orthogonal_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["is_orthogonal"]]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self._orthogonal_groups():
            for parameter in group["params"]:
                self._step_orthogonally(parameter, group["lr"], group["weight_decay"], group["betas"][0])
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["is_orthogonal"]]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    def _step_orthogonally(self, parameter: Any, rate: float, decay: float, beta: float) -> None:
        """Where `found_inf` is 1 nothing changes, as in a fused optimiser, and the host need not read it."""
        is_taken = 1 - vars(self).get("found_inf", parameter.new_zeros(()))
        gradient = parameter.grad.nan_to_num(0, 0, 0) * is_taken
        momentum = self.state[parameter]["momentum"].lerp_(gradient, is_taken * (1 - beta))
        nesterov = gradient.lerp_(momentum, beta).movedim(1, -1)  # a channels-last kernel then flattens in place
        matrix = _orthogonalised(nesterov.flatten(1))
        direction = matrix.reshape(nesterov.shape).movedim(-1, 1) * (_ADAMW_RMS * math.sqrt(max(matrix.shape)))
        parameter.addcmul_(direction.add_(parameter, alpha=decay), is_taken, value=-rate)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, made on the small Gram matrix and applied to the wide one only once."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for left in reversed(range(_ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor @ product
        gram = factor @ gram @ factor if left else gram
    return product @ matrix
