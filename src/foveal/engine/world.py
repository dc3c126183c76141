"""The processes of a run. One process alone is a world too, so the engine has a single path."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from foveal.base.errors import RunFailed, UsageError

T = TypeVar("T")
_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int, smallest: int = 1) -> slice:
        """This process's part of `count` items. Nothing is padded, so it may be empty."""
        parts = even_parts(count, self.size, smallest)
        return parts[self.rank] if self.rank < len(parts) else slice(0, 0)

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The main process's value."""
        box = [value if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]  # type: ignore[return-value]

    def on_main(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run `action` on the main process alone. Every process gets its result or its error."""
        if self.size == 1:
            return action(*arguments)
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action(*arguments)
            except (UsageError, RunFailed, OSError) as error:
                outcome = error
        outcome = self.agree(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def copy_from_main(self, model: nn.Module) -> None:
        """Give every process the same weights, however its model was built."""
        if self.size > 1:
            for tensor in (*model.parameters(), *model.buffers()):
                shared = tensor.detach().contiguous()
                dist.broadcast(shared, src=0)
                tensor.detach().copy_(shared)

    def add_up(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over all processes."""
        if self.size > 1:
            dist.all_reduce(tensor)


@contextlib.contextmanager
def failing_together(world: World) -> Iterator[None]:
    """If the block raises on any process, it raises on every one. The block must not talk to the others itself."""
    try:
        yield
    except UsageError as error:
        world.gather(UsageError(str(error)))
        raise
    except Exception as error:
        world.gather(RunFailed(f"Process {world.rank} failed: {error!r}"))
        raise
    for failure in world.gather(None):
        if failure is not None:
            raise failure


def even_parts(count: int, parts: int, smallest: int = 1) -> list[slice]:
    """Cut `count` items into `parts` runs of nearly equal length, or fewer if one would be below `smallest`."""
    parts = min(count, parts, max(1, count // smallest))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[World]:
    """The world that `torchrun` started this process in. A group that the caller made is used as it is."""
    if dist.is_available() and dist.is_initialized():
        yield World(dist.get_rank(), dist.get_world_size())
        return
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    # torchrun's store outlives a restart, and still holds the addresses of the processes that died.
    # Every process adds one, so all that join together get the same number.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    meeting = (store.add(f"foveal/{attempt}/joined", 1) - 1) // size
    store = dist.PrefixStore(f"foveal/{attempt}/{meeting}", store)
    # Small Python values travel over gloo even between GPUs, so that they never wait for a kernel.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # This module keeps the group that exists when it is imported, and making an optimiser imports it. The group's
    # threads would then outlive `destroy_process_group`, and at times abort the process as Python exits.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    try:
        yield World(rank, size)
    finally:
        dist.destroy_process_group()
