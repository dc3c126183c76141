"""Labels go into the annotator and come out again, changed only where someone edited them."""

import dataclasses
import io
import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from annotator import edit, exported, opened, square
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, corners, photo
from PIL import Image
from pycocotools.coco import COCO

import foveal
from foveal.datasets.reader import read_labelled
from foveal.datasets.store import StoredLabels

STORED = Path(__file__).parents[1] / "stored"


def read(path):
    return json.loads(path.read_text())


def move_vertex(item, to, part=0):
    item["parts"][part][0] = to
    item["edits"] = 1
    item.pop("mask", None)


def shape(label, kind, points, group=None, **more):
    fields = {"group_id": group, "description": f"a {kind}", "shape_type": kind, "flags": {"hidden": True}}
    return {"label": label, "points": points, **fields, **more}


@pytest.fixture
def labelme(tmp_path):
    shapes = [
        shape("roof", "polygon", corners(1, 1, 9, 9), 7, mask=None),
        shape("tree", "circle", [[20, 20], [24, 20]], 7),
        shape("__ignore__", "rectangle", [[18, 18], [30, 22]]),
        shape("shed", "rectangle", [[30, 2], [38, 9]], reviewer="Ada"),
        shape("_background_", "rectangle", [[32, 4], [34, 6]]),
        shape("roof", "circle", [[2, 30], [5, 30]], 7),  # over the edge
        shape("tree", "linestrip", [[15, 35], [25, 35], [35, 30]]),
        shape("tree", "cuboid", [[1, 1], [2, 2]]),
    ]
    head = {"version": "5.2.0", "flags": {"night": True}, "imageData": None, "imageHeight": 40, "imageWidth": 40}
    files = {"a.json": head | {"shapes": shapes, "imagePath": "a.png"}, "a.png": photo("a", (40, 40))}
    files |= {"b.json": head | {"shapes": [], "imagePath": "b.png"}, "b.png": photo("b", (40, 40))}
    return build(tmp_path / "data", files)


def test_labelme_changes_only_by_the_vertex_that_was_moved(labelme):
    project, expected = opened(labelme), read(labelme / "a.json")
    edit(project[1], "a.png", lambda objects: move_vertex(objects[1], [27, 20]))
    edit(project[1], "a.png", lambda objects: move_vertex(objects[0], [0, 2]))
    out = exported(project, "labelme")
    # They move after the hole, which must not cut them again, and the unlabelled region stays over them.
    *others, roof, tree, ignored = read(out / "a.json")["shapes"]
    assert [ignored, *others] == expected["shapes"][2:]
    assert roof == expected["shapes"][0] | {"points": [[0, 2], *corners(1, 1, 9, 9)[1:]]}
    assert tree == expected["shapes"][1] | {"shape_type": "polygon", "points": [[27, 20], *tree["points"][1:]]}
    assert read(out / "a.json") | {"shapes": []} == expected | {"shapes": []}
    assert read(out / "b.json") == read(labelme / "b.json")


def test_labelme_objects_stay_apart_when_relabelled_and_go_when_deleted(labelme):
    project = opened(labelme)
    assert read(exported(project, "labelme") / "a.json") == read(labelme / "a.json")
    edit(project[1], "a.png", lambda objects: objects[1].update({"class": objects[0]["class"]}))
    edit(project[1], "a.png", lambda objects: [objects.pop(), objects.pop(2)])  # the void, and the shed
    shapes = read(exported(project, "labelme") / "a.json")["shapes"]
    assert [(each["label"], each["shape_type"], each["group_id"]) for each in shapes[:4]] == [
        ("roof", "polygon", 7),
        ("roof", "circle", 1),
        ("_background_", "rectangle", None),
        ("roof", "circle", 7),
    ]


def coco_file(names, first):
    drawn = [
        annotation((1, 1, 5, 5), 7, first, area=15.5, attributes={"occluded": True}),
        {"image_id": first, "category_id": 9, "area": 4},
        annotation(block(6, 1, 9, 4), 7, first, area=9.25),
        annotation((2, 2, 6, 6), 3, first + 1, area=17),
        {"image_id": first + 2, "category_id": 7, "segmentation": [], "area": 4},
    ]
    size = {"width": WIDTH, "height": HEIGHT}
    return {
        "info": {"year": 2020},
        "licenses": [{"id": 4, "name": f"licence {first}"}],
        "survey": "spring",
        "images": [{"id": first + at, "file_name": name, "license": 4, **size} for at, name in enumerate(names)],
        "annotations": [{"id": first * 10 + at, "bbox": [1, 1, 2, 2], "iscrowd": 0, **a} for at, a in enumerate(drawn)],
        "categories": [
            {"id": at, "name": name, "supercategory": "thing"} for at, name in ((3, "shed"), (7, "roof"), (9, "car"))
        ],
    }


