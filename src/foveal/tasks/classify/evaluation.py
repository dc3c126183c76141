"""The images that `eval` scores a classifier on."""

import functools
from pathlib import Path
from typing import Any

from foveal.data.cache import ArrayCache
from foveal.data.findings import Findings
from foveal.errors import UsageError
from foveal.tasks.classify.check import Inspection, decoded_side
from foveal.tasks.classify.data import Images
from foveal.tasks.classify.listing import file_digest, list_samples, with_validation
from foveal.tasks.classify.task import ClassifyTask
from foveal.tasks.saved import Model


def labelled_split(
    model: Model[Any], data: Path, split: str | None, limit: int | None
) -> tuple[ClassifyTask, Images, Findings]:
    """A split of `data` with its labels numbered as the model's classes are, or a sample of about `limit` from it."""
    architecture: Any = model.module.architecture
    findings = Findings()
    samples = list_samples(data, findings)
    digests = {sample.name: functools.partial(file_digest, sample.path) for sample in samples}
    split = split or model._default_split({sample.split for sample in samples}, digests, findings)
    if split in ("train", "val"):
        samples = with_validation(samples, findings)
    cache, size = ArrayCache[Any](2048), architecture.size
    inspection = Inspection([s for s in samples if split in (s.split, "all")], decoded_side(size), cache)
    inspection.run(limit)
    if not (sound := list(inspection.sound(findings))):
        raise UsageError(f"{data} has no readable images in the {split} split. Put some there.")
    task = ClassifyTask(data)
    task.names = list(model.classes)
    images = task.images(sound, size, cache)
    model._note_unknown(task.names[len(model.classes) :], min(images.labels) >= len(model.classes), data, findings)
    return task, images, findings
