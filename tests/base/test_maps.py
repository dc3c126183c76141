import importlib.util

import numpy as np
import pytest
from PIL import Image

from foveal.base.errors import UsageError
from foveal.base.maps import WGS84, place_of

rasterio = pytest.importorskip("rasterio")

# Half-metre pixels from the point where UTM's zone 33 has its central meridian, 15° east, on the equator.
TRANSFORM = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 0)


def write_map(path, crs="EPSG:32633", **options):
    options = {"driver": "GTiff", "count": 5, "dtype": "uint16", **options}
    with rasterio.open(path, "w", width=8, height=6, crs=crs, transform=TRANSFORM, **options):
        return path


@pytest.mark.parametrize("options", [{}, {"BIGTIFF": "YES"}, {"ENDIANNESS": "BIG"}, {"driver": "PNG", "count": 3}])
def test_pixels_go_to_the_map_and_back(tmp_path, options):
    place = place_of(write_map(tmp_path / "map", **options))
    pixels = np.array([[0.0, 0.0], [8, 6]])
    assert place.crs == "urn:ogc:def:crs:EPSG::32633"
    assert place.to_map(pixels).tolist() == [[500_000, 0], [500_004, -3]]
    assert place.to_map(pixels, WGS84)[0] == pytest.approx([15, 0])
    assert place.to_pixels(place.to_map(pixels, WGS84), "EPSG:4326") == pytest.approx(pixels, abs=1e-6)


def test_a_system_without_a_code_is_kept(tmp_path):
    place = place_of(write_map(tmp_path / "map.tif", "+proj=tmerc +lon_0=7.25 +x_0=500000 +datum=WGS84"))
    assert place.to_map(np.zeros((1, 2)), WGS84)[0] == pytest.approx([7.25, 0])


def test_only_maps_need_rasterio(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for name in ("plain.tif", "plain.png"):
        Image.new("L", (4, 4)).save(tmp_path / name)
        assert place_of(tmp_path / name) is None
    with pytest.raises(UsageError, match=r"foveal\[maps\]"):
        place_of(write_map(tmp_path / "map.tif"))
