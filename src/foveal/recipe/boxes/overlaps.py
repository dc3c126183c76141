"""How far boxes [..., 4] overlap, as tensors that broadcast and have gradients."""

import torch
from torch import Tensor


def area(xyxy: Tensor) -> Tensor:
    width, height = (xyxy[..., 2:] - xyxy[..., :2]).clamp_min(0).unbind(-1)
    return width * height


def intersection(one: Tensor, other: Tensor) -> Tensor:
    return area(
        torch.cat([torch.maximum(one[..., :2], other[..., :2]), torch.minimum(one[..., 2:], other[..., 2:])], -1)
    )


def iou(one: Tensor, other: Tensor) -> Tensor:
    shared = intersection(one, other)
    return shared / (area(one) + area(other) - shared + 1e-6)


def distance_iou(one: Tensor, other: Tensor) -> Tensor:
    """The IoU, less the squared distance of the centres over that of the corners of the box around both."""
    around = torch.maximum(one[..., 2:], other[..., 2:]) - torch.minimum(one[..., :2], other[..., :2])
    apart = (one[..., :2] + one[..., 2:] - other[..., :2] - other[..., 2:]) / 2
    return iou(one, other) - apart.square().sum(-1) / (around.square().sum(-1) + 1e-6)
