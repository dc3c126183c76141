"""The files that grow during a run: its log, metrics.jsonl and TensorBoard's events.

TensorBoard's own writer starts a thread, and leaves the steps past a checkpoint in its files. Files that are cut back
with the checkpoint have every step once, for any reader.
"""

import io
import json
import os
import struct
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from foveal.base.files import as_json, encoded
from foveal.report.panels import Gallery, Panel, Point, Table

_MOST_PICTURES = 8


class RunRecords:
    def __init__(self, folder: Path, lengths: Mapping[str, int], step: int) -> None:
        """Cut the files back to the `lengths` that `flush` gave at `step`. The log is never cut."""
        self.folder = folder
        self._log = _Journal(folder / "train.log", keep=None)
        self._metrics = _Journal(folder / "metrics.jsonl", lengths["metrics"])
        self._events = _EventJournal(folder / "tensorboard", lengths["events"], step)

    def log(self, text: str) -> None:
        self._log.append(text.encode())
        self._log.flush()

    def add(self, record: Mapping[str, Any], speeds: Mapping[str, float]) -> None:
        self._metrics.append(encoded(as_json(record) + "\n"))
        self._events.add(step=record["step"], summary=_scalars({**scalars_of(record), **speeds}))

    def add_panels(self, step: int, panels: Sequence[Panel]) -> None:
        for panel in panels:
            if isinstance(panel, Gallery) and panel.pictures:
                self._events.add(step=step, summary=_pictures(panel))
            elif isinstance(panel, Table) and not panel.lists_samples:
                self._events.add(step=step, summary=_scalars(_numbers_in(panel)))

    def flush(self, to_disk: bool = False) -> dict[str, int]:
        """Write what was added, and return the length of each file."""
        journals = {"log": self._log, "metrics": self._metrics, "events": self._events}
        return {name: journal.flush(to_disk) for name, journal in journals.items()}

    def curves(self) -> dict[str, list[Point]]:
        """Read back each scalar's value by step, those of validation first."""
        self.flush(to_disk=True)
        curves = defaultdict(list)
        for record in map(json.loads, self._metrics.path.read_bytes().splitlines()):
            for name, value in scalars_of(record).items():
                if value is not None:
                    curves[name].append((record["step"], value))
        return {name: curves[name] for kind in ("val/", "train/", "terms/") for name in curves if name.startswith(kind)}


class _Journal:
    """A file that only grows, until a resumed run cuts it back to its checkpoint."""

    def __init__(self, path: Path, keep: int | None) -> None:
        """Keep the first `keep` bytes that the file has, or all of them if that is None."""
        self.path = path
        self._pending: list[bytes] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if keep is not None and keep < path.stat().st_size:
            os.truncate(path, keep)

    def append(self, entry: bytes) -> None:
        self._pending.append(entry)

    def flush(self, to_disk: bool = False) -> int:
        """Write what was appended, and return the file's length."""
        entries, self._pending = b"".join(self._pending), []
        try:
            with self.path.open("ab") as file:
                file.write(entries)
                file.flush()
                if to_disk:
                    os.fsync(file.fileno())
                return file.tell()
        except OSError as error:
            error.filename = str(self.path)
            raise


class _EventJournal(_Journal):
    """A journal in several files, whose length is their sum. Each start of a run writes a new one.

    An open TensorBoard remembers how far it has read in a file, so it would miss what is written there after a cut.
    """

    def __init__(self, folder: Path, keep: int, step: int) -> None:
        """Keep the first `keep` bytes, which hold the events up to `step`."""
        self._earlier, number = 0, 0
        while (path := folder / _file_name(number)).exists():
            self._earlier += _Journal(path, keep - self._earlier).flush(to_disk=True)
            number += 1
        super().__init__(path, 0)
        self.add(file_version="brain.Event:2")
        # It tells TensorBoard to forget what it has read from this step on.
        self.add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, **fields: Any) -> None:
        """Append an event as a TFRecord: its length and its content, each with a checksum."""
        content = Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(content))
        self.append(length + _checksum(length) + content + _checksum(content))

    def flush(self, to_disk: bool = False) -> int:
        return self._earlier + super().flush(to_disk)


def _file_name(number: int) -> str:
    """TensorBoard reads files in the order of their names, in which 0 comes before 000001."""
    return f"events.out.tfevents.{number:06d}.foveal" if number else "events.out.tfevents.0.foveal"


def _scalars(scalars: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])


def _pictures(gallery: Gallery) -> Summary:
    summary = Summary()
    for number, (content, _) in enumerate(gallery.pictures[:_MOST_PICTURES]):
        width, height = Image.open(io.BytesIO(content)).size
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=content)  # 3 is RGB
        summary.value.add(tag=f"{gallery.title}/{number}", image=image)
    return summary


def _numbers_in(table: Table) -> dict[str, float]:
    """Tag each number of the table, so that TensorBoard groups it with its column."""
    cells = ((row[0], column, value) for row in table.rows for column, value in zip(table.header, row, strict=True))
    return {f"{table.title}: {column}/{name}": value for name, column, value in cells if isinstance(value, int | float)}


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    """The curves' values in a line of `metrics.jsonl`, by the names that every viewer shows."""
    train = {f"train/{name}": record[name] for name in ("loss", "lr", "grad_norm") if name in record}
    terms = {f"terms/{name}": value for name, value in record.get("terms", {}).items()}
    val = {f"val/{name}": value for name, value in record.get("val", {}).items() if isinstance(value, float)}
    return train | terms | val


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
