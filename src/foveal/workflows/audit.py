"""`foveal audit`: the labels that are likeliest to be wrong, and the images that are copies or do not belong."""

import dataclasses
import io
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from foveal.base.checksums import short_digest
from foveal.base.errors import UsageError, counted
from foveal.base.files import encoded, locked, write_bytes, write_json, write_text
from foveal.base.grouping import grouped
from foveal.base.process import Clock
from foveal.base.text import write_table
from foveal.datasets import Need
from foveal.datasets.check import CheckedSet, Fitting, check_labelled
from foveal.datasets.leaks import SplitPolicy
from foveal.datasets.reader import read_labelled
from foveal.engine.checkpoints import read_sealed, write_sealed
from foveal.labels import boxes
from foveal.metrics.suspects import class_suspects
from foveal.nn.backbones import Rung
from foveal.recipe.config import DenseConfig, ImageConfig
from foveal.recipe.ridge import held_out_probabilities
from foveal.recipe.spec import TaskSpec
from foveal.report.reporter import Reporter
from foveal.workflows.audit_page import Flagged, audit_page
from foveal.workflows.config import MOST_IMAGES, EmbeddingSettings
from foveal.workflows.embeddings import CACHE, Embedder, Features, features_of
from foveal.workflows.folds import FOLDS, Opinions, cross_validated
from foveal.workflows.object_classes import class_opinions
from foveal.workflows.oddities import held_out_together, near_copies, outliers

FORMAT = 1
COLUMNS = ("path", "reason", "label", "suggestion", "score", "x", "y", "width", "height")
_WORK = ".foveal-audit"
_OUTLIER_SIZE = 112
"""Where the embeddings only find outliers, they are of images this small, which takes a quarter of the time."""
_FEATURES_SHARE, _SIDE_SHARE = 0.7, 0.15
"""The most of --minutes that embedding may take: for classes, and each of the other tasks' images and crops."""
_CLOSING_SECONDS = 3.0
_WEAK_SCORES = {"agreement": 0.6, "box_ap": 0.1, "mask_ap": 0.1, "miou": 0.3}
"""Models that score less are wrong more often than any labels are."""
_SURELY_WRONG = 0.9


class _Judgement(NamedTuple):
    faults: list[Flagged]
    metric: str
    score: float
    """The score of the models that judged, on images that they had not seen."""
    unlearnt: set[str]
    """The classes that a judge had no example of. Their labels are no suspects, since all would be."""


def audit(spec: TaskSpec, data: Path, config: ImageConfig, clock: Clock) -> dict[str, Any]:
    """Write the audit's files into `config.out`, and return its summary."""
    if min(config.steps or FOLDS, config.epochs or FOLDS) < FOLDS:
        raise UsageError(f"{FOLDS} models share the budget, and {config.budget} cannot be shared. Give more.")
    out = Path(config.out)
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / ".foveal-audit.lock"), Reporter() as reporter:
        checked = _checked(spec, data, config, reporter)
        judgement, odd = _Audit(spec, checked, config, clock, reporter).findings()
        suspects = _ranked(judgement.faults + odd)
        for warning in (warnings := _warnings(judgement, checked)):
            reporter.warn(warning)
        summary: dict[str, Any] = {
            "task": spec.name,
            "data": str(data),
            "images": len(checked.images),
            "suspect_images": len({each.image for each in suspects}),
            "suspects": dict(Counter(each.suspect.reason.value for each in suspects).most_common()),
            "metric": judgement.metric,
            "score": judgement.score,
            "warnings": warnings + checked.findings.warnings,
        }
        write_bytes(out / "suspects.csv", _table(suspects))
        messages = [_in_words(summary), *summary["warnings"]]
        write_text(out / "audit.html", audit_page(f"audit of {spec.name}: {data.name}", messages, suspects, checked))
        write_json(out / "audit.json", {"format": FORMAT, **summary})
        shutil.rmtree(out / _WORK)
    return summary