def coco_data(root, firsts):
    """For each label file, images with objects, with only a box, and with nothing."""
    for stem, first in firsts.items():
        names = [f"{stem[-5:]}-{at}.png" for at in range(4)]
        content = coco_file(names, first)
        content |= {key: content[key][::-1] for key in ("images", "annotations", "categories")}  # in no natural order
        build(root, {f"annotations/{stem}.json": content} | {f"images/{name}": None for name in names})
    return root


def test_coco_changes_only_by_its_edits(tmp_path):
    data = coco_data(tmp_path / "data", {"instances_train": 50, "instances_val": 20})
    _, store = project = opened(data)
    train, val = (read(data / f"annotations/instances_{split}.json") for split in ("train", "val"))
    edit(store, "images/train-0.png", lambda objects: move_vertex(objects[1], [0, 1]))
    edit(store, "images/train-0.png", lambda objects: objects[0].update({"class": 3}))
    edit(store, "images/train-1.png", lambda objects: objects.insert(0, square(parts=[corners(0, 0, 2, 3)])))
    edit(store, "images/train-1.png", lambda objects: [objects[0].update({"class": 7}), objects.pop()])
    store.put_class(3, "hut", "#000000")
    store.remove_class(9)  # its boxes still need it

    moved = {"segmentation": [[0, 1, 5, 1, 5, 5, 1, 5]], "area": 18, "bbox": [0, 1, 5, 4]}
    new = {"id": 505, **annotation((0, 0, 2, 3), 7, 51), "area": 6, "bbox": [0, 0, 2, 3], "iscrowd": 0}
    last, _, mask, box, first = train["annotations"]
    train["annotations"] = [last, mask | {"category_id": 3}, box, first | moved, new]
    train["categories"][-1]["name"] = val["categories"][-1]["name"] = "hut"
    foveal.convert(store.path.parent, "coco", tmp_path / "converted")
    for out in (exported(project, "coco"), tmp_path / "converted"):
        assert read(out / "annotations/instances_val.json") == val
        assert read(out / "annotations/instances_train.json") == train


def test_coco_files_of_one_split_share_no_id_and_keep_their_licences(tmp_path):
    data = coco_data(tmp_path / "data", {"north": 1, "south": 2})
    merged = COCO(exported(opened(data), "coco") / "annotations/instances.json")
    licences = {each["id"]: each["name"] for each in merged.dataset["licenses"]}
    images = sorted(merged.imgs.values(), key=lambda each: each["file_name"])
    assert [licences[each["license"]] for each in images] == ["licence 1"] * 4 + ["licence 2"] * 4
    assert [len(merged.imgToAnns[each["id"]]) for each in images] == [3, 1, 1, 0] * 2
    assert len(merged.anns) == 10


def test_splits_hold_in_training_and_in_every_export(tmp_path):
    splits = {"train": ["a.png", "c.png", "e.png"], "val": ["b.png", "d.png", "f.png"]}
    drawn = [annotation((1, 1, 5, 5), image=number) for number in (1, 2, 3)]
    for split, names in splits.items():
        files = {f"annotations/instances_{split}.json": coco(names, drawn)}
        build(tmp_path / "data", files | {f"images/{name}": None for name in names})
    project = opened(tmp_path / "data")
    for data in (tmp_path / "data-labels", *(exported(project, to) for to in ("coco", "labelme", "yolo", "masks"))):
        images = read_labelled(data).images
        assert {split: [each.files[0].name for each in images if each.split == split] for split in splits} == splits


def objects_in(data):
    return {each.files[0].stem: len(each.read_labels().objects) for each in read_labelled(data).images}


def test_an_image_imported_as_empty_is_background_until_it_is_edited(tmp_path):
    data = coco_data(tmp_path / "data", {"north": 1})
    _, store = project = opened(data)
    # The image with only a box shows an object, which must not train as background.
    for labels in (store.path, exported(project, "yolo"), exported(project, "labelme")):
        assert objects_in(labels) == {"north-0": 2, "north-1": 1, "north-3": 0}
    store.save("images/north-3.png", StoredLabels([square(**{"class": 7})], False, (WIDTH, HEIGHT)))
    assert objects_in(store.path) == {"north-0": 2, "north-1": 1}


