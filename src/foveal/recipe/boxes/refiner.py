"""The second stage of `detect`: from the features and the pixels around a rough box to an exact box and its scores.

The window around a rotated box is turned with it. So the box is always upright in it, and its angle has no seam.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.backbones import TOKEN_STRIDE
from foveal.nn.encoders import conv
from foveal.recipe.boxes.rotation import centres, is_rotated, out_of_frame, sides, turned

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
_HALF_EDGE = 0.5 / _CONTEXT
"""The middle of each half of an edge lies this far along the window, which runs from -1 to 1."""


def reaches(xyxy: Tensor) -> Tensor:
    """Half the width and the height [..., 2] of each box's window."""
    return sides(xyxy).abs() * (_CONTEXT / 2) + _MARGIN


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
        """For boxes [B, R, 4 or 5]: the logits [B, R, classes] of their IoU with each class, and better boxes."""
        centre, reach = centres(xyxy), reaches(xyxy)
        if is_rotated(xyxy):
            windows = features_at(features, *_places(xyxy, _GRID))
        else:
            windows = _feature_windows(features, centre, reach)
        size = self.from_size(reach.flatten(0, 1).log() - _TYPICAL_LOG_REACH)[..., None, None]
        place = 3 * self.pos_embed.view(_GRID, _GRID, -1).permute(2, 0, 1)
        maps = self.from_features(windows) + self.from_pixels(_pixel_windows(images, xyxy)) + size + place
        maps = maps + self.mix(maps)
        coarse = self.down(maps)

        middle = slice(_GRID // 4, _GRID - _GRID // 4)
        summary = self.summary(coarse.permute(0, 2, 3, 1).flatten(1))
        logits = self.classes(torch.cat([summary, windows[..., middle, middle].mean((2, 3))], dim=1)).float() + _PRIOR
        edge_maps = self.edges(maps + F.interpolate(self.up(coarse), scale_factor=2.0)).float()
        if is_rotated(xyxy):
            return logits.unflatten(0, xyxy.shape[:2]), _turned_box(edge_maps, xyxy)
        refined = centre.repeat(1, 1, 2) + _expected_edges(edge_maps).view_as(xyxy) * reach.repeat(1, 1, 2)
        return logits.unflatten(0, xyxy.shape[:2]), refined


def _steps(count: int, like: Tensor) -> Tensor:
    """The middles of `count` equal parts of the range from -1 to 1."""
    return (2 * torch.arange(count, device=like.device) + 1) / count - 1


def _expected_edges(maps: Tensor, half: int = 0) -> Tensor:
    """Left, top, right and bottom [N, 4], from -1 to 1 over the window, from maps [N, 8, G, G].

    For each edge, every cell says how surely it lies on it, and how far from it. Until it has learnt that, the cells at
    the middle of the rough box's own edge count the most. A `half` of -1 or 1 reads only that half of each edge.
    """
    sureness, offsets = maps.flatten(2).chunk(2, dim=1)
    x, y = (each.flatten() for each in torch.meshgrid(*[_steps(_GRID, maps)] * 2, indexing="xy"))
    across, along = torch.stack([x, y, x, y]), torch.stack([y, x, y, x])
    from_edge = torch.stack([-x, -y, x, y]) - 1 / _CONTEXT
    logits = sureness - 8 * from_edge.square() - 2 * (along - half * _HALF_EDGE).square()
    weights = (logits.masked_fill(along * half < 0, -torch.inf) if half else logits).softmax(2)
    return (weights * (across + offsets * (2 / _GRID))).sum(2)


def _turned_box(maps: Tensor, xyxy: Tensor) -> Tensor:
    """The rotated boxes that the maps of their windows give. The turn is the least-squares slope of all four edges."""
    reach = reaches(xyxy).repeat(1, 1, 2)
    before, after = (_expected_edges(maps, half).view_as(reach) * reach for half in (-1, 1))
    width, height = (2 * _HALF_EDGE * reaches(xyxy)).unbind(2)
    runs = torch.stack([-height, width, -height, width], dim=2)
    angle = ((after - before) * runs).sum(2, keepdim=True) / runs.square().sum(2, keepdim=True)
    return out_of_frame(torch.cat([centres(xyxy).repeat(1, 1, 2) + (before + after) / 2, angle], dim=2), xyxy)


def _places(xyxy: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The x and the y of `count` × `count` places in each box's window. They broadcast to [B, R, count, count]."""
    centre, reach, steps = centres(xyxy)[..., None, None], reaches(xyxy)[..., None, None], _steps(count, xyxy)
    x, y = reach[:, :, 0] * steps, reach[:, :, 1] * steps[:, None]
    if is_rotated(xyxy):
        x, y = turned(x, y, xyxy[..., 4, None, None])
    return centre[:, :, 0] + x, centre[:, :, 1] + y


def features_at(features: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Windows [B·R, C, G, G] of a map [B, C, H/16, W/16], read bilinearly at the pixels `x` and `y` [B, R, G, G].

    `grid_sample` has no deterministic gradient on a GPU.
    """
    batch, channels, height, width = features.shape

    def neighbours(places: Tensor, cells: int) -> tuple[Tensor, Tensor]:
        """The two cells [..., 2] that each place lies between, and their weights."""
        places = places[..., None] / TOKEN_STRIDE - 0.5
        both = places.floor() + torch.arange(2, device=places.device)
        return torch.minimum(both.clamp_min(0), both.new_full((), cells) - 1).long(), 1 - (places - both).abs()

    (columns, across), (rows, down) = neighbours(x, width), neighbours(y, height)
    rows = rows + height * torch.arange(batch, device=rows.device).view(-1, 1, 1, 1, 1)
    cells = (rows[..., None] * width + columns[..., None, :]).flatten(4)
    weights = (down[..., None] * across[..., None, :]).flatten(4)
    read = F.embedding(cells, features.permute(0, 2, 3, 1).reshape(-1, channels))
    return (read * weights[..., None].to(read.dtype)).sum(4).flatten(0, 1).permute(0, 3, 1, 2)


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
def _pixel_windows(images: Tensor, xyxy: Tensor) -> Tensor:
    """[B·R, C + 1, 4G, 4G] of each window's colours less their mean, and of whether a pixel is outside the image."""
    images = images / 255 if images.dtype == torch.uint8 else images

    def inside(places: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """The places from -1 to 1 over the image, moved inside it, and whether they were outside."""
        free = 2 * places / side - 1
        last = 1 - 1 / free.new_full((), side)
        return free.clamp(-last, last), free.abs() > 1

    x, y = _places(xyxy, 4 * _GRID)
    (x, is_beside), (y, is_above_or_below) = inside(x, images.shape[3]), inside(y, images.shape[2])
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=4)
    colours = F.grid_sample(images, grid.flatten(2, 3), align_corners=False)  # [B, C, R, pixels]
    colours = colours - colours.mean(3, keepdim=True)
    colours = colours / (colours.square().mean((1, 3), keepdim=True).sqrt() + _FLAT)
    is_outside = (is_beside | is_above_or_below).flatten(2).to(colours.dtype)
    planes = [*colours.unbind(1), is_outside]
    return torch.stack(planes, dim=3).view(-1, 4 * _GRID, 4 * _GRID, len(planes)).permute(0, 3, 1, 2)
