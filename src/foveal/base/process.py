"""Settings of the whole process. Only the command line and training make them: imports and prediction do not."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def set_up_own_process() -> None:
    """For a process that is foveal's own. Call it before torch and OpenCV are imported."""
    gc.set_threshold(20_000)  # sweeping torch's objects costs seconds, at the import and at exit
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # its threads would compete with the network's
    keep_freed_memory()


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
def default_variable(name: str, value: str) -> Iterator[None]:
    """Within the block, an environment variable that the user has not set has this value."""
    with contextlib.ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = value
            stack.callback(os.environ.pop, name)
        yield
