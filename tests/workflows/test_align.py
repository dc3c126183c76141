"""`foveal align` on generated scans of a room, whose poses are known."""

import json
import re
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
from photos import cli_json, cli_result
from toy import Crash, records

import foveal
from foveal.clouds.files import read_cloud, write_ply
from foveal.clouds.geometry import moved, random_rotation
from foveal.report.plan_view import PlanView
from foveal.tasks.register.demo import write_data
from foveal.workflows.align_folder import StoredAttempts

WKT = 'PROJCS["ETRS89 / UTM zone 32N"]'
FAR = np.array([637_000, 5_849_000, 40])


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("rooms"), rooms=3, scans=4, points=5000)
    return folder


@pytest.fixture(scope="module")
def run(rooms, tmp_path_factory):
    settings = {"cells": 1200, "width": 12, "device": "cpu", "val_samples": 1}
    return foveal.train("register", rooms, out=tmp_path_factory.mktemp("run"), steps=60, **settings).folder


@pytest.fixture(scope="module")
def scans(rooms):
    return [rooms / f"val/room-2/scan-{at}.ply" for at in range(4)]


@pytest.fixture(scope="module")
def survey(scans, run, tmp_path_factory):
    """The folder of a finished command on the first three scans."""
    foveal.align(scans[:3], out=(out := tmp_path_factory.mktemp("survey")), run=run)
    return out


@pytest.fixture
def out(survey, tmp_path):
    return Path(shutil.copytree(survey, tmp_path / "out"))


def pairs_in(out):
    """Each pair that the network has aligned in that folder, as often as it did."""
    entries = map(json.loads, (out / ".foveal-align.jsonl").read_text().splitlines())
    return [frozenset([each["source"], each["target"]]) for each in entries if "source" in each]


def truly_in_frame(scans, at, frame):
    poses = [np.vstack([row.reshape(3, 4), [0, 0, 0, 1]]) for row in np.loadtxt(scans[0].with_name("poses.txt"))]
    return moved(read_cloud(scans[at]).points, np.linalg.inv(poses[frame]) @ poses[at])


def poses_in(out):
    return json.loads((out / "poses.json").read_text())


def test_each_scan_gets_its_pose_in_the_frame_of_the_first(survey, scans):
    poses = poses_in(survey)
    assert [each["path"] for each in poses] == list(map(str, scans[:3]))
    assert np.allclose(poses[0]["transform"], np.eye(4))
    expected = [truly_in_frame(scans, at, 0) for at in range(3)]
    for pose, truth in zip(poses, expected, strict=True):
        assert pose["confidence"] > 0.5 and pose["warning"] is None
        assert np.abs(moved(read_cloud(pose["path"]).points, np.array(pose["transform"])) - truth).max() < 0.05
    assert np.abs(read_cloud(survey / "merged.ply").points - np.concatenate(expected)).max() < 0.05


def test_a_folder_with_strays_gives_laz_in_the_first_placed_scans_system(scans, rooms, run, survey, tmp_path, capsys):
    (folder := tmp_path / "scans").mkdir()
    for name, at in (("2.laz", 1), ("10.laz", 2)):
        data = laspy.LasData(laspy.LasHeader(version="1.4", point_format=7))
        data.header.scales, data.header.offsets = [0.001] * 3, FAR * (at == 1)
        data.header.vlrs.extend([laspy.vlrs.known.WktCoordinateSystemVlr(WKT)] * (at == 1))
        data.x, data.y, data.z = (read_cloud(scans[at]).points + FAR * (at == 1)).T
        data.red = data.intensity = np.full(len(data.x), 1000 * at)
        data.write(folder / name)
    shutil.copy(rooms / "train/room-0/scan-0.ply", folder / "1 <b>other.ply")
    (folder / "3.laz").write_bytes(b"LASF")
    shutil.copy(folder / "10.laz", folder / "11.laz")
    shutil.copytree(survey, folder / "earlier")
    (folder / "readme.txt").write_text("Scanned on a Monday.")

    result = cli_json(capsys, "align", folder, "--out", (out := tmp_path / "out"), "--run", run)
    assert result["poses"] == poses_in(out) and (result["placed"], result["scans"]) == (3, 5)
    other, frame, damaged, second, copy = result["poses"]
    assert [Path(each["path"]).name for each in (frame, damaged, second)] == ["2.laz", "3.laz", "10.laz"]
    assert other["transform"] is None and other["confidence"] <= 0.5 and other["warning"]
    assert damaged["transform"] is None and "cannot be read" in damaged["warning"]
    assert copy["transform"] == second["transform"] and "same points" in copy["warning"]
    assert [{each["source"], each["target"]} for each in result["edges"] if each["used"]] == [{1, 3}]

    merged, expected = laspy.read(out / "merged.laz"), [truly_in_frame(scans, at, 1) + FAR for at in (1, 2)]
    assert result["frame"] == frame["path"] and merged.header.vlrs[0].string == WKT
    assert np.abs(merged.xyz - np.concatenate(expected)).max() < 0.05
    for name, values in {"scan": [2, 4], "red": [1000, 2000], "intensity": [1000, 2000]}.items():
        assert np.array_equal(merged[name], np.repeat(values, list(map(len, expected))))

    page = (out / "report.html").read_text()
    assert "1 &lt;b&gt;other.ply is left out" in page and "<b>other" not in page
    assert "The first cloud is left out" in page and page.count('class="out"') == 2
    assert re.search(r"<title>(2 to 4|4 to 2): error \d", page)


