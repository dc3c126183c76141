"""Exports of boxes, laid out as Label Studio, CVAT and Roboflow write them, and tables of boxes."""

import csv
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, annotation, block, build, coco, labelme, objects_of, photo, said, shape, stripes
from PIL import ExifTags
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.datasets import Need
from foveal.datasets.check import check_labelled
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled
from foveal.datasets.store import Store, StoredLabels

CAT = ("cat", 3, 2, 9, 7)
LINE = "0 0.5 0.5625 0.5 0.625\n"
PERCENT = {"x": 25, "y": 25, "width": 50, "height": 62.5, "rotation": 0}
ORIGINAL = {"original_width": WIDTH, "original_height": HEIGHT}
BOX = {"image_id": 1, "category_id": 1, "bbox": [3, 2, 6, 5]}


def read(root, files, need=Need.BOXES):
    return read_labelled(build(root, files), need=need)


def boxes_of(data):
    """The class name and the edges of each object, by the stem of its image."""
    return {
        image.files[0].stem: [
            (data.classes[each.class_id], *each.xyxy.round(4)) for each in image.read_labels().objects
        ]
        for image in data.images
    }


def voc(name, *objects):
    return f"<annotation><filename>{name}</filename>{''.join(objects)}</annotation>"


def voc_object(name="cat", edges=CAT[1:], more=""):
    box = "".join(f"<{key}>{at}</{key}>" for key, at in zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def result(kind="rectanglelabels", label="cat", size=ORIGINAL, **value):
    value = (value or PERCENT) | ({kind: [label]} if label else {})
    return {"from_name": "label", "to_name": "image", "type": kind, "image_rotation": 0, **size, "value": value}


def task(image, *annotations, **more):
    done = [each if isinstance(each, dict) else {"result": each, "was_cancelled": False} for each in annotations]
    return {"id": 1, "annotations": done, "drafts": [], "predictions": [], "data": {"image": image}, **more}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: json.dumps(at) if key == "label" else at for key, at in row.items()} for row in rows)
    return text.getvalue()


def roboflow(labels):
    return {"train/a.png": None, "valid/b.png": None, "README.roboflow.txt": "Cats - v1"} | labels


def roboflow_coco(name, annotations):
    heading = {"id": 0, "name": "pets", "supercategory": "none"}
    return coco([name], annotations) | {"categories": [heading, {"id": 1, "name": "cat", "supercategory": "pets"}]}


def studio_coco(folder):
    return coco(
        [f"{folder}3f9a01bc-a.png", f"{folder}77e0c2d1-b.png"],
        [BOX | {"category_id": 0, "segmentation": []}],
        {0: "cat"},
    )


