import io

import numpy as np
import pytest
from label_files import block, build, expected, objects_of, photo, said, stripes, with_palette
from PIL import Image

from foveal.base.errors import UsageError
from foveal.datasets import LabelOptions
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import VOID

BLACK, RED, GREEN, GREY = (0, 0, 0), (200, 0, 0), (0, 128, 0), (90, 90, 90)
THREE = "sky\nroad\ncar\n"


def read_one(root, mask, table=None, **options):
    files = {"images/a.jpg": None, "masks/a.png": mask} | ({"classes.txt": table} if table else {})
    return read_labelled(build(root, files), LabelOptions(**options))


def assert_reads(data, classes, *indices):
    semantic = data.images[0].read_labels().class_map
    assert data.classes == classes.split()
    assert semantic.dtype == np.int16
    assert np.array_equal(semantic, stripes(*indices, dtype=np.int16))


@pytest.mark.parametrize(
    "mask",
    [
        stripes(0, 1, 2, 255),
        stripes(0, 1, 2, 65535, dtype=np.uint16),
        stripes((0, 0, 0), (1, 1, 1), (2, 2, 2), (255, 255, 255)),
        stripes((0, 0, 0, 255), (1, 1, 1, 255), (2, 2, 2, 255), (255, 255, 255, 255)),
        with_palette(stripes(0, 1, 2, 255), [RED, GREEN, GREY] + [BLACK] * 253),
    ],
    ids=["grey", "16-bit", "rgb", "rgba", "palette"],
)
def test_index_masks_in_every_mode(tmp_path, mask):
    data = read_one(tmp_path, mask, THREE)
    assert_reads(data, "sky road car", 0, 1, 2, VOID)
    assert "unlabelled" in said(data.findings)
    assert data.category_ids == {}


@pytest.mark.parametrize(
    ("values", "table", "options", "classes", "indices", "remark"),
    [
        ((0, 255), None, {}, "background object", (0, 1), "--ignore 255"),
        ((0, 255), "crack", {}, "background crack", (0, 1), "--mask-values 0,255"),
        ((0, 255), "wall\ncrack", {}, "wall crack", (0, 1), "--ignore 255"),
        ((0, 255), THREE, {"ignore": 255}, "sky road car", (0, VOID), ""),
        (
            (0, 128, 255),
            None,
            {"mask_values": (0, 255, 128)},
            "background class_255 class_128",
            (0, 2, 1),
            "",
        ),
        ((0, 128, 255), THREE, {}, "sky road car", (0, 1, 2), "--mask-values"),
        ((0, 1, 3), None, {}, "background class_1 class_2 class_3", (0, 1, 3), "classes.txt"),
        ((0, 38, 75), None, {}, "background class_38 class_75", (0, 1, 2), "classes.txt"),
        ((0, 1, 2, 3), THREE, {}, "background sky road car", (0, 1, 2, 3), "--ignore"),
        ((0, 1, 2, 3), THREE, {"ignore": 3}, "sky road car", (0, 1, 2, VOID), ""),
        ((0, 1, 2, 3), THREE, {"ignore": 0}, "sky road car", (VOID, 0, 1, 2), ""),
        ((1, 2, 3), THREE, {}, "sky road car", (0, 1, 2), ""),
        ((0, 1, 2, 3), THREE + "Void", {}, "sky road car", (0, 1, 2, VOID), "unlabelled"),
        ((0, 1), "__ignore__\n_background_\ncat", {}, "background cat", (0, 1), ""),
        ((0, 1), "class 1\nclass_2", {}, None, (0, 1), ""),
    ],
)
def test_what_values_mean(tmp_path, values, table, options, classes, indices, remark):
    data = read_one(tmp_path, stripes(*values), table, **options)
    assert data.classes == (classes.split() if classes else table.split("\n"))
    assert np.array_equal(data.images[0].read_labels().class_map, stripes(*indices, dtype=int))
    assert remark in said(data.findings)


