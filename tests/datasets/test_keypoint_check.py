"""What `foveal check keypoints` counts, finds and shows."""

import io

import numpy as np
import pytest
from label_files import build, photo, said
from PIL import Image

from foveal.datasets import Need
from foveal.datasets.check import check_labelled
from foveal.datasets.reader import read_labelled
from foveal.recipe.config import LabelledConfig
from foveal.workflows.check import check

NAMES = ["snout", "left_ear", "right_ear", "tail"]
SIDE = 64


def mice(count):
    """Keypoints [N, 4, 3] of mice that are seen from above, and face every way."""
    places = np.array([15, 8 - 6j, 8 + 6j, -15]) * np.exp(1j * np.arange(count))[:, None] + (32 + 32j)
    return np.dstack([places.real, places.imag, np.full(places.shape, 2)])


def written(root, train, val=None, names=NAMES, box=(14, 14, 36, 36)):
    """A data set with an image for each object."""
    for split, keypoints in {"train": train, "val": mice(1) if val is None else val}.items():
        images = [{"id": at, "file_name": f"{split}{at}.png"} for at in range(len(keypoints))]
        annotations = [
            {"image_id": at, "category_id": 1, "bbox": box, "keypoints": each.ravel().tolist()}
            for at, each in enumerate(keypoints)
        ]
        categories = [{"id": 1, "name": "mouse", "keypoints": names, "skeleton": [[1, 4]]}]
        build(root, {each["file_name"]: photo(each["file_name"], (SIDE, SIDE)) for each in images})
        build(root, {f"{split}.json": {"images": images, "annotations": annotations, "categories": categories}})
    return root


def checked(root):
    return check_labelled(read_labelled(root, need=Need.KEYPOINTS), Need.KEYPOINTS)


def shown(root):
    return check(root, Need.KEYPOINTS, LabelledConfig(out=root))


def test_each_point_is_counted_by_split(tmp_path):
    train = mice(4)
    train[:, 3, 2] = 0
    train[:, 0, 2] = [2, 1, 0, 0]
    train[3] = 0
    findings, panels = shown(written(tmp_path, train))
    facts = findings.as_json()["keypoints"]["mouse"]
    assert facts["per_point"]["snout"] == {
        "train": {"labelled": 2, "hidden": 1, "unlabelled": 2},
        "val": {"labelled": 1, "hidden": 0, "unlabelled": 0},
    }
    assert (facts["edges"], facts["mirrored_pairs"]) == ([["snout", "tail"]], [["left_ear", "right_ear"]])
    assert next(each for each in panels if each.title == "Keypoints").rows[0] == ["snout", 2, 1, 2, 1, 0, 0]
    assert findings.warnings == ["Keypoints that are never labelled in train cannot be learned (1): tail of mouse."]
    assert "train only their boxes (1): train3.png" in said(findings)
    assert "Mirroring will swap left_ear with right_ear" in said(findings)


def test_points_without_sides_turn_mirroring_off(tmp_path):
    findings, _ = shown(written(tmp_path, mice(2), names=list("abcd")))
    assert findings.facts["keypoints"]["mouse"]["mirrored_pairs"] is None
    assert "Training will not mirror the images" in said(findings)


def faults_of(findings):
    return {
        fault: [(it["path"], it["point"]) for it in own] for fault, own in findings.facts["keypoint_faults"].items()
    }


def test_misplaced_points_are_named_and_shown(tmp_path):
    train = mice(4)
    train[:, 0] = [[70, 30, 2], [63, 30, 2], [63, 30, 1], [55, 30, 2]]
    findings, panels = shown(written(tmp_path, train))
    assert faults_of(findings) == {
        "outside": [("train0.png", "snout")],
        "far_from_box": [("train1.png", "snout")],
        "swapped": [],
    }
    assert sorted(caption for _, caption in panels[-1].pictures) == [
        "train0.png\nsnout outside",
        "train1.png\nsnout far from box",
    ]


@pytest.mark.parametrize(("swapped", "named"), [([7], [7]), (range(0, 24, 3), [])], ids=["one", "both sides show"])
def test_a_pair_that_lies_the_other_way_round_than_nearly_all_is_named(tmp_path, swapped, named):
    train = mice(24)
    train[swapped] = train[swapped][:, [0, 2, 1, 3]]
    assert faults_of(checked(written(tmp_path, train)).findings)["swapped"] == [
        (f"train{at}.png", "left_ear") for at in named
    ]


@pytest.mark.parametrize(
    ("factors", "box", "message"),
    [
        ((1 / SIDE, 1 / SIDE, 1), None, "should be x and then y, in pixels"),
        ((10, 10, 1), (14, 14, 36, 36), "Most keypoints in"),
        ((1, 1, 0), (14, 14, 36, 36), "No keypoint is labelled in any training image"),
    ],
)
def test_keypoints_that_cannot_be_meant_are_an_error(tmp_path, factors, box, message):
    errors = checked(written(tmp_path, mice(3) * factors, mice(1) * factors, box=box)).findings.errors
    assert message in errors[0]


@pytest.mark.parametrize("change", [(0.5, 0, 0), (0, 0, -1)], ids=["moved", "hidden"])
def test_a_changed_keypoint_changes_the_fingerprint_of_its_image(tmp_path, change):
    train = mice(2)
    before = checked(written(tmp_path, train)).fingerprint()
    train[1, 2] += change
    after = checked(written(tmp_path, train)).fingerprint()
    assert [name for name in before if before[name] != after[name]] == ["train1.png"]


def test_overlays_show_each_point_in_the_colour_of_the_legend(tmp_path):
    written(tmp_path, mice(1))
    build(tmp_path, {name: Image.new("RGB", (SIDE, SIDE)) for name in ("train0.png", "val0.png")})
    gallery = next(each for each in shown(tmp_path)[1] if each.title == "Overlays")
    picture = Image.open(io.BytesIO(gallery.pictures[0][0]))
    colours = np.array([list(bytes.fromhex(dict(gallery.legend)[name][1:])) for name in NAMES])
    drawn = np.array([picture.getpixel(tuple(at)) for at in (mice(1)[0, :, :2] * picture.width / SIDE).round()])
    assert np.linalg.norm(drawn[:, None] - colours, axis=2).argmin(axis=1).tolist() == [0, 1, 2, 3]


def test_a_val_split_with_no_labelled_point_is_named(tmp_path):
    (warning,) = checked(written(tmp_path, mice(3), 0 * mice(1))).findings.warnings
    assert "objects in val have no labelled keypoint get no keypoint AP (1): mouse" in warning
