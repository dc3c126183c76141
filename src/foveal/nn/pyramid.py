"""An image to feature maps at strides 16, 8 and 4, on any backbone."""

import itertools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.base.errors import UsageError
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone, Normalise, build_dinov2, build_timm

STRIDES = (16, 8, 4)
WIDTHS = (128, 64, 32)
TOKEN_LIMIT = 8.0
"""Normalised tokens are clamped to this, so that a byte holds one."""
TOKEN_STEPS = 15.875
"""A cached token is a byte that holds its value times this."""
TAPS = 4


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    # Batch norm, since a norm over the image would make each tile of a large one differ from its neighbour.
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def resized(maps: Tensor, size: Any) -> Tensor:
    return maps if maps.shape[-2:] == tuple(size) else F.interpolate(maps, size, mode="bilinear")


def token_maps(backbone: dinov2.Dinov2, images: Tensor, count: int = TAPS) -> Tensor:
    """A few blocks' tokens as one map [B, C, H/16, W/16]. The image is shrunk so that a patch covers 16 px of it."""
    rows, columns, depth = images.shape[2] // 16, images.shape[3] // 16, len(backbone.blocks)
    images = F.interpolate(images, (rows * dinov2.PATCH, columns * dinov2.PATCH), mode="bilinear")
    taps = taps_of(depth, count)
    tokens = torch.cat([F.layer_norm(each[:, 1:], each.shape[-1:]) for each in backbone(images, taps)], dim=2)
    return tokens.clamp(-TOKEN_LIMIT, TOKEN_LIMIT).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def as_bytes(tokens: Tensor) -> Tensor:
    """For a cache. Dividing by `TOKEN_STEPS` gives them back."""
    return (tokens * TOKEN_STEPS).round().to(torch.int8).contiguous()


def taps_of(depth: int, count: int = TAPS) -> set[int]:
    return {max(0, depth * (tap + 1) // count - 1) for tap in range(count)}


class FeaturePyramid(nn.Module):
    """HRNet gets its own head. Any other backbone gets a light top-down decoder."""

    def __init__(self, facts: Backbone, blocks: int | None, weights: Path | None) -> None:
        super().__init__()
        self.normalise = Normalise(facts.mean, facts.std)
        self.backbone: Any
        if facts.is_dinov2:
            self.backbone = build_dinov2(facts.name, blocks or 12, weights)
            shapes = [(self.backbone.width * len(taps_of(len(self.backbone.blocks))), 16)]
        else:
            self.backbone = feature_extractor(facts, weights)
            shapes = list(
                zip(self.backbone.feature_info.channels(), self.backbone.feature_info.reduction(), strict=True)
            )
        self._used = [at for at, (_, stride) in enumerate(shapes) if stride >= STRIDES[-1]]
        shapes = [shapes[at] for at in self._used]
        self.decoder = HrnetHead(shapes) if facts.name.startswith("hrnet") else LightDecoder(shapes)
        self.widths: tuple[int, ...] = self.decoder.widths
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> list[Tensor]:
        """Maps at `STRIDES` for images [B, 3, H, W] with sides that 32 divides. `tokens` stand in for DINOv2."""
        images = self.normalise(images)
        if isinstance(self.backbone, dinov2.Dinov2):
            return self.decoder(images, [token_maps(self.backbone, images) if tokens is None else tokens])
        maps = feature_maps(self.backbone, images)
        return self.decoder(images, [maps[at] for at in self._used])


def feature_maps(extractor: nn.Module, images: Tensor) -> list[Tensor]:
    """[B, C, H, W] at each stride, though some of timm's models put the channels last."""
    is_channels_last = getattr(extractor, "output_fmt", "NCHW") == "NHWC"
    return [each.permute(0, 3, 1, 2) if is_channels_last else each for each in extractor(images)]


def feature_extractor(facts: Backbone, weights: Path | None) -> nn.Module:
    options: dict[str, Any] = {"features_only": True}
    if facts.name.startswith("hrnet"):
        options["feature_location"] = ""  # the branches themselves, not the classifier's widened copies
    elif facts.has_fixed_size:
        options |= (
            {"strict_img_size": False}
            if facts.name.startswith("swin")
            else {"dynamic_img_size": True, "dynamic_img_pad": True}
        )
    try:
        return build_timm(facts.name, weights, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(
            f"--model {facts.name} gives no feature maps at any image size ({error}). Try resnet18."
        ) from error


class LightDecoder(nn.Module):
    """Coarse to fine. Where the backbone has no fine maps, three small convolutions read edges off the image."""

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
    """Every branch at stride 4, joined, through a 1×1 convolution. The second one is the task's classifier."""

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        super().__init__()
        joined = sum(channels for channels, _ in shapes)
        self.fuse = conv(joined, joined, 1)
        self.widths = (shapes[2][0], shapes[1][0], joined)

    def forward(self, images: Tensor, maps: list[Tensor]) -> list[Tensor]:
        return [maps[2], maps[1], self.fuse(torch.cat([resized(each, maps[0].shape[-2:]) for each in maps], dim=1))]
