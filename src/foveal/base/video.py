"""The frames of a video file, a camera or a stream, one at a time and as a player shows them."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np
from PIL import Image

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError, counted, import_extra
from foveal.base.folders import VIDEO_SUFFIXES
from foveal.base.images import MAX_PIXELS
from foveal.base.pictures import FLAT_LEVELS

USUAL_RATE = 25.0
"""The frames a second of a video that does not say."""
_URL = re.compile(r"(rtsps?|rtmps?|https?|tcp|udp)://(?:[^/]*@)?([^/?#]*)([^?#]*)([^#]*).*", re.IGNORECASE)
_CAMERA_DRIVERS = {"darwin": "avfoundation", "win32": "vfwcap"}
_SILENT_SECONDS = 10.0
"""A camera or a stream that sends nothing for this long has ended."""
_MISSING_SECONDS = 0.5
"""A file is cut short if it ends this long before the time that it declares. Whole ones differ by a frame or two."""
_MICROSECONDS = 1_000_000
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""What a display matrix does, by the signs of its upper left 2×2 entries."""
_THUMBNAIL_SIDE = 32
_CHANGED_LEVELS = 12
_CHANGED_CELLS = 4
"""Two frames differ if this many cells of their thumbnails are `_CHANGED_LEVELS` apart, which noise does not do."""


class UnreadableVideo(UsageError):
    """A file, a camera or a stream that gives no frame."""


@dataclass(frozen=True)
class Frame:
    number: int
    """Its place in the video, from 1."""
    seconds: float
    """The time since the first frame."""
    image: Image.Image
    """RGB, upright and with square pixels. All frames of a video have one size."""


@dataclass(frozen=True)
class VideoSource:
    address: str
    """What FFmpeg opens."""
    name: str
    """What messages and tables call it. That of a URL has no password, and at most a digest of its query."""
    stem: str
    path: Path | None = None
    """The file, if it is one on a disk."""
    driver: str | None = None
    """FFmpeg's name for the system's cameras, if it is a camera."""
    is_endless: bool = False
    """Whether it is a camera or a stream, as opposed to a file on a disk or on a server."""

    @classmethod
    def of_file(cls, path: Path) -> Self:
        # Without the protocol, FFmpeg would take what comes before a colon in the name for one.
        return cls(f"file:{path.absolute()}", str(path), path.stem, path)

    @classmethod
    def named(cls, given: object) -> Self | None:
        """The video that a user's input names, or None if it names something else, such as an image."""
        if isinstance(given, bool) or not isinstance(given, int | str | Path):
            return None
        if url := _URL.fullmatch(text := str(given)):
            scheme, host, route, query = url.groups()
            file = PurePosixPath(unquote(route))
            is_file = scheme.lower().startswith("http") and file.suffix.lower() in VIDEO_SUFFIXES
            stem = re.sub(r"[^\w-]", "-", file.stem if is_file else host)
            # A query may say which file is meant. A stream needs no digest, as each recording is named by its time.
            mark = f"#{short_digest(os.fsencode(query))}" if is_file and query else ""
            return cls(text, f"{scheme}://{host}{route}{mark}", stem, is_endless=not is_file)
        path = Path(text)
        if re.fullmatch("[0-9]{1,2}", text) and (isinstance(given, int) or not os.path.lexists(path)):
            driver = _CAMERA_DRIVERS.get(sys.platform)
            address = text if driver else f"/dev/video{text}"
            return cls(address, f"camera {text}", f"camera-{text}", driver=driver or "v4l2", is_endless=True)
        if text.startswith(("/dev/video", "/dev/v4l/")):
            return cls(text, text, path.name, driver="v4l2", is_endless=True)
        return cls.of_file(path) if path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir() else None


class _Decoded(NamedTuple):
    """A frame that is not converted to RGB yet, which takes about as long as decoding it."""

    number: int
    seconds: float
    planes: Any


def import_av() -> Any:
    return import_extra("av", "video", "Video")


