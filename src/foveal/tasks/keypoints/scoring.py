"""How `keypoints` is scored, and what its report shows."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from PIL import Image

from foveal.base.errors import Findings, UsageError, some
from foveal.base.pictures import shown
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.engine.task import Counts
from foveal.labels import boxes
from foveal.labels.labels import Labels, Objects, Skeleton
from foveal.labels.skeletons import places_among, point_names
from foveal.metrics.keypoints import KeypointMetric
from foveal.predict.predictor import Description
from foveal.recipe.boxes.scoring import BoxScoring
from foveal.recipe.scoring import Request
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg, per_point_table

_MOST_SHOWN = 8
_CONTEXT = 1.3
"""A close-up shows this many times the longer side of its object."""


class KeypointScoring(BoxScoring):
    metric = "keypoint_ap"
    lower_is_better = frozenset({"loss", "median_error_px"})
    sigmas: tuple[float, ...] = ()

    def __init__(self, description: Description[Any], labelled: LabelledSet, images: list[LabelledImage]) -> None:
        super().__init__(description, labelled, images)
        given = {labelled.classes[at]: skeleton for at, skeleton in labelled.skeletons.items()}
        known: tuple[Skeleton, ...] = description.architecture.skeletons
        self.skeletons = [*known, *(given.get(name, Skeleton(())) for name in self.names[len(known) :])]
        self._columns = np.full((len(self.names), max(len(each.names) for each in self.skeletons)), -1)
        """For each class, the data's column of each of the model's keypoints, or -1."""
        for row, name, own in zip(self._columns, self.names, self.skeletons, strict=True):
            if name in given and own.names:
                row[: len(own.names)] = _matched(own, given[name], f"{name!r} in {labelled.root}")

    @property
    def measure(self) -> KeypointMetric:
        return KeypointMetric(self.names, self.min_score, skeletons=self.skeletons, sigmas=self.sigmas)

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        scoring, findings = super().requested(request)
        scoring.sigmas, names = request.flags.sigmas, point_names(request.description.architecture.skeletons)
        if len(scoring.sigmas) not in (0, 1, len(names)):
            raise UsageError(f"--sigmas takes one value, or {len(names)} in the order of {some(names, 20)}.")
        return scoring, findings

    def counts_of(self, indices: Iterable[int], truths: Iterable[Labels], predictions: Iterable[Labels]) -> Counts:
        return super().counts_of(indices, map(self._in_own_order, truths), predictions)

    def _in_own_order(self, truth: Labels) -> Labels:
        objects = truth.objects
        given = np.zeros((len(objects), 0, 3)) if objects.keypoints is None else objects.keypoints
        padded = np.pad(given, ((0, 0), (0, 1), (0, 0)))  # -1 indexes a keypoint that is not labelled
        keypoints = np.take_along_axis(padded, self._columns[objects.class_id, :, None], axis=1)
        return dataclasses.replace(truth, objects=dataclasses.replace(objects, keypoints=keypoints))

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        classes, *of_boxes = super().panels(predictor, counts)
        rows = [[self.data.images[index].name, score] for score, index in sorted(counts["ranks"])]
        every = Table("Every image, worst first", ["image", "OKS × F1"], rows)
        return [
            per_point_table(self.score(counts)["per_point"]),
            self._worst_objects(counts),
            classes,
            every,
            *of_boxes,
        ]

    def _worst_objects(self, counts: Counts) -> Gallery:
        tally, min_score = counts["tally"], self.measure.threshold(counts["tally"])
        found = [
            (pairs.oks[at], index, pairs.truths.taken(np.array([at])), pairs.predictions.taken(np.array([at])))
            for (_, index), pairs in zip(counts["ranks"], tally.pairs, strict=True)
            for at in np.flatnonzero(pairs.score >= min_score)
        ]
        pictures = []
        for oks, index, truth, prediction in sorted(found, key=lambda each: each[0])[:_MOST_SHOWN]:
            labelled = self.data.images[index]
            picture = self._side_by_side(shown(self.data.read(labelled)), truth, prediction)
            pictures.append((jpeg(picture), f"{self.names[truth.class_id[0]]}: OKS {oks:.2f}\n{labelled.name}"))
        return Gallery("Found objects with the worst keypoints", pictures, drawing.keypoint_legend(self.skeletons))

    def _side_by_side(self, image: Image.Image, truth: Objects, prediction: Objects) -> Image.Image:
        side = _CONTEXT * max(boxes.sides(truth.xyxy).max(), 16)
        corner = boxes.centres(truth.xyxy[0]) - side / 2
        window = boxes.clipped(np.hstack([corner, corner + side]), (0, 0, *image.size)).round()
        picture = drawing.fitted(image.crop(tuple(window)), drawing.PANE)
        zoom, panes = picture.size / boxes.sides(window), []
        for name, objects in (("labelled", truth), ("predicted", prediction)):
            drawn = drawing.keypoints(picture, objects.moved(zoom, -window[:2] * zoom), dict(enumerate(self.skeletons)))
            panes.append(drawing.captioned(drawn, name))
        return drawing.side_by_side(panes)


def _matched(own: Skeleton, given: Skeleton, place: str) -> list[int]:
    """The data's column of each of the model's keypoints, or -1. The data may have no others."""
    columns = places_among(own.names, given.names)
    if unknown := [name for at, name in enumerate(given.names) if at not in columns]:
        raise UsageError(
            f"{place} has the keypoints {some(unknown)}, and the model knows only {some(own.names, 20)}. "
            "Name them alike, or train on this data."
        )
    return columns
