"""The losses of the mask pyramids, for one image. What decides a shape is kept on the host, so no GPU is waited for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.hardware import Hardware
from foveal.labels.labels import VOID
from foveal.nn.encoders import STRIDES
from foveal.tasks.instances.model import InstanceNetwork, Level, cell_centres, grow

# The mean sides of the objects that may start at each level. The ranges overlap, as a size is hard to tell.
_SIDES = ((32, float("inf")), (12, 56), (0, 20))
_LABEL_STRIDE = 2
_MOST_ROOTS = 48
_WEIGHTS = {"roots": 1.0, "votes": 1.0, "spreads": 0.5, "competition": 1.0, "dice": 1.5}


@dataclass(frozen=True)
class Truth:
    """The objects of a crop."""

    centres: Tensor
    spreads: Tensor
    """The mean and the standard deviation [K, 2] of each object's pixels, as x, y."""
    sides: np.ndarray
    """The square root of each object's area."""
    covers: list[Tensor]
    """For each level, the share [K, H, W] of each cell that each object covers."""
    labelled: list[Tensor]
    """For each level, the share [H, W] of each cell that is not void."""

    @classmethod
    def of(cls, owners: Tensor, classes: Tensor, pixels: np.ndarray) -> Self:
        """`pixels` counts each value of `owners` from 1."""
        present = np.flatnonzero(pixels)
        masks = (owners == _to_device(present + 1, owners)[:, None, None]).float()
        positions = cell_centres(owners, _LABEL_STRIDE).flatten(1).T
        areas = masks.sum((1, 2))
        moments = masks.flatten(1) @ torch.cat([positions, positions.square()], dim=1) / areas[:, None]
        centres = moments[:, :2]
        spreads = (moments[:, 2:] - centres.square()).clamp_min(1).sqrt()
        planes = [torch.cat([((classes != VOID) | (owners > 0))[None], masks])]
        for _ in STRIDES:
            planes.insert(0, F.avg_pool2d(planes[0], 2))
        sides = np.sqrt(pixels[present]) * _LABEL_STRIDE
        return cls(centres, spreads, sides, [p[1:] for p in planes[:-1]], [p[0] for p in planes[:-1]])

    def starting(self, level: int) -> np.ndarray:
        """The objects that may start at a level."""
        low, high = _SIDES[level]
        return np.flatnonzero((self.sides >= low) & (self.sides < high))

    def heat_peaks(self, level: int) -> tuple[Tensor, Tensor]:
        """The objects that may start at a level, and for each a Gaussian [H, W] that is 1 on its most central cell."""
        objects = _to_device(self.starting(level), self.centres)
        cover = self.covers[level][objects]
        stride = STRIDES[level]
        positions = cell_centres(cover, stride)
        widths = (0.6 * self.spreads[objects]).clamp_min(stride / 2)[..., None, None]
        distances = ((positions - self.centres[objects][..., None, None]) / widths).square().sum(1)
        peaks = cover * (-distances.clamp(max=60) / 2).exp()
        return objects, peaks / peaks.amax((1, 2), keepdim=True)


def _to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return Hardware(like.device).place(torch.from_numpy(array))


def pyramid_losses(network: InstanceNetwork, levels: list[Level], truth: Truth) -> dict[str, Tensor]:
    """An image with no object, or all void, gives finite losses."""
    sides = _to_device(truth.sides.astype(np.float32), truth.centres)
    starts = [truth.heat_peaks(level) for level in range(len(levels))]
    terms = dict.fromkeys(_WEIGHTS, levels[0].heat.new_zeros(()))
    mass = sum(peaks.sum() for _, peaks in starts) + 4
    for level, (objects, peaks), cover, labelled in zip(levels, starts, truth.covers, truth.labelled, strict=True):
        target = peaks.amax(0) if len(peaks) else torch.zeros_like(labelled)
        errors = F.binary_cross_entropy_with_logits(level.heat[0], target, reduction="none")
        focal = errors * (level.heat[0].sigmoid() - target).square()
        terms["roots"] = terms["roots"] + 4 * (focal * labelled).sum() / mass
        if len(peaks):
            wanted = truth.spreads[objects].log()[peaks.max(0).indices].permute(2, 0, 1)
            terms["spreads"] = terms["spreads"] + ((level.log_spread - wanted).abs() * target).sum() / mass
        if len(cover):
            share, owner = cover.max(0)
            misses = (level.vote.permute(1, 2, 0) - truth.centres[owner]).abs() / (truth.spreads[owner] + 4)
            weight = share * (share > 0.6) / sides[owner]  # between weighing pixels alike and objects alike
            mean_miss = (misses.mean(2) * weight).sum() / weight.sum().clamp_min(1e-3)
            terms["votes"] = terms["votes"] + mean_miss / len(levels)
    if len(truth.sides):
        terms |= _mask_losses(network, levels, truth, starts)
    return {name: _WEIGHTS[name] * term for name, term in terms.items()}


def _mask_losses(
    network: InstanceNetwork, levels: list[Level], truth: Truth, starts: list[tuple[Tensor, Tensor]]
) -> dict[str, Tensor]:
    """Grow a pyramid for each object, from a random cell near its centre at one of the levels that it may start at."""
    draws = np.full((len(levels), len(truth.sides)), -1.0)
    for level, row in enumerate(draws):
        row[truth.starting(level)] = np.random.random(len(truth.starting(level)))
    start_levels = np.where(np.random.permutation(len(truth.sides)) < _MOST_ROOTS, draws.argmax(0), -1)
    roots, grown = [], []
    for level, (objects, peaks) in enumerate(starts):
        here = _to_device(np.flatnonzero(start_levels[truth.starting(level)] == level), objects)
        odds = peaks[here].flatten(1).square()
        roots.append((odds / torch.empty_like(odds).exponential_().clamp_min(1e-12)).argmax(1))  # a draw by the odds
        grown.append(objects[here])
    competition = dice = levels[0].heat.new_zeros(())
    pyramid = grow(levels, roots, network.log_sharpness)
    for logits, cover, labelled, weight in zip(pyramid, truth.covers, truth.labelled, (0.2, 0.3, 0.5), strict=True):
        if len(logits):
            masks = cover[torch.cat(grown)[: len(logits)]]
            background = labelled - cover.sum(0)
            # A softmax over the pyramids and a background logit of 0. Objects that are not grown count for nothing.
            log_total = F.pad(logits, (0, 0, 0, 0, 1, 0)).logsumexp(0)
            cross_entropy = (log_total * (masks.sum(0) + background)).sum() - (logits * masks).sum()
            competition = competition + weight * cross_entropy / (masks.sum() + 0.25 * background.sum() + 1)
            # Each mask must also be right alone, so that roots of one object can be told to be duplicates.
            alone = logits.sigmoid() * labelled
            shared = 2 * (alone * masks).sum((1, 2))
            overlap = shared / ((alone * alone).sum((1, 2)) + masks.square().sum((1, 2)) + 1e-3)
            dice = dice + weight * (1 - overlap).mean()
    return {"competition": competition, "dice": dice}
