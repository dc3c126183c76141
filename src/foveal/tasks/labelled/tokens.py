"""A frozen backbone sees a few fixed views of each sample once, and training goes on from its tokens."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.data import Dataset

from foveal.engine.context import Context
from foveal.tasks.image_config import ImageConfig

FEATURES_SHARE = 0.4
"""Of a budget in minutes, what the tokens are planned to take."""
_MOST_VIEWS = 8
_LEAST_IMAGE_SHARE = 0.125


def views_to_cache(affordable: int, bytes_a_view: int, config: ImageConfig) -> int:
    """0 if not even one view of all the data fits in the cache. The backbone then runs in every step."""
    return min(max(affordable, 1), _MOST_VIEWS, (config.cache_mb << 20) // bytes_a_view)


def megabytes_for_images(config: ImageConfig, token_bytes: int) -> int:
    """What the tokens leave of the cache. Images are slow to decode and small beside them, so they always get some."""
    return max(config.cache_mb - (token_bytes >> 20), int(_LEAST_IMAGE_SHARE * config.cache_mb))


def cached_tokens(
    context: Context, views: Dataset[Tensor], as_bytes: Callable[[Tensor], Tensor], batch_size: int
) -> list[Tensor]:
    """Those of the first views that the budget allows, which may run a third over the plan."""
    seconds = context.seconds_left()
    return context.precompute("features", views, as_bytes, batch_size, seconds and 1.3 * FEATURES_SHARE * seconds)
