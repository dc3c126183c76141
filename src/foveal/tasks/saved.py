"""A trained model, as `foveal.load` returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn
from torch.utils.data import Dataset

from foveal.data.findings import Findings
from foveal.data.splits import split_named
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.task import Task
from foveal.engine.weights import read_weights
from foveal.engine.world import joined
from foveal.errors import UsageError
from foveal.files import plain
from foveal.report.reporter import Reporter
from foveal.tasks.outputs import Inputs

Result = TypeVar("Result")


class Model(ABC, Generic[Result]):
    """Needs only the run's `model.json` and `model.safetensors`."""

    classes: list[str]
    module: nn.Module
    """The network, in eval mode."""
    _batch_size = 16
    _input = "image"
    _flags: tuple[str, ...] = ()
    """The flags of `eval` and `predict` that are for its task: attributes, or else arguments."""

    def __init__(self, folder: Path, description: dict[str, Any], device: str = "auto") -> None:
        self._folder, self._hardware = RunFolder(folder), Hardware.for_inference(device)
        try:
            self.classes = description["classes"]
            self.module = self._build(description)
            self.module.load_state_dict(read_weights(self._folder.best))
        except (KeyError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"{self._folder.description} does not describe {self._folder.best}: {str(error)[:200]}\n"
                "Copy both files from one run."
            ) from error
        self.module.to(self._hardware.device).eval().requires_grad_(False)

    @abstractmethod
    def predict(self, inputs: Any, /) -> list[Result]:
        """One result for each input."""

    @abstractmethod
    def write_predictions(self, inputs: Inputs, out: str | Path, draw: bool = False) -> int:
        """Do what `foveal predict` does. Returns for how many inputs."""

    def evaluate(self, data: str | Path, split: str | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """The metrics of a whole split: `val` by default, or all of a folder that has no splits."""
        return self._measured(data, split, batch_size)

    def _measured(self, data: str | Path, split: str | None, batch_size: int | None, **options: Any) -> dict[str, Any]:
        """`options` are attributes to set on the task."""
        if split is not None and split != "all" and split_named(split) is None:
            raise UsageError(f"--split is train, val, test or all, not {split!r}.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {batch_size}.")
        with joined(self._hardware.device) as world, Reporter(silent=not world.is_main) as reporter:
            task, dataset, findings = self._labelled(Path(data), split and (split_named(split) or split))
            reporter.tell(findings)
            vars(task).update(options)
            evaluator = Evaluator(task, self.module, self._hardware, world, reporter, batch_size or self._batch_size)
            counts = evaluator.counts(dataset)
        return plain({**task.score(counts), "samples": counts["samples"]})

    def _default_split(
        self, named: set[str | None], digests: Mapping[str, Callable[[], str | None]], findings: Findings
    ) -> str:
        """Data without splits is scored whole, unless the run trained on it: then only its held-out part is."""
        if named & {"train", "val"}:
            return "val"
        if "test" in named:
            raise UsageError("The data has only a test split. Pass --split test.")
        if self._was_trained_on(digests):
            return "val"
        findings.notes.append("The data has no splits, so all of it is scored.")
        return "all"

    def _was_trained_on(self, digests: Mapping[str, Callable[[], str | None]]) -> bool:
        recorded = self._folder.recorded_data()
        shared = [name for name in digests if name in recorded]
        return any(digests[name]() == recorded[name].partition(" ")[0] for name in shared[:20])

    @abstractmethod
    def _build(self, description: dict[str, Any]) -> nn.Module: ...

    @abstractmethod
    def _labelled(self, data: Path, split: str | None) -> tuple[Task, Dataset[Any], Findings]: ...
