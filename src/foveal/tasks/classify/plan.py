"""Choosing the settings that the user left open, from the data, the hardware and the budget."""

import math
from dataclasses import dataclass

import torch

from foveal.base.errors import UsageError
from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.engine.profile import section
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone
from foveal.predict.architectures import Architecture
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.tuning import require_blocks
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.frozen import VALIDATION_SHARE, fast_features, frozen_batch_size
from foveal.tasks.classify.model import Classifier

FROM_SCRATCH = "resnet10t"
# Frozen features repay time better than fine-tuning does, until the size stops growing.
_FEATURES_SHARE = 0.72
_MOST_VAL = 2000
_LARGE_SIZE = 336
_TRAINING_COST = 3.5  # of a step's image, in forward passes


@dataclass(frozen=True)
class Facts:
    """What the plan needs to know of the data."""

    train: int
    val: int
    side: int
    """The median image's mean side."""
    has_head: bool
    """Whether `--init` brings a head for these classes."""


@dataclass(frozen=True)
class Speed:
    """Seconds for an image through the backbone, at a size and depth that were timed."""

    exact: float
    fast: float
    architecture: Architecture

    def scale(self, size: int, blocks: int | None) -> float:
        timed = self.architecture
        if not timed.blocks or not blocks:
            return (size / timed.size) ** 2

        def work(side: int, depth: int) -> float:
            return depth * dinov2.work_of((side / dinov2.PATCH) ** 2 + 1)

        return work(size, blocks) / work(timed.size, timed.blocks)


def plan(config: ClassifyConfig, backbone: Backbone, data: Facts, context: Context) -> ClassifyConfig:
    """`config` with nothing left open. The clock is read only under --minutes."""
    is_light = context.hardware.is_light
    has_features = config.pretrained or config.init is not None
    if not config.budget:
        config = config.filled(epochs=10 if has_features else 60)
    require_blocks(config, backbone.name)
    options = _options(config, backbone, data, context.hardware)
    if config.minutes is None:
        size, blocks = _by_size_of_data(options, data) if is_light and backbone.is_dinov2 else options[0]
        batch_size = config.batch_size or _batch_size(data, is_light)
        epochs = config.epochs or (config.steps or 0) * batch_size / data.train
        config, val = config.filled(size=size, blocks=blocks), _MOST_VAL
        layers = 0 if is_light and backbone.is_dinov2 else ALL_LAYERS
    else:
        config, epochs, val = _by_time(config, backbone, data, options, context)
        layers = ALL_LAYERS if epochs >= 4 or not backbone.is_dinov2 else 4 if epochs >= 1 else 0
    if not has_features or config.teacher or config.asks_for_augmentation:
        layers = ALL_LAYERS
    config = config.filled(tune_layers=layers, batch_size=_batch_size(data, is_light))
    # Tuning goes on from an earlier run's head. On frozen features, the closed form is at least as good.
    config = config.filled(fit_head=has_features and not (data.has_head and config.tune_layers))
    val = val if config.tune_layers else _MOST_VAL  # frozen features stop when their time is up
    return _with_recipe(config.filled(val_samples=min(val, data.val) or None), backbone, epochs, has_features)


def largest_size(backbone: Backbone, hardware: Hardware) -> int:
    return _LARGE_SIZE if hardware.is_large and backbone.is_dinov2 else backbone.size


