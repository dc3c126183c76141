"""The server's page in headless Chromium."""

import dataclasses

import numpy as np
import tifffile
from browsers import chromium, needs_chromium
from PIL import Image
from playwright.sync_api import expect
from served import serving

import foveal

MARKUP = "<b id=markup>"
DROP = """([bytes, name]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
PIXELS = "(canvas) => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"


@needs_chromium
def test_an_image_is_shown_with_its_result(run_of, scenes, tmp_path):
    model = foveal.load(run_of("detect"))
    described = model.predictor.description.model_copy(update={"classes": [MARKUP + each for each in model.classes]})
    model.predictor = dataclasses.replace(model.predictor, description=described)
    model.min_score = 0
    model.min_score = model.predict(scenes[0])[0].objects[2].score
    found, pixels = model.predict(scenes[0])[0].objects, np.asarray(Image.open(scenes[0]).convert("RGB"))
    tifffile.imwrite(deep := tmp_path / "deep.tif", pixels.astype(np.uint16) * 257, photometric="rgb")

    with serving(model) as client, chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(client.url)
        page.wait_for_selector("body[data-ready]")

        def drawn_share():
            shown = np.reshape(page.locator("#overlay").evaluate(PIXELS), (128, 128, 4))[..., :3]
            return (np.abs(shown - pixels).max(2) > 60).mean()

        page.set_input_files("#file", deep)
        expect(page.locator("#result td:first-child")).to_have_text([each.label for each in found])
        assert drawn_share() > 0.03

        page.fill("[name=min_score]", "1")
        page.keyboard.press("Enter")
        expect(page.locator("#result")).to_have_text("No object was found.")
        assert drawn_share() < 0.01

        page.evaluate(DROP, [list(b"some notes"), MARKUP])
        expect(page.locator("#problem")).to_contain_text("no image in a known format")
        expect(page.locator("#status")).to_contain_text(MARKUP)
        expect(page.locator("#overlay")).to_be_hidden()
        assert not errors and not page.locator("#markup").count()
