"""The predictor of an image's class."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from foveal.base.images import ImageSource, read_image
from foveal.base.pictures import Picture
from foveal.base.settings import Settings
from foveal.datasets.dataset import decoded_side
from foveal.labels.labels import Labels
from foveal.predict.network import Architecture, Signature
from foveal.predict.predictor import ImagePredictor
from foveal.predict.results import Classification
from foveal.predict.writers import ClassWriter, ranked_classes


class ClassifyPredictor(ImagePredictor[Architecture, Settings]):
    architecture_type = Architecture
    overlay_side = 512

    def read(self, source: ImageSource) -> Picture:
        size = self.architecture.size
        return squashed(read_image(source, decoded_side(size), self.description.contrast), size)

    def __call__(self, images: Sequence[Picture], warn: Callable[[str], None] | None = None) -> list[Labels]:
        (logits,) = self.network(np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2))
        return [Labels(image.size, classes=row) for image, row in zip(images, softmax(logits), strict=True)]

    def result(self, labels: Labels) -> Classification:
        ranked = ranked_classes(labels, self.description.classes)
        return Classification(*ranked[0], dict(ranked))

    def writer(self) -> ClassWriter:
        return ClassWriter(self.description.classes)

    def signature(self) -> Signature:
        size = self.architecture.size
        steps = {"short_side": decoded_side(size), "squash_to": size, "resample": "bicubic"}
        return Signature({"image": (self.architecture.channels, size, size)}, ("logits",), steps)


def squashed(image: Picture, size: int) -> Picture:
    """The image as a square. A crop could cut off what tells its class."""
    return image.resize((size, size), Image.Resampling.BICUBIC)


def softmax(logits: np.ndarray) -> np.ndarray:
    """The probabilities [B, classes], in double precision."""
    odds = np.exp(np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=float))
    return odds / odds.sum(axis=1, keepdims=True)
