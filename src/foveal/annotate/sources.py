"""Reading labels to import, and telling from them what the task is."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.annotate.image_folder import ImageFolder
from foveal.base.errors import UsageError, some
from foveal.base.folders import children, natural_key
from foveal.base.images import page_named
from foveal.datasets import LabelOptions, Need
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats import label_table
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.drawn import Drawing, Shape
from foveal.datasets.parsing.label_columns import has_label_heading
from foveal.datasets.reader import NoLabels, read_labelled
from foveal.datasets.store import KINDS, Store, store_in
from foveal.report.reporter import Reporter

_BATCH = re.compile(
    r"(?i)(batch|cam|camera|clip|day|flight|part|run|scene|session|set|site|video|week)[\W_]*\d+"
    r"|\d{3}[a-z_]{5}|(19|20)\d\d([\W_]?\d\d)*"
)
"""The names of folders that sort photos by when or how they were taken: `day 2`, a camera's `100CANON`, or a date."""


class Found(NamedTuple):
    task: str
    labelled: LabelledSet


def read_source(data: Path, task: str | None, options: LabelOptions, images: Sequence[Path] = ()) -> Found:
    """Read labels for `task`, or else for the task that keeps the most of them."""
    if not task and (path := store_in(data)):
        with contextlib.closing(Store(path)) as store:
            task = store.task
    try:
        task = task or _task_of_regions(data, options, images)
    except NoLabels:
        if data.is_dir() and not label_table.find(data) and not any(each.is_dir() for each in children(data)):
            raise
        task = "classify"
    return Found(task, _read_for(task, data, options, images))


def _read_for(task: str, data: Path, options: LabelOptions, images: Sequence[Path]) -> LabelledSet:
    """A project of keypoints also takes labels that have none, whose boxes are then given their points."""
    try:
        return read_labelled(data, options, images, KINDS[task].need)
    except UsageError:
        if task != "keypoints":
            raise
        boxes = read_labelled(data, dataclasses.replace(options, rotated=False), images, Need.BOXES)
        if boxes.skeletons:
            raise
        return boxes


def _task_of_regions(data: Path, options: LabelOptions, images: Sequence[Path]) -> str:
    labelled = read_labelled(data, options, images)
    shapes = _shapes_in(labelled)
    has_points = any(each.keypoints is not None and each.keypoints[:, 2].any() for each in shapes)
    if labelled.skeletons and (has_points or not labelled.has_masks):  # a project may declare one that no one drew
        return "keypoints"
    has_outlines = any(each.has_region and each.corners is None and not each.is_rectangle for each in shapes)
    if labelled.format == "dota" or (labelled.rotated and not has_outlines):
        return "detect"
    if labelled.format == "masks" and not labelled.category_ids:  # their values may number objects
        labelled = read_labelled(data, options, images, Need.MASKS)
    return "detect" if not labelled.has_masks else "instances" if labelled.category_ids else "segment"


def _shapes_in(labelled: LabelledSet) -> list[Shape]:
    drawings = [image.labels_for for image in labelled.images if isinstance(image.labels_for, Drawing)]
    return [shape for each in drawings for shape in each.shapes]


def own_labels(photos: ImageFolder, task: str | None, options: LabelOptions, reporter: Reporter) -> Found | None:
    """The labels that the folder of images holds itself, if any.

    People sort unlabelled images into folders too, so without a task those are classes only within splits.
    """
    try:
        if task != "classify" and photos.may_hold_labels:
            with contextlib.suppress(NoLabels):
                found = read_source(photos.root, task or _task_of_regions(photos.root, options, ()), options)
                if all(page_named(image.files[0]) for image in found.labelled.images):
                    raise UsageError("They are of the pages of stacks. Save each page as a file of its own.")
                return found
        return _own_classes(photos, task, options, reporter) if task in (None, "classify") else None
    except UsageError as error:
        reporter.warn(f"The labels among the images are not imported. {error}")
        return None


def _own_classes(photos: ImageFolder, task: str | None, options: LabelOptions, reporter: Reporter) -> Found | None:
    places = [photos.root, *(photos.root / top for top in _top_folders(photos) if layout.split_of([top]))]
    tables = [table for place in places for table in label_table.find(place)]
    has_table = options.label_column or (tables if task else any(map(_holds_classes, tables)))
    in_splits = {parts[1] for name in photos.names if (parts := name.split("/"))[2:] and layout.split_of(parts[:1])}
    folders = folder_classes(photos)
    if has_table or _are_classes(in_splits) or (task and folders):
        return read_source(photos.root, "classify", options)
    if folders:
        reporter.note(f"If the folders {some(folders)} are the classes of their images, pass --task classify.")
    elif tables:
        reporter.note(f"If {tables[0].name} gives the classes of the images, pass --task classify.")
    return None


def _holds_classes(table: Path) -> bool:
    """Whether a table says so, by its name or a heading. Others may list dates or cameras."""
    return bool({"classes", "labels"} & set(layout.words(table.stem))) or has_label_heading(table)


def folder_classes(photos: ImageFolder) -> list[str]:
    """The names of the images' folders, if they could be classes."""
    names = _top_folders(photos)
    return names if _are_classes(names) and not photos.are_frames else []


def _top_folders(photos: ImageFolder) -> list[str]:
    return sorted({name.partition("/")[0] for name in photos.names if "/" in name}, key=natural_key)


def _are_classes(folders: Collection[str]) -> bool:
    subjects = [
        name for name in folders if not _BATCH.fullmatch(name) and (name.isdigit() or not layout.is_plain(name))
    ]
    return len(folders) > 1 and bool(subjects)
