"""The bounded queue between the event loop and the threads that predict, which take what waits as one batch."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Batcher(Generic[Job, Result]):
    """`work` gives a result or an exception for each job of a batch. No job is held back for a batch to fill."""

    def __init__(
        self, work: Callable[[list[Job]], Sequence[Result | Exception]], batch_size: int, workers: int, room: int
    ) -> None:
        self._work = work
        self._batch_size = batch_size
        self._room = room
        self._waiting: dict[asyncio.Future[Result | Exception], Job] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [threading.Thread(target=self._keep_working, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._room

    def submit(self, job: Job) -> asyncio.Future[Result | Exception]:
        """Add a job to a queue that is not full. Call it on the event loop."""
        future: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        with self._changed:
            self._waiting[future] = job
            self._changed.notify()
        return future

    def withdraw(self, future: asyncio.Future[Result | Exception]) -> None:
        """Give up a job. If it still waits, that frees its place."""
        future.cancel()
        with self._changed:
            self._waiting.pop(future, None)

    def close(self) -> None:
        """Drop what waits, and let the workers finish what they have begun."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _keep_working(self) -> None:
        while self._work_on_a_batch():
            pass

    def _work_on_a_batch(self) -> bool:
        """Return whether to go on. The batch is local to this call, so an idle worker holds no image."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return False
            futures = list(itertools.islice(self._waiting, self._batch_size))
            jobs = [self._waiting.pop(future) for future in futures]
        try:
            outcomes = self._work(jobs)
        except Exception as error:  # each request of the batch reports it, and the worker lives on
            outcomes = [error] * len(jobs)
        with contextlib.suppress(RuntimeError):  # the loop has closed, and so have its connections
            futures[0].get_loop().call_soon_threadsafe(_settle, futures, outcomes)
        return True


def _settle(futures: Sequence[asyncio.Future[Result]], outcomes: Sequence[Result]) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if not future.cancelled():
            future.set_result(outcome)
