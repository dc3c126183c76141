"""A simulated user labels a data set's train images in the queue's order, over HTTP alone, and presses Train.

python benchmarks/labelling.py classes DATA [--full RUN] [--share 0.1]     top-1 on DATA's own val, against all labels
python benchmarks/labelling.py boxes DATA [--rounds 1] [--last 50]         actions on the last images, against by hand
python benchmarks/labelling.py latency DATA [--labels 40]                  saving and loading, with and without a round

Each seed gives the images other names, and so another validation draw and order, and seeds the training.

The actions for boxes: by hand, one for each box and one key to finish the image. With suggestions, those are paired
one to one with the true boxes for the fewest actions. A pair whose IoU reaches the threshold costs nothing. One that
reaches it by dragging one corner costs one, and so does a wrong class. Any other suggestion is deleted and any other
true box drawn, for one each, and one key accepts the image. Neither way pays for choosing a class to draw or for
selecting a box. The user stores what was left on the screen, so a suggestion that was good enough is trained on.
"""

import argparse
import contextlib
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import launch
import machine
import numpy as np
from scipy.optimize import linear_sum_assignment

from foveal.annotate.embedder import CACHE
from foveal.datasets import Need
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import stable_rank
from foveal.labels import boxes

SCREEN = 40
ROWS = 13
"""How many images the page shows at once: in the grid of classes, and in the list of the other tasks."""
SCREENS_WITHOUT_READING_AHEAD = 10
IOUS = (0.5, 0.7)
"""The user accepts a box from the first IoU on. The actions are counted for each."""
CORNERS = ([0, 1], [2, 1], [0, 3], [2, 3])


@dataclass
class User:
    server: launch.Annotator
    truth: dict[str, LabelledImage]
    ids: dict[str, int]
    """The server's id of each class."""
    classes: list[str]
    minutes: float | None

    def next(self, count: int) -> list[str]:
        return self.server.call("POST", "api/queue", count=count)["names"]

    def wait_for(self, condition: Callable[[dict], object]) -> dict:
        while not condition(status := self.server.call("GET", "api/training")):
            if error := status["error"] or status["suggesting"]["error"] or status["embedding"]["error"]:
                raise SystemExit(error)
            time.sleep(1)
        return status

    def press_train(self) -> dict:
        return self.server.call("POST", "api/training", start=True, minutes=self.minutes)["running"]

    def train(self) -> dict:
        """Press Train, and return the round once it has finished, with its `minutes`."""
        begun = self.press_train()
        return begun | self.wait_for(lambda status: len(status["rounds"]) == begun["number"])["rounds"][-1]

    def label_screen(self, screen: int, count: int) -> None:
        """As in the page, a later screen is fetched before this one is done, and so is chosen without these labels."""
        shown = self.next(SCREEN * (2 if screen >= SCREENS_WITHOUT_READING_AHEAD else 1))[:SCREEN]
        stored = self.server.call("POST", "api/labels/read", names=shown[:count])["labels"]
        saves = []
        for name, labels in stored.items():
            objects = [{"id": "a", "class": self.ids[self.truth[name].label], "accepted": True}]
            saves.append({"name": name, "revision": labels["revision"], "done": True, "objects": objects})
        results = self.server.call("PUT", "api/labels/many", saves=saves)["results"]
        assert all("revision" in each for each in results.values()), results

    def correct_next(self) -> list[int]:
        """Label the next image's boxes. Returns the actions by hand, and those with its suggestions at each IoU."""
        name = self.next(ROWS)[0]
        labels = self.server.call("GET", f"api/labels?name={name}")
        true = self.truth[name].read_labels().objects
        true_ids = np.array([self.ids[self.classes[at]] for at in true.class_id], int)
        ids = np.array([each["class"] for each in labels["objects"]], int)
        xyxy = np.reshape([each["box"] for each in labels["objects"]], (-1, 2, 2)).cumsum(axis=1).reshape(-1, 4)
        outcomes = [corrected(xyxy, ids, true.xyxy, true_ids, iou) for iou in IOUS]
        objects = [
            {"id": str(at), "class": int(class_id), "box": [*box[:2], *(box[2:] - box[:2])], "accepted": True}
            for at, (class_id, box) in enumerate(zip(true_ids, outcomes[0][1], strict=True))
        ]
        self.server.call("PUT", "api/labels", name=name, revision=labels["revision"], done=True, objects=objects)
        return [len(true) + 1, *(actions for actions, _ in outcomes)]


