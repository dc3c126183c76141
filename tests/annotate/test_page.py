"""The real page in headless Chromium: the one on PATH, or the one that FOVEAL_CHROMIUM names."""

import io
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from annotator import Server, square, until
from browsers import needs_chromium
from PIL import Image, ImageDraw
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=window.hit=1>"
TRIANGLE = [(600, 500), (1500, 700), (900, 2000)]

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def server(shapes, outline_run, tmp_path_factory):
    images = shutil.copytree(shapes / "images/val", tmp_path_factory.mktemp("page") / "photos")
    shutil.copy(images / "val-0000.png", images / f"{HOSTILE}.png")
    for number in range(15):
        shutil.copy(images / "val-0000.png", images / f"work-{number:02d}.png")
    (images / "broken.jpg").write_bytes(b"")
    upright, exif = Image.new("RGB", (2000, 3000)), Image.Exif()
    ImageDraw.Draw(upright).polygon(TRIANGLE, "white")
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(images / "turned.jpg", exif=exif)
    with Server(images, "--run", outline_run) as running:
        running.ask("POST", "learning", paused=True)
        running.save("val-0005.png", [square()])  # the class `object` stays only while it is in use
        yield running


def exported(tab, name):
    tab.page.click("#export-open")
    tab.page.click("#export-go")
    expect(tab.page.locator("#export-result")).to_contain_text("Wrote")
    folder = tab.page.inner_text("#export-result").splitlines()[0].partition(" to ")[2]
    coco = json.loads((Path(folder) / "annotations/instances.json").read_text())
    (number,) = [image["id"] for image in coco["images"] if image["file_name"] == name]
    return [np.reshape(each["segmentation"], (-1, 2)) for each in coco["annotations"] if each["image_id"] == number]


def test_box_correct_accept_undo_reload_export(server, open_tab):
    tab = open_tab(server, name := "val-0001.png")

    def stored():
        tab.saved(1)
        return server.objects(name)[0]

    tab.drag((20, 30), (90, 100))
    first = stored()
    ring = first["parts"][0]
    assert (first["accepted"], first["box"]) == (False, pytest.approx([20, 30, 70, 70], abs=0.3))

    tab.drag(ring[0], (110, 12))
    moved = stored()["parts"][0]
    assert moved[0] == pytest.approx([110, 12], abs=0.3) and moved[1:] == ring[1:]
    tab.page.mouse.click(*tab.at(np.mean(moved[:2], axis=0)))
    assert len(stored()["parts"][0]) == len(ring) + 1
    tab.page.mouse.click(*tab.at(np.mean(moved[:2], axis=0)), button="right")
    assert stored()["parts"] == [moved]
    tab.press("r")
    assert moved[0] in until(lambda: (new := stored()["parts"][0]) != moved and new)

    tab.press("Enter")
    accepted = stored()
    assert (accepted["accepted"], accepted["edits"]) == (True, 3)
    tab.press("Control+z")
    assert stored() == accepted | {"accepted": False}
    tab.press("Control+Shift+z", "m")
    assert stored() == accepted
    expect(tab.page.locator("#edits-now")).to_contain_text(".")

    tab.page.reload()
    tab.ready()
    expect(tab.page.locator(".image.current.done")).to_contain_text(name)
    assert np.array_equal(exported(tab, name), accepted["parts"])


def test_on_a_turned_photo_at_any_zoom_a_polygon_lies_where_it_was_drawn(server, open_tab):
    tab = open_tab(server, "turned.jpg")
    tab.press("p")
    for corner, zoom in zip(TRIANGLE, (0, -700, -1600), strict=True):
        tab.press("f")
        spot = tab.at(corner).round()
        tab.page.mouse.move(*spot)
        tab.page.mouse.wheel(0, zoom)
        tab.page.mouse.click(*spot)
    tab.press("Enter", "m", "f", "Escape", "h")
    tab.saved(1)

    shot = np.array(Image.open(io.BytesIO(tab.page.screenshot())).convert("L"))
    (x, y), (u, v) = (tab.at(point).astype(int) for point in ((1000, 1000), (1400, 1800)))
    assert shot[y, x] > 240 and shot[v, u] < 15, "the photo shows upright"
    pixel = 3000 / tab.page.locator("#shapes").bounding_box()["height"]
    assert np.abs(exported(tab, "turned.jpg")[0] - TRIANGLE).max() < pixel


