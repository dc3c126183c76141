"""The recurrent model, after Polygon-RNN++: it picks one cell after another, and then a shift for each."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.labels import polygons
from foveal.nn.encoders import FeaturePyramid, conv, resized
from foveal.predict.crops import MOST_VERTICES
from foveal.predict.network import OutlineArchitecture

CELL = 8
"""A cell's side in the crop's pixels."""
FINE = 4
"""Shifts in a cell's side."""
REACH = 7
SHIFTS = 2 * REACH + 1
_GEOMETRY_CHANNELS = 17


@dataclass(frozen=True)
class Preset:
    backbone: str
    size: int
    channels: int
    hidden: tuple[int, int]
    offset_channels: int


PRESETS = {"small": Preset("resnet18", 128, 64, (32, 16), 16), "published": Preset("resnet50", 224, 128, (64, 16), 64)}

Memory = tuple[Tensor, Tensor]


class Encoded(NamedTuple):
    """What the encoders make of a batch of crops."""

    features: Tensor
    edges: Tensor
    """Logits [B, G, G], as are `vertices`."""
    vertices: Tensor
    images: Tensor


class RecurrentNetwork(nn.Module):
    def __init__(self, architecture: OutlineArchitecture, weights: Path | None = None) -> None:
        super().__init__()
        self.architecture, preset = architecture, PRESETS[architecture.preset or "small"]
        self.grid = architecture.size // CELL
        self.pyramid = FeaturePyramid(architecture, weights)
        self.neck = nn.Sequential(conv(sum(self.pyramid.widths), preset.channels, 1), conv(*[preset.channels] * 2))
        self.first = nn.Sequential(conv(preset.channels, 16), nn.Conv2d(16, 2, 3, padding=1))
        self.decoder = VertexDecoder(preset.channels + 2, preset.hidden, self.grid)
        self.offsets = OffsetDecoder(preset.channels + 2, preset.offset_channels)

    def forward(self, images: Tensor) -> Encoded:
        coarse, middle, fine = self.pyramid(images)
        features = self.neck(torch.cat([resized(coarse, middle.shape[-2:]), middle, F.avg_pool2d(fine, 2)], dim=1))
        maps = self.first(features).float()
        features = torch.cat([features, maps.sigmoid().to(features.dtype)], dim=1)
        return Encoded(features, maps[:, 0], maps[:, 1], self.pyramid.normalise(images))

    def infer(self, images: Tensor, fixed: Tensor, beam: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The vertices of all crops, each one's row in `fixed` or -1, and how many of them each crop has."""
        encoded = self(images)
        crops = (Encoded(*(part[at : at + 1] for part in encoded)) for at in range(len(images)))
        points, sources = zip(*(outline(self, each, fixed.cpu().numpy(), int(beam)) for each in crops), strict=True)
        counts = torch.tensor([len(each) for each in points])
        return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(sources)), counts

    def points(self, cells: Tensor, shifts: Tensor) -> np.ndarray:
        """Unit coordinates [N, 2] of cells [N] and their shifts [N]."""
        fine = FINE * as_xy(cells, self.grid) + FINE // 2 + as_xy(shifts, SHIFTS) - REACH
        return fine.cpu().numpy() / (FINE * self.grid)


