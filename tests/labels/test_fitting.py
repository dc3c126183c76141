import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from foveal.labels import polygons
from foveal.labels.fitting import fit_polygon

SIDE = 72
ANYWHERE, NONE = np.array([[0, 0], [SIDE, SIDE]]), np.zeros((0, 2))
SHAPES = {
    "turned square": [(30, 8), (64, 28), (44, 62), (10, 42)],
    "triangle": [(8, 60), (36, 9), (65, 55)],
    "ell": [(10, 10), (35, 10), (35, 38), (62, 38), (62, 62), (10, 62)],
}


def gain_of(*shapes, blur=1.5):
    """As a network gives it: with its corners rounded off."""
    x, y = np.meshgrid(*[(np.arange(4 * SIDE) + 0.5) / 4] * 2)
    inside = cv2.resize(
        shapely.contains_xy(shapely.union_all(shapes), x, y).astype(np.float32),
        (SIDE, SIDE),
        None,
        0,
        0,
        cv2.INTER_AREA,
    )
    return np.tanh(6 * (cv2.GaussianBlur(inside, (0, 0), blur) - 0.5))


def iou(points, truth):
    own = shapely.Polygon(points)
    return own.intersection(truth).area / own.union(truth).area


@pytest.mark.parametrize("name", SHAPES)
def test_a_blurred_polygon_comes_back_with_one_vertex_on_each_corner(name):
    corners = np.array(SHAPES[name])
    points, _ = fit_polygon(gain_of(shapely.Polygon(corners)), 0.005, NONE, ANYWHERE)
    assert len(points) == len(corners)
    assert np.linalg.norm(points[:, None] - corners, axis=2).min(axis=0).max() < 1.5


def test_cheaper_vertices_buy_a_closer_fit():
    disc = shapely.Point(36, 36).buffer(27, 64)
    fits = [fit_polygon(gain_of(disc), cost, NONE, ANYWHERE)[0] for cost in (0.02, 0.002, 0.0002)]
    assert len(fits[0]) < len(fits[1]) < len(fits[2])
    assert iou(fits[0], disc) < iou(fits[1], disc) < iou(fits[2], disc) > 0.98


@pytest.mark.parametrize("cost", [0.02, 0.002, 0.0002])
def test_thin_tips_are_not_turned_inside_out(cost):
    angles = np.arange(10) * np.pi / 5 + 0.2
    star = shapely.Polygon(36 + np.tile([30, 11], 5)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))
    points, _ = fit_polygon(gain_of(star, blur=0.8), cost, NONE, ANYWHERE)
    assert iou(points, star) > (0.9 if cost < 0.01 else 0.7)


def test_two_large_parts_are_bridged_and_a_speck_is_not():
    parts = [shapely.box(5, 20, 28, 50), shapely.box(42, 20, 67, 50)]
    points, _ = fit_polygon(gain_of(*parts, shapely.box(30, 62, 36, 68)), 0.002, NONE, ANYWHERE)
    assert iou(points, shapely.union_all(parts)) > 0.9
    assert points[:, 1].max() < 55


def test_an_empty_mask_has_no_polygon():
    assert fit_polygon(np.full((SIDE, SIDE), -1, np.float32), 0.002, NONE, ANYWHERE) is None


grid_points = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=3, max_size=12)


@given(grid_points)
def test_fixed_vertices_are_all_kept_where_they_are(fixed):
    fixed = np.unique(fixed, axis=0) * 11.0 + 2
    points, sources = fit_polygon(gain_of(shapely.Polygon(SHAPES["ell"])), 0.002, fixed, ANYWHERE)
    assert sorted(sources[sources >= 0]) == list(range(len(fixed)))
    assert (points[sources >= 0] == fixed[sources[sources >= 0]]).all()


@given(grid_points)
def test_untangling_gives_a_valid_polygon_or_says_that_there_is_none(ring):
    ring = np.array(ring, float)
    order = polygons.untangled(ring, np.zeros(len(ring), bool))
    assert order is None or shapely.Polygon(ring[order]).is_valid


@given(st.integers(0, 10**6), st.integers(3, 30))
def test_untangling_keeps_every_vertex_of_a_scribble(seed, count):
    ring = np.random.default_rng(seed).random((count, 2))
    order = polygons.untangled(ring, np.ones(count, bool))
    assert sorted(order) == list(range(count))
    assert shapely.Polygon(ring[order]).is_valid