def test_two_tabs_merge_their_edits_and_say_so(server, open_tab):
    one, two = (open_tab(server, name := "val-0002.png") for _ in range(2))
    for tab in (one, two):
        tab.hold("changes")
    one.draw((10, 10), (40, 10), (40, 40))
    one.saved(1)
    two.draw((60, 60), (90, 60), (90, 90))
    two.saved(2)
    expect(two.page.locator("#toasts")).to_contain_text("edited in another tab")

    two.page.locator("#objects li").first.click()
    two.drag((10, 10), (5, 30))
    two.saved(2)
    one.page.locator("#objects li").first.click()
    one.drag((10, 10), (20, 2))
    one.saved(3)
    expect(one.page.locator("#toasts")).to_contain_text("every version is kept")
    assert sorted(np.round(each["parts"][0][0]).tolist() for each in server.objects(name)) == [
        [5, 30],
        [20, 2],
        [60, 60],
    ]


def test_names_stay_text_classes_have_keys_and_a_broken_image_stops_nothing(server, open_tab):
    tab = open_tab(server, name := f"{HOSTILE}.png").by_name()
    tab.add_class(HOSTILE)
    expect(tab.page.locator("#classes li.current")).to_contain_text(HOSTILE)
    tab.draw((10, 10), (40, 10), (40, 40))
    expect(tab.page.locator("#objects li")).to_contain_text(HOSTILE)
    expect(tab.page.locator(".image.current")).to_contain_text(HOSTILE)
    tab.press("1")
    expect(tab.page.locator("#objects li")).to_contain_text(HOSTILE)
    tab.press("e", "1")
    tab.saved(1)
    assert server.objects(name)[0]["class"] == 1
    tab.press("Delete")
    tab.saved(0)
    assert tab.page.evaluate("window.hit") is None

    tab.press("d")
    expect(tab.page.locator("#placard")).to_contain_text("the file is empty")
    expect(tab.page.locator(".image.current.broken")).to_contain_text("broken.jpg")
    tab.press("a", "?")
    expect(tab.page.locator("#placard")).to_be_hidden()
    expect(tab.page.locator("#keys")).to_contain_text("Previous and next image")


def test_quick_hands_lose_nothing(server, open_tab):
    tab = open_tab(server, name := "val-0003.png").by_name()
    tab.drag((60, 60), (110, 110))
    tab.press("Enter")
    tab.saved(1)
    for corners, key in ((((10, 10), (40, 10), (40, 40)), "n"), (((25, 25), (40, 40), (10, 40)), "Control+Enter")):
        tab.press("p")
        for corner in corners:
            tab.page.mouse.click(*tab.at(corner))
        tab.press(key)
    expect(tab.page.locator(".image.current")).to_contain_text("val-0004.png")
    tab.saved(0)
    box, *drawn = server.objects(name)
    assert box["accepted"] and [len(each["parts"][0]) for each in drawn] == [3, 3]
    assert server.ask("GET", "labels", name=name)["done"]


def labels_in(server, name):
    """Whether the image is done, and the class and the acceptance of each object, as the store has them."""
    names = {each["id"]: each["name"] for each in server.ask("GET", "project")["classes"]}
    labels = server.ask("GET", "labels", name=name)
    return labels["done"], [(names[each["class"]], each["accepted"]) for each in labels["objects"]]


def test_an_undo_brings_back_a_removed_class_and_no_other_takes_its_id(server, open_tab):
    roof, shed = (server.ask("POST", "classes", name=each)["classes"][-1]["id"] for each in ("roof", "shed"))
    server.save(name := "work-00.png", [square(**{"class": shed})])
    tab = open_tab(server, name)
    tab.press("e")
    tab.page.locator("#classes .name", has_text="roof").click()
    tab.saved(1)
    tab.page.evaluate("window.prompt = () => ''; 0")
    tab.page.locator("#classes li", has_text="shed").locator("button").click()
    expect(tab.page.locator("#classes")).not_to_contain_text("shed")
    assert server.ask("POST", "classes", name="tree")["classes"][-1]["id"] not in (roof, shed)
    tab.press("Control+z")
    tab.draw((60, 60), (90, 60), (90, 90))
    tab.saved(2)
    expect(tab.page.locator("#objects .name")).to_have_text(["shed", "roof"])
    assert labels_in(server, name) == (False, [("shed", True), ("roof", True)])


