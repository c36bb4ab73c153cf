"""Estimates with their intervals, as a table in which each row draws its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from rlhub.reporting.html import markup
from rlhub.reporting.html.axes import COLOURS, Axes, drawable
from rlhub.reporting.html.markup import tag

_WIDTH, _HEIGHT = 420, 22
_MIDDLE = _HEIGHT // 2
_STRONG, _FAINT, _BASELINE = COLOURS[0], COLOURS[6], COLOURS[1]
_MOST_STRETCH = 3
"""How far a faint interval may widen the axis, in spans of the others. One that is wild would squash them all."""


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    cells: Sequence[Any]
    ends: tuple[float, float, float] | None = None
    """The interval's low end, the value, and the high end."""
    is_faint: bool = False


def _axes(rows: Sequence[Row]) -> Axes | None:
    everything, firm = (drawable([row.ends for row in own if row.ends]) for own in (rows, _firm(rows)))
    if np.isnan(firm).all():
        return None
    low, high = Axes.widened(np.nanmin(firm), np.nanmax(firm))
    reach = _MOST_STRETCH * (high - low)
    low, high = max(min(low, np.nanmin(everything)), low - reach), min(max(high, np.nanmax(everything)), high + reach)
    return Axes((low - (high - low) / 30, high + (high - low) / 30), (0, 1), (_WIDTH, _HEIGHT))


def _firm(rows: Sequence[Row]) -> list[Row]:
    """The rows that are drawn whole: those that are not faint, and the narrower half of the others."""
    widths = [(row.ends[2] - row.ends[0], row) for row in rows if row.is_faint and row.ends]
    faint = sorted((pair for pair in widths if math.isfinite(pair[0])), key=lambda pair: pair[0])
    return [*(row for row in rows if not row.is_faint), *(row for _, row in faint[: len(faint) // 2])]


def _interval(axes: Axes, ends: tuple[float, float, float], colour: str) -> list[Markup]:
    """An end that lies beyond the axis is an arrow."""
    (low, value, high), (least, most), marks = ends, map(float, axes.x_range), []
    if not math.isnan(low) and not math.isnan(high):
        left = f"M{axes.x(low):.1f} {_MIDDLE}" + ("m6 -4l-6 4l6 4" if low < least else "m0 -4v8") * (low <= most)
        right = f"M{axes.x(high):.1f} {_MIDDLE}" + ("m-6 -4l6 4l-6 4" if high > most else "m0 -4v8") * (high >= least)
        marks.append(tag("path", d=f"M{axes.x(low):.1f} {_MIDDLE}H{axes.x(high):.1f}{left}{right}", stroke=colour))
    if least <= value <= most:
        marks.append(tag("circle", cx=f"{axes.x(value):.1f}", cy=_MIDDLE, r=3.5, fill=colour))
    return marks


def _strip(*marks: Markup, **attributes: Any) -> Markup:
    return tag("svg", *marks, width=_WIDTH, height=_HEIGHT, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", **attributes)


def _drawn(axes: Axes, row: Row, baseline: Row) -> Markup:
    assert baseline.ends is not None
    marks = [tag("path", d=f"M{axes.x(baseline.ends[1]):.1f} 0v{_HEIGHT}", stroke=_BASELINE, stroke_dasharray="2 4")]
    if row.ends:
        marks += _interval(axes, row.ends, _BASELINE if row is baseline else _FAINT if row.is_faint else _STRONG)
    return _strip(*marks, role="img", aria_label=f"The interval of {row.name}")


def chart(header: Sequence[str], rows: Sequence[Row], baseline: Row) -> Markup:
    """`header` names the rows and then their cells. The baseline is the last row, and a line through all others."""
    rows, name, *names = [*rows, baseline], *header
    axes = _axes(rows)
    lines = [[row.name, axes and _drawn(axes, row, baseline), *row.cells] for row in rows]
    lines[-1] += [None] * (len(names) - len(baseline.cells))
    scale = axes and _strip(*axes.numbers_below(), aria_hidden="true")
    return tag("div", markup.table([name, "", *names], [*lines, [None, scale]]), class_="wide intervals")
