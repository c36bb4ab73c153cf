"""Telling a spreadsheet's row of totals from a step whose first cell happens to say "total"."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from .cells import Cells, Notation, parsed

_LABELS = ("total", "totals", "grand total", "summe", "gesamt")


def is_total_label(cell: str) -> bool:
    return cell.strip(" :").lower() in _LABELS


class ColumnSums:
    """The sum of each column of numbers, over the rows that have been added."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._rows: Counter[str] = Counter()

    def add(self, columns: Mapping[str, Cells]) -> None:
        for name, cells in columns.items():
            if not cells.is_text and cells.values.ndim == 1:
                with np.errstate(over="ignore", invalid="ignore"):
                    self._sums[name] = self._sums.get(name, 0.0) + float(np.nansum(cells.values, dtype=np.float64))
                self._rows[name] += len(cells.values)

    def are_in(self, names: Sequence[str], row: Sequence[str], notation: Notation) -> bool:
        """Whether each number in a row is its column's sum. Zeros alone, or a copy of one row, show nothing."""
        has_evidence = False
        has_empty_cell = not all(map(str.strip, row))
        for name, text in zip(names, row, strict=True):
            cell = parsed([text], notation)
            if cell.is_text:
                continue
            if cell.values.ndim > 1 or cell.values.dtype == bool:
                return False
            if name in self._sums:
                if not self._is_sum(name, float(cell.values[0]), text):
                    return False
                has_evidence |= self._sums[name] != 0 and (self._rows[name] > 1 or has_empty_cell)
        return has_evidence

    def _is_sum(self, name: str, value: float, text: str) -> bool:
        # A spreadsheet adds exact values and saves rounded ones, so each row may be off in its last digit.
        decimals = re.search(r"[.,](\d+)\s*$", text)
        rounding = 10.0 ** -len(decimals[1]) * math.sqrt(self._rows[name]) if decimals else 0.5
        return math.isclose(value, self._sums[name], rel_tol=1e-6, abs_tol=min(rounding, max(0.5, abs(value) / 1000)))
