"""The network that `outline` builds, and what it tells the planner."""

import dataclasses
from typing import Any

from foveal.base.errors import UsageError
from foveal.engine.hardware import Hardware
from foveal.nn import dinov2
from foveal.nn.backbones import Rung, backbone_named
from foveal.predict.network import GRID, OutlineArchitecture
from foveal.recipe.plan import Plan, Recipe, Validation
from foveal.recipe.task import default_backbone
from foveal.tasks.outline.config import RECURRENT, STAGES, TEMPERATURE, OutlineConfig
from foveal.tasks.outline.network import TAPS
from foveal.tasks.outline.recurrent import PRESETS

FROM_SCRATCH = OutlineArchitecture("resnet10t", 96)
PRETRAINED = OutlineArchitecture(dinov2.SMALL, 144, blocks=9)
"""It is as large as answers a box in under 50 ms on two cores."""
_SIZE_ON_A_LARGE_GPU = 224
_VALIDATION = Validation(untimed=400, share=0.03, least=16, most=1000, passes=2, overhead=0.01)
# Drawing a polygon vertex by vertex costs far more than the encoder does.
_RECURRENT_VALIDATION = dataclasses.replace(_VALIDATION, passes=0, overhead=0.13)


def architecture_of(
    config: OutlineConfig, earlier: OutlineArchitecture | None, hardware: Hardware
) -> OutlineArchitecture:
    """What the settings ask for. What they leave open is as in the run that `--init` names, if that is of its kind."""
    if config.model == RECURRENT or (not config.model and earlier and earlier.preset):
        name = config.preset or (earlier and earlier.preset) or ("small" if hardware.is_light else "published")
        preset = OutlineArchitecture(PRESETS[name].backbone, PRESETS[name].size, preset=name)
        base = earlier if earlier and earlier.preset == name else preset
    elif config.preset or config.encoder or config.stages != STAGES:
        raise UsageError("--preset, --encoder and --stages are for the recurrent model. Pass --model recurrent.")
    else:
        size = _SIZE_ON_A_LARGE_GPU if hardware.is_large else PRETRAINED.size
        pretrained = dataclasses.replace(PRETRAINED, backbone=default_backbone(config, hardware), size=size)
        base = earlier if earlier and not earlier.preset else pretrained if config.pretrained else FROM_SCRATCH
    backbone = backbone_named((config.encoder if base.preset else config.model) or base.backbone)
    blocks = config.blocks or (base.blocks if backbone.name == base.backbone else backbone.depth * 3 // 4 or None)
    size = config.size or base.size
    grid = GRID if base.preset else backbone.stride
    if config.size and (size % grid or size < 32):
        raise UsageError(f"--size {size} is not a multiple of {grid} from 32 up. Try {max(32, size // grid * grid)}.")
    return dataclasses.replace(base, backbone=backbone.name, size=size // grid * grid, blocks=blocks)


def recipe(config: OutlineConfig, architecture: OutlineArchitecture, hardware: Hardware) -> Recipe:
    """The ladder has one rung, since a person waits for each answer: the budget never changes the network."""
    backbone = backbone_named(architecture.backbone)
    is_recurrent = architecture.preset is not None
    if config.views and (config.tune_layers or is_recurrent):
        raise UsageError("--views caches the default model's frozen backbone. Pass --tune-layers 0, or drop it.")

    def own_settings(_: OutlineConfig, plan: Plan) -> dict[str, Any]:
        return {
            "model": RECURRENT if is_recurrent else backbone.name,
            "encoder": backbone.name if is_recurrent else None,
            "preset": architecture.preset,
            "vertex_temperature": TEMPERATURE if is_recurrent else None,
            "offset_temperature": TEMPERATURE if is_recurrent else None,
            "views": plan.views,
            "val_samples": plan.val_samples,
        }

    return Recipe(
        backbone=backbone,
        taps=TAPS,
        ladder=[Rung(architecture.size, architecture.blocks)],
        timed=Rung(architecture.size, 3),
        timed_batch=1 if is_recurrent else 8,
        epochs=25 if config.starts_trained else 60,
        views=0 if is_recurrent else 4,  # as it is, mirrored, and two quarter turns
        validation=_RECURRENT_VALIDATION if is_recurrent else _VALIDATION,
        batch_size=(8 if is_recurrent else 16) if hardware.is_light else 32,
        lr=0.02 if config.uses_sgd else 2e-3 if is_recurrent else 3e-3,
        l2_penalty=1e-5,  # as published for Polygon-RNN++
        layer_decay=backbone.rates.decay_below_decoder,
        own_settings=own_settings,
    )
