"""What `Model.predict` takes, and what its results can do."""

import csv
import dataclasses
import io
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import torch
from films import noise, write_video
from PIL import Image, ImageSequence

import foveal
from foveal.labels.masks import encode
from foveal.predict import origin

PIXELS = noise(1)[0] // np.array([1, 2, 4], np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/more").mkdir(parents=True)
    for name in ("2.png", "10.png", "more/1.png"):
        Image.fromarray(PIXELS).save(f"photos/{name}")


@pytest.fixture
def classifier(runs):
    return foveal.load(runs["classify"])


def test_every_form_of_an_image_gives_one_result(classifier):
    (expected,) = classifier.predict("photos/2.png")
    floats = (TENSOR / 255).requires_grad_()
    for image in (Path("photos/2.png").read_bytes(), PIXELS[None], TENSOR, TENSOR[None], floats, floats.double()):
        assert classifier.predict(image) == [expected]
    for image in (PIXELS[..., ::-1], TENSOR.flip(0), "photos/2.png", Image.fromarray(PIXELS)):
        assert classifier.predict(image, bgr=True) == [expected]
    assert classifier.predict(PIXELS[..., ::-1]) != [expected]
    assert len(classifier.predict([torch.stack([floats.bfloat16()] * 3), TENSOR[:1]])) == 4


def test_outlines_take_tensors_and_opencv_s_arrays(runs):
    model, boxes = foveal.load(runs["outline"]), [[(5, 5, 30, 30)]]
    assert (
        model.predict(TENSOR, boxes)
        == model.predict(PIXELS[..., ::-1], boxes, bgr=True)
        == model.predict(PIXELS, boxes)
    )


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (torch.from_numpy(PIXELS), {}, "channels first"),
        (TENSOR.float(), {}, "floats from 0 to 1"),
        ((TENSOR / 255 - 0.45) / 0.22, {}, "do not normalise"),
        (TENSOR * torch.nan, {}, "floats from 0 to 1"),
        (TENSOR.long(), {}, "int64"),
        (TENSOR.numpy(), {}, r"shape \[3, 48, 64\]"),
        (b"no image", {}, "The image cannot be read"),
        (None, {}, "not NoneType"),
        ("photos", {"track": True}, "keypoints or instances"),
    ],
)
def test_what_is_ambiguous_is_refused(given, options, cause, classifier):
    with pytest.raises(foveal.UsageError, match=cause):
        classifier.predict(given, **options)


def test_one_image_cannot_be_tracked(runs):
    with pytest.raises(foveal.UsageError, match="within one call"):
        foveal.load(runs["detect"]).predict(PIXELS, track=True)


def test_a_folder_gives_its_readable_images_in_order_with_their_paths(classifier):
    Path("photos/3.png").touch()
    with pytest.warns(UserWarning, match=r"3\.png cannot be read"):
        results = classifier.predict("photos")
    assert [each.path.as_posix() for each in results] == ["photos/2.png", "photos/10.png", "photos/more/1.png"]
    with pytest.raises(foveal.UsageError, match=r"3\.png"):
        classifier.predict(["photos/3.png"])


def test_a_stream_takes_no_more_than_it_gives(classifier):
    numbers = itertools.count()
    results = classifier.predict((PIXELS for _ in numbers), stream=True)
    assert next(results) == next(results) and next(numbers) == 2


def test_old_results_let_go_of_their_images_and_find_them_again(classifier, monkeypatch):
    monkeypatch.setattr(origin, "_RECENT_BYTES", 200_000)
    array = PIXELS.copy()
    write_video("a.mp4", noise(3))
    results = classifier.predict(["photos/2.png", "a.mp4", array])
    array[:] = 0
    pictures = [each.plot() for each in results]
    assert pictures[0] == pictures[-1] != pictures[1] != pictures[2]
    classifier.predict([PIXELS] * 4)
    monkeypatch.chdir("photos")
    *in_files, in_memory = results
    assert [each.plot() for each in in_files] == pictures[:-1]
    with pytest.raises(foveal.UsageError, match=r"plot\(image\)"):
        in_memory.plot()
    assert in_memory._repr_png_() is None and in_memory.plot(PIXELS[..., ::-1], bgr=True) == pictures[-1]


