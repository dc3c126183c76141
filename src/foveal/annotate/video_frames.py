"""Frames of videos as the annotator's images. They are written among the labels once, and stay from then on."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from foveal.annotate.config import USUAL_FRAMES
from foveal.base.errors import UsageError, counted
from foveal.base.files import read_json, replacing, write_json
from foveal.base.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk
from foveal.base.video import UnreadableVideo, distinct_frames
from foveal.datasets.store import FILE, Store
from foveal.report.reporter import Reporter

FORMAT = 1
_FRAMES = "frames"
"""The folder among the labels that holds a folder of frames for each video."""
_RECORD = ".video.json"
_QUALITY = 95


def videos_of(given: Path) -> list[Path]:
    """The video that is given, or those of a folder that has no images."""
    if not given.is_dir():
        return [given] if given.suffix.lower() in VIDEO_SUFFIXES and given.exists() else []
    return [] if any(walk(given, IMAGE_SUFFIXES)) else list(walk(given, VIDEO_SUFFIXES))


def write_frames(given: Path, videos: Sequence[Path], labels: Path, count: int | None, reporter: Reporter) -> Path:
    """Write up to `count` frames of each video that has none yet, and return the folder of all.

    Another `count` than before adds to them. A video that cannot be read is skipped, unless none can.
    """
    out = labels / _FRAMES
    if labels.resolve().is_relative_to(given.resolve()):
        raise UsageError(f"--labels {labels} is inside {given}, which is only ever read. Name a folder outside it.")
    # With its store, the folder is known for a project even if this is stopped.
    with contextlib.closing(Store(labels / FILE, out)) as store:
        if store.marks() and store.images.resolve() != out.resolve():
            raise UsageError(f"{labels} holds the labels of {store.images}, not of {given}. Pass another --labels.")
    unreadable = 0
    for video in videos:
        folder = out / (video.relative_to(given) if given.is_dir() else video.name)
        size = video.stat().st_size
        earlier = read_json(folder / _RECORD, FORMAT) if (folder / _RECORD).exists() else {}
        if earlier.get("bytes", size) != size:
            raise UsageError(f"{folder} holds the frames of another video than {video}. Pass another --labels.")
        if earlier and count in (None, earlier.get("count")):
            continue
        try:
            written = _write_frames_of(video, folder, count or USUAL_FRAMES, reporter)
        except UnreadableVideo as error:
            unreadable += 1
            if unreadable == len(videos):
                raise
            reporter.warn(f"{error} Skipped.")
            continue
        write_json(folder / _RECORD, {"format": FORMAT, "bytes": size, "count": count or USUAL_FRAMES})
        reporter.note(f"Took {counted(written, 'frame')} of {video.name}.")
    return out


def _write_frames_of(video: Path, folder: Path, count: int, reporter: Reporter) -> int:
    """Returns how many frames were picked."""
    written = 0
    with reporter.activity(f"frames of {video.name}", count) as advance:
        for frame in distinct_frames(video, count, reporter.warn):
            if not (path := folder / f"{video.stem}-{frame.number:06d}.jpg").exists():
                with replacing(path) as file:
                    frame.image.save(file, "JPEG", quality=_QUALITY, subsampling=0)
            written += 1
            advance(1)
    return written
