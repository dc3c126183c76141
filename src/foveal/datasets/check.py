"""Reading every image and its labels once, to say what the data holds and what is wrong with it."""

import copy
import dataclasses
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.base.images import decode, opened, upright_size
from foveal.base.reading import read_each
from foveal.datasets.dataset import LabelledImage, LabelledSet, SizeMismatch, UnknownValue
from foveal.datasets.findings import Findings, size_facts
from foveal.datasets.history import Division, History, Picture
from foveal.datasets.leaks import place
from foveal.datasets.near_copies import DECODED_SIDE, thumbnail
from foveal.datasets.splits import SPLITS, hold_out, interleave
from foveal.labels import masks
from foveal.labels.labels import is_background

# A class with this many times fewer pixels, or objects, than the commonest is hard to learn.
HEAVY_IMBALANCE = 100


@dataclass(frozen=True, eq=False)
class Summary:
    size: tuple[int, int]
    """(width, height) as displayed."""
    digest: str
    """Changes with the image or with its labels."""
    picture: Picture
    pixels: np.ndarray
    """How many pixels each class has."""
    void: int
    objects: list[tuple[int, int]]
    """The category and the area of each object that is not a crowd."""
    crowds: int
    empty_objects: int


@dataclass
class CheckedSet:
    data: LabelledSet
    splits: dict[str, list[LabelledImage]]
    """The usable images of each split that was asked for; the list may be empty."""
    summaries: dict[str, Summary]
    """By the name of each usable image."""
    findings: Findings
    checked: int
    """How many images were read. As `limit`, it repeats the choice that `seconds` made."""
    complete: bool

    def pictures(self, split: str) -> list[Picture]:
        return [self.summaries[image.name].picture for image in self.splits[split]]

    def fingerprint(self) -> dict[str, str]:
        """The digest of each image, its split, and the digest of its labels."""
        return {
            image.name: f"{summary.picture.digest} {split} {summary.digest[:16]}"
            for split, images in self.splits.items()
            for image in images
            for summary in [self.summaries[image.name]]
        }


