"""A box as a square crop, and the way back. Unit coordinates run from 0 to 1 across the crop."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image

from foveal.base.errors import UsageError
from foveal.labels import masks, polygons
from foveal.labels.labels import Object
from foveal.labels.masks import Size
from foveal.predict.network import GREY

MARGIN = 0.1
"""The share of the crop on each side of the box, which so grows by an eighth a side."""
MOST_VERTICES = 70
MASK_STRIDE = 4
"""The network's hints and its mask have a cell for this many pixels of a crop's side."""
_HINT_VARIANCE = 2.25
"""A fixed vertex is shown to the network as a Gaussian bump of this variance, in cells."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Where a crop lies in its image."""

    box: np.ndarray
    """The object's box as [[x0, y0], [x1, y1]], within the image."""

    @classmethod
    def around(cls, box_xywh: object, size: Size) -> Self:
        """Clips the box to an image of `size`. A `ValueError` says why nothing is left of it."""
        try:
            x, y, width, height = np.array(box_xywh, float)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError("is not the four numbers x, y, width, height") from error
        if not np.isfinite([x, y, width, height]).all():
            raise ValueError("is not the four numbers x, y, width, height")
        if min(width, height) < 1e-3:
            raise ValueError("has no area")
        box = np.clip([[x, y], [x + width, y + height]], 0, size)
        if (box[1] - box[0]).min() < 1e-3:
            raise ValueError(f"lies outside the image of {size[0]}×{size[1]}")
        return cls(box)

    @classmethod
    def given(cls, box_xywh: object, size: Size) -> Self:
        """The frame `around` a box that a user gave, or a `UsageError`."""
        try:
            return cls.around(box_xywh, size)
        except ValueError as error:
            raise UsageError(f"The box {str(box_xywh)[:80]} {error}.") from error

    @property
    def extent(self) -> np.ndarray:
        return (self.box[1] - self.box[0]) / (1 - 2 * MARGIN)

    def to_image(self, unit: np.ndarray) -> np.ndarray:
        return self.box[0] + (unit - MARGIN) * self.extent

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        return (points - self.box[0]) / self.extent + MARGIN

    def reach(self, size: Size) -> np.ndarray:
        """The corners of an image of `size`, in unit coordinates."""
        return self.to_unit(np.array([(0, 0), size], float))

    def cut(self, image: Image.Image, side: int, fill: int = GREY, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
        """The crop of `side` pixels with its `border`, from an image whose corner lies at `origin`."""
        wide, step = side + 2 * border(side), self.extent / side
        corner = self.to_image(np.full(2, -border(side) / side)) - origin
        start = np.clip(np.ceil(-corner / step - 1e-6), 0, wide).astype(int)
        stop = np.clip(np.floor((image.size - corner) / step + 1e-6), 0, wide).astype(int)
        pixels = np.full((wide, wide, 3) if image.mode == "RGB" else (wide, wide), fill, np.uint8)
        if (stop > start).all():
            region = np.clip([corner + start * step, corner + stop * step], 0, image.size).ravel().tolist()
            resized = image.resize((stop - start).tolist(), Image.Resampling.BILINEAR, region, reducing_gap=2)
            pixels[start[1] : stop[1], start[0] : stop[0]] = np.asarray(resized)
        return pixels


def border(side: int) -> int:
    """The pixels that are kept around a crop, for augmentation to move into."""
    return side // 16


@dataclass(frozen=True, eq=False)
class Example:
    """A crop, with its object if that is known."""

    side: int
    pixels: np.ndarray
    """[S, S, 4], at first with the border: RGB, and how much of the pixel the object covers, from 0 to 255."""
    polygon: np.ndarray
    """The outline of the object's largest part, in unit coordinates, clockwise on the screen."""
    reach: np.ndarray
    """The image's own corners, [[x0, y0], [x1, y1]] in unit coordinates."""
    extent: np.ndarray
    """The crop's width and height in the image's pixels."""

    @classmethod
    def of(cls, image: Image.Image, frame: Frame, side: int, item: Object | None = None) -> Self:
        rgb, reach = frame.cut(image, side), frame.reach(image.size)
        if item is None:
            return cls(side, np.dstack([rgb, np.zeros_like(rgb[..., 0])]), np.zeros((0, 2)), reach, frame.extent)
        patch, left, top = masks.patch(item.rle)
        pad = math.ceil(frame.extent.max() / side) + 2  # so that no pixel of the crop is only partly on the patch
        mask = frame.cut(Image.fromarray(np.pad(patch, pad).astype(np.uint8) * 255), side, 0, (left - pad, top - pad))
        polygon = polygons.simplified(frame.to_unit(polygon_of(item)), MOST_VERTICES, smallest=2e-4)
        return cls(side, np.dstack([rgb, mask]), polygon, reach, frame.extent)

    @property
    def layout(self) -> np.ndarray:
        """`reach` and `extent` as one row. An object that the image's edge cuts off has a straight side there."""
        return np.concatenate([self.reach.ravel(), self.extent]).astype(np.float32)

    def inputs(self, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The network's image, layout and hints, for a crop without its border and `fixed` [K, 2] unit coordinates."""
        side = self.side // MASK_STRIDE
        distances = np.arange(side) + 0.5 - side * fixed.T[..., None]
        x, y = np.exp(-np.square(distances) / (2 * _HINT_VARIANCE)).astype(np.float32)
        image = np.ascontiguousarray(self.pixels[..., :3].transpose(2, 0, 1))
        return image, self.layout, np.minimum(y.T @ x, 1)[None]

    def iou(self, polygon: np.ndarray) -> float:
        """The IoU of a polygon in unit coordinates with the object, in the crop's pixels."""
        return filled_iou(polygon, self.plain().pixels[..., 3] > 127)

    def plain(self) -> "Example":
        """The crop without its border."""
        inner = slice(border(self.side), border(self.side) + self.side)
        return dataclasses.replace(self, pixels=self.pixels[inner, inner])

    def loosened(self, generator: np.random.Generator, spread: float) -> "Example":
        """The crop without its border, and as if each side of the box were drawn about `spread` of the crop off."""
        room = border(self.side) / self.side
        outward = np.clip(generator.normal(spread / 2, spread, (2, 2)), -room / 2, room)
        corner, scale = -outward[0], 1 + outward.sum(axis=0)
        matrix = np.column_stack([np.diag(scale), corner * self.side + border(self.side) + (scale - 1) / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(self.pixels, matrix, (self.side, self.side), None, flags, cv2.BORDER_REPLICATE)
        polygon, reach = ((each - corner) / scale for each in (self.polygon, self.reach))
        return Example(self.side, pixels, polygon, reach, self.extent * scale)

    def turned(self, turn: int) -> "Example":
        """One of a square's eight symmetries. The bits of `turn` mirror x, mirror y and swap the two."""
        mirrors, swap = np.array([turn & 1, turn & 2], bool), -1 if turn & 4 else 1
        pixels = self.pixels[:: -1 if mirrors[1] else 1, :: -1 if mirrors[0] else 1]
        polygon, reach = (np.where(mirrors, 1 - each, each)[:, ::swap] for each in (self.polygon, self.reach))
        polygon = polygon[::-1] if turn.bit_count() % 2 else polygon
        pixels = pixels.swapaxes(0, 1) if turn & 4 else pixels
        return Example(self.side, pixels, polygon, np.sort(reach, axis=0), self.extent[::swap])


def filled_iou(polygon: np.ndarray, mask: np.ndarray) -> float:
    """The IoU of a polygon in unit coordinates with a crop's `mask` [S, S] of bool."""
    filled = np.zeros(mask.shape, np.uint8)
    cv2.fillPoly(filled, [np.round((polygon * len(mask) - 0.5) * 16).astype(np.int32)], 1, shift=4)
    return cv2.countNonZero(filled & mask) / max(1, cv2.countNonZero(filled | mask))


def polygon_of(item: Object) -> np.ndarray:
    """The largest part of an object as it was drawn, or else traced from its mask; clockwise on the screen."""
    if item.polygons:
        return polygons.clockwise(max(item.polygons, key=lambda part: abs(polygons.signed_area(part))))
    patch, left, top = masks.patch(item.rle)
    ring = max(polygons.trace(patch), key=lambda part: abs(polygons.signed_area(part)))
    tolerance = max(1.0, 0.01 * math.sqrt(patch.size))  # a pixel's steps are no corners
    thinned = cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0]
    return polygons.clockwise((thinned if len(thinned) >= 3 else ring).astype(float) + np.array([left, top]))
