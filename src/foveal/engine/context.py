"""What the engine offers a task while it prepares: the clock, the hardware, a voice, and a safe cache."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from foveal.base.errors import counted
from foveal.datasets.findings import Findings
from foveal.datasets.history import ImageDescriptor
from foveal.engine.checkpoints import Damaged, read_sealed, write_sealed
from foveal.engine.config import TrainConfig
from foveal.engine.evaluation import spread
from foveal.engine.hardware import Hardware, return_freed_memory, with_fewer_on_oom
from foveal.engine.loading import Loader, Part, length
from foveal.engine.profile import section
from foveal.engine.runtime import Runtime

T = TypeVar("T")
_BATCHES_IN_A_CHUNK = 4
_CHUNKS_BETWEEN_TRIMS = 16


@dataclass
class Context:
    config: TrainConfig
    settled: bool
    """An earlier command made this run's choices, and `config` holds them."""
    resuming: bool
    """The weights will come from a checkpoint, so there is no need to load pretrained ones."""
    _runtime: Runtime
    _safe_point: Callable[[], None] = lambda: None
    trained_on: Sequence[ImageDescriptor] = ()
    """Set by a task: the images that the weights have seen or will see. The run keeps their thumbnails."""

    @property
    def hardware(self) -> Hardware:
        return self._runtime.hardware

    def note(self, message: str) -> None:
        self._runtime.reporter.note(message)

    def warn(self, message: str) -> None:
        self._runtime.reporter.warn(message)

    def accept(self, findings: Findings) -> None:
        """Pass on what a check of the data found, and stop if it found an error."""
        self._runtime.reporter.tell(findings)

    def note_validation(self, used: int, total: int, noun: str) -> None:
        """Say so if validation uses only some of the `total` that there are."""
        if used < total:
            self.note(f"Validating on a fixed {used:,} of {counted(total, noun)}; foveal eval uses all.")

    def warn_of_short_budget(self, used: int, total: int, noun: str) -> None:
        if used < total:
            self.warn(f"The budget is too short for one pass over the data: using {used:,} of {counted(total, noun)}.")

    def seconds_left(self) -> float | None:
        """What remains of `--minutes`. None under any other budget, where the clock must steer nothing."""
        if self.config.minutes is None:
            return None
        return self.config.minutes * 60 - self._runtime.now()

    def agreed(self, measurement: T) -> T:
        """One value for all processes. Pass through it whatever depends on the clock."""
        return self._runtime.world.agree(measurement)

    def seconds_per_sample(self, work: Callable[[], object], samples: int) -> float:
        """Time `work` on `samples` samples, once it is warm, as all processes together would do it."""
        times = []
        for _ in range(4):
            start = time.monotonic()
            work()
            self.hardware.wait()
            times.append(time.monotonic() - start)
        return self.agreed(min(times) / samples / self._runtime.world.size)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time in this block, such as a first download, does not count against the budget."""
        start = time.monotonic()
        with section("fetching weights"):
            yield
        self._runtime.clock.add(start - time.monotonic())

    def keep(self, name: str, state: Callable[[], dict[str, Any]]) -> None:
        """Store a file of the task's own in the run folder, unless it is there. `read_sealed` reads it."""
        path = self._runtime.folder.path / name
        self._runtime.world.on_main(lambda: None if path.exists() else write_sealed(path, state()))

    def batches(self, dataset: Dataset[Any], samples: int, batch_size: int) -> Iterator[Any]:
        """A fixed sample of `dataset`, on the device."""
        indices = spread(length(dataset), samples)
        with contextlib.closing(Loader(dataset, default_collate).in_order(indices, batch_size, self.hardware)) as parts:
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
        total, rows, is_last = length(dataset), list[Tensor](), False
        loader, start = Loader(dataset, default_collate), self._runtime.clock.elapsed
        chunk_size = batch_size * _BATCHES_IN_A_CHUNK * self._runtime.world.size * max(1, 4 * self.hardware.workers)
        with self._runtime.reporter.activity(name, total, forecast=seconds is None) as advance:
            while not is_last:
                path = self._runtime.folder.cache / f"{name.replace(' ', '-')}-{len(rows):09d}"
                chunk = self._runtime.world.on_main(self._read_chunk, path)
                if chunk is None:
                    indices = range(len(rows), min(total, len(rows) + chunk_size))
                    outputs = self._compute(loader, indices, function, batch_size)
                    is_late = seconds is not None and self.agreed(self._runtime.clock.elapsed - start > seconds)
                    chunk = {"rows": outputs, "is_last": is_late or indices.stop == total}
                    self._runtime.world.on_main(write_sealed, path, chunk)
                    self._safe_point()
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
        own = indices[self._runtime.world.share(len(indices), batch_size)]
        outputs = with_fewer_on_oom(
            lambda size: self._apply(function, loader.in_order(own, size, self.hardware)), batch_size
        )
        return [row for outputs in self._runtime.world.gather(outputs) for output in outputs for row in output]

    def _apply(self, function: Callable[[Any], Tensor], parts: Generator[Part, None, None]) -> list[Tensor]:
        with contextlib.closing(parts):
            return [function(self.hardware.place(part.batch)).cpu() for part in parts]
