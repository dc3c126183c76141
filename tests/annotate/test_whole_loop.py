"""Each kind of label, from an empty folder through the page's Train button to suggestions that the user corrects.

Every image shows one red or green square. The models are tiny, and really learn from what was labelled in the page.
"""

import contextlib
import itertools
import re
from typing import NamedTuple

import numpy as np
import pytest
from annotator import Server
from browsers import needs_chromium
from grids import Grid
from looping import settled, train_config
from PIL import Image
from playwright.sync_api import expect
from pycocotools import mask as coco_masks

SIDE, SQUARE = 64, 24
COLOURS = {"red": (230, 40, 40), "green": (40, 230, 40)}
RED, GREEN = "12"
"""The keys of the classes."""
LABELLED = 8
"""How many images are labelled by hand where each is drawn on."""
UNLABELLED = 16
"""A detector's threshold is the least score of its two val objects, so some of these get no suggestion."""
SHARED = {"val_every": 1000, "lr": 0.01}
DENSE = {"zoom": 1, "colour": 0}
SETTINGS = {
    "classify": {"size": 32, "steps": 40, "crop": 1.0},
    "detect": DENSE | {"steps": 50, "mosaic": 0},
    "instances": DENSE | {"steps": 60, "mosaic": 0},
    "segment": DENSE | {"steps": 40},
}

pytestmark = needs_chromium


class Square(NamedTuple):
    colour: str
    corner: np.ndarray

    @property
    def key(self):
        return RED if self.colour == "red" else GREEN

    @property
    def box(self):
        return [*self.corner, SQUARE, SQUARE]

    def at(self, across, down):
        return self.corner + SQUARE * np.array([across, down])


@pytest.fixture
def start(tmp_path, open_tab):
    """`start(task, count)` serves unlabelled images, and gives a tab with the two classes and each image's square."""

    def starting(task, count):
        generator, squares = np.random.default_rng(0), {}
        (images := tmp_path / "photos").mkdir()
        for number in range(count):
            square = Square(list(COLOURS)[number % 2], generator.integers(4, SIDE - SQUARE - 4, 2))
            blotches = Image.fromarray(generator.integers(0, 90, (4, 4, 3), dtype=np.uint8))
            image = blotches.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            image.paste(COLOURS[square.colour], (*square.corner, *square.at(1, 1)))
            image.save(images / (name := f"{number:02d}.png"))
            squares[name] = square
        server = Server(images, *train_config(tmp_path, **SHARED, **SETTINGS[task]), full_priority=True)
        tab = open_tab(stack.enter_context(server), task=task)
        for colour in COLOURS:
            tab.add_class(colour)
        return tab, squares

    with contextlib.ExitStack() as stack:
        yield starting


def open_image(tab):
    return tab.page.title().split()[0]


def train(tab):
    expect(tab.page.locator("#saving")).to_have_text("Saved")
    tab.page.click("#train")
    outcome = tab.page.locator("#train-score:visible, #train-error:visible")
    expect(outcome).to_have_id("train-score", timeout=240_000)


def label_and_train(tab, squares, draw):
    """Draw the first images' squares, train, open an image that has suggestions, and return its square."""
    for name, following in itertools.pairwise(list(squares)[: LABELLED + 1]):
        tab.press(squares[name].key)
        draw(squares[name])
        tab.press("g")
        expect(tab.page).to_have_title(re.compile(f"^{following}"))
    train(tab)
    settled(tab.server)
    marks = tab.server.ask("GET", "images")["marks"]
    name = min(name for name, mark in marks.items() if mark["pending"])
    tab.page.fill("#search", name)
    tab.press("Enter")
    expect(tab.page).to_have_title(re.compile(f"^{name}"))
    expect(tab.page.locator("#objects li.pending").first).to_be_visible()
    return squares[name]


def suggested(tab):
    """The open image's suggestions, likeliest first."""
    labels = tab.server.ask("GET", "labels", name=open_image(tab))
    assert not labels["done"] and not any(each["accepted"] for each in labels["objects"])
    return sorted(labels["objects"], key=lambda each: -each.get("score", 0))


