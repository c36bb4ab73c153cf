"""What `ope` gives back."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from rlhub.core.trees import Array
from rlhub.core.wording import aligned
from rlhub.off_policy import sentences

_LINE_WIDTH = 100


def _plain(value: Any) -> Any:
    """As strict JSON, which has no NaN and no infinity."""
    if isinstance(value, Estimate):
        return {name: _plain(number) for name, number in vars(value).items()}
    if isinstance(value, Mapping):
        return {name: _plain(member) for name, member in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _wrapped(said: list[str]) -> list[str]:
    return [textwrap.fill(sentence, _LINE_WIDTH, subsequent_indent="  ") for sentence in said]


@dataclass(frozen=True)
class Estimate:
    """A number with its confidence interval. `float()` of it is the value, which is NaN where it is not defined.

    Example:
        >>> import rlhub
        >>> print(rlhub.Estimate(0.812, 0.79, 0.834))
        0.812 [0.79, 0.834]
    """

    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "undefined"
        # Enough digits to tell the ends apart.
        finesse = abs(self.value) / (self.high - self.low) if self.high > self.low else 0
        digits = min(10, 2 + math.ceil(math.log10(finesse))) if 100 < finesse < math.inf else 4
        return f"{self.value:.{digits}g} [{self.low:.{digits}g}, {self.high:.{digits}g}]"


@dataclass(frozen=True, kw_only=True, repr=False)
class OffPolicyResult(Mapping[str, Estimate]):
    """What a log says about one policy's discounted return. It maps each estimator's name to its `Estimate`.

    Example:
        >>> import numpy as np, pandas as pd, rlhub
        >>> arms = np.arange(400) % 2
        >>> log = {"observation": 0 * arms, "action": arms, "reward": arms}
        >>> ds = rlhub.load_dataset(pd.DataFrame(log), bandit=True)
        >>> found = rlhub.ope(lambda seen: np.tile([0.2, 0.8], (len(seen), 1)), ds, propensity=0.5)
        >>> found.recommended, round(found.estimate.value, 2), round(found.gain.value, 2), round(found.effective_size)
        ('wdr', 0.8, 0.3, 294)
    """

    recommended: str | None
    """The estimator to go by, or None if the data cannot tell. `reasons` then says why."""
    reasons: tuple[str, ...]
    notes: tuple[str, ...]
    """What the intervals do not cover."""
    estimates: dict[str, Estimate]
    gains: dict[str, Estimate]
    """Each estimate less the logging policy's return, with a paired interval. FQE has none if it looks further."""
    logged: Estimate
    """The logging policy's own mean discounted return."""
    effective_size: float
    """How many episodes of the policy itself the weighted ones are worth: (sum w)^2 / sum w^2."""
    largest_weight: float
    """The heaviest episode's share of all weight."""
    mean_weight: float
    """It is near 1 if the propensities are right, and the log has enough of what the policy does."""
    unsupported: float
    """The share of the policy's choices that the logging policy never makes. It is 0 if chance explains it."""
    truncated: float
    """The share of the episodes that were cut, each counted by the discount at its cut."""
    converged: bool | None
    """Whether the fit of Q settled. None if no estimator needed it."""
    trained_on_data: bool
    """Whether the policy is known to have been trained on some of these episodes."""
    propensity: str
    """`logged` or `estimated`."""
    model: str | None
    """`table` or `network`, or None if nothing was fitted."""
    bandwidth: tuple[float, ...] | None
    """The kernel's, for each dimension of a continuous action, if one was used."""
    episodes: int
    gamma: float
    level: float
    _resampled: Array | None = field(compare=False)

    def __getitem__(self, estimator: str) -> Estimate:
        if estimator not in self.estimates:
            raise KeyError(f"{estimator!r} is not among this result's estimators: {', '.join(self.estimates)}.")
        return self.estimates[estimator]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    @property
    def estimate(self) -> Estimate | None:
        """The recommended estimate, or None."""
        return None if self.recommended is None else self.estimates[self.recommended]

    @property
    def gain(self) -> Estimate | None:
        """The recommended estimate's gain over the logging policy, or None."""
        return self.gains.get(self.recommended or "")

    def as_json(self) -> dict[str, Any]:
        """Give every field as plain JSON, with null for a number that is not finite."""
        return {own.name: _plain(getattr(self, own.name)) for own in fields(self) if own.name != "_resampled"}

    def __repr__(self) -> str:
        rows = [(name, estimate, self.gains.get(name)) for name, estimate in self.estimates.items()]
        table = aligned(("estimator", "value", "gain over the log"), [*rows, ("the log", self.logged, None)])
        below = [sentences.setting(self), sentences.diagnostics(self), *self.notes]
        return "\n".join([*_wrapped(sentences.verdict(self)), "", table, "", *_wrapped(below)])


