"""What the tasks that see whole images, in tiles, tell the planner."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foveal.base.errors import UsageError
from foveal.engine.hardware import Hardware
from foveal.nn.backbones import TOKEN_STRIDE, Backbone, Rung
from foveal.nn.encoders import TAPS
from foveal.predict.network import GRID, on_grid
from foveal.predict.tiles import TILE
from foveal.recipe.config import DenseConfig
from foveal.recipe.plan import Plan, Recipe, Validation

_LARGEST_SIZE = 4096
_SMALLEST_SIZE = 192
SIZE_STEP = 0.9
"""Each rung has this share of the side of the one above, and so about a fifth fewer pixels."""
_LARGEST_OBJECT = 96
"""A typical object's mean side at the working size: more pixels than that cost time and add nothing."""
_SMALLEST_OBJECT = 32
"""A typical object is not shrunk below two tokens a side."""


@dataclass(frozen=True)
class Scales:
    """How large the training images and their objects are, as mean sides in pixels."""

    sides: list[float]
    aspect: float
    """The median image's longer side over its shorter one."""
    object_side: float | None
    """The median object's side, if objects are to be found."""

    @property
    def side(self) -> float:
        return float(np.median(self.sides))

    @property
    def has_one_scale(self) -> bool:
        """Images of like size, or huge ones, are taken to show things at one scale, as aerial tiles do."""
        low, high = np.percentile(self.sides, (10, 90))
        return bool(high < 2 * low or low > 4 * TILE)


def recipe(config: DenseConfig, backbone: Backbone, hardware: Hardware, data: Scales) -> Recipe:
    can_cache = backbone.stride == TOKEN_STRIDE and not config.unlabelled
    if config.views and config.unlabelled:
        raise UsageError("--views caches the features of labelled images alone. Drop it, or drop --unlabelled.")
    if config.views and (not can_cache or config.tune_layers):
        raise UsageError("--views caches a frozen DINOv2's features. Pass --tune-layers 0 with one, or drop --views.")
    if config.crop_size and config.crop_size % GRID:
        fitting = on_grid(config.crop_size)
        raise UsageError(f"--crop-size {config.crop_size} is not a multiple of {GRID}. Try {fitting}.")
    # A crop must hold whole objects, so for those a CPU takes half as many crops, of twice the area.
    crop_size, batch_size = ((320, 4) if data.object_side else (224, 8)) if hardware.is_light else (512, 16)

    def own_settings(_: DenseConfig, plan: Plan) -> dict[str, Any]:
        scale = plan.rung.size / data.side if data.has_one_scale else 0.0
        return {"scale": scale, "views": plan.views, "crop_size": min(crop_size, on_grid(plan.rung.size))}

    return Recipe(
        backbone=backbone,
        taps=TAPS,
        aspect=data.aspect,
        ladder=[Rung(size, config.blocks or backbone.depth or None) for size in _sizes(config, data, hardware)],
        timed=Rung(320, 3),
        timed_batch=1 if hardware.is_cpu else 8,
        epochs=30 if config.starts_trained else 100,
        least_epochs=11,  # about 40 forward passes over the data, since the decoder starts from nothing
        views=2 if can_cache and config.views != 0 else 0,  # each image as it is, and mirrored
        # Validation has no 8-bit layers, and runs the decoder too.
        validation=Validation(untimed=200, share=0.05, least=4, passes=1.7, overhead=0.05),
        optimizer="muon" if config.pretrained else "adamw",
        batch_size=batch_size,
        lr=0.01 if config.uses_sgd else 4e-3,  # SGD's rate and penalty are HRNet's published ones
        l2_penalty=5e-4,
        layer_decay=backbone.rates.decay_below_decoder,
        own_settings=own_settings,
    )


def pixel_recipe(config: DenseConfig, backbone: Backbone, hardware: Hardware, data: Scales) -> Recipe:
    """The recipe for a network with a semantic head. From random weights, all of it learns by Muon at a high rate."""
    usual = recipe(config, backbone, hardware, data)
    if config.starts_trained or config.optimizer not in (None, "muon"):
        return usual
    return replace(usual, optimizer="muon", lr=backbone.rates.scratch_lr)


def _sizes(config: DenseConfig, data: Scales, hardware: Hardware) -> list[int]:
    """Mean sides for the typical image, best first."""
    if config.scale:
        return [min(_LARGEST_SIZE, max(GRID, round(config.scale * data.side)))]
    if config.size:
        return [config.size]
    smallest = 0.0
    if data.object_side:
        largest = data.side * min(1.25, _LARGEST_OBJECT / data.object_side)  # small objects gain from a little zoom
        smallest = data.side * min(1.0, _SMALLEST_OBJECT / data.object_side)
    else:  # photos from many cameras are read whole, and no larger than a tile or so
        largest = data.side if data.has_one_scale else min(data.side, 512 if hardware.is_light else 768)
    largest, smallest = size_limits(config, data, largest, smallest)
    sizes = (largest * SIZE_STEP**step for step in range(20))
    return [round(size) for size in sizes if size >= smallest]


def size_limits(config: DenseConfig, data: Scales, largest: float, smallest: float) -> tuple[float, float]:
    """The largest and the smallest size that the data calls for, within what a backbone is good for."""
    # Small images are enlarged to the size that a backbone was pretrained on.
    largest = max(min(largest, _LARGEST_SIZE), 224 if config.pretrained else min(224, data.side))
    return largest, min(largest, max(smallest, _SMALLEST_SIZE, largest / 4))
