"""Choosing the settings that the user left open, from the data, the hardware and the budget."""

import dataclasses

import torch

from foveal.base.errors import UsageError
from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.engine.profile import section
from foveal.nn import dinov2
from foveal.nn.backbones import backbone_named
from foveal.predict.architectures import OutlineArchitecture
from foveal.recipe.config import ALL_LAYERS
from foveal.recipe.tokens import FEATURES_SHARE, token_bytes, views_to_cache
from foveal.recipe.tuning import default_backbone, require_blocks
from foveal.tasks.outline.config import RECURRENT, STAGES, OutlineConfig
from foveal.tasks.outline.network import TAPS, MaskNetwork
from foveal.tasks.outline.recurrent import PRESETS

FROM_SCRATCH = OutlineArchitecture("resnet10t", 96)
PRETRAINED = OutlineArchitecture(dinov2.SMALL, 144, blocks=9)
"""As large as answers a box in under 50 ms on two cores."""
_ON_A_LARGE_GPU = 224
_VALIDATION_SHARE = 0.03


def architecture_of(
    config: OutlineConfig, earlier: OutlineArchitecture | None, hardware: Hardware
) -> OutlineArchitecture:
    """What the settings ask for. What they leave open is as in the run that `--init` names, if that is of its kind."""
    if config.model == RECURRENT or (not config.model and earlier and earlier.preset):
        name = config.preset or (earlier and earlier.preset) or ("small" if hardware.is_light else "published")
        base = OutlineArchitecture(PRESETS[name].backbone, PRESETS[name].size, preset=name)
        base, backbone = earlier if earlier and earlier.preset == name else base, config.encoder
    elif config.preset or config.encoder or config.stages != STAGES:
        raise UsageError("--preset, --encoder and --stages are for the recurrent model. Pass --model recurrent.")
    else:
        size = _ON_A_LARGE_GPU if hardware.is_large else PRETRAINED.size
        pretrained = dataclasses.replace(PRETRAINED, backbone=default_backbone(config, hardware), size=size)
        base = earlier if earlier and not earlier.preset else pretrained if config.pretrained else FROM_SCRATCH
        backbone = config.model
    name = backbone_named(backbone or base.backbone).name
    depth = dinov2.DEPTHS.get(name, 0)
    require_blocks(config, name)
    blocks = config.blocks or (base.blocks if name == base.backbone else depth * 3 // 4 or None)
    size, grid = config.size or base.size, 32 if base.preset or not depth else 16
    if config.size and (size % grid or size < 32):
        raise UsageError(f"--size {size} is not a multiple of {grid} from 32 up. Try {max(32, size // grid * grid)}.")
    return dataclasses.replace(base, backbone=name, size=size // grid * grid, blocks=blocks)


def plan(config: OutlineConfig, architecture: OutlineArchitecture, objects: int, context: Context) -> OutlineConfig:
    """`config` with nothing left open. The clock is read only under --minutes."""
    is_dinov2, is_light = architecture.blocks is not None, context.hardware.is_light
    has_features, is_recurrent = config.pretrained or config.init is not None, architecture.preset is not None
    config = config.filled(tune_layers=0 if is_dinov2 and has_features and is_light else ALL_LAYERS)
    can_cache = config.tune_layers == 0 and not is_recurrent
    if config.views and not can_cache:
        raise UsageError("--views caches the default model's frozen backbone. Pass --tune-layers 0, or drop --views.")

    views, val = 4, 400
    if (seconds := context.seconds_left()) is not None:
        cost = 0.06 if is_recurrent else _seconds_per_crop(architecture, context)
        views, val = (
            int(FEATURES_SHARE * seconds / (objects * cost)),
            int(_VALIDATION_SHARE * seconds / (2 * cost + 0.01)),
        )
    bytes_a_view = objects * token_bytes(architecture.backbone, architecture.size, TAPS)
    config = config if config.budget else config.filled(epochs=25 if has_features else 60)
    return config.filled(
        model=RECURRENT if is_recurrent else architecture.backbone,
        encoder=architecture.backbone if is_recurrent else None,
        preset=architecture.preset,
        size=architecture.size,
        blocks=architecture.blocks,
        views=views_to_cache(views, bytes_a_view, config) if can_cache else 0,
        val_samples=max(16, min(val, 1000)),
        batch_size=(8 if is_recurrent else 16) if is_light else 32,
        lr=0.02 if config.optimizer in ("sgd", "nesterov") else 2e-3 if is_recurrent else 3e-3,
        weight_decay=0.05 if config.optimizer == "adamw" else 1e-5,
        layer_decay=0.85 if is_dinov2 else 1.0,
    )


@torch.no_grad()
@section("timing the backbone")
def _seconds_per_crop(architecture: OutlineArchitecture, context: Context) -> float:
    few = dataclasses.replace(architecture, blocks=architecture.blocks and 3)  # blocks are all alike
    network, side = MaskNetwork(few).to(context.hardware.device).eval(), architecture.size
    images = torch.randint(256, (8, 3, side, side), dtype=torch.uint8, device=context.hardware.device)
    tokens = network.token_bytes(context.hardware.precision, images)
    return context.seconds_per_sample(lambda: tokens(images), len(images)) * (architecture.blocks or 3) / 3
