"""Progress bars on standard error: shown in terminals and notebooks, silent in logs."""

import logging
import sys
import warnings
from typing import Any

logger = logging.getLogger("rlhub")


def progress_bar(description: str, total: int | None, unit: str, *, initial: int = 0, show: bool = True) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A notebook without widgets gets the text bar, and needs no warning.
        from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=True,
        leave=False,
        delay=0.5,
        disable=not (show and watched),
    )
