"""Data workers: how they start, how their results and errors come back, and when they end."""

import contextlib
import copy
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from foveal.base.errors import RunFailed, UsageError
from foveal.engine.hardware import Hardware
from foveal.engine.pickling import SharedPickle, without_main

Request = TypeVar("Request")
Result = TypeVar("Result")
# A terminal or a scheduler sends these to the workers too, which must live until the trainer has saved.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def workers_fork() -> bool:
    """On Linux they do, unless the program chose otherwise: a fork is quick, and shares the cache of decoded data."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen == "fork" if chosen else sys.platform == "linux"


def map_in_workers(
    load: Callable[[Request], Result], requests: Iterable[Request], hardware: Hardware
) -> Generator[Result, None, None]:
    """`map(load, requests)`. The workers have ended when the generator has, however it ends."""
    context: Any = copy.copy(multiprocessing.get_context("fork" if workers_fork() else "spawn"))
    context.Process = _ForkedWorker if workers_fork() else _SpawnedWorker
    try:
        job = _Job(load if workers_fork() else SharedPickle(load))
    except Exception as error:  # an object that does not pickle may raise anything
        warnings.warn(f"Loading without workers, since the data cannot be sent to them: {error}", stacklevel=2)
        job = None
    if job is None:
        yield from map(load, requests)
        return
    if not workers_fork() and sys.platform != "win32":
        with _stop_signals_blocked():  # the process that tracks spawned workers' locks would die of SIGHUP
            resource_tracker.ensure_running()
    loader = DataLoader(
        job,
        batch_size=None,
        sampler=requests,
        collate_fn=_Pickled.of,
        num_workers=hardware.workers,
        multiprocessing_context=context,
        pin_memory=hardware.device.type == "cuda",
        generator=torch.Generator(),  # or starting the workers would draw from the global one
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, _Failure):
                raise result.error()
            yield result
    finally:
        results._shutdown_workers()  # PyTorch leaves it to the garbage collector, which a traceback holds off


@dataclass
class _Failure:
    """An error that is meant for the user. PyTorch would change its type, and bury its message in a traceback."""

    kind: type[Exception]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def error(self) -> Exception:
        error = self.kind.__new__(self.kind, *self.args)  # a subclass's `__init__` may take other arguments
        vars(error).update(self.attributes)
        return error


@dataclass
class _Job(Dataset[Any]):
    load: Callable[[Any], Any] | SharedPickle

    def __getitem__(self, request: Any) -> Any:
        if isinstance(self.load, SharedPickle):
            self.load = self.load.unpickled()
        assert callable(self.load)
        try:
            return self.load(request)
        except (UsageError, RunFailed) as error:
            return _Failure(type(error), error.args, vars(error))


@dataclass
class _Pickled:
    """A result that arrives as itself. Were it pickled in the queue's thread, a failure would hang the trainer."""

    content: bytes

    @classmethod
    def of(cls, result: Any) -> "_Pickled":
        return cls(bytes(ForkingPickler.dumps(result)))

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkingPickler.loads, (self.content,)


class _Worker(BaseProcess):
    """No signal but SIGKILL stops it, and it ends when the trainer's process does."""

    def start(self) -> None:
        with _stop_signals_blocked():
            super().start()
        # PyTorch, and Python at its exit, terminate a worker that is still there and then wait for it.
        process = vars(self)["_popen"]
        process.terminate = process.kill

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        super().run()


class _SpawnedWorker(_Worker, SpawnProcess):
    def start(self) -> None:
        with without_main():  # or the new process would run the user's program again
            super().start()


if sys.platform != "win32":

    class _ForkedWorker(_Worker, multiprocessing.context.ForkProcess):
        pass


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that starts in this block has them blocked from its first instruction on. Windows has no such mask."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
