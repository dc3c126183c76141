"""The grid of a classify project, in headless Chromium."""

import contextlib
import shutil

import numpy as np
import pytest
from annotator import Server
from browsers import needs_chromium
from grids import Grid, classes_of_done
from PIL import Image
from playwright.sync_api import expect

from foveal.annotate.importing import suggest_labels
from foveal.datasets.store import Store
from foveal.labels.labels import Labels

CLASSES = ["glass", "metal", "paper", *(f"kind {letter}" for letter in "abcdefgh"), "<b>tin</b> foil"]
NAMES = [f"{number:02d}.png" for number in range(70)]
PER_SCREEN = 32  # in 4 rows of 8
SEEING_MS = 750

pytestmark = needs_chromium


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, name in enumerate(NAMES):
        Image.new("RGB", (16, 16), (3 * number, 90, 90)).save(folder / name)
    return folder


@pytest.fixture
def server(images):
    with Server(images, "--task", "classify") as running:
        for name in CLASSES:
            running.ask("POST", "classes", name=name)
        yield running


def guess(images, names, chances):
    """Store a classifier's prediction for each image, as a round of training does."""
    with contextlib.closing(Store(images.with_name("photos-labels") / "labels.sqlite")) as store, store.transaction():
        for name in names:
            suggest_labels(store, name, Labels((16, 16), classes=np.array(chances)), CLASSES[:3])


def all_as(label, names):
    return dict.fromkeys(names, label)


def test_every_way_to_select_and_label(server, open_tab):
    grid = Grid(open_tab(server))
    assert grid.names() == NAMES[:PER_SCREEN]
    saves = []
    grid.page.on("request", lambda request: request.method == "PUT" and saves.append(request.url))

    grid.click(NAMES[1])
    grid.click(NAMES[4], "Shift")
    grid.click(NAMES[2], "Control")
    grid.click(NAMES[7], "Control")
    grid.press("1")
    expected = all_as("glass", [NAMES[at] for at in (1, 3, 4, 7)])
    assert (grid.stored(), len(saves)) == (expected, 1)

    grid.press("2", "3", "Shift+Digit2")  # the cursor has gone on, and Shift adds to what was just labelled
    expected |= {NAMES[8]: "metal", NAMES[9]: "metal+paper"}
    assert grid.stored() == expected
    grid.press("n")
    assert grid.stored() == expected | {NAMES[10]: ""}
    grid.press("Control+z")
    grid.click(NAMES[9])
    grid.press("Shift+Digit3")
    expected |= {NAMES[9]: "metal"}
    assert grid.stored() == expected

    grid.tile(NAMES[21]).hover()
    grid.page.mouse.down()
    grid.tile(NAMES[12]).hover()
    grid.page.mouse.up()
    block = [NAMES[at] for at in (12, 13, 20, 21)]
    assert grid.selected == block
    grid.type_class("FOIL")
    expected |= all_as(CLASSES[-1], block)
    assert grid.stored() == expected
    expect(grid.tile(NAMES[12])).to_have_text("<b>tin</b> foil✓")

    grid.click(NAMES[16])
    grid.press("ArrowDown", "ArrowRight", "Shift+ArrowRight")
    grid.type_class("a new one")
    expect(grid.tile(NAMES[26])).to_contain_text("a new one")
    expected |= all_as("a new one", NAMES[25:27])
    assert grid.stored() == expected

    grid.press("Control+a", "ArrowLeft", "Control+a", "Space")  # with one image enlarged, the others are spared
    expect(grid.page.locator("#enlarged p")).to_have_text(NAMES[26])
    grid.press("Delete", "Space")
    del expected[NAMES[26]]
    assert grid.stored() == expected

    grid.press("r", "3")
    assert grid.stored() == all_as("paper", NAMES[:PER_SCREEN]) | expected
    assert grid.turn("Enter") == NAMES[PER_SCREEN : 2 * PER_SCREEN]
    assert grid.turn("Control+z") == NAMES[:PER_SCREEN], "undo shows what it changes"
    assert (grid.stored(), set(grid.selected)) == (expected, set(NAMES[:PER_SCREEN]) - set(expected))
    grid.press("Control+y")
    assert len(grid.stored()) == PER_SCREEN