def check_labelled(
    data: LabelledSet,
    *,
    need_objects: bool,
    by_class: bool = True,
    splits: Sequence[str] = SPLITS,
    seconds: float | None = None,
    limit: int | None = None,
    history: History | None = None,
    division: Division | None = None,
) -> CheckedSet:
    """Read the images of `splits`, and no others unless val must be chosen among them.

    `seconds` or `limit` stops at a stable sample of each split. `division` is automatic where train or val is missing.
    Without `by_class`, as for a model that knows no classes, rare and missing ones are no concern.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    findings = copy.deepcopy(data.findings)
    split_of = {image.name: image.split or "train" for image in data.images}
    is_missing = not {"train", "val"} <= set(split_of.values()) and bool({"train", "val"} & set(splits))
    division = division or (Division.AUTOMATIC if is_missing else Division.GIVEN)
    to_read = set(splits)
    if division is Division.AUTOMATIC:
        split_of, to_read = _split_by_names(split_of, findings), to_read | {"train", "val"}
    wanted = [image for image in data.images if split_of[image.name] in to_read]
    order = interleave([image.name for image in wanted], [split_of[image.name] for image in wanted])
    queue = [wanted[position] for position in order[:limit]]
    summaries, failures = _summarise_all(queue, len(data.classes), split_of, deadline)

    read = [image for image in wanted if image.name in summaries]
    pictures = [summaries[image.name].picture for image in read]
    places = place(pictures, [split_of[image.name] for image in read], division, history or History(), findings)
    usable: dict[str, list[LabelledImage]] = {split: [] for split in splits}
    for image, (split, is_leaked) in zip(read, places, strict=True):
        usable.get(split, []).append(dataclasses.replace(image, is_leaked=is_leaked))
    count = len(summaries) + len(failures)
    checked = CheckedSet(data, usable, summaries, findings, count, complete=count == len(wanted))
    if not checked.complete:
        findings.notes.append(f"To save time, a sample of {count:,} of the {len(wanted):,} images is used.")
    findings.facts = _facts(checked) | findings.facts
    _report_failures(checked, failures)
    _report_duplicates(checked)
    if by_class:
        _report_classes(checked, need_objects)
    tried = {split_of[image.name] for image in queue[:count]}
    _report_unusable(checked, need_objects, tried - {"val"} if division is Division.AUTOMATIC else tried)
    return checked


def _split_by_names(split_of: dict[str, str], findings: Findings) -> dict[str, str]:
    """A first division, before near copies are known. It sets the order of reading, and so what a sample holds."""
    pool = [name for name, split in split_of.items() if split != "test"]
    if "val" in split_of.values():
        findings.warnings.append(
            "There is no train split, so the val images are trained on, and scores on them mean little. "
            "Add a train split."
        )
    held = {pool[position] for position in hold_out(pool)}
    return split_of | {name: "val" if name in held else "train" for name in pool}


def _summarise_all(
    queue: list[LabelledImage], classes: int, split_of: dict[str, str], deadline: float | None
) -> tuple[dict[str, Summary], dict[str, UsageError]]:
    """Results are taken in the order of the queue, so that stopping early leaves a prefix of it."""
    summaries, failures = {}, {}
    lacking = {split_of[image.name] for image in queue}
    with closing(read_each(lambda image: _summarise(image, classes), queue)) as results:
        for image, result in zip(queue, results, strict=True):
            if isinstance(result, UsageError):
                failures[image.name] = result
            else:
                summaries[image.name] = result
                lacking.discard(split_of[image.name])
            if deadline is not None and time.monotonic() > deadline and not lacking:
                break
    return summaries, failures


def _summarise(image: LabelledImage, classes: int) -> Summary:
    content = image.read_bytes()
    with opened(image.files[0], content) as stored:
        size = upright_size(stored)
        stored.draft(None, (DECODED_SIDE, DECODED_SIDE))  # a JPEG shows its damage at an eighth of its size too
        small = thumbnail(decode(stored))
    labels = image.labels_for(size)

    # Counting and hashing the runs of one class, not the pixels, is several times quicker.
    flat = labels.class_map.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, lengths = flat[starts], np.diff(starts, append=flat.size)
    counts = np.bincount(values + 1, lengths, classes + 1).astype(np.int64)  # VOID comes first
    digest = hashlib.sha256(content)
    picture = Picture(image.name, digest.hexdigest()[:16], small)
    digest.update(values.astype("<i2").tobytes() + lengths.astype("<i8").tobytes())
    for item in labels.objects:
        digest.update(f" {item.class_id} {item.crowd} {item.rle['counts']}".encode())

    objects = [(item.class_id, masks.area(item.rle)) for item in labels.objects if not item.crowd]
    crowds = len(labels.objects) - len(objects)
    return Summary(
        size,
        digest.hexdigest(),
        picture,
        counts[1:],
        int(counts[0]),
        objects,
        crowds,
        labels.empty_objects,
    )


def _totals(checked: CheckedSet, images: Sequence[LabelledImage]) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and the objects of each class."""
    pixels, objects = np.zeros((2, len(checked.data.classes)), np.int64)
    for image in images:
        summary = checked.summaries[image.name]
        pixels += summary.pixels
        for category, _ in summary.objects:
            objects[category] += 1
    return pixels, objects


def _facts(checked: CheckedSet) -> dict[str, Any]:
    splits = {}
    for split, images in checked.splits.items():
        if images:
            pixels, objects = _totals(checked, images)
            summaries = [checked.summaries[image.name] for image in images]
            splits[split] = {
                "images": len(images),
                "objects": int(objects.sum()),
                "crowds": sum(summary.crowds for summary in summaries),
                "void_pixels": sum(summary.void for summary in summaries),
                "per_class": {
                    name: {"pixels": int(pixels[index]), "objects": int(objects[index])}
                    for index, name in enumerate(checked.data.classes)
                },
            }
    return {
        "format": checked.data.format,
        "classes": checked.data.classes,
        "splits": splits,
        "sizes": size_facts(summary.size for summary in checked.summaries.values()),
    }


