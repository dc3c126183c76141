import json

import numpy as np
import pytest
from label_files import annotation, build, coco, photo, said, stripes

from foveal.datasets import Need
from foveal.datasets.check import TimeLimit, check_labelled
from foveal.datasets.dataset import ImageCache
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import FingerprintEntry


def mask_set(root, names, more=None):
    files = {f"images/{name}.png": None for name in names}
    files |= {f"masks/{name}.png": stripes(0, 0, 1, 255) for name in names}
    return read_labelled(build(root, files | {"classes.txt": "sky\nroad\ncar"} | (more or {})))


def check(data, **options):
    return check_labelled(data, Need.PIXELS, **options)


def summary_of(checked, name):
    return next(summary for image, summary in checked.usable.items() if image.name == name)


def names_in(checked):
    return {split: [image.name for image in images] for split, images in checked.splits.items()}


def test_counts_of_pixels(tmp_path):
    checked = check(mask_set(tmp_path, ["train/a", "train/b", "val/c"], {"masks/val/c.png": stripes(0, 2)}))
    facts = json.loads(json.dumps(checked.findings.as_json()))
    assert facts["ok"]
    assert {name: each["pixels"] for name, each in facts["splits"]["train"]["per_class"].items()} == {
        "sky": 96,
        "road": 48,
        "car": 0,
    }
    summary = summary_of(checked, "images/train/a.png")
    assert (summary.size, summary.pixels.tolist(), summary.void) == ((12, 8), [48, 24, 0], 24)
    assert "in train cannot be learned (1): car" in said(checked.findings)
    assert "in val cannot be scored (1): road" in said(checked.findings)


def test_counts_of_objects_leave_out_crowds_and_empty_ones(tmp_path):
    drawn = [annotation((0, 0, 3, 2)), annotation((4, 4, 6, 6), iscrowd=1), annotation((20, 20, 30, 30))]
    data = read_labelled(build(tmp_path, {"a.png": None, "labels.json": coco(["a.png"], drawn)}), need=Need.MASKS)
    checked = check_labelled(data, Need.MASKS)
    assert checked.findings.ok
    assert summary_of(checked, "a.png").objects == [(1, 6)]
    assert "cover no labelled pixel are skipped (1): a.png" in said(checked.findings)
    assert "nothing to validate on" in said(checked.findings)
    assert names_in(checked) == {"train": ["a.png"], "val": [], "test": []}


def test_damaged_and_mismatched_files_are_named_and_skipped(tmp_path):
    photo("cut", (200, 200)).save(tmp_path / "whole.jpg")
    cut = (tmp_path / "whole.jpg").read_bytes()[:5000]
    faults = {"images/train/b.png": cut, "masks/train/c.png": b"", "masks/train/d.png": stripes(0)[:3]}
    checked = check(mask_set(tmp_path / "set", [*(f"train/{name}" for name in "abcd"), "val/e"], faults))
    causes = {each["path"]: each["cause"] for each in checked.findings.facts["unreadable"]}
    assert checked.findings.ok
    assert names_in(checked)["train"] == ["images/train/a.png"]
    assert "truncated" in causes["images/train/b.png"]
    assert "masks/train/c.png cannot be read: the file is empty" in causes["images/train/c.png"]
    assert "masks/train/d.png has labels of 12×3" in said(checked.findings)


def test_duplicates_across_splits(tmp_path):
    same = dict.fromkeys(["images/train/a.png", "images/val/c.png"], photo("same"))
    checked = check(mask_set(tmp_path, ["train/a", "train/b", "val/c"], same))
    assert checked.findings.facts["duplicates"] == checked.findings.facts["near_copies"] == [list(same)]
    assert said(checked.findings).count("images/val/c.png") == 1


def test_duplicates_in_val_and_test_are_named_too(tmp_path):
    same = dict.fromkeys(["images/test/b.png", "images/val/c.png"], photo("same"))
    findings = check(mask_set(tmp_path, ["train/a", "test/b", "val/c"], same)).findings
    assert "images/test/b.png = images/val/c.png" in said(findings)


def test_the_digest_follows_the_image_and_its_labels(tmp_path):
    changes = [{}, {}, {"masks/a.png": stripes(0, 1, 1, 255)}, {"images/a.png": photo("other")}]
    digests = [
        summary_of(check(mask_set(tmp_path / str(at), ["a"], change)), "images/a.png").labels
        for at, change in enumerate(changes)
    ]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_heavy_imbalance(tmp_path):
    speck = stripes(0)
    speck[0, 0] = 1
    masks = {"masks/train/a.png": speck, "masks/train/b.png": stripes(0)}
    assert "imbalanced: sky" in said(check(mask_set(tmp_path, ["train/a", "train/b", "val/c"], masks)).findings)


@pytest.mark.parametrize("folder", ["", "train/", "val/"])
def test_a_stable_val_split_is_held_out(tmp_path, folder):
    names = [f"{folder}{n}" for n in range(10)]
    data = mask_set(tmp_path, names)
    checked = check(data)
    assert [len(images) for images in checked.splits.values()] == [8, 2, 0]
    assert ("no train split" in said(checked.findings)) == (folder == "val/")
    assert names_in(check(data, splits=("val",))) == {"val": names_in(checked)["val"]}
    checked.splits["train"][0].files[0].write_bytes(b"")
    assert names_in(check(data))["val"] == names_in(checked)["val"]


