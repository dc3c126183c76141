"""A frozen transformer with 8-bit linear layers, for an x86 CPU.

PyTorch's own dynamic quantiser costs DINOv2 over a point of accuracy, which `benchmarks/int8.py` measures.
"""

import copy
import platform
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_LARGEST_WEIGHT = 63  # seven bits: AVX2 adds pairs of products in 16 bits, which full bytes would overflow


def is_available() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


def quantised(model: M) -> M:
    """A copy whose linear layers calibrate on the first batch that they see, and are 8-bit after it."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))
    return model


class Int8Linear(nn.Module):
    """Computes `bytes(x * gain + offset) @ codes.T * scales + bias`, which is near what its linear layer gives."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self._weights: tuple[Tensor, ...] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if not self._weights:
            self._calibrate(rows)
            return self.linear(inputs)
        codes = torch.addcmul(self._offset, rows, self._gain).clamp_(0, 255).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(codes, 1.0, 0, *self._weights, 1.0, 0, rows.dtype, "none", [], "")
        return outputs.view(*inputs.shape[:-1], -1)

    def _calibrate(self, rows: Tensor) -> None:
        weight = self.linear.weight
        low, high = rows.aminmax(dim=0)
        middle = (high + low) / 2
        reach = ((high - low) / 2).clamp_min(1e-4)
        # A few channels are far larger than the rest. Give the weights half of that spread (as SmoothQuant does).
        spread = (reach / weight.abs().amax(0).clamp_min(1e-6)).sqrt()
        step = spread * (reach / spread).max() / 127
        self._gain = 1 / step
        self._offset = 128 - middle / step + 0.5  # the half rounds, as the cast truncates
        scales = ((weight * step).abs().amax(1) / _LARGEST_WEIGHT).clamp_min(1e-12)
        codes = (weight * step / scales[:, None]).round()
        # The bias takes up the offsets, and makes the output exact for the mean input.
        mean = rows.mean(0)
        bias = weight @ mean - scales * (codes @ ((mean - middle) / step + 128))
        bias = bias if self.linear.bias is None else bias + self.linear.bias
        zeros = torch.zeros(len(codes), dtype=torch.long)
        self._weights = torch.ops.onednn.qlinear_prepack(codes.to(torch.int8), None), scales, zeros, bias
