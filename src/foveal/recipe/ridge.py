"""A linear classifier in closed form, and what it says of each sample when it is fitted without that one.

Ridge regression on the labels is as accurate on frozen features as logistic regression, and gives each sample's
leave-one-out prediction for free. Those choose the penalty and calibrate the probabilities.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.base.grouping import grouped

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRY = _PENALTIES.index(0.3)
_CHUNK = 2000
"""More samples than features are taken this many at a time, so that they are never all in memory twice."""
_SHARPNESSES = range(1, 31)
_USUAL_SLOPE = 8.0
"""A score of 0 or 1 then means odds of about 50 to 1. A class with few samples stays near it."""
_SLOPE_SPREAD = 0.5
"""The standard deviation of the prior on a slope's logarithm."""
_ROUNDING = 1e-6


class Linear(NamedTuple):
    """A sample's logits are `(features - mean) / std @ weight.T + bias`."""

    mean: Tensor
    std: Tensor
    weight: Tensor
    bias: Tensor


@torch.no_grad()
def fit_linear(
    features: Sequence[Tensor], targets: Tensor, several: bool, weights: Tensor, earlier: Tensor | None = None
) -> Linear:
    """Fit N features [D] to one-hot or, if `several`, multi-hot targets [N, C], with a weight [N] for each sample.

    The penalty pulls towards zero, or towards the weights [C, D] that an `earlier` classifier gave the raw features.
    """
    ridge = _Ridge(features, targets, weights, [[at] for at in range(len(features))])
    known = 0.0 if earlier is None else ridge.start_from(earlier, several)
    best = ridge.best
    slope, intercept = _calibration(best.held_out, targets[ridge.chunks[0].rows], several)
    weight = (known + best.weight) * slope / len(ridge.mean) ** 0.5
    return Linear(ridge.mean, ridge.std, weight.T, ridge.prior * slope + intercept)


@torch.no_grad()
def held_out_probabilities(
    features: Tensor, targets: Tensor, several: bool, groups: Tensor | None = None, fitted: Tensor | None = None
) -> Tensor:
    """Each sample's calibrated probabilities [N, C], from a classifier that was fitted without it.

    `features` are [N, D]. `targets` [N, C] are one-hot, and then a row sums to 1, or if `several` multi-hot.
    Samples with the same number in `groups` [N], such as near copies, are left out together.
    If there is a mask `fitted` [N], the other samples are judged but never learnt from.
    """
    targets = targets.float()
    numbers = range(len(targets)) if groups is None else groups.tolist()
    is_fitted = [True] * len(targets) if fitted is None else fitted.tolist()
    own, others = ([at for at, each in enumerate(is_fitted) if each == side] for side in (True, False))
    members = grouped(range(len(own)), lambda place: numbers[own[place]])
    if len(members) < 2:  # nothing is left to learn from
        return torch.full_like(targets, 0.5 if several else 1 / targets.shape[1])
    # The first chunk chooses the penalty, so it must be a fair sample.
    shuffled = random.Random(0).sample(list(members.values()), len(members))
    ridge = _Ridge([features[at] for at in own], targets[own], targets.new_ones(len(own)), shuffled)
    scores = torch.empty_like(targets)
    scores[own] = held_out = ridge.all_held_out()
    for number, rows in grouped(others, numbers.__getitem__).items():
        scores[rows] = ridge.scores_without(members.get(number, []), held_out, features[rows])
    slope, intercept = _calibration(held_out, targets[own], several)
    logits = scores * slope + intercept
    return logits.sigmoid() if several else logits.softmax(1)


def expected_flops(samples: int, width: int) -> float:
    """The operations that `fit_linear` takes, for one Gram matrix and three or four penalties."""
    side = min(samples, width)
    return 2.0 * samples * width * side + 4.0 * side**3


class _Chunk(NamedTuple):
    rows: list[int]
    groups: list[slice]
    """The places in `rows` of each group that has more than one sample."""


class _Solution(NamedTuple):
    penalty: float
    error: float
    weight: Tensor
    held_out: Tensor
    """The scores of the first chunk's samples, each without its group."""


