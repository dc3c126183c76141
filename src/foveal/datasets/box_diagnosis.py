"""What the check says of boxes: their sizes, those with a fault, and files that are in another convention."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from foveal.base.errors import Findings, counted
from foveal.base.grouping import grouped
from foveal.datasets.boxed import Screening
from foveal.datasets.conventions import Suspicion, misscaled, suspect
from foveal.datasets.dataset import LabelledImage
from foveal.labels import rectangles
from foveal.labels.labels import Objects

Screenings = Mapping[LabelledImage, Screening]

_FAULTS = {
    "empty": "Boxes with no width or height, or smaller than a pixel, are skipped",
    "outside": "Boxes that lie outside their image are skipped",
    "doubled": "Boxes that are listed twice are used once",
    "clipped": "Boxes that reach beyond their image are clipped",
    "coinciding": "Boxes that all but coincide with another are kept, so one object may count twice",
}
_COINCIDING_IOU = 0.95
"""Two objects hardly ever overlap this much, and one object that was labelled twice often does."""
_COCO_SIZES = {"small": 0, "medium": 32, "large": 96}
"""The side of the square at which each of COCO's sizes starts, in pixels."""
_SPREAD = {"smallest": 0, "median": 0.5, "largest": 1}


def size_facts(areas: Sequence[float]) -> dict[str, Any]:
    """How many boxes have each of COCO's sizes, and the sides of the squares that have some of their areas."""
    sides = np.sqrt(areas)
    counts = np.histogram(sides, [*_COCO_SIZES.values(), np.inf])[0]
    spread = {name: round(float(np.quantile(sides, at)), 1) if len(sides) else None for name, at in _SPREAD.items()}
    return dict(zip(_COCO_SIZES, counts.tolist(), strict=True)) | spread


def report_faults(screenings: Screenings, classes: Sequence[str], findings: Findings) -> None:
    """Name the boxes that have each fault in a warning, and list them all among the facts."""
    listed: dict[str, list[dict[str, Any]]] = {fault: [] for fault in _FAULTS}
    for image in sorted(screenings, key=lambda image: image.name):
        each = screenings[image]
        for fault, has_it in {**each.faults, "coinciding": _coinciding(each)}.items():
            listed[fault] += [
                {"path": image.name, "label": classes[each.class_id[at]], "xyxy": each.xyxy[at].round(2).tolist()}
                for at in np.flatnonzero(has_it)
            ]
    findings.facts["boxes"] = listed
    for fault, found in listed.items():
        if found:
            findings.warnings.append(f"{_FAULTS[fault]} ({len(found):,}): {findings.some(map(_in_words, found))}.")


def _in_words(box: dict[str, Any]) -> str:
    left, top, right, bottom = box["xyxy"]
    return f"{box['label']} from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) in {box['path']}"


def _coinciding(screening: Screening) -> np.ndarray:
    """Whether each box [N] all but coincides with an earlier one, of any class. Only its nearest is compared."""
    found = np.zeros(len(screening.xyxy), bool)
    positions = np.flatnonzero(screening.usable & ~screening.crowd)
    if len(positions) > 1:
        xyxy = screening.inside[positions]
        corners = None if screening.corners is None else screening.corners[positions]
        # Rotated boxes that cross have one box around them, but differ in their reach along its diagonals.
        keys = xyxy if corners is None else np.column_stack([xyxy, np.ptp(corners.sum(axis=2), axis=1)])
        # Of equal boxes, either may come first.
        pairs = np.sort(KDTree(keys).query(keys, k=2)[1], axis=1)
        objects = Objects(screening.class_id[positions], xyxy, corners)
        is_close = rectangles.paired_iou(objects.taken(pairs[:, 0]), objects.taken(pairs[:, 1])) >= _COINCIDING_IOU
        found[positions[pairs[is_close, 1]]] = True
    return found


def suspicions(screenings: Screenings) -> list[Suspicion]:
    """The label files that seem to be in another convention. Files of one image each are judged by the folder."""
    images_of = Counter(image.files[-1] for image in screenings)

    def source(image: LabelledImage) -> Path:
        return image.files[-1] if images_of[image.files[-1]] > 1 else image.files[-1].parent

    found = []
    for path, images in sorted(grouped(screenings, source).items()):
        own = [screenings[image] for image in images]
        xyxy = np.concatenate([each.xyxy for each in own])
        sizes = np.repeat([each.size for each in own], [len(each.xyxy) for each in own], axis=0)
        test = suspect if own[0].corners is None else misscaled
        if suspicion := test(xyxy, sizes, own[0].convention):
            named = images[0].files[-1] if len(images) == 1 else path
            found.append(suspicion._replace(text=f"The boxes in {named} {suspicion.text}"))
    return found


def why_mostly_bad(screenings: Screenings, findings: Findings) -> str | None:
    """If most boxes are empty or outside their images, the rest of a sentence about the data that says so."""
    total = sum(len(each.xyxy) for each in screenings.values())
    bad = {image.name: int((each.faults["empty"] | each.faults["outside"]).sum()) for image, each in screenings.items()}
    if sum(bad.values()) <= total / 2:
        return None
    first = next(iter(screenings.values()))
    meant = first.convention if first.corners is None else first.convention.unit.value
    return (
        f"has {counted(total, 'box', 'boxes')}, and {sum(bad.values()):,} of them are empty or outside their images, "
        f"as in {findings.some(sorted(name for name in bad if bad[name]))}. Their numbers should be "
        f"{meant}. Mend them, or export the labels again."
    )
