"""The losses of the mask pyramids, for one image."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.data.labels import VOID
from foveal.nn.pyramid import STRIDES
from foveal.tasks.instances.model import InstanceNetwork, Level, cell_centres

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
    sides: Tensor
    covers: list[Tensor]
    """For each level, the share [K, H, W] of each cell that each object covers."""
    labelled: list[Tensor]
    """For each level, the share [H, W] of each cell that is not void."""

    @classmethod
    def of(cls, owners: Tensor, classes: Tensor) -> Self:
        numbers = owners.unique()
        masks = (owners == numbers[numbers > 0, None, None]).float()
        positions = cell_centres(owners, _LABEL_STRIDE).flatten(1).T
        areas = masks.sum((1, 2))
        moments = masks.flatten(1) @ torch.cat([positions, positions.square()], dim=1) / areas[:, None]
        centres = moments[:, :2]
        spreads = (moments[:, 2:] - centres.square()).clamp_min(1).sqrt()
        planes = [torch.cat([((classes != VOID) | (owners > 0))[None], masks])]
        for _ in STRIDES:
            planes.insert(0, F.avg_pool2d(planes[0], 2))
        return cls(
            centres, spreads, areas.sqrt() * _LABEL_STRIDE, [p[1:] for p in planes[:-1]], [p[0] for p in planes[:-1]]
        )

    def bumps(self, level: int) -> tuple[Tensor, Tensor]:
        """The objects that may start at a level, and for each a peak of 1 [H, W] on its most central cell."""
        low, high = _SIDES[level]
        objects = ((self.sides >= low) & (self.sides < high)).nonzero()[:, 0]
        cover, stride = self.covers[level][objects], STRIDES[level]
        positions = cell_centres(cover, stride)
        widths = (0.6 * self.spreads[objects]).clamp_min(stride / 2)[..., None, None]
        distances = ((positions - self.centres[objects][..., None, None]) / widths).square().sum(1)
        bumps = cover * (-distances.clamp(max=60) / 2).exp()
        return objects, bumps / bumps.amax((1, 2), keepdim=True)


def pyramid_losses(network: InstanceNetwork, levels: list[Level], owners: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """`owners` and `classes` are [H/2, W/2]. An image with no object, or all void, gives finite losses."""
    truth = Truth.of(owners, classes)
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
            weight = share * (share > 0.6) / truth.sides[owner]  # between weighing pixels alike and objects alike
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
    count, device = len(truth.sides), truth.sides.device
    draws = torch.full((len(levels), count), -1.0, device=device)
    for level, (objects, _) in enumerate(starts):
        draws[level, objects] = torch.rand(len(objects), device=device)
    start_levels, is_grown = draws.argmax(0), torch.randperm(count, device=device) < _MOST_ROOTS
    roots, grown = [], []
    for level, (objects, bumps) in enumerate(starts):
        here = (start_levels[objects] == level) & is_grown[objects]
        roots.append(torch.multinomial(bumps[here].flatten(1).square(), 1)[:, 0] if here.any() else objects[:0])
        grown.append(objects[here])
    competition = dice = levels[0].heat.new_zeros(())
    pyramid = network.grow(levels, roots)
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