def resampled_gain(result: OffPolicyResult) -> Array | None:
    """The recommended gain, and then its value in each resample. Those of one log and one seed are paired."""
    return result._resampled  # noqa: SLF001 - The one way in, which keeps it out of the public surface.


@dataclass(frozen=True, repr=False)
class Ranking(Mapping[Any, OffPolicyResult]):
    """Several policies' results, best first. It maps a dict's keys, or a list's places, to each `OffPolicyResult`.

    The policies with a recommended estimate come first, in its order. The others follow in the order of their first
    defined estimate among `fqe`, `wdr`, `wis`, `dr`, `wpdis`, `pdis` and `is`, which is only a guess.

    Example:
        >>> import numpy as np, pandas as pd, rlhub
        >>> arms = np.arange(400) % 2
        >>> log = {"observation": 0 * arms, "action": arms, "reward": arms}
        >>> ds = rlhub.load_dataset(pd.DataFrame(log), bandit=True)
        >>> ranking = rlhub.ope({"never": np.zeros_like, "always": np.ones_like}, ds, propensity=0.5)
        >>> list(ranking), ranking.best, ranking["always"].gain.low > 0
        (['always', 'never'], 'always', True)
    """

    results: dict[Any, OffPolicyResult]
    leads: dict[Any, Estimate]
    """How far the best is ahead of each other policy that has an estimate. The intervals are paired, and hold for all
    pairs at once, so they allow for the best having been chosen."""
    lead_over_log: Estimate | None
    """The same, over the logging policy. Its interval is wider than that of the best one's `gain`."""

    def __getitem__(self, name: Any) -> OffPolicyResult:
        return self.results[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @property
    def best(self) -> Any:
        """The key of the highest recommended estimate, or None if the data cannot tell for any policy."""
        return next((name for name, result in self.results.items() if result.recommended), None)

    @property
    def tied(self) -> list[Any]:
        """The keys of the policies that have an estimate, and that the data cannot tell from the best."""
        return [name for name, lead in self.leads.items() if not lead.low > 0]

    def as_json(self) -> dict[str, Any]:
        """Give `best`, `tied`, `lead_over_log`, and as `policies` the results in order, each with `name` and `lead`."""

        def named(name: Any) -> Any:
            return name if isinstance(name, str | int | None) else str(name)

        policies = [
            {"name": named(name), "lead": _plain(self.leads.get(name)), **result.as_json()}
            for name, result in self.results.items()
        ]
        choice = {"best": named(self.best), "tied": list(map(named, self.tied))}
        return choice | {"lead_over_log": _plain(self.lead_over_log), "policies": policies}

    def __repr__(self) -> str:
        first = next(iter(self.results.values()))
        rows = [
            (name, own.estimate or "cannot tell", own.gain, own.recommended, f"{own.effective_size:,.0f}")
            for name, own in self.results.items()
        ]
        header = ("policy", "value", "gain over the log", "by", "effective size")
        table = aligned(header, [*rows, ("the log", first.logged, None, None, None)])
        below = [sentences.setting(first), *sentences.remarks(self)]
        return "\n".join([*_wrapped([" ".join(sentences.choice(self))]), "", table, "", *_wrapped(below)])
