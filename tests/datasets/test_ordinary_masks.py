"""Masks that are blurred, that come several to an image, or that hold the ids of objects."""

import hashlib
import io

import numpy as np
import pytest
from label_files import block, build, expected, objects_of, photo, said, stripes
from PIL import Image, ImageDraw, ImageFilter

from foveal.base.errors import UsageError
from foveal.datasets import LabelOptions, Need
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import VOID

SIDE = 64
BLACK, RED, GREEN, OLIVE = (0, 0, 0), (255, 0, 0), (0, 255, 0), (128, 128, 0)
LEFT, RIGHT = block(1, 1, 4, 5), block(7, 2, 11, 7)


def scene(*values):
    """A mask with a disc and a block on its ground, and the position in `values` of each pixel."""
    image = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(image).ellipse((5, 7, 37, 43), fill=1)
    ImageDraw.Draw(image).rectangle((29, 21, 58, 53), fill=len(values) - 1)
    return Image.fromarray(np.array(values, np.uint8)[np.asarray(image)]), np.asarray(image)


def jpeg(image):
    content = io.BytesIO()
    image.save(content, "JPEG")
    return content.getvalue()


def resaved(image):
    return Image.open(io.BytesIO(jpeg(image)))


def smoothed(image):
    return image.filter(ImageFilter.GaussianBlur(0.7))


def read_scene(root, mask, table=None, **options):
    files = {"images/a.png": photo("a", (SIDE, SIDE)), "masks/a.png": mask} | ({"classes.txt": table} if table else {})
    return read_labelled(build(root, files), LabelOptions(**options))


def class_map(data, index=0):
    return data.images[index].read_labels().class_map


@pytest.mark.parametrize("blur", [jpeg, resaved, smoothed])
@pytest.mark.parametrize(
    ("values", "table", "options"),
    [
        ((0, 255), None, {}),
        ((BLACK, (255, 255, 255)), "crack", {}),
        ((0, 128, 255), None, {"mask_values": (0, 128, 255)}),
        ((BLACK, RED, GREEN), "sky 0 0 0\nroad 255 0 0\ncar 0 255 0\nblend 128 128 0", {}),
    ],
)
def test_blurred_masks_get_their_values_back(tmp_path, blur, values, table, options):
    mask, truth = scene(*values)
    data = read_scene(tmp_path, blur(mask), table, **options)
    found = class_map(data)
    assert np.unique(found).tolist() == list(range(len(values)))
    assert (found != truth).sum() <= (0 if blur is not smoothed and len(values) == 2 else 10)
    assert "blurred" in said(data.findings)


@pytest.mark.parametrize("values", [(0, 1), (0, 1, 2), (0, 2, 255), (0, 128, 255), (BLACK, RED, OLIVE)])
def test_a_jpeg_of_other_values_than_are_listed_is_refused(tmp_path, values):
    with pytest.raises(UsageError, match=r"a\.png is a JPEG.*--mask-values.*PNG"):
        read_scene(tmp_path, jpeg(scene(*values)[0]))


@pytest.mark.parametrize("values", [(1, 2, 3, 255), (60, 120, 180, 240)])
def test_thin_classes_are_no_blur(tmp_path, values):
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[10:50:10] = np.array(values)[:, None]
    assert len(np.unique(class_map(read_scene(tmp_path, mask)))) == 5


def test_paint_on_a_clear_layer_ends_where_it_is_half_clear(tmp_path):
    mask, truth = scene(0, 255)
    layer = Image.new("RGB", mask.size, "white")
    layer.putalpha(smoothed(mask))
    assert (class_map(read_scene(tmp_path, layer)) != truth).sum() <= 10


def white(mask):
    return mask.astype(np.uint8) * 255


def several(root, image, first, second, regions=(LEFT, RIGHT)):
    for n in (1, 2, 10):
        digests = {key: hashlib.sha256(f"{key}{n}".encode()).hexdigest() for key in "abc"}
        names = [each.format(n=n, **digests) for each in (image, first, second)]
        build(root, dict(zip(names, [None, *map(white, regions)], strict=True)))
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("scan ({n}).png", "scan ({n})_mask.png", "scan ({n})_mask_1.png"),
        ("images/{n}.jpg", "masks/{n}_0.png", "masks/{n}_1.png"),
        ("train/{a}/images/{a}.png", "train/{a}/masks/{b}.png", "train/{a}/masks/{c}.png"),
        ("images/{n}.jpg", "masks/{n}/1.png", "masks/{n}/2.png"),
        ("images/image_{n}.jpg", "masks/image_{n}/1.png", "masks/image_{n}/2.png"),
        ("case{n}/image.png", "case{n}/mask_1.png", "case{n}/mask_2.png"),
    ],
)
def test_a_mask_for_each_object(tmp_path, names):
    data = read_labelled(several(tmp_path, *names))
    assert (len(data.images), data.category_ids, data.findings.warnings) == (3, {1: 1}, [])
    for index in range(3):
        assert sorted(objects_of(data, index)) == sorted(expected(("object", LEFT), ("object", RIGHT)))


