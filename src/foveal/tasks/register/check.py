"""Reading every scan once, to say what the data holds, and to split its pairs."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.checksums import short_digest
from foveal.base.errors import Findings, counted
from foveal.datasets.splits import NO_HISTORY, SPLITS, UNUSED, VAL_SHARE, FingerprintEntry, History, hold_out
from foveal.report.panels import Panel, Table
from foveal.tasks.register.config import RegisterConfig
from foveal.tasks.register.scenes import CELLS, Pair, ScanReader, Scene, find_scenes, read_pairs, unread_files
from foveal.tasks.register.seen import Originals, sides_in

_FEWEST_SCANS = 8
_PRINT_OPTIONS: dict[str, Any] = {
    "precision": 8,
    "suppress": False,
    "linewidth": 75,
    "threshold": 1000,
    "sign": "-",
    "floatmode": "maxprec",
    "legacy": False,
}
"""How a transform is written into a fingerprint, whatever the user's program has asked NumPy to print."""


@dataclass
class CheckedScans:
    reader: ScanReader
    splits: dict[str, list[Pair]]
    findings: Findings
    split_of: dict[Path, str] = field(default_factory=dict)
    """The split of each scan that was read."""
    listed: dict[str, list[Pair]] = field(default_factory=dict)
    """The pairs of each split before copies were left out."""

    def fingerprint(self, with_sides: bool = True) -> dict[str, str]:
        """The items of a run's `data.json`. A scan's labels are the pairs whose source it is."""
        pairs = dict.fromkeys(self.split_of, "")
        with np.printoptions(**_PRINT_OPTIONS):
            for split, members in self.listed.items():
                for pair in members:
                    pairs[pair.source] += f"{split} {pair.target.name} {pair.transform}"
        items = {}
        for path, split in self.split_of.items():
            labels = short_digest(pairs[path].encode())
            entry = FingerprintEntry(self.reader.facts[path].digest, split if with_sides else None, labels)
            items[self.reader.name(path)] = str(entry)
        return items


def check(data: Path, config: RegisterConfig) -> tuple[Findings, list[Panel]]:
    reader = ScanReader(data, config.cells or CELLS, config.voxel_size, config.fields)
    checked = check_scenes(find_scenes(data, config.poses), reader, SPLITS)
    rows = checked.findings.facts["scenes"]
    return checked.findings, [Table("Scenes", list(rows[0]), [list(row.values()) for row in rows])] if rows else []


def affordable_scans(scenes: list[Scene], reader: ScanReader, seconds: float) -> int:
    """How many scans of each scene can be read in that time, going by the quickest of a few."""
    times = []
    for path in [path for scene in scenes for path in scene.scans[:3]][:3]:
        start = time.monotonic()
        reader.digest(path)
        times.append(time.monotonic() - start)
    affordable = seconds / (2 * min(times) + 1e-6)  # with half of the time to spare
    counts = np.array([len(scene.scans) for scene in scenes])
    limits = range(max(counts.max(), _FEWEST_SCANS), _FEWEST_SCANS - 1, -1)
    return next((limit for limit in limits if np.minimum(counts, limit).sum() <= affordable), _FEWEST_SCANS)


def check_scenes(
    scenes: list[Scene], reader: ScanReader, wanted: Sequence[str], history: History = NO_HISTORY
) -> CheckedScans:
    """Reads the scenes of the splits that are `wanted`, and of the others only what it takes to choose a val split.

    `history` has the scans that the weights have seen already.
    """
    findings = Findings(facts={"scenes": [], "unreadable": []})
    checked = CheckedScans(reader, {split: [] for split in wanted}, findings)
    needs_val = bool({"train", "val"} & set(wanted)) and all(scene.split != "val" for scene in scenes)
    needs_val &= reader.root.is_dir()  # a list of scans is all for training
    pool = [scene for scene in scenes if scene.split in ("train", None)]
    held, divided = _held_out(pool, reader, history) if needs_val else ([], None)
    if held:
        findings.notes.append(
            f"There is no val split, so these scenes are held out: {findings.some(s.name for s in held)}."
        )
    for scene in scenes:
        split = "val" if scene in held else scene.split or "train"
        is_divided = scene is divided
        if split in wanted or is_divided:
            pairs = read_pairs(scene, reader, findings)
            checked.split_of |= {path: split for path in scene.used if path in reader.facts}
            for name, members in (_divided(scene, pairs, checked) if is_divided else {split: pairs}).items():
                checked.splits.get(name, []).extend(members)
            findings.facts["scenes"].append(_row(scene, "train, val" if is_divided else split, pairs, reader))
    checked.listed = dict(checked.splits)
    if needs_val:
        _leave_out_copies(checked, scenes)
    _report_copies(checked, _trained_on_before(checked, scenes, history), is_val_own=not needs_val)
    _report(checked, wanted)
    return checked


