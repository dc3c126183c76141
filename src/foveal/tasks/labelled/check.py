"""What `foveal check` shows of pixel labels: counts for each class, and a sheet of overlays."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from foveal.datasets.check import CheckedSet, check_labelled
from foveal.datasets.dataset import LabelledSet, LabelOptions
from foveal.datasets.findings import Findings
from foveal.datasets.history import History
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.recipe.config import CHECK_SHARE, LabelledConfig
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg

if TYPE_CHECKING:  # `foveal check` needs no torch
    from foveal.engine.context import Context

C = TypeVar("C", bound=LabelledConfig)
_OVERLAYS = 24


def read(data: Path, config: LabelledConfig) -> LabelledSet:
    return read_labelled(data, LabelOptions(config.mask_values or None, config.ignore))


def check(data: Path, config: LabelledConfig, **needs: Any) -> tuple[Findings, list[Panel]]:
    checked = check_labelled(read(data, config), **needs)
    checked.findings.notes.append(summary(checked))
    return checked.findings, [_counts(checked), _overlays(checked)]


def for_training(data: Path, config: C, context: "Context", history: History, **needs: Any) -> tuple[C, CheckedSet]:
    """Check as much as the budget allows. The settings that are returned repeat that choice."""
    run = functools.partial(check_labelled, read(data, config), splits=("train", "val"), history=history, **needs)
    seconds = None if context.settled else context.seconds_left()
    checked = run(seconds=seconds and CHECK_SHARE * seconds, limit=config.max_images)
    count, is_complete = context.agreed((checked.checked, checked.complete))
    if count != checked.checked:
        checked = run(limit=count)
    context.accept(checked.findings)
    context.note(summary(checked))
    context.trained_on = [*history.trained, *checked.pictures("train")]
    return config if is_complete else dataclasses.replace(config, max_images=config.max_images or count), checked


def summary(checked: CheckedSet) -> str:
    splits = ", ".join(f"{len(images):,} {name}" for name, images in checked.splits.items() if images)
    return f"{splits or 'No'} images, labelled as {checked.data.format}, in {len(checked.data.classes)} classes."


def _counts(checked: CheckedSet) -> Table:
    splits = checked.findings.facts["splits"]
    columns = [
        (split, unit) for split in splits for unit in ("pixels", "objects")[: 1 + bool(checked.data.category_ids)]
    ]
    rows = [
        [name, *(splits[split]["per_class"][name][unit] for split, unit in columns)] for name in checked.data.classes
    ]
    return Table("Labels", ["class", *(" ".join(column) for column in columns)], rows)


def _overlays(checked: CheckedSet) -> Gallery:
    images = [image for split in checked.splits.values() for image in split]
    pictures = []
    for at in interleave([image.name for image in images], [image.split for image in images])[:_OVERLAYS]:
        image, labels = images[at].read()
        drawn = drawing.overlay(
            drawing.fitted(image, 340), labels.class_map, checked.data.classes, [each.rle for each in labels.objects]
        )
        pictures.append((jpeg(drawn), images[at].name))
    return Gallery("Overlays", pictures, drawing.legend(checked.data.classes))
