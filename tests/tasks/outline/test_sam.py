"""`predict --boxes` with SAM, for which a small network stands in unless the test asks for the real one."""

import csv
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import shapely
import torch
from label_files import build, coco, photo
from photos import cli, cli_result

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.labels import masks

SIZE = (96, 64)
YOLO = {
    "train/labels/a.txt": "0 0.25 0.5 0.4 0.6\n1 0.75 0.5 0.4 0.6",
    "train/labels/empty.txt": "",
    "valid/labels/a.txt": "1 0.5 0.5 0.5 0.5",
    "classes.txt": "cat\ndog",
} | {name: photo(name, SIZE) for name in ("train/images/a.jpg", "train/images/empty.jpg", "valid/images/a.jpg")}


class StandInSam(torch.nn.Module):
    """It finds the diamond in a box, and nothing in a box that starts in the image's corner."""

    images_read = 0

    @classmethod
    def from_pretrained(cls, _, revision):
        return cls()

    def get_image_embeddings(self, pixels):
        type(self).images_read += 1
        return pixels

    def forward(self, input_boxes, **_):
        low, high = input_boxes.view(2, 2, 1)
        x, y = ((torch.arange(2, 1024, 4) - (low + high) / 2) / (high - low) * 2).abs()
        logits = 50 * (low.any().float() - x - y[:, None])
        return SimpleNamespace(pred_masks=logits[None, None, None])


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(StandInSam, "images_read", 0)
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(Sam2Model=StandInSam, __spec__=mock.Mock()))


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build(tmp_path / "data", YOLO)


