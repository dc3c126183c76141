"""What the recurrent model learns from labelled polygons by: smoothed cross-entropy."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.tasks.outline.network import Batch, Targets
from foveal.tasks.outline.recurrent import FINE, REACH, SHIFTS, Encoded, RecurrentNetwork, as_xy, forced_logits

_OFFSET_WEIGHT = 0.5


def targets(polygon: np.ndarray, grid: int, length: int, generator: np.random.Generator) -> Targets:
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

    sequences = padded(places, grid, grid * grid), padded(near, grid, grid * grid), padded(shifts, SHIFTS, 0)
    return Targets(*map(torch.as_tensor, (*sequences, len(places), edges, vertices)))


def smoothed(indices: Tensor, side: int) -> Tensor:
    """Distributions [N, side²]: 1 on the true cell and 0.5 on its four neighbours, normalised."""
    everywhere = as_xy(torch.arange(side * side, device=indices.device), side)
    distances = (as_xy(indices, side)[:, None] - everywhere).abs().sum(dim=2)
    return F.normalize((1 - distances / 2).clamp_min(0), p=1, dim=1)


def teacher_forcing(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    assert batch.targets
    encoded = network(batch.image)
    return {"cells": _cells_loss(network, encoded, batch.targets), **map_losses(encoded, batch.targets)}


def joint(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    assert batch.targets
    return _decoder_losses(network, network(batch.image), batch.targets)


def supervised(network: RecurrentNetwork, batch: Batch) -> dict[str, Tensor]:
    """The losses of every part at once, for a model that has been through the stages."""
    assert batch.targets
    encoded = network(batch.image)
    return _decoder_losses(network, encoded, batch.targets) | map_losses(encoded, batch.targets)


def _decoder_losses(network: RecurrentNetwork, encoded: Encoded, truth: Targets) -> dict[str, Tensor]:
    return {"cells": _cells_loss(network, encoded, truth), "offsets": _offsets_loss(network, encoded, truth)}


def map_losses(encoded: Encoded, truth: Targets) -> dict[str, Tensor]:
    return {
        "edges": 4 * F.binary_cross_entropy_with_logits(encoded.edges, truth.edges),
        "vertices": 10 * F.binary_cross_entropy_with_logits(encoded.vertices, truth.vertices),
    }


def _offsets_loss(network: RecurrentNetwork, encoded: Encoded, truth: Targets) -> Tensor:
    lengths = truth.length
    longest = int(lengths.max())
    logits = network.offsets(network.offsets.encode(encoded), truth.near_cells[:, :longest], lengths)
    live = torch.arange(longest, device=lengths.device) < lengths[:, None]
    losses = F.cross_entropy(logits[live], smoothed(truth.shifts[:, :longest][live], SHIFTS), reduction="none")
    return _OFFSET_WEIGHT * (losses / lengths.repeat_interleave(lengths)).sum() / len(lengths)


def _cells_loss(network: RecurrentNetwork, encoded: Encoded, truth: Targets) -> Tensor:
    """The mean over objects of the mean over their steps."""
    lengths = truth.length
    end = network.decoder.end
    logits, places = forced_logits(network.decoder, encoded.features, truth.cells, lengths)
    following = F.pad(truth.cells, (0, 1), value=end)[places[:, 0], places[:, 1] + 1]
    is_end = (following == end)[:, None]
    wanted = torch.cat([smoothed(following, network.grid) * ~is_end, is_end], dim=1)
    return (F.cross_entropy(logits, wanted, reduction="none") / lengths[places[:, 0]]).sum() / len(lengths)
