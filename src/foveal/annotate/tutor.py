"""The process that learns from accepted objects, so that no prediction waits for it.

It reads lessons from the store and orders from standard input, writes its model as a run folder, and prints
its status, one JSON object a line. It ends when standard input does, as it does if the server is killed.
"""

import dataclasses
import functools
import itertools
import json
import queue
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from foveal.annotate.pipes import write_line
from foveal.annotate.versions import Versions, current_of
from foveal.base.errors import RunFailed, UsageError
from foveal.base.images import read_image
from foveal.datasets.formats.annotated import shape_of
from foveal.datasets.parsing.shapes import Drawing
from foveal.datasets.store import Lesson, Store
from foveal.engine.checkpoints import Checkpoints
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.labels import masks
from foveal.tasks.outline.config import AdaptConfig
from foveal.tasks.outline.crops import Example, Frame
from foveal.tasks.outline.network import MaskNetwork
from foveal.tasks.outline.online import Learner, learned_weights
from foveal.tasks.outline.outliner import Outliner
from foveal.tasks.outline.replay import read_replay

MOST_LESSONS = 1500
_STEPS_FOR_A_LESSON = 4
_STEPS_WHEN_UNTRAINED = 12
_STEPS_BETWEEN_REVIEWS = 12
_SECONDS_BETWEEN_SAVES = 30
_TRIALS = 8
_GOOD_ENOUGH = 0.75
"""The first-try IoU at which a model that began untrained beats drawing by hand."""
_AS_GOOD_AS_ANY = 0.88
"""A polygon of SAM's that is accepted as it is scores 1, which no other outline can. This counts as a tie."""


@dataclasses.dataclass
class _Progress:
    newest: int = 0
    """The number of the last lesson taken in."""
    owed: int = 0
    """Steps still to take for the lessons so far."""
    unreviewed: int = 0
    trials: list[list[float]] = dataclasses.field(default_factory=list)
    """The IoU of the model on each of the last objects before it learned them, and the IoU that it had to match."""