def test_a_new_class_is_for_the_next_object_and_not_the_selected_one(server, open_tab):
    server.save(name := "work-01.png", [square()])
    tab = open_tab(server, name)
    tab.press("e")
    tab.add_class("pond")
    tab.draw((60, 60), (90, 60), (90, 90))
    tab.saved(2)
    assert labels_in(server, name)[1] == [("object", True), ("pond", True)]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
@pytest.mark.parametrize(("tool", "name"), [("polygon", "work-02.png"), ("box", "work-03.png")])
def test_a_stalled_server_is_not_said_to_have_saved(server, open_tab, tool, name):
    tab = open_tab(server, name)
    tab.page.route("**/api/learning?*", lambda _: None)  # its timeout would draw the status again
    server.process.send_signal(signal.SIGSTOP)
    try:
        tab.draw((10, 10), (40, 10), (40, 40)) if tool == "polygon" else tab.drag((10, 10), (60, 60))
        assert tab.page.inner_text("#saving") == "Saving…"
    finally:
        server.process.send_signal(signal.SIGCONT)
    tab.saved(1)
    assert len(server.objects(name)) == 1


def test_keys_pressed_while_an_image_opens_are_for_that_image(server, open_tab):
    tab = open_tab(server, "work-04.png").by_name()
    release = tab.hold("image")
    tab.press("d", "m", "d", *["Control+Enter"] * 3)
    release()
    expect(tab.page).to_have_title(re.compile("work-09"))
    tab.saved(0)
    assert [labels_in(server, f"work-0{at}.png")[0] for at in range(4, 10)] == [False, True, True, True, True, False]


def test_an_image_with_an_object_to_accept_is_not_done(server, open_tab):
    server.save(name := "work-10.png", [square()], done=True)
    tab = open_tab(server, name)
    tab.press("e", "r")
    expect(tab.page.locator("#objects li.pending")).to_have_count(1)
    tab.saved(1)
    assert labels_in(server, name) == (False, [("object", False)])
    expect(tab.page.locator("#done")).to_contain_text("Mark done")

    tab.press("m")  # and yes to the question
    tab.saved(0)
    assert labels_in(server, name) == (True, [])
    tab.press("Control+z", "Escape")
    tab.saved(1)
    assert labels_in(server, name) == (False, [("object", False)])


def test_an_image_is_done_only_once_its_accepted_box_has_a_polygon(server, open_tab):
    server.save(name := "work-11.png", [], done=True)
    tab = open_tab(server, name)
    release = tab.hold("outline")
    tab.drag((60, 60), (110, 110))
    expect(tab.page.locator("#done")).to_contain_text("Mark done")
    tab.press("Shift+Enter", "m")
    until(lambda: labels_in(server, name) == (False, []), 30)
    release()
    tab.saved(1)
    assert labels_in(server, name) == (True, [("object", True)])


@pytest.mark.parametrize("has_followed", [False, True])
def test_an_undo_spares_what_another_tab_did_to_the_same_object(server, open_tab, has_followed):
    other = server.ask("POST", "classes", name=f"wall {has_followed}")["classes"][-1]["id"]
    server.save(name := "work-12.png", [square()])
    one = open_tab(server, name)
    release = one.hold("changes")
    one.press("e")
    one.drag((10, 10), (5, 30))
    one.saved(1)
    two = open_tab(server, name)
    two.press("e")
    two.page.locator("#classes .name", has_text=f"wall {has_followed}").click()
    two.drag((40, 40), (60, 60))
    two.saved(1)
    if has_followed:
        release()
        expect(one.page.locator("#toasts")).to_contain_text("edited in another tab")
    one.press("Control+z")
    expect(one.page.locator("#objects .name")).to_have_text([f"wall {has_followed}"])
    one.saved(1)
    (stored,) = server.objects(name)
    assert (stored["class"], np.round(stored["parts"]).tolist()) == (other, [[[10, 10], [40, 10], [60, 60], [10, 40]]])


