"""Pictures of clouds, and the report's panels."""

import itertools
from typing import Any

import numpy as np
from PIL import Image

from foveal.clouds import rigid
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Plot, Table, jpeg
from foveal.tasks.register.aligner import Aligner, Alignment
from foveal.tasks.register.data import Cases
from foveal.tasks.register.metrics import Result

_SOURCE, _TARGET, _GREY, _OVERLAP = (255, 170, 40), (60, 150, 255), (190, 195, 205), (235, 50, 110)
_BANDS = (0, 10, 20, 30, 50, 70, 101)
_SHOWN = 4


def before_and_after(alignment: Alignment, before: np.ndarray, side: int) -> Image.Image:
    """`before` is where the source lies among the target's cells until it is aligned."""
    colours = [
        np.tile(colour, (len(own.points), 1)) for colour, own in zip((_SOURCE, _TARGET), alignment.sides, strict=True)
    ]
    views = (("before", before), ("after", alignment.pose.transform))
    return drawing.side_by_side([drawing.captioned(_scene(alignment, own, colours, side), name) for name, own in views])


def _scene(alignment: Alignment, transform: np.ndarray, colours: list[np.ndarray], side: int) -> Image.Image:
    source, target = alignment.sides
    points = np.concatenate([rigid.moved(source.points, transform), target.points])
    normals = np.concatenate([source.surface.normals @ transform[:3, :3].T, target.surface.normals])
    aligned = np.concatenate([rigid.moved(source.points, alignment.pose.transform), target.points])
    return drawing.cloud(points, normals, np.concatenate(colours), np.linalg.eigh(np.cov(aligned.T))[1][:, ::-1], side)


def panels(aligner: Aligner, cases: Cases, results: list[Result]) -> list[Panel]:
    rows, line = list[list[Any]](), []
    for low, high in itertools.pairwise(_BANDS):
        if band := [each for each in results if low <= 100 * each.overlap < high]:
            recall = float(np.mean([each.is_right for each in band]))
            rows.append([f"{low}% to {min(high, 100)}%", len(band), recall])
            line.append((100 * float(np.mean([each.overlap for each in band])), recall))
    pictures, ranked = [], sorted(results, key=lambda each: each.overlap)
    # Each is aligned again, which must stay cheap beside the validation itself.
    for result in ranked[:: max(8, len(ranked) // _SHOWN)][:_SHOWN]:
        case = cases[result.number]
        alignment = aligner(case.source, case.target)
        heat = [_GREY + own.overlap[:, None] * np.subtract(_OVERLAP, _GREY) for own in alignment.sides]
        predicted = drawing.captioned(
            _scene(alignment, alignment.pose.transform, heat, drawing.PANE), "predicted overlap"
        )
        strip = drawing.side_by_side([before_and_after(alignment, np.eye(4), drawing.PANE), predicted])
        verdict = f"{'right' if result.is_right else 'wrong'}, confidence {result.confidence:.2f}"
        pictures.append((jpeg(strip), f"{cases.name_of(result.number)}: overlap {result.overlap:.0%}, {verdict}"))
    legend = [
        (name, f"rgb{colour}") for name, colour in (("source", _SOURCE), ("target", _TARGET), ("overlap", _OVERLAP))
    ]
    return [
        Plot("Recall against overlap, in percent", "recall", {"": line}),
        Table("Recall by overlap", ["overlap", "pairs", "recall"], rows),
        Gallery("Sample pairs", pictures, legend),
    ]
