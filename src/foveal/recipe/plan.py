"""The planner, which chooses the settings that the user left open.

A task states a `Recipe`. From it, the facts of the data, the hardware and, under --minutes, one timing of the
backbone, `plan` derives in turn: whether the backbone is frozen, the largest size that the time affords, and from
that size the layers to tune, the views to cache and the samples to validate on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import torch

from foveal.engine.config import OptimizerName
from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.engine.profile import section
from foveal.nn.backbones import TOKEN_STRIDE, Backbone, Rung
from foveal.nn.encoders import PooledEncoder, TokenEncoder
from foveal.predict.network import Architecture, on_grid
from foveal.predict.tiles import tiles_of
from foveal.recipe.config import ALL_LAYERS, ImageConfig, LabelledConfig

C = TypeVar("C", bound=ImageConfig)

POOLED = 0
"""The taps of a recipe whose network pools the backbone's features over the image."""
_TOKENS_SHARE = 0.4
"""The share of the time for caching tokens. The rest goes to the decoder, which needs many epochs on them."""
_STEP_PASSES = 3.5
"""What training on a sample costs, in forward passes: one forward, two for the backward, and the optimiser."""
_HEAD_EPOCHS = 8
"""A light head takes about this many epochs in the time that the frozen backbone takes for one view."""
_MOST_VIEWS = 8
"""A square has no more ways to be mirrored and turned."""
_LAST_LAYERS = 4
"""The layers that are tuned when the time buys an epoch, but too few to tune them all."""
_LEAST_UNTIMED_SIZE = 112
"""Without a clock nothing forces a poor size, so plenty of data never pushes it below this."""
_ADAMW_DECAY = 0.05
"""AdamW's usual weight decay. It is decoupled, so it is far larger than the L2 penalty of other optimisers."""


class Facts(NamedTuple):
    """What the planner knows of the data: the numbers of its training and validation samples."""

    train: int
    val: int


class Timing(NamedTuple):
    """What is left of --minutes, and the seconds that a unit of `Backbone.work` takes."""

    seconds_left: float
    frozen: float
    """The seconds on the fast path that fills a cache."""
    exact: float
    """The seconds in the saved model. Only pooled features are timed twice; for tokens this repeats `frozen`."""


class Plan(NamedTuple):
    """What the budget buys on one rung of the ladder."""

    rung: Rung
    epochs: float
    """The epochs of tuning all layers."""
    views: int
    """The views of each training sample whose features can be computed."""
    val_samples: int
    cached_epochs: float
    """About how many epochs a light head gets on those features."""


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How many samples a validation takes: `untimed`, or under --minutes as many as fit in a `share` of the time."""

    untimed: int
    share: float
    least: int
    most: float = math.inf
    passes: float = 1.0
    overhead: float = 0.0
    """A sample costs `passes` through the backbone, and `overhead` seconds for reading and scoring it."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a task tells the planner."""

    backbone: Backbone
    taps: int
    """The number of blocks that the network's tokens come from, or `POOLED`."""
    token_bytes: int | None = None
    """What a cached token takes, if the task caches less than all of its taps."""
    aspect: float | None = None
    """A typical image's longer side over its shorter one, if images keep their shape and large ones are tiled."""
    ladder: Sequence[Rung]
    """The sizes and depths to choose from, best first."""
    timed: Rung
    timed_batch: int
    """The backbone is timed on a batch of `timed_batch` at `timed`. Blocks are all alike, so a few are enough."""

    epochs: int
    """The budget if the user gives none."""
    least_epochs: float = 0
    """A rung is too costly if it leaves a backbone that is tuned fewer epochs."""
    features_share: float = _TOKENS_SHARE
    """A rung is too costly if one view's frozen features take a larger share of the time. It buys no more views."""
    most_untimed_pixels: float = math.inf
    """Without a clock, a rung is too costly for a CPU if a pass over the data has more pixels."""
    fits_head: bool = False
    """Whether a head is first fitted on frozen features, whatever is tuned afterwards."""
    may_freeze: bool = True
    """Whether the task can learn from features of images that are never varied."""
    views: int = 0
    """The number of views to cache without a clock, if the backbone is frozen. With 0, none are ever cached."""
    validation: Validation

    optimizer: OptimizerName = "adamw"
    batch_size: int
    lr: float
    l2_penalty: float
    layer_decay: float
    own_settings: Callable[[Any, Plan], dict[str, Any]]
    """The task's own choices, from the settings so far and the plan. They go before the planner's."""

    def up_to(self, size: int) -> Self:
        """The recipe without the rungs that are larger than `size`."""
        fitting = [rung for rung in self.ladder if rung.size <= size]
        return replace(self, ladder=fitting or [self.ladder[-1]._replace(size=size)])

    def with_settings(self, **settings: Any) -> Self:
        """The recipe with choices that go before its own."""
        return replace(self, own_settings=lambda config, plan: self.own_settings(config, plan) | settings)

    def view_bytes(self, size: int) -> int:
        """What the cached tokens of one image take."""
        token_bytes = self.token_bytes or self.taps * self.backbone.token_width
        return math.ceil(size / TOKEN_STRIDE) ** 2 * token_bytes * self.backbone.passes


