"""The training loop: stages, their steps, and what is validated and saved between them."""

import dataclasses
import functools
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from foveal.base.errors import RunFailed, UsageError, counted, nearest, some
from foveal.engine.estimate import Estimate, Metrics
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import Run, read_recipe
from foveal.engine.hardware import compiled, to_compile
from foveal.engine.loading import Feed, Loader, Part, Sampler, length
from foveal.engine.next_commands import commands_after
from foveal.engine.profile import section
from foveal.engine.schedules import BySteps, ByTime, Pace, rate_factor, shares_of, stage_steps
from foveal.engine.seeds import Stream, derive, seed_all
from foveal.engine.state import OpenStep, State, merit
from foveal.engine.step import Stepper
from foveal.engine.task import Stage
from foveal.engine.weights import write_weights
from foveal.engine.world import failing_together
from foveal.report.panels import Scores, pack, unpack
from foveal.report.run_verdict import Measured, judge

_CLOSING_SECONDS = 2.5
"""The time kept back for the last checkpoint and weights, the report, and Python's exit."""
_COMPILING_STEPS = 2
"""The number of first steps that compiling is taken to slow down."""


class Loop:
    def __init__(self, state: State) -> None:
        self.state = state
        self.task = state.task
        self.config = state.config
        self.runtime = state.runtime
        self.hardware, self.world, self.reporter = self.runtime.hardware, self.runtime.world, self.runtime.reporter
        self.stages = list(self.task.stages(state.model))
        self.shares = shares_of(self.stages)
        self.batch_size = self.config.batch_size or 1
        own_batch = max(1, self.batch_size // (self.world.size * self.config.accumulate))
        self.evaluator = Evaluator(self.task, state.model, self.hardware, self.world, self.reporter, own_batch)
        # These two belong to the current stage.
        self._val: Dataset[Any] | None = None
        self._calibrate: Callable[[], None] | None = None

    def run(self) -> Run:
        state = self.state
        while state.at.stage < len(self.stages):
            stage = self.stages[state.at.stage]
            if state.at.progress < 1 or state.interrupted_step:
                self._run_stage(stage)
            else:  # the run was stopped after the stage's last step, perhaps before its weights were written
                state.enter(stage)
            state.leave_stage()
        return self._finish()

    def _run_stage(self, stage: Stage) -> None:
        at = self.state.at
        seed_all(derive(self.config.seed, Stream.SETUP, at.stage), self.hardware.device)
        self.state.model.eval()
        with section("reading and checking the data"):
            train, val = stage.data() if stage.data else (self.task.train_data(), self.task.val_data())
        self._val = val if val is not None and length(val) else None
        self._calibrate = stage.calibrate and functools.partial(stage.calibrate, train)
        if stage.start and not at.started:
            with section(f"starting the stage {stage.name}"):
                stage.start()
        at.started = True
        stepper = self.state.enter(stage)
        step = self.state.interrupted_step
        self.state.interrupted_step = None
        if not stage.objectives:
            at.progress = 1.0
            at.has_seen_all = True
            step = OpenStep({"step": at.step})
        if step:
            step.record["stage"] = stage.name
            self._close_step(step, stepper)
        if at.progress == 1:
            return
        if not length(train):
            raise UsageError(f"The training data of the stage {stage.name!r} is empty.")
        sampler = Sampler(length(train), self.batch_size, derive(self.config.seed, at.stage))
        smallest = 2 if stepper.has_batch_norm else 1
        feed = Feed(Loader(train, self.task.collate), sampler, self.world, self.config.accumulate, smallest)
        steps = stage_steps(self.config, self.shares, at.stage, sampler.steps_per_epoch)
        modules = to_compile(stage, self.state.model, self.config, self.hardware, self.shares[at.stage], steps)
        with compiled(modules, self.hardware, self.reporter) as is_compiled:
            self._take_steps(stage, stepper, feed, self._pace(stage, sampler, steps, is_compiled))

    def _take_steps(self, stage: Stage, stepper: Stepper, feed: Feed, pace: Pace) -> None:
        at, config, clock = self.state.at, self.config, self.runtime.clock
        epoch_steps = feed.sampler.steps_per_epoch
        smaller = functools.partial(self._smaller_parts, feed)
        stepper.train_mode()
        with closing(feed.from_step(at.stage_step, self.hardware)) as batches:
            while pace.progress < 1:
                begun = clock.elapsed
                with section("loading batches"), self.state.saved_on_failure(), failing_together(self.world):
                    parts = next(batches)
                loaded = clock.elapsed

                samples = feed.sampler.size_of(at.stage_step)
                rate = rate_factor(config.schedule, pace.midpoint(), config.warmup) * self.state.plateau.factor
                seed = derive(config.seed, Stream.MODEL, at.step, self.world.rank)
                pending = stepper.step(parts, samples, rate, seed, smaller)
                sample_names = functools.partial(feed.names, at.stage_step)
                at.step, at.stage_step = at.step + 1, at.stage_step + 1
                # A GPU is waited for here, a step behind, so that it always has the next one queued.
                self.state.report_steps()
                stepper.average.update(at.stage_step)
                pace.advance()
                at.progress = pace.progress
                at.has_seen_all |= at.stage_step >= epoch_steps

                record = {"step": at.step, "stage": stage.name, "epoch": at.stage_step / epoch_steps}
                record |= {"samples": samples, "step_seconds": clock.elapsed - begun, "data_seconds": loaded - begun}
                keeps = self._is_due(config.keep_every, epoch_steps)
                validates = self._val is not None and self._is_time_to_validate(pace, epoch_steps)
                self._close_step(OpenStep(record, keeps, validates, pending, sample_names), stepper)
                if validates:
                    pace.validated()
                retimes = isinstance(pace, ByTime) and pace.retime(self._validation_seconds)
                if validates or keeps or retimes:
                    stepper.train_mode()

    def _close_step(self, step: OpenStep, stepper: Stepper) -> None:
        """Validate if it is due, record the step, and save if anything calls for it."""
        at, folder, record = self.state.at, self.runtime.folder, step.record
        weights_files = [folder.snapshot(f"step-{at.step:06d}")] if step.keeps else []
        val = self._val if step.validates else None
        if self._calibrate and (val is not None or step.keeps or at.progress == 1):
            self._run_calibration(self._calibrate, step, stepper)
        if val is not None:
            record["val"], best_files = self._validate(step, stepper, val)
            weights_files += best_files
        elif at.progress == 1 and not self.state.bests.metrics:
            weights_files.append(folder.best)
        record["progress"] = sum(self.shares[: at.stage]) + self.shares[at.stage] * at.progress
        record |= {"seconds": self.runtime.clock.elapsed, "memory_mb": self.hardware.peak_memory_mb()}
        self.state.unreported.append(step)
        every = self.config.checkpoint_every
        self.state.safe_point(at.progress == 1 or bool(every and at.step % every == 0), weights_files)

    @section("validating")
    def _run_calibration(self, calibrate: Callable[[], None], step: OpenStep, stepper: Stepper) -> None:
        with self.state.saved_on_failure(step), stepper.average.applied():
            self.state.model.eval()
            with failing_together(self.world), torch.no_grad():
                calibrate()
            self.world.copy_from_main(self.state.model)

    @section("validating")
    def _validate(self, step: OpenStep, stepper: Stepper, val: Dataset[Any]) -> tuple[Metrics, list[Path]]:
        """The model's metrics, and the files that it is now the best for."""
        task, config, state, bests = self.task, self.config, self.state, self.state.bests
        with state.saved_on_failure(step), stepper.average.applied():
            counts, metrics, by_part = self.evaluator.validate(val, config.val_samples)
            if after_validation := self.stages[state.at.stage].after_validation:
                after_validation(counts)
            better = bests.improved(task, metrics, [task.metric, *self._also_followed(metrics)])
            is_best = task.metric in better
            with section("the report"), failing_together(self.world):
                panels = task.panels(state.model, counts) if is_best and self.world.is_main else []
        bests.merits |= better
        if is_best:
            bests.metrics, bests.step, bests.panels = metrics, state.at.step, pack(panels)
            self.reporter.show(state.at.step, panels)
        state.contest.add(by_part, is_best)
        if config.schedule == "plateau":
            state.plateau.observe(merit(task, metrics, task.metric), config.patience)
        task.validated(metrics)
        folder = self.runtime.folder
        return metrics, [folder.best if name == task.metric else folder.snapshot(f"best-{name}") for name in better]

    def _also_followed(self, metrics: Metrics) -> list[str]:
        """The metrics of `--keep-best` that there are. It is too late to refuse the others, and no cause to stop."""
        followed = [name for name in self.config.keep_best if isinstance(metrics.get(name), int | float)]
        unknown = [name for name in self.config.keep_best if name not in followed]
        if unknown and not self.state.bests.metrics:
            self.reporter.warn(f"--keep-best: there is no metric {some(unknown)}.{nearest(unknown[0], metrics)}")
        return followed

    def _is_due(self, every: int | None, epoch_steps: int) -> bool:
        """Whether an interval ends here. It counts a stage's epochs under --epochs, and otherwise the run's steps."""
        if every and self.config.epochs:
            return self.state.at.stage_step % (every * epoch_steps) == 0
        return bool(every and self.state.at.step % every == 0)

    def _is_time_to_validate(self, pace: Pace, epoch_steps: int) -> bool:
        if pace.progress == 1 or self.config.val_every:
            return pace.progress == 1 or self._is_due(self.config.val_every, epoch_steps)
        epochs, steps_over = divmod(self.state.at.stage_step, epoch_steps)
        return not steps_over and pace.wants_validation(epochs)

    def _pace(self, stage: Stage, sampler: Sampler, steps: int, is_compiled: bool) -> Pace:
        at, config = self.state.at, self.config
        if config.minutes is None:
            # Past the end only if the data shrank since the checkpoint: one more step closes the stage.
            return BySteps(steps and max(steps, at.stage_step + 1), sampler.steps_per_epoch, at.stage_step)
        validation = self._validation_seconds()
        now = self.runtime.now()
        own = self.shares[at.stage] * (1 - at.progress)
        left = config.minutes * 60 - _CLOSING_SECONDS - self.task.closing_seconds - now
        seconds = left * own / (own + sum(self.shares[at.stage + 1 :]))
        if seconds < validation and self.state.bests.metrics and not at.stage_step:
            self.reporter.note(f"No time is left for the stage {stage.name}.")
            return BySteps(0, 1)
        return ByTime(self.runtime.now, at.progress, now + seconds, validation, _COMPILING_STEPS * is_compiled)

    @section("validating")
    def _validation_seconds(self) -> float:
        scoring = 0.0 if self._val is None else self.evaluator.expected_seconds(self._val, self.config.val_samples)
        return (1 + self.task.pictures_share) * scoring

    def _smaller_parts(self, feed: Feed, parts: int) -> list[Part]:
        smaller = feed.smaller(self.state.at.stage_step, parts)
        if smaller is None:
            raise RunFailed(
                f"{self.hardware.device} ran out of memory, though the batch is cut into the smallest parts. "
                "Pass a smaller --size or --model and a new --out, or resume on a larger device."
            )
        self.reporter.warn(f"Out of memory: going on with each batch cut into {len(smaller)} parts.")
        return smaller

    def _finish(self) -> Run:
        bests, contest = self.state.bests, self.state.contest
        estimate = contest.estimate() if contest.validations else Estimate(bests.metrics)
        run = Run(self.runtime.folder.path, self.state.at.step, estimate.metrics, estimate.intervals, bests.metrics)
        if not self.state.at.has_seen_all:
            self.reporter.warn("The budget ended before one pass over the data. A longer one would do better.")
        if self.task.metric and not run.metrics:
            self.reporter.note("There is no validation data, so the model is the last step's.")
        run = self.world.on_main(self._write_results, run)
        self.reporter.note(f"Finished {counted(run.steps, 'step')} in {self.runtime.clock.elapsed:.0f} s.")
        return run

    def _write_results(self, run: Run) -> Run:
        """Write the last weights, the report and the result, and return the run with its verdict."""
        task, folder, bests = self.task, self.runtime.folder, self.state.bests
        with section("saving"):
            write_weights(folder.last, self.state.model)
        with section("the report"):
            scores = Scores(run.metrics, run.intervals, bests.metrics, bests.step, task.metric, task.lower_is_better)
            panels = list(task.closing_panels(unpack(bests.panels)))
            commands = commands_after(read_recipe(folder.config), self.config)
            curves = self.reporter.curves()
            verdict = judge(Measured(task.subject(), scores, panels, curves, self.state.at.has_seen_all, commands))
            self.reporter.write_report(task.name, self.config.as_toml(), scores, panels, folder.with_paths(verdict))
        if folder.cache.exists():
            shutil.rmtree(folder.cache)
        folder.finish(run := dataclasses.replace(run, verdict=verdict))
        return run
