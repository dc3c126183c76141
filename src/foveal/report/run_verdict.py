"""The verdict on a finished run. Every sentence follows from what the run measured."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foveal.base.errors import counted
from foveal.labels.labels import BACKGROUND
from foveal.report.panels import Confusion, Panel, Point, Scores, cell_text, class_score, worst_first
from foveal.report.verdict import FEW_SAMPLES, SUGGEST, Advice, Meaning, Subject, Verdict, first_of

_WIDE_MARGIN = 0.05
"""An interval that reaches further than this to each side of a share is too wide to choose between models by."""
_NEXT_TO_NOTHING = 0.05
"""A share below this is what a model that has not learnt its task may score by luck."""
_WEAKEST_NAMED = 3
_CLASS_GAP = 0.02
"""A class is weak only if it is this far behind the best one."""
_FEW_OF_A_CLASS = 10
"""With fewer examples in val, one of them moves a class's score by over a tenth."""
_LATE_SHARE = 1 / 3
"""A run was still improving if it gained in this last share of its steps."""
_NOISE_SHARE = 0.25
"""Two validations on the same samples differ by chance less than on new ones: by this share of an interval's width."""
_LOSS_WINDOWS = 5
_LOSS_FALL = 0.02
"""The training loss is still falling if its last fifth is this much below the fifth before."""


class Commands(NamedTuple):
    """The commands that go on from a run, as `Advice` takes them. They are empty where there is none."""

    longer: str = ""
    evaluate: str = ""
    check: str = ""
    audit: str = ""


@dataclass(frozen=True)
class Measured:
    subject: Subject
    scores: Scores
    panels: Sequence[Panel] = ()
    curves: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    has_seen_all: bool = True
    """Whether training made a whole pass over its data."""
    commands: Commands = Commands()

    @property
    def has_unused_labels(self) -> bool:
        return self.subject.is_sampled or self.subject.is_cut_short or not self.has_seen_all


def judge(run: Measured) -> Verdict:
    """How good the model is, how sure that is, where it is weak, whether it had stopped learning, and what to do."""
    if not run.scores.metrics:
        more = Advice("Add labelled data that differs from the rest, or a val split, and train again.")
        return Verdict(["Nothing says how good this model is, as there was no validation data."], [more])
    parts = [_quality(run), _certainty(run), _weak_classes(run), _trend(run)]
    quality, certainty, classes, trend = (part.advice for part in parts)
    advice = [*trend, *quality, *certainty, *classes]
    return Verdict([sentence for part in parts for sentence in part.summary], advice)


def _meaning(run: Measured) -> Meaning | None:
    known = {name for name, value in run.scores.metrics.items() if value is not None}
    return next((each for each in run.subject.meanings if known >= {each.metric, *each.needs}), None)


def _quality(run: Measured) -> Verdict:
    metrics, metric = run.scores.metrics, run.scores.metric
    if not (meaning := _meaning(run)):
        return Verdict([f"The model's {metric} on val is {cell_text(metrics.get(metric))}."])
    headline = meaning.sentence.format_map({name: value or 0 for name, value in metrics.items()})
    score = metrics[meaning.metric]
    baseline, comparison = _baseline(meaning.metric, metrics)
    if score > baseline or score == 1:
        low, _ = run.scores.intervals.get(meaning.metric, (score, score))
        return Verdict([headline, *comparison] if low <= baseline else [headline])
    advice = Advice("Look at how the data and its labels were read.", run.commands.check)
    return Verdict([f"The model is not usable yet. {headline}", *comparison], [advice])


def _baseline(metric: str, metrics: Mapping[str, Any]) -> tuple[float, list[str]]:
    """What a model that has learnt nothing scores, and a sentence on it if that follows from val."""
    samples = metrics["samples"]
    if metric == "top1":
        name, most = max(((name, own["support"]) for name, own in metrics["per_class"].items()), key=lambda it: it[1])
        return most / samples, [f"Always answering {name} would give {most / samples:.1%}."]
    if metric == "map":
        supports = [own["support"] for own in metrics["per_class"].values() if own["support"]]
        # In a random order, an image of the class is its own hit, and each before it is one with this chance.
        chance = (statistics.fmean(supports) - 1) / max(1, samples - 1)
        expected = chance + (1 - chance) * statistics.fmean(1 / rank for rank in range(1, samples + 1))
        return expected, [f"Guessing would give a mean AP of {expected:.2f}."]
    return _NEXT_TO_NOTHING, []


def _certainty(run: Measured) -> Verdict:
    subject, metrics, meaning = run.subject, run.scores.metrics, _meaning(run)
    metric, samples = meaning.metric if meaning else run.scores.metric, metrics["samples"]
    basis = f"This rests on {counted(samples, subject.noun)} of val"
    if not (interval := run.scores.intervals.get(metric)):
        summary, margin = [f"{basis}, and has no interval."], 0.0
    else:
        low, high = (format(end, meaning.style) if meaning else cell_text(end) for end in interval)
        name = meaning.name if meaning else metric
        summary = [f"{basis}. On new data like it, expect its {name} to be from {low} to {high} (95% interval)."]
        margin = (interval[1] - interval[0]) / 2 if meaning else 0.0

    advice = []
    if margin > _WIDE_MARGIN or samples < FEW_SAMPLES:
        summary[0] += (
            " That is too wide to choose a model by." if margin > _WIDE_MARGIN else " That is little to go on."
        )
        advice += _for_a_surer_score(run, margin)
    if subject.is_all_leaked:
        summary.append("All of val has copies or near copies in train, so the model will do worse on new data.")
        advice.insert(0, Advice("Validate on scenes that train does not have."))
    elif meaning and (clean := metrics.get(f"{metric}_without_copies")) is not None:
        summary.append(
            f"Part of val has near copies in train. Without it, the {meaning.name} is {clean:{meaning.style}}."
        )
    return Verdict(summary, advice)


