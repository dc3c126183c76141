import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, objects_of, photo, said, stripes
from PIL import Image
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled

every_target = pytest.mark.parametrize("to", ["coco", "labelme", "yolo", "masks"])
RING = block(1, 1, 8, 7) & ~block(3, 3, 5, 5)
NAMES = {0: "traffic light", 7: "café, bar"}


def named_pixels(data, index=0):
    return np.array([*data.classes, "void"])[data.images[index].read_labels().class_map].tolist()


def round_trip(root, to):
    findings = convert(root, to, root.with_name("out"))
    return read_labelled(root), read_labelled(root.with_name("out")), findings


@every_target
def test_objects_splits_and_names_survive(tmp_path, to):
    slanted = annotation(RING, 7) | {"segmentation": [[8.3, 0.2, 11.7, 1.4, 9.1, 4.9]]}
    drawn = [annotation(RING, 0), slanted, annotation(block(0, 7, 2, 8) | block(10, 6, 12, 8), 7)]
    files = {
        "train/labels.json": coco(["a.jpg", "empty.jpg"], drawn, NAMES),
        "valid/labels.json": coco(["a.jpg"], [annotation((9, -3, 15, 4), 7)], NAMES),
    }
    build(tmp_path / "in", files | dict.fromkeys(["train/a.jpg", "train/empty.jpg", "valid/a.jpg"]))
    before, after, _ = round_trip(tmp_path / "in", to)
    assert (after.format, after.classes, after.findings.warnings) == (to, before.classes, [])
    for at, (old, new) in enumerate(zip(before.images, after.images, strict=True)):
        assert (new.split, new.read_bytes()) == (old.split, old.read_bytes())
        assert objects_of(after, at) == objects_of(before, at)
        assert named_pixels(after, at) == named_pixels(before, at)


@every_target
@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_speckled_masks_survive(tmp_path_factory, to, seed):
    ids = np.random.default_rng(seed).integers(0, 4, (HEIGHT, WIDTH)).astype(np.uint8)
    root = build(tmp_path_factory.mktemp("case") / "in", {"images/a.png": None, "instances/a.png": ids})
    _, after, _ = round_trip(root, to)
    assert objects_of(after) == [("object", (ids == value).tolist()) for value in (1, 2, 3)]
    assert after.images[0].split is None


@every_target
def test_class_masks_survive_and_so_does_void_where_it_can(tmp_path, to):
    files = {"images/a.png": None, "masks/a.png": stripes(0, 1, 0, 255), "classes.txt": "sky\nroad\ncar"}
    _, after, findings = round_trip(build(tmp_path / "in", files), to)
    void = "background" if to == "yolo" else "void"
    assert named_pixels(after) == stripes("sky", "road", "sky", void, dtype=object).tolist()
    assert ("Void becomes background" in said(findings)) == (to == "yolo")


@pytest.mark.parametrize(
    ("to", "losses"),
    [
        ("coco", []),
        ("labelme", ["Crowds", "Category ids"]),
        ("yolo", ["Crowds", "Void", "Category ids"]),
        ("masks", ["Crowds", "A pixel holds one object", "Category ids"]),
    ],
)
def test_what_a_target_cannot_hold_is_said(tmp_path, to, losses):
    drawn = [
        annotation((0, 0, 6, 6), 0),
        annotation((1, 1, 3, 3), 7),
        annotation((8, 0, 12, 4), 7, iscrowd=1),
    ]
    build(tmp_path / "in", {"a.png": None, "labels.json": coco(["a.png"], drawn, NAMES)})
    before, after, findings = round_trip(tmp_path / "in", to)
    assert len(findings.warnings) == len(losses)
    assert all(map(str.startswith, findings.warnings, losses))
    assert to == "yolo" or named_pixels(after) == named_pixels(before)


def test_pycocotools_reads_the_coco_output(tmp_path):
    drawn = [annotation(RING, 0), annotation((9, 1, 11, 4), 7), annotation((0, 7, 9, 8), 7, iscrowd=1)]
    build(tmp_path / "in", {"a.png": None, "labels.json": coco(["a.png"], drawn, NAMES)})
    convert(tmp_path / "in", "coco", tmp_path / "out")
    oracle = COCO(tmp_path / "out/annotations/instances.json")
    assert [[each[key] for key in ("category_id", "area", "bbox", "iscrowd")] for each in oracle.anns.values()] == [
        [0, 38, [1, 1, 7, 6], 0],
        [7, 6, [9, 1, 2, 3], 0],
        [7, 9, [0, 7, 9, 1], 1],
    ]
    assert np.array_equal(oracle.annToMask(oracle.anns[1]), RING)


def test_more_objects_than_a_byte_holds(tmp_path):
    ids = np.arange(400, dtype=np.uint16).reshape(20, 20)
    build(tmp_path / "in", {"images/a.png": photo("a", (20, 20)), "instances/a.png": ids})
    before, after, _ = round_trip(tmp_path / "in", "masks")
    assert len(objects_of(before)) == 399
    assert objects_of(after) == objects_of(before)


@every_target
def test_images_with_one_stem_do_not_overwrite_each_other(tmp_path, to):
    names = ["x/a.png", "y/a.png", "y/A.jpg", "x_a_png.png"]
    drawn = [annotation((0, 0, n, 1), image=n) for n in range(1, 5)]
    build(tmp_path / "in", dict.fromkeys(names) | {"labels.json": coco(names, drawn)})
    before, after, findings = round_trip(tmp_path / "in", to)
    labels = [
        {each.read_bytes(): objects_of(data, at) for at, each in enumerate(data.images)} for data in (before, after)
    ]
    assert len(labels[1]) == 4
    assert labels[1] == labels[0]
    assert "renamed (3)" in said(findings)


@every_target
def test_a_turned_photo_stays_in_line(tmp_path, to):
    stored = photo("a").transpose(Image.Transpose.ROTATE_90)
    stored.getexif()[0x0112] = 6
    build(tmp_path / "in", {"a.png": stored, "labels.json": coco(["a.png"], [annotation(RING)])})
    assert objects_of(round_trip(tmp_path / "in", to)[1]) == [("cat", RING.tolist())]


@pytest.mark.parametrize(
    ("to", "out", "message"),
    [
        ("coco", "in/new", "inside the data folder"),
        ("coco", "full", "not an empty folder"),
        ("coco", "full/kept.txt/new", "cannot be written"),
        ("cocoa", "new", "Did you mean coco"),
        ("coco", "new", "no usable image"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, to, out, message):
    build(tmp_path, {"in/images/a.png": b"", "in/masks/a.png": stripes(0, 1), "full/kept.txt": "mine"})
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        convert(tmp_path / "in", to, tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == files


@every_target
@pytest.mark.parametrize("folder", ["labelme-shapes", "labelme-embedded", "voc", "yolo-seg"])
def test_real_exports_survive(real_data, tmp_path, folder, to):
    source = real_data("label-formats") / folder
    convert(source, to, tmp_path)
    before, after = read_labelled(source), read_labelled(tmp_path)
    assert after.classes == before.classes
    for old, new in zip(before.images, after.images, strict=True):
        old, new = old.read_labels(), new.read_labels()
        assert len(new.objects) == len(old.objects)
        assert np.array_equal(new.class_map, old.class_map.clip(0) if to == "yolo" else old.class_map)
