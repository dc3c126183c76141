"""What the best weights will score on new data: their validation, less what picking them added, with an interval.

Val is cut into ten parts, and the jackknife tells what each validation scored on each part. The choice of weights is
then made again on every seven of the parts, and what is chosen is scored on the other three.
"""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from foveal.engine.world import even_parts

_PARTS = 10
"""Each part costs one call of the task's `score` in every validation."""
_HELD_SHARE = 0.3
"""With fewer parts held out, the estimate is too noisy for its interval. With more, the choice is needlessly poor."""
_SHORTEST_RUN = 16
"""The fewest samples in a run. A batch lies within one run, so shorter ones would slow validation down."""
_MOST_RUNS_IN_A_PART = 8
_CONFIDENCE = 0.95
_ROUNDING = 1e-12

Metrics = dict[str, Any]
Key = tuple[str, ...]
"""The keys that lead to a score within metrics, such as ("per_class", "cat", "recall")."""


def runs_of(samples: int) -> list[slice]:
    """Cut val into runs of neighbours. They are dealt to the parts in turn, which mixes a val sorted by class."""
    rounds = min(_MOST_RUNS_IN_A_PART, max(1, samples // (_PARTS * _SHORTEST_RUN)))
    return even_parts(samples, _PARTS * rounds)


def parts_of(runs: int) -> list[range]:
    """The numbers of the runs that make up each part."""
    return [range(part, runs, _PARTS) for part in range(min(runs, _PARTS))]


@dataclass(frozen=True)
class Estimate:
    metrics: Metrics
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """The low and the high end of each score's 95% interval. The classes' own scores have none."""


@dataclass(frozen=True)
class Validation:
    """The metrics of one set of weights, in a form that a checkpoint can hold."""

    metrics: Metrics
    criteria: list[str]
    """The score that picks the best weights, and any that breaks a tie."""
    minimised: list[str]
    sizes: list[int]
    """The number of samples in each part."""
    by_part: Tensor
    """The jackknife's pseudo-values [scores, parts], in the order of `keys`."""

    @classmethod
    def of(
        cls, metrics: Metrics, without: Sequence[Metrics], sizes: list[int], metric: str, minimised: Collection[str]
    ) -> Self:
        """`without` has the metrics of val less each part. A score that is missing there is taken to be unmoved."""
        criteria = [name for name in (metric, "loss") if isinstance(metrics.get(name), int | float)]
        keys = list(_keys(metrics, criteria))
        whole = _values(metrics, keys)[:, None]
        counts = np.array(sizes)
        with np.errstate(invalid="ignore"):
            drops = whole - np.stack([_values(each, keys) for each in without], axis=1)
        # For a mean, these are the sums of each part's deviations from it, and the result is each part's own mean.
        deviations = np.where(np.isfinite(drops), drops, 0) * (counts.sum() - counts)
        by_part = whole + deviations / counts - deviations.sum(1, keepdims=True) / counts.sum()
        return cls(metrics, criteria, sorted(minimised), sizes, torch.from_numpy(by_part))

    @property
    def keys(self) -> list[Key]:
        return list(_keys(self.metrics, self.criteria))

    def scores(self, keys: list[Key]) -> np.ndarray:
        """The scores [keys, parts], with NaN for one that this validation lacks."""
        rows = dict(zip(self.keys, self.by_part.numpy(), strict=True))
        return np.array([rows.get(key, np.full(len(self.sizes), np.nan)) for key in keys])


@dataclass
class Contest:
    """The validations of a run that are the best on all of val, or on some choice of its parts."""

    validations: list[Validation] = field(default_factory=list)
    leader: int = 0
    """The place of the validation whose weights the run keeps."""

    def add(self, validation: Validation | None, is_best: bool) -> None:
        """Enter a validation. Only those with the same parts compare, so those on the best one's data are kept."""
        if not (validation and self.validations and self.validations[0].sizes == validation.sizes):
            if is_best:
                self.validations, self.leader = [validation] if validation else [], 0
            return
        leader = len(self.validations) if is_best else self.leader
        self.validations.append(validation)
        kept = sorted({leader, *self._winners(~_held_out(len(validation.sizes)))})
        self.validations, self.leader = [self.validations[at] for at in kept], kept.index(leader)

    def estimate(self) -> Estimate:
        """The leader's scores less their optimism, which is 0 if it is the best on every choice of parts."""
        leader = self.validations[self.leader]
        sizes = np.array(leader.sizes)
        held = _held_out(len(sizes))
        weights = np.zeros((len(self.validations), len(sizes)))
        np.add.at(weights, self._winners(~held), held * sizes / (held * sizes).sum())

        metrics = copy.deepcopy(leader.metrics)
        intervals = {}
        keys = leader.keys
        rivals = np.stack([each.scores(keys) for each in self.validations], axis=1)
        for key, own, others in zip(keys, leader.scores(keys), rivals, strict=True):
            if not np.isfinite(own).all():
                continue
            score = _Score(np.where(np.isfinite(others), others, own), sizes, key[-1] in leader.minimised)
            holder = functools.reduce(operator.getitem, key[:-1], metrics)
            plain = holder[key[-1]]
            if optimism := float((weights * (own - score.by_part)).sum()):
                holder[key[-1]] = score.bounded(plain - optimism)
            if len(key) == 1:
                # Weights that are truly ahead lose some choices by chance, so their own score's interval is included.
                ends = [end for value in (plain, holder[key[-1]]) for end in score.interval(value, weights.sum(1))]
                intervals[key[0]] = [min(ends), max(ends)]
        return Estimate(metrics, intervals)

    def _winners(self, choices: np.ndarray) -> list[int]:
        """For each row of `choices`, the validation that is the best on its parts. The earliest wins a tie."""
        first = self.validations[0]
        signs = np.array([1 if name in first.minimised else -1 for name in first.criteria])
        scores = np.stack([each.scores([(name,) for name in first.criteria]) for each in self.validations])
        shares = choices * first.sizes / (choices * first.sizes).sum(1, keepdims=True)
        largest = float(np.finfo(np.float32).max)
        # In single precision, so that equal scores tie whatever their last bits. NaN sorts last.
        costs = np.einsum("vcp,c,sp->csv", scores.clip(-largest, largest), signs, shares).astype(np.float32)
        return np.lexsort(costs[::-1])[:, 0].tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"validations": [vars(each) for each in self.validations], "leader": self.leader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.validations, self.leader = [Validation(**each) for each in state["validations"]], state["leader"]


class _Score:
    """One score in every validation. If it is maximised and stays from 0 to 1, it is taken to be a share."""

    def __init__(self, by_part: np.ndarray, sizes: np.ndarray, is_minimised: bool) -> None:
        self.by_part = by_part
        self._sizes = sizes
        self._means = np.average(by_part, axis=1, weights=sizes)
        self._is_positive = self._means.min() >= -_ROUNDING
        self._is_share = self._is_positive and self._means.max() <= 1 + _ROUNDING and not is_minimised

    def bounded(self, value: float) -> float:
        return float(np.clip(value, 0 if self._is_positive else -math.inf, 1 if self._is_share else math.inf))

    def interval(self, value: float, weights: np.ndarray) -> tuple[float, float]:
        """An interval around `value`, from the spread over the parts. Each validation counts by its weight."""
        samples = self._sizes.sum()
        shares = self._sizes / samples
        variance = weights @ np.square(self.by_part - self._means[:, None]) @ (shares**2 / (1 - shares))
        quantile = stdtrit(len(shares) - 1, (1 + _CONFIDENCE) / 2)
        if self._is_share:
            # Wilson's interval, at the effective sample size. It has a width even where no sample is wrong.
            effective = weights @ (self._means * (1 - self._means)) / variance if variance > _ROUNDING else samples
            shrinkage = quantile**2 / (quantile**2 + max(effective, 0))
            middle = value + shrinkage * (0.5 - value)
            half_width = math.sqrt(shrinkage * (1 - shrinkage) * max(value * (1 - value), 0) + shrinkage**2 / 4)
        else:
            middle, half_width = value, quantile * math.sqrt(variance)
        return min(value, self.bounded(middle - half_width)), max(value, self.bounded(middle + half_width))


@functools.cache
def _held_out(parts: int) -> np.ndarray:
    """A mask [choices, parts] of every way to hold some parts out."""
    choices = itertools.combinations(range(parts), max(1, round(_HELD_SHARE * parts)))
    return np.array([np.isin(range(parts), choice) for choice in choices])


def _keys(metrics: Mapping[str, Any], criteria: Collection[str] = ()) -> Iterator[Key]:
    """The key of every score. A whole number is a count, such as `samples`, unless it is one of the `criteria`."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from ((name, *key) for key in _keys(value))
        elif isinstance(value, float) or name in criteria:
            yield (name,)


def _values(metrics: Metrics, keys: list[Key]) -> np.ndarray:
    """The score under each key, or NaN where there is none."""

    def value(key: Key) -> Any:
        inner: Any = metrics
        for name in key:
            inner = (inner or {}).get(name)
        return inner

    return np.array([value(key) for key in keys], dtype=float)
