import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from foveal.clouds import geometry, icp
from foveal.tasks.register import consensus

seeds = st.integers(0, 10**6)


def random_transform(generator):
    return geometry.compose(geometry.random_rotation(generator), generator.normal(0, 5, 3))


@given(seeds, st.booleans())
def test_the_fit_is_scipys_and_never_a_mirror_image(seed, is_flat):
    generator = np.random.default_rng(seed)
    source, weights = generator.normal(size=(9, 3)) * (1, 1, not is_flat), generator.random(9)
    target = geometry.moved(source, random_transform(generator)) + generator.normal(0, 0.1, (9, 3))
    own, other = (each - np.average(each, axis=0, weights=weights) for each in (source, target))
    expected = Rotation.align_vectors(other, own, weights)[0].as_matrix()
    assert geometry.fit_rigid(source, target, weights)[:3, :3] == pytest.approx(expected, abs=1e-6)


@given(seeds)
def test_voxel_means_are_those_of_brute_force(seed):
    points, cells = np.random.default_rng(seed).normal(0, 2, (60, 3)), {}
    for point in points:
        cells.setdefault(tuple(point // 1.5), []).append(point)
    expected = sorted(np.mean(members, axis=0).tolist() for members in cells.values())
    assert np.allclose(sorted(geometry.voxel_means(points, 1.5).tolist()), expected)


def test_a_dense_square_gets_the_cell_that_its_area_implies():
    points = np.random.default_rng(0).random((100_000, 3)) * (10, 10, 0)
    assert geometry.cell_for(points, 2500, geometry.spacing(points)) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize("estimator", [consensus.by_consistency, consensus.by_ransac])
def test_a_pose_is_found_from_matches_of_which_4_percent_are_right(estimator):
    generator = np.random.default_rng(1)
    truth, (source, target) = random_transform(generator), generator.uniform(-30, 30, (2, 1000, 3))
    normals, other_normals = (np.array([geometry.random_rotation(generator)[0] for _ in source]) for _ in range(2))
    target[::25] = geometry.moved(source[::25], truth) + generator.normal(0, 0.3, (40, 3))
    other_normals[::25] = normals[::25] @ truth[:3, :3].T
    matches = consensus.Matches(source, target, normals, other_normals)
    assert consensus.polished(matches, estimator(matches, 2.0), 2.0, 5)[0] == pytest.approx(truth, abs=0.2)


def test_icp_closes_a_small_gap_and_only_a_corner_holds_the_pose():
    generator = np.random.default_rng(0)
    normals = np.eye(3).repeat(600, axis=0)
    points = generator.uniform(0, 20, (1800, 3)) * (1 - normals)
    surface = icp.Surface(geometry.tree_of(points), normals)
    off = geometry.compose(Rotation.from_rotvec([0.02, -0.01, 0.02]).as_matrix(), np.array([0.5, -0.4, 0.3]))
    assert icp.refine(surface, surface, off, [2, 1, 1, 1]) == pytest.approx(np.eye(4), abs=0.01)
    assert min(icp.stability(surface, surface, np.eye(4), 1)) > 0.03
    edge = icp.Surface(geometry.tree_of(points[:1200]), normals[:1200])
    assert icp.stability(edge, edge, np.eye(4), 1) == pytest.approx((0, 0), abs=1e-9)
    noisy = [icp.Surface(edge.tree, generator.normal(edge.normals, 0.1)) for _ in range(2)]
    assert icp.stability(*noisy, np.eye(4), 1) == pytest.approx((0.1**2, 0), abs=0.002)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(1, 1, 1), (1, 0.5, 0), (1, 0, 0), (0, 0, 0), (50, 2, 1e-3)]))
def test_normals_and_spreads_are_those_of_an_eigendecomposition(seed, sides):
    generator = np.random.default_rng(seed)
    points = generator.normal(size=(60, 3)) * sides @ geometry.random_rotation(generator)
    around = geometry.neighbours(geometry.tree_of(points), points, 10, np.inf)
    normals, spreads = geometry.surfaces(points, around)
    covariances = np.array([np.cov(points[each].T, bias=True) for each in around.indices])
    variances = np.linalg.eigvalsh(covariances)
    np.testing.assert_allclose(spreads**2, variances, atol=1e-6 * max(sides) ** 2 + 1e-12)
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1)
    along = np.einsum("ni,nij,nj->n", normals, covariances, normals)
    np.testing.assert_allclose(along, variances[:, 0], atol=1e-6 * max(sides) ** 2 + 1e-12)


@given(seeds, st.sampled_from([(0, 0, 3), (0, 0, -3), (0, 0, 9), (21, 0, 0)]))
def test_only_what_hovers_over_the_other_surface_clashes_with_it(seed, shift):
    """Both scans have a floor, and one has a quarter as much again: as a shelf, a ceiling, or more floor."""
    floor = np.dstack([*np.mgrid[:20, :20], np.zeros((20, 20))]).reshape(-1, 3)
    more, pose = np.concatenate([floor, floor[:100] + shift]), random_transform(np.random.default_rng(seed))
    source = icp.Surface(geometry.tree_of(more), np.tile([0.0, 0, 1], (500, 1)))
    target = icp.Surface(geometry.tree_of(geometry.moved(floor, pose)), np.tile(pose[:3, 2], (400, 1)))
    assert icp.clash(source, target, pose, 1.5) == (100 / 800 if abs(shift[2]) == 3 else 0, 0)
