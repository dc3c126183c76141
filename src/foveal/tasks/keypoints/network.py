"""The network of `keypoints`: a detector, and a head that marks the points in a square window around each box."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.labels.skeletons import point_names, point_table
from foveal.nn.encoders import NO_TOKENS, conv
from foveal.predict.keypoints import KeypointArchitecture
from foveal.recipe.boxes.network import BoxNetwork
from foveal.recipe.boxes.refiner import features_at

CELLS = 24
"""The side of a heat map. Its window is read as four times as many pixels, and half as many features."""
_CONTEXT = 1.3
_MARGIN = 4
"""A window has `_CONTEXT` times its box's longer side, and this many pixels more all round."""
_TURN_SHARE = 2 / 3
"""Prediction also turns each window either way, by this share of the most that training did."""
_FLAT = 16 / 255
"""A window's pixels are scaled to one contrast. Less than this is not blown up."""


class Windows(NamedTuple):
    """Squares in a batch of images. A place in one runs from -1 to 1 along each of its axes."""

    centre: Tensor
    """[B, R, 2] in pixels."""
    axes: Tensor
    """[B, R, 2, 2]. Its rows reach from the centre to the middles of the right and of the bottom edge."""

    @classmethod
    def around(cls, xyxy: Tensor) -> "Windows":
        reach = (xyxy[..., 2:] - xyxy[..., :2]).amax(2) * (_CONTEXT / 2) + _MARGIN
        return cls((xyxy[..., :2] + xyxy[..., 2:]) / 2, reach[..., None, None] * torch.eye(2, device=xyxy.device))

    def turned(self, radians: Tensor) -> "Windows":
        """The windows, each turned about its centre by its own angle [B, R]."""
        cos, sin = radians.cos()[..., None], radians.sin()[..., None]
        across, down = self.axes.unbind(2)
        return Windows(self.centre, torch.stack([cos * across + sin * down, cos * down - sin * across], dim=2))

    def in_pixels(self, places: Tensor) -> Tensor:
        """[B, R, P, 2] of places [..., P, 2]. A matrix product would be rounded to 16 bits in training."""
        across, down = self.axes[:, :, None].unbind(3)
        return self.centre[:, :, None] + places[..., :1] * across + places[..., 1:] * down

    def places_of(self, pixels: Tensor) -> Tensor:
        """The inverse of `in_pixels`."""
        axes = self.axes[:, :, None]
        return ((pixels - self.centre[:, :, None])[..., None, :] * axes).sum(4) / axes.square().sum(4)


class HeatMaps(NamedTuple):
    """What each cell of a window says of each keypoint."""

    logits: Tensor
    """[N, K, cells] of the point's lying in the cell."""
    places: Tensor
    """[N, K, cells, 2] of where exactly it then lies in the window."""
    sureness: Tensor
    """[N, K, cells] of the logit that it then shows, and is marked well."""

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Each point's place [N, K, 2] and the logit of its score [N, K], from the cells around the likeliest."""
        peak = grid(CELLS, self.logits)[self.logits.argmax(2)]
        weights = (self.logits.detach() + log_bell(peak, spread=1.5)).softmax(2)
        return (weights[..., None] * self.places).sum(2), (weights * self.sureness).sum(2)


def grid(side: int, like: Tensor) -> Tensor:
    """The places [side², 2] of the middles of a window's cells, row by row."""
    steps = (2 * torch.arange(side, device=like.device) + 1) / side - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).flatten(0, 1)


def log_bell(places: Tensor, spread: float) -> Tensor:
    """[N, K, cells] of the logarithm of a Gaussian around each place [N, K, 2], with a deviation of `spread` cells."""
    steps = grid(CELLS, places)[:CELLS, 0]
    across, down = (((places[..., None] - steps) * (CELLS / 2 / spread)).square() / -2).unbind(2)
    return (down[..., None] + across[..., None, :]).flatten(2)


class KeypointNetwork(BoxNetwork):
    def __init__(self, architecture: KeypointArchitecture, classes: int, weights: Path | None = None) -> None:
        super().__init__(architecture, classes, weights)
        self.marker = Marker(architecture).to(memory_format=torch.channels_last)
        turn = math.radians(_TURN_SHARE * architecture.rotate)
        self._turns = (0.0, -turn, turn) if turn and architecture.looks > 1 else (0.0,)

    def infer(self, images: Tensor, cached: Tensor = NO_TOKENS) -> tuple[Tensor, ...]:
        """The detector's outputs, and keypoints [B, N, K, 3] of x and y in shares of the image's sides, and a score."""
        features = self.features(images, cached)
        shares, score, class_id, min_score = self.boxes(images, features)
        sides = torch.stack([score.new_full((), images.shape[axis]) for axis in (3, 2)])
        windows = Windows.around(shares * sides.repeat(2))
        views = [windows.turned(torch.full_like(score, turn)) for turn in self._turns]
        peaks = [self.marker(images, features.coarse, each, class_id).peaks() for each in views]
        points = [
            each.in_pixels(places.unflatten(0, score.shape)) for each, (places, _) in zip(views, peaks, strict=True)
        ]
        sureness = torch.stack([logits.unflatten(0, score.shape) for _, logits in peaks]).sigmoid().mean(0)
        keypoints = torch.cat([(_median(torch.stack(points)) / sides).clamp(0, 1), sureness[..., None]], dim=3)
        return shares, score, class_id, min_score, keypoints * (score > 0)[..., None, None]


