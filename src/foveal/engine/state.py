"""All that a run is at the end of a step, and when that is recorded and put on the disk."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from foveal.base.errors import RunFailed, UsageError, nearest
from foveal.base.files import write_bytes
from foveal.base.process import Interrupted, StopRequest
from foveal.engine.checkpoints import Checkpoints, require_storable
from foveal.engine.config import TrainConfig
from foveal.engine.context import Runtime
from foveal.engine.estimate import Contest, Metrics
from foveal.engine.profile import section
from foveal.engine.schedules import Plateau
from foveal.engine.step import Pending, Stepper
from foveal.engine.task import Stage, Task
from foveal.engine.weights import write_weights

_MOST_FAULTS = 10
"""A bad sample costs a step now and then. So many skipped steps in a row mean that training has diverged."""


@dataclass
class Position:
    """Where a run is. With the seed, it fixes every batch and every random draw to come."""

    step: int = 0
    stage: int = 0
    stage_step: int = 0
    progress: float = 0.0
    """How far the stage has come, from 0 to 1."""
    started: bool = False
    """Whether the stage's `start` has run."""
    faults: int = 0
    """The number of steps in a row that were skipped."""
    has_seen_all: bool = False


@dataclass
class OpenStep:
    """A step that has been taken, but is still to be validated and recorded."""

    record: dict[str, Any]
    keeps: bool = False
    """Whether its weights go into a snapshot."""
    validates: bool = True
    pending: Pending | None = None
    """The step's outcome, until that is in the record."""
    sample_names: Callable[[], list[str]] = list


@dataclass
class Bests:
    """The best validation so far by each metric that is followed."""

    merits: dict[str, list[float]] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    """All the metrics of the best weights by the task's own metric."""
    step: int = 0
    panels: list[dict[str, Any]] = field(default_factory=list)

    def improved(self, task: Task, metrics: Metrics, names: list[str]) -> dict[str, list[float]]:
        """The metrics by which a validation is the best so far, each with its merit.

        The loss breaks a tie. If that leaves one, the later weights win, as they have trained for longer.
        """
        tie_break = [merit(task, metrics, "loss")] if "loss" in metrics else []
        merits = {name: [merit(task, metrics, name), *tie_break] for name in names}
        return {name: new for name, new in merits.items() if name not in self.merits or new >= self.merits[name]}


def merit(task: Task, metrics: Metrics, name: str) -> float:
    """A metric with the sign that makes more better. NaN is the worst."""
    numbers = [key for key, value in metrics.items() if isinstance(value, int | float)]
    if name not in numbers:
        raise UsageError(f"There is no metric {name!r}. The task has {', '.join(numbers)}.{nearest(name, numbers)}")
    value = -metrics[name] if name in task.lower_is_better else metrics[name]
    return -math.inf if math.isnan(value) else value


