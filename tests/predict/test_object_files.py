"""`objects.csv`, and the files and overlays of objects that have only boxes."""

import csv
import dataclasses
import json

import numpy as np
import pytest
from label_files import build, coco, rle_of
from PIL import Image
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.labels.labels import Labels, Object, Objects, Region
from foveal.labels.palette import palette
from foveal.predict.outline_files import write_polygons
from foveal.predict.output_folder import Input, writing_to
from foveal.predict.writers import ObjectWriter
from foveal.report.reporter import Reporter

WRITER = ObjectWriter(["background", "cat", "=dog"], {1: 5, 2: 9})
HEADER = ["path", "frame", "track", "label", "score", "x", "y", "width", "height", "area"]


def boxed(size, *rows):
    return Labels(size, objects=Objects.of(Object(own, np.array(xyxy, float), score=0.5) for own, xyxy in rows))


def write(out, path, labels, layout=None):
    image = Input((path,), path.stem)
    with writing_to(out, layout or WRITER.layout(), [image], Reporter(silent=True)) as folder:
        folder.add(image, *WRITER.outputs(image, labels, folder))


def table(out):
    header, *rows = csv.reader((out / "objects.csv").read_text().splitlines())
    assert header == HEADER
    return rows


def test_boxes_are_written_as_coco_and_as_a_table_in_which_only_text_is_escaped(tmp_path):
    write(tmp_path / "out", tmp_path / "a.png", boxed((12, 8), (1, (1, 2, 4, 6.5)), (2, (-1, 0, 3, 2))))
    cat, dog = COCO(tmp_path / "out/annotations.json").anns.values()
    geometry = {"bbox": [1, 2, 3, 4.5], "area": 13.5, "iscrowd": 0}
    assert cat == {"id": 1, "image_id": 1, "category_id": 5, "score": 0.5} | geometry
    assert dog["category_id"] == 9
    path = (tmp_path / "a.png").as_posix()
    assert table(tmp_path / "out") == [
        [path, "", "", "cat", "0.5", "1.0", "2.0", "3.0", "4.5", "13.5"],
        [path, "", "", "'=dog", "0.5", "-1.0", "0.0", "4.0", "2.0", "8.0"],
    ]


def test_the_area_of_a_mask_is_its_pixels(tmp_path):
    found = Object.of_rle(1, rle_of(np.eye(8, 12, dtype=bool)), score=0.25)
    write(tmp_path / "out", tmp_path / "a.png", Labels((12, 8), objects=Objects.of([found])))
    assert [row[3:] for row in table(tmp_path / "out")] == [["cat", "0.25", "0", "0", "8", "8", "8"]]


def test_a_folder_without_the_table_gains_it_with_its_earlier_rows(tmp_path):
    out, labels, layout = tmp_path / "out", boxed((12, 8), (1, (1, 2, 4, 6))), WRITER.layout()
    earlier = dataclasses.replace(layout, tables={"annotations.json": layout.tables["annotations.json"]})
    write(out, tmp_path / "a.png", labels, earlier)
    (out / "objects.csv").write_text("mine")
    with pytest.raises(UsageError, match="did not write"):
        write(out, tmp_path / "b.png", labels)
    (out / "objects.csv").unlink()
    write(out, tmp_path / "b.png", labels)
    assert [row[0] for row in table(out)] == [(tmp_path / name).as_posix() for name in ("b.png", "a.png")]


def test_boxes_are_drawn_in_their_class_s_colour_where_they_lie_in_a_shrunk_overlay():
    image = Image.new("RGB", (200, 200))
    overlay = np.array(WRITER.overlay(image, boxed((400, 400), (1, (20, 20, 180, 180)), (2, (220, 220, 380, 380)))))
    assert np.array_equal(overlay[[90, 190], [90, 190]], palette(3)[1:])
    assert not np.array(WRITER.overlay(image, Labels((400, 400)))).any()


@pytest.mark.parametrize(("count", "is_captioned"), [(10, True), (100, False)])
def test_captions_are_left_out_where_they_would_hide_the_image(count, is_captioned):
    image = Image.new("RGB", (400, 400))
    overlay = np.array(WRITER.overlay(image, boxed((400, 400), *[(1, (3 * at, 9, 390, 99)) for at in range(count)])))
    assert (overlay.min(axis=2) > 200).any() == is_captioned


def test_outlines_have_their_box_s_class_and_score_and_their_own_area(tmp_path):
    def square(image, frames):
        region = Region(image.size, (np.array([[1.0, 1], [4, 1], [4, 4], [1, 4]]),))
        return Labels(image.size, objects=Objects.of(Object.of_region(0, region) for _ in frames))

    cat = {"image_id": 1, "category_id": 1, "bbox": [-1, 1, 6, 4], "area": 24}
    labels = coco(["a.png"], [cat, cat | {"score": 0.7}, cat | {"bbox": [1, 1, 0, 0]}])
    data = build(tmp_path / "data", {"a.png": None, "boxes.json": labels})
    write_polygons(square, data, data / "boxes.json", tmp_path / "out", draw=False)
    rows = [
        [(data / "a.png").as_posix(), "", "", "cat", score, "-1.0", "1.0", "6.0", "4.0", "9"] for score in ("", "0.7")
    ]
    assert table(tmp_path / "out") == rows
    assert len(json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]) == 3
