"""The descriptor, overlap and saliency losses of one pair. Distances are in cells."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.tasks.register.levels import Level
from foveal.tasks.register.network import PointOutputs

POSITIVE = 1.5
"""Points this near are partners. Those from here to `_NEGATIVE` are too near to push apart, and do not count."""
_NEGATIVE = 4.0
_RIGHT_MATCH = 2.0
_POSITIVE_MARGIN, _NEGATIVE_MARGIN = 0.1, 1.4
"""The circle loss wants the descriptors of partners nearer than the first, and all others farther than the second."""
_CIRCLE_SCALE = 16.0
SHARPNESS = 14.0
"""A cosine between descriptors times this is the log of the odds that they match."""
_CIRCLE_ANCHORS = 32
"""The circle loss costs three times as much for an anchor as the other, so it takes only the first few."""
_DESCRIPTOR_WEIGHT = 0.25


@dataclass(frozen=True)
class Sample:
    levels: list[Level]
    aligned: Tensor
    """The finest points of both clouds, in the target's frame."""
    overlaps: Tensor
    """Whether each of those points has a partner."""
    anchors: list[Tensor]
    """The indices, for each cloud, of some points that have a partner."""


def losses(sample: Sample, outputs: tuple[PointOutputs, PointOutputs]) -> dict[str, Tensor]:
    """The terms of one pair's loss. Those that start with `_` are only logged."""
    sources = sample.levels[0].sources
    places = sample.aligned.tensor_split([sources])
    circles, contrasts, is_matched, saliency = [], [], [], []
    with torch.autocast(sample.aligned.device.type, enabled=False):
        for own, other in ((0, 1), (1, 0)):
            anchors = sample.anchors[own]
            apart = squared_distances(places[own][anchors], places[other])
            partners, strangers = apart.clone().lt_((POSITIVE + 0.01) ** 2), apart.clone().ge_(_NEGATIVE**2)
            cosines = outputs[own].descriptors[anchors] @ outputs[other].descriptors.T
            circles.append(_circle(*(each[:_CIRCLE_ANCHORS] for each in (cosines, partners, strangers))))
            contrasts.append(_contrast(cosines, partners, strangers))
            is_matched.append(apart.gather(1, cosines.argmax(dim=1, keepdim=True))[:, 0] < _RIGHT_MATCH**2)
            saliency.append(outputs[own].saliency[anchors])
    matched = torch.cat(is_matched)
    terms = {
        "circle": _DESCRIPTOR_WEIGHT * _mean(torch.cat(circles)),
        "contrast": _DESCRIPTOR_WEIGHT * _mean(torch.cat(contrasts)),
        "_matching_recall": _mean(matched.float()),
    }
    overlap = torch.cat([each.overlap for each in outputs])
    return terms | _balanced("overlap", overlap, sample.overlaps) | _balanced("saliency", torch.cat(saliency), matched)


def squared_distances(own: Tensor, other: Tensor) -> Tensor:
    """From each of the points `own` [N, 3] to each of `other` [M, 3]. Rounding can make one slightly negative."""
    return torch.addmm(own.square().sum(dim=1, keepdim=True) + other.square().sum(dim=1), own, other.T, alpha=-2)


def exponential(values: Tensor, factor: float | Tensor) -> Tensor:
    """exp(factor × values), by way of `exp2`, which takes a quarter of the time on a CPU."""
    return (values * (factor * math.log2(math.e))).exp2_()


def _circle(cosines: Tensor, partners: Tensor, strangers: Tensor) -> Tensor:
    """The circle loss of each anchor, against every point of the other cloud. No exponent can overflow float32."""
    distances = (2 - 2 * cosines).clamp_min(1e-6).sqrt()
    above, below = (distances - _POSITIVE_MARGIN).clamp_min(0), (_NEGATIVE_MARGIN - distances).clamp_min(0)
    positives = _total(exponential(above, _CIRCLE_SCALE * above.detach()), partners)
    negatives = _total(exponential(below, _CIRCLE_SCALE * below.detach()), strangers)
    return F.softplus(positives.log() + negatives.log()) / _CIRCLE_SCALE


def _contrast(cosines: Tensor, partners: Tensor, strangers: Tensor) -> Tensor:
    """Cross-entropy of picking any partner. Circle loss alone, which wants the worst one to win, starts far slower."""
    odds = exponential(cosines, SHARPNESS)
    return (_total(odds, strangers) / _total(odds, partners)).log1p()


def _total(values: Tensor, mask: Tensor) -> Tensor:
    """The sum of each row where the mask is 1. It is never 0."""
    return (values * mask).sum(dim=1) + 1e-9


def _balanced(name: str, logits: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Cross-entropy in which each class weighs as much as the other is frequent, with precision and recall."""
    share = _mean(truth.float())
    errors = F.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none")
    chosen = logits.detach() > 0
    hits = (chosen & truth).sum()
    return {
        name: _mean(errors * torch.where(truth, 1 - share, share)),
        f"_{name}_precision": hits / chosen.sum().clamp_min(1),
        f"_{name}_recall": hits / truth.sum().clamp_min(1),
    }


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(1, len(values))
