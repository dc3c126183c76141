"""Keypoints as each tool saves them, and how they convert."""

import json
from html import escape

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import build, photo, said, shape

import foveal
from foveal.base.errors import UsageError
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import Skeleton

SIZE = (200, 100)
NAMES = ("snout", "left_ear", "right_ear")
EDGES = ((0, 1), (0, 2))
MOUSE = [[20, 30, 2], [60, 60, 1], [0, 0, 0]]
BOX = [10, 20, 70, 80]
# The extent of its points has a diagonal of 50, of which the margin is 15%.
AROUND = [12.5, 22.5, 67.5, 67.5]


def read(root, files, need=Need.KEYPOINTS):
    images = {} if any(name.endswith(".png") for name in files) else {"a.png": None}
    files = {name: photo(name, SIZE) if content is None else content for name, content in (images | files).items()}
    return read_labelled(build(root, files), need=need)


def objects(data, index=0):
    return data.images[index].read_labels().objects


def named(data, index=0):
    """The class of each object of an image, with its labelled keypoints by name."""
    found = []
    for each in objects(data, index):
        names = data.skeletons[each.class_id].names if each.class_id in data.skeletons else ()
        rows = zip(names, each.keypoints.round(2).tolist(), strict=False)
        found.append((data.classes[each.class_id], {name: row for name, row in rows if row[2]}))
    return found


def coco(*annotations, image="a.png", others=(), **category):
    mouse = {"id": 1, "name": "mouse", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]} | category
    return {
        "images": [{"id": 1, "file_name": image}],
        "categories": [mouse, *others],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 60, 60], **each} for each in annotations],
    }


def pose(keypoints=MOUSE, **more):
    return {"keypoints": [each for row in keypoints for each in row], **more}


def cvat(body, labels=""):
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    return {"annotations.xml": f'<annotations>{meta}<image name="a.png">{body}</image></annotations>'}


def point(name, x, y, group=None, **more):
    return shape(name, [[x, y]], "point", group_id=group, **more)


def rectangle(label, xyxy, group=None):
    return shape(label, [xyxy[:2], xyxy[2:]], "rectangle", group_id=group)


def labelme(*shapes, name="a"):
    return {f"{name}.json": {"shapes": shapes, "imagePath": f"{name}.png"}, f"{name}.png": None}


SVG = (
    '<line data-type="edge" data-node-from="7" data-node-to="2"></line><line data-node-from="7" data-node-to="3"/>'
    '<circle data-element-id="1" data-node-id="7" data-label-name="snout"></circle>'
    '<circle data-element-id="2" data-node-id="2" data-label-id="52"></circle>'
    '<circle data-element-id="3" data-node-id="3" data-label-name="right_ear"></circle>'
)
LABELS = f"<label><name>mouse</name><type>skeleton</type><svg>{escape(SVG)}</svg></label>" + "".join(
    f"<label><name>{name}</name><type>points</type><parent>mouse</parent></label>" for name in NAMES
)
SKELETON = (
    '<skeleton label="mouse" group_id="4"><points label="right_ear" outside="1" points="5,5"/>'
    '<points label="left_ear" outside="0" occluded="1" points="60,60"/>'
    '<points label="snout" points="20,30"/></skeleton>'
)
CVAT_BOX = '<box label="mouse" xtl="10" ytl="20" xbr="70" ybr="80" group_id="4"/>'
CVAT_POINTS = (
    '<points label="snout" points="20,30" group_id="4"/><points label="left_ear" occluded="1" points="60,60"/>'
)
LINE = "0 .2 .5 .3 .6 .1 .3 2 .3 .6 1 .5 .5 0"
YAML = "names: [mouse]\nkpt_shape: [3, 3]\nkpt_names: "
EAR = point("left_ear", 60, 60, flags={"occluded": True})
ONE_MOUSE = {
    "coco": ({"a.json": coco(pose())}, BOX),
    "coco with nulls": ({"a.json": coco(pose([*MOUSE[:2], [None, None, 2]]))}, BOX),
    "coco with no box": ({"a.json": coco(pose(bbox=[0, 0, 0, 0]))}, AROUND),
    "coco beside instances": (
        {"annotations/person_keypoints_val.json": coco(pose()), "annotations/instances_val.json": coco({}, {})},
        BOX,
    ),
    "yolo": ({"a.txt": LINE, "data.yaml": YAML + f"{{0: {list(NAMES)}}}"}, BOX),
    "yolo with one list": ({"a.txt": LINE.replace(".5 .5 0", "nan nan nan"), "data.yaml": YAML + f"{[*NAMES]}"}, BOX),
    "cvat": (cvat(SKELETON, LABELS), AROUND),
    "cvat with a box": (cvat(CVAT_BOX + SKELETON, LABELS), BOX),
    "cvat points": (cvat(CVAT_BOX + CVAT_POINTS), BOX),
    "labelme": (labelme(point("snout", 20, 30, 1), EAR | {"group_id": 1}, rectangle("mouse", BOX, 1)), BOX),
    "labelme ungrouped": (
        labelme(rectangle("mouse", BOX), point("snout", 20, 30), EAR, point("right_ear", None, None)),
        BOX,
    ),
}


