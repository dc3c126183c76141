"""A map read in windows gives what it gives whole, and rasterio finds its outputs where the source lies."""

import csv
import json

import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import foveal
from foveal.base.contrast import PHOTOS
from foveal.datasets.generated import draw_scene
from foveal.predict import windows
from foveal.predict.features import regions_in

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "lr": 0.01, "val_every": 999}
GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_600_000)}


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    trained = {}

    def model(task, **settings):
        key = task, *settings
        if key not in trained:
            out = tmp_path_factory.mktemp("run")
            trained[key] = foveal.train(
                task, shapes, out=out, steps=40, size=128, crop_size=64, batch_size=4, **TINY, **settings
            ).folder
        return foveal.load(trained[key])

    return model


@pytest.fixture(scope="module")
def pixels():
    generator = np.random.default_rng(0)
    scenes = [
        [np.asarray(draw_scene(generator, 128, ["circle", "star"], (0.2, 0.3))[0]) for _ in range(6)] for _ in range(9)
    ]
    return np.vstack([np.hstack(row) for row in scenes])[:1100, :660]


def write_map(path, pixels, **options):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **GRID | options) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize(("settings", "scale"), [({}, 1.2), ({}, 0.7), ({"thin": True}, 1)])
def test_windows_give_the_mask_of_the_whole_image_at_its_place(runs, pixels, tmp_path, monkeypatch, settings, scale):
    model, source = runs("segment", **settings), write_map(tmp_path / "map.tif", pixels)
    model.scale, model.probabilities = scale, True
    (whole,) = model.predict(pixels)
    monkeypatch.setattr(windows, "_MOST_BYTES", 0)
    model.write_predictions(source, out := tmp_path / "out", draw=True, probabilities=True)

    with rasterio.open(out / "masks/map.tif") as file, rasterio.open(out / "probabilities/map.tif") as chances:
        assert (file.crs, file.transform) == (chances.crs, chances.transform) == tuple(GRID.values())
        mask = file.read(1)
        assert np.abs(chances.read() - whole.probabilities).max() < 0.02  # Pillow rounds the box of a resize
    assert len(np.unique(mask)) > 1
    assert (mask != whole.mask).mean() < 2e-3
    assert [int(row["pixels"]) for row in table(out / "areas.csv")] == np.bincount(mask.ravel(), None, 5).tolist()
    assert table(out / "masks.csv")[0]["mask"] == "masks/map.tif"
    assert Image.open(out / "overlays/map.jpg").size == (660, 1100)

    collection = json.loads((out / "map.geojson").read_text())
    assert rasterio.CRS.from_user_input(collection["crs"]["properties"]["name"]) == GRID["crs"]
    burnt = [(each["geometry"], model.classes.index(each["properties"]["label"])) for each in collection["features"]]
    assert np.array_equal(rasterio.features.rasterize(burnt, mask.shape, transform=GRID["transform"]), mask)
    assert not list(out.glob(".*.partial"))


def test_what_a_map_has_no_data_for_gets_no_class(runs, pixels, tmp_path):
    alpha = np.full((200, 300, 1), 255, np.uint8)
    alpha[:, :100] = 0
    write_map(tmp_path / "ortho.tif", np.dstack([pixels[:200, :300], alpha]))
    Image.fromarray(pixels[:128, :128]).save(tmp_path / "photo.png")
    runs("segment").write_predictions([tmp_path / "ortho.tif", tmp_path / "photo.png"], out := tmp_path / "out")
    with rasterio.open(out / "masks/ortho.tif") as file:
        assert np.array_equal(file.read_masks(1), alpha[..., 0])
        assert np.array_equal(file.read(1)[:, 100:], np.asarray(Image.open(out / "masks/ortho.png"))[:, 100:])
    assert sum(int(row["pixels"]) for row in table(out / "areas.csv")) == 200 * 200 + 128 * 128
    assert [path.name for path in out.glob("*.geojson")] == ["ortho.geojson"]


def test_a_masked_collar_has_no_class_and_a_local_grid_keeps_its_coordinates(runs, pixels, tmp_path):
    source = write_map(tmp_path / "site.tif", pixels[:128, :128], crs='LOCAL_CS["site",UNIT["metre",1]]')
    with rasterio.open(source, "r+") as file:
        file.write_mask(np.tril(np.ones((128, 128), bool)))
    runs("segment").write_predictions(source, out := tmp_path / "out")
    assert sum(int(row["pixels"]) for row in table(out / "areas.csv")) == 128 * 129 // 2
    first = json.loads((out / "site.geojson").read_text())["features"][0]
    assert shapely.box(500_000, 4_599_936, 500_064, 4_600_000).covers(shapely.geometry.shape(first["geometry"]))


