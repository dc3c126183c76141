"""How layers start when nothing pretrained is loaded into them."""

import functools
from collections.abc import Callable

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

_SCHEMES: dict[str, Callable[[Tensor], object]] = {
    "normal": functools.partial(nn.init.normal_, std=0.02),
    "xavier": nn.init.xavier_uniform_,
    "kaiming": functools.partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "orthogonal": nn.init.orthogonal_,
}


def keep_weights(module: nn.Module) -> None:
    """Mark a pretrained module, which `initialise` then leaves alone."""
    module.__dict__["_keeps_weights"] = True


def start_blocks_as_identities(model: nn.Module) -> None:
    """Zero the last norm of each of timm's residual blocks, so that a deep network starts as a shallow one."""
    for block in model.modules():
        if isinstance(block, BasicBlock | Bottleneck):
            block.zero_init_last()


def initialise(module: nn.Module, scheme: str) -> None:
    """Draw the weights of convolutional, linear, LSTM and GRU layers afresh, and zero their biases."""
    if getattr(module, "_keeps_weights", False):
        return
    if isinstance(module, nn.modules.conv._ConvNd | nn.Linear | nn.RNNBase | nn.RNNCellBase):
        is_lstm, is_gru = isinstance(module, nn.LSTM | nn.LSTMCell), isinstance(module, nn.GRU | nn.GRUCell)
        for name, parameter in module.named_parameters(recurse=False):
            # A recurrent layer stacks its gates' matrices, and each is a layer of its own.
            gates = 1 if "_hr_" in name else 4 if is_lstm else 3 if is_gru else 1
            for block in parameter.detach().chunk(gates):
                if name.startswith("bias"):
                    block.zero_()
                else:
                    block.copy_(_drawn(block, scheme))
    for child in module.children():
        initialise(child, scheme)


def _drawn(like: Tensor, scheme: str) -> Tensor:
    fresh = like.new_empty(like.shape)  # contiguous, as the orthogonal scheme needs
    _SCHEMES[scheme](fresh)
    return fresh
