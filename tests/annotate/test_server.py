import contextlib
import dataclasses
import hashlib
import http.client
import io
import itertools
import json
import os
import random
import shutil
import sqlite3
import threading

import numpy as np
import pytest
from annotator import SQUARE, Server, opened, square, until
from label_files import rle_of
from photos import cli_result
from PIL import Image
from pycocotools import mask as coco

import foveal
from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.predict.crops import polygon_of

FIRST, SECOND, THIRD = (f"val-000{number}.png" for number in range(3))


def copy_of_val(shapes, folder):
    return shutil.copytree(shapes / "images/val", folder / "photos")


@pytest.fixture(scope="module")
def server(shapes, outline_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    images = copy_of_val(shapes, folder)
    shutil.copy(images / FIRST, folder / "secret.png")
    (images / "link.png").symlink_to(folder / "secret.png")
    (images / "notes.txt").write_text("private")
    (images / "cut.png").write_bytes((images / FIRST).read_bytes()[:300])
    with Server(images, "--run", outline_run) as running:
        running.ask("POST", "learning", paused=True)
        yield running


@pytest.mark.parametrize("name", ["../secret.png", "link.png", "notes.txt", "../photos-labels/labels.sqlite", "\0"])
def test_nothing_but_the_folders_own_images_is_served(server, name):
    assert server.ask("GET", "image", 422 if name == "link.png" else 404, name=name)["error"]
    assert server.raw("GET", "/page/../routes.py")[0] == server.raw("GET", "/page/%2e%2e/routes.py")[0] == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(server, headers):
    assert server.raw("GET", "/api/images", headers=headers)[0] == 403
    assert server.raw("GET", "/api/images", headers={"Origin": server.url[:-1]})[0] == 200


@pytest.mark.parametrize("path", ["/", "/api/images", "/nothing"])
@pytest.mark.parametrize("headers", [{}, {"Origin": "null"}], ids=["allowed", "refused"])
def test_every_answer_forbids_foreign_scripts_and_frames(server, path, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        answer = connection.getresponse().headers
    assert answer["Content-Security-Policy"].startswith("default-src 'self'; frame-ancestors 'none'")
    assert answer["X-Content-Type-Options"] == "nosniff"


def saving(**fields):
    return json.dumps({"name": THIRD, "revision": 0, "done": False, "objects": [square(**fields)]})


@pytest.mark.parametrize(
    ("request_line", "body", "status", "words"),
    [
        ("PUT /api/labels", "{", 400, "not valid JSON"),
        ("PUT /api/labels", "[" * 10**5, 400, "not valid JSON"),
        ("PUT /api/labels", "[]", 400, "not a JSON object"),
        ("PUT /api/labels", "{}", 400, "name"),
        ("PUT /api/labels", saving(parts=[SQUARE[:2]]), 400, "three or more"),
        ("PUT /api/labels", saving(parts=[[[0, float("nan")], *SQUARE]]), 400, "three or more"),
        ("PUT /api/labels", saving(**{"class": 99}), 400, "no class 99"),
        ("PUT /api/labels", saving(mask={"size": [1, 1], "counts": "!"}), 400, "mask"),
        ("PUT /api/labels", saving(box=None), 400, 'Object 1: "box" is'),
        ("PUT /api/labels", saving(accepted=1), 400, "true or false"),
        ("PUT /api/labels", saving(colour="red"), 400, "no key"),
        ("PUT /api/labels", saving().replace("{", '{"project": "other", ', 1), 412, "other labels"),
        ("POST /api/outline", json.dumps({"name": FIRST, "box": [1, 1, 0, 5]}), 400, "no area"),
        ("POST /api/outline", json.dumps({"name": FIRST, "box": {"x": 1}}), 400, "four numbers"),
        ("POST /api/outline", json.dumps({"name": FIRST, "box": [1, 1, 9, 9], "fixed": [1]}), 400, "points"),
        ("POST /api/outline", json.dumps({"name": FIRST, "box": [1, 1, 9, 9], "detail": "x"}), 400, "detail"),
        ("POST /api/classes", json.dumps({"name": "Background"}), 400, "cannot be a class"),
        ("POST /api/classes", json.dumps({"name": "object"}), 400, "already"),
        (
            "PUT /api/labels",
            saving().replace('"parts"', '"first"').replace("[[[", "[[").replace("]]]", "]]"),
            400,
            "parts",
        ),
        ("PUT /api/labels/many", json.dumps({"saves": [{}]}), 400, "each with a name"),
        ("PUT /api/labels/many", json.dumps({"saves": [{"name": THIRD}] * 2}), 400, "same image"),
        ("POST /api/labels/read", json.dumps({"names": [FIRST] * 5001}), 400, "up to 5,000"),
        ("PUT /api/task", json.dumps({"task": "outline"}), 400, "one of"),
        ("PUT /api/suspects", json.dumps({"name": FIRST, "reviewed": True}), 400, "not among"),
        ("GET /api/changes?since=x", None, 400, "since"),
        ("POST /api/export", json.dumps({"format": "csv"}), 400, "one of"),
        ("POST /api/classes", json.dumps({"name": "a", "colour": "url(x)"}), 400, "#rrggbb"),
        ("POST /api/classes", json.dumps({"id": None, "name": "a"}), 400, "no class"),
        ("POST /api/classes", "{}", 400, "name"),
        ("POST /api/learning", json.dumps({"version": 77}), 400, "no version"),
        ("POST /api/export", json.dumps({"format": ["coco"]}), 400, "one of"),
        (f"GET /api/image?name={FIRST}&side=-4", None, 400, "side"),
        ("DELETE /api/labels", None, 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_request_gets_a_clear_4xx(server, request_line, body, status, words):
    answer = server.raw(*request_line.split(), body)
    assert answer[0] == status
    assert words in json.loads(answer[1])["error"]
    assert server.objects(THIRD) == []


def test_oversized_and_form_requests_are_refused(server):
    assert server.raw("PUT", "/api/labels", headers={"Content-Length": str(10**9)})[0] == 413
    assert server.raw("POST", "/api/export", "{}", {"Content-Type": "text/plain"})[0] == 415


def test_a_broken_image_is_marked_and_stops_nothing(server):
    assert "truncated" in server.ask("GET", "image", 422, name="cut.png", side=128)["error"]
    assert "cut.png" in server.ask("GET", "images")["broken"]
    assert Image.open(io.BytesIO(server.raw("GET", f"/api/image?name={FIRST}&side=32")[1])).size == (32, 32)


def test_a_stale_save_is_refused_with_what_is_there(server):
    server.save(SECOND, [square("mine")])
    clash = server.ask("PUT", "labels", 409, name=SECOND, revision=0, done=False, objects=[square("theirs")])
    assert clash["objects"] == server.objects(SECOND) == [square("mine")]


def test_a_second_server_on_the_same_labels_is_refused(server, capsys):
    code, _, said = cli_result(capsys, "annotate", server.ask("GET", "project")["images"], "--no-browser", "--port", 0)
    assert code == 2 and "in use by another foveal" in said


def test_any_other_address_needs_the_token(shapes, outline_run, tmp_path):
    with Server(copy_of_val(shapes, tmp_path), "--run", outline_run, "--host", "0.0.0.0") as server:
        token = server.said.partition("token=")[2].split()[0]
        assert [server.raw("GET", path)[0] for path in ("/", "/api/images", "/?token=%C3%A9")] == [401] * 3
        assert server.raw("GET", "/api/images", headers={"Authorization": "Bearer wrong"})[0] == 401
        assert server.raw("GET", "/api/images", headers={"Authorization": f"Bearer {token}"})[0] == 200
        assert server.raw("GET", f"/?token={token}")[0] == 303
        assert server.raw("GET", "/", headers={"Cookie": f"foveal-{server.port}={token}"})[0] == 200


def objects_of_save(task, number):
    """The objects of the save with this number, which tell it from all others."""
    painted = np.zeros((128, 128), bool)
    painted.flat[: number + 1] = True
    place = {"detect": {"box": [1, 1, 5, number + 1]}, "segment": {"mask": rle_of(painted)}, "classify": {}}
    return [{"id": str(number), "class": 1, "accepted": True, **place.get(task, {"parts": [SQUARE]})}]


@pytest.mark.parametrize("task", ["classify", "detect", "segment", "instances"])
def test_a_kill_loses_no_acknowledged_edit_and_no_part_of_a_batch(task, shapes, request, tmp_path):
    images, chance = copy_of_val(shapes, tmp_path), random.Random(task)
    alone, *batch = sorted(path.name for path in images.iterdir())
    flags = ["--run", request.getfixturevalue("outline_run")] if task == "instances" else ["--task", task]
    acknowledged = {"alone": 0, "batch": 0}

    def save(name, revision):
        return {"name": name, "revision": revision, "done": True, "objects": objects_of_save(task, revision + 1)}

    def stored_revision(names, least):
        with contextlib.closing(opened(images)[1]) as store:
            stored = [store.labels(name) for name in names]
        revision, *others = {each.revision for each in stored}
        assert not others, "a batch is kept whole or not at all"
        assert revision in (least, least + 1)
        assert all(each.objects == objects_of_save(task, revision) for each in stored)
        return revision

    for start in range(2):
        server = Server(images, *flags)
        if task == "classify" and not start:
            server.ask("POST", "classes", name="cat")
        killer = threading.Timer(chance.uniform(0, 0.1), server.kill)
        with pytest.raises((OSError, http.client.HTTPException)):
            for turn in itertools.count():
                acknowledged["alone"] = server.ask("PUT", "labels", **save(alone, acknowledged["alone"]))["revision"]
                answer = server.ask("PUT", "labels/many", saves=[save(name, acknowledged["batch"]) for name in batch])
                acknowledged["batch"] = answer["results"][batch[0]]["revision"]
                if turn == 1:
                    killer.start()
        killer.join()
        acknowledged["alone"] = stored_revision([alone], acknowledged["alone"])
        acknowledged["batch"] = stored_revision(batch, acknowledged["batch"])
    assert min(acknowledged.values()) >= 4


def true_objects(shapes, split):
    """Each image's name, with its objects as a person would have drawn them."""
    for image in read_labelled(shapes).images:
        if image.split == split:
            rings = [polygon_of(each).tolist() for each in image.read_labels().objects]
            yield image.files[0].name, [square(str(at), parts=[ring]) for at, ring in enumerate(rings)]


def test_offline_it_starts_by_hand_learns_takes_over_and_rolls_back(shapes, tmp_path):
    images = shutil.copytree(shapes / "images/train", tmp_path / "photos")
    digests = {path: hashlib.sha256(path.read_bytes()).digest() for path in images.iterdir()}
    offline, box = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}, [10, 10, 60, 60]
    with Server(images, env=offline, full_priority=True) as server:
        assert server.ask("POST", "outline", name="train-0000.png", box=box)["source"] == "hand"
        for name, objects in true_objects(shapes, "train"):
            server.save(name, objects[-1:], done=True)
        until(lambda: server.ask("GET", "learning")["proposer"] == "model", 300)
        server.ask("POST", "learning", paused=True)
        learned = until(lambda: not (status := server.ask("GET", "learning"))["busy"] and status)
        assert learned["objects"] >= 8
        assert server.ask("POST", "outline", name="train-0000.png", box=box)["source"] == "model"
        server.ask("POST", "learning", version=0)
        until(lambda: server.ask("GET", "learning")["proposer"] == "hand")
        server.ask("POST", "learning", version=learned["version"])
        until(lambda: server.ask("GET", "learning")["proposer"] == "model")
    assert (
        foveal.load(tmp_path / "photos-labels/model").evaluate(shapes)["iou"] > 0.6
    )  # a disc in each box scores 0.587
    assert digests == {path: hashlib.sha256(path.read_bytes()).digest() for path in images.iterdir()}
    with Server(images, env=offline) as server:
        status = server.ask("GET", "learning")
        assert (status["proposer"], status["paused"], status["version"]) == ("model", True, learned["version"])


def test_predictions_count_only_once_accepted_and_done_in_training_and_exports(shapes, outline_run, tmp_path):
    images, labels = copy_of_val(shapes, tmp_path), json.loads((shapes / "annotations/instances_val.json").read_text())
    labels["annotations"] = [each | {"score": 0.5} for each in labels["annotations"]]
    labels["categories"][0]["name"] = "=<b>1</b>"
    (tmp_path / "predicted").mkdir()
    (predictions := tmp_path / "predicted/annotations.json").write_text(text := json.dumps(labels))
    store = tmp_path / "predicted/annotations-corrected"

    with Server(images, "--run", outline_run, "--labels", predictions) as server:
        assert str(store) in server.said
        with pytest.raises(foveal.UsageError, match="no image that is marked done"):
            foveal.train("instances", store, out=tmp_path / "none", pretrained=False)
        one, *others = server.objects(FIRST)
        assert others and not any(each["accepted"] for each in (one, *others))
        server.save(FIRST, [one | {"accepted": True}, *others], done=True)
        server.save(SECOND, [square()], done=True)
        server.save(THIRD, [square()], done=False)
        exports = [server.ask("POST", "export", format=to)["folder"] for to in ("coco", "labelme", "yolo", "masks")]
        assert server.ask("POST", "export", format="coco", unfinished=True)["images"] == 3

    drawn = coco.decode(coco.frPyObjects([np.ravel(SQUARE).tolist()], 128, 128))[..., 0]
    for data in (store, *exports):
        read = read_labelled(data)
        found = [[masks.decode(each.rle) for each in image.read_labels().objects] for image in read.images]
        assert np.array_equal(found, [[coco.decode(labels["annotations"][0]["segmentation"])], [drawn]])
        assert "=<b>1</b>" in read.classes
    assert predictions.read_text() == text
    settings = {"model": "test_resnet", "pretrained": False, "steps": 1, "batch_size": 1}
    assert foveal.train("instances", store, out=tmp_path / "run", **settings).steps == 1


@pytest.mark.parametrize("to", ["coco", "labelme", "yolo", "masks"])
def test_labels_among_the_images_are_imported_whole_and_once(to, shapes, tmp_path):
    foveal.convert(shapes / "annotations/instances_val.json", to, tmp_path / "data")
    photos, store = opened(tmp_path / "data")
    assert len(photos.names) == 7, "masks are no images to label"
    for old, new in zip(read_labelled(tmp_path / "data").images, read_labelled(store.path).images, strict=True):
        assert [each.rle for each in old.read_labels().objects] == [each.rle for each in new.read_labels().objects]
    assert opened(tmp_path / "data", import_from=tmp_path / "data")[1].labels(photos.names[0]).revision == 1


def test_labels_of_a_namesake_are_not_taken_and_a_refused_import_writes_nothing(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "images/val/val-0000.png").rename(data / "images/val/train-0000.png")
    val = data / "annotations/instances_val.json"
    val.write_text(val.read_text().replace("val-0000", "train-0000"))
    store = opened(data / "images/train", labels=data)[1]
    own = read_labelled(shapes).images[0].read_labels().objects
    assert [each["mask"] for each in store.labels("train-0000.png").objects] == [each.rle for each in own]
    with pytest.raises(foveal.UsageError, match="holds the labels of"):
        opened(data / "images/val", labels=data)
    assert len(store.marks()) == 41


def test_newer_predictions_replace_only_those_that_nobody_touched(shapes, outline_run, tmp_path):
    images, boxes = copy_of_val(shapes, tmp_path), json.loads((shapes / "annotations/instances_val.json").read_text())

    def imported(annotations):
        (tmp_path / "boxes.json").write_text(json.dumps(boxes | {"annotations": annotations}))
        foveal.load(outline_run).write_predictions(images, tmp_path / "out", boxes=tmp_path / "boxes.json")
        return opened(images, import_from=tmp_path / "out/annotations.json")[1]

    store = imported([each for each in boxes["annotations"] if each["image_id"] < 2])
    assert [(mark["done"], mark["accepted"]) for mark in store.marks().values()] == [(False, 0)] * 2
    store.save(FIRST, dataclasses.replace(store.labels(FIRST), objects=store.labels(FIRST).objects[:1]))
    store = imported([each | {"bbox": [1, 1, 9, 9]} for each in boxes["annotations"]])
    assert len(store.labels(FIRST).objects) == 1 and len(store.marks()) == 7
    assert np.max(store.labels(SECOND).objects[0]["parts"]) < 11


def test_only_a_class_without_objects_can_be_removed(server):
    server.save("val-0004.png", [square()])
    added = server.ask("POST", "classes", name="typo")["classes"][-1]["id"]
    server.save("val-0005.png", [square(**{"class": added})])
    assert "val-0005.png" in server.ask("POST", "classes", 400, id=added, remove=True)["error"]
    server.save("val-0005.png", [])
    assert [each["name"] for each in server.ask("POST", "classes", id=added, remove=True)["classes"]] == ["object"]


def test_labels_move_with_their_images_and_fit_no_others(shapes, tmp_path):
    foveal.convert(shapes / "annotations/instances_val.json", "coco", tmp_path / "old/data")
    opened(tmp_path / "old/data")[1].close()
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert len(read_labelled(moved / "data-labels").images) == 7
    with pytest.raises(foveal.UsageError, match="holds the labels of"):
        opened(shapes / "images/train", labels=moved / "data-labels")


def test_a_later_format_and_a_damaged_file_are_refused(shapes, tmp_path):
    path = opened(copy_of_val(shapes, tmp_path))[1].path
    with pytest.raises(foveal.UsageError, match="photos-labels: pass that"):
        read_labelled(tmp_path / "photos")
    sqlite3.connect(path).execute("PRAGMA user_version = 5").connection.close()
    with pytest.raises(foveal.UsageError, match="Upgrade foveal"):
        read_labelled(path)
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(foveal.UsageError, match="cannot be opened"):
        read_labelled(path)
