"""The training loop: stages, their steps, and what is validated and saved between them."""

import dataclasses
import shutil
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from foveal.engine.checkpoints import Checkpoints, require_storable
from foveal.engine.clock import Clock, Interrupted, StopRequest
from foveal.engine.config import TrainConfig
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import Run, RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.loading import Feed, Loader, Part, length
from foveal.engine.pace import BySteps, ByTime, Pace, shares_of, stage_steps
from foveal.engine.sampler import Sampler
from foveal.engine.schedules import Plateau, rate_factor
from foveal.engine.seeds import Stream, derive, seed_all
from foveal.engine.snapshots import Bests, best_file, merit, periodic_file
from foveal.engine.step import Stepper
from foveal.engine.task import Stage, Task
from foveal.engine.weights import write_weights
from foveal.engine.world import World
from foveal.errors import RunFailed, UsageError, counted, some
from foveal.files import plain
from foveal.report.panels import pack, unpack
from foveal.report.reporter import Reporter

FAULT_STREAK = 10
# What ends a run: the last checkpoint and weights, the report, and Python's exit.
_CLOSING_SECONDS = 2.0


@dataclass
class Position:
    """Where a run is. With the seed, it fixes every batch and every random draw to come."""

    step: int = 0
    stage: int = 0
    stage_step: int = 0
    progress: float = 0.0
    started: bool = False
    """Whether the stage's `start` has run."""
    faults: int = 0
    """Steps in a row that were skipped."""
    has_seen_all: bool = False
    owed: list[str] = field(default_factory=list)
    """Weights files to be written from this very state, by their paths in the run folder."""


