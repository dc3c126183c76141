import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from foveal.clouds import geometry
from foveal.clouds.pose_graph import Constraint, information_of, optimised

seeds = st.integers(0, 2**32 - 1)


def nudge(generator, size):
    rotation = Rotation.from_rotvec(generator.normal(0, size / 20, 3)).as_matrix()
    return geometry.compose(rotation, generator.normal(0, size, 3))


def blob(generator):
    normals = Rotation.random(60, generator).apply([1, 0, 0])
    return information_of(generator.normal(0, 20, (60, 3)), normals, normals)


@given(seeds)
@settings(max_examples=15)
def test_a_ring_that_has_drifted_closes_and_sheds_a_wrong_edge(seed):
    generator = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    places = 80 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    truth = geometry.compose(Rotation.random(12, generator).as_matrix(), places)
    pairs = [((at + step) % 12, at) for step in (1, 2) for at in range(12)]
    edges = [Constraint(s, t, np.linalg.inv(truth[t]) @ truth[s], blob(generator), 1) for s, t in pairs]
    wrong = Constraint(6, 0, geometry.compose(np.eye(3), np.array([30.0, 0, 0])), blob(generator), 1)
    drifted = [truth[0]]
    for edge in edges[:11]:
        drifted.append(drifted[-1] @ edge.transform @ nudge(generator, 0.3))
    poses, lifts = optimised(np.array(drifted), [*edges, wrong], [20, 20, 10, 5, 2, 1, 1])
    np.testing.assert_allclose(poses, truth, atol=1e-3)
    assert lifts[:-1].max() < 1e-3 < 20 < lifts[-1]


@given(seeds)
@settings(max_examples=15)
def test_the_information_gives_the_mean_squared_lift_of_a_small_motion(seed):
    generator = np.random.default_rng(seed)
    points, normals = generator.normal(5, 20, (200, 3)), Rotation.random(200, generator).apply([1, 0, 0])
    motion = generator.normal(0, 1e-4, 6) * [1, 1, 1, 20, 20, 20]
    ways = Rotation.from_rotvec(motion[:3]).apply(points) + motion[3:] - points
    expected = np.mean(geometry.dots(ways, normals) ** 2) + 0.01 * np.square(ways).sum(axis=1).mean()
    signs = generator.choice([-1, 1], (200, 1))
    assert motion @ information_of(points, normals, signs * normals) @ motion == pytest.approx(expected, rel=0.01)


def test_a_floor_yields_along_itself_to_a_firm_edge_but_not_across():
    generator = np.random.default_rng(0)
    up = np.tile([0.0, 0, 1], (4000, 1))
    floor = information_of(generator.normal(0, 20, (4000, 3)) * (1, 1, 0), *generator.normal(up, 0.1, (2, 4000, 3)))
    axes = np.eye(3).repeat(100, axis=0)
    corner = information_of(np.tile(generator.normal(0, 20, (100, 3)), (3, 1)), axes, axes)
    moved = geometry.compose(np.eye(3), np.array([0.3, 0, 0.3]))
    edges = [Constraint(1, 0, moved, floor, 1), Constraint(1, 0, np.eye(4), corner, 1)]
    x, _, z = optimised(np.array([np.eye(4)] * 2), edges, [100] * 3)[0][1, :3, 3]
    assert abs(x) < 0.015 and z == pytest.approx(0.3 * 1 / (1 + 1 / 3), abs=0.015)