def _checked(spec: TaskSpec, data: Path, config: ImageConfig, reporter: Reporter) -> CheckedSet:
    """Train and val, as they are given. Data with no train split is all taken for train."""
    assert spec.need
    labelled = read_labelled(data, config.label_options, need=spec.need)
    labelled = labelled.by_page() if config.split_pages else labelled
    images = [each for each in labelled.images if each.split != "test"]
    if all(each.split == "val" for each in images):
        images = [dataclasses.replace(each, split="train") for each in images]
    if len(images) > MOST_IMAGES and not config.max_images:
        problem = f"{data} has {len(images):,} images, and an audit takes up to {MOST_IMAGES:,}."
        raise UsageError(f"{problem} Audit a part of it, or a sample with --max-images.")
    checked = check_labelled(
        dataclasses.replace(labelled, images=images),
        spec.need,
        splits=("train", "val"),
        policy=SplitPolicy.GIVEN,
        limit=config.max_images,
        contrast=Fitting(config.band_options),
    )
    reporter.tell(checked.findings)
    return checked


@dataclass
class _Audit:
    spec: TaskSpec
    checked: CheckedSet
    config: ImageConfig
    clock: Clock
    reporter: Reporter

    def __post_init__(self) -> None:
        """What a kill must not lose is kept in a folder that is named by all that it follows from."""
        declared = self.config.declared()
        settings = {name: value for name, value in self.config.as_toml().items() if not declared[name].may_change}
        name = short_digest(encoded(repr([self.spec.name, self.checked.fingerprint(), settings])))
        self._work = Path(self.config.out) / _WORK / name
        self._work.mkdir(parents=True, exist_ok=True)
        for other in set(self._work.parent.iterdir()) - {self._work}:
            shutil.rmtree(other)
        self._images = self.checked.images
        self._embedding = EmbeddingSettings(
            **{name: getattr(self.config, name) for name in EmbeddingSettings.declared()}
        )

    def findings(self) -> tuple[_Judgement, list[Flagged]]:
        """The judgement of the labels, and the images that are copies or outliers."""
        images, features = self._images, self._features()
        units = held_out_together(images, features.embeddings)
        if (count := len({unit for unit, image in zip(units, images, strict=True) if image.split == "train"})) < FOLDS:
            problem = f"{self.checked.data.root} has {counted(count, 'training image')}, not counting near copies."
            raise UsageError(f"{problem} Each is judged by the others, so label more.")
        odd = [*near_copies(images, features.embeddings), *outliers(images, features)]
        if isinstance(self.config, DenseConfig):
            return self._judge_regions(units, self.config), odd
        return self._judge_classes(units, features), odd

    def _seconds(self, share: float) -> float | None:
        """A share of what is left of --minutes."""
        return self.config.minutes and share * (60 * self.config.minutes - self.clock.elapsed)

    def _features(self) -> Features:
        share, small = (_FEATURES_SHARE, 0) if self.checked.need is Need.CLASSES else (_SIDE_SHARE, _OUTLIER_SIZE)
        embedder = Embedder(self._images, self._embedding, small)
        if (seconds := self._seconds(share)) is not None:
            if not (path := self._work / "size").exists():  # another timing could give a size that the cache lacks
                write_sealed(path, {"rung": tuple(embedder.best_within(seconds / len(self._images)))})
            embedder.rung = Rung(*read_sealed(path)["rung"])
        with self.reporter.activity("embedding", len(self._images), forecast=True) as advance:
            features = features_of(self._images, Path(self.config.out) / CACHE, embedder, advance)
        for failure in features.failures.values():  # the file has changed since the check
            raise failure
        return features

    def _judge_classes(self, units: list[int], features: Features) -> _Judgement:
        """An image is judged by a ridge head that is fitted on the training images, less itself and its copies there.

        Wrong labels mislead that head about the others. So a second one judges, without the surely wrong ones.
        """
        images, names, several = self._images, self.checked.data.classes, self.checked.data.multi_label
        targets = torch.tensor([[name in (image.class_names or ()) for name in names] for image in images]).float()
        is_train, groups = torch.tensor([image.split == "train" for image in images]), torch.tensor(units)
        first = held_out_probabilities(features.rows, targets, several, groups, is_train)
        is_trusted = (first - targets).abs().amax(1) < _SURELY_WRONG
        is_trusted |= targets[:, ~targets[is_train & is_trusted].any(0)].any(1)  # no class is given up whole
        chances = held_out_probabilities(features.rows, targets, several, groups, is_train & is_trusted)

        unlearnt = [len(groups[is_train & (column > 0)].unique()) < 2 for column in targets.T]
        chances[:, unlearnt] = targets[:, unlearnt]
        faults = [
            Flagged(image, suspect)
            for image, truth, own in zip(images, targets.numpy(), chances.numpy(), strict=True)
            for suspect in class_suspects(truth, own, names, several)
        ]
        skipped = {name for name, is_unlearnt in zip(names, unlearnt, strict=True) if is_unlearnt}
        return _Judgement(faults, "agreement", 1 - len(faults) / len(images), skipped)

    def _judge_regions(self, units: list[int], config: DenseConfig) -> _Judgement:
        opinions = self._opinions(units)
        self.clock.add(_CLOSING_SECONDS)
        run = dataclasses.replace(config, out=self._work / "folds")
        verdicts = cross_validated(self.spec, self.checked, units, opinions, run, self.clock)
        unit = "pixels" if self.checked.need is Need.PIXELS else "objects"
        unlearnt = set(+self.checked.count(unit, "val")) - set(+self.checked.count(unit, "train"))
        by_name = {image.name: image for image in self._images}
        found = (pair for verdict in verdicts for pair in verdict.suspects)
        faults = [Flagged(by_name[name], suspect) for name, suspect in found if suspect.label not in unlearnt]
        score = float(np.mean([verdict.score for verdict in verdicts]))
        return _Judgement(faults, self.spec.scoring.load().metric, score, unlearnt)

    def _opinions(self, units: list[int]) -> Opinions:
        if self.checked.need is Need.PIXELS or len(self.checked.data.category_ids) < 2:
            return {}
        if not (path := self._work / "opinions").exists():
            with self.reporter.activity("objects", len(self._images)) as advance:
                found = class_opinions(self.checked, units, self._embedding, self._seconds(_SIDE_SHARE), advance)
            write_sealed(path, {"odds": {image.name: torch.from_numpy(odds) for image, odds in found.items()}})
        return {name: odds.numpy() for name, odds in read_sealed(path)["odds"].items()}