def _held_out(pool: list[Scene], reader: ScanReader, history: History) -> tuple[list[Scene], Scene | None]:
    """The scenes to validate on, or else the one to divide, where the rest have nothing but copies of its scans."""
    names = [scene.name for scene in pool]
    settled = {}
    for scene in pool:
        if sides := set(sides_in(scene, reader, history).values()) - {None}:
            settled[scene.name] = "val" if "val" in sides and "train" not in sides else "train"
    places = hold_out(names, settled=settled)
    held = [pool[at] for at in sorted(places if 0 < len(places) < len(pool) else hold_out(names))]
    if not held:
        return [], next(iter(pool), None)
    originals = Originals((path for scene in held for path in scene.used if reader.digest(path)), reader)
    rest = (path for scene in pool if scene not in held for path in scene.used if reader.digest(path))
    return ([], held[0]) if all(map(originals.of, rest)) else (held, None)


def _divided(scene: Scene, pairs: list[Pair], checked: CheckedScans) -> dict[str, list[Pair]]:
    """The only scene gives its last scans to val. Pairs that join the two parts are in neither."""
    findings = checked.findings
    count = max(3 if scene.poses else 1, round(VAL_SHARE * len(scene.used)))  # of three, two are not neighbours
    held = set(scene.used[-count:])
    train = [pair for pair in pairs if not {pair.source, pair.target} & held]
    val = [pair for pair in pairs if {pair.source, pair.target} <= held]
    original_of = functools.cache(Originals(_scans_in(val), checked.reader).of)
    if not val or all(original_of(pair.source) or original_of(pair.target) for pair in train):
        findings.warnings.append(
            "There are too few scans that differ to hold some out, so there is nothing to validate on."
        )
        return {"train": pairs}
    findings.notes.append(f"There is one scene and no val split, so its last {counted(count, 'scan')} are held out.")
    checked.split_of |= dict.fromkeys(held & checked.split_of.keys(), "val")
    return {"train": train, "val": val}


def _scans_in(pairs: list[Pair]) -> list[Path]:
    return list(dict.fromkeys(path for pair in pairs for path in (pair.source, pair.target)))


def _copies(checked: CheckedScans, split: str, other: str) -> dict[Path, Path]:
    """Each scan of `split` that is a copy or a near copy of one in `other`, with that one."""
    if not (checked.splits.get(split) and checked.splits.get(other)):
        return {}
    originals = Originals(_scans_in(checked.splits[other]), checked.reader)
    return {path: original for path in _scans_in(checked.splits[split]) if (original := originals.of(path))}


def _leave_out_copies(checked: CheckedScans, scenes: list[Scene]) -> None:
    """Train gives way, so that val is the same for `eval`, however many of the scans a run could afford to read."""
    if not (copies := _copies(checked, "train", "val")):
        return
    checked.splits["train"] = [
        pair for pair in checked.splits["train"] if not {pair.source, pair.target} & copies.keys()
    ]
    checked.split_of |= dict.fromkeys(copies, UNUSED)
    names = checked.findings.facts["left_out"] = [checked.reader.name(path) for path in copies]
    checked.findings.notes.append(
        f"Left {counted(len(names), 'copy or near copy', 'copies or near copies')} of held-out scans out of training: "
        f"{checked.findings.some(names)}."
    )
    gone = {scene.name for scene in scenes if copies.keys() >= set(scene.used)}
    for row in checked.findings.facts["scenes"]:
        row["split"] = "left out" if row["scene"] in gone else row["split"]


