"""Images whose labels are classes of the whole image: one each, or any number."""

import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.base.errors import Findings, UsageError, some
from foveal.base.folders import natural_key
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.labels.labels import JOINER, Labels
from foveal.labels.masks import Size


class Item(NamedTuple):
    path: Path
    name: str
    """Its path within the data, the same wherever that is copied to."""
    labels: tuple[str, ...]
    split: str | None

    @classmethod
    def of(cls, root: Path, path: Path, labels: tuple[str, ...], split: str | None) -> "Item":
        name = path.relative_to(root) if path.is_relative_to(root) else path
        return cls(path, unicodedata.normalize("NFC", name.as_posix()), labels, split)  # macOS stores é in two parts


def merged(items: Sequence[Item]) -> Item:
    """The first of `items`, with the labels of them all."""
    return items[0]._replace(labels=tuple(sorted({label for item in items for label in item.labels})))


def classified_set(
    root: Path,
    format: str,
    items: Sequence[Item],
    findings: Findings,
    multi_label: bool | None = None,
    classes: Sequence[str] | None = None,
) -> LabelledSet:
    """The data set of `items`. By default it has the classes that they name, and is multi-label if any item is."""
    if multi_label is None:
        multi_label = any(len(item.labels) != 1 for item in items)
    names = list(classes or sorted({label for item in items for label in item.labels}, key=natural_key))
    if multi_label and (barred := [name for name in names if JOINER in name]):
        raise UsageError(
            f"{root} has several labels an image, which foveal joins with {JOINER}, so no class may have that in its "
            f"name. Rename {some(map(repr, barred))}."
        )
    numbers = {name: at for at, name in enumerate(names)}
    images = []
    for item in items:
        own = sorted({numbers[label] for label in item.labels})
        reader = functools.partial(_multi_hot, own, len(names))
        class_names = tuple(names[at] for at in own)
        images.append(LabelledImage(item.name, item.split, (item.path,), reader, class_names=class_names))
    return LabelledSet(root, format, names, {}, images, findings, multi_label=multi_label)


def _multi_hot(class_ids: list[int], classes: int, size: Size) -> Labels:
    marks = np.zeros(classes, np.float32)
    marks[class_ids] = 1
    return Labels(size, classes=marks)
