"""From an image to its objects: propose roots, grow their masks, drop duplicates, and let the rest compete.

An object is found once, as a root, and its mask grows from that level to the finest. At each level every cell votes
for the centre of its object. A root claims the cells whose votes fall near its own, as far as its object's size says,
and corrects that with a kernel of its own over the cells' features. `levels_of` and `grow` have twins for training.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np

from foveal.base.pictures import Picture, Resizable
from foveal.labels import masks
from foveal.labels.labels import Labels, Object, Objects
from foveal.labels.masks import Rle, Size
from foveal.predict.network import STRIDES, Network
from foveal.predict.stitch import MOST_CLAIMED, MOST_MARGIN, Piece, stitched
from foveal.predict.tiles import CELL, Mosaic, Tile, class_map, tile_outputs

EMBEDDING = 8
CHANNELS = (1, 2, 2, 1, EMBEDDING, EMBEDDING * len(STRIDES))
"""How many of a level's channels each field of `Level` takes."""
HEAT_BIAS = -3  # an untrained network proposes no root
FOREGROUND_BIAS = 2  # an untrained root claims the cells that vote near it
VOTE_STEP = 2  # cells that a vote moves for each unit of the network's output
MOST_LOG_SPREAD = 6  # 400 pixels, more than any object in a tile
SPREAD_SLACK = 2  # pixels added to a spread, since even a tiny object's votes scatter that far

AP_MIN_SCORE = 0.01
"""The lowest score that is kept. Average precision is taken over all that is kept."""
_LEAST_HEAT = math.log(0.08 / (1 - 0.08))  # the logit of 8%
_ROOTS_PER_LEVEL = 400
_DOUBT_PENALTY = 2  # times the log of a root's score, so that a doubtful mask takes no pixels from a sure one


@dataclass(frozen=True, eq=False, kw_only=True)
class PyramidLabels(Labels):
    """The objects of an image, best first, with the semantic logits."""

    roots: np.ndarray
    """[N, 3] of where each object started: x and y in the image's own pixels, and the level's stride."""

    @functools.cached_property
    def class_map(self) -> np.ndarray:
        """[H, W] of each pixel's likeliest class by the semantic logits."""
        assert self.logits is not None
        return class_map(self.logits, self.size)


Maps = TypeVar("Maps")


class Level(NamedTuple, Generic[Maps]):
    """What the cells of one level say, as maps [C, H, W]. Positions and sizes are x, y in working pixels."""

    heat: Maps
    """The logit that an object is centred here."""
    vote: Maps
    """Where the centre of this cell's object is."""
    log_spread: Maps
    """The log of the standard deviation of that object's pixels."""
    foreground: Maps
    embedding: Maps
    kernels: Maps
    """A root here would weigh each level's embedding by these."""


class Root(NamedTuple):
    level: int
    row: int
    column: int


def find_objects(network: Network, image: Resizable, working: Size, things: Sequence[int]) -> PyramidLabels:
    """The objects of an image that is seen at the `working` size. `things` are the classes that have objects."""
    mosaic = Mosaic((0, 0, *working)) if isinstance(image, Picture) else None  # a whole map's logits would not fit
    pieces: list[Piece] = []
    for tile, (logits, *cells, log_sharpness) in tile_outputs(network, image, working):
        if mosaic:
            mosaic.add(tile, logits)
        known = [each for each in things if each < len(logits)]
        pieces += _pieces(_proposals(levels_of(cells), log_sharpness), logits, known, tile)
    x, y = image.size[0] / working[0], image.size[1] / working[1]
    objects, roots = [], []
    for whole in stitched(pieces, working):
        if masks.area(rle := _mask(whole, x, y, image.size)):
            objects.append(Object.of_rle(whole.class_id, rle, score=round(whole.score, 4)))
            roots.append((whole.root[0] * x, whole.root[1] * y, whole.stride))
    return PyramidLabels(
        image.size,
        objects=Objects.of(objects),
        logits=mosaic.logits() if mosaic else None,
        roots=np.reshape(roots, (-1, 3)),
    )


def levels_of(cells: Sequence[np.ndarray]) -> list[Level[np.ndarray]]:
    """The levels of one image, from each one's channels [C, H, W]. Its votes correct those of the level before."""
    levels: list[Level[np.ndarray]] = []
    offset = np.zeros((2, 1, 1), np.float32)
    for channels, stride in zip(cells, STRIDES, strict=True):
        heat, step, log_spread, foreground, embedding, kernels = np.split(channels, np.cumsum(CHANNELS[:-1]))
        offset = np.stack([cv2.resize(axis, step.shape[:0:-1]) for axis in offset]) + step * (VOTE_STEP * stride)
        vote = offset + (np.indices(step.shape[1:], np.float32)[::-1] + 0.5) * stride
        maps = heat + HEAT_BIAS, vote, log_spread + math.log(stride), foreground, embedding
        levels.append(Level._make([*map(np.ascontiguousarray, maps), kernels]))
    return levels


