"""How far boxes overlap, be they upright [..., 4] or rotated [..., 5], as tensors that broadcast and have gradients."""

import torch
from torch import Tensor

from foveal.recipe.boxes.rotation import centres, is_rotated, sides, turned

_LEAST_RUN = 1e-4
"""An edge that runs fewer pixels along an axis is square to it."""


def area(xyxy: Tensor) -> Tensor:
    width, height = sides(xyxy).clamp_min(0).unbind(-1)
    return width * height


def intersection(one: Tensor, other: Tensor) -> Tensor:
    if is_rotated(one):
        return _rotated_intersection(one, other)
    return area(
        torch.cat([torch.maximum(one[..., :2], other[..., :2]), torch.minimum(one[..., 2:], other[..., 2:])], -1)
    )


def iou(one: Tensor, other: Tensor) -> Tensor:
    shared = intersection(one, other)
    return shared / (area(one) + area(other) - shared + 1e-6)


def distance_iou(one: Tensor, other: Tensor) -> Tensor:
    """The IoU, less the squared distance of the centres over that of the corners of the box around both."""
    around = torch.maximum(one[..., 2:4], other[..., 2:4]) - torch.minimum(one[..., :2], other[..., :2])
    apart = (one[..., :2] + one[..., 2:4] - other[..., :2] - other[..., 2:4]) / 2
    return iou(one, other) - apart.square().sum(-1) / (around.square().sum(-1) + 1e-6)


def _rotated_intersection(one: Tensor, other: Tensor) -> Tensor:
    """It is exact, and needs no list of crossings.

    In the frame in which `other` is upright, every point on the outline of `one` is clamped into it. That outline
    encloses just what both share, and its area is the integral of y dx around it.
    """
    width, height = (sides(one).clamp_min(0) / 2).unbind(-1)
    reach_x, reach_y = (sides(other).clamp_min(0) / 2).unbind(-1)
    apart = centres(one) - centres(other)
    middle_x, middle_y = turned(apart[..., 0], apart[..., 1], -other[..., 4])
    signed = torch.stack([-width, width, width, -width]), torch.stack([-height, -height, height, height])
    x, y = turned(*signed, one[..., 4] - other[..., 4])
    x, y = x + middle_x, y + middle_y
    next_x, next_y = (torch.cat([each[1:], each[:1]]) for each in (x, y))

    # Only the part of an edge between the left and the right of `other` counts. Along it, y is clamped at either end.
    first_x, last_x = (each.clamp(-reach_x, reach_x) for each in (x, next_x))
    start, end = (y + (next_y - y) * _share(each - x, next_x - x) for each in (first_x, last_x))
    first_y, last_y = (each.clamp(-reach_y, reach_y) for each in (start, end))
    mean_y = last_y + (first_y - last_y) * _share((first_y + last_y) / 2 - start, end - start)
    return ((first_x - last_x) * mean_y).sum(0).clamp_min(0)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return (part / torch.where(whole.abs() < _LEAST_RUN, _LEAST_RUN, whole)).clamp(0, 1)
