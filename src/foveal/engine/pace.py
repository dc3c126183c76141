"""How far a stage has come, and when it ends: after a number of steps, or at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from foveal.engine.config import TrainConfig
from foveal.engine.task import Stage

# Validating more often than this takes time from training and rarely finds better weights.
_MOST_VALIDATIONS = 20
_VALIDATION_SHARE = 0.05


class Pace(Protocol):
    progress: float
    """From 0 before the first step to 1 after the last."""

    def midpoint(self) -> float:
        """The progress at the middle of the next step, which sets its rate: never quite 0 or 1."""

    def advance(self) -> None:
        """A step has ended."""

    def wants_validation(self, epochs: int) -> bool:
        """Whether to validate at the end of this epoch, when the user has not said how often."""

    def validated(self) -> None: ...


@dataclass
class BySteps:
    """Never reads the time, so that the weights do not depend on it."""

    steps: int
    steps_per_epoch: int
    taken: int = 0

    def __post_init__(self) -> None:
        self.progress = self.taken / self.steps if self.steps else 1.0

    def midpoint(self) -> float:
        return (self.taken + 0.5) / self.steps

    def advance(self) -> None:
        self.taken += 1
        self.progress = self.taken / self.steps

    def wants_validation(self, epochs: int) -> bool:
        return epochs % -(-self.steps // (self.steps_per_epoch * _MOST_VALIDATIONS)) == 0

    def validated(self) -> None:
        pass


@dataclass
class ByTime:
    """Spreads what is left of the schedule over the time that is left, whatever took time so far."""

    now: Callable[[], float]
    progress: float
    deadline: float
    """When the stage's last validation must be over."""
    validation_seconds: float
    slow_steps: int = 0
    """So many first steps say nothing of the later ones, and must not use up the warm-up."""

    def __post_init__(self) -> None:
        self._stride = 1e-3
        self._stepped_at = self._validated_at = self.now()

    def midpoint(self) -> float:
        return self.progress + min(self._stride, 1 - self.progress) / 2

    def advance(self) -> None:
        now = self.now()
        taken, left = now - self._stepped_at, self.deadline - self.validation_seconds - now
        if self.slow_steps and left > 0:
            self.slow_steps -= 1
        else:
            self._stride = (1 - self.progress) * taken / (taken + left) if left > taken / 2 else 1
        self.progress, self._stepped_at = min(1.0, self.progress + self._stride), now

    def wants_validation(self, epochs: int) -> bool:
        gap = max(self.validation_seconds / _VALIDATION_SHARE, self.deadline / _MOST_VALIDATIONS)
        return self._stepped_at - self._validated_at > gap and self.deadline - self._stepped_at > gap / 2

    def validated(self) -> None:
        now = self.now()
        self.validation_seconds = now - self._stepped_at
        self._stepped_at = self._validated_at = now


def shares_of(stages: Sequence[Stage]) -> list[float]:
    """Each stage's fraction of the budget."""
    weights = [stage.share if stage.objectives else 0.0 for stage in stages]
    return [weight / (sum(weights) or 1) for weight in weights]


def stage_steps(config: TrainConfig, shares: list[float], index: int, steps_per_epoch: int) -> int:
    """A stage's steps under `--steps` or `--epochs`. Rounding the running sum keeps the total exact."""
    total = config.steps or (config.epochs or 0) * steps_per_epoch
    return round(total * sum(shares[: index + 1])) - round(total * sum(shares[:index]))
