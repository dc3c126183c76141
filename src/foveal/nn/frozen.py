"""A frozen backbone, as fast as the hardware runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.nn import int8
from foveal.nn.dinov2 import Dinov2


@torch.no_grad()
def quickened(
    backbone: Any, read: Callable[[Any, Tensor], Tensor], precision: str, calibration: Tensor
) -> Callable[[Tensor], Tensor]:
    """`read(backbone, images)` in `precision`, or on a CPU in 8 bits, which is close enough to train on."""
    device = calibration.device.type
    if isinstance(backbone, Dinov2) and device == "cpu" and int8.is_available():
        backbone, precision = int8.quantised(backbone), "fp32"
        read(backbone, calibration)

    def features(images: Tensor) -> Tensor:
        with torch.autocast(device, torch.float16 if precision == "fp16" else torch.bfloat16, precision != "fp32"):
            return read(backbone, images).float()

    return features
