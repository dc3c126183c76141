"""Joins the pieces that overlapping tiles saw into whole objects. A piece's box is in cells of the whole image."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from foveal.base.grouping import grouped
from foveal.labels.boxes import touching
from foveal.labels.masks import Size
from foveal.predict.tiles import CELL, Box, Tile, in_cells

MOST_MARGIN = 20.0
"""A margin is clipped to this, and is its negative outside the piece's box."""
MOST_CLAIMED = 0.55
"""An object is a duplicate if better ones already hold this much of its mask."""
# Two pieces are of one object from this IoU where their tiles overlap. It is low, as a cut piece is drawn roughly.
_LEAST_IOU = 0.3


@dataclass(frozen=True, eq=False)
class Piece:
    """An object, or as much of it as one tile shows."""

    class_id: int
    score: float
    root: tuple[float, float]
    """The x, y of the cell that it grew from, in working pixels."""
    stride: int
    """The stride of the level that it started at."""
    tile: Tile
    box: Box
    margin: np.ndarray
    """[H, W] over `box`: by how much it beats the background and its rivals. It is positive inside the object."""

    def margin_over(self, box: Box) -> np.ndarray:
        margin = np.full((box[3] - box[1], box[2] - box[0]), -MOST_MARGIN, np.float32)
        if shared := _intersection(self.box, box):
            margin[_within(shared, box)] = self.margin[_within(shared, self.box)]
        return margin


def stitched(pieces: Sequence[Piece], working: Size) -> Iterator[Piece]:
    """Each object once, best first, and with no cell in two of them."""
    objects = [whole for group in _same_objects(pieces) if _is_in_a_core(whole := _joined(group), group)]
    is_claimed = np.zeros((working[1] // CELL, working[0] // CELL), bool)
    for each in sorted(objects, key=lambda each: -each.score):
        left, top, right, bottom = each.box
        claimed = is_claimed[top:bottom, left:right]
        inside = each.margin > 0
        if claimed[inside].mean() < MOST_CLAIMED:
            yield dataclasses.replace(each, margin=np.where(claimed & inside, -each.margin, each.margin))
            claimed |= inside


def across_tiles(tile_of: Sequence[Hashable], matches: Iterable[tuple[float, int, int]]) -> list[list[int]]:
    """Group the numbers of pieces, with at most one from each tile. The strongest `matches` are joined first."""
    group_of = [[at] for at in range(len(tile_of))]
    for _, first, second in sorted(matches, key=lambda match: -match[0]):
        group = group_of[first] + group_of[second]
        if len({tile_of[at] for at in group}) == len(group):
            for at in group:
                group_of[at] = group
    return [group for at, group in enumerate(group_of) if group[0] == at]


def _same_objects(pieces: Sequence[Piece]) -> list[list[Piece]]:
    by_tile = grouped(pieces, lambda piece: piece.tile)
    numbers = {piece: at for at, piece in enumerate(pieces)}
    tiles = list(by_tile)
    windows = np.reshape([tile.box for tile in tiles], (-1, 4))
    neighbours = [
        (tiles[one], tiles[other]) for one, other in sorted(touching(windows, windows).T.tolist()) if one < other
    ]
    matches = [
        (iou, numbers[first], numbers[second])
        for one, other in neighbours
        if (overlap := _intersection(in_cells(one.box), in_cells(other.box)))
        for iou, first, second in _matches(by_tile[one], by_tile[other], overlap)
    ]
    return [[pieces[at] for at in group] for group in across_tiles([piece.tile for piece in pieces], matches)]


def _matches(ones: list[Piece], others: list[Piece], overlap: Box) -> Iterator[tuple[float, Piece, Piece]]:
    """The pairs from two tiles that agree within the tiles' overlap, each after its IoU there."""
    counts = np.zeros((len(ones) + 1, len(others) + 1))
    np.add.at(counts, (_owners(ones, overlap), _owners(others, overlap)), 1)
    iou = (counts / np.maximum(counts.sum(1, keepdims=True) + counts.sum(0) - counts, 1))[1:, 1:]
    return ((iou[row, column], ones[row], others[column]) for row, column in np.argwhere(iou >= _LEAST_IOU))


def _owners(pieces: list[Piece], box: Box) -> np.ndarray:
    """[H, W] over `box`: the piece that holds each cell, counted from 1."""
    owners = np.zeros((box[3] - box[1], box[2] - box[0]), int)
    for number, piece in enumerate(pieces, start=1):
        if _intersection(piece.box, box):
            owners[piece.margin_over(box) > 0] = number
    return owners


def _joined(group: list[Piece]) -> Piece:
    """The pieces as one, in which each cell comes from the tile that has the most around it."""
    if len(group) == 1:
        return group[0]
    boxes = np.array([piece.box for piece in group])
    box = (*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist())
    y, x = CELL * (np.mgrid[box[1] : box[3], box[0] : box[2]] + 0.5)
    nearest = np.argmin([_distance_from_middle(piece.tile.box, x, y) for piece in group], axis=0)
    margin = np.take_along_axis(np.stack([piece.margin_over(box) for piece in group]), nearest[None], axis=0)[0]
    inside = margin > 0
    shares = np.bincount(nearest[inside], minlength=len(group)) / max(1, inside.sum())
    score = float(shares @ [piece.score for piece in group])
    return dataclasses.replace(group[shares.argmax()], score=score, box=box, margin=margin)


def _is_in_a_core(whole: Piece, group: list[Piece]) -> bool:
    """Whether the tile with the best view of an object's middle is among those that saw the object."""
    rows, columns = np.nonzero(whole.margin > 0)
    if not len(rows):
        return False
    x, y = CELL * (whole.box[0] + columns.mean() + 0.5), CELL * (whole.box[1] + rows.mean() + 0.5)
    return any(_holds(piece.tile.core, x, y) for piece in group)


def _distance_from_middle(box: Box, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The distance of each point from the box's middle, or infinity for a point outside the box."""
    left, top, right, bottom = box
    return np.where(_holds(box, x, y), np.hypot(x - (left + right) / 2, y - (top + bottom) / 2), np.inf)


def _holds(box: Box, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    left, top, right, bottom = box
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)


def _intersection(one: Box, other: Box) -> Box | None:
    left, top = map(max, one[:2], other[:2])
    right, bottom = map(min, one[2:], other[2:])
    return (left, top, right, bottom) if left < right and top < bottom else None


def _within(part: Box, box: Box) -> tuple[slice, slice]:
    """The index of `part` in a map over `box`."""
    return slice(part[1] - box[1], part[3] - box[1]), slice(part[0] - box[0], part[2] - box[0])
