"""`predict` on videos and cameras, and tracking. The finder of white blobs stands in for a trained network."""

import csv
import json
import signal
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from films import moving_square, noise, tag, write_video
from hypothesis import given
from hypothesis import strategies as st
from photos import cli, cli_result
from PIL import Image
from pycocotools import mask as coco

import foveal
from foveal.labels import masks
from foveal.labels.labels import Labels, Object, Objects
from foveal.predict import dense
from foveal.predict.tracking import Tracker


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def blobs(runs, monkeypatch):
    """Each bright blob is an object that scores its brightness. One under `least_side` working pixels is missed."""

    def labels_at(self, image, working):
        grey = np.asarray(image.convert("L"))
        count, ids = cv2.connectedComponents((grey > 80).astype(np.uint8))
        class_id = self.description.category_ids[0][0]
        rows = [
            Object.of_rle(class_id, masks.encode(ids == at), score=round(float(np.median(grey[ids == at])) / 255, 2))
            for at in range(1, count)
            if (ids == at).sum() ** 0.5 * working[0] / image.size[0] >= labels_at.least_side
        ]
        if isinstance(self, dense.DetectPredictor):
            rows = [Object(class_id, each.xyxy, score=each.score) for each in rows]
        return Labels(image.size, objects=Objects.of(rows).scoring_at_least(self.options.min_score))

    labels_at.least_side = 4
    for task in ("detect", "instances"):
        monkeypatch.setattr(type(foveal.load(runs[task]).predictor), "labels_at", labels_at)
    return labels_at


def table(name):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))


def played(path):
    """The frames of a video in RGB, by OpenCV's own FFmpeg, and their times in milliseconds."""
    capture, frames, times = cv2.VideoCapture(str(path)), [], []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
        times.append(round(capture.get(cv2.CAP_PROP_POS_MSEC)))
    return frames, times


def two_walkers():
    """One square dims below the threshold for a while, and is then hidden. A second comes late, and a third flashes."""
    frames = moving_square(30)
    for at, frame in enumerate(frames):
        frame[frame > 60] = 110 if 8 <= at < 12 else 60 if 12 <= at < 15 else 255
        if at >= 10:
            frame[40:56, 90 - at : 106 - at] = 255
    frames[20][40:56, 2:18] = 255
    return frames


@pytest.mark.parametrize("task", ["detect", "instances"])
def test_tracks_outlast_doubt_and_hiding_and_are_counted(task, runs, blobs, capsys):
    write_video("clip.mp4", two_walkers())
    flags = "--track", "--draw", "--min-score", 0.6
    code, _, said = cli_result(capsys, "predict", runs[task], "clip.mp4", "--out", "out", *flags)
    rows = np.loadtxt("out/clip.tracks.txt", delimiter=",")
    assert code == 0 and rows.shape[1] == 10
    assert {own: rows[rows[:, 1] == own, 0].tolist() for own in rows[:, 1]} == {
        1: [*range(1, 13), *range(16, 31)],
        2: [*range(12, 31)],
    }
    first = rows[rows[:, 1] == 1]
    assert np.abs(first[:, 2:6] - [[2 * frame - 2, 8, 16, 16] for frame in first[:, 0]]).max() <= 1
    objects = table("objects.csv")
    columns = "frame", "track", "x", "y", "width", "height", "score"
    assert [[float(row[name]) for name in columns] for row in objects] == rows[:, :7].tolist()
    counts = {row["label"]: row["count"] for row in table("clip.counts.csv")}
    assert counts.pop(objects[0]["label"]) == "2" and set(counts.values()) == {"0"}
    assert f"clip.mp4: {objects[0]['label']} 2" in said
    assert json.loads(Path("out/annotations.json").read_text())["images"] == []

    model = foveal.load(runs[task])
    model.min_score = 0.6
    for source in ("clip.mp4", two_walkers()):
        ids = [each.track_id for result in model.predict(source, track=True) for each in result]
        assert ids == rows[:, 1].tolist()

    frames, _ = played("out/overlays/clip.mp4")
    edges = [frames[at][23, 2 * at + 3 : 2 * at + 13].mean(0) for at in (2, 25)]
    assert len(frames) == 30 and np.abs(edges[0] - edges[1]).max() < 30
    if task == "instances":
        lines = [json.loads(line) for line in Path("out/masks/clip.jsonl").read_text().splitlines()]
        (found,) = lines[3]["annotations"]
        assert (len(lines), lines[3]["frame"], found["track"]) == (30, 4, 1)
        assert coco.toBbox(found["segmentation"]).tolist() == [6, 8, 16, 16]


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-3, 3), st.integers(20, 80)), max_size=6), st.randoms())
def test_objects_in_lanes_of_their_own_keep_their_ids_in_any_order(lanes, random):
    tracker, seen = Tracker(0.5), set()
    for frame in range(12):
        rows = [
            Object(own, np.tile([frame * speed, 100 * lane], 2) + np.array([0, 0, side, side]), score=0.9)
            for lane, (own, speed, side) in enumerate(lanes)
        ]
        found = tracker(Labels((999, 999), objects=Objects.of(random.sample(rows, len(rows)))), frame / 25).objects
        assert len(found) == len(lanes)
        seen |= {(each.track_id, each.xyxy[1]) for each in found}
    assert sorted(own for own, _ in seen) == list(range(1, len(lanes) + 1))


