"""The predictor of `keypoints`: a detector's objects, each with the points of its class."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from foveal.base.pictures import Resizable
from foveal.labels.labels import HIDDEN, VISIBLE, Labels, Objects, Skeleton
from foveal.labels.masks import Size
from foveal.predict.boxes import BOX_OUTPUTS, find_boxes, plain_boxes
from foveal.predict.dense import DetectPredictor
from foveal.predict.network import BoxArchitecture, Signature
from foveal.predict.results import Poses
from foveal.predict.writers import ObjectWriter

VISIBLE_SCORE = 0.5
"""A keypoint that scores less is given as hidden."""


@dataclass(frozen=True)
class KeypointArchitecture(BoxArchitecture):
    skeletons: tuple[Skeleton, ...] = field(kw_only=True)
    """One for each class."""
    rotate: float = field(kw_only=True)
    """By how many degrees, either way, objects were turned in training."""


class KeypointPredictor(DetectPredictor):
    architecture_type = KeypointArchitecture  # type: ignore[assignment]

    def signature(self) -> Signature:
        return replace(super().signature(), outputs=(*BOX_OUTPUTS, "keypoints"))

    @property
    def skeletons(self) -> dict[int, Skeleton]:
        assert isinstance(self.architecture, KeypointArchitecture)
        return dict(enumerate(self.architecture.skeletons))

    def labels_at(self, image: Resizable, working: Size) -> Labels:
        objects = find_boxes(self.network, image, working, with_keypoints).scoring_at_least(self.options.min_score)
        assert objects.keypoints is not None and objects.keypoint_score is not None
        counts = np.array([len(each.names) for each in self.skeletons.values()])
        has_point = np.arange(counts.max()) < counts[objects.class_id, None]
        visibility = np.where(objects.keypoint_score >= VISIBLE_SCORE, VISIBLE, HIDDEN)
        keypoints = np.dstack([objects.keypoints[..., :2], visibility]) * has_point[..., None]
        own = replace(objects, keypoints=keypoints, keypoint_score=objects.keypoint_score * has_point)
        return Labels(image.size, objects=own)

    def result(self, labels: Labels) -> Poses:  # type: ignore[override]
        return Poses.of_labels(labels, self.description.classes, dict(self.description.category_ids), self.skeletons)

    def writer(self) -> ObjectWriter:
        return replace(super().writer(), skeletons=self.skeletons)


def with_keypoints(outputs: Sequence[np.ndarray]) -> Objects:
    """`plain_boxes`, each with its keypoints and their scores."""
    return replace(plain_boxes(outputs), keypoints=outputs[-1].astype(float), keypoint_score=outputs[-1][..., 2])
