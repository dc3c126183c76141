"""Augmenting a whole batch where it lies, on any device. The random draws are made by the data set, for each sample."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.predict.network import GREY

DRAWS = 10
"""The number of uniform draws that `cropped` and `erased` need for each image."""


def cropped(images: Tensor, draws: Tensor, size: int, least_area: float, flips: bool) -> Tensor:
    """A random part of each image of bytes [B, 3, H, W], as [B, 3, size, size] from 0 to 1."""
    areas = least_area + draws[:, 0] * (1 - least_area)
    sides, middles = _boxes(areas, draws[:, 1:4], most_stretch=4 / 3 if least_area < 1 else 1)
    across = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    x, y = (across * sides[..., None] + 2 * middles[..., None] - 1).unbind(1)
    x = torch.where(draws[:, 4:5] < 0.5, x.flip(1), x) if flips else x
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    padding = "border" if images.device.type != "mps" else "reflection"  # the same within half a pixel of the edge
    return F.grid_sample(images.float(), grid, padding_mode=padding, align_corners=False).div_(255)


def erased(images: Tensor, draws: Tensor, chance: float) -> Tensor:
    """Images from 0 to 1, of which some have a grey box over up to a third of them."""
    if not chance:
        return images
    sides, middles = _boxes((0.02 + 0.31 * draws[:, 5]) * (draws[:, 9] < chance), draws[:, 6:9], most_stretch=3.3)
    across = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    columns, rows = ((across - middles[..., None]).abs() < sides[..., None] / 2).unbind(1)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)


def _boxes(areas: Tensor, draws: Tensor, most_stretch: float) -> tuple[Tensor, Tensor]:
    """The sides and the middles [B, 2] of boxes in the unit square, from draws [B, 3]."""
    stretch = most_stretch ** (2 * draws[:, 0] - 1)
    sides = torch.stack([areas * stretch, areas / stretch], dim=1).sqrt().clamp(max=1)
    return sides, sides / 2 + draws[:, 1:] * (1 - sides)


def colour_matrix(strength: float) -> Tensor:
    """Random brightness, contrast, saturation and tint, as [3, 4]: a matrix beside an offset."""
    brightness, contrast, saturation = 1 + strength * np.random.uniform(-1, 1, 3)
    tint = 1 + strength / 4 * np.random.uniform(-1, 1, (3, 1))
    mixing = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    matrix = brightness * tint * np.hstack([contrast * mixing, np.full((3, 1), (1 - contrast) * GREY)])
    return torch.from_numpy(matrix.astype(np.float32))


def recoloured(batch: Any) -> Any:
    """The named tuple `batch`, with the first three channels of each `image` put through its `colour` matrix."""
    images, matrices = batch.image[:, :3], batch.colour
    mixed = torch.baddbmm(matrices[..., 3:] + 0.5, matrices[..., :3], images.flatten(2).float())
    colours = mixed.clamp_(0, 255).to(torch.uint8).view(images.shape)
    return batch._replace(image=torch.cat([colours, batch.image[:, 3:]], dim=1))


def noisy(tokens: Tensor, deviation: float) -> Tensor:
    """Cached tokens [B, H, W, C] with noise of up to twice `deviation`, so that they are not learnt by heart."""
    if not (deviation and tokens.numel()):
        return tokens
    strengths = torch.rand(len(tokens), 1, 1, 1, device=tokens.device) * (2 * deviation)
    return torch.addcmul(tokens, torch.randn(tokens.shape, device=tokens.device), strengths)