def grow(levels: list[Level[np.ndarray]], root: Root, log_sharpness: np.ndarray) -> np.ndarray:
    """The logits [H, W] of one root's mask at the finest level. One root's maps fit in the CPU's cache."""
    own = Level[np.ndarray]._make(maps[:, root.row, root.column] for maps in levels[root.level])
    reach = 1 / (np.exp(own.log_spread.clip(0, MOST_LOG_SPREAD)) + SPREAD_SLACK)
    kernels = own.kernels.reshape(len(levels), EMBEDDING)
    pyramid: list[np.ndarray] = []
    for number, level in enumerate(levels[root.level :], start=root.level):
        across, down = (np.square((level.vote[axis] - own.vote[axis]) * reach[axis]) for axis in (0, 1))
        affinity = np.einsum("c,chw->hw", kernels[number], level.embedding)  # `@` would wake BLAS's threads
        distance = math.exp(log_sharpness[number]) * np.log(across + down + 1)
        logits = level.foreground[0] + FOREGROUND_BIAS + affinity - distance
        pyramid.append((logits + cv2.resize(pyramid[-1], logits.shape[::-1])) / 2 if pyramid else logits)
    return pyramid[-1]


def _peaks(levels: list[Level[np.ndarray]]) -> Iterator[Root]:
    """The hottest cells of each level, among those that no neighbour exceeds."""
    for number, level in enumerate(levels):
        heat = level.heat[0]
        rows, columns = np.nonzero((heat > _LEAST_HEAT) & (heat == cv2.dilate(heat, np.ones((3, 3), np.uint8))))
        for at in np.argsort(-heat[rows, columns], kind="stable")[:_ROOTS_PER_LEVEL]:
            yield Root(number, int(rows[at]), int(columns[at]))


class _Proposal(NamedTuple):
    root: Root
    score: float
    logits: np.ndarray
    """[H, W] over the whole tile."""
    window: tuple[slice, slice]
    """The index of the cells around its mask."""


def _proposals(levels: list[Level[np.ndarray]], log_sharpness: np.ndarray) -> list[_Proposal]:
    """The roots' masks, best first, without those that better ones mostly cover."""
    proposals = []
    for root in _peaks(levels):
        logits = grow(levels, root, log_sharpness)
        window = _window(logits)
        if len(inside := logits[window][logits[window] > 0]):
            heat = levels[root.level].heat[0, root.row, root.column]
            proposals.append(_Proposal(root, float(_sigmoid(heat) * _sigmoid(inside).mean()), logits, window))
    kept = []
    claimed = np.zeros(levels[-1].heat.shape[1:], bool)
    for each in sorted(proposals, key=lambda each: -each.score):
        inside = each.logits[each.window] > 0
        if np.count_nonzero(claimed[each.window] & inside) / np.count_nonzero(inside) < MOST_CLAIMED:
            claimed[each.window] |= inside
            kept.append(each)
    return kept


def _margins(proposals: list[_Proposal]) -> Iterator[np.ndarray]:
    """For each proposal, by how much it beats both the background and its best rival, within its window."""
    bids = [each.logits + _DOUBT_PENALTY * math.log(each.score) for each in proposals]
    best = second = np.array(-np.inf, np.float32)
    for bid in bids:
        second = np.maximum(second, np.minimum(best, bid))
        best = np.maximum(best, bid)
    for (_, _, logits, window), bid in zip(proposals, bids, strict=True):
        rival = np.where(bid[window] == best[window], second[window], best[window])
        yield np.minimum(logits[window], bid[window] - rival).clip(-MOST_MARGIN, MOST_MARGIN)


def _pieces(proposals: list[_Proposal], semantic: np.ndarray, things: list[int], tile: Tile) -> Iterator[Piece]:
    """The objects of one tile. Each has the cells that it wins, and the class that those cells support."""
    for (root, score, logits, window), margin in zip(proposals, _margins(proposals), strict=True):
        won = margin > 0
        if not won.any():
            continue
        support = _softmax(semantic[:, *window][:, won])[things].mean(1)
        kept_share = np.count_nonzero(won) / np.count_nonzero(logits[window] > 0)
        score = round(float(score * math.sqrt(support.max()) * kept_share), 4)
        if score >= AP_MIN_SCORE:
            stride = STRIDES[root.level]
            place = tile.box[0] + (root.column + 0.5) * stride, tile.box[1] + (root.row + 0.5) * stride
            rows, columns = _window(margin)
            left = tile.box[0] // CELL + window[1].start + columns.start
            top = tile.box[1] // CELL + window[0].start + rows.start
            part = margin[rows, columns]
            box = left, top, left + part.shape[1], top + part.shape[0]
            yield Piece(things[support.argmax()], score, place, stride, tile, box, part)


def _window(values: np.ndarray) -> tuple[slice, slice]:
    """The index of the box that holds a map's positive cells and their neighbours."""
    left, top, width, height = cv2.boundingRect((values > 0).view(np.uint8))
    return np.s_[max(0, top - 1) : top + height + 1, max(0, left - 1) : left + width + 1]


def _mask(whole: Piece, x: float, y: float, size: Size) -> Rle:
    """An object's mask in an image that is `x` and `y` times the working size. Only its box is enlarged."""
    first_x, first_y, end_x, end_y = CELL * np.array(whole.box) * (x, y, x, y)
    left, top, right, bottom = map(round, (first_x, first_y, end_x, end_y))
    to_patch = np.array(
        [[CELL * x, 0, first_x + CELL * x / 2 - left - 0.5], [0, CELL * y, first_y + CELL * y / 2 - top - 0.5]]
    )
    patch_size = max(1, right - left), max(1, bottom - top)
    patch = cv2.warpAffine(whole.margin, to_patch, patch_size, borderMode=cv2.BORDER_REPLICATE)
    return masks.from_patch(patch > 0, left, top, size)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(0))
    return odds / odds.sum(0)
