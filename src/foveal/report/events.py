"""Records as TensorBoard events.

TensorBoard's own writer starts a thread, and leaves the steps past a checkpoint in its files. Files that are cut back
with the checkpoint have every step once, for any reader.
"""

import io
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from foveal.report.journal import Journal
from foveal.report.panels import Gallery, Table

_PICTURES = 8


class EventJournal(Journal):
    """A journal in several files, whose length is their sum. Each start of a run writes a new one.

    An open TensorBoard remembers how far it has read in a file, so it would miss what is written there after a cut.
    """

    def __init__(self, folder: Path, keep: int, step: int) -> None:
        """Keep the first `keep` bytes, which hold the events up to `step`."""
        self._earlier, number = 0, 0
        while (path := folder / _file_name(number)).exists():
            self._earlier += Journal(path, keep - self._earlier).flush(to_disk=True)
            number += 1
        super().__init__(path, 0)
        self.append(_framed(Event(wall_time=time.time(), file_version="brain.Event:2")))
        # It tells TensorBoard to forget what it has read from this step on.
        start = SessionLog(status=SessionLog.START)
        self.append(_framed(Event(wall_time=time.time(), step=step + 1, session_log=start)))

    def flush(self, to_disk: bool = False) -> int:
        return self._earlier + super().flush(to_disk)


def _file_name(number: int) -> str:
    """TensorBoard reads files in the order of their names, in which 0 comes before 000001."""
    return f"events.out.tfevents.{number:06d}.foveal" if number else "events.out.tfevents.0.foveal"


def scalar_event(step: int, scalars: Mapping[str, float]) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return _framed(event)


def picture_event(step: int, gallery: Gallery) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    for number, (content, _) in enumerate(gallery.pictures[:_PICTURES]):
        image = event.summary.value.add(tag=f"{gallery.title}/{number}").image
        image.width, image.height = Image.open(io.BytesIO(content)).size
        image.colorspace, image.encoded_image_string = 3, content
    return _framed(event)


def table_event(step: int, table: Table) -> bytes:
    """Each number of a table as a scalar, grouped by its column."""
    cells = ((row[0], column, value) for row in table.rows for column, value in zip(table.header, row, strict=True))
    numbers = {
        f"{table.title}: {column}/{name}": value for name, column, value in cells if isinstance(value, int | float)
    }
    return scalar_event(step, numbers)


def scalars_of(record: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name in ("loss", "lr", "grad_norm"):
        if name in record:
            yield f"train/{name}", record[name]
    for name, value in record.get("terms", {}).items():
        yield f"terms/{name}", value
    for name, value in record.get("val", {}).items():
        if isinstance(value, float):
            yield f"val/{name}", value


def _framed(event: Event) -> bytes:
    """A TFRecord: the length and the content, each with its checksum."""
    content = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
