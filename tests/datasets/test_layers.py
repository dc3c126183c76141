"""Which of two overlapping shapes shows, and how each format cuts a hole."""

import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, corners, labelme, objects_of, said, shape

from foveal.datasets import Need
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import VOID

BIG, SMALL, INNER, CORE = (0, 0, 8, 8), (6, 2, 10, 6), (1, 1, 6, 7), (2, 3, 4, 5)


def painted(*strokes):
    """The class map of blocks that are painted in turn."""
    canvas = np.zeros((HEIGHT, WIDTH), int)
    for value, edges in strokes:
        canvas[block(*edges)] = value
    return canvas.tolist()


def class_map(data):
    return data.images[0].read_labels().class_map.tolist()


def cvat(*polygons):
    def element(label, edges, layer, inside=""):
        points = ";".join(f"{x},{y}" for x, y in corners(*edges))
        return f'<polygon label="{label}" points="{points}" z_order="{layer}">{inside}</polygon>'

    shapes = "".join(element(*each) for each in polygons)
    return {"annotations.xml": f'<annotations><image name="a.png">{shapes}</image></annotations>'}


def drawn(*shapes):
    listed = [shape(label, corners(*edges), group_id=next(iter(group), None)) for label, edges, *group in shapes]
    return {"a.json": labelme("a.png", *listed)}


def via(*regions):
    def region(label, edges):
        xs, ys = zip(*corners(*edges), strict=True)
        outline = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        return {"shape_attributes": outline, "region_attributes": {"class": label}}

    return {"via.json": {"a": {"filename": "a.png", "regions": [region(*each) for each in regions]}}}


def coco_with_background(**more):
    annotations = [annotation(INNER, 2, **more), annotation(BIG, **more)]
    return {"coco.json": coco(["a.png"], annotations, {1: "car", 2: "background"})}


CASES = {
    "cvat layers": (cvat(("car", BIG, 0), ("man", SMALL, -1)), [(2, SMALL), (1, BIG)]),
    "cvat in one layer": (cvat(("man", SMALL, 0), ("car", BIG, 0)), [(1, BIG), (2, SMALL)]),
    "cvat hole": (cvat(("background", INNER, 1), ("car", BIG, 0), ("man", CORE, 2)), [(1, BIG), (0, INNER), (2, CORE)]),
    "cvat ground": (cvat(("car", INNER, 0), ("background", BIG, 0), ("background", CORE, -1)), [(1, INNER)]),
    "labelme order": (drawn(("man", SMALL), ("car", BIG)), [(2, SMALL), (1, BIG)]),
    "labelme island": (
        drawn(("car", BIG, 1), ("_background_", INNER), ("car", CORE, 1)),
        [(1, BIG), (0, INNER), (1, CORE)],
    ),
    "labelme between": (drawn(("car", BIG, 1), ("man", INNER), ("car", CORE, 1)), [(1, BIG), (2, INNER), (1, CORE)]),
    "labelme void": (drawn(("__ignore__", BIG), ("car", SMALL)), [(VOID, BIG), (1, SMALL)]),
    "via hole": (via(("background", INNER), ("car", BIG)), [(1, BIG), (0, INNER)]),
    "coco": (
        {"coco.json": coco(["a.png"], [annotation(SMALL, 2), annotation(BIG)], {1: "car", 2: "man"})},
        [(1, BIG), (2, SMALL)],
    ),
    "coco has no holes": (coco_with_background(), [(1, BIG)]),
    "cvat's coco has": (coco_with_background(attributes={"occluded": False}), [(1, BIG), (0, INNER)]),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes_are_painted_as_their_tool_paints_them_and_convert_keeps_that(tmp_path, case):
    files, strokes = CASES[case]
    root = build(tmp_path / "data", {"a.png": None, **files})
    assert class_map(read_labelled(root, need=Need.PIXELS)) == painted(*strokes)
    for to in ("coco", "labelme", "masks"):
        convert(root, to, tmp_path / to)
        assert class_map(read_labelled(tmp_path / to)) == painted(*strokes), to


def test_a_covered_object_keeps_its_mask_and_yolo_names_the_loss(tmp_path):
    root = build(tmp_path / "data", {"a.png": None, **CASES["cvat layers"][0]})
    assert dict(objects_of(read_labelled(root)))["man"] == block(*SMALL).tolist()
    assert "Layers are not written" in said(convert(root, "yolo", tmp_path / "yolo"))


def test_a_shape_that_is_wholly_covered_is_named(tmp_path):
    data = read_labelled(build(tmp_path, {"a.png": None, **drawn(("man", CORE), ("car", BIG))}), need=Need.PIXELS)
    assert "bring them to the front (1): man in a.png" in said(data.findings)


@pytest.mark.parametrize(
    "files",
    [
        cvat(("car", BIG, 0), ("car", SMALL, 0, '<attribute name="is_crowd">true</attribute>')),
        {"coco.json": coco(["a.png"], [annotation(BIG, ignore=0), annotation(SMALL, ignore=1)])},
        {"coco.json": coco(["a.png"], [annotation(BIG), annotation(block(*SMALL), iscrowd=1)])},
    ],
)
def test_each_format_marks_crowds_in_its_own_way(tmp_path, files):
    objects = read_labelled(build(tmp_path, {"a.png": None, **files})).images[0].read_labels().objects
    assert objects.crowd.tolist() == [False, True]


def test_a_file_of_mostly_crowds_is_named(tmp_path):
    crowds = [annotation(block(*edges), iscrowd=1) for edges in (BIG, SMALL)]
    data = read_labelled(build(tmp_path, {"a.png": None, "coco.json": coco(["a.png"], crowds)}))
    assert '"iscrowd": 0' in said(data.findings)


def test_lvis_names_its_images_by_url_and_takes_val_from_any_folder(tmp_path):
    content = coco([], [annotation(BIG)])
    content["images"] = [
        {"id": 1, "coco_url": "http://example.org/train2017/07.jpg", "not_exhaustive_category_ids": []}
    ]
    data = read_labelled(build(tmp_path, {"train2017/07.jpg": None, "lvis_v1_val.json": content}))
    assert (data.images[0].split, class_map(data)) == ("val", painted((1, BIG)))
    assert "LVIS labels only some classes" in said(data.findings)
