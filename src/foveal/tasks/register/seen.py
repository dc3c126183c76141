"""What a run knows of the scans that it has seen, and which scans of other data `eval` therefore scores."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

from foveal.base.errors import Findings, counted
from foveal.datasets.scoring import ALL, SCORING_EVERYTHING, is_given, split_to_score
from foveal.datasets.splits import History
from foveal.tasks.register.scenes import ScanReader, Scene


def lacks_sides(history: History) -> bool:
    """Whether a run is from before each scan's split was recorded."""
    return any(entry.split is None for entry in history.by_name.values())


def sides_in(scene: Scene, reader: ScanReader, history: History) -> dict[Path, str | None]:
    """The side that each scan had in the run, by its content."""
    if not history.by_digest:
        return dict.fromkeys(scene.used)
    return {path: history.split_of(reader.name(path), reader.digest(path)) for path in scene.used}


def scenes_to_score(
    scenes: list[Scene], asked: str | None, history: History, reader: ScanReader, findings: Findings
) -> tuple[str, list[Scene]]:
    """The split to score, and the scenes to find it in. Where the data has no val split, the run's own sides hold."""
    named = {scene.split for scene in scenes}
    split = split_to_score(asked, named)
    if asked == ALL:
        return split, [dataclasses.replace(scene, split=split) for scene in scenes]
    if is_given(split, named):
        return split, scenes

    pool = [scene for scene in scenes if scene.split != "test"]
    sides = {path: side for scene in pool for path, side in sides_in(scene, reader, history).items()}
    trained = {path for path, side in sides.items() if side == "train"}
    if trained and split == "train":
        return "test", _only(trained, pool)
    if trained and (unseen := _unseen(pool, sides)):
        findings.notes.append(f"Left out {counted(len(trained), 'scan')} that the run trained on.")
        return "test", _only(unseen, pool)
    if lacks_sides(history) and _has_any(pool, reader, {entry.digest for entry in history.by_name.values()}):
        return split, scenes  # such a run held scenes out by their names, as the check does again
    if asked is None and "train" not in named:
        findings.notes.append(SCORING_EVERYTHING)
    elif split == "train" or not any(sides.values()):
        return split, scenes
    return "test", _only(sides, pool)


def _unseen(pool: list[Scene], sides: Mapping[Path, str | None]) -> set[Path]:
    """New scans of a scene that was trained on show much the same place, so they count only if there are no others."""
    new_scenes = [scene for scene in pool if all(sides[path] != "train" for path in scene.used)]
    new = {path for path, side in sides.items() if side is None}
    held_out = {path for path, side in sides.items() if side == "val"}
    return held_out | new.intersection(path for scene in new_scenes for path in scene.used) or new


def _has_any(pool: list[Scene], reader: ScanReader, digests: Collection[str]) -> bool:
    return any(reader.digest(path) in digests for scene in pool for path in scene.used)


def _only(scans: Collection[Path], pool: list[Scene]) -> list[Scene]:
    """As a test split, which no check divides again."""
    parts = [
        dataclasses.replace(scene, split="test", skipped=frozenset(path for path in scene.used if path not in scans))
        for scene in pool
    ]
    return [scene for scene in parts if scene.used]