def _for_a_surer_score(run: Measured, margin: float) -> list[Advice]:
    subject, samples = run.subject, run.scores.metrics["samples"]
    advice = []
    if subject.is_sampled or subject.val_total > samples:
        advice.append(Advice("Score all of val, of which the run used only a part.", run.commands.evaluate))
    needed = samples * (margin / _WIDE_MARGIN) ** 2  # an interval narrows with the root of the number of samples
    if not subject.is_sampled and max(subject.val_total, samples) < max(needed, FEW_SAMPLES):
        goal = f" About {float(f'{needed:.2g}'):,.0f} would measure it to ±{100 * _WIDE_MARGIN:.0f} points." * (
            needed > FEW_SAMPLES
        )
        advice.append(Advice(f"Add {subject.noun}s to val, drawn at random.{goal}"))
    return advice


def _weak_classes(run: Measured) -> Verdict:
    per_class = run.scores.per_class
    ranked = worst_first(per_class, run.scores.lower_is_better)
    scored = {name: score for name in ranked if (score := class_score(per_class[name])[1]) is not None}
    unmeasured = [name for name in ranked if name not in scored]
    best = next(reversed(scored.values()), 0)
    weak = [name for name, score in scored.items() if abs(best - score) > _CLASS_GAP][:_WEAKEST_NAMED]

    summary = []
    if weak:
        listed = first_of([_with_score(name, per_class[name]) for name in weak])
        summary.append(f"Its weakest {'classes are' if weak[1:] else 'class is'} {listed}.{_mistake(run, weak[0])}")
    if unmeasured and scored:
        summary.append(f"Validation had no example of {first_of(unmeasured)}.")
    return Verdict(summary, _for_better_labels(run, weak))


def _for_better_labels(run: Measured, weak: list[str]) -> list[Advice]:
    """More labels and sounder ones, for a model that makes mistakes."""
    subject, meaning = run.subject, _meaning(run)
    if not (subject.is_auditable and meaning and run.scores.metrics[meaning.metric] < 1):
        return []
    audit = Advice("Some of its mistakes may be wrong labels. Look for those, in train and val.", run.commands.audit)
    if run.has_unused_labels:
        return [audit]
    rare = [name for name in weak if 2 * subject.examples.get(name, 0) < subject.train_images]
    listed = first_of([f"{name} (now in {subject.examples.get(name, 0):,})" for name in rare])
    more = f"Label more training images{f', above all of {listed}' if rare else ''}."
    return [Advice(more, f"{SUGGEST} --run RUN"), audit]


def _with_score(name: str, scores: Mapping[str, Any]) -> str:
    column, score = class_score(scores)
    count = scores.get("support", scores.get("objects", _FEW_OF_A_CLASS))
    return f"{name} ({column} {score:.2f}{f', on only {count} in val' if count < _FEW_OF_A_CLASS else ''})"


def _mistake(run: Measured, name: str) -> str:
    """A sentence on what a class is most often taken for, if a confusion matrix shows it."""
    for matrix in (each for each in run.panels if isinstance(each, Confusion) and name in each.classes):
        counts = dict(zip(matrix.classes, matrix.counts[matrix.classes.index(name)], strict=True)) | {name: 0}
        if counts[other := max(counts, key=counts.__getitem__)]:
            fate = "missed" if other == BACKGROUND else f"taken for {other}"
            return f" Where {name} goes wrong, it is most often {fate}."
    return ""


def _trend(run: Measured) -> Verdict:
    longer = [Advice(f"Train for longer{', on all the data' * run.subject.is_sampled}.", run.commands.longer)]
    if run.has_unused_labels:
        return Verdict(["The model has not seen all of its training data."], longer)
    metric = run.scores.metric
    points = run.curves.get(f"val/{metric}", [])
    last_step = points[-1][0] if points else 0
    early = [value for step, value in points if step <= (1 - _LATE_SHARE) * last_step]
    late = [value for _, value in points[len(early) :]]
    if not (early and late):
        return _trend_of_loss(run.curves.get("train/loss", []), longer)

    best = min if metric in run.scores.lower_is_better else max
    low, high = run.scores.intervals.get(metric, (0, 0))
    before, after = best(early), best(late)
    since = points[len(early) - 1][0]
    change = f"its best {metric} was {cell_text(before)} up to step {since:,}, and {cell_text(after)} after"
    if abs(after - before) <= _NOISE_SHARE * (high - low):
        return Verdict([f"It had levelled off: {change}."])
    if best(before, after) == after:
        return Verdict([f"It was still improving: {change}."], longer)
    return Verdict([f"It got worse late in the run: {change}. The earlier weights are kept."])


def _trend_of_loss(losses: Sequence[Point], longer: list[Advice]) -> Verdict:
    """The trend of a run that was validated only near its end."""
    if not (window := len(losses) // _LOSS_WINDOWS):
        return Verdict()
    before = statistics.fmean(loss for _, loss in losses[-2 * window : -window])
    after = statistics.fmean(loss for _, loss in losses[-window:])
    unknown = "It was validated too seldom to show whether it was still improving."
    if before - after <= _LOSS_FALL * abs(before) or not before:
        return Verdict([f"{unknown} Its training loss had stopped falling."])
    fall = f"Its training loss fell by {(before - after) / abs(before):.0%} in the last fifth of the steps."
    return Verdict([f"{unknown} {fall}"], [Advice("Try a longer run.", each.command) for each in longer])
