"""What the loop runs in background processes: embedding, a round of training, and predicting suggestions."""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from foveal.annotate.background import Message, Orders
from foveal.annotate.given_run import skeletons_of
from foveal.annotate.importing import suggest_labels
from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError
from foveal.base.files import replacing
from foveal.base.images import opened, upright_size
from foveal.base.process import Clock
from foveal.datasets.store import Store
from foveal.engine.folder import RunFolder
from foveal.labels.labels import Labels
from foveal.predict.dense import ObjectPredictor
from foveal.predict.predictor import ImagePredictor
from foveal.tasks import TASKS
from foveal.workflows import embeddings
from foveal.workflows.config import EmbeddingSettings
from foveal.workflows.model import predictor_of_run
from foveal.workflows.selection import WEAK_SCORE, doubt_of
from foveal.workflows.train import fit

Send = Callable[[Message], None]

_HIGHEST_THRESHOLD = 0.5
"""A threshold that was chosen on a few val objects may be far higher, and would hide good suggestions."""
_SECONDS_TO_SAVE = 120
"""A run stops only between steps, so one that is validating at the lowest priority may take this long."""


def embed(
    orders: Orders,
    send: Send,
    listing: str,
    stages: list[int],
    cache: str,
    out: str,
    settings: Message,
    contrast: Message,
) -> None:
    """Embed the paths in the file `listing`, and write what is known to `out` after each of the `stages`.

    Orders say whether it is `paused`. That holds only once there are embeddings to work with.
    """
    paths = [Path(path) for path in json.loads(Path(listing).read_bytes())]
    reading = EmbeddingSettings(**settings), pydantic.TypeAdapter(Contrast).validate_python(contrast)
    seen = written = 0
    is_paused = False

    def advance(count: int) -> None:
        nonlocal seen, is_paused
        seen += count
        if seen > written:
            send({"seen": seen})
        while written and (is_paused or not orders.empty()):
            is_paused = bool((order := orders.get()) and order["paused"])

    for most in stages:
        seen = 0
        found = embeddings.embed(paths, Path(cache), *reading, advance, most)
        with replacing(Path(out)) as file:
            np.savez(file, **vars(found))
        send({"written": (written := most)})


def train(_: Orders, send: Send, task: str, data: str, settings: Message) -> None:
    """Do what `foveal train` does. Called again after a kill, it resumes."""
    spec = TASKS[task]
    send({"begun": True})
    _wait_until_free(RunFolder(Path(settings["out"])))
    fit(spec, Path(data), spec.config.from_values(settings), Clock())
    send({"finished": True})


def _wait_until_free(run: RunFolder) -> None:
    """The process of a killed server may still be saving the run. If the folder stays closed, `fit` says why."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while run.config.exists() and time.monotonic() < deadline:
        with contextlib.suppress(UsageError), run.locked():
            return
        time.sleep(0.2)


def suggest(orders: Orders, send: Send, store: str, device: str) -> None:
    """For each order, store what its `run` predicts for its `names`, and answer with the `doubts` of those."""
    load = functools.lru_cache(maxsize=1)(predictor_of_run)
    with contextlib.closing(Store(Path(store))) as labels:
        while order := orders.get():
            predictor = load(Path(order["run"]), device)
            send({"doubts": {name: _suggest(predictor, labels, name) for name in order["names"]}})


def _suggest(predictor: ImagePredictor[Any, Any], store: Store, name: str) -> float | None:
    """Returns the model's doubt, or None if the image cannot be read. The page says why when it is opened."""
    path = store.images / name
    try:
        with opened(path) as stored:
            size = upright_size(stored)
        image = predictor.read(path)
    except UsageError:
        return None
    if isinstance(predictor, ObjectPredictor):
        threshold = min(predictor.options.min_score, _HIGHEST_THRESHOLD)
        (found,) = predictor.with_options(min_score=min(threshold, WEAK_SCORE))([image])
        suggested = Labels(size, objects=found.objects.scoring_at_least(threshold))
    else:
        (found,) = predictor([image])
        suggested = replace(found, size=size)  # a classifier has seen the image as a small square
    if store.task == predictor.description.task:
        suggest_labels(store, name, suggested, predictor.description.classes, skeletons_of(predictor.description))
    return round(doubt_of(found), 4)
