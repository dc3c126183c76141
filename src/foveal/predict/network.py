"""All that a predictor knows of a network, be it PyTorch's or an ONNX file's."""

from typing import Protocol

import numpy as np


class Network(Protocol):
    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The outputs for one batch, as float32. Images are bytes [B, 3, H, W], and other inputs are float32."""