def test_a_photos_probabilities_sum_to_one_and_agree_with_its_mask(runs, pixels, tmp_path):
    Image.fromarray(pixels[:600, :130]).save(tmp_path / "a.png")
    runs("segment").write_predictions(tmp_path / "a.png", out := tmp_path / "out", probabilities=True)
    chances, mask = tifffile.imread(out / "probabilities/a.tif"), np.asarray(Image.open(out / "masks/a.png"))
    assert np.abs(chances.sum(0) - 1).max() < 0.001
    assert (chances.max(0) - np.take_along_axis(chances, mask[None], 0)).max() < 0.001


@pytest.mark.parametrize("task", ["detect", "instances"])
def test_objects_in_a_map_are_features_at_their_place(runs, pixels, tmp_path, monkeypatch, task):
    model, source = runs(task), write_map(tmp_path / "map.tif", pixels[:704, :192])
    model.scale, model.min_score = 1, 0.05
    (whole,) = model.predict(source)
    monkeypatch.setattr(windows, "_MOST_BYTES", 0)
    model.write_predictions(source, out := tmp_path / "out")
    features = json.loads((out / "map.geojson").read_text())["features"]
    assert len(features) == len(whole.objects) > 0
    for feature, found in zip(features, whole.objects, strict=True):
        x, y, width, height = found.box_xywh
        corners = np.array([x, y + height, x + width, y]) * (0.5, -0.5, 0.5, -0.5) + (500_000, 4_600_000) * 2
        assert shapely.geometry.shape(feature["geometry"]).bounds == pytest.approx(corners, abs=0.01)
        assert feature["properties"] == {"label": found.label, "score": found.score}


@pytest.mark.parametrize("kind", ["rgb", "palette", "deep", "infrared"])
def test_a_window_is_the_same_part_of_the_whole_picture(pixels, tmp_path, kind):
    from foveal.base.images import read_image

    part = pixels[:200, :300]
    values = {"palette": part[..., :1], "deep": part.astype(np.uint16) * 257, "infrared": part[..., [0, 1, 2, 0]] // 2}
    path = write_map(tmp_path / "map.tif", values.get(kind, part))
    if kind == "palette":
        with rasterio.open(path, "r+") as file:
            file.write_colormap(1, {at: (at, 255 - at, 7) for at in range(256)})
    for size, box in (((64, 32), (100.3, 50.5, 290, 120)), ((300, 200), None), ((96, 96), (270, 170, 300, 200))):
        arguments = size, Image.Resampling.BILINEAR, box
        found, wanted = windows.Windows(path, PHOTOS).resize(*arguments), read_image(path).resize(*arguments)
        assert np.abs(np.asarray(found, int) - wanted).max() <= 1


@given(st.integers(0, 1000), st.integers(1, 12))
def test_regions_are_whole_wherever_the_strips_are_cut(seed, rows):
    mask = np.random.default_rng(seed).choice(np.uint8([0, 1, 1, 2]), (12, 9))
    regions = list(regions_in((mask[top : top + rows] for top in range(0, 12, rows)), [1, 2]))
    for number in (1, 2):
        wanted = np.bincount(ndimage.label(mask == number)[0].ravel())[1:]
        assert sorted(polygon.area for polygon, own in regions if own == number) == sorted(wanted)
    assert all(polygon.is_valid for polygon, _ in regions)


def test_a_map_whose_place_is_corrected_in_a_file_beside_it_is_predicted_again(runs, pixels, tmp_path):
    Image.fromarray(pixels[:128, :128]).save(source := tmp_path / "a.png")
    for east in (500_000, 600_000):
        place = f"<SRS>EPSG:32633</SRS><GeoTransform>{east}, 0.5, 0, 4600000, 0, -0.5</GeoTransform>"
        (tmp_path / "a.png.aux.xml").write_text(f"<PAMDataset>{place}</PAMDataset>")
        runs("segment").write_predictions(source, tmp_path / "out")
        with rasterio.open(tmp_path / "out/masks/a.tif") as file:
            assert file.transform.c == east
