"""A run's policy and networks, from its folder or from memory."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhub.dataset.dataset import Dataset
from rlhub.dataset.old_entries import entry_of
from rlhub.dataset.tensors import checked_device
from rlhub.errors import StoreError, UsageError
from rlhub.training.algorithm import Algorithm
from rlhub.training.config import CUSTOM, EncoderFactory, build
from rlhub.training.io_spec import spec_from_json
from rlhub.training.learner import seeded
from rlhub.training.policy import Policy, agent_of
from rlhub.training.preprocess import RewardScaling
from rlhub.training.registry import AlgorithmLike, Entry, find_algorithm, imported, known_as
from rlhub.training.runs import RunFolder


@dataclass(frozen=True)
class SavedRun:
    """What `run.json` says, and the weights that the run acts with."""

    label: str
    description: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    algorithm: Algorithm | None = None
    datasets: list[Dataset] | None = None
    """These two are known only of a run that is in memory."""

    @staticmethod
    def read(path: str | os.PathLike[str], checkpoint: str | None = None) -> "SavedRun":
        folder = RunFolder(path)
        return SavedRun(str(folder.path), folder.description(), folder.acting_weights(checkpoint))


def algorithm_of(description: Mapping[str, Any], algo: AlgorithmLike | None, label: str) -> Entry:
    """The algorithm that a run trained. A run's own files can only name one, and never say where its code is."""
    name = str(description["algorithm"])
    entry = known_as(name) if algo is None else find_algorithm(algo)
    if entry is None:
        raise UsageError(
            f"The run {label} trained {name}, which is not one of rlhub's. Pass its class, as in "
            'algo="FILE.py:CLASS", or register it.'
        )
    if entry.name != name:
        raise UsageError(f"The run {label} trained {name}, not {entry.name}. Pass that algorithm.")
    return entry


def with_encoder(settings: Mapping[str, Any], given: Any, label: str) -> dict[str, Any]:
    """A run's saved settings, with the user's function in the place of the word that stands for it."""
    if settings["encoder"] != CUSTOM:
        return dict(settings)
    function = imported(given) if isinstance(given, str) and ":" in given else given
    if not callable(function):
        raise UsageError(
            f'The run {label} has an encoder of your own. Pass the same function, as in encoder="FILE.py:NAME".'
        )
    return {**settings, "encoder": function}


def reward_scaling_of(description: Mapping[str, Any]) -> RewardScaling | None:
    """None for the runs of earlier releases, which did not keep it."""
    saved = description.get("reward_scaling")
    return RewardScaling(**saved) if saved else None


def note_data(policy: Policy, description: Mapping[str, Any]) -> None:
    """Let a policy know what it was trained on, so that an evaluation on the same data can say so."""
    sources = [description["dataset"], *description.get("sources", ())]
    agent_of(policy).data_digests = frozenset(source["digest"] for source in sources)
    agent_of(policy).held_out_digest = description.get("held_out")


def policy_of(run: SavedRun, algo: AlgorithmLike | None, encoder: Any, device: torch.device | None) -> Policy:
    try:
        described = run.description
        entry, settings = (
            algorithm_of(described, algo, run.label),
            with_encoder(described["settings"], encoder, run.label),
        )
        kind = entry.for_actions(is_discrete=described["task"]["actions"][0]["kind"] == "category")
        config = build(kind.Config, settings)
        environment = described["task"]["environment"] or entry_of(described["dataset"]["name"])
        with seeded(settings["seed"]):
            algorithm = kind(spec_from_json({**described["task"], "environment": environment}, config), config)
        algorithm.load_state_dict(run.weights)
    except (LookupError, TypeError, RuntimeError) as error:
        raise StoreError(
            f"The checkpoint in {run.label} does not fit its run.json, or the networks have changed since it was "
            f"trained ({error!r:.200})."
        ) from error
    algorithm.requires_grad_(False).eval().to(device)
    policy = Policy(algorithm, reward_scaling_of(described) or RewardScaling(), settings["action_scale"])
    note_data(policy, described)
    return policy


def load_policy(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    algo: AlgorithmLike | None = None,
    encoder: EncoderFactory | str | None = None,
    checkpoint: str | None = None,
) -> Policy:
    """Load the policy of a run. It needs no dataset, and runs no code that the folder names.

    Args:
        path: The run's folder.
        device: Where the policy runs. By default, on the CPU.
        algo: The class, or `FILE.py:CLASS`, if the run trained one of your own that is not registered.
        encoder: The function, if the run had one of your own.
        checkpoint: `last` or `best`. By default the best of a cloning run with `validation`, and else the last.

    Returns:
        The policy, with an empty memory.

    Example:
        >>> import rlhub
        >>> run = rlhub.train("pendulum-mixed", "bc", steps=5, eval_episodes=0, out="runs/cloned")
        >>> rlhub.load_policy("runs/cloned")([1.0, 0.0, 0.0]).shape
        (1,)
    """
    return policy_of(SavedRun.read(path, checkpoint), algo, encoder, checked_device(device))