@dataclass
class State:
    """The part of a run that a checkpoint holds, with the means to save and restore it."""

    task: Task
    model: nn.Module
    config: TrainConfig
    runtime: Runtime
    checkpoints: Checkpoints
    data_digest: str

    def __post_init__(self) -> None:
        self.at = Position()
        self.bests = Bests()
        self.plateau = Plateau()
        self.contest = Contest()
        self.stop_request = StopRequest()
        self.interrupted_step: OpenStep | None = None
        self.unreported: list[OpenStep] = []
        self._unwritten_weights: list[str] = []  # as paths in the run folder
        self._trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._stepper: Stepper | None = None
        self._stored_stepper: dict[str, Any] | None = None
        self._saved_at, self._saved_step = 0.0, 0

    def enter(self, stage: Stage) -> Stepper:
        """The stage's optimisers, as a checkpoint left them if the run resumes here."""
        hardware, world = self.runtime.hardware, self.runtime.world
        self._stepper = Stepper(self.model, stage, self.task.units, self._trainable, self.config, hardware, world)
        if self._stored_stepper:
            self._stepper.load_state_dict(self._stored_stepper)
        self._stored_stepper = None
        self._write_weights()
        return self._stepper

    def leave_stage(self) -> None:
        self.at = Position(self.at.step, self.at.stage + 1, has_seen_all=self.at.has_seen_all)
        self.plateau = Plateau()
        self._stepper = None

    def report_steps(self, leaving: int = 0) -> None:
        """Hand the reporter all but the newest `leaving` steps, each as soon as the device has finished it."""
        while len(self.unreported) > leaving:
            step = self.unreported.pop(0)
            self._read_outcome(step)
            self.runtime.reporter.record(step.record)

    def _read_outcome(self, step: OpenStep) -> None:
        if step.pending is None:
            return
        outcome = step.pending.result()
        step.pending = None
        step.record |= outcome.as_record()
        self.at.faults = self.at.faults + 1 if outcome.faulty else 0
        if outcome.faulty:
            names = step.record["skipped"] = step.sample_names()
            number = step.record["step"]
            self.runtime.reporter.warn(
                f"Step {number} was skipped as not finite. Its batch held {self.runtime.reporter.some(names, 64)}."
            )
        if self.at.faults >= _MOST_FAULTS:
            raise RunFailed(
                f"{_MOST_FAULTS} steps in a row had a loss or gradient that is not finite.\n"
                f"Look at the files named in {self.runtime.folder.path / 'train.log'}, "
                "or train again with a lower --lr or with --precision fp32."
            )

    def safe_point(self, save: bool = False, weights_files: Sequence[Path] = ()) -> None:
        """The state is whole here. Save it if asked to or if it is time, and stop if any process had a signal."""
        runtime = self.runtime
        everyone = runtime.world.gather((runtime.clock.elapsed - self._saved_at, self.stop_request.signal))
        unsaved_seconds, _ = everyone[0]
        signal = max(signal for _, signal in everyone)
        self._unwritten_weights += [path.relative_to(runtime.folder.path).as_posix() for path in weights_files]
        saves = save or weights_files or signal or unsaved_seconds >= self.config.checkpoint_seconds
        with section("records"):
            self.report_steps(leaving=0 if saves else runtime.hardware.steps_ahead)
        if saves:
            with section("saving"):
                runtime.world.on_main(lambda: self.checkpoints.save(self._as_dict(), self.at.step))
                self._write_weights()
            self._saved_at, self._saved_step = runtime.clock.elapsed, self.at.step
            runtime.reporter.checkpointed()
        if signal:
            runtime.reporter.note(f"Stopped and saved at step {self.at.step}. To go on, run {self._command}")
            raise Interrupted(signal)

    @contextlib.contextmanager
    def saved_on_failure(self, step: OpenStep | None = None) -> Iterator[None]:
        """Save if the block raises. It may read data, but must change no state, and fail on all processes or none."""
        try:
            yield
        except Exception:
            if step:
                self._read_outcome(step)
            self.interrupted_step = step
            self.safe_point(save=True)
            raise

    @property
    def how_to_resume(self) -> str:
        return f"The run is saved at step {self._saved_step}. To go on, run {self._command}"

    @property
    def _command(self) -> str:
        if type(self.task).__module__.startswith("foveal."):
            return f"the same command again, or: foveal resume {self.runtime.folder.quoted}"
        return "the same program again."

    def _write_weights(self) -> None:
        """Weights files follow their checkpoint, so that none is ahead of the state that a run resumes from."""
        if self._unwritten_weights and self._stepper:
            with self._stepper.average.applied():
                for name in self._unwritten_weights:
                    self.runtime.world.on_main(write_weights, self.runtime.folder.path / name, self.model)
            self._unwritten_weights = []

    def _as_dict(self) -> dict[str, Any]:
        model_state, task_state = self.model.state_dict(), self.task.state_dict()
        require_storable(model_state, "The model's state_dict()")
        require_storable(task_state, f"{self.task.name}.state_dict()")
        step = self.interrupted_step
        return {
            "model": model_state,
            "task": task_state,
            "stepper": self._stepper.state_dict() if self._stepper else self._stored_stepper,
            "position": dataclasses.asdict(self.at) | {"owed": self._unwritten_weights},
            "bests": dataclasses.asdict(self.bests),
            "contest": self.contest.state_dict(),
            "unclosed": step and {"record": step.record, "keeps": step.keeps, "validates": step.validates},
            "data": self.data_digest,
            "plateau": dataclasses.asdict(self.plateau),
            "elapsed": self.runtime.clock.elapsed,
            "journal": self.runtime.reporter.sync(),
        }

    def restore(self, stored: dict[str, Any], recorded_digest: str) -> None:
        """Take back a checkpoint. One that does not name its data is of `recorded_digest`, which `data.json` gives."""
        try:
            self.model.load_state_dict(stored["model"])
        except RuntimeError as error:
            raise UsageError(
                f"The model is no longer the one in {self.checkpoints.folder}. Restore it, or use a new out.\n{error}"
            ) from error
        self.task.load_state_dict(stored["task"])
        self._unwritten_weights = stored["position"].pop("owed")
        self.at = Position(**stored["position"])
        self.bests = Bests(**stored["bests"])
        self.plateau = Plateau(**stored["plateau"])
        self._stored_stepper = stored["stepper"]
        if step := stored.get("unclosed"):
            self.interrupted_step = OpenStep(step["record"], step["keeps"], step.get("validates", True))
        self._saved_at, self._saved_step = self.runtime.clock.elapsed, self.at.step
        self.runtime.reporter.note(f"Resuming from step {self.at.step}.")
        if stored.get("data", recorded_digest) != self.data_digest:
            self.plateau = Plateau(self.plateau.factor)
            self._forget_validations("were of other data")
        elif "contest" in stored:
            self.contest.load_state_dict(stored["contest"])
        else:
            self._forget_validations("are from an earlier foveal, which kept too little of them for a fair score")

    def _forget_validations(self, why: str) -> None:
        """Put the best weights so far aside, so that the best are picked among those still to come."""
        folder = self.runtime.folder
        if self.bests.metrics:
            aside = folder.snapshot(f"best-before-step-{self.at.step:06d}")
            self.runtime.world.on_main(_copy_if_there, folder.best, aside)
            self.runtime.reporter.warn(
                f"The validations up to step {self.at.step} no longer count: they {why}. "
                f"The best weights by them are kept as {aside}."
            )
        self.bests = Bests()
        if self.at.progress == 1:  # no step is left in the stage to validate after
            self.interrupted_step = self.interrupted_step or OpenStep({"step": self.at.step})
        self.safe_point(save=True)


def _copy_if_there(source: Path, target: Path) -> None:
    if source.exists():
        write_bytes(target, source.read_bytes())
