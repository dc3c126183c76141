"""The routes of the loop: what to label next, and the Train button. docs/loop.md describes the whole."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from foveal.annotate.config import AnnotateConfig
from foveal.annotate.embedder import Embedder
from foveal.annotate.given_run import GivenRun
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.image_queue import ImageQueue
from foveal.annotate.learning_curve import advice
from foveal.annotate.rounds import Round, Rounds
from foveal.annotate.schemas import Json, RouteRow, Schema
from foveal.annotate.suggester import Suggester
from foveal.base.errors import UsageError, counted
from foveal.base.settings import read_toml
from foveal.datasets.store import Store
from foveal.engine.config import BUDGETS, TrainConfig
from foveal.engine.folder import shown
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS
from foveal.workflows.train import settings_in

_MOST_QUEUED = 500
_MOST_MINUTES = 1440
_FEWEST_LABELS = 4
"""With fewer images, a classifier cannot have two classes to learn and an image of each to be scored on."""
_FEWEST_VALIDATED = 10
_CLASSIFY_SECONDS = (15, 0.08)
_DENSE_SECONDS = (60, 1.2)
"""The budget that is offered: a fixed part, and a part for each image. On a laptop, that buys the best size."""
_MOST_OFFERED_MINUTES = 10


class _Next(Schema):
    count: Annotated[int, Field(strict=False)] = Field(
        10, ge=1, le=_MOST_QUEUED, description=f"a whole number from 1 to {_MOST_QUEUED}"
    )
    alike: bool | Literal[0, 1, "0", "1"] = Field(False, description="true or false, or 1 or 0")
    without: Annotated[list[str], Field(fail_fast=True)] = Field([], description="a list of names")


class _Command(Schema):
    start: bool = Field(False, description="true or false")
    stop: bool = Field(False, description="true or false")
    minutes: float | None = Field(None, gt=0, le=_MOST_MINUTES, description=f"above 0, and up to {_MOST_MINUTES:,}")


class Loop:
    def __init__(self, photos: ImageFolder, store: Store, config: AnnotateConfig, reporter: Reporter) -> None:
        self._photos = photos
        self._store = store
        self._config = config
        self._reporter = reporter
        self._given = self._read_settings()
        self._images = ImageQueue(photos, store, config.order, self._start_embedding)
        self._rounds = Rounds(store, self._follow_rounds)
        run = GivenRun(config.run) if config.run else None
        self._suggester = Suggester(photos, store, self._rounds, self._images, config.device, reporter.warn, run)
        self._rounds.resume()
        self._suggester.wake()

    def routes(self) -> list[RouteRow]:
        return [
            ("GET", "/api/queue", self.queue),
            ("POST", "/api/queue", self.queue),
            ("GET", "/api/training", self.training),
            ("POST", "/api/training", self.command),
        ]

    def close(self) -> None:
        self._suggester.close()
        if self._images.embedder:
            self._images.embedder.close()
        self._rounds.close()
        if finished := self._rounds.finished:
            self._reporter.note(f"The newest round is the run {self._rounds.run_of(finished[-1]).quoted}.")
        if running := self._rounds.running:
            self._reporter.note(f"Round {running.number} goes on when the annotator starts again.")

    def queue(self, request: _Next) -> Json:
        answer = self._images.next(request.count, request.without, bool(int(request.alike)), self._suggester.doubts)
        self._suggester.wake()
        return answer

    def training(self, _: Schema) -> Json:
        rounds, labels = self._rounds, len(self._images.done())
        finished, running = rounds.finished, rounds.running
        budget = [f"{self._given[name]:g} {name}" for name in BUDGETS if name in self._given]
        embedder = self._images.embedder
        return {
            "labels": labels,
            "minutes": self._usual_minutes(labels),
            "budget": budget[0] if budget else None,
            "running": running
            and {
                "number": running.number,
                "labels": running.labels,
                "minutes": running.settings.get("minutes"),
                "progress": rounds.progress_of(running),
                "warnings": rounds.warnings_of(running),
            },
            "error": rounds.error,
            "rounds": [self._described(each) for each in finished],
            "advice": advice(finished),
            "given": self._suggester.has_given_run,
            "suggesting": self._suggester.status(),
            "embedding": embedder and {"progress": embedder.progress, "error": embedder.failure},
        }

    def command(self, request: _Command) -> Json:
        if request.start == request.stop:
            raise UsageError('Give either "start" or "stop" as true.')
        if request.stop:
            self._rounds.stop()
        else:
            self._start(request.minutes)
        return self.training(request)

    def _start(self, minutes: float | None) -> None:
        splits = self._images.splits()
        done = self._images.done()
        trained = {name: classes for name, classes in done.items() if splits.get(name, "train") == "train"}
        self._require_enough(done, trained)
        given = self._given = self._read_settings()
        budget = {} if given.keys() & BUDGETS else {"minutes": minutes or self._usual_minutes(len(done))}
        shared = {"device": self._config.device, "bands": self._config.bands, "window": self._config.window}
        # Without a val image, training holds out a fifth of the others, and a model may have chosen those.
        is_drawn = self._store.training_splits().keys() - self._store.splits().keys()
        is_fair = any(splits.get(name) == "val" for name in done) or not is_drawn & done.keys()
        self._rounds.start(shared | given | budget, len(done), is_fair)

    def _require_enough(self, done: Collection[str], trained: Mapping[str, list[int]]) -> None:
        if len(done) < _FEWEST_LABELS:
            raise UsageError(f"Training needs {_FEWEST_LABELS} done images, and has {len(done)}. Label more.")
        held = len(done) - len(trained)
        besides = f", besides the {counted(held, 'image')} kept for validation" if held else ""
        if self._store.task == "classify" and len({frozenset(classes) for classes in trained.values()}) < 2:
            raise UsageError(f"Training needs images of two classes{besides}. Label more.")
        if not any(trained.values()):
            raise UsageError(f"Training needs a done image that has an object{besides}. Label more.")

    def _usual_minutes(self, labels: int) -> float:
        fixed, each = _CLASSIFY_SECONDS if self._store.task == "classify" else _DENSE_SECONDS
        half_minutes = math.ceil((fixed + each * labels) / 30)
        return min(half_minutes / 2, _MOST_OFFERED_MINUTES)

    def _read_settings(self) -> Json:
        """What --train-config holds, as JSON values. Until the task is chosen, only what all tasks share is checked."""
        if not self._config.train_config:
            return {}
        path = Path(self._config.train_config)
        if self._store.is_new:
            settings = read_toml(path)
            shared = {name: settings[name] for name in settings.keys() & TrainConfig.declared()}
            TrainConfig.from_values(shared | {"out": "unused"})
            return settings
        spec = TASKS[self._store.task]
        settings = settings_in(path, spec, {})
        checked = spec.config.from_values(settings | {"out": "unused"}).as_toml()  # in which paths are absolute
        return {name: checked[name] for name in settings if name != "out"}

    def _start_embedding(self, labelled: Collection[str]) -> Embedder:
        """Training settings that avoid a download hold for the embeddings too."""
        is_offline = self._given.get("weights") or self._given.get("pretrained") is False
        own = {name: self._given[name] for name in ("model", "pretrained", "weights") if name in self._given}
        settings = {"device": self._config.device} | (own if is_offline else {})
        embedder = Embedder(self._photos, labelled, self._store.path.parent, settings, self._reporter.warn)
        embedder.pause(bool(self._rounds.running))
        return embedder

    def _follow_rounds(self) -> None:
        """A round's budget is wall-clock time, so embedding waits for it."""
        if self._images.embedder:
            self._images.embedder.pause(bool(self._rounds.running))
        self._suggester.wake()

    def _described(self, round: Round) -> Json:
        warnings = list(round.warnings)
        if not round.is_fair:
            warnings.insert(0, "No image that was drawn for validation was done, so the score is on chosen images.")
        elif round.validated < _FEWEST_VALIDATED:
            warnings.insert(0, f"The score is on only {counted(round.validated, 'validation image')}, and says little.")
        run = self._rounds.run_of(round)
        return {
            **{name: getattr(round, name) for name in ("number", "labels", "validated", "metric", "score", "interval")},
            "fair": round.is_fair,
            "warnings": warnings,
            "run": shown(run.path) if run.best.exists() else None,
        }
