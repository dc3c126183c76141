"""`detect` from a set of boxes to its scores, its files and its report."""

import csv
import json
import shutil
import tomllib

import cv2
import numpy as np
import pytest
import torch
from photos import cli, cli_json
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from sided import lungs, write_masks
from toy import last_bytes

import foveal
from foveal.datasets.generated import write_scenes
from foveal.labels import boxes
from foveal.recipe.boxes.data import IGNORED
from foveal.tasks import TASKS

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "val_every": 10**6}
FROZEN = TINY | {"model": "dinov2-small", "blocks": 1, "views": 2, "width": 24}
IDS = {1: 0, 2: 7, 3: 3, 4: 90}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Only boxes, with category ids that have gaps and a 0, a crowd, and an image with no objects."""
    write_scenes(root := tmp_path_factory.mktemp("coco"), images=96, side=64)
    for path in (root / "annotations").iterdir():
        coco = json.loads(path.read_text())
        coco["categories"] = [each | {"id": IDS[each["id"]]} for each in coco["categories"]]
        coco["annotations"] = [
            {key: each[key] for key in ("id", "image_id", "bbox")}
            | {"category_id": IDS[each["category_id"]], "area": each["bbox"][2] * each["bbox"][3], "iscrowd": at == 0}
            for at, each in enumerate(coco["annotations"])
            if each["image_id"] != 1
        ]
        path.write_text(json.dumps(coco))
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return foveal.train("detect", data, out=tmp_path_factory.mktemp("run"), steps=120, ema=0.8, **TINY).folder


def write_yolo(root, split, scenes, names):
    """`scenes` are pairs of an image and its rows of class, left, top, right and bottom."""
    for number, (image, rows) in enumerate(scenes):
        for folder in ("images", "labels"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        image.save(root / "images" / split / f"{split}{number}.png")
        shares = [np.hstack([boxes.centres(row[1:]), boxes.sides(row[1:])]) / np.tile(image.size, 2) for row in rows]
        lines = [f"{row[0]:.0f} {' '.join(map(str, share))}\n" for row, share in zip(rows, shares, strict=True)]
        (root / "labels" / split / f"{split}{number}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n")
    return root


def cells(generator, across, down):
    """Round cells on a jittered grid, each with a nucleus at its very centre."""
    image = Image.fromarray(generator.normal(60, 10, (down * 32, across * 32, 3)).astype(np.uint8))
    rows = []
    for centre in np.indices((across, down)).reshape(2, -1).T * 32 + generator.uniform(14, 18, (across * down, 2)):
        for class_id, radius, colour in ((0, generator.uniform(12, 14), "salmon"), (1, 5, "navy")):
            rows.append(np.hstack([class_id, centre - radius, centre + radius]))
            ImageDraw.Draw(image).ellipse((rows[-1][1:] - (0, 0, 1, 1)).round().tolist(), colour)
    return image, rows


def test_ap_equals_pycocotools_on_the_written_file(run, data, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", run, data)
    assert cli("predict", run, data / "images/val", "--out", tmp_path, "--min-score", 0) == 0
    truth = COCO(data / "annotations/instances_val.json")
    written = json.loads((tmp_path / "annotations.json").read_text())
    ids = {image["file_name"]: image["id"] for image in truth.dataset["images"]}
    own_ids = {image["id"]: ids[image["file_name"].rpartition("/")[2]] for image in written["images"]}
    found = [each | {"image_id": own_ids[each["image_id"]]} for each in written["annotations"]]
    oracle = COCOeval(truth, truth.loadRes(found), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [metrics[f"box_ap{each}"] for each in ("", "50", "75", "_small")] == pytest.approx(
        oracle.stats[:4], abs=1e-6
    )
    assert metrics["box_ap50"] > 0.4
    assert list(metrics["per_class"]) == foveal.load(run).classes
    assert {each["name"]: each["id"] for each in written["categories"]}["star"] == 90


def test_by_default_val_gets_as_many_objects_as_it_has(run, data, tmp_path):
    model = foveal.load(run)
    metrics = model.evaluate(data)
    assert metrics["predicted"] == metrics["objects"] > 20
    assert cli("predict", run, data / "images/val", "--out", tmp_path, "--draw") == 0
    rows = list(csv.DictReader((tmp_path / "objects.csv").read_text().splitlines()))
    assert min(float(row["score"]) for row in rows) >= model.min_score
    assert len(list((tmp_path / "overlays").iterdir())) == metrics["samples"]

    results = model.predict(sorted((data / "images/val").iterdir()))
    found = [each for result in results for each in result.objects]
    assert isinstance(results[0], foveal.Detections) and isinstance(found[0], foveal.Detection)
    assert [(each.label, *each.box_xywh) for each in found] == [
        (row["label"], *(pytest.approx(float(row[key])) for key in ("x", "y", "width", "height"))) for row in rows
    ]
    model.min_score = 0.05
    assert model.evaluate(data)["predicted"] > metrics["predicted"]


def test_the_report_has_curves_confusions_and_mistakes(run):
    page = (run / "report.html").read_text()
    assert "Precision against recall" in page and "<tr><th>background</th>" in page
    misses, alarms = page.split("Misses, largest first")[1].split("False alarms, surest first")
    assert "<img" in misses and "<img" in alarms


def test_thousands_of_nested_objects_in_a_large_image_are_all_found_and_scored(tmp_path):
    generator = np.random.default_rng(0)
    write_yolo(tmp_path / "data", "train", [cells(generator, 4, 4) for _ in range(12)], ["cell", "nucleus"])
    write_yolo(tmp_path / "data", "val", [cells(generator, 4, 4) for _ in range(4)], ["cell", "nucleus"])
    write_yolo(tmp_path / "data", "test", [cells(generator, 36, 28)], ["cell", "nucleus"])
    (tmp_path / "data/data.yaml").open("a").write("test: images/test\n")
    settings = TINY | {"steps": 100, "scale": 1, "width": 48, "batch_size": 4, "flip": True}
    model = foveal.load(foveal.train("detect", tmp_path / "data", out=tmp_path / "run", **settings).folder)
    metrics = model.evaluate(tmp_path / "data", "test", scale=1)
    assert metrics["objects"] == 2016 and metrics["box_ap50"] > 0.9


def test_classes_that_differ_by_side_are_not_mirrored(tmp_path):
    for name, labels, expected in (("sided", (1, 2), False), ("alike", (1, 1), True)):
        masks = write_masks(tmp_path / name, lungs, labels, count=15)
        run = foveal.train("detect", masks, out=tmp_path / f"{name}-run", steps=1, **TINY)
        assert tomllib.loads((run.folder / "config.toml").read_text())["flip"] == expected


@pytest.mark.parametrize("views", [0, 1, 3])
def test_a_crop_s_boxes_pixels_and_tokens_line_up(views, tmp_path):
    """Each image is one white box on black, and each stand-in token is the brightness of its patch."""
    generator, scenes = np.random.default_rng(0), []
    for _ in range(6):
        corner = generator.integers(0, (120, 70))
        xyxy = np.hstack([corner, corner + generator.integers(50, 80, 2)])
        (image := Image.new("RGB", (200, 150))).paste("white", tuple(xyxy))
        scenes.append((image, [np.hstack([0, xyxy])]))
    write_yolo(tmp_path / "data", "train", scenes[:5], ["box"])
    task = TASKS["detect"].task_on(write_yolo(tmp_path / "data", "val", scenes[5:], ["box"]))
    settings = FROZEN | {"views": views, "steps": 1, "flip": True, "colour": 0, "crop_size": 128, "mosaic": 0.5}
    foveal.Trainer(task, TASKS["detect"].config(out=tmp_path / "run", **settings)).fit()

    class Brightness:
        def cached_tokens(self, encoder, images, *_, **__):
            pooled = (torch.nn.functional.avg_pool2d(images[at] / 255, 16) for at in range(len(images)))
            return [each.permute(1, 2, 0) for each in pooled]

    task.cached_tokens = Brightness().cached_tokens
    crops = task.stage_data(None, with_unlabelled=False)[0]
    np.random.seed(0)
    for crop in (crops[at % len(crops)] for at in range(40)):
        is_white = (crop.image[0] > 184).numpy()
        drawn = np.zeros((128, 128), bool)
        for left, top, right, bottom in crop.xyxy.round().int().tolist():
            drawn[top:bottom, left:right] = True
        assert not cv2.erode((drawn != is_white).astype(np.uint8), np.ones((3, 3))).any()
        assert (crop.class_id == IGNORED).tolist() == sorted((crop.class_id == IGNORED).tolist())
        if views:
            assert np.abs(crop.tokens[..., 0].numpy() - drawn.reshape(8, 16, 8, 16).mean((1, 3))).max() < 0.5


def test_a_run_on_cached_tokens_resumes_bit_identically(data, tmp_path, crash_at):
    settings = FROZEN | {"steps": 6, "checkpoint_every": 4, "max_images": 12}
    whole = foveal.train("detect", data, out=tmp_path / "whole", **settings)
    for step in (2, 5):  # before and after the first checkpoint that holds the fitted components
        with crash_at(step):
            foveal.train("detect", data, out=tmp_path / str(step), **settings)
        shutil.rmtree(tmp_path / str(step) / "cache")
        assert last_bytes(foveal.resume(tmp_path / str(step)).folder) == last_bytes(whole.folder)


def test_training_on_from_a_run_keeps_its_components_and_its_classes_rows(data, tmp_path):
    run = foveal.train("detect", data, out=tmp_path / "first", **FROZEN | {"steps": 2, "max_images": 12}).folder
    shutil.copytree(data, fewer := tmp_path / "data")
    for path in (fewer / "annotations").iterdir():
        coco = json.loads(path.read_text())
        coco["categories"] = [each for each in coco["categories"] if each["id"] != 0]
        coco["annotations"] = [each for each in coco["annotations"] if each["category_id"] != 0]
        path.write_text(json.dumps(coco))
    later = foveal.train(
        "detect", fewer, out=tmp_path / "run", init=run, steps=1, lr=1e-9, views=0, device="cpu"
    ).folder
    old, new = (load_file(each / "model.safetensors") for each in (run, later))
    rows = [foveal.load(run).classes.index(name) for name in foveal.load(later).classes]
    assert len(rows) == 3 and new["encoder.components"].equal(old["encoder.components"])
    for name in ("refiner.classes.weight", "proposer.classes.0.weight"):
        torch.testing.assert_close(new[name], old[name][rows])


@pytest.mark.parametrize("model", ["test_vit", "hrnet_w18_small", "test_convnext"])
def test_any_backbone_trains(model, data, tmp_path):
    settings = TINY | {"model": model, "max_images": 6, "batch_size": 2}
    assert foveal.train("detect", data, out=tmp_path, steps=1, **settings).steps == 1


def test_a_run_of_another_task_lends_its_backbone(data, tmp_path):
    write_scenes(tmp_path / "masks", images=8, side=64)
    first = foveal.train("instances", tmp_path / "masks", out=tmp_path / "first", steps=1, **TINY).folder
    later = foveal.train("detect", data, out=tmp_path / "later", init=first, steps=1, lr=1e-9, seed=1, **TINY).folder
    old, new = (load_file(each / "model.safetensors") for each in (first, later))
    (name,) = (name for name in old if name.endswith("backbone.conv1.0.weight"))
    torch.testing.assert_close(new["encoder.backbone.conv1.0.weight"], old[name])


def test_a_val_with_no_objects_keeps_the_last_weights_and_says_so(tmp_path):
    write_yolo(tmp_path / "data", "train", [cells(np.random.default_rng(at), 2, 2) for at in range(3)], ["a", "b"])
    write_yolo(tmp_path / "data", "val", [(Image.effect_noise((64, 64), 30).convert("RGB"), [])], ["a", "b"])
    run = foveal.train("detect", tmp_path / "data", out=tmp_path / "run", **TINY | {"steps": 3, "val_every": 1})
    best, last = (load_file(run.folder / f"{name}.safetensors") for name in ("model", "last"))
    assert best["refiner.mix.0.weight"].equal(last["refiner.mix.0.weight"])
    assert (run.folder / "report.html").read_text().count("rest on 0 objects") == 1
