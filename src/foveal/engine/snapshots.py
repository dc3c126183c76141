"""Which weights are worth keeping."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foveal.base.errors import UsageError, nearest
from foveal.engine.folder import RunFolder
from foveal.engine.task import Task


def merit(task: Task, metrics: Mapping[str, Any], name: str) -> float:
    """A metric turned so that more is better, and NaN is worst."""
    numbers = [key for key, value in metrics.items() if isinstance(value, int | float)]
    if name not in numbers:
        raise UsageError(f"There is no metric {name!r}. The task has {', '.join(numbers)}.{nearest(name, numbers)}")
    value = -metrics[name] if name in task.lower_is_better else metrics[name]
    return -math.inf if math.isnan(value) else value


@dataclass
class Bests:
    """The best validation so far by each metric that is followed."""

    merits: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    """All the metrics of the best weights by the task's own metric."""
    step: int = 0
    panels: list[dict[str, Any]] = field(default_factory=list)

    def improved(self, task: Task, metrics: Mapping[str, Any], names: list[str]) -> dict[str, list[float]]:
        """The metrics by which a validation is the best so far, each with its merit. The loss breaks a tie."""
        tie_break = [merit(task, metrics, "loss")] if "loss" in metrics else []
        merits = {name: [merit(task, metrics, name), *tie_break] for name in names}
        return {name: new for name, new in merits.items() if name not in self.merits or new > self.merits[name]}


def best_file(folder: RunFolder, task: Task, metric: str) -> Path:
    return folder.best if metric == task.metric else folder.snapshots / f"best-{metric}.safetensors"


def periodic_file(folder: RunFolder, step: int) -> Path:
    return folder.snapshots / f"step-{step:06d}.safetensors"
