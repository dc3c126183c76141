"""What the page says of the outline model, against a real learner that is held up, killed and rolled back."""

import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import shapely
from annotator import Server, square, until
from browsers import needs_chromium
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from foveal.datasets.reader import read_labelled
from foveal.labels import masks
from foveal.nn import sam
from foveal.nn.pretrained import REVISIONS

pytestmark = [needs_chromium, pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")]


def settled(server):
    """The status, once the learner has nothing left to do."""

    def status():
        time.sleep(0.2)  # asking takes the core from the learner
        now = server.ask("GET", "learning")
        assert "error" not in now, now["error"]
        return not (now["starting"] or now["busy"]) and now

    return until(status, 300)


def accept_with_one_vertex_dragged(server, shapes, count):
    """Accept the model's proposals. On every second one, a vertex is first moved by two pixels."""
    images = [image for image in read_labelled(shapes).images if image.split == "train"]
    for number, image in enumerate(images[:count]):
        name, box = image.files[0].name, list(masks.box_xywh(image.read_labels().objects[-1].rle))
        first = server.ask("POST", "outline", name=name, box=box)["polygon"]
        placed = [[first[0][0] + 2, first[0][1]]] * (number % 2)
        record = {"source": "model", "box": box, "first": first, "fixed": placed, "edits": len(placed)}
        server.save(name, [square(parts=[placed + first[len(placed) :]], **record)])


@pytest.fixture(scope="module")
def server(shapes, outline_run, tmp_path_factory):
    """Its learner is held up as it starts."""
    images = shutil.copytree(shapes / "images/train", tmp_path_factory.mktemp("learning") / "photos")
    with Server(images, "--run", outline_run, full_priority=True, slow_jobs=True) as running:
        running.jobs()[0].suspend()
        yield running
        for child in running.jobs():
            child.resume()


def test_the_page_tells_only_what_the_learner_has_done(server, shapes, open_tab):
    [learner] = server.jobs()
    page = open_tab(server, "train-0000.png").page
    state, toasts, versions = map(page.locator, ("#proposer", "#toasts", "#versions"))
    expect(state).to_have_text("Your model proposes the polygons. Learning is starting…")
    learner.resume()
    expect(state).to_contain_text("It needs more accepted objects.", timeout=120_000)

    # Light corrections do not keep new weights out, and a learner that has not seen them is not up to date.
    learner.suspend()
    accept_with_one_vertex_dragged(server, shapes, 12)
    expect(state).to_contain_text("Learning now.")
    learner.resume()
    learned = settled(server)
    expect(page.locator("#learned")).to_have_text("12 objects learned")
    expect(state).to_contain_text("Up to date.")

    learner.suspend()
    versions.select_option("0")
    expect(state).to_contain_text("Rolling back…")
    assert "olled back" not in toasts.inner_text()
    learner.resume()
    expect(toasts).to_contain_text("Rolled back.")
    assert server.ask("GET", "learning")["version"] == 0

    newest = str(learned["version"])
    [weights] = Path(server.ask("GET", "project")["labels"]).glob(f"model/*/version-{newest:0>6}.*")
    weights.rename(aside := weights.with_suffix(".aside"))
    versions.select_option(newest)
    expect(toasts).to_contain_text(re.compile(rf"not rolled back\. \S*{weights.name} does not exist"))
    aside.rename(weights)

    learner.suspend()
    versions.select_option(newest)
    expect(state).to_contain_text("Rolling back…")
    learner.kill()
    expect(toasts).to_contain_text("not rolled back. Its process was killed")
    expect(state).to_contain_text("Learning has stopped")
    assert "Its process was killed" in server.said

    page.click("#pause:text('Restart')")
    expect(state).not_to_contain_text("stopped")
    assert settled(server)["objects"] == 12


def test_a_model_that_is_not_ready_never_shows_the_iou_that_it_needs(server, open_tab):
    page = open_tab(server, "train-0000.png").page
    trial = {"needed": 0.75, "objects": 8, "of": 8}
    status = server.ask("GET", "learning") | {"proposer": "hand", "trial": trial | {"own": 0.748}}
    page.route("**/api/learning?*", lambda route: route.fulfill(json=status))
    expect(page.locator("#proposer")).to_contain_text("It is at IoU 0.74, and needs 0.75.")
    status["trial"] = trial | {"own": 0.612}
    expect(page.locator("#proposer")).to_contain_text("It is at IoU 0.61, and needs 0.75.")


def discs(path):
    """Write one image of many discs, since SAM takes seconds an image. Returns their true outlines."""
    generator = np.random.default_rng(0)
    image = Image.fromarray(generator.integers(0, 110, (6, 6, 3), np.uint8)).resize((480, 480))
    centres = [(x, y) for y in range(40, 480, 80) for x in range(40, 480, 80)]
    outlines = [shapely.Point(centre).buffer(generator.uniform(24, 32)) for centre in centres]
    for outline in outlines:
        ImageDraw.Draw(image).polygon(outline.exterior.coords, tuple(generator.integers(130, 256, 3).tolist()))
    path.parent.mkdir()
    image.save(path)
    return outlines


@pytest.fixture
def only_sam(tmp_path):
    """An environment in which SAM's real weights are the only ones to be had, so the model starts from nothing."""
    files = ["config.json", "model.safetensors"]
    try:
        snapshot = snapshot_download(sam.REPOSITORY, revision=REVISIONS[sam.REPOSITORY], allow_patterns=files)
    except OSError as error:
        pytest.skip(f"SAM's weights cannot be fetched: {error}")
    (hub := tmp_path / "hub").mkdir()
    (hub / Path(snapshot).parents[1].name).symlink_to(Path(snapshot).parents[1])
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(hub)}


def test_sam_proposes_until_the_model_takes_over_and_again_after_a_rollback(only_sam, tmp_path, open_tab):
    outlines = iter(2 * discs(tmp_path / "photos/discs.png"))
    with Server(tmp_path / "photos", "--sam", env=only_sam, full_priority=True) as server:
        assert not server.jobs(), "nothing is loaded before the task is chosen"
        for task, processes in (("detect", 0), ("instances", 1), ("segment", 0), ("instances", 1)):
            server.ask("PUT", "task", task=task)
            assert len(server.jobs()) == processes
        tab = open_tab(server, "discs.png")
        state, toasts = map(tab.page.locator, ("#proposer", "#toasts"))
        until(lambda: settled(server)["sam"] != "loading")
        assert settled(server)["sam"] == "ready", server.said
        expect(state).to_contain_text("SAM proposes until your model does as well.")

        def box_and_accept():
            """Who proposed the polygon of the next disc, which must fit it."""
            truth, before = next(outlines), len(server.objects("discs.png"))
            tab.drag(*np.reshape(truth.bounds, (2, 2)))
            tab.press("Enter")
            newest = until(lambda: [each for each in server.objects("discs.png")[before:] if each["accepted"]], 300)[0]
            own = shapely.Polygon(newest["parts"][0])
            assert own.intersection(truth).area / own.union(truth).area > 0.85  # the box itself scores 0.785
            return newest["source"]

        sources = []
        while settled(server)["proposer"] == "sam":
            sources.append(box_and_accept())
        assert len(sources) >= 8 and set(sources) == {"sam"}
        expect(toasts).to_contain_text("Your model is ready")
        assert box_and_accept() == "model"

        tab.page.select_option("#versions", label="to the start, cannot propose")
        expect(toasts).to_contain_text("Rolled back. That version cannot propose polygons. SAM")
        expect(state).to_contain_text("SAM proposes until your model does as well. Paused.")