@pytest.mark.parametrize("run", [[], ["sam"], ["facebook/sam2.1-hiera-tiny"]])
def test_boxes_become_masks_without_a_run_and_each_image_is_read_once(stand_in, data, tmp_path, run):
    assert cli("predict", *run, data, "--boxes", data, "--out", "out") == 0
    assert StandInSam.images_read == 2
    rows = list(csv.DictReader((tmp_path / "out/objects.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["cat", "dog", "dog"]
    shares = [float(row["area"]) / float(row["width"]) / float(row["height"]) for row in rows]
    assert shares == pytest.approx([0.5] * 3, abs=0.04)


def test_the_output_trains_instances_on_the_photos_with_their_splits_and_backgrounds(stand_in, data, tmp_path):
    assert cli("predict", data / "train", data / "valid", "--boxes", data, "--out", "out", "--draw") == 0
    images = read_labelled(tmp_path / "out", need=Need.MASKS).images
    assert [(each.files[0], each.split, len(each.read_labels().objects)) for each in images] == [
        (data / "train/images/a.jpg", "train", 2),
        (data / "train/images/empty.jpg", "train", 0),
        (data / "valid/images/a.jpg", "val", 1),
    ]
    run = foveal.train("instances", "out", out="run", steps=1, model="test_resnet", pretrained=False, device="cpu")
    assert foveal.load(run.folder).classes == ["background", "cat", "dog"]


def test_a_box_in_which_nothing_is_found_is_named_and_kept(stand_in, data, tmp_path, capsys):
    given = {"id": 41, "image_id": 3, "category_id": 7, "bbox": [0, 0, 20, 10]}
    labels = {"images": [{"id": 3, "file_name": "a.jpg"}], "annotations": [given]}
    (tmp_path / "boxes.json").write_text(json.dumps(labels))
    code, _, said = cli_result(capsys, "predict", data / "valid/images/a.jpg", "--boxes", "boxes.json", "--out", "out")
    assert code == 0 and "annotation 41 in a.jpg" in " ".join(said.split())
    [written] = json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]
    assert written == given | {"segmentation": [[0, 0, 20, 0, 20, 10, 0, 10]], "area": 200}


def test_sam_is_an_outline_model_in_python(stand_in, data):
    model = foveal.load("sam")
    [[diamond, nothing]] = model.predict([photo("a", SIZE)], boxes=[[(20, 10, 40, 30), (0, 0, 9, 9)]])
    assert shapely.Polygon(diamond.vertices).area == pytest.approx(600, rel=0.05)
    assert (diamond.degenerate, nothing.degenerate) == (False, True)
    assert (21, 11) in model.outline(photo("a", SIZE), (20, 10, 40, 30), fixed=[(21, 11)]).vertices
    with pytest.raises(foveal.UsageError, match="only predicts"):
        model.evaluate(data)


def test_a_run_is_never_taken_for_images_or_for_sam(data, tmp_path, capsys):
    for name in ("run", "sam"):
        build(tmp_path / name, {"model.json": "damaged", "preview.png": None})
        code, _, said = cli_result(capsys, "predict", name, data, "--boxes", data, "--out", "out")
        assert code == 2 and "model.json is damaged" in said


@pytest.mark.parametrize(("words", "message"), [("phtos", "phtos does not exist"), ("rnu data", "Name a run")])
def test_a_mistyped_name_is_blamed_as_what_it_stands_for(stand_in, data, capsys, words, message):
    code, _, said = cli_result(capsys, "predict", *words.split(), "--boxes", data, "--out", "out")
    assert code == 2 and message in said


def test_without_the_extra_the_message_has_the_install_line(data, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    code, _, said = cli_result(capsys, "predict", data, "--boxes", data, "--out", "out")
    assert code == 2 and 'pip install ".[sam]"' in said


def test_weights_that_cannot_be_fetched_are_a_message(stand_in, monkeypatch):
    monkeypatch.setattr(StandInSam, "from_pretrained", mock.Mock(side_effect=OSError("No connection.")))
    with pytest.raises(foveal.UsageError, match=r"could not be downloaded \(No connection\)"):
        foveal.load("sam")


def test_the_real_weights_find_the_shapes(shapes):
    pytest.importorskip("transformers")
    try:
        model = foveal.load("sam", "cpu")
    except foveal.UsageError as error:
        pytest.skip(str(error))
    image, labels = read_labelled(shapes).images[0].read()
    [found] = model.predict([image], boxes=[[masks.box_xywh(rle) for rle in labels.objects.rles]])
    filled = [masks.from_polygons([np.array(each.vertices)], image.size) for each in found]
    assert np.mean([masks.iou([own], true) for own, true in zip(filled, labels.objects.rles, strict=True)]) > 0.8


def splits_and_counts(folder):
    images = read_labelled(folder, need=Need.MASKS).images
    return [(each.files[0].stem, each.split, len(each.read_labels().objects)) for each in images]


def test_splits_from_lists_reach_the_output_and_unfinished_images_are_no_background(stand_in, tmp_path):
    edges = "<xmin>3</xmin><ymin>2</ymin><xmax>9</xmax><ymax>6</ymax>"
    cat = f"<annotation><object><name>cat</name><bndbox>{edges}</bndbox></object></annotation>"
    files = {f"JPEGImages/{stem}.jpg": None for stem in "abcd"} | {f"Annotations/{stem}.xml": cat for stem in "abd"}
    files |= {"Annotations/c.xml": "<annotation></annotation>"}
    data = build(tmp_path / "voc", files | {"ImageSets/Main/train.txt": "a\nc\nd", "ImageSets/Main/val.txt": "b"})
    model, out = foveal.load("sam"), tmp_path / "out"
    embeddings = mock.patch.object(StandInSam, "get_image_embeddings", side_effect=[None, None, MemoryError])
    with embeddings, pytest.raises(MemoryError):
        model.write_predictions(data, out, boxes=data)
    assert splits_and_counts(out) == [("a", "train", 1), ("b", "val", 1), ("c", "train", 0)]


def test_the_output_for_a_coco_file_finds_its_images(stand_in, tmp_path):
    labels = coco(["a.jpg", "b.jpg"], [{"image_id": 1, "category_id": 1, "bbox": [3, 2, 6, 4]}])
    data = build(tmp_path / "test/photos", {"a.jpg": None, "b.jpg": None, "boxes.json": labels})
    assert cli("predict", data, "--boxes", data / "boxes.json", "--out", tmp_path / "out", "--draw") == 0
    assert splits_and_counts(tmp_path / "out") == [("a", "train", 1), ("b", "train", 0)]
