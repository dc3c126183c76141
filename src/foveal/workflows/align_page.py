"""The report of `align`: a view from above, the pose graph, and tables of the scans and the edges."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import Findings, counted
from foveal.base.folders import shared_start
from foveal.clouds.geometry import moved
from foveal.labels.palette import palette
from foveal.report.page import data_page
from foveal.report.panels import Graph, Link, Node, Table
from foveal.report.plan_view import PlanView
from foveal.report.verdict import Advice, Verdict
from foveal.tasks.register.confidence import TRUSTED
from foveal.workflows.align_outcome import Outcome

_LOOSE_CELLS = 0.5
"""An edge whose error is more than this many cells is drawn as loose."""
_KINDS = {"tight": "used", "loose": "used, with an error over half a cell", "rejected": "rejected"}
# The graph's ring, in pixels. Each scan has a length of it, and the labels lie in the margin.
_RING_FOR_A_SCAN = 14
_LEAST_RADIUS, _MARGIN = 220, 40


def survey_page(title: str, outcome: Outcome) -> str:
    names = _short_names(outcome)
    views = [_from_above(outcome, names)] if outcome.frame else []
    panels: list[Graph | Table] = [*views, _ring(outcome, names), _scans(outcome, names), _edges(outcome, names)]
    return data_page(title, _verdict(outcome), Findings(warnings=outcome.warnings()), panels)


def _short_names(outcome: Outcome) -> list[str]:
    """The paths without the folders that all have in common."""
    parts = [path.absolute().parts for path in outcome.given.paths]
    shared = shared_start(*(each[:-1] for each in parts))
    return [Path(*each[shared:]).as_posix() for each in parts]


def _verdict(outcome: Outcome) -> Verdict:
    total, cell = len(outcome.poses), outcome.survey.cell
    summary = [f"{outcome.placed:,} of {counted(total, 'scan')} {'is' if outcome.placed == 1 else 'are'} placed."]
    if outcome.frame:
        summary.append(f"The poses lead into the frame of {outcome.frame.path}.")
    if errors := [each.error for each in outcome.survey.edges if each.is_used]:
        rejected = len(outcome.survey.edges) - len(errors)
        summary += [
            f"They rest on {counted(len(errors), 'edge')}. The graph rejected {rejected or 'none'}.",
            f"In the files' units, the median error is {np.median(errors):.2g}, the largest {max(errors):.2g}, and a "
            f"cell's side {cell:.2g}.",
        ]
    advice = []
    if doubtful := sum(each["transform"] is not None and each["confidence"] <= TRUSTED for each in outcome.poses):
        advice.append(Advice(f"Check the {counted(doubtful, 'placed scan')} with a confidence of {TRUSTED} or less."))
    if len(outcome.transforms) < len(outcome.given.members):
        advice += [
            Advice("Check that each scan that is left out is of this place, and in the same units as the others."),
            Advice("Add scans that overlap both it and the survey. The same --out keeps the pairs that were tried."),
            Advice("Learn for longer, with more --minutes and a new --out, or name a better model with --run."),
        ]
    return Verdict(summary, advice)


def _nodes(outcome: Outcome, names: list[str], places: dict[int, np.ndarray]) -> dict[int, Node]:
    """The node of each scan that has a place, by its index among those given."""
    colours = palette(len(names))
    nodes = {}
    for at, (x, y) in places.items():
        pose = outcome.poses[at]
        is_placed = pose["transform"] is not None
        state = f"confidence {pose['confidence']:.2f}" if is_placed else "left out"
        colour = f"#{bytes(colours[at]).hex()}" if is_placed else None
        nodes[at] = Node(round(x, 1), round(y, 1), str(at + 1), f"{names[at]}: {state}", colour)
    return nodes


def _links(outcome: Outcome, nodes: dict[int, Node]) -> list[Link]:
    """The edges between `nodes`. Those that deserve a look come last, and so lie on top."""
    links = []
    for edge in outcome.edges:
        if {edge["source"], edge["target"]} <= nodes.keys():
            source, target, error = nodes[edge["source"]], nodes[edge["target"]], edge["error"]
            kind = (
                "rejected" if not edge["used"] else "loose" if error > _LOOSE_CELLS * outcome.survey.cell else "tight"
            )
            hint = f"{source.label} to {target.label}: " + ("no error known" if error is None else f"error {error:.2g}")
            links.append(Link(source, target, kind, hint))
    return sorted(links, key=lambda link: list(_KINDS).index(link.kind))


def _from_above(outcome: Outcome, names: list[str]) -> Graph:
    assert outcome.frame
    placed = outcome.transforms
    view = PlanView.of(
        [moved(each.scan.points + each.scan.centre, transform) for each, transform in placed.items()],
        [each.scan.cell for each in placed],
        is_z_up=bool(outcome.frame.summary.coordinate_system),
    )
    middles = {each.number - 1: view.pixels(moved(each.scan.centre[None], own))[0] for each, own in placed.items()}
    nodes = _nodes(outcome, names, middles)
    view.picture(palette(len(names))[list(middles)]).save(png := io.BytesIO(), "PNG")
    up = ", ".join(f"{each:.2f}" for each in view.axes[:, 2].round(2) + 0)
    caption = (
        f"Each scan has a colour, and its number marks its middle. Level surfaces are pale. The view is "
        f"{float(f'{view.size[0] / view.scale:.3g}'):,g} units wide, and up is ({up})."
    )
    links = _links(outcome, nodes)
    return Graph("From above", caption, view.size, list(nodes.values()), links, _KINDS, png.getvalue())


def _ring(outcome: Outcome, names: list[str]) -> Graph:
    radius = max(_LEAST_RADIUS, _RING_FOR_A_SCAN * len(names) / (2 * np.pi))
    angles = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
    places = _MARGIN + radius * (1 + np.column_stack([np.sin(angles), -np.cos(angles)]))
    nodes = _nodes(outcome, names, dict(enumerate(places)))
    caption = "The scans go round in the order given, and a hollow one is left out. Point at an edge for its error."
    side = round(2 * (radius + _MARGIN))
    return Graph("The graph", caption, (side, side), list(nodes.values()), _links(outcome, nodes), _KINDS)


def _scans(outcome: Outcome, names: list[str]) -> Table:
    """Those that are left out come first, and then the least sure."""
    errors: list[list[float]] = [[] for _ in names]
    for edge in filter(lambda each: each["used"], outcome.edges):
        errors[edge["source"]].append(edge["error"])
        errors[edge["target"]].append(edge["error"])
    rows: list[list[Any]] = [
        [
            at + 1,
            names[at],
            "left out" if pose["transform"] is None else "placed",
            pose["confidence"],
            len(errors[at]),
            max(errors[at], default=None),
            pose["warning"] or "",
        ]
        for at, pose in enumerate(outcome.poses)
    ]
    header = ["scan", "path", "state", "confidence", "edges", "largest error", "warning"]
    return Table("Scans, least sure first", header, sorted(rows, key=lambda row: (row[2] == "placed", row[3])))


def _edges(outcome: Outcome, names: list[str]) -> Table:
    rows: list[list[Any]] = [
        [
            *(f"{at + 1}: {names[at]}" for at in (edge["source"], edge["target"])),
            "used" if edge["used"] else "rejected",
            edge["error"],
            edge["overlap"],
            edge["confidence"],
        ]
        for edge in sorted(outcome.edges, key=lambda each: -(each["error"] or 0))
    ]
    return Table("Edges, largest error first", ["source", "target", "state", "error", "overlap", "confidence"], rows)
