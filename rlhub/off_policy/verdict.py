"""Whether the data can tell what a policy is worth, by which estimator, and what no interval covers."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from rlhub.off_policy.importance import MOST_STANDARD_ERRORS, Weights
from rlhub.off_policy.q_fit import QFit

PREFERRED = ("wdr", "wis", "dr", "wpdis", "pdis", "is")
"""The estimators that can be recommended, in order. The last three miss more often where rewards come late."""

_LEAST_SIZE = 100
_LEAST_EVENTS = 5
_CUTS_THAT_MATTER = 0.01


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of one policy, besides the estimates. The verdict never looks at those, so it favours none."""

    weights: Weights
    unsupported: float
    rarity: float
    """The kurtosis of the logged returns. Where one episode in n earns anything, it is about n. Equal ones have inf."""
    truncated: float
    outlasts_discount: bool
    """Whether episodes go on after the discount has left nothing of their rewards."""
    fit: QFit | None
    is_estimated: bool
    has_kernel: bool
    is_trained_on: bool
    episodes: int

    @property
    def fqe_looks_further(self) -> bool:
        return self.truncated > _CUTS_THAT_MATTER


def objections(evidence: Evidence) -> list[str]:
    """Why the weighted episodes cannot stand for the policy's own."""
    size, mean = evidence.weights.effective_size, evidence.weights.mean
    if not size:
        return ["No episode of the log is one that the policy could have produced. Log a policy that is closer to it."]
    if size < _LEAST_SIZE:
        remedy = "Log more episodes" + (
            ", or evaluate a policy that is closer to the logging one" if size < evidence.episodes / 2 else ""
        )
        return [
            f"The {evidence.episodes:,} episodes are worth only {size:.0f} of the policy's own, and an interval needs "
            f"{_LEAST_SIZE}. {remedy}."
        ]
    if evidence.rarity == math.inf:
        return ["All episodes of the log have the same return, so nothing shows what changes it. Check the rewards."]
    if size < _LEAST_EVENTS * evidence.rarity:
        return [
            f"The returns are decided by rare episodes, about one in {evidence.rarity:,.0f}, and the log is worth only "
            f"{size:,.0f} of the policy's own. Log more episodes."
        ]
    # A mean of weights has a standard error of about 1 / sqrt(size), and so has the estimate, in units of the
    # returns' spread. A larger gap is no chance, and can move the estimate out of its interval.
    if abs(math.log(mean)) > MOST_STANDARD_ERRORS / math.sqrt(size):
        if mean < 1:
            cause = f"About {1 - mean:.0%} of the policy's episodes are of a kind that the log does not have"
        else:
            cause = "The policy has learnt these episodes by heart" if evidence.is_trained_on else ""
        doubt = f"the propensities are {'poorly estimated' if evidence.is_estimated else 'wrong'}"
        return [f"The weights average {mean:.3g}, and should average 1. {f'{cause}, or' if cause else 'So'} {doubt}."]
    return []


def recommendation(evidence: Evidence, estimators: Collection[str]) -> tuple[str | None, list[str]]:
    """The estimator to go by, or None and the reasons."""
    if reasons := objections(evidence):
        return None, reasons
    unfit = {"wdr", "dr"} if evidence.fit and evidence.fit.trouble else set()
    unfit |= {"wis", "is"} if evidence.outlasts_discount else set()
    if chosen := next((name for name in PREFERRED if name in estimators and name not in unfit), None):
        return chosen, []
    bias = " Nothing measures the bias of FQE." if "fqe" in estimators else ""
    fitting = next(name for name in PREFERRED if name not in unfit)
    return None, [f"None of the estimators that were asked for has an interval that holds here.{bias} Add {fitting}."]


def notes(evidence: Evidence) -> list[str]:
    fit, said = evidence.fit, []
    if evidence.is_trained_on:
        said.append(
            "The policy was trained on episodes that judge it here, so it may look better than it is. Train on one "
            "part of ds.split([0.5, 0.5]), and evaluate on the other."
        )
    if fit and fit.trouble:
        said.append(f"The fit of Q did not converge: {fit.trouble}.")
    if evidence.fqe_looks_further:
        further = " FQE goes on past the cuts, so it estimates another number." if fit else ""
        said.append(
            f"Episodes were cut short, with {evidence.truncated:.0%} of the discounted horizon left. The values are "
            f"of the logged steps alone, and no estimator sees what would have followed.{further}"
        )
    if evidence.unsupported and not objections(evidence):
        said.append(
            f"The log has no example of {evidence.unsupported:.1%} of the policy's choices. They are taken to be worth "
            "what the logged ones are, and the intervals do not cover the error of that."
        )
    if evidence.has_kernel:
        said.append("The policy's actions were blurred by a kernel. The intervals do not cover the bias of that.")
    if evidence.is_estimated:
        said.append(
            "The propensities were estimated from the observations. If anything that was not logged drove both the "
            "actions and the rewards, every estimate is biased, and nothing in the data shows it."
        )
    else:
        said.append(
            "The propensities are taken as true. If anything that they leave out drove both the actions and the "
            "rewards, every estimate is biased, and nothing in the data shows it."
        )
    return said
