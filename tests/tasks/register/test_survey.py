"""What `foveal align` finds: on a ring of sweeps outdoors, on dense scans, and where nothing tells the pose."""

import numpy as np
import pytest
from places import box, furnished, turned
from scipy.spatial.transform import Rotation

import foveal
from foveal.clouds import geometry
from foveal.tasks.register.scenes import Scan
from foveal.tasks.register.survey_pairs import Pairs


def aligned(clouds, run, folder):
    for at, points in enumerate(clouds):
        np.save(folder / f"{at}.npy", points)
    return foveal.align([folder / f"{at}.npy" for at in range(len(clouds))], out=folder / "out", run=run)["poses"]


def error_of(poses, clouds, worlds, at):
    """The RMS distance from the truth, in the frame that the first cloud has."""
    into_first = geometry.fit_rigid(worlds[0], clouds[0], np.ones(len(worlds[0])))
    gaps = geometry.moved(clouds[at], np.array(poses[at]["transform"])) - geometry.moved(worlds[at], into_first)
    return np.sqrt(np.square(gaps).sum(axis=1).mean())


def laser_scan(generator, station, seed=4):
    """Rays from a tripod among sheds. Most hit the ground, and their density falls with range."""
    layout = np.random.default_rng(seed)
    middles = layout.uniform(-22, 22, (60, 2))
    middles = middles[abs(np.linalg.norm(middles, axis=1) - 8) > 3]
    rays = Rotation.from_euler("yz", generator.uniform((-0.3, 0), (0.7, 2 * np.pi), (20_000, 2))).apply([1, 0, 0])
    ranges = np.where(rays[:, 2] < 0, -station[2] / rays[:, 2], np.inf)
    for middle in middles:
        turn, half = Rotation.from_euler("z", layout.uniform(0, np.pi)).as_matrix(), layout.uniform(0.5, (2, 2, 4))
        ends = np.sort((np.array([[-half], [half]]) - (station - (*middle, 0)) @ turn) / (rays @ turn), axis=0)
        enters, leaves = ends[0].max(axis=1), ends[1].min(axis=1)
        ranges = np.where((enters > 0) & (enters < leaves), np.minimum(ranges, enters), ranges)
    return generator.normal(station + (rays * ranges[:, None])[ranges < 20], 0.003)


def test_a_shuffled_ring_of_laser_scans_is_joined_and_a_stranger_is_left_out(run, tmp_path):
    generator = np.random.default_rng(2)
    stations = [np.array([8 * np.cos(angle), 8 * np.sin(angle), 1.6]) for angle in generator.permutation(8) * np.pi / 4]
    worlds = [laser_scan(generator, station) for station in stations]
    clouds = [turned(each, generator) for each in (*worlds, laser_scan(generator, stations[0], seed=1))]
    poses = aligned(clouds, run, tmp_path)
    assert poses[8]["transform"] is None and "fits no other" in poses[8]["warning"]
    assert max(error_of(poses, clouds, worlds, at) for at in range(8)) < 0.005
    assert min(each["confidence"] for each in poses[:8]) > 0.5


def test_dense_scans_end_far_more_exact_than_a_cell(run, model, tmp_path):
    """A cell is about 25 cm here, and the noise 2 mm."""
    generator = np.random.default_rng(0)
    rooms = [np.vstack([furnished(generator, (6, 4, 2.5), 0) for _ in range(5)]) for _ in range(3)]
    worlds = [generator.normal(room[abs(room[:, 0] - 2.5 - at / 2) < 2.6], 0.002) for at, room in enumerate(rooms)]
    clouds = [turned(each, generator) for each in worlds]
    poses = aligned(clouds, run, tmp_path)
    assert max(error_of(poses, clouds, worlds, at) for at in (1, 2)) < 0.001
    assert error_of([None, vars(model.register(clouds[1], clouds[0]))], clouds, worlds, 1) < 0.001


@pytest.mark.parametrize("without", [[5], [0, 1, 5]], ids=["a bare room", "a bare corridor"])
def test_scans_that_several_poses_fit_are_not_trusted(without, run, tmp_path):
    generator = np.random.default_rng(0)
    rooms = [box(generator, (8, 3, 2.5), without=without) for _ in range(4)]
    clouds = [turned(room[abs(room[:, 0] - 2.5 - at) < 2.6], generator) for at, room in enumerate(rooms)]
    assert sum(each["confidence"] > 0.5 for each in aligned(clouds, run, tmp_path)) <= 1


def parts_of_a_room(generator, count):
    rooms = [furnished(generator, (6, 4, 2.5), 0) for _ in range(count)]
    return [room[abs(room[:, 0] - 2.5 - at / 2) < 2.6] for at, room in enumerate(rooms)]


def test_specks_lines_and_scans_in_other_units_are_left_out(run, tmp_path):
    generator = np.random.default_rng(0)
    first, second = parts_of_a_room(generator, 2)
    strays = [1000 * second, np.outer(generator.random(500), [1, 2, 3]), *generator.random((2, 30, 3))]
    poses = aligned([first, second, *strays], run, tmp_path)
    assert [each["transform"] is not None for each in poses] == [True] * 2 + [False] * 4
    assert "check its units" in poses[2]["warning"] and "single line" in poses[3]["warning"]


def test_a_seam_between_small_scans_leaves_out_a_far_larger_neighbour():
    room = parts_of_a_room(np.random.default_rng(0), 1)[0]
    pairs = Pairs(None, [Scan.of(size * room, 1200, None) for size in (1, 1, 50)], None)
    seam = pairs.union({0: np.eye(4), 2: np.eye(4)}, pairs.zoom(0, 1))
    assert np.ptp(seam.points, axis=0).max() * pairs.cell < 6


def test_a_stray_point_far_away_changes_nothing(model):
    source, target = (each + np.array([6e5, 5e6, 40]) for each in parts_of_a_room(np.random.default_rng(0), 2))
    result = model.register(np.vstack([source, [0, 0, 0]]), np.vstack([target, [0, 0, 0], [1e12, 0, 0]]))
    assert result.confidence > 0.5
    assert np.abs(geometry.moved(source, np.array(result.transform)) - source).max() < 0.05


@pytest.mark.parametrize("left", [-1, 15], ids=["no time at all", "only the time for closing"])
def test_a_search_that_is_cut_short_says_so_and_thins_no_scan(left, run, tmp_path, monkeypatch):
    seconds = iter([100])
    monkeypatch.setattr("foveal.workflows.align._budget", lambda *_: lambda: next(seconds, left))
    monkeypatch.delattr("foveal.tasks.register.survey_pairs.pyramid_of")
    poses = aligned(parts_of_a_room(np.random.default_rng(0), 3), run, tmp_path)
    assert all("time ran out" in each["warning"] for each in poses)
    assert "The same command goes on" in (tmp_path / "out/report.html").read_text()