class _Ridge:
    """Weighted ridge regression with a free intercept, on standardised features and on the targets' device."""

    def __init__(self, features: Sequence[Tensor], targets: Tensor, weights: Tensor, groups: list[list[int]]) -> None:
        self._features = features
        self._targets = targets
        self._is_wide = len(features) <= len(features[0])  # it is solved on whichever side is smaller
        self.chunks = _chunks(groups, len(features) if self._is_wide else _CHUNK)
        weights = weights / weights.mean()
        self._root = weights.sqrt()[:, None]
        self.prior = weights @ targets / len(targets)
        self.mean = self._average(lambda rows: weights[rows] @ self._matrix(rows))
        std = self._average(lambda rows: self._matrix(rows).sub_(self.mean).square_().sum(0)).sqrt()
        self.std = std + 0.02 * std.mean() + 1e-8  # a feature that never fired in training must not explode later
        self._unit = self.std * len(std) ** 0.5
        self._known: Tensor | None = None

    def start_from(self, earlier: Tensor, several: bool) -> Tensor:
        """Fit only what `earlier` leaves unexplained. Returns it as weights [D, C], at the strength that fits best."""
        x, y = self._standardised(self.chunks[0].rows)
        weight = earlier.to(x.device).T * self._unit[:, None]
        if not several:  # a softmax ignores what all classes share
            weight = weight - weight.mean(1, keepdim=True)
        scores = x @ weight
        self._known = weight * ((scores * y).sum() / scores.square().sum().clamp_min(1e-12)).clamp_min(0)
        return self._known

    @functools.cached_property
    def best(self) -> _Solution:
        """The solution at the penalty whose held-out scores are nearest to the targets."""
        solve = functools.cache(lambda at: self._solution(_PENALTIES[at]))
        lowest = _FIRST_TRY - 1 if self._is_wide else 0  # wide data is all but interpolated at that one
        choice = _FIRST_TRY
        while True:
            neighbours = range(max(lowest, choice - 1), min(len(_PENALTIES), choice + 2))
            if (better := min(neighbours, key=lambda at: solve(at).error)) == choice:
                return solve(choice)
            choice = better

    def all_held_out(self) -> Tensor:
        """The scores [N, C] of all samples at the best penalty, each without its group."""
        best = self.best
        scores = torch.empty_like(self._targets)
        scores[self.chunks[0].rows] = best.held_out
        for chunk in self.chunks[1:]:
            errors = self._tall_errors(chunk, *self._standardised(chunk.rows), self._best_factor, best.weight)
            scores[chunk.rows] = self._scores(chunk, errors)
        return scores

    def scores_without(self, group: list[int], held_out: Tensor, features: Tensor) -> Tensor:
        """The scores of new features [M, D] by the fit without a `group`. `held_out` is `all_held_out()`."""
        new = (features.to(self.mean) - self.mean) / self._unit
        scores = new @ self.best.weight + self.prior
        if not group:
            return scores
        x = self._system[0]
        if self._is_wide:
            places = [self.chunks[0].rows.index(at) for at in group]
            influence = torch.cholesky_solve(x @ new.T, self._best_factor)[places].T
        else:
            influence = torch.cholesky_solve(new.T, self._best_factor).T @ self._standardised(group)[0].T
        errors = (self._targets[group] - held_out[group]) * self._root[group]
        return scores - (influence + self._root[group].T / len(self._root)) @ errors

    @functools.cached_property
    def _best_factor(self) -> Tensor:
        return self._factor(self.best.penalty)

    def _solution(self, penalty: float) -> _Solution:
        chunk = self.chunks[0]
        x, y, _, moments = self._system
        factor = self._factor(penalty)
        if self._is_wide:
            remainder = torch.cholesky_inverse(factor).mul_(penalty)
            residuals = remainder @ y
            weight = x.T @ residuals / penalty
            errors = self._errors(chunk, residuals, remainder.diagonal(), lambda group: remainder[group, group])
        else:
            halfway = torch.linalg.solve_triangular(factor, moments, upper=False)
            weight = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)
            errors = self._tall_errors(chunk, x, y, factor, weight)
        return _Solution(penalty, errors.square().mean().item(), weight, self._scores(chunk, errors))

    def _tall_errors(self, chunk: _Chunk, x: Tensor, y: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(factor, x.T, upper=False)

        def block(group: slice) -> Tensor:
            hat = whitened[:, group].T @ whitened[:, group]
            return torch.eye(len(hat), device=hat.device) - hat

        return self._errors(chunk, y - x @ weight, 1 - torch.linalg.vector_norm(whitened, dim=0).square(), block)

    def _errors(self, chunk: _Chunk, residuals: Tensor, diagonal: Tensor, block: Callable[[slice], Tensor]) -> Tensor:
        """Residuals as they would be without each one's group, from parts of the identity less the hat matrix."""
        intercept = self._root[chunk.rows] / len(self._root) ** 0.5  # its share of the hat matrix is this squared
        errors = residuals / (diagonal[:, None] - intercept.square()).clamp_min(_ROUNDING)
        for group in chunk.groups:
            errors[group] = torch.linalg.solve(block(group) - intercept[group] @ intercept[group].T, residuals[group])
        return errors

    def _scores(self, chunk: _Chunk, errors: Tensor) -> Tensor:
        return self._targets[chunk.rows] - errors / self._root[chunk.rows]

    def _factor(self, penalty: float) -> Tensor:
        gram = self._system[2]
        factor = gram.diagonal_scatter(gram.diagonal() + penalty).mT
        return torch.linalg.cholesky(factor, out=factor)  # by columns, so in place: a copy may take 200 MB

    @functools.cached_property
    def _system(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The first chunk's features and targets, and the two sides of the normal equations."""
        x, y = self._standardised(self.chunks[0].rows)
        gram, moments = (x @ x.T, y) if self._is_wide else (x.T @ x, x.T @ y)
        for chunk in self.chunks[1:]:
            more_x, more_y = self._standardised(chunk.rows)
            gram.addmm_(more_x.T, more_x)
            moments.addmm_(more_x.T, more_y)
        return x, y, gram, moments

    def _standardised(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        x = self._matrix(rows).sub_(self.mean).div_(self._unit).mul_(self._root[rows])
        y = (self._targets[rows] - self.prior) * self._root[rows]
        return x, y if self._known is None else y - x @ self._known

    def _matrix(self, rows: list[int]) -> Tensor:
        return torch.stack([self._features[at] for at in rows]).to(self._targets.device, torch.float32)

    def _average(self, sum_of: Callable[[list[int]], Tensor]) -> Tensor:
        return torch.stack([sum_of(chunk.rows) for chunk in self.chunks]).sum(0) / len(self._features)


def _chunks(groups: list[list[int]], size: int) -> list[_Chunk]:
    """Whole groups in their order, about `size` samples to a chunk."""
    chunks = [_Chunk([], [])]
    for group in groups:
        if len(chunks[-1].rows) >= size:
            chunks.append(_Chunk([], []))
        rows, places = chunks[-1]
        if len(group) > 1:
            places.append(slice(len(rows), len(rows) + len(group)))
        rows += group
    return chunks


def _calibration(scores: Tensor, targets: Tensor, several: bool) -> tuple[Tensor | float, Tensor | float]:
    """The slope and the intercept that make logits of held-out scores [N, C]: one of each, or one for each class."""
    if several:
        return _platt_scaling(scores, targets)
    smoothing = 1 / len(targets)
    return min(_SHARPNESSES, key=lambda s: F.cross_entropy(scores * s, targets, label_smoothing=smoothing).item()), 0.0


@torch.enable_grad()
def _platt_scaling(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A logistic curve for each class, fitted to targets that are as far from 0 and 1 as its few samples warrant."""
    positives, negatives = targets.sum(0), (1 - targets).sum(0)
    softened = torch.where(targets > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    log_slope = torch.full_like(positives, math.log(_USUAL_SLOPE), requires_grad=True)
    midpoint = torch.full_like(positives, 0.5, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_slope, midpoint], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        misfit = F.binary_cross_entropy_with_logits((scores - midpoint) * log_slope.exp(), softened, reduction="sum")
        total = misfit + ((log_slope - math.log(_USUAL_SLOPE)) / _SLOPE_SPREAD).square().sum() / 2
        total.backward()
        return total.detach()

    optimiser.step(loss)
    slope = log_slope.detach().exp()
    return slope, -slope * midpoint.detach()
