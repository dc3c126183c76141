"""How sure a classifier is of its own val, and of images unlike its training data.

python benchmarks/unfamiliar.py DATA --others FOLDER... --size 224     DATA holds train/CLASS and val/CLASS
python benchmarks/unfamiliar.py DATA --others FOLDER... --models RUN... FILE.onnx...

Each cell is the share of images with a confidence of 0.8 or more, and in brackets the share marked unfamiliar.
Without --models, the default backbone sees each image once, as in training. Each seed then draws its own training
images, and fits the head and the familiarity on them.
"""

import argparse
import random
from pathlib import Path

import launch
import machine
import numpy as np
import torch

import foveal
from foveal.base.folders import IMAGE_SUFFIXES
from foveal.base.images import read_image
from foveal.datasets.dataset import decoded_side
from foveal.datasets.near_copies import group_numbers, thumbnail
from foveal.datasets.splits import ImageDescriptor
from foveal.labels.labels import LEAST_FAMILIARITY
from foveal.nn import dinov2
from foveal.nn.backbones import backbone_named
from foveal.predict.classify import squashed
from foveal.predict.network import ClassifierArchitecture
from foveal.tasks.classify.model import Classifier
from foveal.tasks.classify.probe import CALIBRATION_IMAGES, fit_head
from foveal.tasks.classify.references import MOST_IMAGES

SURE = 0.8
SEEDS = 5


def images_in(folder: Path, most: int | None = None) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    random.Random(0).shuffle(paths)
    return paths[:most]


def blanks() -> list[np.ndarray]:
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    return [noise, *(np.full_like(noise, level) for level in (0, 128, 255))]


def cell(confidences: np.ndarray, are_unfamiliar: np.ndarray) -> str:
    return f"{np.mean(confidences >= SURE):.3f} ({np.mean(are_unfamiliar):.3f})"


def of_model(path: Path, sets: dict[str, list]) -> None:
    model = foveal.load(path)
    results = (np.array([(each.confidence, each.unfamiliar) for each in model.predict(own)]) for own in sets.values())
    launch.row(path.name, *(cell(*each.T) for each in results))


@torch.no_grad()
def of_seeds(train: list[Path], sets: dict[str, list], size: int, budgets: list[int]) -> None:
    classes = sorted({path.parent.name for path in train})
    labels = torch.tensor([classes.index(path.parent.name) for path in train])
    architecture = ClassifierArchitecture(dinov2.SMALL, size, familiarity="features")
    model = Classifier(architecture, len(classes), backbone_named(dinov2.SMALL).weights(None))
    model.eval().requires_grad_(False)

    def batch(images: list) -> torch.Tensor:
        pictures = [np.asarray(squashed(read_image(each, decoded_side(size)), size)) for each in images]
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)

    def through(features, images: list) -> torch.Tensor:
        return torch.cat([features(batch(images[at : at + 4])) for at in range(0, len(images), 4)])

    known = through(model.frozen("fp32", batch(train[:CALIBRATION_IMAGES])), train)
    others = [through(model.features, own) for own in sets.values()]
    descriptors = [ImageDescriptor(str(path), str(path), thumbnail(read_image(path, 256))) for path in train]
    groups = torch.tensor(group_numbers(descriptors))
    for budget in [*budgets, len(train)]:
        by_seed = []
        for seed in range(SEEDS):
            order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
            members = [order[labels[order] == at][:budget] for at in range(len(classes))]
            chosen, sample = (
                torch.cat([each[:most] for each in members]) for most in (None, MOST_IMAGES // len(classes))
            )
            fit_head(model.heads[0], list(known[chosen, 0]), labels[chosen], torch.ones(len(chosen)))
            model.familiarity.fit(model.looks(known[sample]), groups[sample])
            outputs = map(model.outputs, others)
            by_seed.append([[logits.softmax(1).amax(1), own < LEAST_FAMILIARITY] for logits, own in outputs])
        name = f"{budget} labels a class" if budget < len(train) else "all labels"
        launch.row(name, *(cell(*np.hstack(each)) for each in zip(*by_seed, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--others", nargs="+", type=Path, required=True, help="folders of other images, without masks")
    parser.add_argument("--models", nargs="+", type=Path, help="runs or exported files that were trained on DATA")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--labels", type=int, nargs="*", default=[3, 30], help="for each class, besides all")
    parser.add_argument("--most", type=int, default=200, help="images of val and of each other folder")
    parser.add_argument("--most-train", type=int)
    arguments = parser.parse_args()
    folders = [arguments.data / "val", *arguments.others]
    sets = {"/".join(each.parts[-2:]): images_in(each, arguments.most) for each in folders} | {
        "blanks, noise": blanks()
    }
    print(machine.describe(), end="\n\n")
    launch.header("model", *(f"{name} ({len(own)})" for name, own in sets.items()))
    for path in arguments.models or ():
        of_model(path, sets)
    if not arguments.models:
        of_seeds(images_in(arguments.data / "train", arguments.most_train), sets, arguments.size, arguments.labels)


if __name__ == "__main__":
    main()
