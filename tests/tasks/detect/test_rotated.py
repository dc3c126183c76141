"""`detect --rotated` from a set of rotated boxes to its predictions, its exported file and the runs that follow it."""

import csv
import json
import tomllib

import numpy as np
import pytest
import torch
import turned
from photos import cli, cli_json
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import foveal
from foveal.datasets.generated import write_harbours, write_scenes
from foveal.labels import rectangles
from foveal.tasks import TASKS

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "val_every": 10**6}
TINY |= {"flip": True, "width": 48, "batch_size": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_harbours(root := tmp_path_factory.mktemp("harbours"), images=64, side=64)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """No flag says that it is rotated."""
    return foveal.train("detect", data, out=tmp_path_factory.mktemp("run"), steps=150, size=64, **TINY).folder


def is_rotated(run):
    return foveal.load(run).predictor.signature().outputs[-1] == "corners"


def write_boxes(root, rows_of, size=(200, 150), count=6):
    """Each image has white rectangles on black, which are labelled by their polygons alone."""
    (root / "annotations").mkdir(parents=True)
    for split, numbers in (("train", range(1, count)), ("val", [0])):
        (root / "images" / split).mkdir(parents=True)
        coco = {"categories": [{"id": 1, "name": "box"}], "images": [], "annotations": []}
        for number in numbers:
            image = Image.new("RGB", size)
            for outline in (turned.rectangle(*row) for row in rows_of(number)):
                ImageDraw.Draw(image).polygon((outline - 0.5).round().ravel().tolist(), "white")
                entry = {"id": len(coco["annotations"]), "image_id": number, "category_id": 1}
                coco["annotations"].append(entry | {"segmentation": [outline.ravel().tolist()]})
            image.save(root / "images" / split / f"{number}.png")
            coco["images"].append({"id": number, "file_name": f"{number}.png", "width": size[0], "height": size[1]})
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    return root


@pytest.mark.parametrize(("sides", "degrees"), [((24, 24), 20), ((24, 24), 45), ((40, 12), 89), ((40, 12), -89)])
def test_it_finds_the_angle_of_squares_and_of_boxes_near_a_quarter_turn(sides, degrees, run):
    image, wanted = (
        Image.new("RGB", (64, 64), (50, 50, 50)),
        turned.rectangle(32, 32, *np.multiply(sides, 0.7), degrees),
    )
    ImageDraw.Draw(image).polygon(wanted.ravel().tolist(), (220, 200, 180))
    (found,) = foveal.load(run).predictor.with_options(min_score=0)([image])
    x, y = found.objects.corners[0, 1] - found.objects.corners[0, 0]
    assert abs((np.degrees(np.arctan2(y, x)) - degrees + 45) % 90 - 45) < 10
    assert turned.iou(found.objects.corners[0], wanted) > 0.6


def test_it_scores_and_writes_rotated_boxes(run, data, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", run, data)
    assert metrics["box_ap50"] > 0.5
    assert cli("predict", run, data / "images/val", "--out", tmp_path, "--draw") == 0
    written = json.loads((tmp_path / "annotations.json").read_text())["annotations"]
    assert len(written) == metrics["predicted"]
    turned.assert_tidy(np.reshape([each["corners"] for each in written], (-1, 4, 2)))
    assert "<img" in (run / "report.html").read_text().split("Misses, largest first")[1]


def test_the_table_of_corners_has_every_box(run, data, tmp_path):
    model, images = foveal.load(run), sorted((data / "images/val").iterdir())[:3]
    model.write_predictions(images, tmp_path)
    wanted = np.concatenate([each.corners for each in model.predict(images)]).reshape(-1, 8)
    written = np.loadtxt(tmp_path / "corners.csv", delimiter=",", skiprows=1, usecols=range(5, 13))
    assert len(wanted) and written == pytest.approx(wanted)


def test_its_file_gives_the_same_corners(run, data, tmp_path):
    file = tmp_path / "model.onnx"
    assert foveal.export(run, file)["difference"] is not None
    images = sorted((data / "images/val").iterdir())[:3]
    found, wanted = (np.concatenate([each.corners for each in foveal.load(at).predict(images)]) for at in (file, run))
    assert len(wanted) and found == pytest.approx(wanted, abs=0.05)


def test_polygons_are_rotated_only_on_request_and_the_student_inherits_that(tmp_path, capsys):
    write_scenes(data := tmp_path / "data", images=6, side=64)
    upright, teacher = (
        foveal.train("detect", data, out=tmp_path / str(rotated), steps=1, rotated=rotated, **TINY).folder
        for rotated in (None, True)
    )
    assert not is_rotated(upright) and is_rotated(teacher)
    (unlabelled := tmp_path / "new").mkdir()
    Image.effect_noise((64, 64), 50).convert("RGB").save(unlabelled / "new.png")
    settings = TINY | {"steps": 2, "unlabelled": unlabelled, "turn": True}
    assert is_rotated(foveal.train("detect", data, out=tmp_path / "student", teacher=teacher, **settings).folder)
    with pytest.raises(foveal.UsageError, match="finds upright boxes"):
        foveal.distill(upright, out=tmp_path / "refused", rotated=True, **settings)
    assert cli("check", "detect", data, "--rotated", "--json") == 0


def test_runs_of_either_kind_start_from_the_other(run, data, tmp_path):
    settings = TINY | {"steps": 1, "lr": 1e-9, "max_images": 12}
    upright = foveal.train("detect", data, out=tmp_path / "upright", init=run, rotated=False, **settings).folder
    again = foveal.train("detect", data, out=tmp_path / "again", init=upright, **settings).folder
    assert not is_rotated(upright) and is_rotated(again)
    old, new = (load_file(each / "model.safetensors") for each in (run, again))
    for name in ("refiner.edges.weight", "proposer.classes.0.weight"):
        torch.testing.assert_close(new[name], old[name])


@pytest.mark.parametrize("views", [0, 8])
def test_a_crop_s_boxes_pixels_and_tokens_line_up_however_it_is_turned(views, tmp_path):
    """Each stand-in token is the brightness of its patch."""
    data = write_boxes(tmp_path / "data", lambda at: [(60 + 15 * at, 50 + 10 * at, 90, 40, 35 * at)])
    settings = TINY | {"model": "dinov2-small", "blocks": 1, "views": views, "colour": 0, "crop_size": 128}
    config = TASKS["detect"].config(out=tmp_path / "run", steps=1, rotated=True, turn=True, mosaic=0, **settings)
    foveal.Trainer(task := TASKS["detect"].task_on(data), config).fit()

    def brightness(encoder, images, *_, **__):
        return [torch.nn.functional.avg_pool2d(images[at] / 255, 16).permute(1, 2, 0) for at in range(len(images))]

    task.cached_tokens = brightness
    crops = task.stage_data(None, with_unlabelled=False)[0]
    np.random.seed(0)
    for crop in (crops[at % len(crops)] for at in range(40)):
        drawn = Image.new("1", (128, 128))
        for corners in rectangles.as_corners(crop.xyxy.numpy()):
            ImageDraw.Draw(drawn).polygon((corners - 0.5).round().ravel().tolist(), 1)
        is_white = (crop.image[0] > 184).numpy()
        assert (np.asarray(drawn) != is_white).sum() < 100 + 0.12 * is_white.sum()
        if views:
            assert np.abs(crop.tokens[..., 0].numpy() - is_white.reshape(8, 16, 8, 16).mean((1, 3))).max() < 0.5


@pytest.mark.parametrize(("spread", "expected"), [(37, True), (0.5, False)])
def test_images_are_turned_only_if_their_boxes_lie_every_way(spread, expected, tmp_path):
    def rows_of(at):
        return [(25 + 50 * x, 25 + 20 * at, 40, 10, spread * (4 * at + x)) for x in range(4)]

    data = write_boxes(tmp_path / "data", rows_of)
    run = foveal.train("detect", data, out=tmp_path / "run", steps=1, rotated=True, scale=1, **TINY).folder
    assert tomllib.loads((run / "config.toml").read_text())["turn"] == expected


def test_an_audit_judges_rotated_boxes(data, tmp_path):
    settings = {name: TINY[name] for name in ("model", "pretrained", "device")}
    summary = foveal.audit("detect", data, out=tmp_path, steps=6, size=64, max_images=12, **settings)
    with (tmp_path / "suspects.csv").open() as file:
        assert len(list(csv.DictReader(file))) == sum(summary["suspects"].values())
