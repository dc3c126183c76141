import base64
import copy
import functools
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from label_files import (
    annotation,
    block,
    build,
    coco,
    corners,
    expected,
    labelme,
    objects_of,
    photo,
    said,
    shape,
)
from PIL import Image

from foveal.base.errors import UsageError
from foveal.datasets import Need, reader
from foveal.labels.labels import VOID

read_labelled = functools.partial(reader.read_labelled, need=Need.MASKS)
BOX = (3, 2, 9, 6)
RING = block(1, 1, 8, 7) & ~block(3, 3, 5, 5)
YOLO_BOX = "0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"


def encoded(image):
    content = io.BytesIO()
    image.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def cvat(body, name="a.png"):
    image = f'<image name="{name}" width="12" height="8">{body}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{image}</annotations>'


def via(*regions, name="a.png"):
    listed = [{"shape_attributes": outline, "region_attributes": attributes} for outline, attributes in regions]
    return {"a.png123": {"filename": name, "regions": listed}}


VIA_BOX = {"name": "polygon", "all_points_x": [3, 9, 9, 3], "all_points_y": [2, 2, 6, 6]}


def one_cat(format, written="a.png"):
    """The label files that put a cat on BOX of images/a.png."""
    return {
        "coco": {"labels.json": coco([written], [annotation(BOX)])},
        "labelme": {"labels/a.json": labelme(written, shape("cat", corners(*BOX)))},
        "cvat": {"labels.xml": cvat('<polygon label="cat" points="3,2;9,2;9,6;3,6"/>', written)},
        "via": {"labels.json": via((VIA_BOX, {"class": "cat"}), name=written)},
        "yolo": {"labels/a.txt": f"0 {YOLO_BOX}\n", "data.yaml": "nc: 1\nnames: [cat]\n"},
    }[format]


every_format = pytest.mark.parametrize("format", ["coco", "labelme", "cvat", "via", "yolo"])


def saved_on_windows(root, format, encoding):
    for name, content in one_cat(format, "C:\\Users\\me\\images\\A.PNG").items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        stem, suffix = name.split(".")
        build(root, {f"{stem}.{suffix.upper()}": text.replace("\n", "\r\n").encode(encoding)})
    return build(root, {"images/a.png": None})


@every_format
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_labels_in_utf16_are_refused_by_name(tmp_path, format, encoding):
    with pytest.raises(UsageError, match=r"\.(JSON|XML|TXT) is not UTF-8 text"):
        read_labelled(saved_on_windows(tmp_path, format, encoding))


def test_a_file_in_utf16_beside_good_labels_is_named(tmp_path):
    files = {"images/a.png": None, "more.json": json.dumps(coco([], [])).encode("utf-16"), **one_cat("coco")}
    assert "more.json is not UTF-8 text" in said(read_labelled(build(tmp_path, files)).findings)


@every_format
def test_files_from_windows_read_like_clean_ones(tmp_path, format):
    data = read_labelled(saved_on_windows(tmp_path, format, "utf-8-sig"))
    assert (data.format, data.classes, data.findings.warnings) == (format, ["background", "cat"], [])
    assert objects_of(data) == expected(("cat", block(*BOX)))
    labels = pickle.loads(pickle.dumps(data.images[0])).read_labels()
    assert np.array_equal(labels.class_map, block(*BOX))
    assert labels.objects[0].polygons[0].tolist() == corners(*BOX)


@every_format
def test_a_turned_photo_is_labelled_as_displayed(tmp_path, format):
    stored = photo("a").transpose(Image.Transpose.ROTATE_270)
    stored.getexif()[0x0112] = 8
    data = read_labelled(build(tmp_path, {"images/a.png": stored, **one_cat(format)}))
    assert np.array_equal(data.images[0].read_image(), photo("a"))
    assert objects_of(data) == expected(("cat", block(*BOX)))


@pytest.mark.parametrize("format", ["coco", "labelme", "cvat"])
def test_an_image_resized_since_labelling_is_named(tmp_path, format):
    data = read_labelled(build(tmp_path, {"images/a.png": photo("a", (6, 4)), **one_cat(format)}))
    with pytest.raises(UsageError, match="12×8 pixels for an image of 6×4"):
        data.images[0].read_labels()


@every_format
def test_an_image_with_no_label_is_named(tmp_path, format):
    data = read_labelled(build(tmp_path, {"images/a.png": None, "images/b.png": None, **one_cat(format)}))
    assert "images/b.png" in said(data.findings)
    assert len(data.images) == (2 if format == "yolo" else 1)


@every_format
def test_labels_with_no_image_are_named(tmp_path, format):
    with pytest.raises(UsageError, match=r"Labels with no image.*labels"):
        read_labelled(build(tmp_path, {"images/other.png": None, **one_cat(format)}))


