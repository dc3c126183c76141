"""Small videos that tests write for themselves."""

import struct
from fractions import Fraction

import av
import numpy as np


def write_video(path, frames, rate=10, milliseconds=None, codec="libx264", options=None, **context):
    """`frames` are arrays [H, W, 3]. `milliseconds` gives each its own time, and `context` sets up the encoder."""
    is_mp4 = str(path).endswith(".mp4")
    with av.open(f"file:{path}", "w", options={"movflags": "faststart"} if is_mp4 else {}) as container:
        stream = container.add_stream(codec, rate, options or {"crf": "10", "preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv444p" if stream.width % 2 or stream.height % 2 else "yuv420p"
        stream.codec_context.time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(rate)
        for name, value in context.items():
            setattr(stream.codec_context, name, value)
        for at, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "yuv420p" if pixels.ndim == 2 else "rgb24")
            frame.pts = milliseconds[at] if milliseconds else at
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def tag(path, a, b, c, d):
    """Give an MP4 the display matrix that takes x, y to ax + cy, bx + dy, as a phone does."""
    content = bytearray(path.read_bytes())
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    start = content.index(b"tkhd") + 44
    content[start : start + len(matrix)] = matrix
    path.write_bytes(content)


def moving_square(count, size=(96, 64), step=2):
    """Frames in which a white square of 16 pixels moves to the right on grey."""
    frames = np.full((count, size[1], size[0], 3), 60, np.uint8)
    for at, frame in enumerate(frames):
        frame[8:24, step * at : step * at + 16] = 255
    return list(frames)


def noise(count, size=(64, 48)):
    return list(np.random.default_rng(0).integers(0, 256, (count, size[1], size[0], 3), np.uint8))