def test_the_empty_images_of_labels_that_were_only_begun_are_exported_and_not_trained_on(tmp_path):
    names = ["a.png", "b.png", "c.png"]
    files = dict.fromkeys(names) | {"labels.json": coco(names, [annotation((1, 1, 5, 5))])}
    project = opened(build(tmp_path / "data", files))
    assert objects_in(project[1].path) == {"a": 1}
    assert objects_in(exported(project, "coco")) == {"a": 1, "b": 0, "c": 0}


def predicted(root, objects, categories=None):
    drawn = [annotation((1, 1, 5, 5), score=0.5)] * objects
    build(root, {"photos/a.png": None, "predicted/annotations.json": coco(["a.png"], drawn, categories)})
    return opened(root / "photos", import_from=root / "predicted/annotations.json")[1]


def test_a_round_that_finds_nothing_does_not_keep_out_the_next(tmp_path):
    assert [len(predicted(tmp_path, count).labels("a.png").objects) for count in (3, 0, 3)] == [3, 0, 3]
    edit(predicted(tmp_path, 3), "a.png", list.clear)
    assert predicted(tmp_path, 3).labels("a.png").objects == [], "someone turned them down"


def test_predictions_under_a_former_name_are_of_the_renamed_class(tmp_path):
    store = predicted(tmp_path, 1, {1: "roof", 2: "shed"})
    store.put_class(1, "house", "#000000")
    store.put_class(2, "roof", "#000000")
    store = predicted(tmp_path, 2, {1: "roof", 2: "shed"})
    assert [each["name"] for each in store.classes()] == ["house", "roof"]
    assert [each["class"] for each in store.labels("a.png").objects] == [1, 1]


def test_a_save_that_brings_an_object_to_accept_is_not_done(tmp_path):
    store = opened(build(tmp_path / "photos", {"a.png": None}))[1]
    store.save("a.png", dataclasses.replace(store.labels("a.png"), objects=[square(accepted=False)], done=True))
    assert not store.labels("a.png").done


@pytest.mark.parametrize("to", ["coco", "labelme", "yolo", "masks"])
@pytest.mark.parametrize(("suffix", "turn"), [("jpg", 6), ("jpg", 3), ("png", 6), ("webp", 6), ("tif", 6)])
def test_a_reader_that_ignores_exif_finds_the_labels_on_their_objects(tmp_path, to, suffix, turn):
    upright, exif, content = block(1, 1, 5, 4), Image.Exif(), io.BytesIO()
    exif[274], exif[271] = turn, "camera"
    stored = Image.fromarray(upright).convert("RGB").rotate({6: 90, 3: 180}[turn], expand=True)
    stored.save(content, Image.registered_extensions()[f".{suffix}"], exif=exif, quality=100)
    name = f"a.{suffix}"
    data = build(tmp_path / "data", {name: content.getvalue(), "labels.json": coco([name], [annotation(upright)])})
    out = exported(opened(data), to)
    with Image.open(next(out.rglob(name))) as written:
        assert written.getexif().get(274, 1) == 1
        assert np.array_equal(np.array(written.convert("L")) > 127, upright)
    assert opened(data, labels=tmp_path / "again", import_from=out)[1].labels(name).done, "it is known as that photo"


def test_a_folder_of_format_1_opens_whole(tmp_path):
    photos = build(tmp_path / "photos", dict.fromkeys(["a.png", "b.png", "c.png", "d.png"]))
    (folder := tmp_path / "photos-labels").mkdir()
    old = sqlite3.connect(shutil.copy(STORED / "1/annotator/labels.sqlite", folder))
    tables = {name: old.execute(f"SELECT * FROM {name}").fetchall() for name in ("classes", "sheets", "lessons")}
    old.close()
    before = (folder / "labels.sqlite").read_bytes()

    foveal.convert(folder, "coco", tmp_path / "out")
    assert (folder / "labels.sqlite").read_bytes() == before, "data is only read"
    *imported, over_the_edge = read(tmp_path / "out/annotations/instances.json")["annotations"]
    assert [each["area"] for each in imported] == [16, 28]
    assert sorted(np.reshape(over_the_edge["segmentation"], (-1, 2)).tolist()) == sorted(corners(8, 2, WIDTH, 6))
    assert over_the_edge["bbox"] == [8, 2, 4, 4]

    store = opened(photos)[1]
    assert [tuple(each.values()) for each in store.classes()] == tables["classes"]
    assert [dataclasses.astuple(each) for each in store.accepted_objects(99)] == tables["lessons"]
    for name, revision, done, *_, objects in tables["sheets"]:
        assert dataclasses.astuple(store.labels(name)) == (json.loads(objects), done, (WIDTH, HEIGHT), revision)
    assert (store.get("place"), store.get("paused")) == ("d.png", True)
    assert (store.task, store.is_new) == ("instances", False)
    assert {name: (mark["revision"], set(mark["classes"])) for name, mark in store.marks().items()} == {
        name: (revision, {each["class"] for each in json.loads(objects) if each["accepted"]})
        for name, revision, *_, objects in tables["sheets"]
    }

    drawn = [annotation((1, 1, 5, 5), image=image, score=0.5) for image in (1, 2, 3)] * 3
    build(tmp_path, {"predicted/annotations.json": coco(["a.png", "b.png", "c.png"], drawn)})
    store = opened(photos, import_from=tmp_path / "predicted/annotations.json")[1]
    assert [len(store.labels(name).objects) for name in ("a.png", "b.png", "c.png", "d.png")] == [2, 3, 3, 1]


