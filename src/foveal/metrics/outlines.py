"""Polygons against whole masks: their IoU, and the edits that a simulated annotator needs to mend them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveal.labels import masks, polygons
from foveal.labels.labels import Labels
from foveal.metrics.metric import Scores, Tally


class Outcome(NamedTuple):
    class_id: int
    iou: float
    vertices: int
    is_degenerate: bool


@dataclass(frozen=True)
class OutlineCounts(Tally):
    outcomes: list[Outcome]


@dataclass(frozen=True)
class OutlineMetric:
    names: list[str]

    def count(self, truth: Labels, predicted: Labels) -> tuple[OutlineCounts, float]:
        """The objects are paired by their order. One with a score of 0 is just its box, and has an IoU of 0."""
        outcomes = []
        for true, drawn in zip(truth.objects, predicted.objects, strict=True):
            iou = float(masks.iou([drawn.rle], true.rle)[0]) if drawn.score else 0.0
            outcomes.append(Outcome(true.class_id, iou, len(drawn.polygons[0]), not drawn.score))
        return OutlineCounts(outcomes), float(np.mean([each.iou for each in outcomes]))

    def score(self, counts: OutlineCounts) -> Scores:
        class_ids, ious, vertices, are_degenerate = map(np.array, zip(*counts.outcomes, strict=True))
        labels = np.array(self.names)[class_ids]

        def means(chosen: np.ndarray | slice) -> Scores:
            return {"iou": float(ious[chosen].mean()), "vertices": float(vertices[chosen].mean())}

        per_class = {
            str(name): means(labels == name) | {"objects": int((labels == name).sum())} for name in np.unique(labels)
        }
        return means(slice(None)) | {"degenerate": int(are_degenerate.sum()), "per_class": per_class}


BOX_CLICKS = 2
_MOST_EDITS = 30
_MOST_TARGETS = 32


class Draft(NamedTuple):
    points: np.ndarray
    is_fixed: np.ndarray


class Mended(NamedTuple):
    polygon: np.ndarray
    edits: int
    iou: float


@dataclass(frozen=True, eq=False)
class Truth:
    rle: masks.Rle
    polygon: np.ndarray
    """The outline of the object's largest part, in the image's pixels."""

    def ious(self, candidates: list[np.ndarray]) -> np.ndarray:
        height, width = self.rle["size"]
        return masks.iou([masks.from_polygons([each], (width, height)) for each in candidates], self.rle)

    def clicks_by_hand(self, threshold: float) -> int:
        """Vertices are taken from the true polygon, the least needed first, while it stays at the threshold."""
        polygon = polygons.simplified(self.polygon, _MOST_TARGETS)
        while len(polygon) > 3:
            fewer = [np.delete(polygon, at, axis=0) for at in range(len(polygon))]
            if (ious := self.ious(fewer)).max() < threshold:
                break
            polygon = fewer[ious.argmax()]
        return len(polygon)

    def mend(self, polygon: np.ndarray, threshold: float, redraw: Callable[[np.ndarray], np.ndarray]) -> Mended:
        """Make the best single edit until the IoU is at the threshold, or no edit helps.

        After each, `redraw` offers a polygon through the vertices fixed so far, which is taken if it is better.
        """
        draft, iou, edits = Draft(polygon, np.zeros(len(polygon), bool)), self.ious([polygon])[0], 0
        while iou < threshold and edits < _MOST_EDITS:
            options = list(self._edits_of(draft))
            ious = self.ious([option.points for option in options])
            if ious.max() <= iou:
                break
            draft, iou, edits = options[ious.argmax()], ious.max(), edits + 1
            if iou < threshold and len(fixed := draft.points[draft.is_fixed]):
                offer = redraw(fixed)
                if (offered := self.ious([offer])[0]) > iou:
                    draft, iou = Draft(offer, (offer[:, None] == fixed).all(axis=2).any(axis=1)), offered
        return Mended(draft.points, edits, float(iou))

    def _edits_of(self, draft: Draft) -> Iterator[Draft]:
        points, is_fixed = draft

        def moved(at: int, target: np.ndarray) -> Draft:
            here = np.arange(len(points)) == at
            return Draft(np.where(here[:, None], target, points), is_fixed | here)

        for corner in polygons.simplified(self.polygon, _MOST_TARGETS):
            distances = np.square(points - corner).sum(axis=1)
            if distances.min() > 0:
                at = polygons.nearest_edge(points, corner) + 1
                yield Draft(np.insert(points, at, corner, axis=0), np.insert(is_fixed, at, True))
                yield from (moved(near, corner) for near in distances.argsort()[:2])
        for at, vertex in enumerate(points):
            spots = polygons.nearest_on_edges(self.polygon, vertex)
            yield moved(at, spots[np.square(spots - vertex).sum(axis=1).argmin()])
            if len(points) > 3:
                yield Draft(np.delete(points, at, axis=0), np.delete(is_fixed, at))
