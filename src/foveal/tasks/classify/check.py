"""Decoding every image once, to find what is wrong with the data before it is trained on."""

import dataclasses
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.cache import ArrayCache
from foveal.base.errors import UsageError, counted, nearest, some
from foveal.base.folders import natural_key
from foveal.base.images import UnreadableImage, decode, opened, read_file, upright_size
from foveal.base.reading import read_each
from foveal.datasets.findings import Findings, size_facts
from foveal.datasets.formats.class_folders import Sample, digest, list_samples, with_validation
from foveal.datasets.history import Division, History, Picture
from foveal.datasets.leaks import place
from foveal.datasets.near_copies import thumbnail
from foveal.datasets.splits import SPLITS, interleave
from foveal.report.panels import Panel, Table
from foveal.tasks.classify.config import ClassifyConfig

_IMBALANCE = 3.0


def decoded_side(size: int | None) -> int:
    """The short side that images are decoded to, in training and in prediction alike."""
    return max(256, size or 0)


@dataclass(frozen=True)
class Sound:
    """What is known of an image that decodes."""

    size: tuple[int, int]
    picture: Picture
    pixel_digest: str


class Inspection:
    """Decodes samples in an order in which every prefix is a stratified sample, and caches what it decodes."""

    def __init__(self, samples: list[Sample], side: int, cache: ArrayCache) -> None:
        order = interleave([s.name for s in samples], [(s.split, s.label) for s in samples])
        self._samples, self._side, self._cache = [samples[at] for at in order], side, cache
        self._results: list[Sound | UsageError] = []

    def run(self, limit: int | None = None, seconds: float | None = None) -> int:
        """Go on until `limit` samples are inspected, or `seconds` have passed. Returns how many are."""
        strata = len({(sample.split, sample.label) for sample in self._samples})
        samples, start = self._samples[: limit and max(limit, strata)], time.monotonic()  # no class is ever left out
        del self._results[len(samples) :]
        with closing(read_each(self._inspect, samples[len(self._results) :])) as results:
            for result in results:
                self._results.append(result)
                if seconds is not None and time.monotonic() - start > seconds and len(self._results) >= 2 * strata:
                    break
        return len(self._results)

    def _inspect(self, sample: Sample) -> Sound:
        with opened(sample.path, content := read_file(sample.path)) as image:
            size, decoded = upright_size(image), decode(image, self._side)
        pixels = np.asarray(decoded)
        self._cache.put(sample.path, pixels)
        return Sound(size, Picture(sample.name, digest(content), thumbnail(decoded)), digest(pixels.tobytes()))

    def sound(self, division: Division, history: History, findings: Findings) -> dict[Sample, Sound]:
        """The samples that decode, in order, each in its final split. The others are named in `findings`."""
        broken = [result for result in self._results if isinstance(result, UnreadableImage)]
        findings.facts["unreadable"] = [{"path": str(error.path), "cause": error.cause} for error in broken]
        if broken:
            listed = "".join(f"\n  {error.path}: {error.cause}" for error in broken[:50])
            more = "\n  and more: foveal check --json lists all" if len(broken) > 50 else ""
            findings.warnings.append(f"Skipped {counted(len(broken), 'unreadable image')}:{listed}{more}")
        pairs = zip(self._samples, self._results, strict=False)
        sound = {sample: result for sample, result in pairs if isinstance(result, Sound)}
        pictures, splits = [each.picture for each in sound.values()], [sample.split or "train" for sample in sound]
        places = place(pictures, splits, division, history, findings, [sample.label for sample in sound])
        return {
            dataclasses.replace(sample, split=split, is_leaked=is_leaked): sound[sample]
            for sample, (split, is_leaked) in zip(sound, places, strict=True)
        }


def check(data: Path, config: ClassifyConfig) -> tuple[Findings, list[Panel]]:
    findings = Findings()
    samples, division = with_validation(list_samples(data, findings))
    inspection = Inspection(samples, decoded_side(None), ArrayCache(0))
    inspection.run()
    review(data, inspection.sound(division, History(), findings), findings)
    splits = findings.facts["splits"]
    names = sorted({name for split in splits.values() for name in split["per_class"]}, key=natural_key)
    rows = [[name, *(split["per_class"].get(name, 0) for split in splits.values())] for name in names]
    totals = ["all", *(split["images"] for split in splits.values())]
    return findings, [Table("Images", ["class", *splits], [*rows, totals])]