@pytest.mark.parametrize("name", ONE_MOUSE)
def test_every_format_gives_the_same_mouse(tmp_path, name):
    files, box = ONE_MOUSE[name]
    data = read(tmp_path, files)
    assert (data.format, data.classes[1:], data.findings.warnings) == (name.split()[0], ["mouse"], [])
    assert named(data) == [("mouse", {"snout": [20, 30, 2], "left_ear": [60, 60, 1]})]
    found = objects(data)
    assert np.allclose(found.xyxy, [box])
    assert not found.keypoints[found.keypoints[..., 2] == 0].any()


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco(pose())},
        {"a.json": coco(pose(), skeleton=[[0, 1], [0, 2]])},
        {"a.json": coco(pose(), skeleton=[["snout", "left_ear"], ["snout", "right_ear"]])},
        {"a.json": coco(pose(), skeleton=[[1, 2], [1, 3], [3, 4]])},
        cvat(SKELETON, LABELS),
    ],
    ids=["from 1", "from 0", "by name", "past the end", "cvat"],
)
def test_edges(tmp_path, files):
    assert read(tmp_path, files).skeletons == {1: Skeleton(NAMES, EDGES)}


@pytest.mark.parametrize(
    ("listed", "mirrored", "remark"),
    [([0, 2, 1], (0, 2, 1), ""), ([0, 1, 2], None, "swaps nothing"), ([1, 2, 0], None, "does not swap pairs")],
)
def test_flip_idx(tmp_path, listed, mirrored, remark):
    data = read(tmp_path, {"a.txt": LINE, "data.yaml": f"names: [mouse]\nkpt_shape: [3, 3]\nflip_idx: {listed}"})
    assert data.skeletons == {1: Skeleton(("1", "2", "3"), mirrored=mirrored)}
    assert remark in said(data.findings)


def test_boxes_crowds_and_regions_are_kept_beside_keypoints(tmp_path):
    outline = {"segmentation": [[10, 20, 70, 20, 70, 80]]}
    drawn = coco(pose(**outline), {}, {"category_id": 2}, pose([[0] * 9], iscrowd=1), others=[{"id": 2, "name": "cup"}])
    data = read(tmp_path, {"a.json": drawn})
    found = objects(data)
    assert (list(data.skeletons), found.class_id.tolist(), found.crowd.tolist()) == ([1], [1, 1, 2, 1], [0, 0, 0, 1])
    assert found.keypoints.tolist() == [MOUSE, *np.zeros((3, 3, 3)).tolist()]
    assert found[0].polygons[0].ravel().tolist() == outline["segmentation"][0]


@pytest.mark.parametrize(
    ("keypoints", "box"),
    [
        ([[50, 50, 2], [0, 0, 0], [0, 0, 0]], [47, 47, 53, 53]),
        ([[50, 50, 2], [150, 50, 2], [100, 50, 1]], [35, 35, 165, 65]),
        ([[0, 100, 2], [0, 0, 0], [0, 0, 0]], [0, 97, 3, 100]),
    ],
    ids=["one point", "a line", "a corner"],
)
def test_points_alone_get_a_box_with_an_area(tmp_path, keypoints, box):
    assert np.allclose(objects(read(tmp_path, {"a.json": coco(pose(keypoints, bbox=None))})).xyxy, [box])


