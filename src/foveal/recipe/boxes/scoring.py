"""How `detect` is scored, and what its report shows."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw

from foveal.base.errors import Findings
from foveal.base.pictures import shown
from foveal.engine.task import Counts
from foveal.labels import boxes, rectangles
from foveal.labels.labels import BACKGROUND, Object, Objects
from foveal.metrics.boxes import RECALLS, BoxMetric, Outcomes
from foveal.predict.boxes import LEAST_SCORE
from foveal.recipe.scoring import ImageScoring, Request, ScoredImage
from foveal.report import drawing
from foveal.report.panels import Confusion, Gallery, Panel, Plot, Table, jpeg, per_class_table, tally_text

_MOST_SHOWN = 12
_MOST_OF_AN_IMAGE = 2
_MOST_CURVES = 8
_CLOSE_UP_SIDE = 256
_CONTEXT = 2.5
"""A close-up shows this many times the longer side of its box."""
_RIVAL_IOU = 0.2
"""A box that overlaps a mistake by this much is likely to be of the same object."""
_LINE_HEIGHT = 20
_COLOURS = {"labelled": (40, 220, 120), "predicted": (255, 90, 60)}


class _Mistake(NamedTuple):
    badness: float
    image: int
    """The place of its image in the data."""
    own: Object
    caption: str
    truths: Objects
    predictions: Objects


class BoxScoring(ImageScoring):
    metric = "box_ap"
    has_pixels = False
    min_score: float | None = None
    """The threshold of a trained model. In training there is none, and each validation chooses its own."""

    @property
    def measure(self) -> BoxMetric:
        return BoxMetric(self.names, self.min_score)

    @classmethod
    def requested(cls, request: Request) -> tuple[Self, Findings]:
        scoring, findings = super().requested(request)
        scoring.min_score = request.predictor.options.min_score
        return scoring, findings

    def count(self, predictor: Any, batch: list[ScoredImage], samples: int) -> Counts:
        """Average precision takes the doubtful predictions too."""
        return super().count(predictor.with_options(min_score=LEAST_SCORE), batch, samples)

    def panels(self, predictor: Any, counts: Counts) -> list[Panel]:
        min_score = self.measure.threshold(counts["tally"])
        confusion = np.zeros((len(self.names) + 1,) * 2, int)  # the background is last, which is where -1 points
        misses, alarms = [], []
        rows: list[list[Any]] = []
        for (_, index), image in zip(counts["ranks"], counts["tally"].images, strict=True):
            outcomes = Outcomes.of(image, min_score)
            np.add.at(confusion, tuple(outcomes.pairs.T), 1)
            missed, false = image.truths.taken(outcomes.missed), image.predictions.taken(outcomes.false)
            if mistakes := len(missed) + len(false):
                rows.append([self.data.images[index].name, mistakes, self._tally(missed), self._tally(false)])
            both = image.truths, image.predictions.scoring_at_least(min_score)
            misses += _worst(
                _Mistake(area, index, each, f"missed {self.names[each.class_id]}", *both)
                for each, area in zip(missed, rectangles.areas(missed), strict=True)
            )[:_MOST_OF_AN_IMAGE]
            alarms += [
                _Mistake(each.score, index, each, f"false {self.names[each.class_id]} {each.score:.2f}", *both)
                for each in image.predictions.taken(outcomes.false[:_MOST_OF_AN_IMAGE])
            ]
        at_threshold = f"at the chosen score of {min_score:.2f} and an IoU of 0.5"
        return [
            per_class_table(self.score(counts)["per_class"]),
            self._close_ups("Misses, largest first", misses),
            self._close_ups("False alarms, surest first", alarms),
            Table(
                "Every image with a mistake, worst first",
                ["image", "mistakes", "missed", "false alarms"],
                sorted(rows, key=lambda row: -row[1]),
            ),
            Confusion(f"Confusion matrix, {at_threshold}", [*self.names, BACKGROUND], confusion.tolist()),
            *self._curves(counts),
        ]

    def _tally(self, objects: Objects) -> str:
        return tally_text(self.names[at] for at in objects.class_id)

    def _curves(self, counts: Counts) -> list[Panel]:
        """The mean curve, and beside it those of the weakest classes."""
        if not (curves := self.measure.curves(counts["tally"])):
            return []

        def line(precisions: np.ndarray) -> list[tuple[float, float]]:
            return list(zip((100 * RECALLS).round().tolist(), precisions.tolist(), strict=True))

        weakest = sorted(curves, key=lambda name: curves[name].mean())[: _MOST_CURVES * (len(curves) > 1)]
        lines = {"mean of the classes": line(np.mean(list(curves.values()), axis=0))}
        lines |= {name: line(curves[name]) for name in weakest}
        return [Plot("Precision against recall in percent, at an IoU of 0.5", "", lines, is_apart=True)]

    def _close_ups(self, title: str, mistakes: list[_Mistake]) -> Gallery:
        pictures = []
        for each in _worst(mistakes)[:_MOST_SHOWN]:
            labelled = self.data.images[each.image]
            picture = _close_up(shown(self.data.read(labelled)), each, self.names)
            pictures.append((jpeg(picture), f"{each.caption}\n{labelled.name}"))
        return Gallery(title, pictures, [(name, f"#{bytes(colour).hex()}") for name, colour in _COLOURS.items()])


def _worst(mistakes: Iterable[_Mistake]) -> list[_Mistake]:
    return sorted(mistakes, key=lambda each: -each.badness)


def _close_up(image: Image.Image, mistake: _Mistake, names: list[str]) -> Image.Image:
    """The square around a mistake, with every box that lies in it. Its own is thick, and those near it are named."""
    side = _CONTEXT * max(boxes.sides(mistake.own.xyxy).max(), 16)
    corner = boxes.centres(mistake.own.xyxy) - side / 2
    window = boxes.clipped(np.hstack([corner, corner + side]), (0, 0, *image.size)).round()
    picture = drawing.fitted(image.crop(tuple(window)), _CLOSE_UP_SIDE)
    zoom = picture.size / boxes.sides(window)
    for objects, colour in zip((mistake.truths, mistake.predictions), _COLOURS.values(), strict=True):
        placed = objects.moved(zoom, -window[:2] * zoom)
        picture = drawing.boxes(picture, placed.xyxy, np.tile(colour, (len(placed), 1)), corners=placed.corners)
        for corners in rectangles.corners_of(placed)[(objects.xyxy == mistake.own.xyxy).all(axis=1)]:
            ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), outline=colour, width=3)
        rivals = placed.taken(rectangles.paired_iou(objects, Objects.of([mistake.own] * len(objects))) > _RIVAL_IOU)
        for (left, top, _, bottom), class_id in zip(rivals.xyxy, rivals.class_id, strict=True):
            # A truth's name is above its box and a prediction's below, so that both show where the boxes coincide.
            y = top - _LINE_HEIGHT if objects is mistake.truths else bottom
            drawing.write_on(picture, names[class_id], left, y, colour)
    return picture
