"""The process that copies a run's `metrics.jsonl` to MLflow or Weights & Biases. `upload.py` starts it.

It remembers how many records have arrived, so after a failure or a resume it goes on with the next one.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from foveal.base.errors import UsageError
from foveal.base.files import locked, read_json, write_json
from foveal.report.records import scalars_of
from foveal.report.tracked_runs import TRACKED_RUNS, Row, TrackedRun
from foveal.report.upload import FOLDER, PATIENCE_SECONDS, SERVICES, Job, Order

FORMAT = 1
_RECORDS_IN_A_BATCH = 100
"""With about ten scalars each, they fill one of MLflow's requests."""
_LOCK_POLL_SECONDS = 0.2
_LONGEST_CAUSE = 300
_LOGIN = re.compile(r"(?<=://)[^\s/]\S*@")
"""The user and the password in a URL."""
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # MLflow would retry for minutes in silence. The next checkpoint is the retry here.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


@dataclasses.dataclass
class Progress:
    """What `uploads/SERVICE.json` holds."""

    id: str | None = None
    """The service's own name for the tracked run."""
    records: int = 0
    is_complete: bool = False


class Uploader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = Path(job.folder)
        self._path = self._folder / FOLDER / f"{job.service}.json"
        self._run: TrackedRun | None = None
        self._sent = 0

    def carry_out(self, order: Order) -> None:
        if not self._run:
            progress = self._stored_progress()
            if progress.is_complete:
                return
            self._run = TRACKED_RUNS[self._job.service](self._folder.name, progress.id, progress.records)
            self._sent = self._run.records
            self._save(self._run)
            _say("note", f"Logging to {SERVICES[self._job.service]}: {self._run.place}")
        run = self._run
        run.describe(self._job.settings)
        rows = self._rows(order.length)
        while batch := list(itertools.islice(rows, _RECORDS_IN_A_BATCH)):
            run.add(batch)
            self._sent += len(batch)
            self._save(run)
            _say("progress", f"sent up to step {batch[-1].step}")
        if order.outcome:
            is_finished = order.outcome == "finished"
            if is_finished:
                run.add_results(order.scores, self._folder / "report.html")
            run.end(order.outcome)
            self._save(run, is_complete=is_finished)

    def _rows(self, length: int) -> Iterator[Row]:
        """The records within `length` bytes that have not been sent."""
        with (self._folder / "metrics.jsonl").open("rb") as file:
            for number, line in enumerate(file):
                length -= len(line)
                if length < 0:
                    return
                if number >= self._sent:
                    record = json.loads(line)
                    scalars = {name: value for name, value in scalars_of(record).items() if value is not None}
                    yield Row(number, record["step"], record["seconds"], scalars)

    def _stored_progress(self) -> Progress:
        if not self._path.exists():
            return Progress()
        stored = read_json(self._path, FORMAT)
        return Progress(stored["id"], stored["records"], stored["is_complete"])

    def _save(self, run: TrackedRun, is_complete: bool = False) -> None:
        write_json(self._path, {"format": FORMAT, **vars(Progress(run.id, run.records, is_complete))})


def _say(kind: str, message: str) -> None:
    print(f"foveal {kind}: {' '.join(message.split())}")


def _hide_logins(stream: Any) -> None:
    """MLflow prints its server's whole URL, in errors and as a run ends, and a run's folder gets shared."""
    write = stream.write
    stream.write = lambda text: write(_LOGIN.sub("", text))


def _listen(pipe: IO[bytes], orders: "queue.SimpleQueue[Order]") -> None:
    """Keep the pipe empty, so that the trainer never blocks on it. If the trainer dies, end soon after."""
    order = Order(0)
    for line in pipe:
        orders.put(order := Order(**json.loads(line)))
    orders.put(dataclasses.replace(order, outcome=order.outcome or "stopped"))
    time.sleep(PATIENCE_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Wait for the uploader of a killed trainer, which may still be sending."""
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(locked(lock))
                break
            except UsageError:
                time.sleep(_LOCK_POLL_SECONDS)
        yield


def _main() -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler tells every process; the trainer ends this one in order
    _hide_logins(sys.stdout)
    _hide_logins(sys.stderr)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Unbuffered, since a thread that holds a buffer's lock would abort Python's exit.
    pipe = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    job = Job(**json.loads(pipe.readline()))
    orders = queue.SimpleQueue[Order]()
    threading.Thread(target=_listen, args=(pipe, orders), daemon=True).start()

    uploader = Uploader(job)
    is_failing = False
    with _alone(Path(job.folder) / FOLDER / f".{job.service}.lock"):
        while True:
            order = orders.get()
            while not orders.empty():
                order = orders.get()
            try:
                uploader.carry_out(order)
                is_failing = False
            except Exception as error:  # the libraries' errors share no base
                traceback.print_exc()
                if not is_failing:
                    cause = _LOGIN.sub("", str(error))[:_LONGEST_CAUSE] or repr(error)  # the cut may fall in a login
                    _say(
                        "warning", f"Logging to {SERVICES[job.service]} failed, which does not affect training: {cause}"
                    )
                is_failing = True
            if order.outcome:
                return int(is_failing)


if __name__ == "__main__":
    sys.exit(_main())
