"""Feeding the newest model the images that are not done, those that the user will see next first."""

import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from foveal.annotate.background import BackgroundProcess, Message
from foveal.annotate.given_run import GivenRun
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.image_queue import ImageQueue
from foveal.annotate.rounds import Rounds
from foveal.annotate.version_index import origin_of
from foveal.base.files import read_json, write_json
from foveal.datasets.store import Store

_FORMAT = 1
_BATCH = 6
"""The order is looked at anew after so many images, which take a few seconds at most."""
_SECONDS_BETWEEN_SAVES = 10
"""What was predicted since the last save is predicted again after a kill."""
_GIVEN = "given_run"
"""The setting that has the key of the last `--run`, and the number of the round that was the newest when it came."""


class _Model(NamedTuple):
    key: int | str
    """The number of its round, or the digest of a run that was given."""
    run: Path


class Suggester:
    """While a round trains, only the images that are about to be shown get suggestions."""

    def __init__(
        self,
        photos: ImageFolder,
        store: Store,
        rounds: Rounds,
        images: ImageQueue,
        device: str,
        warn: Callable[[str], None],
        given: GivenRun | None = None,
    ) -> None:
        self._photos = photos
        self._store = store
        self._rounds = rounds
        self._images = images
        self._device = device
        self._warn = warn
        self._given = {given.task: self._take_up(given.path)} if given and not given.outlines else {}
        """By its task, the model of `--run`, and the last round that it stands in for."""
        self._file = rounds.folder / "predicted.json"
        stored = read_json(self._file, _FORMAT) if self._file.exists() else {}
        self._predicted_by: dict[str, int | str] = stored.get("rounds", {})
        """The key of the model that last predicted each image."""
        self.doubts: dict[str, float] = stored.get("doubts", {})
        self._failures: dict[int | str, str] = {}
        """Why a model stopped predicting, by its key."""
        self._process: BackgroundProcess | None = None
        self._answers: queue.Queue[Message] = queue.Queue()
        self._woken = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="suggester", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def status(self) -> Message:
        model = self._newest
        return {"left": len(self._left(model)) if model else 0, "error": model and self._failures.get(model.key)}

    @property
    def has_given_run(self) -> bool:
        return self._store.task in self._given

    def close(self) -> None:
        self._is_closing = True
        self._answers.put({})
        self.wake()
        self._thread.join()

    @property
    def _newest(self) -> _Model | None:
        """The newest round's model, unless a run was given since."""
        given, last_round = self._given.get(self._store.task, (None, 0))
        later = [each for each in self._rounds.finished if each.number > last_round]
        return _Model(later[-1].number, self._rounds.run_of(later[-1]).path) if later else given

    def _take_up(self, run: Path) -> tuple[_Model, int]:
        """Giving the same run at the next start does not put it before the rounds that were trained since."""
        model = _Model(origin_of(run), run.absolute())
        key, last_round = self._store.get(_GIVEN, (None, 0))
        if key != model.key:
            last_round = max((each.number for each in self._rounds.finished), default=0)
            self._store.set(_GIVEN, (model.key, last_round))
        return model, last_round

    def _left(self, model: _Model) -> list[str]:
        done = self._images.done()
        return [name for name in self._photos.names if name not in done and self._predicted_by.get(name) != model.key]

    def _work(self) -> None:
        while self._woken.wait() and not self._is_closing:
            self._woken.clear()
            if (model := self._newest) and model.key not in self._failures:
                try:
                    self._predict_with(model)
                except (OSError, sqlite3.OperationalError) as error:
                    self._fail(model, f"The disk cannot be read or written: {error}.")
        self._end_process()

    def _predict_with(self, model: _Model) -> None:
        """Go on until nothing is due, or there is a newer model."""
        saved_at = time.monotonic()
        is_saved = True
        while model == self._newest and (names := self._due(model)) and (doubts := self._predict(model, names)):
            self._predicted_by |= dict.fromkeys(names, model.key)
            self.doubts = self.doubts | {name: doubt for name, doubt in doubts.items() if doubt is not None}
            if is_saved := time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()
        if not is_saved:
            self._save()
        if not self._left(model):
            self._end_process()  # which gives its memory back

    def _due(self, model: _Model) -> list[str]:
        """The open image, the head of the queue, and then the others by name, from the open one on."""
        if self._is_closing or not (left := self._left(model)):
            return []
        place = self._store.get("place")
        at = left.index(place) if place in left else 0
        names = [place, *self._images.upcoming, *(() if self._rounds.running else left[at:] + left[:at])]
        is_left = set(left)
        return [name for name in dict.fromkeys(names) if name in is_left][:_BATCH]

    def _predict(self, model: _Model, names: list[str]) -> dict[str, float | None] | None:
        """Have the suggestions stored, and return the doubt of each image, or None if that failed."""
        if not (self._process and self._process.is_running):
            self._answers = queue.Queue()  # the last process may have left word of its death
            arguments = {"store": str(self._store.path), "device": self._device}
            job = "foveal.annotate.loop_jobs:suggest"
            self._process = BackgroundProcess(job, arguments, self._answers.put, terminate=True)
        self._process.order(run=str(model.run), names=names)
        answer = {} if self._is_closing else self._answers.get()
        if "error" in answer:
            self._fail(model, answer["error"])
        return answer.get("doubts")

    def _fail(self, model: _Model, cause: str) -> None:
        self._failures[model.key] = f"Suggestions have stopped until the next round or restart. {cause}"
        self._warn(self._failures[model.key])
        self._end_process()

    def _save(self) -> None:
        write_json(self._file, {"format": _FORMAT, "rounds": self._predicted_by, "doubts": self.doubts}, indent=None)

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None
