import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as oracle

from foveal.labels import polygons


def filled(parts, height, width):
    rles = oracle.frPyObjects([part.ravel().tolist() for part in parts], height, width)
    return oracle.decode(oracle.merge(rles)).astype(bool)


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.floats(0.02, 0.98))
@example(0, 5, 5, 1.0)
def test_a_traced_and_bridged_mask_fills_back_exactly(seed, height, width, density):
    mask = np.random.default_rng(seed).random((height, width)) < density
    mask[height // 2, width // 2] = True
    assert np.array_equal(filled([polygons.bridge(polygons.trace(mask))], height, width), mask)


def test_a_frame_is_two_rings_of_four_corners():
    mask = np.ones((5, 6), bool)
    mask[1:3, 2:4] = False
    outer, hole = polygons.trace(mask)
    assert outer.tolist() == [[0, 0], [6, 0], [6, 5], [0, 5]]
    assert hole.tolist() == [[2, 1], [4, 1], [4, 3], [2, 3]]


def test_an_ellipse_has_its_area_and_turns_clockwise():
    mask = filled([polygons.ellipse(np.array([50, 50]), 40, 10, np.pi / 4)], 100, 100)
    assert mask.sum() == pytest.approx(np.pi * 400, rel=0.02)
    assert mask[70, 70]
    assert not mask[30, 70]


def test_a_stroke_has_its_width():
    mask = filled(polygons.stroke(np.array([[5.0, 10], [25, 10], [25, 10]]), 4), 20, 40)
    assert np.flatnonzero(mask[:, 15]).tolist() == [8, 9, 10, 11]
