"""What `detect` tells the planner."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from foveal.datasets.check import Summary
from foveal.engine.hardware import Hardware
from foveal.labels import boxes
from foveal.labels.labels import Objects
from foveal.nn.backbones import TOKEN_STRIDE, Backbone
from foveal.predict.network import BoxArchitecture, on_grid
from foveal.recipe.config import MOST_PROPOSALS, BoxConfig
from foveal.recipe.dense import recipe as dense
from foveal.recipe.plan import Plan, Recipe, Validation

_TYPICAL_OBJECT = 64
_SMALL_OBJECT = 28
"""Images are worth enlarging until a typical object and a small one have these sides."""
_SMALL_PERCENT = 10
_LEAST_TYPICAL_OBJECT = 24
"""They are not shrunk until a typical object is under this: a token would then hold several."""
_MOST_ZOOM = 1.25
_MOST_ZOOM_FOR_TINY = 4.0
_TINY_OBJECT = 32
"""Enlarging adds no detail. It pays only while a typical object is under two tokens a side."""
_CROWDED_PERCENT = 95
_PROPOSALS_OF_AN_OBJECT = 3
"""An object may have a peak on each level."""
_MANY_EPOCHS = 16
_FOR_FEW_EPOCHS = {"noise": 0.0, "schedule": "cosine", "ema": 0.0, "weight_decay": 0.2, "visible": 0.3}
_FOR_MANY_EPOCHS = {"noise": 2.0, "schedule": "constant", "ema": 0.995, "weight_decay": 0.5, "visible": 0.6}
"""Cached tokens tell every training object from every other, so the heads soon learn the labels' errors by heart.

Most of that happens as the rate falls. An average of the weights at a high rate is as smooth, and learns fewer.
People often leave an object at the image's edge unlabelled, so with epochs to spare, few cut ones are shown.
"""
_ROTATED_FOR_FEW_EPOCHS = _FOR_FEW_EPOCHS | {"visible": 0.2}
_ROTATED_FOR_MANY_EPOCHS = _ROTATED_FOR_FEW_EPOCHS | {"noise": 0.5, "ema": 0.99}
"""Rotated boxes need less restraint, as their views and windows are turned. Tiles of a map cut many objects."""
_ROTATED_PROPOSALS = 2
"""Twice as many of their boxes are refined: a score rests on the cells that agree."""
_MOST_BIAS = 1.3
_TELLING_OBJECTS = 20
"""A class of so many objects has a direction if its upright boxes are this much wider than high, or the reverse."""


class BoxFacts(NamedTuple):
    """What the plan takes from the training boxes, in pixels of the images as they are."""

    small_side: float
    """The side of a small object. Every class counts alike in the score, and so it does here."""
    crowding: float
    """The objects for each pixel of a crowded image."""

    @classmethod
    def of(cls, summaries: Sequence[Summary]) -> Self:
        class_id, areas = np.array([each for summary in summaries for each in summary.objects] or [(0, 1)]).T
        weights = 1 / np.bincount(class_id)[class_id]
        small = np.percentile(areas.clip(min=1), _SMALL_PERCENT, weights=weights, method="inverted_cdf")
        crowding = np.percentile([len(each.objects) / math.prod(each.size) for each in summaries], _CROWDED_PERCENT)
        return cls(math.sqrt(small), float(crowding))


def recipe(
    config: BoxConfig,
    backbone: Backbone,
    hardware: Hardware,
    data: dense.Scales,
    facts: BoxFacts,
    is_rotated: bool = False,
) -> Recipe:
    shared = dense.recipe(config, backbone, hardware, data)
    crop_size, batch_size, width = (288, 6, 96) if hardware.is_light else (512, 16, 192)
    width = config.width or width

    def own_settings(config: BoxConfig, plan: Plan) -> dict[str, Any]:
        proposals = max(round(_crowd(data, facts, plan) * _PROPOSALS_OF_AN_OBJECT), BoxArchitecture.proposals)
        few, many = _FOR_FEW_EPOCHS, _FOR_MANY_EPOCHS
        if is_rotated:
            few, many, proposals = _ROTATED_FOR_FEW_EPOCHS, _ROTATED_FOR_MANY_EPOCHS, _ROTATED_PROPOSALS * proposals
        restraint = many if plan.views and plan.cached_epochs >= _MANY_EPOCHS else few
        return {
            **shared.own_settings(config, plan),
            **restraint,
            "crop_size": min(crop_size, on_grid(plan.rung.size)),
            "width": width,
            "proposals": min(proposals, MOST_PROPOSALS),
            "weight_decay": restraint["weight_decay"] if config.has_decoupled_decay else shared.l2_penalty,
        }

    ladder = shared.ladder
    if data.object_side and not (config.size or config.scale):
        sizes = _sizes(config, data, data.object_side, facts.small_side)
        ladder = [ladder[0]._replace(size=size) for size in sizes]
    return dataclasses.replace(
        shared,
        ladder=ladder,
        token_bytes=2 * 2 * width,  # twice the width of components, in 16 bits
        # The heads learn all that they can in a few epochs, so pixels are worth more to them than steps.
        features_share=0.6,
        # The threshold is chosen on these images too, so they get more time than other tasks give them.
        validation=Validation(untimed=200, share=0.08, least=8, passes=1.3, overhead=0.02),
        optimizer="muon",
        batch_size=batch_size,
        lr=shared.lr if config.uses_sgd else 6e-3,
        own_settings=own_settings,
    )


def refining_little(recipe: Recipe, data: dense.Scales, facts: BoxFacts) -> Recipe:
    """A student takes one look at about one box for each object. More would take longer than its backbone does."""

    def own_settings(config: BoxConfig, plan: Plan) -> dict[str, Any]:
        proposals = min(math.ceil(_crowd(data, facts, plan)) or 1, MOST_PROPOSALS)
        return recipe.own_settings(config, plan) | {"looks": 1, "proposals": proposals}

    return dataclasses.replace(recipe, own_settings=own_settings)


def lie_every_way(objects: Sequence[Objects]) -> bool:
    """Whether no class has a direction, as lines of text or people on their feet do."""
    class_id = np.concatenate([each.class_id for each in objects])
    sides = boxes.sides(np.concatenate([each.xyxy for each in objects]))
    classes, counts = np.unique(class_id[class_id >= 0], return_counts=True)
    totals = [sides[class_id == each].sum(0) for each in classes[counts >= _TELLING_OBJECTS]]
    return bool(totals) and all(each.max() < _MOST_BIAS * each.min() for each in totals)


def _crowd(data: dense.Scales, facts: BoxFacts, plan: Plan) -> float:
    """The objects of a crowded image, for every 100 tokens."""
    return 100 * (TOKEN_STRIDE * data.side / plan.rung.size) ** 2 * facts.crowding


def _sizes(config: BoxConfig, data: dense.Scales, typical: float, small: float) -> list[int]:
    """Mean sides for the typical image, best first. The image's own is among them, where it is in their range."""
    most = min(_MOST_ZOOM_FOR_TINY, max(_MOST_ZOOM, _TINY_OBJECT / typical))
    largest = data.side * min(most, max(_TYPICAL_OBJECT / typical, _SMALL_OBJECT / small))
    smallest = data.side * min(1.0, _LEAST_TYPICAL_OBJECT / typical)
    largest, smallest = dense.size_limits(config, data, largest, smallest)
    first = round(math.log(largest / data.side, dense.SIZE_STEP))
    sizes = [round(data.side * dense.SIZE_STEP**step) for step in range(first, first + 20)]
    return [size for size in sizes if size >= min(smallest, sizes[0])]
