"""Plain boxes in a real browser, and what the page does alike for every task that draws on one image at a time."""

import contextlib
import re

import numpy as np
import pytest
from annotator import Server, until
from browsers import needs_chromium
from PIL import Image
from playwright.sync_api import expect

from foveal.annotate.importing import suggest_labels
from foveal.datasets.store import Store
from foveal.labels.labels import Labels, Object, Objects

SIZE = (200, 120)
CLASSES = ["cat", "dog"]
NAMES = [f"{number:02d}.png" for number in range(24)]
CURRENT = ".image.current .name"

pytestmark = needs_chromium


def photos(folder):
    (folder := folder / "photos").mkdir()
    for name in NAMES:
        Image.new("RGB", SIZE, "grey").save(folder / name)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(photos(folder := tmp_path_factory.mktemp("boxes")), "--task", "detect") as running:
        running.ids = {name: running.ask("POST", "classes", name=name)["id"] for name in CLASSES}
        running.labels = folder / "photos-labels"
        running.unused = iter(NAMES[::2])
        yield running


@pytest.fixture
def name(server):
    """An image that no other test has worked on, nor on the next."""
    return next(server.unused)


def suggest(server, name, *found):
    """Do as a round of training does, from another process. Each suggestion is a class, a box's corners and a score."""
    objects = Objects.of(Object(CLASSES.index(own), np.array(xyxy, float), score=score) for own, xyxy, score in found)
    with contextlib.closing(Store(server.labels / "labels.sqlite")) as store:
        assert suggest_labels(store, name, Labels(SIZE, objects=objects), CLASSES)


def box(server):
    return {"id": "a", "class": server.ids["cat"], "accepted": True, "box": [20, 20, 60, 40]}


def stored(tab, name, count):
    """Each object's class, box in whole pixels and acceptance, once the page shows `count` and is saved."""
    tab.saved(count)
    names = {number: own for own, number in tab.server.ids.items()}
    objects = tab.server.objects(name)
    return [(names[each["class"]], np.round(each["box"]).tolist(), each["accepted"]) for each in objects]


def is_done(server, name):
    return server.ask("GET", "labels", name=name)["done"]


def test_a_box_is_drawn_moved_resized_relabelled_deleted_and_undone(server, open_tab, name):
    tab = open_tab(server, name)
    tab.press("1")
    tab.drag((80, 60), (20, 20))
    assert stored(tab, name, 1) == [("cat", [20, 20, 60, 40], True)]
    assert "parts" not in server.objects(name)[0]

    tab.click((50, 40))
    steps = [
        ((50, 40), (60, 45), [30, 25, 60, 40]),  # the whole box
        ((90, 65), (100, 80), [30, 25, 70, 55]),  # a corner
        ((30, 40), (10, 70), [10, 25, 90, 55]),  # an edge, which moves one way only
        ((50, 25), (50, 100), [10, 80, 90, 20]),  # an edge past the opposite one
        ((50, 90), (190, 119), [110, 100, 90, 20]),  # as far as the image goes
    ]
    for start, end, expected in steps:
        tab.drag(start, end)
        assert stored(tab, name, 1) == [("cat", expected, True)]
    tab.press("2")
    assert stored(tab, name, 1) == [("dog", [110, 100, 90, 20], True)]
    tab.press("Delete")
    assert stored(tab, name, 0) == []
    tab.press(*["Control+z"] * 3)
    assert stored(tab, name, 1) == [("cat", [10, 80, 90, 20], True)]

    tab.press("Escape")
    tab.drag((30, 90), (60, 110))  # a box that is not selected does not catch a new one
    tab.press("v")
    tab.drag((100, 90), (120, 90))
    assert stored(tab, name, 2) == [("cat", [10, 80, 110, 20], True), ("dog", [30, 90, 30, 20], True)]


