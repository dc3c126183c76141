"""`foveal audit`: the labels that are likeliest to be wrong, and the images that are copies or do not belong."""

import dataclasses
import io
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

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
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.leaks import SplitPolicy
from foveal.datasets.reader import read_labelled
from foveal.labels import boxes
from foveal.metrics.suspects import Reason, Suspect, class_suspects
from foveal.recipe.config import DenseConfig, ImageConfig
from foveal.recipe.ridge import held_out_probabilities
from foveal.recipe.spec import TaskSpec
from foveal.report.reporter import Reporter
from foveal.workflows.audit_page import Flagged, audit_page
from foveal.workflows.config import MOST_IMAGES, EmbeddingSettings
from foveal.workflows.embeddings import CACHE, Features, features_of
from foveal.workflows.folds import FOLDS, cross_validated
from foveal.workflows.object_classes import class_opinions
from foveal.workflows.selection import Embeddings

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
_NEIGHBOURS = 5
_FEWEST_FOR_OUTLIERS = 20
_OUTLIER_DEVIATIONS = 3.5
"""An outlier is this many robust standard deviations further from its neighbours than a typical image is."""
_MOST_OUTLIER_SCORE = 0.5


@dataclass(frozen=True)
class Audit:
    suspects: list[Flagged]
    """Likeliest fault first."""
    images: int
    metric: str
    score: float
    """The mean score of the models that judged, on images that they had not seen."""

    def as_json(self) -> dict[str, object]:
        reasons = Counter(each.suspect.reason.value for each in self.suspects)
        flagged = len({each.image for each in self.suspects})
        counts = {"images": self.images, "suspect_images": flagged, "suspects": dict(reasons.most_common())}
        return counts | {"metric": self.metric, "score": self.score}


def audit(spec: TaskSpec, data: Path, config: ImageConfig, clock: Clock) -> dict[str, object]:
    """Write the audit's files into `config.out`, and return its summary."""
    out = Path(config.out)
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / ".foveal-audit.lock"):
        with Reporter() as reporter:
            checked = _checked(spec, data, config, reporter)
            features = _features(checked, config, clock, reporter)
        groups = features.embeddings.groups
        if isinstance(config, DenseConfig):
            metric, score, faults = _dense_faults(spec, checked, groups, config, clock)
        else:
            metric, score, faults = _class_faults(checked, features)
        odd = [*_near_copies(checked.images, features.embeddings), *_outliers(checked.images, features)]
        ranked = _ranked(faults + odd)
        result = Audit(ranked, len(checked.images), metric, score)

        warnings = [*_weakness(result, isinstance(config, DenseConfig)), *checked.findings.warnings]
        summary = {"task": spec.name, "data": str(data), **result.as_json(), "warnings": warnings}
        write_bytes(out / "suspects.csv", _table(ranked))
        title = f"audit of {spec.name}: {data.name}"
        write_text(out / "audit.html", audit_page(title, [_in_words(result), *warnings], ranked, checked))
        write_json(out / "audit.json", {"format": FORMAT, **summary})
        if (out / _WORK).exists():
            shutil.rmtree(out / _WORK)
    with Reporter() as reporter:
        for warning in _weakness(result, isinstance(config, DenseConfig)):
            reporter.warn(warning)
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
    if (count := len(checked.splits["train"])) < FOLDS:
        raise UsageError(f"{data} has {counted(count, 'training image')}. Each is judged by the others, so label more.")
    return checked


def _embedding(config: ImageConfig) -> EmbeddingSettings:
    return EmbeddingSettings(**{name: getattr(config, name) for name in EmbeddingSettings.declared()})


def _seconds(share: float, config: ImageConfig, clock: Clock) -> float | None:
    """A share of what is left of --minutes."""
    return config.minutes and share * (60 * config.minutes - clock.elapsed)


def _features(checked: CheckedSet, config: ImageConfig, clock: Clock, reporter: Reporter) -> Features:
    share, small = (_FEATURES_SHARE, 0) if checked.need is Need.CLASSES else (_SIDE_SHARE, _OUTLIER_SIZE)
    cache, seconds = Path(config.out) / CACHE, _seconds(share, config, clock)
    with reporter.activity("embedding", len(checked.images), forecast=True) as advance:
        features = features_of(checked.images, cache, _embedding(config), advance, seconds=seconds, small=small)
    for failure in features.failures.values():  # the file has changed since the check
        raise failure
    return features


def _class_faults(checked: CheckedSet, features: Features) -> tuple[str, float, list[Flagged]]:
    """An image is judged by a ridge head that is fitted on the training images, less itself and its copies there.

    Wrong labels mislead that head about the others. So a second one judges, without those that the first is sure of.
    """
    images, names, several = checked.images, checked.data.classes, checked.data.multi_label
    targets = torch.tensor([[name in (image.class_names or ()) for name in names] for image in images]).float()
    is_train = torch.tensor([image.split == "train" for image in images])
    groups = torch.from_numpy(features.embeddings.groups)
    first = held_out_probabilities(features.rows, targets, several, groups, is_train)
    is_trusted = (first - targets).abs().amax(1) < _SURELY_WRONG
    is_trusted |= targets[:, ~(targets[is_train & is_trusted]).any(0)].any(1)  # no class is given up whole
    chances = held_out_probabilities(features.rows, targets, several, groups, is_train & is_trusted).numpy()
    faults = [
        Flagged(image, suspect)
        for image, truth, own in zip(images, targets.numpy(), chances, strict=True)
        for suspect in class_suspects(truth, own, names, several)
    ]
    return "agreement", 1 - len(faults) / len(images), faults


