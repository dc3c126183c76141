"""The queue of an audit's suspects, in headless Chromium."""

import contextlib
import csv
import json

import numpy as np
import pytest
from annotator import Server
from browsers import needs_chromium
from grids import Grid, classes_of_done
from PIL import Image
from playwright.sync_api import expect

SIZE = (200, 160)
LEFT, RIGHT, BELOW = [10, 10, 60, 50], [120, 20, 60, 50], [60, 100, 70, 40]
FISH, SHARK = 1, 2

pytestmark = needs_chromium


def write_images(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", SIZE, (30 * number, 90, 120)).save(folder / name)


@contextlib.contextmanager
def reviewing(data, task, rows):
    """A server with these suspects, each (image, reason, label, suggestion, box), from the likeliest down."""
    with (path := data.with_name("suspects.csv")).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "reason", "label", "suggestion", "score", "x", "y", "width", "height"])
        for rank, (name, reason, label, suggestion, box) in enumerate(rows):
            other = data / suggestion if reason == "near copy" else suggestion
            writer.writerow([data / name, reason, label, other, 0.9 - rank / 20, *(box or [""] * 4)])
    with Server(data, "--task", task, "--suspects", path) as server:
        yield server


@pytest.fixture
def scenes(tmp_path):
    """Four images, each with a fish on the left and a shark on the right."""
    names = [f"{letter}.png" for letter in "abcd"]
    write_images(data := tmp_path / "data", names)
    annotations = [
        {"image_id": image, "category_id": kind, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
        | {"id": 2 * image + kind, "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
        for image in range(len(names))
        for kind, (x, y, w, h) in ((FISH, LEFT), (SHARK, RIGHT))
    ]
    coco = {
        "images": [{"id": at, "file_name": name, "width": SIZE[0], "height": SIZE[1]} for at, name in enumerate(names)],
        "categories": [{"id": FISH, "name": "fish"}, {"id": SHARK, "name": "shark"}],
        "annotations": annotations,
    }
    (data / "annotations.json").write_text(json.dumps(coco))
    return data


def asks(tab, sentence, reviewed):
    expect(tab.page.locator("#review-tally")).to_contain_text(f"{reviewed} of")
    expect(tab.page.locator("#review-sentence")).to_have_text(sentence)
    expect(tab.page.locator("#review-bar")).to_have_attribute("aria-busy", "false")
    expect(tab.page.locator("#saving")).to_have_text("Saved")


def reviewed_on(server):
    return {each["name"] for each in server.ask("GET", "suspects")["suspects"] if each["reviewed"]}


def test_classes_are_relabelled_only_by_the_user(tmp_path, open_tab):
    names = [f"{kind}/{number}.png" for kind in ("glass", "metal", "paper") for number in range(3)]
    write_images(data := tmp_path / "data", names)
    rows = [
        ("metal/1.png", "wrong class", "metal", "glass", None),
        ("glass/0.png", "wrong class", "glass", "paper", None),
        ("paper/2.png", "near copy", "paper", "metal/0.png", None),
    ]
    with reviewing(data, "classify", rows) as server:
        tab, given = open_tab(server), {name: name.partition("/")[0] for name in names}
        asks(tab, "Labelled metal, but it looks like glass", 0)
        expect(tab.page.locator("#enlarged p")).to_have_text("metal/1.png")
        examples = tab.page.eval_on_selector_all("#beside img", "(all) => all.map((each) => each.title)")
        assert examples == ["metal/0.png", "metal/2.png", "glass/1.png", "glass/2.png"]
        tab.press("Enter", "y")
        asks(tab, "Labelled glass, but it looks like paper", 1)
        assert classes_of_done(server) == given | {"metal/1.png": "glass"}

        tab.press("Control+z")
        asks(tab, "Labelled metal, but it looks like glass", 0)
        assert (classes_of_done(server), reviewed_on(server)) == (given, set())
        tab.press("3", "k")
        asks(tab, "Labelled glass, but it looks like paper", 1)
        tab.press("k")
        asks(tab, copy := "Labelled paper, and nearly the same as the image on the right", 2)

        tab.page.reload()
        asks(tab, copy, 2)
        expect(tab.page.locator("#beside h2")).to_contain_text("metal")
        assert "name=metal%2F0.png" in tab.page.get_attribute("#beside img", "src")
        tab.press("y", "k")
        asks(tab, copy, 3)
        assert classes_of_done(server) == given | {"metal/1.png": "paper"}
        assert reviewed_on(server) == {row[0] for row in rows}

        tab.page.click("#leave-review")
        tab.ready()
        expect(Grid(tab).tiles).to_have_count(len(names))


def test_each_suggestion_about_a_box_is_taken_with_one_key(scenes, open_tab):
    moved = [130, 35, 60, 50]
    rows = [
        ("c.png", "wrong class", "shark", "fish", RIGHT),
        ("a.png", "missing object", "", "shark", BELOW),
        ("c.png", "extra object", "fish", "", LEFT),
        ("b.png", "misplaced object", "shark", "shark", moved),
        ("d.png", "extra object", "fish", "", RIGHT),  # where the labels have a shark
    ]
    with reviewing(scenes, "detect", rows) as server:
        tab = open_tab(server)
        asks(tab, "Labelled shark, but it looks like fish", 0)
        mark = tab.page.locator("#mark").bounding_box()
        centre = [mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2]
        assert centre == pytest.approx(tab.at(np.array([150, 45])), abs=1)
        tab.press("y")
        asks(tab, "Not labelled, but it looks like shark", 1)
        assert [each["reviewed"] for each in server.ask("GET", "suspects")["suspects"]] == [True] + [False] * 4
        tab.press("y")
        asks(tab, "Labelled fish, but the model sees nothing there", 2)
        tab.press("y")
        asks(tab, "Labelled shark, but the model would put it at the dashed box", 3)
        tab.press("y")
        asks(tab, stale := "Labelled fish, but the model sees nothing there", 4)
        expect(tab.page.locator("#take")).to_be_hidden()
        tab.press("y", "k")
        asks(tab, stale, 5)

        boxes = {name: [(each["class"], each["box"]) for each in server.objects(name)] for name in reviewed_on(server)}
        assert boxes == {
            "a.png": [(FISH, LEFT), (SHARK, RIGHT), (SHARK, BELOW)],
            "b.png": [(FISH, LEFT), (SHARK, moved)],
            "c.png": [(FISH, RIGHT)],
            "d.png": [(FISH, LEFT), (SHARK, RIGHT)],
        }
        assert all(mark["done"] for mark in server.ask("GET", "images")["marks"].values())


def test_a_missing_polygon_is_shown_before_it_is_accepted(scenes, open_tab):
    rows = [("a.png", "missing object", "", "shark", BELOW), ("b.png", "wrong class", "fish", "shark", LEFT)]
    with reviewing(scenes, "instances", rows) as server:
        tab = open_tab(server)
        asks(tab, "Not labelled, but it looks like shark", 0)
        tab.press("y")
        expect(tab.page.locator("#take")).to_contain_text("Accept the outline")
        tab.press("k")
        expect(tab.page.locator("#toasts")).to_contain_text("left out of training")
        tab.press("y")
        asks(tab, second := "Labelled fish, but it looks like shark", 1)
        tab.press("y")
        asks(tab, second, 2)

        labels = server.ask("GET", "labels", name="a.png")
        added = labels["objects"][2]
        assert (labels["done"], added["class"], added["accepted"]) == (True, SHARK, True)
        assert np.ptp(added["parts"][0], axis=0).tolist() == BELOW[2:]
        assert [each["class"] for each in server.objects("b.png")] == [SHARK, SHARK]


def test_a_wrong_mask_is_corrected_with_the_brush(scenes, open_tab):
    rows = [("a.png", "wrong mask", "background", "shark", BELOW), ("b.png", "outlier", "", "", None)]
    with reviewing(scenes, "segment", rows) as server:
        tab, before = open_tab(server), server.objects("a.png")
        asks(tab, "Labelled background inside the mark, but it looks like shark", 0)
        tab.drag(np.array([70, 120]), np.array([120, 120]))  # the brush has the class that is suggested
        expect(tab.page.locator("#keep")).to_contain_text("Keep my changes")
        tab.press("k")
        asks(tab, "Unlike the other images", 1)
        expect(tab.page.locator("#mark")).to_be_hidden()

        labels = server.ask("GET", "labels", name="a.png")
        masks = [{each["class"]: each["mask"] for each in objects} for objects in (before, labels["objects"])]
        assert labels["done"] and masks[0][FISH] == masks[1][FISH] and masks[0][SHARK] != masks[1][SHARK]
