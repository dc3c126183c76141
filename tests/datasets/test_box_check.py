"""The check of boxes: which are usable, what it says of the others, and files in another convention."""

import io
import json
import pickle

import numpy as np
import pytest
from label_files import annotation, block, build, coco, photo, said
from PIL import Image

from foveal.base.contrast import PHOTOS
from foveal.datasets import LabelOptions, Need
from foveal.datasets.check import check_labelled
from foveal.datasets.reader import read_labelled
from foveal.datasets.scoring import check_for_scoring
from foveal.datasets.splits import NO_HISTORY
from foveal.labels import masks
from foveal.labels.palette import palette
from foveal.recipe.config import ImageConfig
from foveal.workflows.check import check

SIZE = (320, 200)


def checked(root):
    return check_labelled(read_labelled(root, need=Need.BOXES), Need.BOXES)


def write_coco(root, rows, split="train", size=SIZE, stated=None):
    """A split with an image for each list of rows. A row is four numbers, and then perhaps more fields."""
    names = [f"{split}{at}.jpg" for at in range(len(rows))]
    annotations = [
        {"image_id": image, "category_id": 1, "bbox": [*map(float, row[:4])], **dict(*row[4:])}
        for image, own in enumerate(rows, 1)
        for row in own
    ]
    content = coco(names, annotations, {1: "cat", 2: "dog"})
    for entry in content["images"]:
        entry["width"], entry["height"] = stated or size
    return build(root / split, {"labels.json": content} | {name: photo(name, size) for name in names}).parent


def write_voc(root, rows):
    keys = ("xmin", "ymin", "xmax", "ymax")
    for at, own in enumerate(rows):
        edges = ["".join(f"<{key}>{value}</{key}>" for key, value in zip(keys, row, strict=True)) for row in own]
        body = "".join(f"<object><name>cat</name><bndbox>{each}</bndbox></object>" for each in edges)
        build(root, {f"{at}.xml": f"<annotation>{body}</annotation>", f"{at}.jpg": photo(str(at), SIZE)})
    return root


def write_yolo(root, rows):
    for at, own in enumerate(rows):
        lines = "".join(f"0 {' '.join(map(str, row))}\n" for row in own)
        build(root, {f"labels/{at}.txt": lines, f"images/{at}.jpg": photo(str(at), SIZE)})
    return root


def scattered(seed):
    """The corners and the sides [4, 30, 2] of boxes at random places in four images."""
    random = np.random.default_rng(seed)
    sides = random.uniform(0.05, 0.4, (4, 30, 2)) * SIZE
    return random.uniform(0, 1, sides.shape) * (SIZE - sides), sides


FAULTY = [
    (10, 10, 40, 20),
    (10, 10, 40, 20),
    (20, 12, 10, 10, {"category_id": 2}),
    (5, 5, 0, 9),
    (90, 90, -9, 9),
    (0.25, 0.25, 0.5, 0.5),
    (400, 10, 20, 20),
    (300, 150, 40, 20),
    (-1, 100, 11, 10),
    (100, 100, 100, 100, {"iscrowd": 1}),
]


def test_only_usable_boxes_are_given_and_the_others_are_named(tmp_path):
    write_coco(tmp_path, [FAULTY, []])
    result = checked(write_coco(tmp_path, [[(0, 0, 100, 100)]], "val"))
    image, background = result.splits["train"]
    objects = pickle.loads(pickle.dumps(image)).read_labels().objects
    kept = [[10, 10, 50, 30], [20, 12, 30, 22], [300, 150, 320, 170], [0, 100, 10, 110], [100, 100, 200, 200]]
    assert (objects.xyxy.tolist(), objects.crowd.tolist()) == (kept, [False] * 4 + [True])
    assert len(background.read_labels().objects) == 0
    assert result.usable[image].objects == [(1, 800), (2, 100), (1, 400), (1, 100)]
    assert (result.findings.ok, result.classes) == (True, ["cat", "dog"])

    facts = json.loads(json.dumps(result.findings.as_json()))
    assert {fault: [each["xyxy"] for each in found] for fault, found in facts["boxes"].items()} == {
        "empty": [[5, 5, 5, 14], [90, 90, 81, 99], [0.25, 0.25, 0.75, 0.75]],
        "outside": [[400, 10, 420, 30]],
        "doubled": [[10, 10, 50, 30]],
        "clipped": [[300, 150, 340, 170]],
        "coinciding": [],
    }
    assert "outside their image are skipped (1): cat from (400, 10) to (420, 30) in train/train0.jpg" in said(
        result.findings
    )
    assert facts["splits"]["train"] == {
        "images": 2,
        "objects": 4,
        "crowds": 1,
        "background_images": 1,
        "most_objects": 4,
        "per_class": {"cat": {"objects": 3, "images": 1}, "dog": {"objects": 1, "images": 1}},
    }
    cat = {"small": 3, "medium": 0, "large": 1, "smallest": 10, "median": 24.1, "largest": 100}
    assert facts["box_sizes"]["per_class"]["cat"] == cat


