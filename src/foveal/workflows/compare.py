"""`foveal compare`: the settings, scores and costs of several models, and what keeps them from being comparable."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES
from foveal.base.grouping import grouped
from foveal.datasets.splits import History, stable_rank
from foveal.engine.checkpoints import read_history
from foveal.engine.estimate import Contest
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder, shown
from foveal.engine.hardware import Hardware, choose_device
from foveal.engine.world import World
from foveal.nn.inference import TorchNetwork
from foveal.predict.onnx import ENGINES, OnnxFile
from foveal.predict.predictor import ImagePredictor, Predictor
from foveal.predict.speed import milliseconds
from foveal.recipe.scoring import Request, ScoredImages
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS
from foveal.workflows.evaluate import history_of
from foveal.workflows.model import load
from foveal.workflows.summary import Summary, summarise

_TIMED_IMAGES = 5
"""Enough for a median that one odd image does not move, and few enough for a model that takes a second each."""
_ON_ONE_SPLIT = "Pass --data to score them all on the same split."


def compare(paths: Sequence[Path], data: Path | None, split: str | None, speed: bool, device: str) -> dict[str, Any]:
    """What `foveal compare --json` prints. A model that cannot be scored or timed keeps its row, with the reason."""
    if split and not data:
        raise UsageError("--split names a split of --data. Pass --data too.")
    if data and not data.exists():
        raise UsageError(f"--data {data} does not exist.")
    choose_device(_for_pytorch(device))
    models, warnings = _summaries(paths, with_scores=data is None)
    by_task = grouped(models, lambda model: model.task)
    if len(by_task) > 1:
        warnings.append(f"The tasks differ, so their scores do not compare: {_listed(by_task)}.")
    with Reporter() as reporter:
        bench = _Bench(device, reporter, notes=[], warnings=warnings, images={})
        if data:
            bench.score(by_task, data, split)
        else:
            bench.notes.append("Scores are each run's own, on its val split. Brackets hold 95% intervals.")
            warnings += [warning for peers in by_task.values() for warning in _unlike_validations(peers)]
        if speed:
            bench.time(models)
    notes = [f"{model.name}: {' '.join(model.notes)}" for model in models if model.notes]
    return {
        "runs": [model.as_json() for model in models],
        "differing_settings": _differing_settings(models),
        "warnings": list(dict.fromkeys(warnings)),
        "notes": [*dict.fromkeys(bench.notes), *notes],
    }


def _for_pytorch(device: str) -> str:
    """Beside an exported file under a named engine, a run is on the CPU too."""
    return "cpu" if device in ENGINES else device


def _summaries(paths: Sequence[Path], with_scores: bool) -> tuple[list[Summary], list[str]]:
    """The models, and a warning for each other path, since `runs/*` may also match logs and data."""
    if not paths:
        raise UsageError("Name the runs to compare, as in foveal compare runs/*")
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"There is no {some(missing)}. Name runs, or files that foveal export wrote.")
    models, faults = [], []
    for path in dict.fromkeys(paths):
        try:
            models.append(summarise(path, with_scores))
        except UsageError as error:
            holds_runs = path.is_dir() and any(path.glob("*/model.json"))
            faults.append(f"{path} is a folder of runs. Name them as {path / '*'}" if holds_runs else str(error))
    if not models:
        raise UsageError("\n".join(faults))
    return models, [f"Left out: {fault}" for fault in faults]


def _differing_settings(models: Sequence[Summary]) -> list[str]:
    """The settings that have several values among the models that have the setting at all."""
    values: dict[str, list[Any]] = {}
    for model in models:
        for name, value in model.settings.items():
            values.setdefault(name, []).append(value)
    return [name for name, (first, *others) in values.items() if any(other != first for other in others)]


def _unlike_validations(peers: Sequence[Summary]) -> Iterator[str]:
    """Why the stored scores of one task's runs do not compare. Files are known by content, wherever they lie."""
    scored = [model for model in peers if model.scores]
    if len(scored) < 2:
        return
    advice = _ON_ONE_SPLIT if scored[0].task in TASKS else ""
    known = [model for model in scored if model.validated_on]
    if unknown := [model.name for model in scored if not model.validated_on]:
        yield f"There is no record of what {some(unknown)} validated on, so the data may differ. {advice}".strip()
    by_files = grouped(known, lambda model: frozenset(entry.digest for entry in model.validated_on.values()))
    by_labels = grouped(known, lambda model: frozenset(model.validated_on.values()))
    by_samples = grouped(scored, lambda model: counted(model.samples or 0, "sample"))
    for groups, what in ((by_files, "different data"), (by_labels, "the same files with different labels")):
        if len(groups) > 1:
            sides = " against ".join(some(model.name for model in group) for group in groups.values())
            yield f"These runs were validated on {what}, so their scores do not compare: {sides}. {advice}".strip()
            return
    if len(by_samples) > 1:
        yield f"These runs were validated on samples of different size: {_listed(by_samples)}. {advice}".strip()


