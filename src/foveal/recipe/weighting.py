"""Weights that make rare classes count more."""

from torch import Tensor


def class_weights(counts: Tensor, scheme: str) -> Tensor:
    """A weight for each class, from its count. They average 1 over the data, so a loss is still a plain mean."""
    # The floor keeps a few stray pixels from outweighing everything else.
    floored = counts.double().clamp_min(counts.max().item() / 1000)
    weights = floored ** {"none": 0.0, "sqrt": -0.5, "balanced": -1.0}[scheme]
    return (weights * counts.sum() / (weights * counts).sum()).float()
