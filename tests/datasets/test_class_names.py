"""Names that look like numbers, comments or several fields, and YOLO's lines where nothing describes them."""

import numpy as np
import pytest
from label_files import annotation, build, coco, said, stripes

import foveal

NAMES = [
    ['12" pipe', "#2 rebar"],
    ["010", "12:30"],
    ["1E+05", "1.0"],
    ["#sold", "new"],
    ["1 euro", "2 euros"],
    ["1. floor", "2. floor"],
    ["size: 10", "size: 12"],
    ['"quoted"', "ends:"],
    ["red, ripe"],
]


def counts(task, data, unit, **flags):
    splits = foveal.check(task, data, **flags).facts["splits"].values()
    names = dict.fromkeys(name for split in splits for name in split["per_class"])
    return {name: sum(split["per_class"].get(name, {}).get(unit, 0) for split in splits) for name in names}


@pytest.mark.parametrize("names", NAMES, ids=" ".join)
def test_names_come_back_from_every_format(tmp_path, names):
    objects = [annotation((1 + 4 * at, 1, 4 + 4 * at, 5), at + 1) for at in range(len(names))]
    data = build(tmp_path / "in", {"a.png": None, "c.json": coco(["a.png"], objects, dict(enumerate(names, 1)))})
    for to in ("coco", "labelme", "yolo", "voc", "masks"):
        foveal.convert(data, to, tmp_path / to)
        assert foveal.convert(tmp_path / to, "coco", tmp_path / f"{to} again").facts["classes"][1:] == names, to


def masks(tmp_path, listed, *values):
    return build(tmp_path, {"images/a.png": None, "masks/a.png": stripes(*values), "classes.txt": listed})


@pytest.mark.parametrize("listed", ["1. background\n2. road", "1) background\n2) road", "1 - background\n2 - road"])
@pytest.mark.parametrize("values", [(0, 0, 1), (1, 1, 2)])
def test_a_numbered_list_is_numbered_as_the_masks_are(tmp_path, listed, values):
    assert counts("segment", masks(tmp_path, listed, *values), "pixels") == {"background": 64, "road": 32}


def test_a_zero_beside_a_listed_background_needs_a_word(tmp_path):
    data = masks(tmp_path, "1. background\n2. road", 0, 1, 2)
    with pytest.raises(foveal.UsageError, match="pass --ignore 0"):
        foveal.check("segment", data)
    assert counts("segment", data, "pixels", ignore=0) == {"background": 32, "road": 32}


def test_a_row_of_totals_is_no_class(tmp_path):
    files = {"images/a.png": None, "masks/a.png": stripes(0, 1), "classes.csv": "id,name\n0,sky\n1,road\nTotal,\n"}
    with pytest.raises(foveal.UsageError, match="line 4: it has no name"):
        foveal.check("segment", build(tmp_path, files))


def yolo(tmp_path, lines, more):
    return build(tmp_path, {"images/a.png": None, "labels/a.txt": "\n".join(lines), **more})


@pytest.mark.parametrize(
    ("listed", "numbers", "expected", "words"),
    [
        ("1. cat\n2. dog", (0, 1, 1), {"cat": 1, "dog": 2}, "its 1 is their 0"),
        ("1. cat\n2. dog", (1, 2, 2), {"cat": 1, "dog": 2}, ""),
        ("1 cat\n2 dog", (1, 1, 1), {"cat": 3, "dog": 0}, "If they count from 0"),
        ("1 euro\n2 euros", (0, 1, 1), {"1 euro": 1, "2 euros": 2}, ""),
        ('"0 stars"\n"1 stars"', (0, 1, 1), {"0 stars": 1, "1 stars": 2}, ""),
        ("red\u00a0fox\ncafe\u0301\u200b", (0, 1, 1), {"red fox": 1, "café": 2}, ""),
    ],
)
def test_a_list_of_yolo_names_never_shifts_the_labels(tmp_path, listed, numbers, expected, words):
    lines = [f"{number} {0.2 + 0.3 * at} 0.5 0.25 0.5" for at, number in enumerate(numbers)]
    data = yolo(tmp_path, lines, {"classes.txt": listed})
    assert counts("detect", data, "objects") == expected
    assert words in said(foveal.check("detect", data))


def poses(points):
    """Eight lines of a box and its keypoints, which are given from the box's centre."""
    centres = np.linspace(0.3, 0.7, 8)
    shown = [" ".join(f"{at + x:.3f} {at + y:.3f} {more}" for x, y, more in points) for at in centres]
    return [f"0 {at:.3f} {at:.3f} 0.4 0.4 {rest}" for at, rest in zip(centres, shown, strict=True)]


@pytest.mark.parametrize(
    ("points", "more", "message"),
    [
        ([(0, 0, ""), (0.02, 0, "")], {}, r"polygons, or boxes with keypoints.*kpt_shape: \[2, 2\]"),
        ([(-0.1, -0.1, 0.93), (0.1, 0.1, 0.99)], {}, "has boxes and no masks"),
        ([(0, 0, 2), (0.1, 0.1, 2)], {"data.yaml": "names: [cat]"}, "should give their `kpt_shape`"),
    ],
)
def test_keypoints_that_nothing_describes_are_no_polygons(tmp_path, points, more, message):
    with pytest.raises(foveal.UsageError, match=message):
        foveal.check("instances", yolo(tmp_path, poses(points), more))
