"""Histograms and line charts, as inline SVG."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from rlhub.core.trees import Array
from rlhub.reporting.html.axes import COLOURS, Axes, drawable, telling_points
from rlhub.reporting.html.markup import figure, tag


def histogram(caption: str, values: Array, *, size: tuple[int, int] = (350, 170)) -> Markup:
    values = drawable(values)
    finite = values[~np.isnan(values)]
    if len(finite) < len(values):
        caption += f" ({len(values) - len(finite):,} not finite)"
    if not len(finite):
        return figure(caption)
    low, high = Axes.widened(finite.min(), finite.max())
    if (finite == np.round(finite)).all() and np.abs(finite).max() < 2**40:
        width = math.ceil((finite.max() - finite.min() + 1) / 40)  # Each bar gets equally many whole numbers.
        room = 4 * (finite.min() == finite.max())
        edges = np.arange(finite.min() - room - 0.5, finite.max() + room + width, width)
    else:
        edges = np.linspace(low, high, 33)
    counts = np.histogram(finite, edges)[0]
    axes = Axes((edges[0], edges[-1]), (0, counts.max()), size)
    bars = (
        tag(
            "rect",
            tag("title", f"{count:,} from {left:.4g} to {right:.4g}"),
            x=f"{axes.x(left):.1f}",
            y=f"{min(axes.y(count), axes.y(0) - 1):.1f}",
            width=f"{axes.x(right) - axes.x(left) - 0.6:.1f}",
            height=f"{max(axes.y(0) - axes.y(count), 1):.1f}",
        )
        for count, left, right in zip(counts.tolist(), edges[:-1], edges[1:], strict=True)
        if count
    )
    return figure(caption, axes.drawn(caption, tag("g", *bars, fill=COLOURS[0])))


def lines(caption: str, series: Mapping[str, tuple[Any, Any]], *, size: tuple[int, int] = (350, 170)) -> Markup:
    """A line chart. Each series is its x and its y. A line breaks where a value is not finite."""
    whole = [(drawable(x), drawable(y)) for x, y in series.values()]
    points = [(x[kept := telling_points(y)], y[kept]) for x, y in whole]
    xs, ys = (np.concatenate(axis) for axis in zip(*points, strict=True))
    if np.isnan(ys).all():
        return figure(f"{caption} (no finite values)")
    axes = Axes((np.nanmin(xs), np.nanmax(xs)), (np.nanmin(ys), np.nanmax(ys)), size)
    paths, legend = [], []
    for name, (x, y), colour in zip(series, points, itertools.cycle(COLOURS)):
        width = 1.5 if np.isfinite(y).sum() > 1 else 6
        paths.append(tag("path", tag("title", name), d=axes.path(x, y), stroke=colour, style=f"stroke-width:{width}"))
        legend.append(tag("span", tag("span", "● ", style=f"color:{colour}"), name))
    below = [tag("div", *legend, class_="legend")] if len(series) > 1 else []
    return figure(caption, axes.drawn(caption, *paths), *below)
