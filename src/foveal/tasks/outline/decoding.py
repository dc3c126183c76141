"""Drawing with the recurrent model: under a teacher, greedily, by sampling and by beam search."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.labels import polygons
from foveal.predict.crops import MOST_VERTICES
from foveal.tasks.outline.recurrent import DecoderState, Encoded, RecurrentNetwork, VertexDecoder

_NEVER = -1e4
# A chosen cell this near a fixed vertex, in cells, is taken to mean that vertex.
_SNAP = 2.0


class Drawn(NamedTuple):
    cells: Tensor
    """[B, T], padded with the end token."""
    lengths: Tensor
    log_probability: Tensor
    """[B], of all choices after the first vertex."""


def forced_logits(decoder: VertexDecoder, features: Tensor, cells: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [N, G·G + 1] after each true vertex, and where [N, 2] in `cells` that vertex is."""
    order = lengths.argsort(descending=True, stable=True)
    live = torch.arange(int(lengths.max()), device=cells.device)[:, None] < lengths[order]
    state, cells, logits = decoder.begin(features[order]), cells[order], []
    for step, count in enumerate(live.sum(dim=1).tolist()):
        own, state = decoder(
            state if count == len(state.image_gates) else state.rows(slice(count)), cells[:count, : step + 1]
        )
        logits.append(own)
    when, rank = live.nonzero().unbind(1)
    return torch.cat(logits), torch.stack([order[rank], when], dim=1)


def draw(decoder: VertexDecoder, state: DecoderState, first: Tensor, temperature: float = 0.0) -> Drawn:
    """Greedily, or by sampling if `temperature` is above 0."""
    cells, total = first[:, None], torch.zeros(len(first), device=first.device)
    active = torch.arange(len(first), device=first.device)
    while len(active) and cells.shape[1] < MOST_VERTICES:
        logits, state = decoder(state, cells[active])
        choices, log_probability = choose(_allowed(logits, cells[active]), temperature)
        cells = torch.cat([cells, torch.full_like(first, decoder.end).index_put((active,), choices)[:, None]], dim=1)
        total = total.index_add(0, active, log_probability)
        if not (goes_on := choices != decoder.end).all():
            active, state = active[goes_on], state.rows(goes_on)
    return Drawn(cells, (cells != decoder.end).sum(dim=1), total)


def choose(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A choice along the last axis, and its log-probability under the distribution that it was drawn from."""
    scores = F.log_softmax(logits / (temperature or 1), dim=-1)
    noise = -torch.empty_like(scores).exponential_().log() if temperature else 0
    choices = (scores.detach() + noise).argmax(dim=-1)
    return choices, scores.gather(-1, choices[..., None])[..., 0]


def _allowed(logits: Tensor, drawn: Tensor) -> Tensor:
    """No cell is visited twice, and a polygon has three vertices before it ends."""
    logits = logits.scatter(1, drawn, _NEVER)
    return logits if drawn.shape[1] >= 3 else F.pad(logits[:, :-1], (0, 1), value=_NEVER)


def search(decoder: VertexDecoder, features: Tensor, first: Tensor, width: int, fixed: Tensor) -> Tensor:
    """The likeliest cells [T] for one crop that a beam of `width` finds from `first`, drawn through `fixed` [K]."""
    state, cells, scores = decoder.begin(features[None]), first.view(1, 1), features.new_zeros(1).float()
    finished: list[tuple[float, Tensor]] = []
    while len(cells) and cells.shape[1] < MOST_VERTICES:
        logits, state = decoder(state, cells)
        totals = scores[:, None] + F.log_softmax(_allowed(logits, cells), dim=1)
        possible = int((totals > _NEVER / 2).sum())
        scores, best = totals.flatten().topk(min(width - len(finished), possible))
        parents, choices = best // logits.shape[1], best % logits.shape[1]
        ends = choices == decoder.end
        # By the mean, or the shortest polygon would always win.
        finished += [(float(s) / cells.shape[1], cells[p]) for s, p in zip(scores[ends], parents[ends], strict=True)]
        scores, parents, choices = scores[~ends], parents[~ends], choices[~ends]
        state, cells = state.rows(parents), cells[parents]
        cells = torch.cat([cells, _snapped(decoder, choices, cells, fixed)[:, None]], dim=1)
    return max(finished, key=lambda each: each[0])[1] if finished else cells[0]


def _snapped(decoder: VertexDecoder, choices: Tensor, drawn: Tensor, fixed: Tensor) -> Tensor:
    if not len(fixed) or not len(choices):
        return choices
    distances = (decoder.cells[choices, None] - decoder.cells[fixed]).norm(dim=2)
    distances[(drawn[:, :, None] == fixed).any(dim=1)] = torch.inf
    distance, nearest = distances.min(dim=1)
    return torch.where(distance <= _SNAP, fixed[nearest], choices)


def shifted(network: RecurrentNetwork, drawn: Drawn, shifts: Tensor) -> list[np.ndarray]:
    """Each polygon in unit coordinates."""
    rows = zip(drawn.cells, shifts, drawn.lengths.tolist(), strict=True)
    return [network.points(cells[:length], own[:length]) for cells, own, length in rows]


def outline(network: RecurrentNetwork, encoded: Encoded, fixed: np.ndarray, beam: int) -> tuple[np.ndarray, np.ndarray]:
    """One crop's polygon in unit coordinates, and each vertex's row in `fixed` [K, 2] or -1."""
    grid, device = network.grid, encoded.features.device
    columns, rows = np.clip(fixed * grid, 0, grid - 1).astype(int).T
    fixed_cells = torch.from_numpy(rows * grid + columns).to(device)
    first = fixed_cells[0] if len(fixed) else encoded.vertices.argmax()
    cells = search(network.decoder, encoded.features[0], first, beam, fixed_cells)
    logits = network.offsets(network.offsets.encode(encoded), cells[None], cells.new_tensor([len(cells)]))
    points, sources = network.points(cells, logits[0].argmax(dim=1)), np.full(len(cells), -1)
    passed_by = []
    for row, cell in enumerate(fixed_cells.tolist()):
        if len(found := np.flatnonzero((cells.cpu().numpy() == cell) & (sources < 0))):
            points[found[0]], sources[found[0]] = fixed[row], row
        else:
            passed_by.append(row)
    return polygons.with_inserted(points, sources, fixed, passed_by)


class DrawingNetwork(RecurrentNetwork):
    """The recurrent model with its search, which the predictor calls."""

    def infer(self, images: Tensor, fixed: Tensor, beam: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The vertices of all crops, each one's row in `fixed` or -1, and how many of them each crop has."""
        encoded = self(images)
        crops = (Encoded(*(part[at : at + 1] for part in encoded)) for at in range(len(images)))
        points, sources = zip(*(outline(self, each, fixed.cpu().numpy(), int(beam)) for each in crops), strict=True)
        counts = torch.tensor([len(each) for each in points])
        return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(sources)), counts
