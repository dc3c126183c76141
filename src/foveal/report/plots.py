"""Curves as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

Point = tuple[float, float]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 200, 52, 14, 26, 24
_MOST_POINTS = 120


def curve(title: str, lines: Mapping[str, Sequence[Point]], last_step: int) -> str:
    """Lines from 0 to `last_step`, named if there are several. Many points are averaged into few; few are marked."""
    lines = {name: _smoothed(points) for name, points in lines.items()}
    values = [y for points in lines.values() for _, y in points]
    low, high = min(values), max(values)
    if high - low < 1e-12:
        low, high = low - (abs(low) or 1) / 20, high + (abs(high) or 1) / 20

    def x_of(step: float) -> float:
        return _LEFT + step / max(last_step, 1) * (_WIDTH - _LEFT - _RIGHT)

    def y_of(value: float) -> float:
        return _HEIGHT - _BOTTOM - (value - low) / (high - low) * (_HEIGHT - _TOP - _BOTTOM - 8) - 4

    marks = [f'<text class="title" x="{_LEFT}" y="14">{escape(title)}</text>']
    for tick in _ticks(low, high):
        marks.append(f'<path class="grid" d="M{_LEFT} {y_of(tick):.1f}H{_WIDTH - _RIGHT}"/>')
        marks.append(f'<text x="{_LEFT - 6}" y="{y_of(tick) + 4:.1f}" text-anchor="end">{tick:.4g}</text>')
    for tick in _ticks(0, max(last_step, 4)):
        if tick <= last_step:
            marks.append(f'<text x="{x_of(tick):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{tick:.0f}</text>')
    for number, (name, points) in enumerate(lines.items()):
        line = " ".join(f"{x_of(x):.1f},{y_of(y):.1f}" for x, y in points)
        dots = [f'<circle cx="{x_of(x):.1f}" cy="{y_of(y):.1f}" r="3"/>' for x, y in points if len(points) <= 25]
        key = f'<text x="{_WIDTH - _RIGHT - 60 * number}" y="14" text-anchor="end">{escape(name)}</text>'
        colour = "--faint" if number else "--accent"
        marks.append(f'<g style="color:var({colour})"><polyline points="{line}"/>{"".join(dots)}{key}</g>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img">{"".join(marks)}</svg>'


def _smoothed(points: Sequence[Point]) -> list[Point]:
    groups = np.array_split(np.array(points, dtype=float), min(len(points), _MOST_POINTS))
    return [(group[:, 0].mean(), group[:, 1].mean()) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers between `low` and `high`."""
    power = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
