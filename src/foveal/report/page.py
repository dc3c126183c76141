"""Self-contained HTML pages: no script, no outside file, and users' text only ever as text."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from foveal.report.events import scalars_of
from foveal.report.panels import (
    Confusion,
    Gallery,
    Panel,
    Plot,
    Scores,
    Table,
    cell_text,
    interval_text,
    per_class_table,
)
from foveal.report.plots import Point, curve

_MOST_CLASSES_IN_A_MATRIX = 40
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #687385; --line: #dde2ea; --accent: #2563c9; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --faint: #98a2b3; --line: #39404d; --accent: #6ea3f7; } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h2 { margin-top: 1.8em; font-size: 1.15em; } p, figcaption, .tiles span { color: var(--faint); }
.tiles, .gallery, .legend { display: flex; flex-wrap: wrap; gap: 12px; } .legend { margin-bottom: 12px; }
.tiles div { border: 1px solid var(--line); border-radius: 8px; padding: 10px 16px; }
.tiles b { display: block; font-size: 1.6em; } .scroll { overflow-x: auto; }
.legend i { display: inline-block; width: 12px; height: 12px; margin-right: 4px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 12px; border-bottom: 1px solid var(--line); text-align: right; }
th:first-child, td:first-child { text-align: left; }
.matrix td { text-align: center; min-width: 2.2em; padding: 5px; }
.matrix thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; padding: 6px; border: 0; }
figure { margin: 0; display: table; } img { display: block; max-width: 100%; border-radius: 4px; }
figcaption { display: table-caption; caption-side: bottom; font-size: 13px; }
figcaption { white-space: pre-line; overflow-wrap: anywhere; }
svg text { font-size: 11px; fill: var(--faint); } svg .title { font-size: 13px; fill: var(--ink); }
svg .grid { stroke: var(--line); } svg circle, svg g text { fill: currentColor; }
svg polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
"""


def run_page(
    title: str,
    records: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    scores: Scores,
    panels: Sequence[Panel],
    warnings: Sequence[str],
) -> str:
    panels = [_as_reported(panel, scores) for panel in panels]
    table = Table("Settings", ["setting", "value"], [[name, str(value)] for name, value in settings.items()])
    sections = [_summary(scores) if scores.metrics else "", _curves(records), *map(_panel, panels)]
    return _document(title, [*sections, _list("Warnings", warnings), _panel(table)])


def check_page(title: str, messages: Sequence[str], panels: Sequence[Panel]) -> str:
    return _document(title, [_list("Findings", messages), *map(_panel, panels)])


def _document(title: str, sections: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(sections)
        + "\n</html>\n"
    )


def _as_reported(panel: Panel, scores: Scores) -> Panel:
    """A table of the classes' scores shows the reported ones, and any other panel is left as it is."""
    measured = scores.best_validation.get("per_class")
    is_by_class = isinstance(measured, dict) and all(isinstance(each, dict) for each in measured.values())
    if is_by_class and isinstance(panel, Table) and panel == per_class_table(measured or {}, panel.title):
        return per_class_table(scores.metrics["per_class"], panel.title)
    return panel


def _summary(scores: Scores) -> str:
    def tile(name: str, value: float) -> str:
        interval = interval_text(scores.intervals[name]) if name in scores.intervals else ""
        return f"<div><span>{escape(name)}</span><b>{cell_text(value)}</b><span>{interval}</span></div>"

    tiles = "".join(tile(name, value) for name, value in scores.metrics.items() if isinstance(value, int | float))
    about = f"Validation of the best weights, from step {scores.step:,}"
    about += ", with 95% intervals." if scores.intervals else "."
    if scores.metrics != scores.best_validation:
        about += (
            " What picking the best of several validations added is taken off these scores and the classes' own."
            " The curves, counts and pictures are as measured."
        )
    return f'<p>{about}</p><div class="tiles">{tiles}</div>'


def _list(title: str, messages: Sequence[str]) -> str:
    items = "".join(f"<li>{escape(message)}</li>" for message in messages)
    return f"<h2>{title}</h2><ul>{items}</ul>" if items else ""


def _curves(records: Sequence[Mapping[str, Any]]) -> str:
    series: dict[str, list[Point]] = defaultdict(list)
    for record in records:
        for name, value in scalars_of(record):
            if value is not None:
                series[name].append((record["step"], value))
    last_step = records[-1]["step"] if records else 0
    names = sorted(series, key=lambda name: ("val", "train", "terms").index(name.partition("/")[0]))
    curves = "".join(curve(name, {"": series[name]}, last_step) for name in names if len(series[name]) > 1)
    return curves and f"<h2>Curves, by step</h2>{curves}"


def _panel(panel: Panel) -> str:
    if isinstance(panel, Confusion) and len(panel.classes) > _MOST_CLASSES_IN_A_MATRIX:
        panel = _commonest_confusions(panel)
    match panel:
        case Table():
            body = _table(panel)
        case Confusion():
            body = _matrix(panel)
        case Gallery():
            body = _gallery(panel)
        case Plot():
            body = curve(panel.measure, panel.lines, int(max(x for line in panel.lines.values() for x, _ in line)))
    return f"<h2>{escape(panel.title)}</h2>{body}"


def _table(table: Table) -> str:
    header = "".join(f"<th>{escape(name)}</th>" for name in table.header)
    rows = ("".join(f"<td>{escape(cell_text(value))}</td>" for value in row) for row in table.rows)
    return f'<div class="scroll"><table><tr>{header}</tr>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _matrix(confusion: Confusion) -> str:
    header = "".join(f"<th>{escape(name)}</th>" for name in confusion.classes)
    rows = []
    for truth, (name, counts) in enumerate(zip(confusion.classes, confusion.counts, strict=True)):
        cells = []
        for predicted, count in enumerate(counts):
            colour = "37,99,201" if predicted == truth else "220,60,50"
            strength = 0.6 * (count / max(1, sum(counts))) ** 0.5  # the root lets rare mistakes show
            cells.append(f'<td style="background:rgba({colour},{strength:.2f})">{f"{count:,}" if count else ""}</td>')
        rows.append(f"<tr><th>{escape(name)}</th>{''.join(cells)}</tr>")
    return (
        '<p>A row is the true class, and a column the predicted one.</p><div class="scroll"><table class="matrix">'
        f"<thead><tr><th></th>{header}</tr></thead>{''.join(rows)}</table></div>"
    )


def _commonest_confusions(confusion: Confusion) -> Table:
    mistakes = [
        (count, truth, predicted)
        for truth, counts in zip(confusion.classes, confusion.counts, strict=True)
        for predicted, count in zip(confusion.classes, counts, strict=True)
        if count and truth != predicted
    ]
    worst = sorted(mistakes, reverse=True)[:_MOST_CLASSES_IN_A_MATRIX]
    return Table("Commonest confusions", ["true", "predicted", "count"], [[t, p, n] for n, t, p in worst])


def _gallery(gallery: Gallery) -> str:
    legend = "".join(
        f'<span><i style="background:{escape(colour)}"></i>{escape(name)}</span>' for name, colour in gallery.legend
    )
    figures = "".join(
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(content).decode()}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for content, caption in gallery.pictures
    )
    return f'<div class="legend">{legend}</div><div class="gallery">{figures or "<p>None.</p>"}</div>'
