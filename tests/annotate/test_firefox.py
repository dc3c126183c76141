"""Each kind of label in headless Firefox: it is drawn, saved, and there again after a reload."""

import shutil

import numpy as np
import pytest
from annotator import Server, until
from browsers import firefox, needs_firefox
from grids import classes_of_done
from marionette_driver.keys import Keys
from pycocotools import mask as coco

NAME = "val-0000.png"
SIDE = 128

pytestmark = needs_firefox


@pytest.fixture(scope="module")
def driver():
    with firefox() as running:
        yield running


@pytest.fixture
def photos(shapes, tmp_path):
    return shutil.copytree(shapes / "images/val", tmp_path / "photos")


class Window:
    def __init__(self, driver, server):
        self.driver, self.server = driver, server
        server.ask("PUT", "place", name=NAME)
        self.load()

    def load(self):
        self.driver.navigate(self.server.url)
        until(lambda: self.texts("body[data-ready]"), 60)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.driver.execute_script(script, [selector])

    def drag(self, *points):
        """Press at the first point of the image, and let go at the last."""
        frame = self.driver.find_element("id", "shapes").rect
        room = np.array([frame["width"], frame["height"]])
        spots = (frame["x"], frame["y"]) + room / 2 + (np.array(points) / SIDE - 0.5) * (room.min() - 32)
        first, *others = spots.round().astype(int).tolist()
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*first).pointer_down()
        for spot in others:
            mouse.pointer_move(*spot)
        mouse.pointer_up().perform()

    def press(self, *keys):
        self.driver.actions.sequence("key", "keyboard").send_keys("".join(keys)).perform()

    def saved(self, count):
        """The image's objects, once the page and the store both have so many accepted."""

        def objects():
            stored = self.server.objects(NAME)
            return [each["accepted"] for each in stored] == [True] * count and stored

        until(lambda: objects() and self.texts("#saving") == ["Saved"] and len(self.texts("#objects li")) == count, 60)
        return objects()


def test_polygons_from_a_box_and_by_hand(driver, photos, outline_run):
    with Server(photos, "--run", outline_run) as server:
        server.jobs()[0].kill()  # learning has no part in this
        window = Window(driver, server)
        window.drag((60, 60), (90, 90), (110, 120))
        window.press(Keys.RETURN)
        window.saved(1)
        window.press("p")
        for corner in (corners := [(10, 10), (40, 10), (40, 40)]):
            window.drag(corner)
        window.press(Keys.RETURN, "m")
        proposed, drawn = window.saved(2)
        assert (proposed["source"], proposed["box"]) == ("model", pytest.approx([60, 60, 50, 60], abs=0.5))
        assert np.allclose(drawn["parts"], [corners], atol=0.5)
        until(lambda: server.ask("GET", "labels", name=NAME)["done"], 60)
        window.load()
        assert window.saved(2) == [proposed, drawn]
        assert NAME in window.texts(".image.current.done")[0]


def test_boxes(driver, photos):
    with Server(photos, "--task", "detect") as server:
        window = Window(driver, server)
        window.drag((20, 30), (50, 50), (90, 100))
        assert window.saved(1)[0]["box"] == pytest.approx([20, 30, 70, 70], abs=0.5)
        window.load()
        window.saved(1)


def test_the_brush(driver, photos):
    with Server(photos, "--task", "segment") as server:
        window = Window(driver, server)
        window.drag((20, 30), (60, 30), (100, 30))
        painted = coco.decode(window.saved(1)[0]["mask"])
        assert painted[30, 20:100].all() and not painted[60:].any()
        window.load()
        window.saved(1)


def test_the_grid_of_image_classes(driver, photos):
    with Server(photos, "--task", "classify") as server:
        for name in ("cat", "dog"):
            server.ask("POST", "classes", name=name)
        window = Window(driver, server)
        tile = until(lambda: driver.find_elements("css selector", "#grid[aria-busy=false] .tile"), 60)[2]
        name = tile.get_attribute("data-name")
        tile.click()
        window.press("2")
        assert until(lambda: classes_of_done(server), 60) == {name: "dog"}
        tally = until(lambda: window.texts("#saving") == ["Saved"] and window.texts("#tally"), 60)
        window.load()
        assert window.texts("#tally") == tally and tally[0].startswith("1 ")