def test_files_that_order_their_points_differently_are_matched_by_name(tmp_path):
    val = coco(pose([[1, 2, 2], [3, 4, 2]]), image="b.png", keypoints=["tail", "snout"], skeleton=[])
    data = read(tmp_path, {"a.png": None, "b.png": None, "a_val.json": val, "z_train.json": coco(pose())})
    assert data.skeletons == {1: Skeleton((*NAMES, "tail"), EDGES)}
    assert objects(data).keypoints.tolist() == [[*MOUSE, [0, 0, 0]]]
    assert named(data, 1) == [("mouse", {"snout": [3, 4, 2], "tail": [1, 2, 2]})]
    assert "mouse in a_val.json differs in left_ear, right_ear, tail" in said(data.findings)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": coco({}, keypoints=[])}, "(?s)coco labels with no keypoints.*foveal train detect"),
        ({}, "no keypoints in a known format.*DeepLabCut"),
        ({"labeled-data/v/CollectedData_me.h5": b"HDF"}, r"CollectedData_me.h5 is not read.*CSV"),
        ({"CollectedData_me.csv": "scorer,me,me"}, "CollectedData_me.csv has no row `coords`"),
        (labelme(*[point("head", 5, 5), point("tail", 9, 9)] * 2), "several head: give each object a group id"),
    ],
)
def test_data_without_keypoints_is_refused_with_the_fix(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, files)


LEFT, RIGHT = rectangle("cat", [0, 0, 100, 100]), rectangle("cat", [50, 0, 200, 100])


@pytest.mark.parametrize(
    ("shapes", "wanted"),
    [
        ([LEFT, point("nose", 70, 5), RIGHT, point("nose", 80, 5)], [("cat", [70]), ("cat", [80])]),
        ([LEFT, RIGHT, point("nose", 70, 5), point("nose", 150, 5)], [("cat", [70]), ("cat", [150])]),
        ([LEFT, RIGHT, point("nose", 70, 5), point("nose", 80, 5)], [("cat", []), ("cat", [])]),
        ([LEFT, point("nose", 105, 5), point("tail", 190, 5)], [("cat", [105])]),
        ([LEFT, point("nose", 70, 5, group=2), point("tail", 80, 5, group=1)], [("cat", [70, 80])]),
        ([point("tail", 80, 5), point("nose", 70, 5)], [("object", [70, 80])]),
        ([point("a", 1, 5, 0), point("a", 2, 5, 1), point("b", 3, 5, 0)], [("object", [1, 3]), ("object", [2])]),
        ([point("cell", 1, 5), point("cell", 2, 5)], [("object", [1]), ("object", [2])]),
    ],
    ids=["in turn", "by elimination", "ambiguous", "near and far", "other ids", "alone", "groups", "one name"],
)
def test_the_points_of_labelme_find_their_objects(tmp_path, shapes, wanted):
    data = read(tmp_path, labelme(*shapes) | labelme(LEFT, point(shapes[-1]["label"], 9, 9), name="b"))
    assert [(label, [x for x, _, _ in own.values()]) for label, own in named(data)] == wanted
    is_lost = sum(each["shape_type"] == "point" for each in shapes) > sum(len(own) for _, own in wanted)
    assert ("could be of several objects, or of none" in said(data.findings)) == is_lost


def test_unasked_only_points_that_look_like_poses_are_keypoints(tmp_path):
    posed = read(tmp_path / "posed", ONE_MOUSE["labelme"][0], need=None)
    assert (posed.has_masks, objects(posed).entries) == (False, [(2, 0, 1)])
    assert not read(tmp_path / "counted", labelme(point("cell", 1, 5), point("cell", 20, 5)), need=None).skeletons
    assert read(tmp_path / "posed", ONE_MOUSE["labelme"][0], Need.MASKS).classes[1:] == ["left_ear", "mouse", "snout"]


def table(*rows, index=1, individuals=(), parts=NAMES[:2]):
    def head(name, cells):
        return ",".join([name, *[""] * (index - 1), *cells])

    twice = [[each for each in names for _ in "xy"] for names in (individuals, parts)]
    lines = [head("scorer", ["me"] * len(twice[1])), *[head("individuals", twice[0])] * bool(individuals)]
    return "\n".join([*lines, head("bodyparts", twice[1]), head("coords", "xy" * len(parts)), *rows])