def test_one_object_under_two_classes_or_drawn_twice_is_named_and_kept(tmp_path):
    rows = [
        (10, 10, 99, 99),
        (10, 10, 99, 99, {"category_id": 2}),
        (150, 10, 99, 99),
        (151, 10, 99, 99),
        (5, 5, 99, 99),
    ]
    result = checked(write_coco(tmp_path, [rows]))
    named = [(each["label"], each["xyxy"][0]) for each in result.findings.facts["boxes"]["coinciding"]]
    assert named == [("dog", 10), ("cat", 151)]
    assert result.count("objects", "train").total() == 5


@pytest.mark.parametrize("changed", [(1, 1, 9, 8.5), (1, 1, 9, 9, {"category_id": 2}), (1, 1, 9, 9, {"iscrowd": 1})])
def test_the_fingerprint_changes_with_the_boxes(tmp_path, changed):
    before, same, after = (
        checked(write_coco(tmp_path, [[row]])).fingerprint() for row in [(1, 1, 9, 9)] * 2 + [changed]
    )
    assert before == same != after


def test_the_check_fills_no_polygon_and_paints_no_map(tmp_path, monkeypatch):
    build(tmp_path, {"a.png": None, "labels.json": coco(["a.png"], [annotation((1, 1, 4, 5))])})
    monkeypatch.delattr(masks, "from_polygons")
    monkeypatch.delattr(masks, "paint")
    assert [summary.objects for summary in checked(tmp_path).usable.values()] == [[(1, 12)]]


def test_class_masks_give_a_box_for_each_connected_region(tmp_path):
    mask = (
        (block(0, 0, 2, 2) | block(2, 2, 4, 3) | block(9, 5, 12, 8)) + 2 * block(5, 0, 7, 8) + 255 * block(8, 0, 12, 2)
    )
    files = {"images/a.png": None, "masks/a.png": mask.astype(np.uint8), "classes.txt": "background\ncat\ndog\nfox"}
    data = read_labelled(build(tmp_path, files), need=Need.BOXES)
    found = [(each.class_id, each.xyxy.tolist()) for each in data.images[0].read_labels().objects]
    assert found == [(1, [0, 0, 4, 3]), (1, [9, 5, 12, 8]), (2, [5, 0, 7, 8])]
    assert data.category_ids == {1: 1, 2: 2, 3: 3}
    assert "each connected region" in said(data.findings)


def test_scoring_reads_the_boxes_of_its_split(tmp_path):
    write_coco(tmp_path, [[(1, 1, 9, 9)]])
    write_coco(tmp_path, [[(1, 1, 5, 4)], []], "val")
    result = check_for_scoring(tmp_path, Need.BOXES, LabelOptions(), PHOTOS, None, NO_HISTORY)
    assert result.findings.ok
    assert [summary.objects for summary in result.usable.values()] == [[(1, 20)], []]


@pytest.mark.parametrize(
    ("rows", "stated", "message"),
    [
        ([[(1, 1, 9, 9), (5, 5, 0, 0), (-50, -50, 9, 9)]], None, "3 boxes, and 2 of them are empty or outside"),
        ([[], []], None, "no box in any training image"),
        ([[(1, 1, 9, 9)]], SIZE[::-1], "no usable image"),
    ],
)
def test_sets_with_little_to_learn_from_are_refused(tmp_path, rows, stated, message):
    assert message in "".join(checked(write_coco(tmp_path, rows, stated=stated)).findings.errors)


def test_a_set_of_mostly_resized_images_is_refused(tmp_path):
    write_coco(tmp_path, [[(1, 1, 9, 9)]])
    [error] = checked(write_coco(tmp_path, [[(1, 1, 9, 9)]] * 2, "val", stated=(640, 400))).findings.errors
    assert "another size for most of its images" in error


WRITTEN = {
    "xyxy": lambda at, sides: (at, at + sides),
    "xywh": lambda at, sides: (at, sides),
    "centred": lambda at, sides: (at + sides / 2, sides),
    "xyxy fractions": lambda at, sides: (at / SIZE, (at + sides) / SIZE),
    "xywh fractions": lambda at, sides: (at / SIZE, sides / SIZE),
    "centred fractions": lambda at, sides: ((at + sides / 2) / SIZE, sides / SIZE),
    "xywh percent": lambda at, sides: (100 * at / SIZE, 100 * sides / SIZE),
    "yxyx": lambda at, sides: (at[..., ::-1], (at + sides)[..., ::-1]),
    "xyxy enlarged": lambda at, sides: (1.5 * at, 1.5 * (at + sides)),
    "xyxy shrunk": lambda at, sides: (0.6 * at, 0.6 * (at + sides)),
}


