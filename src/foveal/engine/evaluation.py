"""Exact evaluation: every sample is counted once, for any batch size and any number of processes."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from foveal.base.files import plain
from foveal.engine.estimate import Metrics, Validation, parts_of, runs_of
from foveal.engine.hardware import Hardware, with_fewer_on_oom
from foveal.engine.loading import Loader, Part, length
from foveal.engine.seeds import Stream, seed_all
from foveal.engine.task import Counts, Scorer
from foveal.engine.world import World, failing_together
from foveal.report.reporter import Reporter

_WITHOUT_COPIES = "_without_copies"
"""The suffix of the counts and scores of the samples for which a data set's `is_leaked(index)` is false."""


@dataclass
class Evaluator:
    """Runs in fp32 whatever training ran in, so that its scores are those of the saved model's predictions."""

    task: Scorer
    model: Any
    """What the task's `count` takes: a module, or a predictor."""
    hardware: Hardware
    world: World
    reporter: Reporter
    batch_size: int
    _has_warned: bool = False

    def counts(self, dataset: Dataset[Any], limit: int | None = None) -> Counts:
        """The counts of `dataset`, or of `limit` evenly spaced samples of it."""
        indices = spread(length(dataset), limit)
        return self._counts_of_runs(dataset, indices, [slice(0, len(indices))])[0]

    def validate(self, dataset: Dataset[Any], limit: int | None = None) -> tuple[Counts, Metrics, Validation | None]:
        """The counts, their metrics, and the metrics by part, which are None if no part can be left out."""
        indices = spread(length(dataset), limit)
        tallies = self._counts_of_runs(dataset, indices, runs_of(len(indices)))
        counts = add_counts(tallies)
        metrics = self.metrics(counts)
        parts = parts_of(len(tallies))
        rests = ([each for run, each in enumerate(tallies) if run not in part] for part in parts)
        without = [self._metrics_if_any(add_counts(rest)) for rest in rests if rest]
        if not any(without):
            return counts, metrics, None
        sizes = [sum(tallies[run]["samples"] for run in part) for part in parts]
        return counts, metrics, Validation.of(metrics, without, sizes, self.task.metric, self.task.lower_is_better)

    def metrics(self, counts: Counts) -> Metrics:
        """The task's scores. If some samples were leaked, also its main score on the others."""
        whole = {name: value for name, value in counts.items() if not name.endswith(_WITHOUT_COPIES)}
        metrics = {**self.task.score(whole), "samples": counts["samples"]}
        if clean := {name.removesuffix(_WITHOUT_COPIES): counts[name] for name in counts if name not in whole}:
            metrics[self.task.metric + _WITHOUT_COPIES] = self.task.score(clean)[self.task.metric]
            metrics["samples" + _WITHOUT_COPIES] = clean["samples"]
        return plain(metrics)

    def _metrics_if_any(self, counts: Counts) -> Metrics:
        """A score may be undefined on a part of val, as a recall is once its class's only sample is left out."""
        try:
            return self.metrics(counts)
        except (ArithmeticError, LookupError, ValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                self.reporter.warn(
                    f"{self.task.name}.score() fails when a part of val is left out ({error!r}), so the reported "
                    "scores may flatter and their intervals be too narrow. Return None for what is undefined."
                )
            return {}

    def expected_seconds(self, dataset: Dataset[Any], limit: int | None) -> float:
        """How long `counts` will take, from the time of a few samples."""
        samples = len(spread(length(dataset), limit))
        trial = spread(length(dataset), min(self.batch_size, max(1, samples // 16)))
        alone = dataclasses.replace(self, hardware=dataclasses.replace(self.hardware, workers=0))  # they start slowly

        def seconds_each(indices: list[int]) -> float:
            start = time.monotonic()
            alone._count(dataset, [indices])
            return (time.monotonic() - start) / len(indices)

        # The first call also sets kernels up. If it is the quicker even so, something stalled the second.
        each = min(seconds_each(trial[:1]), seconds_each(trial))
        return self.world.agree(each * samples / self.world.size)

    def _counts_of_runs(self, dataset: Dataset[Any], indices: list[int], runs: list[slice]) -> list[Counts]:
        share = self.world.share(len(indices))
        own = [indices[max(run.start, share.start) : min(run.stop, share.stop)] for run in runs]
        leaked = set(filter(dataset.is_leaked, indices)) if hasattr(dataset, "is_leaked") else set()
        with failing_together(self.world):
            tallies = self._count_apart(dataset, own, leaked) if leaked else self._count(dataset, own)
        return [add_counts(each) for each in zip(*self.world.gather(tallies), strict=True)]

    def _count_apart(self, dataset: Dataset[Any], runs: list[list[int]], leaked: set[int]) -> list[Counts]:
        """The counts of each run, and beside them those of its samples that are not `leaked`."""
        halves = [[at for at in run if (at in leaked) == is_leaked] for run in runs for is_leaked in (False, True)]
        tallies = self._count(dataset, halves)
        return [
            add_counts([clean, copies]) | {name + _WITHOUT_COPIES: value for name, value in clean.items()}
            for clean, copies in zip(tallies[::2], tallies[1::2], strict=True)
        ]

    def _count(self, dataset: Dataset[Any], runs: list[list[int]]) -> list[Counts]:
        if isinstance(self.model, nn.Module):
            self.model.eval()
        batch_size = min(self.batch_size, getattr(dataset, "largest_batch", self.batch_size))
        return with_fewer_on_oom(functools.partial(self._count_in_batches, dataset, runs), batch_size)

    @torch.no_grad()
    def _count_in_batches(self, dataset: Dataset[Any], runs: list[list[int]], batch_size: int) -> list[Counts]:
        """The counts of each run of indices."""
        parts = Loader(dataset, self.task.collate).in_runs(runs, batch_size, self.hardware)
        with closing(parts), self.reporter.activity("validating", sum(map(len, runs))) as advance:

            def tally(part: Part) -> Counts:
                seed_all(Stream.VALIDATION, self.hardware.device)
                counts = self.task.count(self.model, self.hardware.place(part.batch), part.samples)
                advance(part.samples)
                return add_counts([counts, {"samples": part.samples}])

            return [add_counts(map(tally, itertools.islice(parts, math.ceil(len(run) / batch_size)))) for run in runs]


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
