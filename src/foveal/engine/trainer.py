"""Opens a run: takes its folder, joins the other processes, prepares the task and finds where to go on."""

import contextlib
import dataclasses
import errno
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from foveal.base.errors import RunFailed, UsageError
from foveal.base.images import UnreadableImage
from foveal.base.process import Clock
from foveal.engine.changes import Changes, Reading, digest_of, files_beyond_a_sample, require_unchanged
from foveal.engine.checkpoints import Checkpoints, write_thumbnails
from foveal.engine.config import TrainConfig
from foveal.engine.context import Context, Runtime
from foveal.engine.folder import Run, RunFolder, read_recipe
from foveal.engine.hardware import Hardware, only_deterministic_kernels
from foveal.engine.loop import Loop
from foveal.engine.profile import profiled, section
from foveal.engine.seeds import Stream, derive, seed_all
from foveal.engine.state import State
from foveal.engine.task import Task
from foveal.engine.weights import warm_start
from foveal.engine.world import World, joined
from foveal.nn.initialise import initialise
from foveal.report.reporter import Reporter
from foveal.report.upload import SERVICES, require_package

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Trainer:
    """Trains a task. Fitting again with the same settings resumes the run, or returns it if it is finished."""

    model: nn.Module | None = None
    """The model with the last step's weights, after a `fit` that had training to do."""

    def __init__(
        self, task: Task, config: TrainConfig, *, data: Path | None = None, clock: Clock | None = None
    ) -> None:
        """A built-in task passes the `data` for its run to record, and a `clock` that started with the command."""
        self.task = task
        self.config = config
        self._folder = RunFolder(Path(config.out))
        self._data = data
        self._clock = clock

    def fit(self) -> Run:
        clock = self._clock or Clock()
        self._clock = None
        if self.config.log_to in SERVICES:
            require_package(self.config.log_to)
        hardware = Hardware.set_up(self.config)
        with joined(hardware.device) as world, self._full_disk_explained(), contextlib.ExitStack() as stack:
            world.on_main(lambda: stack.enter_context(self._folder.locked()))
            if self.config.deterministic:
                stack.enter_context(only_deterministic_kernels())
            reporter = stack.enter_context(Reporter(silent=not world.is_main))
            stored = world.on_main(self._folder.settings_to_go_on_with, self.task.name, self._data, self.config)
            runtime = Runtime(hardware, world, clock, reporter, self._folder)
            if stored and (run := world.on_main(self._folder.finished)):
                self._require_unchanged_data(stored, runtime)
                reporter.note(
                    f"The run in {self._folder.quoted} is finished. "
                    f"To train on from it, pass --init {self._folder.quoted} and a new --out."
                )
                self._start_upload(stored, reporter)
                reporter.finish_upload(run.metrics, run.intervals)
                return run
            if self.config.profile:
                stack.enter_context(profiled(clock.elapsed, hardware.wait, reporter.note))
            state = self._open(stored, runtime)
            processes = f" × {world.size} processes" if world.size > 1 else ""
            reporter.note(f"Training for {state.config.budget} on {hardware}{processes}.")
            self._start_upload(state.config, reporter)
            with state.stop_request.listening(), _telling_how_to_resume(state):
                run = Loop(state).run()
            reporter.finish_upload(run.metrics, run.intervals)
            return run

    def _start_upload(self, config: TrainConfig, reporter: Reporter) -> None:
        if config.log_to in SERVICES:
            subject = {"task": self.task.name} | ({"data": str(self._data)} if self._data else {})
            reporter.start_upload(config.log_to, self._folder.path, subject | config.as_toml())

    def _require_unchanged_data(self, stored: TrainConfig, runtime: Runtime) -> None:
        """The main process reads the data as a resumed run would, but alone and in silence."""
        hardware = dataclasses.replace(runtime.hardware, workers=0)  # with workers, a task fills its cache first
        alone = dataclasses.replace(runtime, hardware=hardware, world=World(), reporter=Reporter(silent=True))

        def read(config: TrainConfig) -> Reading:
            seed_all(derive(config.seed, Stream.SETUP), hardware.device)
            self.task.prepare(Context(config, settled=True, resuming=True, runtime=alone))
            return Reading(self.task.fingerprint(), self.task.describe())

        runtime.world.on_main(require_unchanged, self._folder, self._data, stored, read)

    def _open(self, stored: TrainConfig | None, runtime: Runtime) -> State:
        """The run's state: as its newest checkpoint has it, or else new and saved."""
        folder, task, world, reporter = self._folder, self.task, runtime.world, runtime.reporter
        checkpoints = Checkpoints(folder.checkpoints)
        checkpoint = world.on_main(self._newest_state, checkpoints, reporter)
        runtime.clock.add(checkpoint["elapsed"] if checkpoint else 0)
        context = Context(stored or self.config, bool(stored), bool(checkpoint), runtime)
        seed_all(derive(context.config.seed, Stream.SETUP), runtime.hardware.device)
        with section("reading and checking the data"):
            config = context.config = _with_fallbacks(task.prepare(context))
        model = self.model = self._build_model(context).to(runtime.hardware.device)
        description = {"task": task.name, **task.describe()}
        fingerprint = task.fingerprint()
        state = State(task, model, config, runtime, checkpoints, world.agree(digest_of(fingerprint)))
        context.safe_point = state.safe_point

        if stored:
            reading = Reading(fingerprint, description if checkpoint else {})
            world.on_main(require_resumable, folder, self._data, reading, reporter.warn)
        else:
            world.on_main(folder.write_recipe, task.name, self._data, self.config, config)
        world.on_main(write_thumbnails, folder, context.trained_on)
        if checkpoint:
            reporter.open(folder.path, checkpoint["journal"], checkpoint["position"]["step"])
            state.restore(checkpoint, world.on_main(lambda: digest_of(folder.recorded_data() or fingerprint)))
        else:
            world.on_main(folder.describe_model, description)
            reporter.open(folder.path)
            world.copy_from_main(model)
            state.safe_point(save=True)
        world.on_main(lambda: folder.record_data(fingerprint, files_beyond_a_sample(self._data, config)))
        return state

    def _newest_state(self, checkpoints: Checkpoints, reporter: Reporter) -> dict[str, Any] | None:
        state = checkpoints.load_newest(reporter.warn)
        if state is None and self._folder.best.exists():
            raise UsageError(
                f"{checkpoints.folder} holds no checkpoint to go on from. To train on from the best weights, "
                f"pass --init {self._folder.quoted} and a new --out."
            )
        return state

    @section("building the model")
    def _build_model(self, context: Context) -> nn.Module:
        config = context.config
        # Again, since `prepare` draws more when it has choices to measure than when a stored run gives them.
        seed_all(derive(config.seed, Stream.SETUP), context.hardware.device)
        model = self.task.build_model()
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise UsageError("The model has lazy layers of unknown size. Run one batch through it in build_model.")
        if config.initialisation and not context.resuming:
            initialise(model, config.initialisation)
        if config.init and not context.resuming:
            start = warm_start(model, Path(config.init), self.task.initial_weights)
            context.note(f"Starting from {config.init}. {start}")
        return model

    @contextlib.contextmanager
    def _full_disk_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise RunFailed(
                f"The disk is full: {error.filename or self._folder.path} could not be written "
                f"({error.strerror}). The last checkpoint is whole.\n"
                "Free some space, then run the same command again to go on."
            ) from error


