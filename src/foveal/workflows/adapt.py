"""`foveal adapt`: a run that takes objects in rounds, and scores each before it learns from it."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import InitVar, asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from foveal.base.errors import UsageError, counted
from foveal.base.process import Clock, Interrupted, StopRequest
from foveal.datasets import BandOptions, Need
from foveal.datasets.check import CheckedSet, Fitting, check_labelled
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import History
from foveal.engine.changes import Reading, require_unchanged
from foveal.engine.checkpoints import Checkpoints, read_history, write_sealed, write_thumbnails
from foveal.engine.config import TrainConfig
from foveal.engine.estimate import Contest
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import Run, RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.trainer import require_resumable
from foveal.engine.weights import write_weights
from foveal.engine.world import World
from foveal.nn.inference import TorchNetwork
from foveal.predict.outline import OutlinePredictor
from foveal.report.panels import Panel, Plot, Scores
from foveal.report.reporter import Reporter
from foveal.report.run_verdict import Measured, judge
from foveal.report.verdict import Subject
from foveal.tasks import TASKS
from foveal.tasks.outline import replay
from foveal.tasks.outline.config import SMALLEST_AREA, AdaptConfig, OutlineConfig
from foveal.tasks.outline.data import Case, Cases
from foveal.tasks.outline.online import Learner, twin_of
from foveal.tasks.outline.outliner import outliner
from foveal.tasks.outline.scoring import OutlineScoring
from foveal.workflows.model import predictor_of_run

_VAL_OBJECTS = 100
_VAL_BATCH = 16
_CHECKPOINT_SECONDS = 20
_WINDOW = 50
"""The report plots the mean IoU of so many objects in a row."""


def adapt(data: Path, asked: AdaptConfig) -> Run:
    folder = RunFolder(Path(asked.out))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("foveal adapt runs in one process. Start it without torchrun.")
    hardware = Hardware.set_up(TrainConfig(out=asked.out, device=asked.device, threads=asked.threads, workers=0))
    with folder.locked(), Reporter() as reporter:
        stored = folder.settings_to_go_on_with("adapt", data, asked)
        if stored and (run := folder.finished()):
            require_unchanged(folder, data, stored, lambda _: _reading(data, folder, asked))
            reporter.note(f"The run in {folder.quoted} is finished. To go on, adapt that run into a new --out.")
            return run
        origin = RunFolder(Path(asked.init or ""))
        model = predictor_of_run(origin.path, asked.device, "outline")
        is_resumed = bool(stored and folder.recorded_data())
        history = read_history(folder if is_resumed else origin, reporter.warn, is_resumed)
        checked = _checked(data, model, history)
        reporter.tell(checked.findings)
        adaptation = _Adaptation(model, checked, stored or asked, hardware, folder, reporter)
        if stored:
            require_resumable(folder, data, Reading(checked.fingerprint(), {}), reporter.warn)
        folder.write_recipe("adapt", data, asked, asked)
        write_thumbnails(folder, [*history.trained, *checked.descriptors("train")])
        folder.record_data(checked.fingerprint())
        folder.describe_model(origin.read_description() | {"contrast": asdict(checked.contrast)})
        return adaptation.run()


def _checked(data: Path, model: OutlinePredictor, history: History) -> CheckedSet:
    labelled = read_labelled(data, model.description.labels, need=Need.MASKS)
    contrast = Fitting(BandOptions(as_shown=True), model.description.contrast)
    return check_labelled(
        labelled, Need.MASKS, by_class=False, splits=("train", "val"), history=history, contrast=contrast
    )


def _reading(data: Path, finished: RunFolder, config: AdaptConfig) -> Reading:
    """Read the data as the finished run's own model would, since the one that it began from may be gone."""
    history = History.of(finished.recorded_data(), is_resumed=True)
    return Reading(_checked(data, predictor_of_run(finished.path, config.device), history).fingerprint(), {})


