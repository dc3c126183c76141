"""What the engine offers a task while it prepares: the clock, the hardware, the log, and a safe cache."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from foveal.base.errors import Findings, counted
from foveal.base.process import Clock, return_freed_memory
from foveal.datasets.splits import ImageDescriptor
from foveal.engine.checkpoints import Damaged, read_sealed, write_sealed
from foveal.engine.config import TrainConfig
from foveal.engine.evaluation import spread
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware, with_fewer_on_oom
from foveal.engine.loading import Collate, Loader, length
from foveal.engine.profile import section
from foveal.engine.world import World
from foveal.report.reporter import Reporter

T = TypeVar("T")
_BATCHES_IN_A_CHUNK = 4
"""A chunk of `precompute` is what a kill loses. Workers start anew for each, so with them it is longer."""
_CHUNKS_BETWEEN_TRIMS = 16
_TIMINGS = 4
"""The first call sets kernels up, and any other may be stalled, so the quickest of a few counts."""


@dataclass(frozen=True)
class Runtime:
    """Where and when a command runs. None of it is part of the run's state."""

    hardware: Hardware
    world: World
    clock: Clock
    reporter: Reporter
    folder: RunFolder

    def now(self) -> float:
        """The seconds spent, by the main process's clock."""
        return self.world.agree(self.clock.elapsed)


@dataclass
class Context:
    config: TrainConfig
    settled: bool
    """Whether an earlier command made this run's choices, and `config` holds them."""
    resuming: bool
    """Whether the weights will come from a checkpoint, so there is no need to load pretrained ones."""
    runtime: Runtime
    safe_point: Callable[[], None] = lambda: None
    trained_on: Sequence[ImageDescriptor] = ()
    """The images that the weights have seen or will see. A task sets it, and the run keeps their thumbnails."""
    is_cut_short: bool = False
    """Whether the budget has left a part of the training data out."""

    @property
    def hardware(self) -> Hardware:
        return self.runtime.hardware

    def note(self, message: str) -> None:
        self.runtime.reporter.note(message)

    def warn(self, message: str) -> None:
        self.runtime.reporter.warn(message)

    def accept(self, findings: Findings) -> None:
        """Pass on what a check of the data found, and stop if it found an error."""
        self.runtime.reporter.tell(findings)

    def note_validation(self, used: int, total: int, noun: str) -> None:
        """Say so if validation uses only some of the `total` that there are."""
        if used < total:
            self.note(f"Validating on a fixed {used:,} of {counted(total, noun)}; foveal eval uses all.")

    def warn_of_short_budget(self, used: int, total: int, noun: str) -> None:
        if used < total:
            self.is_cut_short = True
            self.warn(f"The budget is too short for one pass over the data: using {used:,} of {counted(total, noun)}.")

    def seconds_left(self) -> float | None:
        """What remains of `--minutes`. None under any other budget, where the clock must steer nothing."""
        if self.config.minutes is None:
            return None
        return self.config.minutes * 60 - self.runtime.now()

    def agreed(self, measurement: T) -> T:
        """The main process's value, on all processes. Pass through it whatever depends on the clock."""
        return self.runtime.world.agree(measurement)

    def seconds_per_sample(self, work: Callable[[], object], samples: int) -> float:
        """Time `work` on `samples` samples, once it is warm, as all processes together would do it."""
        times = []
        for _ in range(_TIMINGS):
            start = time.monotonic()
            work()
            self.hardware.wait()
            times.append(time.monotonic() - start)
        return self.agreed(min(times) / samples / self.runtime.world.size)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time in this block, such as a first download, does not count against the budget."""
        start = time.monotonic()
        with section("fetching weights"):
            yield
        self.runtime.clock.add(start - time.monotonic())

    def keep(self, name: str, state: Callable[[], dict[str, Any]]) -> None:
        """Store a file of the task's own in the run folder, unless it is there. `read_sealed` reads it."""
        path = self.runtime.folder.path / name
        self.runtime.world.on_main(lambda: None if path.exists() else write_sealed(path, state()))

    def batches(self, dataset: Dataset[Any], samples: int, batch_size: int, collate: Collate) -> Iterator[Any]:
        """A fixed sample of `dataset`, on the device."""
        indices = spread(length(dataset), samples)
        with contextlib.closing(Loader(dataset, collate).in_order(indices, batch_size, self.hardware)) as parts:
            yield from (self.hardware.place(part.batch) for part in parts)

    @section("frozen features")
    def precompute(
        self,
        name: str,
        dataset: Dataset[Any],
        function: Callable[[Any], Tensor],
        batch_size: int,
        seconds: float | None = None,
    ) -> list[Tensor]:
        """Apply `function` to every batch once for the whole run, and return its row for each sample.

        Processes share the work, and a resumed run finds it in the run's cache. After `seconds` it
        returns the rows that it has: always the first ones, and the same ones when called again.
        """
        total = length(dataset)
        loader = Loader(dataset, default_collate)
        start = self.runtime.clock.elapsed
        rows: list[Tensor] = []
        is_last = False
        chunk_size = batch_size * _BATCHES_IN_A_CHUNK * self.runtime.world.size * max(1, 4 * self.hardware.workers)
        with self.runtime.reporter.activity(name, total, forecast=seconds is None) as advance:
            while not is_last:
                path = self.runtime.folder.cache / f"{name.replace(' ', '-')}-{len(rows):09d}"
                chunk = self.runtime.world.on_main(self._read_chunk, path)
                if chunk is None:
                    indices = range(len(rows), min(total, len(rows) + chunk_size))
                    outputs = self._compute(loader, indices, function, batch_size)
                    is_late = seconds is not None and self.agreed(self.runtime.clock.elapsed - start > seconds)
                    chunk = {"rows": outputs, "is_last": is_late or indices.stop == total}
                    self.runtime.world.on_main(write_sealed, path, chunk)
                    self.safe_point()
                rows += chunk["rows"]
                is_last = chunk["is_last"]
                advance(len(chunk["rows"]))
                # Small rows that stay, among a backbone's large maps, leave holes: a gigabyte for 30,000 images.
                if is_last or len(rows) // chunk_size % _CHUNKS_BETWEEN_TRIMS == 0:
                    return_freed_memory()
        return rows

    def _read_chunk(self, path: Path) -> dict[str, Any] | None:
        try:
            return read_sealed(path) if path.exists() else None
        except Damaged as damage:
            self.warn(f"{damage} Computing it again.")
            return None

    @torch.no_grad()
    def _compute(
        self, loader: Loader, indices: range, function: Callable[[Any], Tensor], batch_size: int
    ) -> list[Tensor]:
        own = indices[self.runtime.world.share(len(indices), batch_size)]

        def apply(size: int) -> list[Tensor]:
            with contextlib.closing(loader.in_order(own, size, self.hardware)) as parts:
                return [function(self.hardware.place(part.batch)).cpu() for part in parts]

        by_process = self.runtime.world.gather(with_fewer_on_oom(apply, batch_size))
        return [row for outputs in by_process for output in outputs for row in output]