@pytest.mark.parametrize("format", ["coco", "cvat", "via", "yolo"])
def test_the_label_file_itself_can_be_the_data(tmp_path, format):
    files = one_cat(format)
    build(tmp_path, {"images/a.png": None, **files})
    assert objects_of(read_labelled(tmp_path / list(files)[-1])) == expected(("cat", block(*BOX)))


@pytest.mark.parametrize(
    "files",
    [
        {"labels.json": coco(["a.png"], [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4], "segmentation": []}])},
        {"labels.xml": cvat('<box label="cat" xtl="1" ytl="1" xbr="4" ybr="4"/>')},
        {"labels/a.txt": "0 0.5 0.5 0.2 0.2"},
        {"Annotations/a.xml": "<annotation><object><bndbox></bndbox></object></annotation>"},
    ],
    ids=["coco", "cvat", "yolo", "voc"],
)
def test_boxes_and_no_masks(tmp_path, files):
    with pytest.raises(UsageError, match=f"{next(iter(files))} has boxes and no masks"):
        read_labelled(build(tmp_path, {"images/a.png": None, **files}))


@pytest.mark.parametrize(
    "files",
    [
        {"labels.json": coco(["a.png"], [annotation(BOX) | {"segmentation": [[1, 1, 5, 5]]}])},
        {"images/a.json": labelme("a.png", shape("cat", [[1, 1], [5, 5]]))},
        {"labels.xml": cvat('<polygon label="cat" points="1,1;5,5"/>')},
        {"labels.json": via(({"name": "polygon", "all_points_x": [1], "all_points_y": [1]}, {}))},
    ],
    ids=["coco", "labelme", "cvat", "via"],
)
def test_a_polygon_of_one_or_two_points_is_skipped(tmp_path, files):
    data = read_labelled(build(tmp_path, {"images/a.png": None, **files}))
    assert objects_of(data) == []
    assert "fewer than three points" in said(data.findings)


def test_coco_keeps_ids_holes_parts_crowds_and_negatives(tmp_path):
    parts = annotation((0, 0, 2, 1), 7)
    parts["segmentation"] += annotation((10, 0, 12, 2))["segmentation"]
    crowd = {
        "image_id": 1,
        "category_id": 7,
        "iscrowd": 1,
        "segmentation": {"size": [8, 12], "counts": [92, 4]},
    }
    annotations = [annotation((2, 2, 3, 4), 7), annotation(RING, 0), parts, crowd]
    content = coco(["a.png", "b.png"], annotations, {90: "unused", 7: "dog", 0: "cat"})
    data = read_labelled(build(tmp_path, {"a.png": None, "b.png": None, "labels.json": content}))

    assert (data.classes, data.category_ids) == (["background", "cat", "dog", "unused"], {1: 0, 2: 7, 3: 90})
    small, pair, many = block(2, 2, 3, 4), block(0, 0, 2, 1) | block(10, 0, 12, 2), block(11, 4, 12, 8)
    assert objects_of(data) == expected(("dog", small), ("cat", RING), ("dog", pair), ("dog", many))
    assert np.array_equal(data.images[0].read_labels().class_map, np.select([small | pair, RING, many], [2, 1, VOID]))
    assert objects_of(data, 1) == []


def test_coco_splits_share_classes_by_name_and_never_swap_images(tmp_path):
    files = {
        "annotations/instances_train2017.json": coco(["a.png"], [annotation(BOX, 2)], {1: "cat", 2: "dog"}),
        "annotations/instances_val2017.json": coco(["a.png", "b.png"], [annotation(BOX, 1)], {1: "dog"}),
        "annotations/captions_val2017.json": {"images": [], "annotations": []},
    }
    build(tmp_path, files | dict.fromkeys(["train2017/a.png", "train2017/b.png", "val2017/a.png"]))
    data = read_labelled(tmp_path)
    assert [(each.name, each.split) for each in data.images] == [
        ("train2017/a.png", "train"),
        ("val2017/a.png", "val"),
    ]
    assert objects_of(data, 0) == objects_of(data, 1) == expected(("dog", block(*BOX)))
    assert "b.png in annotations/instances_val2017.json" in said(data.findings)
    alone = read_labelled(tmp_path / "annotations/instances_val2017.json")
    assert [each.name for each in alone.images] == ["val2017/a.png"]


def test_roboflow_heading_is_not_a_class(tmp_path):
    content = coco(["a.png"], [annotation(BOX)])
    content["categories"] = [
        {"id": 0, "name": "cat", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "cat"},
    ]
    data = read_labelled(build(tmp_path, {"valid/a.png": None, "valid/_annotations.coco.json": content}))
    assert (data.classes, data.category_ids, data.images[0].split) == (["background", "cat"], {1: 1}, "val")


