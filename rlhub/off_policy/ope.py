"""`ope` and its arguments."""

import inspect
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, overload

import numpy as np
import torch

from rlhub.core.trees import Array, dotted
from rlhub.dataset.dataset import Dataset, view_of
from rlhub.dataset.gather import spread_over
from rlhub.dataset.scaling import finite_statistics
from rlhub.errors import DataWarning, UsageError, check_count, check_flag, unknown_choice, wrong_type
from rlhub.loading.data_frames import refuse_data_frame
from rlhub.off_policy import propensities
from rlhub.off_policy.comparison import ranked
from rlhub.off_policy.fitting import SETTINGS, Models, fit_config
from rlhub.off_policy.lineage import was_trained_on
from rlhub.off_policy.q_fit import Backups
from rlhub.off_policy.results import OffPolicyResult, Ranking
from rlhub.off_policy.study import ESTIMATORS, Study
from rlhub.off_policy.targets import Player, Target
from rlhub.training.distributed import default_device
from rlhub.training.idle_settings import say_idle
from rlhub.training.learner import seeded
from rlhub.training.memory import explaining_full_memory
from rlhub.training.preprocess import check_rewards
from rlhub.training.result import Run

# Smaller than in training, since ten of them are fitted for each policy.
_HIDDEN_SIZES = (64, 64)
_ACTIONS_LOOKED_AT, _FEW_VALUES = 2000, 20


def _estimators(given: Any) -> list[str]:
    if given is None:
        return list(ESTIMATORS)
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise wrong_type("estimators", f"one or more of {', '.join(ESTIMATORS)}", given)
    for name in names:
        if name not in ESTIMATORS:
            raise unknown_choice("estimator", name, ESTIMATORS)
    return list(dict.fromkeys(names))


