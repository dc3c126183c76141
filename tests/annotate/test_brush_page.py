"""The brush in a real browser. pycocotools decodes what it stores, and shapely says which pixels it should hold."""

import io

import numpy as np
import pytest
import shapely
from annotator import Server
from browsers import needs_chromium
from PIL import Image
from playwright.sync_api import expect
from pycocotools import mask as coco

SIZE = (96, 64)
LARGE = (4000, 3000)
ROAD, TREE, VOID = 2, 3, -1

pytestmark = [needs_chromium, pytest.mark.filterwarnings("ignore:__array__")]  # which pycocotools causes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("brush") / "photos").mkdir()
    for name in ("paint", "suggested", "tabs"):
        Image.new("RGB", SIZE).save(folder / f"{name}.png")
    Image.new("RGB", LARGE).save(folder / "large.jpg")
    with Server(folder, "--task", "segment") as running:
        for name, colour, number in (("road", "#ff0000", ROAD), ("tree", "#00ff00", TREE)):
            assert running.ask("POST", "classes", name=name, colour=colour)["id"] == number
        yield running


def masks_of(ids, **fields):
    objects = []
    for number in set(np.unique(ids).tolist()) - {0}:
        rle = coco.encode(np.asfortranarray(ids == number, np.uint8))
        mask = {"size": rle["size"], "counts": rle["counts"].decode()}
        objects.append({"id": str(number), "class": number, "accepted": True, "mask": mask} | fields)
    return objects


def stored(tab, name, count):
    """Each pixel's class, or 0, once the page shows `count` masks and is saved."""
    tab.saved(count)
    objects = tab.server.objects(name)
    assert len({each["class"] for each in objects}) == len(objects) == count
    ids = np.zeros(tab.size[::-1], np.int8, order="F")
    for each in objects:
        inside = coco.decode(each["mask"]).view(bool)
        assert not ids[inside].any(), "masks do not overlap"
        ids[inside] = each["class"]
    return ids


def centres():
    return shapely.points(*np.meshgrid(np.arange(SIZE[0]) + 0.5, np.arange(SIZE[1]) + 0.5))


def stroke(width, *points):
    """The pixels whose centres a round brush covers on its way through the points."""
    return shapely.distance(shapely.LineString([points[0], *points]), centres()) < width / 2


def set_width(tab, pixels):
    scale = (tab.at((1, 0)) - tab.at((0, 0)))[0]
    tab.page.fill("#brush-size", f"{round(float(np.log2(pixels * scale)), 2):g}")
    expect(tab.page.locator("#brush-pixels")).to_have_text(f"{pixels} px")


def test_strokes_polygons_and_the_eraser_change_exactly_their_pixels(server, open_tab):
    tab = open_tab(server, name := "paint.png")
    expected = np.zeros(SIZE[::-1], int)
    set_width(tab, 9)
    tab.press("1")
    tab.drag(*(corner := [(1.5, 10.5), (60.5, 10.5), (60.5, 62.5)]))  # over two edges of the image
    expected[stroke(9, *corner)] = ROAD
    assert np.array_equal(first := stored(tab, name, 1), expected)

    tab.press("2")
    tab.click(start := (20.5, 5.5))
    tab.page.keyboard.down("Shift")
    tab.click(end := (83.5, 47.5))
    tab.page.keyboard.up("Shift")
    expected[stroke(9, start, end)] = TREE
    assert np.array_equal(stored(tab, name, 2), expected)

    tab.press("x")
    tab.drag(*(cut := [(30.5, 2.5), (30.5, 32.5)]))
    expected[stroke(9, *cut)] = 0
    assert np.array_equal(stored(tab, name, 2), expected)

    tab.press("l")  # from here on, the road is safe
    tab.drag(*(cut := [(45.5, 34.5), (75.5, 34.5)]))
    expected[stroke(9, *cut) & (expected == TREE)] = 0
    tab.draw(*(notched := [(40, 20), (90, 20), (90, 30), (50, 30), (50, 50), (90, 50), (90, 60), (40, 60)]))
    expected[shapely.contains(shapely.Polygon(notched), centres()) & (expected == 0)] = TREE
    assert np.array_equal(stored(tab, name, 2), expected)

    shot = np.array(Image.open(io.BytesIO(tab.page.screenshot())).convert("RGB"))
    tints = [shot[*tab.at(point).astype(int)[::-1]] > 50 for point in ((8, 10), (80, 55), (10, 50))]
    assert np.array_equal(tints, [[1, 0, 0], [0, 1, 0], [0, 0, 0]]), "each class shows where it was painted"

    tab.press("b")
    tab.drag((10, 50), (20, 55), release=False)
    tab.press("Escape")
    tab.page.mouse.up()
    tab.press(*["Control+z"] * 5)
    assert np.array_equal(stored(tab, name, 1), first)


