import json
import shutil

import numpy as np
import pytest

import foveal
from foveal.clouds import geometry
from foveal.clouds.files import read_cloud, write_ply
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.demo import write_data
from foveal.tasks.register.scenes import ScanReader, find_scenes

TINY = {"cells": 300, "width": 8, "device": "cpu", "steps": 1}
CHANGES = {
    "none": lambda points, _: points,
    "shuffled and noisy": lambda points, generator: generator.permutation(generator.normal(points, 0.005)),
    "thinned": lambda points, generator: points[generator.random(len(points)) < 0.5],
    "moved": lambda points, generator: points @ geometry.random_rotation(generator) + 40,
    "in millimetres": lambda points, _: np.round(1000 * points),
}


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("rooms"), rooms=4, scans=3, points=3000)
    return folder


@pytest.fixture(scope="module")
def scans(rooms):
    """One of each room."""
    return [read_cloud(path).points for path in sorted(rooms.rglob("scan-0.ply"))]


def checked(data):
    return check_scenes(find_scenes(data, True), ScanReader(data, 300, None), ("train", "val"))


def stems(data):
    """Those of the train scans and those of the val scans."""
    return [{pair.source.stem for pair in pairs} for pairs in checked(data).splits.values()]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", ["{copy}-{room}/{room}.ply", "scene/{copy}/{room}.ply"])
def test_no_scan_is_on_both_sides_of_the_automatic_split(layout, change, scans, tmp_path):
    generator = np.random.default_rng(0)
    for room, points in enumerate(scans[: 3 if layout.startswith("{") else 4]):
        write_ply(tmp_path / layout.format(copy="a", room=room), points)
        write_ply(tmp_path / layout.format(copy="b", room=room), CHANGES[change](points, generator))
    train, val = stems(tmp_path)
    assert len(train) >= 2 and len(val) == 1 and not train & val


def test_a_copy_of_a_scenes_last_scan_is_left_out_and_named(scans, tmp_path):
    for number, points in enumerate([scans[3] + 0.001, *scans]):
        write_ply(tmp_path / f"{number}.ply", points)
    assert stems(tmp_path) == [{"1", "2", "3"}, {"4"}]
    assert any("out of training: 0.ply" in note for note in foveal.check("register", tmp_path).notes)


def test_a_scanner_that_stood_still_leaves_nothing_to_validate_on(scans, tmp_path):
    for number in range(5):
        write_ply(tmp_path / f"{number}.ply", np.random.default_rng(number).normal(scans[0], 0.005))
    assert stems(tmp_path) == [set("01234"), set()]
    assert any("nothing to validate on" in warning for warning in foveal.check("register", tmp_path).warnings)


def test_copies_in_the_users_split_are_named_and_scored_apart(rooms, scans, tmp_path):
    assert foveal.check("register", rooms).facts["near_copies"] == []
    data = tmp_path / "data"
    write_ply(data / "train/a.ply", scans[0])
    write_ply(data / "val/b.ply", CHANGES["moved"](scans[0], np.random.default_rng(0)))
    write_ply(data / "test/c.ply", scans[0])
    findings = foveal.check("register", data)
    assert sorted(findings.facts["near_copies"]) == [["train/a.ply", "test/c.ply"], ["train/a.ply", "val/b.ply"]]
    assert any("val/b.ply ≈ train/a.ply" in warning for warning in findings.warnings)
    write_ply(data / "val/d.ply", scans[1])
    run = foveal.train("register", data, out=tmp_path / "run", **TINY)
    assert "recall_without_copies" in json.loads((run.folder / "result.json").read_text())["metrics"]
    scores = foveal.load(run.folder).evaluate(data)
    assert (scores["samples"], scores["samples_without_copies"]) == (6, 3)