def test_each_correction_of_suggestions_is_one_action_and_one_key_takes_the_rest(server, open_tab, name):
    good, loose, false = (
        ("cat", (10, 10, 40, 40), 0.9),
        ("dog", (60, 10, 90, 40), 0.8),
        ("cat", (110, 10, 140, 40), 0.7),
    )
    suggest(server, name, good, loose, false, ("dog", (10, 60, 40, 90), 0.2))
    tab = open_tab(server, name).by_name()
    tab.press(*"]" * 6, "[")
    expect(tab.page.locator("#min-score-value")).to_have_text("0.25")
    expect(tab.page.locator("#weak-count")).to_have_text("1 hidden")
    tab.drag((90, 40), (100, 50))
    tab.click((125, 25), button="right")
    expect(tab.page.locator("#go-on")).to_contain_text("Accept 1 and go on")
    tab.page.keyboard.down("g")
    tab.page.keyboard.down("g")  # it is held, and repeats
    tab.page.keyboard.up("g")
    following = NAMES[NAMES.index(name) + 1]
    expect(tab.page).to_have_title(re.compile(following))
    assert stored(tab, name, 0) == [("cat", [10, 10, 30, 30], True), ("dog", [60, 10, 40, 40], True)]
    assert (is_done(server, name), is_done(server, following)) == (True, False)

    tab.press("a", "Control+z")
    assert [accepted for *_, accepted in stored(tab, name, 2)] == [False, True, False]
    assert not is_done(server, name)


def test_accepting_or_deleting_a_suggestion_selects_the_next(server, open_tab, name):
    suggest(server, name, *[("cat", (x, 10, x + 20, 40), 0.9) for x in (10, 40, 70, 100)])
    tab = open_tab(server, name)
    tab.press("Tab", "Tab", "Delete", "Enter", "2", "Enter", "Delete")
    assert stored(tab, name, 2) == [("cat", [70, 10, 20, 30], True), ("dog", [100, 10, 20, 30], True)]
    assert not is_done(server, name), "after Tab, Enter presses no button"


def test_suggestions_arrive_with_no_reload_and_give_way_to_an_edit_under_way(server, open_tab, name):
    tab = open_tab(server, name).by_name()
    suggest(server, name, ("cat", (10, 10, 40, 40), 0.9))
    expect(tab.page.locator("#objects li.pending")).to_have_count(1)

    tab.drag((40, 40), (50, 60), release=False)
    with tab.page.expect_response("**/api/labels/read?*"):
        suggest(server, name, *[("dog", (x, 10, x + 20, 40), 0.9) for x in (100, 130)])
    tab.page.mouse.move(*tab.at((60, 60)))
    tab.page.mouse.up()
    assert stored(tab, name, 1) == [("cat", [10, 10, 50, 50], True)]
    expect(tab.page.locator("#toasts")).to_be_empty()


def test_another_tab_follows_the_labels_the_tally_and_what_is_to_do(server, open_tab, name):
    same, other = open_tab(server, name), open_tab(server, NAMES[NAMES.index(name) + 1]).by_name()
    other.page.select_option("#filter", "open")
    other.page.fill("#search", name)
    expect(other.page.locator(".image")).to_have_count(1)
    server.save(name, [box(server)], done=True)
    done = sum(mark["done"] for mark in server.ask("GET", "images")["marks"].values())
    expect(other.page.locator("#tally")).to_have_text(f"{done} of 24 images done")
    expect(other.page.locator(".image")).to_have_count(0)
    expect(same.page.locator("#objects li")).to_have_count(1)
    expect(same.page.locator("#done")).to_have_attribute("aria-pressed", "true")


def test_keys_stay_shortcuts_after_the_filter_and_the_search(server, open_tab, name):
    tab = open_tab(server, name).by_name()
    tab.page.focus("#filter")
    tab.press("ArrowDown", "d")  # D is also the first letter of the filter "Done"
    expect(tab.page.locator(CURRENT)).to_have_text(NAMES[NAMES.index(name) + 1])
    tab.page.focus("#filter")
    tab.press("a")
    expect(tab.page.locator(CURRENT)).to_have_text(name)
    expect(tab.page.locator("#filter")).to_have_value("open")

    tab.page.fill("#search", "23")
    tab.press("Enter", "m")
    expect(tab.page).to_have_title(re.compile("23.png"))
    until(lambda: is_done(server, "23.png"), 30)


