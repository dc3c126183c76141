"""Scoring polygons against whole masks, at the image's own resolution."""

from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from foveal.engine.task import Counts
from foveal.report import drawing
from foveal.report.panels import Gallery, jpeg
from foveal.tasks.outline.clicks import BOX_CLICKS, Truth
from foveal.tasks.outline.data import Case, Cases
from foveal.tasks.outline.outliner import Outliner, Ring

_SHOWN = 12
_TRUTH, _PREDICTION = "#22e07a", "#ff3d8b"
_SIDE = 168


def truth_of(case: Case) -> Truth:
    return Truth(case.rle, case.frame.to_image(case.example.polygon))


def iou_of(case: Case, ring: Ring) -> float:
    return 0.0 if ring.is_box else float(truth_of(case).ious([ring.in_image(case.frame, case.size)])[0])


def count(outliner: Outliner, cases: list[Case], threshold: float | None = None) -> Counts:
    """With a `threshold`, the simulated annotator mends each polygon up to that IoU."""
    objects, effort = [], Counter[str]()
    for case, ring in zip(cases, outliner([case.example for case in cases]), strict=True):
        objects.append((iou_of(case, ring), case.index, case.label, len(ring.points), ring.is_box))
        if threshold is not None:
            effort.update(_effort(outliner, case, ring, threshold))
    return {"objects": objects, **effort}


def _effort(outliner: Outliner, case: Case, ring: Ring, threshold: float) -> dict[str, int]:
    truth, frame, example = truth_of(case), case.frame, case.example

    def redraw(fixed: np.ndarray) -> np.ndarray:
        return outliner([example], frame.to_unit(fixed))[0].in_image(frame, case.size, fixed)

    mended = truth.mend(ring.in_image(frame, case.size), threshold, redraw)
    return {
        "edits": mended.edits,
        "clicks_by_hand": truth.clicks_by_hand(threshold),
        "reached": mended.iou >= threshold,
    }


def score(counts: Counts) -> dict[str, Any]:
    ious, _, labels, vertices, are_boxes = (np.array(column) for column in zip(*counts["objects"], strict=True))

    def means(chosen: np.ndarray | slice) -> dict[str, float]:
        return {"iou": float(ious[chosen].mean()), "vertices": float(vertices[chosen].mean())}

    effort: dict[str, float] = {
        name: counts[name] / len(ious) for name in ("edits", "clicks_by_hand", "reached") if name in counts
    }
    effort |= {"clicks": effort["edits"] + BOX_CLICKS} if effort else {}
    per_class = {
        str(name): means(labels == name) | {"objects": int((labels == name).sum())} for name in np.unique(labels)
    }
    return {**means(slice(None)), "degenerate": int(are_boxes.sum()), **effort, "per_class": per_class}


def galleries(outliner: Outliner, cases: Cases, counts: Counts) -> list[Gallery]:
    ranked = sorted(counts["objects"])
    shown = min(_SHOWN, 1 + len(ranked) // 8)  # each is outlined again, which must stay cheap beside the validation
    groups = {"Worst objects": ranked[:shown], "Typical objects": ranked[len(ranked) // 2 :][:shown]}
    legend = [("truth", _TRUTH), ("prediction", _PREDICTION)]
    return [
        Gallery(title, [_picture(outliner, cases, index, iou) for iou, index, *_ in rows], legend)
        for title, rows in groups.items()
    ]


def _picture(outliner: Outliner, cases: Cases, index: int, iou: float) -> tuple[bytes, str]:
    example = cases[index].example
    crop = Image.fromarray(example.plain().pixels[..., :3]).resize((_SIDE, _SIDE))
    rings = [example.polygon * _SIDE, outliner([example])[0].points * _SIDE]
    return jpeg(drawing.polygons(crop, rings, [_TRUTH, _PREDICTION])), f"{cases.name_of(index)}: IoU {iou:.2f}"
