import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from foveal.clouds import geometry, shapes
from foveal.clouds.grid import NearbyPoints
from foveal.clouds.viewpoint import facing, viewpoint

seeds = st.integers(0, 2**32 - 1)
FLOOR = np.dstack([*np.mgrid[:30, :30], np.zeros((30, 30))]).reshape(-1, 3) + 0.5
UP = np.tile([0.0, 0, 1], (900, 1))


def shape(points, normals, seen_from):
    spreads = np.tile([0, 1.1, 1.1], (len(points), 1))
    columns = points, normals, np.sign(facing(points, normals, seen_from)), spreads, 0 * points + seen_from
    return shapes.Shape(*(each.astype(np.float32) for each in columns))


@given(seeds)
@settings(max_examples=15)
def test_the_grid_nearly_always_finds_a_point_almost_as_near_as_the_nearest(seed):
    generator = np.random.default_rng(seed)
    points = geometry.voxel_means(generator.normal(0, 300, 3) + FLOOR @ geometry.random_rotation(generator), 1.0)
    queries = points + generator.uniform(-0.5, 0.5, points.shape)
    found = points[NearbyPoints(points.T.astype(np.float32), 1.0)[queries.T.astype(np.float32)]]
    nearest = geometry.tree_of(points).query(queries)[0]
    assert np.mean(np.linalg.norm(found - queries, axis=1) < nearest + 1.2) > 0.85


def test_rough_icp_settles_many_poses_on_a_corner():
    generator = np.random.default_rng(0)
    points, normals = (np.vstack([np.roll(each, at, axis=1) for at in range(3)]) for each in (FLOOR, UP))
    corner = shape(points, normals, np.full(3, 30.0))
    rotations = Rotation.from_rotvec(generator.normal(0, 0.02, (20, 3))).as_matrix()
    off = geometry.compose(rotations, generator.normal(0, 0.5, (20, 3)))
    settled = shapes.settled(corner, np.arange(0, 2700, 7), corner, off, (2.5, 1.5, 1.5, 1.5))
    assert max(geometry.distance_between(each, np.eye(4), points) for each in settled) < 0.1


@pytest.mark.parametrize(
    ("height", "counted"),
    [(0, {"lying", "facing"}), (2, {"in_front", "before_flat"}), (-2, set()), (12, {"seen_through"})],
)
def test_a_patch_lies_on_a_floor_hovers_before_it_or_is_in_its_free_space(height, counted):
    floor = shape(FLOOR, UP, np.array([15, 15, 200.0]))
    patch = shape(FLOOR[FLOOR[:, :2].max(axis=1) < 10], UP[:100], np.array([5, 5, 200.0]))
    pose = geometry.compose(np.eye(3), np.array([10.0, 10, height]))
    contact, _ = shapes.contact(patch, floor, pose[None], 100)
    for name, count in contact._asdict().items():
        assert count[0] == pytest.approx(100 * (name in counted), abs=15), name


@given(seeds)
@settings(max_examples=10)
def test_the_viewpoint_of_a_corner_is_inside_it_however_it_is_turned(seed):
    generator = np.random.default_rng(seed)
    points, normals = (np.vstack([np.roll(each, at, axis=1) for at in range(3)]) for each in (FLOOR, UP))
    rotation, signs = geometry.random_rotation(generator), generator.choice([-1, 1], (2700, 1))
    found = viewpoint(*((each @ rotation.T).astype(np.float32) for each in (points, signs * normals)))
    assert (found @ rotation).min() > 1
