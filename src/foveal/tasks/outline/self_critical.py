"""Learning from the IoU of the recurrent model's own polygons, with credit for each vertex.

The model draws each polygon greedily. At every step, other choices are sampled from it, and each is rewarded by the
IoU of the polygon with just that choice changed. The step's other samples are the baseline. A whole sampled polygon
costs a pass of the decoder and gives one number for forty choices. These cost a fill each, and give a number a choice.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from foveal.labels import masks, polygons
from foveal.labels.masks import Rle
from foveal.tasks.outline.config import TEMPERATURE
from foveal.tasks.outline.network import Batch
from foveal.tasks.outline.recurrent import SHIFTS, RecurrentNetwork, draw
from foveal.tasks.outline.recurrent_loss import map_losses

_SAMPLES = 8
"""The number of choices that are sampled at each step."""
VERTEX_PRICE = 0.001
"""The IoU that a vertex must win. For free, a step back along the outline would be as good as a step forward."""
_CELL_ENTROPY = 0.002
_SHIFT_ENTROPY = 0.001
"""The IoU that a nat of entropy is worth. Without it the samples narrow to the greedy choice, and learning fades."""
_REWARD_WEIGHT = 10.0
_MAPS_WEIGHT = 0.3
"""The two weights let the reward lead the encoder, while the maps keep the first vertex on the outline."""
_UNSHIFTED = SHIFTS**2 // 2

Rewards = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From steps [N] and a choice at each [N] to their rewards [N]."""


def rewarded(
    network: RecurrentNetwork,
    batch: Batch,
    temperatures: tuple[float, float] = (TEMPERATURE, TEMPERATURE),
    with_maps: bool = False,
) -> dict[str, Tensor]:
    """Both decoders' losses, from the batch's masks alone. `with_maps` adds the first vertex's, from its polygons."""
    encoded = network(batch.image)
    drawn = draw(network.decoder, encoded.features, encoded.vertices.flatten(1).argmax(dim=1))
    offsets = network.offsets(network.offsets.encode(encoded), drawn.cells, drawn.lengths)
    cell_losses, shift_losses, ious = [], [], []
    for row, length in enumerate(drawn.lengths.tolist()):
        cell_logits, shift_logits = drawn.logits[row, :length], offsets[row, :length]
        mask = masks.encode(batch.mask[row].cpu().numpy() > 127)
        greedy = Greedy(network, drawn.cells[row, :length].cpu(), shift_logits.argmax(dim=1).cpu(), mask)
        cell_losses.append(policy_loss(cell_logits / temperatures[0], greedy.with_cells, _CELL_ENTROPY))
        shift_losses.append(policy_loss(shift_logits / temperatures[1], greedy.with_shifts, _SHIFT_ENTROPY))
        ious.append(greedy.iou)
    terms = {
        "cell_policy": _REWARD_WEIGHT * torch.stack(cell_losses).mean(),
        "shift_policy": _REWARD_WEIGHT * torch.stack(shift_losses).mean(),
        "_greedy_iou": torch.tensor(np.mean(ious)),
    }
    if with_maps:
        assert batch.targets
        terms |= {name: _MAPS_WEIGHT * loss for name, loss in map_losses(encoded, batch.targets).items()}
    return terms


def policy_loss(logits: Tensor, rewards_of: Rewards, entropy_price: float) -> Tensor:
    """Its gradient estimates that of minus the expected reward and entropy, summed over steps of `logits` [T, C]."""
    log_probabilities = logits.log_softmax(dim=1)
    samples = torch.multinomial(log_probabilities.detach().softmax(dim=1).nan_to_num(1.0), _SAMPLES, replacement=True)
    steps, choices = logits.shape
    # Many samples are alike, and each is scored once.
    distinct, places = np.unique(samples.cpu().numpy() + choices * np.arange(steps)[:, None], return_inverse=True)
    rewards = torch.as_tensor(rewards_of(*np.divmod(distinct, choices))[places]).view_as(samples).to(logits)
    others = (rewards.sum(dim=1, keepdim=True) - rewards) / (_SAMPLES - 1)
    gain = ((rewards - others) * log_probabilities.gather(1, samples)).mean(dim=1).sum()
    entropy = -(log_probabilities.exp() * log_probabilities).sum()
    return -gain - entropy_price * entropy


class Greedy:
    """The polygon that the model drew for a crop, and the rewards of its variants."""

    def __init__(self, network: RecurrentNetwork, cells: Tensor, shifts: Tensor, mask: Rle) -> None:
        self._network = network
        self._cells = cells
        self._mask = mask
        self._polygon = self._pixels(cells, shifts)

    @property
    def iou(self) -> float:
        return float(masks.polygon_ious([self._polygon], self._mask)[0])

    def with_cells(self, steps: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """The reward of going to each of `cells` after the vertex of its step, or of ending there.

        From the new vertex, the decoder is taken to go on as it did from the nearest place on its polygon. So a jump
        ahead skips vertices, and one back, or past the start, draws them twice.
        """
        polygon = self._polygon
        points = self._pixels(torch.from_numpy(cells), torch.full((len(cells),), _UNSHIFTED))
        variants = [
            polygon[: step + 1]
            if cell == self._network.decoder.end
            else np.concatenate([polygon[: step + 1], point[None], polygon[following:]])
            for step, cell, point, following in zip(steps, cells, points, _following(polygon, points), strict=True)
        ]
        return self._rewards(variants)

    def with_shifts(self, steps: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """The reward of giving the vertex of each step that shift. No later choice depends on it."""
        variants = np.repeat(self._polygon[None], len(steps), axis=0)
        variants[np.arange(len(steps)), steps] = self._pixels(self._cells[steps], torch.from_numpy(shifts))
        return self._rewards(list(variants))

    def _pixels(self, cells: Tensor, shifts: Tensor) -> np.ndarray:
        return self._network.points(cells, shifts) * self._network.architecture.size

    def _rewards(self, variants: list[np.ndarray]) -> np.ndarray:
        return masks.polygon_ious(variants, self._mask) - VERTEX_PRICE * np.array([len(each) for each in variants])


def _following(polygon: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each of `points` [N, 2], the number of the vertex after the nearer end of its nearest edge."""
    on_edges = polygons.nearest_on_edges(polygon, points[:, None])
    edges = np.square(on_edges - points[:, None]).sum(axis=2).argmin(axis=1)
    ends = polygon[np.stack([edges, (edges + 1) % len(polygon)])]
    return edges + np.square(ends - points).sum(axis=2).argmin(axis=0) + 1