@pytest.fixture(scope="module")
def unsplit(scans, tmp_path_factory):
    """A scene for each room, a run on them, and the number of the room that it held out."""
    data = tmp_path_factory.mktemp("unsplit")
    for number, points in enumerate(scans):
        write_ply(data / f"room-{number}/{number}.ply", points)
    run = foveal.train("register", data, out=tmp_path_factory.mktemp("run"), val_samples=1, **TINY)
    return data, run.folder, int(*stems(data)[1])


def renamed(scans, folder, shift):
    for number, points in enumerate(scans):
        write_ply(folder / f"room-{(number + shift) % 4}/scan.ply", points)
    return folder


def test_eval_knows_the_held_out_scans_under_other_names(unsplit, scans, tmp_path):
    data, run, _ = unsplit
    model = foveal.load(run)
    scores = model.evaluate(renamed(scans, tmp_path, 1))
    assert scores["samples"] == 3 and scores == model.evaluate(data)
    assert model.evaluate(tmp_path, "train")["samples"] == 9


def test_eval_names_trained_on_scans_in_another_val_split(unsplit, scans, tmp_path, capsys):
    _, run, held = unsplit
    trained = (held + 1) % 4
    for name, points in {"a": scans[held], "b": scans[trained], "c": scans[trained] + 0.5}.items():
        write_ply(tmp_path / f"val/{name}.ply", points)
    scores = foveal.load(run).evaluate(tmp_path, "all")
    assert (scores["samples"], scores["samples_without_copies"]) == (9, 3)
    assert f"val/c.ply ≈ room-{trained}/{trained}.ply" in " ".join(capsys.readouterr().err.split())


def test_a_run_that_starts_from_another_holds_out_the_same_scans(unsplit, scans, tmp_path):
    _, first, held = unsplit
    arguments = {"data": renamed(scans, tmp_path / "data", 1), "out": tmp_path / "run", "init": first, "val_samples": 1}
    run = foveal.train("register", **arguments, **TINY)
    items = json.loads((run.folder / "data.json").read_text())["items"]
    assert [name for name, facts in items.items() if " val " in facts] == [f"room-{(held + 1) % 4}/scan.ply"]
    assert foveal.train("register", **arguments, **TINY).folder == run.folder


def test_a_run_that_recorded_no_sides_is_not_stale_and_scores_what_it_held_out(unsplit, tmp_path):
    data, run, _ = unsplit
    record = json.loads((run / "data.json").read_text())
    record["items"] = {name: " ".join(facts.split()[::2]) for name, facts in record["items"].items()}
    (older := shutil.copytree(run, tmp_path / "run") / "data.json").write_text(json.dumps(record))
    assert foveal.train("register", data, out=older.parent, val_samples=1, **TINY).folder == older.parent
    assert foveal.load(older.parent).evaluate(data) == foveal.load(run).evaluate(data)


@pytest.mark.parametrize("changed", ["scan-2.ply", "poses.txt"])
def test_a_finished_run_is_refused_after_a_scan_or_a_pose_changed(changed, rooms, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "data")
    foveal.train("register", data, out=tmp_path / "run", val_samples=1, **TINY)
    if (path := data / "train/room-0" / changed).suffix == ".ply":
        write_ply(path, read_cloud(path).points[1:])
    else:
        np.savetxt(path, np.loadtxt(path) + 0.01 * np.outer(np.eye(3)[2], np.eye(12)[3]))
    with pytest.raises(foveal.UsageError, match=r"1 changed \(train/room-0/scan-2.ply"):
        foveal.train("register", data, out=tmp_path / "run", val_samples=1, **TINY)


def test_the_fingerprint_follows_the_poses_and_not_numpys_print_options(rooms, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "data")
    before = checked(data).fingerprint()
    with np.printoptions(precision=1, suppress=True):
        assert checked(data).fingerprint() == before
        poses = np.loadtxt(data / "train/room-0/poses.txt")
        poses[2, 3] += 0.001
        np.savetxt(data / "train/room-0/poses.txt", poses)
        after = checked(data).fingerprint()
    assert [name for name in before if before[name] != after[name]] == ["train/room-0/scan-2.ply"]
