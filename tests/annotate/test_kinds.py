"""Image classes, boxes and class masks go into the annotator, train, and come out changed only by their edits."""

import csv
import dataclasses
import json
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from annotator import edit, exported, label, opened
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, corners, labelme, rle_of, shape, stripes
from photos import TINY, write_photos
from PIL import Image
from pycocotools.coco import COCO

import foveal
from foveal.annotate.importing import suggest_labels
from foveal.datasets import LabelOptions, Need
from foveal.datasets.check import check_labelled
from foveal.datasets.convert import export_store
from foveal.datasets.reader import read_labelled
from foveal.datasets.store import KINDS
from foveal.labels.labels import Labels, Object, Objects

SIZE = WIDTH, HEIGHT
PHOTOS = dict.fromkeys(["a.png", "b.png", "c.png"])


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def table(*rows):
    return "".join(f"{row}\n" for row in rows)


def remarks_of(store, to, out):
    findings = export_store(store, to, out)
    return " ".join(findings.notes + findings.warnings)


def classes_of(store, name):
    names = {each["id"]: each["name"] for each in store.classes()}
    return [names[each["class"]] for each in store.labels(name).objects]


def classed(*names):
    return [(name, {}) for name in names]


def boxed(box, category=1, image=1, **more):
    return {"image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0, **more}


def voc(*objects):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>1</depth></size>"
    return f"<annotation><filename>a.png</filename><owner>Ada</owner>{size}{''.join(objects)}</annotation>"


def voc_object(name, *edges, more=""):
    box = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(["xmin", "ymin", "xmax", "ymax"], edges, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


LABELLED = {
    "class folders in splits": ("classify", dict.fromkeys(["train/cat/a.png", "train/dog/b.png", "val/cat/c.png"])),
    "a table of classes": ("classify", PHOTOS | {"labels.csv": table("path,label", "a.png,cat", "b.png,dog")}),
    "a table of boxes": (
        "detect",
        PHOTOS | {"boxes.csv": table("path,label,xmin,ymin,xmax,ymax", "a.png,cat,1,1,5,5")},
    ),
    "COCO boxes": ("detect", PHOTOS | {"labels.json": coco(["a.png"], [boxed([1, 1, 4, 4])])}),
    "YOLO boxes": ("detect", {"images/a.png": None, "labels/a.txt": "0 .5 .5 .5 .5", "data.yaml": "names: [cat]"}),
    "VOC boxes": ("detect", {"a.png": None, "a.xml": voc(voc_object("cat", 1, 1, 5, 5))}),
    "rectangles": ("detect", {"a.png": None, "a.json": labelme("a.png", shape("cat", [[1, 1], [5, 5]], "rectangle"))}),
    "masks": ("segment", {"images/a.png": None, "masks/a.png": stripes(0, 1), "classes.txt": "background\ncat"}),
    "masks beside": ("segment", {"a.png": None, "a_mask.png": stripes(0, 255), "classes.txt": "cat"}),
    "masks of ids": ("instances", {"images/a.png": None, "masks/a.png": stripes(0, 1, 2), "classes.txt": "cat"}),
    "COCO polygons": ("instances", PHOTOS | {"labels.json": coco(["a.png"], [annotation((1, 1, 5, 5))])}),
}


@pytest.mark.parametrize(("task", "files"), LABELLED.values(), ids=LABELLED)
def test_labels_among_the_images_set_the_task_and_read_as_before(task, files, tmp_path):
    photos, store = opened(data := build(tmp_path / "data", files))
    assert (store.task, store.is_new) == (task, False)
    assert not any("mask" in name for name in photos.names)
    assert classes_of(store, photos.names[0])[0] == "cat"

    def contents(folder):
        read = read_labelled(folder, need=KINDS[task].need)
        labels = [(image, image.read_labels()) for image in read.images]
        own = [(each.objects.xyxy.tolist(), each.class_map.tolist()) for _, each in labels]
        return read.classes, [(image.name, image.split, image.label) for image, _ in labels], own

    assert contents(store.path.parent) == contents(data)


def test_subfolders_are_classes_only_if_asked_and_unless_they_are_batches(tmp_path):
    files = dict.fromkeys(["cat/a.png", "background/b.png", "unlabelled/c.png"])
    data = build(tmp_path / "pets", files)
    assert opened(data)[1].is_new
    assert not opened(data, task="classify", own_labels=False, labels=tmp_path / "other")[1].marks()
    store = opened(data, task="classify")[1]
    assert {name: classes_of(store, name) for name in store.marks()} == {
        "cat/a.png": ["cat"],
        "background/b.png": ["background"],
    }
    days = build(tmp_path / "days", dict.fromkeys(["day 1/a.png", "2024-05-02/b.png", "100CANON/c.png"]))
    assert opened(days, task="classify")[1].classes() == []


def test_class_folders_come_out_with_their_splits_and_names(tmp_path):
    names = ["train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "val/dog/3.png"]
    project = opened(data := build(tmp_path / "data", dict.fromkeys(names)))
    label(project, "train/dog/2.png", classed("../fox"))
    out = exported(project, "folders")
    moved = dict(zip(names, names, strict=True)) | {"train/dog/2.png": "train/_._fox/2.png"}
    assert {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.png")} == {
        new: (data / old).read_bytes() for old, new in moved.items()
    }
    label(project, "train/dog/2.png", classed("cat", "dog"))
    with pytest.raises(foveal.UsageError, match="Export a CSV table"):
        exported(project, "folders")
    header, *rows = rows_of(exported(project, "csv") / "labels.csv")
    assert header == ["path", "label", "split"]
    assert rows == [
        [name, own, name.split("/")[0]] for name, own in zip(names, ["cat", "dog", "cat|dog", "dog"], strict=True)
    ]


TABLES = {
    "one label": (
        ["note,image,label", "x,b,dog", '"y, z",a,cat', "w,c,"],
        ["fox"],
        ["note,image,label", "x,b,dog", '"y, z",a,fox', "w,c,cat", ",d.png,dog"],
    ),
    "joined": (
        ["path,labels,by", "a.png,cat;dog,Ada", "b.png,dog;cat,Bo", "c.png,cat,Cy"],
        ["dog", "fox"],
        ["path,labels,by", "a.png,dog;fox,Ada", "b.png,dog;cat,Bo", "c.png,cat,Cy", "d.png,dog,"],
    ),
    "repeated": (
        ["path,label,by", "a.png,cat,Ada", "b.png,cat,Bo", "a.png,dog,Al", "b.png,dog,Bea", "c.png,cat,Cy"],
        ["dog", "fox", "owl"],
        [
            "path,label,by",
            "a.png,fox,Ada",
            "b.png,cat,Bo",
            "a.png,dog,Al",
            "a.png,owl,Al",
            "b.png,dog,Bea",
            "c.png,cat,Cy",
            "d.png,dog,",
        ],
    ),
    "one-hot": (
        ["path,cat,dog,split", "a.png,True,True,train", "b.png,False,False,train", "c.png,True,False,valid"],
        ["dog", "fox"],
        [
            "path,cat,dog,split,fox",
            "a.png,False,True,train,True",
            "b.png,False,False,train,False",
            "c.png,True,False,valid,False",
            "d.png,False,True,train,False",
        ],
    ),
}


@pytest.mark.parametrize(("before", "labels", "after"), TABLES.values(), ids=TABLES)
def test_a_table_changes_only_by_its_edits(before, labels, after, tmp_path):
    data = build(tmp_path / "data", PHOTOS | {"d.png": None, "sheet.csv": table(*before)})
    project = opened(data, task="classify", label_separator=";" if ";" in before[1] else None)
    assert rows_of(exported(project, "csv") / "sheet.csv") == list(csv.reader(before))
    for name, own in {"a.png": labels, "c.png": ["cat"], "d.png": ["dog"]}.items():
        label(project, name, classed(*own))
    out = exported(project, "csv")
    assert rows_of(out / "sheet.csv") == list(csv.reader(after))
    for folder in (out, project[1].path):
        assert read_labelled(folder, LabelOptions(label_separator=";"), need=Need.CLASSES).images[
            0
        ].class_names == tuple(labels)


def test_a_blank_one_hot_row_is_filled_once_its_image_is_done_with_no_class(tmp_path):
    before = ["path,cat,dog", "a.png,1,1", "b.png,,", "c.png,,", "d.png,1,0"]
    data = build(tmp_path / "data", PHOTOS | {"d.png": None, "sheet.csv": table(*before)})
    label(project := opened(data, task="classify"), "b.png", [])
    before[2] = "b.png,0,0"
    assert rows_of(exported(project, "csv") / "sheet.csv") == list(csv.reader(before))


def test_tables_of_splits_keep_their_files_and_a_renamed_class_its_column(tmp_path):
    files = {
        f"{split}/_classes.csv": table("filename,cat,dog", "a.png,1,0", "b.png,0,1") for split in ("train", "valid")
    }
    files |= {f"{split}/{name}": None for split in ("train", "valid") for name in PHOTOS}
    project = opened(build(tmp_path / "data", files))
    project[1].put_class(1, "lynx")
    out = exported(project, "csv")
    for split in ("train", "valid"):
        assert rows_of(out / split / "_classes.csv") == [
            ["filename", "lynx", "dog"],
            ["a.png", "1", "0"],
            ["b.png", "0", "1"],
        ]


def test_convert_takes_a_table_to_class_folders_and_back(tmp_path):
    data = build(tmp_path / "data", PHOTOS | {"labels.csv": table("path,label", "a.png,cat", "b.png,dog")})
    foveal.convert(data / "labels.csv", "folders", tmp_path / "folders")
    foveal.convert(tmp_path / "folders", "csv", tmp_path / "table")
    assert rows_of(tmp_path / "table/labels.csv") == [["path", "label"], ["cat/a.png", "cat"], ["dog/b.png", "dog"]]
    assert (tmp_path / "table/dog/b.png").read_bytes() == (data / "b.png").read_bytes()


def test_coco_boxes_change_only_by_their_edits(tmp_path):
    drawn = [
        boxed([1.25, 1, 20, 4], 7, keypoints=[2, 2, 2], note="over the edge"),
        boxed([1, 1, 4, 4], 7, segmentation=[[1, 1, 5, 1, 5, 5]], area=8),
        boxed([3, 3, 0, 0], 7),
        boxed([2, 2, 3, 3], 3, iscrowd=1),
        boxed([6, 2, 3, 3], 3, track=4),
        boxed([0, 0, 2, 2], 3),
    ]
    content = coco(["a.png"], drawn, {3: "dog", 7: "cat"}) | {"info": {"year": 2020}}
    content["images"][0]["unlabelled"] = rle_of(block(0, 7, 12, 8))
    _, store = project = opened(build(tmp_path / "data", {"a.png": None, "labels.json": content}), task="detect")
    assert json.loads((exported(project, "coco") / "annotations/instances.json").read_text()) == content

    def change(objects):
        objects[1]["box"] = [1, 1, 4, 5]
        objects[3] |= {"box": [6, 2, 2, 2], "class": 7}
        objects[4] = {"id": "new", "class": 3, "accepted": True, "box": [10, 6, 5, 5]}

    edit(store, "a.png", change)
    expected = content["annotations"]
    expected[1]["bbox"] = [1, 1, 4, 5]
    expected[4] |= {"bbox": [6, 2, 2, 2], "area": 4, "category_id": 7}
    expected[5] = {"id": 7, **boxed([10, 6, 2, 2], 3)}
    assert COCO(exported(project, "coco") / "annotations/instances.json").dataset == content


def test_voc_changes_only_by_its_edits(tmp_path):
    flags = "<pose>Left</pose><truncated>1</truncated><difficult>1</difficult>"
    part = "<part><name>head</name></part>"
    objects = [voc_object("cat", 1, 1, 5, 5, more=flags), voc_object("cat", 2, 2, 13, 6, more=part)]
    objects += [voc_object("cat", 3, 3, 3, 3), voc_object("dog", 6, 1, 9, 4, more=flags)]
    files = {"JPEGImages/a.png": None, "Annotations/a.xml": voc(*objects), "ImageSets/Main/val.txt": "a"}
    _, store = project = opened(build(tmp_path / "data", files))
    edit(
        store,
        "JPEGImages/a.png",
        lambda own: [own[0].update(box=[1, 1, 4.5, 6]), own[1].update({"class": 2}), own.pop()],
    )
    out = exported(project, "voc")
    expected = voc(voc_object("cat", 1, 1, 5.5, 7, more=flags), objects[1].replace("cat", "dog"), objects[2])
    written = ElementTree.canonicalize(from_file=out / "Annotations/a.xml", strip_text=True)
    assert written == ElementTree.canonicalize(expected)
    assert (out / "ImageSets/Main/val.txt").read_text() == "a\n"


def test_yolo_changes_only_by_its_edits(tmp_path):
    lines = ["2 0.333333 0.5 0.5 0.5 0.3 0.4 2", "0 0.5 0.5 0.25 0.25 0.5 0.5 1"]
    described = "train: images\nnames: [cat, unused, dog]\nkpt_shape: [1, 3]\nroboflow:\n  version: 2\n"
    files = {"images/a.png": None, "labels/a.txt": table(*lines), "data.yaml": described}
    _, store = project = opened(build(tmp_path / "data", files), task="detect")
    new = {"id": "new", "class": 2, "accepted": True, "box": [0, 0, 6, 4]}
    edit(store, "images/a.png", lambda own: [own[1].update(box=[3, 2, 6, 4]), own.append(new)])
    out = exported(project, "yolo")
    assert next(out.glob("labels/**/a.txt")).read_text() == table(
        lines[0], "0 0.5 0.5 0.5 0.5 0.5 0.5 1", "2 0.25 0.25 0.5 0.5 0 0 0"
    )
    content = yaml.safe_load((out / "data.yaml").read_text())
    assert content["names"] == {0: "cat", 1: "unused", 2: "dog"}
    assert (content["kpt_shape"], content["roboflow"]) == ([1, 3], {"version": 2})


def test_labelme_boxes_change_only_by_their_edits(tmp_path):
    shapes = [
        shape("cat", [[5, 5], [1, 1]], "rectangle", flags={"hidden": True}),
        shape("__ignore__", [[0, 6], [3, 8]], "rectangle"),
        shape("dog", corners(6, 1, 9, 4), description="asleep", group_id=3),
    ]
    project = opened(build(tmp_path / "data", {"a.png": None, "a.json": labelme("a.png", *shapes)}), task="detect")
    assert json.loads((exported(project, "labelme") / "a.json").read_text())["shapes"] == shapes
    edit(project[1], "a.png", lambda own: own[1].update(box=[6, 1, 4, 4]))
    shapes[2] |= {"points": [[6, 1], [10, 5]], "shape_type": "rectangle"}
    assert json.loads((exported(project, "labelme") / "a.json").read_text())["shapes"] == shapes


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "labelme"])
def test_random_boxes_survive_an_export_and_an_import(to, tmp_path):
    chance, project = random.Random(to), opened(data := build(tmp_path / "data", PHOTOS), task="detect")

    def box():
        return [
            chance.randint(0, 23) / 4,
            chance.randint(0, 15) / 4,
            chance.randint(4, 24) / 4,
            chance.randint(4, 16) / 4,
        ]

    drawn = {name: [(chance.choice(["cat", "dog"]), {"box": box()}) for _ in range(4)] for name in PHOTOS}
    for name, objects in drawn.items():
        label(project, name, objects)
    again = opened(data, labels=tmp_path / "again", import_from=exported(project, to))[1]
    assert again.task == "detect"
    for name, objects in drawn.items():
        assert classes_of(again, name) == [own for own, _ in objects]
        assert np.allclose([each["box"] for each in again.labels(name).objects], [keys["box"] for _, keys in objects])


RED, BLUE, GREY = (200, 0, 0), (0, 0, 200), (128, 128, 128)
MASKS = {
    "no background": ("sky\nroad\ncar", stripes(0, 2, 255), 0, 3, 255),
    "black and white": ("crack", stripes(0, 255), 255, 1, 0),
    "spread values": ("0 background\n40 road\n80 car\n9 void", stripes(0, 80, 9), 40, 1, 0),
    "deep": ("0 background\n300 road", stripes(0, 300, 65535, dtype=np.uint16), 300, 1, 0),
    "colours": ("road 200 0 0\ncar 0 0 200", stripes(BLUE, RED), RED, GREY, (255, 255, 255)),
}


@pytest.mark.parametrize(("listed", "mask", "first", "new", "unpainted"), MASKS.values(), ids=MASKS)
def test_masks_keep_their_values_and_their_void(listed, mask, first, new, unpainted, tmp_path):
    files = {"images/a.png": None, "images/b.png": None, "masks/a.png": mask, "classes.txt": listed}
    _, store = project = opened(data := build(tmp_path / "data", files))
    painted = [(store.classes()[0]["name"], block(0, 0, 5, 8)), ("new", block(4, 0, 8, 8))]
    label(project, "images/b.png", [(name, {"mask": rle_of(own)}) for name, own in painted])
    out = exported(project, "masks")
    assert np.array_equal(Image.open(out / "masks/a.png"), mask)
    assert np.array_equal(Image.open(out / "masks/b.png"), stripes(first, new, unpainted, dtype=mask.dtype))
    before, stored, written = (read_labelled(folder, need=Need.PIXELS) for folder in (data, store.path, out))
    assert stored.classes == written.classes == [*before.classes, "new"]
    for one, other in [(before.images[0], stored.images[0]), *zip(stored.images, written.images, strict=True)]:
        assert np.array_equal(one.read_labels().class_map, other.read_labels().class_map)


def test_masks_that_are_mostly_empty_are_all_done(tmp_path):
    files = {f"images/{name}": None for name in PHOTOS} | {f"masks/{name}": stripes(0) for name in PHOTOS}
    store = opened(build(tmp_path / "data", files | {"masks/a.png": stripes(0, 255)}))[1]
    assert [mark["done"] for mark in store.marks().values()] == [True] * 3


def test_polygons_under_a_brush_stay_until_their_image_is_painted(tmp_path):
    drawn = [annotation((1, 1, 5, 5), 7, note="kept"), annotation((6, 1, 9, 4), 7, iscrowd=1)]
    drawn += [annotation((1, 1, 5, 5), 7, image=2), boxed([6, 1, 3, 3], 7, image=2)]
    content = coco(["a.png", "b.png"], drawn, {7: "cat"}) | {"info": {}}
    project = opened(build(tmp_path / "data", PHOTOS | {"labels.json": content}), task="segment")
    assert json.loads((exported(project, "coco") / "annotations/instances.json").read_text()) == content
    label(project, "b.png", [("cat", {"mask": rle_of(block(0, 0, 3, 3))})])
    written = COCO(exported(project, "coco") / "annotations/instances.json")
    *kept, painted = written.dataset["annotations"]
    assert kept == [content["annotations"][at] for at in (0, 1, 3)]
    assert painted["category_id"] == 7 and np.array_equal(written.annToMask(painted), block(0, 0, 3, 3))
    remarks = remarks_of(project[1], "coco", tmp_path / "out")
    assert "replaces the imported objects" in remarks and "b.png" in remarks and "a.png" not in remarks


def test_an_export_says_that_the_other_columns_of_boxes_are_not_in_it(tmp_path):
    rows = table("path,label,xmin,ymin,xmax,ymax,by", "a.png,cat,1,1,5,5,Ada")
    store = opened(build(tmp_path / "data", PHOTOS | {"boxes.csv": rows}))[1]
    assert "other columns" in remarks_of(store, "coco", tmp_path / "out")


def test_an_export_names_the_imported_rows_that_it_leaves_out(tmp_path):
    rows = table("path,label,by", "a.png,cat,Ada", "b.png,dog,Bo", "c.png,,Cy")
    store = opened(build(tmp_path / "data", PHOTOS | {"labels.csv": rows}))[1]
    assert not remarks_of(store, "csv", tmp_path / "whole")
    store.save("b.png", dataclasses.replace(store.labels("b.png"), objects=[], done=False))
    assert "1 imported image with no accepted label (b.png)" in remarks_of(store, "csv", tmp_path / "out")


PLACES = {
    "classify": {},
    "detect": {"box": [4, 4, 12, 12]},
    "segment": {"mask": rle_of(np.pad(np.ones((12, 12), bool), [(4, 4), (4, 8)]))},
}


@pytest.mark.parametrize("task", PLACES)
def test_labels_train_with_drawn_images_as_val_and_predictions_come_back_as_suggestions(task, tmp_path):
    images = write_photos(tmp_path, {"photos": 8}) / "photos"
    photos, store = project = opened(images, task=task)
    for at, name in enumerate(photos.names[:6]):
        label(project, name, [(["cat", "dog"][at % 2], PLACES[task])])
    assert [each["name"] for each in store.classes()] == ["cat", "dog"]
    store.put_split("2.png", "train")
    store.put_drawn_splits({"0.png": "val", "1.png": "val", "2.png": "val", "7.png": "val"})
    store.put_drawn_splits({"0.png": "train"})
    checked = check_labelled(read_labelled(store.path, need=KINDS[task].need), KINDS[task].need)
    assert sorted(image.name for image in checked.splits["val"]) == ["0.png", "1.png"]
    assert len(checked.splits["train"]) == 4

    run = foveal.train(task, store.path.parent, out=tmp_path / "run", steps=8, batch_size=2, **TINY)
    options = {"min_score": 0.0} if task == "detect" else {}
    foveal.load(run.folder).write_predictions(images, tmp_path / "predicted", **options)
    before = store.marks()
    # A model of so few steps may see nothing but background in an image.
    predicted = (tmp_path / "predicted/masks" / name for name in ("7.png", "6.png"))
    shown = next(each.name for each in predicted if task != "segment" or np.asarray(Image.open(each)).any())
    for labels in (store.path.parent, tmp_path / "fresh"):
        again = opened(images, labels=labels, import_from=tmp_path / "predicted")[1]
        assert again.task == task
        mark = again.marks()[shown]
        assert mark["pending"] and not mark["accepted"] and not mark["done"]
        assert task == "segment" or all(0 <= each["score"] <= 1 for each in again.labels(shown).objects)
    assert before.items() <= store.marks().items()


@pytest.mark.parametrize(
    ("task", "others"),
    [("classify", ["detect", "segment"]), ("detect", ["classify", "instances"]), ("segment", ["classify"])],
)
def test_labels_are_refused_by_a_task_that_cannot_use_them(task, others, tmp_path):
    project = opened(images := write_photos(tmp_path, {"photos": 1}) / "photos", task=task)
    label(project, "0.png", [("cat", PLACES[task])])
    for other in others:
        with pytest.raises(foveal.UsageError, match=f"Its task is `{task}`"):
            read_labelled(project[1].path, need=KINDS[other].need)
        with pytest.raises(foveal.UsageError, match="another --labels"):
            opened(images, task=other)
    with pytest.raises(foveal.UsageError, match=f"Its task is `{task}`"):
        foveal.convert(project[1].path, "coco" if task == "classify" else "csv", tmp_path / "out")


def test_a_model_replaces_only_its_own_suggestions(tmp_path):
    names = [f"{name}.png" for name in "abcde"]
    files = dict.fromkeys(names) | {"labels.json": coco(names[:2], [boxed([1, 1, 4, 4])], {1: "cat", 2: "dog"})}
    opened(data := build(tmp_path / "data", files))
    build(tmp_path, {"doubted.json": coco(names[2:3], [boxed([1, 1, 4, 4])])})
    store = opened(data, import_from=tmp_path / "doubted.json", review=True)[1]
    store.put_class(1, "lynx")

    def suggested(*class_ids):
        found = Objects.of(Object(at, np.array([1.0, 2, 20, 6]), score=0.5) for at in class_ids)
        return [name for name in names if suggest_labels(store, name, Labels(SIZE, objects=found), ["cat", "dog"])]

    assert suggested(0, 1) == ["d.png", "e.png"], "the others are done, background, or imported for review"
    assert classes_of(store, "d.png") == ["lynx", "dog"]
    assert store.labels("d.png").objects[0]["box"] == [1, 2, WIDTH - 1, 4]
    store.remove_class(2)
    assert classes_of(store, "d.png") == ["lynx"]
    edit(store, "e.png", list.clear)
    assert suggested(1) == ["d.png"]
    assert store.labels("d.png").objects == [] and [each["name"] for each in store.classes()] == ["lynx"]
