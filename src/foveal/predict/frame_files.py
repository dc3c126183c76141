"""The files that each video gets, which are written as its frames come."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from foveal.base.files import as_json
from foveal.base.pictures import shown, shrunk
from foveal.base.text import write_table
from foveal.base.video import Frame, Video
from foveal.base.video_writer import lossless_video, playable_video
from foveal.datasets.formats.coco_writer import annotation_of
from foveal.labels.labels import Labels
from foveal.predict.writers import Writer
from foveal.report import drawing

OVERLAY_VIDEO = "overlays/{}.mp4"
OBJECT_MASKS = "masks/{}.jsonl"
TRACKS = "{}.tracks.txt"
COUNTS = "{}.counts.csv"

Add = Callable[[Frame, Labels], None]
FrameFile = Callable[[Path, Video], AbstractContextManager[Add]]
"""Opens a file, given its path and its video. However the block ends, the file is whole."""


@contextlib.contextmanager
def overlays(writer: Writer, path: Path, video: Video) -> Iterator[Add]:
    def add(frame: Frame, labels: Labels) -> None:
        add_pixels(np.asarray(writer.overlay(shown(shrunk(frame.image, drawing.LARGEST)), labels)), frame.seconds)

    with playable_video(path, video.rate) as add_pixels:
        yield add


@contextlib.contextmanager
def class_maps(path: Path, video: Video) -> Iterator[Add]:
    with lossless_video(path, video.rate) as add_pixels:
        yield lambda frame, labels: add_pixels(labels.class_map, frame.seconds)


@contextlib.contextmanager
def object_masks(category_ids: dict[int, int], path: Path, video: Video) -> Iterator[Add]:
    """A line of JSON for each frame, with its objects as COCO annotations."""

    def add(frame: Frame, labels: Labels) -> None:
        found = [annotation_of(each, category_ids[each.class_id]) | {"track": each.track_id} for each in labels.objects]
        print(as_json({"frame": frame.number, "seconds": frame.seconds, "annotations": found}), file=file)

    with path.open("w", encoding="utf-8") as file:
        yield add


@contextlib.contextmanager
def tracks(path: Path, video: Video) -> Iterator[Add]:
    """MOTChallenge's rows: frame, id, left, top, width, height, score, and three columns that 2D leaves at -1."""

    def add(frame: Frame, labels: Labels) -> None:
        for each in labels.objects:
            left, top, right, bottom = each.xyxy
            box = ",".join(f"{value:.2f}" for value in (left, top, right - left, bottom - top))
            print(f"{frame.number},{each.track_id},{box},{each.score:.4f},-1,-1,-1", file=file)

    with path.open("w", encoding="utf-8") as file:
        yield add


@contextlib.contextmanager
def counts(names: dict[int, str], note: Callable[[str], None], path: Path, video: Video) -> Iterator[Add]:
    """The number of tracks of each class in `names`, which `note` hears too. A new track has a higher id than all."""
    totals = dict.fromkeys(names.values(), 0)
    highest = 0

    def add(frame: Frame, labels: Labels) -> None:
        nonlocal highest
        new = {each.track_id: each.class_id for each in labels.objects if (each.track_id or 0) > highest}
        for class_id in new.values():
            totals[names[class_id]] += 1
        highest += len(new)

    try:
        yield add
    finally:
        with path.open("wb") as file:
            write_table(file, ("label", "count"), totals.items())
        found = ", ".join(f"{name} {count:,}" for name, count in totals.items() if count)
        note(f"Tracks in {video.source.name}: {found or 'none'}.")
