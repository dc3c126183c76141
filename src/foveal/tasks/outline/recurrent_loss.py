"""What the recurrent model learns by: smoothed cross-entropy, and then its own IoU."""

import functools
import itertools

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.task import Objective
from foveal.predict.crops import filled_iou
from foveal.tasks.outline.decoding import Drawn, choose, draw, forced_logits, shifted
from foveal.tasks.outline.recurrent import FINE, REACH, SHIFTS, RecurrentNetwork, Seen, as_xy

Batch = dict[str, Tensor]
_OFFSET_WEIGHT = 0.5
_SAMPLES = 3
"""Polygons drawn for each object in the self-critical stage. They share one pass of the encoder."""


def targets(polygon: np.ndarray, grid: int, length: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """A polygon in unit coordinates as `length` cells from a random first vertex, padded with the end token."""
    points = np.roll(np.clip(polygon, 0, 1 - 1e-6), generator.integers(len(polygon)), axis=0)
    places = (points * grid).astype(int)
    _, firsts = np.unique(places, axis=0, return_index=True)
    points, places = points[np.sort(firsts)], places[np.sort(firsts)]
    edges, vertices = np.zeros((2, grid, grid), np.float32)
    cv2.polylines(edges, [places.astype(np.int32)], True, 1.0)
    vertices[places[:, 1], places[:, 0]] = 1

    # The offsets must mend cells that are off by one, as predicted ones often are.
    near = np.clip(np.floor(points * grid + generator.normal(0, 0.45, points.shape)), places - 1, places + 1)
    near = np.clip(near, 0, grid - 1).astype(int)
    shifts = np.round(points * grid * FINE).astype(int) - FINE * near - FINE // 2 + REACH

    def padded(xy: np.ndarray, side: int, fill: int) -> np.ndarray:
        return np.pad(xy[:, 1] * side + xy[:, 0], (0, length - len(xy)), constant_values=fill)

    return {
        "cells": padded(places, grid, grid * grid),
        "near_cells": padded(near, grid, grid * grid),
        "shifts": padded(shifts, SHIFTS, 0),
        "length": np.array(len(places)),
        "edges": edges,
        "vertices": vertices,
    }


def smoothed(indices: Tensor, side: int) -> Tensor:
    """Distributions [N, side²]: 1 on the true cell and 0.5 on its four neighbours, normalised."""
    everywhere = as_xy(torch.arange(side * side, device=indices.device), side)
    distances = (as_xy(indices, side)[:, None] - everywhere).abs().sum(dim=2)
    return F.normalize((1 - distances / 2).clamp_min(0), p=1, dim=1)


def teacher_forcing(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    seen = network(batch["image"])
    return {"cells": _cells_loss(network, seen, batch), **_map_losses(seen, batch)}


def joint(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    seen = network(batch["image"])
    return {"cells": _cells_loss(network, seen, batch), "offsets": _offsets_loss(network, seen, batch)}


def supervised(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    """Every part at once, for a model that has been through the stages."""
    seen = network(batch["image"])
    decoders = {"cells": _cells_loss(network, seen, batch), "offsets": _offsets_loss(network, seen, batch)}
    return decoders | _map_losses(seen, batch)


def _map_losses(seen: Seen, batch: Batch) -> dict[str, Tensor]:
    maps = (("edges", seen.edges, 4), ("vertices", seen.vertices, 10))
    return {name: weight * F.binary_cross_entropy_with_logits(logits, batch[name]) for name, logits, weight in maps}


def _offsets_loss(network: RecurrentNetwork, seen: Seen, batch: Batch) -> Tensor:
    lengths, longest = batch["length"], int(batch["length"].max())
    logits = network.offsets(network.offsets.encode(seen), batch["near_cells"][:, :longest], lengths)
    live = torch.arange(longest, device=lengths.device) < lengths[:, None]
    losses = F.cross_entropy(logits[live], smoothed(batch["shifts"][:, :longest][live], SHIFTS), reduction="none")
    return _OFFSET_WEIGHT * (losses / lengths.repeat_interleave(lengths)).sum() / len(lengths)


def _cells_loss(network: RecurrentNetwork, seen: Seen, batch: Batch) -> Tensor:
    """The mean over objects of the mean over their steps."""
    lengths, end = batch["length"], network.decoder.end
    logits, places = forced_logits(network.decoder, seen.features, batch["cells"], lengths)
    following = F.pad(batch["cells"], (0, 1), value=end)[places[:, 0], places[:, 1] + 1]
    is_end = (following == end)[:, None]
    wanted = torch.cat([smoothed(following, network.grid) * ~is_end, is_end], dim=1)
    return (F.cross_entropy(logits, wanted, reduction="none") / lengths[places[:, 0]]).sum() / len(lengths)


def self_critical(sampled: Tensor, greedy: Tensor, log_probability: Tensor) -> dict[str, Tensor]:
    """Makes a sample likelier by as much as its reward passes the greedy choice's."""
    loss = -((sampled - greedy) * log_probability).mean()
    return {"loss": loss, "_sampled_iou": sampled.mean(), "_greedy_iou": greedy.mean()}


def rewards(network: RecurrentNetwork, temperatures: tuple[float, float], lr: float) -> list[Objective]:
    """The self-critical objectives: the two decoders take turns, each with an optimiser of its own."""
    shifters = [*network.offsets.lstm.parameters(), *network.offsets.output.parameters(), network.offsets.prior]
    turns = (("vertices", reward_vertices, list(network.decoder.parameters())), ("offsets", reward_offsets, shifters))
    return [
        Objective(functools.partial(loss, temperature=temperature), parameters, name, lr=lr, weight_decay=0)
        for (name, loss, parameters), temperature in zip(turns, temperatures, strict=True)
    ]


def reward_vertices(network: RecurrentNetwork, batch: Batch, temperature: float) -> dict[str, Tensor]:
    """The vertex decoder's turn. The offsets stay greedy, so that the reward speaks of the cells alone."""
    with torch.no_grad():
        seen = network(batch["image"])
        fine, first = network.offsets.encode(seen), seen.vertices.flatten(1).argmax(dim=1)
    trail = network.decoder.begin(seen.features)
    again = torch.arange(len(first), device=first.device).repeat(_SAMPLES)
    sampled = draw(network.decoder, trail.rows(again), first[again], temperature)
    with torch.no_grad():
        greedy = draw(network.decoder, trail, first)
        rewards = [
            iou(network, drawn, network.offsets(maps, drawn.cells, drawn.lengths).argmax(dim=2), batch["mask"])
            for drawn, maps in ((sampled, fine[again]), (greedy, fine))
        ]
    return self_critical(rewards[0], rewards[1][again], sampled.log_probability)


def reward_offsets(network: RecurrentNetwork, batch: Batch, temperature: float) -> dict[str, Tensor]:
    """The offset decoder's turn, on greedy cells."""
    with torch.no_grad():
        seen = network(batch["image"])
        fine = network.offsets.encode(seen)
        drawn = draw(network.decoder, network.decoder.begin(seen.features), seen.vertices.flatten(1).argmax(dim=1))
    logits = network.offsets(fine, drawn.cells, drawn.lengths)
    live = drawn.cells != network.decoder.end
    shifts, log_probability = choose(logits.expand(4 * _SAMPLES, -1, -1, -1), temperature)
    sampled = torch.stack([iou(network, drawn, each, batch["mask"]) for each in shifts])
    greedy = iou(network, drawn, logits.argmax(dim=2), batch["mask"])
    return self_critical(sampled, greedy, (log_probability * live).sum(dim=2))


def iou(network: RecurrentNetwork, drawn: Drawn, shifts: Tensor, masks: Tensor) -> Tensor:
    """Of each polygon with its mask, in the crop. More polygons than `masks` [B, S, S] take them in turn again."""
    truths, polygons = masks.cpu().numpy() > 127, shifted(network, drawn, shifts)
    return torch.tensor(list(map(filled_iou, polygons, itertools.cycle(truths))), device=masks.device)