@pytest.mark.parametrize(
    "mask",
    [
        stripes(False, True, dtype=bool),
        stripes((0, 0, 0, 0), (0, 0, 0, 255)),
        stripes(0, 65535, dtype=np.uint16),
    ],
    ids=["1-bit", "alpha", "16-bit"],
)
def test_other_binary_masks(tmp_path, mask):
    assert_reads(read_one(tmp_path, mask), "background object", 0, 1)


def test_a_rare_white_object_among_empty_masks_is_not_void(tmp_path):
    files = {f"images/{n}.png": None for n in range(90)} | {f"masks/{n}.png": stripes(0) for n in range(90)}
    for rare in (0, 1, 2, 3):
        data = read_labelled(build(tmp_path, files | {f"masks/{rare}.png": stripes(0, 255), "classes.txt": "pit"}))
        assert data.images[rare].read_labels().class_map.max() == 1
        files = {f"masks/{rare}.png": stripes(0)}


def test_more_than_255_classes(tmp_path):
    data = read_one(tmp_path, stripes(0, 255, 299, dtype=np.uint16), "".join(f"c{n}\n" for n in range(300)))
    assert np.array_equal(data.images[0].read_labels().class_map, stripes(0, 255, 299, dtype=int))


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("classes.txt", "sky 200 0 0\nroad 90 90 90\ncar 0 128 0\nvoid 0 0 0"),
        ("label_colors.txt", "200 0 0\tsky\n90 90 90\t\troad\n0 128 0\tcar\n0 0 0\tVoid"),
        (
            "class_dict.csv",
            "\ufeffname, r, g, b\r\nsky,200,0,0\r\nroad,90,90,90\r\ncar,0,128,0\r\nvoid,0,0,0\r\n,,,",
        ),
        ("COLORS.CSV", 'id;name;hex\n0;"sky";#c80000\n1;road;#5A5A5A\n2;car;#008000\n3;unlabeled;#000000'),
        (
            "labelmap.txt",
            "# label:color_rgb:parts\nsky:200,0,0::\nroad:90,90,90::\ncar:0,128,0::\nvoid:0,0,0::",
        ),
        (
            "classes.csv",
            ",b,g,r,Class Name,x\n0,0,0,200.0,sky,\n1,90,90,90,road,\n2,0,128,0,car,\n3,0,0,0,void,",
        ),
        ("classes.csv", "My classes\n\nname;hex\nsky;#c80000\nroad;#5A5A5A\ncar;#008000\nvoid;#000000"),
        ("classes.json", {"sky": RED, "road": GREY, "car": GREEN, "void": BLACK}),
    ],
)
@pytest.mark.parametrize("palette", [False, True])
def test_colour_tables(tmp_path, name, table, palette):
    colours = (GREEN, RED, BLACK, GREY)
    mask = with_palette(stripes(0, 1, 2, 3), colours) if palette else stripes(*colours)
    assert_reads(read_one(build(tmp_path, {name: table}), mask), "sky road car", 2, 0, VOID, 1)


@pytest.mark.parametrize(("name", "header"), [("classes.txt", ""), ("classes.csv", "label\n")])
def test_names_that_could_be_headings_are_classes(tmp_path, name, header):
    build(tmp_path, {name: f"{header}red label\nlabel"})
    assert read_one(tmp_path, stripes(0, 1)).classes == ["red label", "label"]


def test_a_colour_that_is_no_number_does_not_become_part_of_a_name(tmp_path):
    build(tmp_path, {"classes.csv": "id,name,r,g,b\n0,sky,n/a,0,0\n1,road,90,90,90"})
    with pytest.raises(UsageError, match=r"classes\.csv, line 2: red, green and blue"):
        read_one(tmp_path, stripes(RED, GREY))


@pytest.mark.parametrize(
    "table",
    [
        "0 sky\n5 road\n9 car",
        "0: sky\n5: road\n9: car",
        "sky,0\nroad,5\ncar,9",
        "Pixel Value, Class\n0, sky\n5, road\n9, car",
        "# by me\nname id\nsky 0\nroad 5\ncar 9",
    ],
)
def test_tables_with_values(tmp_path, table):
    assert_reads(read_one(tmp_path, stripes(9, 0, 5), table), "sky road car", 2, 0, 1)


