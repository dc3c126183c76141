"""The first half of every image network: a backbone, read as pooled vectors or as a map of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from foveal.base.errors import UsageError
from foveal.nn.backbones import Normalise, Rung, backbone_named
from foveal.predict.network import Architecture

TOKEN_STEPS = 15.875
"""A cached token is a byte that holds its value times this."""
NO_TOKENS = torch.empty(0)
"""The tokens of a sample that has none cached. Unlike None, it can be collated."""


class Encoder(nn.Module, ABC):
    """Images are [B, 3, H, W], as bytes or from 0 to 1."""

    backbone: nn.Module

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.spec = backbone_named(architecture.backbone)
        self.normalise = Normalise(self.spec.mean, self.spec.std)

    def features(self, images: Tensor) -> Tensor:
        return self._read(self.backbone, self.normalise(images))

    def compilable(self) -> list[nn.Module]:
        return self.spec.compilable(self.backbone)

    @torch.no_grad()
    def frozen(self, precision: str, calibration: Tensor) -> Callable[[Tensor], Tensor]:
        """`features` as a cache holds them, in `precision` or on a CPU in 8 bits, which is close enough to train on."""
        backbone = self.backbone
        if calibration.is_cpu and (quantised := self.spec.quantised(backbone)) is not None:
            backbone = quantised
            precision = "fp32"
            self._read(backbone, self.normalise(calibration))
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16

        def features(images: Tensor) -> Tensor:
            images = self.normalise(images)
            with torch.autocast(images.device.type, dtype, enabled=precision != "fp32"):
                return self._packed(self._read(backbone, images).float())

        return features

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
                _, self.head_count, self.width = self.eval().features(torch.zeros(1, 3, size, size)).shape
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

    def _read(self, backbone: nn.Module, images: Tensor) -> Tensor:
        return self.spec.tokens(backbone, images, self.taps)

    def _packed(self, features: Tensor) -> Tensor:
        return (features * TOKEN_STEPS).round().to(torch.int8).contiguous()