def _report_failures(checked: CheckedSet, failures: dict[str, UsageError]) -> None:
    findings = checked.findings
    findings.facts["unreadable"] = [{"path": name, "cause": str(failures[name])} for name in sorted(failures)]
    kinds: dict[type, list[str]] = defaultdict(list)
    for name in sorted(failures):
        kind = type(failures[name])
        kinds[kind if kind in (SizeMismatch, UnknownValue) else UsageError].append(name)
    for kind, names in kinds.items():
        images, example = counted(len(names), "image"), failures[names[0]]
        if kind is UnknownValue:  # skipping them could drop just the images of a class that the list forgot
            findings.errors.append(f"{example} Such values are in the masks of {images}: {some(names)}.")
        else:
            cause = "with labels of another size" if kind is SizeMismatch else "that cannot be read"
            findings.warnings.append(f"Skipped {images} {cause}: {some(names)}. {example}")
    if empty := [name for name, summary in checked.summaries.items() for _ in range(summary.empty_objects)]:
        findings.warnings.append(
            f"Objects that cover no labelled pixel are skipped ({len(empty):,}): {some(sorted(set(empty)))}."
        )


def _report_duplicates(checked: CheckedSet) -> None:
    copies: dict[str, dict[str, str]] = defaultdict(dict)
    for split, images in checked.splits.items():
        for image in images:
            copies[checked.summaries[image.name].picture.digest][image.name] = split
    leaks = [list(group) for group in copies.values() if len(set(group.values())) > 1]
    checked.findings.facts["duplicates"] = leaks
    if leaks:
        checked.findings.warnings.append(
            f"The same image is in several splits, which flatters the scores ({len(leaks):,}): "
            f"{some(' = '.join(group) for group in leaks)}. Keep each in one."
        )


def _report_classes(checked: CheckedSet, need_objects: bool) -> None:
    data, findings = checked.data, checked.findings
    unit = "objects" if need_objects else "pixels"
    indices = list(data.category_ids) if need_objects else range(len(data.classes))
    counts = {}
    for split, images in checked.splits.items():
        if images:
            pixels, objects = _totals(checked, images)
            counts[split] = Counter(
                {data.classes[at]: int((objects if need_objects else pixels)[at]) for at in indices}
            )
    anywhere = sum(counts.values(), Counter[str]())
    if counts and (unused := [data.classes[at] for at in indices if not anywhere[data.classes[at]]]):
        findings.warnings.append(f"Classes with no {unit} in any split ({len(unused):,}): {some(unused)}.")
    for split, found in counts.items():
        if missing := [name for name in anywhere if not found[name]]:
            effect = "learned" if split == "train" else "scored"
            findings.warnings.append(
                f"Classes with no {unit} in {split} cannot be {effect} ({len(missing):,}): {some(missing)}."
            )
    ranked = (+counts.get("train", Counter[str]())).most_common()
    if rare := [name for name, count in reversed(ranked) if count * HEAVY_IMBALANCE < ranked[0][1]]:
        findings.warnings.append(
            f"The classes are heavily imbalanced: {ranked[0][0]} has over {HEAVY_IMBALANCE} times the "
            f"{unit} of {some(rare)}. Expect lower scores for the rare ones, or label more of them."
        )


def _report_unusable(checked: CheckedSet, need_objects: bool, tried: set[str]) -> None:
    """The errors that leave nothing to train or to score on."""
    data, errors, summaries = checked.data, checked.findings.errors, checked.summaries.values()
    first = "train" if "train" in checked.splits else " or ".join(checked.splits)
    if not summaries or checked.splits.get("train") == []:
        cause = "See the files that were skipped." if first in tried else f"Put labelled images in {first}."
        errors.append(f"{data.root} has no usable image in the {first} split. {cause}")
        return
    if "val" in tried and not checked.splits["val"]:
        checked.findings.warnings.append("No val image is usable, so there is nothing to validate on.")
    present = [name for at, name in enumerate(data.classes) if any(each.pixels[at] for each in summaries)]
    if need_objects and not data.category_ids:
        errors.append(
            f"{data.root} gives the class of each pixel but does not tell objects apart. Train `segment` "
            "on it, or label each object. If each value in these masks is one object, name their folder "
            "`instances`."
        )
    elif not checked.complete or "train" not in checked.splits:
        return
    elif need_objects and not any(summary.objects for summary in summaries):
        errors.append(f"{data.root} has no object in any image. Label some, or export the labels again.")
    elif all(map(is_background, present)):
        errors.append(
            f"{data.root} has no pixel that is not background or void. Label some, or say how its masks "
            "are meant with --mask-values and --ignore."
        )
