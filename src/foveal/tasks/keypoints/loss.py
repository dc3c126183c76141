"""The loss of the keypoints. No shape depends on a value on the device, so no GPU is waited for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.labels.labels import VISIBLE
from foveal.recipe.boxes.data import IGNORED, BoxCrop
from foveal.tasks.keypoints.network import CELLS, Marker, Windows, log_bell

_WINDOWS = 4
"""The number of windows that each crop gives."""
_JITTER = 0.07
"""The deviation by which a box's edge is moved, as a share of its side. The detector's are about this far off."""
_SPREAD = 0.8
"""The deviation of a target, in cells."""
_NEAR = 1.0
"""A point that is marked this many cells off is to score 1/√e."""


def keypoint_losses(marker: Marker, batch: BoxCrop, features: Tensor, degrees: float) -> dict[str, Tensor]:
    """Only labelled points teach a place, hidden ones too. Only visible ones are to score."""
    is_marked = (batch.class_id != IGNORED) & (batch.points[..., 2] > 0).any(2)
    crops, objects = _drawn(is_marked)
    windows = _varied(batch.xyxy[crops[:, None], objects], degrees)
    class_id, points = batch.class_id[crops[:, None], objects], batch.points[crops[:, None], objects]
    maps = marker(batch.image[crops], features[crops], windows, class_id.clamp_min(0))

    places, visibility = windows.places_of(points[..., :2]).flatten(0, 1), points[..., 2].flatten(0, 1)
    counts = is_marked[crops[:, None], objects].flatten()[:, None].expand_as(visibility)
    is_known = counts & (visibility > 0) & (places.abs() < 1).all(2)
    targets = log_bell(places, _SPREAD).softmax(2)
    surprise = -(targets * maps.logits.log_softmax(2)).sum(2) - torch.special.entr(targets).sum(2)
    misses = (targets * (maps.places - places[:, :, None]).abs().sum(3)).sum(2) * (CELLS / 2)

    marked, logits = maps.peaks()
    closeness = torch.exp(-((marked.detach() - places) * (CELLS / 2 / _NEAR)).square().sum(2) / 2)
    errors = F.binary_cross_entropy_with_logits(logits, closeness * (visibility == VISIBLE), reduction="none")
    counts = counts & (marker.channels_of[class_id.flatten()] >= 0)
    return {
        "heat_maps": _mean(surprise, is_known),
        "points": _mean(misses, is_known),
        "point_scores": _mean(errors, counts),
    }


def _drawn(is_marked: Tensor) -> tuple[Tensor, Tensor]:
    """Crops [B], and objects [B, R] of each that are marked [B, G]. A crop that has none gives way to another."""
    own = torch.arange(len(is_marked), device=is_marked.device)
    has_any = is_marked.any(1)
    crops = torch.where(has_any, own, (torch.rand(len(own), len(own), device=own.device) + has_any).argmax(1))
    draws = torch.rand(len(own), _WINDOWS, is_marked.shape[1], device=own.device)
    return crops, (draws + is_marked[crops, None]).argmax(2)


def _varied(xyxy: Tensor, degrees: float) -> Windows:
    """Windows around boxes [B, R, 4] as a detector might give them, turned by up to `degrees` either way."""
    sides = (xyxy[..., 2:] - xyxy[..., :2]).repeat(1, 1, 2)
    windows = Windows.around(xyxy + _JITTER * sides * torch.randn_like(xyxy))
    return windows.turned(torch.empty_like(xyxy[..., 0]).uniform_(-1, 1) * math.radians(degrees))


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return (values * counts).sum() / counts.sum().clamp_min(1)
