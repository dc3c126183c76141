"""Keypoints in a real browser: a skeleton is defined, and points are placed and corrected."""

import numpy as np
import pytest
from annotator import Server
from browsers import needs_chromium
from PIL import Image
from playwright.sync_api import expect

from foveal.datasets import Need
from foveal.datasets.reader import read_labelled

NAMES = [f"{number}.png" for number in range(4)]
POINTS = ["nose", "left_ear", "right_ear", "tail"]

pytestmark = needs_chromium


def photos(folder):
    (folder := folder / "photos").mkdir()
    for name in NAMES:
        Image.new("RGB", (200, 120), "grey").save(folder / name)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(photos(folder := tmp_path_factory.mktemp("points")), "--task", "keypoints") as running:
        for name, points in {"mouse": POINTS, "fish": ["fin", "tail", "nose"]}.items():
            skeleton = {"points": [{"name": each} for each in points], "edges": [[0, 1]]}
            running.ask("POST", "classes", name=name, skeleton=skeleton)
        running.labels = folder / "photos-labels"
        yield running


def stored(tab, name, count=1):
    """For each object, the points of its class by their names, in whole pixels, and any box of its own."""
    tab.saved(count)
    skeletons = {each["id"]: each["skeleton"]["points"] for each in tab.server.ask("GET", "project")["classes"]}

    def described(item):
        points = {each["name"]: item["keypoints"].get(each["id"]) for each in skeletons[item["class"]]}
        given = points | {"box": item.get("box")}
        return {key: np.round(value).tolist() for key, value in given.items() if value}

    return [described(each) for each in tab.server.objects(name)]


def mouse(server, **fields):
    (own, _) = server.ask("GET", "project")["classes"]
    spots = [[50, 40, 2], [70, 30, 2], [70, 50, 2], [120, 40, 2]]
    keypoints = {point["id"]: spot for point, spot in zip(own["skeleton"]["points"], spots, strict=True)}
    return {"id": "a", "class": own["id"], "accepted": True, "keypoints": keypoints, **fields}


def test_points_are_placed_in_order_with_skips_hidden_points_and_undo(server, open_tab):
    tab = open_tab(server, name := NAMES[0])
    hint = expect(tab.page.locator("#hint"))
    hint.to_contain_text("Click nose (1 of 4)")
    tab.click((50, 40))
    tab.press("s")
    hint.to_contain_text("Click right_ear (3 of 4)")
    tab.press("Control+z")
    tab.click((51, 40))  # within reach of the nose, which stays where it is
    tab.press("x", "s")
    tab.click((10, 10))
    assert stored(tab, name) == [{"nose": [50, 40, 2], "left_ear": [51, 40, 1], "tail": [10, 10, 2]}]
    tab.press("Control+z")
    hint.to_contain_text("Click tail (4 of 4)")
    tab.page.keyboard.down("Shift")
    tab.click((120, 40))
    tab.page.keyboard.up("Shift")
    first = {"nose": [50, 40, 2], "left_ear": [51, 40, 1], "tail": [120, 40, 1]}

    tab.press("2", "n", "s")  # a fish with no fin, on top of the mouse
    tab.click((80, 42))
    tab.press("Enter", "1", "b")
    tab.drag((140, 70), (190, 110))
    tab.click((150, 80))
    tab.press("Backspace")
    tab.click((160, 90))
    assert stored(tab, name, 3) == [first, {"tail": [80, 42, 2]}, {"nose": [160, 90, 2], "box": [140, 70, 50, 40]}]
    expect(tab.page.locator("#objects small")).to_have_text(["3 of 4", "1 of 3", "1 of 4"])

    tab.press("Escape", "p")
    tab.click((100, 44))
    tab.page.click("#points li:has-text('right_ear')")
    tab.click((60, 50))
    assert stored(tab, name, 3)[0] == first | {"right_ear": [60, 50, 2]}


