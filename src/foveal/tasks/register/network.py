"""After PREDATOR: a point U-Net whose two clouds attend to each other, so that it can tell where they overlap."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.tasks.register.kernels import KERNELS, Convolution, gathered, unary
from foveal.tasks.register.levels import LEVELS, Level, Links

DESCRIPTOR = 32
_TRAITS = 5
_HEADS = 4


@dataclass(frozen=True)
class Architecture:
    kernel: str
    width: int
    cells: int
    """About how many cells a cloud is thinned to."""


class Described(NamedTuple):
    """A row for each point of one cloud."""

    descriptors: Tensor
    overlap: Tensor
    """A logit, as is `saliency`."""
    saliency: Tensor


class OverlapNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, kernel = architecture, KERNELS[architecture.kernel]
        widths = [architecture.width * multiple // 4 * 4 for multiple in (1, 3, 4, 6)]
        self.around = nn.ModuleList(kernel() for _ in range(LEVELS))
        self.finer = nn.ModuleList(kernel() for _ in range(LEVELS - 1))
        slots = kernel().slots

        def blocks(width: int, count: int) -> nn.ModuleList:
            return nn.ModuleList(Convolution(width, width, slots) for _ in range(count))

        self.stem = unary(2 * slots + _TRAITS, widths[0])
        self.down = nn.ModuleList(Convolution(*pair, slots) for pair in itertools.pairwise(widths))
        self.traits = nn.ModuleList(nn.Linear(_TRAITS + narrow, wide) for narrow, wide in itertools.pairwise(widths))
        self.encode = nn.ModuleList(blocks(width, 2) for width in widths[1:])
        self.cross = nn.ModuleList(CrossAttention(width) for width in widths[2:])
        outputs = [2 * DESCRIPTOR, *widths[1:]]
        self.up = nn.ModuleList(unary(outputs[at + 1] + widths[at], outputs[at]) for at in range(LEVELS - 1))
        self.decode = nn.ModuleList(blocks(width, 1) for width in widths[1:])
        self.heads = nn.Linear(outputs[0], DESCRIPTOR + 2)
        nn.init.zeros_(self.heads.weight[-1])  # until saliency is learned, it favours no point

    def forward(self, levels: list[Level]) -> tuple[Described, Described]:
        """The source's and the target's."""
        spreads = [_spread(self.around[at], each, each, each.around, 2**at) for at, each in enumerate(levels)]

        def convolved(blocks: Any, features: Tensor, at: int) -> Tensor:
            for block in blocks:
                features = features + F.relu(block(features, levels[at].around, spreads[at]))
            return features

        spreads[1:] = [each.contiguous() for each in spreads[1:]]  # once, for all the layers that use them
        first = spreads[0].transpose(0, 1)
        moments = [*(each.sum(dim=2).T for each in (first, first.relu())), _unsigned(levels[0])]
        skips = [self.stem(torch.cat(moments, dim=1))]
        for at, (finer, level) in enumerate(itertools.pairwise(levels)):
            assert level.finer
            spread = _spread(self.finer[at], level, finer, level.finer, 2**at)
            nearest = skips[-1].index_select(0, level.finer.indices[:, 0])
            features = self.down[at](skips[-1], level.finer, spread) + self.traits[at](
                torch.cat([nearest, _unsigned(level)], 1)
            )
            skips.append(convolved(self.encode[at], features.relu(), at + 1))

        # At the bottleneck: a layer over each cloud's own graph, attention between the clouds, and another such layer.
        features = convolved(self.decode[2], self.cross[1](skips[3], levels[3].sources), 3)
        for at in (2, 1, 0):
            links = levels[at].coarser
            assert links
            lifted = (links.weights[..., None].to(features.dtype) * gathered(features, links)).sum(dim=1)
            features = self.up[at](torch.cat([lifted, skips[at]], dim=1))
            features = self.cross[0](features, levels[at].sources) if at == 2 else features
            features = convolved(self.decode[at - 1], features, at) if at else features
        outputs = self.heads(features).float()
        halves = outputs[: levels[0].sources], outputs[levels[0].sources :]
        source, target = (Described(F.normalize(each[:, :-2], dim=1), each[:, -2], each[:, -1]) for each in halves)
        return source, target


def _spread(kernel: nn.Module, centres: Level, others: Level, links: Links, cell: float) -> Tensor:
    """[N, slots, K]."""
    spread = kernel(centres, others, links, cell)
    return (spread * (links.weights / links.weights.sum(dim=1, keepdim=True)).to(spread.dtype)).transpose(0, 1)


def _unsigned(level: Level) -> Tensor:
    return level.traits.abs()


class CrossAttention(nn.Module):
    """Each point reads the other cloud, and how well it found its like there."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.value = nn.Linear(width, width)
        self.update = nn.Sequential(unary(2 * width + _HEADS, width), nn.Linear(width, width))

    def forward(self, features: Tensor, sources: int) -> Tensor:
        # Queries and keys are one projection, so that alike points attend to each other from the first step.
        keys = F.normalize(self.key(features).unflatten(1, (_HEADS, -1)), dim=2).transpose(0, 1)
        values = self.value(features).unflatten(1, (_HEADS, -1)).transpose(0, 1)
        likeness = 12 * keys[:, :sources] @ keys[:, sources:].mT
        sides = (likeness, values[:, sources:]), (likeness.mT, values[:, :sources])
        read = [
            torch.cat([own.softmax(dim=2) @ other, own.amax(dim=2, keepdim=True) - 8], dim=2) for own, other in sides
        ]
        return features + self.update(torch.cat([features, torch.cat(read, dim=1).transpose(0, 1).flatten(1)], dim=1))