PAIR = {"a.png": None, "b.png": None}
UPLOADED = {"images/3f9a01bc-a.png": None, "images/77e0c2d1-b.png": None}
MIN_ROWS = [
    {"image": "/data/upload/1/3f9a01bc-a.png", "id": 1, "label": [PERCENT | ORIGINAL | {"rectanglelabels": ["cat"]}]},
    {"image": "/data/upload/1/77e0c2d1-b.png", "id": 2},
]
MIN_ROWS = [row | {"annotator": 1, "annotation_id": row["id"], "lead_time": 2.5} for row in MIN_ROWS]
STUDIO_YOLO = {
    "labels/3f9a01bc-a.txt": LINE,
    "labels/77e0c2d1-b.txt": "",
    "classes.txt": "cat\n",
    "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {"contributor": "Label Studio"}},
}
TENSORFLOW = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
# Each has a cat in the image a, and nothing in b.
UNSPLIT_EXPORTS = {
    "studio json": PAIR | {"p.json": [task("/data/upload/1/3f9a01bc-a.png", [result()]), task("s3://x/b.png", [])]},
    "studio json-min": UPLOADED | {"p.json": MIN_ROWS},
    "studio csv": PAIR | {"p.csv": as_csv(MIN_ROWS)},
    "studio coco": UPLOADED | {"result.json": studio_coco("images\\")},
    "studio coco, own images": PAIR | {"result.json": studio_coco("../../label-studio/media/upload/1/")},
    "studio yolo": UPLOADED | STUDIO_YOLO,
    "studio yolo, own images": {"images/a.png": None, "images/b.png": None} | STUDIO_YOLO,
    "studio voc": UPLOADED
    | {"Annotations/3f9a01bc-a.xml": voc("3f9a01bc-a", voc_object()), "Annotations/77e0c2d1-b.xml": voc("77e0c2d1-b")},
    "lvis": PAIR
    | {
        "l.json": coco([], [BOX])
        | {"images": [{"id": 1 + at, "coco_url": f"http://x/val/{name}"} for at, name in enumerate(PAIR)]}
    },
}
SPLIT_EXPORTS = {
    "roboflow coco": roboflow(
        {
            "train/_annotations.coco.json": roboflow_coco("a.png", [BOX]),
            "valid/_annotations.coco.json": roboflow_coco("b.png", []),
        }
    ),
    "roboflow voc": roboflow({"train/a.xml": voc("a.png", voc_object()), "valid/b.xml": voc("b.png")}),
    "roboflow darknet": roboflow(
        {"train/a.txt": LINE, "valid/b.txt": "", "train/_darknet.labels": "cat", "valid/_darknet.labels": "cat"}
    ),
    "roboflow tensorflow": roboflow(
        {"train/_annotations.csv": TENSORFLOW + "a.png,12,8,cat,3,2,9,7\n", "valid/_annotations.csv": TENSORFLOW}
    ),
    "roboflow retinanet": roboflow(
        {"train/_annotations.csv": "a.png,3,2,9,7,cat\n", "valid/_annotations.csv": "b.png,,,,,\n"}
    ),
    "cvat yolo 1.1": {
        "obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n",
        "obj.names": "cat\n",
        "train.txt": "data/obj_train_data/a.png\n",
        "valid.txt": "data/obj_valid_data/b.png\n",
        "obj_train_data/a.png": None,
        "obj_train_data/a.txt": LINE,
        "obj_valid_data/b.png": None,
        "obj_valid_data/b.txt": "",
    },
    "cvat ultralytics with tracks": {
        "data.yaml": "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: cat\npath: .\n",
        "Train.txt": "data/images/Train/a.png\n",
        "Validation.txt": "data/images/Validation/b.png\n",
        "images/Train/a.png": None,
        "images/Validation/b.png": None,
        "labels/Train/a.txt": LINE.replace("\n", " 4\n"),
        "labels/Validation/b.txt": "",
    },
    "cvat voc": {
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\n",
        "JPEGImages/a.png": None,
        "JPEGImages/b.png": None,
        "SegmentationClass/a.png": stripes(0),
        "Annotations/a.xml": voc("a.png", voc_object(edges=(3.0, 2.0, 9.0, 7.0))),
        "Annotations/b.xml": voc("b.png"),
        "ImageSets/Main/Train.txt": "a\n",
        "ImageSets/Main/Validation.txt": "b\n",
        "ImageSets/Main/cat_Train.txt": "a  1\n",
    },
    "cvat coco": {
        "images/Train/a.png": None,
        "images/Validation/b.png": None,
        "annotations/instances_Train.json": coco(["a.png"], [BOX | {"attributes": {"occluded": False, "rotation": 0}}]),
        "annotations/instances_Validation.json": coco(["b.png"], []),
    },
    "table with splits": PAIR | {"t.csv": "image,label,x,y,w,h,split\na.png,cat,3,2,6,5,train\nb.png,,,,,,valid\n"},
}