def test_only_the_splits_asked_for_are_read(tmp_path):
    data = mask_set(tmp_path, ["train/a", "val/b", "test/c"], {"images/test/c.png": b"", "masks/test/c.png": b""})
    assert check(data, splits=("train", "val")).findings.facts["unreadable"] == []
    assert len(check(data).findings.facts["unreadable"]) == 1
    assert data.findings.warnings == []


def test_a_limit_repeats_the_choice_that_time_made(tmp_path):
    data = mask_set(tmp_path, [f"train/{n}" for n in range(12)] + [f"val/{n}" for n in range(4)])
    hurried = check(data, time_limit=TimeLimit(0))
    assert (hurried.read, hurried.total, hurried.findings.ok) == (4, 16, True)
    repeated = check(data, limit=hurried.read)
    assert "4 of the 16" in said(repeated.findings)
    assert names_in(repeated) == names_in(hurried)
    assert [len(images) for images in check(data, limit=8).splits.values()] == [6, 2, 0]
    assert check(data, time_limit=TimeLimit(60)).read == 16


@pytest.mark.parametrize(("seconds", "agreed"), [(0, 9), (60, 5)])
def test_a_quicker_or_slower_process_takes_the_sample_that_was_agreed(tmp_path, seconds, agreed):
    data = mask_set(tmp_path, [str(n) for n in range(16)])
    own = check(data, time_limit=TimeLimit(seconds, lambda _: agreed))
    assert own.fingerprint() == check(data, limit=agreed).fingerprint()
    assert len(own.images) == agreed


@pytest.mark.parametrize(
    ("names", "more", "need", "message"),
    [
        (["a"], {}, Need.MASKS, "does not tell objects apart"),
        (["test/a"], {}, Need.PIXELS, "no usable image in the train split"),
        (["a"], {"images/a.png": b"text"}, Need.PIXELS, "no usable image"),
        (["a", "b", "c"], {"masks/a.png": stripes(0, 9)}, Need.PIXELS, "a.png has values that are no class: 9"),
        (
            ["a"],
            {"masks/a.png": stripes(0), "classes.txt": "background\ncat"},
            Need.PIXELS,
            "not background or void",
        ),
    ],
)
def test_data_that_cannot_be_trained_on(tmp_path, names, more, need, message):
    findings = check_labelled(mask_set(tmp_path, names, more), need).findings
    assert message in "\n".join(findings.errors)


def class_set(root, names):
    return read_labelled(build(root, {f"{name}.png": None for name in names}), need=Need.CLASSES)


def test_class_folders_give_one_hot_labels_and_a_classifier_the_classes_of_train(tmp_path):
    data = class_set(tmp_path, ["train/c10/a", "train/c9/b", "val/c1/c"])
    assert data.classes == ["c1", "c9", "c10"]
    assert {image.name: image.read_labels().classes.tolist() for image in data.images} == {
        "train/c9/b.png": [0, 1, 0],
        "train/c10/a.png": [0, 0, 1],
        "val/c1/c.png": [1, 0, 0],
    }
    assert check_labelled(data, Need.CLASSES).classes == ["c9", "c10"]


def test_what_the_check_decodes_is_not_read_again(tmp_path):
    cache = ImageCache(short_side=256, megabytes=1)
    for image in check_labelled(class_set(tmp_path, ["cat/a", "dog/b"]), Need.CLASSES, cache=cache).images:
        expected = np.asarray(image.read_image())
        image.files[0].unlink()
        assert np.array_equal(cache.read(image), expected)
    assert list(tmp_path.rglob("*.png")) == []


def test_the_smallest_sample_holds_every_class_in_every_split(tmp_path):
    data = class_set(
        tmp_path, [f"{split}/{name}/{n}" for split in ("train", "val") for name in "abc" for n in range(3)]
    )
    splits = check_labelled(data, Need.CLASSES, limit=2).findings.facts["splits"]
    assert [each["per_class"] for each in splits.values()] == [{"a": 1, "b": 1, "c": 1}] * 2


def test_a_classifier_is_not_trained_on_a_val_split(tmp_path):
    data = class_set(tmp_path, [f"val/{name}/{n}" for name in "ab" for n in range(3)])
    assert "no usable image in the train split" in check_labelled(data, Need.CLASSES).findings.errors[0]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("ab12 val night train", ("ab12", "val", "night train")),
        ("ab12 train val", ("ab12", "train", "val")),
        ("ab12 unused cd34", ("ab12", "unused", "cd34")),
        ("ab12 cd34", ("ab12", None, "cd34")),
        ("ab12 train", ("ab12", None, "train")),
    ],
)
def test_an_entry_of_a_fingerprint_keeps_its_text(text, fields):
    assert FingerprintEntry.parse(text) == fields
    assert str(FingerprintEntry(*fields)) == text
