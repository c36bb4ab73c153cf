"""A sweep's scores as rows, and as text."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlhub.core.wording import aligned, counted
from rlhub.reporting.estimates_page import drawn
from rlhub.reporting.html import markup
from rlhub.sweeps.grid import point_label
from rlhub.sweeps.outcomes import NORMALISED, RETURN, Outcome
from rlhub.sweeps.selection import Selection
from rlhub.training.evaluation.scores import aggregate

Row = dict[str, Any]


def _row(outcome: Outcome) -> Row:
    scores = [score.value for score in outcome.scores.values()]
    rates = [score.success_rate for score in outcome.scores.values() if score.success_rate is not None]
    is_rated = len(rates) == len(scores)
    return {
        "dataset": outcome.group.dataset_name,
        "algo": outcome.group.algo_name,
        "grid": dict(outcome.group.point),
        "score": outcome.measure,
        "seeds": list(outcome.scores),
        "steps": list(outcome.steps),
        "scores": scores,
        **aggregate([scores]),
        "std": _std(scores),
        "success_rate": float(np.mean(rates)) if is_rated else None,
        "success_rate_std": _std(rates) if is_rated else None,
    }


def _std(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _row_over_datasets(rows: Sequence[Row]) -> Row:
    """It has no standard deviation, which would tell how the datasets differ and not how the seeds do."""
    return {
        "dataset": f"all {len(rows)} normalised",
        **{name: rows[0][name] for name in ("algo", "grid", "score")},
        **aggregate([row["scores"] for row in rows]),
        **dict.fromkeys(("std", "success_rate", "success_rate_std")),
    }


def score_rows(outcomes: Sequence[Outcome]) -> list[Row]:
    """A row for each dataset, algorithm and grid point. Normalised scores also add up over datasets."""
    rows = [_row(outcome) for outcome in outcomes]
    normalised: dict[str, list[Row]] = {}
    for row in rows:
        if row["score"] == NORMALISED:
            normalised.setdefault(label_of(row), []).append(row)
    return rows + [_row_over_datasets(alike) for alike in normalised.values() if len(alike) > 1]


def label_of(row: Row) -> str:
    return point_label(row["algo"], row["grid"])


def decimals_for(value: float) -> int:
    """Enough for three digits, so that a loss of 0.004 does not show as 0.0."""
    return min(max(1, 2 - math.floor(math.log10(abs(value)))), 8) if value and math.isfinite(value) else 1


def caveats(rows: Sequence[Row], failed: int) -> list[str]:
    """What a reader must know before comparing the rows, in any format."""
    notes = []
    if any(row["score"] not in (RETURN, NORMALISED) for row in rows):
        notes.append("Validation metrics come from held-out data. They are no returns, and do not compare algorithms.")
    if any(len(set(row.get("steps", ()))) > 1 for row in rows):
        notes.append("Some seeds stopped at different updates, and each is scored by its own run.")
    if failed:
        notes.append(f"The table leaves out {counted(failed, 'run')} that failed.")
    return notes


def _with_interval(row: Row, name: str) -> str:
    number = f"{{:.{decimals_for(row['mean'])}f}}".format
    interval = row[f"{name}_interval"]
    return number(row[name]) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def _updates(steps: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(steps), max(steps)})) if steps else ""


class Table(list[Row]):
    """A list of rows that prints as a table, followed by any off-policy rankings."""

    def __init__(self, rows: Iterable[Row], failed: int = 0, selections: Sequence[Selection] = ()) -> None:
        super().__init__(rows)
        self._failed, self._selections = failed, selections

    def _columns(self) -> dict[str, list[str]]:
        interval = " [95% interval]" * any(row["mean_interval"] for row in self)
        columns = {
            "dataset": [row["dataset"] for row in self],
            "algo": [label_of(row) for row in self],
            "score": [row["score"] for row in self],
            "runs": [str(row["runs"]) for row in self],
            "updates": [_updates(row.get("steps", ())) for row in self],
            f"mean{interval}": [_with_interval(row, "mean") for row in self],
            f"IQM{interval}": [_with_interval(row, "iqm") for row in self],
            "success rate": ["" if row["success_rate"] is None else f"{row['success_rate']:.1%}" for row in self],
        }
        return {name: cells for name, cells in columns.items() if any(cells)}

    def _notes(self) -> list[str]:
        if not self:
            first = "No run has a score. Without a simulator, give validation data, or use `rlhub eval --ope`."
        elif any(row["mean_interval"] for row in self):
            first = "IQM is the interquartile mean. Brackets hold 95% bootstrap intervals over seeds."
        else:
            first = "IQM is the interquartile mean. One seed gives no interval."
        return [first, *caveats(self, self._failed)]

    def __repr__(self) -> str:
        columns = self._columns()
        lines = [aligned(list(columns), zip(*columns.values(), strict=True))] if self else []
        return "\n\n".join(["\n".join([*lines, *self._notes()]), *map(str, self._selections)])

    def _repr_html_(self) -> str:
        columns = self._columns()
        table = markup.table(list(columns), zip(*columns.values(), strict=True))
        parts = [table, markup.tag("p", " ".join(self._notes()), class_="note")]
        for selection in self._selections:
            parts.append(markup.tag("p", " ".join(selection.notes)))
            parts += [] if selection.ranking is None else [drawn(selection.ranking)]
        return str(markup.fragment(*parts))
