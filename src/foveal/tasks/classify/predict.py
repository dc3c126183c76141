"""A trained classifier."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.data.cache import ArrayCache
from foveal.data.findings import Findings
from foveal.data.images import ImageSource, read_image
from foveal.data.tables import write_table
from foveal.errors import UsageError, some
from foveal.files import write_bytes, write_json
from foveal.report.drawing import captioned
from foveal.report.panels import jpeg
from foveal.tasks.classify.check import Inspection, decoded_side
from foveal.tasks.classify.data import Images, as_input
from foveal.tasks.classify.listing import file_digest, list_samples, with_validation
from foveal.tasks.classify.model import Architecture, Classifier
from foveal.tasks.classify.task import ClassifyTask
from foveal.tasks.image_model import ImageModel


@dataclass(frozen=True)
class Classification:
    label: str
    confidence: float
    probabilities: dict[str, float]
    """For every class, likeliest first."""


class ClassifyModel(ImageModel[Classification]):
    module: Classifier
    _outputs = ("predictions.csv", "predictions.json")

    def _build(self, description: dict[str, Any]) -> Classifier:
        return Classifier(Architecture(**description["architecture"]), len(self.classes))

    def _read(self, source: ImageSource) -> Tensor:
        return as_input(read_image(source, decoded_side(self.module.size)), self.module.size)

    def _stream(self, images: Iterable[tuple[Any, Tensor]]) -> Iterator[tuple[Any, Classification]]:
        images = iter(images)
        while batch := list(itertools.islice(images, self._batch_size)):
            keys, pixels = zip(*batch, strict=True)
            logits = self.module(torch.stack(pixels).to(self._hardware.device))
            for key, row in zip(keys, logits.cpu().double().softmax(1).tolist(), strict=True):
                ranked = sorted(zip(self.classes, row, strict=True), key=lambda pair: -pair[1])
                yield key, Classification(*ranked[0], dict(ranked))

    def _labelled(self, data: Path, split: str | None) -> tuple[ClassifyTask, Images, Findings]:
        findings = Findings()
        samples = list_samples(data, findings)
        digests = {sample.name: functools.partial(file_digest, sample.path) for sample in samples}
        split = split or self._default_split({sample.split for sample in samples}, digests, findings)
        if split in ("train", "val"):
            samples = with_validation(samples, findings)
        cache = ArrayCache[Any](2048)
        inspection = Inspection(
            [s for s in samples if split in (s.split, "all")], decoded_side(self.module.size), cache
        )
        inspection.run()
        if not (sound := list(inspection.sound(findings))):
            raise UsageError(f"{data} has no readable images in the split {split}. Pass another --split.")
        task = ClassifyTask(data)
        task.names = list(self.classes)
        images = task.images(sound, self.module.size, cache)
        if unknown := task.names[len(self.classes) :]:
            if all(label >= len(self.classes) for label in images.labels):
                raise UsageError(
                    f"{data} has the classes {some(unknown)}, and the model knows only {some(self.classes)}."
                )
            findings.warnings.append(
                f"The model does not know these classes, so they count as wrong: {some(unknown, 20)}."
            )
        return task, images, findings

    def _write(
        self, results: Iterable[tuple[Path, Classification]], stems: dict[Path, str], out: Path, draw: bool
    ) -> None:
        entries: list[dict[str, Any]] = []
        for path, result in results:
            top = [{"label": name, "confidence": p} for name, p in itertools.islice(result.probabilities.items(), 5)]
            entries.append({"path": str(path), **top[0], "top5": top})
            if draw:
                picture = captioned(read_image(path, 512), f"{result.label} {result.confidence:.0%}")
                write_bytes(out / "overlays" / f"{stems[path]}.jpg", jpeg(picture))
        rows = [(entry["path"], entry["label"], f"{entry['confidence']:.6f}") for entry in entries]
        write_table(out / "predictions.csv", [("path", "label", "confidence"), *rows])
        write_json(out / "predictions.json", entries)
