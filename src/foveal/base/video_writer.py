"""Writing a video frame by frame, each at its own time. However the block ends, the file is whole."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.video import import_av

_BT709 = 1
_LIMITED_RANGE = 1
_MP4_TICKS = 90_000
"""The ticks in a second. All usual frame rates divide it."""
_MATROSKA_TICKS = 1000

AddFrame = Callable[[np.ndarray, float], None]
"""Takes a frame's pixels and its time in seconds. All frames have one shape."""


@contextlib.contextmanager
def playable_video(path: Path, rate: float) -> Iterator[AddFrame]:
    """An MP4 of RGB frames [H, W, 3], in the form that browsers play: H.264, 4:2:0, with its index first."""
    av = import_av()
    reformatter = av.video.reformatter.VideoReformatter()
    with av.open(f"file:{path}", "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("h264", _as_fraction(rate), {"preset": "veryfast", "crf": "21"})
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = _LIMITED_RANGE

        def convert(pixels: np.ndarray) -> Any:
            even = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")  # as 4:2:0 needs
            frame = av.VideoFrame.from_ndarray(even, "rgb24")
            return reformatter.reformat(frame, format="yuv420p", dst_colorspace=_BT709, dst_color_range=_LIMITED_RANGE)

        with _encoding(stream, convert, _MP4_TICKS, rate) as add:
            yield add


@contextlib.contextmanager
def lossless_video(path: Path, rate: float) -> Iterator[AddFrame]:
    """A Matroska file of grey frames [H, W] of 8 or 16 bits, in FFV1, which keeps every value."""
    av = import_av()

    def convert(values: np.ndarray) -> Any:
        return av.VideoFrame.from_ndarray(values, "gray" if values.dtype == np.uint8 else "gray16le")

    with (
        av.open(f"file:{path}", "w", "matroska") as container,
        _encoding(container.add_stream("ffv1", _as_fraction(rate)), convert, _MATROSKA_TICKS, rate) as add,
    ):
        yield add


@contextlib.contextmanager
def _encoding(stream: Any, convert: Callable[[np.ndarray], Any], ticks: int, rate: float) -> Iterator[AddFrame]:
    stream.codec_context.time_base = time_base = Fraction(1, ticks)
    last = -1

    def mux(frame: Any) -> None:
        for packet in stream.encode(frame):
            packet.duration = max(1, round(ticks / rate))  # without one, players drop the last frame
            stream.container.mux(packet)

    def add(pixels: np.ndarray, seconds: float) -> None:
        nonlocal last
        frame = convert(pixels)
        if last < 0:
            stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        frame.pts = last = max(last + 1, round(seconds * ticks))
        frame.time_base = time_base
        mux(frame)

    try:
        yield add
    finally:
        if last >= 0:
            mux(None)


def _as_fraction(rate: float) -> Fraction:
    return Fraction(rate).limit_denominator(1001)
