"""A trained model that is measured on masks or polygons."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.base.errors import UsageError
from foveal.base.images import ImageSource, read_image
from foveal.datasets.check import CheckedSet, check_labelled
from foveal.datasets.dataset import LabelledImage, LabelOptions
from foveal.datasets.history import Listed
from foveal.datasets.reader import read_labelled
from foveal.tasks.saved import Model, Result


class LabelledModel(Model[Result]):
    """It reads them as its run did."""

    @property
    def _label_options(self) -> LabelOptions:
        labels = self._description.get("labels", {})
        return LabelOptions(tuple(labels.get("mask_values", ())) or None, labels.get("ignore"))

    def _read(self, source: ImageSource) -> Image.Image:
        return read_image(source)

    def _checked(
        self, data: Path, split: str | None, limit: int | None, **needs: Any
    ) -> tuple[CheckedSet, list[LabelledImage]]:
        labelled = read_labelled(data, self._label_options)
        listed = [Listed(image.name, image.split, functools.partial(_digest, image)) for image in labelled.images]
        history = self._history(labelled.findings)
        choice = self._choice(listed, split, history, labelled.findings)
        labelled.images = [dataclasses.replace(labelled.images[at], split=each) for at, each in choice.splits.items()]
        limit = choice.to_read(limit)
        checked = check_labelled(
            labelled, splits=(choice.split,), limit=limit, history=history, division=choice.division, **needs
        )
        return checked, checked.splits[choice.split]


def _digest(image: LabelledImage) -> str | None:
    """None for a file that cannot be read, which the check names."""
    try:
        return hashlib.sha256(image.read_bytes()).hexdigest()[:16]
    except UsageError:
        return None
