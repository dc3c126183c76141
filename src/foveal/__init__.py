"""Point foveal at labelled data and get a trained, measured vision model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foveal.api import adapt, check, convert, export, load, resume, train
    from foveal.base.errors import RunFailed, UsageError
    from foveal.datasets.findings import Findings
    from foveal.engine.config import TrainConfig
    from foveal.engine.folder import Run
    from foveal.engine.task import Objective, Stage, Task
    from foveal.engine.trainer import Trainer
    from foveal.tasks.classify.predict import Classification
    from foveal.tasks.instances.predict import Instance, Instances
    from foveal.tasks.outline.predict import Outline
    from foveal.tasks.register.predict import Registration
    from foveal.tasks.saved import Model
    from foveal.tasks.segment.predict import Segmentation

__all__ = [
    "Classification",
    "Findings",
    "Instance",
    "Instances",
    "Model",
    "Objective",
    "Outline",
    "Registration",
    "Run",
    "RunFailed",
    "Segmentation",
    "Stage",
    "Task",
    "TrainConfig",
    "Trainer",
    "UsageError",
    "adapt",
    "check",
    "convert",
    "export",
    "load",
    "resume",
    "train",
]

# Imported on first use, since torch takes seconds and `foveal --help` must not.
_HOMES = {
    "api": ("adapt", "check", "convert", "export", "load", "resume", "train"),
    "datasets.findings": ("Findings",),
    "engine.config": ("TrainConfig",),
    "engine.folder": ("Run",),
    "engine.task": ("Objective", "Stage", "Task"),
    "engine.trainer": ("Trainer",),
    "base.errors": ("RunFailed", "UsageError"),
    "tasks.classify.predict": ("Classification",),
    "tasks.instances.predict": ("Instance", "Instances"),
    "tasks.outline.predict": ("Outline",),
    "tasks.register.predict": ("Registration",),
    "tasks.saved": ("Model",),
    "tasks.segment.predict": ("Segmentation",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("foveal")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"foveal.{module}"), name)
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