@pytest.mark.parametrize("name", UNSPLIT_EXPORTS | SPLIT_EXPORTS)
def test_an_export_is_read_as_it_is(tmp_path, name):
    data = read(tmp_path, (UNSPLIT_EXPORTS | SPLIT_EXPORTS)[name])
    assert {stem[-1]: found for stem, found in boxes_of(data).items()} == {"a": [CAT], "b": []}
    assert data.classes == ["background", "cat"]
    assert [image.split for image in data.images] == (["train", "val"] if name in SPLIT_EXPORTS else [None, None])
    assert [each for each in data.findings.warnings if "as Roboflow means it" not in each] == []


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/12/3f9a01bc-my_cat_1.png",
        "/data/local-files/?d=photos%2Fmy%20cat%20(1).png",
        "https://example.com/photos/my%20cat%20(1).png?token=a/b.c",
        "gs://bucket/my cat (1).png",
    ],
)
def test_label_studio_addresses_lead_to_the_image(tmp_path, address):
    content = task(address, [result()]) | {"data": {"caption": "a cat", "photo": address}}
    assert boxes_of(read(tmp_path, {"photos/my cat (1).png": None, "1.json": content})) == {"my cat (1)": [CAT]}


def test_label_studio_uses_one_submitted_annotation_of_each_task(tmp_path):
    def done(label, day, **more):
        return {"result": [result(label=label)], "updated_at": f"2024-05-0{day}T10:00:00Z", **more}

    tasks = [
        task("a.png", done("cat", 2), done("dog", 1), done("fox", 3, was_cancelled=True)),
        task("b.png", done("cat", 1, ground_truth=True), done("dog", 2)),
        task("c.png", {"result": [], "was_cancelled": True}),
        task("d.png", predictions=[{"result": [result()]}]),
    ]
    data = read(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png", "d.png"]) | {"p.json": tasks})
    assert boxes_of(data) == {"a": [CAT], "b": [CAT]}
    assert "never submitted are left out (2): c.png, d.png" in said(data.findings)


def packed(mask):
    """A brush mask as Label Studio packs it, with one run for each pixel: repeated if painted, or else spelt out."""
    runs = "".join("10001111111111" if painted else "0010011" + "0" * 32 for painted in mask.ravel())
    bits = f"{4 * mask.size:032b}001110010001101111111" + runs
    return np.packbits(np.array(list(bits), int)).tolist()


@pytest.mark.parametrize(
    ("results", "found"),
    [
        # A box of 3×2 pixels at (6, 2), turned a quarter clockwise about that corner.
        ([result(x=50, y=25, width=25, height=25, rotation=90)], ("cat", 4, 2, 6, 5)),
        ([result("polygonlabels", points=[[25, 25], [75, 25], [50, 87.5]])], CAT),
        ([result("ellipselabels", x=50, y=50, radiusX=25, radiusY=25, rotation=90)], ("cat", 4, 1, 8, 7)),
        ([result("brushlabels", format="rle", rle=packed(block(*CAT[1:])))], CAT),
        ([result("rectangle", None), result("labels"), result("choices", "blurred")], CAT),
        ([result("rectangle", None), result("textarea", "Tom")], ("object", *CAT[1:])),
        ([result(), result("choices", None, choices=["indoors"]), result("keypointlabels", x=5, y=5, width=1)], CAT),
        ([result(), {"type": "relation", "from_id": "a", "to_id": "b"}], CAT),
        ([result(size={"original_width": 120, "original_height": 80})], CAT),
        ([result(size={})], CAT),
    ],
)
def test_label_studio_regions(tmp_path, results, found):
    [(name, *edges)] = boxes_of(read(tmp_path, {"a.png": None, "p.json": [task("a.png", results)]}))["a"]
    assert (name, edges) == (found[0], pytest.approx(found[1:], abs=0.05))


def test_label_studio_masks_serve_tasks_that_need_masks(tmp_path):
    brush = result("brushlabels", "dog", format="rle", rle=packed(block(0, 1, 2, 4)))
    polygon = result("polygonlabels", points=[[25, 25], [75, 25], [75, 75], [25, 75]])
    data = read(tmp_path, {"a.png": None, "p.json": [task("a.png", [brush, polygon])]}, Need.MASKS)
    assert objects_of(data) == [("dog", block(0, 1, 2, 4).tolist()), ("cat", block(3, 2, 9, 6).tolist())]


def test_label_studio_labels_of_a_turned_image_are_refused(tmp_path):
    turned = result(size={"original_width": HEIGHT, "original_height": WIDTH})
    with pytest.raises(UsageError, match="EXIF turn"):
        boxes_of(read(tmp_path, {"a.png": None, "p.json": [task("a.png", [turned])]}))


def test_fractions_on_an_image_with_an_exif_turn_are_noted(tmp_path):
    image = photo("a", (HEIGHT, WIDTH))
    image.getexif()[ExifTags.Base.Orientation] = 6
    data = read(tmp_path, {"a.jpg": image, "a.txt": LINE, "classes.txt": "cat"})
    assert boxes_of(data) == {"a": [CAT]}
    assert "as displayed (1): a.jpg" in said(check_labelled(data, Need.BOXES).findings)


@pytest.mark.parametrize(
    "table",
    [
        "path,frame,track,label,score,x,y,width,height,area\n/elsewhere/a.png,,,cat,0.9,3,2,6,5,30",
        "image_path,xmin,ymin,xmax,ymax,label\na.png,3,2,9,7,cat",
        "file,class,x1,y1,x2,y2\na.png,cat,3,2,9,7",
        "id,name,class,x1,y1,x2,y2\n7,a.png,cat,3,2,9,7",
        "file,class,x0,y0,x1,y1\na.png,cat,3,2,9,7",
        "file,class,x1,y1,w,h\na.png,cat,3,2,6,5",
        "image,class,x_center,y_center,width,height\na.png,cat,6,4.5,6,5",
        "image,width,height,class,x,y,w,h\na.png,12,8,cat,3,2,6,5",
        "image,class,xmin,ymin,xmax,ymax,width,height\na.png,cat,3,2,9,7,6,5",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,3,2,6,5,a.png,12,8",
        'image_id,width,height,bbox,category\na,12,8,"[3.0, 2.0, 6.0, 5.0]",cat',
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.25,0.75,0.25,0.875",
        "\ufeffCats\r\n\r\nFile name;Class;X min;X max;Y min;Y max\r\nC:\\cats\\a.png;cat;0,25;0,75;0,25;0,875\r\n",
        "a.png\t3\t2\t9\t7\tcat",
    ],
)
def test_a_table_says_by_its_headings_how_its_boxes_are_meant(tmp_path, table):
    assert boxes_of(read(tmp_path, {"a.png": None, "boxes.csv": table})) == {"a": [CAT]}
    assert boxes_of(read_labelled(tmp_path / "boxes.csv")) == {"a": [CAT]}


def test_a_table_without_labels_has_one_class_and_skips_unlisted_images(tmp_path):
    data = read(tmp_path, PAIR | {"t.csv": "image,x,y,w,h,iscrowd\na.png,3,2,6,5,0\na.png,0,0,2,2,1"})
    assert boxes_of(data) == {"a": [("object", *CAT[1:]), ("object", 0, 0, 2, 2)]}
    assert data.images[0].read_labels().objects.crowd.tolist() == [False, True]
    assert "no labels are skipped (1): b.png" in said(data.findings)


def test_a_table_of_something_else_is_no_concern_beside_masks_and_is_explained_alone(tmp_path):
    with pytest.raises(UsageError, match=r"t\.csv is not a table of boxes.*xmin,ymin"):
        read(tmp_path, {"images/a.png": None, "t.csv": "image,label,x,y\na.png,cat,3,2"})
    assert read(tmp_path, {"masks/a.png": stripes(0, 1), "u.csv": "image,кошка".encode("cp1251")}).format == "masks"


TABLE = "path,label,xmin,ymin,xmax,ymax\n"
CVAT_BOX = '<box label="cat" xtl="3" ytl="2" xbr="9" ybr="7"/>'
RECTANGLE = shape("cat", [[3, 2], [9, 7]], "rectangle")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a.txt": LINE + "0 0.5 x 0.5 0.5", "classes.txt": "cat"}, "a.txt: line 2"),
        ({"a.txt": LINE + "0 0.5 0.5", "classes.txt": "cat"}, "a.txt: line 2 (it should have a class and four"),
        ({"a.txt": LINE + "0 6 4 6 5", "classes.txt": "cat"}, "a.txt: line 2 (its coordinates should be fractions"),
        ({"a.txt": "7" + LINE[1:] + LINE, "classes.txt": "cat"}, "a.txt: line 1 (no class has the number 7)"),
        ({"t.csv": TABLE + "a.png,cat,3,2,9,7\na.png,cat,3,,9,7"}, "t.csv: line 3 (a number is missing)"),
        ({"t.csv": "a.png,x,2,9,7,cat\n" + "a.png,3,2,9,7,cat\n" * 2}, "t.csv: line 1 ('x' is not a number)"),
        ({"t.csv": TABLE + 'a.png,cat,"3,0",2,9,7\na.png,cat,3,2,1.200,7'}, "line 3 (1.200 may be a decimal or"),
        ({"t.csv": TABLE + "a.png,cat,3,2,9,7\na.png,,3,2,9,7"}, "t.csv: line 3 (it has no class name)"),
        ({"t.csv": TABLE + 'a.png,cat,3,2,9,7\na.png,cat,3,2,"1,200",7'}, "line 3 (1,200 may be a decimal or"),
        (
            {"l.json": coco(["a.png"], [BOX, {"bbox": [1, 1, 2, 2]}])},
            "l.json: annotation 2 of 2 (it has no 'image_id')",
        ),
        ({"l.json": coco(["a.png"], [BOX, annotation((1, 1, 3, 3), 9)])}, "annotation 2 of 2 (its category 9"),
        ({"l.json": coco(["a.png"], [BOX | {"segmentation": "none"}])}, "just a box (1): annotation 1 of l.json"),
        ({"a.xml": voc("a.png", voc_object(), voc_object(edges="123x"))}, "a.xml (could not convert"),
        ({"a.json": labelme("a.png", RECTANGLE, shape("cat", [[1, None]]))}, "a.json: shape 2"),
        (
            {"l.xml": f'<annotations><image name="a.png">{CVAT_BOX}<polygon label="cat"/></image></annotations>'},
            "l.xml: a polygon of a.png (it has no 'points')",
        ),
        ({"p.json": [task("a.png", [result(), result(x=1, y=None, width=2, height=2)])]}, "region 2 of a.png"),
    ],
)
def test_a_bad_row_is_named_and_skipped(tmp_path, files, named):
    data = read(tmp_path, {"a.png": None} | files)
    assert boxes_of(data) == {"a": [CAT]}
    assert named in said(data.findings)


