"""Fitting a head on frozen features in closed form.

Ridge regression on one-hot labels is as accurate here as logistic regression, and gives each sample's
leave-one-out prediction for free. Those choose the penalty and calibrate the confidences, from train alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.tasks.classify.model import Head

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRY = _PENALTIES.index(0.3)
_CHUNK = 2000


class _Fit(NamedTuple):
    error: float
    weight: Tensor
    held_out: Tensor


def expected_flops(samples: int, width: int) -> float:
    """The operations that `fit_head` takes, for one Gram matrix and three or four penalties."""
    side = min(samples, width)
    return 2.0 * samples * width * side + 4.0 * side**3


@torch.no_grad()
def fit_head(head: Head, features: Sequence[Tensor], labels: Tensor, weights: Tensor, keeps_head: bool = False) -> None:
    """Set `head` from N features [D], labels [N] and a weight for each sample [N], on the labels' device.

    If it `keeps_head`, the penalty pulls towards what the head has learnt already, and not towards zero.
    """
    samples, width = len(features), len(features[0])
    weights = weights / weights.mean()
    is_wide = samples <= width  # solve on whichever side is smaller
    # Many samples are taken a chunk at a time, so that they are never all in memory twice.
    chunks = [slice(None)] if is_wide else [slice(at, at + _CHUNK) for at in range(0, samples, _CHUNK)]

    def matrix(chunk: slice) -> Tensor:
        return torch.stack(list(features[chunk])).to(labels.device, torch.float32)

    def average(of: Callable[[slice], Tensor]) -> Tensor:
        return torch.stack([of(chunk) for chunk in chunks]).sum(0) / samples

    targets = F.one_hot(labels, head.linear.out_features).float()
    mean = average(lambda chunk: weights[chunk] @ matrix(chunk))
    prior = weights @ targets / samples
    std = average(lambda chunk: matrix(chunk).sub_(mean).square_().sum(0)).sqrt()
    std = std + 0.02 * std.mean() + 1e-8  # a feature that never fired in training must not explode later
    root = weights.sqrt()[:, None]

    def standardised(chunk: slice) -> tuple[Tensor, Tensor]:
        return matrix(chunk).sub_(mean).div_(std * width**0.5).mul_(root[chunk]), (targets[chunk] - prior) * root[chunk]

    rows = chunks[0]  # those that are left out in turn
    x, y = standardised(rows)
    known = _known(head, std * width**0.5, x, y) if keeps_head else x.new_zeros(width, y.shape[1])

    def unexplained(x: Tensor, y: Tensor) -> Tensor:
        return y - x @ known if keeps_head else y

    y = unexplained(x, y)
    gram, moments = (x @ x.T, y) if is_wide else (x.T @ x, x.T @ y)
    for more_x, more_y in map(standardised, chunks[1:]):
        gram.addmm_(more_x.T, more_x)
        moments.addmm_(more_x.T, unexplained(more_x, more_y))

    @functools.cache
    def solve(choice: int) -> _Fit:
        factor = gram.diagonal_scatter(gram.diagonal() + _PENALTIES[choice]).mT
        torch.linalg.cholesky(factor, out=factor)  # by columns, so in place: a copy may take 200 MB
        if is_wide:
            inverse = torch.cholesky_inverse(factor)
            dual = inverse @ y
            weight, residual = x.T @ dual, dual / inverse.diagonal()[:, None]
        else:
            halfway = torch.linalg.solve_triangular(factor, moments, upper=False)
            weight = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
            leverage = torch.linalg.solve_triangular(factor, x.T, upper=False).square_().sum(0)
            residual = (y - x @ weight) / (1 - leverage[:, None])
        return _Fit(residual.square().mean().item(), weight, targets[rows] - residual / root[rows])

    choice = _FIRST_TRY
    # Centring lets a left-out sample be inferred from the rest, which flatters small penalties on wide data.
    lowest = _FIRST_TRY - 1 if is_wide else 0
    while (
        better := min(range(max(lowest, choice - 1), min(len(_PENALTIES), choice + 2)), key=lambda at: solve(at).error)
    ) != choice:
        choice = better
    fit = solve(choice)
    sharpness = min(
        range(1, 31),
        key=lambda s: F.cross_entropy(fit.held_out * s, labels[rows], label_smoothing=1 / samples).item(),
    )
    head.mean.copy_(mean)
    head.std.copy_(std)
    head.linear.weight.copy_((known + fit.weight).T * sharpness / width**0.5)
    head.linear.bias.copy_(prior * sharpness)


def _known(head: Head, unit: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The head's weights [D, classes] for features in `unit`s, at the strength with which `x` best gives `y`."""
    weight = (head.linear.weight / head.std).to(x.device).T * unit[:, None]
    weight = weight - weight.mean(1, keepdim=True)
    scores = x @ weight
    return weight * ((scores * y).sum() / scores.square().sum().clamp_min(1e-12)).clamp_min(0)