@pytest.mark.parametrize(
    "names",
    [
        ("images/{n}.jpg", "masks/liver/{n}.png", "masks/tumour/{n}.png"),
        ("images/{n}.jpg", "liver_masks/{n}.png", "tumour_masks/{n}.png"),
        ("images/eye_{n}.jpg", "gt/liver/eye_{n}_LI.tif", "gt/tumour/eye_{n}_TU.tif"),
        ("images/{n}.jpg", "masks/{n}_liver.png", "masks/{n}_tumour.png"),
        ("images/{n}.jpg", "masks/{n}/liver.png", "masks/{n}/tumour.png"),
        ("{n}.jpg", "{n}_liver_mask.png", "{n}_tumour_mask.png"),
    ],
)
def test_a_mask_for_each_class(tmp_path, names):
    data = read_labelled(several(tmp_path / "data", *names))
    assert (data.classes, data.category_ids, data.findings.warnings) == (["background", "liver", "tumour"], {}, [])
    assert np.array_equal(class_map(data), LEFT + 2 * RIGHT)
    convert(tmp_path / "data", "masks", tmp_path / "out")
    assert np.array_equal(class_map(read_labelled(tmp_path / "out")), LEFT + 2 * RIGHT)


@pytest.mark.parametrize("name", ["masks/{{n}}_{}_1.png", "masks/{}/{{n}}_1.png"])
def test_a_mask_for_each_object_of_each_class(tmp_path, name):
    data = read_labelled(several(tmp_path, "images/{n}.jpg", name.format("cat"), name.format("dog")))
    assert objects_of(data) == expected(("cat", LEFT), ("dog", RIGHT))


def test_masks_of_one_region_are_refused_until_they_are_listed_as_classes(tmp_path):
    disc, cup = block(1, 1, 9, 7), block(2, 1, 8, 7)
    several(tmp_path, "images/{n}.jpg", "masks/{n}_disc.png", "masks/{n}_cup.png", (disc, cup))
    with pytest.raises(UsageError, match=r"two versions.*classes\.txt"):
        read_labelled(tmp_path)
    data = read_labelled(build(tmp_path, {"classes.txt": "Disc\nCup"}))
    assert data.classes == ["background", "Disc", "Cup"]
    assert np.array_equal(class_map(data), disc.astype(int) + cup)


@pytest.mark.parametrize(("other", "region"), [("masks/{n}_edges.png", RIGHT), ("masks/{n} (1).png", LEFT)])
def test_what_is_made_from_a_mask_is_no_second_mask(tmp_path, other, region):
    data = read_labelled(several(tmp_path, "images/{n}.jpg", "masks/{n}.png", other, (LEFT, region)))
    assert np.array_equal(class_map(data), LEFT)
    assert "Labels with no image are skipped (3)" in said(data.findings)


def test_a_stray_file_does_not_make_class_masks_into_objects(tmp_path):
    files = {"masks/a.png": stripes(0, 1), "masks/a_2.png": stripes(1, 0), "masks/b.png": stripes(0, 2)}
    data = read_labelled(build(tmp_path, {"images/a.jpg": None, "images/b.jpg": None, **files}))
    assert data.classes == ["background", "class_1", "class_2"]


def cells(root, mask="masks/a.tif", ids=(1, 2), dtype=np.uint16, **more):
    return build(root, {"images/a.tif": None, mask: (LEFT * ids[0] + RIGHT * ids[1]).astype(dtype), **more})


@pytest.mark.parametrize(
    ("need", "layout"),
    [
        (Need.MASKS, {}),
        (Need.MASKS, {"ids": (70_000, 70_007), "dtype": np.int32}),
        (Need.PIXELS, {"classes.txt": "object"}),
    ],
)
def test_masks_of_ids(tmp_path, need, layout):
    data = read_labelled(cells(tmp_path, **layout), need=need)
    assert objects_of(data) == expected(("object", LEFT), ("object", RIGHT))
    assert np.array_equal(class_map(data), LEFT | RIGHT)


@pytest.mark.parametrize(("count", "classes"), [(2, 3), (6, 2)])
def test_the_name_that_cellpose_gives_makes_ids_only_of_more_than_a_few_values(tmp_path, count, classes):
    ids = np.pad(np.arange(1, count + 1, dtype=np.uint8), (0, 12 - count))[None].repeat(12, axis=0)
    files = {"a.png": photo("a", (12, 12)), "a_masks.png": ids}
    assert len(read_labelled(build(tmp_path, files), need=Need.PIXELS).classes) == classes


