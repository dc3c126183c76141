"""The default model: a backbone's tokens, and a head that makes a mask of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn import dinov2
from foveal.nn.backbones import Normalise, backbone_named, build_dinov2
from foveal.nn.frozen import quickened
from foveal.nn.pyramid import (
    TOKEN_LIMIT,
    TOKEN_STEPS,
    as_bytes,
    feature_extractor,
    feature_maps,
    resized,
    taps_of,
    token_maps,
)
from foveal.predict.architectures import OutlineArchitecture
from foveal.tasks.outline.decoding import DrawingNetwork
from foveal.tasks.outline.head import MaskHead
from foveal.tasks.outline.recurrent import RecurrentNetwork

TAPS = 3
_GUESS_WEIGHT = 0.3


class MaskNetwork(nn.Module):
    def __init__(self, architecture: OutlineArchitecture, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture, facts = architecture, backbone_named(architecture.backbone)
        self.normalise = Normalise(facts.mean, facts.std)
        self.backbone: Any
        if facts.is_dinov2:
            self.backbone = build_dinov2(facts.name, architecture.blocks or 12, weights)
            self._shape = len(taps_of(len(self.backbone.blocks), TAPS)), self.backbone.width
        else:
            self.backbone = feature_extractor(facts, weights).to(memory_format=torch.channels_last)
            self._shape = 1, sum(self.backbone.feature_info.channels()[-2:])
        self.head = MaskHead(*self._shape)

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The head's logits. The batch may bring its `tokens`, as `token_bytes` makes them."""
        images, kind = batch["image"], batch["image"].device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        if "tokens" in batch:
            tokens = batch["tokens"].to(dtype).mul_(1 / TOKEN_STEPS)
        else:
            tokens = self._tokens(self.backbone, self.normalise(images)).to(dtype)
        return self.head(images, tokens.unflatten(3, self._shape), batch["layout"], batch["hints"])

    def infer(self, images: Tensor, layout: Tensor, hints: Tensor) -> Tensor:
        return self({"image": images, "layout": layout, "hints": hints})[0]

    def _tokens(self, backbone: Any, images: Tensor) -> Tensor:
        """[B, S/16, S/16, C]."""
        if isinstance(backbone, dinov2.Dinov2):
            return token_maps(backbone, images, TAPS).permute(0, 2, 3, 1)
        size = [side // 16 for side in images.shape[2:]]
        rows = [resized(each, size).permute(0, 2, 3, 1) for each in feature_maps(backbone, images)[-2:]]
        return torch.cat([F.layer_norm(each, each.shape[-1:]) for each in rows], dim=3).clamp(-TOKEN_LIMIT, TOKEN_LIMIT)

    def token_bytes(self, precision: str, calibration: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from images to their tokens as bytes, for as long as the backbone stays frozen."""
        tokens = quickened(self.backbone, self._tokens, precision, self.normalise(calibration))
        return lambda images: as_bytes(tokens(self.normalise(images)))


Network = MaskNetwork | RecurrentNetwork


def build_network(architecture: OutlineArchitecture, weights: Path | None = None) -> Network:
    return (DrawingNetwork if architecture.preset else MaskNetwork)(architecture, weights)


def mask_loss(network: MaskNetwork, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits, guess = network(batch)
    truth = F.avg_pool2d(batch["mask"][:, None] / 255, 4)
    return {"mask": _overlap_loss(logits, truth), "guess": _GUESS_WEIGHT * _overlap_loss(guess, F.avg_pool2d(truth, 4))}


def _overlap_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU. The second weighs a thin object as much as a full one, as the metric does."""
    chances = logits.sigmoid()
    both, either = (each.sum(dim=(1, 2, 3)) for each in (chances * truth, chances + truth - chances * truth))
    return F.binary_cross_entropy_with_logits(logits, truth) + 1 - (both / either.clamp_min(1e-3)).mean()
