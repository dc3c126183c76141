"""A PyTorch module as a predictor's network."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class TorchNetwork:
    """Calls the module's `infer` on the module's device, from arrays to arrays."""

    module: Any

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.zeros(0)).device

    @torch.no_grad()
    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs = self.module.infer(*(torch.from_numpy(each).to(self.device) for each in inputs))
        return tuple(each.cpu().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs]))
