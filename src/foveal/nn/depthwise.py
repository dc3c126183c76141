"""Depthwise convolutions that train quickly on a CPU.

In bf16, oneDNN has fast gradients only for the input at stride 1, and for kernels of up to 3×3. The others take 40
times as long, which is half of a MobileNet's step. So they are put together from those two.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FAST_SIDE = 3


def speed_up(model: nn.Module) -> None:
    """Give the model's slow depthwise layers fast gradients. Their weights and outputs stay as they are."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and 1 < layer.groups == layer.in_channels == layer.out_channels:
            side, stride = layer.kernel_size[0], layer.stride[0]
            usual = (side, side), (stride, stride), (side // 2, side // 2), (1, 1), "zeros"
            is_usual = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode) == usual
            if is_usual and (side > _FAST_SIDE or stride > 1):
                layer.__class__ = _Depthwise


class _Depthwise(nn.Conv2d):
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (inputs.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(inputs)
        dtype = torch.get_autocast_dtype("cpu")
        outputs = _Convolution.apply(inputs.to(dtype), self.weight.to(dtype), self.stride[0])
        return outputs if self.bias is None else outputs + self.bias.to(dtype)[:, None, None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, stride: int) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.stride = stride
        return F.conv2d(inputs, weight, None, stride, weight.shape[2] // 2, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        arguments = gradient.contiguous(memory_format=torch.channels_last), inputs, weight, context.stride
        of_inputs, of_weight, _ = context.needs_input_grad
        return _of_inputs(*arguments) if of_inputs else None, _of_weight(*arguments) if of_weight else None, None


def _of_inputs(gradient: Tensor, inputs: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A stride only skips outputs, and those have a gradient of zero."""
    padding = weight.shape[2] // 2
    if stride > 1:
        shape = *inputs.shape[:2], *(side + 2 * padding - weight.shape[2] + 1 for side in inputs.shape[2:])
        spread = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last).zero_()
        spread[..., ::stride, ::stride] = gradient
        gradient = spread
    return _gradients(gradient, inputs, weight, 1, padding, wanted=0)


def _of_weight(gradient: Tensor, inputs: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Each 3×3 part of a kernel is a kernel of its own, on inputs that are shifted."""
    side = weight.shape[2]
    if side <= _FAST_SIDE:
        return _gradients(gradient, inputs, weight, stride, side // 2, wanted=1)
    padded = F.pad(inputs, (side // 2,) * 4)
    height, width = ((count - 1) * stride + _FAST_SIDE for count in gradient.shape[2:])
    result = torch.empty_like(weight)
    for top, left in itertools.product({*range(0, side - _FAST_SIDE, _FAST_SIDE), side - _FAST_SIDE}, repeat=2):
        shifted = padded[..., top : top + height, left : left + width].contiguous(memory_format=torch.channels_last)
        part = result[..., top : top + _FAST_SIDE, left : left + _FAST_SIDE]
        part.copy_(_gradients(gradient, shifted, part, stride, 0, wanted=1))
    return result


def _gradients(gradient: Tensor, inputs: Tensor, weight: Tensor, stride: int, padding: int, wanted: int) -> Tensor:
    """PyTorch's own gradient: of the inputs if `wanted` is 0, and of the weight if it is 1."""
    geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], len(weight)
    mask = [at == wanted for at in range(3)]
    return torch.ops.aten.convolution_backward(gradient, inputs, weight, None, *geometry, mask)[wanted]
