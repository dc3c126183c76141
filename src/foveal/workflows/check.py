"""What `foveal check` shows of labelled images: the counts of each class, and a sheet of overlays."""

from pathlib import Path
from typing import Any

from foveal.base.errors import Findings
from foveal.datasets import LabelOptions, Need
from foveal.datasets.check import CheckedSet, check_labelled
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import interleave
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg

_OVERLAYS = 24
_OVERLAY_SIDE = 340


def check(data: Path, need: Need, options: LabelOptions, by_class: bool = True) -> tuple[Findings, list[Panel]]:
    checked = check_labelled(read_labelled(data, options, need=need), need, by_class=by_class)
    if need is Need.CLASSES:
        return checked.findings, [_counts(checked, ["images"])]
    units = ["pixels", "objects"] if checked.data.category_ids else ["pixels"]
    return checked.findings, [_counts(checked, units), _overlays(checked)]


def _counts(checked: CheckedSet, units: list[str]) -> Table:
    splits = [split for split, images in checked.splits.items() if images]
    columns = {f"{split} {unit}": checked.count(unit, split) for split in splits for unit in units}
    rows: list[list[Any]] = [[name, *(counts[name] for counts in columns.values())] for name in checked.data.classes]
    rows.append(["all", *(counts.total() for counts in columns.values())])
    return Table("Labels", ["class", *columns], rows)


def _overlays(checked: CheckedSet) -> Gallery:
    images, classes = checked.images, checked.data.classes
    pictures = []
    for at in interleave([image.name for image in images], [image.split for image in images])[:_OVERLAYS]:
        image, labels = images[at].read()
        drawn = drawing.overlay(drawing.fitted(image, _OVERLAY_SIDE), labels.class_map, classes, labels.objects.rles)
        pictures.append((jpeg(drawn), images[at].name))
    return Gallery("Overlays", pictures, drawing.legend(classes))
