"""From crops to valid polygons, with either network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from foveal.base.errors import UsageError
from foveal.engine.hardware import device_of
from foveal.labels import polygons
from foveal.labels.fitting import fit_polygon
from foveal.labels.masks import Size
from foveal.tasks.outline import decoding
from foveal.tasks.outline.config import DETAIL
from foveal.tasks.outline.crops import MARGIN, Example, Frame
from foveal.tasks.outline.data import inputs_of
from foveal.tasks.outline.network import Network
from foveal.tasks.outline.recurrent import RecurrentNetwork, Seen

NO_VERTICES = np.zeros((0, 2))
_BOX = np.array([[MARGIN] * 2, [1 - MARGIN] * 2])
# A person's box may cut a little off the object.
_SLACK = np.array([[-0.01], [0.01]])
_SMALLEST_GRID = 64
_MOST_BEAM = 64
_MOST_FIXED = 150


class Ring(NamedTuple):
    """A simple polygon in unit coordinates."""

    points: np.ndarray
    sources: np.ndarray
    """Each vertex's row among the fixed ones, or -1."""
    is_box: bool = False
    """The network found nothing, and the box stands in."""

    def in_image(self, frame: Frame, size: Size, fixed: np.ndarray = NO_VERTICES) -> np.ndarray:
        """In the pixels of an image of `size`, with the `fixed` vertices exactly as they were given."""
        points = np.clip(frame.to_image(self.points), 0, size)
        points[self.sources >= 0] = fixed[self.sources[self.sources >= 0]]
        rounded = np.where(self.sources[:, None] >= 0, points, points.round(2))
        return rounded if polygons.is_simple(rounded) else points


@dataclass(frozen=True)
class Outliner:
    network: Network
    detail: float = DETAIL
    beam: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.detail <= 1:
            raise UsageError(f"--detail is a number from 0 to 1, not {self.detail}.")
        if not 1 <= self.beam <= _MOST_BEAM:
            raise UsageError(f"--beam is a whole number from 1 to {_MOST_BEAM}, not {self.beam}.")
        if self.beam > 1 and not isinstance(self.network, RecurrentNetwork):
            raise UsageError("--beam is for the recurrent model, and this run has the default one.")

    @torch.no_grad()
    def __call__(
        self, examples: Sequence[Example], fixed: np.ndarray = NO_VERTICES, tokens: Tensor | None = None
    ) -> list[Ring]:
        """`fixed` [K, 2], in unit coordinates, become vertices of every polygon."""
        network, device = self.network, device_of(self.network)
        batch = default_collate([inputs_of(example.plain(), fixed) for example in examples])
        batch = {name: each.to(device) for name, each in (batch | {"tokens": tokens}).items() if each is not None}
        if isinstance(network, RecurrentNetwork):
            seen = network(batch["image"])
            each_seen = (Seen(*(part[at : at + 1] for part in seen)) for at in range(len(examples)))
            return [
                self._decoded(network, own, fixed, each.reach) for own, each in zip(each_seen, examples, strict=True)
            ]
        logits = network.infer(batch["image"], batch["layout"], batch["hints"]) if tokens is None else network(batch)[0]
        masks = logits[:, 0].nan_to_num(-10.0).cpu().numpy()
        return [
            ring_from_logits(own, fixed, each.reach, self.detail) for own, each in zip(masks, examples, strict=True)
        ]

    def in_image(
        self, image: Image.Image, frames: Sequence[Frame], fixed: np.ndarray = NO_VERTICES, batch_size: int = 16
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Each frame's polygon, and whether it is just the box. It and `fixed` are in the image's pixels."""
        for start in range(0, len(frames), batch_size):
            some = frames[start : start + batch_size]
            examples = [Example.of(image, frame, self.network.architecture.size) for frame in some]
            for frame, ring in zip(some, self(examples, some[0].to_unit(fixed)), strict=True):
                yield ring.in_image(frame, image.size, fixed), ring.is_box

    def _decoded(self, network: RecurrentNetwork, seen: Seen, fixed: np.ndarray, reach: np.ndarray) -> Ring:
        points, sources = decoding.outline(network, seen, fixed, self.beam)
        points = np.where(sources[:, None] >= 0, points, np.clip(points, *np.clip(_BOX + _SLACK, *reach)))
        if self.detail < DETAIL and not len(fixed):  # it draws its own vertices, so detail can only take some away
            smallest = _vertex_cost(self.detail) * abs(polygons.signed_area(points))
            points = polygons.simplified(points, len(points), smallest)
        return _made_simple(Ring(points, sources[: len(points)])) or _box_through(fixed)


def ring_from_logits(logits: np.ndarray, fixed: np.ndarray, reach: np.ndarray, detail: float) -> Ring:
    """The polygon of a crop's mask. Where the mask is unsure it gains little, so there vertices are spared."""
    side = max(2 * len(logits), _SMALLEST_GRID)
    gain = np.tanh(cv2.resize(logits, (side, side), interpolation=cv2.INTER_CUBIC) / 2)
    fitted = fit_polygon(gain, _vertex_cost(detail), fixed * side, np.clip(_BOX + _SLACK, *reach) * side)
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
