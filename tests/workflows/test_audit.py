"""`foveal audit` finds the faults that were put in, and no image is judged by a model that learnt from it."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from photos import TINY_FLAGS, cli_json
from PIL import Image, ImageDraw
from tinted import COLOURS, TINY, tinted

import foveal
from foveal.datasets.formats.coco_writer import write_coco
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels, Object, Objects
from foveal.metrics.suspects import mask_suspects, object_suspects
from foveal.recipe.boxes.data import BoxCrops
from foveal.recipe.dense.data import Crops

DENSE = TINY | {"size": 64}


def rows_of(out):
    with (out / "suspects.csv").open(encoding="utf-8", newline="") as file:
        return [row | {"name": Path(row["path"]).name} for row in csv.DictReader(file)]


@pytest.fixture
def folders(tmp_path):
    for number in range(20):
        for colour in COLOURS:
            (folder := tmp_path / "data" / ("val" if number < 4 else "train") / colour).mkdir(
                parents=True, exist_ok=True
            )
            tinted(colour, number).save(folder / f"{colour}-{number}.png")
    return tmp_path / "data"


def test_wrong_classes_come_first_in_train_and_val_and_then_copies_and_outliers(folders, tmp_path, capsys):
    shutil.move(folders / "train/red/red-7.png", folders / "train/blue/<b>=red.png")
    shutil.move(folders / "val/green/green-1.png", folders / "val/red")
    Image.open(folders / "train/green/green-9.png").save(folders / "val/green/copy.jpg", quality=95)
    (folders / "test/red").mkdir(parents=True)
    (folders / "test/red/never read.png").write_bytes(b"no image")
    summary = cli_json(capsys, "audit", "classify", folders, "--out", out := tmp_path / "out", *TINY_FLAGS)

    rows = rows_of(out)
    assert list(rows[0])[:5] == ["path", "reason", "label", "suggestion", "score"]
    assert {(row["name"], row["reason"], row["label"], row["suggestion"]) for row in rows[:2]} == {
        ("<b>=red.png", "wrong class", "blue", "red"),
        ("green-1.png", "wrong class", "red", "green"),
    }
    (copy,) = (row for row in rows if row["reason"] == "near copy")
    assert (copy["name"], copy["suggestion"]) == ("copy.jpg", str(folders / "train/green/green-9.png"))
    assert (scores := [float(row["score"]) for row in rows]) == sorted(scores, reverse=True)
    assert (summary["images"], summary["suspects"]["wrong class"], summary["warnings"][1:]) == (61, 2, [])
    page = (out / "audit.html").read_text()
    assert "&lt;b&gt;=red.png" in page and "<b>=red" not in page


def test_an_image_that_does_not_belong_is_an_outlier(folders, tmp_path):
    stripes = np.indices((64, 64)).sum(0) // 6 % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).convert("RGB").save(folders / "train/red/stripes.png")
    foveal.audit("classify", folders, out=tmp_path / "out", **TINY)
    assert next(row["name"] for row in rows_of(tmp_path / "out") if row["reason"] == "outlier") == "stripes.png"


def test_a_few_photos_and_a_black_frame_among_satellite_images_are_the_outliers(real_data, dinov2, tmp_path):
    for at, path in enumerate(sorted(real_data("eurosat").glob("train/*/*.jpg"))[::20]):
        (folder := tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{at}.jpg")
    Image.new("RGB", (64, 64)).save(folder / "odd-black.jpg")
    for at, path in enumerate(sorted(real_data("trashnet").glob("val/*/*.jpg"))[::300]):
        shutil.copy(path, folder / f"odd-{at}.jpg")
    foveal.audit("classify", tmp_path / "data", out=tmp_path / "out")
    outliers = [row["name"] for row in rows_of(tmp_path / "out") if row["reason"] == "outlier"]
    assert {name for name in outliers if "odd" in name} == {"odd-black.jpg", "odd-0.jpg", "odd-1.jpg", "odd-2.jpg"}
    assert len(outliers) <= 6


def test_copies_with_one_wrong_class_do_not_vouch_for_each_other(folders, tmp_path):
    for number in range(6):
        tinted("red", 50).save(folders / f"train/blue/copy-{number}.jpg", quality=90 + number)
    foveal.audit("classify", folders, out=tmp_path / "out", **TINY)
    wrong = [row["name"] for row in rows_of(tmp_path / "out") if row["reason"] == "wrong class"]
    assert sorted(wrong) == [f"copy-{number}.jpg" for number in range(6)]


def test_the_frames_of_one_clip_a_class_judge_each_other_and_a_class_without_examples_is_not_judged(tmp_path):
    for colour in COLOURS:
        scene = tinted(colour, 0, side=256)
        (folder := tmp_path / "data" / ("val" if colour == "blue" else "train") / colour).mkdir(parents=True)
        for frame in range(24):
            scene.crop((2 * frame, frame, 2 * frame + 192, frame + 192)).save(folder / f"{frame}.png")
    (tmp_path / "data/val/red").mkdir()
    shutil.move(tmp_path / "data/train/red/9.png", tmp_path / "data/val/red")
    summary = foveal.audit("classify", tmp_path / "data", out=tmp_path / "out", **TINY)
    assert summary["suspects"].keys() == {"near copy"} and "to judge their labels by: blue" in summary["warnings"][0]


def test_a_missing_one_of_several_labels_is_found(folders, tmp_path):
    paths = sorted(folders.glob("train/*/*.png"))
    labels = {path: path.parent.name + "|cool" * (path.parent.name != "red") for path in paths}
    labels[folders / "train/blue/blue-9.png"] = "blue"
    lines = [f"{path.relative_to(folders).as_posix()},{label}\n" for path, label in labels.items()]
    (folders / "labels.csv").write_text("path,label\n" + "".join(lines))
    foveal.audit("classify", folders / "labels.csv", out=tmp_path / "out", **TINY)
    first = rows_of(tmp_path / "out")[0]
    assert (first["name"], first["label"], first["suggestion"]) == ("blue-9.png", "blue", "blue|cool")


def write_squares(folder, images, change=lambda name, annotations: annotations):
    """Each image has a red square on the left and a green one on the right."""
    generator = np.random.default_rng(0)
    for split, count in (("train", images), ("val", 3)):
        (folder / "images" / split).mkdir(parents=True)
        scenes = []
        for number in range(count):
            image, name, annotations = tinted("blue", number + 100 * count), f"{split}-{number}.png", []
            for category, colour in enumerate(("red", "green"), start=1):
                x, y = 32 * category - 32 + int(generator.integers(2, 10)), int(generator.integers(2, 42))
                ImageDraw.Draw(image).rectangle((x, y, x + 19, y + 19), COLOURS[colour])
                ring = [x, y, x + 20, y, x + 20, y + 20, x, y + 20]
                annotations.append({"category_id": category, "bbox": [x, y, 20, 20], "segmentation": [ring]})
            image.save(folder / "images" / split / name)
            scenes.append(({"id": number, "file_name": name, "width": 64, "height": 64}, change(name, annotations)))
        (folder / "annotations").mkdir(exist_ok=True)
        with (folder / "annotations" / f"instances_{split}.json").open("wb") as file:
            write_coco(file, [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}], scenes)


def with_faults(name, annotations):
    if name == "train-5.png":
        return annotations[:1]
    return [annotations[0] | {"category_id": 2}, annotations[1]] if name == "val-1.png" else annotations


@pytest.mark.parametrize(
    ("task", "steps", "dropped", "relabelled"),
    [
        ("detect", 210, ("missing object", "", "green"), ("wrong class", "green", "red")),
        ("instances", 210, ("missing object", "", "green"), ("wrong class", "green", "red")),
        ("segment", 120, ("wrong mask", "background", "green"), ("wrong mask", "green", "red")),
    ],
)
def test_a_dropped_and_a_relabelled_object_lead_the_list(task, steps, dropped, relabelled, tmp_path):
    write_squares(tmp_path / "data", 24, with_faults)
    foveal.audit(task, tmp_path / "data", out=(out := tmp_path / "out"), steps=steps, **DENSE)
    rows = {row["name"]: row for row in rows_of(out)[:2]}
    found = {name: (row["reason"], row["label"], row["suggestion"]) for name, row in rows.items()}
    assert found == {"train-5.png": dropped, "val-1.png": relabelled}
    x, y, width, height = (float(rows["train-5.png"][key]) for key in ("x", "y", "width", "height"))
    assert Image.open(rows["train-5.png"]["path"]).getpixel((x + width / 2, y + height / 2)) == COLOURS["green"]
    assert {path.name for path in out.iterdir() if path.name[0] != "."} == {"suspects.csv", "audit.html", "audit.json"}


@pytest.mark.parametrize(("task", "crops"), [("detect", BoxCrops), ("instances", Crops)])
def test_every_image_is_judged_once_by_new_weights_that_never_saw_it(task, crops, tmp_path, monkeypatch):
    """With DINOv2, whose tokens are cached. Copies stay together, and nothing learns from val."""
    from foveal.base.process import Clock
    from foveal.tasks import TASKS
    from foveal.workflows import audit, folds

    write_squares(tmp_path / "data", 9)
    shutil.copy(tmp_path / "data/images/train/train-0.png", tmp_path / "data/images/train/train-8.png")
    seen, judged = set(), []
    crop, forget, suspects = crops._crop, folds._CrossValidation._forget, folds._CrossValidation._suspects

    def judge(self, sample, predicted):
        judged.append((self._images[sample.index].name, set(seen)))
        return suspects(self, sample, predicted)

    monkeypatch.setattr(crops, "_crop", lambda self, at, *more: seen.add(self.name_of(at)) or crop(self, at, *more))
    monkeypatch.setattr(folds._CrossValidation, "_forget", lambda self, model: seen.clear() or forget(self, model))
    monkeypatch.setattr(folds._CrossValidation, "_suspects", judge)
    settings = {"model": "dinov2-small", "pretrained": False, "size": 56, "blocks": 1, "tune_layers": 0, "steps": 6}
    config = TASKS[task].config(out=tmp_path / "out", device="cpu", **settings)
    audit.audit(TASKS[task], tmp_path / "data", config, Clock())

    assert len(judged) == len(dict(judged)) == 12
    copies = {"images/train/train-0.png", "images/train/train-8.png"}
    for name, learnt in judged:
        assert len(learnt) >= 5 and name not in learnt and not any("val" in each for each in learnt)
        assert name not in copies or not copies & learnt


def test_a_killed_audit_goes_on_to_the_same_list(tmp_path, crash_at):
    write_squares(tmp_path / "data", 6, with_faults)
    foveal.audit("segment", tmp_path / "data", out=tmp_path / "whole", steps=9, **DENSE)
    with crash_at(8):
        foveal.audit("segment", tmp_path / "data", out=tmp_path / "killed", steps=9, **DENSE)
    assert len(list((tmp_path / "killed").rglob("fold-*.json"))) == 2
    foveal.audit("segment", tmp_path / "data", out=tmp_path / "killed", steps=9, **DENSE)
    for name in ("suspects.csv", "audit.json"):
        assert (tmp_path / "killed" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_a_budget_that_is_too_short_still_judges_every_image_and_says_that_the_models_are_weak(tmp_path, capsys):
    write_squares(tmp_path / "data", 6)
    summary = foveal.audit("detect", tmp_path / "data", out=tmp_path / "out", minutes=0.001, **DENSE)
    assert any("weak" in each for each in summary["warnings"])
    assert capsys.readouterr().err.count("on 3 images") == 3


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("outline", {}, "no audit for outline"),
        ("classify", {"lr": 1}, "no setting lr"),
        ("detect", DENSE, "label more"),
        ("segment", {"steps": 2}, "share the budget"),
    ],
)
def test_mistakes_are_named(task, settings, message, tmp_path):
    write_squares(tmp_path / "data", 2)
    with pytest.raises(foveal.UsageError, match=message):
        foveal.audit(task, tmp_path / "data", out=tmp_path / "out", **settings)


def labels_of(*rows):
    """Each row is a class, a box, and perhaps a score or "crowd"."""
    more = [{"crowd": True} if row[2:] == ("crowd",) else {"score": row[2]} if row[2:] else {} for row in rows]
    objects = (Object(row[0], np.array(row[1], float), **others) for row, others in zip(rows, more, strict=True))
    return Labels((100, 100), objects=Objects.of(objects))


BOX, BESIDE, FAR = (10, 10, 40, 40), (28, 10, 58, 40), (60, 60, 90, 90)


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        ([(0, BOX)], [(0, BOX, 0.9), (1, BOX, 0.3), (0, FAR, 0.1)], []),
        ([], [], []),
        ([(0, BOX)], [(1, BOX, 0.9)], [("wrong class", "a", "b", BOX)]),
        ([(0, BOX)], [(0, BESIDE, 0.9)], [("misplaced object", "a", "a", BESIDE)]),
        ([(0, BOX), (0, BESIDE)], [(0, BESIDE, 0.9), (0, BOX, 0.1)], []),
        ([(0, BOX)], [(0, BOX, 0.7), (0, BESIDE, 0.95)], [("missing object", "", "a", BESIDE)]),
        ([], [(0, FAR, 0.6), (1, FAR, 0.9)], [("missing object", "", "b", FAR)]),
        ([(0, (50, 50, 100, 100), "crowd")], [(0, FAR, 0.9)], []),
        ([(0, BOX), (1, (0, 0, 3, 3))], [], [("extra object", "a", "", BOX)]),
    ],
)
def test_each_kind_of_suspect_object(truth, predicted, expected):
    found = object_suspects(labels_of(*truth), labels_of(*predicted), ["a", "b"])
    assert [(each.reason, each.label, each.suggestion, each.xyxy) for each in found] == expected


def test_objects_with_masks_are_compared_by_those_and_not_by_their_boxes():
    def triangle(mask, **score):
        return Labels((40, 40), objects=Objects.of([Object.of_rle(0, masks.encode(mask), **score)]))

    upper, lower = np.triu(np.ones((40, 40)), -8), np.tril(np.ones((40, 40)), 8)
    assert not object_suspects(triangle(upper), triangle(upper, score=0.9), ["a"])
    assert [each.reason for each in object_suspects(triangle(upper), triangle(lower, score=0.9), ["a"])] == [
        "misplaced object"
    ]


def test_an_unlabelled_crack_is_a_suspect():
    pixels = np.zeros((1024, 1024), int)
    pixels[100:900, 500:504] = 1
    predicted = Labels((1024, 1024), logits=8.0 * (pixels == np.arange(2)[:, None, None]))
    (found,) = mask_suspects(Labels((1024, 1024), pixels=0 * pixels), predicted, ["road", "crack"])
    assert (found.suggestion, found.xyxy) == ("crack", (500, 100, 504, 900))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda pixels: np.roll(pixels, 2, axis=1), []),
        (lambda pixels: np.where(pixels, VOID, 0), []),
        (lambda pixels: pixels * 2, [("c", "b")]),
        (lambda pixels: pixels * 0, [("a", "b")]),
    ],
)
def test_a_region_is_disputed_but_an_inexact_edge_or_unlabelled_pixels_are_not(change, expected):
    pixels = np.zeros((80, 80), int)
    pixels[20:50, 30:70] = 1
    predicted = Labels((80, 80), logits=8.0 * (pixels == np.arange(3)[:, None, None]))
    found = mask_suspects(Labels((80, 80), pixels=change(pixels)), predicted, ["a", "b", "c"])
    assert [(each.label, each.suggestion) for each in found] == expected
    assert all(np.allclose(each.xyxy, (30, 20, 70, 50), atol=2) for each in found)