def test_a_name_that_fits_two_images_is_not_guessed(tmp_path):
    files = dict.fromkeys(["x/a.png", "y/a.png", "x/b.png", "y/b.png"])
    data = read_labelled(build(tmp_path, files | {"labels.json": coco(["a.png", "y\\b.png"], [annotation(BOX)])}))
    assert [image.name for image in data.images] == ["y/b.png"]
    assert "share a name" in said(data.findings)


def test_labelme_shapes_groups_holes_and_void(tmp_path):
    patch = encoded(Image.fromarray(np.array([[1, 0], [1, 1]], np.uint8)))
    content = labelme(
        "gone.png",
        shape("ring", [[8, 7], [1, 1]], "rectangle"),
        shape("_background_", corners(3, 3, 5, 5)),
        shape("pair ", corners(9, 0, 10, 1), group_id=0),
        shape("pair", [[10, 3], [11, 4]], "mask", mask=patch, group_id=0),
        shape("__ignore__", corners(0, 7, 12, 8)),
        imageData=encoded(photo("a")),
    )
    data = read_labelled(build(tmp_path, {"a.json": content}))
    pair = block(9, 0, 10, 1) | block(10, 3, 11, 5) | block(11, 4, 12, 5)
    assert objects_of(data) == expected(("ring", RING), ("pair", pair))
    image, labels = pickle.loads(pickle.dumps(data.images[0])).read()
    assert np.array_equal(image, photo("a"))
    assert np.array_equal(labels.class_map == VOID, block(0, 7, 12, 8))


@pytest.mark.parametrize(
    ("files", "area"),
    [
        ({"a.json": {"shapes": [shape("x", [[50, 50], [62, 66]], "circle")]}}, np.pi * 400),
        ({"a.json": {"shapes": [shape("x", [[50, 50]], "point")]}}, np.pi * 25),
        ({"a.json": {"shapes": [shape("x", [[20, 50], [80, 50]], "line")]}}, 600),
        ({"a.json": {"shapes": [shape("x", [[20, 50], [50, 50], [80, 50]], "linestrip")]}}, 600),
        ({"v.json": via(({"name": "circle", "cx": 50, "cy": 50, "r": 20}, {}))}, np.pi * 400),
        ({"v.json": via(({"name": "ellipse", "cx": 50, "cy": 50, "rx": 30, "ry": 9}, {}))}, np.pi * 270),
        ({"v.json": via(({"name": "rect", "x": 40, "y": 45, "width": 20, "height": 10}, {}))}, 200),
        ({"c.xml": '<annotations><image name="a.png"><ellipse label="x" cx="50" cy="50" rx="30" ry="9"/>'
                   "</image></annotations>"}, np.pi * 270),
    ],
)  # fmt: skip
def test_shapes_other_than_polygons(tmp_path, files, area):
    [(_, mask)] = objects_of(read_labelled(build(tmp_path, {"a.png": photo("a", (100, 100)), **files})))
    assert np.sum(mask) == pytest.approx(area, rel=0.04)
    assert np.argwhere(mask).mean(axis=0) == pytest.approx([49.5, 49.5], abs=0.3)


def test_labelme_follows_renamed_files_and_skips_damaged_ones(tmp_path):
    cat = shape("cat", corners(*BOX))
    files = {
        "x/a.json": labelme("old.png", cat),
        "x/b.json": '{"shapes": [',
        "x/c.json": labelme("c.png", cat),
    }
    data = read_labelled(build(tmp_path, files | dict.fromkeys(["x/a.png", "x/b.png", "y/c.png"])))
    assert [image.name for image in data.images] == ["x/a.png"]
    assert "b.json is not valid JSON" in said(data.findings)
    assert "x/c.json" in said(data.findings)


def test_cvat_masks_groups_and_subsets(tmp_path):
    body = (
        '<mask label="cat" rle="1, 3, 2" left="2" top="1" width="3" height="2" group_id="4"/>'
        '<polygon label="cat" points="9,5;11,5;11,7;9,7" group_id="4"/><box label="sign"/><tag label="day"/>'
    )
    content = cvat(body).replace("<image ", '<image subset="Validation" ')
    data = read_labelled(build(tmp_path, {"images/a.png": None, "annotations.xml": content}))
    assert objects_of(data) == expected(("cat", block(3, 1, 5, 2) | block(2, 2, 3, 3) | block(9, 5, 11, 7)))
    assert data.images[0].split == "val"
    assert "sign in a.png" in said(data.findings)


