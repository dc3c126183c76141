"""A teacher's predictions as labels for images that have none. Where it is in doubt, nothing is learnt."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from foveal.base.pictures import Picture
from foveal.base.text import as_typed
from foveal.labels import masks
from foveal.labels.labels import VISIBLE, VOID, Labels, Objects, Region
from foveal.labels.masks import Size
from foveal.predict.network import scaled_size
from foveal.predict.options import ObjectOptions
from foveal.predict.scale import Resizer

_DOUBTFUL_SHARE = 0.5
"""A prediction from this share of the teacher's threshold up to the threshold is neither an object nor background."""
_SURE_PIXEL = 0.6
"""A pixel whose likeliest class has a lower probability is void."""


@dataclass(frozen=True)
class PseudoLabels:
    """One image's labels, packed as NumPy's zip so that a run's cache can hold them. It is an image's `labels_for`."""

    content: bytes

    @property
    def size(self) -> Size:
        return tuple(self._arrays["size"].tolist())

    @property
    def working(self) -> Size:
        """The size at which the image shows things as the student's training images do."""
        return tuple(self._arrays["working"].tolist())

    @property
    def _arrays(self) -> Any:
        return np.load(io.BytesIO(self.content))

    def __call__(self, size: Size) -> Labels:
        arrays = self._arrays
        regions = [Region.of_rle({"size": [size[1], size[0]], "counts": each}) for each in arrays["masks"].tolist()]
        columns = {name: arrays.get(name) for name in ("class_id", "xyxy", "corners", "keypoints", "crowd")}
        objects = Objects(**columns, regions=regions or None)
        return Labels(size, objects=objects, pixels=arrays.get("pixels"))


@dataclass(frozen=True)
class Labeller:
    teacher: Any
    """A predictor of pixels or of objects."""
    classes: Sequence[str]
    """The classes of the student's data. The teacher's others are void."""
    resizer: Resizer
    """The student's."""

    def __call__(self, image: Picture) -> bytes:
        """The content of the image's `PseudoLabels`."""
        names = map(as_typed, self.teacher.description.classes)
        numbers = np.array([self.classes.index(name) if name in self.classes else VOID for name in names], np.int16)
        threshold = getattr(self.teacher.options, "min_score", 0.0)
        teacher = self.teacher.with_options(min_score=_DOUBTFUL_SHARE * threshold) if threshold else self.teacher
        (labels,) = teacher([image])
        objects = labels.objects
        is_sure = np.zeros(0, bool) if objects.score is None else objects.score >= threshold
        class_id = np.where(is_sure, numbers[objects.class_id], VOID)
        rles = [each.rle for each in objects.regions or ()]
        arrays: dict[str, Any] = {
            "size": image.size,
            "working": scaled_size(image.size, self.resizer.factor(image)),
            "class_id": class_id.clip(min=0),
            "xyxy": objects.xyxy,
            "crowd": class_id == VOID,
            "masks": np.array([each["counts"] for each in rles], str),
        }
        if objects.corners is not None:
            arrays["corners"] = objects.corners
        if objects.keypoints is not None:  # a point that the teacher only guesses is not labelled
            arrays["keypoints"] = objects.keypoints * (objects.keypoints[..., 2:] == VISIBLE)
        if labels.logits is not None:
            if isinstance(teacher.options, ObjectOptions):  # such a pixel has its object's class, or is in doubt
                numbers[[at for at, _ in teacher.description.category_ids]] = VOID
            arrays["pixels"] = _sure_pixels(labels, labels.logits, numbers)
            for rle, own in zip(rles, class_id, strict=True):
                arrays["pixels"][masks.decode(rle)] = own
        np.savez_compressed(file := io.BytesIO(), **arrays)
        return file.getvalue()


def _sure_pixels(labels: Labels, logits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    likeliest = cv2.resize(1 / np.exp(logits - logits.max(0), dtype=np.float32).sum(0), labels.size)
    return np.where(likeliest < _SURE_PIXEL, np.int16(VOID), numbers[labels.class_map])
