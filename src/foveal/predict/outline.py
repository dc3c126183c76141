"""The predictor of polygons: from a box to a crop, and from the network's answer to a valid polygon."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError
from foveal.base.images import ImageSource, read_image
from foveal.base.pictures import shown
from foveal.labels import polygons
from foveal.labels.fitting import fit_polygon
from foveal.labels.labels import Labels, Object, Objects, Region
from foveal.labels.masks import Size
from foveal.predict.crops import MARGIN, MASK_STRIDE, Example, Frame
from foveal.predict.network import GREY, OutlineArchitecture, Signature
from foveal.predict.options import DETAIL, OutlineOptions, OutlinePredictFlags
from foveal.predict.outline_files import write_polygons
from foveal.predict.output_folder import Inputs, Job
from foveal.predict.predictor import Predictor
from foveal.predict.sources import images_of, is_one_input

NO_VERTICES = np.zeros((0, 2))
_BOX = np.array([[MARGIN] * 2, [1 - MARGIN] * 2])
_LOOSE_BOX = _BOX + np.array([[-0.01], [0.01]])
"""Where vertices may lie in a crop. A person's box may cut a little off the object."""
_SMALLEST_GRID = 64
_MOST_FIXED = 150
_SURELY_OUTSIDE = -10.0


@dataclass(frozen=True)
class Outline:
    vertices: tuple[tuple[float, float], ...]
    """The x, y of a polygon that does not cross itself, in pixels of the image as displayed."""
    degenerate: bool
    """The model found no object, so the polygon is the box."""


class Ring(NamedTuple):
    """A simple polygon in unit coordinates."""

    points: np.ndarray
    sources: np.ndarray
    """Each vertex's row among the fixed ones, or -1."""
    is_box: bool = False
    """The network found nothing, and the box stands in."""

    def in_image(self, frame: Frame, size: Size, fixed: np.ndarray = NO_VERTICES) -> np.ndarray:
        """The vertices in the pixels of an image of `size`, with the `fixed` vertices exactly as they were given."""
        points = np.clip(frame.to_image(self.points), 0, size)
        points[self.sources >= 0] = fixed[self.sources[self.sources >= 0]]
        rounded = np.where(self.sources[:, None] >= 0, points, points.round(2))
        return rounded if polygons.is_simple(rounded) else points

    def as_object(self, frame: Frame, size: Size, fixed: np.ndarray = NO_VERTICES) -> Object:
        """The polygon in its image, with its frame's box. Its score is 0 if it is just that box, and otherwise 1."""
        region = Region(size, (self.in_image(frame, size, fixed),))
        return Object(class_id=0, xyxy=frame.box.ravel(), region=region, score=float(not self.is_box))


