"""A verdict in plain words on a run or on data, and what a task says to make one possible."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

SUGGEST = "foveal suggest YOUR_IMAGES --count 100 --out next.txt"
FEW_SAMPLES = 30
"""A val split of fewer samples is too small, however narrow its interval happens to be."""


@dataclass(frozen=True)
class Advice:
    text: str
    command: str = ""
    """What to run for it, if anything. The words RUN, NEW_RUN and DATA stand for paths, so that a run may be moved."""


@dataclass(frozen=True)
class Verdict:
    summary: list[str] = field(default_factory=list)
    """What was measured, in sentences. The first is the headline."""
    advice: list[Advice] = field(default_factory=list)
    """What to do next, the most pressing first."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored.get("summary", []), [Advice(**each) for each in stored.get("advice", [])])

    def with_paths(self, **quoted: str) -> "Verdict":
        """The verdict with the paths in its commands, which are given by their words and quoted for a shell."""

        def filled(command: str) -> str:
            return " ".join(quoted.get(word) or shlex.quote(word) for word in shlex.split(command))

        return Verdict(self.summary, [Advice(each.text, filled(each.command)) for each in self.advice])


@dataclass(frozen=True)
class Meaning:
    """What a score from 0 to 1 means to someone who does not know it."""

    metric: str
    name: str
    sentence: str
    """How good a model is, as a format string over all its metrics."""
    style: str = ".2f"
    """The format of the score, as the sentence has it."""
    needs: tuple[str, ...] = ()
    """Other scores without which the sentence would be false. Any other that is undefined is taken as 0."""


@dataclass(frozen=True)
class Subject:
    """What a verdict on a run needs of its task and its data. A user's own task may leave it all out."""

    meanings: Sequence[Meaning] = ()
    """The first whose metric the run has is the headline."""
    noun: str = "sample"
    """What one sample of val is."""
    val_total: int = 0
    """How many samples val has, of which validation may use only some."""
    train_images: int = 0
    examples: Mapping[str, int] = field(default_factory=dict)
    """How many training images show each class."""
    is_all_leaked: bool = False
    """Whether all of val has copies in train, so that no score is without them."""
    is_sampled: bool = False
    """Whether the run read only a sample of the data."""
    is_cut_short: bool = False
    """Whether the budget left time for the frozen features of only some training data."""
    is_auditable: bool = False
    """Whether `foveal audit` and `foveal suggest` work on it."""


def first_of(names: Sequence[str], limit: int = 3) -> str:
    """Some names as part of a sentence. If they are not all, it ends in "among others"."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])}, among others"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
