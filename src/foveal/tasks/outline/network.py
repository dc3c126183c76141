"""The default model: a backbone's tokens, and a head that makes a mask of them."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.nn.encoders import NO_TOKENS, TOKEN_STEPS, TokenEncoder
from foveal.predict.network import OutlineArchitecture
from foveal.tasks.outline.decoding import DrawingNetwork
from foveal.tasks.outline.head import MaskHead
from foveal.tasks.outline.recurrent import RecurrentNetwork

TAPS = 3
_GUESS_WEIGHT = 0.3


class Targets(NamedTuple):
    """What the recurrent model learns of a polygon. Sequences are padded with the end token."""

    cells: Tensor
    near_cells: Tensor
    """Cells that may be off by one, from which `shifts` lead to the true vertices."""
    shifts: Tensor
    length: Tensor
    edges: Tensor
    vertices: Tensor
    """The maps [G, G] of the cells that edges cross, and of those that hold vertices."""


class Batch(NamedTuple):
    """Training crops, or without the first axis one of them. The first three are as `Example.inputs` gives them."""

    image: Tensor
    layout: Tensor
    hints: Tensor
    mask: Tensor
    colour: Tensor
    """The matrices that are still to change `image`."""
    tokens: Tensor
    targets: Targets | tuple[()]
    """Only the recurrent model has any."""


class MaskNetwork(TokenEncoder):
    def __init__(self, architecture: OutlineArchitecture, weights: Path | None = None) -> None:
        super().__init__(architecture, TAPS, weights)
        self.architecture = architecture
        self._shape = self.spec.token_shape(self.backbone, TAPS)
        self.head = MaskHead(*self._shape)

    def forward(
        self, images: Tensor, layout: Tensor, hints: Tensor, cached: Tensor = NO_TOKENS
    ) -> tuple[Tensor, Tensor]:
        """The head's logits, and those of its first guess. `cached` tokens replace the backbone."""
        device = images.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        tokens = cached.to(dtype).mul_(1 / TOKEN_STEPS) if cached.numel() else self.features(images).to(dtype)
        return self.head(images, tokens.unflatten(3, self._shape), layout, hints)

    def infer(self, images: Tensor, layout: Tensor, hints: Tensor) -> Tensor:
        return self(images, layout, hints)[0]


Network = MaskNetwork | RecurrentNetwork


def build_network(architecture: OutlineArchitecture, weights: Path | None = None) -> Network:
    return (DrawingNetwork if architecture.preset else MaskNetwork)(architecture, weights)


def mask_loss(network: MaskNetwork, batch: Batch) -> dict[str, Tensor]:
    logits, guess = network(batch.image, batch.layout, batch.hints, batch.tokens)
    truth = F.avg_pool2d(batch.mask[:, None] / 255, 4)
    return {"mask": _overlap_loss(logits, truth), "guess": _GUESS_WEIGHT * _overlap_loss(guess, F.avg_pool2d(truth, 4))}


def _overlap_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU. The second weighs a thin object as much as a full one, as the metric does."""
    chances = logits.sigmoid()
    both, either = (each.sum(dim=(1, 2, 3)) for each in (chances * truth, chances + truth - chances * truth))
    return F.binary_cross_entropy_with_logits(logits, truth) + 1 - (both / either.clamp_min(1e-3)).mean()