def test_hidden_labels_are_announced_and_show_again_on_the_next_image(server, open_tab, name):
    for each in (name, following := NAMES[NAMES.index(name) + 1]):
        server.save(each, [box(server)])
    tab = open_tab(server, name).by_name()
    is_drawn = "shapes.getContext('2d').getImageData(0, 0, shapes.width, shapes.height).data.some(Boolean)"
    tab.press("h")
    expect(tab.page.get_by_text("Labels are hidden")).to_be_visible()
    until(lambda: not tab.page.evaluate(is_drawn), 30)
    tab.press("d")
    expect(tab.page).to_have_title(re.compile(following))
    expect(tab.page.get_by_text("Labels are hidden")).to_be_hidden()
    until(lambda: tab.page.evaluate(is_drawn), 30)


def test_the_offline_banner_moves_nothing_and_the_export_dialog_starts_afresh(server, open_tab, name):
    server.save(name, [box(server)], done=True)
    tab = open_tab(server, name)
    tab.page.click("#export-open")
    formats = [each["name"] for each in server.ask("GET", "project")["formats"]]
    expect(tab.page.locator("#format option")).to_have_text(formats)
    expect(tab.page.locator("#train-command")).to_contain_text("foveal train detect")
    tab.page.click("#export-go")
    expect(tab.page.locator("#export-result")).to_contain_text("Wrote")
    tab.press("Escape")
    tab.page.click("#export-open")
    expect(tab.page.locator("#export-result")).to_be_empty()
    tab.press("Escape")

    before = tab.page.locator("#shapes").bounding_box()
    tab.page.context.set_offline(True)
    expect(tab.page.locator("#offline")).to_be_visible()
    assert tab.page.locator("#shapes").bounding_box() == before


def test_a_new_project_gets_its_task_and_classes_and_goes_through_the_queue(tmp_path, open_tab, browser):
    with Server(photos(tmp_path), "--order", "random") as server:
        tab = open_tab(server, task="detect")
        assert server.ask("GET", "project")["task"] == "detect"
        expect(tab.page.locator("#tools button")).to_have_text(["Box B", "Rotated R", "Move V"])
        tab.page.focus("#class-name")
        tab.page.keyboard.type("glass\nmetal\n")  # whose letters are shortcuts
        expect(tab.page.locator("#classes .name")).to_have_text(["glass", "metal"])
        assert server.ask("GET", "images")["marks"] == {}

        queue = server.ask("GET", "queue", count=4)["names"]
        assert queue != NAMES[:4]
        expect(tab.page.locator(CURRENT)).to_have_text(queue[0])
        tab.drag((20, 20), (80, 60))
        tab.press("g", "d", "g")
        expect(tab.page).to_have_title(re.compile(queue[3]))
        tab.page.locator(".image", has_text=(far := server.ask("GET", "queue", count=6)["names"][-1])).click()
        for seen in [far, *reversed(queue)]:
            expect(tab.page).to_have_title(re.compile(seen))
            tab.press("a")
        tab.page.fill("#search", NAMES[5])
        tab.press("Enter")
        tab.page.fill("#search", "")
        tab.press("Escape")
        tab.by_name().press("d")
        expect(tab.page).to_have_title(re.compile(NAMES[6]))

        tab.page.click("#task-open")
        tab.page.click("#task-cards [value=classify]")
        expect(tab.page.locator("#task-error")).not_to_be_empty()
        with browser.new_page() as elsewhere:  # another browser, which has chosen no class
            elsewhere.goto(server.url)
            expect(elsewhere.locator("#classes .current .name")).to_have_text("metal")
        tab.press("Escape", "1")
        expect(open_tab(server).page.locator("#classes .current .name")).to_have_text("glass")
