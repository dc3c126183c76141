"""The predictor of an image's class, or of its several."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from foveal.base.images import ImageSource, read_image
from foveal.base.pictures import Picture
from foveal.base.settings import Settings
from foveal.datasets.dataset import decoded_side
from foveal.labels.labels import THRESHOLD_DIGITS, Labels
from foveal.labels.masks import Size
from foveal.predict.network import ClassifierArchitecture, Signature
from foveal.predict.predictor import ImagePredictor
from foveal.predict.results import Classification
from foveal.predict.writers import ClassWriter, label_of, ranked_classes


class ClassifyPredictor(ImagePredictor[ClassifierArchitecture, Settings]):
    architecture_type = ClassifierArchitecture
    overlay_side = 512

    def read(self, source: ImageSource) -> Picture:
        size = self.architecture.size
        return squashed(read_image(source, decoded_side(size), self.description.contrast), size)

    def __call__(self, images: Sequence[Picture], warn: Callable[[str], None] | None = None) -> list[Labels]:
        outputs = self.network(np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2))
        return self.labels_from(outputs, images[0].size)

    def labels_from(self, outputs: Sequence[np.ndarray], size: Size) -> list[Labels]:
        """The labels of each image of a batch, from the network's outputs."""
        named = dict(zip(self.architecture.outputs, outputs, strict=True))
        logits = named["logits"].astype(float)
        familiarities = named.get("familiarity", np.ones(len(logits))).tolist()
        thresholds = named["thresholds"][0].astype(float).round(THRESHOLD_DIGITS) if "thresholds" in named else None
        rows = zip(softmax(logits) if thresholds is None else _sigmoid(logits), familiarities, strict=True)
        return [Labels(size, classes=row, thresholds=thresholds, familiarity=own) for row, own in rows]

    def result(self, labels: Labels) -> Classification:
        classes = self.description.classes
        probabilities = dict(ranked_classes(labels, classes))
        marks = labels.is_unfamiliar, self.architecture.multi_label
        return Classification(label_of(labels, classes), labels.confidence, probabilities, *marks)

    def writer(self) -> ClassWriter:
        return ClassWriter(self.description.classes, bool(self.architecture.familiarity))

    def signature(self) -> Signature:
        size = self.architecture.size
        steps = {"short_side": decoded_side(size), "squash_to": size, "resample": "bicubic"}
        return Signature({"image": (self.architecture.channels, size, size)}, self.architecture.outputs, steps)


def squashed(image: Picture, size: int) -> Picture:
    """The image as a square. A crop could cut off what tells its class."""
    return image.resize((size, size), Image.Resampling.BICUBIC)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    """The probabilities [B, classes], in double precision."""
    odds = np.exp(np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=float))
    return odds / odds.sum(axis=1, keepdims=True)