def test_buttons_do_what_their_keys_do(server, open_tab):
    server.save(name := "work-14.png", [square(accepted=False)])
    tab = open_tab(server, name)
    accepted, done = (False, [("object", True)]), (True, [("object", True)])
    for button, expected in (("accept-all", accepted), ("done", done), ("undo", accepted), ("redo", done)):
        tab.page.click(f"#{button}")
        tab.saved(1)
        assert labels_in(server, name) == expected
    for tool in ("move", "polygon", "box"):
        tab.page.click(f"#tool-{tool}")
        expect(tab.page.locator(f"#tool-{tool}")).to_have_attribute("aria-pressed", "true")


def test_an_object_is_dragged_as_far_as_the_edge(server, open_tab):
    server.save(name := "work-13.png", [square()])
    tab = open_tab(server, name)
    tab.press("v", "e")
    tab.drag((20, 25), (126, 2))
    tab.saved(1)
    assert np.allclose(server.objects(name)[0]["parts"], [[[98, 0], [128, 0], [128, 30], [98, 30]]])


def test_closing_cancelling_and_panning_leave_nothing_stray(server, open_tab):
    tab = open_tab(server, name := "val-0006.png")
    tab.press("p")
    for corner in (corners := [(10, 10), (60, 10), (60, 60)]):
        tab.click(corner)
    tab.click(corners[0], click_count=2)
    tab.saved(1)
    expect(tab.page.locator("#hint")).to_have_text("Click around an object.")

    tab.press("b")
    tab.drag((70, 70), (110, 110), release=False)
    tab.press("Escape")
    tab.page.mouse.up()
    release = tab.hold("outline")
    tab.drag((70, 70), (110, 110))
    tab.press("Escape")  # while it waits for its polygon
    with tab.page.expect_response("**/api/outline?*"):
        release()

    tab.press("e")
    tab.click((35, 10))
    tab.drag((35, 10), (50, 40), button="right")
    tab.saved(1)
    assert np.round(server.objects(name)[0]["parts"]).tolist() == [[[10, 10], [35, 10], [60, 10], [60, 60]]]


def test_every_control_is_in_sight_in_a_low_window_with_seven_classes(server, open_tab):
    for number in range(7 - len(server.ask("GET", "project")["classes"])):
        server.ask("POST", "classes", name=f"class {number}")
    tab = open_tab(server, "val-0005.png")
    tab.page.set_viewport_size({"width": 1366, "height": 625})
    for control in ("#pause", "#versions", "#train", "#class-name", "#objects li", "#go-on", "#keys-open"):
        expect(tab.page.locator(control)).to_be_in_viewport(ratio=1)


def test_edits_and_boxes_wait_while_the_server_is_gone_or_keeps_other_labels(shapes, outline_run, tmp_path, open_tab):
    images = shutil.copytree(shapes / "images/val", tmp_path / "photos")
    server = Server(images, "--run", outline_run)
    stays, closes = open_tab(server, "val-0000.png"), open_tab(server, "val-0001.png")
    server.kill()
    for tab in (stays, closes):
        tab.draw((10, 10), (40, 10), (40, 40))
        expect(tab.page.locator("#saving")).to_have_text("Not saved")
        expect(tab.page.locator("#offline")).to_contain_text("not answering")
        tab.press("b")
        tab.drag((50, 10), (110, 50))
        tab.drag((50, 60), (110, 110))
    closes.page.close()

    with Server(images, "--run", outline_run, "--labels", tmp_path / "other", port=server.port) as other:
        expect(stays.page.locator("#offline")).to_contain_text("keeps other labels")
        stays.page.fill("#class-name", "stray")
        with stays.page.expect_response("**/api/classes?*"):
            stays.press("Enter")
        assert [each["name"] for each in other.ask("GET", "project")["classes"]] == ["object"]
        assert other.ask("GET", "images")["marks"] == {}

    with Server(images, "--run", outline_run, port=server.port) as server:
        stays.saved(3)
        expect(stays.page.locator("#offline")).to_be_hidden()
        assert server.ask("GET", "project")["place"] == "val-0001.png"
        open_tab(server, "val-0001.png").saved(3)
        for name in ("val-0000.png", "val-0001.png"):
            assert [each["source"] for each in server.objects(name)] == ["hand", "model", "model"]
