"""The commands that go on from a run, with the settings that its user gave it."""

import dataclasses
import shlex
from collections.abc import Collection
from pathlib import Path

from foveal.base.settings import Settings
from foveal.engine.config import BUDGETS, TrainConfig
from foveal.engine.folder import Recipe, shown
from foveal.report.run_verdict import Commands

_SAMPLE_SIZES = ("max_images", "max_scans")
"""The settings that leave data unread. A run that is to go on is given all of it."""
_LONGER = 2
"""A run that is to go on is given this many times its budget."""


def flags_of(config: Settings, without: Collection[str] = ()) -> list[str]:
    """The words of a command line that set what is not a default in `config`."""
    words = []
    for name, each in config.declared().items():
        if name in without or (value := getattr(config, name)) == each.default:
            continue
        if isinstance(value, bool):
            words.append(each.flag if value else each.flag.replace("--", "--no-"))
            continue
        text = (
            ",".join(map(str, value)) if isinstance(value, tuple) else shown(value) if each.kind is Path else str(value)
        )
        # As a word of its own, such a value would be taken for a flag, or for the stand-in of a path.
        words += [f"{each.flag}={text}"] if text.startswith("-") or text.isupper() else [each.flag, text]
    return words


def reading_flags(config: Settings, chosen: Collection[str] = ()) -> list[str]:
    """The flags that say how to read the data, but for those that foveal has `chosen`."""
    return flags_of(config, {*chosen, *(name for name, each in config.declared().items() if not each.reads_labels)})


def commands_after(recipe: Recipe, config: TrainConfig) -> Commands:
    """A task of the user's own has none, as it is trained from Python."""
    if not recipe.data:
        return Commands()
    budget = {name: _LONGER * amount for name in BUDGETS if (amount := getattr(config, name))}
    of_this_machine = (name for name, each in config.declared().items() if each.may_change)
    left_out = {"out", "init", *_SAMPLE_SIZES, *recipe.chosen, *of_this_machine} - budget.keys()
    longer = flags_of(dataclasses.replace(config, **budget), left_out)
    reading = [recipe.task, "DATA", *reading_flags(config, recipe.chosen)]
    return Commands(
        longer=shlex.join(["foveal", "train", recipe.task, "DATA", "--init", "RUN", "--out", "NEW_RUN", *longer]),
        evaluate="foveal eval RUN DATA" + " --no-poses" * ("--no-poses" in reading),  # a run keeps the other flags
        check=shlex.join(["foveal", "check", *reading, "--out", "check"]),
        audit=shlex.join(["foveal", "audit", *reading, "--out", "audit"]),
    )