def _report_copies(checked: CheckedScans, known: dict[Path, str], is_val_own: bool) -> None:
    """Names the scans to score that training has seen, and marks their pairs. Those that are `known` are among them."""
    reader, findings = checked.reader, checked.findings
    in_train = (_copies(checked, "val", "train") if is_val_own else {}) | _copies(checked, "test", "train")
    originals = known | {path: reader.name(original) for path, original in in_train.items()}
    for split in checked.splits.keys() - {"train"}:
        checked.splits[split] = [
            dataclasses.replace(pair, is_leaked=pair.source in originals or pair.target in originals)
            for pair in checked.splits[split]
        ]
    in_val = {path: reader.name(original) for path, original in _copies(checked, "test", "val").items()}
    leaks = [[original, reader.name(path)] for path, original in (in_val | originals).items()]
    findings.facts["near_copies"] = leaks
    if leaks:
        listed = findings.some(name if name == original else f"{name} ≈ {original}" for original, name in leaks)
        findings.warnings.append(
            f"Training has seen {counted(len(leaks), 'scan')} to score, or a near copy, which flatters the scores: "
            f"{listed}. Keep all copies of a scan in one split. The score of other pairs ends in _without_copies."
        )


def _trained_on_before(checked: CheckedScans, scenes: list[Scene], history: History) -> dict[Path, str]:
    """Each scan to score that the weights were trained on, with the name that it had then.

    A run keeps only digests, so a near copy is found where the data has the scan itself too.
    """
    reader = checked.reader
    names = {entry.digest: name for name, entry in history.by_name.items() if entry.split == "train"}
    if not names:
        return {}
    scans = [path for scene in scenes for path in scene.used]
    former_names = set(names.values())
    for path in [path for path in scans if reader.name(path) in former_names] or scans:  # all, if they were renamed
        reader.digest(path)
    trained = {path: names[facts.digest] for path, facts in reader.facts.items() if facts.digest in names}
    scored = [path for split, pairs in checked.splits.items() if split != "train" for path in _scans_in(pairs)]
    originals = Originals(trained, reader)
    return {path: trained[original] for path in scored if (original := originals.of(path))}


def _row(scene: Scene, split: str, pairs: list[Pair], reader: ScanReader) -> dict[str, object]:
    read = [reader.facts[path] for path in scene.scans if path in reader.facts]
    points, cell = np.median([(facts.points, facts.cell) for facts in read] or [(0, 0)], axis=0)
    poses = {"poses": scene.poses.name, "pairs": len(pairs)} if scene.poses else {"poses": "none", "pairs": None}
    return {
        "scene": scene.name,
        "split": split,
        "scans": len(read),
        **poses,
        "points": int(points),
        "cell": float(cell),
    }


def _report(checked: CheckedScans, wanted: Sequence[str]) -> None:
    findings, reader = checked.findings, checked.reader
    if unreadable := findings.facts["unreadable"]:
        names = findings.some(each["path"] for each in unreadable)
        findings.warnings.append(f"Skipped {counted(len(unreadable), 'file')}: {names}. {unreadable[0]['cause']}")
    if unread := unread_files(reader.root, findings.some):
        findings.warnings.append(unread)
    dropped = {reader.name(path): facts.dropped for path, facts in reader.facts.items() if facts.dropped}
    findings.facts["dropped_points"] = dropped
    if dropped:
        findings.notes.append(
            f"Dropped {counted(sum(dropped.values()), 'point')} with NaN or infinity, in {findings.some(dropped)}."
        )
    if unposed := [row["scene"] for row in findings.facts["scenes"] if row["poses"] == "none"]:
        findings.notes.append(f"Without poses, pairs are cut from single scans: {findings.some(unposed)}.")
    findings.facts["splits"] = {split: {"pairs": len(pairs)} for split, pairs in checked.splits.items() if pairs}
    if not checked.splits[wanted[0]]:
        findings.errors.append(
            f"{reader.root} has no usable scans in the {wanted[0]} split. Add some, or name another split."
        )
