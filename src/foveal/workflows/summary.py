"""What a run's folder or an exported file says of itself, for `foveal compare`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from foveal.base.errors import UsageError
from foveal.base.settings import Settings
from foveal.datasets.splits import FingerprintEntry
from foveal.engine.config import TrainConfig
from foveal.engine.folder import Recipe, RunFolder, read_recipe, shown
from foveal.tasks import TASKS
from foveal.tasks.classify.scoring import MULTI_LABEL_METRIC
from foveal.tasks.outline.config import AdaptConfig
from foveal.workflows.model import load

_SETTINGS_IN_AN_ARCHITECTURE = {"model": "backbone", "size": "size", "blocks": "blocks"}


@dataclass
class Summary:
    """One model of a comparison. What is unknown is None or empty, and `notes` say why."""

    path: Path
    task: str
    state: Literal["finished", "unfinished", "exported", "weights only"]
    settings: dict[str, Any]
    """Every setting that can affect the weights, with None for one that is unset."""
    metric: str | None = None
    """The task's main score. A user's own task does not store which that is."""
    scores: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    samples: int | None = None
    """How many samples the scores are of."""
    steps: int | None = None
    train_seconds: float | None = None
    megabytes: float | None = None
    milliseconds: float | None = None
    timed_in: str | None = None
    """What ran the network when it was timed."""
    notes: list[str] = field(default_factory=list)
    data: Path | None = None
    items: dict[str, FingerprintEntry] = field(default_factory=dict)
    """The files that the run trained and validated on, by name."""

    @property
    def name(self) -> str:
        return shown(self.path)

    @property
    def validated_on(self) -> dict[str, FingerprintEntry]:
        """The items of val, or all of them where a task records no splits."""
        return {name: entry for name, entry in self.items.items() if entry.split in ("val", None)}

    def set_scores(self, metrics: Mapping[str, Any], intervals: Mapping[str, list[float]]) -> None:
        """Keep the overall scores, the main one first. Other whole numbers are counts."""
        names = [name for name, value in metrics.items() if isinstance(value, float) or name in intervals]
        self.scores = {name: metrics[name] for name in sorted(names, key=lambda name: name != self.metric)}
        self.intervals = dict(intervals)
        self.samples = metrics.get("samples")

    def as_json(self) -> dict[str, Any]:
        facts = {name: value for name, value in vars(self).items() if name not in ("path", "data", "items")}
        return {"run": self.name, **facts}


def summarise(path: Path, with_scores: bool) -> Summary:
    """Without `with_scores`, those that a run has stored are left out."""
    folder = RunFolder(path)
    if path.suffix.lower() == ".onnx" and path.is_file():
        summary = _of_model(path, load(path, "cpu").predictor.description.as_json(), "exported")
    elif folder.config.is_file():
        summary = _of_run(folder, with_scores)
    else:
        summary = _of_model(path, folder.read_description(), "weights only")
    if with_scores and summary.state in ("exported", "weights only"):
        summary.notes.append("It holds no scores; --data measures them.")
    if path.is_file() or folder.best.is_file():
        summary.megabytes = (RunFolder(path).best if path.is_dir() else path).stat().st_size / 1e6
    return summary


def _of_model(path: Path, description: Mapping[str, Any], state: Literal["exported", "weights only"]) -> Summary:
    task = str(description.get("task"))
    built = description.get("architecture", {}) if task in TASKS else {}
    settings = {name: built[key] for name, key in _SETTINGS_IN_AN_ARCHITECTURE.items() if key in built}
    return Summary(path, task, state, settings, MULTI_LABEL_METRIC if built.get("multi_label") else _main_metric(task))


def _of_run(folder: RunFolder, with_scores: bool) -> Summary:
    described = _of_model(folder.path, folder.read_description(), "weights only")
    recipe = read_recipe(folder.config)
    run = folder.finished()
    state: Literal["finished", "unfinished"] = "finished" if run else "unfinished"
    settings = ({"data": shown(recipe.data)} if recipe.data else {}) | described.settings | _settings_of(recipe)
    summary = Summary(folder.path, described.task, state, settings, described.metric, data=recipe.data)
    summary.items = {name: FingerprintEntry.parse(text) for name, text in folder.recorded_data().items()}
    last = _newest_record(folder, "seconds")
    summary.steps = run.steps if run else last.get("step", 0)
    summary.train_seconds = last.get("seconds")
    if not run:
        summary.notes.append(f"It has done {last.get('progress', 0):.0%} of its budget.")
    if not with_scores:
        return summary

    if run:
        summary.set_scores(run.metrics, run.intervals)
        if summary.scores and not run.intervals:
            summary.notes.append("Its scores are its best validation as measured, which flatters them.")
    elif validation := _newest_record(folder, "val"):
        summary.set_scores(validation["val"], {})
        summary.notes.append(f"Its scores are those of its latest validation, at step {validation['step']:,}.")
    if not summary.scores:
        summary.notes.append("It has not been validated.")
    return summary


def _main_metric(task: str) -> str | None:
    return TASKS[task].scoring.load().metric if task in TASKS else None


def _settings_of(recipe: Recipe) -> dict[str, Any]:
    """A setting that is newer than the run has its default. Those that only say where it ran are left out."""
    configs: dict[str, type[Settings]] = {name: spec.config for name, spec in TASKS.items()} | {"adapt": AdaptConfig}
    declared = configs.get(recipe.task, TrainConfig).declared()
    defaults = {
        name: list(each.default) if each.is_tuple and each.default is not None else each.default
        for name, each in declared.items()
    }
    values = defaults | json.loads(json.dumps(recipe.settings, default=str))  # TOML also has dates
    return {name: value for name, value in values.items() if not (name in declared and declared[name].may_change)}


def _newest_record(folder: RunFolder, key: str) -> dict[str, Any]:
    """The last record that has `key`, or an empty one."""
    return next((record for record in _records_backwards(folder) if key in record), {})


def _records_backwards(folder: RunFolder) -> Iterator[dict[str, Any]]:
    content = folder.metrics.read_bytes() if folder.metrics.is_file() else b""
    for line in reversed(content.split(b"\n")[:-1]):  # a running trainer may be in the middle of the last line
        try:
            yield json.loads(line)
        except ValueError as error:
            raise UsageError(f"{folder.metrics} is damaged: {error}. Restore it from a copy.") from error
