"""What every metric is: it counts one image at a time, and scores the sum of those counts."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from foveal.labels.labels import Labels

Scores = dict[str, Any]
"""What `foveal eval --json` prints. A score that is undefined is None."""


@dataclass(frozen=True)
class Tally:
    """Counts that add up field by field: numbers and arrays are summed, and lists are joined."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, each.name) + getattr(other, each.name) for each in dataclasses.fields(self)))


T = TypeVar("T", bound=Tally)


class Metric(Protocol[T]):
    def count(self, truth: Labels, predicted: Labels) -> tuple[T, float]:
        """One image's counts, and its own score from 0 for the worst to 1 for the best."""

    def score(self, counts: T) -> Scores:
        """The scores of all the images whose counts were added up."""
