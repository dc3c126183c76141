import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import cli_result
from places import TINY, box, furnished, turned
from scipy.spatial.transform import Rotation
from toy import last_bytes, records

import foveal
from foveal.clouds import geometry, icp
from foveal.clouds.files import read_cloud, write_ply
from foveal.tasks.register.confidence import Fit, confidence_of
from foveal.tasks.register.levels import levels_of
from foveal.tasks.register.predict import read_pair_list


def poses_of(scene):
    return [np.vstack([row.reshape(3, 4), [0, 0, 0, 1]]) for row in np.loadtxt(scene / "poses.txt")]


@pytest.fixture(scope="module")
def pair(rooms):
    scene, poses = rooms / "val/room-3", poses_of(rooms / "val/room-3")
    source, target = (read_cloud(scene / f"scan-{at}.ply").points for at in (2, 0))
    return source, target, np.linalg.inv(poses[0]) @ poses[2]


def rmse(points, a, b):
    return np.sqrt(
        np.square(geometry.moved(points, np.array(a)) - geometry.moved(points, np.array(b))).sum(axis=1).mean()
    )


def test_training_doubles_the_right_matches_of_an_untrained_network(run):
    """Recall would not tell: the search aligns these rooms even with random weights, which score 0.08 and 0.09."""
    scores = json.loads((run / "result.json").read_text())["best_validation"]
    assert scores["inlier_ratio"] > 2 * 0.08
    assert scores["matching_recall"] > 2 * 0.09


@pytest.mark.parametrize("estimator", ["consistency", "ransac"])
def test_predict_writes_the_transform_and_the_aligned_cloud(estimator, run, rooms, pair, tmp_path, capsys):
    scans = [rooms / f"val/room-3/scan-{at}.ply" for at in (2, 0)]
    assert cli_result(capsys, "predict", run, *scans, "--out", tmp_path, "--draw", "--estimator", estimator)[0] == 0
    result = json.loads((tmp_path / "transform.json").read_text())
    assert rmse(pair[0], result["transform"], pair[2]) < 0.05 and result["confidence"] > 0.5
    assert np.allclose(
        read_cloud(tmp_path / "aligned.ply").points, geometry.moved(pair[0], np.array(result["transform"]))
    )
    assert (tmp_path / "before-after.jpg").exists()


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1, 1e7)])
def test_millimetres_and_far_offsets_give_the_same_alignment(model, pair, scale, shift):
    source, target, _ = pair
    expected = geometry.moved(source, np.array(model.register(source, target).transform))
    found = model.register(source * scale + shift, target * scale - shift).transform
    assert np.abs((geometry.moved(source * scale + shift, np.array(found)) + shift) / scale - expected).max() < 0.005


def test_the_invariant_kernel_gives_the_same_descriptors_after_a_turn(model, pair):
    """A quarter turn keeps the grid of cells, so nothing but the coordinates changes."""
    source, target = (geometry.voxel_means((each - each.mean(axis=0)) / 0.2, 1.0) for each in pair[:2])
    turned = source @ Rotation.from_euler("zx", [90, 90], degrees=True).as_matrix().round()
    before, after = (
        model.predictor.network.module(levels_of(each, target))[0].descriptors for each in (source, turned)
    )
    assert torch.cosine_similarity(before, after).median() > 0.999


def test_scans_of_other_rooms_get_a_low_confidence_and_a_warning(run, rooms, tmp_path, capsys):
    lines = [f"{rooms}/train/room-{at}/scan-0.ply\t{rooms}/val/room-3/scan-{at}.ply" for at in range(3)]
    (tmp_path / "pairs.txt").write_text("\r\n".join([*lines, "", f"gone.ply\t{rooms}/val/room-3/scan-0.ply"]))
    code, _, said = cli_result(capsys, "predict", run, "--pairs", tmp_path / "pairs.txt", "--out", tmp_path / "out")
    results = json.loads((tmp_path / "out/transforms.json").read_text())
    assert code == 0 and said.count("warning:") == 4
    assert [each["confidence"] < 0.5 for each in results] == [True] * 4
    assert results[3]["transform"] is None and "gone.ply" in results[3]["warning"]