def _median(values: Tensor) -> Tensor:
    """The median of one or of three, in operations that ONNX has."""
    return values[0] if len(values) == 1 else values.sum(0) - values.amax(0) - values.amin(0)


class Marker(nn.Module):
    """A small U-Net on a window. The backbone's features tell which part is which, and the pixels tell where."""

    channels_of: Tensor
    """[classes, K] of the heat map of each of a class's keypoints, or -1 past the end of its skeleton."""

    def __init__(self, architecture: KeypointArchitecture) -> None:
        super().__init__()
        coarse = architecture.width
        fine, middle = coarse // 3, 2 * coarse // 3
        stem = conv(architecture.channels + 1, fine // 2, stride=2), conv(fine // 2, fine, stride=2), conv(fine, fine)
        self.from_pixels = nn.Sequential(*stem)
        self.from_features = conv(coarse, middle, 1)
        self.classes = nn.Embedding(len(architecture.skeletons), middle)
        self.down = nn.ModuleList([conv(fine, middle, stride=2), conv(middle, coarse, stride=2)])
        self.context = nn.ModuleList(conv(coarse, coarse, dilation=dilation) for dilation in (1, 2))
        self.up = nn.ModuleList([nn.Conv2d(coarse, middle, 1), nn.Conv2d(middle, fine, 1)])
        self.mix = nn.ModuleList(conv(width, width) for width in (middle, middle, fine))

        names = point_names(architecture.skeletons)
        self.points = nn.Conv2d(fine, 4 * len(names), 1)
        for parameter in (*self.points.parameters(), *self.classes.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer("channels_of", torch.tensor(point_table(architecture.skeletons)), persistent=False)

    def forward(self, images: Tensor, features: Tensor, windows: Windows, class_id: Tensor) -> HeatMaps:
        """The heat maps of all B·R windows, whose objects have the classes [B, R]."""
        class_id = class_id.flatten()
        fine = self.from_pixels(_pixel_windows(images, windows))
        x, y = windows.in_pixels(grid(CELLS // 2, fine)).unflatten(2, (CELLS // 2, -1)).unbind(4)
        middle = self.down[0](fine) + self.from_features(features_at(features, x, y))
        middle = middle + self.classes(class_id)[..., None, None]
        middle = middle + self.mix[0](middle)
        coarse = self.down[1](middle)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        for skipped, up, mix in zip((middle, fine), self.up, self.mix[1:], strict=True):
            coarse = skipped + F.interpolate(up(coarse), scale_factor=2.0)
            coarse = coarse + mix(coarse)

        by_name = self.points(coarse).float().flatten(2).unflatten(1, (-1, 4))
        own = by_name.gather(1, self.channels_of[class_id].clamp_min(0)[..., None, None].expand(-1, -1, 4, CELLS**2))
        return HeatMaps(own[:, :, 0], grid(CELLS, own) + own[:, :, 1:3].mT * (2 / CELLS), own[:, :, 3])


@torch.no_grad()
def _pixel_windows(images: Tensor, windows: Windows) -> Tensor:
    """[B·R, C + 1, S, S] of each window's colours less their mean, and of whether a pixel is outside the image."""
    side = 4 * CELLS
    images = images / 255 if images.dtype == torch.uint8 else images
    halves = torch.stack([windows.centre.new_full((), images.shape[axis]) for axis in (3, 2)]) / 2
    places = windows.in_pixels(grid(side, halves)) / halves - 1
    last = 1 - 0.5 / halves
    colours = F.grid_sample(images, places.clamp(-last, last), align_corners=False)
    colours = colours - colours.mean(3, keepdim=True)  # [B, C, R, pixels]
    colours = colours / (colours.square().mean((1, 3), keepdim=True).sqrt() + _FLAT)
    across, down = places.abs().unbind(3)
    planes = [*colours.unbind(1), (torch.maximum(across, down) > 1).to(colours.dtype)]
    return torch.stack(planes, dim=3).view(-1, side, side, len(planes)).permute(0, 3, 1, 2)
