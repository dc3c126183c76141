"""Training a built-in task, and reading its settings from a file. Importing this loads neither NumPy nor PyTorch."""

from pathlib import Path
from typing import Any

from foveal.base.errors import UsageError, import_extra
from foveal.base.files import require_version
from foveal.base.process import Clock
from foveal.base.settings import read_toml
from foveal.engine.config import BUDGETS, TrainConfig
from foveal.engine.folder import RECIPE_FORMAT, Run
from foveal.recipe.config import TaughtConfig
from foveal.recipe.spec import TaskSpec

_RECIPE = ("model", "pretrained", "tune_layers", "optimizer", "teacher")


def fit(spec: TaskSpec, data: Path, config: TrainConfig, clock: Clock) -> Run:
    from foveal.engine.trainer import Trainer

    if not (isinstance(config, TaughtConfig) and config.latency):
        return Trainer(spec.task_on(data), config, data=data, clock=clock).fit()
    import_extra("onnxscript", "export", "--latency")
    from foveal.workflows.latency import LatencyTarget

    target = LatencyTarget(spec, data, config, clock)
    run = Trainer(spec.task_on(data), target.settled(), data=data, clock=clock).fit()
    target.check()
    return run


def settings_in(path: Path, spec: TaskSpec, overrides: dict[str, Any]) -> dict[str, Any]:
    """The checked settings of a TOML file, without those that the `overrides` make void."""
    settings = read_toml(path)
    if isinstance(run := settings.get("run"), dict):  # it is a run's own config.toml
        require_version(path, run.get("format"), RECIPE_FORMAT)
        # Its choices were made for its own model and way of training.
        is_other_recipe = any(overrides.get(name, settings.get(name)) != settings.get(name) for name in _RECIPE)
        stale = set(run.get("chosen", ())) - set(BUDGETS) if is_other_recipe else set()
        settings = {name: value for name, value in settings.items() if name not in {"run", *stale}}
    if any(overrides.get(name) is not None for name in BUDGETS):
        settings = {name: value for name, value in settings.items() if name not in BUDGETS}
    try:
        spec.config.from_values({"out": "unused", **settings})
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return settings
