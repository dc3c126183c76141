"""Checking an image task's data before training, as far as the budget allows."""

from typing import TYPE_CHECKING, TypeVar

from foveal.datasets import Need
from foveal.datasets.check import CheckedSet, TimeLimit, check_labelled
from foveal.datasets.dataset import ImageCache, LabelledSet, LabelOptions
from foveal.datasets.splits import History
from foveal.engine.config import TrainConfig
from foveal.recipe.config import CHECK_SHARE, ImageConfig, LabelledConfig

if TYPE_CHECKING:  # `foveal check` needs `label_options`, and no torch
    from foveal.engine.context import Context

C = TypeVar("C", bound=ImageConfig)


def label_options(config: TrainConfig) -> LabelOptions:
    if isinstance(config, LabelledConfig):
        return LabelOptions(config.mask_values, config.ignore)
    return LabelOptions()


def check_for_training(
    data: LabelledSet,
    need: Need,
    config: C,
    context: "Context",
    history: History,
    by_class: bool = True,
    cache: ImageCache | None = None,
) -> tuple[C, CheckedSet]:
    """Check train and val, or the sample that there is time for. The settings that are returned repeat that sample."""
    seconds = None if context.settled or config.max_images else context.seconds_left()
    checked = check_labelled(
        data,
        need,
        by_class=by_class,
        splits=("train", "val"),
        history=history,
        limit=config.max_images,
        time_limit=None if seconds is None else TimeLimit(CHECK_SHARE * seconds, context.agreed),
        cache=cache,
    )
    if seconds is not None and checked.read < checked.total:
        context.warn_of_short_budget(checked.read, checked.total, "image")
        config = config.filled(max_images=checked.read)
    context.accept(checked.findings)
    context.trained_on = [*history.trained, *checked.descriptors("train")]
    return config, checked
