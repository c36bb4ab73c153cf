"""Curves over seeds: a line for the mean, and a band for the standard deviation."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from rlhub.core.trees import Array
from rlhub.reporting.html.axes import COLOURS, Axes, drawable, telling_points
from rlhub.reporting.html.markup import figure, tag

_DASHES = ("none", "7 4", "1 4", "9 4 1 4")


@dataclass(frozen=True)
class Band:
    seeds: int
    x: Array
    mean: Array
    std: Array | None
    """None for one seed."""
    tails: list[tuple[Array, Array]]
    """The x and y of each seed that went on after the mean ends."""


def band_of(seeds: Iterable[Mapping[int, float]]) -> Band:
    """From each seed's value at each step. Seeds that have no value at all are left out.

    The mean is taken only at steps that every seed has. Otherwise it would jump where a seed stops, and from there on
    show only the survivors.
    """
    series = [own for own in seeds if own]
    shared = sorted(set(series[0]).intersection(*series)) if series else []
    values = drawable([[own[step] for step in shared] for own in series]).reshape(len(series), len(shared))
    with np.errstate(over="ignore"):
        mean = values.sum(0) / max(1, len(series))
        std = drawable(values.std(0, ddof=1)) if len(series) > 1 else None
    tails = []
    for own in series:
        if not shared or max(own) > shared[-1]:
            steps = sorted(step for step in own if not shared or step >= shared[-1])
            x, y = drawable(steps), drawable([own[step] for step in steps])
            tails.append((x[kept := telling_points(y)], y[kept]))
    kept = telling_points(mean)
    return Band(len(series), drawable(shared)[kept], mean[kept], None if std is None else std[kept], tails)


def explanation(bands: Iterable[Band]) -> list[str]:
    """Sentences that say what the lines and the bands are."""
    drawn = [band for band in bands if band.seeds]
    if all(band.std is None for band in drawn):
        return ["Each line is one seed."] * bool(drawn)
    sentences = ["Lines are means over seeds, and bands are ± one sample standard deviation."]
    if any(band.tails for band in drawn):
        sentences.append("A mean ends where its first seed stops. Thin lines are the seeds that went on.")
    return sentences


def axes_for(bands: Iterable[Band], size: tuple[int, int]) -> Axes | None:
    """Axes that hold all of the bands, or None if no value is finite."""
    lines = [(np.empty(0), np.empty(0))]
    for band in bands:
        lines += [(band.x, band.mean), *band.tails]
        lines += [] if band.std is None else [(band.x, band.mean - band.std), (band.x, band.mean + band.std)]
    x, y = (np.concatenate(axis) for axis in zip(*lines, strict=True))
    return None if np.isnan(y).all() else Axes((x.min(), x.max()), (np.nanmin(y), np.nanmax(y)), size)


@dataclass(frozen=True)
class Pen:
    """How one name is drawn in every chart. When the colours run out, they come again with dashes."""

    colour: str
    dashes: str

    def line(self, path: str, *content: Markup, width: float = 1.5, opacity: float = 1) -> Markup:
        style = f"fill:none;stroke-width:{width};stroke-linecap:round;stroke-linejoin:round"
        return tag(
            "path", *content, d=path, stroke=self.colour, stroke_dasharray=self.dashes, opacity=opacity, style=style
        )

    def area(self, axes: Axes, band: Band) -> list[Markup]:
        if band.std is None:
            return []
        shapes = []
        for is_known, stretch in itertools.groupby(range(len(band.x)), np.isfinite(band.std).__getitem__):
            if is_known:
                at = list(stretch)
                x, mean, std = axes.x(band.x[at]), band.mean[at], band.std[at]
                # A single evaluation gets a narrow bar, since a band needs some width.
                x, mean, std = (
                    (x + np.array([-3, 3]), mean.repeat(2), std.repeat(2)) if len(at) == 1 else (x, mean, std)
                )
                corners = map("{:.1f},{:.1f}".format, [*x, *x[::-1]], axes.y([*(mean + std), *(mean - std)[::-1]]))
                shapes.append(tag("polygon", points=" ".join(corners), fill=self.colour, fill_opacity=0.18))
        return shapes


def pens_for(names: Iterable[str]) -> dict[str, Pen]:
    pens = itertools.cycle(Pen(colour, dashes) for dashes in _DASHES for colour in COLOURS)
    return dict(zip(dict.fromkeys(names), pens, strict=False))


def marks(axes: Axes, bands: Mapping[str, Band], pens: Mapping[str, Pen]) -> Sequence[Markup]:
    """The SVG of the bands and their lines. The areas come first, so that none of them covers a line."""
    areas, tails, means = [], [], []
    for name, band in bands.items():
        pen = pens[name]
        areas += pen.area(axes, band)
        tails += [pen.line(axes.path(x, y), width=0.7 if len(x) > 1 else 3, opacity=0.6) for x, y in band.tails]
        if known := np.isfinite(band.mean).sum():
            means.append(pen.line(axes.path(band.x, band.mean), tag("title", name), width=1.5 if known > 1 else 6))
    return areas + tails + means


def chart(caption: str, bands: Mapping[str, Band], pens: Mapping[str, Pen], *, size: tuple[int, int]) -> Markup:
    """One chart for a page, with its legend."""
    axes = axes_for(bands.values(), size)
    if axes is None:
        return figure(f"{caption} (no finite values)")
    keys = (
        tag("span", tag("svg", pens[name].line("M2 4H22", width=2), width=24, height=8), name)
        for name, band in bands.items()
        if band.seeds
    )
    legend = [tag("div", *keys, class_="legend")] if len(pens) > 1 else []
    return figure(caption, axes.drawn(caption, *marks(axes, bands, pens)), *legend)