@pytest.mark.parametrize(
    ("merit", "lead", "stability", "crossing", "doubt"),
    [
        pytest.param(12, 5, 0.06, 0.02, None, id="a small true overlap"),
        pytest.param(7, 3, 0.03, 0.02, "clash", id="corners of two rooms"),
        pytest.param(20, 10, 0.2, 0.2, "clash", id="the same walls around other furniture"),
        pytest.param(25, 0.2, 0.2, 0.0, "other poses", id="a symmetric object"),
        pytest.param(20, 10, 0.001, 0.0, "slide", id="a bare corridor"),
    ],
)
def test_neither_a_lead_nor_a_clean_fit_is_trusted_alone(merit, lead, stability, crossing, doubt):
    fit = Fit(merit, lead, np.inf, icp.Stability(stability, stability), icp.Clash(crossing, crossing))
    confidence, warning = confidence_of(fit)
    assert (confidence < 0.5 and doubt in warning) if doubt else (confidence > 0.5 and warning is None)


def hexagon(generator):
    wall = box(generator, (2.5 * np.sqrt(0.75), 2.5, 2.5), (0, -1.25, 0), without=[0, 2, 3, 5])
    sixth = wall[np.abs(wall[:, 1]) <= wall[:, 0] / np.sqrt(3)]
    return np.vstack([Rotation.from_euler("z", 60 * at, degrees=True).apply(sixth) for at in range(6)])


def colonnade(generator):
    pillars = [box(generator, (0.6, 0.6, 2.5), (x, 0, 0), [2, 4, 5]) for x in (0.2, 2.2, 4.2, 6.2, 8.2)]
    return np.vstack([box(generator, (10, 2.5, 2.5), without=[0, 1, 5]), *pillars])


AMBIGUOUS = {
    "a closed room": lambda generator: box(generator, (6, 4, 2.5)),
    "a square room": lambda generator: box(generator, (4, 4, 2.5), without=[5]),
    "a cube": lambda generator: box(generator, (3, 3, 3)),
    "a hexagon": hexagon,
    "a colonnade": colonnade,
    "a rough corridor": lambda generator: generator.normal(box(generator, (9, 2.5, 2), without=[0, 1, 2, 5]), 0.04),
}


@pytest.mark.parametrize("place", AMBIGUOUS)
def test_a_place_that_several_poses_fit_gets_a_low_confidence(model, place):
    generator = np.random.default_rng(0)
    target, again = AMBIGUOUS[place](generator), AMBIGUOUS[place](generator)
    for source in (target + 1, again, turned(target, generator), turned(again, generator)):
        result = model.register(source, target)
        assert result.confidence < 0.4 and ("other poses" in result.warning or "slide" in result.warning)


@pytest.mark.parametrize("sides", [(6, 4, 2.5), (6, 4.8, 2.5), (4.5, 4, 3)])
def test_rooms_that_share_only_walls_get_a_low_confidence(model, sides):
    generator = np.random.default_rng(0)
    for seed in range(3):
        source, target = furnished(generator, sides, seed), furnished(generator, (6, 4, 2.5), seed + 10)
        assert model.register(source, target).confidence < 0.5


def test_furniture_settles_the_pose_in_a_symmetric_room(model):
    generator = np.random.default_rng(0)
    for seed in range(3):
        source, target = (furnished(generator, (6, 4, 2.5), seed) for _ in range(2))
        result = model.register(source, target)
        assert rmse(source, result.transform, np.eye(4)) < 0.05 and result.confidence > 0.5


@pytest.mark.parametrize(("extent", "word"), [((3, 2, 0), "plane"), ((3, 0, 0), "line")])
def test_a_plane_or_a_line_gets_a_low_confidence_and_the_reason(model, extent, word):
    points = np.random.default_rng(0).random((2000, 3)) * extent
    result = model.register(points, points @ geometry.random_rotation(np.random.default_rng(1)))
    assert result.confidence <= 0.1 and f"single {word}" in result.warning


def test_a_few_points_are_an_error(model, pair):
    with pytest.raises(foveal.UsageError, match="has 5 distinct points"):
        model.register(pair[0][:5], pair[1])


def as_3dmatch(scene, poses):
    (scene / "poses.txt").unlink()
    for at in range(4):
        (scene / f"scan-{at}.ply").rename(scene / f"cloud_bin_{at}.ply")
    blocks = [(i, j, np.linalg.inv(poses[i]) @ poses[j]) for j in range(4) for i in range(j)]
    rows = [f"{i}\t{j}\t4\n" + "".join("\t".join(map(str, row)) + "\n" for row in matrix) for i, j, matrix in blocks]
    (scene / "gt.log").write_text("".join(rows))


