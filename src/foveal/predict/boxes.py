"""From the boxes that a detector gives for each tile to an image's objects: join what the tiles saw."""

from collections.abc import Sequence

import numpy as np

from foveal.base.pictures import Resizable
from foveal.labels import boxes
from foveal.labels.labels import Objects
from foveal.labels.masks import Size
from foveal.predict.network import Network
from foveal.predict.stitch import across_tiles
from foveal.predict.tiles import Tile, tile_outputs

BOX_OUTPUTS = ("boxes", "scores", "class_ids", "min_score")
"""The names of a detector's outputs."""
LEAST_SCORE = 0.01
"""The lowest score that is kept. Average precision is taken over all that is kept."""
SCORE_STEPS = 10_000
"""Scores and thresholds are rounded to one part in this many."""
_JOINING_IOU = 0.4
"""Two tiles saw one object from this IoU where they overlap. It is low, as a cut object's box is rough."""
_CUT_MARGIN = 8
"""A box that ends within this many pixels of another tile's part of the image may be cut short."""
_SURE_SHARE = 0.25
"""A piece has no say in its object's box if it scores under this share of the best piece."""


def find_boxes(network: Network, image: Resizable, working: Size) -> Objects:
    """The objects of an image that is seen at the `working` size, best first, in the image's own pixels."""
    tiles, found = [], []
    for tile, (shares, score, class_id, _) in tile_outputs(network, image, working):
        corner, opposite = np.reshape(tile.box, (2, 2))
        tiles.append(tile)
        xyxy = shares * np.tile(opposite - corner, 2) + np.tile(corner, 2)
        found.append((class_id[score > 0], xyxy[score > 0], score[score > 0]))
    class_id, xyxy, score = found[0] if len(tiles) == 1 else _joined(found, tiles, working)
    own_xyxy = (xyxy * np.tile(np.divide(image.size, working), 2)).round(2)
    order = np.argsort(-score, kind="stable")
    objects = Objects(class_id, own_xyxy, score=(score.astype(float) * SCORE_STEPS).round() / SCORE_STEPS)
    return objects.taken(order[boxes.areas(own_xyxy)[order] > 0])


Found = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The classes [N], boxes [N, 4] and scores [N] of objects, in working pixels of the whole image."""


def _joined(found: Sequence[Found], tiles: Sequence[Tile], working: Size) -> Found:
    """Each object once. It has the box of the best tile that shows it whole, or else the box around its pieces."""
    class_id, xyxy, score = map(np.concatenate, zip(*found, strict=True))
    tile_of = np.repeat(range(len(tiles)), [len(each[0]) for each in found])
    windows, cores = np.array([(tile.box, tile.core) for tile in tiles])[tile_of].swapaxes(0, 1)
    is_at_edge = ((np.abs(xyxy - windows) < _CUT_MARGIN) & (windows != (0, 0, *working))).any(1)

    ones, others = boxes.touching(xyxy, xyxy)
    is_possible = (tile_of[ones] < tile_of[others]) & (class_id[ones] == class_id[others])
    ones, others = ones[is_possible], others[is_possible]
    overlaps = boxes.paired_iou(*(_within(xyxy[a], windows[b]) for a, b in ((ones, others), (others, ones))))
    # Sure pieces are joined first, so that a doubtful duplicate never takes the place of one.
    strengths = overlaps * np.minimum(score[ones], score[others])
    matches = (each[overlaps >= _JOINING_IOU].tolist() for each in (strengths, ones, others))

    leaders = []
    for group in map(np.array, across_tiles(tile_of.tolist(), zip(*matches, strict=True))):
        sure = group[score[group] >= _SURE_SHARE * score[group].max()]
        around = np.hstack([xyxy[sure, :2].min(0), xyxy[sure, 2:].max(0)])
        # A cut piece may stop short of its tile's edge, but then another tile sees the object go on past that.
        goes_on = (np.abs(around - _within(around, windows[sure])) > _CUT_MARGIN).any(1)
        whole = sure[~is_at_edge[sure] & ~goes_on]
        leader = max(whole if len(whole) else sure, key=lambda at: score[at])
        # The tile with the best view of the object's middle must be among those that saw it.
        middle = boxes.centres(xyxy[leader] if len(whole) else around)
        in_core = group[((cores[group, :2] <= middle) & (middle < cores[group, 2:])).all(1)]
        if not len(in_core):
            continue
        if len(whole):
            score[leader] = score[in_core[0]]
        else:
            score[leader], xyxy[leader] = np.average(score[group], weights=boxes.areas(xyxy[group])), around
        leaders.append(leader)
    return class_id[leaders], xyxy[leaders], score[leaders]


def _within(xyxy: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The part of each box that lies in the window of its row."""
    return xyxy.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
