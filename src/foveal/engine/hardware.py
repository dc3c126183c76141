"""The device, the precision and the threads that a run uses, and whether it compiles its modules."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import cv2
import torch
from torch import nn

from foveal.base.errors import UsageError
from foveal.base.process import keep_freed_memory, usable_cores
from foveal.engine.config import TrainConfig
from foveal.engine.task import Stage
from foveal.report.reporter import Reporter

T = TypeVar("T")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LARGE_GPU_BYTES = 10.25 * 2**30  # an 11 GB card reports less than 11 GiB, and a 10 GB card no more than 10


@dataclass(frozen=True)
class Hardware:
    device: torch.device = torch.device("cpu")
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
        keep_freed_memory()
        cv2.setNumThreads(0)  # its thread pool does not survive the fork of a data worker
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # Or fp32 convolutions would keep 10 bits. A GPU that has TF32 trains in bf16, so this costs no speed.
            torch.backends.cudnn.allow_tf32 = False
        elif device.type == "mps":
            _guard_layouts_on_mps()
        # On a CPU, a worker would only take a core from the model. On a Mac, it would lack the cache.
        workers = min(8, cores - 1) if device.type == "cuda" else 0
        return cls(
            device,
            _native_precision(device) if config.precision == "auto" else config.precision,
            workers if config.workers is None else config.workers,
        )

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_light(self) -> bool:
        """Whether it is a CPU or an Apple GPU, which get frozen backbones and small batches."""
        return self.device.type != "cuda"

    @property
    def gpu_bytes(self) -> int:
        """The memory of a CUDA device, and 0 for any other."""
        return torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0

    @property
    def is_large(self) -> bool:
        """Whether it should get the larger models and sizes."""
        return self.gpu_bytes >= _LARGE_GPU_BYTES

    @property
    def steps_ahead(self) -> int:
        """How many steps may be queued whose results have not been read."""
        return int(self.device.type == "cuda")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.precision])

    def place(self, batch: Any) -> Any:
        """The batch with its tensors on the device."""

        def placed(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item.to(self.device)
            if self.device.type == "mps":  # it has no float64, which is what a Python float is collated as
                return item.to(self.device, torch.float32 if item.dtype == torch.float64 else item.dtype)
            return item.to(self.device, non_blocking=True)

        return batch if self.is_cpu else mapped(batch, "to", placed)

    def wait(self) -> None:
        """Let queued kernels finish, so that a clock read next is true."""
        if not self.is_cpu:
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


def mapped(batch: Any, method: str, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each item that has `method`, through any nesting of containers and dataclasses."""
    if callable(getattr(batch, method, None)):
        return function(batch)
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch)
        copied.update({key: mapped(value, method, function) for key, value in batch.items()})
        return copied
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([mapped(value, method, function) for value in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: mapped(getattr(batch, name), method, function) for name in names})
    return batch


def with_fewer_on_oom(work: Callable[[int], T], batch_size: int) -> T:
    """Call `work(batch_size)`, and again with half the batch for as long as the device runs out of memory."""
    while True:
        try:
            return work(batch_size)
        except RuntimeError as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            batch_size //= 2


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith("MPS backend out of memory")


def device_of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def choose_device(name: str) -> torch.device:
    """The device of that name, or a `UsageError` if PyTorch cannot use it."""
    name = _best_device() if name == "auto" else name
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
    if not _has_kernels(index):
        major, minor = torch.cuda.get_device_capability(index)
        raise UsageError(
            f"GPU {index} is of the architecture sm_{major}{minor}, and this PyTorch has kernels only for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build of PyTorch for it, or pass --device cpu."
        )
    return torch.device("cuda", index)


def _best_device() -> str:
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if usable := [index for index in gpus if _has_kernels(index)]:
        return f"cuda:{usable[0]}" if is_alone else "cuda"
    return "mps" if torch.backends.mps.is_available() and is_alone else "cpu"  # gloo lacks mps


def _has_kernels(index: int) -> bool:
    """Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on any later GPU."""
    own = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    is_rocm = not built
    return is_rocm or any(
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0]) for kind, major, minor in built
    )


@functools.cache
def _guard_layouts_on_mps() -> None:
    """In some releases of PyTorch, batch norm and LSTM on mps give wrong gradients for an input in any other layout."""

    def contiguous(module: torch.nn.Module, inputs: tuple[Any, ...]) -> Any:
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm | torch.nn.LSTM):
            return tuple(each.contiguous() if getattr(each, "is_mps", False) else each for each in inputs)
        return None

    torch.nn.modules.module.register_module_forward_pre_hook(contiguous)


@contextlib.contextmanager
def only_deterministic_kernels() -> Iterator[None]:
    """An operation without one is an error. Under `warn_only`, attention would keep its non-deterministic kernel."""
    was_on = torch.are_deterministic_algorithms_enabled()
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, is_the_cause, _ = str(error).partition(" does not have a deterministic implementation")
        if not is_the_cause:
            raise
        raise UsageError(
            f"--deterministic: PyTorch has no deterministic kernel for {operation}. "
            "Train without the flag, or with another model or loss."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)


def _native_precision(device: torch.device) -> str:
    """The fastest precision that the hardware has. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


# Compiling is taken to cost a minute, and to save a fifth of each step.
_LEAST_MINUTES = 5
_LEAST_STEPS = 5000


def to_compile(
    stage: Stage, model: nn.Module, config: TrainConfig, hardware: Hardware, share: float, steps: int
) -> list[nn.Module]:
    """The modules to compile in a stage that has this `share` of a budget in minutes, or else this many `steps`."""
    if config.compile is not None:
        return list(stage.compilable or [model]) if config.compile else []
    is_long = config.minutes * share >= _LEAST_MINUTES if config.minutes else steps >= _LEAST_STEPS
    return list(stage.compilable) if is_long and not config.deterministic and _has_compiler(hardware) else []


def _has_compiler(hardware: Hardware) -> bool:
    """Triton needs Volta or later, which are also the GPUs that train in 16 bits."""
    return hardware.device.type == "cuda" and hardware.precision != "fp32" and bool(importlib.util.find_spec("triton"))


@contextlib.contextmanager
def compiled(modules: list[nn.Module], hardware: Hardware, reporter: Reporter) -> Iterator[bool]:
    """Train `modules` compiled if this machine can, and yield whether it does. They validate uncompiled."""
    if modules:
        reporter.note("Compiling, so the first steps are slow. --no-compile turns that off.")
        if cause := _failure_on(hardware.device):
            reporter.warn(f"torch.compile does not work here, so training goes on without it: {cause}")
            modules = []
    for module in modules:
        vars(module)["forward"] = _for_training(torch.compile(module.forward), module.forward)
    try:
        yield bool(modules)
    finally:
        for module in modules:
            del vars(module)["forward"]


def _failure_on(device: torch.device) -> str | None:
    """Why compiling fails, if it does: it needs a C compiler and Python's headers, which slim containers lack."""
    try:
        torch.compile(lambda values: values.sin().sum())(torch.ones(4, device=device, requires_grad=True)).backward()
    except RuntimeError as error:
        return str(error).strip().splitlines()[0]
    return None


def _for_training(quick: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: (quick if torch.is_grad_enabled() else plain)(*arguments, **options)
