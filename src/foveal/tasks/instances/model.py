"""The network of `instances`, and its masks in the form that has gradients. `predict/pyramids.py` has the method."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from foveal.nn.encoders import NO_TOKENS, conv, resized
from foveal.predict import pyramids
from foveal.predict.network import STRIDES, DenseArchitecture
from foveal.predict.pyramids import CHANNELS, EMBEDDING
from foveal.recipe.dense.network import DenseNetwork

Level = pyramids.Level[Tensor]
Roots = list[Tensor]
"""For each level, the flat indices of the cells that start a pyramid there."""


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """[2, H, W] of x, y, for the cells of maps [..., H, W]."""
    rows, columns = (torch.arange(count, device=maps.device) for count in maps.shape[-2:])
    return (torch.stack(torch.meshgrid(columns, rows, indexing="xy")) + 0.5) * stride


class InstanceNetwork(DenseNetwork):
    def __init__(self, architecture: DenseArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__(architecture, classes, weights)
        self.heads = nn.ModuleList(
            _head(width, stride) for width, stride in zip(self.pyramid.widths, STRIDES, strict=True)
        )
        self.log_sharpness = nn.Parameter(torch.full((len(STRIDES),), math.log(4)))

    def cells(self, maps: list[Tensor]) -> list[Tensor]:
        """For each level, the channels of `Level` as its head gives them."""
        return [head(features).float() for head, features in zip(self.heads, maps, strict=True)]

    def infer(self, images: Tensor, cached: Tensor = NO_TOKENS) -> tuple[Tensor, ...]:
        """The semantic logits, each level's cells, and for each image the log sharpness that `grow` takes."""
        maps = self.pyramid(images, cached)
        return self.semantic(maps), *self.cells(maps), self.log_sharpness.expand(images.shape[0], -1)


def by_image(cells: Sequence[Tensor]) -> list[list[Level]]:
    """The levels of each image of a batch. Each level's votes correct those of the level before."""
    levels, offset = [], None
    for channels, stride in zip(cells, STRIDES, strict=True):
        heat, step, log_spread, *others = channels.split(CHANNELS, dim=1)
        step = step * pyramids.VOTE_STEP * stride
        offset = step if offset is None else resized(offset, step.shape[-2:]) + step
        vote = offset + cell_centres(offset, stride)
        maps = heat + pyramids.HEAT_BIAS, vote, log_spread + math.log(stride), *others
        levels.append(map(Level, *(each.unbind() for each in maps)))
    return [list(own) for own in zip(*levels, strict=True)]


def grow(levels: list[Level], roots: Roots, log_sharpness: Tensor) -> list[Tensor]:
    """For each level of one image, the mask logits [R, H, W] of the roots from that level and coarser ones."""
    centres, log_spreads, kernels = (
        torch.cat([getattr(level, name).flatten(1).T[cells] for level, cells in zip(levels, roots, strict=True)])
        for name in ("vote", "log_spread", "kernels")
    )
    reaches = 1 / (log_spreads.detach().clamp(0, pyramids.MOST_LOG_SPREAD).exp() + pyramids.SPREAD_SLACK)
    pyramid: list[Tensor] = []
    for number, level in enumerate(levels):
        count, shape = sum(map(len, roots[: number + 1])), level.heat.shape[-2:]
        across, down = (
            (level.vote[axis].flatten() - centres[:count, axis, None]) * reaches[:count, axis, None] for axis in (0, 1)
        )
        own_kernels = kernels[:count, number * EMBEDDING : (number + 1) * EMBEDDING]
        foreground = level.foreground.flatten(1) + pyramids.FOREGROUND_BIAS
        affinity = torch.addmm(foreground, own_kernels, level.embedding.flatten(1))
        logits = (affinity - log_sharpness[number].exp() * (across * across + down * down).log1p()).unflatten(1, shape)
        if pyramid and (older := len(pyramid[-1])):
            logits = torch.cat([(logits[:older] + resized(pyramid[-1][:, None], shape)[:, 0]) / 2, logits[older:]])
        pyramid.append(logits)
    return pyramid


def _head(width: int, stride: int) -> nn.Sequential:
    """The finest level has the most cells and the least to decide, so it gets no layer of its own."""
    hidden = min(width, 8 * stride)
    last = nn.Conv2d(width if stride == STRIDES[-1] else hidden, sum(CHANNELS), 1)
    nn.init.normal_(last.weight, std=0.01)
    return nn.Sequential(last) if stride == STRIDES[-1] else nn.Sequential(conv(width, hidden), last)
