"""From the boxes that a detector gives for each tile to an image's objects: join what the tiles saw."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from foveal.base.pictures import Resizable
from foveal.labels import boxes, polygons, rectangles
from foveal.labels.labels import Objects
from foveal.labels.masks import Size
from foveal.predict.network import Network
from foveal.predict.stitch import across_tiles
from foveal.predict.tiles import Tile, tile_outputs

BOX_OUTPUTS = ("boxes", "scores", "class_ids", "min_score")
"""The names of a detector's first outputs. Any others have a row for each box."""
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


def plain_boxes(outputs: Sequence[np.ndarray]) -> Objects:
    """What a detector's outputs say of one tile, in shares of its sides. Rows that score 0 are padding."""
    xyxy, score, class_id, *_ = outputs
    return Objects(class_id, xyxy, score=score)


def rotated_boxes(outputs: Sequence[np.ndarray]) -> Objects:
    return replace(plain_boxes(outputs), corners=outputs[len(BOX_OUTPUTS)])


def find_boxes(
    network: Network, image: Resizable, working: Size, read: Callable[[Sequence[np.ndarray]], Objects] = plain_boxes
) -> Objects:
    """The objects of an image that is seen at the `working` size, best first, in the image's own pixels."""
    tiles, found = [], []
    for tile, outputs in tile_outputs(network, image, working):
        corner, opposite = np.reshape(tile.box, (2, 2))
        tiles.append(tile)
        found.append(read(outputs).taken(outputs[1] > 0).moved(opposite - corner, corner))
    objects = (found[0] if len(tiles) == 1 else _joined(found, tiles, working)).moved(np.divide(image.size, working))
    if objects.corners is not None:
        is_in_image = boxes.areas(objects.xyxy) > 0  # the network has clipped `xyxy`
        corners = rectangles.rectified(objects.corners)
        objects = replace(objects, corners=corners, xyxy=rectangles.around(corners)).taken(is_in_image)
    assert objects.score is not None
    order = np.argsort(-objects.score, kind="stable")
    objects = _rounded(objects)
    return objects.taken(order[boxes.areas(objects.xyxy)[order] > 0])


def _rounded(objects: Objects) -> Objects:
    """Positions in hundredths of a pixel, and scores in `SCORE_STEPS`."""
    columns = {name: column for name, column in vars(objects).items() if column is not None}
    places = {name: columns[name].round(2) for name in columns.keys() & {"xyxy", "corners", "keypoints"}}
    scores = {
        name: (columns[name].astype(float) * SCORE_STEPS).round() / SCORE_STEPS
        for name in columns.keys() & {"score", "keypoint_score"}
    }
    return replace(objects, **places, **scores)


def _joined(found: Sequence[Objects], tiles: Sequence[Tile], working: Size) -> Objects:
    """Each object once. It is as the best tile that shows it whole saw it, or else it is put together from pieces."""
    names = [name for name, column in vars(found[0]).items() if column is not None]
    columns: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in found]) for name in names}
    objects = Objects(**columns)
    class_id, xyxy, score = objects.class_id, objects.xyxy, objects.score
    assert score is not None
    tile_of = np.repeat(range(len(tiles)), list(map(len, found)))
    windows, cores = np.array([(tile.box, tile.core) for tile in tiles])[tile_of].swapaxes(0, 1)
    is_at_edge = ((np.abs(xyxy - windows) < _CUT_MARGIN) & (windows != (0, 0, *working))).any(1)

    ones, others = boxes.touching(xyxy, xyxy)
    is_possible = (tile_of[ones] < tile_of[others]) & (class_id[ones] == class_id[others])
    ones, others = ones[is_possible], others[is_possible]
    if (corners := objects.corners) is None:
        overlaps = boxes.paired_iou(*(_within(xyxy[a], windows[b]) for a, b in ((ones, others), (others, ones))))
    else:
        shared = _within(windows[ones], windows[others])
        overlaps = rectangles.iou_of_shapes(*(rectangles.shapes(corners[each], shared) for each in (ones, others)))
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
            if corners is not None and len(sure) > 1:
                pieces = rectangles.shapes(corners[sure], windows[sure])
                corners[leader] = polygons.smallest_rectangle(shapely.get_coordinates(pieces))
            if objects.keypoints is not None and objects.keypoint_score is not None:
                surest = sure[objects.keypoint_score[sure].argmax(0)], np.arange(objects.keypoints.shape[1])
                for column in (objects.keypoints, objects.keypoint_score):
                    column[leader] = column[surest]
        leaders.append(leader)
    return objects.taken(np.array(leaders, int))


def _within(xyxy: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The part of each box that lies in the window of its row."""
    return xyxy.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
