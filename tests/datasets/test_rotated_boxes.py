"""Rotated boxes: how each format gives them, what a detector gets, what the check says, and how they convert."""

import io

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from label_files import build, photo, rle_of, said
from PIL import Image

import foveal
from foveal.base.errors import UsageError
from foveal.datasets import LabelOptions, Need
from foveal.datasets.check import check_labelled
from foveal.datasets.reader import read_labelled
from foveal.labels.polygons import smallest_rectangle
from foveal.tasks.detect.config import DetectConfig
from foveal.workflows.check import check

SIZE = (100, 60)
# 40 by 10 about (50, 30), turned clockwise by the angle of a 3-4-5 triangle.
SHIP = np.array([[37, 14], [69, 38], [63, 46], [31, 22]])
RADIANS = np.arctan2(3, 4)
UPRIGHT = np.array([[5, 5], [25, 5], [25, 15], [5, 15]])


def numbers(values):
    return " ".join(f"{each:.6f}" for each in np.ravel(values))


def dota(*quadrilaterals):
    return "".join(f"{numbers(each)} ship 0\n" for each in quadrilaterals)


def coco(*annotations):
    return {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [{"image_id": 1, "category_id": 1, **each} for each in annotations],
    }


def cvat(*degrees):
    boxes = "".join(f'<box label="ship" xtl="30" ytl="25" xbr="70" ybr="35" rotation="{each}"/>' for each in degrees)
    return f'<annotations><image name="a.png" width="100" height="60">{boxes}</image></annotations>'


def robndbox(**fields):
    inner = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
    return f"<annotation><object><name>ship</name><robndbox>{inner}</robndbox></object></annotation>"


def read(root, files, rotated=None, need=Need.BOXES):
    build(root, {"images/a.png": photo("a", SIZE), **files})
    return read_labelled(root, LabelOptions(rotated=rotated), need=need)


def objects(data):
    return data.images[0].read_labels().objects


def are_alike(found, wanted, within=1e-3):
    """Whether two lists of rectangles have the same corners, whichever comes first."""
    gaps = np.linalg.norm(np.asarray(found)[:, :, None] - np.asarray(wanted)[:, None], axis=-1)
    return len(found) == len(wanted) and max(gaps.min(1).max(), gaps.min(2).max()) < within


DIOR = [f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]
STUDIO = {"x": 37, "y": 1400 / 60, "width": 40, "height": 1000 / 60, "rotation": np.degrees(RADIANS)}
STUDIO |= {"rectanglelabels": ["ship"], "original_width": 100, "original_height": 60}
ONE_SHIP = {
    "yolo": {"labels/a.txt": f"0 {numbers(SHIP / SIZE)}", "data.yaml": "names: [ship]"},
    "dota": {"labelTxt/a.txt": f"imagesource:GoogleEarth\r\ngsd:0.146\r\n{dota(SHIP)}"},
    "dota of mmrotate": {"annfiles/a.txt": f"{numbers(SHIP)} ship"},
    "dota of roboflow": {"labelTxt/a.txt": dota(SHIP), "data.yaml": "names: [ship]"},
    "cvat": {"annotations.xml": cvat(np.degrees(RADIANS))},
    "coco": {"a.json": coco({"bbox": [31, 14, 38, 32], "corners": SHIP.ravel().tolist()})},
    "coco of cvat": {
        "a.json": coco({"bbox": [30, 25, 40, 10], "attributes": {"occluded": False, "rotation": np.degrees(RADIANS)}})
    },
    "labelme": {"images/a.json": {"shapes": [{"label": "ship", "points": SHIP.tolist(), "shape_type": "rotation"}]}},
    "label-studio": {"a.json": [{"image": "a.png", "annotation_id": 1, "label": [STUDIO]}]},
    "voc of rolabelimg": {"Annotations/a.xml": robndbox(cx=50, cy=30, w=40, h=10, angle=RADIANS)},
    "voc of dior": {"Annotations/a.xml": robndbox(**dict(zip(DIOR, SHIP.flat, strict=True)))},
}


@pytest.mark.parametrize("name", ONE_SHIP)
def test_rotated_labels_are_read_so_by_default(tmp_path, name):
    data = read(tmp_path, ONE_SHIP[name])
    assert (data.format, data.classes[1:], data.findings.warnings) == (name.split()[0], ["ship"], [])
    assert data.settled(LabelOptions()) == LabelOptions(rotated=True)
    assert are_alike(objects(data).corners, [SHIP])
    upright = read(tmp_path, ONE_SHIP[name], rotated=False)
    assert (upright.rotated, objects(upright).corners) == (False, None)
    assert np.allclose(objects(upright).xyxy, [[31, 14, 69, 46]], atol=1e-3)


