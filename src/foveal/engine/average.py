"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


class Average:
    """Follows `live` tensors. With a decay of 0 it holds nothing, and the live weights stand for it."""

    def __init__(self, live: list[Tensor], decay: float) -> None:
        self._live = [tensor.detach() for tensor in live if decay and tensor.is_floating_point()]
        self._decay = decay
        self.tensors = [tensor.clone() for tensor in self._live]

    def update(self, steps_taken: int) -> None:
        if self._live:
            # A short memory at first, or the initial weights would linger for thousands of steps.
            decay = min(self._decay, (1 + steps_taken) / (10 + steps_taken))
            torch._foreach_lerp_(self.tensors, self._live, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights, and a change to them is a change to the average."""
        originals = [tensor.clone() for tensor in self._live]
        copy_into(self._live, self.tensors)
        try:
            yield
        finally:
            copy_into(self.tensors, self._live)
            copy_into(self._live, originals)


def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
