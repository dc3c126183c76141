"""What each point of a file holds, and how many points a file may have."""

from dataclasses import dataclass
from typing import Self

from foveal.base.errors import UsageError
from foveal.clouds.attributes import attribute_columns

FEWEST_POINTS = 30
MOST_POINTS = 100_000_000


class AmbiguousFields(UsageError):
    """A whole file that can be read in two ways. It is never skipped as damaged, since `--fields` picks one."""


@dataclass(frozen=True)
class Fields:
    count: int
    xyz: tuple[int, ...]
    """The positions of x, y and z among the fields."""
    attributes: dict[str, int]
    """The positions of the intensity `i`, and of the colour `r`, `g` and `b`."""

    @classmethod
    def of(cls, letters: str) -> Self:
        """Parse `--fields`, which has a letter for each field. East is x and north is y, unless those are given."""
        lower = letters.lower()
        axes = "xyz" if "x" in lower else "enz"
        if not lower.isalpha() or any(lower.count(axis) != 1 for axis in axes):
            raise UsageError(
                f"--fields takes a letter for each field, as in xyzi or pnezd, not {letters!r}. "
                "It needs x, y and z, or e, n and z, once each."
            )
        return cls(len(lower), tuple(map(lower.index, axes)), attribute_columns(lower))


def require_few(count: int) -> None:
    if count > MOST_POINTS:
        raise ValueError(f"its {count:,} points are past the limit of {MOST_POINTS:,}; thin it or cut it into tiles")


def require_whole(count: int, stated: int) -> None:
    if count != stated:
        raise ValueError(f"its header promises {stated:,} points, and it holds {count:,}")
