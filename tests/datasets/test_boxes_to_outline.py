"""`predict --boxes` on labels that are not one COCO file, with an outliner that draws half of each box."""

import json

import numpy as np
import pytest
from label_files import build, labelme, shape, stripes
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.labels.labels import Labels, Object, Objects, Region
from foveal.predict.outline_files import write_polygons

YOLO = {"labels/a.txt": "0 0.5 0.5 0.5 0.5", "classes.txt": "cat"}
EDGES = "<xmin>3</xmin><ymin>2</ymin><xmax>9</xmax><ymax>6</ymax>"
VOC = f"<annotation><object><name>cat</name><bndbox>{EDGES}</bndbox></object></annotation>"


def triangles(image, frames):
    rings = [np.array([[x0, y0], [x1, y0], [x0, y1]]) for (x0, y0), (x1, y1) in (frame.box for frame in frames)]
    return Labels(image.size, objects=Objects.of(Object.of_region(0, Region(image.size, (ring,))) for ring in rings))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (YOLO, "."),
        (YOLO | {"images/a.png": None}, "."),
        ({"a.xml": VOC}, "."),
        ({"a.xml": VOC}, "a.xml"),
        ({"a.json": labelme("a.png", shape("cat", [[3, 4], [9, 2], [9, 6]]))}, "a.json"),
    ],
    ids=["yolo", "yolo with its own copy of the image", "voc folder", "voc file", "labelme polygon"],
)
def test_boxes_in_any_format_become_a_coco_file(tmp_path, files, named):
    boxes = build(tmp_path / "boxes", files) / named
    photos = build(tmp_path / "photos", {"a.png": None, "b.png": None})
    assert write_polygons(triangles, photos, boxes, tmp_path / "out", draw=False) == 1
    written = COCO(tmp_path / "out/annotations.json")
    [cat] = written.anns.values()
    assert (cat["bbox"], cat["segmentation"]) == ([3, 2, 6, 4], [[3, 2, 9, 2, 3, 6]])
    assert cat["area"] == written.annToMask(cat).sum() < 24
    assert written.cats[cat["category_id"]]["name"] == "cat"
    assert written.imgs[cat["image_id"]]["file_name"].endswith("/a.png")


def test_inputs_that_are_copies_of_the_labelled_images_are_not_called_unlabelled(tmp_path, capsys):
    boxes = build(tmp_path / "boxes", YOLO | {"images/a.png": None})
    assert write_polygons(triangles, build(tmp_path / "photos", {"a.png": None}), boxes, tmp_path / "out", False) == 1
    assert "skipped" not in capsys.readouterr().err


def test_an_input_does_not_get_the_boxes_of_its_namesake_in_another_split(tmp_path):
    files = {"train/labels/a.txt": "0 0.25 0.25 0.5 0.5", "val/labels/a.txt": "0 0.5 0.5 0.5 0.5"}
    data = build(tmp_path / "data", files | dict.fromkeys(["train/images/a.png", "val/images/a.png"]))
    write_polygons(triangles, data / "val/images", data, tmp_path / "out", draw=False)
    written = json.loads((tmp_path / "out/annotations.json").read_text())
    assert [each["bbox"] for each in written["annotations"]] == [[3, 2, 6, 4]]


def test_class_masks_give_the_boxes_around_their_regions(tmp_path):
    boxes = build(tmp_path / "boxes", {"masks/a.png": stripes(0, 1)})
    write_polygons(triangles, build(tmp_path / "photos", {"a.png": None}), boxes, tmp_path / "out", draw=False)
    assert [each["bbox"] for each in COCO(tmp_path / "out/annotations.json").anns.values()] == [[6, 0, 6, 8]]


def test_nothing_is_written_among_the_boxes(tmp_path):
    boxes = build(tmp_path / "boxes", YOLO)
    with pytest.raises(UsageError, match="only ever read"):
        write_polygons(triangles, build(tmp_path / "photos", {"a.png": None}), boxes, boxes / "out", draw=False)
