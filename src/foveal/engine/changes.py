"""How the data differs from what a run recorded of it, and the error for a finished run that is out of date."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import IMAGE_SUFFIXES, names_below
from foveal.base.settings import Settings
from foveal.clouds.files import CLOUD_SUFFIXES
from foveal.datasets.splits import FingerprintEntry
from foveal.engine.folder import RunFolder, read_recipe, shown
from foveal.engine.next_commands import flags_of

S = TypeVar("S", bound=Settings)
_NAMES_SHOWN = 20
_LABEL_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".json", ".geojson", ".xml", ".yaml", ".yml", ".log", ".sqlite"})


@dataclass(frozen=True)
class Changes:
    """The names of the items that differ."""

    changed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    @classmethod
    def between(cls, then: Mapping[str, str], now: Mapping[str, str]) -> Self:
        return cls(
            tuple(name for name in now if then.get(name, now[name]) != now[name]),
            tuple(name for name in now if name not in then),
            tuple(name for name in then if name not in now),
        )

    def __or__(self, other: "Changes") -> "Changes":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Changes(*(tuple(dict.fromkeys(own + others)) for own, others in pairs))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        kinds = {kind: names for kind, names in vars(self).items() if names}
        return "; ".join(f"{len(names):,} {kind} ({some(names, _NAMES_SHOWN)})" for kind, names in kinds.items())


class Reading(NamedTuple):
    """What a task makes of the data as it is now."""

    fingerprint: Mapping[str, str]
    description: Mapping[str, Any]


def digest_of(fingerprint: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(fingerprint.items())).encode()).hexdigest()


def files_beyond_a_sample(data: Path | None, config: Settings) -> dict[str, str] | None:
    """For a run that reads only a sample, what is quick to know of all files: sizes, and digests of label files."""
    if data is None or not (getattr(config, "max_images", None) or getattr(config, "max_scans", None)):
        return None
    return {name: _size_or_digest(path) for name, path in _files(data).items()}


def require_unchanged(folder: RunFolder, data: Path | None, config: S, read: Callable[[S], Reading]) -> None:
    """Refuse a finished run whose data is no longer what it was trained on. `read` takes the settings to read by."""
    if not (recorded := folder.recorded_data()):
        return
    finished = f"The run in {folder.quoted} is finished"
    try:
        reading = read(config)
    except UsageError as error:
        raise UsageError(f"{finished}, but its data could not be checked for changes.\n{error}") from error
    changes = Changes.between(_without_splits(recorded), _without_splits(reading.fingerprint))
    if data and (files := files_beyond_a_sample(data, config)) is not None:
        changes = _changes_beyond_a_sample(folder, data, config, read, changes, files)
    elif data and not changes and reading.fingerprint != recorded and _has_newer_labels(folder, data):
        # foveal may draw its own split otherwise than it did. Only a label file can move an image between the user's.
        changes = Changes.between(recorded, reading.fingerprint)
    found = [*_changes_of_classes(folder.read_description(), reading.description), *([str(changes)] if changes else [])]
    if found:
        raise UsageError(
            f"{finished}, but its data has changed since: {'; '.join(found)}.\nThe run is left as it is. "
            f"To train on from it with the data as it is now, {_next_command(folder, data, config)}"
        )


def _changes_beyond_a_sample(
    folder: RunFolder, data: Path, config: S, read: Callable[[S], Reading], in_sample: Changes, files: dict[str, str]
) -> Changes:
    """An item may enter or leave the sample without any change to itself, so the files say what came and went."""
    listed = folder.recorded_files()
    if listed is not None and listed != files:
        return Changes(in_sample.changed) | Changes.between(listed, files)
    if not (in_sample.added or in_sample.removed) or not getattr(config, "max_images", None):
        return in_sample
    # No list explains it, so look for the old sample in the whole data, and for new files by their dates.
    everything = read(dataclasses.replace(config, **{"max_images": None})).fingerprint
    in_all = Changes.between(_without_splits(folder.recorded_data()), _without_splits(everything))
    written = set(_written_since(folder, data))
    return dataclasses.replace(in_all, added=tuple(name for name in in_all.added if name in written))


def _without_splits(fingerprint: Mapping[str, str]) -> dict[str, str]:
    return {name: str(FingerprintEntry.parse(text)._replace(split=None)) for name, text in fingerprint.items()}


def _changes_of_classes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = (list(each.get("classes", ())) for each in (then, now))
    kinds = {"gained": [name for name in new if name not in old], "lost": [name for name in old if name not in new]}
    found = [
        f"{counted(len(names), 'class', 'classes')} {kind} ({some(names, _NAMES_SHOWN)})"
        for kind, names in kinds.items()
        if names
    ]
    return found or ([f"the classes are in another order ({some(new, _NAMES_SHOWN)})"] if old != new else [])


def _files(data: Path) -> dict[str, Path]:
    if data.is_file():
        return {data.name: data}
    paths = {name: data / name for name in names_below(data, IMAGE_SUFFIXES | _LABEL_SUFFIXES | CLOUD_SUFFIXES)}
    return {name: path for name, path in paths.items() if path.is_file()}  # a link may lead nowhere


def _size_or_digest(path: Path) -> str:
    is_labels = path.suffix.lower() in _LABEL_SUFFIXES
    return short_digest(path.read_bytes()) if is_labels else str(path.stat().st_size)


def _written_since(folder: RunFolder, data: Path) -> list[str]:
    finished = folder.result.stat().st_mtime_ns
    return [name for name, path in _files(data).items() if path.stat().st_mtime_ns > finished]


def _has_newer_labels(folder: RunFolder, data: Path) -> bool:
    return any(Path(name).suffix.lower() in _LABEL_SUFFIXES for name in _written_since(folder, data))


def _next_command(folder: RunFolder, data: Path | None, config: Settings) -> str:
    """The end of a sentence that gives the command, with the settings that the user gave this run."""
    if data is None:
        return f"pass --init {folder.quoted} --out {folder.successor}, or in Python the same as init and out."
    recipe = read_recipe(folder.config)
    source = shlex.quote(shown(data))
    flags = flags_of(config, without=("out", "init", *recipe.chosen))
    command = f"train {recipe.task} {source} --init {folder.quoted}"
    if recipe.task == "adapt":
        command = f"adapt {folder.quoted} {source}"
    return f"run:\nfoveal {command} --out {folder.successor} {shlex.join(flags)}".rstrip()
