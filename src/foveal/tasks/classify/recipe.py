"""What `classify` tells the planner."""

from dataclasses import replace
from typing import Any

from foveal.engine.hardware import Hardware
from foveal.nn.backbones import Backbone, Rung
from foveal.recipe.plan import POOLED, Plan, Recipe, Validation
from foveal.tasks.classify.config import ClassifyConfig
from foveal.tasks.classify.probe import VALIDATION_SHARE, frozen_batch_size

# Half of validation's share goes to the head, and half to what is tuned.
_VALIDATION = Validation(untimed=2000, share=VALIDATION_SHARE / 2, least=50)
_TIMED_BLOCKS = 4
_SCRATCH_LR = 2e-3
_HEAD_LR = 1e-3
_FITTED_HEAD_LR = 1e-5
"""A head that was fitted in closed form is near its best already."""
_SGD_OVER_ADAM = 20
_STRONG_AUGMENTATION = {"crop": 0.4, "randaugment": 7, "erase": 0.25, "mixup": 0.2, "cutmix": 1.0}
_NO_AUGMENTATION = {"crop": 1.0, "randaugment": 0, "erase": 0.0, "mixup": 0.0, "cutmix": 0.0}
_LIGHT_AUGMENTATION = _NO_AUGMENTATION | {"crop": 0.7}
_STUDENT_AUGMENTATION = _NO_AUGMENTATION | {"crop": 0.4, "erase": 0.25, "mixup": 0.2}
_STUDENT_EPOCHS = 16
"""A student gets the largest size that leaves it this many epochs, down to half of the best."""


def recipe(
    config: ClassifyConfig, backbone: Backbone, hardware: Hardware, images: int, side: int, has_head: bool
) -> Recipe:
    """The training `images` have a typical mean `side`. With `has_head`, --init brings a head for their classes."""
    ladder = backbone.ladder(config.size, backbone.largest_size(hardware.is_large), side, config.pretrained)
    ladder = [Rung(size, config.blocks or blocks) for size, blocks in ladder]
    middle = ladder[len(ladder) // 2]
    lr_factor = _SGD_OVER_ADAM if config.uses_sgd else 1

    def own_settings(config: ClassifyConfig, plan: Plan) -> dict[str, Any]:
        # Tuning goes on from an earlier run's head. On frozen features, the closed form is at least as good.
        config = config.filled(fit_head=config.starts_trained and not (has_head and config.tune_layers))
        if not config.tune_layers:
            head_lr = _FITTED_HEAD_LR if config.fit_head else _HEAD_LR
            return {"fit_head": config.fit_head, "lr": lr_factor * head_lr, **_NO_AUGMENTATION}
        # Strong augmentation pays only over many epochs; before that it just slows the fit.
        is_long = plan.epochs >= (30 if config.starts_trained else 100)
        strong = _STRONG_AUGMENTATION | ({"randaugment": 0} if backbone.passes > 1 else {})  # which takes only RGB
        return {"fit_head": config.fit_head, **(strong if is_long else _LIGHT_AUGMENTATION)}

    return Recipe(
        backbone=backbone,
        taps=POOLED,
        ladder=ladder,
        timed=Rung(middle.size, min(_TIMED_BLOCKS, middle.blocks or _TIMED_BLOCKS)),
        timed_batch=min(16, frozen_batch_size(middle.size, hardware)),
        epochs=10 if config.starts_trained else 60,
        least_epochs=4,  # with fewer, only the last layers or the head are tuned
        features_share=0.72,  # frozen features repay time better than tuning does, until the size stops growing
        most_untimed_pixels=2000 * 224**2,  # some minutes on a CPU
        fits_head=config.fit_head is not False and config.starts_trained,
        may_freeze=not (config.teacher or config.asks_for_augmentation),
        validation=_VALIDATION,
        # A small data set gets small batches, so that an epoch still has several steps.
        batch_size=64 if images >= 2000 and not hardware.is_light else 32 if images >= 256 else 16,
        lr=lr_factor * (backbone.rates.lr if config.starts_trained else _SCRATCH_LR),
        l2_penalty=1e-4,
        layer_decay=backbone.rates.decay if config.starts_trained else 1.0,
        own_settings=own_settings,
    )


def for_student(recipe: Recipe) -> Recipe:
    """A small network's frozen features are too weak to be worth a pass, and it learns long, so it needs variety."""
    ladder = [rung for rung in recipe.ladder if 2 * rung.size >= recipe.ladder[0].size]
    recipe = replace(recipe, ladder=ladder, fits_head=False, least_epochs=_STUDENT_EPOCHS, epochs=2 * _STUDENT_EPOCHS)
    return recipe.with_settings(fit_head=False, freeze="stem", **_STUDENT_AUGMENTATION)
