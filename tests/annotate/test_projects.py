"""A project's task, its batches, its changes and an audit's suspects, through a real server."""

import contextlib
import http.client
import os
import shutil

import pytest
from annotator import Server, edit, label, opened
from label_files import annotation, block, build, coco, photo, rle_of, stripes

import foveal
from foveal.datasets.reader import read_labelled
from foveal.datasets.store import StoredLabels

HEADER = "path,reason,label,suggestion,score,x,y,width,height"
PETS = dict.fromkeys(["cat/a.png", "cat/b.png", "dog/a.png"])


def saving(name, *objects, revision=0):
    own = [{"id": str(at), "class": 1, "accepted": True, **each} for at, each in enumerate(objects)]
    return {"name": name, "revision": revision, "done": True, "objects": own}


def test_the_page_chooses_the_task_until_a_label_would_be_lost(tmp_path):
    with Server(build(tmp_path / "pets", PETS)) as server:
        project = server.ask("GET", "project")
        assert (project["task"], project["is_new"], project["folder_classes"]) == ("instances", True, ["cat", "dog"])
        assert server.ask("PUT", "task", task="classify")["classes"] == []
        assert "no name may have it" in server.ask("POST", "classes", 400, name="cat|dog")["error"]
        project = server.ask("PUT", "task", task="detect")
        assert not project["is_new"]
        assert [each["id"] for each in project["formats"]] == ["coco", "yolo", "voc", "labelme", "dota"]

        server.ask("PUT", "labels", **saving("cat/a.png"))
        assert "cat/a.png" in server.ask("PUT", "task", 400, task="classify")["error"], "it is done, and has no class"
        server.ask("PUT", "task", task="segment")
        for wrong in ({"box": [1, 1, 2, 2]}, {"box": [1, 1, 2, 2], "mask": rle_of(block(1, 1, 2, 2))}):
            assert "class masks" in server.ask("PUT", "labels", 400, **saving("cat/b.png", wrong))["error"]
        server.ask("PUT", "labels", **saving("cat/b.png", {"mask": rle_of(block(1, 1, 2, 2))}))
        assert "stays segment" in server.ask("PUT", "task", 400, task="instances")["error"]
        assert server.ask("GET", "changes")["task"] == "segment"
    assert not (tmp_path / "pets-labels/model").exists(), "nothing was to be outlined"


def test_the_page_may_take_the_folders_as_classes(tmp_path):
    with Server(build(tmp_path / "pets", PETS)) as server:
        project = server.ask("PUT", "task", task="classify", import_folders=True)
        names = {each["id"]: each["name"] for each in project["classes"]}
        marks = server.ask("GET", "images")["marks"]
    assert {name: [names[at] for at in mark["classes"]] for name, mark in marks.items()} == {
        name: [name[:3]] for name in PETS
    }


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    files = dict.fromkeys(["a.png", "b.png", "c.png", "d.png"]) | {"cut.png": b"no image"}
    with Server(build(tmp_path_factory.mktemp("boxes") / "photos", files), "--task", "detect") as server:
        yield server


def test_the_first_class_gives_way_and_comes_back_for_a_script_that_uses_it(boxes):
    assert [each["name"] for each in boxes.ask("GET", "project")["classes"]] == ["object"]
    assert [each["name"] for each in boxes.ask("POST", "classes", name="cat")["classes"]] == ["cat"]
    boxes.ask("PUT", "labels", **saving("d.png", {"box": [1, 1, 2, 2]}))
    assert [each["name"] for each in boxes.ask("POST", "classes", name="dog")["classes"]] == ["object", "cat", "dog"]


def test_each_save_of_a_batch_has_its_own_result_and_shows_in_the_changes(boxes):
    version, box = boxes.ask("GET", "images")["version"], {"box": [1, 1, 2, 2]}
    saves = [saving("a.png", box), saving("b.png", box, revision=3), saving("c.png", {"box": [1, 1, 0, 2]})]
    results = boxes.ask("PUT", "labels/many", saves=[*saves, saving("cut.png"), saving("gone.png")])["results"]
    assert results.pop("a.png") == {"revision": 1}
    assert results.pop("b.png") == {"conflict": {"revision": 0, "done": False, "objects": [], "untouched": True}}
    assert "no area" in results["c.png"]["error"] and all(each["error"] for each in results.values())

    changes = boxes.ask("GET", "changes", since=version)
    assert changes["marks"] == {"a.png": {"done": True, "accepted": 1, "pending": 0, "revision": 1, "classes": [1]}}
    assert boxes.ask("GET", "changes", since=changes["version"])["marks"] == {}
    read = boxes.ask("POST", "labels/read", names=["a.png", "cut.png"])
    assert read["labels"] == {"a.png": boxes.ask("GET", "labels", name="a.png")}
    assert read["labels"]["a.png"]["objects"] == saves[0]["objects"]
    assert list(read["broken"]) == ["cut.png"]


def test_a_thumbnail_is_sent_again_only_once_its_image_has_changed(boxes):
    def fetched(tag=""):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", boxes.port, timeout=60)) as connection:
            connection.request("GET", "/api/image?name=c.png&side=6", headers={"If-None-Match": tag})
            answer = connection.getresponse()
            return answer.status, answer.headers["ETag"], answer.read()

    _, tag, content = fetched()
    assert fetched(tag) == (304, tag, b"")
    photo("another").save(path := f"{boxes.ask('GET', 'project')['images']}/c.png")
    os.utime(path, (1, 1))
    status, _, newer = fetched(tag)
    assert status == 200 and newer != content


