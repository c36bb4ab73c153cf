"""Several charts as one SVG file, which needs no style sheet."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from rlhub.core.wording import counted
from rlhub.reporting.html.bands import Band, Pen, axes_for, explanation, marks, pens_for
from rlhub.reporting.html.markup import tag

_CHART = (370, 220)
_PANEL_WIDTH, _PANEL_HEIGHT = 400, 280
_MOST_COLUMNS = 3
_MARGIN, _LINE_HEIGHT, _KEY_WIDTH = 14, 16, 30
_LETTER_WIDTH = 6.6
"""The width of a letter. It is a generous guess, since the viewer chooses the font."""


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    bands: Mapping[str, Band]


def _panel(panel: Panel, pens: Mapping[str, Pen], left: int, top: int) -> Markup:
    (width, height), axes = _CHART, axes_for(panel.bands.values(), _CHART)
    middle = width / 2 + 15
    if axes is None:
        chart = [tag("text", "no finite values", x=middle, y=height / 2, text_anchor="middle")]
    else:
        chart = [tag("g", *axes.rules(), stroke="#ddd"), *axes.numbers(), *marks(axes, panel.bands, pens)]
    size = f"{min(13, 13 * 42 / max(1, len(panel.title))):.1f}"  # A long title shrinks to stay over its own panel.
    labels = (
        tag("text", panel.title, x=middle, y=-4, font_size=size, font_weight="bold"),
        tag("text", panel.x_label, x=middle, y=height + 13),
        tag("text", panel.y_label, transform=f"translate(-10 {height / 2 - 5}) rotate(-90)"),
    )
    return tag("g", *chart, tag("g", *labels, text_anchor="middle"), transform=f"translate({left + 26} {top + 28})")


def _legend(panels: Sequence[Panel], pens: Mapping[str, Pen], width: int, top: int) -> tuple[list[Markup], int]:
    """The keys in as many columns as fit, and the height at which they end."""
    texts = {}
    for name in pens:
        counts = sorted({panel.bands[name].seeds for panel in panels if name in panel.bands})
        fewest = f"{counts[0]} to " if len(counts) > 1 else ""
        texts[name] = f"{name} ({fewest}{counted(counts[-1], 'seed')})"
    room = width - 2 * _MARGIN
    pitch = min(room, _KEY_WIDTH + _LETTER_WIDTH * max(map(len, texts.values()), default=0) + _MARGIN)
    columns, letters = int(room // pitch), int((room - _KEY_WIDTH) / _LETTER_WIDTH)
    keys, bottom = [], top
    for number, (name, text) in enumerate(texts.items()):
        top = top if number % columns else bottom
        x, lines = round(_MARGIN + number % columns * pitch), textwrap.wrap(text, letters)
        keys += [pens[name].line(f"M{x} {top - 4}h22", width=2), *_text_lines(lines, x + _KEY_WIDTH, top)]
        bottom = max(bottom, top + _LINE_HEIGHT * len(lines))
    return keys, bottom


def _text_lines(lines: Sequence[str], x: int, top: int) -> list[Markup]:
    return [tag("text", line, x=x, y=top + number * _LINE_HEIGHT) for number, line in enumerate(lines)]


def standalone_figure(panels: Sequence[Panel]) -> str:
    """The panels in rows, over one legend and a note that says what the bands are."""
    rows = math.ceil(len(panels) / _MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows) if panels else 1
    width, pens = columns * _PANEL_WIDTH, pens_for(name for panel in panels for name in panel.bands)
    drawn = [
        _panel(panel, pens, number % columns * _PANEL_WIDTH, number // columns * _PANEL_HEIGHT)
        for number, panel in enumerate(panels)
    ]
    keys, bottom = _legend(panels, pens, width, rows * _PANEL_HEIGHT + _MARGIN)
    sentences = explanation(band for panel in panels for band in panel.bands.values()) or ["No run has a curve."]
    note = textwrap.wrap(" ".join(sentences), int((width - 2 * _MARGIN) / _LETTER_WIDTH))
    height = bottom + 4 + _LINE_HEIGHT * len(note)
    svg = tag(
        "svg",
        tag("title", "Learning curves"),
        tag("rect", width=width, height=height, fill="white"),
        *drawn,
        *keys,
        tag("g", *_text_lines(note, _MARGIN, bottom + 4), fill="#555"),
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        font_family="Helvetica, Arial, sans-serif",
        font_size=11,
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{svg}\n'
