"""The losses of the mask pyramids, for one image. What decides a shape is kept on the host, so no GPU is waited for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.hardware import Hardware
from foveal.labels.labels import VOID
from foveal.nn.pyramid import STRIDES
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
    """[K, 2] each, as x, y."""
    sides: np.ndarray
    covers: list[Tensor]
    """For each level, the share [K, H, W] of each cell that each object covers."""
    labelled: list[Tensor]
    """For each level, the share [H, W] of each cell that is not void."""

    @classmethod
    def of(cls, owners: Tensor, classes: Tensor, pixels: np.ndarray) -> Self:
        """`pixels` counts each value of `owners` from 1."""
        present = np.flatnonzero(pixels)
        masks = (owners == _beside(owners, present + 1)[:, None, None]).float()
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

    def bumps(self, level: int) -> tuple[Tensor, Tensor]:
        """Those objects, and for each a peak of 1 [H, W] on its most central cell."""
        objects = _beside(self.centres, self.starting(level))
        cover, stride = self.covers[level][objects], STRIDES[level]
        positions = cell_centres(cover, stride)
        widths = (0.6 * self.spreads[objects]).clamp_min(stride / 2)[..., None, None]
        distances = ((positions - self.centres[objects][..., None, None]) / widths).square().sum(1)
        bumps = cover * (-distances.clamp(max=60) / 2).exp()
        return objects, bumps / bumps.amax((1, 2), keepdim=True)


def _beside(tensor: Tensor, array: np.ndarray) -> Tensor:
    return Hardware(tensor.device).place(torch.from_numpy(array))


def pyramid_losses(network: InstanceNetwork, levels: list[Level], truth: Truth) -> dict[str, Tensor]:
    """An image with no object, or all void, gives finite losses."""
    sides = _beside(truth.centres, truth.sides.astype(np.float32))
    starts = [truth.bumps(level) for level in range(len(levels))]
    terms = dict.fromkeys(_WEIGHTS, levels[0].heat.new_zeros(()))
    mass = sum(bumps.sum() for _, bumps in starts) + 4
    for level, (objects, bumps), cover, labelled in zip(levels, starts, truth.covers, truth.labelled, strict=True):
        target = bumps.amax(0) if len(bumps) else torch.zeros_like(labelled)
        errors = F.binary_cross_entropy_with_logits(level.heat[0], target, reduction="none")
        terms["roots"] = (
            terms["roots"] + 4 * (errors * (level.heat[0].sigmoid() - target).square() * labelled).sum() / mass
        )
        if len(bumps):
            wanted = truth.spreads[objects].log()[bumps.max(0).indices].permute(2, 0, 1)
            terms["spreads"] = terms["spreads"] + ((level.log_spread - wanted).abs() * target).sum() / mass
        if len(cover):
            share, owner = cover.max(0)
            misses = (level.vote.permute(1, 2, 0) - truth.centres[owner]).abs() / (truth.spreads[owner] + 4)
            weight = share * (share > 0.6) / sides[owner]  # between weighing pixels alike and objects alike
            terms["votes"] = terms["votes"] + (misses.mean(2) * weight).sum() / weight.sum().clamp_min(1e-3) / len(
                levels
            )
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
    for level, (objects, bumps) in enumerate(starts):
        here = _beside(objects, np.flatnonzero(start_levels[truth.starting(level)] == level))
        odds = bumps[here].flatten(1).square()
        roots.append((odds / torch.empty_like(odds).exponential_().clamp_min(1e-12)).argmax(1))  # a draw by the odds
        grown.append(objects[here])
    competition = dice = levels[0].heat.new_zeros(())
    pyramid = grow(levels, roots, network.log_sharpness)
    for logits, cover, labelled, weight in zip(pyramid, truth.covers, truth.labelled, (0.2, 0.3, 0.5), strict=True):
        if len(logits):
            masks, nobody = cover[torch.cat(grown)[: len(logits)]], labelled - cover.sum(0)
            # A softmax over the pyramids and a background logit of 0. Objects that are not grown count for nothing.
            log_total = F.pad(logits, (0, 0, 0, 0, 1, 0)).logsumexp(0)
            surprise = (log_total * (masks.sum(0) + nobody)).sum() - (logits * masks).sum()
            competition = competition + weight * surprise / (masks.sum() + 0.25 * nobody.sum() + 1)
            # Each mask must also be right alone, so that roots of one object can be told to be duplicates.
            alone = logits.sigmoid() * labelled
            overlap = (
                2 * (alone * masks).sum((1, 2)) / ((alone * alone).sum((1, 2)) + masks.square().sum((1, 2)) + 1e-3)
            )
            dice = dice + weight * (1 - overlap).mean()
    return {"competition": competition, "dice": dice}
