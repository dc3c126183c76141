"""A frozen transformer with 8-bit linear layers, which on a CPU is half again as fast as one in bf16."""

import copy
import platform
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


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


class Coding(NamedTuple):
    """A weight matrix in 8 bits: x @ weight.T is near bytes(x * gain + offset) @ codes.T * scales + bias."""

    gain: Tensor
    offset: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, low: Tensor, high: Tensor, mean: Tensor) -> Self:
        """For inputs whose channels have these ranges and means."""
        middle, reach = (high + low) / 2, ((high - low) / 2).clamp_min(1e-4)
        # A few channels are far larger than the rest. Give the weights half of that spread (as SmoothQuant does).
        spread = (reach / weight.abs().amax(0).clamp_min(1e-6)).sqrt()
        step = spread * (reach / spread).max() / 127
        # Seven bits: AVX2 adds pairs of products in 16 bits, which full bytes would overflow.
        scales = ((weight * step).abs().amax(1) / 63).clamp_min(1e-12)
        codes = (weight * step / scales[:, None]).round()
        # The bias takes up the offsets, and makes the output exact for the mean input.
        bias = weight @ mean - scales * (codes @ ((mean - middle) / step + 128))
        return cls(1 / step, 128 - middle / step, codes.to(torch.int8), scales, bias)


class Int8Linear(nn.Module):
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
        gain, offset, codes, scales, bias = Coding.of(self.linear.weight, rows.amin(0), rows.amax(0), rows.mean(0))
        self._gain, self._offset = gain, offset + 0.5  # the half rounds, as the cast truncates
        bias = bias if self.linear.bias is None else bias + self.linear.bias
        zeros = torch.zeros(len(codes), dtype=torch.long)
        self._weights = torch.ops.onednn.qlinear_prepack(codes, None), scales, zeros, bias
