"""The device, precision, threads and workers that suit this machine."""

import contextlib
import copy
import ctypes
import dataclasses
import os
import platform
import sys
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from foveal.engine.config import TrainConfig
from foveal.errors import UsageError

T = TypeVar("T")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "fp32"
    workers: int = 0

    @classmethod
    def set_up(cls, config: TrainConfig) -> Self:
        """Choose for `config`, and apply the choices that hold for the whole process."""
        device = choose_device(config.device)
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        cores = max(1, usable_cores() // neighbours)
        if config.threads:
            torch.set_num_threads(config.threads)
        elif neighbours > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default leaves cores idle
            torch.set_num_threads(cores)
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        _keep_freed_memory()
        # On a CPU, a worker would only take a core from the model.
        workers = 0 if device.type == "cpu" else min(8, cores - 1)
        return cls(
            device,
            _native_precision(device) if config.precision == "auto" else config.precision,
            workers if config.workers is None else config.workers,
        )

    @classmethod
    def for_inference(cls, device: str) -> Self:
        _keep_freed_memory()
        return cls(choose_device(device))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision])

    def place(self, batch: Any) -> Any:
        """`batch` with its tensors on the device, through any nesting of containers and dataclasses."""
        if self.device.type == "cpu":
            return batch
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, non_blocking=True)
        if callable(getattr(batch, "to", None)):
            return batch.to(self.device)
        if isinstance(batch, MutableMapping):
            placed = copy.copy(batch)
            placed.update({key: self.place(value) for key, value in batch.items()})
            return placed
        if isinstance(batch, list | tuple):
            values = [self.place(value) for value in batch]
            return getattr(batch, "_make", type(batch))(values)
        if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
            names = [field.name for field in dataclasses.fields(batch) if field.init]
            return dataclasses.replace(batch, **{name: self.place(getattr(batch, name)) for name in names})
        return batch

    def wait(self) -> None:
        """Let queued kernels finish, so that a clock read next is true."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def peak_memory_mb(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) >> 20
        if sys.platform == "win32":
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)} in {self.precision}"
        threads = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
        return f"{self.device.type.upper()}{threads} in {self.precision}"


def with_fewer_on_oom(work: Callable[[int], T], batch_size: int) -> T:
    """`work(batch_size)`, tried again with half the batch for as long as the device runs out of memory."""
    while True:
        try:
            return work(batch_size)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            batch_size //= 2


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UsageError(f"--device is auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UsageError("--device mps: PyTorch finds no Apple GPU here. Pass --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= (found := torch.cuda.device_count()):
        raise UsageError(f"--device {name} needs GPU {index}, and PyTorch finds {found}. Pass --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _native_precision(device: torch.device) -> str:
    """Emulated bf16 is slower than fp32, so it is used only where the hardware has it."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def _keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, and then pays a page fault for each 4 kB of the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
