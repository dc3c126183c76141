"""Boxes and keypoints: how each format gives them, what a need leaves of them, and how they convert."""

import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, labelme, objects_of, said, shape, stripes
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.datasets import Need
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.labels.labels import Skeleton

XYXY = [3, 2, 9, 7]


def box(xywh=(3, 2, 6, 5), category=1, image=1, **more):
    return {"image_id": image, "category_id": category, "bbox": list(xywh), **more}


def cvat(body):
    return f'<annotations><image name="a.png" width="12" height="8">{body}</image></annotations>'


def voc(name="a.png", xyxy=XYXY):
    edges = "".join(f"<{key}>{at}</{key}>" for key, at in zip(("xmin", "ymin", "xmax", "ymax"), xyxy, strict=True))
    head = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    cat = f"<object>{head}<name>cat</name><bndbox>{edges}</bndbox></object>"
    return f"<annotation><filename>{name}</filename>{cat}</annotation>"


VIA_RECT = {"shape_attributes": {"name": "rect", "x": 3, "y": 2, "width": 6, "height": 5}}
ONE_BOX = {
    "coco": {"labels.json": coco(["a.png"], [box()])},
    "yolo": {"labels/a.txt": "0 0.5 0.5625 0.5 0.625", "data.yaml": "names: [cat]"},
    "voc": {"Annotations/a.xml": voc("renamed.png")},
    "cvat": {"labels.xml": cvat('<box label="cat" xtl="3" ytl="2" xbr="9" ybr="7"/>')},
    "labelme": {"images/a.json": labelme("a.png", shape("cat", [[9, 2], [3, 7]], "rectangle"))},
    "via": {"v.json": [{"filename": "a.png", "regions": [VIA_RECT | {"region_attributes": {"class": "cat"}}]}]},
}


def read(root, files, need=None):
    return read_labelled(build(root, {"images/a.png": None, **files}), need=need)


def objects(data, index=0):
    return pickle.loads(pickle.dumps(data.images[index])).read_labels().objects


@pytest.mark.parametrize("need", [None, Need.BOXES])
@pytest.mark.parametrize("format", ONE_BOX)
def test_every_format_gives_its_boxes(tmp_path, format, need):
    data = read(tmp_path, ONE_BOX[format], need)
    assert (data.format, data.classes, data.has_masks) == (format, ["background", "cat"], False)
    assert not data.findings.warnings
    assert (objects(data).class_id.tolist(), objects(data).xyxy.tolist(), objects(data).regions) == ([1], [XYXY], None)


@pytest.mark.parametrize("need", [Need.PIXELS, Need.MASKS])
@pytest.mark.parametrize("format", ONE_BOX)
def test_a_need_of_masks_fills_rectangles_and_refuses_other_boxes(tmp_path, format, need):
    if format in ("labelme", "via"):
        data = read(tmp_path, ONE_BOX[format], need)
        assert objects_of(data) == [("cat", block(*XYXY).tolist())]
        assert "is filled as one" in said(data.findings)
    else:
        with pytest.raises(UsageError, match=f"{next(iter(ONE_BOX[format]))} has boxes and no masks"):
            read(tmp_path, ONE_BOX[format], need)


def test_the_need_picks_among_formats_that_lie_side_by_side(tmp_path):
    files = {"masks/a.png": stripes(0, 1)} | ONE_BOX["yolo"]
    formats = {need: read(tmp_path, files, need).format for need in (None, Need.PIXELS, Need.BOXES)}
    assert formats == {None: "masks", Need.PIXELS: "masks", Need.BOXES: "yolo"}


def test_pascal_voc_has_its_own_lists_for_boxes_and_for_masks(tmp_path):
    files = {"JPEGImages/a.png": None, "SegmentationClass/a.png": stripes(0, 1), "Annotations/a.xml": voc()}
    build(tmp_path, files | {"ImageSets/Main/val.txt": "a", "ImageSets/Segmentation/train.txt": "a"})
    boxed, masked = (read_labelled(tmp_path, need=need) for need in (Need.BOXES, Need.PIXELS))
    assert (boxed.images[0].split, objects(boxed).xyxy.tolist()) == ("val", [XYXY])
    assert (masked.images[0].split, len(objects(masked))) == ("train", 0)