def _options(
    config: ClassifyConfig, backbone: Backbone, data: Facts, hardware: Hardware
) -> list[tuple[int, int | None]]:
    """Pairs of a size and a depth, best first."""
    if not backbone.is_dinov2:
        if config.size or backbone.has_fixed_size:
            return [(config.size or backbone.size, None)]
        # Pretrained filters expect objects as large as ImageNet's; random ones gain nothing from enlarging.
        largest = min(backbone.size, data.side * (2 if config.pretrained else 1))
        return [(size, None) for size in range(max(32, largest // 32 * 32), min(63, max(31, largest - 32)), -32)]
    depth = dinov2.DEPTHS[backbone.name]
    if config.size and config.size % dinov2.PATCH:
        fitting = max(1, round(config.size / dinov2.PATCH)) * dinov2.PATCH
        raise UsageError(
            f"DINOv2 cuts images into patches of 14 px, so --size {config.size} does not fit. Try {fitting}."
        )
    largest = min(largest_size(backbone, hardware), max(112, math.ceil(2.1 * data.side / dinov2.PATCH) * dinov2.PATCH))
    ladder = [(size, depth) for size in range(largest, 84, -dinov2.PATCH)]
    ladder += [(size, depth * 2 // 3) for size in (98, 84, 70)]  # fewer blocks cost less accuracy than fewer pixels
    return [(config.size or size, config.blocks or blocks) for size, blocks in ladder]


def _by_size_of_data(options: list[tuple[int, int | None]], data: Facts) -> tuple[int, int | None]:
    """The best option that a CPU gets through in some minutes, but never a poor one."""
    good = [option for option in options if option[0] >= 112] or options[:1]
    return next((option for option in good if data.train * option[0] ** 2 <= 2000 * 224**2), good[-1])


def _by_time(
    config: ClassifyConfig,
    backbone: Backbone,
    data: Facts,
    options: list[tuple[int, int | None]],
    context: Context,
) -> tuple[ClassifyConfig, float, int]:
    """The best option that fits, the epochs of full fine-tuning that the rest would buy, and images to validate on."""
    speed = _measure(Architecture(backbone.name, *options[len(options) // 2]), context)
    seconds = max(context.seconds_left() or 0.0, 1.0)
    has_head_stage = config.fit_head is not False and (config.pretrained or config.init is not None)
    for size, blocks in options:
        exact, fast = (each * speed.scale(size, blocks) for each in (speed.exact, speed.fast))
        val = min(data.val, config.val_samples or max(50, int(VALIDATION_SHARE / 2 * seconds / exact)))
        head_seconds = data.train * fast + val * exact if has_head_stage else 0.0
        epochs = max(0.0, seconds - head_seconds - val * exact) / (data.train * exact * _TRAINING_COST)
        # Other backbones' frozen features are weaker, so they need epochs more than pixels.
        relies_on_head = has_head_stage and backbone.is_dinov2
        if data.train * fast <= _FEATURES_SHARE * seconds if relies_on_head else epochs >= 4:
            break
    return config.filled(size=size, blocks=blocks), epochs, val


@torch.no_grad()
@section("timing the backbone")
def _measure(architecture: Architecture, context: Context) -> Speed:
    if architecture.blocks:  # blocks are all alike, so a few tell the time of all
        architecture = Architecture(architecture.backbone, architecture.size, min(4, architecture.blocks))
    model = Classifier(architecture, classes=2).to(context.hardware.device).eval()
    count = min(16, frozen_batch_size(architecture.size, context.hardware))
    images = torch.rand(count, 3, architecture.size, architecture.size, device=context.hardware.device)
    fast = fast_features(model, context.hardware, images)
    exact_seconds = context.seconds_per_sample(lambda: model.features(images), count)
    return Speed(exact_seconds, context.seconds_per_sample(lambda: fast(images), count), architecture)


def _batch_size(data: Facts, is_light: bool) -> int:
    return 64 if data.train >= 2000 and not is_light else 32 if data.train >= 256 else 16


def _with_recipe(config: ClassifyConfig, backbone: Backbone, epochs: float, has_features: bool) -> ClassifyConfig:
    """Strong augmentation pays only over many epochs; before that it just slows the fit."""
    on_images = config.tune_layers != 0
    is_long = on_images and epochs >= (30 if has_features else 100)
    if not has_features:
        lr, decay = 2e-3, 1.0
    elif backbone.is_dinov2 or backbone.has_fixed_size:  # transformers
        lr, decay = 5e-5, 0.85
    else:
        lr, decay = 1e-3, 0.9
    lr = lr if on_images else 1e-5 if config.fit_head else 1e-3
    is_sgd = config.optimizer in ("sgd", "nesterov")
    return config.filled(
        lr=lr * 20 if is_sgd else lr,
        weight_decay=0.05 if config.optimizer == "adamw" else 1e-4,
        layer_decay=decay,
        crop=0.4 if is_long else 0.7 if on_images else 1.0,
        randaugment=7 if is_long else 0,
        erase=0.25 if is_long else 0.0,
        mixup=0.2 if is_long else 0.0,
        cutmix=1.0 if is_long else 0.0,
    )