def as_tum(scene, poses):
    (scene / "poses.txt").unlink()
    rows = [[100.5 + at, *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()] for at, pose in enumerate(poses)]
    np.savetxt(scene / "groundtruth.txt", [[99, 0, 0, 0, 0, 0, 0, 1], *rows], header="timestamp tx ty tz qx qy qz qw")
    for at in range(4):
        (scene / f"scan-{at}.ply").rename(scene / f"{100.51 + at:.2f}.ply")


def as_kitti(scene, poses):
    to_camera = geometry.compose(geometry.random_rotation(np.random.default_rng(0)), np.ones(3))
    (scene / "calib.txt").write_text("P0: 1 2\nTr: " + " ".join(map(str, to_camera[:3].ravel())))
    np.savetxt(scene / "poses.txt", [(pose @ np.linalg.inv(to_camera))[:3].ravel() for pose in poses])
    (scene / "velodyne").mkdir()
    for at in range(4):
        points = read_cloud(path := scene / f"scan-{at}.ply").points
        np.pad(points, ((0, 0), (0, 1))).astype("<f4").tofile(scene / f"velodyne/{at:06d}.bin")
        path.unlink()


@pytest.mark.parametrize("rewrite", [as_3dmatch, as_tum, as_kitti])
def test_every_layout_gives_the_pairs_that_are_no_neighbours(rewrite, model, rooms, tmp_path):
    scene = shutil.copytree(rooms / "val/room-3", tmp_path / "scene")
    rewrite(scene, poses_of(scene))
    metrics = model.evaluate(scene)
    assert (metrics["samples"], metrics["recall"]) == (3, 1.0)
    assert metrics["rre_degrees"] < 2


def test_a_wrong_truth_is_scored_as_wrong(model, rooms, tmp_path):
    scene = shutil.copytree(rooms / "val/room-3", tmp_path / "scene")
    poses = poses_of(scene)
    poses[3][:3, 3] += 0.6
    as_3dmatch(scene, poses)
    assert model.evaluate(scene, rotate=True)["recall"] == pytest.approx(1 / 3)


def test_scans_without_poses_train_kpconv_and_a_broken_one_is_skipped(rooms, tmp_path, capsys):
    for number, path in enumerate(sorted(rooms.rglob("scan-0.ply"))):
        write_ply(tmp_path / f"scans/{number}.ply", read_cloud(path).points)
    (tmp_path / "scans/0-broken.pcd").write_text("VERSION .7")
    run = foveal.train("register", tmp_path / "scans", out=tmp_path / "run", steps=30, model="kpconv", **TINY)
    losses = [record["terms"]["circle"] for record in records(run.folder)]
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:5])  # without learning, they are within 1%
    said = capsys.readouterr().err
    assert "0-broken.pcd" in said and "cut from single scans" in said and "held out" in said


def test_saliency_switches_on_by_validation_and_stays_on_after_a_resume(rooms, tmp_path, crash_at):
    settings = TINY | {"steps": 6, "val_every": 2, "checkpoint_every": 1, "saliency_after": 0, "val_samples": 1}
    whole = foveal.train("register", rooms, out=tmp_path / "whole", **settings).folder
    with crash_at(4):
        foveal.train("register", rooms, out=tmp_path / "broken", **settings)
    assert last_bytes(foveal.resume(tmp_path / "broken").folder) == last_bytes(whole)
    assert [record["terms"]["saliency"] > 0 for record in records(whole)][:3] == [False, False, True]
    assert {path.stem for path in (whole / "snapshots").iterdir()} == {"best-loss", "best-recall"}


def test_a_timed_run_validates_early_enough_to_learn_saliency(rooms, tmp_path, crash_at):
    settings = TINY | {"minutes": 600, "cells": 300, "checkpoint_every": 1, "saliency_after": 0, "val_samples": 1}
    with crash_at(43):
        foveal.train("register", rooms, out=tmp_path, **settings)
    assert [record["terms"]["saliency"] > 0 for record in records(tmp_path)][39:41] == [False, True]


