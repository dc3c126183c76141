"""A trained model, as `foveal.load` returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn
from torch.utils.data import Dataset

from foveal.data.findings import Findings
from foveal.data.splits import split_named, stable_rank
from foveal.deploy.signature import Signature
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.task import Task
from foveal.engine.weights import read_weights
from foveal.engine.world import joined
from foveal.errors import UsageError, some
from foveal.files import plain
from foveal.report.reporter import Reporter
from foveal.tasks.outputs import Inputs

Result = TypeVar("Result")
_WITNESSES = 20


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
        if split is not None and split != "all" and split_named(split) is None:
            raise UsageError(f"--split is train, val, test or all, not {split!r}.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {batch_size}.")
        with joined(self._hardware.device) as world, Reporter(silent=not world.is_main) as reporter:
            task, dataset, findings = self._labelled(Path(data), split and (split_named(split) or split), None)
            reporter.tell(findings)
            vars(task).update(options)
            evaluator = Evaluator(task, self.module, self._hardware, world, reporter, batch_size or self._batch_size)
            counts = evaluator.counts(dataset)
        return plain({**task.score(counts), "samples": counts["samples"]})

    def _note_unknown(self, unknown: list[str], are_all: bool, data: Path, findings: Findings) -> None:
        """Of the classes that only the data has."""
        if are_all:
            raise UsageError(f"{data} has the classes {some(unknown)}, and the model knows only {some(self.classes)}.")
        if unknown:
            findings.warnings.append(
                f"The model does not know these classes, so they count as wrong: {some(unknown, 20)}."
            )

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
        witnesses = self._description.get("trained_on") or self._witnesses()
        shared = [name for name in digests if _hidden(name) in witnesses]
        return any(digests[name]() == witnesses[_hidden(name)] for name in shared[:_WITNESSES])

    def _witnesses(self) -> dict[str, str]:
        """The digest of each file that the run read, by the digest of its name."""
        return {_hidden(name): facts.partition(" ")[0] for name, facts in self._folder.recorded_data().items()}

    def _for_export(self, signature: Signature) -> dict[str, Any]:
        """`model.json`, but with the steps that are left to whoever runs the file, and a few of `data.json`."""
        kept = {key: value for key, value in self._description.items() if key != "format"}
        steps = {"channels": "RGB", "range": [0, 1]} | signature.preprocessing
        return kept | {"preprocessing": steps, "trained_on": dict(sorted(self._witnesses().items())[:_WITNESSES])}

    @abstractmethod
    def _build(self, architecture: Any) -> nn.Module: ...

    @abstractmethod
    def _signature(self) -> Signature:
        """Of the network's `infer`. A `UsageError` says why it cannot be exported."""

    @abstractmethod
    def _labelled(self, data: Path, split: str | None, limit: int | None) -> tuple[Task, Dataset[Any], Findings]:
        """A split, or a fixed sample of about `limit` from it."""


def _hidden(name: str) -> str:
    return stable_rank(name)[:8].hex()
