"""The one object that is told what happens. It writes standard error, and in a run folder the records and the report.

A terminal gets colours and bars, and a pipe gets plain lines. On request, MLflow or Weights & Biases gets the records.
Prediction uses it for the console alone, so TensorBoard and Jinja are imported only where they are needed.
"""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from foveal.base.errors import Findings, UsageError, printable
from foveal.base.files import write_text
from foveal.report.panels import Panel, Point, Scores
from foveal.report.upload import Job, Upload
from foveal.report.verdict import Verdict

if TYPE_CHECKING:
    from foveal.report.records import RunRecords

_SECONDS_BETWEEN_UPDATES = 1.0
_SECONDS_BEFORE_A_FORECAST = 3.0
_SECONDS_BETWEEN_PIPED_LINES = 10.0
_SECONDS_BETWEEN_LOG_LINES = 30.0


class Reporter:
    """A silent reporter, as on every process but the first, does nothing. No file is written before `open`."""

    def __init__(self, silent: bool = False) -> None:
        self._console = Console(file=tolerating_hangup(sys.stderr), soft_wrap=True, highlight=False, quiet=silent)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=self._console,
            expand=True,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=silent,
        )
        self._bars: dict[str, TaskID] = {}
        self._printed_at = time.monotonic()
        self._records: RunRecords | None = None
        self._upload: Upload | None = None
        self._unlogged: list[str] = []
        self._found = Findings()
        self._window: list[Mapping[str, Any]] = []
        self._first: Mapping[str, Any] | None = None
        self._has_forecast = False
        self._logged_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
        if isinstance(error, Exception) and not isinstance(error, OSError):  # a full disk takes no more
            self._log(f"error: {error}")
            self.sync()
        if self._upload:
            self._upload.close("failed" if isinstance(error, Exception) else "stopped", {})

    def open(self, folder: Path, lengths: Mapping[str, int] | None = None, step: int = 0) -> None:
        """Write into `folder`, after cutting the records back to the `lengths` that `sync` gave at `step`."""
        if not self._console.quiet:
            from foveal.report.records import RunRecords

            self._records = RunRecords(folder, lengths or {"metrics": 0, "events": 0}, step)

    def sync(self) -> dict[str, int]:
        """Put the records on the disk, and return their lengths for a checkpoint."""
        return self._records.flush(to_disk=True) if self._records else {}

    def start_upload(self, service: str, folder: Path, settings: Mapping[str, Any]) -> None:
        """Log the run to MLflow or Weights & Biases, from its first step on. Its records must end at a checkpoint."""
        if not self._console.quiet:
            self._upload = Upload(Job(service, str(folder), dict(settings)), self.note, self.warn)

    def checkpointed(self) -> None:
        """No step so far will be taken again, so they may be uploaded. Neither service can take a step back."""
        if self._upload:
            self._upload.catch_up()

    def finish_upload(self, metrics: Mapping[str, Any], intervals: Mapping[str, list[float]]) -> None:
        """Send the final scores and the report."""
        if upload := self._upload:
            self._upload = None
            scores = {f"final/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
            for name, (low, high) in intervals.items():
                scores |= {f"final/{name}_low": low, f"final/{name}_high": high}
            upload.catch_up()
            upload.close("finished", scores)

    def note(self, message: str, style: str = "") -> None:
        self._console.print(Text(printable(message), style))
        self._log(message)

    def warn(self, message: str) -> None:
        if message not in self._found.warnings:
            self._found.warnings.append(message)
            self.note(f"warning: {message}", "yellow")

    def some(self, things: Iterable[object], limit: int = 5) -> str:
        """The first few of `things`, for a warning. The report lists them all."""
        return self._found.some(things, limit)

    def tell(self, findings: Findings) -> None:
        """Pass on what a check of the data found, and stop if it found an error."""
        self._found.lists |= findings.lists
        for note in findings.notes:
            self.note(note)
        for warning in findings.warnings:
            self.warn(warning)
        if findings.errors:
            raise UsageError("\n".join(findings.errors))

    def _log(self, message: str) -> None:
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(message)}\n")
        if self._records:
            lines, self._unlogged = self._unlogged, []
            self._records.log("".join(lines))

    @contextlib.contextmanager
    def activity(self, label: str, total: int | None, forecast: bool = False) -> Iterator[Callable[[int], None]]:
        """Show a bar for work other than steps. Call what it yields with each amount that is done."""
        done, start = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, forecast
            done += amount
            spent = time.monotonic() - start
            if total is None or done > total:  # a camera has no end, and a video's length may be a guess
                self._show_bar(label, 1, f"{done:,} in {_duration(spent)}")
                return
            left = _duration(spent * (total - done) / done)
            if forecast and spent >= _SECONDS_BEFORE_A_FORECAST:
                forecast = False
                self.note(f"Expect about {left} more for the {label}.")
            self._show_bar(label, done / total, f"{done:,} of {total:,}  ETA {left}")

        try:
            yield advance
        finally:
            if label in self._bars:
                self._progress.remove_task(self._bars.pop(label))

    def _show_bar(self, label: str, fraction: float, detail: str) -> None:
        if self._console.is_terminal:
            if label not in self._bars:
                self._progress.start()
                self._bars[label] = self._progress.add_task(label, total=1, detail="")
            self._progress.update(self._bars[label], completed=fraction, detail=detail)
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_PIPED_LINES:
            self._printed_at = time.monotonic()
            self._console.print(Text(printable(f"{label} {fraction:4.0%}  {detail}")))

    def record(self, record: dict[str, Any]) -> None:
        """Store a step's record. About once a second, the steps since are summed up for people."""
        if not self._records:
            return
        speeds = {}
        if "loss" in record:
            self._first = self._first or record
            self._window.append(record)
            if record["seconds"] - self._window[0]["seconds"] >= _SECONDS_BETWEEN_UPDATES or "val" in record:
                speeds = self._show_progress(self._first, record)
                self._records.flush()
                if self._upload:
                    self._upload.relay()
        self._records.add(record, speeds)
        if "val" in record:
            scores = "  ".join(f"{k} {v:.4f}" for k, v in record["val"].items() if isinstance(v, float))
            place = f"{record['stage']}, step {record['step']}"
            self.note(f"{place}: {scores}  ({record['val']['samples']:,} samples)", "green")

    def _show_progress(self, first: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, float]:
        """Sum up the steps since the last call on the screen, and return their speed as TensorBoard's scalars."""
        window, self._window = self._window, []
        busy = sum(each["step_seconds"] for each in window) or 1e-9
        losses = [each["loss"] for each in window if "skipped" not in each]
        speed = sum(each["samples"] for each in window) / busy
        waiting = sum(each["data_seconds"] for each in window) / busy
        spent = record["seconds"] - first["seconds"]
        gained = record["progress"] - first["progress"]
        left = spent * (1 - record["progress"]) / gained if gained > 0 else 0.0
        if spent >= _SECONDS_BEFORE_A_FORECAST and not self._has_forecast and record["progress"] < 1:
            self._has_forecast = True
            self.note(f"Expect about {_duration(left)} more of training.")
        detail = (
            f"ETA {_duration(left)}  step {record['step']}  loss {sum(losses) / max(1, len(losses)):.4f}  "
            f"lr {record['lr']:.1e}  {speed:,.1f} samples/s  data wait {waiting:.0%}  {record['memory_mb']:,} MB"
        )
        self._show_bar("training", record["progress"], detail)
        if record["seconds"] - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = record["seconds"]
            self._log(detail)
        return {"speed/samples_per_second": speed, "speed/data_wait": waiting, "speed/memory_mb": record["memory_mb"]}

    def show(self, step: int, panels: Sequence[Panel]) -> None:
        """Send a validation's pictures and tables to TensorBoard."""
        if self._records:  # only the main process keeps any
            self._records.add_panels(step, panels)

    def curves(self) -> dict[str, list[Point]]:
        """Each scalar that was recorded, by step."""
        assert self._records
        return self._records.curves()

    def write_report(
        self, task: str, settings: Mapping[str, Any], scores: Scores, panels: Sequence[Panel], verdict: Verdict
    ) -> None:
        from foveal.report.page import run_page

        assert self._records
        folder = self._records.folder
        page = run_page(f"{task}: {folder.name}", verdict, self._found, scores, panels, self.curves(), settings)
        write_text(folder / "report.html", page)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class _HangupTolerant:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            # Later writers would fail too, and so would Python's own flush at exit.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def tolerating_hangup(stream: TextIO) -> TextIO:
    """Wrap `stream` so that once its terminal or its pipe has closed, text is dropped and the work goes on."""
    return cast(TextIO, _HangupTolerant(stream))
