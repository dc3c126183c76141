"""`keypoints` as the engine sees it: the detector and the head that marks points learn together, on the same crops."""

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from foveal.base.errors import UsageError, some
from foveal.datasets.check import CheckedSet
from foveal.engine.task import Losses
from foveal.labels.labels import Objects, Skeleton
from foveal.labels.masks import Size
from foveal.labels.skeletons import alignment, forced_mirror_order, mirror_order, one_sided, places_among, point_names
from foveal.predict.keypoints import KeypointArchitecture
from foveal.recipe.boxes.data import BoxCrop, BoxCrops
from foveal.recipe.boxes.recipe import recipe
from foveal.recipe.boxes.task import BoxTask
from foveal.recipe.dense.data import Tiles
from foveal.recipe.plan import Recipe
from foveal.tasks.keypoints.config import KeypointsConfig
from foveal.tasks.keypoints.loss import keypoint_losses
from foveal.tasks.keypoints.network import KeypointNetwork

_ZOOM = 1.5
"""Parts are smaller than their object, so it is to be this many times as large as `detect` would see it."""
_LEAST_ALIGNMENT = 0.5
_UPRIGHT_DEGREES = 30.0
"""Objects that lie alike, as people and grazing animals do, are turned no further. Others are turned every way."""


@dataclass(kw_only=True)
class KeypointCrops(BoxCrops):
    mirror_orders: np.ndarray
    """[classes, K] of the keypoint that each becomes in a mirror."""

    def points_of(self, objects: Objects, size: Size, is_mirrored: bool) -> np.ndarray:
        """The keypoints. Those outside the crop are not labelled."""
        if objects.keypoints is None:
            return np.zeros((len(objects), self.mirror_orders.shape[1], 3))
        points = objects.keypoints[:, : self.mirror_orders.shape[1]]
        if is_mirrored:
            points = np.take_along_axis(points, self.mirror_orders[objects.class_id, :, None], axis=1)
        return np.where(((points[..., :2] >= 0) & (points[..., :2] <= size)).all(2, keepdims=True), points, 0)


class KeypointsTask(BoxTask):
    config: KeypointsConfig

    @functools.cached_property
    def skeletons(self) -> dict[str, Skeleton]:
        """The skeleton of each of the model's classes. A class that has only boxes has an empty one."""
        data = self.checked.data
        return {data.classes[at]: data.skeletons.get(at, Skeleton(())) for at in sorted(data.category_ids)}

    def check(self) -> CheckedSet:
        self.checked = super().check()
        if self.config.teacher and not self.context.resuming:
            taught = dict(zip(self.teacher.classes, self.teacher.description.architecture.skeletons, strict=True))
            if others := [name for name, own in self.skeletons.items() if own.names != taught[name].names]:
                problem = f"--teacher {self.config.teacher} knows other keypoints of {some(others)}."
                raise UsageError(f"{problem} Train it on this data first.")
        return self.checked

    def recipe(self) -> Recipe:
        scales = dataclasses.replace(self.scales, object_side=(self.scales.object_side or 0) / _ZOOM)
        facts = self._box_facts._replace(small_side=self._box_facts.small_side / _ZOOM)
        return recipe(self.config, self.backbone, self.context.hardware, scales, facts)

    def architecture_at(self, size: int) -> KeypointArchitecture:
        shared, skeletons = vars(super().architecture_at(size)), tuple(self.skeletons.values())
        return KeypointArchitecture(**shared, skeletons=skeletons, rotate=self.config.rotate or 0)

    def set_up(self) -> None:
        if not self._labelled:
            raise UsageError(f"The training images of {self.data} have no labelled keypoint. Run foveal check on it.")
        alike = np.average([*map(alignment, self._labelled.values())], weights=[*map(len, self._labelled.values())])
        self.config = self.config.filled(rotate=180.0 if alike < _LEAST_ALIGNMENT else _UPRIGHT_DEGREES)
        super().set_up()

    @functools.cached_property
    def _labelled(self) -> dict[str, np.ndarray]:
        """The keypoints [N, K, 3] of the training objects that have any, for each class that has such objects."""
        by_class = defaultdict(list)
        for image in self.checked.splits["train"]:
            for each in image.labels_for(self.checked.usable[image].size).objects.without_crowds():
                if each.keypoints is not None and each.keypoints[:, 2].any():
                    by_class[self.checked.data.classes[each.class_id]].append(each.keypoints)
        return {name: np.array(own) for name, own in by_class.items()}

    def may_mirror(self) -> bool:
        for name, keypoints in self._labelled.items():
            skeleton = self.skeletons[name]
            if (order := mirror_order(skeleton)) is None:
                reason = f"the keypoints of {name!r} do not pair up as left and right"
            elif skeleton.mirrored is None and (aside := one_sided(order, keypoints)):
                reason = f"{skeleton.names[aside[0]]!r} lies to one side and has no opposite"
            else:
                continue
            self.context.note(f"Not mirroring the images, as {reason}. Name pairs like left_eye and right_eye.")
            return False
        return super().may_mirror()

    def plan_in_words(self) -> str:
        orders = {each.names: forced_mirror_order(each) for each in self.skeletons.values()}
        pairs = [f"{own[at]}/{own[to]}" for own, order in orders.items() for at, to in enumerate(order) if at < to]
        mirrored = f", and mirrored with {some(pairs, 3) or 'no points'} swapped" if self.config.flip else ""
        return f"{super().plan_in_words()}; objects are turned by up to {self.config.rotate:g}°{mirrored}"

    def crops_of(self, tiles: Tiles) -> KeypointCrops:
        crops, count = super().crops_of(tiles), max(len(each.names) for each in self.skeletons.values())
        known = map(forced_mirror_order, self.skeletons.values())
        orders = np.array([[*order, *range(len(order), count)] for order in known])
        shared = {each.name: getattr(crops, each.name) for each in dataclasses.fields(crops)}
        return KeypointCrops(**shared, mirror_orders=orders)

    def class_layers(self, model: KeypointNetwork) -> list[nn.Module]:  # type: ignore[override]
        return [*super().class_layers(model), model.marker.classes]

    def initial_weights(self, model: KeypointNetwork, stored: dict[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        """Keypoints are matched by name, as classes are. A new one keeps the rows that it has."""
        weights = super().initial_weights(model, stored)
        if not self.start.earlier:
            return weights
        earlier, names = point_names(self.start.earlier.architecture.skeletons), point_names(self.skeletons.values())
        places = places_among(names, earlier)
        if new := [name for name, place in zip(names, places, strict=True) if place < 0]:
            self.context.note(f"Keypoints that {self.config.init} has not learnt: {some(new, 100)}.")
        for key, parameter in model.marker.points.named_parameters("marker.points"):
            if key in stored and stored[key].shape[1:] == parameter.shape[1:]:
                learnt, own = stored[key].chunk(len(earlier)), parameter.detach().chunk(len(names))
                weights[key] = torch.cat([own[at] if place < 0 else learnt[place] for at, place in enumerate(places)])
        return weights

    def loss(self, model: KeypointNetwork, batch: BoxCrop) -> Losses:  # type: ignore[override]
        features = model.features(batch.image, batch.tokens)
        points = keypoint_losses(model.marker, batch, features.coarse, self.config.rotate or 0)
        return self.box_losses(model, batch, features) | points