def require_resumable(folder: RunFolder, data: Path | None, reading: Reading, warn: Callable[[str], None]) -> None:
    """Let an unfinished run go on with data that has moved or changed, but not both, and not with another model."""
    changes = Changes.between(folder.recorded_data() or reading.fingerprint, reading.fingerprint)
    if data and data != (old := read_recipe(folder.config).data):
        if changes:
            raise UsageError(
                f"{folder.path} holds a run on {old}, and {data} is other data: {changes}. Pass a new --out."
            )
        folder.move_data(data)
    if reading.description and (differing := folder.differences_from(reading.description)):
        raise UsageError(
            f"The model's {', '.join(differing)} would not be what {folder.description} holds. "
            f"Changes in the data: {changes or 'none'}.\nRestore the data, or pass a new --out."
        )
    if changes:
        warn(f"The data changed since the run began: {changes}. Going on with the data as it is now.")
        if folder.cache.exists():
            shutil.rmtree(folder.cache)


@contextlib.contextmanager
def _telling_how_to_resume(state: State) -> Iterator[None]:
    """Add to an error that ends training where the run is saved, and how to go on."""
    try:
        yield
    except UnreadableImage as error:
        raise UsageError(f"{error} Put it back, or the run goes on without it.\n{state.how_to_resume}") from error
    except UsageError as error:
        raise UsageError(f"{error}\n{state.how_to_resume}") from error
    except Exception as error:
        error.add_note(state.how_to_resume)
        raise


def _with_fallbacks(config: TrainConfig) -> TrainConfig:
    """Fill in what neither the user nor the task chose."""
    config = config.filled(optimizer="adamw", batch_size=32)
    config = config.filled(lr=0.01 if config.uses_sgd else 1e-3, weight_decay=1e-4 if config.uses_sgd else 0.01)
    return config if config.budget else config.filled(epochs=10)
