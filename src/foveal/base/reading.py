"""Reading many files in order on a few threads, and keeping what they decode to in memory, up to a limit."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

from foveal.base.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")
_THREADS = min(8, os.cpu_count() or 1)
_ITEMS_IN_A_JOB = 4


def read_each(read: Callable[[T], R], items: Iterable[T], ahead: bool = True) -> Generator[R | UsageError, None, None]:
    """For each item, what `read` returns or the `UsageError` that it raises. With `ahead`, a few are read early."""

    def attempt(item: T) -> R | UsageError:
        try:
            return read(item)
        except UsageError as error:
            error.__cause__ = error.__context__ = None  # their frames hold the pixels
            return error.with_traceback(None)

    if not ahead:
        yield from map(attempt, items)
        return
    items = iter(items)
    jobs: deque[Future[list[R | UsageError]]] = deque()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        while batch := list(itertools.islice(items, _ITEMS_IN_A_JOB)):
            jobs.append(pool.submit(list, map(attempt, batch)))
            if len(jobs) == 2 * _THREADS:
                yield from jobs.popleft().result()
        while jobs:
            yield from jobs.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


A = TypeVar("A", bound=_Sized)


class ArrayCache(Generic[A]):
    """A cache that keeps what comes first. Epochs visit all samples alike, so evicting would gain nothing."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes << 20
        self._arrays: dict[Hashable, A] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._is_full = not megabytes

    def get(self, key: Hashable) -> A | None:
        return self._arrays.get(key)

    def put(self, key: Hashable, array: A) -> bool:
        """Return whether the cache holds it. A forked worker adds nothing, or each would take the whole limit."""
        if os.getpid() == self._process and key not in self._arrays:
            with self._lock:
                if array.nbytes > self._room:
                    self._is_full = True
                elif key not in self._arrays:
                    self._room -= array.nbytes
                    self._arrays[key] = array
        return key in self._arrays

    def fill(self, read: Callable[[int], object], count: int) -> None:
        """Call `read`, which puts what it reads here, until there is no room. Do so before workers are forked."""
        for result in read_each(read, itertools.takewhile(lambda _: not self._is_full, range(count))):
            if isinstance(result, UsageError):
                raise result

    def __reduce__(self) -> tuple[Any, ...]:
        """A forked worker shares the arrays. A spawned one would copy them, past the limit, so it gets none."""
        return ArrayCache, (0,)