def test_boxes_among_masks_are_left_out_only_where_masks_are_needed(tmp_path):
    drawn = [annotation((1, 1, 4, 4), bbox=[0, 0, 5, 5]), box(score=0.25, iscrowd=1), annotation((8, -2, 15, 3))]
    files = {"labels.json": coco(["a.png"], drawn)}
    whole = objects(read(tmp_path, files))
    assert whole.xyxy.tolist() == [[0, 0, 5, 5], XYXY, [8, 0, 12, 3]]
    assert (whole[1].region, whole[1].score, whole[1].crowd) == (None, 0.25, True)
    narrow = read(tmp_path, files, Need.MASKS)
    assert objects(narrow).xyxy.tolist() == [[1, 1, 4, 4], [8, 0, 12, 3]]
    assert "only a box are skipped (1): annotation 2 of labels.json" in said(narrow.findings)


def test_polygons_are_filled_only_when_asked_for(tmp_path, monkeypatch):
    data = read(tmp_path, {"labels.json": coco(["a.png"], [annotation((1, 1, 4, 4))])}, Need.BOXES)
    with monkeypatch.context() as patch:
        patch.delattr(masks, "from_polygons")
        [cat] = objects(data)
    assert np.array_equal(masks.decode(cat.rle), block(1, 1, 4, 4))


@pytest.mark.parametrize(
    "files",
    [
        {"masks.json": coco(["a.png"], [annotation((1, 1, 4, 4))]), "boxes.json": coco(["a.png", "b.png"], [box()])},
        {"labels/a.txt": "0 0.1 0.1 0.5 0.1 0.5 0.5", "labels/b.txt": "0 0.5 0.5 0.2 0.2"},
    ],
    ids=["coco", "yolo"],
)
def test_a_file_of_boxes_beside_files_of_masks_does_not_train_as_background(tmp_path, files):
    narrow, whole = (read(tmp_path, files | {"images/b.png": None}, need) for need in (Need.MASKS, None))
    assert [each.name for each in narrow.images] == ["images/a.png"]
    assert "Files with boxes and no masks are skipped" in said(narrow.findings)
    has_regions = {each.name: bool(each.read_labels().objects.regions) for each in whole.images}
    assert has_regions == {"images/a.png": True, "images/b.png": False}


def test_a_malformed_box_costs_only_itself(tmp_path):
    files = {"labels.json": coco(["a.png"], [box([1, 2, 3]), box(), box(category=9), box(keypoints=[1, 2])])}
    data = read(tmp_path, files)
    assert objects(data).xyxy.tolist() == [XYXY, XYXY]
    assert "malformed are skipped (3): annotation 1 of" in said(data.findings)


@pytest.mark.parametrize(("last", "is_box"), [("0.25 0.5", True), ("0.125 0.5", False)])
def test_yolo_has_rotated_boxes_only_if_no_line_can_be_another_polygon(tmp_path, last, is_box):
    lines = [f"0 0.5 0.25 0.75 0.5 0.5 0.75 {each}" for each in ("0.25 0.5", last)]
    corners = objects(read(tmp_path, {"labels/a.txt": "\n".join(lines)})).corners
    assert corners.tolist() == [[[6, 2], [9, 4], [6, 6], [3, 4]]] * 2 if is_box else corners is None


POSE = "0 0.5 0.5625 0.5 0.625"
POSE_YAML = "names: [cat]\nkpt_names: {0: [nose, ear, tail]}\nkpt_shape: "
POINTS = (
    '<points label="nose" points="3,2" occluded="0" outside="0"/><points label="ear" points="0,0" outside="1"/>'
    '<points label="tail" points="9,7" occluded="1"/>'
)


@pytest.mark.parametrize(
    ("files", "last"),
    [
        ({"labels/a.txt": f"{POSE} .25 .25 2 0 0 0 .75 .875 1", "data.yaml": POSE_YAML + "[3, 3]"}, 1),
        ({"labels/a.txt": f"{POSE} .25 .25 0 0 .75 .875", "data.yaml": POSE_YAML + "[3, 2]"}, 2),
        ({"labels.xml": cvat(f'<skeleton label="cat">{POINTS}</skeleton>')}, 1),
    ],
    ids=["yolo", "yolo without visibility", "cvat"],
)
def test_keypoints_and_their_names(tmp_path, files, last):
    data = read(tmp_path, files)
    assert data.skeletons == {1: Skeleton(("nose", "ear", "tail"))}
    assert objects(data).keypoints.tolist() == [[[3, 2, 2], [0, 0, 0], [9, 7, last]]]
    margin = 0.15 * np.hypot(6, 5) * ("labels.xml" in files)  # a skeleton of CVAT has no box
    assert np.allclose(objects(data).xyxy, [[3 - margin, 2 - margin, 9 + margin, min(7 + margin, HEIGHT)]])
    with pytest.raises(UsageError, match="boxes and no masks"):
        read_labelled(tmp_path, need=Need.MASKS)


