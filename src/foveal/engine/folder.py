"""The run folder: who may write to it, and whether a command continues the run that it holds."""

import contextlib
import dataclasses
import itertools
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from foveal.base.errors import UsageError, some
from foveal.base.files import PARTIAL_SUFFIX, locked, read_json, require_version, write_json, write_text
from foveal.base.settings import Settings, read_toml
from foveal.report.verdict import Verdict

S = TypeVar("S", bound=Settings)
RECIPE_FORMAT = 2
"""The version of `config.toml`. In version 1, `flip` was true unless the user had turned it off."""
MODEL_FORMAT = 2
"""The version of `model.json`. It has keys that change predictions, which a reader of version 1 would pass over."""
_DATA_FORMAT = 2
"""The version of `data.json`. Since version 2, it lists all files of a run that reads only a sample."""
_RESULT_FORMAT = 2
"""The version of `result.json`. In version 1, `metrics` was the best validation as measured, with no interval."""
_OUTPUTS = [
    "model.safetensors",
    "model.json",
    "last.safetensors",
    "result.json",
    "data.json",
    "trained.thumbnails",
    "metrics.jsonl",
    "report.html",
    "replay.crops",
    "checkpoints",
    "snapshots",
    "tensorboard",
    "uploads",
    "cache",
]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    steps: int
    metrics: dict[str, Any]
    """The scores of the best weights, less what picking them added; empty if the task has no validation data."""
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """The low and the high end of each score's 95% interval."""
    best_validation: dict[str, Any] = field(default_factory=dict)
    """The metrics of the best weights as they were measured, which `eval` gives too."""
    verdict: Verdict = field(default_factory=Verdict)
    """What the scores mean and what to do next, in plain words."""

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


@dataclass(frozen=True)
class Recipe:
    """What `config.toml` holds."""

    task: str
    data: Path | None
    settings: dict[str, Any]
    chosen: list[str] = field(default_factory=list)
    """The settings that foveal chose, because the user left them open."""


def read_recipe(path: Path) -> Recipe:
    settings = read_toml(path)
    run = settings.pop("run", None)
    run = run if isinstance(run, dict) else {}
    require_version(path, run.get("format"), RECIPE_FORMAT)
    data = Path(run["data"]) if "data" in run else None
    chosen = run.get("chosen", [])
    if run["format"] == 1:  # these had fixed defaults
        fixed = {"flip": True, "optimizer": "adamw", "vertex_temperature": 0.2, "offset_temperature": 0.5}
        chosen += [name for name, value in fixed.items() if settings.get(name) == value]
    return Recipe(run.get("task", ""), data, settings, chosen)


