"""Rounds and given runs suggest rotated boxes and keypoints. The models are tiny, and learn a few images by heart."""

import json
import shutil

import numpy as np
import pytest
import shapely
from annotator import Server, opened
from label_files import build
from looping import settled, train_config
from shapely import affinity

import foveal
from foveal.datasets.generated import write_harbours
from foveal.tasks.keypoints.demo import SKELETON, write_beetles

SETTINGS = {"steps": 100, "val_every": 1000, "zoom": 1, "colour": 0, "mosaic": 0, "batch_size": 3}
NEW = "new.png"


def with_a_new_copy(write, folder):
    """Labelled data with an unlabelled copy of its first image, and that image's annotations."""
    write(data := folder / "data", images=5, side=64)
    content = json.loads(next(data.glob("annotations/*train.json")).read_text())
    first = content["images"][0]
    shutil.copy(data / "images/train" / first["file_name"], data / NEW)
    return data, [each for each in content["annotations"] if each["image_id"] == first["id"]]


def trained(server):
    server.ask("POST", "training", start=True)
    status = settled(server)
    assert not status["error"] and not status["suggesting"]["error"], status
    return status["rounds"][-1]


def test_a_round_on_rotated_boxes_suggests_rotated_boxes(tmp_path):
    data, truth = with_a_new_copy(write_harbours, tmp_path)
    with Server(data, *train_config(tmp_path, **SETTINGS), full_priority=True) as server:
        trained(server)
        best = max(server.objects(NEW), key=lambda each: each["score"])
    x, y, width, height = best["box"]
    found = affinity.rotate(shapely.box(x, y, x + width, y + height), best["angle"])
    true = shapely.polygons(np.reshape([each["corners"] for each in truth], (-1, 4, 2)))
    assert (shapely.area(found & true) / shapely.area(found | true)).max() > 0.6


def test_a_round_and_then_its_run_suggest_keypoints_that_outlast_edits_of_the_skeleton(tmp_path):
    data, truth = with_a_new_copy(write_beetles, tmp_path)
    true = np.reshape([each["keypoints"] for each in truth], (len(truth), -1, 3))[..., :2]

    def miss(server, names):
        """The median distance in pixels between the best suggestion's points of these names and the true ones."""
        (beetle,) = server.ask("GET", "project")["classes"]
        ids = {each["name"]: each["id"] for each in beetle["skeleton"]["points"]}
        best = max(server.objects(NEW), key=lambda each: each["score"])
        found = np.array([best["keypoints"][ids[name]][:2] for name in names])
        return np.median(np.linalg.norm(found - true, axis=2), axis=1).min()

    with Server(data, *train_config(tmp_path, **SETTINGS, rotate=0, width=48), full_priority=True) as server:
        (beetle,) = server.ask("GET", "project")["classes"]
        server.ask("POST", "training", start=True)
        head, *others = beetle["skeleton"]["points"]
        server.ask("POST", "classes", id=beetle["id"], skeleton={"points": [*others[::-1], head | {"name": "face"}]})
        (round,) = settled(server)["rounds"]
        assert round["metric"] == "keypoint_ap"
        assert miss(server, ["face", *SKELETON.names[1:]]) < 3

    (photos := tmp_path / "photos").mkdir()
    shutil.copy(data / NEW, photos)
    with Server(photos, "--run", run := tmp_path / "data-labels/rounds/round-1", full_priority=True) as server:
        assert not settled(server)["suggesting"]["error"]
        assert miss(server, SKELETON.names) < 3
    with pytest.raises(foveal.UsageError, match="proposes keypoints, and the task is detect"):
        opened(photos, run=run, task="detect", labels=tmp_path / "boxes")


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_given_run_sets_the_task_and_the_classes_of_a_new_project_only(task, runs, tmp_path):
    photos = build(tmp_path / "photos", {NEW: None})
    store = opened(photos, run=runs[task])[1]
    names = [name for name in foveal.load(runs[task]).classes if name != "background"]
    assert (store.task, [each["name"] for each in store.classes()]) == (task, names)
    store.remove_class(1)
    assert [each["name"] for each in opened(photos, run=runs[task])[1].classes()] == names[1:]
