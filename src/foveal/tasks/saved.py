"""A trained model, as `foveal.load` returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn
from torch.utils.data import Dataset

from foveal.base.errors import UsageError, some
from foveal.datasets import Need
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelOptions
from foveal.datasets.findings import Findings
from foveal.datasets.history import History
from foveal.datasets.scoring import check_for_scoring
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.task import Task
from foveal.engine.thumbnails import read_history
from foveal.engine.weights import read_weights
from foveal.engine.world import joined
from foveal.predict.inputs import Inputs
from foveal.predict.signature import Signature
from foveal.report.reporter import Reporter

Result = TypeVar("Result")


class Model(ABC, Generic[Result]):
    """Needs only the run's `model.json` and `model.safetensors`, or else an exported file."""

    classes: list[str]
    module: nn.Module
    """The network, in eval mode."""
    _architecture: Callable[..., Any]
    _batch_size = 16
    _input = "image"
    _flags: tuple[str, ...] = ()
    """The flags of `eval` and `predict` that are for its task: attributes, or else arguments."""

    def __init__(
        self, path: Path, description: dict[str, Any], device: str = "auto", exported: nn.Module | None = None
    ) -> None:
        """`exported` is the network of the ONNX file at `path`, which has its own device."""
        self._folder, self._description = RunFolder(path), description
        self._hardware = Hardware.for_inference("cpu" if exported else device)
        try:
            self.classes, architecture = description["classes"], self._architecture(**description["architecture"])
            if exported:
                self.module, exported.architecture = exported, architecture
            else:
                self.module = self._build(architecture)
                self.module.load_state_dict(read_weights(self._folder.best))
        except (KeyError, TypeError, RuntimeError) as error:
            if exported:
                raise UsageError(f"The metadata of {path} is incomplete: {error}. Export it again.") from error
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
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {batch_size}.")
        with joined(self._hardware.device) as world, Reporter(silent=not world.is_main) as reporter:
            task, dataset, findings = self._labelled(Path(data), split, None)
            reporter.tell(findings)
            vars(task).update(options)
            evaluator = Evaluator(task, self.module, self._hardware, world, reporter, batch_size or self._batch_size)
            return evaluator.metrics(evaluator.counts(dataset))

    def _note_unknown(self, unknown: list[str], are_all: bool, data: Path, findings: Findings) -> None:
        """Of the classes that only the data has."""
        if are_all:
            raise UsageError(f"{data} has the classes {some(unknown)}, and the model knows only {some(self.classes)}.")
        if unknown:
            findings.warnings.append(
                f"The model does not know these classes, so they count as wrong: {some(unknown, 20)}."
            )

    def _history(self, findings: Findings) -> History:
        """An exported file holds the digests of its run's images, and a run their thumbnails too."""
        if "trained_on" not in self._description:
            return read_history(self._folder, findings.warnings.append)
        return History.of_export(self._description["trained_on"], self._description.get("held_out", ()))

    @property
    def _label_options(self) -> LabelOptions:
        labels = self._description.get("labels", {})
        return LabelOptions(tuple(labels.get("mask_values", ())) or None, labels.get("ignore"))

    def _checked(self, data: Path, need: Need, split: str | None, limit: int | None, **options: Any) -> CheckedSet:
        """The images to score, with their labels read as the run read its own."""
        remarks = Findings()
        checked = check_for_scoring(data, need, self._label_options, split, self._history(remarks), limit, **options)
        checked.findings.warnings += remarks.warnings
        return checked

    def _for_export(self, signature: Signature) -> dict[str, Any]:
        """`model.json`, but with the steps that are left to whoever runs the file, and the digests of its images."""
        kept = {key: value for key, value in self._description.items() if key != "format"}
        steps = {"channels": "RGB", "range": [0, 1]} | signature.preprocessing
        history = self._history(Findings())
        trained_on, held_out = history.digests("train"), history.digests("val")
        return kept | {"preprocessing": steps, "trained_on": trained_on, "held_out": held_out}

    @abstractmethod
    def _build(self, architecture: Any) -> nn.Module: ...

    @abstractmethod
    def _signature(self) -> Signature:
        """Of the network's `infer`. A `UsageError` says why it cannot be exported."""

    @abstractmethod
    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[Task, Dataset[Any], Findings]:
        """A split, or a fixed sample of about `limit` from it."""
