"""Reading every scan once, to say what the data holds, and to split its pairs."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.data.findings import Findings
from foveal.data.splits import SPLITS, VAL_SHARE, hold_out
from foveal.errors import counted, some
from foveal.report.panels import Panel, Table
from foveal.tasks.register.config import RegisterConfig
from foveal.tasks.register.scans import CELLS
from foveal.tasks.register.scenes import Library, Pair, Scene, find_scenes, read_pairs

_FEWEST_SCANS = 8


@dataclass
class Checked:
    library: Library
    splits: dict[str, list[Pair]]
    findings: Findings

    def fingerprint(self) -> dict[str, str]:
        """Each scan's digest, with that of the pairs whose source it is."""
        pairs = {path: hashlib.sha256() for path in self.library.facts}
        for split, members in self.splits.items():
            for pair in members:
                pairs[pair.source].update(f"{split} {pair.target.name} {pair.transform}".encode())
        return {
            self.library.name(path): f"{facts[3]} {pairs[path].hexdigest()[:16]}"
            for path, facts in self.library.facts.items()
        }


def check(data: Path, config: RegisterConfig) -> tuple[Findings, list[Panel]]:
    checked = check_scenes(
        find_scenes(data, config.poses), Library(data, config.cells or CELLS, config.voxel_size), SPLITS
    )
    rows = checked.findings.facts["scenes"]
    return checked.findings, [Table("Scenes", list(rows[0]), [list(row.values()) for row in rows])] if rows else []


def affordable_scans(scenes: list[Scene], library: Library, seconds: float) -> int:
    """How many scans of each scene can be read in that time, going by the quickest of a few."""
    times = []
    for path in [path for scene in scenes for path in scene.scans[:3]][:3]:
        start = time.monotonic()
        library.digest(path)
        times.append(time.monotonic() - start)
    affordable, counts = seconds / (2 * min(times) + 1e-6), np.array([len(scene.scans) for scene in scenes])
    limits = range(max(counts.max(), _FEWEST_SCANS), _FEWEST_SCANS - 1, -1)
    return next((limit for limit in limits if np.minimum(counts, limit).sum() <= affordable), _FEWEST_SCANS)


def check_scenes(scenes: list[Scene], library: Library, wanted: Sequence[str]) -> Checked:
    """Reads the scenes of the splits that are `wanted`, and no others."""
    findings = Findings(facts={"scenes": [], "unreadable": []})
    checked, pool = (
        Checked(library, {split: [] for split in wanted}, findings),
        [s for s in scenes if s.split in ("train", None)],
    )
    needs_val = bool({"train", "val"} & set(wanted)) and all(scene.split != "val" for scene in scenes)
    held = [pool[at] for at in sorted(hold_out([scene.name for scene in pool]))] if needs_val else []
    if held:
        findings.notes.append(f"There is no val split, so these scenes are held out: {some(s.name for s in held)}.")
    for scene in scenes:
        split, is_divided = "val" if scene in held else scene.split or "train", needs_val and pool == [scene]
        if split in wanted or is_divided:
            pairs = read_pairs(scene, library, findings)
            for name, members in (_divided(scene, pairs, findings) if is_divided else {split: pairs}).items():
                checked.splits.get(name, []).extend(members)
            findings.facts["scenes"].append(_row(scene, "train, val" if is_divided else split, pairs, library))
    _report(checked, wanted)
    return checked


def _divided(scene: Scene, pairs: list[Pair], findings: Findings) -> dict[str, list[Pair]]:
    """The only scene gives its last scans to val. Pairs that join the two parts are in neither."""
    count = max(3 if scene.poses else 1, round(VAL_SHARE * len(scene.used)))
    held = set(scene.used[-count:])
    train = [pair for pair in pairs if not {pair.source, pair.target} & held]
    val = [pair for pair in pairs if {pair.source, pair.target} <= held]
    if not train or not val:
        findings.warnings.append("There are too few scans to hold some out, so there is nothing to validate on.")
        return {"train": pairs}
    findings.notes.append(f"There is one scene and no val split, so its last {counted(count, 'scan')} are held out.")
    return {"train": train, "val": val}


def _row(scene: Scene, split: str, pairs: list[Pair], library: Library) -> dict[str, object]:
    read = [library.facts[path][:3] for path in scene.scans if path in library.facts]
    points, _, cell = np.median(read or [(0, 0, 0)], axis=0)
    poses = {"poses": scene.poses.name, "pairs": len(pairs)} if scene.poses else {"poses": "none", "pairs": None}
    return {
        "scene": scene.name,
        "split": split,
        "scans": len(read),
        **poses,
        "points": int(points),
        "cell": float(cell),
    }


def _report(checked: Checked, wanted: Sequence[str]) -> None:
    findings, library = checked.findings, checked.library
    if unreadable := findings.facts["unreadable"]:
        names = some(each["path"] for each in unreadable)
        findings.warnings.append(f"Skipped {counted(len(unreadable), 'file')}: {names}. {unreadable[0]['cause']}")
    dropped = findings.facts["dropped_points"] = {
        library.name(p): facts[1] for p, facts in library.facts.items() if facts[1]
    }
    if dropped:
        findings.notes.append(
            f"Dropped {counted(sum(dropped.values()), 'point')} with NaN or infinity, in {some(dropped)}."
        )
    if unposed := [row["scene"] for row in findings.facts["scenes"] if row["poses"] == "none"]:
        findings.notes.append(f"Without poses, pairs are cut from single scans: {some(unposed)}.")
    findings.facts["splits"] = {split: {"pairs": len(pairs)} for split, pairs in checked.splits.items() if pairs}
    if not checked.splits[wanted[0]]:
        findings.errors.append(
            f"{library.root} has no usable scans in the {wanted[0]} split. Add some, or name another split."
        )
