"""The verdict on checked data, from the facts that `foveal check --json` prints."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.base.errors import Findings, counted
from foveal.report.verdict import FEW_SAMPLES, SUGGEST, Advice, Verdict, first_of

_FEW_TO_LEARN = 10
"""A class with fewer images or objects than this in train is seldom learnt well."""
_SMALL_VAL = 100
"""A share that is measured on fewer samples may be off by over a tenth."""
_NORMAL_QUANTILE = 1.96


def judge_data(task: str, findings: Findings, flags: Sequence[str], is_auditable: bool) -> Verdict:
    """Whether the data can be trained on, what it lacks, and what to do. `flags` are those it was read with."""
    if not findings.ok:
        errors = counted(len(findings.errors), "error")
        return Verdict([f"The data cannot be trained on: it has {errors}."], [Advice("Mend that, and check again.")])
    splits = findings.facts["splits"]
    summary = ["The data can be trained on."]
    advice = []
    if findings.warnings:
        advice.append(Advice(f"Read the warning{'s' * (len(findings.warnings) > 1)}, and mend what matters."))

    unit, counts = _class_counts(splits["train"])
    ranked, most = sorted(counts, key=counts.__getitem__), max(counts.values(), default=0)
    if rare := [f"{name} ({counts[name]:,})" for name in ranked if 2 * counts[name] <= most]:
        summary.append(f"Train has few {unit} of {first_of(rare)}, against {most:,} of its commonest class.")
    if unit != "pixels" and (few := [name for name in ranked if counts[name] < _FEW_TO_LEARN]):
        text = f"Label more of {first_of(few)}: train has under {_FEW_TO_LEARN} {unit} of each."
        advice.append(Advice(text, SUGGEST if is_auditable else ""))

    noun = "image" if "images" in splits["train"] else "pair"
    if not (val := splits.get("val", {}).get(f"{noun}s", 0)):
        summary.append("There is nothing to validate on, so a run will not say how good its model is.")
    elif val < _SMALL_VAL:
        margin = min(0.5, _NORMAL_QUANTILE * math.sqrt(0.25 / val))  # for a share of a half, which varies the most
        summary.append(f"Val has only {counted(val, noun)}, so a score may be off by up to about {margin:.2f}.")
    if val < FEW_SAMPLES:
        advice.append(Advice(f"Add {noun}s to val, drawn at random."))

    reading = [task, "DATA", *flags]
    advice.append(Advice("Train a model.", shlex.join(["foveal", "train", *reading, "--out", "run", "--minutes", "5"])))
    if is_auditable:
        advice.append(Advice("Look for wrong labels.", shlex.join(["foveal", "audit", *reading, "--out", "audit"])))
    return Verdict(summary, advice)


def _class_counts(split: Mapping[str, Any]) -> tuple[str, dict[str, int]]:
    """What a split's classes are counted in, and the count of each class that it has any of."""
    per_class = split.get("per_class", {})
    if not any(isinstance(each, dict) for each in per_class.values()):
        return "images", per_class
    unit = "objects" if split["objects"] else "pixels"
    return unit, {name: own[unit] for name, own in per_class.items() if own.get(unit)}