def test_guesses_arrive_in_place_and_count_only_once_accepted(images, server, open_tab):
    grid = Grid(open_tab(server))
    frames = "(all) => all.map((each) => [each.dataset.name, each.getBoundingClientRect().toJSON()])"
    before = grid.tiles.evaluate_all(frames)
    grid.press("3")
    grid.click(NAMES[5])
    grid.click(NAMES[6], "Shift")
    # Enter comes in the very moment in which the guesses do.
    grid.page.evaluate(
        """() => new MutationObserver((_, observer) => {
            if (!document.querySelector("[data-state=guessed]")) return;
            observer.disconnect();
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
        }).observe(document.body, { attributes: true, subtree: true })"""
    )
    guess(images, NAMES[:30], [0.1, 0.875, 0.025])
    expect(grid.tile(NAMES[1])).to_have_text("metal?87%")
    expect(grid.page.locator("#toasts")).to_contain_text("only just")
    assert (grid.tiles.evaluate_all(frames), grid.selected) == (before, NAMES[5:7])
    assert (grid.having("guessed"), grid.stored()) == (NAMES[1:30], {NAMES[0]: "paper"})
    expect(grid.tile(NAMES[0])).to_have_css("border-top-style", "solid")
    expect(grid.tile(NAMES[1])).to_have_css("border-top-style", "dashed")

    grid.press("1", "s")
    guess(images, NAMES[20:22], [0.1, 0.2, 0.7])
    expect(grid.tile(NAMES[21])).to_contain_text("paper?")
    grid.page.wait_for_timeout(SEEING_MS)
    assert (grid.turn("Enter")[0], grid.selected) == (NAMES[0], NAMES[20:22]), "a changed guess is pointed out first"
    assert grid.turn("Enter") == NAMES[30:62], "what had no guess comes again, and what was skipped does not"
    expected = all_as("metal", NAMES[:30]) | {NAMES[0]: "paper"} | all_as("glass", NAMES[5:7])
    expected |= all_as("paper", NAMES[20:22])
    del expected[NAMES[7]]
    assert grid.stored() == expected

    grid.page.click("#view-done")
    grid.page.select_option("#class-filter", label="glass (2)")
    grid.loaded()
    grid.press("3")
    assert (grid.names(), grid.stored()) == (NAMES[5:7], expected | {NAMES[5]: "paper"})

    grid.page.fill("#grid-search", "69")
    expect(grid.tiles).to_have_text(["69.png"])
    grid.tiles.dblclick()
    expect(grid.page.locator("#enlarged")).to_be_visible()
    grid.press("n")
    expect(grid.page.locator("#toasts")).to_contain_text("once another has several")

    grid.page.reload()
    grid.tab.ready()
    grid.page.click("#view-skipped")
    grid.loaded()
    assert grid.names() == [NAMES[7]]
    grid.press("y")
    assert grid.stored()[NAMES[7]] == "metal"


def test_a_new_screen_has_equal_guesses_side_by_side(images, server, open_tab):
    guess(images, NAMES[::2], [0.9, 0.1, 0])
    guess(images, NAMES[1::2], [0.1, 0.9, 0])
    assert Grid(open_tab(server)).names() == NAMES[:PER_SCREEN:2] + NAMES[1:PER_SCREEN:2]


def test_early_screens_are_chosen_from_all_labels_and_later_ones_are_read_ahead(images, open_tab):
    for number in range(12 * PER_SCREEN - len(NAMES)):
        shutil.copy(images / NAMES[0], images / f"more-{number:03d}.png")
    with Server(images, "--task", "classify") as server:
        glass = {"id": "a", "class": server.ask("POST", "classes", name="glass")["id"], "accepted": True}
        names = server.ask("GET", "images")["names"]
        saves = [{"name": name, "revision": 0, "done": True, "objects": [glass]} for name in names[: 9 * PER_SCREEN]]
        server.ask("PUT", "labels/many", saves=saves)
        grid, done_when_asked = Grid(open_tab(server)), []

        def note(route):
            done_when_asked.append(len(classes_of_done(server)))
            route.continue_()

        grid.page.route("**/api/queue?*", note)
        with grid.page.expect_request(f"**/api/image?name={names[-1]}*"):
            grid.press("Control+a", "1", "Enter")
        assert (done_when_asked, grid.names()) == ([10 * PER_SCREEN] * 2, names[10 * PER_SCREEN : 11 * PER_SCREEN])
        grid.page.unroute("**/api/queue?*")
        grid.press("Control+a", "1")
        assert grid.turn("Enter") == names[11 * PER_SCREEN :]


def test_unreadable_images_are_marked_and_never_labelled(images, server, open_tab):
    empty, cut = (images / name for name in NAMES[20:22])
    empty.write_bytes(b"")
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(cut, "JPEG")
    cut.write_bytes(cut.read_bytes()[:2000])  # only its pixels are cut short
    grid = Grid(open_tab(server))
    expect(grid.page.locator("#view-broken")).to_contain_text("2")
    assert grid.having("broken") == NAMES[20:22]
    grid.press("Control+a", "1")
    assert set(grid.stored()) == set(grid.names()) - set(NAMES[20:22])
    grid.turn("Enter")
    grid.turn("d")
    assert grid.turn("d") == []
    expect(grid.page.locator("#grid-placard")).to_contain_text("30 done, 38 skipped, 2 unreadable.")

    grid.page.click("#view-broken")
    expect(grid.tiles).to_have_text(["cannot be read"] * 2)
    assert grid.names() == NAMES[20:22]


def test_a_kill_loses_neither_saved_labels_nor_those_made_meanwhile(images, server, open_tab):
    grid = Grid(open_tab(server))
    grid.press("Control+a", "1")
    expect(grid.page.locator("#saving")).to_have_text("Saved")
    server.kill()
    grid.click(NAMES[0])
    grid.click(NAMES[9], "Shift")
    grid.press("2")
    expect(grid.page.locator("#saving")).to_have_text("Not saved")
    grid.page.close()

    with Server(images, port=server.port) as again:
        assert classes_of_done(again) == all_as("glass", NAMES[:PER_SCREEN])
        grid = Grid(open_tab(again))
        assert grid.stored() == all_as("glass", NAMES[:PER_SCREEN]) | all_as("metal", NAMES[:10])
        assert grid.names()[0] == NAMES[PER_SCREEN]
