"""`foveal adapt`: a run that takes objects in rounds, and scores each before it learns from it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.formats import read_labelled
from foveal.data.label_check import CheckedSet, check_labelled
from foveal.engine.checkpoints import Checkpoints, write_sealed
from foveal.engine.clock import Clock, Interrupted, StopRequest
from foveal.engine.config import TrainConfig
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import Run, RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.weights import write_weights
from foveal.engine.world import World
from foveal.errors import UsageError, counted
from foveal.files import plain
from foveal.report.panels import Panel, Plot
from foveal.report.reporter import Reporter
from foveal.tasks.outline import metrics, replay
from foveal.tasks.outline.config import SMALLEST_AREA, AdaptConfig, OutlineConfig
from foveal.tasks.outline.data import Cases
from foveal.tasks.outline.online import Learner, twin_of
from foveal.tasks.outline.outliner import Outliner
from foveal.tasks.outline.predict import OutlineModel, load_outliner
from foveal.tasks.outline.task import OutlineTask

_VAL_OBJECTS = 100
_CHECKPOINT_SECONDS = 20
_WINDOW = 50


def adapt(data: Path, asked: AdaptConfig) -> Run:
    folder = RunFolder(Path(asked.out))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("foveal adapt runs in one process. Start it without torchrun.")
    hardware = Hardware.set_up(TrainConfig(out=asked.out, device=asked.device, threads=asked.threads, workers=0))
    with folder.locked(), Reporter() as reporter:
        stored = folder.settings_to_go_on_with("adapt", data, asked)
        if run := folder.finished():
            reporter.note(f"The run in {folder.quoted} is finished. To go on, adapt that run into a new --out.")
            return run
        model = load_outliner(Path(asked.init or ""), asked.device)
        checked = check_labelled(
            read_labelled(data, model._label_options), need_objects=True, by_class=False, splits=("train", "val")
        )
        reporter.tell(checked.findings)
        adaptation = _Adaptation(model, checked, stored or asked, hardware, folder, reporter)
        if changes := stored and folder.changes_in_data(checked.fingerprint()):
            raise UsageError(f"The data changed since {folder.path} began: {'; '.join(changes)}. Pass a new --out.")
        folder.write_recipe("adapt", data, asked, asked)
        folder.record_data(checked.fingerprint())
        folder.describe_model(RunFolder(Path(asked.init or "")).read_description())
        return adaptation.run()


class _Adaptation:
    def __init__(
        self,
        model: OutlineModel,
        checked: CheckedSet,
        config: AdaptConfig,
        hardware: Hardware,
        folder: RunFolder,
        reporter: Reporter,
    ) -> None:
        self.config, self.hardware, self.folder, self.reporter, self.clock = config, hardware, folder, reporter, Clock()
        side = model.module.architecture.size
        self.train = Cases.of(checked, checked.splits["train"], side).first(config.objects, 2048)
        self.val = Cases.of(checked, checked.splits["val"], side).first(_VAL_OBJECTS, 256)
        if len(self.train) < 3:
            few = f"{counted(len(self.train), 'training object')} of {SMALLEST_AREA} pixels or more"
            raise UsageError(f"There are just {few}. Adapting takes 3: two to learn from, and one to check with.")
        self.replay = replay.read_replay(Path(config.init or ""))
        if not self.replay and config.replay_share:
            reporter.warn(f"{config.init} has no {replay.FILE}, so the model may forget what it knew.")
        self.learner = Learner(model.module, self.replay, config, hardware)
        self.frozen = twin_of(model.module)
        self.ious: dict[str, list[float]] = {"adapted": [], "frozen": []}

    def run(self) -> Run:
        checkpoints, stop, saved_at = Checkpoints(self.folder.checkpoints), StopRequest(), 0.0
        stored = checkpoints.load_newest(self.reporter.warn)
        self.reporter.open(self.folder.path, stored["journal"] if stored else None)
        if stored:
            self._restore(stored)
        self.reporter.note(f"Adapting on {counted(len(self.train), 'object')}, on {self.hardware}.")
        with stop.listening():
            while (seen := len(self.learner.examples)) < len(self.train):
                self._take_round(range(seen, min(len(self.train), seen + self.config.round)))
                if stop.signal or self.clock.elapsed - saved_at > _CHECKPOINT_SECONDS:
                    state = {"learner": self.learner.state_dict(), "ious": self.ious, "elapsed": self.clock.elapsed}
                    checkpoints.save(state | {"journal": self.reporter.sync()}, self.learner.steps)
                    saved_at = self.clock.elapsed
                if stop.signal:
                    self.reporter.note(f"Stopped and saved. To go on, run: foveal resume {self.folder.quoted}")
                    raise Interrupted(stop.signal)
        return self._finish()

    def _restore(self, stored: dict[str, Any]) -> None:
        self.ious = stored["ious"]
        for number in range(len(self.ious["adapted"])):
            self.learner.add(number, self.train[number].example)
        self.learner.load_state_dict(stored["learner"])
        self.clock.add(stored["elapsed"])
        self.reporter.note(f"Resuming after {counted(len(self.learner.examples), 'object')}.")

    def _take_round(self, numbers: range) -> None:
        learner, cases, begun = self.learner, [self.train[number] for number in numbers], self.clock.elapsed
        for case in cases:
            learner.add(case.index, case.example)
        tokens, record = learner.tokens(list(numbers)), dict[str, Any]()
        for name, network in (("adapted", learner.network), ("frozen", self.frozen)):
            rings = Outliner(network)([case.example for case in cases], tokens=tokens)
            self.ious[name] += map(metrics.iou_of, cases, rings)
            record["iou" if name == "adapted" else "frozen_iou"] = float(np.mean(self.ious[name][numbers.start :]))

        outcomes = [
            learner.step() for _ in range(math.ceil(numbers.stop * self.config.steps_per_object) - learner.steps)
        ]
        if outcomes:
            record |= outcomes[-1].as_record() | {"loss": float(np.mean([each.loss for each in outcomes]))}
            record |= {"step_seconds": self.clock.elapsed - begun, "data_seconds": 0.0}
        if review := learner.review():
            record["guard"] = {"old": review.old, "new": review.new, "taken": review.is_taken}
        place = {"step": learner.steps, "stage": "online", "objects": numbers.stop, "samples": len(numbers)}
        pace = {"progress": numbers.stop / len(self.train), "seconds": self.clock.elapsed}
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
        scores = {}
        if len(self.val):
            task = OutlineTask(Path())
            task.val = self.val
            counts = Evaluator(task, network, self.hardware, World(), self.reporter, 16).counts(self.val)
            scores = plain(task.score(counts) | {"samples": counts["samples"]})
            panels += task.panels(network, counts)
            self.reporter.record({"step": steps, "stage": "online", "val": scores})
        last = ", ".join(f"{line[-1][1]:.3f} {name}" for name, line in lines.items())
        self.reporter.note(f"IoU of the last {min(_WINDOW, len(self.train))} objects before they were learned: {last}.")
        self.reporter.write_report("adapt", self.config.as_toml(), scores, steps, panels)
        folder.finish(run := Run(folder.path, steps, scores))
        return run


def _running_means(ious: list[float]) -> list[tuple[float, float]]:
    ends = range(min(len(ious), _WINDOW // 5), len(ious) + 1)
    return [(end, float(np.mean(ious[max(0, end - _WINDOW) : end]))) for end in ends]
