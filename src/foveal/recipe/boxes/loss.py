"""The losses of both stages. No shape depends on a value on the device, so no GPU is waited for."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.recipe.boxes import rotation
from foveal.recipe.boxes.data import IGNORED
from foveal.recipe.boxes.network import STRIDES, Cells
from foveal.recipe.boxes.overlaps import area, distance_iou, intersection, iou
from foveal.recipe.boxes.refiner import reaches

_REACH = 2
"""An object's candidates lie within this many cells of its centre on each level, so the work is linear in objects."""
_LEAST_HALF_SIDE = 6
"""A tiny box is grown to this for choosing candidates, or no cell's centre might lie in it."""
_POSITIVES = 10
_ROUGH_BOX_WEIGHT = 2.5
_ROUGH_ANGLE_WEIGHT = 1.0

_PROPOSALS = 24
_OWN_PROPOSALS = 6
"""Of a crop's proposals, this many are the cells' own, false alarms among them. The rest are jittered objects."""
_ROTATED_PROPOSALS, _OWN_ROTATED_PROPOSALS = 32, 18
_DRAWN_BY = 0.3
"""Rotated objects come in crowds, whose best cells are all right. So their cells are drawn by lot, with odds of this
power of the score, and the refiner learns to tell a part of an object from the whole."""
_JITTER = (0.04, 0.28)
"""The range of the deviation by which an edge is moved, as a share of the box's side."""
_JITTER_PIXELS = 6
"""A box is jittered as if it were this much larger, since the cells are no more exact on a tiny one."""
_JITTER_RADIANS = 1.2
"""A square is turned by this many times its jitter. A long box is turned less, as its ends move the more."""
_MOVING_IOU = 0.25
"""A proposal learns to move to an object from this IoU."""
_SCORING_IOU = 0.1
_REFINED_BOX_WEIGHT = 6.0


class Truth(NamedTuple):
    """The objects of a batch. In each crop, those to be found come first, and then those that are `IGNORED`."""

    xyxy: Tensor
    """[B, G, 4], or [B, G, 5] of rotated boxes. The rows that pad a crop are empty boxes."""
    class_id: Tensor

    @property
    def is_wanted(self) -> Tensor:
        return self.class_id != IGNORED


def cell_losses(cells: Cells, truth: Truth) -> dict[str, Tensor]:
    """Each object takes the cells that fit it best, by score and IoU (Feng et al., 2021). They learn that IoU."""
    _, count, classes = cells.logits.shape
    class_id = truth.class_id.clamp_min(0)[..., None]
    with torch.no_grad():
        candidates, is_inside = _candidates(cells, truth)
        overlaps = iou(_rows(cells.xyxy, candidates), truth.xyxy[:, :, None]) * is_inside
        scores = _rows(cells.logits.flatten(1)[..., None], candidates * classes + class_id)[..., 0].sigmoid()
        fitness, best = ((scores.sqrt() * overlaps.square() + 1e-20) * is_inside).topk(_POSITIVES, dim=2)
        chosen, overlaps = candidates.gather(2, best), overlaps.gather(2, best) * (fitness > 0)
        # A cell that two objects chose goes to the one that has fewer as good, or a nested one might be left none.
        claims = overlaps / (overlaps.amax(2, keepdim=True) * area(truth.xyxy)[..., None] ** 0.25 + 1e-12)
        overlaps = overlaps * (claims >= _highest(count, chosen, claims).gather(1, chosen.flatten(1)).view_as(chosen))
        targets = _highest(count * classes, chosen * classes + class_id, overlaps).view_as(cells.logits)
        counts = (targets > 0) | ~_ignored_cells(cells, truth)[..., None]

    total = overlaps.sum().clamp_min(2)
    errors = F.binary_cross_entropy_with_logits(cells.logits, targets, reduction="none")
    misses = 1 - distance_iou(_rows(cells.xyxy, chosen), truth.xyxy[:, :, None])
    losses = {
        "cells": (errors * counts).sum() / total,
        "rough_boxes": _ROUGH_BOX_WEIGHT * (misses * overlaps).sum() / total,
    }
    if cells.codes is not None:
        gaps = (_rows(cells.codes, chosen) - rotation.encoded(truth.xyxy)[:, :, None])[..., 3:].square().sum(3)
        losses["rough_angles"] = _ROUGH_ANGLE_WEIGHT * (gaps * overlaps).sum() / total
    return losses


def _candidates(cells: Cells, truth: Truth) -> tuple[Tensor, Tensor]:
    """The cells [B, G, K] around each object's centre, and whether each lies in the crop and in a wanted object."""
    centres = rotation.centres(truth.xyxy)[:, :, None]
    halves = (truth.xyxy[..., None, 2:4] - centres).clamp_min(_LEAST_HALF_SIDE)
    steps = torch.arange(-_REACH, _REACH + 1, device=centres.device)
    indices, is_inside, first = [], [], 0
    for stride, (rows, columns) in zip(STRIDES, cells.shapes, strict=True):
        places = (centres / stride).long() + torch.cartesian_prod(steps, steps)
        column, row = places[..., 0].clamp(0, columns - 1), places[..., 1].clamp(0, rows - 1)
        offsets = (places + 0.5) * stride - centres
        if rotation.is_rotated(truth.xyxy):
            offsets = torch.stack(rotation.turned(offsets[..., 0], offsets[..., 1], -truth.xyxy[..., 4:]), dim=3)
        is_in_object = (offsets.abs() < halves).all(3)
        is_inside.append(is_in_object & (column == places[..., 0]) & (row == places[..., 1]))
        indices.append(first + row * columns + column)
        first += rows * columns
    return torch.cat(indices, dim=2), torch.cat(is_inside, dim=2) & truth.is_wanted[..., None]


