"""What the check says of the images that it has read: their counts, and what is wrong with them."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from foveal.base.errors import Findings, UsageError, counted, nearest, some
from foveal.base.grouping import grouped
from foveal.base.images import UnreadableImage
from foveal.base.pictures import FLAT_LEVELS
from foveal.datasets import BOXED, Need, box_diagnosis, keypoint_diagnosis
from foveal.datasets.dataset import LabelledImage, SizeMismatch, UnknownValue
from foveal.labels.labels import is_background

if TYPE_CHECKING:
    from foveal.datasets.check import CheckedSet

_UNITS = {Need.CLASSES: "images", Need.PIXELS: "pixels"} | dict.fromkeys((Need.MASKS, *BOXED), "objects")
_IMBALANCE = {"images": 3, "pixels": 100, "objects": 100}
"""The ratio of two classes that is worth a warning. In scenes, some things are always far larger or commoner."""
_MULTI_LABEL_IMBALANCE = 20
"""Where images have several labels, some are always far commoner, and each class has a threshold of its own."""
_FEW_WITH_SEVERAL = 0.02
"""If no more than this share of the images has several labels, they may be slips in data that has one each."""
_FILES_LISTED = 50
_CLASSES_LISTED = 20
_COPIES_LISTED = 4


def diagnose(checked: "CheckedSet", by_class: bool) -> None:
    """Add the facts, errors, warnings and notes to the findings of `checked`."""
    checked.findings.facts = _facts(checked) | checked.findings.facts
    _report_failures(checked)
    _report_flat_images(checked)
    _report_duplicates(checked)
    if checked.need in BOXED:
        _report_boxes(checked)
    if checked.need is Need.KEYPOINTS:
        keypoint_diagnosis.report(checked.screenings, checked.data, checked.findings, _is_for_training(checked))
    if by_class:
        _report_missing_classes(checked)
    if _is_for_training(checked):
        _report_contents(checked)
        if checked.data.multi_label:
            _report_label_counts(checked)
        if by_class:
            _report_trained_classes(checked)
    if error := _why_unusable(checked):
        checked.findings.errors.append(f"{checked.data.root} {error}")


def _is_for_training(checked: "CheckedSet") -> bool:
    return {"train", "val"} <= set(checked.asked)


def _facts(checked: "CheckedSet") -> dict[str, Any]:
    sizes = sorted((summary.size for summary in checked.usable.values()), key=lambda size: (size[0] * size[1], size))
    ranks = {"smallest": 0, "median": len(sizes) // 2, "largest": -1} if sizes else {}
    return {
        "format": checked.data.format,
        "classes": checked.classes,
        **({"multi_label": checked.data.multi_label} if checked.need is Need.CLASSES else {}),
        **({"rotated": checked.data.rotated} if checked.need is Need.BOXES else {}),
        "splits": {split: _facts_of_split(checked, split) for split, images in checked.splits.items() if images},
        "sizes": {name: list(sizes[rank]) for name, rank in ranks.items()},
        "bands": [vars(band) for band in checked.contrast.bands],
    }


def _facts_of_split(checked: "CheckedSet", split: str) -> dict[str, Any]:
    summaries = [checked.usable[image] for image in checked.splits[split]]
    if checked.need is Need.CLASSES:
        sizes = [len(image.class_names or ()) for image in checked.splits[split]]
        odd = {"with_several_labels": sum(size > 1 for size in sizes), "with_no_label": sizes.count(0)}
        per_class = dict(+checked.count("images", split))
        return {"images": len(summaries), **(odd if checked.data.multi_label else {}), "per_class": per_class}
    pixels = checked.count("pixels", split)
    objects = checked.count("objects", split)
    totals = {"images": len(summaries), "objects": objects.total(), "crowds": sum(each.crowds for each in summaries)}
    if checked.need in BOXED:
        showing = Counter(checked.data.classes[at] for summary in summaries for at in dict(summary.objects))
        return totals | {
            "background_images": sum(not (summary.objects or summary.crowds) for summary in summaries),
            "most_objects": max(len(summary.objects) for summary in summaries),
            "per_class": {name: {"objects": objects[name], "images": showing[name]} for name in checked.classes},
        }
    return totals | {
        "void_pixels": sum(summary.void for summary in summaries),
        "per_class": {name: {"pixels": pixels[name], "objects": objects[name]} for name in checked.data.classes},
    }


def _report_contents(checked: "CheckedSet") -> None:
    if not checked.usable:
        return
    facts = checked.findings.facts
    smallest, median, largest = (f"{width}×{height}" for width, height in facts["sizes"].values())
    spread = "" if smallest == largest else f" (from {smallest} to {largest})"
    splits = ", ".join(f"{len(images):,} {split}" for split, images in checked.splits.items() if images)
    classes = counted(len(checked.classes), "class", "classes")
    checked.findings.notes.append(
        f"{splits} images of {median} px{spread}, labelled as {facts['format']}, in {classes}."
    )


def _report_label_counts(checked: "CheckedSet") -> None:
    """How many labels the images of multi-label data have, and what is odd about that."""
    findings, total = checked.findings, len(checked.usable)
    several = sorted(image.name for image in checked.usable if len(image.class_names or ()) > 1)
    bare = sorted(image.name for image in checked.usable if not image.class_names)
    findings.notes.append(
        f"An image may have any number of labels: {len(several):,} have several, {total - len(several) - len(bare):,} "
        f"one and {len(bare):,} none. One with none is learnt as showing no class."
    )
    if several and len(several) <= _FEW_WITH_SEVERAL * total and not bare:
        findings.warnings.append(
            f"Only {len(several):,} of {total:,} images have several labels: {findings.some(several)}. If each "
            "image should have one class, mend their rows."
        )
    if 2 * len(bare) > total:
        findings.warnings.append(
            f"Most images have no label ({len(bare):,} of {total:,}): {findings.some(bare)}. If they are not "
            "labelled yet, remove their rows, or the model learns to miss what they show."
        )
    train = len(checked.splits["train"])
    if everywhere := [name for name, count in checked.count("images", "train").items() if count == train > 0]:
        findings.warnings.append(
            f"Every training image has these classes, so the model will always give them: {findings.some(everywhere)}. "
            "Add images without them."
        )


def _report_boxes(checked: "CheckedSet") -> None:
    findings, classes, screenings = checked.findings, checked.data.classes, checked.screenings
    for suspicion in box_diagnosis.suspicions(screenings):
        (findings.errors if suspicion.is_plain else findings.warnings).append(suspicion.text)
    box_diagnosis.report_faults(screenings, classes, findings)
    if turned := sorted(image.name for image, summary in checked.usable.items() if summary.may_be_turned):
        findings.notes.append(
            f"The boxes of images with an EXIF turn are taken to be drawn on the image as displayed ({len(turned):,}): "
            f"{findings.some(turned)}. If your tool showed them on their side, clear that tag."
        )
    objects = [each for summary in checked.usable.values() for each in summary.objects]
    by_class = grouped(objects, lambda each: classes[each[0]])
    sizes = box_diagnosis.size_facts([area for _, area in objects])
    findings.facts["box_sizes"] = sizes | {
        "per_class": {
            name: box_diagnosis.size_facts([area for _, area in by_class.get(name, [])]) for name in checked.classes
        }
    }
    if objects and _is_for_training(checked):
        counts = [len(summary.objects) for summary in checked.usable.values()]
        background = sum(split["background_images"] for split in findings.facts["splits"].values())
        kind = "rotated box" if checked.data.rotated else "box"
        total = counted(len(objects), kind, f"{kind}es")
        findings.notes.append(
            f"{total} of {sizes['median']:.0f} px across (from {sizes['smallest']:.0f} "
            f"to {sizes['largest']:.0f}), and up to {max(counts):,} in an image."
            + (f" Kept as background, with no box: {counted(background, 'image')}." if background else "")
        )


def _report_failures(checked: "CheckedSet") -> None:
    findings, failures = checked.findings, checked.failures
    failed = sorted(failures, key=lambda image: image.name)
    findings.facts["unreadable"] = [_failure_facts(image, failures[image]) for image in failed]
    unknown = [image for image in failed if isinstance(failures[image], UnknownValue)]
    mismatched = [image for image in failed if isinstance(failures[image], SizeMismatch)]
    unreadable = [image for image in failed if not isinstance(failures[image], UnknownValue | SizeMismatch)]
    if unknown:  # skipping them could drop just the images of a class that the list forgot
        findings.errors.append(
            f"{failures[unknown[0]]} Such values are in the masks of {counted(len(unknown), 'image')}: "
            f"{findings.some(image.name for image in unknown)}."
        )
    if mismatched:
        findings.warnings.append(
            f"Skipped {counted(len(mismatched), 'image')} with labels of another size: "
            f"{findings.some(image.name for image in mismatched)}. {failures[mismatched[0]]}"
        )
    if unreadable:
        lines = [f"{image.name}: {_cause(image, failures[image])}" for image in unreadable]
        listed = "\n  ".join(lines[:_FILES_LISTED])
        if len(lines) > _FILES_LISTED:
            listed += "\n  and more: foveal check --json lists all"
            findings.lists[listed] = lines
        findings.warnings.append(f"Skipped {counted(len(unreadable), 'unreadable image')}:\n  {listed}")
    if checked.splits.get("val") == [] and checked.usable and any(image.split == "val" for image in failed):
        findings.warnings.append("No val image is usable, so there is nothing to validate on.")
    if empty := {image.name: each.empty_objects for image, each in checked.usable.items() if each.empty_objects}:
        findings.warnings.append(
            f"Objects that cover no labelled pixel are skipped ({sum(empty.values()):,}): "
            f"{findings.some(sorted(empty))}."
        )


def _failure_facts(image: LabelledImage, error: UsageError) -> dict[str, str]:
    """An image with a class of its own is given by its file, and any other by its name within the data."""
    if image.class_names is not None:
        return {"path": str(image.files[0]), "cause": _cause(image, error)}
    return {"path": image.name, "cause": str(error)}


def _cause(image: LabelledImage, error: UsageError) -> str:
    """Why an image was skipped. It names the file at fault, unless that is the image's own."""
    return error.cause if isinstance(error, UnreadableImage) and error.path == image.files[0] else str(error)


