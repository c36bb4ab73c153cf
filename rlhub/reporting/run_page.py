"""The page about training runs: learning curves, timing and settings, side by side. A setting's seeds count as one."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from rlhub.reporting.estimates_page import TITLE, saved_estimates
from rlhub.reporting.groups import SavedRun, SeedGroup, grouped
from rlhub.reporting.html import bands, markup
from rlhub.reporting.html.markup import section, tag
from rlhub.sweeps.outcomes import score_of, series_of

_SCORES = ("/return", "/normalized", "/success_rate", "_gap")
_SPEED = "updates_per_second"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    """A table, without the columns in which no row has anything."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    names, *lines = zip(*columns, strict=True)
    return tag("div", markup.table(names, lines), class_="wide")


def _results(run: SavedRun) -> dict[tuple[str, str], float]:
    """A finished run's numbers, by their column and their name within it."""
    if not run.summary:
        return {}
    columns = {"final return": "mean", "normalised score": "normalized", "success rate": "success_rate"}
    results = {
        (column, split): result[key]
        for column, key in columns.items()
        for split, result in run.summary["evaluations"].items()
        if result.get(key) is not None
    }
    score = None if results else score_of(run.summary, run.metrics)
    return {("on held-out data", score.measure): score.value} if score else results


def _result_cells(runs: Sequence[SavedRun]) -> dict[str, str]:
    values: dict[tuple[str, str], list[float]] = {}
    for run in runs:
        for key, value in _results(run).items():
            values.setdefault(key, []).append(value)
    cells: dict[str, list[str]] = {}
    for (column, name), own in values.items():
        spread = f" ± {np.std(own, ddof=1):.3g}" if len(own) > 1 else ""
        share = f" ({len(own)} of {len(runs)} seeds)" if len(own) < len(runs) else ""
        cells.setdefault(column, []).append(f"{name} {np.mean(own):.5g}{spread}{share}")
    return {column: ", ".join(parts) for column, parts in cells.items()}


def _updates(runs: Sequence[SavedRun]) -> str:
    steps, unfinished = [run.steps for run in runs], sum(not run.summary for run in runs)
    span = " to ".join(f"{count:,}" for count in sorted({min(steps), max(steps)}))
    return span + (" (unfinished)" if len(runs) == 1 else f" ({unfinished} unfinished)") * bool(unfinished)


def _outcomes(groups: Sequence[SeedGroup]) -> Markup:
    results = ("final return", "normalised score", "success rate", "on held-out data")
    rows = []
    for group in groups:
        described, cells = group.runs[0].description, _result_cells(group.runs)
        data_return = next((run.summary["dataset_mean_return"] for run in group.runs if run.summary), None)
        rows.append(
            [
                group.name,
                described["algorithm"],
                described["dataset"]["name"],
                len(group.runs) if any(len(other.runs) > 1 for other in groups) else None,
                _updates(group.runs),
                *map(cells.get, results),
                None if data_return is None else f"{data_return:.6g}",
            ]
        )
    return _table(("run", "algorithm", "dataset", "seeds", "updates", *results, "the data's return"), rows)


def _each_run(groups: Sequence[SeedGroup]) -> Markup:
    alone = [SeedGroup(run.name, [run]) for group in groups for run in group.runs]
    note = tag("p", "Results are the mean ± the sample standard deviation over finished seeds.", class_="note")
    return note + tag("details", tag("summary", "Each run"), _outcomes(alone))


def _curves(groups: Sequence[SeedGroup], metrics: Sequence[str]) -> Markup:
    """The learning curves. Each dataset has its own charts, because their scales have nothing in common."""
    by_dataset: dict[str, list[SeedGroup]] = {}
    for group in groups:
        by_dataset.setdefault(group.runs[0].description["dataset"]["digest"], []).append(group)
    parts: list[Markup] = []
    drawn: list[bands.Band] = []
    for digest, own in by_dataset.items():
        pens, charts = bands.pens_for(group.name for group in own), []
        for metric in metrics:
            named = {group.name: bands.band_of(series_of(run.metrics, metric) for run in group.runs) for group in own}
            if any(band.seeds for band in named.values()):
                charts.append(bands.chart(f"{metric}, by update", named, pens, size=(350, 200)))
                drawn += named.values()
        if charts and len(by_dataset) > 1:
            parts.append(tag("h3", f"{own[0].runs[0].description['dataset']['name'] or 'Dataset'} ({digest[:8]})"))
        parts.append(markup.row(charts))
    return Markup().join([tag("p", " ".join(bands.explanation(drawn)), class_="note"), *parts])


def _timing(groups: Sequence[SeedGroup]) -> Markup:
    seconds = {group.name: [run.seconds for run in group.runs] for group in groups}
    phases = list(dict.fromkeys(phase for runs in seconds.values() for run in runs for phase in run))
    rows = (
        [name, *(f"{np.mean([run.get(phase, 0) for run in runs]):,.1f} s" for phase in phases)]
        for name, runs in seconds.items()
    )
    has_seeds = any(len(group.runs) > 1 for group in groups)
    return _table(("run (mean over seeds)" if has_seeds else "run", *phases), rows)


def _setting(group: SeedGroup, name: str) -> str:
    seeds = [run.seed for run in group.runs]
    if name == "seed" and len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1:
        return f"{seeds[0]} to {seeds[-1]}"
    return ", ".join(dict.fromkeys(str(run.description["settings"].get(name, "")) for run in group.runs))


def _settings(groups: Sequence[SeedGroup]) -> Markup:
    names = dict.fromkeys(name for group in groups for name in group.runs[0].description["settings"])
    rows = [[name, *(_setting(group, name) for group in groups)] for name in names]
    differing_first = sorted(rows, key=lambda row: len(set(row[1:])) == 1)
    return _table(("setting", *(group.name for group in groups)), differing_first)


def runs_page(paths: Sequence[Path]) -> str:
    groups = grouped(paths)
    metrics = dict.fromkeys(name for group in groups for run in group.runs for record in run.metrics for name in record)
    scores = [name for name in metrics if name.endswith(_SCORES) or name.startswith("validation/")]
    losses = [name for name in metrics if name not in ("step", _SPEED, *scores) and not name.startswith("seconds/")]
    estimates = saved_estimates([run for group in groups for run in group.runs])
    return markup.page(
        groups[0].name if len(paths) == 1 else f"{len(paths)} runs",
        _outcomes(groups),
        _each_run(groups) if len(groups) < len(paths) else None,
        section(TITLE, *estimates) if estimates else None,
        section("Evaluation", _curves(groups, scores)) if scores else None,
        section("Training", _curves(groups, losses)),
        section("Timing", _timing(groups), _curves(groups, [_SPEED])),
        section("Settings", _settings(groups)),
    )
