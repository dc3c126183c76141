"""Files that are more than photos are read to their numbers, and a contrast makes bytes of those."""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal import UsageError
from foveal.base.contrast import FORMAT_1, Band, Contrast
from foveal.base.images import opened, pages_of, read_image, read_samples, upright_size
from foveal.base.samples import Samples

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
NUMBERS = np.random.default_rng(0).integers(0, 1024, (40, 48, 6))


def numbers_in(path):
    with opened(path) as stored:
        size, values = upright_size(stored), read_samples(stored).values
    assert size == values.shape[1::-1]
    return values


def write_with_gdal(path, values, **options):
    height, width, count = values.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype, **options) as file:
        file.write(values.transpose(2, 0, 1))


def write_dicom(path, stored, kind="MONOCHROME2", bits=12, **elements):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.CTImageStorage
    data.set_pixel_data(stored, kind, bits)
    for name, value in elements.items():
        setattr(data, name, value)
    data.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint32", "float32", "float64"])
@pytest.mark.parametrize("bands", [1, 2, 3, 6])
@pytest.mark.parametrize("options", [{}, {"compress": "lzw", "interleave": "band", "tiled": True}])
def test_what_gdal_writes_is_read_exactly(tmp_path, dtype, bands, options):
    values = (NUMBERS[..., :bands] - 500 * (dtype[0] != "u")).astype(dtype)
    write_with_gdal(tmp_path / "a.tif", values, **options)
    assert np.array_equal(numbers_in(tmp_path / "a.tif"), values)


def test_bands_are_found_however_a_program_laid_them_out(tmp_path):
    values = NUMBERS.astype(np.uint16)
    first = values.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "last.tif", values, photometric="minisblack")
    tifffile.imwrite(tmp_path / "pages.tif", first, photometric="minisblack")
    tifffile.imwrite(tmp_path / "imagej.tif", first, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "big.ome.tif", first, metadata={"axes": "CYX"}, bigtiff=True, byteorder=">")
    for plane in first:
        tifffile.imwrite(tmp_path / "appended.tif", plane, append=True)
    for path in tmp_path.iterdir():
        assert np.array_equal(numbers_in(path), values), path.name
    cv2.imwrite(str(tmp_path / "deep.png"), values[..., 2::-1])
    assert np.array_equal(numbers_in(tmp_path / "deep.png"), values[..., :3])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_shallow_one(tmp_path, orientation):
    values, tag = (NUMBERS[..., :3] // 4).astype(np.uint8), [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "photo.tif", values, extratags=tag)
    tifffile.imwrite(tmp_path / "deep.tif", values.astype(np.int16), photometric="rgb", extratags=tag)
    assert np.array_equal(numbers_in(tmp_path / "deep.tif"), read_image(tmp_path / "photo.tif"))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"truncate": True}])
def test_each_slice_of_a_hyperstack_is_a_page_with_its_channels_as_bands(tmp_path, options):
    stack = NUMBERS.transpose(2, 0, 1).reshape(3, 2, 40, 48).astype(np.uint16)
    tifffile.imwrite(tmp_path / "cells.tif", stack, imagej=True, metadata={"axes": "ZCYX"}, **options)
    pages = pages_of(tmp_path / "cells.tif")
    assert [page.name for page in pages] == ["cells[1].tif", "cells[2].tif", "cells[3].tif"]
    assert np.array_equal([numbers_in(page) for page in pages], stack.transpose(0, 2, 3, 1))
    with pytest.raises(UsageError, match="3 pages"):
        numbers_in(tmp_path / "cells[4].tif")


@pytest.mark.parametrize("bands", [1, 2, 6])
def test_a_volume_with_its_bands_last_is_read_slice_by_slice(tmp_path, bands):
    volume = np.stack([NUMBERS[..., :bands], NUMBERS[::-1, :, :bands]]).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", volume, photometric="minisblack", byteorder=">", compression="zlib")
    tifffile.imwrite(tmp_path / "b.tif", volume[0], photometric="minisblack", byteorder=">", compression="zlib")
    assert np.array_equal([numbers_in(page) for page in pages_of(tmp_path / "a.tif")], volume)
    assert np.array_equal(numbers_in(tmp_path / "b.tif"), volume[0])