@dataclass
class _Adaptation:
    model: InitVar[OutlinePredictor]
    checked: InitVar[CheckedSet]
    config: AdaptConfig
    hardware: Hardware
    folder: RunFolder
    reporter: Reporter

    def __post_init__(self, model: OutlinePredictor, checked: CheckedSet) -> None:
        config = self.config
        self.clock = Clock()
        side = model.architecture.size
        network = cast(TorchNetwork, model.network).module
        self.train = Cases.of(checked, checked.splits["train"], side).first(config.objects, 2048)
        self.val = Cases.of(checked, checked.splits["val"], side).first(_VAL_OBJECTS, 256)
        if len(self.train) < 3:
            few = f"{counted(len(self.train), 'training object')} of {SMALLEST_AREA} pixels or more"
            raise UsageError(f"There are just {few}. Adapting takes 3: two to learn from, and one to check with.")
        self.replay = replay.read_replay(Path(config.init or ""))
        if not self.replay and config.replay_share:
            self.reporter.warn(f"{config.init} has no {replay.FILE}, so the model may forget what it knew.")
        self.learner = Learner(network, self.replay, config, self.hardware)
        self.frozen = twin_of(network)
        self.ious: dict[str, list[float]] = {"adapted": [], "frozen": []}
        self.seen: list[str] = []
        """The names of the objects that were taken in. The learner knows each by its place here."""
        self.queue = list(range(len(self.train)))
        """The objects of `train` that are still to come."""
        self._checkpoints = Checkpoints(self.folder.checkpoints)
        self._saved_at = 0.0

    def run(self) -> Run:
        stop = StopRequest()
        if stored := self._checkpoints.load_newest(self.reporter.warn):
            self.reporter.open(self.folder.path, stored["journal"], stored["learner"]["steps"])
            self._restore(stored)
        else:
            self.reporter.open(self.folder.path)
        self.reporter.note(f"Adapting on {counted(len(self.train), 'object')}, on {self.hardware}.")
        with stop.listening():
            while self.queue:
                with self._saved_if_unreadable():
                    cases = [self.train[at] for at in self.queue[: self.config.round]]
                self._take_round(cases)
                if stop.signal or self.clock.elapsed - self._saved_at > _CHECKPOINT_SECONDS:
                    self._save()
                if stop.signal:
                    self.reporter.note(self._how_to_resume)
                    raise Interrupted(stop.signal)
        with self._saved_if_unreadable():
            return self._finish()

    def _save(self) -> None:
        state: dict[str, Any] = {"learner": self.learner.state_dict(), "ious": self.ious, "seen": self.seen}
        state |= {"elapsed": self.clock.elapsed, "journal": self.reporter.sync()}
        self._checkpoints.save(state, self.learner.steps)
        self._saved_at = self.clock.elapsed

    @contextlib.contextmanager
    def _saved_if_unreadable(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._save()
            raise UsageError(f"{error}\n{self._how_to_resume}") from error

    @property
    def _how_to_resume(self) -> str:
        return f"Stopped and saved. To go on, run: foveal resume {self.folder.quoted}"

    def _restore(self, stored: dict[str, Any]) -> None:
        places = {self.train.name_of(at): at for at in range(len(self.train))}
        self.ious = stored["ious"]
        self.seen = stored.get("seen", list(places)[: len(self.ious["adapted"])])
        for number, name in enumerate(self.seen):
            if name in places:
                self.learner.add(number, self.train[places.pop(name)].example)
        self.queue = list(places.values())[: self.config.objects and self.config.objects - len(self.seen)]
        self.learner.load_state_dict(stored["learner"])
        self.clock.add(stored["elapsed"])
        self.reporter.note(f"Resuming after {counted(len(self.seen), 'object')}.")

    def _take_round(self, cases: list[Case]) -> None:
        learner = self.learner
        begun = self.clock.elapsed
        numbers = range(len(self.seen), len(self.seen) + len(cases))
        for number, case in zip(numbers, cases, strict=True):
            learner.add(number, case.example)
            self.seen.append(self.train.name_of(case.index))
        del self.queue[: len(cases)]
        tokens = learner.tokens(list(numbers))
        record: dict[str, Any] = {}
        for name, network in (("adapted", learner.network), ("frozen", self.frozen)):
            counts = OutlineScoring(self.train).count(outliner(network, tokens), cases, len(cases))
            self.ious[name] += [iou for iou, _ in counts["ranks"]]
            record["iou" if name == "adapted" else "frozen_iou"] = float(np.mean(self.ious[name][numbers.start :]))

        steps_due = math.ceil(numbers.stop * self.config.steps_per_object) - learner.steps
        outcomes = [learner.step() for _ in range(steps_due)]
        if outcomes:
            record |= outcomes[-1].as_record() | {"loss": float(np.mean([each.loss for each in outcomes]))}
            record |= {"step_seconds": self.clock.elapsed - begun, "data_seconds": 0.0}
        if review := learner.review():
            record["guard"] = {"old": review.old, "new": review.new, "taken": review.is_taken}
        place = {"step": learner.steps, "stage": "online", "objects": numbers.stop, "samples": len(numbers)}
        pace = {"progress": numbers.stop / (numbers.stop + len(self.queue)), "seconds": self.clock.elapsed}
        self.reporter.record(place | record | pace | {"memory_mb": self.hardware.peak_memory_mb()})

    def _finish(self) -> Run:
        folder, network, steps = self.folder, self.learner.network, self.learner.steps
        for path in (folder.best, folder.last):
            write_weights(path, network)
        newest = [self.train[number].example for number in range(len(self.train))[-OutlineConfig.replay // 2 :]]
        if self.replay:  # a run that keeps no crops stays that way
            write_sealed(folder.path / replay.FILE, replay.packed([*newest, *self.replay][: OutlineConfig.replay]))

        lines = {name: _running_means(ious) for name, ious in self.ious.items()}
        title = "IoU of each object before it was learned from, by objects seen"
        panels: list[Panel] = [Plot(title, f"mean of the last {_WINDOW}", lines)]
        scores, intervals = dict[str, Any](), dict[str, list[float]]()
        if len(self.val):
            scoring, predictor = OutlineScoring(self.val), outliner(network.eval())
            evaluator = Evaluator(scoring, predictor, self.hardware, World(), self.reporter, _VAL_BATCH)
            counts, scores, by_part = evaluator.validate(self.val)
            intervals = Contest([by_part]).estimate().intervals if by_part else {}
            panels += scoring.panels(predictor, counts)
            self.reporter.record({"step": steps, "stage": "online", "val": scores})
        last = ", ".join(f"{line[-1][1]:.3f} {name}" for name, line in lines.items())
        self.reporter.note(f"IoU of the last {min(_WINDOW, len(self.train))} objects before they were learned: {last}.")
        reported = Scores(scores, intervals, scores, steps, OutlineScoring.metric, OutlineScoring.lower_is_better)
        verdict = judge(Measured(Subject(TASKS["outline"].meanings, "object"), reported))
        self.reporter.write_report("adapt", self.config.as_toml(), reported, panels, verdict)
        run = Run(folder.path, steps, scores, intervals, scores, verdict)
        folder.finish(run)
        return run


def _running_means(ious: list[float]) -> list[tuple[float, float]]:
    ends = range(min(len(ious), _WINDOW // 5), len(ious) + 1)
    return [(end, float(np.mean(ious[max(0, end - _WINDOW) : end]))) for end in ends]
