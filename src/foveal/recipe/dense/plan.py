"""Choosing the settings that the user left open, from the data, the hardware and the budget."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from foveal.base.errors import UsageError
from foveal.engine.context import Context
from foveal.engine.profile import section
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone, build_dinov2
from foveal.nn.frozen import quickened
from foveal.nn.pyramid import FeaturePyramid, token_maps
from foveal.predict.architectures import GRID, on_grid
from foveal.predict.tiles import TILE
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.dense.config import DenseConfig
from foveal.recipe.tokens import FEATURES_SHARE, token_bytes, views_to_cache
from foveal.recipe.tuning import require_blocks

C = TypeVar("C", bound=DenseConfig)
FROM_SCRATCH = "hrnet_w18_small"
_VALIDATION_SHARE = 0.05
# A typical object's mean side at the working size: more pixels than that cost time and add nothing.
_OBJECT_SIDE = 96


@dataclass(frozen=True)
class Facts:
    """What the plan needs to know of the data."""

    sides: list[float]
    """Each training image's mean side."""
    val: int
    object_side: float | None
    """The median object's mean side, if objects are to be found."""

    @property
    def side(self) -> float:
        return float(np.median(self.sides))

    @property
    def has_one_scale(self) -> bool:
        """Images of like size, or huge ones, are taken to show things at one scale, as aerial tiles do."""
        low, high = np.percentile(self.sides, (10, 90))
        return bool(high < 2 * low or low > 4 * TILE)


def plan(config: C, backbone: Backbone, data: Facts, context: Context) -> C:
    """`config` with nothing left open. The clock is read only under --minutes."""
    _refuse_misfits(config, backbone)
    is_light, has_features = context.hardware.is_light, config.pretrained or config.init is not None
    if backbone.is_dinov2:
        config = config.filled(blocks=dinov2.DEPTHS[backbone.name])
    # On a CPU, one pass of a frozen DINOv2 costs as much as many epochs of the decoder.
    config = config.filled(tune_layers=0 if backbone.is_dinov2 and has_features and is_light else ALL_LAYERS)
    caches = backbone.is_dinov2 and config.tune_layers == 0 and config.views != 0

    sizes, val = _sizes(config, data, is_light), min(data.val, 200)
    size, views = sizes[0], 2
    if (seconds := context.seconds_left()) is not None:
        cost = _Cost.measured(backbone, config.blocks, context)
        passes = 1 / FEATURES_SHARE if caches else 40
        size = next((each for each in sizes if passes * len(data.sides) * cost.of(each) <= seconds), sizes[-1])
        views = int(FEATURES_SHARE * seconds / (len(data.sides) * cost.of(size)))
        val = min(data.val, max(4, int(_VALIDATION_SHARE * seconds / (1.7 * cost.of(size) + 0.05))))
    views = views_to_cache(views, len(data.sides) * token_bytes(backbone.name, size), config) if caches else 0

    is_sgd = config.optimizer in ("sgd", "nesterov")
    crop_size = (320 if data.object_side else 224) if is_light else 512
    config = config if config.budget else config.filled(epochs=30 if has_features else 100)
    return config.filled(
        size=size,
        scale=size / data.side if data.has_one_scale else 0.0,
        views=views,
        val_samples=val or None,
        crop_size=min(crop_size, on_grid(size)),
        batch_size=(4 if data.object_side else 8) if is_light else 16,
        lr=0.01 if is_sgd else 4e-3,
        weight_decay=0.05 if config.optimizer == "adamw" else 5e-4,
        layer_decay=0.85 if backbone.is_dinov2 else 1.0,
    )


def _refuse_misfits(config: DenseConfig, backbone: Backbone) -> None:
    require_blocks(config, backbone.name)
    if config.views and (not backbone.is_dinov2 or config.tune_layers):
        raise UsageError(
            "--views caches the features of a frozen DINOv2. Pass --tune-layers 0 with one, or drop --views."
        )
    if config.crop_size and config.crop_size % GRID:
        raise UsageError(
            f"--crop-size {config.crop_size} is not a multiple of {GRID}. Try {on_grid(config.crop_size)}."
        )


def _sizes(config: DenseConfig, data: Facts, is_light: bool) -> list[int]:
    """Mean sides for the typical image, best first."""
    if config.scale or config.size:
        return [min(4096, max(GRID, round(config.scale * data.side))) if config.scale else config.size or 0]
    if data.object_side:
        largest = data.side * min(1.25, _OBJECT_SIDE / data.object_side)
        smallest = data.side * min(1.0, 32 / data.object_side)
    else:
        largest, smallest = data.side if data.has_one_scale else min(data.side, 512 if is_light else 768), 0
    largest = max(min(largest, 4096), 224 if config.pretrained else min(224, data.side))
    smallest = min(largest, max(smallest, 192, largest / 4))
    return [round(largest * 0.9**step) for step in range(20) if largest * 0.9**step >= smallest]


@dataclass(frozen=True)
class _Cost:
    """Seconds for a forward pass through the backbone."""

    per_pixel: float
    attends: bool

    def of(self, side: float) -> float:
        tokens = (min(side, TILE) / 16) ** 2
        return self.per_pixel * side**2 * (dinov2.work_of(tokens) / tokens if self.attends else 1)

    @classmethod
    @torch.no_grad()
    @section("timing the backbone")
    def measured(cls, backbone: Backbone, blocks: int | None, context: Context) -> "_Cost":
        side, device = 320, context.hardware.device
        images = torch.rand(1 if device.type == "cpu" else 8, 3, side, side, device=device)
        if blocks:  # blocks are all alike, so a few tell the time of all
            few = build_dinov2(backbone.name, 3, None).to(device).eval()
            forward = quickened(few, token_maps, context.hardware.precision, images)
        else:
            forward = FeaturePyramid(backbone, None, None).to(device).eval()
        seconds = context.seconds_per_sample(lambda: forward(images), len(images)) * (blocks or 3) / 3
        return cls(seconds / cls(1, bool(blocks)).of(side), bool(blocks))