def test_organs_with_the_same_values_in_every_mask_are_not_objects_of_one_class(tmp_path):
    organs = (LEFT + 2 * RIGHT).astype(np.uint8)
    files = {f"images/{n}.png": None for n in range(8)} | {f"masks/{n}.png": organs for n in range(8)}
    assert not read_labelled(build(tmp_path, files), need=Need.MASKS).category_ids


def test_the_ids_of_many_tiny_objects_are_no_blur(tmp_path):
    ids = np.kron(np.arange(1, 226).reshape(15, 15), np.pad(np.ones((4, 4)), 2)).astype(np.uint8)
    files = {"images/a.png": photo("a", (120, 120)), "masks/a.png": ids}
    assert len(objects_of(read_labelled(build(tmp_path, files), need=Need.MASKS))) == 225


def test_a_class_that_is_painted_faintly_stays(tmp_path):
    layer = np.zeros((SIDE, SIDE, 4), np.uint8)
    layer[:10, :10], layer[30:50, 30:50] = (*RED, 255), (*GREEN, 100)
    data = read_scene(tmp_path, Image.fromarray(layer), "background 0 0 0\ncat 255 0 0\ndog 0 255 0")
    assert np.bincount(class_map(data).ravel())[1:].tolist() == [100, 400]


def test_a_stray_mask_does_not_regroup_numbered_frames(tmp_path):
    frames = [f"{video}/{frame}.png" for video in (1, 2, 3) for frame in (1, 2, 3)]
    masks = {f"masks/{name}": block(at, 0, at + 1, 4).astype(np.uint8) for at, name in enumerate([*frames, "3/4.png"])}
    assert len(read_labelled(build(tmp_path, {f"images/{name}": None for name in frames} | masks)).images) == 9


def test_many_ids_are_no_classes_and_255_is_one_of_them(tmp_path):
    ids = np.array([*range(70), 255, 300], np.uint16).reshape(6, 12).repeat(2, axis=0)
    data = read_labelled(build(tmp_path, {"images/a.tif": photo("a", (12, 12)), "masks/a.tif": ids}), need=Need.PIXELS)
    assert (data.classes, len(objects_of(data))) == (["background", "object"], 71)


def test_a_few_values_stay_classes_for_segment_and_both_readings_are_named(tmp_path):
    data = read_labelled(cells(tmp_path), need=Need.PIXELS)
    assert data.classes == ["background", "class_1", "class_2"]
    assert "If they number objects" in said(data.findings)


@pytest.mark.parametrize(
    "files", [{"classes.txt": "cat\ndog"}, {"masks/a.tif": stripes(0, 1, 2, 0, 1, 2)}, {"masks/a.tif": white(LEFT)}]
)
def test_classes_are_not_taken_for_objects(tmp_path, files):
    assert read_labelled(build(cells(tmp_path), files), need=Need.MASKS).category_ids == {}


def test_pascal_voc_with_the_added_masks_of_sbd(tmp_path):
    files = {
        "JPEGImages/2007_1.jpg": None,
        "JPEGImages/2008_2.jpg": None,
        "SegmentationClass/2007_1.png": stripes(0, 15, 255),
        "SegmentationObject/2007_1.png": stripes(0, 1, 255),
        "SegmentationClassAug/2007_1.png": stripes(0, 15, 15),
        "SegmentationClassAug/2008_2.png": stripes(8, 0, 0),
        "ImageSets/Segmentation/val.txt": "2007_1",
    }
    data = read_labelled(build(tmp_path, files), need=Need.PIXELS)
    assert [image.split for image in data.images] == ["val", None]
    assert np.array_equal(class_map(data, 0), stripes(0, 15, VOID, dtype=int))
    assert np.array_equal(class_map(data, 1), stripes(8, 0, 0))
    assert objects_of(read_labelled(tmp_path, need=Need.MASKS)) == expected(("person", block(4, 0, 8, 8)))


@pytest.mark.parametrize(
    ("folder", "need", "pixels", "objects"),
    [
        ("jpeg-masks", Need.PIXELS, [300], 0),
        ("second-mask", Need.PIXELS, [356], 5),
        ("cell-ids", Need.MASKS, [12 * 36], 12),
        ("cvat-z-order", Need.PIXELS, [3 * 400, 3 * 32], 6),
        ("cvat-brush-crowd", Need.MASKS, [3 * 164], 6),
    ],
)
def test_files_from_bug_reports(real_data, folder, need, pixels, objects):
    labels = [image.read_labels() for image in read_labelled(real_data("ordinary-files") / folder, need=need).images]
    assert np.bincount(np.ravel([each.class_map for each in labels]))[1:].tolist() == pixels
    assert sum(len(each.objects.without_crowds()) for each in labels) == objects