def test_a_page_is_read_as_the_same_slice_in_a_file_of_its_own(tmp_path):
    stack = (NUMBERS.T[:2] // 4).astype(np.uint8)
    tifffile.imwrite(tmp_path / "stack.tif", stack, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "slice.tif", stack[1], photometric="miniswhite")
    assert np.array_equal(read_image(tmp_path / "stack[2].tif"), read_image(tmp_path / "slice.tif"))


def test_dicom_is_read_in_its_own_units_and_never_as_a_negative(tmp_path):
    stored = NUMBERS[..., 0].astype(np.uint16)
    write_dicom(tmp_path / "ct.dcm", stored, RescaleSlope=2, RescaleIntercept=-1024)
    write_dicom(tmp_path / "film.dcm", 4095 - stored, "MONOCHROME1")
    write_dicom(tmp_path / "frames.dcm", np.stack([stored, stored // 2]).astype(np.int16))
    write_dicom(tmp_path / "colour.dcm", (NUMBERS[..., :3] // 4).astype(np.uint8), "RGB", 8)
    assert np.array_equal(numbers_in(tmp_path / "ct.dcm")[..., 0], 2.0 * stored - 1024)
    assert np.array_equal(numbers_in(tmp_path / "film.dcm")[..., 0], stored)
    assert np.array_equal(numbers_in(pages_of(tmp_path / "frames.dcm")[1])[..., 0], stored // 2)
    assert np.array_equal(read_image(tmp_path / "colour.dcm"), NUMBERS[..., :3] // 4)


def test_heic_is_upright_and_pillow_is_left_as_it_was():
    photo = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3)), np.ones((16, 16, 1)))
    path = Path(__file__).with_name("turned.heic")
    with opened(path) as stored:
        assert upright_size(stored) == (48, 32)
    assert np.abs(np.asarray(read_image(path)) - photo).mean() < 3
    assert ".heic" not in Image.registered_extensions()


def test_a_missing_reader_gives_its_install_line(tmp_path, monkeypatch):
    write_dicom(tmp_path / "ct.dcm", NUMBERS[..., 0].astype(np.uint16))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UsageError, match=r"ct.dcm.*pip install 'foveal\[dicom\]'"):
        read_image(tmp_path / "ct.dcm")


@pytest.mark.parametrize("name", ["a.tif", "a.dcm", "a.heic"])
def test_a_file_that_is_cut_short_is_named_wherever_the_cut_is(tmp_path, name):
    write_with_gdal(tmp_path / "a.tif", NUMBERS.astype(np.int16), compress="deflate")
    write_dicom(tmp_path / "a.dcm", NUMBERS[..., 0].astype(np.uint16))
    (tmp_path / "a.heic").write_bytes(Path(__file__).with_name("turned.heic").read_bytes())
    content = (tmp_path / name).read_bytes()
    for length in (*range(1, 700, 13), len(content) // 2):
        (tmp_path / name).write_bytes(content[: min(length, len(content) // 2)])
        with pytest.raises(UsageError, match=name):
            numbers_in(tmp_path / name)


def test_a_fourth_band_is_transparency_only_where_it_looks_like_it(tmp_path):
    colours = (NUMBERS[..., :3] // 4).astype(np.uint8)
    cut_out = np.where(NUMBERS[..., 3:4] > 300, 255, 0).astype(np.uint8)
    write_with_gdal(tmp_path / "infrared.tif", np.dstack([colours, colours[..., 0] // 2]))
    write_with_gdal(tmp_path / "cut.tif", np.dstack([colours, cut_out]))
    assert np.array_equal(read_image(tmp_path / "infrared.tif"), colours)
    assert np.array_equal(read_image(tmp_path / "cut.tif"), np.where(cut_out, colours, 255))


def test_one_pixel_does_not_change_how_the_others_are_read(tmp_path):
    grey = (NUMBERS[..., 0] // 4 / 255).astype(np.float32)
    grey[0, 0] = 1.02
    Image.fromarray(grey).save(tmp_path / "a.tif")
    for source in (tmp_path / "a.tif", grey, Image.fromarray(grey)):
        assert np.array_equal(np.asarray(read_image(source))[1:, :, 0], NUMBERS[1:, :, 0] // 4)
    assert np.asarray(read_image(tmp_path / "a.tif", None, FORMAT_1)).max() == 1  # which is what such a model was given


@pytest.mark.parametrize("values", [NUMBERS[..., :1] / 4, NUMBERS[..., :1] / -50, NUMBERS.astype(np.uint16)])
def test_a_model_of_photos_refuses_what_it_would_have_to_guess_at(tmp_path, values):
    write_with_gdal(tmp_path / "a.tif", values)
    with pytest.raises(UsageError, match=r"a.tif.*train on such images"):
        read_image(tmp_path / "a.tif")


@given(st.floats(1e-6, 1e6), st.floats(-50, 50), st.sampled_from([np.nan, np.inf, -3e38, 1e30]))
def test_a_fitted_range_ignores_units_hot_pixels_and_marks_for_no_data(unit, offset, mark):
    plain = np.random.default_rng(0).normal(0, 1, (100, 100, 1))
    spoilt = (plain + offset) * unit
    spoilt[:10] = mark
    spoilt[50, 50] += 500 * unit
    pictures = [Contrast.fit([each], 1, [1]).applied(each) for each in map(Samples, (plain[10:], spoilt))]
    assert np.abs(pictures[0][50:] - pictures[1][60:].astype(int)).max() <= 4
    assert pictures[1][60:].std() > 30


@given(st.integers(1, 40))
def test_every_band_changes_some_channel(count):
    contrast = Contrast(tuple(Band(number + 1, 0, 1) for number in range(count)), count, "float64")
    pixels = contrast.applied(Samples(np.eye(count)[None]))[0]
    assert pixels.shape[1] % 3 == 0
    assert pixels.max(1).min() >= 255 // 3


def test_an_earlier_models_window_is_kept_for_the_same_kind_of_image():
    scan = [Samples(NUMBERS[..., :1] * 3.0 - 1024)]
    whole, soft_tissue = Contrast.fit(scan, 1, [1]), Contrast.fit(scan, 1, [1], (-150, 250))
    assert soft_tissue.resembles(whole)
    assert not Contrast.fit([Samples(NUMBERS[..., :1] / 4)], 1, [1]).resembles(whole)


def write_classes(root, write, suffix="tif"):
    generator = np.random.default_rng(0)
    for split, level in (("train", 0), ("val", 3000)):
        for name in ("a", "b"):
            (root / split / name).mkdir(parents=True)
            for number in range(4):
                write(root / split / name / f"{number}.{suffix}", generator.integers(200, 1200, (24, 24, 5)) + level)
    return root


def test_the_check_fits_each_band_on_the_train_split_alone(tmp_path):
    write_classes(tmp_path, lambda path, values: write_with_gdal(path, (values * np.arange(1, 6)).astype(np.int16)))
    bands = foveal.check("classify", tmp_path).facts["bands"]
    for number, band in enumerate(bands, start=1):
        assert (band["low"], band["high"]) == pytest.approx((150 * number, 1250 * number), abs=10 * number)
    assert len(bands) == 5
    picked = foveal.check("classify", tmp_path, bands=(4, 2), window=(0, 9000)).facts["bands"]
    assert picked == [{"number": number, "low": 0, "high": 9000} for number in (4, 2)]
    with pytest.raises(UsageError, match="have 5 bands"):
        foveal.check("classify", tmp_path, bands=(6,))


def test_near_infrared_that_gdal_marks_as_transparency_is_a_band(tmp_path):
    write_classes(tmp_path, lambda path, values: write_with_gdal(path, (values[..., :4] % 200).astype(np.uint8)))
    findings = foveal.check("classify", tmp_path)
    assert findings.facts["bands"] == [{"number": number, "low": 0, "high": 255} for number in (1, 2, 3, 4)]
    assert findings.facts["unreadable"] == []


def test_a_held_out_image_has_no_say_in_the_range(tmp_path):
    from foveal.datasets import Need
    from foveal.datasets.check import check_labelled
    from foveal.datasets.reader import read_labelled

    generator = np.random.default_rng(0)
    for number in range(20):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", generator.normal(0, 1 + number, (24, 24)).astype(np.float32))
    checked = check_labelled(read_labelled(tmp_path, need=Need.CLASSES), Need.CLASSES)
    train = [Samples(numbers_in(image.files[0])) for image in checked.splits["train"]]
    assert checked.splits["val"]
    assert checked.contrast == Contrast.fit(train, 1, [1])


def test_images_that_mostly_decode_to_one_colour_are_refused(tmp_path):
    def write(path, values):
        Image.fromarray(values[..., 0].astype(np.uint8) * (path.stem == "0")).save(path)

    findings = foveal.check("classify", write_classes(tmp_path, write, "png"))
    assert "12 of 16 images decode to the one flat colour (0, 0, 0)" in findings.errors[0]


def test_files_of_a_kind_that_is_not_read_are_counted_and_named(tmp_path):
    write_classes(tmp_path / "some", lambda path, values: write_with_gdal(path, values.astype(np.int16)))
    (tmp_path / "some/train/a/brain.nii.gz").write_bytes(b"\x1f\x8b")
    assert any("1 NIfTI (brain.nii.gz)" in each for each in foveal.check("classify", tmp_path / "some").warnings)
    write_classes(tmp_path / "all", lambda path, _: path.write_bytes(b"ZISRAWFILE"), "czi")
    for task in ("classify", "segment"):
        with pytest.raises(UsageError, match="16 Zeiss CZI"):
            foveal.check(task, tmp_path / "all")
    with pytest.raises(UsageError, match="does not read Zeiss CZI"):
        read_image(tmp_path / "all/val/a/0.czi")


def test_stacks_pair_page_by_page_with_stacks_of_masks(tmp_path):
    generator = np.random.default_rng(0)
    masks = np.zeros((5, 32, 32), np.int64)
    for page, mask in enumerate(masks):
        mask[:page, :4] = 1
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", generator.integers(0, 999, masks.shape).astype(np.uint16))
    tifffile.imwrite(tmp_path / "masks/a_mask.tif", masks)
    splits = foveal.check("segment", tmp_path).facts["splits"].values()
    assert sum(split["images"] for split in splits) == 5
    assert sum([*split["per_class"].values()][1]["pixels"] for split in splits) == 40
    tifffile.imwrite(tmp_path / "masks/a_mask.tif", masks[:2], photometric="minisblack")
    with pytest.raises(UsageError, match=r"2 pages.*5"):
        foveal.check("segment", tmp_path)


def test_stacks_of_several_depths_with_one_label_are_refused_until_the_user_picks(tmp_path):
    def write(path, values):
        tifffile.imwrite(path, values.T[: 2 + 3 * (path.stem == "0")].astype(np.uint16), photometric="minisblack")

    with pytest.raises(UsageError, match=r"stacks of 2, 5 pages.*--split-pages"):
        foveal.check("classify", write_classes(tmp_path, write))
    assert foveal.check("classify", tmp_path, split_pages=True).facts["splits"]["train"]["images"] == 22
    shutil.rmtree(tmp_path / "val")
    sizes = foveal.check("classify", tmp_path, split_pages=True).facts["splits"]["val"]["per_class"]
    assert set(sizes.values()) <= {2, 5}  # a whole stack of each class


def test_the_ordinary_files_keep_their_contrast(real_data):
    root = real_data("ordinary-files")
    counts = {"heic": 0, "rgb-16-bit": 3, "float-decibels": 2, "bands-planar": 13, "nir-as-alpha": 4}
    for name, count in counts.items():
        findings = foveal.check("classify", root / name)
        assert (findings.errors, findings.facts["unreadable"], len(findings.facts["bands"])) == ([], [], count), name
        assert sum(split["images"] for split in findings.facts["splits"].values()) == 6
    assert read_image(root / "nir-as-alpha/water/0.tif").getpixel((0, 0)) == (20, 40, 70)
    splits = foveal.check("segment", root / "tiff-stack").facts["splits"].values()
    assert sum(split["images"] for split in splits) == 10
    assert sum([*split["per_class"].values()][1]["pixels"] for split in splits) == 320