def finish(tab):
    """Accept all that the open image has, and return its stored objects by their ids."""
    name = open_image(tab)
    tab.press("g")
    expect(tab.page.locator("#saving")).to_have_text("Saved")
    labels = tab.server.ask("GET", "labels", name=name)
    assert labels["done"] and all(each["accepted"] for each in labels["objects"])
    return {each["id"]: each for each in labels["objects"]}


def class_ids(tab):
    return {each["name"]: each["id"] for each in tab.server.ask("GET", "project")["classes"]}


def iou(box, other):
    return coco_masks.iou(np.array([box], float), np.array([other], float), [0])[0, 0]


def test_classes(start):
    tab, squares = start("classify", 40)
    grid = Grid(tab)
    for name in grid.names():
        tab.press(squares[name].key)
    rest = grid.turn("Enter")
    train(tab)
    expect(grid.page.locator("#tiles [data-state=guessed]")).to_have_count(len(rest), timeout=120_000)
    expect(grid.tiles.locator(".caption span")).to_have_text([f"{squares[name].colour}?" for name in rest])

    grid.click(red := next(name for name in rest if squares[name].colour == "red"))
    tab.press(GREEN)
    tab.page.wait_for_timeout(750)  # a guess must have been in sight for a moment
    assert grid.turn("Enter") == []
    assert grid.stored() == {name: square.colour for name, square in squares.items()} | {red: "green"}


def test_boxes(start):
    tab, squares = start("detect", LABELLED + UNLABELLED)
    square = label_and_train(tab, squares, lambda square: tab.drag(square.at(0, 0), square.at(1, 1)))
    best = suggested(tab)[0]
    assert best["class"] == class_ids(tab)[square.colour] and iou(best["box"], square.box) > 0.5

    corner = np.array(best["box"][:2])
    tab.drag(corner + best["box"][2:], np.array([62, 63]))
    assert finish(tab)[best["id"]]["box"] == pytest.approx([*corner, *([62, 63] - corner)], abs=0.3)


def test_polygons(start):
    tab, squares = start("instances", LABELLED + UNLABELLED)
    tab.server.ask("POST", "learning", paused=True)  # the model that outlines boxes has no part in this
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    square = label_and_train(tab, squares, lambda square: tab.draw(*(square.at(*each) for each in corners)))
    best = suggested(tab)[0]
    ring = np.array(best["parts"][0])
    assert best["class"] == class_ids(tab)[square.colour]
    assert iou([*ring.min(0), *np.ptp(ring, axis=0)], square.box) > 0.5

    tab.press("v")
    tab.click(square.at(0.5, 0.5))
    tab.drag(ring[0], np.array([1, 2]))
    tab.press(GREEN)
    corrected = finish(tab)[best["id"]]
    assert corrected["class"] == class_ids(tab)["green"]
    assert np.array(corrected["parts"][0]) == pytest.approx(np.array([[1, 2], *ring[1:]]), abs=0.3)


def test_masks(start):
    tab, squares = start("segment", LABELLED + UNLABELLED)
    tab.press(*"]" * 5)  # which makes the brush a third as wide as a square
    zigzag = [(1, 1), (5, 1), (5, 3), (1, 3), (1, 5), (5, 5), (5, 1), (1, 1), (1, 5)]
    square = label_and_train(tab, squares, lambda square: tab.drag(*(square.at(x / 6, y / 6) for x, y in zigzag)))

    def mask_among(objects):
        (own,) = [each for each in objects if each["class"] == class_ids(tab)[square.colour]]
        return coco_masks.decode(own["mask"])

    before, truth = mask_among(suggested(tab)), np.zeros((SIDE, SIDE), bool)
    (left, top), (x, y) = square.corner, square.at(0.5, 0.5).astype(int)
    truth[top : top + SQUARE, left : left + SQUARE] = True
    assert (before & truth).sum() / (before | truth).sum() > 0.5 and before[y, x]

    tab.press("x")
    tab.click(np.array([x, y]))
    after = mask_among(finish(tab).values())
    assert not after[y, x] and (after <= before).all() and 20 < before.sum() - after.sum() < 100
