"""Whether training images may be mirrored: not if one class is another's mirror image, as left and right lungs are.

A small model is fitted on thumbnails from the training split. If it tells two classes apart in thumbnails that it has
not seen, and gets the same two the wrong way round once they are mirrored, then mirroring would teach false labels.
The model has no pretrained part: pretraining teaches a network to overlook mirroring, and its features do no better.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.engine.profile import section

if TYPE_CHECKING:
    from foveal.engine.context import Context

SIDE = 48
"""The side of a thumbnail, in pixels."""
MOST_THUMBNAILS = 600
_FILTERS = 64
_FILTER_SIDE = 5
_FLAT = 10
"""A patch that varies by fewer grey levels is mostly noise, and matches nothing well."""
_BATCH = 8
"""The matches of this many thumbnails, at half a megabyte each, stay in the processor's cache."""
_FOLDS = 8
_RIDGE = 0.3
# A region's place counts for less than its appearance, so it decides only between classes that look alike.
_PLACE_WEIGHT = 0.3
_ERROR_RATE = 0.02
_FEWEST_OF_A_CLASS = 4


@dataclass(frozen=True)
class Thumbnail:
    pixels: np.ndarray
    """The bytes [SIDE, SIDE, 3] of a whole image, or of the surroundings of a labelled region."""
    label: int
    image: int
    """Thumbnails of one image are held out together."""
    place: float = 0.0
    """Where the region is in its image, from -1 at the left to 1 at the right."""


@section("deciding on mirroring")
def may_mirror(thumbnails: Sequence[Thumbnail], names: Sequence[str], context: "Context", needs_proof: bool) -> bool:
    """`needs_proof` is for whole images, where the model may overlook a small arrow that the network would learn.

    Then it is not enough that no two classes are seen to swap: every two must be seen to stay apart.
    """
    pair = context.agreed(_unsafe_pair(thumbnails, needs_proof))
    if pair:
        one, other = (names[label] for label in pair)
        context.note(f"Not mirroring the images, as that might turn {one!r} into {other!r}. --flip mirrors them.")
    return pair is None


def _unsafe_pair(thumbnails: Sequence[Thumbnail], needs_proof: bool) -> tuple[int, int] | None:
    labels = torch.tensor([each.label for each in thumbnails], dtype=torch.long)
    counts = labels.bincount()
    classes = (counts >= _FEWEST_OF_A_CLASS).nonzero()[:, 0]
    if needs_proof and len(classes) < len(counts) > 1:
        one, other = counts.argsort(stable=True)[:2].tolist()
        return one, other
    if len(classes) < 2:
        return None
    members = labels[:, None] == classes
    pairs = torch.combinations(torch.arange(len(classes)))
    scores = _held_out_scores(thumbnails, members)
    plain, mirrored = (_separation(each, members)[pairs.unbind(1)].nan_to_num(0) for each in scores)
    if needs_proof:
        alarm = _normal_quantile(_ERROR_RATE) - mirrored
    else:
        alarm = torch.minimum(plain, -mirrored) - _normal_quantile(_ERROR_RATE / len(pairs))
    one, other = classes[pairs[alarm.argmax()]].tolist()
    return (one, other) if alarm.max() > 0 else None


def _normal_quantile(tail: float) -> float:
    return statistics.NormalDist().inv_cdf(1 - tail)


def _held_out_scores(thumbnails: Sequence[Thumbnail], members: Tensor) -> Tensor:
    """A cross-validated ridge regression's scores [2, N, classes] for each thumbnail, as it is and mirrored."""
    pixels = torch.from_numpy(np.stack([each.pixels for each in thumbnails])).permute(0, 3, 1, 2).float()
    filters = _filters(pixels)
    places = torch.tensor([[each.place] for each in thumbnails])
    batches = torch.cat([pixels, pixels.flip(-1)]).split(_BATCH)
    appearance = torch.cat([_features(each, filters) for each in batches]).unflatten(0, (2, -1))
    spread = appearance.std((0, 1))
    appearance = (appearance - appearance[0].mean(0)) / (spread + 0.1 * spread.mean() + 1e-8) / len(spread) ** 0.5
    places = _PLACE_WEIGHT * places / (places.square().mean().sqrt() + 1e-8)
    features = torch.cat([appearance, torch.stack([places, -places])], dim=-1).double()

    kernels = features @ features[0].T
    targets = members.double()
    folds = torch.tensor([each.image for each in thumbnails]).unique(return_inverse=True)[1] % _FOLDS
    scores = targets.new_zeros(2, *targets.shape)
    for fold in folds.unique():
        held, fitted = folds == fold, folds != fold
        gram = kernels[0, fitted][:, fitted] + _RIDGE * torch.eye(int(fitted.sum()))
        scores[:, held] = kernels[:, held][..., fitted] @ torch.linalg.solve(gram, targets[fitted] - targets.mean(0))
    return scores


def _separation(scores: Tensor, members: Tensor) -> Tensor:
    """Welch's t [classes, classes] for how far the difference of two classes' scores tells their members apart."""
    leads = [scores[own, at, None] - scores[own] for at, own in enumerate(members.T)]
    mean = torch.stack([lead.mean(0) for lead in leads])
    variance = torch.stack([lead.var(0) / len(lead) for lead in leads])
    return (mean + mean.T) / (variance + variance.T).sqrt()


def _filters(pixels: Tensor) -> Tensor:
    """Patches of the thumbnails themselves, the stronger ones more often, and each also mirrored."""
    generator = torch.Generator().manual_seed(0)
    sample = pixels[:: len(pixels) // 64 + 1].mean(1, keepdim=True)
    patches = F.unfold(sample, _FILTER_SIDE, stride=2).mT.flatten(0, 1)
    patches = patches - patches.mean(1, keepdim=True)
    chosen = patches[torch.multinomial(patches.norm(dim=1) + 1e-6, _FILTERS // 2, True, generator=generator)]
    filters = F.normalize(chosen, dim=1).view(-1, 1, _FILTER_SIDE, _FILTER_SIDE)
    return torch.cat([filters, filters.flip(-1)])


def _features(pixels: Tensor, filters: Tensor) -> Tensor:
    """Rows [N, D] of a coarse picture and of each filter's match at three scales, anywhere and in each quarter."""
    grey = pixels.mean(1, keepdim=True)
    features = [F.adaptive_avg_pool2d(pixels, 6) / 255]
    for _ in range(3):
        window = torch.ones_like(filters[:1])
        energy = F.conv2d(grey.square(), window) - F.conv2d(grey, window).square() / window.numel()
        length = (energy.clamp_min(0) + _FLAT**2 * window.numel()).sqrt()
        match = F.conv2d(grey, filters).div_(length).square_().square_()  # a cosine, sharpened
        features += [match.amax((2, 3)), match.mean((2, 3)).sqrt(), F.adaptive_avg_pool2d(match, 2).sqrt()]
        grey = F.avg_pool2d(grey, 2)
    return torch.cat([each.flatten(1) for each in features], dim=1)
