"""All that a run is at the end of a step, and when that is put on the disk."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from foveal.base.clock import Interrupted, StopRequest
from foveal.base.errors import UsageError
from foveal.base.files import write_bytes
from foveal.engine.checkpoints import Checkpoints, require_storable
from foveal.engine.config import TrainConfig
from foveal.engine.estimate import Contest
from foveal.engine.ledger import Ledger, Record, Taken
from foveal.engine.profile import section
from foveal.engine.runtime import Runtime
from foveal.engine.schedules import Plateau
from foveal.engine.snapshots import Bests
from foveal.engine.step import Stepper
from foveal.engine.task import Stage, Task
from foveal.engine.weights import write_weights


@dataclass
class Position:
    """Where a run is. With the seed, it fixes every batch and every random draw to come."""

    step: int = 0
    stage: int = 0
    stage_step: int = 0
    progress: float = 0.0
    """Through the stage, from 0 to 1."""
    started: bool = False
    """Whether the stage's `start` has run."""
    faults: int = 0
    """Steps in a row that were skipped."""
    has_seen_all: bool = False
    owed: list[str] = field(default_factory=list)
    """Weights files to be written from this very state, by their paths in the run folder."""


@dataclass
class Unclosed:
    """A step that has been taken, but is still to be validated and recorded."""

    record: Record
    keeps: bool = False
    """Whether its weights go into a snapshot."""
    taken: Taken | None = None
    validates: bool = True


class State:
    def __init__(
        self, task: Task, model: nn.Module, config: TrainConfig, runtime: Runtime, checkpoints: Checkpoints, data: str
    ) -> None:
        """`data` is the digest of the data as it is now."""
        self.task, self.model, self.config, self.runtime = task, model, config, runtime
        self.at, self.bests, self.plateau = Position(), Bests(), Plateau()
        self.stop_request, self.ledger = StopRequest(), Ledger(runtime)
        self.contest = Contest()
        self.unclosed: Unclosed | None = None
        self._checkpoints, self._data = checkpoints, data
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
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
        self._write_owed()
        return self._stepper

    def leave_stage(self) -> None:
        self.at = Position(self.at.step, self.at.stage + 1, has_seen_all=self.at.has_seen_all)
        self._stepper, self.plateau = None, Plateau()

    def safe_point(self, save: bool = False, weights_files: list[Path] | None = None) -> None:
        """The state is whole here. Save it if asked to or if it is time, and stop if any process had a signal."""
        runtime = self.runtime
        everyone = runtime.world.gather((runtime.clock.elapsed - self._saved_at, self.stop_request.signal))
        is_time, signal = everyone[0][0] >= self.config.checkpoint_seconds, max(signal for _, signal in everyone)
        self.at.owed += [path.relative_to(runtime.folder.path).as_posix() for path in weights_files or ()]
        saves = bool(save or weights_files or is_time or signal)
        with section("records"):
            self.at.faults = self.ledger.settle(self.at.faults, leaving=0 if saves else runtime.hardware.steps_ahead)
        if saves:
            with section("saving"):
                runtime.world.on_main(lambda: self._checkpoints.save(self._as_dict(), self.at.step))
                self._write_owed()
            self._saved_at, self._saved_step = runtime.clock.elapsed, self.at.step
        if signal:
            runtime.reporter.note(f"Stopped and saved at step {self.at.step}. To go on, run {self._command}")
            raise Interrupted(signal)

    @contextlib.contextmanager
    def saved_on_failure(self, unclosed: Unclosed | None = None) -> Iterator[None]:
        """For a block that reads data, changes no state, and fails on all processes or on none."""
        try:
            yield
        except Exception:
            if unclosed and unclosed.taken:
                self.at.faults = self.ledger.complete(unclosed.record, unclosed.taken, self.at.faults)
            self.unclosed = unclosed and dataclasses.replace(unclosed, taken=None)
            self.safe_point(save=True)
            raise

    @property
    def way_on(self) -> str:
        """What to tell of a run that has failed."""
        return f"The run is saved at step {self._saved_step}. To go on, run {self._command}"

    @property
    def _command(self) -> str:
        if type(self.task).__module__.startswith("foveal."):
            return f"the same command again, or: foveal resume {self.runtime.folder.quoted}"
        return "the same program again."

    def _write_owed(self) -> None:
        """Weights files follow their checkpoint, so that none is ahead of the state that a run resumes from."""
        if self.at.owed and self._stepper:
            with self._stepper.average.applied():
                for name in self.at.owed:
                    self.runtime.world.on_main(write_weights, self.runtime.folder.path / name, self.model)
            self.at.owed = []

    def _as_dict(self) -> dict[str, Any]:
        model_state, task_state = self.model.state_dict(), self.task.state_dict()
        require_storable(model_state, "The model's state_dict()")
        require_storable(task_state, f"{self.task.name}.state_dict()")
        return {
            "model": model_state,
            "task": task_state,
            "stepper": self._stepper.state_dict() if self._stepper else self._stored_stepper,
            "position": dataclasses.asdict(self.at),
            "bests": dataclasses.asdict(self.bests),
            "contest": self.contest.state_dict(),
            "unclosed": self.unclosed and dataclasses.asdict(self.unclosed),
            "data": self._data,
            "plateau": dataclasses.asdict(self.plateau),
            "elapsed": self.runtime.clock.elapsed,
            "journal": self.runtime.reporter.sync(),
        }

    def restore(self, stored: dict[str, Any], recorded_data: str) -> None:
        """`recorded_data` is the digest of what `data.json` holds, for a checkpoint that does not name its data."""
        try:
            self.model.load_state_dict(stored["model"])
        except RuntimeError as error:
            raise UsageError(
                f"The model is no longer the one in {self._checkpoints.folder}. Restore it, or use a new out.\n{error}"
            ) from error
        self.task.load_state_dict(stored["task"])
        self.at, self.bests = Position(**stored["position"]), Bests(**stored["bests"])
        self.plateau, self._stored_stepper = Plateau(**stored["plateau"]), stored["stepper"]
        self.unclosed = Unclosed(**stored["unclosed"]) if stored.get("unclosed") else None
        self._saved_at, self._saved_step = self.runtime.clock.elapsed, self.at.step
        self.runtime.reporter.note(f"Resuming from step {self.at.step}.")
        if stored.get("data", recorded_data) != self._data:
            self.plateau = Plateau(self.plateau.factor)
            self._forget_validations("were of other data")
        elif "contest" in stored:
            self.contest.load_state_dict(stored["contest"])
        else:
            self._forget_validations("are from an earlier foveal, which kept too little of them for a fair score")

    def _forget_validations(self, why: str) -> None:
        """The best weights will be picked among those still to come. The best so far are put aside."""
        folder = self.runtime.folder
        if self.bests.metrics:
            aside = folder.snapshots / f"best-before-step-{self.at.step:06d}.safetensors"
            self.runtime.world.on_main(_copy_if_there, folder.best, aside)
            self.runtime.reporter.warn(
                f"The validations up to step {self.at.step} no longer count: they {why}. "
                f"The best weights by them are kept as {aside}."
            )
        self.bests = Bests()
        if self.at.progress == 1:  # no step is left in the stage to validate after
            self.unclosed = self.unclosed or Unclosed({"step": self.at.step})
        self.safe_point(save=True)


def _copy_if_there(source: Path, target: Path) -> None:
    if source.exists():
        write_bytes(target, source.read_bytes())
