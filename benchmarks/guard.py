"""How much the annotator's model learns from users who correct its proposals not at all, a little, or fully.

python benchmarks/guard.py DATA RUN [--objects 60]

The trainer is the annotator's own. Each user waits until it is idle, so the machine's speed does not matter.
"""

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import launch
import numpy as np
from PIL import Image

from foveal.annotate.background import Message, Orders
from foveal.annotate.trainer import OnlineTrainer
from foveal.annotate.versions import Versions
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.datasets.store import Store, StoredLabels
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.labels import masks, polygons
from foveal.metrics.outlines import Truth
from foveal.predict.crops import Frame, polygon_of
from foveal.tasks.outline.config import SMALLEST_AREA
from foveal.tasks.outline.network import Network
from foveal.tasks.outline.outliner import outliner

VAL_OBJECTS = 100


class Case(NamedTuple):
    path: Path
    image: Image.Image
    truth: Truth

    def proposal(self, network: Network) -> np.ndarray:
        frame = Frame.around(masks.box_xywh(self.truth.rle), self.image.size)
        return outliner(network.eval())(self.image, [frame]).objects[0].polygons[0]


def cases(data: Path, split: str, count: int) -> list[Case]:
    """Up to three objects of each image, in a fixed shuffled order."""
    images = [image for image in read_labelled(data, need=Need.MASKS).images if image.split == split]
    found: list[Case] = []
    for at in interleave([image.name for image in images]):
        if len(found) < count:
            pixels, labels = images[at].read()
            usable = [each for each in labels.objects if not each.crowd and masks.area(each.rle) >= SMALLEST_AREA]
            found += [Case(images[at].files[0], pixels, Truth(each.rle, polygon_of(each))) for each in usable[:3]]
    return found[:count]


def unchanged(_: int, first: np.ndarray, truth: Truth) -> tuple[np.ndarray, list]:
    return first, []


def one_vertex(number: int, first: np.ndarray, truth: Truth) -> tuple[np.ndarray, list]:
    """On every second object, the vertex that is furthest off is dragged onto the true outline."""
    if number % 2:
        return first, []
    spots = [min(polygons.nearest_on_edges(truth.polygon, each), key=lambda at: np.hypot(*at - each)) for each in first]
    worst = np.hypot(*(spots - first).T).argmax()
    return np.vstack([first[:worst], spots[worst], first[worst + 1 :]]), [spots[worst].tolist()]


def mended(_: int, first: np.ndarray, truth: Truth) -> tuple[np.ndarray, list]:
    return truth.polygon, truth.polygon.tolist()


USERS = {"unchanged": unchanged, "one-vertex": one_vertex, "mended": mended}


def label(user: str, work: list[Case], store: Store, trainer: OnlineTrainer) -> Iterator[Message]:
    """Accept an object, and give the order that the server would."""
    for number, case in enumerate(work):
        first = case.proposal(trainer.learner.network)
        final, placed = USERS[user](number, first, case.truth)
        record = {"source": "model", "first": first.tolist(), "fixed": placed, "edits": len(placed)}
        item = {"id": str(number), "class": 1, "parts": [final.tolist()], "accepted": True} | record
        name = case.path.relative_to(store.images).as_posix()
        old = store.labels(name)
        objects = [*old.objects, item | {"box": list(masks.box_xywh(case.truth.rle))}]
        store.save(name, StoredLabels(objects, False, case.image.size, old.revision))
        yield {}


def learn(user: str, data: Path, run: Path, work: list[Case], folder: Path) -> OnlineTrainer:
    store, versions, orders = Store(folder / "labels.sqlite", data), Versions(folder / "model"), Orders()
    store.put_class(1, "object")
    versions.start_from(run, print)

    def when_idle(status: Message) -> None:
        if status.get("busy") is False:
            orders.put(next(actions, None))

    trainer = OnlineTrainer(store, versions, Hardware.set_up(TrainConfig(out=folder, device="cpu")), when_idle)
    actions = label(user, work, store, trainer)
    trainer.run(orders)
    return trainer


def true_iou(network: Network, val: list[Case]) -> float:
    return float(np.mean([case.truth.ious([case.proposal(network)])[0] for case in val]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("run", type=Path)
    parser.add_argument("--objects", type=int, default=60)
    parser.add_argument("--users", nargs="+", choices=USERS, default=list(USERS))
    arguments = parser.parse_args()
    work = cases(arguments.data, "train", arguments.objects)
    score = functools.partial(true_iou, val=cases(arguments.data, "val", VAL_OBJECTS))
    launch.header("user", "objects learned", "times that new weights were taken", "val IoU")
    for user in arguments.users:
        with tempfile.TemporaryDirectory() as scratch:
            trainer = learn(user, arguments.data, arguments.run, work, Path(scratch))
            network, in_use = trainer.learner.network, trainer.versions.index().in_use
            launch.row(user, f"{in_use.objects} of {len(work)}", in_use.version, f"{score(network):.3f}")
            network.load_state_dict(trainer.versions.weights(0), strict=False)
    launch.row("before learning", "", "", f"{score(network):.3f}")


if __name__ == "__main__":
    main()
