"""A PyTorch module as a predictor's network."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_CUDNN_SETTINGS = threading.RLock()


@dataclass(frozen=True)
class TorchNetwork:
    """Calls the module's `infer` on the module's device, from arrays to arrays."""

    module: Any

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.zeros(0)).device

    @torch.no_grad()
    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        device = self.device
        with _without_tf32() if device.type == "cuda" else contextlib.nullcontext():
            outputs = self.module.infer(*(torch.from_numpy(each).to(device) for each in inputs))
        return tuple(each.cpu().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs]))


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Make cuDNN give the results that a CPU gives. Its settings are the whole process's, so threads take turns."""
    cudnn: Any = torch.backends.cudnn
    with _CUDNN_SETTINGS:
        before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
