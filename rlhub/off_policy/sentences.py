"""A result in words, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rlhub.core.wording import counted, listed, one_line

if TYPE_CHECKING:
    from rlhub.off_policy.results import OffPolicyResult, Ranking


def verdict(result: OffPolicyResult) -> list[str]:
    if result.recommended is None:
        return ["The data cannot tell what this policy is worth, so no estimate is recommended.", *result.reasons]
    return [f"The policy's value is {result.estimate}, by {result.recommended}."]


def setting(result: OffPolicyResult) -> str:
    return (
        f"Values are returns at gamma {result.gamma:g}, with {100 * result.level:g}% intervals from "
        f"{counted(result.episodes, 'episode')} and {result.propensity} propensities."
    )


def diagnostics(result: OffPolicyResult) -> str:
    return (
        f"The effective sample size is {result.effective_size:,.0f}, the largest weight has "
        f"{result.largest_weight:.1%} of the total, and {result.unsupported:.1%} of the policy's choices are "
        "outside the data's support."
    )


def _names(keys: Iterable[Any]) -> str:
    return listed((f"policy {key}" if isinstance(key, int) else one_line(key) for key in keys), 6)


def choice(ranking: Ranking) -> list[str]:
    """Which policy is best, and how far the data can tell that."""
    if (lead := ranking.lead_over_log) is None:
        return ["The data cannot tell what any of these policies is worth, so none is chosen. Their order is a guess."]
    best, unknown = _names([ranking.best]), sum(own.recommended is None for own in ranking.values())
    if ranking.tied:
        said = [f"The highest estimate is that of {best}, but the data cannot tell it from {_names(ranking.tied)}."]
    elif ranking.leads:
        said = [f"The best is {best}, and it is ahead of each other policy{' with an estimate' * bool(unknown)}."]
    else:
        said = [f"Only {best} has an estimate."]
    if lead.low > 0:
        said.append("It is better than the logging policy.")
    elif lead.high < 0:
        said.append("It is worse than the logging policy.")
    else:
        said.append("The data cannot tell whether it is better than the logging policy.")
    if unknown:
        said.append(f"For {unknown:,} of the {len(ranking):,} policies the data cannot tell, and those may be better.")
    return said


def remarks(ranking: Ranking) -> list[str]:
    """Each reason and note once, with the policies that it is about unless that is all of them."""
    about: dict[str, list[Any]] = {}
    for name, own in ranking.items():
        for sentence in (*own.reasons, *own.notes):
            about.setdefault(sentence, []).append(name)
    particular = [f"{_names(names)}: {sentence}" for sentence, names in about.items() if len(names) < len(ranking)]
    shared = [sentence for sentence, names in about.items() if len(names) == len(ranking)]
    selection = (
        "Each interval in the table holds by itself, and the comparisons above it hold all at once. The best of many "
        "policies tends to look better than it is, so evaluate it again on other episodes."
    )
    return [*particular, *shared, *[selection] * bool(ranking.leads)]