@pytest.mark.parametrize(
    ("files", "is_rotated"),
    [
        ({"annotations.xml": cvat(0, 0, 0, 10)}, True),
        ({"annotations.xml": cvat(0, 90)}, False),
        ({"labelTxt/a.txt": dota(UPRIGHT)}, False),
        ({"a.json": coco({"segmentation": [SHIP.ravel().tolist()]})}, False),
        ({"labels/a.txt": f"0 {numbers((SHIP + np.eye(4, 2)) / SIZE)}"}, True),
        ({"labels/a.txt": "0 .4 .1 .5 .1 .9 .9 .3 .9"}, False),
    ],
    ids=["a few turned", "a quarter turn", "upright dota", "a polygon", "a freehand box", "a trapezium"],
)
def test_what_makes_rotated_the_default(tmp_path, files, is_rotated):
    data = read(tmp_path, files)
    assert data.rotated == (objects(data).corners is not None) == is_rotated
    assert data.settled(LabelOptions()).rotated is (True if is_rotated else None)


def test_polygons_masks_and_upright_boxes_give_rectangles(tmp_path):
    rows, columns = np.indices(SIZE[::-1])
    diamond = abs(columns - 50) + abs(rows - 30) <= 10
    around_diamond = [[50.5, 19.5], [61.5, 30.5], [50.5, 41.5], [39.5, 30.5]]
    dented = np.insert(SHIP, 1, [50, 30], axis=0).ravel().tolist()
    drawn = coco({"segmentation": [dented]}, {"segmentation": rle_of(diamond)}, {"bbox": [5, 5, 20, 10]})
    found = objects(read(tmp_path / "objects", {"a.json": drawn}, rotated=True))
    assert are_alike(found.corners, [SHIP, around_diamond, UPRIGHT])
    of_classes = objects(read(tmp_path / "classes", {"masks/a.png": diamond.astype(np.uint8)}, rotated=True))
    assert are_alike(of_classes.corners, [around_diamond])


@given(st.lists(st.tuples(st.integers(-50, 5000), st.integers(-50, 5000)), min_size=1, max_size=12))
@settings(max_examples=60)
def test_the_smallest_rectangle_holds_its_points_in_the_least_area(listed):
    points = np.array(listed, float)
    corners = smallest_rectangle(points)
    along, across = np.diff(corners[:3], axis=0)
    assert abs(along @ across) < 1e-5
    assert np.allclose(corners[3], corners[0] + across)
    assert shapely.distance(shapely.MultiPoint(corners).convex_hull, shapely.points(points)).max() < 1e-6
    least = np.prod(cv2.minAreaRect(points.astype(np.float32))[1])
    assert np.hypot(*along) * np.hypot(*across) == pytest.approx(least, rel=1e-4, abs=1)


@pytest.mark.parametrize("start", range(3))
def test_a_right_triangle_gets_the_rectangle_on_its_legs(start):
    assert are_alike([smallest_rectangle(np.roll(SHIP[:3], start, axis=0))], [SHIP])


def test_the_lines_of_dota(tmp_path):
    tapering = [37, 14, 69, 38, 63, 46, 33, 21]
    lines = [f"{numbers(tapering)} small vehicle 0", f"{numbers(UPRIGHT)} ship 1", "1 2 3 4 5 6 ship 0", ""]
    lines += [f"{numbers(SHIP - [40, 0])} ship 2"]
    files = {"labelTxt/a.txt": "\n".join(lines), "labelTxt/b.txt": "", "images/b.png": None, "images/c.png": None}
    data = read(tmp_path, files)
    found = objects(data)
    assert [data.classes[at] for at in found.class_id] == ["small vehicle", "ship", "ship"]
    assert found.crowd.tolist() == [False, True, True]
    assert are_alike(found.corners, [SHIP, UPRIGHT, SHIP - [40, 0]])
    assert data.images[1].read_labels().objects.corners.shape == (0, 4, 2)
    assert "labelTxt/a.txt: line 3 (it should have the x and y of four corners" in said(data.findings)
    assert "no labels are skipped (1): images/c.png" in said(data.findings)


def checked(root, *quadrilaterals):
    return check_labelled(read(root, {"labelTxt/a.txt": dota(*quadrilaterals)}), Need.BOXES, splits=["train"])