def test_an_overlay_plays_in_browsers_upright_in_true_colours_and_in_time(runs, blobs):
    times, pixels = [0, 40, 80, 500, 540, 1500], np.full((45, 67, 3), (150, 20, 40), np.uint8)
    tag(write_video(Path("clip.mp4"), [pixels] * 6, 25, times), 0, 1, -1, 0)
    assert cli("predict", runs["detect"], "clip.mp4", "--out", "out", "--draw") == 0
    frames, played_times = played(path := Path("out/overlays/clip.mp4"))
    assert played_times == times and frames[0].shape == (68, 46, 3)
    with av.open(path) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt, context.colorspace) == ("h264", "yuv420p", 1)
        planes = next(container.decode(video=0)).to_ndarray()
    assert abs(planes[0, 0] - (16 + pixels[0, 0] @ [0.2126, 0.7152, 0.0722] * 219 / 255)) < 3
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_small_objects_get_a_video_enlarged_and_large_ones_do_not(runs, blobs, capsys):
    model = foveal.load(runs["detect"])
    frames = [np.pad(each, ((0, 192), (0, 288), (0, 0)), constant_values=60) for each in moving_square(8)]
    write_video("clip.mp4", frames)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense.Resizer, "factor", lambda self, image: self.scale or 0.25)
        for least_side, factor in ((2, "0.25"), (7, "0.50")):
            blobs.least_side = least_side
            model.write_predictions("clip.mp4", f"out-{least_side}", min_score=0.5)
            assert f"resized by {factor}" in capsys.readouterr().err
        assert [len(each) for each in model.predict("clip.mp4")] == [1] * 8
        model.scale = 0.25
        assert not any(model.predict("clip.mp4"))


def test_classes_of_frames_join_those_of_images(runs):
    model, frames = foveal.load(runs["classify"]), noise(20)
    write_video("a.mp4", frames)
    Image.fromarray(frames[0]).save("a.png")
    assert model.write_predictions(["a.png", "a.mp4"], "out", draw=True) == 2
    still, *rows = table("predictions.csv")
    assert (still["frame"], rows[19]["frame"], rows[19]["seconds"]) == ("", "20", "1.9")
    results = model.predict("a.mp4")
    assert [float(row["confidence"]) for row in rows] == pytest.approx([each.confidence for each in results], abs=1e-5)
    assert sorted(path.name for path in Path("out/overlays").iterdir()) == ["a.jpg", "a.mp4"]


def test_masks_of_frames_are_a_lossless_video(runs, monkeypatch):
    def labels_at(self, image, working):
        return Labels(image.size, pixels=2 * (np.asarray(image)[..., 0] > 150).astype(np.uint8))

    monkeypatch.setattr(type(foveal.load(runs["segment"]).predictor), "labels_at", labels_at)
    frames = moving_square(5, (67, 45))
    assert cli("predict", runs["segment"], write_video("a.mp4", frames), "--out", "out", "--draw") == 0
    (row,) = table("masks.csv")
    assert np.array_equal(played(Path("out", row["mask"]))[0], 2 * (np.array(frames) > 150))
    label = foveal.load(runs["segment"]).classes[2]
    areas = [(row["frame"], row["pixels"]) for row in table("areas.csv") if row["label"] == label]
    assert areas == [(frame, "256") for frame in "12345"]


def test_a_video_that_is_cut_short_keeps_its_frames_and_a_broken_one_is_skipped(runs, capsys):
    Path("clips").mkdir()
    path = write_video(Path("clips/a.mp4"), noise(40))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("clips/b.mp4").write_text("no video")
    code, _, said = cli_result(capsys, "predict", runs["classify"], "clips", "--out", "out", "--draw")
    assert code == 0 and "a.mp4 is damaged or cut short" in said and "b.mp4 cannot be read" in said
    assert 15 < len(table("predictions.csv")) == len(played("out/overlays/a.mp4")[0]) < 22
    assert cli("predict", runs["classify"], "clips/b.mp4", "--out", "other") == 2
    with pytest.warns(UserWarning, match="cut short"):
        assert len(foveal.load(runs["classify"]).predict(path)) == len(table("predictions.csv"))


