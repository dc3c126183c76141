"""A trained model that is measured on masks or polygons."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.data.formats import read_labelled
from foveal.data.images import ImageSource, read_image
from foveal.data.label_check import CheckedSet, check_labelled
from foveal.data.labels import LabelledImage, LabelOptions
from foveal.tasks.saved import Model, Result


class LabelledModel(Model[Result]):
    """It reads them as its run did."""

    @property
    def _label_options(self) -> LabelOptions:
        labels = self._description.get("labels", {})
        return LabelOptions(tuple(labels.get("mask_values", ())) or None, labels.get("ignore"))

    def _read(self, source: ImageSource) -> Image.Image:
        return read_image(source)

    def _checked(self, data: Path, split: str | None, **needs: Any) -> tuple[CheckedSet, list[LabelledImage]]:
        labelled = read_labelled(data, self._label_options)
        digests = {image.name: functools.partial(_digest, image) for image in labelled.images}
        named = {image.split for image in labelled.images}
        split = split or self._default_split(named, digests, labelled.findings)
        if split == "all" or (split == "val" and named == {"val"} and not self._was_trained_on(digests)):
            split, labelled.images = "test", [dataclasses.replace(image, split="test") for image in labelled.images]
        checked = check_labelled(labelled, splits=(split,), **needs)
        return checked, checked.splits[split]


def _digest(image: LabelledImage) -> str:
    return hashlib.sha256(image.read_bytes()).hexdigest()[:16]
