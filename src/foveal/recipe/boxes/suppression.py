"""From a detector's cells to final boxes, in tensor operations that export with the network."""

import torch
from torch import Tensor

from foveal.predict.boxes import LEAST_SCORE
from foveal.recipe.boxes.overlaps import area, iou
from foveal.recipe.boxes.rotation import decoded, encoded, is_rotated

MOST_CANDIDATES = 4096
"""The most boxes of one input that are compared, since memory grows with its square. That is one for every 10×10
pixels of a whole tile. Rotated boxes get half as many, as a pair of them takes four times the memory."""
_CLASSES_OF_A_CELL = 2
"""A cell proposes its likeliest classes only, so that the work does not grow with the number of classes."""
_DUPLICATE_IOU = 0.7
"""Boxes of a class that overlap this much are of one object. It gets their mean, as each cell's guess is noisy."""
_FADING_IOU = 0.7
"""A box that overlaps a better one less may be a neighbour or a duplicate. At this IoU its score would fall to 1/e."""
_FULL_SUPPORT = 4.0
_SUPPORT_POWER = 0.25
"""A rotated box loses score by this power until its duplicates' scores add up to that. Few cells agree on a fault."""
_TINY = 1e-20


def final_boxes(scores: Tensor, xyxy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each object once, from the cells' scores [B, A, classes] and boxes [B, A, 4] in shares of the image's sides.

    Gives boxes [B, N, 4], scores [B, N] and classes [B, N], best first. N is the most objects of any image, or 1.
    Rows of zeros fill the rest. Rotated boxes have a column more, and are in pixels, since shares would bend them.
    """
    limit = MOST_CANDIDATES // 2 if is_rotated(xyxy) else MOST_CANDIDATES
    _, cells = _likeliest(scores.amax(2), limit)
    of_cells, classes = _rows(scores, cells).topk(min(_CLASSES_OF_A_CELL, scores.shape[2]), dim=2)
    score, candidates = _likeliest(of_cells.flatten(1), limit)
    class_id = classes.flatten(1).gather(1, candidates)
    xyxy = _rows(xyxy, cells.gather(1, candidates // classes.shape[2]))

    # Two rounds of Cluster-NMS (Zheng et al., 2020): in the second, a box that was dropped drops no other.
    overlaps, has_area = _overlaps(xyxy, class_id)
    with_better = overlaps.tril(-1)
    is_kept = with_better.amax(2) < _DUPLICATE_IOU
    is_kept = ((with_better * is_kept[:, None]).amax(2) < _DUPLICATE_IOU) & has_area
    highest = (with_better * is_kept[:, None]).amax(2)
    votes = torch.cat([encoded(xyxy), torch.ones_like(xyxy[..., :1])], dim=2) * score.square()[..., None]
    agreement = overlaps * (overlaps >= _DUPLICATE_IOU)
    sums = agreement @ votes

    fading = torch.exp(-(highest / _FADING_IOU).square())  # soft suppression (Bodla et al., 2017)
    if is_rotated(xyxy):
        support = (agreement * score[:, None]).sum(2)
        fading = fading * (support / _FULL_SUPPORT).clamp_max(1) ** _SUPPORT_POWER
    score, kept = _likeliest(score * is_kept * fading, limit)
    sums, is_object = _rows(sums, kept), score > 0
    xyxy = decoded(sums[..., :-1] / sums[..., -1:].clamp_min(_TINY))
    return xyxy * is_object[..., None], score, class_id.gather(1, kept) * is_object


def _likeliest(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The scores [B, K] that reach `LEAST_SCORE`, best first and then zeros, and their places in `scores` [B, N].

    K follows the data, so that an ordinary image costs little.
    """
    most = (scores >= LEAST_SCORE).sum(1).amax(0).clamp_min(1)
    # The count is a shape. As a value, from `item`, it made OpenVINO 2026.5 give NaN in the layers of DINOv2.
    count = (torch.arange(limit, device=scores.device) < most).nonzero().shape[0]
    torch._check(count >= 1)
    torch._check(count <= scores.shape[1])
    best, places = scores.topk(count, dim=1)
    return best * (best >= LEAST_SCORE), places


def _rows(table: Tensor, places: Tensor) -> Tensor:
    """The rows [B, K, D] of `table` [B, N, D] at `places` [B, K]."""
    return table.gather(1, places[..., None].expand(-1, -1, table.shape[2]))


def _overlaps(xyxy: Tensor, class_id: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU [B, K, K] of each two boxes, which is 0 between classes, and whether each box [B, K] has an area."""
    if is_rotated(xyxy):
        return iou(xyxy[:, :, None], xyxy[:, None]) * (class_id[..., None] == class_id[:, None]), area(xyxy) > 0
    left, top, right, bottom = xyxy.unbind(2)
    left, right = left + class_id, right + class_id  # each class has an image of its own, side by side

    def shared(start: Tensor, end: Tensor) -> Tensor:
        return (torch.minimum(end[..., None], end[:, None]) - torch.maximum(start[..., None], start[:, None])).relu()

    own = (right - left).relu() * (bottom - top).relu()
    both = shared(left, right) * shared(top, bottom)
    return both / (own[..., None] + (own + _TINY)[:, None] - both), own > 0
