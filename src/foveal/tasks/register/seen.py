"""What a run knows of the scans that it has seen, and which scans of other data `eval` therefore scores."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

from foveal.base.errors import UsageError, counted
from foveal.datasets.findings import Findings
from foveal.datasets.history import History
from foveal.tasks.register.scenes import Library, Scene

UNUSED = "unused"
"""The side of a scan that is left out of training, since it is a copy of a held-out one."""


def lacks_sides(record: Mapping[str, str]) -> bool:
    """Runs from before a scan's side was recorded have only its digest and that of its pairs."""
    return any(facts.count(" ") == 1 for facts in record.values())


def history_of(record: Mapping[str, str]) -> History:
    """From a run's fingerprint."""
    if lacks_sides(record):
        return History()
    words = {name: facts.split(" ") for name, facts in record.items()}
    used = History.of({name: record[name] for name, each in words.items() if each[1] != UNUSED}, ())
    by_digest = {each[0]: UNUSED for each in words.values()} | dict(used.by_digest)
    return History({name: (each[0], each[1]) for name, each in words.items()}, by_digest)


def sides_in(scene: Scene, library: Library, history: History) -> dict[Path, str | None]:
    """The side that each scan had in the run, by its content."""
    if not history.by_digest:
        return dict.fromkeys(scene.used)
    return {path: history.split_of(library.name(path), library.digest(path)) for path in scene.used}


def scenes_to_score(
    scenes: list[Scene], asked: str | None, record: Mapping[str, str], library: Library, findings: Findings
) -> tuple[str, list[Scene]]:
    """The split to score, and the scenes to find it in. Where the data has no val split, the run's own sides hold."""
    named = {scene.split for scene in scenes}
    if asked is None and "test" in named and not named & {"train", "val"}:
        raise UsageError("The data has only a test split. Pass --split test.")
    if asked == "all":
        return "test", [dataclasses.replace(scene, split="test") for scene in scenes]
    split, pool = asked or "val", [scene for scene in scenes if scene.split != "test"]
    if split == "test" or ("val" in named and named & {"train", None}):
        return split, scenes

    history = history_of(record)
    sides = {path: side for scene in pool for path, side in sides_in(scene, library, history).items()}
    trained = {path for path, side in sides.items() if side == "train"}
    if trained and split == "train":
        return "test", _only(trained, pool)
    if trained and (unseen := _unseen(pool, sides)):
        findings.notes.append(f"Left out {counted(len(trained), 'scan')} that the run trained on.")
        return "test", _only(unseen, pool)
    if lacks_sides(record) and _has_any(pool, library, {facts.partition(" ")[0] for facts in record.values()}):
        return split, scenes  # such a run held scenes out by their names, as the check does again
    if asked is None and "train" not in named:
        findings.notes.append("The data has no splits, so all of it is scored.")
    elif split == "train" or not any(sides.values()):
        return split, scenes
    return "test", _only(sides, pool)


def _unseen(pool: list[Scene], sides: Mapping[Path, str | None]) -> set[Path]:
    """New scans of a scene that was trained on show much the same place, so they count only if there are no others."""
    new_scenes = [scene for scene in pool if all(sides[path] != "train" for path in scene.used)]
    new = {path for path, side in sides.items() if side is None}
    held_out = {path for path, side in sides.items() if side == "val"}
    return held_out | new.intersection(path for scene in new_scenes for path in scene.used) or new


def _has_any(pool: list[Scene], library: Library, digests: Collection[str]) -> bool:
    return any(library.digest(path) in digests for scene in pool for path in scene.used)


def _only(scans: Collection[Path], pool: list[Scene]) -> list[Scene]:
    """As a test split, which no check divides again."""
    parts = [
        dataclasses.replace(scene, split="test", skipped=frozenset(path for path in scene.used if path not in scans))
        for scene in pool
    ]
    return [scene for scene in parts if scene.used]