class Video:
    """An open video, to go through once within a `with` block. At its end, `warn` hears of any damage."""

    def __init__(self, source: VideoSource | Path, warn: Callable[[str], None] = lambda message: None) -> None:
        self.source = source = VideoSource.of_file(source) if isinstance(source, Path) else source
        self._warn = warn
        self._av = av = import_av()
        try:
            timeout = None if source.path else _SILENT_SECONDS
            self._container = av.open(source.address, format=source.driver, timeout=timeout, metadata_errors="replace")
        except (av.FFmpegError, ValueError) as error:
            raise self._unreadable(_cause_of(error)) from None  # the error's own text has the URL's password
        self._stream = stream = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self._container.close()
            raise self._unreadable("it has no picture in a known codec")
        if stream.width * stream.height * max(1, stream.sample_aspect_ratio or 1) > MAX_PIXELS:
            self._container.close()
            raise self._unreadable(f"its frames have more than the limit of {MAX_PIXELS:,} pixels")
        self._duration = (self._container.duration or 0) / _MICROSECONDS
        self.rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
        """The mean number of frames a second."""
        self.length: int | None = stream.frames or round(self._duration * self.rate) or None
        """About how many frames it has, if it says."""
        self.is_live = source.is_endless and not self._duration
        """Whether its frames come at their own pace. Those that come while the caller is busy are then passed over."""
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._shape: tuple[int, int, Image.Transpose | None] | None = None
        self.faults: list[str] = []
        """What was found to be wrong with it, once all frames have been taken."""
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._container.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not sys.is_finalizing():  # a camera's thread can then no longer be waited for, and may still be reading
            self._closing.close()

    def __iter__(self) -> Iterator[Frame]:
        return map(self._upright, self._decoded())

    def _decoded(self) -> Iterator[_Decoded]:
        frames = _newest(self._timed()) if self.is_live else self._timed()
        self._closing.callback(frames.close)
        last = None
        for last in frames:
            yield last
        if last is None:
            raise self._unreadable(self.faults[0] if self.faults else "it has no frames")
        if self.faults:
            problem = "broke off or is damaged" if self.source.is_endless else "is damaged or cut short"
            kept = f"What could be read is kept: {counted(last.number, 'frame')}, up to {last.seconds:.1f} s."
            self._warn(f"{self.source.name} {problem}: {'; '.join(self.faults)}. {kept}")

    def _timed(self) -> Generator[_Decoded, None, None]:
        """Times always rise. Where the video's own are missing or start again, they go on at its rate."""
        origin, seconds = None, -1 / self.rate
        for number, planes in enumerate(self._planes(), 1):
            if planes.time is not None and origin is not None and planes.time - origin > seconds:
                seconds = planes.time - origin
            else:
                seconds += 1 / self.rate
                origin = None if planes.time is None else planes.time - seconds
            yield _Decoded(number, round(seconds, 6), planes)

    def _planes(self) -> Iterator[Any]:
        damaged = 0
        for packet in self._packets():
            try:
                frames = self._stream.codec_context.decode(packet)
            except self._av.FFmpegError:  # the decoder recovers at the next key frame
                damaged += 1
                continue
            damaged += bool(packet is not None and packet.is_corrupt) or any(each.is_corrupt for each in frames)
            for each in frames:
                each.time_base = self._stream.time_base
                yield each
        if damaged:
            self.faults.append(f"{counted(damaged, 'frame')} could not be decoded in full")

    def _packets(self) -> Iterator[Any]:
        """The picture's packets, and then None, at which the decoder gives the frames that it still holds."""
        reached = 0.0
        try:
            for packet in self._container.demux():  # the sound counts towards the declared time
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream.index == self._stream.index:
                    yield packet
        except self._av.FFmpegError as error:
            self.faults.append(_cause_of(error))
        else:
            if reached and reached + max(_MISSING_SECONDS, 2 / self.rate) < self._duration:
                self.faults.append(f"it ends at {reached:.1f} s of {self._duration:.1f} s")
        yield None

    def _upright(self, decoded: _Decoded) -> Frame:
        planes = decoded.planes
        if not self._shape:
            width = max(1, round(planes.width * (self._stream.sample_aspect_ratio or 1)))
            self._shape = width, planes.height, _turn_of(planes)
        width, height, turn = self._shape
        colours = {"src_colorspace": planes.colorspace, "src_color_range": planes.color_range}
        rgb = self._reformatter.reformat(planes, width, height, "rgb24", **colours).planes[0]
        image = Image.frombytes("RGB", (width, height), rgb, "raw", "RGB", rgb.line_size)
        return Frame(decoded.number, decoded.seconds, image if turn is None else image.transpose(turn))

    def _unreadable(self, cause: str) -> UnreadableVideo:
        if self.source.driver:
            fix = "Check that it is plugged in, and that no other program has it."
        elif self.source.path:
            fix = "If it is a recording that was cut short, or is not a video, copy or export it again."
        else:
            fix = "Check the address, and that the stream is running."
        return UnreadableVideo(f"{self.source.name} cannot be read: {cause}. {fix}")


