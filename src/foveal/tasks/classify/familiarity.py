"""How like the training images an image is: the Mahalanobis distance of its features from theirs.

Only their principal components are kept, so the cost is the same for any number of images. What is too far follows
from the distances of training images that were held out of the fit, together with their near copies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from scipy.special import stdtrit
from torch import Tensor, nn

MOST_FEATURES = 1024
"""Evenly spaced ones stand for more, as they give nearly the same distances."""
_MOST_STAGES = 4
_COMPONENTS = 64
_FOLDS = 8
_FEWEST_GROUPS = 3
"""With fewer, holding one out leaves nothing that varies."""
_FAMILIAR_SHARE = 0.98
"""The share of new images like the training ones that are to count as familiar."""
_LEAST_MARGIN = math.log(1.1)
"""An unfamiliar image is at least a tenth further away than a typical one, however alike the training images are."""
_PRIOR_IMAGES = 8
"""Each feature's variance is pulled towards the typical one with the weight of this many images."""
_NOISE_SHARE = 0.1
"""A component that holds less than this share of one image's variance is mostly noise."""
_MOST_EXCESS = 5.0
"""Beyond it an image gets no stranger, so that its classes keep their order in any precision."""


def stage_statistics(stages: Sequence[Tensor]) -> Tensor:
    """The mean and the spread [B, D] of the channels of a backbone's inner maps [B, C, H, W].

    A tuned network's last features hold little but its classes, and any image lands near one. These hold its look.
    """
    parts = []
    for maps in stages[:: math.ceil(len(stages) / _MOST_STAGES)]:
        maps = maps[:, :: math.ceil(2 * _MOST_STAGES * maps.shape[1] / MOST_FEATURES)].float()
        mean = maps.mean((2, 3))
        spread = ((maps - mean[..., None, None]).square().mean((2, 3)) + 1e-6).sqrt()
        both = torch.cat([mean, spread], dim=1)
        parts.append(both / both.square().mean(1, keepdim=True).sqrt())  # so that contrast alone counts for little
    return torch.cat(parts, dim=1)


class _Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor
    components: Tensor
    """[D, components], each scaled so that it takes away the part of a distance that it explains."""

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        mean, variance = rows.mean(0), rows.var(0, correction=0)
        std = (variance + variance.mean() * _PRIOR_IMAGES / len(rows)).sqrt().clamp_min(1e-6)
        centred = (rows - mean) / std
        energies, axes = (each.flip(-1) for each in torch.linalg.eigh(centred @ centred.T))
        noise = max(_NOISE_SHARE * energies.mean().item(), *energies[_COMPONENTS:][:1].tolist(), 1e-6)
        return cls(mean, std, centred.T @ axes[:, :_COMPONENTS] / (energies[:_COMPONENTS].clamp_min(0) + noise).sqrt())

    def log_distance(self, rows: Tensor) -> Tensor:
        centred = (rows - self.mean) / self.std
        return (centred.square().sum(1) - (centred @ self.components).square().sum(1)).clamp_min(1e-6).log() / 2


class Familiarity(nn.Module):
    """From features [B, D] to [B]: 1 for a typical training image, and under a half for an unfamiliar one."""

    mean: Tensor
    std: Tensor
    components: Tensor
    onset: Tensor
    """The logarithm of the distance from which familiarity falls."""
    steepness: Tensor
    """It has halved one over this further on. At 0, as before any fit, every image is familiar."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("components", torch.zeros(width, _COMPONENTS))
        self.register_buffer("onset", torch.zeros(()))
        self.register_buffer("steepness", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        log_distance = _Gaussian(self.mean, self.std, self.components).log_distance(features)
        excess = ((log_distance - self.onset) * self.steepness).clamp(0.0, _MOST_EXCESS)
        return 1 / (1 + excess.square().square())

    @torch.no_grad()
    def fit(self, features: Tensor, groups: Tensor) -> None:
        """Learn the features [N, D] of training images. Near copies share a number in `groups` [N]."""
        features = features.cpu().double()
        groups = groups.unique(return_inverse=True)[1]
        if groups.max() + 1 < _FEWEST_GROUPS:
            groups = torch.arange(len(features))
        count = int(groups.max()) + 1
        self.steepness.zero_()
        if count < _FEWEST_GROUPS or not features.isfinite().all():
            return
        folds = [groups % _FOLDS == fold for fold in range(min(count, _FOLDS))]
        held_out = torch.cat([_Gaussian.of(features[~fold]).log_distance(features[fold]) for fold in folds])
        # A prediction interval, which widens as it should where there are few images.
        margin = max(
            _LEAST_MARGIN, stdtrit(count - 1, _FAMILIAR_SHARE) * held_out.std().item() * (1 + 1 / count) ** 0.5
        )
        mean, std, components = _Gaussian.of(features)
        self.mean.copy_(mean)
        self.std.copy_(std)
        self.components.zero_()[:, : components.shape[1]] = components
        self.onset.fill_(held_out.mean().item() + margin / 2)
        self.steepness.fill_(2 / margin)


def tempered(logits: Tensor, familiarity: Tensor) -> Tensor:
    """Logits [B, C] that are scaled down as familiarity [B] falls, and so keep their order.

    At a half, the best class leads the second by less than 1, which is a confidence under 0.74.
    """
    return logits * (familiarity / (familiarity + (1 - familiarity) * lead_of(logits)))[:, None]


def lead_of(logits: Tensor) -> Tensor:
    """[B] of how far the best of the logits [B, C] is ahead of the second."""
    best = logits.topk(min(2, logits.shape[1])).values
    return best[:, 0] - best[:, -1]