def test_index_masks_beside_a_colour_table(tmp_path):
    assert_reads(read_one(tmp_path, stripes(1, 0), "sky 200 0 0\nroad 0 128 0"), "sky road", 1, 0)


def test_palettes_that_were_numbered_anew_are_read_by_colour(tmp_path):
    white = (255, 255, 255)
    build(tmp_path, {"images/b.jpg": None, "masks/b.png": with_palette(stripes(0, 1), [BLACK, white])})
    assert_reads(read_one(tmp_path, with_palette(stripes(0, 1), [white, BLACK])), "background object", 1, 0)


def as_jpeg(mask):
    content = io.BytesIO()
    Image.fromarray(mask).save(content, "JPEG")
    return content.getvalue()


@pytest.mark.parametrize(
    ("mask", "table", "options", "message"),
    [
        (stripes(BLACK, RED), THREE, {}, r"a\.png is a colour mask.*NAME RED GREEN BLUE"),
        (as_jpeg(stripes(0, 1, 2)), None, {}, r"a\.png is a JPEG.*PNG"),
        (stripes(0, 255), THREE, {}, r"a\.png.*--ignore 255"),
        (np.linspace(0, 255, 96).astype(np.uint8).reshape(8, 12), None, {}, r"a\.png has 96 grey levels"),
        (stripes(0, 1, 7), THREE, {}, r"a\.png has values that are no class: 7"),
        (stripes(RED, GREEN), "sky 200 0 0\nroad 1 2 3", {}, r"no class: \(0, 128, 0\)"),
        (stripes(0, 1), THREE, {"mask_values": (0, 1)}, "classes.txt has 3 classes"),
        (stripes(0, 1), None, {"mask_values": (1, 1)}, "repeats a value"),
        (stripes(0, 1), "sky\nsky", {}, "same name"),
        (stripes(0, 1), "\n", {}, "names no class"),
        (stripes(RED), "sky 200 0 0\nroad 1 2 3\ncar 4 5", {}, 'the line "car 4 5"'),
        (stripes(0, 1)[:4], None, {}, r"a\.png has labels of 12×4 pixels for an image of 12×8"),
    ],
)
def test_masks_that_cannot_be_understood_say_what_is_needed(tmp_path, mask, table, options, message):
    with pytest.raises(UsageError, match=message):
        read_one(tmp_path, mask, table, **options).images[0].read_labels()


def test_a_turned_photo_lines_up_with_a_mask_drawn_as_displayed(tmp_path):
    stored = photo("a").transpose(Image.Transpose.ROTATE_90)
    stored.getexif()[0x0112] = 6
    data = read_labelled(build(tmp_path, {"images/a.png": stored, "masks/a.png": stripes(0, 1)}))
    assert np.array_equal(data.images[0].read_image(), photo("a"))
    assert_reads(data, "background object", 0, 1)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.jpg", "masks/{split}/{n}.png"),
        ("{split}/Images/{n}.JPG", "{split}/Labels/{n}.PNG"),
        ("{split}/{n}.jpg", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}.jpg.png"),
        ("segmentation/{split}/{n}.jpg", "segmentation/{split}/{n}_mask.png"),
        ("img_dir/{split}/{n}_sat.jpg", "ann_dir/{split}/{n}_mask.png"),
        ("{split}/imgs/image_{n}.jpg", "{split}/gt/mask_{n}.png"),
        ("{split}/{n}/image.png", "{split}/{n}/mask.png"),
        ("{split}/photos_2021/{n}.jpg", "{split}/GroundTruth/{n}-1stHO.png"),
    ],
)
def test_layouts_pair_each_image_with_its_own_mask(tmp_path, image, mask):
    places = [(split, n) for split in ("training", "valid") for n in (1, 10, 11)]
    for value, (split, n) in enumerate(places):
        build(tmp_path, {image.format(split=split, n=n): None, mask.format(split=split, n=n): stripes(value)})
    data = read_labelled(tmp_path)
    found = {each.name: (each.split, each.read_labels().class_map[0, 0]) for each in data.images}
    assert found == {
        image.format(split=split, n=n): ("train" if split == "training" else "val", value)
        for value, (split, n) in enumerate(places)
    }
    assert data.findings.warnings == []