def test_suspects_open_from_the_audited_data_and_their_marks_belong_to_their_list(tmp_path):
    data = build(tmp_path / "pets", PETS)
    rows = [
        f"{data}/dog/a.png,wrong class,dog,cat,0.9,,,,",
        f"{data}/cat/b.png,near copy,cat,{data}/cat/a.png,0.5,1,2,3,4",
        f"{data}/cat/b.png,outlier,cat,,0.2,,,,",
    ]
    build(tmp_path, {"audit/suspects.csv": "\n".join([HEADER, *rows]), "later.csv": "\n".join([HEADER, rows[0]])})
    with Server(data, "--suspects", tmp_path / "audit/suspects.csv") as server:
        project = server.ask("GET", "project")
        assert (project["task"], project["suspects"]) == ("classify", 3)
        server.ask("POST", "classes", id=project["classes"][0]["id"], name="lynx")
        server.ask("PUT", "suspects", name="dog/a.png", reviewed=True)
        server.ask("PUT", "suspects", name="cat/b.png", reviewed=True)
        server.ask("PUT", "suspects", name="cat/b.png", row=1, reviewed=False)
        server.ask("PUT", "suspects", 400, name="cat/b.png", row=0, reviewed=False)
        server.kill()

    shutil.move(data, moved := tmp_path / "moved/pets")
    shutil.move(tmp_path / "pets-labels", moved.parent)
    with Server(moved.with_name("pets-labels"), "--suspects", tmp_path / "audit") as server:
        assert [list(each.values()) for each in server.ask("GET", "suspects")["suspects"]] == [
            ["dog/a.png", "wrong class", "dog", "lynx", 0.9, None, True],
            ["cat/b.png", "near copy", "lynx", "cat/a.png", 0.5, [1, 2, 3, 4], False],
            ["cat/b.png", "outlier", "lynx", "", 0.2, None, True],
        ]
    with Server(moved, "--suspects", tmp_path / "later.csv") as server:
        assert [each["reviewed"] for each in server.ask("GET", "suspects")["suspects"]] == [False]


POLYGONS = {"annotations/all.json": coco(["a.png", "b.png", "c.png"], [annotation((1, 1, 5, 5))])}
AUDITED = {
    "yolo": ("detect", "data.yaml", {"labels/a.txt": "0 .5 .5 .5 .5", "data.yaml": "names: [cat]"}, None),
    "masks": ("segment", "", {f"masks/{name}.png": stripes(0, 255 * (name == "a")) for name in "abc"}, None),
    "coco": ("instances", "annotations/all.json", POLYGONS, None),
    "coco for its boxes": ("detect", "", POLYGONS, "detect"),
}


@pytest.mark.parametrize(("task", "given", "files", "recorded"), AUDITED.values(), ids=AUDITED)
def test_the_audited_data_gives_the_task_and_its_empty_images_are_done(task, given, files, recorded, tmp_path):
    data = build(tmp_path / "data", {f"images/{name}.png": None for name in "abc"} | files)
    build(tmp_path, {"suspects.csv": f"{HEADER}\n{data}/images/b.png,missing object,,cat,0.7,1,1,4,4"})
    build(tmp_path, {"audit.json": {"format": 1, "task": recorded}} if recorded else {})
    store = opened(data / given, suspects=tmp_path / "suspects.csv")[1]
    assert store.task == task
    assert [(mark["done"], mark["accepted"]) for mark in store.marks().values()] == [(True, 1), (True, 0), (True, 0)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("path,label\ncat/a.png,cat", "no columns path and reason"),
        (f"{HEADER}\n/elsewhere/fox/a.png,outlier,fox,,1,,,,", "names other images"),
        (f"{HEADER}\ncat/a.png,outlier,cat,,nan,,,,", "line 2: its score is 'nan'"),
        (f"{HEADER}\ncat/a.png,outlier,cat,,1,2,3,,", "line 2: its width is ''"),
    ],
)
def test_a_list_that_does_not_fit_is_refused_and_nothing_is_stored(text, words, tmp_path):
    build(tmp_path, {"suspects.csv": text})
    with pytest.raises(foveal.UsageError, match=words):
        opened(build(tmp_path / "pets", PETS), suspects=tmp_path / "suspects.csv")
    assert not list((tmp_path / "pets-labels").iterdir())


def test_a_copy_of_a_store_stays_as_it_was_and_finds_its_images(tmp_path):
    project = opened(build(tmp_path / "pets", PETS), task="classify")
    (tmp_path / "rounds/1").mkdir(parents=True)
    project[1].copy_to(tmp_path / "rounds/1/labels.sqlite")
    label(project, "cat/a.png", [("fox", {})])
    assert foveal.convert(tmp_path / "rounds/1", "folders", tmp_path / "out").facts["classes"] == ["cat", "dog"]
    assert len(list(tmp_path.glob("out/cat/*.png"))) == 2


def test_a_copy_of_a_store_trains_alike_and_holds_no_suggestions(tmp_path):
    names = [f"{name}.png" for name in "abcdef"]
    drawn = [annotation((1, 1, 5, 5), image=image) for image in (1, 2, 3)]
    store = opened(build(tmp_path / "data", dict.fromkeys(names) | {"labels.json": coco(names, drawn)}))[1]
    store.put_drawn_splits({"b.png": "val"})
    edit(store, "e.png", list.clear)
    guess = {"id": "guess", "class": 1, "accepted": False, "parts": [[[1, 1]] * 100_000]}
    store.save("f.png", StoredLabels([guess]), untouched=True)
    (tmp_path / "copy").mkdir()
    store.copy_to(copy := tmp_path / "copy/labels.sqlite")
    contents = [(each.name, each.split, len(each.read_labels().objects)) for each in read_labelled(copy).images]
    assert contents == [("a.png", None, 1), ("b.png", "val", 1), ("c.png", None, 1), ("d.png", None, 0)]
    assert copy.stat().st_size < store.path.stat().st_size / 4
