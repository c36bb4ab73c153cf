"""A trained policy: observations in, actions in the data's units out. It needs no dataset."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.spaces import Space, leaf_spaces
from rlhub.core.trees import Key, dotted, nest
from rlhub.errors import UsageError, check_count
from rlhub.training import policy_inputs
from rlhub.training.acting import Agent, Percept
from rlhub.training.algorithm import Algorithm
from rlhub.training.exporting import exported
from rlhub.training.info_values import example_info, read_info
from rlhub.training.networks.scalers import Scalers
from rlhub.training.policy_inputs import Observations
from rlhub.training.precision import set_convolution_precision
from rlhub.training.preprocess import RewardScaling
from rlhub.training.table_columns import collected


class Policy(nn.Module):
    """A trained policy, from `train` or `load_policy`. Call it with a batch of observations for one action each.

    It remembers each row's earlier frames, and whatever else its algorithm keeps, until `reset`. NumPy in gives NumPy
    out. Tensors in give tensors out, by default with no randomness unless the policy is a flow.

    Example:
        >>> import numpy as np, rlhub
        >>> policy = rlhub.train("pendulum-mixed", "iql", steps=5, eval_episodes=0).policy
        >>> observations = np.zeros((4, 3))
        >>> actions = policy(observations)
        >>> actions.shape, policy.q(observations, actions).shape
        ((4, 1), (4,))
    """

    def __init__(self, algorithm: Algorithm, scaling: RewardScaling, action_scale: float) -> None:
        super().__init__()
        set_convolution_precision(algorithm, torch.float32)
        # As submodules, so that to() moves them.
        self._algorithm, self._spec = algorithm, algorithm.spec
        self._scalers = Scalers(self._spec, algorithm.config.pixel_scale).to(next(algorithm.parameters()).device)
        self._agent = Agent([algorithm], self._scalers, scaling)
        self.frame_stack = self._spec.frame_stack
        self.action_scale = action_scale
        """The environment takes this many times the policy's action. `evaluate` applies it."""

    @property
    def observation_names(self) -> list[str] | None:
        """The columns that make up an observation, in order, if the data has names for them."""
        return self._spec.observation_space.get("names")

    @property
    def action_names(self) -> list[str] | None:
        """The columns that make up an action, likewise."""
        return self._spec.action_space.get("names")

    @property
    def action_labels(self) -> list[str] | None:
        """The word for each discrete action, if the data had words."""
        return self._spec.action_space.get("labels")

    @property
    def categories(self) -> dict[str, dict[str, int]]:
        """For each observation that is text, the categories that it learnt, and the code of each in an export."""
        return {
            dotted(leaf.key[1:] or tuple(self.observation_names or leaf.key)): dict(leaf.vocabulary.codes)
            for leaf in self._spec.observations
            if leaf.labels
        }

    @property
    def info_words(self) -> dict[str, list[str]]:
        """For each of its `info_inputs` that is text or a category, the words or the values that its data had."""
        return {leaf.name: list(leaf.words) for leaf in self._spec.infos if leaf.kind == "text"}

    @property
    def fps(self) -> float | None:
        """How many steps a second the data had, and so how often to call the policy. None if the data did not say."""
        return self._spec.fps

    def reset(self, *, seed: int | None = None, rows: Any = None) -> None:
        """Forget earlier steps: call it when episodes begin.

        Args:
            seed: Restarts the random numbers of a policy that samples.
            rows: The rows whose episodes begin, as a mask or as numbers. By default, all.
        """
        if rows is None:
            self._agent.reset(seed=seed)
        elif seed is None:
            self._agent.restart(rows)
        else:
            raise UsageError("seed restarts all rows. Leave out either it or rows.")

    def forward(
        self,
        observations: Any,
        *,
        info: Any = None,
        goal: Any = None,
        reward: Any = None,
        deterministic: bool | None = None,
        labels: bool = False,
    ) -> Any:
        """Choose one action for each row.

        Args:
            observations: Of shape (rows, ...), nested as the data's are, or one observation without that axis. Where
                the data has names, a DataFrame or a dict is read by them, and its other columns are ignored.
            info: The fields that it learnt with as `info_inputs`, such as `{"task": "pick the cube"}`, each with one
                value for all rows or one for each. Other fields are ignored.
            goal: An observation to reach, for each row or for all, if the algorithm learnt from goals.
            reward: What each row's last action earned, if the algorithm reads it.
            deterministic: True gives the most likely action, and False a sample. By default the policy acts as it is
                evaluated, which is deterministically unless `sample_actions` or `epsilon` was set, or it is a flow.
                A flow has no most likely action; with True it starts from a noise of 0, which is another policy.
            labels: Give discrete actions as their words.

        Returns:
            Actions of shape (rows, ...), in the data's units and nesting.
        """
        given, percept = self._read(observations, info, goal, reward)
        words = self._labelled_actions() if labels else {}
        if given.is_tensor and deterministic is None and not self._algorithm.always_samples:
            deterministic = True
        with torch.set_grad_enabled(given.is_tensor and torch.is_grad_enabled()):
            actions = self._agent.act(percept, deterministic)
        leaves = {leaf.key: _in_the_form_of(given, own) for leaf, own in zip(self._spec.actions, actions, strict=True)}
        leaves |= {key: _as_words(leaves[key], space) for key, space in words.items()}
        tree = nest(leaves)[ACTION[0]]
        return tuple(tree[str(n)] for n in range(len(tree))) if self._spec.action_space["type"] == "Tuple" else tree

    def probabilities(
        self,
        observations: Any,
        *,
        info: Any = None,
        goal: Any = None,
        reward: Any = None,
        deterministic: bool | None = False,
        labels: bool = False,
    ) -> Any:
        """Say how likely each discrete action is to be sampled. The arguments are those of a call.

        Returns:
            Probabilities of shape (rows, choices), or (rows, dimensions, choices) for a multi-discrete action.
            With `labels`, a dict from each action's word to its probabilities.
        """
        if not self._spec.is_discrete:
            raise UsageError("Continuous actions have no probabilities. Sample some with deterministic=False.")
        given, percept = self._read(observations, info, goal, reward)
        return _by_word(self._words(labels), _in_the_form_of(given, self._agent.probabilities(percept, deterministic)))

    def q(
        self, observations: Any, actions: Any = None, *, info: Any = None, goal: Any = None, labels: bool = False
    ) -> Any:
        """Give the learnt value of each row's action, in the scaled rewards of training.

        Returns:
            Values of shape (rows,). Without `actions`, those of every discrete action, of shape (rows, choices), or
            with `labels` a dict from each action's word to its values.
        """
        if labels and actions is not None:
            raise UsageError("labels=True gives the value of every action. Leave out either it or the actions.")
        (given, percept), device = self._read(observations, info, goal, None), self._agent.device
        if actions is not None:
            leaves = policy_inputs.read_actions(actions, given.rows, self._spec, device)
            values = self._agent.q(percept, self._scalers.action.from_data(leaves))
        elif self._spec.is_discrete and not self._spec.is_multi_discrete:
            each = (torch.full((given.rows,), action, device=device) for action in range(self._spec.action_size))
            values = torch.stack([self._agent.q(percept, action) for action in each], -1)
        else:
            raise UsageError("These actions are too many to list. Pass one for each observation.")
        return _by_word(self._words(labels), _in_the_form_of(given, values))

    def _labelled_actions(self) -> dict[Key, Space]:
        found = {key: own for key, own in leaf_spaces(self._spec.action_space, ACTION).items() if own.get("labels")}
        if not found:
            raise UsageError("The data's actions had no words. Leave out labels=True.")
        return found

    def _words(self, labels: bool) -> list[str] | None:
        return self._labelled_actions()[ACTION]["labels"] if labels else None

    def _read(self, observations: Any, info: Any, goal: Any, reward: Any) -> tuple[Observations, Percept]:
        spec, device = self._spec, self._agent.device
        is_built_in = str(self._algorithm.act.__module__).startswith("rlhub.")  # A user's own may read one anyway.
        if goal is not None and not self._agent.has_goals and is_built_in:
            raise UsageError("This policy learnt without goals, and would ignore one. Leave out goal=.")
        given = policy_inputs.read_observations(observations := collected(observations), spec, device)
        fields = read_info(info, observations, given.rows, spec, device, is_stacked=given.is_stacked)
        return given, Percept(
            observation=[*given.leaves, *fields],
            is_stacked=given.is_stacked,
            goal=None if goal is None else policy_inputs.read_goals(goal, given.rows, spec, device),
            reward=None if reward is None else policy_inputs.read_rewards(reward, given.rows, device),
        )

    def export(self) -> torch.export.ExportedProgram:
        """Give the policy as a program for any batch size, which `torch.export.save` writes and runs without rlhub.

        It takes observations with their frame stack, and `goal=` if the algorithm learnt from goals. A policy that
        remembers, as one with action chunks does, also takes a state, and `reward=` if it reads that; it then gives
        the actions and the next state. Random numbers come from torch's generator. With `info_inputs` it takes
        `info=`, as `encode_info` gives it. Categories are codes, as `encode_observations` gives them, and the program
        has the table of `categories` in `graph_module.meta["custom"]`.
        """

        def wrap(algorithm: Algorithm) -> tuple[Policy, Agent]:
            policy = Policy(algorithm, self._agent.scaling, self.action_scale)
            return policy, agent_of(policy)

        program = exported(self._algorithm, wrap)
        if self.categories:
            program.graph_module.meta["custom"] = {"categories": self.categories}
        return program

    def encode_observations(self, observations: Any) -> Any:
        """Give a call's observations, such as a DataFrame, as the batch of tensors that an exported program takes."""
        given = policy_inputs.read_observations(observations, self._spec, self._agent.device)
        pairs = zip(self._spec.observations, given.leaves, strict=True)
        return nest({leaf.key: values.to(policy_inputs.exported_dtype(leaf)) for leaf, values in pairs})[OBSERVATION[0]]

    def encode_info(self, info: Any, *, rows: int = 1) -> dict[str, Tensor]:
        """Give a call's `info` as the tensors that an exported program takes for this many observations."""
        spec, device = self._spec, self._agent.device
        fields = read_info(info, None, check_count("rows", rows), spec, device, is_stacked=True)
        examples = example_info(spec, device).items()
        return {name: values.to(like).contiguous() for (name, like), values in zip(examples, fields, strict=True)}

    def initial_state(self, rows: int) -> dict[str, Tensor]:
        """Give the state with which an exported program begins episodes. It is empty if the program takes none."""
        return self._agent.initial_state(check_count("rows", rows))


def _in_the_form_of(given: Observations, values: Tensor) -> Any:
    converted = values if given.is_tensor else values.numpy(force=True)
    return converted[0] if given.is_single else converted


def _as_words(actions: Any, space: Space) -> Any:
    places = actions.numpy(force=True) if isinstance(actions, Tensor) else actions
    return np.array(space["labels"], object)[places - space["start"]]


def _by_word(words: list[str] | None, values: Any) -> Any:
    return values if words is None else {word: values[..., place][()] for place, word in enumerate(words)}


def agent_of(policy: Policy) -> Agent:
    """What acts behind a policy, for the rest of rlhub."""
    return policy._agent  # noqa: SLF001 - the one way in
