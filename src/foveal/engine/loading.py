"""Which samples each step sees, and how they become batches: the same in this process as in any worker."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from foveal.base.errors import UsageError
from foveal.engine.hardware import Hardware, mapped
from foveal.engine.seeds import Stream, derive, python_has_drawn, seed_all, seed_python
from foveal.engine.workers import map_in_workers, workers_fork
from foveal.engine.world import World, even_parts

Collate = Callable[[list[Any]], Any]
_TRIAL_SAMPLES = 64
"""A data set that has loaded so many without NumPy's or Python's generator is assumed to need neither."""
# Loading fewer batches than this is quicker than starting workers. A spawned one has to import PyTorch.
_FEWEST_FOR_FORKING = 4
_FEWEST_FOR_SPAWNING = 200


class Part(NamedTuple):
    """A batch that goes through the model in one piece."""

    batch: Any
    samples: int

    def pin_memory(self) -> "Part":
        """Pin the tensors for a `DataLoader`, which would not look into dataclasses itself."""
        return self._replace(batch=mapped(self.batch, "pin_memory", lambda item: item.pin_memory()))


class Request(NamedTuple):
    """The parts to load, each a list of indices, and the seed of their epoch."""

    seed: int
    parts: list[list[int]]


def length(dataset: Dataset[Any]) -> int:
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(f"{type(dataset).__name__} is not a data set with __len__ and __getitem__, as resuming needs.")
    return len(dataset)


@dataclass
class Loader(Dataset[list[Part]]):
    """Loads requests. Each sample's draws depend on its index and the request's seed, and on nothing else."""

    dataset: Dataset[Any]
    collate: Collate
    _plain_samples: int = 0
    """How many samples were seen to leave NumPy's and Python's generators alone, or -1 once one has not."""

    def __getitem__(self, request: Request) -> list[Part]:
        with contextlib.nullcontext() if getattr(self.dataset, "suits_any_threads", False) else _one_thread():
            return [self._load(request.seed, indices) for indices in request.parts]

    def _load(self, seed: int, indices: list[int]) -> Part:
        samples = self._seeding_torch(seed, indices) if self._plain_samples >= _TRIAL_SAMPLES else None
        if samples is None:
            samples = [self._seeding_all(derive(seed, index), index) for index in indices]
        seed_all(derive(seed, indices[0], len(indices)))
        return Part(self.collate(samples), len(samples))

    def _seeding_all(self, seed: int, index: int) -> Any:
        seed_all(seed)
        sample = self.dataset[index]
        if self._plain_samples >= 0:
            self._plain_samples = -1 if python_has_drawn(seed) else self._plain_samples + 1
        return sample

    def _seeding_torch(self, seed: int, indices: list[int]) -> list[Any] | None:
        """Seeding NumPy and Python costs more than a simple sample does, so skip it while no sample uses them."""
        seed_python(seed)
        samples = []
        for index in indices:
            torch.default_generator.manual_seed(derive(seed, index))
            samples.append(self.dataset[index])
        if python_has_drawn(seed):
            self._plain_samples = -1
            return None
        return samples

    def stream(self, requests: Iterable[Request], hardware: Hardware) -> Generator[list[Part], None, None]:
        if hardware.workers:
            yield from map_in_workers(self.__getitem__, requests, hardware)
        else:
            yield from map(self.__getitem__, requests)

    def in_order(self, indices: range | list[int], batch_size: int, hardware: Hardware) -> Generator[Part, None, None]:
        """The batches of one pass that is the same each time, as validation needs."""
        return self.in_runs([indices], batch_size, hardware)

    def in_runs(
        self, runs: Sequence[range | list[int]], batch_size: int, hardware: Hardware
    ) -> Generator[Part, None, None]:
        """The batches of one run of indices after another, the same each time. No batch reaches across two."""
        batches = [list(run[at : at + batch_size]) for run in runs for at in range(0, len(run), batch_size)]
        requests = [Request(Stream.VALIDATION, [batch]) for batch in batches]
        if sum(map(len, runs)) < batch_size * (_FEWEST_FOR_FORKING if workers_fork() else _FEWEST_FOR_SPAWNING):
            hardware = dataclasses.replace(hardware, workers=0)
        with contextlib.closing(self.stream(requests, hardware)) as loaded:
            for (part,) in loaded:
                yield part


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread as a worker does, since a sum over more threads has other last bits.

    Each change empties PyTorch's cache of convolution plans, which costs the next step some milliseconds. So a data
    set that adds up no floats in PyTorch says `suits_any_threads`.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Sampler:
    """The samples of each step, as a pure function of the seed. An epoch visits each once, in a fresh order."""

    samples: int
    batch_size: int
    seed: int

    @functools.cached_property
    def _edges(self) -> list[int]:
        edges = [*range(0, self.samples, self.batch_size), self.samples]
        last = self.samples % self.batch_size
        if len(edges) > 2 and (0 < last < self.batch_size / 2 or last == 1):
            # A tiny last batch gives a wild gradient, and one sample breaks batch norm: even out the last two.
            together = edges[-1] - edges[-3]
            if together >= 4:
                edges[-2] = edges[-3] + (together + 1) // 2
            else:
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


@dataclass
class Feed:
    """This process's share of each training step, cut into parts for gradient accumulation."""

    loader: Loader
    sampler: Sampler
    world: World
    accumulate: int
    smallest: int
    """No part is cut below this many samples."""

    def _request(self, step: int) -> Request:
        epoch, indices = self.sampler.batch(step)
        own = indices[self.world.share(len(indices), self.smallest)]
        parts = [own[part] for part in even_parts(len(own), self.accumulate, self.smallest)]
        return Request(derive(self.sampler.seed, Stream.SAMPLE, epoch), parts)

    def from_step(self, step: int, hardware: Hardware) -> Generator[list[Part], None, None]:
        return self.loader.stream(map(self._request, itertools.count(step)), hardware)

    def smaller(self, step: int, parts: int) -> list[Part] | None:
        """Load a step again in more than `parts` parts, as later steps will be, or return None if it has no more."""
        self.accumulate = max(self.accumulate, 2 * parts)
        request = self._request(step)
        return self.loader[request] if len(request.parts) > parts else None

    def names(self, step: int) -> list[str]:
        """What the global batch of a step holds: file names if the data set has `name_of(index)`."""
        name_of = getattr(self.loader.dataset, "name_of", "sample {}".format)
        return [str(name_of(index)) for index in self.sampler.batch(step)[1]]