def test_points_and_the_box_are_corrected_and_a_relabelled_object_loses_none(server, open_tab):
    server.save(name := NAMES[1], [mouse(server)], done=True)
    tab = open_tab(server, name)
    tab.drag((120, 40), (130, 60))
    tab.click((70, 30), button="right")
    tab.click((100, 50), button="right")  # which misses every point
    tab.click((100, 50))
    tab.drag((100, 50), (110, 60))
    points = {"nose": [60, 50, 2], "right_ear": [80, 60, 2], "tail": [140, 70, 2]}
    assert stored(tab, name) == [points]

    # The page has the box where training has it.
    trained = next(each for each in read_labelled(server.labels, need=Need.KEYPOINTS).images if each.name == name)
    left, top, right, bottom = trained.read_labels().objects.xyxy[0]
    tab.drag((right, bottom), (180, 100))
    tab.saved(1)
    assert server.objects(name)[0]["box"] == pytest.approx([left, top, 180 - left, 100 - top], abs=0.3)
    tab.press("r")
    assert stored(tab, name) == [points]

    tab.press("2")
    assert stored(tab, name) == [{"nose": [60, 50, 2], "tail": [140, 70, 2]}]
    expect(tab.page.locator("#toasts")).to_contain_text("fish lacks 1 point")
    tab.press("1")
    assert stored(tab, name) == [points]
    tab.page.click("#points li:has-text('tail') >> text=visible")
    tab.page.click("#points li:has-text('nose') >> text=×")
    assert stored(tab, name) == [{"right_ear": [80, 60, 2], "tail": [140, 70, 1]}]
    tab.click((80, 60), button="right")
    tab.click((140, 70), button="right")
    assert stored(tab, name, 0) == []


def test_two_tabs_edits_of_other_points_are_merged_and_a_corrected_suggestion_is_accepted(server, open_tab):
    server.save(name := NAMES[2], [suggested := mouse(server, accepted=False, score=0.8)])
    tab = open_tab(server, name)
    tab.hold("changes")
    *kept, _ = suggested["keypoints"].items()
    server.save(name, [suggested | {"keypoints": dict(kept), "edits": 3}])
    tab.drag((50, 40), (40, 45))
    expect(tab.page.locator("#toasts")).to_contain_text("merged in")
    assert stored(tab, name) == [{"nose": [40, 45, 2], "left_ear": [70, 30, 2], "right_ear": [70, 50, 2]}]
    assert server.objects(name)[0]["accepted"]


def test_a_new_project_gets_a_skeleton_whose_edits_move_no_label(tmp_path, open_tab):
    with Server(photos(tmp_path)) as server:
        tab = open_tab(server, task="keypoints")
        page = tab.page

        def save():
            page.click("#skeleton-save")
            expect(page.locator("#skeleton")).to_be_hidden()

        tab.click((10, 10))  # with no skeleton yet, that opens its dialog
        page.keyboard.type("nose\nera, tail")
        tab.press("Enter")
        for position in (0, 1, 0, 2, 1, 2, 2, 1):  # the last two part what the two before have joined
            page.locator("#diagram g").nth(position).click()
        save()
        tab.add_class("mouse")
        for spot in [(50, 40), (70, 30), (120, 40)]:
            tab.click(spot)
        assert stored(tab, NAMES[0]) == [{"nose": [50, 40, 2], "era": [70, 30, 2], "tail": [120, 40, 2]}]

        tab.press("t")
        page.fill("#point-rows li:nth-child(2) input", "nose")
        page.click("#skeleton-save")
        expect(page.locator("#skeleton-error")).to_contain_text("Two points are both nose")
        page.fill("#point-rows li:nth-child(2) input", "<b>ear</b>")
        page.click("#point-rows li:nth-child(2) [title=Earlier]")
        page.click("#point-rows li:nth-child(3) [title=Remove]")
        save()
        expect(page.locator("#points .name")).to_have_text(["<b>ear</b>", "nose"])
        tab.press("t")
        page.keyboard.type("paw, tail")
        save()
        tab.press("m")
        tab.saved(1)

        read = read_labelled(tmp_path / "photos-labels", need=Need.KEYPOINTS)
        assert (read.classes[1:], read.skeletons[1].names) == (["mouse"], ("<b>ear</b>", "nose", "paw", "tail"))
        assert read.skeletons[1].edges == ((1, 0),)
        expected = [[70, 30, 2], [50, 40, 2], [0, 0, 0], [120, 40, 2]]
        assert read.images[0].read_labels().objects.keypoints[0].round().tolist() == expected
