"""The learning rate as a multiple of its peak."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "poly": lambda progress: (1 - progress) ** 0.9,
    "step": lambda progress: 0.1 ** ((progress >= 0.6) + (progress >= 0.85)),
    "exponential": lambda progress: 0.01**progress,
    "constant": lambda progress: 1.0,
    "plateau": lambda progress: 1.0,  # `Plateau` lowers it
}


def rate_factor(schedule: str, progress: float, warmup: float) -> float:
    """A linear rise over the first `warmup` of a stage, then the decay. `progress` runs from 0 to 1."""
    if progress < warmup:
        return progress / warmup
    return _DECAYS[schedule]((min(progress, 1.0) - warmup) / (1 - warmup))


@dataclass
class Plateau:
    """Halves the rate after `patience` validations in a row without a gain."""

    factor: float = 1.0
    best: float = -math.inf
    waited: int = 0

    def observe(self, score: float, patience: int) -> None:
        self.waited = 0 if score > self.best else self.waited + 1
        self.best = max(self.best, score)
        if self.waited >= patience:
            self.factor, self.waited = self.factor / 2, 0
