import json
import shutil

import numpy as np
import pytest
from photos import cli, cli_json
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import last_bytes, records

import foveal
from foveal.datasets.generated import draw_scene, write_scenes
from foveal.predict.tiles import tiles_of

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "lr": 0.01}
IDS = {1: 0, 2: 7, 3: 3, 4: 90}


@pytest.fixture(scope="module")
def masks_data(tmp_path_factory):
    """Index masks of several sizes, with a band of void."""
    root, generator = tmp_path_factory.mktemp("masks"), np.random.default_rng(0)
    for split, count in (("train", 10), ("val", 5)):
        for number in range(count):
            image, (circle, star) = draw_scene(generator, 60 + 3 * number, ["circle", "star"], (0.2, 0.3))
            mask = (circle + 2 * star).astype(np.uint8)
            mask[:5] = 255
            for kind, picture in (("images", image), ("masks", Image.fromarray(mask))):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
                picture.crop((0, 0, picture.width, 57)).save(root / kind / split / f"{split}{number}.png")
    (root / "classes.txt").write_text("ground\n<b>\nstar\n")
    return root


@pytest.fixture(scope="module")
def coco_data(tmp_path_factory):
    """Category ids with gaps and a 0, a crowd, and an image with no objects."""
    root = tmp_path_factory.mktemp("coco")
    write_scenes(root, images=48, side=64)
    for path in (root / "annotations").iterdir():
        coco = json.loads(path.read_text())
        coco["categories"] = [each | {"id": IDS[each["id"]]} for each in coco["categories"]]
        kept = [each for each in coco["annotations"] if each["image_id"] != 1]
        coco["annotations"] = [each | {"category_id": IDS[each["category_id"]]} for each in kept]
        coco["annotations"][0]["iscrowd"] = 1
        path.write_text(json.dumps(coco))
    return root


@pytest.fixture(scope="module")
def segment_run(masks_data, tmp_path_factory):
    return foveal.train(
        "segment", masks_data, out=tmp_path_factory.mktemp("run"), steps=70, val_every=99, **TINY
    ).folder


@pytest.fixture(scope="module")
def instances_run(coco_data, tmp_path_factory):
    return foveal.train(
        "instances", coco_data, out=tmp_path_factory.mktemp("run"), steps=150, val_every=999, **TINY
    ).folder


