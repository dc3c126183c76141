"""From the descriptors of two clouds to matches, and to the merit of each pose that the matches suggest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foveal.clouds import shapes
from foveal.clouds.geometry import dots
from foveal.clouds.shapes import Contact, Shape
from foveal.tasks.register.consensus import Matches
from foveal.tasks.register.loss import SHARPNESS, exponential
from foveal.tasks.register.network import PointOutputs

_BASELINE_POINTS = 500
_OUTLIER_SHARE = 0.3
"""The share of points that may disagree even under the right pose, so that no one point can veto it."""
FEW_POINTS = 10
"""Counts under this are chance, so it is added to each before its logarithm is taken."""


@dataclass(frozen=True)
class DescribedCloud:
    """One cloud of a pair, with the network's output for each point. `overlap` and `saliency` are probabilities."""

    shape: Shape
    descriptors: np.ndarray
    overlap: np.ndarray
    saliency: np.ndarray
    baseline: np.ndarray
    """The log of the point's mean affinity to the other cloud, which is what a match scores by chance."""


def described(pair: Sequence[Shape], outputs: tuple[PointOutputs, PointOutputs]) -> list[DescribedCloud]:
    clouds = []
    for shape, own, other in zip(pair, outputs, outputs[::-1], strict=True):
        baseline = _baseline(own.descriptors, other.descriptors)
        rows = own.descriptors, own.overlap.sigmoid(), own.saliency.sigmoid(), baseline
        clouds.append(DescribedCloud(shape, *(each.cpu().numpy() for each in rows)))
    return clouds


def _baseline(own: Tensor, other: Tensor) -> Tensor:
    return exponential(own @ other[:: max(1, len(other) // _BASELINE_POINTS)].T, SHARPNESS).mean(dim=1).log_()


def drawn(chances: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` different points, drawn in proportion to their chances. They are the same each time."""
    return np.argsort(np.random.default_rng(0).exponential(size=len(chances)) / (chances + 1e-9))[:count]


def matched(source: DescribedCloud, target: DescribedCloud, points: int, by_scores: bool) -> Matches:
    """Draw so many points from each cloud, and match each to the most alike of all the other's."""
    clouds = source, target
    scores = [each.overlap * each.saliency if by_scores else np.ones_like(each.overlap) for each in clouds]
    descriptors = [torch.from_numpy(each.descriptors) for each in clouds]
    pairs = []
    for own, other in ((0, 1), (1, 0)):
        rows = drawn(scores[own], points)
        # A point that is like everything would be everyone's nearest.
        bias = torch.from_numpy(np.log(scores[other] + 1e-6) - clouds[other].baseline) / 2
        nearest = (
            torch.addmm(bias, descriptors[own][rows], descriptors[other].T, alpha=SHARPNESS).numpy().argmax(axis=1)
        )
        pairs.append(np.column_stack([nearest, rows] if own else [rows, nearest]))
    i, j = np.unique(np.concatenate(pairs), axis=0).T
    return Matches(source.shape.points[i], target.shape.points[j], source.shape.normals[i], target.shape.normals[j])


def merits(source: DescribedCloud, target: DescribedCloud, transforms: np.ndarray, probes: int) -> np.ndarray:
    """The log of the odds, up to a constant, that each of `transforms` [T, 4, 4] is the right one.

    Descriptors alone favour the pose that lays most floor on floor. The right one also holds firmly, and puts nothing
    where the other scanner saw empty space. The weights were fitted to pick it among the candidates of training pairs,
    indoors and outdoors together.
    """
    ways = _way(source, target, transforms, probes), _way(target, source, np.linalg.inv(transforms), probes)
    agreement, *counts = np.mean(ways, axis=0)
    return 0.07 * np.sign(agreement) * np.sqrt(np.abs(agreement)) + _merit_of(Contact(*counts))


def _merit_of(contact: Contact) -> np.ndarray:
    """The part of a pose's merit that its shapes alone give."""
    logs = Contact(*np.log(np.add(contact, FEW_POINTS)))
    speaks_for = 3.0 * logs.holding + 1.6 * logs.facing
    against = 0.55 * np.sqrt(contact.in_front) + 0.85 * (logs.before_flat + logs.seen_through) + 2.2 * logs.skew
    return speaks_for - against


def _way(source: DescribedCloud, target: DescribedCloud, transforms: np.ndarray, probes: int) -> np.ndarray:
    """For each pose, how much better than by chance the descriptors agree where they touch, above its `Contact`."""
    contact, (poses, own, partners, cosines, weight) = shapes.contact(source.shape, target.shape, transforms, probes)
    similarity = SHARPNESS * dots(source.descriptors[own], target.descriptors[partners])
    odds = np.exp(similarity - (source.baseline[own] + target.baseline[partners]) / 2)
    evidence = np.log(_OUTLIER_SHARE + (1 - _OUTLIER_SHARE) * odds * np.square(cosines))
    return np.array([weight * np.bincount(poses, evidence, len(transforms)), *contact])
