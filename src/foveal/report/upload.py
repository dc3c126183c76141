"""The trainer's side of logging to MLflow or Weights & Biases: it starts the uploader, and tells it how far to go.

The libraries run in a process of their own. In this one, a dead server would stall them, and their run names and
retries would draw from the global random generator, and so change the weights.
"""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from foveal.base.errors import UsageError
from foveal.base.installation import install_line, is_installed

SERVICES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}
"""Each key is also the name of the package, and of the extra that installs it."""
FOLDER = "uploads"
PATIENCE_SECONDS = 30.0
"""Once training has ended, the uploader is given up if it goes this long without progress."""
_POLL_SECONDS = 0.1
_UPLOADER_LINE = re.compile(r"foveal (note|warning|progress): (.*)")
# W&B sends in the background and raises nothing, so only what it prints tells of a failing server.
_WANDB_RETRY = re.compile(r"wandb: .*(retrying|retry loop)")
_WANDB_ERROR = re.compile(r"wandb: ERROR ")

Outcome = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class Job:
    """The first line that the uploader reads."""

    service: str
    folder: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Order:
    """Each further line that the uploader reads. It makes all earlier ones needless."""

    length: int
    """How many bytes of `metrics.jsonl` a checkpoint covers. A resumed run takes none of those steps again."""
    outcome: Outcome | None = None
    """How training ended, in the last order."""
    scores: dict[str, float] = field(default_factory=dict)


def require_package(service: str) -> None:
    """Refuse a service whose package is missing, without importing it."""
    if not is_installed(service):
        raise UsageError(f"--log-to {service} needs {service}; install it with {install_line(service)}")


class Upload:
    """Make it where `metrics.jsonl` ends at a checkpoint. Only `close` ever waits."""

    def __init__(self, job: Job, note: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._name = SERVICES[job.service]
        self._note = note
        self._warn = warn
        self._metrics = Path(job.folder) / "metrics.jsonl"
        self._log = Path(job.folder) / FOLDER / f"{job.service}.log"
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as log:
            self._heard = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-X", "utf8", "-m", "foveal.report.uploader"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # so that Ctrl-C reaches neither it nor W&B's own service
            )
        self._send(job)
        self.catch_up()

    def catch_up(self) -> None:
        """Have all records so far sent. Call it right after a checkpoint."""
        self._length = self._metrics.stat().st_size
        self._send(Order(self._length))

    def relay(self) -> bool:
        """Pass on what the uploader has said since the last call. Returns whether it made progress."""
        try:
            with self._log.open("rb") as log:
                log.seek(self._heard)
                lines = [line for line in log if line.endswith(b"\n")]
        except OSError as error:
            self._warn(f"The messages of {self._name} are lost, which does not affect training: {error}")
            return False
        self._heard += sum(map(len, lines))
        has_progressed = False
        for line in (each.decode(errors="replace").strip() for each in lines):
            if _WANDB_RETRY.match(line):
                self._warn(f"{self._name} is not answering, which does not affect training; see {self._log}.")
            elif _WANDB_ERROR.match(line):
                self._warn(line)
            elif said := _UPLOADER_LINE.match(line):
                kind, message = said.groups()
                has_progressed |= kind != "warning"
                if kind != "progress":
                    (self._note if kind == "note" else self._warn)(message)
        return has_progressed

    def close(self, outcome: Outcome, scores: Mapping[str, float]) -> None:
        """Have the tracked run ended, and wait for as long as the uploader makes progress."""
        assert self._process.stdin
        self._send(Order(self._length, outcome, dict(scores)))
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while self._process.poll() is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                if self.relay():
                    deadline = time.monotonic() + PATIENCE_SECONDS
        finally:
            self._process.kill()
            self._process.wait()
            self._process.stdin.close()
        self.relay()
        if self._process.returncode:
            self._warn(
                f"{self._name} does not have all of this run; see {self._log}. "
                "Nothing is lost: the same command again sends the rest."
            )

    def _send(self, message: Job | Order) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # the uploader has died, which `close` reports
            self._process.stdin.write(json.dumps(vars(message), default=str).encode() + b"\n")
