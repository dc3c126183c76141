"""The list of the annotator's model versions. `foveal.load` reads it too, so this imports no training code."""

import dataclasses
from pathlib import Path
from typing import Self

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError
from foveal.base.files import read_json, write_json
from foveal.datasets import store
from foveal.engine.folder import RunFolder

FOLDER = "model"
INDEX = "versions.json"
FORMAT = 1


@dataclasses.dataclass
class Version:
    version: int
    objects: int
    """How many accepted objects it has learned from."""
    ready: bool
    """Whether it is good enough to propose polygons."""


@dataclasses.dataclass(frozen=True)
class VersionIndex:
    current: int | None
    """The number of the version in use, or None while there is no model."""
    origin: str | None
    """The digest of the run that the model began as, or None if it began untrained."""
    kept: list[Version]

    @classmethod
    def read(cls, run: Path) -> Self:
        stored = read_json(run / INDEX, FORMAT)
        return cls(stored["current"], stored["origin"], [Version(**each) for each in stored["kept"]])

    def write(self, run: Path) -> None:
        write_json(run / INDEX, {"format": FORMAT, **dataclasses.asdict(self)})

    @property
    def in_use(self) -> Version:
        return next((each for each in self.kept if each.version == self.current), Version(0, objects=0, ready=False))


NO_VERSIONS = VersionIndex(current=None, origin=None, kept=[])


def is_untrained(run: Path) -> bool:
    """Whether `run` is an annotator's model that is still at its random start, or was stopped before even that."""
    if not (run / INDEX).is_file():
        return run.name == FOLDER and store.is_store(run.with_name(store.FILE))
    index = VersionIndex.read(run)
    return index.origin is None and index.current == 0


def require_trained(run: Path) -> None:
    if is_untrained(run):
        raise UsageError(
            f"{run} is not trained: it began with random weights and has learned nothing from your labels yet. "
            "Accept objects in foveal annotate until the page says that it has learned them, or name another run."
        )


def origin_of(run: Path) -> str:
    """A digest that tells one run's weights from another's, wherever it is moved."""
    RunFolder(run).read_description()
    if not (weights := RunFolder(run).best).is_file():
        raise UsageError(f"{run} has no {weights.name} yet. Wait for its first validation, or name another --run.")
    return short_digest(weights.read_bytes())