def _listed(groups: dict[str, list[Summary]]) -> str:
    return "; ".join(f"{key} ({some(model.name for model in group)})" for key, group in groups.items())


@dataclass
class _Bench:
    """Measures models here and now. One is in memory at a time."""

    device: str
    reporter: Reporter
    notes: list[str]
    warnings: list[str]
    images: dict[Path, list[Path]]
    """The files to time models on, by the data that they are from. Models of the same data share them."""
    data: Path | None = None

    def score(self, by_task: dict[str, list[Summary]], data: Path, split: str | None) -> None:
        self.data = data
        faults = []
        for peers in by_task.values():
            # With its own history, each would leave out other images of data that has no val split.
            history = History.joined(list(map(self._history, peers)))
            for model in peers:
                try:
                    self._score(model, data, split, history)
                except UsageError as error:
                    model.notes.append(f"It was not scored: {error}")
                    faults.append(f"{model.name}: {error}")
        if len(faults) == sum(map(len, by_task.values())):
            raise UsageError("\n".join([f"None of the models can be scored on {data}.", *faults]))
        self.notes[:0] = [
            f"Scores were measured now, on {shown(data)}{f', split {split}' if split else ''}. An image that any model "
            "of a task trained on counts as trained on for all. Brackets hold 95% intervals."
        ]

    def _history(self, model: Summary) -> History:
        if model.state == "exported":
            return history_of(load(model.path, "cpu").predictor.description, model.path, self.warnings.append)
        return read_history(RunFolder(model.path), self.warnings.append)

    def _score(self, model: Summary, data: Path, split: str | None, history: History) -> None:
        predictor = self._predictor(model)
        spec = TASKS[model.task]
        request = Request(spec, predictor, history, data, split, None, spec.eval_flags())
        scoring, findings = spec.scoring.load().requested(request)
        if findings.errors:
            raise UsageError(" ".join(findings.errors))
        self.notes += findings.notes
        self.warnings += findings.warnings
        self.reporter.note(f"Scoring {model.name}.")
        network = predictor.network
        hardware = Hardware(network.device) if isinstance(network, TorchNetwork) else Hardware()
        evaluator = Evaluator(scoring, predictor, hardware, World(), self.reporter, predictor.batch_size)
        _, metrics, by_part = evaluator.validate(scoring.data)
        model.set_scores(metrics, Contest([by_part]).estimate().intervals if by_part else {})
        if isinstance(scoring.data, ScoredImages) and not self.images.get(data):
            self.images[data] = _a_few({image.name: image.files[0] for image in scoring.data.images})

    def time(self, models: Sequence[Summary]) -> None:
        timed: dict[Path, list[Summary]] = {}
        for model in models:
            try:
                predictor = self._predictor(model)
                if not isinstance(predictor, ImagePredictor):
                    raise UsageError(f"{model.task} takes more than an image.")
                data = self._data_to_time_on(model, models)
                self.reporter.note(f"Timing {model.name}.")
                model.milliseconds = milliseconds(predictor, self.images[data])
            except UsageError as error:
                model.notes.append(f"It was not timed: {error}")
                continue
            network = predictor.network
            assert isinstance(network, OnnxFile | TorchNetwork)
            model.timed_in = network.engine if isinstance(network, OnnxFile) else f"PyTorch, {network.device}"
            timed.setdefault(data, []).append(model)
        sources = {f"{counted(len(self.images[data]), 'image')} of {shown(data)}": own for data, own in timed.items()}
        if sources:
            self.notes.append(
                "Milliseconds were measured now, on this machine: the median from an image file to its result, one "
                f"image at a time, on {_listed(sources) if len(sources) > 1 else some(sources)}."
            )

    def _data_to_time_on(self, model: Summary, models: Sequence[Summary]) -> Path:
        """`--data`, or the run's own. A model that records none takes that of the first run of its task."""
        if self.data and self.images.get(self.data):
            return self.data
        run = model if model.data else next((each for each in models if each.data and each.task == model.task), None)
        if not (run and run.data):
            raise UsageError("it does not record where its images are. Pass --data.")
        if not self.images.get(run.data):
            root = run.data if run.data.is_dir() else run.data.parent
            self.images[run.data] = _a_few({name: root / name for name in run.validated_on or run.items})
        if not self.images[run.data]:
            raise UsageError(f"its image files are not in {shown(run.data)}. Pass --data.")
        return run.data

    def _predictor(self, model: Summary) -> Predictor[Any, Any]:
        if model.task not in TASKS:
            raise UsageError(f"{model.task} is not built in, so only its own program can run it.")
        if model.megabytes is None:
            raise UsageError("it has no weights yet.")
        device = self.device if model.state == "exported" else _for_pytorch(self.device)
        return load(model.path, device).predictor


def _a_few(files: dict[str, Path]) -> list[Path]:
    """The same few image files on every machine, of those that are there."""
    shuffled = (files[name] for name in sorted(files, key=stable_rank))
    present = (path for path in shuffled if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file())
    return list(itertools.islice(present, _TIMED_IMAGES))
