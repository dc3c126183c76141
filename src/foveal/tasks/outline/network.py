"""The networks of `outline`. The default one is a backbone's tokens, and a head that makes a mask of them."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.encoders import NO_TOKENS, TOKEN_STEPS, TokenEncoder, conv
from foveal.predict.crops import MARGIN, MASK_STRIDE
from foveal.predict.network import OutlineArchitecture
from foveal.tasks.outline.recurrent import RecurrentNetwork

_WIDTHS = (96, 48, 24)
_PLACES = 8
_SHARPNESS = 10.0
_DROPOUT = 0.15


class MaskHead(nn.Module):
    """It must say which of the things in a box is meant, whatever they are.

    So besides the tokens it reads how similar each one is to those inside the box, and later to those of its own
    first guess. Similarity means the same in every domain, which the tokens themselves do not.
    """

    def __init__(self, taps: int, channels: int) -> None:
        super().__init__()
        coarse, middle, fine = _WIDTHS
        self.project = nn.Linear(taps * channels, coarse)
        self.place = nn.Conv2d(_PLACES + 1, coarse, 1)
        self.like_box = conv(taps * 6, coarse)
        self.like_guess = conv(taps * 4 + 1, coarse)
        self.local = nn.ModuleList(conv(coarse, coarse) for _ in range(2))
        self.attend = nn.ModuleList(Attention(coarse) for _ in range(3))
        self.guess = nn.Conv2d(coarse, 1, 1)
        self.edges = nn.ModuleList([conv(3 * MASK_STRIDE**2 + _PLACES + 1, fine), conv(fine, middle, stride=2)])
        self.lift = conv(middle, coarse, stride=2)
        self.narrow = nn.ModuleList([nn.Conv2d(coarse, middle, 1), nn.Conv2d(middle, fine, 1)])
        self.refine = nn.ModuleList([conv(middle, middle), conv(fine, fine)])
        self.output = nn.Conv2d(fine, 1, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, tokens: Tensor, layout: Tensor, hints: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, 1, S/4, S/4], and those of the first guess [B, 1, S/16, S/16].

        `images` [B, 3, S, S] are bytes or from 0 to 1, `tokens` [B, S/16, S/16, taps, C] are normalised, `layout`
        [B, 6] is `Example.layout`, and `hints` [B, 1, S/4, S/4] mark the vertices that a person has fixed.
        """
        side = tokens.shape[1]
        places = torch.cat([_places(layout, hints.shape[-1]), 4 * hints], dim=1).to(tokens.dtype)
        images = images if images.dtype == torch.uint8 else images * 255
        patches = (F.pixel_unshuffle(images, MASK_STRIDE).to(tokens.dtype) - 114) / 58
        fine = self.edges[0](torch.cat([patches, places], dim=1).contiguous(memory_format=torch.channels_last))
        middle = self.edges[1](fine)

        def as_map(rows: Tensor) -> Tensor:
            return rows.unflatten(1, (side, side)).permute(0, 3, 1, 2)

        def by_tap(values: list[Tensor]) -> Tensor:
            return as_map(torch.cat(values, dim=3).transpose(1, 2).flatten(2))

        tokens = tokens.flatten(1, 2)
        places = F.avg_pool2d(places, 4)
        similarity = _cosine_similarity(tokens)
        spread = (similarity * _SHARPNESS).softmax(dim=3)
        regions = places[:1, :3].flatten(2).mT
        contrasts = (regions - regions.mean(dim=1)) / regions.std(dim=1) * (4 / side**2)
        kept = F.dropout(tokens.new_ones(tokens.shape[0], 1, self.project.in_features), _DROPOUT, self.training)
        maps = as_map(self.project(tokens.flatten(2) * kept)) + self.place(places) + self.lift(middle)
        maps = maps + self.like_box(by_tap([spread @ regions, similarity @ contrasts]))
        maps = self.attend[1](self.attend[0](maps + self.local[0](maps)))

        guess = self.guess(maps)
        inside = guess.detach().sigmoid().flatten(1)[:, None, :, None]
        sides = F.normalize(torch.cat([inside, 1 - inside], dim=3), p=1, dim=2, eps=1e-3).to(similarity.dtype)
        near = spread @ inside
        to_guess = by_tap([near, spread @ near, similarity @ sides])
        maps = maps + self.like_guess(torch.cat([to_guess, guess.sigmoid()], dim=1))
        maps = self.attend[2](maps + self.local[1](maps))
        for narrow, refine, edges in zip(self.narrow, self.refine, (middle, fine), strict=True):
            maps = F.interpolate(narrow(maps), scale_factor=2, mode="bilinear") + edges
            maps = maps + refine(maps)
        return self.output(maps).float(), guess.float()


def _cosine_similarity(tokens: Tensor) -> Tensor:
    """Cosines [B, taps, N, N] between tokens [B, N, taps, C], once what the whole crop shares is taken away."""
    centred = (tokens - tokens.mean(dim=1, keepdim=True)).detach().transpose(1, 2).contiguous()
    products = centred @ centred.mT
    scales = products.diagonal(dim1=2, dim2=3).clamp_min(1e-3).rsqrt()
    return products * scales[..., None] * scales[..., None, :]


def _places(layout: Tensor, side: int) -> Tensor:
    """Where each cell is in the box and in the image, and the box's shape: [B, 8, side, side]."""
    across = (torch.arange(side, device=layout.device) + 0.5) / side
    x, y = 2 * across[None, None, :] - 1, 2 * across[None, :, None] - 1
    left, top, right, bottom, width, height = layout[:, :, None, None].unbind(1)
    ring = torch.maximum(x.abs(), y.abs())
    is_outside = (across < left) | (across > right) | (across[:, None] < top) | (across[:, None] > bottom)
    planes = [ring < 1 - 2 * MARGIN, torch.exp(-4 * (x * x + y * y)), ring, x, y, 2 * is_outside]
    planes += [(width / height).log().clamp(-2, 2), ((width * height).log() / 2 - 4.5).clamp(-2, 1)]
    return torch.stack([plane.float().expand(layout.shape[0], side, side) for plane in planes], dim=1)


class Attention(nn.Module):
    """A transformer block over a map."""

    def __init__(self, width: int, heads: int = 3) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, maps: Tensor) -> Tensor:
        rows = maps.permute(0, 2, 3, 1).flatten(1, 2)
        query, key, value = self.qkv(rows).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Written out, since the fused kernel's backward pass is five times slower on a CPU at this size.
        weights = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(dim=3)
        rows = rows + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return (rows + self.mlp(rows)).unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2)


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
    return (RecurrentNetwork if architecture.preset else MaskNetwork)(architecture, weights)


def mask_loss(network: MaskNetwork, batch: Batch) -> dict[str, Tensor]:
    logits, guess = network(batch.image, batch.layout, batch.hints, batch.tokens)
    truth = F.avg_pool2d(batch.mask[:, None] / 255, 4)
    return {"mask": _overlap_loss(logits, truth), "guess": _GUESS_WEIGHT * _overlap_loss(guess, F.avg_pool2d(truth, 4))}


def _overlap_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU. The second weighs a thin object as much as a full one, as the metric does."""
    chances = logits.sigmoid()
    both, either = (each.sum(dim=(1, 2, 3)) for each in (chances * truth, chances + truth - chances * truth))
    return F.binary_cross_entropy_with_logits(logits, truth) + 1 - (both / either.clamp_min(1e-3)).mean()