def test_an_image_with_only_bad_rows_is_no_background_and_mostly_bad_rows_are_refused(tmp_path):
    data = read(tmp_path, PAIR | {"a.txt": LINE, "b.txt": "0 6 4 6 5", "classes.txt": "cat"})
    assert boxes_of(data) == {"a": [CAT]}
    assert "all malformed are skipped (1): b.txt" in said(data.findings)
    with pytest.raises(UsageError, match=r"cannot be read \(2 of 3\): b\.txt: line 1 .*not pixels"):
        read(tmp_path, {"b.txt": "0 6 4 6 5\n0 3 3 2 2"})


@pytest.mark.parametrize("need", [Need.PIXELS, Need.MASKS])
def test_tasks_that_need_masks_say_what_to_do_with_boxes(tmp_path, need):
    with pytest.raises(UsageError, match=r"t\.csv has boxes.*foveal train detect.*foveal predict --boxes"):
        read(tmp_path, {"a.png": None, "t.csv": TABLE + "a.png,cat,3,2,9,7"}, need)


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "files",
    [
        {"l.json": coco(["a.png"], [BOX | {"bbox": [3, 3, 6, 2], "attributes": {"occluded": False, "rotation": 90}}])},
        {"a.xml": voc("a.png", voc_object(edges=(3, 3, 9, 5), more=ROTATION))},
    ],
    ids=["coco", "voc"],
)
def test_cvat_turns_a_box_by_an_attribute_in_other_formats(tmp_path, files):
    assert boxes_of(read(tmp_path, {"a.png": None} | files)) == {"a": [("cat", 5, 1, 7, 7)]}