def plan(config: C, recipe: Recipe, data: Facts, hardware: Hardware, timing: Timing | None) -> C:
    """`config` with nothing left open. It reads no clock: `timing` is None under any budget but --minutes."""
    if not config.budget:
        config = config.filled(epochs=recipe.epochs)
    config = config.filled(optimizer=recipe.optimizer, batch_size=recipe.batch_size)

    if recipe.views and isinstance(config, LabelledConfig) and config.views:
        config = config.filled(tune_layers=0)  # no gradient passes through cached features

    # On a CPU, one pass of a strong backbone costs as much as many epochs of what reads its features.
    may_freeze = recipe.backbone.has_strong_features and config.starts_trained and recipe.may_freeze
    # A head on pooled features learns at once, so there the time that is left decides what else is tuned.
    if not (may_freeze and timing and recipe.taps == POOLED):
        config = config.filled(tune_layers=0 if may_freeze and hardware.is_light else ALL_LAYERS)
    caches_views = recipe.views > 0 and config.tune_layers == 0

    if timing:
        chosen = _by_time(config, recipe, data, timing, caches_views)
    else:
        chosen = _by_data(config, recipe, data, hardware)
    layers = ALL_LAYERS if chosen.epochs >= recipe.least_epochs else _LAST_LAYERS if chosen.epochs >= 1 else 0
    config = config.filled(size=chosen.rung.size, blocks=chosen.rung.blocks, tune_layers=layers)

    # Where not even one view fits in memory, the backbone runs in every step.
    view_bytes = data.train * recipe.view_bytes(chosen.rung.size)
    views = min(max(chosen.views, 1), _MOST_VIEWS, (config.cache_mb << 20) // view_bytes) if caches_views else 0
    # Frozen pooled features of validation are computed once, and stop when their time is up.
    val_samples = recipe.validation.untimed if recipe.taps == POOLED and not config.tune_layers else chosen.val_samples

    config = config.filled(**recipe.own_settings(config, chosen._replace(views=views)))
    return config.filled(
        val_samples=min(val_samples, data.val) or None,
        lr=recipe.lr,
        weight_decay=_ADAMW_DECAY if config.has_decoupled_decay else recipe.l2_penalty,
        layer_decay=recipe.layer_decay,
    )


def _by_data(config: ImageConfig, recipe: Recipe, data: Facts, hardware: Hardware) -> Plan:
    """The best rung, unless a CPU would be too long over the frozen features."""
    rung = recipe.ladder[0]
    if hardware.is_light and recipe.backbone.has_strong_features:
        good = [each for each in recipe.ladder if each.size >= _LEAST_UNTIMED_SIZE] or [rung]
        rung = next((each for each in good if data.train * each.size**2 <= recipe.most_untimed_pixels), good[-1])
    epochs = config.epochs or (config.steps or 0) * (config.batch_size or 0) / data.train
    return Plan(rung, epochs, recipe.views, recipe.validation.untimed, cached_epochs=epochs)


def _by_time(config: ImageConfig, recipe: Recipe, data: Facts, timing: Timing, caches_views: bool) -> Plan:
    """The best rung that the time affords, or else the cheapest."""
    seconds = max(timing.seconds_left, 1.0)
    validation = recipe.validation
    # Weak frozen features need epochs of tuning more than they need pixels.
    relies_on_cache = recipe.backbone.has_strong_features and (recipe.fits_head or caches_views)
    for rung in recipe.ladder:
        work = _work(recipe, rung) * recipe.backbone.passes
        val_sample_seconds = validation.passes * work * timing.exact + validation.overhead
        val_samples = int(max(validation.least, min(validation.share * seconds / val_sample_seconds, validation.most)))
        val_seconds = min(config.val_samples or val_samples, data.val) * val_sample_seconds
        view_seconds = data.train * work * timing.frozen
        head_seconds = view_seconds + val_seconds if recipe.fits_head else 0.0
        epoch_seconds = data.train * work * timing.exact * _STEP_PASSES

        epochs = max(0.0, seconds - head_seconds - val_seconds) / epoch_seconds
        views = int(recipe.features_share * seconds / view_seconds)
        views = min(views, max(1, int(_TOKENS_SHARE * seconds / view_seconds)))
        if views >= 1 if relies_on_cache else epochs >= recipe.least_epochs:
            break
    return Plan(
        rung, epochs, views, val_samples, _HEAD_EPOCHS * max(0, seconds / view_seconds - min(views, _MOST_VIEWS))
    )


def _work(recipe: Recipe, rung: Rung) -> float:
    """The work for one sample. A large image goes through the backbone in tiles."""
    if recipe.aspect is None:
        return recipe.backbone.work(rung, recipe.taps == POOLED)
    stretch = math.sqrt(recipe.aspect)
    tiles = tiles_of((on_grid(rung.size * stretch), on_grid(rung.size / stretch)))
    left, top, right, bottom = tiles[0].box
    return len(tiles) * recipe.backbone.work(rung._replace(size=math.isqrt((right - left) * (bottom - top))), False)


@torch.no_grad()
@section("timing the backbone")
def time_backbone(recipe: Recipe, context: Context) -> Timing:
    """Time the backbone, and then read what is left of --minutes."""
    architecture = Architecture(recipe.backbone.name, *recipe.timed)
    encoder = PooledEncoder(architecture) if recipe.taps == POOLED else TokenEncoder(architecture, recipe.taps)
    encoder.to(context.hardware.device).eval()
    shape = recipe.timed_batch, 3, architecture.size, architecture.size
    images = torch.randint(256, shape, dtype=torch.uint8, device=context.hardware.device)

    work = recipe.backbone.work(recipe.timed, recipe.taps == POOLED)

    def seconds_per_work(features: Callable[[torch.Tensor], object]) -> float:
        return context.seconds_per_sample(lambda: features(images), len(images)) / work

    frozen = seconds_per_work(encoder.frozen(context.hardware.precision, images))
    exact = seconds_per_work(encoder.features) if recipe.taps == POOLED else frozen
    return Timing(context.seconds_left() or 0.0, frozen, exact)
