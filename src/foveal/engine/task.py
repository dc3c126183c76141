"""What a task gives the engine: a model, data, losses, counts to score, and stages."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from foveal.base.errors import UsageError
from foveal.engine.config import OptimizerName, TrainConfig
from foveal.report.panels import Panel
from foveal.report.verdict import Subject

if TYPE_CHECKING:
    from foveal.engine.context import Context

Losses = Tensor | Mapping[str, Tensor]
"""Each is a mean over the batch. Named terms are added up, unless one is named `loss`: then that is their total.

A term whose name starts with `_` is only logged.
"""

Counts = dict[str, Any]
"""Values that add up over batches and processes: numbers and tensors are summed, lists are joined."""

_TERM_SIZES = "term sizes"


def named(losses: Losses) -> dict[str, Tensor]:
    if not isinstance(losses, Tensor | Mapping):
        raise UsageError(f"A loss is a tensor or a dict of named ones, not a {type(losses).__name__}.")
    terms = {"loss": losses} if isinstance(losses, Tensor) else {k: torch.as_tensor(v) for k, v in losses.items()}
    for name, term in terms.items():
        if term.numel() != 1:
            raise UsageError(f"The term {name!r} has the shape {list(term.shape)}. Return its mean.")
    return terms


def total_of(terms: Mapping[str, Any]) -> Any:
    if "loss" in terms:
        return terms["loss"]
    first, *others = [term for name, term in terms.items() if not name.startswith("_")] or [0.0]
    return sum(others, first)


@dataclass(frozen=True)
class Objective:
    """A loss with its own optimiser. What is left as None follows the run's settings."""

    loss: Callable[[Any, Any], Losses]
    """It takes the model and a batch."""
    parameters: Iterable[nn.Parameter] | Mapping[nn.Parameter, float] | None = None
    """What it trains (by default all that require a gradient); a mapping gives each a multiple of the rate."""
    name: str = ""
    optimizer: OptimizerName | None = None
    lr: float | None = None
    weight_decay: float | None = None
    units: Callable[[Any], Mapping[str, float]] | None = None
    """It takes the place of `Task.units` for this loss."""


@dataclass(frozen=True)
class Stage:
    """A part of the budget. Each step runs every objective in turn on one batch; the rest stays frozen."""

    name: str
    objectives: Sequence[Objective] = ()
    """Without any, the stage takes no step: it runs `start` and is validated."""
    share: float = 1.0
    """Its weight among the stages that take steps."""
    data: Callable[[], tuple[Dataset[Any], Dataset[Any] | None]] | None = None
    """Training and validation data in place of the task's. Called again when a run resumes in the stage."""
    start: Callable[[], None] | None = None
    """Called once, before the first step, to set weights: a closed-form fit, say."""
    on_device: Callable[[Any], Any] = lambda batch: batch
    """Applied to each training batch once it is on the device, before the loss: to augment it as a whole, say."""
    compilable: Sequence[nn.Module] = ()
    """Modules whose training inputs keep their shapes, so that a long run on a GPU may compile them."""
    calibrate: Callable[[Any], None] | None = None
    """Called with the stage's training data before weights are validated or kept, to set those that no loss uses."""
    after_validation: Callable[[Counts], None] | None = None
    """Called with each validation's counts before its weights are kept, to set a threshold among them, say."""


class Scorer(ABC):
    """The part of a task that evaluation uses."""

    metric: str = "loss"
    """The key of `score` that picks the best weights. A task that keeps no model has none."""
    lower_is_better: frozenset[str] = frozenset({"loss"})
    pictures_share: float = 0.5
    """The time that `panels` takes, as a share of a validation's. A budget in minutes keeps it back."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch. As a static method, it spares workers that are not forked a copy of the whole task."""
        return default_collate(samples)

    @abstractmethod
    def count(self, model: Any, batch: Any, samples: int) -> Counts:
        """Tally a validation batch. Return sums, never means, so that any batch size gives the same metrics."""

    @abstractmethod
    def score(self, counts: Counts) -> dict[str, Any]:
        """Metrics from the counts of a whole split, to which the engine has added `samples`."""

    def panels(self, model: Any, counts: Counts) -> Sequence[Panel]:
        """Tables and pictures of a validation, for the report."""
        return ()


class Task(Scorer):
    """Subclass it to train any module on any map-style data set. Three methods are required."""

    closing_seconds: float = 0.0
    """The time that `closing_panels` takes. A budget in minutes keeps it back."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Make the model. It is called once, with the random generators seeded."""

    @abstractmethod
    def train_data(self) -> Dataset[Any]: ...

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Losses:
        """The loss of a batch on the device. Draw randomness from torch's, NumPy's or Python's global generator."""

    def initial_weights(self, model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that `init` names, as the model is to start from them: with classes renumbered, say."""
        return stored

    def val_data(self) -> Dataset[Any] | None:
        return None

    def stages(self, model: Any) -> Sequence[Stage]:
        return [Stage("train", [Objective(self.loss)])]

    def units(self, batch: Any) -> Mapping[str, float]:
        """For terms that average over pixels or objects, not over samples: how many the batch holds, by term."""
        return {}

    def count(self, model: Any, batch: Any, samples: int) -> Counts:
        """By default, the terms of the loss are tallied."""
        terms = named(self.loss(model, batch))
        units = self.units(batch)
        self.lower_is_better = frozenset({*self.lower_is_better, *(name for name in terms if name[0] != "_")})
        sizes = Counter({name: float(units.get(name, samples)) for name in terms})
        return {name: float(terms[name]) * size for name, size in sizes.items()} | {_TERM_SIZES: sizes}

    def score(self, counts: Counts) -> dict[str, Any]:
        if _TERM_SIZES not in counts:
            return {name: float(total) / counts["samples"] for name, total in counts.items()}
        sizes = counts[_TERM_SIZES]
        names = sorted(counts.keys() - {_TERM_SIZES, "samples"})
        means = {name: counts[name] / (sizes[name] or (1 if name in sizes else counts["samples"])) for name in names}
        return {"loss": total_of({name: means[name] for name in sizes})} | {k.lstrip("_"): v for k, v in means.items()}

    def validated(self, metrics: Mapping[str, Any]) -> None:
        """Hear of each validation, to change the state that `state_dict` returns."""

    def closing_panels(self, panels: Sequence[Panel]) -> Sequence[Panel]:
        """The report's panels, from the best validation's. The main process calls it once the weights are saved."""
        return panels

    def subject(self) -> Subject:
        """What the report's verdict may say of the scores and the data."""
        return Subject()

    def state_dict(self) -> dict[str, Any]:
        """State to checkpoint beside the model's: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def prepare(self, context: "Context") -> TrainConfig:
        """Before all else, read and check the data, and return `context.config` with open settings chosen."""
        return context.config

    def fingerprint(self) -> Mapping[str, str]:
        """A digest for each item of the data, by name. A resumed run names the items that changed."""
        return {}

    def describe(self) -> dict[str, Any]:
        """What `model.json` must hold to rebuild the model. A run resumes only while this stays the same."""
        return {}
