"""Thin structures, such as cracks, vessels and membranes: finding out that the data has them, and the plan for them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from foveal.datasets.dataset import LabelledImage
from foveal.engine.hardware import Hardware
from foveal.labels.labels import VOID
from foveal.predict.network import on_grid
from foveal.recipe.config import DenseConfig
from foveal.recipe.plan import Plan, Recipe

_MOST_IMAGES = 24
_MOST_PIXELS = 50_000_000
"""Widths are measured on so many images, or on as many as have so many pixels."""
_THIN_WIDTH = 6.0
"""A class is thin if it is narrower at the usual working size. Cells of 4 pixels would blur it."""
_USUAL_SIZE = 512
_LEAST_THIN_SHARE = 1 / 3
"""The share of the classes, but for the commonest, that must be thin. A street's poles alone do not pay for it."""
_MOST_BIAS = 3
"""A class runs one way if it has this many times as much edge in one direction as in the other."""
_MOST_VIEWS = 2
"""Lines are drawn from the pixels, so more steps are worth more than more tokens."""
_NOISE = 2.0
"""Tokens tell each crop from all others, and a decoder would learn its exact pixels from them by heart."""
_LEAST_WIDTH = 2.0
_BEST_WIDTH = 4.0
"""Images are not shrunk until thin classes are narrower than the first, nor kept so large that they pass the second."""


class Lines(NamedTuple):
    """What is known of the thin classes."""

    width: float
    run_any_way: bool
    """Whether each runs both across and down. If not, its direction may be what tells it."""


def lines_in(images: Sequence[LabelledImage], classes: int, side: float) -> Lines | None:
    """The thin classes of images that have a mean `side`, or None if too few classes are thin."""
    areas, edges = _areas_and_edges(images, classes)
    # A width is twice an area over its perimeter. Pixels' edges are 4 / π times as long as the line that they follow.
    widths = 2 * areas / np.maximum(edges.sum(0) * math.pi / 4, 1)
    is_other = (areas > 0) & (np.arange(classes) != areas.argmax())
    is_thin = is_other & (widths * min(1, _USUAL_SIZE / side) < _THIN_WIDTH)
    if is_thin.sum() < max(1, _LEAST_THIN_SHARE * is_other.sum()):
        return None
    return Lines(float(np.median(widths[is_thin])), bool((edges.max(0) < _MOST_BIAS * edges.min(0))[is_other].all()))


def _areas_and_edges(images: Sequence[LabelledImage], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's pixels [classes], and the lengths [2, classes] of its edges that run across and down."""
    areas, edges = np.zeros(classes), np.zeros((2, classes))
    for image in images[:_MOST_IMAGES]:
        pixels = image.read_labels().class_map
        areas += np.bincount(pixels[pixels != VOID], minlength=classes)
        for lengths, rows in zip(edges, (pixels, pixels.T), strict=True):
            is_edge = (rows[1:] != rows[:-1]) & (rows[1:] != VOID) & (rows[:-1] != VOID)
            lengths += np.bincount(np.concatenate([rows[1:][is_edge], rows[:-1][is_edge]]), minlength=classes)
        if areas.sum() > _MOST_PIXELS:
            break
    return areas, edges


def recipe(usual: Recipe, config: DenseConfig, hardware: Hardware, side: float, lines: Lines | None) -> Recipe:
    """Resolution comes first. Lines need little context, so crops are small, and more of them make a step."""
    crop_size, batch_size = (128, 8) if hardware.is_light else (384, 16)

    def own_settings(config: DenseConfig, plan: Plan) -> dict[str, Any]:
        return usual.own_settings(config, plan) | {
            "crop_size": min(crop_size, on_grid(plan.rung.size)),
            "views": min(plan.views, _MOST_VIEWS),
            "noise": _NOISE * bool(plan.views),
            "turn": lines is not None and lines.run_any_way and config.flip is not False,
        }

    ladder = usual.ladder
    if lines and not (config.size or config.scale):
        largest = max(ladder[0].size, side * min(1, _BEST_WIDTH / lines.width))
        smallest = min(largest, side * min(1, _LEAST_WIDTH / lines.width))
        ladder = [ladder[0]._replace(size=round(size)) for size in np.geomspace(largest, smallest, 6)]
    return dataclasses.replace(usual, ladder=ladder, batch_size=batch_size, own_settings=own_settings)
