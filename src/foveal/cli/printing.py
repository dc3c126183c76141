"""Prints results on standard output, for people to read. Users' text is never read as markup."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from foveal.base.errors import counted, printable
from foveal.datasets.findings import Findings
from foveal.engine.folder import Run
from foveal.report.console import tolerating_hangup
from foveal.report.panels import Panel, Table, cell_text, interval_text, per_class_table

_MOST_CLASSES_IN_A_SUMMARY = 20


def say(message: str, style: str = "") -> None:
    Console(file=tolerating_hangup(sys.stdout), soft_wrap=True).print(Text(printable(message), style))


def print_table(table: Table) -> None:
    grid = RichTable(box=None, pad_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(Text(name), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell_text(value))) for value in row))
    console = Console(file=tolerating_hangup(sys.stdout))
    console.width = console.width if console.is_terminal else 200
    console.print(grid)


def _headline(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {cell_text(value)}" for name, value in metrics.items() if isinstance(value, int | float))


def print_metrics(metrics: dict[str, Any]) -> None:
    if "per_class" in metrics:
        print_table(per_class_table(metrics["per_class"]))
        say("")
    say(_headline(metrics), "bold")


def print_scores(run: Run) -> None:
    """Print a run's scores: those of its weakest classes, and the overall ones with their intervals."""
    say("")
    if per_class := run.metrics.get("per_class"):
        _print_worst_first(per_class)
    say(f"{'Validation' if run.intervals else 'Best validation'}: {_headline(run.metrics)}", "bold")
    if run.intervals:
        say("95% intervals: " + "  ".join(f"{name} {interval_text(ends)}" for name, ends in run.intervals.items()))
    if run.metrics != run.best_validation:
        say("What picking the best of several validations added is taken off, so foveal eval on val may show more.")


def _print_worst_first(per_class: dict[str, dict[str, Any]]) -> None:
    """Classes are ordered by F1, or else by their first score. Those that val cannot measure come last."""

    def rank(name: str) -> tuple[bool, float]:
        scores = per_class[name]
        score = scores.get("f1", next(iter(scores.values())))
        return score is None or scores.get("support") == 0, score or 0

    worst = sorted(per_class, key=rank)[:_MOST_CLASSES_IN_A_SUMMARY]
    print_table(per_class_table({name: per_class[name] for name in worst}))
    if others := len(per_class) - len(worst):
        say(f"The report has the other {counted(others, 'class', 'classes')}.")
    say("")


def print_findings(findings: Findings, panels: list[Panel]) -> None:
    for panel in panels:
        if isinstance(panel, Table):
            print_table(panel)
            say("")
    for note in findings.notes:
        say(note)
    for warning in findings.warnings:
        say(f"warning: {warning}", "yellow")


def print_export(result: dict[str, Any]) -> None:
    inputs = f"{counted(result['checked'], 'real input')} and on noise" if result["checked"] else "noise alone"
    say(f"In float, it is within {result['difference']:.1e} of PyTorch on {inputs}.")
    if "scores" in result:
        scores = result["scores"]
        times = result["milliseconds"]
        layers = result["layers"]
        quantised = f"ONNX, {layers['int8']} of {sum(layers.values())} layers in int8"
        names = {"float": "ONNX", "int8": quantised}
        rows = [
            [name, scores[key], f"{times[key]:.2f}", f"{times['pytorch'] / times[key]:.1f}×"]
            for key, name in names.items()
        ]
        print_table(Table("", ["", result["metric"], "ms a sample", "speed over PyTorch"], rows))
        change = scores["int8"] - scores["float"]
        say(f"int8 changes {result['metric']} by {change:+.4f}, on {counted(result['scored'], 'sample')} of val.")
    say(f"Wrote {result['path']} ({Path(result['path']).stat().st_size / 1e6:.1f} MB).", "bold")