def _report_flat_images(checked: "CheckedSet") -> None:
    """Flat images of several colours may be what the classes are. Those of one colour were saved or read wrongly."""
    blankness = [(image.name, summary.blankness) for image, summary in checked.usable.items()]
    flat = {name: each.flat for name, each in blankness if each.flat}
    if dark := sorted(name for name, each in blankness if each.is_dark and not each.flat):
        checked.findings.warnings.append(
            f"Images that are all but black as the network sees them ({len(dark):,}): {checked.findings.some(dark)}. "
            "If they have fewer bits or other units than the rest, convert them to the same range."
        )
    if not flat:
        return
    names = sorted(flat)
    checked.findings.facts["flat"] = names
    colours = np.array([flat[name] for name in names])
    usual = np.median(colours, axis=0).round().astype(int)
    alike = [name for name, colour in zip(names, colours, strict=True) if np.abs(colour - usual).max() <= FLAT_LEVELS]
    if 2 * len(alike) > len(checked.usable):
        checked.findings.errors.append(
            f"{len(alike):,} of {counted(len(checked.usable), 'image')} decode to the one flat colour "
            f"{tuple(usual.tolist())}, so they show nothing: {checked.findings.some(alike)}. Export them again, "
            "or pick other bands with --bands, or another range with --window."
        )
    else:
        checked.findings.warnings.append(
            f"Images that are one flat colour ({len(names):,}): {checked.findings.some(names)}."
        )