def test_a_folder_of_format_2_opens_whole(tmp_path):
    """The COCO files beside the stored labels are their export by the version that wrote them."""
    names = [f"images/{stem}-{at}.png" for stem in ("train", "s_val") for at in range(4)]
    data = build(tmp_path / "data", dict.fromkeys([*names, "images/new.png"]))
    (folder := tmp_path / "data-labels").mkdir()
    shutil.copy(STORED / "2/annotator/labels.sqlite", folder)
    foveal.convert(folder, "coco", tmp_path / "out")
    for name in ("instances_train.json", "instances_val.json"):
        assert read(tmp_path / "out/annotations" / name) == read(STORED / "2/annotator" / name)
    counts = {"train-0": 2, "train-1": 2, "train-3": 0, "s_val-0": 2, "s_val-1": 1, "s_val-3": 0}
    assert objects_in(folder) == counts

    store = opened(data)[1]
    assert (store.get("place"), store.get("paused")) == ("images/val-0.png", True)
    assert store.classes()[0] == {"id": 3, "name": "hut", "colour": "#102030"}
    assert (store.classes_once_named("shed"), store.classes_once_named("car")) == ([3], [9])
    assert dataclasses.astuple(store.accepted_objects(1)[0]) == (8, "images/train-1.png", "drawn", "model", 0.75, 2)
    assert store.labels("images/train-1.png").objects[-1]["note"] == "a key that foveal does not know"
    assert [each["accepted"] for each in store.labels("images/new.png").objects] == [False]
    assert store.is_untouched("images/new.png") and not store.is_untouched("images/train-0.png")


def test_a_folder_of_format_3_opens_whole(tmp_path):
    data = build(tmp_path / "data", dict.fromkeys(["a.png", "b.png"]))
    (folder := tmp_path / "data-labels").mkdir()
    shutil.copy(STORED / "3/annotator/labels.sqlite", folder)
    _, store = project = opened(data)
    assert (store.task, store.training_splits(), store.reviewed("list")) == ("detect", {"b.png": "val"}, {2})
    assert list(store.marks(since=store.version - 1)) == ["b.png"]
    first, second = read(exported(project, "coco") / "annotations/instances.json")["annotations"]
    assert (first["bbox"], first["note"], second["bbox"]) == ([1, 1, 20, 4], "over the edge", [2, 2, 3, 3])


def test_folders_of_format_4_open_whole(tmp_path):
    for name in ("rotated", "keypoints"):
        build(tmp_path / name / "data", {"a.png": None})
        (tmp_path / name / "data-labels").mkdir()
        shutil.copy(STORED / f"4/annotator/{name}.sqlite", tmp_path / name / "data-labels/labels.sqlite")
    (turned,) = read(exported(opened(tmp_path / "rotated/data"), "coco") / "annotations/instances.json")["annotations"]
    assert (turned["bbox"], turned["attributes"]["rotation"]) == ([1, 2, 4, 2], 45)

    store = (project := opened(tmp_path / "keypoints/data"))[1]
    content = read(exported(project, "coco") / "annotations/instances.json")
    (cat,), (posed,) = content["categories"], content["annotations"]
    assert (cat["keypoints"], cat["skeleton"]) == (["tail", "snout"], [[1, 2]])
    assert (posed["keypoints"], posed["by"]) == ([5, 6, 1, 2, 2, 2], "Ada")
    assert store.labels("a.png").objects[0]["keypoints"][store.skeletons()[1].former["ear"]] == [3, 3, 2]
