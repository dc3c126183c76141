"""Online training: the annotator's model learns from the store's accepted objects, and is written as a run folder."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from queue import Empty
from typing import Any

import numpy as np

from foveal.annotate.background import Message, Orders
from foveal.annotate.versions import Versions
from foveal.base.errors import UsageError
from foveal.base.images import read_image
from foveal.base.pictures import shown
from foveal.datasets.formats.annotated import objects_of
from foveal.datasets.store import AcceptedObject, Store
from foveal.engine.checkpoints import Checkpoints
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.labels import masks
from foveal.predict.crops import Example, Frame
from foveal.tasks.outline.config import AdaptConfig
from foveal.tasks.outline.network import MaskNetwork
from foveal.tasks.outline.online import Learner, learned_weights
from foveal.tasks.outline.outliner import outliner
from foveal.tasks.outline.replay import read_replay

MOST_OBJECTS = 1500
"""How many of the newest accepted objects are learned from."""
_STEPS_PER_OBJECT = 4
_STEPS_PER_OBJECT_UNTRAINED = 12
_MOST_PENDING_UNTRAINED = 10 * _STEPS_PER_OBJECT_UNTRAINED
"""An untrained model is tried on each object as it comes, so it must keep up with them, not read ahead."""
_STEPS_BETWEEN_REVIEWS = 12
_SECONDS_BETWEEN_SAVES = 30
_SECONDS_BETWEEN_IDLE_SAVES = 5
_TRIALS = 8
_GOOD_ENOUGH = 0.75
"""The first-try IoU at which a model that began untrained beats drawing by hand."""
_AS_GOOD_AS_ANY = 0.88
"""A polygon of SAM's that is accepted as it is scores 1, which no other outline can. This counts as a tie."""
_PROGRESS_KEYS = ("newest", "owed", "unreviewed", "trials")
"""The names that checkpoints have for the fields of `_Progress`."""


@dataclasses.dataclass
class _Progress:
    newest: int = 0
    """The number of the last accepted object that was read."""
    pending_steps: int = 0
    steps_since_review: int = 0
    trials: list[list[float]] = dataclasses.field(default_factory=list)
    """The IoU of the model on each of the last objects before it learned them, and the IoU that it had to match."""


