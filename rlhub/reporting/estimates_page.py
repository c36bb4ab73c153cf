"""Off-policy estimates, drawn with their intervals: one policy's estimators, or several policies in order."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from rlhub.core.wording import counted, one_line
from rlhub.off_policy.comparison import ranked
from rlhub.off_policy.results import Estimate, OffPolicyResult, Ranking
from rlhub.off_policy.saved import Saved, saved_in
from rlhub.off_policy.sentences import choice, diagnostics, remarks, setting, verdict
from rlhub.reporting.groups import SavedRun
from rlhub.reporting.html import intervals, markup
from rlhub.reporting.html.markup import tag

TITLE = "Off-policy evaluation"


def _ends(estimate: Estimate | None) -> tuple[float, float, float] | None:
    return None if estimate is None else (estimate.low, estimate.value, estimate.high)


def _log(result: OffPolicyResult) -> intervals.Row:
    return intervals.Row(name="the log", cells=[result.logged], ends=_ends(result.logged))


def _notes(sentences: Iterable[str]) -> Markup:
    return Markup().join(tag("p", sentence, class_="note") for sentence in sentences)


def _lead(sentences: Iterable[str], *, is_refusal: bool) -> Markup:
    return tag("div", tag("p", " ".join(sentences)), class_="finding") if is_refusal else tag("p", " ".join(sentences))


def _estimators(result: OffPolicyResult) -> Markup:
    rows = [
        intervals.Row(
            name=name + " (recommended)" * (name == result.recommended),
            cells=[estimate, result.gains.get(name)],
            ends=_ends(estimate),
            is_faint=name != result.recommended,
        )
        for name, estimate in result.items()
    ]
    chart = intervals.chart(("estimator", "value", "gain over the log"), rows, _log(result))
    return _lead(verdict(result), is_refusal=result.recommended is None) + chart + _notes([diagnostics(result)])


def _policies(ranking: Ranking) -> Markup:
    """A policy for which the data cannot tell gets no interval, since a picture of one would be believed."""
    first = next(iter(ranking.values()))
    rows = [
        intervals.Row(
            name=one_line(name),
            cells=[own.estimate or "cannot tell", own.gain, own.recommended, f"{own.effective_size:,.0f}"],
            ends=_ends(own.estimate),
        )
        for name, own in ranking.items()
    ]
    each = (tag("h3", one_line(name)) + _estimators(own) for name, own in ranking.items())
    return Markup().join(
        [
            _lead(choice(ranking), is_refusal=ranking.best is None or bool(ranking.tied)),
            intervals.chart(("policy", "value", "gain over the log", "by", "effective size"), rows, _log(first)),
            _notes([setting(first), *remarks(ranking)]),
            tag("details", tag("summary", "Every estimator, for each policy"), *each),
        ]
    )


def drawn(found: OffPolicyResult | Ranking) -> Markup:
    if isinstance(found, Ranking):
        return _policies(found)
    return _estimators(found) + _notes([setting(found), *found.notes])


def estimates_page(found: OffPolicyResult | Ranking) -> str:
    return markup.page(TITLE, drawn(found))


def _heading(saved: Saved) -> str:
    dataset, options = saved.conditions["dataset"], saved.conditions["options"]
    spelt = {name: " ".join(map(str, value)) if isinstance(value, list) else value for name, value in options.items()}
    given = "".join(f", {name} {value}" for name, value in sorted(spelt.items()))
    episodes = counted(saved.result.episodes, "episode")
    return f"{episodes} of {dataset['name'] or 'a dataset'} ({dataset['digest'][:8]}){given}"


def saved_estimates(runs: Sequence[SavedRun]) -> list[Markup]:
    """The results that these runs keep. Those from the same episodes and options make one ranking."""
    alike: dict[str, dict[str, Saved]] = {}
    for run in runs:
        for conditions, saved in saved_in(run.path).items():
            alike.setdefault(conditions, {})[run.name] = saved
    parts = []
    for own in sorted(alike.values(), key=len, reverse=True):
        name, first = next(iter(own.items()))
        found = ranked({name: saved.result for name, saved in own.items()}) if len(own) > 1 else first.result
        subject = name if len(own) == 1 else counted(len(own), "run")
        parts += [tag("h3", f"{subject}, on {_heading(first)}"), drawn(found)]
    return parts
