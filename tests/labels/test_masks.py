import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as oracle

from foveal.labels import masks

shapes = array_shapes(min_dims=2, max_dims=2, max_side=24)
bitmaps = arrays(bool, shapes)
polygons = arrays(float, st.tuples(st.integers(3, 8), st.just(2)), elements=st.floats(-10, 50), fill=st.nothing())


def oracle_rle(mask):
    rle = oracle.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


@given(bitmaps)
def test_encoding_equals_pycocotools_and_decodes_back(mask):
    rle = masks.encode(mask)
    assert rle == oracle_rle(mask)
    assert masks.decode(rle).dtype == bool
    assert np.array_equal(masks.decode(rle), mask)
    assert masks.area(rle) == mask.sum()
    assert masks.box_xywh(rle) == tuple(oracle.toBbox(rle))
    assert np.array_equal(masks.pixels(rle), np.flatnonzero(mask.ravel(order="F")))


def test_long_runs_and_negative_differences_decode():
    mask = np.zeros((1500, 1200), bool)
    mask[3:1400, 700] = mask[9, 701] = mask[:, 1000:1100] = True
    assert np.array_equal(masks.decode(oracle_rle(mask)), mask)


@given(st.lists(polygons, min_size=1, max_size=3))
def test_polygons_fill_as_pycocotools_fills_them(parts):
    expected = oracle.merge(oracle.frPyObjects([part.ravel().tolist() for part in parts], 30, 40))
    assert masks.from_polygons(parts, (40, 30))["counts"] == expected["counts"].decode()


@given(bitmaps, st.integers(-30, 30), st.integers(-30, 30))
def test_a_patch_is_placed_and_cut(patch, left, top):
    canvas = np.zeros((100, 100), bool)
    canvas[30 + top :, 30 + left :][: patch.shape[0], : patch.shape[1]] = patch
    assert masks.from_patch(patch, left, top, (20, 15)) == oracle_rle(canvas[30:45, 30:50])


@given(arrays(np.int32, shapes, elements=st.integers(0, 4)))
def test_an_id_map_splits_and_paints_back(ids):
    regions = masks.from_ids(ids)
    assert regions == {value: oracle_rle(ids == value) for value in np.unique(ids)}
    assert np.array_equal(masks.paint(list(regions.values()), list(regions), ids.shape[::-1], -1), ids)


@pytest.mark.parametrize("lengths", [[], [3, 2], [7, -1], [5, 5]])
def test_runs_that_do_not_cover_the_image_are_refused(lengths):
    with pytest.raises(ValueError, match="3×2"):
        masks.from_runs(lengths, (3, 2))


@pytest.mark.parametrize("counts", ["", "1 2", "1a"])
def test_damaged_counts_are_refused(counts):
    with pytest.raises(ValueError, match="damaged"):
        masks.decode({"size": [2, 3], "counts": counts})
