import csv
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from foveal import UsageError
from foveal.base.images import opened, read_image, upright_size
from foveal.datasets.splits import hold_out, interleave

PHOTO = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3)), np.ones((16, 16, 1))).astype(np.uint8)
# What a camera stores, for each orientation tag, of a scene that shows as PHOTO.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, 3),
}


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_turned_images_are_upright_by_path_and_as_pil_images(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[274] = orientation
    options = {"quality": 95} if suffix in ("jpg", "webp") else {}
    Image.fromarray(STORED[orientation](PHOTO)).save(path, exif=exif, **options)
    with opened(path) as image:
        assert upright_size(image) == (48, 32)
    for source in (path, Image.open(path), read_image(path)):
        assert distance(read_image(source), PHOTO) < 6


def test_deep_grey_cmyk_palette_and_alpha_look_as_in_a_viewer(tmp_path):
    grey, clear = PHOTO[..., 0], np.dstack([PHOTO, np.full(PHOTO.shape[:2], 51, np.uint8)])
    cases = {
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), np.dstack([grey] * 3)),
        "float.tif": (Image.fromarray(grey.astype(np.float32) / 255), np.dstack([grey] * 3)),
        "cmyk.tif": (Image.fromarray(PHOTO).convert("CMYK"), PHOTO),
        "palette.png": (Image.fromarray(PHOTO).quantize(), PHOTO),
        "alpha.png": (Image.fromarray(clear), PHOTO * 0.2 + 255 * 0.8),
    }
    for name, (image, expected) in cases.items():
        image.save(tmp_path / name)
        assert distance(read_image(tmp_path / name), expected) < 0.6, name


def test_arrays_of_any_depth_read_alike_and_others_are_refused():
    for array in (PHOTO, PHOTO / 255, PHOTO.astype(np.uint16) * 257, PHOTO.astype(int)):
        assert distance(read_image(array), PHOTO) == 0
    for array in (PHOTO.transpose(2, 0, 1), PHOTO * 1.0):
        with pytest.raises(UsageError, match="An image array"):
            read_image(array)


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(UsageError, match=r"huge.png.*limit of 170,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.filterwarnings("error")
def test_large_images_within_the_limit_read_without_a_warning_from_many_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", PHOTO[..., 0].size - 1)
    paths = [tmp_path / "photo.png", tmp_path / "photo.tif"]
    for path in paths:
        Image.fromarray(PHOTO).save(path)
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert {distance(image, PHOTO) for image in pool.map(read_image, paths * 100)} == {0}
    assert warnings.filters == before
    with pytest.raises(Image.DecompressionBombWarning):
        Image.open(paths[0])


def test_real_images_in_awkward_forms_decode_as_opencv_decodes_them(real_data):
    root = real_data("image-forms")
    rows = list(csv.DictReader((root / "manifest.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == 60
    compared = 0
    for row in rows:
        image, size = read_image(root / row["path"]), (int(row["width"]), int(row["height"]))
        assert image.mode == "RGB"
        assert image.size == (size[::-1] if row["exif_orientation"] in list("5678") else size)
        content = np.fromfile(root / row["path"], np.uint8)
        with Image.open(root / row["path"]) as stored:
            differs = stored.has_transparency_data or stored.mode == "CMYK"  # OpenCV drops alpha and profiles
        differs |= row["format"] == "WEBP" and row["exif_orientation"] == "6"  # and does not turn WebP
        if not differs and (reference := cv2.imdecode(content, cv2.IMREAD_COLOR_RGB)) is not None:
            assert distance(image, reference) < 8, row["path"]
            compared += 1
    assert compared >= 40
    twins = {
        "derived/cmyk.jpg": "derived/reference.png",
        "pillow/hopper_orientation_6.webp": "pillow/hopper.png",
        "pillow/tiff_strip_cmyk_jpeg.tif": "pillow/pil_sample_cmyk.jpg",
    }
    for name, twin in twins.items():
        assert distance(read_image(root / name), read_image(root / twin)) < 8, name


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=80), st.randoms())
def test_the_held_out_split_is_stratified_and_ignores_order(labels, random):
    items = [(f"{label}/{number}", label) for number, label in enumerate(labels)]
    shuffled = random.sample(items, len(items))
    held, again = ({each[at] for at in hold_out(*map(list, zip(*each, strict=True)))} for each in (items, shuffled))
    assert held == again
    for label in set(labels):
        count = labels.count(label)
        assert sum(item[1] == label for item in held) == (0 if count == 1 else max(1, round(count / 5)))
    order = interleave([name for name, _ in items], labels)
    assert sorted(order) == list(range(len(items)))
    assert {labels[at] for at in order[: len(set(labels))]} == set(labels)
