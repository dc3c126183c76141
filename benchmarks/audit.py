"""How many of `foveal audit`'s top suspects are faults that were put in on purpose, with cleanlab as the peer.

python benchmarks/audit.py DATA... --work DIR      each DATA holds train/CLASS and val/CLASS, or YOLO's boxes

Classes: 5% of the training images move to another class. Boxes: in 5% of the images one box is dropped or relabelled.
As many top rows of suspects.csv are taken as there are faults. Faults that the data came with count as misses.
"""

import argparse
import csv
import shutil
import time
from pathlib import Path

import launch
import machine
import numpy as np

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.workflows.embeddings import CACHE, Embedder, features_of

SHARE = 0.05


def top_suspects(task: str, data: Path, out: Path, **settings: float) -> list[Path]:
    foveal.audit(task, data, out=out, **settings)
    with (out / "suspects.csv").open(encoding="utf-8", newline="") as file:
        return [Path(row["path"]) for row in csv.DictReader(file)]


def precision(ranked: list, faulty: set) -> float:
    return len(faulty.intersection(ranked[: len(faulty)])) / len(faulty)


def cleanlab_order(features: np.ndarray, labels: np.ndarray, penalty: float | None) -> tuple[list[list[int]], float]:
    """Its two rankings, on a cross-validated logistic regression, and the C that had the best held-out loss."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    chances = {
        c: cross_val_predict(LogisticRegression(C=c, max_iter=300), features, labels, cv=folds, method="predict_proba")
        for c in ([penalty] if penalty else [3e-4, 1e-3, 3e-3, 1e-2])
    }
    best = min(chances, key=lambda c: log_loss(labels, chances[c]))
    methods = ("self_confidence", "normalized_margin")
    return [get_label_quality_scores(labels, chances[best], method=each).argsort().tolist() for each in methods], best


def classes(data: Path, seeds: int, work: Path) -> None:
    labelled = read_labelled(data, need=Need.CLASSES)
    names, train = labelled.classes, [each for each in labelled.images if each.split == "train"]
    features = features_of(train, work / CACHE, Embedder(train), lambda count: None).rows.float().numpy()
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)
    found, penalty = [], None
    for seed in range(seeds):
        generator = np.random.default_rng(seed)
        changed = generator.choice(len(train), round(SHARE * len(train)), replace=False)
        labels = np.array([names.index(each.label) for each in train])
        labels[changed] = (labels[changed] + generator.integers(1, len(names), len(changed))) % len(names)

        shutil.rmtree(noisy := work.with_name(f"{work.name}-noisy"), ignore_errors=True)
        paths = [
            noisy / "train" / names[label] / f"{each.label}-{each.files[0].name}"
            for each, label in zip(train, labels, strict=True)
        ]
        for image, path in zip(train, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(image.files[0].absolute())
        (noisy / "val").symlink_to((data / "val").absolute())

        ranked, faulty = top_suspects("classify", noisy, work), {paths[at] for at in changed}
        in_train = [path for path in ranked if path.parent.parent.name == "train"]
        orders, penalty = cleanlab_order(features, labels, penalty)
        peer = [precision(order, set(changed.tolist())) for order in orders]
        found.append((precision(ranked, faulty), precision(in_train, faulty), *peer))
    whole, in_train, *peer = np.mean(found, axis=0)
    launch.row(data.name, len(changed), f"{whole:.3f}", f"{in_train:.3f}", f"{max(peer):.3f}")


def boxes(data: Path, seeds: int, minutes: float, work: Path) -> None:
    labelled = read_labelled(data, need=Need.BOXES)
    count, found = len(labelled.category_ids), []
    for seed in range(seeds):
        shutil.rmtree(noisy := work.with_name(f"{work.name}-noisy"), ignore_errors=True)
        shutil.copytree(data, noisy)
        generator = np.random.default_rng(seed)
        pairs = [[noisy / path.relative_to(data) for path in each.files[:2]] for each in labelled.images]
        pairs = [pair for pair in pairs if len(pair) == 2 and pair[1].read_text().strip()]
        faults = {}
        for number, at in enumerate(generator.choice(len(pairs), round(SHARE * len(labelled.images)), replace=False)):
            image, file = pairs[at]
            lines = file.read_text().strip().splitlines()
            label, place = lines.pop(generator.integers(len(lines))).split(maxsplit=1)
            faults[image] = "relabelled" if number % 2 else "dropped"
            lines += [f"{(int(label) + generator.integers(1, count)) % count} {place}"] * (number % 2)
            file.write_text("\n".join(lines))
        start = time.monotonic()
        ranked = top_suspects("detect", noisy, work, minutes=minutes, seed=seed)
        kinds = [faults[path] for path in set(ranked[: len(faults)]) & faults.keys()]
        seconds = time.monotonic() - start
        found.append((precision(ranked, set(faults)), kinds.count("relabelled"), kinds.count("dropped"), seconds))
    share, relabelled, dropped, seconds = np.mean(found, axis=0)
    launch.row(data.name, len(faults), f"{share:.3f}", "", "")
    print(f"\nOf those, {relabelled:.1f} were relabelled and {dropped:.1f} dropped. An audit took {seconds:.0f} s.")
    print("By seed:", " ".join(f"{each[0]:.2f}" for each in found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the embeddings and the audits")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=3, help="for an audit of boxes")
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    launch.header("data", "faults", "among as many top suspects", "of train's suspects alone", "cleanlab, on train")
    for data in map(Path.absolute, arguments.data):
        if (data / "data.yaml").exists():
            boxes(data, arguments.seeds, arguments.minutes, arguments.work.absolute() / data.name)
        else:
            classes(data, arguments.seeds, arguments.work.absolute() / data.name)


if __name__ == "__main__":
    main()
