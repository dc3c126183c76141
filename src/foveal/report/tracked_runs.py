"""A run as MLflow and Weights & Biases keep it. Only the uploader's process imports those libraries."""

import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from foveal.report.upload import Outcome

_MLFLOW_DEFAULT_EXPERIMENT = "0"
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_WANDB_EXIT_CODE = {"finished": 0, "stopped": 255, "failed": 1}
"""W&B shows a run that exits with 255 as killed."""


class Row(NamedTuple):
    """A line of `metrics.jsonl`. Two may have the same step, where a stage is validated without taking any."""

    number: int
    step: int
    seconds: float
    scalars: dict[str, float]


class TrackedRun(Protocol):
    """It is opened with a name, and with its `id` and `records` from earlier. If that run is gone, it is a new one."""

    id: str
    records: int
    """How many rows are safely stored."""
    place: str
    """Where a user finds the run."""

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Store the settings that it does not have yet."""

    def add(self, rows: Sequence[Row]) -> None: ...

    def add_results(self, scores: Mapping[str, float], report: Path) -> None: ...

    def end(self, outcome: Outcome) -> None: ...


class MlflowRun:
    def __init__(self, name: str, id: str | None, records: int) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        earlier = self._find(id) if id else None
        run = earlier or self._client.create_run(self._experiment(), run_name=name)
        self.id: str = run.info.run_id
        self.records = records if earlier else 0
        store = re.sub(r"//[^/]*@", "//", mlflow.get_tracking_uri())  # without any password
        self.place = f"run {self.id} in {store}"
        self._started = run.info.start_time
        self._params = set(run.data.params)
        if earlier:
            self._client.update_run(self.id, status="RUNNING")

    def _find(self, id: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment = self._client.get_experiment_by_name(name)
            return experiment.experiment_id if experiment else self._client.create_experiment(name)
        return os.environ.get("MLFLOW_EXPERIMENT_ID", _MLFLOW_DEFAULT_EXPERIMENT)

    def describe(self, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        new = [Param(name, str(value)) for name, value in settings.items() if name not in self._params]
        self._client.log_batch(self.id, params=new, synchronous=True)
        self._params |= settings.keys()

    def add(self, rows: Sequence[Row]) -> None:
        self._log(rows)
        self.records += len(rows)

    def add_results(self, scores: Mapping[str, float], report: Path) -> None:
        self._log([Row(self.records, step=0, seconds=0, scalars=dict(scores))])
        if report.exists():
            self._client.log_artifact(self.id, str(report))

    def _log(self, rows: Sequence[Row]) -> None:
        """Times follow the run's own clock. A row that is sent twice is then identical, and MLflow keeps one."""
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(name), value, self._started + round(1000 * row.seconds), row.step)
            for row in rows
            for name, value in row.scalars.items()
        ]
        self._client.log_batch(self.id, metrics=metrics, synchronous=True)

    def end(self, outcome: Outcome) -> None:
        self._client.set_terminated(self.id, _MLFLOW_STATUS[outcome])


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `val/ap@50`, which a user's own task may give."""
    group, _, own = name.partition("/")
    return group + "/" + re.sub(r"[^\w\- .]|^\.", "_", own)


class WandbRun:
    """W&B's own step counts the rows, since it takes each of its steps once. Charts have `step` on their x axis."""

    def __init__(self, name: str, id: str | None, records: int) -> None:
        import wandb

        # What W&B would capture by itself is of this process, and not of the trainer's.
        settings = wandb.Settings(
            console="off", save_code=False, x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True
        )
        self.id = id or secrets.token_hex(6)
        self._run = wandb.init(id=self.id, name=os.environ.get("WANDB_NAME", name), resume="allow", settings=settings)
        self._run.define_metric("step", hidden=True)
        for group in ("train", "terms", "val"):
            self._run.define_metric(f"{group}/*", step_metric="step")
        # What an earlier start handed to W&B may never have reached its server. It ignores the rows that it has.
        self.records = self._queued = records if self._run.offline else 0
        self.place = self._run.url or f"offline run {self.id} in {Path(self._run.dir).parent}"

    def describe(self, settings: Mapping[str, Any]) -> None:
        if new := {name: value for name, value in settings.items() if name not in self._run.config}:
            self._run.config.update(new)

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({"step": row.step, **row.scalars}, step=row.number, commit=True)
        self._queued += len(rows)

    def add_results(self, scores: Mapping[str, float], report: Path) -> None:
        self._run.summary.update(dict(scores))
        if report.exists():
            self._run.log_artifact(report, name=f"report-{self.id}", type="report")

    def end(self, outcome: Outcome) -> None:
        self._run.finish(_WANDB_EXIT_CODE[outcome])
        self.records = self._queued  # only now has W&B surely written them


TRACKED_RUNS: dict[str, Callable[[str, str | None, int], TrackedRun]] = {"mlflow": MlflowRun, "wandb": WandbRun}