@pytest.mark.parametrize("need", [Need.BOXES, Need.MASKS])
def test_a_brush_mask_of_cvat_is_no_crowd_and_a_crowd_of_coco_is(tmp_path, need):
    crowd = annotation(block(1, 1, 3, 3), iscrowd=1)
    data = read(
        tmp_path, {"a.png": None, "l.json": coco(["a.png"], [crowd | {"attributes": {"occluded": False}}, crowd])}, need
    )
    assert data.images[0].read_labels().objects.crowd.tolist() == [False, True]


def test_the_annotators_objects_give_their_boxes(tmp_path):
    photos = build(tmp_path / "photos", {"a.png": None})
    store = Store(tmp_path / "labels.sqlite", photos)
    cat = {"id": "x", "class": store.put_class(None, "cat"), "parts": [[[3, 2], [9, 2], [6, 7]]], "accepted": True}
    store.save("a.png", StoredLabels([cat], done=True, size=(WIDTH, HEIGHT)))
    store.close()
    assert boxes_of(read_labelled(tmp_path, need=Need.BOXES)) == {"a": [CAT]}
    convert(tmp_path, "voc", tmp_path / "voc")
    assert boxes_of(read_labelled(tmp_path / "voc")) == {"a": [CAT]}


@pytest.mark.parametrize(
    ("listed", "numbers", "names"),
    [
        ("1 euro\n2 euros\n50 cents", [0, 1, 2], ["1 euro", "2 euros", "50 cents"]),
        ("1 euro\n2 euro\nnote", [0, 1, 2], ["1 euro", "2 euro", "note"]),
        ("1 euro\n2 euros", [0, 1], ["1 euro", "2 euros"]),
        ("0 cat\n1 dog", [0, 1], ["cat", "dog"]),
        ("1 cat\n2 dog", [1, 2], ["cat", "dog"]),
        ('# parts\n12" pipe\n#2 rebar\n"bolt"', [0, 1, 2], ['12" pipe', "#2 rebar", "bolt"]),
    ],
)
def test_yolo_lists_of_classes(tmp_path, listed, numbers, names):
    files = {"a.png": None, "a.txt": "".join(f"{number}{LINE[1:]}" for number in numbers), "classes.txt": listed}
    assert [name for name, *_ in boxes_of(read(tmp_path, files))["a"]] == names


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "labelme"])
def test_class_names_come_through_unchanged(tmp_path, to):
    names = ["010", "12:30", "no", '12" pipe', "#2 rebar", "1 euro", "R&D <new>", "кошка"]
    listed = """names: [010, 12:30, no, 12" pipe, '#2 rebar', 1 euro, R&D <new>, кошка]"""
    files = {"a.png": None, "a.txt": "".join(f"{at}{LINE[1:]}" for at in range(len(names))), "data.yaml": listed}
    convert(build(tmp_path / "in", files), to, tmp_path / "out")
    data = read_labelled(tmp_path / "out", need=Need.BOXES)
    assert data.classes[1:] == [name for name, *_ in boxes_of(data)["a"]] == names


