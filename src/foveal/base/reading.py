"""Reading many files in order, on a few threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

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
