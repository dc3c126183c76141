"""Rounds of training: each is an ordinary run on a copy of the labels, in a background process.

`rounds/rounds.json` lists them. One that is unfinished there is resumed, and one that is not there is removed.
"""

import dataclasses
import functools
import json
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foveal.annotate.background import BackgroundProcess, Message
from foveal.base.files import read_json, write_json
from foveal.datasets import store as stores
from foveal.engine.folder import RunFolder

FOLDER = "rounds"
_FORMAT = 1
_KEPT_RUNS = 3
"""A run takes about 100 MB. Of the older rounds only the scores are kept."""
_METRICS = ("top1", "map", "keypoint_ap", "mask_ap", "box_ap", "miou")
"""A run's score is the first of these that it has."""
_LONGEST_RECORD = 1 << 16
_WARNING = re.compile(r"^\S+ \S+ warning: (.*(?:\n  .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Round:
    number: int
    task: str
    settings: Message
    """Those of `foveal train`, but for `out`."""
    labels: int
    """How many images were done, those for validation included."""
    is_fair: bool
    """Whether no model had a say in which images are validated on."""
    is_finished: bool = False
    metric: str | None = None
    score: float | None = None
    interval: list[float] | None = None
    validated: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def margin(self) -> float:
        """Half the width of the score's 95% interval."""
        return (self.interval[1] - self.interval[0]) / 2 if self.interval else math.inf


class Rounds:
    """`on_change` is called, on any thread, whenever a round has begun or ended."""

    def __init__(self, store: stores.Store, on_change: Callable[[], None]) -> None:
        self.folder = store.path.parent / FOLDER
        self.error: str | None = None
        """Why the last round failed, if it did."""
        self._store = store
        self._on_change = on_change
        self._index = self.folder / "rounds.json"
        stored = read_json(self._index, _FORMAT)["rounds"] if self._index.exists() else []
        self._rounds = [Round(**each) for each in stored]
        self._process: BackgroundProcess | None = None
        self._begun_at: float | None = None
        self._commanding = threading.Lock()

    @property
    def finished(self) -> list[Round]:
        """The finished rounds of the project's task, oldest first."""
        task = self._store.task
        return [each for each in self._rounds if each.is_finished and each.task == task]

    @property
    def running(self) -> Round | None:
        return next((each for each in self._rounds if not each.is_finished), None)

    def run_of(self, round: Round) -> RunFolder:
        return RunFolder(self.folder / f"round-{round.number}")

    def _labels_of(self, round: Round) -> Path:
        return self.folder / f"round-{round.number}-labels"

    def resume(self) -> None:
        """Go on with the round that the last server left unfinished, if there is one."""
        self._remove_unlisted(self._rounds)
        if round := self.running:
            self._launch(round)

    def start(self, settings: Message, labels: int, is_fair: bool) -> None:
        """Begin a round on the labels as they are now, unless one is running."""
        with self._commanding:
            if self.running:
                return
            number = max((each.number for each in self._rounds), default=0) + 1
            round = Round(number, self._store.task, settings, labels, is_fair)
            self.error = None
            self._end_process()
            self._remove_unlisted(self._rounds)
            self._labels_of(round).mkdir(parents=True)
            self._store.copy_to(self._labels_of(round) / stores.FILE)
            self._record([*self._rounds, round])
            self._launch(round)

    def stop(self) -> None:
        """Drop the running round, with all that it has written."""
        with self._commanding:
            if self.running:
                self._end_process()
                self._record([each for each in self._rounds if each.is_finished])

    def close(self) -> None:
        """Let the running round save itself, so that the next server can resume it."""
        with self._commanding:
            if self._process:
                self._process.close()

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
        self._process = self._begun_at = None

    def _launch(self, round: Round) -> None:
        settings = round.settings | {"out": str(self.run_of(round).path)}
        arguments = {"task": round.task, "data": str(self._labels_of(round)), "settings": settings}
        listener = functools.partial(self._take, round)
        self._process = BackgroundProcess("foveal.annotate.loop_jobs:train", arguments, listener, terminate=True)
        self._on_change()

    def _take(self, round: Round, message: Message) -> None:
        earlier = [each for each in self._rounds if each.number != round.number]
        try:
            if "begun" in message:
                self._begun_at = time.monotonic()
            elif "finished" in message:
                self._record([*earlier, self._completed(round)])
            elif round == self.running:
                cause = message["error"].replace(str(self._labels_of(round)), str(self._store.path.parent))
                # A failed round is dropped, so what its message says of resuming it does not hold.
                self.error = cause.partition("\nThe run is saved")[0]
                shutil.rmtree(self.run_of(round).path, ignore_errors=True)  # first, as the disk may be full
                self._record(earlier)
        except OSError as error:
            self.error = f"The disk cannot be read or written: {error}."
            self._rounds = earlier
            self._on_change()

    def _completed(self, round: Round) -> Round:
        """The round with its results. What only served to resume its run is removed."""
        folder = self.run_of(round)
        run = folder.finished()
        assert run
        if folder.checkpoints.exists():
            shutil.rmtree(folder.checkpoints)
        folder.last.unlink(missing_ok=True)
        metric = next((name for name in _METRICS if name in run.metrics), None)
        interval = run.intervals.get(metric or "")
        return dataclasses.replace(
            round,
            is_finished=True,
            metric=metric,
            score=run.metrics.get(metric or ""),
            interval=None if not interval or None in interval else interval,
            validated=run.metrics.get("samples", 0),
            warnings=self.warnings_of(round),
        )

    def _record(self, rounds: list[Round]) -> None:
        write_json(self._index, {"format": _FORMAT, "rounds": [dataclasses.asdict(each) for each in rounds]})
        self._remove_unlisted(rounds)
        self._rounds = rounds
        self._on_change()

    def _remove_unlisted(self, rounds: list[Round]) -> None:
        kept = [each for each in rounds if each.is_finished][-_KEPT_RUNS:]
        numbers = {each.number for each in rounds if each in kept or not each.is_finished}
        for path in self.folder.glob("round-*"):
            if (found := re.fullmatch(r"round-(\d+)(-labels)?", path.name)) and int(found[1]) not in numbers:
                shutil.rmtree(path)

    def warnings_of(self, round: Round) -> list[str]:
        log = _tail(self.run_of(round).path / "train.log", None)
        return list(dict.fromkeys(_WARNING.findall(log)))

    def progress_of(self, round: Round) -> float | None:
        """The share of the running round's budget that is spent, or None while its process starts."""
        if (begun_at := self._begun_at) is None:
            return None
        records = _tail(self.run_of(round).metrics, _LONGEST_RECORD).split("\n")[1:-1]  # both ends may be cut
        by_steps = json.loads(records[-1])["progress"] if records else 0.0
        by_clock = (time.monotonic() - begun_at) / (60 * round.settings.get("minutes", math.inf))
        return min(max(by_steps, by_clock), 0.99)


def _tail(path: Path, most_bytes: int | None) -> str:
    """The end of a text file that a run is writing, or nothing if the file is not there yet."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - (most_bytes or size)))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
