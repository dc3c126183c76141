"""After PREDATOR: a point U-Net whose two clouds attend to each other, so that it can tell where they overlap.

In a point convolution, a kernel gives each neighbour an influence on a few slots, and each slot has its own matrix.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.tasks.register.levels import LEVELS, POINT_FEATURES, RADIUS, Level, Links

DESCRIPTOR = 32
_WIDTH_MULTIPLES = (1, 3, 4, 6)
_HEADS = 4
_ATTENTION_SCALE = 12
_LOGIT_OFFSET = 8


@dataclass(frozen=True)
class Architecture:
    kernel: str
    width: int
    cells: int
    """A cloud is thinned to about this many cells."""


class PointOutputs(NamedTuple):
    """The network's output for one cloud, with a row for each point. `overlap` and `saliency` are logits."""

    descriptors: Tensor
    overlap: Tensor
    saliency: Tensor


class OverlapNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        kernel = {"invariant": InvariantKernel, "kpconv": RigidKernel}[architecture.kernel]
        widths = [architecture.width * multiple // _HEADS * _HEADS for multiple in _WIDTH_MULTIPLES]
        self.around = nn.ModuleList(kernel() for _ in range(LEVELS))
        self.finer = nn.ModuleList(kernel() for _ in range(LEVELS - 1))
        slots = kernel().slots

        def blocks(width: int, count: int) -> nn.ModuleList:
            return nn.ModuleList(Convolution(width, width, slots) for _ in range(count))

        self.stem = unary(2 * slots + POINT_FEATURES, widths[0])
        self.down = nn.ModuleList(Convolution(*pair, slots) for pair in itertools.pairwise(widths))
        self.traits = nn.ModuleList(nn.Linear(POINT_FEATURES + own, wide) for own, wide in itertools.pairwise(widths))
        self.encode = nn.ModuleList(blocks(width, 2) for width in widths[1:])
        self.cross = nn.ModuleList(CrossAttention(width) for width in widths[2:])
        outputs = [2 * DESCRIPTOR, *widths[1:]]
        self.up = nn.ModuleList(unary(outputs[at + 1] + widths[at], outputs[at]) for at in range(LEVELS - 1))
        self.decode = nn.ModuleList(blocks(width, 1) for width in widths[1:])
        self.heads = nn.Linear(outputs[0], DESCRIPTOR + 2)
        nn.init.zeros_(self.heads.weight[-1])  # until saliency is learned, it favours no point

    def forward(self, levels: list[Level]) -> tuple[PointOutputs, PointOutputs]:
        """Describe the source and the target."""
        influences = [_influence(self.around[at], each, each, each.around, 2**at) for at, each in enumerate(levels)]
        influences[1:] = [each.contiguous() for each in influences[1:]]  # once, for all the layers that use them

        def convolved(blocks: Any, features: Tensor, at: int) -> Tensor:
            for block in blocks:
                features = features + F.relu(block(features, levels[at].around, influences[at]))
            return features

        first = influences[0].transpose(0, 1)
        moments = [each.sum(dim=2).T for each in (first, first.relu())]
        skips = [self.stem(torch.cat([*moments, levels[0].features.abs()], dim=1))]
        for at, (finer, level) in enumerate(itertools.pairwise(levels)):
            assert level.finer
            influence = _influence(self.finer[at], level, finer, level.finer, 2**at)
            nearest = skips[-1].index_select(0, level.finer.indices[:, 0])
            pooled = self.down[at](skips[-1], level.finer, influence)
            shortcut = self.traits[at](torch.cat([nearest, level.features.abs()], dim=1))
            skips.append(convolved(self.encode[at], (pooled + shortcut).relu(), at + 1))

        # At the bottleneck: a layer over each cloud's own graph, attention between the clouds, and another such layer.
        features = convolved(self.decode[2], self.cross[1](skips[3], levels[3].sources), 3)
        for at in (2, 1, 0):
            links = levels[at].coarser
            assert links
            upsampled = (links.weights[..., None].to(features.dtype) * gathered(features, links)).sum(dim=1)
            features = self.up[at](torch.cat([upsampled, skips[at]], dim=1))
            features = self.cross[0](features, levels[at].sources) if at == 2 else features
            features = convolved(self.decode[at - 1], features, at) if at else features
        outputs = self.heads(features).float()
        halves = outputs[: levels[0].sources], outputs[levels[0].sources :]
        source, target = (PointOutputs(F.normalize(each[:, :-2], dim=1), each[:, -2], each[:, -1]) for each in halves)
        return source, target


def _influence(kernel: nn.Module, centres: Level, others: Level, links: Links, cell: float) -> Tensor:
    """The influence [N, slots, K] of each neighbour on each slot, as a mean over the neighbours that there are."""
    influence = kernel(centres, others, links, cell)
    shares = links.weights / links.weights.sum(dim=1, keepdim=True)
    return (influence * shares.to(influence.dtype)).transpose(0, 1)


class CrossAttention(nn.Module):
    """Each point attends to the other cloud, and also learns how similar its best match there is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.value = nn.Linear(width, width)
        self.update = nn.Sequential(unary(2 * width + _HEADS, width), nn.Linear(width, width))

    def forward(self, features: Tensor, sources: int) -> Tensor:
        # Queries and keys are one projection, so that similar points attend to each other from the first step.
        keys = F.normalize(self.key(features).unflatten(1, (_HEADS, -1)), dim=2).transpose(0, 1)
        values = self.value(features).unflatten(1, (_HEADS, -1)).transpose(0, 1)
        logits = _ATTENTION_SCALE * keys[:, :sources] @ keys[:, sources:].mT
        messages = [
            torch.cat([own.softmax(dim=2) @ other, own.amax(dim=2, keepdim=True) - _LOGIT_OFFSET], dim=2)
            for own, other in ((logits, values[:, sources:]), (logits.mT, values[:, :sources]))
        ]
        message = torch.cat(messages, dim=1).transpose(0, 1).flatten(1)
        return features + self.update(torch.cat([features, message], dim=1))


def gathered(rows: Tensor, links: Links) -> Tensor:
    """The neighbours' rows [N, K, C]. Unlike plain indexing, its gradient adds up in one order on any threads."""
    return rows.index_select(0, links.indices.flatten()).view(*links.indices.shape, -1)


class InvariantKernel(nn.Module):
    """A kernel that is learned from point-pair features, which no rotation of the cloud changes."""

    def __init__(self, slots: int = 10) -> None:
        super().__init__()
        self.slots = slots
        self.first, self.second = nn.Linear(12, 2 * slots), nn.Linear(2 * slots, slots)

    def forward(self, centres: Level, others: Level, links: Links, cell: float) -> Tensor:
        """The influences [slots, N, K]. So few channels are several times faster as the first axis than as the last."""
        features = _pair_features(centres, others, links, cell).flatten(1)
        hidden = torch.addmm(self.first.bias[:, None], self.first.weight, features).relu_()
        return torch.addmm(self.second.bias[:, None], self.second.weight, hidden).view(-1, *links.indices.shape)


def _pair_features(centres: Level, others: Level, links: Links, cell: float) -> Tensor:
    """The 12 features [12, N, K] of each point with each neighbour, scaled and shifted to a range of about ±1.

    A normal's sign is only a guess, so each feature ignores it or is weighed by how sure that guess is.
    """
    table = torch.cat([others.points, others.normals, others.features[:, :2]], dim=1).T.contiguous()
    theirs = table.index_select(1, links.indices.flatten()).view(-1, *links.indices.shape)
    offsets = (theirs[:3] - centres.points.T[..., None]) / cell
    normal, other_normal = centres.normals.T[..., None], theirs[3:6]
    sign, other_sign = centres.features[:, :1], theirs[6]

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.addcmul(torch.addcmul(a[0] * b[0], a[1], b[1]), a[2], b[2])

    length = dot(offsets, offsets).sqrt()
    both = sign * other_sign
    rise, other_rise = dot(normal, offsets), dot(other_normal, offsets)
    cosine = dot(normal, other_normal)
    cross = normal.roll(-1, 0) * other_normal.roll(1, 0) - normal.roll(1, 0) * other_normal.roll(-1, 0)
    twist, sine = dot(cross, offsets), dot(cross, cross).sqrt()
    unsigned = [1.5 * length - 2.2, 2 * rise.abs() - 0.6, 2 * other_rise.abs() - 0.6, 3 * sine - 1, 2 * twist.abs()]
    signed = [2 * sign * rise, 2 * other_sign * other_rise, 2 * both * cosine - 1, 2 * both * twist]
    thickness = [4 * theirs[7] - 0.8, (4 * centres.features[:, 1:2] - 0.8).expand_as(length)]
    return torch.stack([*unsigned, *signed, 2 * rise * other_rise * cosine, *thickness])


class RigidKernel(nn.Module):
    """KPConv: 15 fixed kernel points, each with an influence that falls linearly with the distance."""

    places: Tensor
    slots = 15

    def __init__(self) -> None:
        super().__init__()
        axes = torch.cat([torch.eye(3), -torch.eye(3)])
        corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3) / math.sqrt(3)
        self.register_buffer("places", torch.cat([torch.zeros(1, 3), axes, corners]) * 0.6 * RADIUS, persistent=False)

    def forward(self, centres: Level, others: Level, links: Links, cell: float) -> Tensor:
        offsets = (gathered(others.points, links) - centres.points[:, None]) / cell
        distances = torch.cdist(self.places, offsets.flatten(0, 1)).view(-1, *links.indices.shape)
        return 4 * (1 - distances / (0.55 * RADIUS)).relu()


class PairNorm(nn.Module):
    """Batch norm over all points of both clouds, in training and after it: each pair is a batch of its own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, rows: Tensor) -> Tensor:
        return F.batch_norm(rows, None, None, self.weight, self.bias, training=True)


def unary(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), PairNorm(outputs), nn.ReLU(inplace=True))


class Convolution(nn.Module):
    """Narrows the features, gathers them into the kernel's slots, and mixes the slots."""

    def __init__(self, inputs: int, outputs: int, slots: int) -> None:
        super().__init__()
        self.narrow = unary(inputs, outputs // 4)
        self.mix = nn.Sequential(nn.Linear(slots * (outputs // 4), outputs, bias=False), PairNorm(outputs))

    def forward(self, features: Tensor, links: Links, influence: Tensor) -> Tensor:
        return self.mix((influence @ gathered(self.narrow(features), links)).flatten(1))
