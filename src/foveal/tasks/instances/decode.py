"""From an image to its objects: propose roots, grow them, drop duplicates, and let the rest compete."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from foveal.engine.hardware import device_of
from foveal.geometry import masks
from foveal.nn.pyramid import STRIDES
from foveal.tasks.dense.network import Size
from foveal.tasks.dense.tiles import Mosaic, Tile, tile_pixels
from foveal.tasks.instances.model import InstanceNetwork, Level, by_image, grow

AP_MIN_SCORE = 0.01
_LEAST_HEAT = 0.08
_ROOTS_A_LEVEL = 400
# A pyramid is a duplicate if better ones already hold this much of its mask.
_MOST_CLAIMED = 0.55


@dataclass(frozen=True)
class Found:
    category: int
    score: float
    rle: masks.Rle
    root: tuple[float, float]
    """x, y in the image's own pixels."""
    stride: int
    """Of the level that it started at."""


@torch.no_grad()
def find_objects(network: InstanceNetwork, image: Image.Image, things: list[int]) -> tuple[list[Found], Tensor]:
    """The objects, best first, and the semantic logits. `things` are the classes that have objects."""
    working = network.architecture.working_size(image.size)
    mosaic, found = Mosaic(working), list[Found]()
    for tile, pixels in tile_pixels(image, working):
        (logits,), *cells, (sharpness,) = network.infer(pixels.to(device_of(network)))
        mosaic.add(tile, logits)
        known = [each for each in things if each < len(logits)]
        found += _in_tile(by_image(cells)[0], sharpness, logits, known, _Frame(tile, working, image.size))
    return sorted(found, key=lambda each: -each.score), mosaic.logits()


@dataclass(frozen=True)
class _Frame:
    """Where a tile lies in the image."""

    tile: Tile
    working: Size
    size: Size

    def to_image(self, x: float, y: float) -> tuple[float, float]:
        left, top = self.tile.box[:2]
        return (x + left) * self.size[0] / self.working[0], (y + top) * self.size[1] / self.working[1]

    def owns(self, x: float, y: float) -> bool:
        """Whether a point of the tile is in its core. Its neighbours see the others with more around them."""
        left, top, right, bottom = self.tile.core
        return left <= x + self.tile.box[0] < right and top <= y + self.tile.box[1] < bottom

    def mask(self, margin: np.ndarray) -> masks.Rle:
        """Where a map at stride 4 is positive, at the image's own size. Only the part around that is enlarged."""
        column, row, columns, rows = cv2.boundingRect((margin > 0).astype(np.uint8))
        corners = [
            (max(0, column - 1), max(0, row - 1)),
            (min(margin.shape[1], column + columns + 1), min(margin.shape[0], row + rows + 1)),
        ]
        (left, top), (right, bottom) = (map(round, self.to_image(4 * x, 4 * y)) for x, y in corners)
        (x0, y0), (x1, y1) = self.to_image(2, 2), self.to_image(6, 6)
        to_patch = np.array([[x1 - x0, 0, x0 - left - 0.5], [0, y1 - y0, y0 - top - 0.5]])
        patch = cv2.warpAffine(
            margin, to_patch, (max(1, right - left), max(1, bottom - top)), borderMode=cv2.BORDER_REPLICATE
        )
        return masks.from_patch(patch > 0, left, top, self.size)


def _in_tile(
    levels: list[Level], sharpness: Tensor, semantic: Tensor, things: list[int], frame: _Frame
) -> Iterator[Found]:
    heats, roots = zip(*map(_peaks, levels), strict=True)
    if not sum(map(len, roots)):
        return
    logits = grow(levels, list(roots), sharpness)[-1].cpu()
    alone = logits > 0
    scores = torch.cat(heats).cpu() * (logits.sigmoid() * alone).sum((1, 2)) / alone.sum((1, 2)).clamp_min(1)
    kept = _without_duplicates(alone.numpy(), scores.argsort(descending=True, stable=True).tolist())
    starts = [
        (stride, divmod(cell, level.heat.shape[-1]))
        for stride, level, cells in zip(STRIDES, levels, roots, strict=True)
        for cell in cells.tolist()
    ]
    # A doubtful pyramid must not take pixels from a sure one.
    bids = torch.cat([logits[kept] + 2 * scores[kept, None, None].log(), torch.full((2, *logits.shape[1:]), -1e4)])
    best, second = bids.topk(2, dim=0).values
    chances = semantic.softmax(0)[things].cpu()
    for root, bid in zip(kept, bids, strict=False):
        margin = torch.minimum(logits[root], bid - torch.where(bid == best, second, best)).clamp(-20, 20)
        rows, columns = (margin > 0).nonzero(as_tuple=True)
        if not len(rows) or not frame.owns(4 * columns.float().mean().item() + 2, 4 * rows.float().mean().item() + 2):
            continue
        support = chances[:, rows, columns].mean(1)
        kept_share = len(rows) / alone[root].sum().item()
        score = round((scores[root] * support.max().sqrt() * kept_share).item(), 4)
        if score >= AP_MIN_SCORE and masks.area(rle := frame.mask(margin.numpy())):
            stride, (row, column) = starts[root]
            place = frame.to_image((column + 0.5) * stride, (row + 0.5) * stride)
            yield Found(things[int(support.argmax())], score, rle, place, stride)


def _peaks(level: Level) -> tuple[Tensor, Tensor]:
    """The heat and the flat index of the cells that are hotter than their neighbours."""
    heat = level.heat.sigmoid()
    heat = (heat * (heat == F.max_pool2d(heat, 3, stride=1, padding=1))).flatten()
    values, cells = heat.topk(min(_ROOTS_A_LEVEL, len(heat)))
    return values[values > _LEAST_HEAT], cells[values > _LEAST_HEAT]


def _without_duplicates(alone: np.ndarray, best_first: list[int]) -> list[int]:
    claimed, kept = np.zeros(alone.shape[1:], bool), []
    for root in best_first:
        if alone[root].any() and claimed[alone[root]].mean() < _MOST_CLAIMED:
            claimed |= alone[root]
            kept.append(root)
    return kept
