"""The annotator under SIGKILL, on a folder of 50,000 images, and zooming a 24-megapixel photo in Chromium.

python benchmarks/annotate_limits.py RUN [--kills 20]
"""

import argparse
import http.client
import io
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path

import launch
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
FRAMES = """async () => {
  const canvas = document.getElementById("shapes"), times = [];
  for (let frame = 0; frame < 120; frame++) {
    canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: frame % 60 < 30 ? -45 : 45, clientX: 600, clientY: 400 }));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times;
}"""


def kills(folder: Path, run: Path, count: int) -> None:
    Image.new("RGB", (64, 64)).save(folder / "a.png")
    chance, acknowledged, lost, unanswered = random.Random(0), 0, 0, 0
    servers = []
    for _ in range(count + 1):
        servers.append(server := launch.Annotator(folder, "--run", run, "--order", "name"))
        labels = server.call("GET", "api/labels?name=a.png")
        stored = labels["objects"][0]["edits"] if labels["objects"] else 0
        lost, unanswered = lost + max(0, acknowledged - stored), unanswered + (stored > acknowledged)
        threading.Timer(chance.uniform(0.1, 0.6), server.process.kill).start()
        try:
            while True:
                stored += 1
                item = {"id": "a", "class": 1, "parts": [[[0, 0], [30, 0], [stored % 60, 30]]], "accepted": True}
                objects = [item | {"edits": stored}]
                labels = server.call(
                    "PUT", "api/labels", name="a.png", revision=labels["revision"], done=False, objects=objects
                )
                acknowledged = stored
        except (OSError, http.client.HTTPException):
            server.process.wait()
    for server in servers:  # a learner outlives its killed server by a moment, and shares its stderr
        server.process.wait()
    print(f"{count} kills: {acknowledged} saves, {lost} lost after their answer, {unanswered} kept without one")


def large(folder: Path, run: Path) -> None:
    small = io.BytesIO()
    Image.new("RGB", (64, 64), "teal").save(small, "JPEG")
    for number in range(1, 50_000):
        (folder / f"{number}.jpg").write_bytes(small.getvalue())
    noise = np.random.default_rng(0).integers(256, size=(400, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((6000, 4000)).save(folder / "0.jpg")
    start = time.monotonic()
    with launch.Annotator(folder, "--run", run, "--order", "name") as server, sync_playwright() as playwright:
        started = time.monotonic() - start
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        start = time.monotonic()
        page.goto(server.url)
        page.wait_for_selector("body[data-ready]")
        print(
            f"50,000 images: the server is up in {started:.1f} s, and the page in {time.monotonic() - start:.1f} s more"
        )
        median, tail = np.percentile(np.diff(page.evaluate(FRAMES)), (50, 95))
        print(f"zooming 24 megapixels: {median:.0f} ms a frame, and {tail:.0f} ms at the 95th percentile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("many", "one"):
            (Path(scratch) / name).mkdir()
        large(Path(scratch) / "many", arguments.run)
        kills(Path(scratch) / "one", arguments.run, arguments.kills)


if __name__ == "__main__":
    main()