class Tutor:
    def __init__(self, store: Store, versions: Versions, hardware: Hardware) -> None:
        self.store, self.versions, self.checkpoints = store, versions, Checkpoints(versions.folder.checkpoints)
        network = versions.network(hardware.device)
        # Accepted polygons are rougher than a data set's, so a model that knows something moves more gently.
        is_gentle = isinstance(network, MaskNetwork) and versions.index()["origin"]
        config = AdaptConfig(views=8, lr=1e-3 if is_gentle else None)
        self.learner = Learner(network, read_replay(versions.folder.path), config, hardware)
        self.progress, self._skipped, self._saved_at, self._is_saved = _Progress(), set[int](), time.monotonic(), True
        self._met, self._was_taken = set[tuple[str, str]](), True
        if stored := self.checkpoints.load_newest(_warn):
            self.progress = _Progress(**stored["progress"])
            self.learner.load_state_dict(stored["learner"])
        if not stored or stored["version"] != versions.current:
            self.learner.restart_from(versions.weights(versions.current))

    def run(self, orders: "queue.Queue[dict[str, Any] | None]") -> None:
        while True:
            is_busy = not self.store.get("paused") and self.work()
            if not is_busy or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                self.save(even_if_fresh=False)
            self.tell(is_busy)
            try:
                order = orders.get(block=not is_busy, timeout=5)
            except queue.Empty:
                continue
            while order == {} and not orders.empty():  # one look at the store answers every nudge so far
                order = orders.get()
            if order is None:
                return self.save(even_if_fresh=True)
            if "version" in order:
                self.learner.restart_from(self.versions.go_back(order["version"]))
                unlearned = len(self.learner.examples) - current_of(self.versions.index())["objects"]
                self.progress.owed, self.progress.unreviewed = _STEPS_FOR_A_LESSON * max(0, unlearned), 0
                self.progress.trials, self._is_saved = [], False
                self.save(even_if_fresh=True)

    def work(self) -> bool:
        """Take in what is new and take a step. False if there is nothing to do."""
        progress = self.progress
        # An untrained model is tried on each object as it comes, so it must keep up with them, not read ahead.
        is_behind = not self.versions.is_ready and self.learner.can_learn and progress.owed > 10 * _STEPS_WHEN_UNTRAINED
        has_more = is_behind or self._take_in()
        if progress.owed and self.learner.can_learn:
            self.learner.step()
            progress.owed, progress.unreviewed, self._is_saved = progress.owed - 1, progress.unreviewed + 1, False
        is_done = not (progress.owed and self.learner.can_learn)
        if progress.unreviewed >= (1 if is_done else _STEPS_BETWEEN_REVIEWS) and (review := self.learner.review()):
            progress.unreviewed, self._was_taken = 0, review.is_taken
            if review.is_taken:
                if self.versions.current == 0:  # `predict` takes the run for trained as soon as it has a version
                    self.versions.publish(self.learner.network)
                self.versions.add(learned_weights(self.learner.network), len(self.learner.examples))
        return has_more or not is_done

    def _take_in(self) -> bool:
        """Follow the store by one image. Returns whether more are waiting."""
        lessons, learner = self.store.lessons(MOST_LESSONS), self.learner
        for number in learner.examples.keys() - {each.number for each in lessons}:
            learner.forget(number)
        waiting = [each for each in lessons if each.number not in learner.examples and each.number not in self._skipped]
        now = list(itertools.takewhile(lambda each: each.image == waiting[0].image, waiting))
        self._skipped.update(each.number for each in now)
        try:
            for lesson, example in self._examples(now):
                learner.add(lesson.number, example, is_echo=lesson.source == "model" and not lesson.edits)
                if lesson.number > self.progress.newest:
                    is_new = (lesson.image, lesson.object) not in self._met  # and no edit of an object that it knows
                    if is_new and not self.versions.is_ready:
                        self._try(lesson, example)
                    self._owe_for(lesson)
                self._met.add((lesson.image, lesson.object))
        except UsageError as error:
            _warn(f"{error} Its objects are not learned from.")
        return len(waiting) > len(now)

    def _examples(self, lessons: list[Lesson]) -> list[tuple[Lesson, Example]]:
        if not lessons:
            return []
        image, sheet = _read(self.store.images / lessons[0].image), self.store.sheet(lessons[0].image)
        items, examples = {each["id"]: each for each in sheet.objects}, []
        for lesson in (each for each in lessons if each.object in items):
            shape = shape_of(items[lesson.object], "object", sheet.size)
            drawing = Drawing(self.store.path, [shape], {"object": 1}, sheet.size)
            for item in drawing(image.size).objects:
                frame = _frame(masks.box_xywh(item.rle), items[lesson.object].get("box"), image.size)
                examples.append((lesson, Example.of(image, frame, self.learner.network.architecture.size, item)))
        return examples

    def _owe_for(self, lesson: Lesson) -> None:
        self.progress.newest = lesson.number
        self.progress.owed += _STEPS_FOR_A_LESSON if self.versions.is_ready else _STEPS_WHEN_UNTRAINED

    def _try(self, lesson: Lesson, example: Example) -> None:
        """An untrained model takes over once it does as well as SAM did, or well enough, on objects new to it."""
        ring = Outliner(self.learner.network)([example], tokens=self.learner.tokens([lesson.number]))[0]
        rival = min(lesson.first_iou or 0, _AS_GOOD_AS_ANY) if lesson.source == "sam" else _GOOD_ENOUGH
        trials = self.progress.trials = [*self.progress.trials, [0 if ring.is_box else example.iou(ring.points), rival]]
        del trials[:-_TRIALS]
        own, others = np.mean(trials, axis=0)
        if len(trials) == _TRIALS and own >= others:
            self.versions.mark_ready()

    def save(self, even_if_fresh: bool) -> None:
        if not self._is_saved and (even_if_fresh or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES / 6):
            state = {"learner": self.learner.state_dict(), "progress": dataclasses.asdict(self.progress)}
            self.checkpoints.save(state | {"version": self.versions.current}, self.learner.steps)
            self.versions.publish(self.learner.network)
            self._saved_at, self._is_saved = time.monotonic(), True

    def tell(self, is_busy: bool) -> None:
        trial = dict(zip(("own", "needed"), np.mean(self.progress.trials or [[0, 0]], axis=0).tolist(), strict=True))
        trial |= {"objects": len(self.progress.trials), "of": _TRIALS}
        _print({"busy": is_busy, "held_back": not self._was_taken, "trial": trial})


def _frame(tight: tuple[int, ...], drawn: list[float] | None, size: tuple[int, int]) -> Frame:
    """The box that the person drew, if the object still fits it: that is the kind the model will be given."""
    own = Frame.around(tight, size)
    if drawn is not None:
        corners = np.cumsum(np.reshape(drawn, (2, 2)), axis=0)
        outward = (corners - own.box) * [[-1], [1]] / (own.box[1] - own.box[0])
        if outward.min() > -0.05 and outward.max() < 0.3:
            return Frame.around(drawn, size)
    return own


_read = functools.lru_cache(maxsize=1)(read_image)


def _print(message: dict[str, Any]) -> None:
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as pipe:
        write_line(pipe, message)  # if the server is gone, the end of the input will say so


def _warn(message: str) -> None:
    _print({"warning": message})


def main(labels: str, model: str, device: str, threads: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too; the server ends it in order
    orders: queue.Queue[dict[str, Any] | None] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            orders.put(json.loads(line))
        orders.put(None)

    threading.Thread(target=listen, daemon=True).start()
    hardware = Hardware.set_up(TrainConfig(out=model, device=device, threads=int(threads)))
    versions = Versions(Path(model))
    try:
        with versions.locked():
            versions.begin_untrained(_warn)
            Tutor(Store(Path(labels)), versions, hardware).run(orders)
    except (UsageError, RunFailed, OSError) as error:
        _print({"error": str(error)})