@dataclass
class Loop:
    task: Task
    hardware: Hardware
    world: World
    clock: Clock
    reporter: Reporter
    folder: RunFolder
    checkpoints: Checkpoints

    def set_up(self, model: nn.Module, config: TrainConfig) -> None:
        self.model, self.config = model, config
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.stages = list(self.task.stages(model))
        self.shares = shares_of(self.stages)
        self.batch_size = config.batch_size or 1
        own_batch = max(1, self.batch_size // (self.world.size * config.accumulate))
        self.evaluator = Evaluator(self.task, model, self.hardware, self.world, self.reporter, own_batch)
        self.at, self.bests, self.plateau = Position(), Bests(), Plateau()
        self.stepper: Stepper | None = None
        self._stepper_state: dict[str, Any] | None = None
        self._stop = StopRequest()
        self._saved_at: float | None = None

    def run(self) -> Run:
        processes = f" × {self.world.size} processes" if self.world.size > 1 else ""
        self.reporter.note(f"Training on {self.hardware}{processes}.")
        with self._stop.listening():
            if self._saved_at is None:
                self._save()
            while self.at.stage < len(self.stages):
                self._run_stage(self.stages[self.at.stage])
                self.at = Position(self.at.step, self.at.stage + 1, has_seen_all=self.at.has_seen_all)
                self.stepper, self.plateau = None, Plateau()
            return self._finish()

    def _run_stage(self, stage: Stage) -> None:
        at = self.at
        if at.progress == 1:  # the run was stopped after this stage's last step
            self._set_up_stepper(stage)
            self._write_owed()
            return
        seed_all(derive(self.config.seed, Stream.SETUP, at.stage), self.hardware.device)
        self.model.eval()
        train, val = stage.data() if stage.data else (self.task.train_data(), self.task.val_data())
        val = val if val is not None and length(val) else None
        if stage.start and not at.started:
            stage.start()
        at.started = True
        stepper = self._set_up_stepper(stage)
        self._write_owed()
        if not stage.objectives:
            at.progress, at.has_seen_all = 1.0, True
            self._close_step({"step": at.step, "stage": stage.name}, val, keep=False)
            return
        if not length(train):
            raise UsageError(f"The training data of the stage {stage.name!r} is empty.")
        sampler = Sampler(length(train), self.batch_size, derive(self.config.seed, at.stage))
        smallest = 2 if stepper.has_batch_norm else 1
        feed = Feed(Loader(train, self.task.collate), sampler, self.world, self.config.accumulate, smallest)
        pace = self._pace(sampler, val)
        stepper.train_mode()
        if pace.progress < 1:
            self._take_steps(stage, stepper, feed, pace, val)

    def _take_steps(self, stage: Stage, stepper: Stepper, feed: Feed, pace: Pace, val: Dataset[Any] | None) -> None:
        at, config, sampler = self.at, self.config, feed.sampler
        every = sampler.steps_per_epoch if config.epochs else 1  # the unit of --val-every and --keep-every
        with closing(feed.from_step(at.stage_step, self.hardware)) as batches:
            while pace.progress < 1:
                begun = self.clock.elapsed
                parts = next(batches)
                waited = self.clock.elapsed - begun
                samples = sampler.size_of(at.stage_step)
                rate = rate_factor(config.schedule, pace.midpoint(), config.warmup) * self.plateau.factor
                seed = derive(config.seed, Stream.MODEL, at.step, self.world.rank)
                outcome = stepper.step(parts, samples, rate, seed, lambda parts: self._smaller(feed, parts))
                skipped = self._note_fault(feed) if outcome.faulty else {}
                at.faults = at.faults if outcome.faulty else 0
                at.step, at.stage_step = at.step + 1, at.stage_step + 1
                stepper.average.update(at.stage_step)

                now, signal = self._confer()
                pace.advance(now)
                at.progress = pace.progress
                epoch, steps_into_epoch = divmod(at.stage_step, sampler.steps_per_epoch)
                at.has_seen_all |= epoch > 0
                record = {
                    "step": at.step,
                    "stage": stage.name,
                    "epoch": at.stage_step / sampler.steps_per_epoch,
                    **outcome.as_record(),
                    **skipped,
                    "samples": samples,
                    "step_seconds": self.clock.elapsed - begun,
                    "data_seconds": waited,
                }
                if config.val_every:
                    is_due = self._counter() % (config.val_every * every) == 0
                else:
                    is_due = steps_into_epoch == 0 and pace.wants_validation(epoch, now)
                keep = bool(config.keep_every and self._counter() % (config.keep_every * every) == 0)
                validate = val is not None and (is_due or pace.progress == 1)
                self._close_step(record, val if validate else None, keep, (now, signal))
                if validate:
                    later, _ = self._confer()
                    pace.validated(later, later - now)
                    stepper.train_mode()

    def _counter(self) -> int:
        """Epochs belong to a stage, and steps to the run."""
        return self.at.stage_step if self.config.epochs else self.at.step

    def _set_up_stepper(self, stage: Stage) -> Stepper:
        self.stepper = Stepper(self.model, stage, self.trainable, self.config, self.hardware, self.world)
        if self._stepper_state:
            self.stepper.load_state_dict(self._stepper_state)
        self._stepper_state = None
        return self.stepper

    def _pace(self, sampler: Sampler, val: Dataset[Any] | None) -> Pace:
        at, config = self.at, self.config
        if config.minutes is None:
            steps = stage_steps(config, self.shares, at.stage, sampler.steps_per_epoch)
            # Past the end only if the data shrank since the checkpoint: one more step closes the stage.
            return BySteps(max(steps, at.stage_step + 1) if steps else 0, sampler.steps_per_epoch, at.stage_step)
        validation = 0.0 if val is None else self.evaluator.expected_seconds(val, config.val_samples)
        now, _ = self._confer()
        own = self.shares[at.stage] * (1 - at.progress)
        seconds = (config.minutes * 60 - _CLOSING_SECONDS - now) * own / (own + sum(self.shares[at.stage + 1 :]))
        if seconds < validation and self.bests.metrics and not at.stage_step:
            self.reporter.note(f"No time is left for the stage {self.stages[at.stage].name}.")
            return BySteps(0, 1)
        return ByTime(at.progress, now, now + seconds, validation)

    def _smaller(self, feed: Feed, parts: int) -> list[Part]:
        smaller = feed.smaller(self.at.stage_step, parts)
        if smaller is None:
            raise RunFailed(
                f"{self.hardware.device} ran out of memory, though the batch is cut into the smallest parts. "
                "Pass a smaller --size or --model and a new --out, or resume on a larger device."
            )
        if len(smaller) > self.config.accumulate:
            self.reporter.warn_once(f"Out of memory: going on with each batch cut into {len(smaller)} parts.")
        return smaller

    def _note_fault(self, feed: Feed) -> dict[str, list[str]]:
        at, names = self.at, feed.names(self.at.stage_step)
        at.faults += 1
        self.reporter.warn(
            f"Step {at.step + 1} was skipped: its loss or gradient is not finite. It held {some(names, 64)}."
        )
        if at.faults >= FAULT_STREAK:
            raise RunFailed(
                f"{FAULT_STREAK} steps in a row had a loss or gradient that is not finite.\n"
                f"Look at the files named in {self.folder.path / 'train.log'}, "
                "or train again with a lower --lr or with --precision fp32."
            )
        return {"skipped": names}

    def _close_step(
        self,
        record: dict[str, Any],
        val: Dataset[Any] | None,
        keep: bool,
        conferred: tuple[float, int] | None = None,
    ) -> None:
        """Validate if `val` is given, record the step, and save if anything calls for it."""
        at, every = self.at, self.config.checkpoint_every
        owed = [periodic_file(self.folder, at.step)] if keep else []
        if val is not None:
            record["val"], better = self._validate(val)
            owed += better
        elif at.progress == 1 and not self.bests.metrics:
            owed.append(self.folder.best)
        at.owed = [str(path.relative_to(self.folder.path)) for path in owed]
        done = sum(self.shares[: at.stage]) + self.shares[at.stage] * at.progress
        record |= {
            "seconds": self.clock.elapsed,
            "progress": done,
            "memory_mb": self.hardware.peak_memory_mb(),
        }
        self.reporter.record(record)
        self.safe_point(bool(owed) or at.progress == 1 or bool(every and at.step % every == 0), conferred)

    def _validate(self, val: Dataset[Any]) -> tuple[dict[str, Any], list[Path]]:
        """The metrics of the weights as they would be saved, and the files that they are now the best for."""
        assert self.stepper
        task, config = self.task, self.config
        with self.stepper.average.applied():
            counts = self.evaluator.counts(val, config.val_samples)
            metrics = plain({**task.score(counts), "samples": counts["samples"]})
            better = self.bests.improved(task, metrics, [task.metric, *config.keep_best])
            if task.metric in better:
                self.bests.metrics, self.bests.step = metrics, self.at.step
                if self.world.is_main:
                    self.bests.panels = pack(task.panels(self.model, counts))
                    self.reporter.show(self.at.step, unpack(self.bests.panels))
        if config.schedule == "plateau":
            self.plateau.observe(merit(task, metrics, task.metric), config.patience)
        task.validated(metrics)
        return metrics, [best_file(self.folder, task, name) for name in better]

    def _confer(self) -> tuple[float, int]:
        """The main process's time, and the stop signal that any process has had."""
        everyone = self.world.gather((self.clock.elapsed, self._stop.signal))
        return everyone[0][0], max(signal for _, signal in everyone)

    def safe_point(self, save: bool = False, conferred: tuple[float, int] | None = None) -> None:
        """The state is whole here: save it if asked to or if it is time, and stop if a signal came."""
        if getattr(self, "_saved_at", None) is None:  # the task is still preparing
            return
        now, signal = conferred or self._confer()
        if save or signal or now - (self._saved_at or 0) >= self.config.checkpoint_seconds:
            self._save()
            self._write_owed()
        if signal:
            self.reporter.note(f"Stopped and saved at step {self.at.step}. To go on, {self._how_to_go_on()}")
            raise Interrupted(signal)

    def _how_to_go_on(self) -> str:
        if type(self.task).__module__.startswith("foveal."):
            return f"run the same command again, or: foveal resume {self.folder.quoted}"
        return "run the same program again."

    def _save(self) -> None:
        self.world.on_main(lambda: self.checkpoints.save(self.state_dict(), self.at.step))
        self._saved_at, _ = self._confer()

    def _write_owed(self) -> None:
        """Weights files follow their checkpoint, so that none is ever ahead of the state that a run resumes from."""
        if self.at.owed and self.stepper:
            with self.stepper.average.applied():
                for name in self.at.owed:
                    self.world.on_main(write_weights, self.folder.path / name, self.model)
            self.at.owed = []

    def state_dict(self) -> dict[str, Any]:
        task_state = self.task.state_dict()
        require_storable(task_state, f"{self.task.name}.state_dict()")
        return {
            "model": self.model.state_dict(),
            "task": task_state,
            "stepper": self.stepper.state_dict() if self.stepper else self._stepper_state,
            "position": dataclasses.asdict(self.at),
            "bests": dataclasses.asdict(self.bests),
            "plateau": dataclasses.asdict(self.plateau),
            "elapsed": self.clock.elapsed,
            "journal": self.reporter.sync(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.task.load_state_dict(state["task"])
        self.at, self.bests = Position(**state["position"]), Bests(**state["bests"])
        self.plateau, self._stepper_state = Plateau(**state["plateau"]), state["stepper"]
        self._saved_at, _ = self._confer()
        self.reporter.note(f"Resuming from step {self.at.step}.")

    def _finish(self) -> Run:
        run = Run(self.folder.path, self.at.step, self.bests.metrics)
        if not self.at.has_seen_all:
            self.reporter.warn("The budget ended before one pass over the data. A longer one would do better.")
        if not run.metrics:
            self.reporter.note("There is no validation data, so the model is the last step's.")
        self.world.on_main(self._write_results, run)
        self.reporter.note(f"Finished {counted(run.steps, 'step')} in {self.clock.elapsed:.0f} s.")
        return run

    def _write_results(self, run: Run) -> None:
        write_weights(self.folder.last, self.model)
        panels = unpack(self.bests.panels)
        self.reporter.write_report(self.task.name, self.config.as_toml(), run.metrics, self.bests.step, panels)
        if self.folder.cache.exists():
            shutil.rmtree(self.folder.cache)
        self.folder.finish(run)
