"""Reading videos: their geometry, colours and times, damage, cameras, and picking frames."""

import threading
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from films import moving_square, noise, tag, write_video

from foveal.base.video import UnreadableVideo, Video, VideoSource, distinct_frames, frame_at


def read(source):
    said = []
    with Video(source, said.append) as video:
        return list(video), said


def distance(image, pixels):
    assert np.shape(image) == pixels.shape
    return np.abs(np.asarray(image, int) - pixels).mean()


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), lambda pixels: pixels),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),  # a phone that is held upright
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda pixels: pixels[::-1, ::-1]),
        ((-1, 0, 0, 1), lambda pixels: pixels[:, ::-1]),
        ((0, 1, 1, 0), lambda pixels: pixels.transpose(1, 0, 2)),
    ],
)
def test_frames_are_turned_as_the_file_says(matrix, shown, tmp_path):
    written = moving_square(3)
    tag(path := write_video(tmp_path / "a:b.mp4", written), *matrix)
    frames, said = read(path)
    assert not said and [each.number for each in frames] == [1, 2, 3]
    assert all(distance(each.image, shown(pixels)) < 2 for each, pixels in zip(frames, written, strict=True))


def test_wide_pixels_become_square(tmp_path):
    (pixels,) = moving_square(1)
    (frame,), _ = read(write_video(tmp_path / "a.mp4", [pixels], sample_aspect_ratio=Fraction(2)))
    assert distance(frame.image, pixels.repeat(2, axis=1)) < 3


@pytest.mark.parametrize(
    ("space", "is_full", "red", "blue"),
    [(1, False, 0.2126, 0.0722), (1, True, 0.2126, 0.0722), (6, False, 0.299, 0.114)],
)
def test_colours_follow_the_matrix_and_the_range(space, is_full, red, blue, tmp_path):
    colour = np.array([220, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    values = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    planes = av.VideoFrame(32, 32, "yuv420p")
    for plane, value in zip(planes.planes, values, strict=True):
        plane.update(bytes([round(value)]) * plane.buffer_size)
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"}, width=32, height=32)
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 1 + is_full
        container.mux([*stream.encode(planes), *stream.encode()])
    (frame,), _ = read(tmp_path / "a.mp4")
    assert np.abs(np.asarray(frame.image) - colour).max() <= 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_each_frame_has_its_own_time(suffix, tmp_path):
    times = [0, 40, 80, 500, 540, 1500, 1540]
    options = {"preset": "fast", "bf": "2"}
    frames, said = read(write_video(tmp_path / f"a{suffix}", moving_square(7), 25, times, options=options))
    assert not said and [round(1000 * each.seconds) for each in frames] == times


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_file_that_is_cut_short_gives_what_it_has(suffix, tmp_path):
    path = write_video(tmp_path / f"a{suffix}", noise(40))
    whole, _ = read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, (message,) = read(path)
    assert 15 < len(frames) < 22 and frames[:15] == whole[:15]
    assert str(path) in message and "cut short" in message and f"{len(frames)} frames" in message


def test_reading_goes_on_after_damage(tmp_path):
    path = write_video(tmp_path / "a.mp4", noise(40), gop_size=5)
    whole, _ = read(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    path.write_bytes(content)
    frames, (message,) = read(path)
    assert "could not be decoded" in message
    assert (frames[-1].image, frames[-1].seconds) == (whole[-1].image, whole[-1].seconds)


@pytest.mark.parametrize("content", [None, b"", b"not a video" * 100])
def test_what_is_no_video_is_refused_by_name(content, tmp_path):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UnreadableVideo, match=r"a\.mp4 cannot be read"):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("given", "name", "stem", "is_endless"),
    [
        (0, "camera 0", "camera-0", True),
        ("12", "camera 12", "camera-12", True),
        ("/dev/video2", "/dev/video2", "video2", True),
        ("rtsp://me:p@ss@door.invalid:554/live?key=1", "rtsp://door.invalid:554/live", "door-invalid-554", True),
        ("https://me:pass@files.invalid/a%20b.mp4#t=1", "https://files.invalid/a%20b.mp4", "a-b", False),
        ("clip.MOV", "clip.MOV", "clip", False),
    ],
)
def test_what_an_input_names(given, name, stem, is_endless):
    """Nothing is opened here."""
    source = VideoSource.named(given)
    assert (source.name, source.stem, source.is_endless) == (name, stem, is_endless)


def test_a_folder_with_a_number_for_its_name_is_no_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0").mkdir()
    assert [VideoSource.named(each) for each in ("0", "a.jpg", True, b"0")] == [None] * 4


def test_a_slow_reader_of_a_camera_gets_the_newest_frame(camera):
    threads = threading.active_count()
    with Video(VideoSource.named(0)) as video:
        frames = iter(video)
        first = next(frames)
        while camera.sent < first.number + 10:
            time.sleep(0.01)
        assert next(frames).number > first.number + 5
    assert threading.active_count() == threads


def test_picked_frames_are_spread_evenly_and_are_the_video_s_own(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_square(40))
    picked = list(distinct_frames(path, 4))
    assert [each.number for each in picked] == [5, 15, 25, 35]
    assert picked == [read(path)[0][each.number - 1] for each in picked] and frame_at(path, 15) == picked[1]
    assert len(list(distinct_frames(path, 1000))) == 40


def test_blank_frames_and_repeats_are_not_picked(tmp_path):
    first, *others = moving_square(4, step=20)
    grain = np.random.default_rng(0).integers(-5, 1, (60, *first.shape))
    still = list((first + grain).astype(np.uint8))
    path = write_video(tmp_path / "a.mp4", [0 * first] * 10 + still + others + [first] * 5)
    assert [each.number for each in distinct_frames(path, 30)] == [11, 71, 72, 73]