def numbers(form, seed):
    return np.concatenate(WRITTEN[form](*scattered(seed)), axis=-1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("write", "form", "message"),
    [
        (write_coco, "xyxy", "labels.json seem to be left, top, right and bottom in pixels, where left, top, width"),
        (write_coco, "centred", "seem to be centre x, centre y, width and height in pixels"),
        (write_coco, "xywh fractions", "seem to be left, top, width and height as fractions"),
        (write_coco, "centred fractions", "seem to be centre x, centre y, width and height as fractions"),
        (write_coco, "xywh percent", "seem to be left, top, width and height in percent"),
        (write_voc, "xywh percent", "seem to be left, top, width and height in percent"),
        (write_voc, "xywh", "seem to be left, top, width and height in pixels"),
        (write_voc, "xyxy fractions", "seem to be left, top, right and bottom as fractions"),
        (write_voc, "yxyx", "x and y swapped, or to be made for the images before a quarter turn"),
        (write_voc, "xyxy enlarged", "made for larger images"),
        (write_yolo, "xyxy fractions", "labels seem to be left, top, right and bottom as fractions"),
        (write_yolo, "xywh fractions", "seem to be left, top, width and height as fractions"),
    ],
)
def test_another_convention_is_named_and_refused(tmp_path, write, form, message, seed):
    [error] = checked(write(tmp_path, numbers(form, seed))).findings.errors
    assert message in error


def test_boxes_that_all_lie_in_one_corner_are_suspect(tmp_path):
    findings = checked(write_voc(tmp_path, numbers("xyxy shrunk", 0))).findings
    assert findings.ok
    assert "may be made for smaller images" in said(findings)


def test_one_split_in_another_convention_is_found_among_sound_ones(tmp_path):
    write_coco(tmp_path, numbers("xywh", 0))
    [error] = checked(write_coco(tmp_path, numbers("xyxy", 1)[:2, :8], "val")).findings.errors
    assert f"{tmp_path / 'val/labels.json'} seem to be left, top, right and bottom" in error


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reach", [0, 0.15], ids=["inside", "drawn around hidden parts"])
@pytest.mark.parametrize(
    ("write", "form"), [(write_coco, "xywh"), (write_voc, "xyxy"), (write_yolo, "centred fractions")]
)
def test_the_formats_own_convention_raises_no_suspicion(tmp_path, write, form, reach, seed):
    at, sides = scattered(seed)
    rows = np.concatenate(WRITTEN[form](at * (1 + 2 * reach) - reach * np.array(SIZE), sides), axis=-1)
    findings = checked(write(tmp_path, rows)).findings
    assert findings.ok
    assert "The boxes in" not in said(findings)
    assert bool(findings.facts["boxes"]["clipped"]) == bool(reach)


def test_the_check_draws_the_boxes_and_shows_those_with_faults(tmp_path):
    write_coco(tmp_path, [[(40, 40, 200, 100), (400, 10, 20, 20)]])
    build(tmp_path, {"train/train0.jpg": Image.new("RGB", SIZE)})
    _, (counts, sizes, overlays, faulty) = check(tmp_path, Need.BOXES, ImageConfig(out="unused"))
    assert counts.rows == [["dog", 0], ["cat", 1], ["all", 1]]
    assert sizes.rows[:2] == [["cat", 0, 0, 1, 141, 141, 141], ["dog", 0, 0, 0, None, None, None]]
    assert [name for name, _ in overlays.legend] == ["cat"]
    picture = Image.open(io.BytesIO(overlays.pictures[0][0])).convert("L")
    lit = picture.point(lambda value: int(value > palette(2)[1].mean() / 2)).getbbox()
    assert np.allclose(lit, np.array([40, 40, 240, 140]) * picture.width / SIZE[0], atol=1.5)
    assert [caption for _, caption in faulty.pictures] == ["train/train0.jpg\n1 cat\nfaults: outside"]


@pytest.mark.parametrize(("name", "objects"), [("blood-cells", 4886), ("aquarium", 2197)])
def test_real_boxes_pass_the_check(real_data, name, objects):
    findings = checked(real_data(name)).findings
    assert findings.ok
    assert "The boxes in" not in said(findings)
    assert sum(split["objects"] for split in findings.facts["splits"].values()) == objects