@pytest.mark.parametrize("source", ["0", "rtsp://me:secret@door.invalid/live", "clip.mp4"])
def test_ctrl_c_leaves_whole_outputs(source, runs, blobs, camera, monkeypatch, capsys):
    original, seen = Tracker.__call__, []

    def interrupted(*arguments):
        seen.append(1)
        if len(seen) == 5:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(Tracker, "__call__", interrupted)
    write_video("clip.mp4", moving_square(30))
    command = "predict", runs["detect"], source, "--out", "out", "--track", "--draw", "--min-score", 0.5
    code, _, said = cli_result(capsys, *command)
    (overlay,), (tracks,) = Path("out/overlays").iterdir(), Path("out").glob("*.tracks.txt")
    assert code == 130 and len(played(overlay)[0]) == 5
    assert len(table("objects.csv")) == len(tracks.read_text().splitlines()) > 0
    assert "secret" not in said and not any(b"secret" in path.read_bytes() for path in Path("out").glob("*.*"))
    if source == "clip.mp4":
        assert (cli(*command), len(table("objects.csv"))) == (0, 30)
        assert (cli(*command), len(seen)) == (0, 35)


def test_a_camera_streams_in_python(runs, camera):
    model = foveal.load(runs["classify"])
    with pytest.raises(foveal.UsageError, match="stream=True"):
        model.predict(0)
    results = model.predict(0, stream=True)
    first, second = next(results), next(results)
    results.close()
    assert first.path == "camera 0" and first.frame < second.frame and first.plot().width >= 96


@pytest.mark.parametrize(
    ("task", "arguments", "cause"),
    [
        ("classify", ["a.mp4", "--track"], "--track is not for"),
        ("detect", ["a.png", "--track"], "the inputs have none"),
        ("detect", ["0", "a.png"], "the only input"),
        ("detect", ["b.mp4"], "b.mp4 does not exist"),
        ("segment", ["a.mp4", "--probabilities"], "for still images"),
        ("outline", ["a.mp4", "--boxes", "a.png"], "is a video"),
    ],
)
def test_what_does_not_go_together_is_refused(task, arguments, cause, runs, camera, capsys):
    write_video("a.mp4", noise(2))
    Image.new("RGB", (8, 8)).save("a.png")
    code, _, said = cli_result(capsys, "predict", runs[task], *arguments, "--out", "out")
    assert code == 2 and cause in said and not Path("out").exists()


@pytest.mark.parametrize("module", ["av", "edgefirst"])
def test_a_missing_extra_is_named(module, runs, monkeypatch, capsys):
    write_video("a.mp4", noise(2))
    monkeypatch.setitem(sys.modules, module, None)
    code, _, said = cli_result(capsys, "predict", runs["detect"], "a.mp4", "--out", "out", "--track")
    assert code == 2 and "foveal[video]" in said


def test_a_folder_of_images_leaves_its_videos_out_unless_they_are_tracked(runs, blobs, capsys):
    Path("mixed").mkdir()
    write_video("mixed/a.mp4", frames := moving_square(3))
    Image.fromarray(frames[0]).save("mixed/b.png")
    for flags, name, left in (((), "b.png", "1 video"), (("--track",), "a.mp4", "1 image")):
        _, _, said = cli_result(capsys, "predict", runs["detect"], "mixed", "--out", "out", *flags)
        assert Path(table("objects.csv")[0]["path"]).name == name and f"also has {left}" in said


def test_frames_that_come_in_one_reused_image_are_tracked_each_as_it_was(runs, blobs):
    def reused():
        image = Image.new("RGB", (96, 64))
        for frame in moving_square(3):
            image.paste(Image.fromarray(frame))
            yield image

    model = foveal.load(runs["detect"])
    model.min_score = 0.5
    assert [each.xyxy[0, 0] for each in model.predict(reused(), track=True)] == [0, 2, 4]


def test_urls_that_differ_in_their_query_are_different_inputs(runs, monkeypatch, capsys):
    """Every URL opens one file on the disk."""
    path, open_file = write_video("a.mp4", noise(2)), av.open
    monkeypatch.setattr(av, "open", lambda *_, **__: open_file(path))
    files = [f"https://files.invalid/a.mp4?id={own}&key=secret" for own in "121"]
    code, _, said = cli_result(capsys, "predict", runs["classify"], *files, "--out", "out")
    names = [row["path"] for row in table("predictions.csv")]
    assert (code, len(names), len(set(names))) == (0, 4, 2) and "secret" not in said + "".join(names)
    streams = [f"rtsp://door.invalid/live?channel={own}" for own in "12"]
    code, _, said = cli_result(capsys, "predict", runs["classify"], *streams, "--out", "out")
    assert code == 2 and "the only input" in said


def test_files_that_a_video_no_longer_gets_are_named(runs, blobs, capsys):
    command = "predict", runs["detect"], write_video("a.mp4", moving_square(3)), "--out", "out"
    assert cli(*command, "--track", "--draw") == 0
    code, _, said = cli_result(capsys, *command, "--draw")
    assert code == 0 and "keeps a.counts.csv, a.tracks.txt from an earlier command" in said