@pytest.mark.parametrize(
    "text",
    [
        table("labeled-data/v/img1.png,20,30,60.5,60"),
        table("labeled-data\\v\\img1.png,20.0,30.0,60.5,60.0"),
        table("labeled-data,v,img1.png,20,30,60.5,60", index=3),
        table("labeled-data/renamed/img1.png,20,30,60.5,60").replace(",", ";").replace("60.5", "60,5"),
    ],
    ids=["one column", "windows", "three columns", "a spreadsheet"],
)
@pytest.mark.parametrize("data", ["", "labeled-data/v", "labeled-data/v/CollectedData_me.csv", "config.yaml"])
def test_the_table_of_deeplabcut(tmp_path, text, data):
    config = "scorer: me\nbodyparts: [snout, left_ear]\nskeleton:\n- [left_ear, snout]\n- [objectA, bodypart3]"
    read(
        tmp_path, {"labeled-data/v/img1.png": None, "labeled-data/v/CollectedData_me.csv": text, "config.yaml": config}
    )
    found = read_labelled(tmp_path / data, need=Need.KEYPOINTS)
    assert (found.skeletons, found.findings.warnings) == ({1: Skeleton(NAMES[:2], ((1, 0),))}, [])
    assert named(found) == [("animal", {"snout": [20, 30, 2], "left_ear": [60.5, 60, 2]})]


def test_a_project_of_several_animals_and_videos(tmp_path):
    def frames(*rows):
        return table(*rows, individuals=["m1", "m1", "m2", "m2", "single"], parts=[*NAMES[:2], *NAMES[:2], "corner"])

    first = frames("labeled-data/a/img1.png,1,2,3,4,,,5,6,7,8", "labeled-data/a/img2.png,,,NaN,NaN,,,,,,")
    files = dict.fromkeys(f"labeled-data/{each}.png" for each in ("a/img1", "a/img2", "b/img1", "a_labeled/img1"))
    files |= {
        "labeled-data/a/CollectedData_me.csv": first,
        "labeled-data/a/machinelabels.csv": first.replace("x,y\n", "x,likelihood\n"),
        "labeled-data/b/CollectedData_me.csv": frames("labeled-data/b/img1.png,,,,,9,9", "labeled-data/b/img2.png,1,1"),
        "labeled-data/c/CollectedData_me.csv": frames("labeled-data/c/img1.png,1,1"),
        "labeled-data/d/CollectedData_me.h5": b"HDF",
        "training-datasets/iteration-0/CollectedData_me.csv": first,
    }
    data = read(tmp_path, files)
    assert [image.name for image in data.images] == ["labeled-data/a/img1.png", "labeled-data/b/img1.png"]
    animals = [("animal", {"snout": [1, 2, 2], "left_ear": [3, 4, 2]}), ("animal", {"left_ear": [5, 6, 2]})]
    assert named(data) == [*animals, ("unique", {"corner": [7, 8, 2]})]
    assert named(data, 1) == [("animal", {"snout": [9, 9, 2]})]
    assert sorted(map(len, data.findings.facts["skipped"].values())) == [1, 1, 2]  # an .h5, an empty row, no frames


KEYPOINT = st.tuples(st.integers(0, 200), st.integers(0, 100), st.integers(0, 2))
OBJECT = st.tuples(st.sampled_from([1, 2, 3]), st.lists(KEYPOINT, min_size=3, max_size=3))


