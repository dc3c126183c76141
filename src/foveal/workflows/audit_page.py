"""An audit's page: pictures of the likeliest faults of each kind, and the whole list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from foveal.base.grouping import grouped
from foveal.base.pictures import shown
from foveal.datasets.check import CheckedSet
from foveal.datasets.dataset import LabelledImage
from foveal.labels import boxes
from foveal.metrics.suspects import Reason, Suspect
from foveal.report import drawing
from foveal.report.page import check_page
from foveal.report.panels import Gallery, Panel, Table, jpeg

_MOST_SHOWN = 24
_SMALL_PANE = 200
_CONTEXT = 3.0
"""A close-up shows this many times the longer side of its box, and at least a quarter of the image's."""
_COLOURS = {"labelled": (40, 220, 120), "suspect": (255, 90, 60)}


@dataclass(frozen=True)
class Flagged:
    image: LabelledImage
    suspect: Suspect
    original: LabelledImage | None = None
    """The image that it is a near copy of."""

    @property
    def suggestion(self) -> str:
        return self.original.name if self.original else self.suspect.suggestion


def audit_page(title: str, messages: Sequence[str], suspects: Sequence[Flagged], checked: CheckedSet) -> str:
    """The kinds are in the order of their likeliest fault, as the `suspects` are."""
    by_reason = grouped(suspects, lambda each: each.suspect.reason)
    counts: list[list[Any]] = [
        [reason.value, *(sum(each.image.split == split for each in own) for split in ("train", "val"))]
        for reason, own in by_reason.items()
    ]
    rows: list[list[Any]] = [
        [each.image.name, each.suspect.reason.value, each.suspect.label, each.suggestion, each.suspect.score]
        for each in suspects
    ]
    panels: list[Panel] = [
        Table("Suspects", ["reason", "train", "val"], counts),
        *(_gallery(reason, own, checked.data.classes) for reason, own in by_reason.items()),
        Table("All suspects, likeliest fault first", ["image", "reason", "label", "suggestion", "score"], rows),
    ]
    return check_page(title, messages, panels if suspects else [], checked.findings)


def _gallery(reason: Reason, suspects: Sequence[Flagged], classes: Sequence[str]) -> Gallery:
    pictures = [(jpeg(_picture(each, classes)), _caption(each)) for each in suspects[:_MOST_SHOWN]]
    legend = [(name, f"#{bytes(colour).hex()}") for name, colour in _COLOURS.items()]
    if reason is Reason.WRONG_MASK:
        legend = drawing.legend(classes)
    part = f", the first {_MOST_SHOWN} of {len(suspects):,}" if len(suspects) > _MOST_SHOWN else ""
    return Gallery(reason.value.capitalize() + part, pictures, legend if suspects[0].suspect.xyxy else [])


def _caption(flagged: Flagged) -> str:
    each = flagged.suspect
    lines = [f"labelled {each.label}"] * bool(each.label)
    if original := flagged.original:
        lines.append(f"right: {original.name}" + (f", labelled {original.label}" if original.label else ""))
    elif each.suggestion and each.suggestion != each.label:
        lines.append(f"looks like {each.suggestion}")
    return "\n".join([f"{flagged.image.name} ({each.score:.2f})", *lines])


def _picture(flagged: Flagged, classes: Sequence[str]) -> Image.Image:
    if flagged.suspect.xyxy:
        return _close_up(flagged, np.array(flagged.suspect.xyxy), classes)
    panes = [
        drawing.fitted(each.read_image(_SMALL_PANE), _SMALL_PANE) for each in (flagged.image, flagged.original) if each
    ]
    return drawing.side_by_side([each.resize(panes[0].size) for each in panes])


def _close_up(flagged: Flagged, xyxy: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """The surroundings of a suspect's box, with the labels as they are."""
    image, labels = flagged.image.read()
    reach = max(_CONTEXT * boxes.sides(xyxy).max(), max(image.size) / 4) / 2
    around = np.hstack([boxes.centres(xyxy) - reach, boxes.centres(xyxy) + reach])
    left, top, right, bottom = window = boxes.clipped(around, (0, 0, *image.size)).round().astype(int)
    picture = drawing.fitted(shown(image).crop((left, top, right, bottom)), drawing.PANE)
    zoom = picture.size / boxes.sides(window)

    def placed(edges: np.ndarray) -> np.ndarray:
        return (edges - np.tile(window[:2], 2)) * np.tile(zoom, 2)

    if flagged.suspect.reason is Reason.WRONG_MASK:
        painted = drawing.overlay(picture, labels.class_map[top:bottom, left:right], classes)
        panes = (
            drawing.boxes(each, placed(xyxy[None]), np.array([_COLOURS["suspect"]])) for each in (picture, painted)
        )
        return drawing.side_by_side(list(panes))
    near = labels.objects.taken(boxes.areas(boxes.clipped(labels.objects.xyxy, window)) > 0)
    colours = np.array([_COLOURS["suspect"], *[_COLOURS["labelled"]] * len(near)])
    captions, corners = ["", *(classes[at] for at in near.class_id)], None
    if near.corners is not None:  # the suspect keeps its upright box, as in the table
        corners = (np.vstack([np.full((1, 4, 2), np.nan), near.corners]) - window[:2]) * zoom
    return drawing.boxes(picture, placed(np.vstack([xyxy, near.xyxy])), colours, captions, corners)
