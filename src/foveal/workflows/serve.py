"""Getting a model ready to serve: warming it up, and sharing the cores out between its network and the workers."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foveal.base.errors import UsageError, some
from foveal.base.pictures import picture_of, shown
from foveal.base.process import THREADS_VARIABLE, given_threads, usable_cores, variable_set
from foveal.predict.crops import Frame
from foveal.predict.network import GREY, Network
from foveal.predict.outline import OutlinePredictor
from foveal.predict.predictor import ImagePredictor, Predictor
from foveal.serve import server
from foveal.serve.answers import ANSWERS
from foveal.serve.config import ServeConfig

Reload = Callable[[], Network]
_QUICK_SECONDS = 0.05
"""A quicker model gains little from more threads, and even on one its answer comes without a noticeable wait."""
_MOST_WORKERS = 8
"""HTTP alone holds the GIL for about a tenth of a quick model's time, so further workers would only wait for it."""


def serve(predictor: Predictor[Any, Any], config: ServeConfig, reload: Reload | None) -> None:
    """`reload` opens the predictor's exported file anew. A run has none."""
    if (task := predictor.description.task) not in ANSWERS:
        raise UsageError(f"A model for {task} cannot be served, only one for {some(ANSWERS)}. Use foveal predict.")
    seconds = _seconds_for_an_image(predictor)
    cores = given_threads() or usable_cores()
    is_quick = seconds < _QUICK_SECONDS or _seconds_for_an_image(predictor) < _QUICK_SECONDS  # the first call is slow
    workers = config.workers or (min(cores, _MOST_WORKERS) if is_quick else 1)
    if workers == 1:
        server.serve(predictor, workers, config)
    else:
        with _on_one_thread(predictor.network, reload) as network:
            server.serve(dataclasses.replace(predictor, network=network), workers, config)


def _seconds_for_an_image(predictor: Predictor[Any, Any]) -> float:
    """Predict for a grey image of the trained size. That also refuses an option that the model lacks."""
    side = predictor.architecture.size
    picture = picture_of(np.full((side, side, predictor.architecture.channels), GREY, np.uint8))
    start = time.perf_counter()
    if isinstance(predictor, OutlinePredictor):
        predictor(shown(picture), [Frame.given((0, 0, side, side), picture.size)])
    elif isinstance(predictor, ImagePredictor):
        (predictor.with_options(scale=0) if "scale" in predictor.options.declared() else predictor)([picture])
    return time.perf_counter() - start


@contextlib.contextmanager
def _on_one_thread(network: Network, reload: Reload | None) -> Iterator[Network]:
    """The network, so that it runs on its caller's thread alone."""
    if reload:  # an exported file takes its threads as it is opened
        with variable_set(THREADS_VARIABLE, "1"):
            network = reload()
        yield network
        return
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield network
    finally:
        torch.set_num_threads(before)
