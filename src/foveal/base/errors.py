"""The two ways a command ends badly, what a check finds in data, and how their messages name things."""

import difflib
import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from foveal.base.installation import install_line, is_installed, is_runtime


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the file or flag, the cause and the fix."""


class RunFailed(RuntimeError):
    """Training could not go on. The newest checkpoint is whole."""


@dataclass
class Findings:
    """`errors` stop training; `warnings` name what is skipped or suspect; `notes` say what was assumed."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Counts, sizes and full lists of files, as JSON values."""
    lists: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The whole of each list that a message cuts short, by the text that stands for it. Pages show it."""

    def some(self, things: Iterable[object], limit: int = 5) -> str:
        """`some` of `things`, for one of these messages. All of them are kept in `lists`."""
        names = [str(thing) for thing in things]
        while len(names) > limit and self.lists.setdefault(some(names, limit), names) != names:
            limit += 1  # another list begins alike, and is as long
        return some(names, limit)

    @property
    def ok(self) -> bool:
        """Whether the data can be trained on."""
        return not self.errors

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **self.facts, "errors": self.errors, "warnings": self.warnings, "notes": self.notes}


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the entry of `known` most like `word`, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""


def some(things: Iterable[object], limit: int = 5) -> str:
    """The first few of `things`, and how many more there are."""
    names = [str(thing) for thing in things]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in '1 image' and '2,000 images'."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Users' text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def require_full_foveal(purpose: str) -> None:
    """Refuse what the runtime leaves out."""
    if is_runtime():
        raise UsageError(
            f"{purpose} needs the full foveal, with PyTorch. This is foveal-runtime, which predicts with and serves "
            "the .onnx files of foveal export.\nTo replace it, run in a clone of foveal: "
            "pip uninstall foveal-runtime && pip install ."
        )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """A module that only the `extra` installs. If it is missing, the error has the line that installs it."""
    if not (importlib.util.find_spec(module.partition(".")[0]) and is_installed(module)):
        raise UsageError(f"{purpose} needs {module}; install it with {install_line(extra)}")
    return importlib.import_module(module)
