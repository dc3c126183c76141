"""Rotated boxes in a real browser. Their corners are checked as training reads them."""

import numpy as np
import pytest
import shapely
from annotator import Server
from browsers import needs_chromium
from PIL import Image
from playwright.sync_api import expect
from shapely import affinity

from foveal.datasets import Need
from foveal.datasets.reader import read_labelled

NAMES = [f"{number}.png" for number in range(3)]
KNOB = 26
"""How many CSS pixels the knob stands off its box."""

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (photos := tmp_path_factory.mktemp("rotated") / "photos").mkdir()
    for name in NAMES:
        Image.new("RGB", (200, 120), "grey").save(photos / name)
    with Server(photos, "--task", "detect") as running:
        running.labels = photos.with_name("photos-labels")
        yield running


def turned(points, degrees, about):
    """Points turned clockwise on the screen, whose y goes down."""
    return shapely.get_coordinates(affinity.rotate(shapely.MultiPoint(points), degrees, about))


def place(tab, name, count=1):
    tab.saved(count)
    return [pytest.approx([*each["box"], each.get("angle")], abs=0.4) for each in tab.server.objects(name)]


def trained_corners(tab, name):
    tab.press("m")
    expect(tab.page.locator("#done")).to_have_attribute("aria-pressed", "true")
    expect(tab.page.locator("#saving")).to_have_text("Saved")
    images = read_labelled(tab.server.labels, need=Need.BOXES).images
    return next(each for each in images if each.name == name).read_labels().objects.corners


def test_a_box_is_turned_and_then_picked_resized_and_moved_in_its_own_frame(server, open_tab):
    tab = open_tab(server, name := NAMES[0])
    tab.drag((60, 50), (140, 70))
    tab.click(centre := (100, 60))
    knob = (100, 50 - KNOB / (tab.at((1, 0)) - tab.at((0, 0)))[0])
    tab.drag(knob, *turned([knob], 40, centre))
    assert place(tab, name) == [[60, 50, 80, 20, 40]]
    tab.page.keyboard.down("Shift")
    tab.drag(*turned([knob], 40, centre), *turned([knob], 34, centre))
    tab.page.keyboard.up("Shift")
    tab.saved(1)
    assert server.objects(name)[0]["angle"] == 30

    for keys, angle in [(["x", "x", "z"], 31), (["Shift+X"], 45), (["u"], None), (["Control+z", "Shift+Z"], 30)]:
        tab.press(*keys)
        tab.saved(1)
        assert server.objects(name)[0].get("angle") == angle
    for _ in range(4):
        tab.page.keyboard.down("x")  # it is held, and repeats
    tab.page.keyboard.up("x")
    assert place(tab, name) == [[60, 50, 80, 20, 34]]
    tab.press("Control+z", "Escape")

    tab.click((135, 53))  # in the box as it was before it was turned, and in the upright one around it
    expect(tab.page.locator("#objects li.current")).to_have_count(0)
    tab.click(*turned([(132, 60)], 30, centre))
    expect(tab.page.locator("#objects li.current small")).to_have_text("80×20, 30°")
    tab.drag(*turned([(140, 70), (150, 76)], 30, centre))  # a corner
    tab.drag(*turned([(60, 60), (70, 20)], 30, centre))  # an edge, which moves only along the box
    tab.drag((105, 65), (110, 45))
    expected = turned([(70, 50), (150, 50), (150, 76), (70, 76)], 30, centre) + np.array([5, -20])
    assert trained_corners(tab, name)[0] == pytest.approx(expected, abs=0.5)


def test_a_box_is_drawn_at_an_angle_from_one_side_and_its_width(server, open_tab):
    tab = open_tab(server, name := NAMES[1])
    tab.press("r")
    tab.drag((20, 40), (60, 10))
    tab.press("Escape")
    tab.drag((20, 40), (60, 10))
    expect(tab.page.locator("#hint")).to_contain_text("opposite side")
    tab.click((52, 41))

    tab.click((190, 100))
    tab.click((100, 20))
    tab.press("Control+z")
    tab.page.keyboard.down("Shift")
    tab.click((140, 102))  # nearly level, and leftwards
    tab.page.keyboard.up("Shift")
    tab.click((150, 110))
    assert place(tab, name, 2)[1] == [140, 100, 50, 10, 180]
    first, _ = trained_corners(tab, name)
    assert first == pytest.approx(np.array([(20, 40), (60, 10), (72, 26), (32, 56)]), abs=0.5)


def test_a_turn_in_one_tab_and_a_move_in_another_are_merged(server, open_tab):
    box = {"id": "a", "class": 1, "accepted": True, "box": [60, 50, 80, 20], "angle": 10}
    server.save(name := NAMES[2], [box])
    tab = open_tab(server, name)
    tab.hold("changes")
    server.save(name, [box | {"box": [10, 20, 80, 20], "edits": 2}])
    tab.press("e", "Shift+X")
    expect(tab.page.locator("#toasts")).to_contain_text("merged in")
    assert place(tab, name) == [[10, 20, 80, 20, 15]]
    tab.press("Control+z")
    assert place(tab, name) == [[10, 20, 80, 20, 10]]