@settings(max_examples=12)
@given(st.lists(OBJECT, max_size=4), st.permutations(["coco", "yolo", "labelme"]))
def test_keypoints_survive_any_chain_of_formats(tmp_path_factory, rows, chain):
    classes = {1: ("mouse", NAMES), 2: ("rod", ("tip",)), 3: ("cup", ())}
    rows = [(1, MOUSE), *((number, own[: len(classes[number][1])]) for number, own in rows)]
    others = [{"id": 2, "name": "rod", "keypoints": ["tip"]}, {"id": 3, "name": "cup"}]
    drawn = [pose(own, category_id=number, bbox=[at, 20, 60, 60]) for at, (number, own) in enumerate(rows)]
    wanted = [
        (classes[number][0], {name: list(row) for name, row in zip(classes[number][1], own, strict=True) if row[2]})
        for number, own in rows
    ]
    read(source := tmp_path_factory.mktemp("case") / "in", {"a.json": coco(*drawn, others=others)})
    for to in chain:
        foveal.convert(source, to, source := source.with_name(to))
        data = read_labelled(source, need=Need.KEYPOINTS)
        assert (named(data), data.classes[1:]) == (wanted, ["mouse", "rod", "cup"])
        assert (data.skeletons[1].names[:2], 3 in data.skeletons) == (NAMES[:2], False)
        assert np.allclose(objects(data).xyxy, [[at, 20, at + 60, 80] for at in range(len(rows))], atol=1e-4)


def test_the_pairs_of_a_mirror_are_written_or_their_loss_is_said(tmp_path):
    read(tmp_path / "named", {"a.json": coco(pose())})
    assert "edges of skeletons are not written" in said(foveal.convert(tmp_path / "named", "yolo", tmp_path / "yolo"))
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["flip_idx"] == [0, 2, 1]
    read(tmp_path / "in", {"a.txt": LINE, "data.yaml": "names: [mouse]\nkpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"})
    foveal.convert(tmp_path / "in", "coco", tmp_path / "coco")
    assert read_labelled(tmp_path / "coco").skeletons[1].mirrored == (1, 0, 2)
    assert "mirror swaps are not written" in said(foveal.convert(tmp_path / "in", "labelme", tmp_path / "labelme"))


@pytest.mark.parametrize(("x", "is_said"), [(200, False), (201, True)])
def test_yolo_says_when_a_point_lies_outside_its_image(x, is_said, tmp_path):
    read(tmp_path / "in", {"a.json": coco(pose([*MOUSE[:2], [x, 50, 1]]))})
    assert (
        "outside their image are kept" in said(foveal.convert(tmp_path / "in", "yolo", tmp_path / "out"))
    ) == is_said


def test_yolo_gets_masks_or_keypoints(tmp_path):
    read(tmp_path / "in", {"a.json": coco(pose(segmentation=[[10, 20, 70, 20, 70, 80]]))})
    assert "unless you pass --keypoints" in said(foveal.convert(tmp_path / "in", "yolo", tmp_path / "masks"))
    assert "Masks and polygons are not" in said(
        foveal.convert(tmp_path / "in", "yolo", tmp_path / "out", keypoints=True)
    )
    assert (tmp_path / "out/labels/a.txt").read_text() == "0 0.2 0.5 0.3 0.6 0.1 0.3 2 0.3 0.6 1 0 0 0\n"


def test_several_animals_come_back_from_deeplabcut(tmp_path):
    read(tmp_path / "in", {"a.json": coco(pose(), pose([[0, 0, 0], [0, 0, 0], [7.25, 8, 2]]), {})})
    findings = foveal.convert(tmp_path / "in", "deeplabcut", tmp_path / "out")
    data = read_labelled(tmp_path / "out", need=Need.KEYPOINTS)
    assert data.skeletons == {1: Skeleton(NAMES, EDGES)}
    assert [own for _, own in named(data)] == [
        {"snout": [20, 30, 2], "left_ear": [60, 60, 2]},
        {"right_ear": [7.25, 8, 2]},
    ]
    assert all(loss in said(findings) for loss in ("Hidden keypoints become visible", "no labelled keypoint", "Boxes"))


def test_real_mice_come_back_from_deeplabcut(real_data, tmp_path):
    root = real_data("mouse-keypoints")
    foveal.convert(root, "deeplabcut", tmp_path / "out")
    found = {
        (image.split, image.files[0].name): image.read_labels().objects.keypoints.ravel().tolist()
        for image in read_labelled(tmp_path / "out", need=Need.KEYPOINTS).images
    }
    wanted = {}
    for split in ("train", "val"):
        content = json.loads((root / f"annotations/keypoints_{split}.json").read_text())
        names = {each["id"]: each["file_name"] for each in content["images"]}
        wanted |= {(split, names[each["image_id"]]): each["keypoints"] for each in content["annotations"]}
    assert found == wanted
