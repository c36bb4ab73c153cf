"""The policy under evaluation, at the steps of the log."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlhub.core import spaces
from rlhub.core.episode import ACTION, INFO_INPUTS, OBSERVATION
from rlhub.core.trees import Array, Key, Leaves, nest
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.gather import Steps, row_bytes, scan
from rlhub.dataset.tensors import floats_as_single
from rlhub.dataset.view import View
from rlhub.errors import UsageError
from rlhub.off_policy import answers
from rlhub.replay.batch_spec import Gather
from rlhub.training.algorithm import Algorithm
from rlhub.training.evaluation.evaluate import as_policy
from rlhub.training.io_spec import ObsActionSpec, actions_of, named_like, warn_of_new_words
from rlhub.training.policy import Policy, agent_of
from rlhub.training.tensor_spec import category_of, infos_of

_BYTES_AT_ONCE = 16 << 20
ACTIVATION_BYTES = 4096
"""About what a network needs for each row, besides the row itself."""


def runs_of(view: View, frames: int, extra_bytes: int) -> Iterator[Steps]:
    """All steps in order, in runs that take bounded memory as floats."""
    size = 4 * frames * row_bytes(view, view.keys_under(OBSERVATION) + view.keys_under(INFO_INPUTS)) + extra_bytes
    return scan(view, [], max(1, _BYTES_AT_ONCE // size))


def observed(steps: Steps, keys: Collection[Key], frames: int, prefix: Key = ()) -> Leaves:
    """These fields with their frame stack, at the steps or with the prefix `next` after them."""
    if frames == 1 and not prefix:
        return {key: steps.column(key) for key in keys}
    gather = Gather(steps.view, None, [prefix + key for key in keys], n_step=1, gamma=1, frame_stack=frames)
    read = gather.read(steps)
    return {key: read[prefix + key] for key in keys}


class Player:
    """A trained policy or a function, checked to be one that a log can judge."""

    def __init__(self, given: Any, deterministic: bool | None = None) -> None:
        if getattr(given, "__func__", None) is Policy.probabilities:  # As a plain function it would lose its names.
            given, deterministic = given.__self__, False
        self.function: Callable[..., Any] = as_policy(given)
        self.policy = self.function if isinstance(self.function, Policy) else None
        self.spec, self.deterministic = None if self.policy is None else agent_of(self.policy).spec, deterministic
        if self.policy is None:
            return
        agent = agent_of(self.policy)
        if agent.initial_state(1):
            raise UsageError("Off-policy evaluation needs a policy without a memory. Evaluate this one in a simulator.")
        if agent.has_goals:
            raise UsageError(
                "The policy needs a goal, and the log does not say which. Pass a function that gives it one, as in "
                "lambda seen: policy(seen, goal=goal), with rewards for that goal."
            )
        # A copy leaves the caller's frame history and random numbers alone.
        self.function = Policy(agent.algorithm, agent.scaling, self.policy.action_scale)
        kind = type(agent.algorithm)
        acts_by_chances = kind.probabilities is not Algorithm.probabilities or kind.act is Algorithm.act
        if agent.spec.is_discrete and (acts_by_chances or kind.act.__module__.startswith("rlhub.")):
            self.function = self.function.probabilities


def _in_the_terms_of(spec: ObsActionSpec, dataset: Dataset) -> Dataset:
    """The dataset with a policy's order of dimensions and numbers for actions, and with room for all of its actions."""
    view = view_behind(named_like(spec, dataset, "the dataset", "the policy"))
    theirs, ours = spec.action_space, view.about["action_space"]
    assert ours is not None
    if theirs["type"] == ours["type"] == "Discrete":
        start, end = min(theirs["start"], ours["start"]), max(own["start"] + own["n"] for own in (theirs, ours))
        return Dataset(view.with_spaces({ACTION: ours | spaces.discrete(end - start, start=start)}, {}))
    leaves = actions_of(Dataset(view))
    forms = [
        [(leaf.key, leaf.kind, leaf.size, leaf.start, leaf.count) for leaf in own] for own in (spec.actions, leaves)
    ]
    if forms[0] != forms[1]:
        raise UsageError(
            f"The policy does not fit the data: its actions are {spaces.summary(theirs)}, and the data's are "
            f"{spaces.summary(ours)}. Load the data as the policy's was loaded."
        )
    return Dataset(view)


def _columns_of(view: View) -> list[Key]:
    """The observation's fields that are each one column of numbers of a table."""
    fields = view.about["observation_space"].get("subspaces")
    named = fields.items() if isinstance(fields, dict) else ()
    return [(*OBSERVATION, name) for name, space in named if space.get("names") == [name] and space["shape"] == [1]]


