"""What `foveal check` shows of labelled images: the counts of each class, and a sheet of overlays."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.base.errors import Findings, some
from foveal.datasets import BOXED, Need, keypoint_diagnosis
from foveal.datasets.boxed import Screening
from foveal.datasets.check import CheckedSet, Fitting, check_labelled
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave, rarest_classes
from foveal.labels import boxes
from foveal.labels.labels import BACKGROUND, Objects
from foveal.labels.palette import palette
from foveal.recipe.config import ImageConfig
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg, tally_text

_OVERLAYS = 24
_OVERLAY_SIDE = 340
_PHOTO_SIDE = 256
_FAULTY_OVERLAYS = 12
_FAULT_COLOUR = (255, 0, 0)
_SOUND_COLOUR = (255, 255, 255)
_CROWD_COLOUR = (128, 128, 128)
_FAULT_MARGIN = 3
"""A box with a fault is drawn this many pixels wider on each side, so that it shows if it is empty or hidden."""


def check(data: Path, need: Need, config: ImageConfig, by_class: bool = True) -> tuple[Findings, list[Panel]]:
    labelled = read_labelled(data, config.label_options, need=need)
    labelled = labelled.by_page() if config.split_pages else labelled
    checked = check_labelled(labelled, need, by_class=by_class, contrast=Fitting(config.band_options))
    if need is Need.CLASSES:
        return checked.findings, [_counts(checked, ["images"]), _as_read(checked)]
    if need in BOXED:
        findings, tables = checked.findings, [_counts(checked, ["objects"]), _box_sizes(checked)]
        if need is Need.KEYPOINTS:
            findings.notes += keypoint_diagnosis.in_words(findings.facts["keypoints"], checked.classes, findings)
            tables.append(_keypoint_counts(checked))
        return findings, [*tables, _box_overlays(checked), *_faulty_overlays(checked), *_doubtful_keypoints(checked)]
    units = ["pixels", "objects"] if checked.data.category_ids else ["pixels"]
    return checked.findings, [_counts(checked, units), _overlays(checked)]


def _counts(checked: CheckedSet, units: list[str]) -> Table:
    splits = [split for split, images in checked.splits.items() if images]
    columns = {f"{split} {unit}": checked.count(unit, split) for split in splits for unit in units}
    classes = checked.classes if checked.need in BOXED else checked.data.classes
    rows: list[list[Any]] = [[name, *(counts[name] for counts in columns.values())] for name in classes]
    rows.sort(key=lambda row: row[1:])
    totals = [counts.total() for counts in columns.values()]
    rows.append(["all", *([len(checked.splits[split]) for split in splits] if checked.data.multi_label else totals)])
    return Table("Labels, rarest class first", ["class", *columns], rows)


def _sample(images: list[LabelledImage], count: int) -> list[LabelledImage]:
    rarest = rarest_classes([image.class_names for image in images])
    strata = [name or image.split for image, name in zip(images, rarest, strict=True)]
    order = interleave([image.name for image in images], strata)
    return [images[at] for at in order[:count]]


def _caption(checked: CheckedSet, image: LabelledImage) -> str:
    """An image's name, and below it its objects or else its classes."""
    objects = tally_text(checked.data.classes[class_id] for class_id, _ in checked.usable[image].objects)
    classes = ", ".join(name for name in checked.classes_in(image) if name != BACKGROUND)
    return f"{image.name}\n{objects or classes or 'no label'}"


def _as_read(checked: CheckedSet) -> Gallery:
    """Deep images look otherwise in every viewer, so people are shown what the network will see."""
    pictures = [
        (jpeg(drawing.fitted(each.read_image(_PHOTO_SIDE), _PHOTO_SIDE)), _caption(checked, each))
        for each in _sample(checked.images, _OVERLAYS)
    ]
    return Gallery("Images, with the fitted contrast" if checked.contrast.bands else "Images", pictures)


def _overlays(checked: CheckedSet) -> Gallery:
    classes = checked.data.classes
    sample = _sample(checked.images, _OVERLAYS)
    pictures = []
    for each in sample:
        image, labels = each.read()
        drawn = drawing.overlay(drawing.fitted(image, _OVERLAY_SIDE), labels.class_map, classes, labels.objects.rles)
        pictures.append((jpeg(drawn), _caption(checked, each)))
    has_void = any(checked.usable[each].void for each in sample)
    return Gallery("Overlays", pictures, _legend(checked, sample) + [drawing.VOID_ENTRY] * has_void)


def _legend(checked: CheckedSet, images: list[LabelledImage]) -> list[tuple[str, str]]:
    shown = {name for image in images for name in checked.classes_in(image)}
    return [entry for entry in drawing.legend(checked.data.classes) if entry[0] in shown]


def _box_sizes(checked: CheckedSet) -> Table:
    sizes = dict(checked.findings.facts["box_sizes"])
    by_size = sorted(sizes.pop("per_class").items(), key=lambda each: each[1]["median"] or math.inf)
    named = [*by_size, ("all", sizes)]
    rows = [[name, *(value and round(value) for value in own.values())] for name, own in named]
    return Table(
        "Box sizes, smallest class first",
        ["class", "under 32 px", "32 to 96 px", "over 96 px", "least px", "median px", "most px"],
        rows,
    )


