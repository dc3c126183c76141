"""A model's time from an image file to its result, on this machine."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

from foveal.base.images import ImageSource
from foveal.predict.predictor import ImagePredictor

_WARM_UP_SHARE = 0.1
"""The first calls set up kernels and grow the heap. They get this share of the time, and are not counted."""


def milliseconds(predictor: ImagePredictor[Any, Any], images: Sequence[ImageSource], seconds: float = 2.0) -> float:
    """The median time from one image file to its result: decoding, resizing, the network and all that follows it.

    It takes about `seconds`, but times every image at least once and all equally often, so that a slow model and a fast
    one are measured on the same work.
    """
    start = time.perf_counter()
    _seconds_for(predictor, images[0])
    while time.perf_counter() - start < _WARM_UP_SHARE * seconds:
        _seconds_for(predictor, images[0])

    times: list[float] = []
    while not times or time.perf_counter() - start < seconds:
        times += [_seconds_for(predictor, image) for image in images]
    return 1000 * statistics.median(times)


def _seconds_for(predictor: ImagePredictor[Any, Any], image: ImageSource) -> float:
    start = time.perf_counter()
    predictor.results([image])
    return time.perf_counter() - start