@pytest.mark.parametrize("rest", [".25 .25 2 0 0 0 .5 .5 1 .75 .875 2", ".25 .25 0 0 .5 .5 .75 .875"])
def test_yolo_keypoints_without_a_yaml_are_not_taken_for_polygons(tmp_path, rest):
    data = read(tmp_path, {"a.png": None, "a.txt": f"{LINE.strip()} {rest}", "classes.txt": "cat"})
    assert boxes_of(data) == {"a": [CAT]}
    assert (data.has_masks, len(data.skeletons[1].names)) == (False, 4)


def test_voc_is_written_to_its_layout(tmp_path):
    rows = [BOX, BOX, BOX | {"bbox": [8.25, -3, 9, 5], "iscrowd": 1}, annotation((1, 1, 4, 5))]
    files = {
        "train/l.json": coco(["a.png"], rows),
        "val/l.json": coco(["a.png"], []),
        "train/a.png": None,
        "val/a.png": None,
    }
    findings = convert(build(tmp_path / "in", files), "voc", out := tmp_path / "out")
    [train], [val] = ((out / f"ImageSets/Main/{split}.txt").read_text().split() for split in ("train", "val"))
    document = ElementTree.parse(out / f"Annotations/{train}.xml")
    assert (out / "JPEGImages" / document.findtext("filename")).read_bytes() == (
        tmp_path / "in/train/a.png"
    ).read_bytes()
    assert [each.text for each in document.find("size")] == ["12", "8", "3"]
    written = [
        (each.findtext("difficult"), *(at.text for at in each.find("bndbox"))) for each in document.iter("object")
    ]
    assert written == [("0", "3", "2", "9", "7"), ("1", "8.25", "0", "12", "2"), ("0", "1", "1", "4", "5")]
    assert ElementTree.parse(out / f"Annotations/{val}.xml").find("object") is None
    assert all(loss in said(findings) for loss in ("Masks become", "listed twice", "are clipped", "as difficult"))
    again = read_labelled(out, need=Need.BOXES).images
    assert [image.split for image in again] == ["train", "val"]
    assert again[0].read_labels().objects.crowd.tolist() == [False, True, False]


