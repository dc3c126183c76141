"""The table of `foveal compare`, from what its `--json` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from foveal.report.panels import Table, cell_text

_COLUMN_GAP = 2


def comparison_table(comparison: Mapping[str, Any], width: int) -> Table:
    """A column for each run. If those do not fit `width` characters and rows would be narrower, a row for each."""
    runs = comparison["runs"]
    settings = comparison["differing_settings"]
    by_column = _lines(runs, settings, [name for run in runs for name in run["scores"]])
    main_scores = [name for run in runs for name in list(run["scores"])[:1]]
    by_row = [list(cells) for cells in zip(*_lines(runs, settings, main_scores), strict=True)]
    header, *rows = by_column if _width(by_column) <= max(width, _width(by_row)) else by_row
    return Table("", header, [list(row) for row in rows])


def _lines(runs: Sequence[Mapping[str, Any]], settings: Sequence[str], scores: Sequence[str]) -> list[list[str]]:
    """For each fact, its name and then its text for every run. A fact that no run has is left out."""
    facts = [("run", [run["run"] for run in runs]), ("task", [run["task"] for run in runs])]
    if any(run["state"] != "finished" for run in runs):
        facts.append(("state", [run["state"] for run in runs]))
    facts += [
        (
            "--" + name.replace("_", "-") if name != "data" else name,
            [_setting(run["settings"].get(name)) for run in runs],
        )
        for name in settings
    ]
    facts += [(name, [_score(run, name) for run in runs]) for name in dict.fromkeys(scores)]
    facts += [
        ("samples scored", [run["samples"] for run in runs]),
        ("steps", [run["steps"] for run in runs]),
        ("minutes trained", [_amount(run["train_seconds"] and run["train_seconds"] / 60) for run in runs]),
        ("MB", [_amount(run["megabytes"]) for run in runs]),
        ("ms an image", [_amount(run["milliseconds"]) for run in runs]),
    ]
    if len({run["timed_in"] for run in runs} - {None}) > 1:
        facts.append(("timed in", [run["timed_in"] for run in runs]))
    return [[name, *map(cell_text, cells)] for name, cells in facts if any(cell is not None for cell in cells)]


def _setting(value: Any) -> str | None:
    if isinstance(value, list):
        return ",".join(map(str, value)) or None
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    return None if value is None else str(value)


def _score(run: Mapping[str, Any], name: str) -> str | None:
    if name not in run["scores"]:
        return None
    interval = run["intervals"].get(name)
    return cell_text(run["scores"][name]) + (f" [{', '.join(map(cell_text, interval))}]" if interval else "")


def _amount(value: float | None) -> str | None:
    """One decimal, or two figures of a small amount."""
    if value is None:
        return None
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"


def _width(lines: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) + _COLUMN_GAP for column in zip(*lines, strict=True)) - _COLUMN_GAP
