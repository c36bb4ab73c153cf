"""Choosing among a sweep's runs without a simulator: by off-policy evaluation, on episodes that they were not given."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlhub.core.episode import REWARD
from rlhub.core.progress import logger
from rlhub.core.wording import counted, listed
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.errors import RlhubError, StoreError, UsageError, wrong_type
from rlhub.off_policy import propensities
from rlhub.off_policy.ope import check_options
from rlhub.off_policy.q_fit import Backups
from rlhub.off_policy.results import Ranking
from rlhub.off_policy.saved import rank_runs
from rlhub.off_policy.targets import Player
from rlhub.sweeps.plan import Group
from rlhub.training.held_out import split_off
from rlhub.training.job import Job
from rlhub.training.preprocess import check_rewards
from rlhub.training.result import Run, load_run
from rlhub.training.runs import RunFolder

_SHARE = 0.3
# Outside these bounds hardly a policy gets an estimate, so a sweep gives up neither data nor time for one unasked.
_FEWEST_EPISODES, _MOST_STEPS = 200, 100


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user said of off-policy evaluation."""

    is_wanted: bool | None
    """None leaves it to the data."""
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What the held-out episodes of one dataset say of its runs."""

    ranking: Ranking | None = None
    runs: Mapping[str, Run] = field(default_factory=dict)
    notes: Sequence[str]
    """How the runs were ranked, or why they were not."""

    def __str__(self) -> str:
        return "\n".join([*self.notes, *(() if self.ranking is None else ("", repr(self.ranking)))])


def checked_request(ope: Any) -> Request:
    if ope is None or isinstance(ope, bool):
        return Request(is_wanted=ope, options={})
    if not isinstance(ope, Mapping):
        raise wrong_type("ope", 'True, False, or the options of rlhub.ope, such as {"propensity": "info.p"}', ope)
    check_options(ope)
    if np.ndim(ope.get("propensity", 1)):
        raise UsageError(
            "A sweep evaluates on a part of the steps, so its propensity cannot be an array. Add that to the dataset, "
            'as in ds.with_column("p", values), and name it.'
        )
    return Request(is_wanted=True, options=dict(ope))


def _by_dataset(groups: Sequence[Group]) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for group in groups:
        found.setdefault(group.dataset_name, []).append(group)
    return found


def _applies(groups: Sequence[Group], request: Request) -> bool:
    if request.is_wanted is not None:
        return request.is_wanted
    view = view_behind(groups[0].dataset)
    has_simulator = view.about["environment"] is not None or any("env" in group.options for group in groups)
    return not has_simulator and REWARD in view.columns


def _validation(group: Group) -> float | Dataset | None:
    return Job(datasets=[group.dataset], algo=group.algo, validation=group.options.get("validation")).held_out


def _held_out(dataset: Dataset, validation: float | Dataset) -> Dataset:
    return validation if isinstance(validation, Dataset) else split_off([dataset], validation)[1]


def _obstacle(dataset: Dataset, validation: float | Dataset) -> str | None:
    """Why an estimate is not to be expected."""
    whole = validation if isinstance(validation, Dataset) else dataset
    episodes = round(whole.num_episodes * (validation if isinstance(validation, float) else 1))
    if episodes < _FEWEST_EPISODES:
        return f"{counted(episodes, 'held-out episode')} would be too few"
    if len(whole) > _MOST_STEPS * whole.num_episodes:
        return f"its episodes are too long, at {len(whole) // whole.num_episodes:,} steps"
    return None


def _earlier_validations(group: Group) -> set[float | str | None]:
    """What the runs on this dataset that are in the sweep's folder hold out: a share, a digest or nothing."""
    found = set()
    for path in next(iter(group.folders.values())).parents[1].glob("*/seed-*/run.json"):
        with suppress(StoreError):  # A damaged run matters only if it is one of this call's, and is reported then.
            found.add(RunFolder(path.parent).description().get("inputs", {}).get("validation"))
    return found


def _share(groups: Sequence[Group], request: Request) -> float | None:
    """What to hold out of a dataset for which the user gave no validation. New runs do as the earlier ones did."""
    name, dataset = groups[0].dataset_name, groups[0].dataset
    if earlier := _earlier_validations(groups[0]):
        if len(earlier) == 1 and isinstance(share := next(iter(earlier)), float):
            return share
        if request.is_wanted:
            raise UsageError(
                f"The runs on {name} in that folder did not all hold out one share of the episodes, and off-policy "
                "evaluation needs some that none has seen. Choose another folder, or pass their validation=."
            )
        return None
    if not request.is_wanted and _obstacle(dataset, _SHARE):
        return None
    logger.warning(
        "%s: %.0f%% of the episodes are held out, to rank the runs by off-policy evaluation. validation= sets the "
        "share%s.",
        *(name, 100 * _SHARE, "" if request.is_wanted else ", and ope=False trains on all"),
    )
    return _SHARE