def test_classes_keep_their_own_skeletons_in_coco(tmp_path):
    drawn = [box(keypoints=[4, 3, 2]), box(category=2, keypoints=[5, 3, 1, 0, 0, 0]), box()]
    content = coco(["a.png"], drawn, {1: "dot", 2: "rod"})
    content["categories"][0] |= {"keypoints": ["middle"], "skeleton": []}
    content["categories"][1] |= {"keypoints": ["top", "end"], "skeleton": [[1, 2]]}
    assert objects(read(tmp_path / "in", {"labels.json": content})).keypoints.shape == (3, 2, 3)
    convert(tmp_path / "in", "coco", tmp_path / "out")
    written = json.loads((tmp_path / "out/annotations/instances.json").read_text())
    assert written["categories"] == content["categories"]
    assert [each.get("keypoints") for each in written["annotations"]] == [each.get("keypoints") for each in drawn]


def span(length):
    return st.lists(st.floats(0, length, width=32), min_size=2, max_size=2).map(sorted)


OBJECT = st.tuples(st.sampled_from([3, 8]), span(WIDTH), span(HEIGHT))


@settings(max_examples=15)
@given(st.lists(OBJECT, min_size=1, max_size=4), st.permutations(["coco", "yolo", "labelme"]))
def test_boxes_survive_any_chain_of_formats(tmp_path_factory, rows, chain):
    drawn = [box((x0, y0, x1 - x0, y1 - y0), category) for category, (x0, x1), (y0, y1) in rows]
    files = {"a.png": None, "labels.json": coco(["a.png"], drawn, {3: "dog", 8: "cat"})}
    source = build(tmp_path_factory.mktemp("case") / "in", files)
    for to in chain:
        convert(source, to, source := source.with_name(to))
        found = objects(data := read_labelled(source))
        assert [data.classes[at] for at in found.class_id] == [{3: "dog", 8: "cat"}[row[0]] for row in rows]
        assert np.allclose(found.xyxy, [(x0, y0, x1, y1) for _, (x0, x1), (y0, y1) in rows], atol=1e-5)
        assert found.regions is None


@pytest.mark.parametrize("to", ["coco", "labelme", "yolo", "masks"])
def test_a_box_beside_a_mask_converts_or_its_loss_is_said(tmp_path, to):
    read(tmp_path / "in", {"labels.json": coco(["a.png"], [annotation((0, 0, 2, 2)), box()])})
    findings = convert(tmp_path / "in", to, tmp_path / "out")
    assert objects(read_labelled(tmp_path / "out")).xyxy.round(5).tolist() == [[0, 0, 2, 2]] + [XYXY] * (to != "masks")
    assert ("Boxes" in said(findings)) == (to != "coco")


def test_real_yolo_boxes_equal_their_lines(real_data):
    root = real_data("aquarium")
    names = yaml.safe_load((root / "data.yaml").read_text())["names"]
    data = read_labelled(root)
    counts = {"train": 0, "val": 0}
    for image in data.images:
        labels = image.read_labels()
        rows = np.array(image.files[1].read_text().split(), float).reshape(-1, 5)
        edges = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
        assert np.allclose(labels.objects.xyxy, edges * (labels.size * 2))
        assert [data.classes[at] for at in labels.objects.class_id] == [names[int(at)] for at in rows[:, 0]]
        counts[image.split] += len(rows)
    assert counts == {"train": 1650, "val": 547}


def test_real_voc_boxes_equal_their_xml(real_data):
    data = read_labelled(real_data("blood-cells"))
    assert [sum(each.split == split for each in data.images) for split in ("train", "val", "test")] == [235, 70, 59]
    for image in data.images:
        stored = ElementTree.parse(image.files[1]).findall("object")
        ours = [(data.classes[each.class_id], each.xyxy.tolist()) for each in image.read_labels().objects]
        assert ours == [(each.findtext("name"), [float(edge.text) for edge in each.find("bndbox")]) for each in stored]


def test_real_keypoints_come_back_from_yolo_as_pycocotools_read_them(real_data, tmp_path):
    path = real_data("mouse-keypoints") / "annotations/keypoints_val.json"
    convert(path, "yolo", tmp_path / "yolo")
    convert(tmp_path / "yolo", "coco", tmp_path / "coco")
    before, after = COCO(path), COCO(next(tmp_path.glob("coco/annotations/*")))
    assert after.cats[0]["keypoints"] == before.cats[1]["keypoints"]
    old, new = (
        {each.imgs[row["image_id"]]["file_name"]: row["bbox"] + row["keypoints"] for row in each.anns.values()}
        for each in (before, after)
    )
    assert len(old) == 25
    assert all(np.allclose(new[name], old[name], atol=1e-4) for name in old)
