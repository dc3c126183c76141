"""`foveal suggest` against random choice: the score that a few labels buy.

python benchmarks/suggest.py DATA... --work DIR      each DATA holds train/CLASS and val/CLASS, or YOLO's boxes

For each seed the pool is a random four fifths of train, under names that hide the class. A classifier is the head that
`foveal train classify` fits, on features that are computed once. A detector is trained and scored by foveal's commands.
"""

import argparse
import shutil
import statistics
from pathlib import Path

import launch
import machine
import numpy as np
import torch

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.recipe.ridge import fit_linear
from foveal.workflows.embeddings import CACHE, Embedder, features_of

POOL_SHARE = 0.8
RANDOM_DRAWS = 10


def pool_of(files: list[Path], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(len(files))[: round(POOL_SHARE * len(files))]


def suggested(files: list[Path], pool: np.ndarray, count: int, work: Path) -> list[int]:
    shutil.rmtree(folder := work / "pool", ignore_errors=True)
    folder.mkdir(parents=True)
    for place, at in enumerate(pool):
        (folder / f"{place}{files[at].suffix}").symlink_to(files[at].absolute())
    return [pool[int(Path(each).stem)] for each in foveal.suggest(folder, count=count, out=work / "next.txt")["images"]]


def classes(data: Path, seeds: int, work: Path) -> None:
    labelled = read_labelled(data, need=Need.CLASSES)
    train, val = ([each for each in labelled.images if each.split == split] for split in ("train", "val"))
    rows = features_of(train + val, work / CACHE, Embedder(train), lambda count: None).rows
    truth = torch.tensor([labelled.classes.index(each.label) for each in train + val])
    targets, count = torch.nn.functional.one_hot(truth).float(), len(labelled.classes)

    def error(chosen: list[int] | np.ndarray) -> float:
        head = fit_linear([rows[at] for at in chosen], targets[list(chosen)], False, torch.ones(len(chosen)))
        logits = (
            rows[len(train) :].float() @ (head.weight / head.std).T - head.weight @ (head.mean / head.std) + head.bias
        )
        return (logits.argmax(1) != truth[len(train) :]).float().mean().item()

    files = [each.files[0] for each in train]
    errors: dict[int, list[tuple[float, float, float]]] = {3: [], 10: [], 30: []}
    for seed in range(seeds):
        pool, generator = pool_of(files, seed), np.random.default_rng([seed, 1])
        order = suggested(files, pool, max(errors) * count, work)
        by_class = [pool[truth.numpy()[pool] == number] for number in range(count)]
        for each, found in errors.items():
            plain = [generator.choice(pool, each * count, replace=False) for _ in range(RANDOM_DRAWS)]
            even = [np.hstack([generator.choice(own, each, False) for own in by_class]) for _ in range(RANDOM_DRAWS)]
            found.append(
                (error(order[: each * count]), *(statistics.fmean(map(error, draws)) for draws in (plain, even)))
            )
    for each, found in errors.items():
        own, plain, even = np.mean(found, axis=0)
        launch.row(
            data.name, each, "top-1", f"{1 - own:.3f}", f"{1 - plain:.3f}", f"{1 - own / plain:.0%}", f"{1 - even:.3f}"
        )


def boxes(data: Path, seeds: int, steps: int, size: int, work: Path) -> None:
    labelled = read_labelled(data, need=Need.BOXES)
    train = [each for each in labelled.images if each.split == "train"]
    files, count = [each.files[0] for each in train], 3 * len(labelled.category_ids)

    def score(chosen: list[int] | np.ndarray, name: str, seed: int) -> float:
        shutil.rmtree(own := work / f"{name}-{seed}", ignore_errors=True)
        shutil.copytree(data, subset := own / "data")
        for image in (each for at, each in enumerate(train) if at not in chosen):
            for path in image.files[:2]:
                (subset / path.relative_to(data)).unlink()
        settings = {"steps": steps, "size": size, "seed": seed, "val_every": steps}
        return foveal.train("detect", subset, out=own / "run", **settings).metrics["box_ap50"]

    scores = []
    for seed in range(seeds):
        pool = pool_of(files, seed)
        scores.append(
            (score(suggested(files, pool, count, work), "suggested", seed), score(pool[:count], "random", seed))
        )
    own, plain = np.mean(scores, axis=0)
    launch.row(data.name, 3, "box_ap50", f"{own:.3f}", f"{plain:.3f}", f"{1 - (1 - own) / (1 - plain):.0%}", "")
    print("\nBy seed, suggested and random:", "; ".join(f"{one:.3f} {other:.3f}" for one, other in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the embeddings and the runs")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200, help="for a detector")
    parser.add_argument("--size", type=int, default=352, help="for a detector")
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    launch.header("data", "images a class", "score", "suggest", "random", "fewer errors", "random, even by class")
    for data in arguments.data:
        if (data / "data.yaml").exists():
            boxes(data.absolute(), arguments.seeds, arguments.steps, arguments.size, arguments.work / data.name)
        else:
            classes(data, arguments.seeds, arguments.work / data.name)


if __name__ == "__main__":
    main()