def _check_can_judge(dataset: Dataset, options: Mapping[str, Any]) -> None:
    check_rewards(dataset, "Off-policy evaluation")
    if isinstance(given := options.get("propensity"), str | float | int):
        propensities.logged(given, dataset, Backups(view_behind(dataset), 1).steps)


def holding_out(groups: Sequence[Group], request: Request) -> list[Group]:
    """The groups, with episodes set aside where they are to be ranked. Mistakes show here, before any run starts."""
    planned = []
    for own in _by_dataset(groups).values():
        if _applies(own, request):
            if not any("validation" in group.options for group in own) and (share := _share(own, request)):
                own = [replace(group, options=group.options | {"validation": share}) for group in own]
            if request.is_wanted and (validation := _validation(own[0])) is not None:
                _check_can_judge(validation if isinstance(validation, Dataset) else own[0].dataset, request.options)
        planned += own
    return planned


def _unranked(name: str, reason: str, remedy: str = "") -> Selection:
    return Selection(notes=[f"The runs on {name} are not ranked by off-policy evaluation: {reason} {remedy}".rstrip()])


def _judged_run(group: Group, seed: int, held: Dataset) -> Run:
    described = RunFolder(group.folders[seed]).description()
    if held.digest not in (described.get("held_out"), described.get("inputs", {}).get("validation")):
        raise UsageError("An earlier release trained it, and did not record what it held out. Choose another folder.")
    run = load_run(group.folders[seed], group.algo, group.settings.get("encoder"), [group.dataset])
    Player(run)  # It refuses a policy that no log can judge.
    return run


def _rank(groups: Sequence[Group], held: Dataset, failures: Mapping[str, str], options: Mapping[str, Any]) -> Selection:
    name, runs, folders, left_out = groups[0].dataset_name, {}, {}, dict[str, list[str]]()
    for group in groups:
        for seed, folder in group.folders.items():
            label = f"{group.label} seed {seed}"
            if group.run_name(seed) not in failures:
                try:
                    runs[label], folders[label] = _judged_run(group, seed, held), folder
                except RlhubError as error:
                    left_out.setdefault(str(error), []).append(label)
    notes = [f"Not ranked: {listed(labels, 6)}. {reason}" for reason, labels in left_out.items()]
    if not runs:
        return _unranked(name, "none can be judged." if notes else "none has finished.", " ".join(notes))
    episodes = counted(held.num_episodes, "held-out episode")
    logger.info("Ranking %s on %s of %s.", counted(len(runs), "run"), episodes, name)
    ranking = rank_runs(runs, folders, held, {"device": groups[0].options.get("device"), **options}, reuses=True)
    if any("init_from" in group.options for group in groups):
        notes.append("If the run that they started from was trained on these episodes, they look better than they are.")
    heading = f"The runs on {name} are ranked by off-policy evaluation, on {episodes}."
    return Selection(ranking=ranking, runs=runs, notes=[heading, *notes])


def _select(groups: Sequence[Group], failures: Mapping[str, str], request: Request) -> Selection:
    name, dataset, validations = groups[0].dataset_name, groups[0].dataset, list(map(_validation, groups))
    if len({own.digest if isinstance(own, Dataset) else own for own in validations}) > 1:
        return _unranked(name, "they hold out different episodes.")
    if not request.is_wanted and (obstacle := _obstacle(dataset, validations[0] or _SHARE)):
        elsewhere = " in another folder" * (validations[0] is None)
        return _unranked(name, f"{obstacle}.", f"To try it anyway{elsewhere}, pass ope=True.")
    if validations[0] is None:
        return _unranked(name, "they began with no episodes held out.", "Choose another folder.")
    try:
        return _rank(groups, _held_out(dataset, validations[0]), failures, request.options)
    except Exception as error:  # The runs are worth having without a ranking, whatever a user's policy raises.
        problem = str(error) if isinstance(error, RlhubError) else repr(error)
        logger.warning("The off-policy evaluation of %s failed. %s", name, problem)
        return _unranked(name, f"it failed. {problem}", "The runs are kept, so the next call only evaluates them.")


def selections_of(groups: Sequence[Group], failures: Mapping[str, str], request: Request) -> dict[str, Selection]:
    """For each dataset whose runs are to be ranked."""
    return {
        name: _select(own, failures, request) for name, own in _by_dataset(groups).items() if _applies(own, request)
    }
