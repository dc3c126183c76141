"""A frozen backbone sees a few fixed views of each sample once, and training goes on from its tokens."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.utils.data import Dataset

from foveal.engine.context import Context
from foveal.nn import dinov2
from foveal.nn.pyramid import TAPS
from foveal.recipe.config import LabelledConfig

FEATURES_SHARE = 0.4
"""Of a budget in minutes, what the tokens are planned to take."""
_MOST_VIEWS = 8
_LEAST_IMAGE_SHARE = 0.125


def token_bytes(backbone: str, side: int, taps: int = TAPS) -> int:
    """For one view of one sample. A timm backbone's tokens are taken to be as wide as the small DINOv2's."""
    return math.ceil(side / 16) ** 2 * taps * dinov2.WIDTHS.get(backbone, dinov2.WIDTHS[dinov2.SMALL])


def views_to_cache(affordable: int, bytes_a_view: int, config: LabelledConfig) -> int:
    """0 if not even one view of all the data fits in the cache. The backbone then runs in every step."""
    return min(max(affordable, 1), _MOST_VIEWS, (config.cache_mb << 20) // bytes_a_view)


def megabytes_for_images(config: LabelledConfig, bytes_a_view: int) -> int:
    """What the tokens leave of the cache. Images are slow to decode and small beside them, so they always get some."""
    tokens = (config.views or 0) * bytes_a_view
    return max(config.cache_mb - (tokens >> 20), int(_LEAST_IMAGE_SHARE * config.cache_mb))


def cached_tokens(
    context: Context, views: Dataset[Tensor], as_bytes: Callable[[Tensor], Tensor], batch_size: int
) -> list[Tensor]:
    """Those of the first views that the budget allows, which may run a third over the plan."""
    seconds = context.seconds_left()
    return context.precompute("features", views, as_bytes, batch_size, seconds and 1.3 * FEATURES_SHARE * seconds)