def test_the_faults_of_rotated_boxes(tmp_path):
    crossing = SHIP * [-1, 1] + [100, 0]  # the same upright box lies around it
    past_a_corner = [[-12, 8], [8, -12], [6, -14], [-14, 6]]
    flat = [[10, 10], [20, 20], [30, 30], [40, 40]]
    findings = checked(tmp_path, SHIP, crossing, SHIP, past_a_corner, flat, SHIP - [40, 0], SHIP + 0.05).findings
    counts = {fault: len(found) for fault, found in findings.facts["boxes"].items()}
    assert counts == {"empty": 1, "outside": 1, "doubled": 1, "clipped": 0, "coinciding": 1}
    assert (findings.facts["rotated"], findings.facts["box_sizes"]["median"]) == (True, 20)


def test_turning_a_box_changes_the_fingerprint(tmp_path):
    assert checked(tmp_path, SHIP).fingerprint() != checked(tmp_path, SHIP * [-1, 1] + [100, 0]).fingerprint()


def test_overlays_show_the_rotated_box_and_not_that_around_it(tmp_path):
    build(tmp_path, {"images/a.png": Image.new("RGB", SIZE), "labelTxt/a.txt": dota(SHIP)})
    _, panels = check(tmp_path, Need.BOXES, DetectConfig(out=tmp_path))
    picture = np.asarray(Image.open(io.BytesIO(panels[-1].pictures[0][0])).convert("L"))
    drawn = np.argwhere(picture > picture.max() / 2)[:, ::-1] * SIZE[0] / picture.shape[1]
    assert len(drawn) > 200
    assert shapely.distance(shapely.LinearRing(SHIP), shapely.points(drawn)).max() < 1


BOX = st.tuples(st.floats(0, 100), st.floats(0, 60), st.floats(2, 50), st.floats(2, 50), st.floats(-180, 180))


@settings(max_examples=10)
@given(st.lists(BOX, max_size=3), st.permutations(["coco", "yolo", "labelme", "dota", "voc"]))
@example([], ["yolo", "coco", "labelme"])  # as polygons too, whose numbers are not rounded alike
def test_rotated_boxes_survive_any_chain_of_formats(tmp_path_factory, rows, chain):
    wanted = [SHIP, *(cv2.boxPoints(((x, y), (width, height), degrees)) for x, y, width, height, degrees in rows)]
    wanted = [each + at / 10 for at, each in enumerate(wanted)]  # none is listed twice
    read(source := tmp_path_factory.mktemp("case") / "in", {"labelTxt/a.txt": dota(*wanted)})
    for to in chain:
        foveal.convert(source, to, source := source.with_name(to))
        assert are_alike(objects(read_labelled(source, need=Need.BOXES)).corners, wanted, within=0.01)


@pytest.mark.parametrize("to", ["coco", "yolo", "labelme", "voc", "dota"])
def test_convert_turns_polygons_into_rectangles(tmp_path, to):
    dented = np.insert(SHIP, 1, [50, 30], axis=0).ravel().tolist()
    read(tmp_path / "in", {"a.json": coco({"segmentation": [dented]})})
    findings = foveal.convert(tmp_path / "in", to, tmp_path / "out", rotated=to != "dota")
    assert "Masks" in said(findings)
    assert are_alike(objects(read_labelled(tmp_path / "out", need=Need.BOXES)).corners, [SHIP])


def test_convert_refuses_a_format_with_no_place_for_a_turn(tmp_path):
    read(tmp_path / "in", ONE_SHIP["dota"])
    with pytest.raises(UsageError, match="--to masks cannot hold what --rotated gives"):
        foveal.convert(tmp_path / "in", "masks", tmp_path / "out", rotated=True)


def test_real_roofs_come_back_from_dota_as_the_rectangles_of_their_polygons(real_data, tmp_path):
    path = real_data("rooftops") / "annotations/instances_val.json"
    foveal.convert(path, "dota", tmp_path / "dota")
    before, after = (
        sorted(read_labelled(each, need=Need.BOXES).images, key=lambda image: image.files[0].name)[0].read_labels()
        for each in (path, tmp_path / "dota")
    )
    wanted = [shapely.oriented_envelope(shapely.MultiPoint(np.vstack(each.polygons))).area for each in before.objects]
    assert len(wanted) > 5
    assert shapely.area(shapely.polygons(after.objects.corners)) == pytest.approx(wanted, rel=1e-2)
