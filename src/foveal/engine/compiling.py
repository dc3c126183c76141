"""`torch.compile`, where a stage is long enough to repay it."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.engine.task import Stage
from foveal.report.reporter import Reporter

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