def corrected(
    xyxy: np.ndarray, ids: np.ndarray, true_xyxy: np.ndarray, true_ids: np.ndarray, iou: float
) -> tuple[int, np.ndarray]:
    """The fewest actions that turn suggestions into the true boxes, and each of those as it then is."""
    final = true_xyxy.astype(float)
    savings = np.zeros((len(xyxy), len(final)))  # against deleting the one and drawing the other
    mended = {}
    for at, true_at in zip(*boxes.iou(xyxy, final).nonzero(), strict=True):
        tries = np.tile(xyxy[at], (1 + len(CORNERS), 1)).astype(float)
        for dragged, corner in zip(tries[1:], CORNERS, strict=True):
            dragged[corner] = final[true_at, corner]
        fits = boxes.iou(tries, final[[true_at]])[:, 0]
        best = 0 if fits[0] >= iou else fits.argmax()
        if fits[best] >= iou:
            savings[at, true_at] = 2 - bool(best) - int(ids[at] != true_ids[true_at])
            mended[at, true_at] = tries[best]
    pairs = [pair for pair in zip(*linear_sum_assignment(savings, maximize=True), strict=True) if savings[pair]]
    for pair in pairs:
        final[pair[1]] = mended[pair]
    return len(xyxy) + len(final) - int(sum(savings[pair] for pair in pairs)) + 1, final


@contextlib.contextmanager
def annotating(task: str, seed: int, arguments: argparse.Namespace) -> Iterator[User]:
    """A new project of the train images, in one flat folder and under names that say nothing. They are embedded."""
    data = read_labelled(arguments.data, need=Need.CLASSES if task == "classify" else Need.BOXES)
    train = sorted((each for each in data.images if each.split == "train"), key=lambda each: stable_rank(each.name))
    truth = {
        stable_rank(f"{seed} {image.name}").hex()[:12] + image.files[0].suffix: image
        for image in train[: arguments.max_images]
    }
    classes = data.classes if task == "classify" else [data.classes[at] for at in data.category_ids]
    with tempfile.TemporaryDirectory() as scratch:
        images, labels, config = (Path(scratch) / name for name in ("images", "labels", "train.toml"))
        images.mkdir()
        for name, image in truth.items():
            shutil.copy(image.files[0], images / name)
        config.write_text(f"seed = {seed}\n")
        with launch.Annotator(images, "--task", task, "--labels", labels, "--train-config", config) as server:
            if arguments.embeddings.exists():
                shutil.copy(arguments.embeddings, labels / CACHE)
            ids = {name: server.call("POST", "api/classes", name=name)["id"] for name in classes}
            user = User(server, truth, ids, data.classes, arguments.minutes)
            user.next(1)
            user.wait_for(lambda status: status["embedding"]["progress"] == 1)
            shutil.copy(labels / CACHE, arguments.embeddings)
            yield user


def top1_of(run: Path | str, data: Path) -> float:
    return launch.last_line_of([sys.executable, "-m", "foveal", "eval", run, data, "--json"])["top1"]


