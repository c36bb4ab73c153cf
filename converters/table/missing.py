"""The option `missing`, which keeps an observation's empty cells: as NaN among numbers, and as "" among words."""

import math
from collections.abc import Sequence

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import setting, with_option
from rlhub.core.trees import cast_exactly

from .cells import Cells, filled
from .columns import Table

HOW_TO_KEEP = (
    f"To keep empty cells as missing values, pass {with_option('missing', 'keep')}. "
    'Training then fills them in with impute="mean"'
)


def keeps_missing(conversion: Conversion) -> bool:
    return setting(conversion, "missing", ("refuse", "keep")) == "keep"


def without_gaps(table: Table, names: Sequence[str], cells: Cells) -> Cells:
    """The cells of these columns, side by side. Gaps stay where nothing can stand for them, as among images."""
    values = cells.values
    if cells.is_text:
        return filled(values) if all(isinstance(text, str) for text in set(values.flat)) else cells
    # Whole numbers become floats even without a gap, so that two tables with these columns can be joined.
    floats = values if values.dtype.kind == "f" else cast_exactly(values, np.float64) if values.ndim == 2 else None
    if floats is None:
        return cells
    rows, left = floats.reshape(len(floats), -1), 0
    for name in names:
        width = math.prod(table.shape(name))
        rows[table.gaps(name), left : left + width] = np.nan
        left += width
    return filled(floats)
