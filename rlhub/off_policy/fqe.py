"""Fitted Q evaluation (Le, Voloshin, Yue, arXiv:1903.08738): a policy's value from data alone."""

import warnings
from typing import Any

import numpy as np
import torch

from rlhub.core.episode import OBSERVATION
from rlhub.core.trees import Array
from rlhub.core.wording import listed
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.errors import UsageError, wrong_type
from rlhub.off_policy.fitting import Models, fit_config
from rlhub.off_policy.q_fit import Backups, QFit
from rlhub.off_policy.q_network import fit_network
from rlhub.off_policy.q_table import fit_table
from rlhub.off_policy.targets import Player, Target
from rlhub.training.distributed import default_device
from rlhub.training.io_spec import double_keys, spec_of
from rlhub.training.memory import explaining_full_memory
from rlhub.training.preprocess import check_rewards

_GUESSES_WORTH_A_WARNING = 0.05


def fit_q(target: Target, models: Models, backups: Backups, halves: Array) -> QFit:
    """The policy's value, and a refit for each of the `halves`."""
    if obstacle := backups.obstacle:
        nothing = np.zeros(backups.view.size)
        return QFit(refitted=np.full(len(halves), np.nan), q=nothing, v=nothing, trouble=obstacle)
    if models.states is None:
        return fit_network(target, models, backups, halves)
    return fit_table(target, models.states, backups, halves, models.double_device)


def _check_labels(player: Player, dataset: Dataset) -> None:
    known = (view_behind(dataset).about["action_space"] or {}).get("labels")
    labels = player.spec.action_space.get("labels", ()) if player.spec and known else ()
    if unseen := [label for label in labels if label not in (known or ())]:
        raise UsageError(
            f"The policy can choose {listed(unseen)}, which the dataset never does, so nothing says its worth. "
            "Evaluate it on data that has all of its actions."
        )


@explaining_full_memory()
def fqe(policy: Any, dataset: Dataset, *, device: str | torch.device | None = None, **settings: Any) -> float:
    """Estimate a policy's value from data alone, by fitted Q evaluation. It is no benchmark score.

    It trains until the value settles, and warns if it did not. Where observations are few and actions discrete, the
    fit is an exact table. `ope` gives the value with an interval, and says whether the data supports it.

    Args:
        policy: A policy, a run, a run's folder, or any function from a NumPy batch of observations to actions, or to
            their probabilities.
        dataset: The steps to fit on. It needs rewards.
        device: Where to fit. By default on a GPU, if there is one.
        settings: `gamma` and `seed`, and for a network `steps`, `hidden_sizes`, `learning_rate` and others.

    Returns:
        The mean discounted value of the episodes' first states, in raw reward units.

    Example:
        >>> import numpy as np, pandas as pd, rlhub
        >>> arms = np.arange(400) % 2
        >>> log = {"observation": 0 * arms, "action": arms, "reward": 3 * arms}
        >>> ds = rlhub.load_dataset(pd.DataFrame(log), bandit=True)
        >>> rlhub.fqe(np.ones_like, ds)
        3.0
    """
    player, place = Player(policy), default_device(device)
    if not isinstance(dataset, Dataset):
        raise wrong_type("dataset", "a dataset, as load_dataset returns it", dataset)
    config = fit_config([player], settings)
    check_rewards(dataset, "Fitted Q evaluation")
    _check_labels(player, dataset)
    models = Models(dataset, config, settings, place)
    single = set(models.view.keys_under(OBSERVATION)) - double_keys(spec_of(models.dataset, config))
    target = Target(player, models.dataset, () if player.policy else single)
    fit = fit_q(target, models, Backups(models.view, config.gamma), np.empty((0, dataset.num_episodes), bool))
    if fit.trouble:
        warnings.warn(f"Fitted Q evaluation did not converge: {fit.trouble}.", stacklevel=3)
    elif (fit.guesses or 0) > _GUESSES_WORTH_A_WARNING:
        warnings.warn(
            f"The value is partly a guess: {fit.guesses:.2g} times an episode, the policy takes an action that the "
            "data never took in that state. rlhub.ope says what the data can tell.",
            stacklevel=3,
        )
    return fit.value