def _cause_of(error: Exception) -> str:
    cause = getattr(error, "strerror", None) or str(error)
    is_timeout = cause.startswith("Immediate exit")
    return f"nothing came for {_SILENT_SECONDS:.0f} s" if is_timeout else cause[:1].lower() + cause[1:]


def _turn_of(planes: Any) -> Image.Transpose | None:
    if (matrix := planes.side_data.get("DISPLAYMATRIX")) is None:
        return None
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    return _TURNS.get(tuple((np.sign(corner) * (np.abs(corner) > np.abs(corner).max() / 2)).astype(int).tolist()))


def _newest(frames: Iterator[_Decoded]) -> Generator[_Decoded, None, None]:
    """Decode on a thread, and give the newest frame each time, so that a slow model never falls behind a camera."""
    changed = threading.Condition()
    waiting: list[_Decoded] = []
    failures: list[Exception] = []
    has_ended = False

    def decode() -> None:
        nonlocal has_ended
        try:
            for frame in frames:
                with changed:
                    waiting[:] = [frame]
                    changed.notify()
                if has_ended:
                    break
        except Exception as error:  # it is raised again on the caller's thread
            failures.append(error)
        with changed:
            has_ended = True
            changed.notify()

    (thread := threading.Thread(target=decode, daemon=True)).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or has_ended)
                if not waiting:
                    break
                frame = waiting.pop()
            yield frame
    finally:
        has_ended = True
        if not sys.is_finalizing():
            thread.join()
    if failures:
        raise failures[0]


def frame_at(path: Path, number: int) -> Frame:
    """One frame of a file. All before it are decoded, since only that counts them exactly."""
    with Video(path) as video:
        if found := next((each for each in video._decoded() if each.number == number), None):
            return video._upright(found)
    raise UnreadableVideo(f"{path} has no frame {number}.")


def glimpses(path: Path, count: int) -> list[Image.Image]:
    """Up to `count` pictures from all over a file. They are sought by their times, which is quick in any length."""
    with Video(path) as video:
        start = (video._container.start_time or 0) / _MICROSECONDS
        images = []
        for seconds in start + (np.arange(count) + 0.5) / count * video._duration:
            try:
                video._container.seek(round(seconds * _MICROSECONDS))
            except video._av.FFmpegError:  # it has no index
                break
            if planes := next((each for each in video._planes() if each.time is None or each.time >= seconds), None):
                images.append(video._upright(_Decoded(0, 0, planes)).image)
        return images


def distinct_frames(path: Path, count: int, warn: Callable[[str], None] = lambda message: None) -> Iterator[Frame]:
    """Up to `count` frames that are spread over a file, in order and the same each time. It is decoded once.

    No frame is blank or looks like another. What a still stretch does not use goes to the rest of the video.
    """
    with Video(path) as video:
        length = sum(packet is not None for packet in video._packets())
    picked = np.empty((0, _THUMBNAIL_SIDE**2), np.int16)
    due = length / max(count, 1) / 2
    with Video(path, warn) as video:
        shrinker = import_av().video.reformatter.VideoReformatter()
        for each in video._decoded():
            if len(picked) >= count:
                return
            if each.number < due:
                continue
            small = shrinker.reformat(each.planes, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, "gray", interpolation="AREA")
            thumbnail = small.to_ndarray().ravel().astype(np.int16)
            changed_cells = (np.abs(picked - thumbnail) >= _CHANGED_LEVELS).sum(axis=1)
            if np.ptp(thumbnail) > FLAT_LEVELS and (changed_cells >= _CHANGED_CELLS).all():
                picked = np.vstack([picked, thumbnail])
                due = each.number + (length - each.number) / (count - len(picked) + 0.5)
                yield video._upright(each)
