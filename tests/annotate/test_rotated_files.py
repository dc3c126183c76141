"""Rotated boxes go into the annotator with their angles, and come out changed only by their edits."""

import json
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from annotator import edit, exported, label, opened
from label_files import HEIGHT, WIDTH, build, coco, labelme, shape
from shapely import affinity

from foveal.datasets import Need
from foveal.datasets.convert import export_store
from foveal.datasets.reader import read_labelled


def ring(box, degrees):
    """The corners of a box that is turned clockwise on the screen, from its own top left."""
    x, y, width, height = box
    upright = shapely.MultiPoint([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
    return shapely.get_coordinates(affinity.rotate(upright, degrees))


def text_of(numbers, digits=4):
    return " ".join(f"{each:.{digits}f}" for each in np.ravel(numbers))


def voc(*objects):
    named = "".join(f"<object><name>cat</name><pose>Left</pose>{each}</object>" for each in objects)
    return f"<annotation><filename>a.png</filename>{named}</annotation>"


def from_cvat(box, degrees):
    edges = zip(["xmin", "ymin", "xmax", "ymax"], np.reshape(box, (2, 2)).cumsum(axis=0).ravel(), strict=True)
    rotation = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    return f"<bndbox>{''.join(f'<{tag}>{at}</{tag}>' for tag, at in edges)}</bndbox>{rotation}"


def from_rolabelimg(box, degrees):
    x, y, width, height = box
    sides = {"cx": x + width / 2, "cy": y + height / 2, "w": width, "h": height, "angle": np.radians(degrees)}
    return f"<type>robndbox</type><robndbox>{''.join(f'<{tag}>{at}</{tag}>' for tag, at in sides.items())}</robndbox>"


def in_coco(*annotations):
    shared = {"image_id": 1, "category_id": 1, "area": 8, "iscrowd": 0, "by": "Ada"}
    return {"labels.json": coco(["a.png"], [shared | each for each in annotations])}


def annotations(out):
    return json.loads(next(out.rglob("*.json")).read_text())["annotations"]


def lines(out):
    return next(out.rglob("a.txt")).read_text().splitlines()


def elements(out):
    found = ElementTree.parse(next(out.rglob("a.xml"))).findall("object")
    return [ElementTree.canonicalize(ElementTree.tostring(each), strip_text=True) for each in found]


def shapes(out):
    return json.loads(next(out.rglob("a.json")).read_text())["shapes"]


BOXES = [([1, 2, 4, 2], 30), ([6, 3, 4, 2], 120)]
RINGS = [ring(*each) for each in BOXES]
FILES = {
    "COCO": (
        "coco",
        annotations,
        '"by": "Ada"',
        in_coco(*({"bbox": [0, 0, 1, 1], "corners": each.ravel().tolist()} for each in RINGS)),
    ),
    "CVAT's COCO": (
        "coco",
        annotations,
        '"rotation": 315',
        in_coco(*({"bbox": box, "attributes": {"occluded": False, "rotation": angle}} for box, angle in BOXES)),
    ),
    "YOLO": (
        "yolo",
        lines,
        "0 ",
        {"a.txt": "".join(f"0 {text_of(each / (WIDTH, HEIGHT), 6)}\n" for each in RINGS), "classes.txt": "cat"},
    ),
    "DOTA": (
        "dota",
        lines,
        "cat 2",
        {"a.txt": "gsd:0.5\n" + "".join(f"{text_of(each)} cat {2 * at}\n" for at, each in enumerate(RINGS))},
    ),
    "CVAT's VOC": ("voc", elements, "<value>315.0", {"a.xml": voc(*(from_cvat(*each) for each in BOXES))}),
    "roLabelImg": ("voc", elements, "<pose>Left", {"a.xml": voc(*(from_rolabelimg(*each) for each in BOXES))}),
    "LabelMe": (
        "labelme",
        shapes,
        "oriented_rectangle",
        {"a.json": labelme("a.png", *(shape("cat", each.tolist(), "rotation", flags={}) for each in RINGS))},
    ),
}


def assert_reads_as(folder, expected):
    """Some formats do not say which corner is the first."""
    found = shapely.polygons(read_labelled(folder, need=Need.BOXES).images[0].read_labels().objects.corners)
    assert shapely.hausdorff_distance(found, shapely.polygons(expected)).max() < 0.005


@pytest.mark.parametrize(("to", "entries", "kept", "files"), FILES.values(), ids=FILES)
def test_an_edit_changes_one_entry_and_keeps_its_angle_and_its_fields(to, entries, kept, files, tmp_path):
    _, store = project = opened(data := build(tmp_path / "data", {"a.png": None} | files))
    found = [[*each["box"], each["angle"]] for each in store.labels("a.png").objects]
    assert found == [pytest.approx([*box, angle], abs=0.01) for box, angle in BOXES]
    assert entries(exported(project, to)) == entries(data)

    edit(store, "a.png", lambda own: own[1].update(box=[7, 3, 3, 2], angle=-45))
    *same, changed = entries(out := exported(project, to))
    assert same == entries(data)[:-1] and kept in json.dumps(changed).replace('\\"', '"')
    for folder in (out, store.path):
        assert_reads_as(folder, [RINGS[0], ring([7, 3, 3, 2], -45)])


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "labelme", "dota"])
def test_random_rotated_boxes_survive_an_export(to, tmp_path):
    chance, project = random.Random(to), opened(build(tmp_path / "data", {"a.png": None}), task="detect")
    boxes = [[chance.uniform(0, 6), chance.uniform(0, 4), chance.uniform(1, 6), chance.uniform(1, 4)] for _ in range(9)]
    angles = [0, 90, -90, 180, 89.99, *(chance.uniform(-180, 180) for _ in range(4))]
    drawn = [{"box": box} | ({"angle": angle} if angle else {}) for box, angle in zip(boxes, angles, strict=True)]
    label(project, "a.png", [("cat", each) for each in drawn])
    assert_reads_as(exported(project, to), list(map(ring, boxes, angles)))


def test_turning_one_yolo_box_makes_all_lines_corners_unless_they_have_keypoints(tmp_path):
    def turned(name, rest, described):
        rows = f"0 0.25 0.375 0.5 0.25{rest}\n0 0.5 0.5 0 0{rest}\n0 0.75 0.5 0.25 0.5{rest}\n"
        files = {"images/a.png": None, "labels/a.txt": rows, "data.yaml": f"names: [cat]\n{described}"}
        store = opened(build(tmp_path / name, files), task="detect")[1]
        edit(store, "images/a.png", lambda own: own[1].update(angle=30))
        return " ".join(export_store(store, "yolo", out := tmp_path / f"{name}-out").warnings), out

    said, out = turned("boxes", "", "")
    assert "held no usable object" in said
    assert_reads_as(out, [ring([0, 2, 6, 2], 0), ring([7.5, 2, 3, 4], 30)])
    said, out = turned("poses", " 0.7 0.4 2", "kpt_shape: [1, 3]")
    assert "become upright" in said and all(line.split()[5:] == ["0.7", "0.4", "2"] for line in lines(out))