class OutlinePredictor(Predictor[OutlineArchitecture, OutlineOptions]):
    """The default network gives a mask for each crop. The recurrent one gives vertices, and cannot be exported."""

    architecture_type = OutlineArchitecture
    options_type = OutlineOptions

    def __call__(self, image: Image.Image, frames: Sequence[Frame], fixed: np.ndarray = NO_VERTICES) -> Labels:
        """An object for each frame. `fixed` [K, 2] are vertices to keep for a single frame, in the image's pixels."""
        objects = []
        for start in range(0, len(frames), self.batch_size):
            batch = frames[start : start + self.batch_size]
            examples = [Example.of(image, frame, self.architecture.size) for frame in batch]
            rings = self.rings(examples, batch[0].to_unit(fixed))
            objects += [ring.as_object(frame, image.size, fixed) for frame, ring in zip(batch, rings, strict=True)]
        return Labels(image.size, objects=Objects.of(objects))

    def rings(self, examples: Sequence[Example], fixed: np.ndarray = NO_VERTICES) -> list[Ring]:
        """The polygon of each crop. `fixed` [K, 2], in unit coordinates, become vertices of every one."""
        images, layouts, hints = map(np.stack, zip(*(each.plain().inputs(fixed) for each in examples), strict=True))
        detail, beam = self.options.detail, self.options.beam
        if self.architecture.preset:
            points, sources, counts = self.network(images, fixed.astype(np.float32), np.array(beam))
            drawn = map(Ring, *(np.split(each, counts.cumsum()[:-1]) for each in (points, sources)))
            return [_tidied(ring, fixed, each.reach, detail) for ring, each in zip(drawn, examples, strict=True)]
        if beam > 1:
            raise UsageError("--beam is for the recurrent model, and this run has the default one.")
        masks = np.nan_to_num(self.network(images, layouts, hints)[0][:, 0], nan=_SURELY_OUTSIDE)
        return [ring_from_logits(own, fixed, each.reach, detail) for own, each in zip(masks, examples, strict=True)]

    def outlines(self, source: ImageSource, boxes: Iterable[ArrayLike] | None, fixed: ArrayLike = ()) -> list[Outline]:
        """The polygon of each of a user's boxes of x, y, width, height. By default the image is the one box."""
        image = shown(read_image(source, None, self.description.contrast))
        frames = [Frame.given(box, image.size) for box in ([(0, 0, *image.size)] if boxes is None else boxes)]
        found = self(image, frames, fixed_vertices(fixed)).objects
        return [Outline(tuple(map(tuple, each.polygons[0].tolist())), degenerate=not each.score) for each in found]

    def results(
        self, images: Any, boxes: Iterable[Iterable[ArrayLike]] | None = None, *, bgr: bool = False
    ) -> list[list[Outline]]:
        given = [images] if is_one_input(images) else images
        sources = [image for each in given for image in images_of(each, self.description.contrast, bgr)]
        boxes_of = [None] * len(sources) if boxes is None else list(boxes)
        if len(boxes_of) != len(sources):
            raise UsageError(
                f"boxes has {len(boxes_of)} lists for {len(sources)} images. Give one list for each image."
            )
        return list(map(self.outlines, sources, boxes_of))

    def write(self, inputs: Inputs, out: Path, draw: bool, flags: OutlinePredictFlags, job: Job) -> int:
        if flags.boxes is None:
            raise UsageError("An outline model needs boxes. Pass --boxes with labels that have them.")
        return write_polygons(self, inputs, Path(flags.boxes), out, draw, self.contrast_for, job)

    def contrast_for(self, paths: Sequence[Path]) -> Contrast:
        return self.description.contrast

    def signature(self) -> Signature:
        if self.architecture.preset:
            raise UsageError(
                "The recurrent outline model cannot be exported: it searches for its vertices one by one, outside the "
                "network. Use the run through foveal.load, or train the default model."
            )
        size = self.architecture.size
        inputs = {"image": (3, size, size), "layout": (6,), "hints": (1, size // MASK_STRIDE, size // MASK_STRIDE)}
        steps = {"crop_to": size, "margin": MARGIN, "fill": GREY, "resample": "bilinear"}
        return Signature(dict(inputs), ("logits",), steps)


def _tidied(drawn: Ring, fixed: np.ndarray, reach: np.ndarray, detail: float) -> Ring:
    """The recurrent network's vertices, kept near the box and in the image, as a simple polygon."""
    points = np.where(drawn.sources[:, None] >= 0, drawn.points, np.clip(drawn.points, *np.clip(_LOOSE_BOX, *reach)))
    if detail < DETAIL and not len(fixed):  # it draws its own vertices, so detail can only take some away
        points = polygons.simplified(points, len(points), _vertex_cost(detail) * abs(polygons.signed_area(points)))
    return _made_simple(Ring(points, drawn.sources[: len(points)])) or _box_through(fixed)


def ring_from_logits(logits: np.ndarray, fixed: np.ndarray, reach: np.ndarray, detail: float) -> Ring:
    """The polygon of a crop's mask. Where the mask is unsure it gains little, so there vertices are spared."""
    side = max(2 * len(logits), _SMALLEST_GRID)
    gain = np.tanh(cv2.resize(logits, (side, side), interpolation=cv2.INTER_CUBIC) / 2)
    fitted = fit_polygon(gain, _vertex_cost(detail), fixed * side, np.clip(_LOOSE_BOX, *reach) * side)
    return (fitted and _made_simple(Ring(fitted[0] / side, fitted[1]))) or _box_through(fixed)


def _vertex_cost(detail: float) -> float:
    """The share of the object's area that a vertex must win."""
    return 0.003 * 100 ** (DETAIL - detail)


def fixed_vertices(given: object) -> np.ndarray:
    """A user's vertices as [K, 2], each once."""
    wanted = f"fixed is a list of up to {_MOST_FIXED} points (x, y) in the image's pixels."
    try:
        points = np.array(given, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(wanted) from error
    if not points.size:
        return NO_VERTICES
    if points.shape[1:] != (2,) or len(points) > _MOST_FIXED or not (np.abs(points) < 1e6).all():
        raise UsageError(wanted)
    return points[np.sort(np.unique(points, axis=0, return_index=True)[1])]


def _made_simple(ring: Ring) -> Ring | None:
    order = polygons.untangled(ring.points, ring.sources >= 0)
    return None if order is None else Ring(ring.points[order], ring.sources[order], ring.is_box)


def _box_through(fixed: np.ndarray) -> Ring:
    box = Ring(*polygons.with_inserted(polygons.rectangle(*_BOX), np.full(4, -1), fixed, range(len(fixed))), True)
    return _made_simple(box) or box