def _check_intervals(level: Any, resamples: Any, refits: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise UsageError(f"level must be a number between 0 and 1, such as 0.95, not {level!r:.60}.")
    check_count("resamples", resamples, least=2)
    if check_count("refits", refits, least=2) % 2:
        raise UsageError(f"refits must be even, since they are fitted to pairs of halves. Pass {refits + 1}.")


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse the keywords of `ope` that are wrong for any policy and any log."""
    parameters = inspect.signature(ope).parameters.values()
    own = {one.name: options.get(one.name, one.default) for one in parameters if one.kind is one.KEYWORD_ONLY}
    for name in options.keys() - {*own, *SETTINGS}:
        raise unknown_choice("option of ope", name, dict.fromkeys([*own, *SETTINGS]))
    _estimators(own["estimators"])
    _check_intervals(own["level"], own["resamples"], own["refits"])
    fit_config([], {name: value for name, value in options.items() if name in SETTINGS})


def _bandwidth(given: Any, target: Target) -> Array | None:
    """The kernel's width in each dimension of the action, or None if the policy needs no kernel."""
    for leaf in target.leaves:
        if leaf.kind != "category" and not leaf.dtype.startswith("float"):
            raise UsageError(
                f"{dotted(leaf.key)} has whole numbers that were loaded as continuous, and those have no density. "
                "Load it with discrete=True, as one action."
            )
    if not target.needs_kernel:
        return None
    spread = np.concatenate([np.ravel(finite_statistics(target.view, leaf.key)["std"]) for leaf in target.leaves])
    if given is None:
        # Narrower than the width with the least error, so that the bias is small beside the interval.
        return np.asarray(0.5 * spread * len(target.view.lengths) ** (-1 / (len(spread) + 4)))
    widths = np.ravel(np.array(given, object))
    if len(widths) not in (1, len(spread)) or not all(isinstance(v, Real) and 0 < float(v) < math.inf for v in widths):
        raise wrong_type("bandwidth", f"a number above 0, or one for each of the action's {len(spread)}", given)
    return np.broadcast_to(widths.astype(np.float64), spread.shape)


def _warn_of_few_values(target: Target) -> None:
    """Prices and doses are floats, and so load as continuous. Their logged probabilities would be read as densities."""
    if target.is_discrete:
        return
    actions = target.logged_actions(spread_over(target.view, [], most=_ACTIONS_LOOKED_AT))
    if 1 < (count := len(np.unique(actions, axis=0))) <= min(_FEW_VALUES, len(actions) // _FEW_VALUES):
        warnings.warn(
            f"The action is continuous, but takes only {count} values in {len(actions):,} steps. So it has no density, "
            "and estimates and refusals may mislead. If it is a choice among those values, load it as one: for a "
            'table, with format_options={"categories": "COLUMN"}.',
            DataWarning,
            stacklevel=4,
        )


def _log_propensities(given: Any, models: Models, backups: Backups) -> Array | None:
    if given is None:
        return None
    if not isinstance(given, Player):
        return propensities.logged(given, models.dataset, backups.steps)
    logger = Target(given, models.dataset)
    if logger.needs_kernel:
        raise UsageError("The logging policy gives actions, and no density. Pass a function to a torch distribution.")
    logs = logger.log_chances()
    if not np.isfinite(logs).all():
        raise UsageError(
            f"The logging policy never takes the action of step {np.argmin(logs)}, so it did not make this log. "
            "Leave out propensity to have it estimated."
        )
    return logs


@overload
def ope(policy: list[Any] | tuple[Any, ...] | Mapping[Any, Any], dataset: Dataset, **options: Any) -> Ranking: ...
@overload
def ope(policy: Any, dataset: Dataset, **options: Any) -> OffPolicyResult: ...
@explaining_full_memory()
def ope(
    policy: Any,
    dataset: Dataset,
    *,
    gamma: float = 0.99,
    propensity: Any = None,
    estimators: str | Sequence[str] | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    refits: int = 10,
    bandwidth: float | Sequence[float] | None = None,
    deterministic: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    **settings: Any,
) -> OffPolicyResult | Ranking:
    """Estimate a policy's discounted return from logged episodes, with intervals, or say that the data cannot tell.

    Args:
        policy: A policy, a run, a run's folder, or a function of a NumPy batch of observations. The function gives
            each discrete action's probability, or actions, or for continuous ones a torch distribution. A list or a
            dict of these gives a ranking.
        dataset: The log. It needs rewards, and should have none of the episodes that the policy was trained on.
        gamma: The discount.
        propensity: How likely each logged action was: a field such as `"info.p"`, an array, one number for all, or the
            logging policy itself. For continuous actions it is a density. By default it is estimated.
        estimators: Some of `is`, `wis`, `pdis`, `wpdis`, `dr`, `wdr` and `fqe`. By default, all. The last three fit Q.
        level: The intervals' confidence.
        resamples: How often the episodes are resampled.
        refits: How many models are fitted, each to a random half of the episodes. It is an even number.
        bandwidth: The width of the kernel around a continuous action, in the data's units, for all dimensions or for
            each. By default it shrinks with the size of the log.
        deterministic: How a trained policy acts, as in a call of it. By default, as it is evaluated.
        seed: Of the resamples, the halves and the models.
        device: Where to work. By default on a GPU, if there is one.
        settings: The models': `info_inputs` and `frame_stack`, and for networks `steps`, `hidden_sizes` and others.

    Returns:
        The estimates with their diagnostics, or for several policies a ranking of such results.

    Example:
        >>> import numpy as np, pandas as pd, rlhub
        >>> arms = np.arange(400) % 2
        >>> log = {"observation": 0 * arms, "action": arms, "reward": arms}
        >>> ds = rlhub.load_dataset(pd.DataFrame(log), bandit=True)
        >>> found = rlhub.ope(lambda seen: np.tile([0.2, 0.8], (len(seen), 1)), ds, propensity=0.5)
        >>> found["wpdis"].low < 0.8 < found["wpdis"].high
        True
    """
    is_ranking = isinstance(policy, list | tuple | Mapping)
    given = dict(policy) if isinstance(policy, Mapping) else dict(enumerate(policy if is_ranking else [policy]))
    if not given:
        raise UsageError("There is no policy to evaluate. Pass one or more.")
    deterministic = None if deterministic is None else check_flag("deterministic", deterministic)
    players = {name: Player(own, deterministic) for name, own in given.items()}
    refuse_data_frame(dataset, "ope")
    if len(view_of(dataset, "evaluate").lengths) < 2:
        raise UsageError(
            "Intervals compare episodes, and the dataset has only one. If each row is a decision of its own, load it "
            "with bandit=True."
        )
    check_rewards(dataset, "Off-policy evaluation")
    _check_intervals(level, resamples, refits)
    settings |= {"gamma": gamma, "seed": seed}
    acting = list(players.values())
    if callable(propensity) or isinstance(propensity, Run | os.PathLike):
        acting.append(propensity := Player(propensity, deterministic=False))
    config = fit_config(acting, settings, hidden_sizes=_HIDDEN_SIZES)
    models = Models(dataset, config, settings, default_device(device))
    backups = Backups(models.view, config.gamma)
    with seeded(config.seed):
        targets = {name: Target(player, models.dataset) for name, player in players.items()}
        _warn_of_few_values(next(iter(targets.values())))
        widths = {name: _bandwidth(bandwidth, target) for name, target in targets.items()}
        study = Study(
            models,
            backups,
            _log_propensities(propensity, models, backups),
            estimators=_estimators(estimators),
            level=float(level),
            resamples=int(resamples),
            refits=int(refits),
        )
    if bandwidth is not None and all(width is None for width in widths.values()):
        say_idle("bandwidth", "no policy needs a kernel")
    if deterministic is not None and all(player.policy is None for player in players.values()):
        say_idle("deterministic", "a function acts as it is written")
    results = {}
    for name, target in targets.items():
        is_trained_on = was_trained_on(given[name], players[name], dataset)
        with seeded(config.seed):  # So that a policy's result does not depend on the others.
            results[name] = study.judge(target, widths[name], is_trained_on=is_trained_on)
    return ranked(results) if is_ranking else results[0]
