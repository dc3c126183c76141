"""An image to feature maps at strides 16, 8 and 4, on any backbone."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveal.nn.backbones import resized
from foveal.nn.encoders import NO_TOKENS, TOKEN_STEPS, TokenEncoder
from foveal.predict.network import STRIDES, Architecture

WIDTHS = (128, 64, 32)
"""The light decoder's channels at each of `STRIDES`."""
TAPS = 4
"""The number of a transformer's blocks that the decoder reads."""


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    # Batch norm, since a norm over the image would make each tile of a large one differ from its neighbour.
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class FeaturePyramid(TokenEncoder):
    """HRNet gets its own head. Any other backbone gets a light top-down decoder."""

    def __init__(self, architecture: Architecture, weights: Path | None) -> None:
        super().__init__(architecture, TAPS, weights)
        shapes = self.spec.map_shapes(self.backbone, TAPS)
        self._used = [at for at, (_, stride) in enumerate(shapes) if stride >= STRIDES[-1]]
        shapes = [shapes[at] for at in self._used]
        self.decoder = HrnetHead(shapes) if self.spec.name.startswith("hrnet") else LightDecoder(shapes)
        self.widths: tuple[int, ...] = self.decoder.widths
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, cached: Tensor = NO_TOKENS) -> list[Tensor]:
        """Maps at `STRIDES` of images [B, 3, H, W] whose sides 32 divides. `cached` tokens replace the backbone."""
        images = self.normalise(images)
        if cached.numel():
            return self.decoder(images, [cached.permute(0, 3, 1, 2) / TOKEN_STEPS])
        maps = self.spec.maps(self.backbone, images, TAPS)
        return self.decoder(images, [maps[at] for at in self._used])


class LightDecoder(nn.Module):
    """It merges maps from coarse to fine. Where the backbone has no fine ones, three convolutions read the image."""

    widths = WIDTHS

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        super().__init__()
        has_detail = min(stride for _, stride in shapes) <= STRIDES[-1]
        self.detail = nn.ModuleList(
            [] if has_detail else [nn.Sequential(conv(3, 16, stride=2), conv(16, 32, stride=2)), conv(32, 64, stride=2)]
        )
        shapes = shapes if has_detail else [*shapes, (32, 4), (64, 8)]
        self._levels = [0 if stride > 11 else 1 if stride > 5 else 2 for _, stride in shapes]
        self.laterals = nn.ModuleList(
            conv(channels, WIDTHS[level], 1) for (channels, _), level in zip(shapes, self._levels, strict=True)
        )
        self.context = nn.ModuleList(conv(WIDTHS[0], WIDTHS[0], dilation=dilation) for dilation in (1, 2))
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for wide, narrow in itertools.pairwise(WIDTHS))
        self.refine = nn.ModuleList(conv(width, width) for width in WIDTHS[1:])

    def forward(self, images: Tensor, maps: list[Tensor]) -> list[Tensor]:
        sizes = [(images.shape[2] // stride, images.shape[3] // stride) for stride in STRIDES]
        for layer in self.detail:
            images = layer(images)
            maps = [*maps, images]
        sums: list[Any] = [0, 0, 0]
        for level, lateral, each in zip(self._levels, self.laterals, maps, strict=True):
            sums[level] = sums[level] + resized(lateral(each), sizes[level])
        levels = [sums[0]]
        for layer in self.context:
            levels[0] = levels[0] + layer(levels[0])
        for narrow, refine, own, size in zip(self.narrow, self.refine, sums[1:], sizes[1:], strict=True):
            merged = own + resized(narrow(levels[-1]), size)
            levels.append(merged + refine(merged))
        return levels


class HrnetHead(nn.Module):
    """It joins every branch at stride 4 with a 1×1 convolution. HRNet's second one is the task's classifier."""

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        super().__init__()
        joined = sum(channels for channels, _ in shapes)
        self.fuse = conv(joined, joined, 1)
        self.widths = (shapes[2][0], shapes[1][0], joined)

    def forward(self, images: Tensor, maps: list[Tensor]) -> list[Tensor]:
        return [maps[2], maps[1], self.fuse(torch.cat([resized(each, maps[0].shape[-2:]) for each in maps], dim=1))]
