"""A view and its episodes as HTML, for notebooks and reports."""

import math

import numpy as np
from markupsafe import Markup

from rlhub.core.episode import ACTION, OBSERVATION, REWARD
from rlhub.core.trees import Array, Key, dotted
from rlhub.core.wording import counted
from rlhub.dataset.gather import Steps, row_bytes, spread_over
from rlhub.dataset.summary import field_rows, name_of, overview, returns_of
from rlhub.dataset.view import View
from rlhub.reporting.html import charts, markup, pictures
from rlhub.reporting.html.axes import COLOURS
from rlhub.reporting.html.markup import tag

_MOST_CAMERAS, _MOST_FRAMES, _VIDEO_BYTES = 4, 160, 1_400_000
_MOST_FIELDS, _MOST_LINES, _PLOT_BYTES = 10, len(COLOURS), 32 << 20


def number_keys(view: View, group: Key) -> list[Key]:
    frames = view.frame_keys
    columns = {key: view.columns[key] for key in view.keys_under(group) if key not in frames}
    return [key for key, column in columns.items() if column.dtype.kind in "biuf" and column.row_bytes]


def _frames(steps: Steps, key: Key) -> Array:
    # One at a time, since they may be large before they are made small.
    single = (Steps(steps.view, steps.episode[[n]], steps.step[[n]]) for n in range(len(steps.step)))
    return np.concatenate([pictures.as_rgb(one.column(key)) for one in single])


def schema(view: View) -> Markup:
    return markup.table(("field", "a row for each", "type", "shape"), field_rows(view))


def sample_frames(view: View) -> list[Markup]:
    steps = spread_over(view, [], most=8)
    return [
        markup.figure(
            dotted(key), markup.row(map(pictures.still, _frames(steps, key), (f"row {n}" for n in steps.index)))
        )
        for key in view.frame_keys[:_MOST_CAMERAS]
    ]


def summary(view: View) -> Markup:
    returns = returns_of(view)
    histogram = [charts.histogram("Returns", returns)] if returns is not None and view.size else []
    return markup.fragment(
        tag("h3", name_of(view)),
        markup.definitions(overview(view)),
        markup.row([schema(view), *histogram]),
        *(sample_frames(view) if view.size else ()),
    )


def _steps_of(view: View, episode: int, rows: int, most: int) -> Steps:
    step = np.unique(np.linspace(0, rows - 1, min(rows, most)).round().astype(np.int64))
    return Steps(view, np.full(len(step), episode), step)


def _plot(view: View, episode: int, key: Key) -> Markup:
    steps = _steps_of(view, episode, int(view.lengths[episode]), max(2, _PLOT_BYTES // (row_bytes(view, [key]) + 32)))
    width = math.prod(view.columns[key].row_shape)
    values = steps.column(key).reshape(-1, width)
    caption = f"{dotted(key)} (first {_MOST_LINES} of {width})" if width > _MOST_LINES else dotted(key)
    return charts.lines(caption, {str(n): (steps.step, values[:, n]) for n in range(min(width, _MOST_LINES))})


def episode(view: View, number: int) -> Markup:
    """One episode's length, return and texts, its frames as a video, and its numbers as curves."""
    length, returns = int(view.lengths[number]), returns_of(view)
    ending = "terminated" if Steps(view, np.array([number]), np.array([length - 1])).terminated[0] else "truncated"
    earned = "" if returns is None else f", return {returns[number]:.6g}"
    seen, cameras = (
        _steps_of(view, number, length + int(view.final_known[number]), _MOST_FRAMES),
        view.frame_keys[:_MOST_CAMERAS],
    )
    videos = [
        markup.figure(dotted(key), pictures.video(_frames(seen, key), seen.step, _VIDEO_BYTES // len(cameras)))
        for key in cameras
    ]
    keys = [key for group in (REWARD, ACTION, OBSERVATION) for key in number_keys(view, group)][:_MOST_FIELDS]
    texts = {
        dotted(key): str(Steps(view, np.array([number]), np.array([0])).column(key)[0])[:300]
        for key, column in view.columns.items()
        if column.dtype.hasobject
    }
    return Markup().join(
        [
            tag("h3", f"Episode {number}: {counted(length, 'step')}{earned}, {ending}"),
            markup.definitions(dict(list(texts.items())[:_MOST_FIELDS])),
            markup.row([*videos, *(_plot(view, number, key) for key in keys)]),
        ]
    )


class Shown:
    """HTML that a notebook displays."""

    def __init__(self, content: Markup) -> None:
        self._html = str(markup.fragment(content))

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return "<An episode, which a notebook displays. Elsewhere, use `rlhub report`.>"
