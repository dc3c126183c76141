"""A frozen transformer with 8-bit linear layers, which is half again as fast on a CPU without bf16."""

import copy
import platform
from typing import TypeVar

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


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self._packed: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if self._packed is None:
            self._calibrate(rows)
            return self.linear(inputs)
        codes = torch.addcmul(self._offset, rows, self._gain).clamp_(0, 255).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            codes,
            1.0,
            0,
            self._packed,
            self._scales,
            self._zeros,
            self._bias,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return outputs.view(*inputs.shape[:-1], -1)

    def _calibrate(self, rows: Tensor) -> None:
        weight, low, high, mean = self.linear.weight, rows.amin(0), rows.amax(0), rows.mean(0)
        middle, reach = (high + low) / 2, ((high - low) / 2).clamp_min(1e-4)
        # A few channels are far larger than the rest. Give the weights half of that spread (as SmoothQuant does).
        spread = (reach / weight.abs().amax(0).clamp_min(1e-6)).sqrt()
        step = spread * (reach / spread).max() / 127
        self._gain, self._offset = 1 / step, 128.5 - middle / step  # the half rounds, as the cast truncates
        # Seven bits: AVX2 adds pairs of products in 16 bits, which full bytes would overflow.
        self._scales = ((weight * step).abs().amax(1) / 63).clamp_min(1e-12)
        codes = (weight * step / self._scales[:, None]).round()
        # The bias takes up the offsets, and makes the output exact for the mean input.
        self._bias = self.linear(mean) - self._scales * (codes @ ((mean - middle) / step + 128))
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._packed = torch.ops.onednn.qlinear_prepack(codes.to(torch.int8), None)
