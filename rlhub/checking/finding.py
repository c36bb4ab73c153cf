"""What `check` gives, and the kinds of repair."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.dataset import Dataset
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View
from rlhub.errors import UsageError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Finding:
    kind: str
    severity: Literal["error", "warning"]
    """An error is wrong for certain. A warning may also be how the task is."""
    message: str
    remedy: str
    rows: Array
    """Step numbers, for `dataset[rows]`. A finding about whole episodes has their first steps."""
    _view: View
    _repair: Callable[[], View] | None = field(default=None)

    @property
    def episodes(self) -> Array:
        return np.unique(Steps.at(self._view, self.rows).episode)

    @property
    def can_repair(self) -> bool:
        return self._repair is not None

    def repair(self) -> Dataset:
        """A view of the checked dataset without this fault. Its manifest's notes say what was done."""
        if self._repair is None:
            raise UsageError(f"There is no repair for {self.kind}. {self.remedy}")
        return Dataset(self._repair().noting(f"Repaired {self.kind}: {self.message} {self.remedy}"))

    @property
    def where(self) -> str:
        return f"rows {abridged(self.rows)} (episodes {abridged(self.episodes)})" if len(self.rows) else "all rows"

    def __repr__(self) -> str:
        return f"{self.severity} [{self.kind}] {self.message}\n  At {self.where}.\n  {self.remedy}"

    def as_json(self, most_rows: int = 10_000) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("kind", "severity", "message", "remedy", "can_repair")},
            "count": len(self.rows),
            "rows": self.rows[:most_rows].tolist(),
            "episodes": self.episodes[:most_rows].tolist(),
        }


def abridged(numbers: Array, most: int = 8) -> str:
    first = ", ".join(map(str, numbers[:most].tolist()))
    return first if len(numbers) <= most else f"{first} and {len(numbers) - most:,} more"


def without_steps(view: View, rows: Array) -> View:
    """The view without these steps. Episodes are cut around them, so no new transition arises."""
    cuts = np.union1d(view.starts, np.concatenate([rows, rows + 1]))
    starts = cuts[cuts < view.size]
    lengths, kept = np.diff(starts, append=view.size), ~np.isin(starts, rows)
    return view.runs(starts[kept], lengths[kept], Steps.at(view, starts + lengths - 1).valid[kept])


def without_episodes(view: View, episodes: Array) -> View:
    return view.select(np.setdiff1d(np.arange(len(view.lengths)), episodes))


def cut_after(view: View, rows: Array) -> View:
    """The view with an episode's end at each of these steps, whose next observation becomes unknown."""
    starts = np.union1d(view.starts, rows + 1)
    lengths = np.diff(starts, append=view.size)
    lasts = starts + lengths - 1
    return view.runs(starts, lengths, Steps.at(view, lasts).valid & ~np.isin(lasts, rows))