class RunFolder:
    def __init__(self, path: Path, flag: str = "--out") -> None:
        self.path = path
        self._flag = flag
        self.quoted = shlex.quote(shown(path))
        self.config = path / "config.toml"
        self.best = path / "model.safetensors"
        self.last = path / "last.safetensors"
        self.description = path / "model.json"
        self.checkpoints = path / "checkpoints"
        self.snapshots = path / "snapshots"
        self.cache = path / "cache"
        self.result = path / "result.json"
        self.metrics = path / "metrics.jsonl"
        self._manifest = path / "data.json"

    def snapshot(self, name: str) -> Path:
        return self.snapshots / f"{name}.safetensors"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and remove what a killed one had half written."""
        with locked(self.path / ".lock", self._flag):
            for folder in (self.path, self.checkpoints, self.snapshots, self.cache):
                for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    partial.unlink()
            yield

    def settings_to_go_on_with(self, task: str, data: Path | None, asked: S) -> S | None:
        """The stored settings if `asked` names the run that is here; None if there is no run here."""
        if not self.config.exists():
            if taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise UsageError(f"{self.path} is not a run but holds {some(taken)}. Pass another --out.")
            return None
        recipe = read_recipe(self.config)
        differences = [f"the task is {task} and was {recipe.task}"] if task != recipe.task else []
        # An unfinished run may follow its data to another place, once that is seen to be the same data.
        if data and recipe.data and data.resolve() != recipe.data.resolve() and self.result.exists():
            differences.append(f"the data is {data} and was {recipe.data}")
        if not differences:
            stored = type(asked).from_values(recipe.settings)
            values = {}
            for name, each in asked.declared().items():
                new, old = getattr(asked, name), getattr(stored, name)
                values[name] = new if each.may_change else old
                if new != values[name] and not (new is None and name in recipe.chosen):
                    differences.append(f"{each.flag} is {_or_unset(new)} and was {_or_unset(old)}")
        if differences:
            raise UsageError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}.\n"
                f"Pass another --out, or go on with that run: foveal resume {self.quoted}"
            )
        return type(asked)(**values)

    def write_recipe(self, task: str, data: Path | None, asked: Settings, resolved: Settings) -> None:
        settings = resolved.as_toml()
        chosen = [name for name in settings if getattr(asked, name) is None]
        run = {"format": RECIPE_FORMAT, "task": task, **({"data": str(data)} if data else {}), "chosen": chosen}
        write_text(self.config, tomli_w.dumps({**settings, "run": run}))

    def move_data(self, data: Path) -> None:
        table = read_toml(self.config)
        table["run"]["data"] = str(data)
        write_text(self.config, tomli_w.dumps(table))

    def describe_model(self, description: dict[str, Any]) -> None:
        """Write `model.json`. A description that was read from another run keeps that run's format version."""
        write_json(self.description, {"format": MODEL_FORMAT, **description})

    def read_description(self) -> dict[str, Any]:
        if not self.description.is_file():
            hint = f"has no {self.description.name}" if self.path.is_dir() else "is not a folder"
            raise UsageError(f"{self.path} {hint}. Name a run: the --out of a train command.")
        return read_json(self.description, MODEL_FORMAT)

    def differences_from(self, description: Mapping[str, Any]) -> list[str]:
        """The keys in which `description` is not the stored one. That may lack inner keys that were added later."""
        stored = self.read_description()
        now = json.loads(json.dumps(description))
        if stored["format"] < MODEL_FORMAT:  # it may lack outer keys too
            now = _with_keys_of(stored, now)
        return [key for key, value in now.items() if stored.get(key) != _with_keys_of(stored.get(key), value)]

    def record_data(self, fingerprint: Mapping[str, str], files: Mapping[str, str] | None = None) -> None:
        """Write `data.json`. `files` lists the whole data, for a run whose `fingerprint` is only of a sample."""
        listing = {} if files is None else {"files": files}
        write_json(self._manifest, {"format": _DATA_FORMAT, "items": fingerprint, **listing}, indent=0)

    def recorded_data(self) -> dict[str, str]:
        return self._recorded().get("items", {})

    def recorded_files(self) -> dict[str, str] | None:
        return self._recorded().get("files")

    def _recorded(self) -> dict[str, Any]:
        return read_json(self._manifest, _DATA_FORMAT) if self._manifest.exists() else {}

    def finish(self, run: Run) -> None:
        scores = {"metrics": run.metrics, "intervals": run.intervals, "best_validation": run.best_validation}
        verdict = dataclasses.asdict(run.verdict)
        write_json(self.result, {"format": _RESULT_FORMAT, "steps": run.steps, **scores, "verdict": verdict})

    def finished(self) -> Run | None:
        if not self.result.exists():
            return None
        result = read_json(self.result, _RESULT_FORMAT)
        best_validation = result.get("best_validation", result["metrics"])
        verdict = Verdict.from_json(result.get("verdict", {}))
        return Run(self.path, result["steps"], result["metrics"], result.get("intervals", {}), best_validation, verdict)

    def with_paths(self, verdict: Verdict) -> Verdict:
        """A verdict on this run, with commands that can be typed here."""
        data = shlex.quote(shown(read_recipe(self.config).data or Path()))
        return verdict.with_paths(RUN=self.quoted, NEW_RUN=self.successor, DATA=data)

    @property
    def successor(self) -> str:
        """A free name beside this one for a run that goes on from it, quoted for a shell."""
        names = (f"{self.path.name}-{number}" for number in itertools.count(2))
        return shlex.quote(shown(next(path for path in map(self.path.with_name, names) if not path.exists())))


def shown(path: Path) -> str:
    """A path as its user would type it here."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _with_keys_of(pattern: Any, value: Any) -> Any:
    """`value` without the keys that `pattern` lacks."""
    if not (isinstance(pattern, dict) and isinstance(value, dict)):
        return value
    return {key: _with_keys_of(pattern[key], each) for key, each in value.items() if key in pattern}


def _or_unset(value: Any) -> Any:
    return "unset" if value is None else value
