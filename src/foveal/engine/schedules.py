"""A stage's schedule: its part of the budget, how far it has come, its learning rate, and when it validates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foveal.engine.config import TrainConfig
from foveal.engine.task import Stage

# Validating more often than this takes time from training and rarely finds better weights.
_MOST_VALIDATIONS = 20
_VALIDATION_SHARE = 0.05
_RETIMING_PROGRESS = 0.3
_FIRST_STRIDE = 1e-3
"""The progress that a step is assumed to make until one has been timed."""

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
            self.factor /= 2
            self.waited = 0


@dataclass
class BySteps:
    """The pace of a stage that ends after `steps`. It never reads the time, so the weights do not depend on it."""

    steps: int
    steps_per_epoch: int
    taken: int = 0

    @property
    def progress(self) -> float:
        """It is 0 before the first step and 1 after the last."""
        return self.taken / self.steps if self.steps else 1.0

    def midpoint(self) -> float:
        """The progress at the middle of the next step, which sets its rate: never quite 0 or 1."""
        return (self.taken + 0.5) / self.steps

    def advance(self) -> None:
        self.taken += 1

    def wants_validation(self, epochs: int) -> bool:
        """Whether to validate after so many epochs, when the user has not said how often."""
        return epochs % math.ceil(self.steps / (self.steps_per_epoch * _MOST_VALIDATIONS)) == 0

    def validated(self) -> None:
        pass


@dataclass
class ByTime:
    """The pace of a stage that ends at a time. It spreads the rest of the schedule over the time that is left."""

    now: Callable[[], float]
    progress: float
    deadline: float
    """The time by which the stage's last validation must be over."""
    validation_seconds: float
    slow_steps: int = 0
    """The number of first steps whose time says nothing of later ones. They must not use up the warm-up."""

    def __post_init__(self) -> None:
        self._stride = _FIRST_STRIDE
        self._is_first_guess = True
        self._stepped_at = self._validated_at = self.now()

    def midpoint(self) -> float:
        return self.progress + min(self._stride, 1 - self.progress) / 2

    def advance(self) -> None:
        now = self.now()
        taken = now - self._stepped_at
        left = self.deadline - self.validation_seconds - now
        if self.slow_steps and left > 0:
            self.slow_steps -= 1
        else:
            self._stride = (1 - self.progress) * taken / (taken + left) if left > taken / 2 else 1
        self.progress = min(1.0, self.progress + self._stride)
        self._stepped_at = now

    def wants_validation(self, epochs: int) -> bool:
        gap = max(self.validation_seconds / _VALIDATION_SHARE, self.deadline / _MOST_VALIDATIONS)
        return self._stepped_at - self._validated_at > gap and self.deadline - self._stepped_at > gap / 2

    def validated(self) -> None:
        now = self.now()
        self.validation_seconds = now - self._stepped_at
        self._stepped_at = self._validated_at = now
        self._is_first_guess = False

    def retime(self, validation_seconds: Callable[[], float]) -> bool:
        """Time validation once more if its first timing keeps much back, and return whether that was now.

        An untrained network may find thousands of objects, and then takes many times as long as a trained one.
        """
        is_long = self.validation_seconds > _VALIDATION_SHARE * self.deadline
        if not (self._is_first_guess and is_long and _RETIMING_PROGRESS <= self.progress < 1):
            return False
        self.validation_seconds = min(self.validation_seconds, validation_seconds())
        self._stepped_at = self.now()
        self._is_first_guess = False
        return True


Pace = BySteps | ByTime


def shares_of(stages: Sequence[Stage]) -> list[float]:
    """Each stage's fraction of the budget."""
    weights = [stage.share if stage.objectives else 0.0 for stage in stages]
    return [weight / (sum(weights) or 1) for weight in weights]


def stage_steps(config: TrainConfig, shares: list[float], index: int, steps_per_epoch: int) -> int:
    """A stage's steps under `--steps` or `--epochs`. Rounding the running sum keeps the total exact."""
    total = config.steps or (config.epochs or 0) * steps_per_epoch
    return round(total * sum(shares[: index + 1])) - round(total * sum(shares[:index]))
