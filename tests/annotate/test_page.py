"""The real page in headless Chromium: the one on PATH, or the one that FOVEAL_CHROMIUM names."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from annotator import Server, until
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
CHROMIUM = os.environ.get("FOVEAL_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = "<img src=x onerror=window.hit=1>"
TRIANGLE = [(600, 500), (1500, 700), (900, 2000)]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="install Chromium or Chrome, or set FOVEAL_CHROMIUM")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def server(shapes, outline_run, tmp_path_factory):
    images = shutil.copytree(shapes / "images/val", tmp_path_factory.mktemp("page") / "photos")
    shutil.copy(images / "val-0000.png", images / f"{HOSTILE}.png")
    (images / "broken.jpg").write_bytes(b"")
    upright, exif = Image.new("RGB", (2000, 3000)), Image.Exif()
    ImageDraw.Draw(upright).polygon(TRIANGLE, "white")
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(images / "turned.jpg", exif=exif)
    with Server(images, "--run", outline_run) as running:
        running.ask("POST", "learning", paused=True)
        yield running


class Tab:
    def __init__(self, context, server, name):
        server.ask("PUT", "place", name=name)
        self.page, self.errors = context.new_page(), []
        self.size = np.array([server.ask("GET", "labels", name=name)[side] for side in ("width", "height")])
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(server.url)
        self.ready()

    def ready(self):
        self.page.wait_for_selector("body[data-ready]")

    def at(self, point):
        """Where a point of the image is on the screen, while the image is fitted to the window."""
        frame = self.page.locator("#shapes").bounding_box()
        room = np.array([frame["width"], frame["height"]])
        return (frame["x"], frame["y"]) + room / 2 + (point - self.size / 2) * ((room - 32) / self.size).min()

    def drag(self, start, end):
        self.page.mouse.move(*self.at(start))
        self.page.mouse.down()
        self.page.mouse.move(*self.at(end), steps=3)
        self.page.mouse.up()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def draw(self, *corners):
        self.press("Escape", "p")
        for corner in corners:
            self.page.mouse.click(*self.at(corner))
        self.press("Enter")

    def saved(self, objects):
        expect(self.page.locator("#objects li")).to_have_count(objects)
        expect(self.page.locator("#saving")).to_have_text("Saved")


@pytest.fixture
def open_tab(browser):
    context, tabs = browser.new_context(viewport={"width": 1280, "height": 800}), []
    yield lambda server, name: tabs.append(Tab(context, server, name)) or tabs[-1]
    context.close()
    assert [error for tab in tabs for error in tab.errors if "not answering" not in str(error)] == []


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
    tab = open_tab(server, name := f"{HOSTILE}.png")
    tab.page.fill("#class-name", HOSTILE)
    tab.press("Enter")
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
    tab = open_tab(server, name := "val-0003.png")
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


def test_edits_made_while_the_server_is_gone_are_sent_later(shapes, outline_run, tmp_path, open_tab):
    images = shutil.copytree(shapes / "images/val", tmp_path / "photos")
    server = Server(images, "--run", outline_run)
    stays, closes = open_tab(server, "val-0000.png"), open_tab(server, "val-0001.png")
    server.kill()
    for tab in (stays, closes):
        tab.draw((10, 10), (40, 10), (40, 40))
        expect(tab.page.locator("#saving")).to_have_text("Not saved")
        expect(tab.page.locator("#offline")).to_contain_text("not answering")
    closes.page.close()

    with Server(images, "--run", outline_run, port=server.port) as server:
        stays.saved(1)
        expect(stays.page.locator("#offline")).to_be_hidden()
        assert server.ask("GET", "project")["place"] == "val-0001.png"
        open_tab(server, "val-0001.png").saved(1)
        assert [len(server.objects(f"val-000{at}.png")) for at in (0, 1)] == [1, 1]
