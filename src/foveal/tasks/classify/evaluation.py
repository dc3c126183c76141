"""The images that `eval` scores a classifier on."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from foveal.base.cache import ArrayCache
from foveal.base.errors import UsageError
from foveal.datasets.findings import Findings
from foveal.datasets.formats.class_folders import file_digest, list_samples
from foveal.datasets.history import Listed
from foveal.tasks.classify.check import Inspection, decoded_side
from foveal.tasks.classify.data import Images
from foveal.tasks.classify.task import ClassifyTask
from foveal.tasks.saved import Model


def labelled_split(
    model: Model[Any], data: Path, split: str | None, limit: int | None
) -> tuple[ClassifyTask, Images, Findings]:
    """A split of `data` with its labels numbered as the model's classes are, or a sample of about `limit` from it."""
    architecture: Any = model.module.architecture
    findings = Findings()
    samples = list_samples(data, findings)
    listed = [Listed(sample.name, sample.split, functools.partial(file_digest, sample.path)) for sample in samples]
    history = model._history(findings)
    choice = model._choice(listed, split, history, findings, [sample.label for sample in samples])
    samples = [dataclasses.replace(samples[at], split=each) for at, each in choice.splits.items()]
    cache, size = ArrayCache[Any](2048), architecture.size
    inspection = Inspection(samples, decoded_side(size), cache)
    inspection.run(choice.to_read(limit))
    if not (sound := [s for s in inspection.sound(choice.division, history, findings) if s.split == choice.split]):
        raise UsageError(f"{data} has no readable images in the {split or choice.split} split. Put some there.")
    task = ClassifyTask(data)
    task.names = list(model.classes)
    images = task.images(sound, size, cache)
    model._note_unknown(task.names[len(model.classes) :], min(images.labels) >= len(model.classes), data, findings)
    return task, images, findings