def _report_duplicates(checked: "CheckedSet") -> None:
    by_name = sorted(checked.usable, key=lambda image: image.name)
    groups = grouped(by_name, lambda image: checked.usable[image].content).values()
    across_splits = [group for group in groups if len({image.split for image in group}) > 1]
    across_classes = [group for group in groups if len({image.label for image in group}) > 1]
    facts = {"across_splits": _names(across_splits), "across_classes": _names(across_classes)}
    checked.findings.facts["duplicates"] = facts if checked.need is Need.CLASSES else facts["across_splits"]

    # The warning of near copies has named every duplicate of a training image already.
    in_val_and_test = [group for group in across_splits if not any(image.is_leaked for image in group)]
    harms = {
        "val and test, which flatters the test scores": in_val_and_test,
        "classes, so a label is wrong": across_classes,
    }
    for harm, found in harms.items():
        if found:
            listed = _groups_in_words(_names(found), checked.findings)
            checked.findings.warnings.append(f"{counted(len(found), 'image')} with duplicates across {harm}: {listed}.")


def _groups_in_words(groups: list[list[str]], findings: Findings) -> str:
    """The first groups of duplicates. Only the first few of a group are named, as it may hold thousands."""
    text = some((" = ".join(names[:_COPIES_LISTED]) for names in groups), 10)
    if text != ", ".join(whole := [" = ".join(names) for names in groups]):
        findings.lists[text] = whole
    return text


def _names(groups: list[list[LabelledImage]]) -> list[list[str]]:
    return [[image.name for image in group] for group in groups]