def review(data: Path, sound: dict[Sample, Sound], findings: Findings) -> list[str]:
    """Add counts, sizes, imbalance and duplicates to `findings`, and return the classes: those of `train`."""
    counts = {split: Counter(s.label for s in sound if s.split == split) for split in SPLITS}
    classes = sorted(counts["train"], key=natural_key)
    findings.facts["classes"] = classes
    findings.facts["splits"] = {
        split: {
            "images": tally.total(),
            "per_class": {name: tally[name] for name in sorted(tally, key=natural_key)},
        }
        for split, tally in counts.items()
        if tally
    }
    if len(classes) < 2:
        found = f"only one class, {classes[0]!r}" if classes else "no readable training images"
        findings.errors.append(
            f"{data} has {found}. A classifier chooses between classes, so it needs at least two: "
            "name the folder that holds a subfolder for each."
        )
        return classes
    _review_sizes([each.size for each in sound.values()], findings)
    _review_classes(classes, counts, findings)
    _review_duplicates(sound, findings)
    return classes


def _review_sizes(sizes: list[tuple[int, int]], findings: Findings) -> None:
    low, median, high = findings.facts.setdefault("sizes", size_facts(sizes)).values()
    spread = "" if low == high else f" (from {low[0]}×{low[1]} to {high[0]}×{high[1]})"
    splits = ", ".join(f"{split['images']:,} {name}" for name, split in findings.facts["splits"].items())
    findings.notes.append(
        f"{splits} images of {median[0]}×{median[1]} px{spread}, in {len(findings.facts['classes'])} classes."
    )


def _review_classes(classes: list[str], counts: dict[str, Counter[str]], findings: Findings) -> None:
    if absent := [name for name in classes if not counts["val"][name]]:
        findings.warnings.append(
            f"Classes with no images in val, which therefore are not measured: {some(absent, 20)}."
        )
    for split in ("val", "test"):
        for name in sorted(counts[split].keys() - set(classes)):
            findings.warnings.append(
                f"The class {name!r} is in {split} but not in train, so its "
                f"{counted(counts[split][name], 'image')} will count as wrong.{nearest(name, classes)}"
            )
    spellings = Counter(name.casefold() for name in classes)
    if alike := [name for name in classes if spellings[name.casefold()] > 1]:
        findings.warnings.append(
            f"These are taken as different classes, but differ only in letter case: {some(alike, 20)}."
        )
    (common, most), *_, (rare, fewest) = counts["train"].most_common()
    findings.facts["imbalance"] = most / fewest
    if most / fewest >= _IMBALANCE:
        findings.warnings.append(
            f"The classes are imbalanced: {common!r} has {most:,} training images and {rare!r} has {fewest:,}. "
            "If rare classes matter as much as common ones, pass --class-weights balanced."
        )


def _review_duplicates(sound: dict[Sample, Sound], findings: Findings) -> None:
    copies: dict[str, list[Sample]] = defaultdict(list)
    for sample in sorted(sound, key=lambda sample: sample.name):
        copies[sound[sample].pixel_digest].append(sample)
    kinds = {
        "across_splits": (
            [g for g in copies.values() if len({s.split for s in g}) > 1],
            "splits, which flatters the scores",
        ),
        "across_classes": (
            [g for g in copies.values() if len({s.label for s in g}) > 1],
            "classes, so a label is wrong",
        ),
    }
    findings.facts["duplicates"] = {kind: [[s.name for s in g] for g in groups] for kind, (groups, _) in kinds.items()}
    for groups, harm in kinds.values():
        if groups:
            listed = some((" = ".join(sample.name for sample in group[:4]) for group in groups), 10)
            findings.warnings.append(f"{counted(len(groups), 'image')} with duplicates across {harm}: {listed}.")
