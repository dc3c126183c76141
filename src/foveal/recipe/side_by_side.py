"""A teacher and its student in one table: their scores on the same images, their time and their size."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from foveal.base.errors import counted
from foveal.engine.evaluation import add_counts
from foveal.engine.task import Counts
from foveal.predict.speed import milliseconds
from foveal.recipe.scoring import ImageScoring
from foveal.report.panels import Table

_FEWEST_IMAGES = 4
_TIMED_IMAGES = 3
_TIMING_SHARE = 0.05
"""Each model is timed for this share of the time, or for a second if that is less."""


class Contender(NamedTuple):
    role: str
    predictor: Any
    scoring: ImageScoring
    """All contenders' hold the same images, in an order in which every prefix is a fair sample."""
    weights: Path


def side_by_side(contenders: Sequence[Contender], seconds: float) -> Table:
    """They are scored on as many images as `seconds` allow."""
    deadline = time.monotonic() + seconds
    scoring = contenders[0].scoring
    files = [image.read_bytes() for image in scoring.data.images[:_TIMED_IMAGES]]
    times = [milliseconds(each.predictor, files, min(1.0, _TIMING_SHARE * seconds)) for each in contenders]

    by_image: list[list[Counts]] = []
    for index in range(len(scoring.data)):
        if index >= _FEWEST_IMAGES and time.monotonic() > deadline:
            break
        by_image.append([each.scoring.count(each.predictor, [each.scoring.data[index]], 1) for each in contenders])
    rows: list[list[Any]] = []
    for each, counts, taken in zip(contenders, zip(*by_image, strict=True), times, strict=True):
        score = each.scoring.score(add_counts([*counts, {"samples": len(counts)}]))[scoring.metric]
        architecture = each.predictor.architecture
        megabytes = each.weights.stat().st_size / 1e6
        rows.append([each.role, architecture.backbone, architecture.size, score, f"{taken:.1f}", f"{megabytes:.1f}"])
    title = f"Teacher and student, on the same {counted(len(by_image), 'image')} of val"
    return Table(title, ["", "backbone", "size", scoring.metric, "ms an image in PyTorch", "MB"], rows)
