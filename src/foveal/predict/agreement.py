"""How far two ways of running one network agree: PyTorch's and a file's, or a file's under two engines."""

from collections.abc import Iterable, Sequence

import numpy as np

from foveal.predict.boxes import BOX_OUTPUTS, LEAST_SCORE

TOLERANCE = 1e-3
"""The largest difference that counts as rounding."""
_MOST_SWAPPED = 0.05
"""The share of a detector's objects that may differ by more, since rounding can swap two cells that all but tie."""

Outputs = Sequence[np.ndarray]


def difference(names: Sequence[str], pairs: Iterable[tuple[Outputs, Outputs]]) -> float:
    """The largest difference, absolute up to 1 and relative above, within `pairs` of the outputs `names` of a batch."""
    if are_objects(names):
        gaps = np.concatenate([object_gaps(*pair) for pair in pairs])
        return float(np.quantile(gaps, 1 - _MOST_SWAPPED)) if len(gaps) else 0.0
    return float(np.max([_largest_gap(*each) for pair in pairs for each in zip(*pair, strict=True)]))


def are_objects(names: Sequence[str]) -> bool:
    """Whether these are the names of a detector's outputs."""
    return tuple(names[: len(BOX_OUTPUTS)]) == BOX_OUTPUTS


def is_telling(names: Sequence[str], outputs: Outputs) -> bool:
    """Whether it means anything to agree on these outputs. A broken detector finds no object either."""
    return not are_objects(names) or bool(outputs[BOX_OUTPUTS.index("scores")].any())


def are_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(each).all() for each in outputs)


def _largest_gap(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    return float((np.abs(found - wanted) / np.abs(wanted).clip(min=1)).max())


def object_gaps(found: Outputs, wanted: Outputs) -> np.ndarray:
    """For each object in either of a detector's outputs, how far it is from one of the other's, or from being dropped.

    Rounding may change the objects' order and their number, so rows cannot be compared by their places.
    """
    gaps = []
    for one, other in zip(_objects(found), _objects(wanted), strict=True):
        for own, rivals in ((one, other), (other, one)):
            gaps += [np.abs(rivals - row).max(1).min(initial=row[0] - LEAST_SCORE) for row in own]
    return np.array(gaps)


def _objects(outputs: Outputs) -> list[np.ndarray]:
    """For each image, a row for each object: its score, box, class, threshold, and any corners or keypoints."""
    xyxy, score, class_id, min_score, *others = outputs
    points = (each.reshape(*score.shape, -1) for each in others)
    rows = np.dstack([score, xyxy, class_id, np.broadcast_to(min_score[:, None], score.shape), *points])
    return [each[each[:, 0] != 0] for each in rows]
