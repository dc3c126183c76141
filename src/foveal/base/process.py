"""The process as a whole: its settings, the time that its run has used, and the signals that ask it to stop.

Only the command line and training change its settings: imports and prediction do not.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

THREADS_VARIABLE = "OMP_NUM_THREADS"
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def set_up_own_process() -> None:
    """For a process that is foveal's own. Call it before torch and OpenCV are imported."""
    gc.set_threshold(20_000)  # sweeping torch's objects costs seconds, at the import and at exit
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # its threads would compete with the network's
    keep_freed_memory()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def given_threads() -> int:
    """The threads that the user has asked for, or 0. As in OpenMP, a list gives its first, and nonsense is ignored."""
    first = os.environ.get(THREADS_VARIABLE, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def keep_freed_memory() -> None:
    """Stop glibc from handing large tensors back to the kernel, which costs a page fault for each 4 kB of the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Hand the holes in glibc's heap back to the kernel. Those that are used again cost their page faults anew."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Within the block, an environment variable has this value."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def default_variable(name: str, value: str) -> contextlib.AbstractContextManager[None]:
    """Within the block, an environment variable that the user has not set has this value."""
    return variable_set(name, os.environ.get(name, value))


def cores_shared() -> contextlib.AbstractContextManager[None]:
    """Under torchrun, whose default of one thread leaves cores idle, what is loaded in the block takes its share."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if neighbours > 1 and os.environ.get(THREADS_VARIABLE) == "1":
        return variable_set(THREADS_VARIABLE, str(max(1, usable_cores() // neighbours)))
    return contextlib.nullcontext()


class Clock:
    """Counts the seconds of the budget that are spent, over every command that has worked on the run."""

    def __init__(self) -> None:
        self._origin = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    def add(self, seconds: float) -> None:
        self._origin -= seconds


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it had saved its state."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class StopRequest:
    """Notes Ctrl-C, SIGTERM or SIGHUP, so that the step can finish first. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
