"""Feeding the newest round's model the images that are not done, those that the user will see next first."""

import queue
import sqlite3
import threading
import time
from collections.abc import Callable

from foveal.annotate.background import BackgroundProcess, Message
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.image_queue import ImageQueue
from foveal.annotate.rounds import Round, Rounds
from foveal.base.files import read_json, write_json
from foveal.datasets.store import Store

_FORMAT = 1
_BATCH = 6
"""The order is looked at anew after so many images, which take a few seconds at most."""
_SECONDS_BETWEEN_SAVES = 10
"""What was predicted since the last save is predicted again after a kill."""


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
    ) -> None:
        self._photos = photos
        self._store = store
        self._rounds = rounds
        self._images = images
        self._device = device
        self._warn = warn
        self._file = rounds.folder / "predicted.json"
        stored = read_json(self._file, _FORMAT) if self._file.exists() else {}
        self._predicted_by: dict[str, int] = stored.get("rounds", {})
        """The number of the round that last predicted each image."""
        self.doubts: dict[str, float] = stored.get("doubts", {})
        self._failures: dict[int, str] = {}
        """Why a round's model stopped predicting, by the round's number."""
        self._process: BackgroundProcess | None = None
        self._answers: queue.Queue[Message] = queue.Queue()
        self._woken = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="suggester", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def status(self) -> Message:
        round = self._newest
        return {"left": len(self._left(round)) if round else 0, "error": round and self._failures.get(round.number)}

    def close(self) -> None:
        self._is_closing = True
        self._answers.put({})
        self.wake()
        self._thread.join()

    @property
    def _newest(self) -> Round | None:
        return next(reversed(self._rounds.finished), None)

    def _left(self, round: Round) -> list[str]:
        done = self._images.done()
        return [
            name for name in self._photos.names if name not in done and self._predicted_by.get(name) != round.number
        ]

    def _work(self) -> None:
        while self._woken.wait() and not self._is_closing:
            self._woken.clear()
            if (round := self._newest) and round.number not in self._failures:
                try:
                    self._predict_with(round)
                except (OSError, sqlite3.OperationalError) as error:
                    self._fail(round, f"The disk cannot be read or written: {error}.")
        self._end_process()

    def _predict_with(self, round: Round) -> None:
        """Go on until nothing is due, or there is a newer round."""
        saved_at = time.monotonic()
        is_saved = True
        while round == self._newest and (names := self._due(round)) and (doubts := self._predict(round, names)):
            self._predicted_by |= dict.fromkeys(names, round.number)
            self.doubts = self.doubts | {name: doubt for name, doubt in doubts.items() if doubt is not None}
            if is_saved := time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()
        if not is_saved:
            self._save()
        if not self._left(round):
            self._end_process()  # which gives its memory back

    def _due(self, round: Round) -> list[str]:
        """The open image, the head of the queue, and then the others by name, from the open one on."""
        if self._is_closing or not (left := self._left(round)):
            return []
        place = self._store.get("place")
        at = left.index(place) if place in left else 0
        names = [place, *self._images.upcoming, *(() if self._rounds.running else left[at:] + left[:at])]
        is_left = set(left)
        return [name for name in dict.fromkeys(names) if name in is_left][:_BATCH]

    def _predict(self, round: Round, names: list[str]) -> dict[str, float | None] | None:
        """Have the suggestions stored, and return the doubt of each image, or None if that failed."""
        if not (self._process and self._process.is_running):
            self._answers = queue.Queue()  # the last process may have left word of its death
            arguments = {"store": str(self._store.path), "device": self._device}
            job = "foveal.annotate.loop_jobs:suggest"
            self._process = BackgroundProcess(job, arguments, self._answers.put, terminate=True)
        self._process.order(run=str(self._rounds.run_of(round).path), names=names)
        answer = {} if self._is_closing else self._answers.get()
        if "error" in answer:
            self._fail(round, answer["error"])
        return answer.get("doubts")

    def _fail(self, round: Round, cause: str) -> None:
        self._failures[round.number] = f"Suggestions have stopped until the next round or restart. {cause}"
        self._warn(self._failures[round.number])
        self._end_process()

    def _save(self) -> None:
        write_json(self._file, {"format": _FORMAT, "rounds": self._predicted_by, "doubts": self.doubts}, indent=None)

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None
