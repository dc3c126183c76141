"""Exact evaluation: every sample is counted once, for any batch size and any number of processes."""

import dataclasses
import functools
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from foveal.engine.hardware import Hardware, with_fewer_on_oom
from foveal.engine.loading import Loader, length
from foveal.engine.seeds import Stream, seed_all
from foveal.engine.task import Counts, Task
from foveal.engine.world import World
from foveal.report.reporter import Reporter


@dataclass
class Evaluator:
    """Runs in fp32 whatever training ran in, so that its scores are those of the saved model's predictions."""

    task: Task
    model: nn.Module
    hardware: Hardware
    world: World
    reporter: Reporter
    batch_size: int

    def counts(self, dataset: Dataset[Any], limit: int | None = None) -> Counts:
        """The counts of `dataset`, or of `limit` evenly spaced samples of it."""
        indices = spread(length(dataset), limit)
        own = indices[self.world.share(len(indices))]
        return add_counts(self.world.gather(self._count(dataset, own)))

    def expected_seconds(self, dataset: Dataset[Any], limit: int | None) -> float:
        """How long `counts` will take, from the time of a few samples."""
        samples = len(spread(length(dataset), limit))
        trial = spread(length(dataset), min(self.batch_size, max(1, samples // 16)))
        alone = dataclasses.replace(self, hardware=dataclasses.replace(self.hardware, workers=0))  # they start slowly

        def seconds_each(indices: list[int]) -> float:
            start = time.monotonic()
            alone._count(dataset, indices)
            return (time.monotonic() - start) / len(indices)

        # The first call also sets kernels up. If it is the quicker even so, something stalled the second.
        each = min(seconds_each(trial[:1]), seconds_each(trial))
        return self.world.agree(each * samples / self.world.size)

    def _count(self, dataset: Dataset[Any], indices: list[int]) -> Counts:
        self.model.eval()
        batch_size = min(self.batch_size, getattr(dataset, "largest_batch", self.batch_size))
        return with_fewer_on_oom(functools.partial(self._count_in_batches, dataset, indices), batch_size)

    @torch.no_grad()
    def _count_in_batches(self, dataset: Dataset[Any], indices: list[int], batch_size: int) -> Counts:
        total: Counts = {}
        parts = Loader(dataset, self.task.collate).in_order(indices, batch_size, self.hardware)
        with closing(parts), self.reporter.activity("validating", len(indices)) as advance:
            for batch, samples in parts:
                seed_all(Stream.VALIDATION, self.hardware.device)
                counts = self.task.count(self.model, self.hardware.place(batch), samples)
                total = add_counts([total, counts, {"samples": samples}])
                advance(samples)
        return total


def spread(count: int, limit: int | None) -> list[int]:
    """At most `limit` evenly spaced indices below `count`."""
    taken = min(count, limit or count)
    return [position * count // taken for position in range(taken)]


def add_counts(tallies: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for tally in tallies:
        for name, value in tally.items():
            if isinstance(value, Tensor):
                value = value.cpu().double() if value.is_floating_point() else value.cpu()
            total[name] = total[name] + value if name in total else value
    return total