class OnlineTrainer:
    def __init__(self, store: Store, versions: Versions, hardware: Hardware, send: Callable[[Message], None]) -> None:
        self.store = store
        self.versions = versions
        self.send = send
        self.checkpoints = Checkpoints(versions.folder.checkpoints)
        network = versions.network(hardware.device)
        # Accepted polygons are rougher than a data set's, so a model that knows something moves more gently.
        is_gentle = isinstance(network, MaskNetwork) and versions.index().origin
        config = AdaptConfig(views=8, lr=1e-3 if is_gentle else None)
        self.learner = Learner(network, read_replay(versions.folder.path), config, hardware)
        self.progress = _Progress()
        self._read_numbers: set[int] = set()
        self._seen_objects: set[tuple[str, str]] = set()
        self._is_held_back = False
        self._saved_at, self._is_saved = time.monotonic(), True
        if stored := self.checkpoints.load_newest(lambda warning: send({"warning": warning})):
            self.progress = _Progress(*(stored["progress"][key] for key in _PROGRESS_KEYS))
            self.learner.load_state_dict(stored["learner"])
        if not stored or stored["version"] != versions.current:
            self.learner.restart_from(versions.weights(versions.current))

    def run(self, orders: Orders) -> None:
        while True:
            is_busy = not self.store.get("paused") and self._work()
            if time.monotonic() - self._saved_at > (_SECONDS_BETWEEN_SAVES if is_busy else _SECONDS_BETWEEN_IDLE_SAVES):
                self._save()
            self.send(self._status(is_busy))
            try:
                order = orders.get(block=not is_busy, timeout=_SECONDS_BETWEEN_IDLE_SAVES)
            except Empty:
                continue
            while order == {} and not orders.empty():  # one look at the store answers every wake-up so far
                order = orders.get()
            if order is None:
                return self._save()
            if "version" in order:
                self._go_back(order["version"])

    def _go_back(self, version: int) -> None:
        try:
            self.learner.restart_from(self.versions.go_back(version))
        except UsageError as error:
            return self.send({"went_back": {"version": version, "failure": str(error)}, "warning": str(error)})
        # The store is asked, since a trainer that was started paused has read no object yet.
        known = [each for each in self.store.accepted_objects(MOST_OBJECTS) if each.number <= self.progress.newest]
        unlearned = len(known) - self.versions.index().in_use.objects
        self.progress = _Progress(self.progress.newest, pending_steps=_STEPS_PER_OBJECT * max(0, unlearned))
        self._is_held_back = self._is_saved = False
        self._save()
        self.send({"went_back": {"version": version, "failure": None}} | self._status(is_busy=False))

    def _work(self) -> bool:
        """Read what is new and take a step. Returns whether there is more to do."""
        progress, learner = self.progress, self.learner
        is_behind = not self.versions.is_ready and progress.pending_steps > _MOST_PENDING_UNTRAINED
        has_more = (is_behind and learner.can_learn) or self._read_next_image()
        if progress.pending_steps and learner.can_learn:
            learner.step()
            progress.pending_steps -= 1
            progress.steps_since_review += 1
            self._is_saved = False
        is_done = not (progress.pending_steps and learner.can_learn)
        if progress.steps_since_review >= (1 if is_done else _STEPS_BETWEEN_REVIEWS) and (review := learner.review()):
            progress.steps_since_review = 0
            self._is_held_back = not review.is_taken
            if review.is_taken:
                if self.versions.current == 0:  # `predict` takes the run for trained as soon as it has a version
                    self.versions.publish(learner.network)
                self.versions.add(learned_weights(learner.network), len(learner.examples))
        return has_more or not is_done

    def _read_next_image(self) -> bool:
        """Give the learner the new objects of one image. Returns whether those of more images are waiting."""
        stored = self.store.accepted_objects(MOST_OBJECTS)
        for number in self.learner.examples.keys() - {each.number for each in stored}:
            self.learner.forget(number)
        waiting = [each for each in stored if each.number not in self._read_numbers]
        batch = list(itertools.takewhile(lambda each: each.image == waiting[0].image, waiting))
        self._read_numbers.update(each.number for each in batch)
        try:
            for accepted, item, example in self._examples(batch):
                self.learner.add(accepted.number, example, _is_proposed(item), bool(accepted.edits))
                if accepted.number > self.progress.newest:
                    is_edit = (accepted.image, accepted.object) in self._seen_objects
                    if not is_edit and not self.versions.is_ready:
                        self._run_trial(accepted, example)
                    steps = _STEPS_PER_OBJECT if self.versions.is_ready else _STEPS_PER_OBJECT_UNTRAINED
                    self.progress.pending_steps += steps
                    self.progress.newest = accepted.number
                self._seen_objects.add((accepted.image, accepted.object))
        except UsageError as error:
            self.send({"warning": f"{error} Its objects are not learned from."})
        return len(waiting) > len(batch)

    def _examples(self, batch: list[AcceptedObject]) -> list[tuple[AcceptedObject, dict[str, Any], Example]]:
        """Each object with what the store holds of it, and its crop."""
        if not batch:
            return []
        image = shown(_read(self.store.images / batch[0].image, None, self.versions.contrast))
        labels = self.store.labels(batch[0].image)
        items = {each["id"]: each for each in labels.objects}
        examples = []
        for accepted in (each for each in batch if each.object in items):
            item = items[accepted.object]
            for shape in objects_of(self.store, item, labels.size, image.size):
                frame = _frame(masks.box_xywh(shape.rle), item.get("box"), image.size)
                example = Example.of(image, frame, self.learner.network.architecture.size, shape)
                examples.append((accepted, item, example))
        return examples

    def _run_trial(self, accepted: AcceptedObject, example: Example) -> None:
        """An untrained model takes over once it does as well as SAM did, or well enough, on objects new to it."""
        ring = outliner(self.learner.network, self.learner.tokens([accepted.number])).rings([example])[0]
        needed = min(accepted.first_iou or 0, _AS_GOOD_AS_ANY) if accepted.source == "sam" else _GOOD_ENOUGH
        trials = self.progress.trials
        trials.append([0 if ring.is_box else example.iou(ring.points), needed])
        del trials[:-_TRIALS]
        own, others = np.mean(trials, axis=0)
        if len(trials) == _TRIALS and own >= others:
            self.versions.mark_ready()

    def _save(self) -> None:
        if self._is_saved:
            return
        progress = dict(zip(_PROGRESS_KEYS, dataclasses.astuple(self.progress), strict=True))
        state = {"learner": self.learner.state_dict(), "progress": progress, "version": self.versions.current}
        self.checkpoints.save(state, self.learner.steps)
        self.versions.publish(self.learner.network)
        self._saved_at, self._is_saved = time.monotonic(), True

    def _status(self, is_busy: bool) -> Message:
        progress = self.progress
        own, needed = np.mean(progress.trials or [[0, 0]], axis=0).tolist()
        # With nothing left to do, such work lacks an object to learn from, or one to check with.
        is_unfinished = bool(progress.pending_steps or progress.steps_since_review)
        is_behind = self.versions.index().in_use.objects < len(self.learner.examples)
        return {
            "busy": is_busy,
            "read": max(self._read_numbers, default=0),
            "needs_objects": not is_busy and (is_unfinished or not self.learner.examples),
            "held_back": self._is_held_back or (is_behind and not is_busy and not is_unfinished),
            "trial": {"own": own, "needed": needed, "objects": len(progress.trials), "of": _TRIALS},
        }


def _is_proposed(item: dict[str, Any]) -> bool:
    """Whether the model proposed a stored object, and the person has not placed every vertex since."""
    return item.get("source") == "model" and len(item.get("fixed", ())) < sum(map(len, item["parts"]))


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


def train(
    orders: Orders,
    send: Callable[[Message], None],
    store: str,
    model: str,
    device: str,
    threads: int,
    contrast: dict[str, Any],
) -> None:
    """The job of a `BackgroundProcess`: train until `orders` gives None."""
    hardware = Hardware.set_up(TrainConfig(out=model, device=device, threads=threads))
    versions = Versions(Path(model))
    with versions.locked():
        versions.begin_untrained(lambda warning: send({"warning": warning}))
        versions.use_contrast(contrast)
        OnlineTrainer(Store(Path(store)), versions, hardware, send).run(orders)