def _ranked(suspects: list[Flagged]) -> list[Flagged]:
    """Whoever opens an image for its worst suspect sees the others too, so each further one counts for less."""

    def by_score(flagged: Iterable[Flagged]) -> list[Flagged]:
        return sorted(flagged, key=lambda each: (-each.suspect.score, each.image.name))

    return by_score(
        dataclasses.replace(each, suspect=dataclasses.replace(each.suspect, score=each.suspect.score / place**0.5))
        for own in grouped(by_score(suspects), lambda each: each.image).values()
        for place, each in enumerate(own, start=1)
    )


def _warnings(judgement: _Judgement, checked: CheckedSet) -> list[str]:
    warnings = []
    if judgement.score < _WEAK_SCORES[judgement.metric]:
        advice = (
            "Label more images of each class." if checked.need is Need.CLASSES else "Give more --minutes or labels."
        )
        warnings.append(
            f"The models that judged are weak ({judgement.metric} {judgement.score:.2f} on images that they had not "
            f"seen), so most suspects are their own mistakes. {advice}"
        )
    if judgement.unlearnt:
        names = checked.findings.some(sorted(judgement.unlearnt))
        warnings.append(f"Train has too few distinct images of these classes to judge their labels by: {names}.")
    if any(image.extract for image in checked.images):
        warnings.append("The annotator cannot open images that are inside label files. Audit foveal convert's copy.")
    return warnings


def _in_words(summary: dict[str, Any]) -> str:
    return (
        f"{summary['suspect_images']:,} of {counted(summary['images'], 'image')} have a suspect. Each was judged by a "
        f"model that had not seen it ({summary['metric']} {summary['score']:.2f}). Review them from the top, and stop "
        "when few are real faults."
    )


def _table(suspects: Sequence[Flagged]) -> bytes:
    def row(flagged: Flagged) -> list[str | float | None]:
        each = flagged.suspect
        xywh = [*each.xyxy[:2], *boxes.sides(np.array(each.xyxy)).round(2).tolist()] if each.xyxy else [None] * 4
        return [str(flagged.image.files[0]), each.reason, each.label, each.suggestion, round(each.score, 4), *xywh]

    write_table(file := io.BytesIO(), COLUMNS, map(row, suspects))
    return file.getvalue()
