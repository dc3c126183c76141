"""Rotated boxes as tensors [..., 5]: an upright box, and the angle by which it is turned clockwise about its centre.

An upright box [..., 4] passes through each change of frame as it is, so that both kinds take one path.
"""

import math

import torch
from torch import Tensor

QUARTER = math.pi / 2
CODE_WIDTH = 7
_LEAST_SIDE = 0.01


def is_rotated(xyxy: Tensor) -> bool:
    return xyxy.shape[-1] > 4


def centres(xyxy: Tensor) -> Tensor:
    return (xyxy[..., :2] + xyxy[..., 2:4]) / 2


def sides(xyxy: Tensor) -> Tensor:
    return xyxy[..., 2:4] - xyxy[..., :2]


def turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Points turned clockwise on the screen, about the origin."""
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def corners(xyxy: Tensor) -> Tensor:
    """The corners [..., 4, 2] of rotated boxes, clockwise from the one that was the top left before the turn."""
    x, y = (sides(xyxy) / 2).unbind(-1)
    offsets = turned(torch.stack([-x, x, x, -x], -1), torch.stack([-y, -y, y, y], -1), xyxy[..., 4:])
    return centres(xyxy)[..., None, :] + torch.stack(offsets, -1)


def around(xyxy: Tensor) -> Tensor:
    """The upright box [..., 4] around each."""
    return torch.cat([(points := corners(xyxy)).amin(-2), points.amax(-2)], -1) if is_rotated(xyxy) else xyxy


def with_quarter_turns(xyxy: Tensor, quarters: Tensor) -> Tensor:
    """The same rectangles, written with an angle that is larger by `quarters` [..., 1] of a turn."""
    own = sides(xyxy)
    return _box(centres(xyxy), torch.where(quarters % 2 == 1, own.flip(-1), own), xyxy[..., 4:] + quarters * QUARTER)


def out_of_frame(xyxy: Tensor, frame: Tensor) -> Tensor:
    """Boxes that were drawn while the box `frame` stood upright, and are now turned with it."""
    return _turned_about(xyxy, centres(frame), frame[..., 4]) if is_rotated(frame) else xyxy


def in_frame(xyxy: Tensor, frame: Tensor) -> Tensor:
    """The reverse of `out_of_frame`. Of the four ways to write a rectangle, it takes the one with the least angle."""
    if not is_rotated(frame):
        return xyxy
    seen = _turned_about(xyxy, centres(frame), -frame[..., 4])
    return with_quarter_turns(seen, -(seen[..., 4:] / QUARTER).round())


def encoded(xyxy: Tensor) -> Tensor:
    """A form [..., 7] that is the same for all four ways to write a rectangle, so it can be regressed and averaged.

    It is the centre, the log of the mean side, the elongation as a vector at twice the angle, and a unit vector at four
    times the angle, which is all that tells a square's.
    """
    if not is_rotated(xyxy):
        return xyxy
    (width, height), angle = sides(xyxy).clamp_min(_LEAST_SIDE).log().chunk(2, -1), xyxy[..., 4:]
    elongation = (width - height) / 2 * _unit(2 * angle)
    return torch.cat([centres(xyxy), (width + height) / 2, elongation, _unit(4 * angle)], -1)


def decoded(code: Tensor) -> Tensor:
    """The reverse of `encoded`, with angles of up to 45° either way. They have no gradient."""
    if not is_rotated(code):
        return code
    x, y, cos, sin = code[..., 3:].detach().chunk(4, -1)
    # The square of the elongation lies at four times the angle too. The longer the box, the more say it has.
    angle = torch.atan2(sin + 2 * x * y, cos + x * x - y * y + 1e-12) / 4
    elongation = (code[..., 3:5] * _unit(2 * angle)).sum(-1, keepdim=True)
    return _box(code[..., :2], (code[..., 2:3] + torch.cat([elongation, -elongation], -1)).exp(), angle)


def _unit(angle: Tensor) -> Tensor:
    return torch.cat([angle.cos(), angle.sin()], -1)


def _box(centre: Tensor, sides: Tensor, angle: Tensor) -> Tensor:
    return torch.cat([centre - sides / 2, centre + sides / 2, angle], -1)


def _turned_about(xyxy: Tensor, pivot: Tensor, angle: Tensor) -> Tensor:
    x, y = (centres(xyxy) - pivot).unbind(-1)
    return _box(pivot + torch.stack(turned(x, y, angle), -1), sides(xyxy), xyxy[..., 4:] + angle[..., None])
