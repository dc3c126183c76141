"""Each class's predicted area over its true one, on the val images of a `segment` run's data.

python benchmarks/areas.py RUN DATA
"""

import argparse
from pathlib import Path

import numpy as np

import foveal
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.labels.labels import VOID


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    model, labelled = foveal.load(arguments.run), read_labelled(arguments.data, need=Need.MASKS)
    predicted, true = np.zeros((2, len(model.classes)))
    for image, labels in (each.read() for each in labelled.images if each.split == "val"):
        known = labels.class_map != VOID
        predicted += np.bincount(model.predict(image)[0].mask[known], minlength=len(predicted))
        true += np.bincount(labels.class_map[known], minlength=len(true))
    for name, ratio in zip(model.classes, predicted / true, strict=True):
        print(f"{arguments.data.name:12} {name:12} {ratio:.2f}")


if __name__ == "__main__":
    main()