def test_via_projects_check_boxes_and_blank_regions(tmp_path):
    content = via((VIA_BOX, {"note": "old", "Type": {"cat": True}}), (VIA_BOX, {"Type": "dog\n"}), (VIA_BOX, {}))
    content["a.png123"]["regions"] = dict(enumerate(content["a.png123"]["regions"]))
    data = read_labelled(build(tmp_path, {"a.png": None, "project.json": {"_via_img_metadata": content}}))
    assert [name for name, _ in objects_of(data)] == ["cat", "dog"]
    assert 'no "Type"' in said(data.findings)


@pytest.mark.parametrize(
    "paths",
    [
        "train: one/images\nval: two/images",
        "train: ../one/images\nval: ../two/images\ntest: ../test/images",
        "path: /content/gone\ntrain: [one/images]\nval: two\\images",
        "train: first.txt\nval: second.txt",
    ],
)
def test_yolo_splits_come_from_its_yaml(tmp_path, paths):
    files = {"data.yaml": f"{paths}\nnames:\n  0: cat\n  1: dog", "first.txt": "./one/images/a.png"}
    files |= {"second.txt": "D:\\set\\two\\images\\a.png", "one/images/a.png": None, "two/images/a.png": None}
    data = read_labelled(build(tmp_path, files | {"one/labels/a.txt": f"1 {YOLO_BOX}", "two/labels/a.txt": ""}))
    assert [image.split for image in data.images] == ["train", "val"]
    assert (objects_of(data, 0), objects_of(data, 1)) == (expected(("dog", block(*BOX))), [])
    assert data.category_ids == {1: 0, 2: 1}


def test_a_yolo_yaml_may_point_outside_its_folder(tmp_path):
    files = {"set/images/train/a.png": None, "set/labels/train/a.txt": f"0 {YOLO_BOX}"}
    build(tmp_path, files | {"configs/cats.yaml": "path: ../set\ntrain: images/train\nnames: [cat]"})
    assert objects_of(read_labelled(tmp_path / "configs/cats.yaml")) == expected(("cat", block(*BOX)))


def test_yolo_without_names(tmp_path):
    data = read_labelled(build(tmp_path, {"a.png": None, "a.txt": f"2 {YOLO_BOX}"}))
    assert (data.classes, data.category_ids) == (["background", "class_2"], {1: 2})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no labels in a known format"),
        ({"instances_train.json": ""}, r"instances_train\.json is not valid JSON"),
        ({"l.json": coco(["a.png"], [annotation(BOX, 5)])}, r"l\.json: annotation 1 .*category 5"),
        ({"l.json": coco(["a.png"], [annotation(RING[:4])])}, r"l\.json has labels of 12×4"),
        ({"l.json": coco(["a.png"], [annotation(BOX) | {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}])}, "pairs"),
        (
            {"l.json": coco(["a.png"], [annotation(BOX) | {"segmentation": [[1, 2, 3, 4, 5, 1e12]]}])},
            "outside",
        ),
        ({"l.json": ""}, r"l\.json is empty"),
        ({"l.xml": "<annotations><image"}, r"l\.xml is not valid XML"),
        ({"l.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>'}, "entities"),
        ({"l.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"data.yaml": "names: [cat"}, r"data\.yaml is not valid YAML"),
        ({"data.yaml": "names: [cat]", "a.txt": f"3 {YOLO_BOX}"}, r"a\.txt: line 1 .*number 3"),
        ({"a.txt": "0 3 2 9 2 9 6"}, "not pixels"),
    ],
)
def test_faults_name_the_file_and_the_cause(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        read_labelled(build(tmp_path, {"a.png": None, **files})).images[0].read_labels()


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


DOCUMENTS = [
    coco(["a.png"], [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4], "keypoints": [2, 2, 2], "score": 1}]),
    coco(["a.png"], [annotation(BOX), annotation(RING)]),
    labelme("a.png", shape("cat", corners(*BOX)), shape("dog", [[1, 1], [3, 3]], "circle")),
    via((VIA_BOX, {"class": "cat"}), ({"name": "circle", "cx": 4, "cy": 4, "r": 2}, {})),
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([(document, path) for document in DOCUMENTS for path in places(document) if path]),
    st.sampled_from([None, "", "x", -1, 0.5, float("nan"), float("inf"), True, [], [[]], [None], {}, {"a": 1}]),
    st.sampled_from([None, Need.MASKS, Need.BOXES]),
)
def test_json_of_any_shape_is_read_or_refused_with_a_message(tmp_path, place, value, need):
    document = parent = copy.deepcopy(place[0])
    for key in place[1][:-1]:
        parent = parent[key]
    parent[place[1][-1]] = value
    try:
        read_labelled(build(tmp_path, {"a.png": None, "a.json": document}), need=need).images[0].read_labels()
    except UsageError as error:
        assert str(tmp_path) in str(error)