def _dense_faults(
    spec: TaskSpec, checked: CheckedSet, groups: np.ndarray, config: DenseConfig, clock: Clock
) -> tuple[str, float, list[Flagged]]:
    """The models' run is named by all that it follows from, so that only the very same audit goes on with it."""
    settings = {name: value for name, value in config.as_toml().items() if not config.declared()[name].may_change}
    run = Path(config.out) / _WORK / short_digest(encoded(repr([spec.name, checked.fingerprint(), settings])))
    for other in run.parent.glob("*"):
        if other != run:
            shutil.rmtree(other)
    opinions = {}
    if checked.need is not Need.PIXELS and len(checked.data.category_ids) > 1:
        with Reporter() as reporter, reporter.activity("objects", len(checked.images)) as advance:
            seconds = _seconds(_SIDE_SHARE, config, clock)
            opinions = class_opinions(checked, groups.tolist(), _embedding(config), seconds, advance)
    clock.add(_CLOSING_SECONDS)
    verdicts = cross_validated(spec, checked, groups.tolist(), opinions, dataclasses.replace(config, out=run), clock)
    by_name = {image.name: image for image in checked.images}
    faults = [Flagged(by_name[name], suspect) for verdict in verdicts for name, suspect in verdict.suspects]
    return spec.scoring.load().metric, float(np.mean([verdict.score for verdict in verdicts])), faults


def _near_copies(images: Sequence[LabelledImage], embeddings: Embeddings) -> Iterator[Flagged]:
    """Each image that has an earlier copy, where train comes before val. Of a set of copies, one is not listed."""
    ranks = np.argsort(sorted(range(len(images)), key=lambda at: (images[at].split, images[at].name)))
    for at in np.flatnonzero(np.bincount(embeddings.groups)[embeddings.groups] > 1).tolist():
        image, copies = images[at], embeddings.copies_of(at)
        if len(earlier := copies[ranks[copies] < ranks[at]]):
            cosines = (embeddings.vectors[earlier] @ embeddings.vectors[at]).clip(0.1, 1)
            scores = cosines * [_harm(image, images[each]) for each in earlier]
            original = images[earlier[scores.argmax()]]
            suspect = Suspect(Reason.NEAR_COPY, float(scores.max()), image.label or "", str(original.files[0]))
            yield Flagged(image, suspect, original)


def _harm(copy: LabelledImage, original: LabelledImage) -> float:
    """Of copies with two classes, the wrong one has a row of its own too. A copy in val flatters the scores."""
    return 0.5 if copy.class_names != original.class_names else 0.4 if copy.split != original.split else 0.2


def _outliers(images: Sequence[LabelledImage], features: Features) -> Iterator[Flagged]:
    if len(set(features.embeddings.groups)) < _FEWEST_FOR_OUTLIERS:
        return
    distances = features.distances_to_nearest(_NEIGHBOURS)
    median = np.median(distances)
    deviations = (distances - median) / max(1.4826 * np.median(np.abs(distances - median)), 1e-6)
    for at in np.flatnonzero(deviations > _OUTLIER_DEVIATIONS).tolist():
        score = _MOST_OUTLIER_SCORE * (1 - _OUTLIER_DEVIATIONS / 2 / deviations[at])
        yield Flagged(images[at], Suspect(Reason.OUTLIER, float(score), images[at].label or ""))


def _ranked(suspects: list[Flagged]) -> list[Flagged]:
    """Whoever opens an image for its worst suspect sees the others too, so each further one counts for less."""

    def by_score(flagged: Iterable[Flagged]) -> list[Flagged]:
        return sorted(flagged, key=lambda each: (-each.suspect.score, each.image.name))

    return by_score(
        dataclasses.replace(each, suspect=dataclasses.replace(each.suspect, score=each.suspect.score / place**0.5))
        for own in grouped(by_score(suspects), lambda each: each.image).values()
        for place, each in enumerate(own, start=1)
    )


def _weakness(result: Audit, has_budget: bool) -> list[str]:
    if result.score >= _WEAK_SCORES[result.metric]:
        return []
    advice = "Give it more --minutes, or more labels." if has_budget else "Label more images of each class."
    return [
        f"The models that judged are weak ({result.metric} {result.score:.2f} on images that they had not seen), so "
        f"most suspects are their own mistakes. {advice}"
    ]


def _in_words(result: Audit) -> str:
    flagged = len({each.image for each in result.suspects})
    return (
        f"{flagged:,} of {counted(result.images, 'image')} have a suspect. Each was judged by a model that had not "
        f"seen it ({result.metric} {result.score:.2f}). Review them from the top, and stop when few are real faults."
    )


def _table(suspects: Sequence[Flagged]) -> bytes:
    def row(flagged: Flagged) -> list[str | float | None]:
        each = flagged.suspect
        xywh = [*each.xyxy[:2], *boxes.sides(np.array(each.xyxy)).round(2).tolist()] if each.xyxy else [None] * 4
        return [str(flagged.image.files[0]), each.reason, each.label, each.suggestion, round(each.score, 4), *xywh]

    write_table(file := io.BytesIO(), COLUMNS, map(row, suspects))
    return file.getvalue()
