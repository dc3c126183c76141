"""What names a built-in task's parts. They are imported when asked for, so that `--help` needs no PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from foveal.base.settings import Settings
from foveal.datasets import Need
from foveal.engine.config import TrainConfig
from foveal.report.verdict import Meaning

if TYPE_CHECKING:
    from torch import nn

    from foveal.base.errors import Findings
    from foveal.predict.predictor import Predictor
    from foveal.recipe.scoring import ScoredTask, Scoring
    from foveal.report.panels import Panel

T = TypeVar("T")


@dataclass(frozen=True)
class Lazy(Generic[T]):
    name: str
    """The object's module and its name there, as in `package.module:name`."""

    def load(self) -> T:
        return resolve_name(self.name)


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str
    summary: str
    config: type[TrainConfig]
    need: Need | None
    """What it needs of an image's labels. None for a task that reads data of its own kind, and has its own `check`."""
    network: "Lazy[Callable[..., nn.Module]]"
    """Builds the untrained network from the architecture and, if the task has classes, their number."""
    task: "Lazy[type[ScoredTask]]"
    predictor: "Lazy[type[Predictor[Any, Any]]]"
    scoring: "Lazy[type[Scoring]]"
    demo_data: Lazy[Callable[..., None]]
    """Writes generated data into a folder."""
    rotated_demo_data: Lazy[Callable[..., None]] | None = None
    """The same with rotated boxes, if the task can learn them."""
    demo_settings: Mapping[str, Any] = field(default_factory=dict)
    has_classes: bool = True
    check: "Lazy[Callable[[Path, Any], tuple[Findings, list[Panel]]]] | None" = None
    eval_flags: type[Settings] = Settings
    predict_flags: type[Settings] = Settings
    inputs: str = "YOUR_IMAGES"
    """What `foveal predict` takes, for the hint that ends a run."""
    meanings: tuple[Meaning, ...] = ()
    """What its main score means, for the verdict on a run. The first whose metric the run has is used."""
    is_auditable: bool = False
    """Whether `foveal audit` and `foveal suggest` work on it."""

    def task_on(self, data: Path) -> "ScoredTask":
        return self.task.load()(self, data)