def test_semantic_metrics_equal_scikit_learn_s_on_the_written_masks(segment_run, masks_data, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", segment_run, masks_data)
    assert cli("predict", segment_run, masks_data / "images/val", "--out", tmp_path, "--draw") == 0
    paths = sorted((masks_data / "masks/val").iterdir())
    truth, predicted = (
        np.concatenate([np.asarray(Image.open(folder / path.name)).ravel() for path in paths])
        for folder in (masks_data / "masks/val", tmp_path / "masks")
    )
    truth, predicted = truth[truth != 255], predicted[truth != 255]
    assert metrics["samples"] == len(list((tmp_path / "overlays").iterdir())) == 5
    assert 0.35 < metrics["miou"] == pytest.approx(sk.jaccard_score(truth, predicted, average="macro"))
    assert metrics["fw_iou"] == pytest.approx(sk.jaccard_score(truth, predicted, average="weighted"))
    assert metrics["pixel_accuracy"] == pytest.approx(sk.accuracy_score(truth, predicted))
    assert metrics["class_accuracy"] == pytest.approx(sk.balanced_accuracy_score(truth, predicted))
    ious = [scores["iou"] for scores in metrics["per_class"].values()]
    assert ious == pytest.approx(sk.jaccard_score(truth, predicted, average=None))
    assert "&lt;b&gt;" in (segment_run / "report.html").read_text()


def test_mask_ap_equals_pycocotools_on_the_written_annotations(instances_run, coco_data, tmp_path, capsys):
    metrics = cli_json(capsys, "eval", instances_run, coco_data)
    assert (
        cli("predict", instances_run, coco_data / "images/val", "--out", tmp_path, "--min-score", 0.01, "--draw") == 0
    )
    written, truth = (
        json.loads((tmp_path / "annotations.json").read_text()),
        COCO(coco_data / "annotations/instances_val.json"),
    )
    assert {each["id"]: each["name"] for each in written["categories"]} == {k: v["name"] for k, v in truth.cats.items()}
    by_name = {image["file_name"]: number for number, image in truth.imgs.items()}
    ids = {image["id"]: by_name[image["file_name"].rpartition("/")[2]] for image in written["images"]}
    results = [each | {"image_id": ids[each["image_id"]]} for each in written["annotations"]]
    evaluation = COCOeval(truth, truth.loadRes(results), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert [metrics[key] for key in ("mask_ap", "mask_ap50", "mask_ap75")] == pytest.approx(evaluation.stats[:3])
    assert metrics["mask_ap50"] > 0.1
    # The background is left out, since a model that finds no object at all gets most of it right.
    assert np.mean([scores["iou"] for scores in metrics["per_class"].values()]) > 0.1


def test_tensorboard_shows_pictures_class_scores_and_pyramids(instances_run):
    board = EventAccumulator(str(instances_run / "tensorboard")).Reload()
    metrics = json.loads((instances_run / "result.json").read_text())["metrics"]
    assert board.Scalars("Classes: mask_ap/star")[-1].value == pytest.approx(metrics["per_class"]["star"]["mask_ap"])
    assert sum("pyramids/stride" in tag for tag in board.Tags()["scalars"]) == 3
    (picture,) = board.Images(board.Tags()["images"][0])
    assert picture.width > 2.7 * picture.height  # the image, the truth and the prediction, below their names


def test_eval_matches_classes_by_name(segment_run, masks_data, tmp_path):
    other = shutil.copytree(masks_data, tmp_path / "other")
    (other / "classes.txt").write_text("star\nground\n<b>\n")
    for path in (other / "masks").rglob("*.png"):
        mask = np.asarray(Image.open(path))
        Image.fromarray(np.where(mask == 255, 255, (mask + 1) % 3).astype(np.uint8)).save(path)
    model = foveal.load(segment_run)
    assert model.evaluate(other) == model.evaluate(masks_data)


def test_images_with_one_stem_get_a_mask_each(segment_run, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for name, size in (("a.png", (40, 30)), ("A.jpg", (1, 1)), ("a-2.png", (700, 9))):
        Image.new("RGB", size).save(tmp_path / "in" / name)
    assert cli("predict", segment_run, tmp_path / "in", "--out", tmp_path / "out", "--draw") == 0
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "out/masks").iterdir()}
    assert sizes == {"A.png": (1, 1), "a-2.png": (700, 9), "a-3.png": (40, 30)}
    assert "named a-3" in capsys.readouterr().err


def test_predictions_replace_earlier_ones_but_never_labels(segment_run, masks_data, tmp_path, capsys):
    assert [cli("predict", segment_run, masks_data / "images/val", "--out", tmp_path) for _ in range(2)] == [0, 0]
    assert cli("predict", segment_run, masks_data / "images/val", "--out", masks_data) == 2
    assert "holds masks, classes.txt, which foveal predict did not write" in capsys.readouterr().err


def test_a_large_image_gives_each_object_once(instances_run, coco_data):
    model, piece = foveal.load(instances_run), np.asarray(Image.open(coco_data / "images/val/val-0002.png"))
    (small,), (large,) = (model.predict(np.tile(piece, (count, count, 1))) for count in (8, 16))
    assert len(tiles_of(large.size)) == 4
    assert len(large.objects) == pytest.approx(4 * len(small.objects), rel=0.2)
    assert len(small.objects) > 30
    claims = sum(each.mask.astype(int) for each in large.objects)
    assert (claims > 1).sum() < 0.02 * (claims > 0).sum()


@pytest.mark.parametrize("task", ["segment", "instances"])
def test_images_that_are_empty_or_all_void_give_a_finite_loss(task, coco_data, tmp_path):
    data = shutil.copytree(coco_data, tmp_path / "data")
    coco = json.loads((data / "annotations/instances_train.json").read_text())
    everything = {"segmentation": {"size": [64, 64], "counts": [0, 4096]}, "iscrowd": 1, "category_id": 7}
    coco["annotations"] = coco["annotations"][:3] + [everything | {"id": 900 + n, "image_id": n} for n in range(2, 20)]
    (data / "annotations/instances_train.json").write_text(json.dumps(coco))
    foveal.train(task, data, out=tmp_path / "run", steps=12, batch_size=2, **TINY)
    assert all(record["loss"] is not None and "skipped" not in record for record in records(tmp_path / "run"))


@pytest.mark.parametrize("model", ["hrnet_w18_small", "hrnet_w18_small_v2", "test_vit", "test_convnext"])
def test_backbones_of_every_kind_train(model, coco_data, tmp_path):
    run = foveal.train("instances", coco_data, out=tmp_path, steps=1, val_samples=2, **TINY | {"model": model})
    assert run.metrics["samples"] == 2


def test_cached_features_train_and_resume(dinov2, masks_data, tmp_path, crash_at):
    settings = {"blocks": 4, "size": 96, "views": 3, "steps": 24, "val_every": 99, "checkpoint_every": 10}
    whole = foveal.train("segment", masks_data, out=tmp_path / "whole", **settings)
    assert whole.metrics["miou"] > 0.4  # one class everywhere scores under 0.3
    with crash_at(22):
        foveal.train("segment", masks_data, out=tmp_path / "broken", **settings)
    assert last_bytes(foveal.resume(tmp_path / "broken").folder) == last_bytes(whole.folder)


def test_check_and_convert_from_the_command_line(coco_data, masks_data, tmp_path, capsys):
    assert cli("check", "instances", coco_data, "--out", tmp_path / "page") == 0
    assert (tmp_path / "page/check.html").read_text().count("<img") == 24
    assert cli("convert", coco_data, "--to", "labelme", "--out", tmp_path / "labelme") == 0
    before, after = (cli_json(capsys, "check", "instances", data) for data in (coco_data, tmp_path / "labelme"))
    assert after["splits"]["val"]["objects"] == before["splits"]["val"]["objects"] > 0
    assert "does not tell objects apart" in cli_json(capsys, "check", "instances", masks_data, expect=2)["errors"][0]
