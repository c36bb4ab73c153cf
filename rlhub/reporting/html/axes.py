"""What every chart has: scales, ticks, colours and the path of a line."""

import itertools
import math
from typing import Any

import numpy as np
from markupsafe import Markup

from rlhub.core.trees import Array
from rlhub.reporting.html.markup import tag

# Okabe and Ito's colours, which stay distinct with colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a8a8a", "#b8a800")
_MOST_POINTS = 600
_LARGEST = 1e300
"""The largest value that is drawn. Beyond it, the distance between two values overflows a float."""


def _short(value: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1e6, "M"), (1e3, "k")) if s <= abs(value) < 1e3 * s and value % (s / 10) == 0), (1, "")
    )
    return f"{value / scale + 0:.5g}{unit}"


class Axes:
    def __init__(self, x: tuple[float, float], y: tuple[float, float], size: tuple[int, int]) -> None:
        self.x_range, self.y_range = (self.widened(*limits) for limits in (x, y))
        self.width, self.height = size

    @staticmethod
    def widened(low: float, high: float) -> tuple[float, float]:
        margin = max(abs(low) / 100, 0.5) if high - low <= 1e-9 * max(abs(low), 1e-200) else 0
        return low - margin, high + margin

    def x(self, values: Any) -> Any:
        return np.interp(values, self.x_range, (44, self.width - 14))

    def y(self, values: Any) -> Any:
        return np.interp(values, self.y_range, (self.height - 18, 8))

    @staticmethod
    def _ticks(low: float, high: float, most: int) -> list[float]:
        power = 10.0 ** math.floor(math.log10((high - low) / most))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= most)
        return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def path(self, x: Array, y: Array) -> str:
        """The `d` of a line, which breaks where a value is not finite."""
        known = ~np.isnan(y)
        moves = np.where(np.append(False, known[:-1]), "L{0:.1f} {1:.1f}", "M{0:.1f} {1:.1f}h0")[known]
        return "".join(map(str.format, moves.tolist(), self.x(x[known]), self.y(y[known])))

    def rules(self) -> list[Markup]:
        heights = (f"{self.y(value):.1f}" for value in self._ticks(*self.y_range, self.height // 36))
        return [tag("line", x1=44, x2=self.width - 14, y1=y, y2=y) for y in heights]

    def numbers(self) -> list[Markup]:
        left = [
            tag("text", _short(value), x=40, y=f"{self.y(value):.1f}", dy=4, text_anchor="end")
            for value in self._ticks(*self.y_range, self.height // 36)
        ]
        return left + self.numbers_below()

    def numbers_below(self) -> list[Markup]:
        return [
            tag("text", _short(value), x=f"{self.x(value):.1f}", y=self.height - 4, text_anchor="middle")
            for value in self._ticks(*self.x_range, self.width // 55)
        ]

    def drawn(self, label: str, *marks: Markup) -> Markup:
        """A chart for a page, whose style sheet colours the rules and the numbers."""
        grid = self.rules() + self.numbers()
        box = f"0 0 {self.width} {self.height}"
        return tag(
            "svg", *grid, *marks, width=self.width, height=self.height, viewBox=box, role="img", aria_label=label
        )


def drawable(values: Any) -> Array:
    wide = np.asarray(values, np.float64).ravel()
    return np.where(np.abs(wide) < _LARGEST, wide, np.nan)


def telling_points(y: Array) -> Array:
    """At most about `_MOST_POINTS` indices, with the lowest and the highest of each stretch, so no spike is lost."""
    if len(y) <= _MOST_POINTS:
        return np.arange(len(y))
    edges, level = np.linspace(0, len(y), _MOST_POINTS // 2 + 1).astype(int), np.nan_to_num(y)
    picks = [a + pick(level[a:b]) for a, b in itertools.pairwise(edges) for pick in (np.argmin, np.argmax)]
    return np.unique([0, *picks, len(y) - 1])
