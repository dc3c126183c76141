"""Standard error: colours and bars on a terminal, plain lines in a pipe."""

import errno
import os
import sys
import time
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from foveal.base.errors import printable

_SECONDS_BETWEEN_LINES = 10


def duration(seconds: float) -> str:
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


class Screen:
    def __init__(self) -> None:
        self._console = Console(file=tolerating_hangup(sys.stderr), soft_wrap=True, highlight=False)
        self._bars: dict[str, TaskID] = {}
        self._printed_at = time.monotonic()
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
        )

    def say(self, message: str, style: str = "") -> None:
        self._console.print(Text(printable(message), style))

    def bar(self, label: str, fraction: float, detail: str) -> None:
        if self._console.is_terminal:
            if label not in self._bars:
                self._progress.start()
                self._bars[label] = self._progress.add_task(label, total=1, detail="")
            self._progress.update(self._bars[label], completed=fraction, detail=detail)
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self.say(f"{label} {fraction:4.0%}  {detail}")

    def end_bar(self, label: str) -> None:
        if label in self._bars:
            self._progress.remove_task(self._bars.pop(label))

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