@pytest.mark.parametrize("seed", range(4))
def test_boxes_come_back_from_any_chain_of_formats_as_pycocotools_reads_them(tmp_path, seed):
    random = np.random.default_rng(seed)
    sides = random.uniform(0.1, 0.5, (9, 2)) * (WIDTH, HEIGHT)
    xywh = np.hstack([random.uniform(0, 0.5, (9, 2)) * (WIDTH, HEIGHT), sides])
    labels = random.choice(["cat", "dog"], 9).tolist()
    rows = "".join(f"a.png,{label},{','.join(map(str, box))}\n" for label, box in zip(labels, xywh, strict=True))
    source = build(tmp_path / "in", PAIR | {"t.csv": f"path,label,x,y,width,height\n{rows}b.png,,,,,"})
    for step, to in enumerate([*random.permutation(["coco", "yolo", "voc"]).tolist(), "coco"]):
        convert(source, to, source := tmp_path / str(step))
    written = COCO(next(source.glob("annotations/*.json")))
    assert sorted(each["file_name"] for each in written.imgs.values()) == ["a.png", "b.png"]
    assert [written.cats[each["category_id"]]["name"] for each in written.anns.values()] == labels
    assert np.allclose([each["bbox"] for each in written.anns.values()], xywh, atol=2e-3)


def test_converting_warns_of_another_convention(tmp_path):
    rows = [BOX | {"bbox": [at, 5, 11, 8]} for at in range(10)]
    findings = convert(
        build(tmp_path / "in", {"a.png": None, "l.json": coco(["a.png"], rows)}), "yolo", tmp_path / "out"
    )
    assert "seem to be left, top, right and bottom in pixels" in said(findings)
