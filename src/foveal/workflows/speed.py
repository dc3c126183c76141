"""What a model costs to use: its time from an image file to a result on this machine, and its size on the disk."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.engine.folder import RunFolder
from foveal.predict.predictor import ImagePredictor

_WARM_UP_SHARE = 0.1
"""The first calls set up kernels and grow the heap. They get this share of the time, and are not counted."""


def milliseconds(predictor: ImagePredictor[Any, Any], images: Sequence[Path], seconds: float = 2.0) -> float:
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


def megabytes(model: Path) -> float:
    """The size of a run's best weights or of an exported file, in millions of bytes."""
    return (RunFolder(model).best if model.is_dir() else model).stat().st_size / 1e6


def _seconds_for(predictor: ImagePredictor[Any, Any], image: Path) -> float:
    start = time.perf_counter()
    predictor.results([image])
    return time.perf_counter() - start