def test_poses_that_do_not_fit_are_named(rooms, tmp_path):
    scene = shutil.copytree(rooms / "val/room-3", tmp_path / "scene")
    lines = (scene / "poses.txt").read_text().splitlines()
    for text, message in (("\n".join(lines[:3]), "3 poses for 4 scans"), ("0 " * 12, "line 1: the matrix is not")):
        (scene / "poses.txt").write_text(text)
        with pytest.raises(foveal.UsageError, match=message):
            foveal.check("register", scene)


@pytest.mark.parametrize(
    "text",
    [
        "a.ply\t\tb.ply",
        "My pairs\nsource;target\na.ply;b.ply",
        "Target\tSource\nb.ply\ta.ply",
        "scan\tsource\tnote\ttarget\n7\ta.ply\t\tb.ply\n\n",
    ],
)
def test_a_header_says_which_column_of_a_pair_list_is_the_source(text, tmp_path):
    (tmp_path / "pairs.tsv").write_text(text)
    assert read_pair_list(tmp_path / "pairs.tsv") == [(Path("a.ply"), Path("b.ply"))]


def test_kittis_own_layout_is_read_through_its_calibration(rooms, run, tmp_path):
    scene, to_camera = (
        rooms / "val/room-3",
        geometry.compose(Rotation.from_euler("y", 80, True).as_matrix(), np.ones(3)),
    )
    (sequence := tmp_path / "sequences/00/velodyne").mkdir(parents=True)
    for at in range(4):
        points = read_cloud(scene / f"scan-{at}.ply").points
        np.column_stack([points, np.ones(len(points))]).astype(np.float32).tofile(sequence / f"{at:06d}.bin")
    (tmp_path / "poses").mkdir()
    np.savetxt(tmp_path / "poses/00.txt", [(pose @ np.linalg.inv(to_camera))[:3].ravel() for pose in poses_of(scene)])
    assert any("no calib.txt" in warning for warning in foveal.check("register", tmp_path).warnings)
    (sequence.parent / "calib.txt").write_text("Tr: " + " ".join(map(str, to_camera[:3].ravel())))
    model = foveal.load(run)
    assert model.evaluate(tmp_path, "all")["recall"] == model.evaluate(scene, "all")["recall"] > 0.5


def test_notes_beside_the_scans_are_no_scans(rooms, tmp_path):
    shutil.copytree(rooms / "val/room-3", scans := tmp_path / "scans")
    (tmp_path / "metadata.csv").write_text("site,operator\nquarry,ab\n")
    (scans / "timestamps.txt").write_text("1.5\n2.5\n3.5\n4.5\n")
    findings = foveal.check("register", tmp_path)
    assert findings.ok
    assert [(row["scene"], row["scans"]) for row in findings.facts["scenes"]] == [("scans", 4)]


def test_points_at_the_largest_float_are_dropped(model, pair):
    padded = np.vstack([pair[0], np.full((5, 3), np.finfo(np.float32).max)])
    assert model.register(padded, pair[1]) == model.register(*pair[:2])


def test_a_voxel_size_in_the_wrong_units_fails_its_pair_alone(run, pair, tmp_path):
    for name, points in {"a": pair[0], "b": pair[1], "mm": 1000 * np.vstack(pair[:2])}.items():
        np.save(tmp_path / name, points)
    (tmp_path / "list.txt").write_text("mm.npy\tmm.npy\na.npy\tb.npy\n")
    model = foveal.load(run)
    model.voxel_size = 0.15
    model.write_predictions([], tmp_path / "out", pairs=tmp_path / "list.txt")
    refused, aligned = json.loads((tmp_path / "out/transforms.json").read_text())
    assert refused["transform"] is None and "larger --voxel-size" in refused["warning"]
    assert rmse(pair[0], aligned["transform"], pair[2]) < 0.05


def test_max_scans_takes_the_first_of_each_scene_and_eval_can_ignore_poses(rooms, tmp_path, capsys):
    run = foveal.train("register", rooms, out=tmp_path, steps=1, max_scans=2, poses=False, **TINY)
    names = json.loads((run.folder / "data.json").read_text())["items"]
    assert sorted({Path(name).name for name in names}) == ["scan-0.ply", "scan-1.ply"]
    (broken := shutil.copytree(rooms / "val", tmp_path / "copy") / "room-3/poses.txt").write_text("mistake")
    code, said, *_ = cli_result(capsys, "eval", run.folder, broken.parent, "--split", "all", "--no-poses", "--json")
    assert code == 0 and json.loads(said)["samples"] == 4 * 3
