"""A look through the masks of a data set, to learn how their values are meant."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from foveal.base.errors import UsageError
from foveal.datasets.parsing import rasters

SAMPLE = 64
WHITES = (255, 65535)


@dataclass
class Survey:
    contents: dict[Path, set[int]] = field(default_factory=dict)
    """The values in each mask that was looked at."""
    colours: set[int] = field(default_factory=set)
    """The values as they look: with each palette index replaced by its colour."""
    palette: set[tuple[int, int]] = field(default_factory=set)
    """Each index in use, with each colour that some file gives it."""

    @property
    def values(self) -> set[int]:
        return set().union(*self.contents.values())

    @property
    def palettes_differ(self) -> bool:
        """Image optimisers number the colours of each file anew; an index then means nothing."""
        return len(self.palette) > len(dict(self.palette))

    def example(self, value: int) -> Path:
        return next((path for path, values in self.contents.items() if value in values), next(iter(self.contents)))


def white_of(values: set[int]) -> int | None:
    """255 or 65535 if these are the values of a black and white mask."""
    return next((white for white in WHITES if values - {0} == {white}), None)


def survey(paths: Sequence[Path], settled: Callable[[Survey], bool]) -> Survey:
    """Look at the first masks, and at the rest unless those have `settled` the matter.

    A mask that cannot be read is passed over here, since reading its labels raises the same error.
    """
    result = Survey()
    failures: list[BaseException] = []
    with ThreadPoolExecutor(4) as pool:
        for batch in (paths[:SAMPLE], paths[SAMPLE:]):
            for path, job in [(path, pool.submit(rasters.inspect, path)) for path in batch]:
                if isinstance(error := job.exception(), UsageError):
                    failures.append(error)
                    continue
                values, colours = job.result()
                result.contents[path] = set(values)
                result.colours.update(colours or values)
                result.palette.update(zip(values, colours or (), strict=False))
            if not result.contents or settled(result):
                break
    if not result.contents:
        raise failures[0]
    return result
