"""Every task learns from deep images of many bands, and reads them alike wherever its model goes."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from toy import last_bytes

import foveal
from foveal import UsageError

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "lr": 0.01, "val_every": 999}


def scene(generator, has_square=True):
    """Noise in five signed bands, with a square that shows in the last alone."""
    values = generator.normal(-300, 40, (64, 64, 5))
    mask = np.zeros((64, 64), np.uint8)
    top, left = generator.integers(4, 36, 2)
    mask[top : top + 24, left : left + 24] = has_square
    values[..., 4] += 250 * mask.astype(float)
    return values.astype(np.int16), mask


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig" if values.ndim == 3 else None)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 6)):
        for number in range(count):
            values, mask = scene(generator)
            write(root / "objects/images" / split / f"{number}.tif", values)
            write(root / "objects/instances" / split / f"{number}.tif", mask.astype(np.uint32))
            write(root / "classes" / split / "square" / f"{number}.tif", values)
            write(root / "classes" / split / "none" / f"{number}.tif", scene(generator, False)[0])
    return root


@pytest.fixture(scope="module")
def classifier(squares, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return foveal.train("classify", squares / "classes", out=out, steps=30, size=32, **TINY)


def test_classes_that_differ_only_in_the_fifth_band_are_learned_unless_it_is_left_out(classifier, squares, tmp_path):
    assert classifier.metrics["top1"] == 1
    run = foveal.train("classify", squares / "classes", out=tmp_path, steps=30, size=32, bands=(1, 2, 3, 4), **TINY)
    assert run.metrics["top1"] < 0.9


@pytest.mark.parametrize(("task", "metric"), [("segment", "miou"), ("detect", "box_ap50"), ("instances", "miou")])
def test_objects_that_show_only_in_the_fifth_band_are_found(squares, tmp_path, task, metric):
    run = foveal.train(task, squares / "objects", out=tmp_path / "run", steps=60, size=64, **TINY)
    model = foveal.load(run.folder)
    assert model.evaluate(squares / "objects")[metric] > 0.8
    assert model.write_predictions(squares / "objects/images/val", tmp_path / "out", draw=True) == 6


def test_outlines_are_drawn_on_the_bands_that_are_picked(squares, tmp_path):
    run = foveal.train("outline", squares / "objects", out=tmp_path, steps=2, size=32, bands=(5,), **TINY)
    stored = json.loads((run.folder / "model.json").read_text())["contrast"]
    assert [band["number"] for band in stored["bands"]] == [5]
    assert foveal.load(run.folder).outline(squares / "objects/images/val/0.tif", (4, 4, 50, 50)).vertices


def test_a_file_an_array_and_an_export_give_one_result(classifier, squares, tmp_path):
    path = squares / "classes/val/square/0.tif"
    foveal.export(classifier.folder, tmp_path / "model.onnx")
    model, values = foveal.load(classifier.folder), tifffile.imread(path)
    results = [
        *model.predict([path, values, values.astype(np.float32)]),
        *foveal.load(tmp_path / "model.onnx").predict(path),
    ]
    assert [each.probabilities for each in results] == [pytest.approx(results[0].probabilities, abs=1e-4)] * 4


def test_an_image_with_other_bands_or_units_is_refused_by_name(classifier, tmp_path):
    model, (values, _) = foveal.load(classifier.folder), scene(np.random.default_rng(1))
    Image.new("RGB", (64, 64)).save(tmp_path / "preview.png")
    write(tmp_path / "four.tif", values[..., :4])
    write(tmp_path / "scaled.tif", values * -100.0)
    for name, cause in {"preview.png": "8 bits", "four.tif": "4 bands", "scaled.tif": "the model expects"}.items():
        with pytest.raises(UsageError, match=f"{name}.*{cause}"):
            model.predict(tmp_path / name)


def test_a_resumed_run_keeps_its_ranges_and_ends_the_same(classifier, squares, tmp_path, crash_at):
    settings = {"out": tmp_path / "run", "steps": 30, "size": 32, "checkpoint_every": 10, **TINY}
    with crash_at(20):
        foveal.train("classify", squares / "classes", **settings)
    assert last_bytes(foveal.resume(tmp_path / "run").folder) == last_bytes(classifier.folder)


def test_each_page_of_a_stack_gets_its_own_prediction(classifier, squares, tmp_path):
    pages = [tifffile.imread(squares / "classes/val" / name / "0.tif") for name in ("none", "square", "none")]
    stack = np.stack(pages).transpose(0, 3, 1, 2)
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    model = foveal.load(classifier.folder)
    assert [each.label for each in model.predict(tmp_path / "stack.tif")] == ["none", "square", "none"]
    model.write_predictions(tmp_path / "stack.tif", tmp_path / "out", draw=True)
    rows = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (rows[1]["path"], rows[1]["label"]) == (str(tmp_path / "stack[2].tif"), "square")
    assert model.predict(rows[1]["path"])[0].label == "square"


def test_the_annotator_shows_deep_images_with_their_contrast(squares, tmp_path):
    from foveal.annotate.image_folder import ImageFolder
    from foveal.datasets import BandOptions

    shutil.copytree(squares / "objects/images/val", tmp_path / "images")
    folder = ImageFolder(tmp_path / "images", tmp_path / "labels")
    folder.fit_contrast(BandOptions(bands=(5,)), None)
    (tmp_path / "shown.jpg").write_bytes(folder.jpeg("0.tif", 0))
    shown, mask = (
        np.asarray(Image.open(tmp_path / "shown.jpg")),
        tifffile.imread(squares / "objects/instances/val/0.tif"),
    )
    assert shown[mask > 0].mean() - shown[mask == 0].mean() > 100