def test_a_suggested_mask_is_corrected_and_accepted_and_its_other_pixels_stay(server, open_tab):
    ids = np.random.default_rng(0).choice([0, ROAD, TREE, VOID], SIZE[::-1])
    ids[:, :3], ids[:8, 40:48] = ROAD, TREE
    server.save(name := "suggested.png", masks_of(ids, accepted=False, source="import"))
    tab = open_tab(server, name)
    set_width(tab, 5)
    tab.click((44, 4), button="right")
    expect(tab.page.locator("#classes .current")).to_contain_text("tree")
    tab.drag(*(line := [(1.5, 30.5), (40.5, 30.5)]))
    ids[stroke(5, *line)] = TREE
    assert np.array_equal(stored(tab, name, 3), ids)
    assert [each["class"] for each in server.objects(name) if each["accepted"]] == [TREE]

    tab.press("v")
    tab.click((1, 5))
    tab.press("2")
    assert np.array_equal(stored(tab, name, 2), np.where(ids == ROAD, TREE, ids))
    tab.press("Control+z", "m")  # and yes to deleting the suggestions
    assert np.array_equal(stored(tab, name, 1), np.where(ids == TREE, TREE, 0))
    tab.press("Control+z", "g", "a")
    assert np.array_equal(stored(tab, name, 3), ids)
    assert server.ask("GET", "labels", name=name)["done"]


def test_two_tabs_merge_pixel_by_pixel_and_undo_spares_the_other(server, open_tab):
    tab = open_tab(server, name := "tabs.png")
    tab.hold("changes")
    theirs = np.zeros(SIZE[::-1], int)
    theirs[:, 20:30], theirs[:, 50:60] = ROAD, TREE
    server.save(name, masks_of(theirs))
    set_width(tab, 7)
    tab.press("1")
    tab.drag(*(line := [(10.5, 30.5), (80.5, 30.5)]))
    assert np.array_equal(stored(tab, name, 2), np.where(stroke(7, *line), ROAD, theirs))
    tab.press("Control+z")
    assert np.array_equal(stored(tab, name, 2), theirs)


def test_keys_and_the_wheel_size_the_brush_down_to_one_pixel_of_a_large_photo(server, open_tab):
    ids = np.zeros(LARGE[::-1], np.int8, order="F")
    ids[1000:, 500:3500] = TREE
    rle = coco.encode((ids == TREE).view(np.uint8))
    mask = {"size": rle["size"], "counts": rle["counts"].decode()}
    server.save(name := "large.jpg", [{"id": "a", "class": TREE, "accepted": True, "mask": mask}])
    tab = open_tab(server, name)
    tab.hold("image")  # the sharper picture that zooming asks for
    size = tab.page.locator("#brush-size")
    tab.page.mouse.move(*(spot := tab.at((2510, 2010)).round()))
    tab.press("1", "]", "]")
    expect(size).to_have_value("5.5")
    tab.page.keyboard.down("Shift")
    tab.page.mouse.wheel(0, 1000)
    expect(size).to_have_value("3")
    tab.page.keyboard.up("Shift")
    tab.press(*"[" * 8)
    tab.page.mouse.wheel(0, -1500)
    expect(tab.page.locator("#brush-pixels")).to_have_text("1 px")
    tab.page.mouse.click(*spot)
    x, y = np.floor((spot - tab.at((0, 0))) / (tab.at((1, 1)) - tab.at((0, 0)))).astype(int)
    ids[y, x] = ROAD
    assert np.array_equal(stored(tab, name, 2), ids)