class Target:
    """A player, and the log in its terms. `single` names the fields that a function gets as float32.

    Without it, a function gets a table's numbers as it gets its words: one for each row, and not a row of one.
    """

    def __init__(self, player: Player, dataset: Dataset, single: Collection[Key] | None = None) -> None:
        actions_of(dataset)  # It refuses data without actions.
        self.player, self._single, spec = player, single or (), player.spec
        self.dataset = dataset if spec is None else _in_the_terms_of(spec, dataset)
        self.view, self.leaves = view_behind(self.dataset), actions_of(self.dataset)
        self.space: spaces.Space = self.view.about["action_space"] or {}
        self.is_discrete = self.leaves[0].kind == "category"
        self._columns = _columns_of(self.view) if single is None and player.policy is None else []
        self._frames, self._infos = (1, ()) if spec is None else (spec.frame_stack, spec.infos)
        if player.policy is not None and spec is not None:
            warn_of_new_words(spec, infos_of(self.dataset, agent_of(player.policy).algorithm.config), "the dataset")

    def runs(self) -> Iterator[Steps]:
        extra = 8 * sum(leaf.size for leaf in self.leaves) + (64 if self.player.policy is None else ACTIVATION_BYTES)
        return runs_of(self.view, self._frames, extra)

    def _answer(self, steps: Steps, prefix: Key = ()) -> Any:
        keys = [*self.view.keys_under(OBSERVATION), *(leaf.key for leaf in self._infos)]
        leaves = observed(steps, keys, self._frames, prefix)
        leaves |= {key: leaves[key].reshape(-1) for key in self._columns}
        tree = nest({key: floats_as_single(v) if key in self._single else v for key, v in leaves.items()})
        options: dict[str, Any] = {} if self.player.policy is None else {"deterministic": self.player.deterministic}
        if self._infos:
            options["info"] = {leaf.name: torch.from_numpy(leaves[leaf.key]) for leaf in self._infos}
        with torch.no_grad():
            return self.player.function(tree[OBSERVATION[0]], **options)

    def chances(self, steps: Steps, prefix: Key = ()) -> Array:
        """The probabilities of discrete actions, of shape (rows, dimensions, choices)."""
        spec, answer, rows = self.player.spec, self._answer(steps, prefix), len(steps.step)
        if spec is None or spec.is_multi_discrete:
            return answers.chances_in(answer, rows, self.leaves[0], self.space.get("labels", ()))
        own = category_of(ACTION, spec.action_space)
        before = spec.action_space["start"] - self.space["start"]
        padding = (before, self.leaves[0].size - own.size - before)
        return np.pad(answers.chances_in(answer, rows, own, ()), ((0, 0), (0, 0), padding))

    def actions(self, steps: Steps, prefix: Key = ()) -> Array:
        """A continuous action for each row, as one vector in the data's units."""
        return answers.actions_in(self._answer(steps, prefix), len(steps.step), self.leaves, self.space)

    def logged_actions(self, steps: Steps) -> Array:
        """The log's actions, of shape (rows, dimensions). Discrete ones count from 0."""
        parts = [steps.column(leaf.key).reshape(len(steps.step), -1) for leaf in self.leaves]
        if self.is_discrete:
            return np.asarray(parts[0].astype(np.int64, copy=False) - np.array(self.leaves[0].start))
        return np.concatenate(parts, 1, dtype=np.float64)

    @cached_property
    def needs_kernel(self) -> bool:
        """Whether it answers with continuous actions, which have no density."""
        return not self.is_discrete and not isinstance(self._answer(Steps.at(self.view, np.arange(2))), Distribution)

    def log_chances(self, bandwidth: Array | None = None) -> Array:
        """The logarithm of the probability, or the density, of each logged action."""
        with np.errstate(divide="ignore"):
            return np.concatenate([self._log_chances(steps, bandwidth) for steps in self.runs()])

    def _log_chances(self, steps: Steps, bandwidth: Array | None) -> Array:
        logged = self.logged_actions(steps)
        if self.is_discrete:
            chances = self.chances(steps)
            taken = chances.take(logged + chances.shape[-1] * np.arange(logged.size).reshape(logged.shape))
            return np.asarray(np.log(taken, dtype=np.float64).sum(1))
        if bandwidth is None:
            return answers.log_density(self._answer(steps), logged, self.leaves)
        return self._log_kernel(logged, self.actions(steps), bandwidth)

    def _log_kernel(self, logged: Array, chosen: Array, bandwidth: Array) -> Array:
        """A Gaussian around the policy's action, cut at the actions' bounds. A constant dimension must be equal."""
        center, reach = (np.concatenate([getattr(leaf, name) for leaf in self.leaves]) for name in ("center", "scale"))
        varies = (bandwidth > 0) & (reach > 0)
        agrees = np.isclose(logged, chosen)[:, ~varies].all(1)
        logged, chosen, center, reach, width = (v[..., varies] for v in (logged, chosen, center, reach, bandwidth))
        # An action beyond the bounds loses weight. It must not get the bound's, as if the log had tried it.
        inside = torch.from_numpy((chosen - center).clip(-reach, reach) / width)
        room = torch.from_numpy(reach / width)
        mass = (torch.special.ndtr(room - inside) - torch.special.ndtr(-room - inside)).numpy()
        logs = -0.5 * np.square((logged - chosen) / width) - np.log(math.sqrt(math.tau) * width * mass)
        return np.where(agrees, logs.sum(1), -np.inf)