def test_strays_and_shared_stems_are_named_and_never_paired(tmp_path):
    photos = [
        "train/good.jpg",
        "train/img1.jpg",
        "train/twin.jpg",
        "train/twin.png",
        "train/moved.jpg",
        "val/v.jpg",
    ]
    labels = ["train/good.png", "train/img10.png", "train/twin.png", "val/moved.png", "val/v.png"]
    files = {f"images/{name}": None for name in photos} | {f"masks/{name}": stripes(0, 1) for name in labels}
    data = read_labelled(build(tmp_path, files))
    assert [image.name for image in data.images] == ["images/train/good.jpg", "images/val/v.jpg"]
    assert sorted(data.findings.facts["skipped"].values()) == [
        ["images/train/img1.jpg", "images/train/moved.jpg"],
        ["images/train/twin.jpg", "images/train/twin.png"],
        ["masks/train/img10.png", "masks/val/moved.png"],
    ]


def test_test_masks_do_not_decide_the_classes(tmp_path):
    files = {"images/train/a.jpg": None, "masks/train/a.png": stripes(0, 1)}
    files |= {"images/test/a.jpg": None, "masks/test/a.png": stripes(0, 5)}
    assert len(read_labelled(build(tmp_path, files)).classes) == 2


@pytest.mark.parametrize(
    ("ids", "last_is_object"),
    [
        (stripes(0, 1, 2, 255), False),
        (stripes(0, 85, 170, 255), True),
        (stripes(0, 1, 300, 4000, dtype=np.uint16), True),
        (stripes(BLACK, GREY, GREEN, RED), True),
    ],
)
def test_instance_masks(tmp_path, ids, last_is_object):
    data = read_labelled(build(tmp_path, {"images/a.jpg": None, "instances/a.png": ids, "classes.txt": "cell"}))
    bands = [("cell", block(left, 0, left + 3, 8)) for left in (3, 6, 9)]
    assert objects_of(data) == expected(*bands[: 2 + last_is_object])
    assert data.category_ids == {1: 1}
    assert_reads(data, "background cell", 0, 1, 1, 1 if last_is_object else VOID)


def test_instance_masks_alone_cannot_have_several_classes(tmp_path):
    with pytest.raises(UsageError, match="which class an object is"):
        read_labelled(build(tmp_path, {"images/a.jpg": None, "instances/a.png": stripes(0, 1), "classes.txt": THREE}))


def test_pascal_voc(tmp_path):
    for name in ("2007_1", "2007_2"):
        files = {
            f"JPEGImages/{name}.jpg": None,
            f"SegmentationClass/{name}.png": stripes(0, 15, 8, 255),
            f"SegmentationObject/{name}.png": stripes(0, 1, 2, 255),
            f"SegmentationClassVisualization/{name}.jpg": None,
        }
        build(tmp_path / "VOC2012", files)
    lists = {
        "Segmentation/train.txt": "2007_1\r\n",
        "Segmentation/val.txt": "2007_2",
        "Main/val.txt": "2007_1",
    }
    build(tmp_path / "VOC2012/ImageSets", lists)
    data = read_labelled(tmp_path)
    assert (data.format, [image.split for image in data.images]) == ("voc", ["train", "val"])
    assert objects_of(data) == expected(("person", block(3, 0, 6, 8)), ("cat", block(6, 0, 9, 8)))
    assert data.findings.warnings == []