def _report_missing_classes(checked: "CheckedSet") -> None:
    data, warnings = checked.data, checked.findings.warnings
    unit = _UNITS[checked.need]
    counts = {split: checked.count(unit, split) for split, images in checked.splits.items() if images}
    anywhere = sum(counts.values(), Counter[str]())
    declared = {"images": [], "pixels": data.classes, "objects": [data.classes[at] for at in data.category_ids]}[unit]
    if counts and (unused := [name for name in declared if not anywhere[name]]):
        warnings.append(
            f"Classes with no {unit} in any split ({len(unused):,}): {checked.findings.some(unused, _CLASSES_LISTED)}."
        )
    for split, found in counts.items():
        if missing := [name for name in anywhere if not found[name]]:
            effect = "learned" if split == "train" else "scored"
            listed = checked.findings.some(missing, _CLASSES_LISTED)
            warning = f"Classes with no {unit} in {split} cannot be {effect} ({len(missing):,}): {listed}."
            if split == "train" and checked.need is Need.CLASSES:  # the folder's name may be misspelt
                warning += f" Their images count as wrong.{nearest(missing[0], +found)}"
            warnings.append(warning)


def _report_trained_classes(checked: "CheckedSet") -> None:
    findings = checked.findings
    spellings = Counter(name.casefold() for name in checked.classes)
    if alike := [name for name in checked.classes if spellings[name.casefold()] > 1]:
        findings.warnings.append(
            f"These are taken as different classes, but differ only in letter case: "
            f"{findings.some(alike, _CLASSES_LISTED)}."
        )
    unit = _UNITS[checked.need]
    if not (ranked := (+checked.count(unit, "train")).most_common()):
        return
    commonest, most = ranked[0]
    if checked.need is Need.CLASSES:
        findings.facts["imbalance"] = most / ranked[-1][1]
    ratio = _MULTI_LABEL_IMBALANCE if checked.data.multi_label else _IMBALANCE[unit]
    if rare := [f"{name} has {count:,}" for name, count in reversed(ranked) if count * ratio <= most]:
        weighting = "" if checked.need in BOXED else " or pass --class-weights balanced"
        findings.warnings.append(
            f"The classes are imbalanced: {commonest} has {most:,} {unit} in train, and {findings.some(rare)}. "
            f"If rare classes matter as much as common ones, label more of them{weighting}."
        )


def _why_unusable(checked: "CheckedSet") -> str | None:
    """What leaves nothing to train or to score on, as the rest of a sentence about the data."""
    data, summaries = checked.data, checked.usable.values()
    if not checked.splits[first := checked.asked[0]]:
        mend = ", or mend the files that were skipped" if checked.failures else ""
        return f"has no usable image in the {first} split. Put labelled images there{mend}."
    if checked.need is Need.CLASSES:
        if _is_for_training(checked) and not checked.classes:
            return "has no label on any training image. Label some, or export the labels again."
        if _is_for_training(checked) and len(checked.classes) == 1 and not data.multi_label:
            return (
                f"has only one class, {checked.classes[0]!r}. A classifier chooses between classes, so it needs at "
                "least two: name the folder that holds a subfolder for each."
            )
        return None
    if checked.need in BOXED:
        return _why_boxes_unusable(checked)
    if checked.need is Need.MASKS and not data.category_ids:
        return (
            "gives the class of each pixel but does not tell objects apart. Train `segment` on it, or label each "
            "object. If each value in these masks is one object, name their folder `instances`."
        )
    if checked.read < checked.total or "train" not in checked.asked:
        return None  # the images that were not read may hold what these lack
    if checked.need is Need.MASKS and not any(summary.objects for summary in summaries):
        return "has no object in any image. Label some, or export the labels again."
    if all(is_background(name) for split in checked.asked for name in +checked.count("pixels", split)):
        return (
            "has no pixel that is not background or void. Label some, or say how its masks are meant with "
            "--mask-values and --ignore."
        )
    return None


def _why_boxes_unusable(checked: "CheckedSet") -> str | None:
    if checked.findings.errors:
        return None  # they name the cause of what would be said here
    mismatched = [error for error in checked.failures.values() if isinstance(error, SizeMismatch)]
    if len(mismatched) > len(checked.usable):
        return f"has labels of another size for most of its images. {mismatched[0]}"
    if reason := box_diagnosis.why_mostly_bad(checked.screenings, checked.findings):
        return reason
    if checked.read == checked.total and "train" in checked.asked and not checked.count("objects", "train").total():
        return "has no box in any training image. Label some, or export the labels again."
    return None