def test_pairs_are_kept_through_a_kill_a_new_order_and_a_new_scan(scans, run, out, monkeypatch):
    before, store = pairs_in(out), StoredAttempts.__setitem__

    def store_and_die(*arguments):
        store(*arguments)
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(StoredAttempts, "__setitem__", store_and_die)
        foveal.align(scans[::-1], out=out, run=run)
    assert len(pairs_in(out)) == len(before) + 1 > 2
    with (out / ".foveal-align.jsonl").open("a") as journal:
        journal.write('{"model": "cut sho')

    poses = foveal.align(scans[::-1], out=out, run=run)["poses"]
    assert len(pairs_in(out)) == len(set(pairs_in(out)))
    for at, pose in zip((3, 2, 1, 0), poses, strict=True):
        found = moved(read_cloud(scans[at]).points, np.array(pose["transform"]))
        assert np.abs(found - truly_in_frame(scans, at, 3)).max() < 0.05


def test_another_cell_size_takes_no_stored_pair(scans, run, out):
    foveal.align(scans[:2], out=out, run=run, voxel_size=0.2)
    assert len(pairs_in(out)) == len(set(pairs_in(out))) + 1


def test_without_a_run_it_learns_from_the_given_scans_and_goes_on_after_a_kill(
    scans, tmp_path, crash_at, capsys, monkeypatch
):
    given, out = [scans[0], Path(shutil.copy(scans[1], tmp_path))], tmp_path / "out"
    with crash_at(1):  # it has saved no step, so its settings do not bind the next command
        foveal.align(*given, out=out, minutes=5, voxel_size=0.3)
    monkeypatch.setattr("foveal.workflows.align._CHECKPOINT_SECONDS", 1e-6)
    with crash_at(3):
        foveal.align(*given, out=out, minutes=5, voxel_size=0.2)
    begun = records(out / "model")[0]
    # The minutes that the run began with give way to this command's budget.
    assert cli_result(capsys, "align", *given, "--out", out, "--minutes", 0.01, "--voxel-size", 0.2)[0] == 0
    assert records(out / "model")[0] == begun and len(records(out / "model")) < 100
    seen = json.loads((out / "model/data.json").read_text())["items"]
    assert {name: entry.split()[1] for name, entry in seen.items()} == {path.as_posix(): "train" for path in given}
    assert foveal.resume(out / "model").metrics == {} and len(poses_in(out)) == 2

    weights = (out / "model/model.safetensors").read_bytes()
    code, _, said = cli_result(capsys, "align", *given, scans[2], "--out", out, "--minutes", 0.01)
    assert code == 0 and "Using the model" in said and (out / "model/model.safetensors").read_bytes() == weights
    assert foveal.align(given, out=tmp_path / "again", run=out / "model", minutes=0.01)["scans"] == 2


def test_scans_of_which_no_two_fit_leave_no_earlier_cloud_behind(scans, rooms, run, out):
    result = foveal.align(scans[0], rooms / "train/room-1/scan-2.ply", out=out, run=run)
    assert result["poses"][1]["transform"] is None
    clouds = [len(read_cloud(path).points) for path in out.glob("merged.*")]
    assert clouds == [len(read_cloud(scans[0]).points)] * result["placed"]


MISTAKES = {
    "{a} --out {new}": "scan-0.ply is the only one",
    "--out {new}": "none is named",
    "{a} {b}": "--out is needed",
    "{a} {a} --out {new}": "all have the same points",
    "{a} {poses} --out {new}": "there is only one",
    "{a} gone.ply --out {new}": "gone.ply does not exist",
    "{room} --out {room}/survey": "inside the data folder",
    "{a} {b} --out {room}": "scans are only ever read",
    "{a} {out}/merged.ply --out {out}": "scans are only ever read",
    "{a} {b} --out {a}": "scan-0.ply is a file",
    "{a} {b} --out {run}": "holds report.html, which foveal align did not write",
    "{a} {b} --out {new} --run {room}": "has no model.json",
    "{elsewhere} --out {out}": "a survey of other scans",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_refused_before_anything_is_written(line, scans, rooms, run, out, tmp_path, capsys):
    room = scans[0].parent
    names = {"a": scans[0], "b": scans[1], "room": room, "poses": room / "poses.txt", "run": run, "out": out}
    names |= {"new": tmp_path / "new", "elsewhere": rooms / "train/room-0"}

    def files():
        return {path: path.is_file() and path.read_bytes() for top in (room, tmp_path) for path in top.rglob("*")}

    before = files()
    code, _, said = cli_result(capsys, "align", *(word.format(**names) for word in line.split()))
    assert code == 2 and MISTAKES[line] in said and files() == before


def test_a_model_folder_of_the_users_own_is_not_learnt_into(scans, run, out):
    shutil.copytree(run, out / "model")
    with pytest.raises(foveal.UsageError, match="holds model, which foveal align did not write"):
        foveal.align(scans, out=out)


def test_an_output_that_was_edited_is_not_replaced(scans, run, out):
    write_ply(out / "merged.ply", cleaned := read_cloud(out / "merged.ply").points[100:])
    with pytest.raises(foveal.UsageError, match=r"holds merged\.ply, which .* has changed since"):
        foveal.align(scans, out=out, run=run)
    assert np.array_equal(read_cloud(out / "merged.ply").points, cleaned)


@pytest.mark.parametrize("seed", range(4))
def test_the_view_finds_up_in_a_turned_yard(seed):
    generator = np.random.default_rng(seed)
    ground, north, east = (generator.random((count, 3)) for count in (3000, 2500, 1500))
    yard = np.concatenate([ground * (9, 6, 0), north * (9, 0, 3), east * (0, 6, 3)])
    rotation = random_rotation(generator)
    view = PlanView.of([yard[::2] @ rotation.T + FAR, yard[1::2] @ rotation.T + FAR], [0.3, 0.3], is_z_up=False)
    assert view.axes[:, 2] @ rotation[:, 2] > 0.99 and np.linalg.det(view.axes) > 0
