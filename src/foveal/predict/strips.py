"""The classes and probabilities of an image's pixels, a strip of rows at a time, so that a map of any size fits."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from foveal.base.pictures import Resizable
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict.network import Network
from foveal.predict.tiles import Mosaic, Tile, argmax, tile_outputs

ROWS = 512
"""The height of a strip, which is also the side of a block in the files that are written."""
_PREVIEW_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Strip:
    top: int
    width: int
    logits: np.ndarray
    """[C, h, w] of the rows of cells that the strip lies in."""
    places: np.ndarray
    """Where each row of pixels lies among those rows."""
    given_classes: np.ndarray | None = None

    @classmethod
    def whole(cls, labels: Labels) -> "Strip":
        """All of a segmented image as one strip."""
        assert labels.logits is not None
        places = _places(0, labels.size[1], labels.size[1], labels.logits.shape[1])
        return cls(0, labels.size[0], labels.logits, places, labels.class_map)

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """[rows, W] of each pixel's likeliest class."""
        return argmax(self._planes(), len(self.logits)) if self.given_classes is None else self.given_classes

    def probabilities(self) -> Iterator[np.ndarray]:
        """[rows, W] for each class in turn."""
        total = functools.reduce(np.logaddexp, self._planes())
        return (np.exp(plane - total) for plane in self._planes())

    def _planes(self) -> Iterator[np.ndarray]:
        share, before = np.modf(self.places)
        share, before = share[:, None].astype(np.float32), before.astype(int)
        for plane in self.logits:
            rows = plane[before] * (1 - share) + plane.take(before + 1, axis=0, mode="clip") * share
            yield cv2.resize(rows, (self.width, len(rows)))


@dataclass(frozen=True, eq=False)
class StreamedLabels(Labels):
    """The labels of an image that is too large to hold. The network runs as its strips are asked for."""

    source: Callable[[], Iterator[Strip]] = field(kw_only=True)
    _preview: list[np.ndarray] = field(default_factory=list, init=False)

    def strips(self) -> Iterator[Strip]:
        step = math.ceil(max(self.size) / _PREVIEW_SIDE)
        self._preview.clear()
        for strip in self.source():
            self._preview.append(strip.classes[(step // 2 - strip.top) % step :: step, step // 2 :: step].copy())
            yield strip

    @property
    def preview(self) -> np.ndarray:
        """A small map of the classes, once all strips have been taken."""
        return np.vstack(self._preview)

    @functools.cached_property
    def class_map(self) -> np.ndarray:
        return np.vstack([strip.classes for strip in self.strips()])


def strips_of(labels: Labels) -> Iterator[Strip]:
    return labels.strips() if isinstance(labels, StreamedLabels) else iter([Strip.whole(labels)])


def streamed(network: Network, image: Resizable, working: Size, cell: int) -> StreamedLabels:
    """The labels that whole logits would give. Only the rows of tiles that a strip lies in are kept."""
    width, height = image.size

    def strips() -> Iterator[Strip]:
        coming = ((tile, logits) for tile, (logits,) in tile_outputs(network, image, working))
        held = deque[tuple[Tile, np.ndarray]]()
        for top in range(0, height, ROWS):
            places = _places(top, min(height, top + ROWS), height, working[1] // cell)
            first = int(places[0])
            start, stop = first * cell, min(working[1], (int(places[-1]) + 2) * cell)
            while (not held or held[-1][0].box[1] < stop) and (tile := next(coming, None)):
                held.append(tile)
            while held[0][0].box[3] <= start:
                held.popleft()
            mosaic = Mosaic((0, start, working[0], stop), cell)
            for each in held:
                mosaic.add(*each)
            yield Strip(top, width, mosaic.logits(), places - first)

    return StreamedLabels(image.size, source=strips)


def _places(top: int, bottom: int, height: int, cells: int) -> np.ndarray:
    """Where the middles of some rows of an image lie among the rows of its logits."""
    return ((np.arange(top, bottom) + 0.5) * cells / height - 0.5).clip(0, cells - 1)
