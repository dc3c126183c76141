"""The linear probe: a head fitted in closed form on features that a frozen backbone computes once.

Ridge regression on one-hot labels is as accurate here as logistic regression, and gives each sample's
leave-one-out prediction for free. Those choose the penalty and calibrate the confidences, from train alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.nn.backbones import Backbone
from foveal.recipe.features import FeatureCache
from foveal.tasks.classify.data import Features, Images
from foveal.tasks.classify.model import Classifier, Head

VALIDATION_SHARE = 0.1
"""The share of the time that the training features leave to validation."""
MOST_FEATURES = 40_000
"""The features of this many images take half a gigabyte. More would hardly change a linear head."""
CALIBRATION_IMAGES = 24
_PIXELS_IN_A_BATCH = 235_200
_SAVING_SECONDS = 3.0
_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRY = _PENALTIES.index(0.3)
_CHUNK = 2000


@dataclass
class HeadStage:
    """The frozen features of a run, and the fit of its heads on them."""

    model: Classifier
    train: Images
    val: Images
    class_weights: Tensor
    context: Context
    is_whole_run: bool
    """Whether every stage runs on these features, so that validation may take what time is left."""

    def data(self) -> tuple[Features, Features | None]:
        return self._train_features, self._val_features

    def fit_heads(self, keeps_head: bool) -> None:
        features = self._train_features.features
        labels = torch.tensor(self.train.labels[: len(features)], device=self._solver)
        weights = self.class_weights.to(self._solver)[labels]
        for number, head in enumerate(self.model.heads):
            fit_head(head, [row[number] for row in features], labels, weights, keeps_head)

    @property
    def _solver(self) -> torch.device:
        """The device that fits the head. An Apple GPU lacks some of the linear algebra."""
        hardware = self.context.hardware
        return torch.device("cpu") if hardware.is_light else hardware.device

    @functools.cached_property
    def _train_features(self) -> Features:
        context = self.context
        train = dataclasses.replace(self.train, samples=self.train.samples[: self._most_features])
        calibration = [train[index] for index in range(min(CALIBRATION_IMAGES, len(train)))]
        cache = FeatureCache(self.model, context.hardware, calibration)
        seconds = self._spare_seconds(1 - VALIDATION_SHARE)
        features = cache.precompute(context, train, self._batch_size, seconds)
        context.warn_of_short_budget(len(features), len(train), "image")
        if len(features) == self._most_features < len(self.train):
            others = "To learn from them all, pass --tune-layers." if self.is_whole_run else "Tuning uses them all."
            context.note(f"The head is fitted on {len(features):,} of the {len(self.train):,} images. {others}")
        return Features(features, train)

    @functools.cached_property
    def _val_features(self) -> Features | None:
        """They are exact, so that the scores are the saved model's. More of them make the choice of weights surer."""
        if not len(self.val):
            return None
        seconds = self._spare_seconds(0.8) if self.is_whole_run else None
        features = self.context.precompute(
            "validation features", self.val, self.model.features, self._batch_size, seconds
        )
        self.context.note_validation(len(features), len(self.val), "image")
        return Features(features, self.val)

    @property
    def _most_features(self) -> int:
        return MOST_FEATURES // self.model.passes

    @property
    def _batch_size(self) -> int:
        return frozen_batch_size(self.train.size, self.context.hardware)

    def _spare_seconds(self, share: float) -> float | None:
        """A share of the time that is left, less what fitting and saving will take."""
        if (seconds := self.context.seconds_left()) is None:
            return None
        square = torch.ones(768, 768, device=self._solver)
        seconds_per_flop = self.context.seconds_per_sample(lambda: square @ square, 2 * len(square) ** 3)
        to_fit = 1.5 * seconds_per_flop * _expected_flops(min(len(self.train), self._most_features), self.model.width)
        return share * max(seconds - to_fit - _SAVING_SECONDS, seconds / 3)


def feature_megabytes(backbone: Backbone, images: int) -> int:
    """The most memory that the training features take, with the two square matrices that fit a head on them."""
    rows, width = min(images, MOST_FEATURES), backbone.pooled_width
    return (2 * rows * width + 2 * 4 * min(rows, width) ** 2) >> 20


def frozen_batch_size(size: int, hardware: Hardware) -> int:
    """On a CPU a batch has a bounded number of pixels, since more would not stay in its cache."""
    return max(4, min(64, _PIXELS_IN_A_BATCH // size**2)) if hardware.is_cpu else 64


class _Fit(NamedTuple):
    error: float
    weight: Tensor
    held_out: Tensor


def _expected_flops(samples: int, width: int) -> float:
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