@pytest.mark.parametrize("task", ["classify", "detect", "segment", "instances"])
def test_a_result_shows_what_the_command_writes(task, runs):
    model = foveal.load(runs[task])
    if has_objects := task in ("detect", "instances"):
        model.min_score = 0
    (result,) = model.predict("photos/2.png")
    model.write_predictions("photos/2.png", "out", draw=True)
    result.plot().save(plotted := io.BytesIO(), "JPEG", quality=85)
    assert plotted.getvalue() == Path("out/overlays/2.jpg").read_bytes()
    assert Image.open(io.BytesIO(result._repr_png_())).size == result.plot().size
    assert len(repr(result)) < 100 and f"{type(result).__name__} of 2.png" in repr(result)
    copy = pickle.loads(pickle.dumps(result))
    assert (copy, copy.path, copy.plot()) == (result, result.path, result.plot())

    name = "objects.csv" if has_objects else "areas.csv" if task == "segment" else "predictions.csv"
    rows, frame = list(csv.DictReader(Path("out", name).read_text().splitlines())), result.to_pandas()
    assert len(frame) == (len(model.classes) if task == "classify" else len(rows))
    for row, own in zip(rows, frame.to_dict("records"), strict=False):
        assert own.keys() >= row.keys() and own["label"] == row.pop("label") and own["path"] == "photos/2.png"
        assert row.pop("unfamiliar", "none") == str(own.get("unfamiliar")).lower()
        assert all(float(row[key]) == pytest.approx(own[key], abs=1e-4) for key in row if key != "path" and row[key])

    converted = result.to_supervision()
    if task == "classify":
        assert model.classes[converted.get_top_k(1)[0][0]] == result.label
        assert json.loads(json.dumps(dataclasses.asdict(result))).keys() >= {"label", "confidence", "probabilities"}
    else:
        assert [model.classes[at] for at in converted.class_id] == list(converted.data["class_name"])
        sv.BoxAnnotator().annotate(PIXELS.copy(), converted)


def test_objects_as_columns_and_in_supervision():
    mask = np.zeros((48, 64), bool)
    mask[4:10, 20:30] = True
    result = foveal.Instances([foveal.Instance("cat", 7, 0.5, encode(mask), track_id=3)], (64, 48))
    assert (result.xyxy.tolist(), result.scores.tolist(), result.labels) == ([[20, 4, 30, 10]], [0.5], ["cat"])
    converted = result.to_supervision()
    assert np.array_equal(converted.mask, [mask]) and (converted.tracker_id.tolist(), converted.area[0]) == ([3], 60)
    assert repr(result) == "<Instances: 1 cat>" and result.to_pandas().loc[0, ["track", "area"]].tolist() == [3, 60]
    nothing = foveal.Detections([], (64, 48))
    assert nothing.xyxy.shape == (0, 4) and len(nothing.to_supervision()) == len(nothing.to_pandas()) == 0


def test_an_open_file_is_read_whole(classifier):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    assert classifier.predict(file) == classifier.predict([file]) == classifier.predict(PIXELS)
    with Path("photos/2.png").open() as text, pytest.raises(foveal.UsageError, match="open as text"):
        classifier.predict(text)


def test_an_image_that_its_iterator_changes_is_plotted_as_it_was(classifier):
    frames = [Image.new("L", (64, 48), grey) for grey in (40, 120, 200)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:])
    with Image.open("a.gif") as gif:
        results = classifier.predict(ImageSequence.Iterator(gif))
    assert [each.plot() for each in results] == [each.plot() for each in classifier.predict(frames)]

    (result,) = classifier.predict(buffer := bytearray(Path("photos/2.png").read_bytes()))
    buffer.clear()
    assert result.plot() == classifier.predict(PIXELS)[0].plot()


def test_a_folder_s_broken_video_is_skipped(classifier):
    Path("clips").mkdir()
    Path("clips/a.mp4").write_text("no video")
    write_video("clips/b.mp4", noise(2))
    with pytest.warns(UserWarning, match=r"a\.mp4 cannot be read"):
        assert [each.frame for each in classifier.predict("clips")] == [1, 2]
    with pytest.raises(foveal.UsageError, match=r"a\.mp4 cannot be read"):
        classifier.predict("clips/a.mp4")