def _keypoint_counts(checked: CheckedSet) -> Table:
    facts, kinds = checked.findings.facts["keypoints"], ("labelled", "hidden", "unlabelled")
    splits = [split for split, images in checked.splits.items() if images]
    rows: list[list[Any]] = [
        [f"{label}: {name}" if len(facts) > 1 else name, *(counts[split][kind] for split in splits for kind in kinds)]
        for label, own in facts.items()
        for name, counts in own["per_point"].items()
    ]
    header = [heading for split in splits for heading in (f"{split} {kinds[0]}", *kinds[1:])]
    return Table("Keypoints", ["point", *header], rows)


def _box_overlays(checked: CheckedSet) -> Gallery:
    classes, screenings = checked.data.classes, checked.screenings
    colours = palette(len(classes))
    pictures = []
    sample = _sample(checked.images, _OVERLAYS)
    for image in sample:
        own = screenings[image]
        tints = np.where(own.crowd[:, None], _CROWD_COLOUR, colours[own.class_id])
        picture = _with_keypoints(checked, own, _with_boxes(image, own, np.flatnonzero(own.usable), tints))
        pictures.append((jpeg(picture), _caption(checked, image)))
    has_crowds = any(own.crowd.any() for own in screenings.values())
    legend = _legend(checked, sample) + [("crowd", _css(_CROWD_COLOUR))] * has_crowds
    return Gallery("Overlays", pictures, legend + _keypoint_legend(checked))


def _faulty_overlays(checked: CheckedSet) -> list[Panel]:
    """A gallery of images that have a box with a fault, if any has."""
    screenings = checked.screenings
    faults = {image: [name for name, has in own.faults.items() if has.any()] for image, own in screenings.items()}
    pictures = []
    for image in _sample([image for image in faults if faults[image]], _FAULTY_OVERLAYS):
        own = screenings[image]
        is_faulty = np.any(list(own.faults.values()), axis=0)[:, None]
        tints = np.where(is_faulty, _FAULT_COLOUR, _SOUND_COLOUR)
        order = np.argsort(~is_faulty[:, 0], kind="stable")
        picture = _with_boxes(image, own, order, tints, _FAULT_MARGIN * is_faulty)
        pictures.append((jpeg(picture), f"{_caption(checked, image)}\nfaults: {', '.join(faults[image])}"))
    legend = [("with a fault", _css(_FAULT_COLOUR)), ("sound", _css(_SOUND_COLOUR))]
    return [Gallery("Boxes with faults", pictures, legend)] if pictures else []


def _doubtful_keypoints(checked: CheckedSet) -> list[Panel]:
    """A gallery of images that have a keypoint with a fault, if any has."""
    faults: dict[str, list[str]] = {}
    for fault, found in checked.findings.facts.get("keypoint_faults", {}).items():
        for each in found:
            faults.setdefault(each["path"], []).append(f"{each['point']} {fault.replace('_', ' ')}")
    screenings, pictures = checked.screenings, []
    for image in _sample([image for image in screenings if image.name in faults], _FAULTY_OVERLAYS):
        own = screenings[image]
        boxed = _with_boxes(image, own, np.flatnonzero(own.usable), np.full((len(own.xyxy), 3), _SOUND_COLOUR))
        pictures.append((jpeg(_with_keypoints(checked, own, boxed)), f"{image.name}\n{some(faults[image.name], 3)}"))
    return [Gallery("Keypoints in doubt", pictures, _keypoint_legend(checked))] if pictures else []


def _keypoint_legend(checked: CheckedSet) -> list[tuple[str, str]]:
    return drawing.keypoint_legend(checked.data.skeletons.values()) if checked.need is Need.KEYPOINTS else []


def _with_keypoints(checked: CheckedSet, own: Screening, picture: Image.Image) -> Image.Image:
    if own.keypoints is None:
        return picture
    objects = Objects(own.class_id, own.xyxy, keypoints=own.keypoints).taken(own.usable)
    return drawing.keypoints(picture, objects.moved(np.divide(picture.size, own.size)), checked.data.skeletons)


def _with_boxes(
    image: LabelledImage, own: Screening, shown: np.ndarray, colours: np.ndarray, margins: np.ndarray | int = 0
) -> Image.Image:
    """An image, shrunk, with its boxes at the positions `shown`. `colours` and `margins` have a row for every box."""
    picture = drawing.fitted(image.read_image(_OVERLAY_SIDE), _OVERLAY_SIDE)
    shrunk = Objects(own.class_id, own.inside, own.corners).moved(np.divide(picture.size, own.size))
    widened = shrunk.xyxy + margins * np.array([-1, -1, 1, 1])
    xyxy = boxes.clipped(widened, (0, 0, picture.width - 1, picture.height - 1))
    return drawing.boxes(picture, xyxy[shown], colours[shown], corners=shrunk.taken(shown).corners)


def _css(colour: tuple[int, int, int]) -> str:
    return f"#{bytes(colour).hex()}"
