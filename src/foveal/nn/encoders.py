"""A backbone with its normalisation, read as pooled features, as tokens, or as a pyramid of feature maps."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.base.errors import UsageError
from foveal.nn.backbones import Normalise, Rung, backbone_named, resized
from foveal.predict.network import STRIDES, Architecture

TOKEN_STEPS = 15.875
"""A cached token is a byte that holds its value times this."""
NO_TOKENS = torch.empty(0)
"""The tokens of a sample that has none cached. Unlike None, it can be collated."""
_LEAST_VARIANCE = 0.1
"""An untrained backbone's tokens may hardly vary at first. They must not be blown up for when they do."""


class Encoder(nn.Module, ABC):
    """Images are [B, channels, H, W], as bytes or from 0 to 1.

    A pretrained backbone knows three channels. So it reads each three as an image, and their features are joined.
    """

    backbone: nn.Module

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.spec = backbone_named(architecture.backbone)
        self.passes = architecture.channels // 3
        self.normalise = Normalise(self.spec.mean * self.passes, self.spec.std * self.passes)

    def features(self, images: Tensor) -> Tensor:
        return self._read_all(self.backbone, self.normalise(images))

    def compilable(self) -> list[nn.Module]:
        return self.spec.compilable(self.backbone)

    @torch.no_grad()
    def frozen(self, precision: str, calibration: Tensor) -> Callable[[Tensor], Tensor]:
        """`features` as a cache holds them, in `precision` or on a CPU in 8 bits, which is close enough to train on."""
        backbone = self.backbone
        if calibration.is_cpu and (quantised := self.spec.quantised(backbone)) is not None:
            backbone = quantised
            precision = "fp32"
            self._read_all(backbone, self.normalise(calibration))
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16

        def features(images: Tensor) -> Tensor:
            images = self.normalise(images)
            with torch.autocast(images.device.type, dtype, enabled=precision != "fp32"):
                return self._packed(self._read_all(backbone, images).float())

        return features

    @torch.no_grad()
    def quantise(self, calibration: Tensor) -> None:
        """Run in 8 bits from now on, where the backbone and the device allow it. The weights can no longer be saved."""
        if calibration.is_cpu and (quantised := self.spec.quantised(self.backbone)) is not None:
            self.backbone = quantised
            self.features(calibration)

    def _read_all(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return self._joined(self._read(backbone, self._triples(images)))

    def _triples(self, images: Tensor) -> Tensor:
        """Each three channels as an image of the batch."""
        if self.passes == 1:
            return images
        return images.unflatten(1, (self.passes, 3)).flatten(0, 1).contiguous(memory_format=torch.channels_last)

    def _joined(self, features: Tensor, dim: int = -1) -> Tensor:
        """The features of each image's `_triples`, joined along `dim`."""
        return features if self.passes == 1 else torch.cat(features.unflatten(0, (-1, self.passes)).unbind(1), dim)

    @abstractmethod
    def _read(self, backbone: nn.Module, images: Tensor) -> Tensor: ...

    @abstractmethod
    def _packed(self, features: Tensor) -> Tensor: ...


class PooledEncoder(Encoder):
    """Its features are [B, heads, width]."""

    def __init__(self, architecture: Architecture, weights: Path | None = None) -> None:
        super().__init__(architecture)
        size = architecture.size
        try:
            self.backbone = self.spec.build_for_pooling(Rung(size, architecture.blocks), weights)
            with torch.no_grad():
                black = torch.zeros(1, architecture.channels, size, size)
                _, self.head_count, self.width = self.eval().features(black).shape
        except (RuntimeError, AssertionError, TypeError) as error:
            problem = f"{self.spec.name} does not work at --size {size} ({error})."
            raise UsageError(f"{problem} Try {self.spec.size}.") from error
        self.train()

    def _read(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return self.spec.pooled(backbone, images)

    def _packed(self, features: Tensor) -> Tensor:
        return features.half()


class TokenEncoder(Encoder):
    """Its features are [B, H/16, W/16, C], from `taps` of the backbone's blocks."""

    def __init__(self, architecture: Architecture, taps: int, weights: Path | None = None) -> None:
        super().__init__(architecture)
        self.taps = taps
        self.backbone = self.spec.build_for_maps(architecture.blocks, weights)

    def map_shapes(self) -> list[tuple[int, int]]:
        """The channels and the stride of each of `maps`."""
        return [(channels * self.passes, stride) for channels, stride in self.spec.map_shapes(self.backbone, self.taps)]

    def maps(self, normalised: Tensor) -> list[Tensor]:
        """The backbone's feature maps [B, C, H, W], fine to coarse."""
        maps = self.spec.maps(self.backbone, self._triples(normalised), self.taps)
        return [self._joined(each, dim=1) for each in maps]

    def _read(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return self.spec.tokens(backbone, images, self.taps)

    def _packed(self, features: Tensor) -> Tensor:
        return (features * TOKEN_STEPS).round().to(torch.int8).contiguous()


class ReducedEncoder(TokenEncoder):
    """Its features are the first principal components [B, H/16, W/16, width] of the last blocks' tokens.

    They take a quarter of the cache that whole tokens do, and a head on them is quicker and overfits less.
    """

    mean: Tensor
    components: Tensor

    def __init__(self, architecture: Architecture, taps: int, width: int, weights: Path | None = None) -> None:
        super().__init__(architecture, taps, weights)
        channels = math.prod(self.spec.token_shape(self.backbone, taps))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("components", torch.zeros(channels, width))

    @property
    def is_fitted(self) -> bool:
        return bool(self.components.any())

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Find the components on batches of images, and scale them to a mean variance of 1."""
        triples = (self._triples(self.normalise(each)) for each in batches)
        tokens = torch.cat([self._tokens(self.backbone, each).flatten(0, 2).cpu() for each in triples])
        self.mean.copy_(tokens.mean(0))
        variances, axes = torch.linalg.eigh(tokens.T.cov(correction=0))
        kept = min(self.components.shape)
        self.components[:, :kept] = axes[:, -kept:].flip(1) / variances[-kept:].mean().clamp_min(_LEAST_VARIANCE).sqrt()

    def _tokens(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return self.spec.tokens(backbone, images, self.taps, are_last=True)

    def _read(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return (self._tokens(backbone, images) - self.mean) @ self.components

    def _packed(self, features: Tensor) -> Tensor:
        return features.half()


WIDTHS = (128, 64, 32)
"""The light decoder's channels at each of `STRIDES`."""
TAPS = 4
"""The number of a transformer's blocks that the decoder reads."""


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    # Batch norm, since a norm over the image would make each tile of a large one differ from its neighbour.
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def level_of(stride: int) -> int:
    """The index of the nearest of `STRIDES`."""
    return 0 if stride > 11 else 1 if stride > 5 else 2


class FeaturePyramid(TokenEncoder):
    """HRNet gets its own head. Any other backbone gets a light top-down decoder."""

    def __init__(self, architecture: Architecture, weights: Path | None) -> None:
        super().__init__(architecture, TAPS, weights)
        shapes = self.map_shapes()
        self._used = [at for at, (_, stride) in enumerate(shapes) if stride >= STRIDES[-1]]
        shapes = [shapes[at] for at in self._used]
        is_hrnet = self.spec.name.startswith("hrnet")
        self.decoder = HrnetHead(shapes) if is_hrnet else LightDecoder(shapes, architecture.channels)
        self.widths: tuple[int, ...] = self.decoder.widths
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, cached: Tensor = NO_TOKENS) -> list[Tensor]:
        """Maps at `STRIDES` of images whose sides 32 divides. `cached` tokens replace the backbone."""
        images = self.normalise(images)
        if cached.numel():
            return self.decoder(images, [cached.permute(0, 3, 1, 2) / TOKEN_STEPS])
        maps = self.maps(images)
        return self.decoder(images, [maps[at] for at in self._used])


class LightDecoder(nn.Module):
    """It merges maps from coarse to fine. Where the backbone has no fine ones, three convolutions read the image."""

    widths = WIDTHS

    def __init__(self, shapes: list[tuple[int, int]], bands: int) -> None:
        super().__init__()
        self.detail = nn.ModuleList()
        if min(stride for _, stride in shapes) > STRIDES[-1]:
            self.detail += [nn.Sequential(conv(bands, 16, stride=2), conv(16, 32, stride=2)), conv(32, 64, stride=2)]
            shapes = [*shapes, (32, 4), (64, 8)]
        self._levels = [level_of(stride) for _, stride in shapes]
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
        if self.training and maps[0].is_cpu:
            return [maps[2], maps[1], self._fused_branch_by_branch(maps)]
        return [maps[2], maps[1], self.fuse(torch.cat([resized(each, maps[0].shape[-2:]) for each in maps], dim=1))]

    def _fused_branch_by_branch(self, maps: list[Tensor]) -> Tensor:
        """The same map, with gradients that a CPU finds in about half the time. An export needs the convolution whole.

        A 1×1 convolution commutes with bilinear resizing, so each branch takes its part of it at its own stride.
        """
        layer, norm, activation = self.fuse
        kernels = cast(Tensor, layer.weight).split([each.shape[1] for each in maps], dim=1)
        joined, *coarser = map(F.conv2d, maps, kernels)
        for each in coarser:
            joined += resized(each, joined.shape[-2:])
        return activation(norm(joined))
