"""The annotator's brush in Chromium, on a 12-megapixel photo that masks of eleven classes cover.

python benchmarks/brush.py
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import launch
import machine
import numpy as np
from annotate_limits import FRAMES, QUIET
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from foveal.labels import masks

SIZE = (4000, 3000)
CLASSES = 11
STROKE = """async () => {
  const canvas = document.getElementById("shapes"), times = [];
  for (let frame = 0; frame < 120; frame++) {
    const at = { clientX: 400 + 4 * frame, clientY: 380 + 200 * Math.sin(frame / 6) };
    canvas.dispatchEvent(new PointerEvent("pointermove", at));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times;
}"""


def label(server: launch.Annotator) -> None:
    """Each pixel gets the class whose smooth random field is highest, which gives some hundreds of patches."""
    fields = np.random.default_rng(0).random((12, 16, CLASSES), np.float32)
    ids = cv2.resize(fields, SIZE, interpolation=cv2.INTER_CUBIC).argmax(axis=2)
    objects = []
    for at, rle in masks.from_ids(ids).items():
        number = server.call("POST", "api/classes", name=f"class {at}")["id"]
        objects.append({"id": str(at), "class": number, "accepted": False, "mask": rle})
    server.call("PUT", "api/labels", name="photo.jpg", revision=0, done=False, objects=objects)


def measure(page: Page, name: str, action: Callable[[], list[float] | None]) -> None:
    """`action` gives the times of its frames, if it has any."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    start = time.monotonic()
    times = action()
    steps = np.diff(times) if times else [1000 * (time.monotonic() - start)]
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    figures = [*np.percentile(steps, (50, 95)), 1000 * metrics["TaskDuration"] / len(steps)]
    launch.row(name, *(f"{each:.0f}" for each in figures))


def main() -> None:
    print(machine.describe())
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        (folder := Path(scratch) / "photos").mkdir()
        noise = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(SIZE).save(folder / "photo.jpg")
        with launch.Annotator(folder, "--task", "segment", "--order", "name") as server:
            label(server)
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            page.goto(server.url)
            page.wait_for_selector("body[data-ready]")
            page.mouse.move(400, 380)
            page.mouse.down()

            def release() -> None:
                page.mouse.up()
                page.wait_for_selector("#saving[data-state=saved]")

            launch.header("step", "median, ms", "95th percentile, ms", "the page's CPU, ms")
            measure(page, "a frame of a stroke", lambda: page.evaluate(STROKE))
            measure(page, 'from its end to "Saved"', release)
            measure(page, "a frame of zooming", lambda: page.evaluate(FRAMES))


if __name__ == "__main__":
    main()
