"""A sweep's learning curves as one figure."""

from collections.abc import Sequence

from rlhub.reporting.html.bands import Band, band_of
from rlhub.reporting.html.panels import Panel, standalone_figure
from rlhub.sweeps.outcomes import NORMALISED, RETURN, Outcome, series_of

_QUANTITIES = {"return": "return", "normalized": "normalised score", "success_rate": "success rate"}


def _metrics(outcome: Outcome) -> dict[str, str]:
    """The metrics to draw, each with its axis label."""
    metric = next(iter(outcome.scores.values())).metric
    if outcome.measure not in (RETURN, NORMALISED):
        return {metric: f"{metric} (held-out data)"}
    # Where there are validation levels, the test levels are played only once, at the end.
    split = "validation" if series_of(outcome.records[0], "validation/return") else "test"
    return {f"{split}/{name}": f"{split} {_QUANTITIES[name]}" for name in (metric.partition("/")[2], "success_rate")}


def as_svg(outcomes: Sequence[Outcome]) -> str:
    """A panel for each dataset, and a further one for each other quantity that its runs have."""
    panels: dict[tuple[str, str], dict[str, Band]] = {}
    for outcome in outcomes:
        for metric, label in _metrics(outcome).items():
            band = band_of(series_of(records, metric) for records in outcome.records)
            if band.seeds:
                panels.setdefault((outcome.group.dataset_name, label), {})[outcome.group.label] = band
    return standalone_figure([Panel(name, "updates", label, bands) for (name, label), bands in panels.items()])
