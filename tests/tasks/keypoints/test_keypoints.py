"""`keypoints` from labelled points to its scores, its files and all that ships."""

import csv
import json
import shutil

import numpy as np
import pytest
from films import write_video
from photos import cli_json
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from served import serving

import foveal
from foveal.predict.boxes import find_boxes
from foveal.predict.keypoints import with_keypoints
from foveal.predict.tiles import tiles_of
from foveal.tasks.keypoints.demo import SKELETON, write_beetles

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32", "val_every": 10**6}
TINY |= {"size": 64, "width": 48, "batch_size": 3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_beetles(root := tmp_path_factory.mktemp("beetles"), images=96, side=64)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return foveal.train("keypoints", data, out=tmp_path_factory.mktemp("run"), steps=250, **TINY).folder


@pytest.fixture(scope="module")
def images(data):
    return sorted((data / "images/val").iterdir())


def edited(data, folder, edit):
    shutil.copytree(data, folder)
    for path in (folder / "annotations").iterdir():
        edit(coco := json.loads(path.read_text()))
        path.write_text(json.dumps(coco))
    return folder


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_turned_windows_teach_upright_ones_and_pycocotools_scores_the_file_alike(run, data, images, tmp_path, capsys):
    scores = cli_json(capsys, "eval", run, data, "--sigmas", "0.08")
    assert scores["median_error_px"] < 1.5 and scores["keypoint_ap"] > 0.5
    assert list(scores["per_point"]) == list(SKELETON.names)
    foveal.load(run).write_predictions(images, tmp_path, min_score=0)
    truth, written = COCO(data / "annotations/keypoints_val.json"), COCO(tmp_path / "annotations.json")
    assert list(written.cats.values()) == list(truth.cats.values())
    ids = {each["file_name"]: each["id"] for each in truth.imgs.values()}
    for each in written.anns.values():
        each["image_id"] = ids[written.imgs[each["image_id"]]["file_name"].rpartition("/")[2]]
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(list(written.anns.values())), "keypoints")
    evaluation.params.kpt_oks_sigmas = np.full(5, 0.08)
    evaluation.params.maxDets = [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    assert scores["keypoint_ap"] == pytest.approx(evaluation.eval["precision"][..., 0, 0].mean(), abs=1e-9)
    assert all(name in (run / "report.html").read_text() for name in ("worst keypoints", "left_feeler"))


def test_points_are_matched_by_name(run, data, tmp_path):
    def reverse(coco):
        coco["categories"][0]["keypoints"].reverse()
        for each in coco["annotations"]:
            each["keypoints"] = np.reshape(each["keypoints"], (-1, 3))[::-1].ravel().tolist()

    model = foveal.load(run)
    assert model.evaluate(edited(data, tmp_path / "reversed", reverse)) == model.evaluate(data)
    other = edited(data, tmp_path / "other", lambda coco: coco["categories"][0].update(keypoints=[*"abcde"]))
    with pytest.raises(foveal.UsageError, match=r"'beetle' in .*other has the keypoints a, b"):
        model.evaluate(other)
    with pytest.raises(foveal.UsageError, match="knows other keypoints of beetle"):
        foveal.distill(run, data=other, out=tmp_path / "student", steps=1, **TINY)
    with pytest.raises(foveal.UsageError, match="one value, or 5"):
        model.evaluate(data, sigmas=(0.1, 0.2))


def test_a_run_that_starts_from_another_finds_its_points_by_name(run, data, images, tmp_path):
    def rearrange(coco):
        coco["categories"][0] |= {"keypoints": ["sting", *SKELETON.names[:0:-1]], "skeleton": []}
        for each in coco["annotations"]:
            each["keypoints"] = np.reshape(each["keypoints"], (-1, 3))[[0, 4, 3, 2, 1]].ravel().tolist()

    other = edited(data, tmp_path / "data", rearrange)
    later = foveal.train("keypoints", other, init=run, out=tmp_path / "run", steps=1, lr=1e-7, **TINY).folder
    assert "has not learnt: sting." in (later / "train.log").read_text()
    before, after = (foveal.load(each).predict(images[0])[0].objects[0].keypoints for each in (run, later))
    for name in SKELETON.names[1:]:
        assert after[name][:2] == pytest.approx(before[name][:2], abs=1.5)


def test_python_the_table_the_overlay_and_the_server_agree(run, images, tmp_path):
    model = foveal.load(run)
    Image.open(images[0]).resize((320, 320)).save(large := tmp_path / "large.png")
    small, found = model.predict([images[0], large])
    assert len(found) and found.keypoints[0, :, :2] == pytest.approx(5 * small.keypoints[0, :, :2], abs=5)

    model.write_predictions(large, out := tmp_path / "out", draw=True)
    rows = [
        (row["keypoint"], float(row["x"]), float(row["y"]), float(row["score"])) for row in table(out / "keypoints.csv")
    ]
    assert rows == [(name, *point[:3]) for each in found for name, point in each.keypoints.items()]
    assert found.to_pandas()[["keypoint", "x", "y", "score"]].to_records(index=False).tolist() == rows
    assert np.allclose(found.to_supervision().xy, found.keypoints[..., :2])
    drawn, plain = (np.asarray(each, int) for each in (found.plot(), Image.open(large)))
    assert np.abs(np.asarray(Image.open(out / "overlays/large.jpg")) - drawn).mean() < 3
    for x, y, _ in found.keypoints[0].astype(int):
        assert (drawn != plain)[y - 2 : y + 3, x - 2 : x + 3].any()

    with serving(model) as client:
        answer = client.predict(large.read_bytes())["objects"][0]
    assert answer["keypoint_names"] == list(SKELETON.names)
    assert np.column_stack(
        [answer["keypoints"][::3], answer["keypoints"][1::3], answer["keypoint_scores"]]
    ) == pytest.approx(found.keypoints[0])


def test_a_tracked_object_keeps_its_points(run, images, tmp_path):
    pixels = np.asarray(Image.open(images[0]))
    clip = write_video(tmp_path / "clip.mp4", [np.roll(pixels, at, axis=1) for at in range(4)])
    foveal.load(run).write_predictions(clip, out := tmp_path / "out", track=True, draw=True, scale=1)
    heads = [row for row in table(out / "keypoints.csv") if (row["track"], row["keypoint"]) == ("1", "head")]
    assert [row["frame"] for row in heads] == ["1", "2", "3", "4"]
    assert np.diff([float(row["x"]) for row in heads]) == pytest.approx([1] * 3, abs=0.7)


def test_an_object_that_no_tile_shows_whole_gets_each_point_from_the_tile_that_is_surest():
    size, xyxy, points = (1024, 512), np.array([100, 100, 900, 300]), np.array([(120, 150), (880, 250)])
    tiles = iter(tiles_of(size))

    def network(_):
        corner, opposite = np.reshape(next(tiles).box, (2, 2))
        box, marked = ((each.reshape(-1, 2) - corner) / (opposite - corner) for each in (xyxy, points))
        keypoints = np.column_stack([marked.clip(0, 1), 0.1 + 0.8 * (marked == marked.clip(0, 1)).all(1)])
        return (
            box.clip(0, 1).reshape(1, 1, 4),
            np.ones((1, 1)),
            np.zeros((1, 1), int),
            np.ones(1),
            keypoints[None, None],
        )

    (found,) = find_boxes(network, Image.new("RGB", size), size, with_keypoints)
    assert found.keypoints[:, :2] == pytest.approx(points) and found.keypoint_score.tolist() == [0.9, 0.9]


def test_classes_have_their_own_skeletons_or_none(data, images, tmp_path):
    def divide(coco):
        coco["categories"] += [{"id": 2, "name": "grub", "keypoints": ["tail", "eye"]}, {"id": 3, "name": "stone"}]
        for each in coco["annotations"]:
            kind = int(np.digitize(each["keypoints"][9], (26, 38)))  # by its place, which is soon learnt
            each |= {"category_id": 1 + kind, "keypoints": each["keypoints"][: (15, 6, 0)[kind]]}

    mixed = edited(data, tmp_path / "data", divide)
    model = foveal.load(foveal.train("keypoints", mixed, out=tmp_path / "run", steps=30, **TINY).folder)
    assert list(model.evaluate(mixed)["per_point"]) == [*SKELETON.names, "eye"]
    model.min_score = 0
    found = {each.label: tuple(each.keypoints) for result in model.predict(images) for each in result}
    assert found == {"beetle": SKELETON.names, "grub": ("tail", "eye"), "stone": ()}
    model.write_predictions(images, tmp_path / "out", draw=True)
    written = json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]
    assert {each["category_id"]: len(each["keypoints"]) for each in written} == {1: 15, 2: 6, 3: 0}


def test_a_student_learns_points_from_unlabelled_images(run, data, tmp_path):
    write_beetles(tmp_path / "more", images=8, side=72)
    settings = TINY | {"unlabelled": tmp_path / "more/images", "steps": 4, "lr": 1e-5}
    student = foveal.distill(run, out=tmp_path / "student", **settings).folder
    assert "seen 8 of 8 unlabelled images" in (student / "train.log").read_text()
    assert foveal.load(student).evaluate(data)["per_point"].keys() == set(SKELETON.names)


def test_an_exported_file_predicts_alike_in_the_runtime(run, images, runtime, tmp_path):
    file = tmp_path / "model.onnx"
    assert foveal.export(run, file)["difference"] is not None
    program = "import foveal, sys; foveal.load(sys.argv[1]).write_predictions(*sys.argv[2:], draw=True)"
    runtime.run(program, *map(str, (file, images[0].parent, tmp_path / "out")))
    rows = [[float(row[key]) for key in ("x", "y", "score")] for row in table(tmp_path / "out/keypoints.csv")]
    wanted = np.concatenate([each.keypoints.reshape(-1, 3) for each in foveal.load(run).predict(images)])
    assert len(rows) and np.array(rows) == pytest.approx(wanted, abs=0.05)