def _ignored_cells(cells: Cells, truth: Truth) -> Tensor:
    """Whether each cell [B, A] lies in an ignored box, or in the upright box around a rotated one."""
    xyxy = rotation.around(truth.xyxy)

    def is_within(axis: int, count: int, stride: int) -> Tensor:
        places = (torch.arange(count, device=truth.xyxy.device) + 0.5) * stride
        is_between = (xyxy[..., axis, None] < places) & (places < xyxy[..., axis + 2, None])
        return (is_between & ~truth.is_wanted[..., None]).float()

    levels = zip(STRIDES, cells.shapes, strict=True)
    boxes = [is_within(1, rows, stride).mT @ is_within(0, columns, stride) for stride, (rows, columns) in levels]
    return torch.cat([each.flatten(1) for each in boxes], dim=1) > 0


@torch.no_grad()
def proposals(cells: Cells, truth: Truth, side: int) -> Tensor:
    """The boxes [B, R, 4 or 5] that the refiner learns on. In a crop with no object, all are the cells' own."""
    best, is_peak = cells.peaks()
    count, own_count = _PROPOSALS, _OWN_PROPOSALS
    if rotation.is_rotated(truth.xyxy):
        count, own_count, best = _ROTATED_PROPOSALS, _OWN_ROTATED_PROPOSALS, best**_DRAWN_BY * torch.rand_like(best)
    own = _rows(cells.xyxy, (best * is_peak).topk(min(count, best.shape[1]), dim=1).indices)
    wanted = truth.is_wanted.sum(1, keepdim=True)
    objects = _rows(truth.xyxy, (torch.rand_like(own[..., 0]) * wanted).long().clamp_max(truth.xyxy.shape[1] - 1))
    is_own = (torch.arange(own.shape[1], device=own.device) < own_count) | (wanted == 0)
    xyxy = torch.where(is_own[..., None], own, _jittered(objects))
    if rotation.is_rotated(xyxy):  # a window may have any of its sides on top
        xyxy = rotation.with_quarter_turns(xyxy, torch.randint_like(xyxy[..., 4:], 4))
    else:
        xyxy = xyxy.clamp(0, side)
    corner, opposite, angle = xyxy.tensor_split([2, 4], dim=2)
    return torch.cat([corner, torch.maximum(opposite, corner + _LEAST_HALF_SIDE / 2), angle], dim=2)


def _jittered(xyxy: Tensor) -> Tensor:
    sides = rotation.sides(xyxy) + _JITTER_PIXELS
    noise = torch.randn_like(xyxy[..., :4]) + torch.randn_like(sides).repeat(1, 1, 2) / 2  # edges often err together
    strength = torch.empty_like(xyxy[..., :1]).uniform_(*_JITTER)
    edges = xyxy[..., :4] + sides.repeat(1, 1, 2) * noise * strength
    if not rotation.is_rotated(xyxy):
        return edges
    squareness = (sides.amin(2, keepdim=True) / sides.amax(2, keepdim=True)).sqrt()
    angle = _JITTER_RADIANS * squareness * strength * torch.randn_like(strength)
    return rotation.out_of_frame(torch.cat([edges, angle], dim=2), xyxy)


def refiner_losses(proposed: Tensor, logits: Tensor, refined: Tensor, truth: Truth) -> dict[str, Tensor]:
    """A proposal moves to the object that it overlaps most, and scores the IoU that it then has with it."""
    with torch.no_grad():
        shared = intersection(proposed[:, :, None], truth.xyxy[:, None])
        overlaps = iou(proposed[:, :, None], truth.xyxy[:, None]) * truth.is_wanted[:, None]
        overlap, nearest = overlaps.max(2)
        objects = _rows(truth.xyxy, nearest)
        # One box may be labelled with several classes.
        is_own = ((overlaps == overlap[..., None]) & (overlaps > _SCORING_IOU)).float()
        class_id = truth.class_id.clamp_min(0)[:, None].expand_as(is_own)
        targets = torch.zeros_like(logits).scatter_reduce(2, class_id, is_own, "amax")
        targets = targets * iou(refined, objects)[..., None]
        moves = overlap > _MOVING_IOU
        is_ignored = ~moves & ((shared * ~truth.is_wanted[:, None]).amax(2) > area(proposed) / 2)

    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(2)
    boxes = _REFINED_BOX_WEIGHT * (_misses(refined, objects, proposed) * moves).sum() / moves.sum().clamp_min(1)
    return {"scores": (errors * ~is_ignored).mean(), "boxes": boxes}


def _misses(refined: Tensor, objects: Tensor, proposed: Tensor) -> Tensor:
    """How far the edges [B, R] are off, in halves of the proposal's window. A turn counts by how far it moves them."""
    gaps, reach = rotation.in_frame(refined, proposed) - rotation.in_frame(objects, proposed), reaches(proposed)
    misses = (gaps[..., :4] / reach.repeat(1, 1, 2)).abs().mean(2)
    if not rotation.is_rotated(proposed):
        return misses
    return misses + gaps[..., 4].abs() * (rotation.sides(proposed).flip(2) / 4 / reach).mean(2)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """[B, ..., C] of the rows of each crop's table [B, N, C] at its `indices` [B, ...]."""
    return table.gather(1, indices.flatten(1)[..., None].expand(-1, -1, table.shape[2])).view(*indices.shape, -1)


def _highest(count: int, indices: Tensor, values: Tensor) -> Tensor:
    """[B, count] of the highest of a crop's `values` at each index, or 0."""
    return values.new_zeros(len(values), count).scatter_reduce(1, indices.flatten(1), values.flatten(1), "amax")
