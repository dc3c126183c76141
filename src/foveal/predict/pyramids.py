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
from foveal.labels import masks
from foveal.labels.masks import Size
from foveal.nn.pyramid import STRIDES
from foveal.predict.stitch import CELL, MOST_CLAIMED, MOST_MARGIN, Piece, stitched
from foveal.predict.tiles import Box, Mosaic, Tile, tile_pixels
from foveal.tasks.instances.model import InstanceNetwork, Level, by_image, grow

AP_MIN_SCORE = 0.01
_LEAST_HEAT = 0.08
_ROOTS_A_LEVEL = 400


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
def find_objects(
    network: InstanceNetwork, image: Image.Image, working: Size, things: list[int]
) -> tuple[list[Found], Tensor]:
    """The objects, best first, and the semantic logits. `things` are the classes that have objects."""
    mosaic, pieces = Mosaic(working), list[Piece]()
    for tile, pixels in tile_pixels(image, working):
        (logits,), *cells, (sharpness,) = network.infer(pixels.to(device_of(network)))
        mosaic.add(tile, logits)
        known = [each for each in things if each < len(logits)]
        pieces += _in_tile(by_image(cells)[0], sharpness, logits, known, tile)
    found = (_in_image(each, working, image.size) for each in stitched(pieces, working))
    return [each for each in found if masks.area(each.rle)], mosaic.logits()


def _in_image(whole: Piece, working: Size, size: Size) -> Found:
    """An object at the image's own size. Only the cells around it are enlarged."""
    x, y = size[0] / working[0], size[1] / working[1]
    first_x, first_y, end_x, end_y = CELL * np.array(whole.box) * (x, y, x, y)
    left, top, right, bottom = map(round, (first_x, first_y, end_x, end_y))
    to_patch = np.array(
        [[CELL * x, 0, first_x + CELL * x / 2 - left - 0.5], [0, CELL * y, first_y + CELL * y / 2 - top - 0.5]]
    )
    patch_size = max(1, right - left), max(1, bottom - top)
    patch = cv2.warpAffine(whole.margin, to_patch, patch_size, borderMode=cv2.BORDER_REPLICATE)
    root = whole.root[0] * x, whole.root[1] * y
    return Found(
        whole.category, round(whole.score, 4), masks.from_patch(patch > 0, left, top, size), root, whole.stride
    )


def _in_tile(
    levels: list[Level], sharpness: Tensor, semantic: Tensor, things: list[int], tile: Tile
) -> Iterator[Piece]:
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
        margin = torch.minimum(logits[root], bid - torch.where(bid == best, second, best))
        rows, columns = (margin > 0).nonzero(as_tuple=True)
        if not len(rows):
            continue
        support = chances[:, rows, columns].mean(1)
        kept_share = len(rows) / alone[root].sum().item()
        score = round((scores[root] * support.max().sqrt() * kept_share).item(), 4)
        if score >= AP_MIN_SCORE:
            stride, (row, column) = starts[root]
            place = tile.box[0] + (column + 0.5) * stride, tile.box[1] + (row + 0.5) * stride
            yield Piece(things[int(support.argmax())], score, place, stride, tile, *_cropped(margin.numpy(), tile))


def _cropped(margin: np.ndarray, tile: Tile) -> tuple[Box, np.ndarray]:
    """The part of a tile's map that is positive, with a cell around it, after its box in the whole image's cells."""
    column, row, columns, rows = cv2.boundingRect((margin > 0).astype(np.uint8))
    left, top = max(0, column - 1), max(0, row - 1)
    part = margin[top : row + rows + 1, left : column + columns + 1].clip(-MOST_MARGIN, MOST_MARGIN)
    left, top = left + tile.box[0] // CELL, top + tile.box[1] // CELL
    return (left, top, left + part.shape[1], top + part.shape[0]), part


def _peaks(level: Level) -> tuple[Tensor, Tensor]:
    """The heat and the flat index of the cells that are hotter than their neighbours."""
    heat = level.heat.sigmoid()
    heat = (heat * (heat == F.max_pool2d(heat, 3, stride=1, padding=1))).flatten()
    values, cells = heat.topk(min(_ROOTS_A_LEVEL, len(heat)))
    return values[values > _LEAST_HEAT], cells[values > _LEAST_HEAT]


def _without_duplicates(alone: np.ndarray, best_first: list[int]) -> list[int]:
    claimed, kept = np.zeros(alone.shape[1:], bool), []
    for root in best_first:
        if alone[root].any() and claimed[alone[root]].mean() < MOST_CLAIMED:
            claimed |= alone[root]
            kept.append(root)
    return kept
