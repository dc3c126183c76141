"""Which image has which class and split: from class folders or CSV files, without decoding anything."""

import dataclasses
import functools
import hashlib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import children, find_images, natural_key
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.findings import Findings
from foveal.datasets.formats.label_table import TABLE_SUFFIXES, read_table
from foveal.datasets.history import Division
from foveal.datasets.splits import hold_out, split_named
from foveal.labels.labels import Labels
from foveal.labels.masks import Size


@dataclass(frozen=True)
class Sample:
    path: Path
    name: str
    """Its path within the data, the same wherever that is copied to."""
    label: str
    split: str | None
    is_leaked: bool = False
    """The check found that it is scored, though it or a near copy of it is trained on."""


def read(data: Path) -> LabelledSet:
    """A folder with a subfolder for each class, or a table of paths and labels, or a folder that holds such tables."""
    findings = Findings()
    samples = list_samples(data, findings)
    classes = sorted({sample.label for sample in samples}, key=natural_key)
    readers = {name: functools.partial(_one_hot, class_id, len(classes)) for class_id, name in enumerate(classes)}
    images = [
        LabelledImage(each.name, each.split, (each.path,), readers[each.label], label=each.label) for each in samples
    ]
    return LabelledSet(data, "classes", classes, {}, images, findings)


def _one_hot(class_id: int, classes: int, size: Size) -> Labels:
    return Labels(size, classes=(np.arange(classes) == class_id).astype(np.float32))


def list_samples(data: Path, findings: Findings) -> list[Sample]:
    """Every labelled image. Its split is None where the data names none."""
    if not data.exists():
        raise UsageError(f"{data} does not exist. Name a folder with a subfolder for each class, or a CSV file.")
    if data.is_file():
        return _from_tables([data], findings)
    passed_over: list[Path] = []
    samples = _from_folders(data, passed_over)
    tables = [path for path in children(data) if path.suffix.lower() in TABLE_SUFFIXES]
    if tables and len({sample.label for sample in samples}) < 2:
        by_split = [path for path in tables if split_named(path.stem)]
        if len(tables) > 1 and not by_split:
            raise UsageError(
                f"{data} holds several tables ({some(t.name for t in tables)}). Name the one with the labels."
            )
        return _from_tables(by_split or tables, findings)
    if not samples:
        raise UsageError(
            f"{data} has no images in class folders. Put each class's images in a subfolder named for it "
            f"({data / 'cat' / '1.jpg'}), or name a CSV file of paths and labels."
        )
    if tables:
        findings.notes.append(f"The classes are the folders' names. To use {tables[0]} instead, pass it as the data.")
    if passed_over:
        findings.warnings.append(
            f"Skipped {counted(len(passed_over), 'image')} in no class folder: {some(passed_over)}."
        )
    return samples


def _from_folders(root: Path, passed_over: list[Path]) -> list[Sample]:
    images = {path: path.relative_to(root).parts for path in find_images(root)}
    # A class may be named "train" or "valid" too. A split is told from it by the class folders that it holds.
    has_splits = any(len(parts) > 2 and split_named(parts[0]) for parts in images.values())
    only_splits = all(len(parts) == 1 or split_named(parts[0]) for parts in images.values())
    has_splits |= only_splits and {"train", "test"} <= {split_named(parts[0]) for parts in images.values()}
    samples = []
    for path, parts in images.items():
        split, below = (split_named(parts[0]), parts[1:]) if has_splits else (None, parts)
        if len(below) < 2 or (has_splits and split is None):
            passed_over.append(path)
        else:
            samples.append(Sample(path, _composed("/".join(parts)), _composed(below[0]), split))
    return samples


def _from_tables(tables: list[Path], findings: Findings) -> list[Sample]:
    samples = []
    for table in tables:
        default = split_named(table.stem) if len(tables) > 1 else None
        rows = read_table(table, findings, needs_labels=default != "test")
        samples += [Sample(row.path, _composed(row.name), _composed(row.label), row.split or default) for row in rows]
    if repeated := [sample.name for sample, count in Counter(samples).items() if count > 1]:
        findings.warnings.append(f"Used once, though listed more often: {some(repeated)}.")
    return sorted(dict.fromkeys(samples), key=lambda sample: sample.name)


def _composed(text: str) -> str:
    """macOS stores é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", text)


def with_validation(samples: list[Sample]) -> tuple[list[Sample], Division]:
    """The samples, each with a split, and how the check is to divide them.

    If none is `val`, a fifth of each class is for now. That sets the order of reading, and so what a sample holds.
    """
    samples = [dataclasses.replace(sample, split=sample.split or "train") for sample in samples]
    if any(sample.split == "val" for sample in samples):
        return samples, Division.GIVEN
    pool = [sample for sample in samples if sample.split == "train"]
    held = {pool[at] for at in hold_out(_first_copies(pool), [sample.label for sample in pool])}
    return [dataclasses.replace(each, split="val") if each in held else each for each in samples], Division.AUTOMATIC


def _first_copies(samples: list[Sample]) -> list[str]:
    """For each sample, the name of the first with the same bytes, so that copies stay on one side."""
    sizes = [sample.path.stat().st_size if sample.path.is_file() else 0 for sample in samples]
    sharing, first = Counter(sizes), dict[str, str]()
    return [
        first.setdefault(file_digest(sample.path) or sample.name, sample.name)
        if size and sharing[size] > 1
        else sample.name
        for sample, size in zip(samples, sizes, strict=True)
    ]


def file_digest(path: Path) -> str | None:
    """None for a file that cannot be read, which the check names."""
    try:
        return digest(path.read_bytes())
    except OSError:
        return None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