def as_xy(indices: Tensor, side: int) -> Tensor:
    return torch.stack([indices % side, indices // side], dim=-1)


class ConvLstm(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.gates = nn.Conv2d(inputs + hidden, 4 * hidden, 3, padding=1)
        self.norm = nn.GroupNorm(4, 4 * hidden)

    def blank(self, like: Tensor) -> Memory:
        zeros = like.new_zeros(len(like), *like.shape[2:], self.hidden).permute(0, 3, 1, 2)
        return zeros, zeros

    def forward(self, inputs: Tensor, memory: Memory, image_gates: Tensor | float = 0.0) -> Memory:
        """`image_gates` is the part of the gates that comes from the image, convolved once for all steps."""
        gates = self.norm(self.gates(torch.cat([inputs.to(memory[0].dtype), memory[0]], dim=1)) + image_gates)
        squashed, fresh = gates.split([3 * self.hidden, self.hidden], dim=1)
        write, keep, read = squashed.sigmoid().chunk(3, dim=1)
        cell = keep * memory[1] + write * fresh.tanh()
        return read * cell.tanh(), cell


class DecoderState(NamedTuple):
    """The vertex decoder between two steps. Every field has a row for each polygon being drawn."""

    image_gates: Tensor
    keys: Tensor
    lower_hidden: Tensor
    lower_cell: Tensor
    upper_hidden: Tensor
    upper_cell: Tensor

    def rows(self, chosen: Tensor | slice) -> "DecoderState":
        return DecoderState(*(each[chosen] for each in self))


class VertexDecoder(nn.Module):
    """Two ConvLSTM layers. Their states steer attention over the image's features."""

    cells: Tensor

    def __init__(self, channels: int, hidden: tuple[int, int], grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.end = grid * grid
        """The index of the end token among the logits."""
        self.image = nn.Conv2d(channels, 4 * hidden[0], 3, padding=1)
        self.keys, self.query = nn.Conv2d(channels, 16, 1), nn.Conv2d(sum(hidden), 16, 1)
        self.attention = nn.Conv2d(16, 1, 1, bias=False)
        nn.init.zeros_(self.attention.weight)
        self.lower, self.upper = ConvLstm(_GEOMETRY_CHANNELS, hidden[0]), ConvLstm(*hidden)
        self.output = nn.Conv2d(sum(hidden), 2, 3, padding=1)
        assert self.output.bias is not None
        nn.init.constant_(self.output.bias[1:], 1.0)  # the end is likelier than any one cell, also before training
        self.register_buffer("cells", as_xy(torch.arange(self.end), grid).float(), persistent=False)

    def begin(self, features: Tensor) -> DecoderState:
        image_gates = self.image(features)
        return DecoderState(
            image_gates, self.keys(features), *self.lower.blank(image_gates), *self.upper.blank(image_gates)
        )

    def forward(self, state: DecoderState, drawn: Tensor) -> tuple[Tensor, DecoderState]:
        """Logits [B, G·G + 1] of what follows the cells `drawn` [B, T]."""
        query = self.query(torch.cat([state.lower_hidden, state.upper_hidden], dim=1))
        weights = self.attention(F.relu(state.keys + query)).flatten(1).softmax(dim=1) * self.end
        attended = state.image_gates * weights.view(-1, 1, self.grid, self.grid).to(state.image_gates.dtype)
        lower = self.lower(self._geometry(drawn), (state.lower_hidden, state.lower_cell), attended)
        upper = self.upper(lower[0], (state.upper_hidden, state.upper_cell))
        cells, closing = (4 * self.output(torch.cat([lower[0], upper[0]], dim=1)).float()).flatten(2).unbind(1)
        # To end is to go back to the first vertex, so the end token is read there.
        logits = torch.cat([cells, closing.gather(1, drawn[:, :1])], dim=1)
        return logits, DecoderState(state.image_gates, state.keys, *lower, *upper)

    def _geometry(self, drawn: Tensor) -> Tensor:
        """How each cell lies to the first vertex and the last two. One-hot maps would reach only a few cells a step."""
        marks = self.cells[drawn[:, [0, max(0, drawn.shape[1] - 2), -1]]]
        away = self.cells[None, :, None] - marks[:, None]
        centre = (self.grid - 1) / 2
        heading, outward = F.normalize(away[:, :, 2], dim=-1), F.normalize(self.cells - centre, dim=-1)
        planes = [
            torch.exp(-away.square().sum(dim=-1) / 2) * 3,
            away.flatten(2) * (2 / self.grid),
            heading,
            _turn(marks[:, 2] - marks[:, 1], heading),
            _turn(marks[:, 2] - centre, outward),
            _turn(marks[:, 0] - centre, outward),
        ]
        return torch.cat(planes, dim=2).unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)


def _turn(start: Tensor, directions: Tensor) -> Tensor:
    """The cosine and sine of the angle from `start` [B, 2] to each of the unit `directions` [..., N, 2]."""
    x, y = F.normalize(start, dim=-1)[:, None].unbind(-1)
    u, v = directions.unbind(-1)
    return torch.stack([x * u + y * v, x * v - y * u], dim=-1)


class OffsetDecoder(nn.Module):
    """A ConvLSTM over the vertices, each seen as a patch of its own encoder's finer map."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([conv(3, width, 5, 2), conv(width, width), conv(width, width, dilation=2)])
        self.context = nn.Conv2d(channels, width, 1)
        self.lstm = ConvLstm(width + 7, 16)
        self.output = nn.Conv2d(16, 1, 3, padding=1)
        # Until it is trained, it shifts nothing.
        nn.init.zeros_(self.output.weight)
        spread = (as_xy(torch.arange(SHIFTS**2), SHIFTS) - REACH).square().sum(dim=1)
        self.prior = nn.Parameter(-spread / (2.0 * FINE**2))

    def encode(self, encoded: Encoded) -> Tensor:
        fine = self.encoder[0](encoded.images)
        fine = fine + resized(self.context(encoded.features), fine.shape[-2:])
        for layer in self.encoder[1:]:
            fine = fine + layer(fine)
        return F.pad(fine, [REACH] * 4)

    def forward(self, fine: Tensor, cells: Tensor, lengths: Tensor) -> Tensor:
        """Logits [B, T, 15·15] for polygons of `cells` [B, T], of which the first `lengths` [B] count."""
        grid, steps = (fine.shape[-1] - 2 * REACH) // FINE, torch.arange(cells.shape[1], device=cells.device)
        live = steps < lengths[:, None]
        places = as_xy(cells.clamp(max=grid * grid - 1), grid)
        shifts = as_xy(torch.arange(SHIFTS**2, device=cells.device), SHIFTS)
        # Time first, and the longest polygons first, so that each step's rows are a prefix of the last step's.
        order = lengths.argsort(descending=True, stable=True)
        when, rank = live[order].T.nonzero().unbind(1)
        who = order[rank]

        spots = FINE * places[who, when, None] + FINE // 2 + shifts
        flat = (who[:, None] * fine.shape[2] + spots[..., 1]) * fine.shape[3] + spots[..., 0]
        patches = fine.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, flat.flatten()).view(*flat.shape, -1)
        neighbours = [places[who, (when + side) % lengths[who]] - places[who, when] for side in (-1, 1)]
        directions = torch.cat([F.normalize(each.float(), dim=1) for each in neighbours], dim=1)
        centred = (shifts - REACH) / REACH
        position = torch.cat([centred, centred.norm(dim=1, keepdim=True) * math.sqrt(2)], dim=1)
        extras = torch.cat([directions[:, None].expand(-1, SHIFTS**2, -1), position.expand(len(who), -1, -1)], dim=2)
        inputs = torch.cat([patches, extras.to(patches.dtype)], dim=2).unflatten(1, (SHIFTS, SHIFTS))

        memory, hidden = self.lstm.blank(inputs[: len(cells)].permute(0, 3, 1, 2)), []
        for step in inputs.split([count for count in live.sum(dim=0).tolist() if count]):
            memory = self.lstm(step.permute(0, 3, 1, 2), (memory[0][: len(step)], memory[1][: len(step)]))
            hidden.append(memory[0])
        logits = 4 * self.output(torch.cat(hidden)).float().flatten(1) + self.prior
        return logits.new_zeros(*cells.shape, SHIFTS**2).index_put((who, when), logits)


_NEVER = -1e4
# A chosen cell this near a fixed vertex, in cells, is taken to mean that vertex.
_SNAP = 2.0


class Drawn(NamedTuple):
    cells: Tensor
    """[B, T], padded with the end token."""
    lengths: Tensor
    logits: Tensor
    """[B, T - 1, G·G + 1], of what follows each vertex."""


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


def draw(decoder: VertexDecoder, features: Tensor, first: Tensor) -> Drawn:
    """The greedy polygons of a batch of crops, from the cells `first` [B]."""
    state, cells, every = decoder.begin(features), first[:, None], []
    active = torch.arange(len(first), device=first.device)
    while len(active) and cells.shape[1] < MOST_VERTICES:
        logits, state = decoder(state, cells[active])
        logits = _allowed(logits, cells[active])
        choices = logits.argmax(dim=1)
        cells = torch.cat([cells, torch.full_like(first, decoder.end).index_put((active,), choices)[:, None]], dim=1)
        every.append(logits.new_zeros(len(first), logits.shape[1]).index_put((active,), logits))
        if not (goes_on := choices != decoder.end).all():
            active, state = active[goes_on], state.rows(goes_on)
    return Drawn(cells, (cells != decoder.end).sum(dim=1), torch.stack(every, dim=1))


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
