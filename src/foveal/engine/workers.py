"""Data workers: how they start and get their data set, how their results and errors come back, and when they end."""

import contextlib
import copy
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import types
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from foveal.base.errors import RunFailed, UsageError
from foveal.engine.hardware import Hardware

Request = TypeVar("Request")
Result = TypeVar("Result")
# A terminal or a scheduler sends these to the workers too, which must live until the trainer has saved.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_ALIGNMENT = 64  # bytes, as in PyTorch's own allocator


def workers_fork() -> bool:
    """Whether workers are forked, which is quick and shares the cache of decoded data. It is the default on Linux."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen == "fork" if chosen else sys.platform == "linux"


def map_in_workers(
    load: Callable[[Request], Result], requests: Iterable[Request], hardware: Hardware
) -> Generator[Result, None, None]:
    """Yield `load` of each request, in order. The workers have ended when the generator has, however it ends."""
    context: Any = copy.copy(multiprocessing.get_context("fork" if workers_fork() else "spawn"))
    context.Process = _ForkedWorker if workers_fork() else _SpawnedWorker
    try:
        job = _Job(load if workers_fork() else _SharedPickle(load))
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
    load: "Callable[[Any], Any] | _SharedPickle"

    def __getitem__(self, request: Any) -> Any:
        if isinstance(self.load, _SharedPickle):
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
    """A process that no signal but SIGKILL stops, and that ends when the trainer's process does."""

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
        with _without_main():  # or the new process would run the user's program again
            super().start()


if sys.platform != "win32":

    class _ForkedWorker(_Worker, multiprocessing.context.ForkProcess):
        pass


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that starts in this block has the stop signals blocked from the first. Windows has no such mask."""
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


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """In this block, the program's own module is as empty as it is in a spawned worker."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class _SharedPickle:
    """An object as a pickle that holds the program's own classes and functions, with its tensors in shared memory.

    All tensors lie in one block, since PyTorch would pass a file descriptor for each, and a process may pass few.
    """

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        with _without_main():
            pickler.dump(value)
            pickler.dump(dict(pickler.classes_of_main))
        self._shared = pickler.shared
        self._pickle_start = pickler.size
        self._block = torch.empty(pickler.size + file.tell(), dtype=torch.uint8).share_memory_()
        for start, storage in pickler.storages.values():
            self._block[start : start + storage.nbytes()] = torch.empty(0, dtype=torch.uint8).set_(storage)
        self._block[pickler.size :] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def unpickled(self) -> Any:
        """The object, in a worker. The worker's `__main__` gains the program's classes, to send their objects back."""
        file = io.BytesIO(self._block[self._pickle_start :].numpy().tobytes())
        unpickler = _Unpickler(file, self._block, self._shared)
        value = unpickler.load()
        vars(sys.modules["__main__"]).update(unpickler.load())
        return value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.size = 0
        self.storages: dict[tuple[int, int], tuple[int, torch.UntypedStorage]] = {}
        """Each storage and where it starts in the block, by its address and length."""
        self.shared: list[Tensor] = []
        """The tensors that the program itself put in shared memory, so that workers see its changes to them."""
        self.classes_of_main: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.classes_of_main[value.__qualname__] = value
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if not _is_plain_tensor(value):
            return None
        if value.is_shared():
            self.shared.append(value)
            return len(self.shared) - 1
        storage = value.untyped_storage()
        if (key := (storage.data_ptr(), storage.nbytes())) not in self.storages:
            self.storages[key] = self.size, storage
            self.size += storage.nbytes() + -storage.nbytes() % _ALIGNMENT
        start, _ = self.storages[key]
        return value.dtype, start // value.itemsize + value.storage_offset(), tuple(value.shape), value.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, block: Tensor, shared: list[Tensor]) -> None:
        super().__init__(file)
        self._storage = block.untyped_storage()
        self._shared = shared

    def persistent_load(self, place: Any) -> Tensor:
        if isinstance(place, int):
            return self._shared[place]
        dtype, offset, shape, stride = place
        return torch.empty(0, dtype=dtype).set_(self._storage, offset, shape, stride)


def _is_plain_tensor(value: Any) -> bool:
    """Whether it is a tensor whose bytes, type, shape and strides are all there is to it."""
    is_dense = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
    return is_dense and not (value.requires_grad or value.is_quantized or value.is_conj() or value.is_nested)