def classes(arguments: argparse.Namespace, scratch: Path) -> None:
    if arguments.full:
        full = top1_of(arguments.full, arguments.data)
    else:
        full = launch.foveal("classify", arguments.data, scratch / "full", arguments.full_minutes)["top1"]
    launch.header("seed", "labels", "of them val", "minutes", "the page's score", "top-1", f"of all labels' {full:.3f}")
    scores = []
    for seed in range(arguments.seeds):
        with annotating("classify", seed, arguments) as user:
            wanted = int(arguments.share * len(user.truth))
            for labelled in range(0, wanted, SCREEN):
                user.label_screen(labelled // SCREEN, min(SCREEN, wanted - labelled))
            round = user.train()
            run = shutil.copytree(round["run"], scratch / f"run-{seed}")
        scores.append(top1 := top1_of(run, arguments.data))
        facts = round["labels"], round["validated"], round["minutes"]
        launch.row(seed, *facts, f"{round['score']:.3f}", f"{top1:.3f}", f"{top1 / full:.1%}")
    launch.row("mean", "", "", "", "", f"{statistics.mean(scores):.3f}", f"{statistics.mean(scores) / full:.1%}")


def objects(arguments: argparse.Namespace, _: Path) -> None:
    def with_shares(by_hand: float, *actions: float) -> list[str]:
        return [f"{by_hand:.0f}", *(f"{each:.0f} ({each / by_hand:.0%})" for each in actions)]

    launch.header("seed", "labels", "minutes", "box AP", "actions by hand", *(f"at IoU {iou}" for iou in IOUS))
    totals = []
    for seed in range(arguments.seeds):
        with annotating("detect", seed, arguments) as user:
            before = len(user.truth) - arguments.last
            stops = np.linspace(0, before, arguments.rounds + 1, dtype=int)
            for start, stop in itertools.pairwise(stops):
                for _image in range(start, stop):
                    user.correct_next()
                round = user.train()
                user.wait_for(lambda status: not status["suggesting"]["left"])
            totals.append(np.sum([user.correct_next() for _ in range(arguments.last)], axis=0))
        launch.row(seed, round["labels"], round["minutes"], f"{round['score']:.3f}", *with_shares(*totals[-1]))
    launch.row("mean", "", "", "", *with_shares(*np.mean(totals, axis=0)))


def latency(arguments: argparse.Namespace, _: Path) -> None:
    """Five times a second, the user saves an image's boxes, loads another image whole, and asks for the queue."""

    def measure(phase: str, goes_on: Callable[[dict], object]) -> None:
        times = []
        while goes_on(call("GET", "api/training")):
            revision = call("GET", f"api/labels?name={name}")["revision"]
            marks = [time.perf_counter()]
            call("PUT", "api/labels", name=name, revision=revision, done=True, objects=drawn)
            marks.append(time.perf_counter())
            user.server.fetch("GET", f"api/image?name={next(others)}")
            marks.append(time.perf_counter())
            user.next(ROWS)
            times.append(1000 * np.diff([*marks, time.perf_counter()]))
            time.sleep(0.2)
        cells = (f"{median:.1f}, {tail:.1f}" for median, tail in np.percentile(times, (50, 95), axis=0).T)
        launch.row(phase, len(times), *cells)

    with annotating("detect", 0, arguments) as user:
        call, others, name = user.server.call, itertools.cycle(user.truth), user.next(1)[0]
        for _image in range(arguments.labels):
            user.correct_next()
        drawn = call("GET", f"api/labels?name={name}")["objects"]
        launch.header("while", "samples", *(f"{each}: median, 95% (ms)" for each in ("save", "image", "queue")))
        end = time.monotonic() + 20
        measure("idle", lambda _: time.monotonic() < end)
        user.press_train()
        measure("training", lambda status: status["running"])
        measure("suggesting", lambda status: status["suggesting"]["left"] and not status["suggesting"]["error"])


def main() -> None:
    figures = {"classes": classes, "boxes": objects, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--minutes", type=float, help="of each round [what the page offers]")
    parser.add_argument("--embeddings", type=Path, help="a file that keeps them from one command to the next")
    parser.add_argument("--max-images", type=int, help="use only a fixed sample of the train images")
    parser.add_argument("--share", type=float, default=0.1, help="classes: how much is labelled, val draws included")
    parser.add_argument("--full", type=Path, help="classes: a run on all labels [one is trained]")
    parser.add_argument("--full-minutes", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=1, help="boxes: evenly spaced, up to the last images")
    parser.add_argument("--last", type=int, default=50, help="boxes: the images whose actions are counted")
    parser.add_argument("--labels", type=int, default=40, help="latency: the images that are done before the round")
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        arguments.embeddings = arguments.embeddings or Path(scratch) / CACHE
        figures[arguments.figure](arguments, Path(scratch))


if __name__ == "__main__":
    main()
