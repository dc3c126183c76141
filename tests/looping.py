"""Images to label, and a user of the queue and the Train button, for the tests of the loop."""

import numpy as np
import tomli_w
from annotator import until
from PIL import Image

TINY = {"model": "test_resnet", "pretrained": False, "device": "cpu", "precision": "fp32"}
COLOURS = ("red", "green", "blue")


def write_colours(folder, count):
    """Distinct blotches, each tinted with the colour that is its class. Returns the class id of each name."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    truth = {f"{number:03d}.png": 1 + number * len(COLOURS) // count for number in range(count)}
    for name, class_id in truth.items():
        blotches = generator.integers(0, 120, (16, 16, 3), dtype=np.uint8)
        blotches[..., class_id - 1] += 120
        Image.fromarray(blotches).resize((48, 40), Image.Resampling.BICUBIC).save(folder / name)
    return truth


def train_config(folder, **settings):
    """The flags that make the Train button, and the embeddings, use a tiny model."""
    (path := folder / "train.toml").write_text(tomli_w.dumps(TINY | settings))
    return "--train-config", path


def add_colours(server):
    for name in COLOURS:
        server.ask("POST", "classes", name=name)


def label(server, truth, names):
    for name in names:
        server.save(name, [{"id": "a", "class": truth[name], "accepted": True}], done=True)


def wait_for_embeddings(server):
    until(lambda: server.ask("GET", "queue", count=1)["progress"] == 1)


def settled(server):
    """The status of training, once no round runs and every suggestion is made."""

    def status_if_idle():
        status = server.ask("GET", "training")
        return not status["running"] and (status["suggesting"]["error"] or not status["suggesting"]["left"]) and status

    return until(status_if_idle)
