"""Point convolution. A kernel spreads each neighbour over a few slots, and each slot has a matrix of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.tasks.register.levels import RADIUS, Level, Links


def gathered(rows: Tensor, links: Links) -> Tensor:
    """[N, K, C]. Unlike plain indexing, its gradient adds up in one order on any number of threads."""
    return rows.index_select(0, links.indices.flatten()).view(*links.indices.shape, -1)


class InvariantKernel(nn.Module):
    """Slots learned from what two points and their normals are to each other, which no turn of the cloud changes."""

    def __init__(self, slots: int = 10) -> None:
        super().__init__()
        self.slots = slots
        self.first, self.second = nn.Linear(12, 2 * slots), nn.Linear(2 * slots, slots)

    def forward(self, centres: Level, others: Level, links: Links, cell: float) -> Tensor:
        """[slots, N, K]. So few channels are several times faster as the first axis than as the last."""
        features = _pair_features(centres, others, links, cell).flatten(1)
        hidden = torch.addmm(self.first.bias[:, None], self.first.weight, features).relu_()
        return torch.addmm(self.second.bias[:, None], self.second.weight, hidden).view(-1, *links.indices.shape)


def _pair_features(centres: Level, others: Level, links: Links, cell: float) -> Tensor:
    """A normal's sign is only a guess, so each feature ignores it or is weighed by how sure that guess is."""
    table = torch.cat([others.points, others.normals, others.traits[:, :2]], dim=1).T.contiguous()
    theirs = table.index_select(1, links.indices.flatten()).view(-1, *links.indices.shape)
    offsets, normal, other_normal = (
        (theirs[:3] - centres.points.T[..., None]) / cell,
        centres.normals.T[..., None],
        theirs[3:6],
    )
    sign, other_sign = centres.traits[:, :1], theirs[6]

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.addcmul(torch.addcmul(a[0] * b[0], a[1], b[1]), a[2], b[2])

    length, both = dot(offsets, offsets).sqrt(), sign * other_sign
    rise, other_rise, alike = dot(normal, offsets), dot(other_normal, offsets), dot(normal, other_normal)
    across = normal.roll(-1, 0) * other_normal.roll(1, 0) - normal.roll(1, 0) * other_normal.roll(-1, 0)
    twist, bend = dot(across, offsets), dot(across, across).sqrt()
    unsigned = [1.5 * length - 2.2, 2 * rise.abs() - 0.6, 2 * other_rise.abs() - 0.6, 3 * bend - 1, 2 * twist.abs()]
    signed = [2 * sign * rise, 2 * other_sign * other_rise, 2 * both * alike - 1, 2 * both * twist]
    rest = [2 * rise * other_rise * alike, 4 * theirs[7] - 0.8, (4 * centres.traits[:, 1:2] - 0.8).expand_as(length)]
    return torch.stack([*unsigned, *signed, *rest])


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


KERNELS = {"invariant": InvariantKernel, "kpconv": RigidKernel}


class PairNorm(nn.Module):
    """Over all points of both clouds, in training and after it: each pair is a batch of its own."""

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

    def forward(self, features: Tensor, links: Links, spread: Tensor) -> Tensor:
        return self.mix((spread @ gathered(self.narrow(features), links)).flatten(1))
