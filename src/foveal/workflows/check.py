"""What `foveal check` shows of labelled images: the counts of each class, and a sheet of overlays."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import Findings
from foveal.datasets import BOXED, Need
from foveal.datasets.boxed import Screening
from foveal.datasets.check import CheckedSet, Fitting, check_labelled
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave, rarest_classes
from foveal.labels import boxes
from foveal.labels.labels import BACKGROUND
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
        panels: list[Panel] = [_counts(checked, ["objects"]), _box_sizes(checked), _box_overlays(checked)]
        return checked.findings, panels + _faulty_overlays(checked)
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


def _box_overlays(checked: CheckedSet) -> Gallery:
    classes, screenings = checked.data.classes, checked.screenings
    colours = palette(len(classes))
    pictures = []
    sample = _sample(checked.images, _OVERLAYS)
    for image in sample:
        own = screenings[image]
        tints = np.where(own.crowd[:, None], _CROWD_COLOUR, colours[own.class_id])
        pictures.append((_with_boxes(image, own, np.flatnonzero(own.usable), tints), _caption(checked, image)))
    has_crowds = any(own.crowd.any() for own in screenings.values())
    return Gallery("Overlays", pictures, _legend(checked, sample) + [("crowd", _css(_CROWD_COLOUR))] * has_crowds)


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
        pictures.append((picture, f"{_caption(checked, image)}\nfaults: {', '.join(faults[image])}"))
    legend = [("with a fault", _css(_FAULT_COLOUR)), ("sound", _css(_SOUND_COLOUR))]
    return [Gallery("Boxes with faults", pictures, legend)] if pictures else []


def _with_boxes(
    image: LabelledImage, own: Screening, shown: np.ndarray, colours: np.ndarray, margins: np.ndarray | int = 0
) -> bytes:
    """A JPEG of an image with its boxes at the positions `shown`. `colours` and `margins` have a row for every box."""
    picture = drawing.fitted(image.read_image(_OVERLAY_SIDE), _OVERLAY_SIDE)
    corners = np.sort(own.inside.reshape(-1, 2, 2), axis=1) * np.divide(picture.size, own.size)
    widened = corners.reshape(-1, 4) + margins * np.array([-1, -1, 1, 1])
    xyxy = boxes.clipped(widened, (0, 0, picture.width - 1, picture.height - 1))
    return jpeg(drawing.boxes(picture, xyxy[shown], colours[shown]))


def _css(colour: tuple[int, int, int]) -> str:
    return f"#{bytes(colour).hex()}"