def test_an_image_in_several_split_lists_is_kept_in_the_first_split(tmp_path):
    files = {f"images/{name}.png": None for name in "abc"} | {f"masks/{name}.png": stripes(0, 1) for name in "abc"}
    data = read_labelled(build(tmp_path, files | {"test.txt": "b\nc", "train.txt": "a", "val.txt": "a\nb"}))
    assert [image.split for image in data.images] == ["train", "val", "test"]
    assert data.findings.warnings == [
        "Images listed in several splits are kept in the first of train, val and test (2): images/a.png, images/b.png."
    ]


@pytest.mark.parametrize("table", ["id,name,r,g,b\n0,,0,0,0\n1,,200,0,0", "id,r,g,b\n0,0,0,0\n1,200,0,0"])
def test_a_table_of_classes_without_names_is_refused(tmp_path, table):
    files = {"images/a.png": None, "masks/a.png": stripes(0, 1), "classes.csv": table}
    with pytest.raises(UsageError, match=r"classes\.csv (names no class|has no column of names)"):
        read_labelled(build(tmp_path, files))


def cityscapes(root, labels):
    files = {f"gtFine/val/ulm/ulm_1_gtFine_{kind}": content for kind, content in labels.items()}
    return read_labelled(build(root, {"leftImg8bit/val/ulm/ulm_1_leftImg8bit.png": None, **files}))


@pytest.mark.parametrize("kinds", [["labelIds.png", "instanceIds.png"], ["instanceIds.png"], ["polygons.json"]])
def test_cityscapes_objects(tmp_path, kinds):
    def band(label, left, right, **more):
        return {"label": label, "polygon": [[left, -1], [right, -1], [right, 9], [left, 9]], **more}

    drawn = [
        band("road", -1, 13),
        band("ego vehicle", 2.5, 5.5),
        band("car", 5.5, 13),
        band("persongroup", 8.5, 13),
    ]
    labels = {
        "labelIds.png": stripes(7, 1, 26, 24),
        "instanceIds.png": stripes(7, 1, 26000, 24, dtype=np.uint16),
        "polygons.json": {"imgWidth": 12, "imgHeight": 8, "objects": [*drawn, band("sky", 0, 9, deleted=1)]},
    }
    data = cityscapes(tmp_path, {kind: labels[kind] for kind in kinds})
    read = data.images[0].read_labels()
    assert np.array_equal(read.class_map, stripes(0, VOID, 13, 11, dtype=int))
    assert objects_of(data) == expected(("person", block(9, 0, 12, 8)), ("car", block(6, 0, 9, 8)))
    assert [each.crowd for each in read.objects] == [True, False]
    assert (len(data.classes), data.category_ids[13], data.images[0].split) == (19, 26, "val")


def test_cityscapes_train_ids_alone(tmp_path):
    data = cityscapes(tmp_path, {"labelTrainIds.png": stripes(18, 255)})
    assert np.array_equal(data.images[0].read_labels().class_map, stripes(18, VOID, dtype=int))
    assert data.category_ids == {}


def test_ade20k_full_release(tmp_path):
    things = [("wall", 2978, 0), ("bed", 165, 0), ("leg", 1420, 1)]
    listed = [{"name": name, "name_ndx": number, "parts": {"part_level": level}} for name, number, level in things]
    files = {
        "ADE_val_1.jpg": None,
        "ADE_val_1.json": {"annotation": {"object": listed}},
        "ADE_val_1_seg.png": stripes(BLACK, (0, 165, 10), (0, 165, 20), (110, 162, 30)),
        "ADE_val_1_parts_1.png": stripes(BLACK),
    }
    data = read_labelled(build(tmp_path / "images/validation", files).parents[1])
    assert_reads(data, "bed wall", VOID, 0, 0, 1)
    assert [name for name, _ in objects_of(data)] == ["bed", "bed", "wall"]
    assert data.category_ids == {0: 165, 1: 2978}


def test_ade20k_benchmark(tmp_path):
    files = {
        "objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t5\t2\twall\n2\t0.1\t4\t1\tsky\n",
        "images/training/a.jpg": None,
        "annotations/training/a.png": stripes(0, 1, 2),
    }
    assert_reads(read_labelled(build(tmp_path, files)), "wall sky", VOID, 0, 1)
