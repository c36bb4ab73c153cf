"""`rlhub.check`."""

from collections.abc import Iterable

from rlhub.checking import endings, repeats, values
from rlhub.checking.finding import Finding
from rlhub.core.progress import progress_bar
from rlhub.dataset.dataset import Dataset, view_of

_CHECKS = (
    values.non_finite,
    values.actions_outside_space,
    values.constant_columns,
    values.zero_rows,
    endings.time_limits,
    endings.unflagged_resets,
    repeats.duplicates,
    repeats.tagged_for_two_splits,
)

REPAIRS = (
    "shared-episode",
    "duplicate-episode",
    "time-limit-as-terminal",
    "non-finite",
    "zero-rows",
    "action-outside-space",
    "unflagged-reset",
)
"""In the order in which to make them: those that look at whole episodes come before those that cut them."""


def check(dataset: Dataset, *, against: Dataset | Iterable[Dataset] = ()) -> list[Finding]:
    """Look for faults in the data, in bounded memory. Errors come first, and clean data gives an empty list.

    Args:
        against: Other splits, which must share no episode with this one.
    """
    view = view_of(dataset, "check")
    others = [view_of(other, "check") for other in ([against] if isinstance(against, Dataset) else against)]
    findings = [finding for other in others for finding in repeats.shared_with(view, other)]
    with progress_bar("Checking", len(_CHECKS), " checks") as bar:
        for look in _CHECKS:
            findings += look(view)
            bar.update()
    return sorted(findings, key=lambda finding: finding.severity)
