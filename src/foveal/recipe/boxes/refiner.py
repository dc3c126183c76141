"""The second stage of `detect`: from the features and the pixels around a rough box to an exact box and its scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import conv

_GRID = 8
"""A window is read as this many features a side, and four times as many pixels."""
_CONTEXT = 1.6
_MARGIN = 4
"""A window has `_CONTEXT` times its box's sides, and this many pixels more all round."""
_HIDDEN = 128
_PRIOR = -2.0
_TYPICAL_LOG_REACH = 3.3
_FLAT = 4 / 255
"""A window's pixels are scaled to one contrast. Less than this is noise, and is not blown up."""


def reaches(xyxy: Tensor) -> Tensor:
    """Half the width and the height [..., 2] of each box's window."""
    return (xyxy[..., 2:] - xyxy[..., :2]).abs() * (_CONTEXT / 2) + _MARGIN


class Refiner(nn.Module):
    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        narrow = width // 3
        self.from_features = conv(width, narrow, 1)
        self.from_pixels = nn.Sequential(conv(channels + 1, narrow // 2, stride=2), conv(narrow // 2, narrow, stride=2))
        self.from_size = nn.Linear(2, narrow)
        self.pos_embed = nn.Parameter(torch.zeros(narrow * _GRID**2))
        self.mix = conv(narrow, narrow)
        self.down = conv(narrow, 2 * narrow, stride=2)
        self.up = nn.Conv2d(2 * narrow, narrow, 1)
        self.edges = nn.Conv2d(narrow, 8, 1)
        whole = nn.Linear(2 * narrow * (_GRID // 2) ** 2, _HIDDEN, bias=False)
        self.summary = nn.Sequential(whole, nn.BatchNorm1d(_HIDDEN), nn.ReLU(inplace=True))
        self.classes = nn.Linear(_HIDDEN + width, classes)
        for parameter in (*self.edges.parameters(), *self.classes.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor, features: Tensor, xyxy: Tensor) -> tuple[Tensor, Tensor]:
        """For boxes [B, R, 4]: better ones, after the logits [B, R, classes] of their IoU with each class's objects."""
        centre, reach = (xyxy[..., :2] + xyxy[..., 2:]) / 2, reaches(xyxy)
        windows = _feature_windows(features, centre, reach)
        size = self.from_size(reach.flatten(0, 1).log() - _TYPICAL_LOG_REACH)[..., None, None]
        place = 3 * self.pos_embed.view(_GRID, _GRID, -1).permute(2, 0, 1)
        maps = self.from_features(windows) + self.from_pixels(_pixel_windows(images, centre, reach)) + size + place
        maps = maps + self.mix(maps)
        coarse = self.down(maps)

        middle = slice(_GRID // 4, _GRID - _GRID // 4)
        summary = self.summary(coarse.permute(0, 2, 3, 1).flatten(1))
        logits = self.classes(torch.cat([summary, windows[..., middle, middle].mean((2, 3))], dim=1)).float() + _PRIOR
        edges = _expected_edges(self.edges(maps + F.interpolate(self.up(coarse), scale_factor=2.0)).float())
        refined = centre.repeat(1, 1, 2) + edges.view_as(xyxy) * reach.repeat(1, 1, 2)
        return logits.unflatten(0, xyxy.shape[:2]), refined


def _steps(count: int, like: Tensor) -> Tensor:
    """The middles of `count` equal parts of the range from -1 to 1."""
    return (2 * torch.arange(count, device=like.device) + 1) / count - 1


def _expected_edges(maps: Tensor) -> Tensor:
    """Left, top, right and bottom [N, 4], from -1 to 1 over the window, from maps [N, 8, G, G].

    For each edge, every cell says how surely it lies on it, and how far from it. Until it has learnt that, the cells at
    the middle of the rough box's own edge count the most.
    """
    sureness, offsets = maps.flatten(2).chunk(2, dim=1)
    x, y = (each.flatten() for each in torch.meshgrid(*[_steps(_GRID, maps)] * 2, indexing="xy"))
    across, along = torch.stack([x, y, x, y]), torch.stack([y, x, y, x])
    from_edge = torch.stack([-x, -y, x, y]) - 1 / _CONTEXT
    weights = (sureness - 8 * from_edge.square() - 2 * along.square()).softmax(2)
    return (weights * (across + offsets * (2 / _GRID))).sum(2)


def _feature_windows(features: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    """[B·R, C, G, G] from a map [B, C, H, W]. As matrix products, its gradients are quick and deterministic."""

    def weights(axis: int, cells: int) -> Tensor:
        """[B, R, G, cells] of a linear interpolation, which averages where the window is coarser than the map."""
        places = (centre[..., axis, None] + reach[..., axis, None] * _steps(_GRID, centre)) / TOKEN_STRIDE
        places = torch.minimum(places.clamp_min(0.5), places.new_full((), cells) - 0.5)
        radius = (reach[..., axis, None, None] * (2 / _GRID / TOKEN_STRIDE)).clamp_min(1)
        tents = (1 - (places[..., None] - torch.arange(cells, device=centre.device) - 0.5).abs() / radius).clamp_min(0)
        return tents / tents.sum(3, keepdim=True)

    _, channels, height, width = features.shape
    rows = weights(1, height).flatten(1, 2) @ features.permute(0, 2, 3, 1).flatten(2)
    return (weights(0, width).flatten(0, 1)[:, None] @ rows.view(-1, _GRID, width, channels)).permute(0, 3, 1, 2)


@torch.no_grad()
def _pixel_windows(images: Tensor, centre: Tensor, reach: Tensor) -> Tensor:
    """[B·R, C + 1, 4G, 4G] of each window's colours less their mean, and of whether a pixel is outside the image."""
    images = images / 255 if images.dtype == torch.uint8 else images

    def places(axis: int, side: int) -> tuple[Tensor, Tensor]:
        """[B, R, 4G] from -1 to 1 over the image, moved inside it, and whether they were outside."""
        free = 2 * (centre[..., axis, None] + reach[..., axis, None] * _steps(4 * _GRID, centre)) / side - 1
        last = 1 - 1 / free.new_full((), side)
        return free.clamp(-last, last), free.abs() > 1

    (x, is_beside), (y, is_above_or_below) = places(0, images.shape[3]), places(1, images.shape[2])
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), dim=4)
    colours = F.grid_sample(images, grid.flatten(2, 3), align_corners=False)  # [B, C, R, pixels]
    colours = colours - colours.mean(3, keepdim=True)
    colours = colours / (colours.square().mean((1, 3), keepdim=True).sqrt() + _FLAT)
    is_outside = (is_beside[:, :, None] | is_above_or_below[..., None]).flatten(2).to(colours.dtype)
    planes = [*colours.unbind(1), is_outside]
    return torch.stack(planes, dim=3).view(-1, 4 * _GRID, 4 * _GRID, len(planes)).permute(0, 3, 1, 2)
