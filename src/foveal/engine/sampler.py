"""Which samples each step sees: a pure function of the seed and the step."""

import functools
from dataclasses import dataclass

import torch

from foveal.engine.seeds import Stream, derive


@dataclass(frozen=True)
class Sampler:
    """Every epoch visits each sample once, in a fresh order."""

    samples: int
    batch_size: int
    seed: int

    @functools.cached_property
    def _edges(self) -> list[int]:
        edges = [*range(0, self.samples, self.batch_size), self.samples]
        if len(edges) > 2 and (edges[-1] - edges[-2] < self.batch_size / 2 or edges[-1] - edges[-2] == 1):
            # A tiny last batch gives a wild gradient, and one sample breaks batch norm: even out the last two.
            together = edges[-1] - edges[-3]
            if together >= 4:
                edges[-2] = edges[-3] + (together + 1) // 2
            elif self.batch_size > 1:
                del edges[-2]
        return edges

    @property
    def steps_per_epoch(self) -> int:
        return len(self._edges) - 1

    def size_of(self, step: int) -> int:
        position = step % self.steps_per_epoch
        return self._edges[position + 1] - self._edges[position]

    def batch(self, step: int) -> tuple[int, list[int]]:
        """The epoch of a step, and the indices of its global batch."""
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _order(self.samples, derive(self.seed, Stream.ORDER, epoch))
        return epoch, order[self._edges[position] : self._edges[position + 1]]


@functools.lru_cache(maxsize=2)
def _order(samples: int, seed: int) -> list[int]:
    return torch.randperm(samples, generator=torch.Generator().manual_seed(seed)).tolist()
