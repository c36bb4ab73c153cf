"""A trained policy: observations in, actions in the data's units out. It needs no dataset."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhub.dataset.tensors import checked_device
from rlhub.episode import ACTION, OBSERVATION
from rlhub.errors import FormatError, StoreError, UsageError
from rlhub.training.algorithms import algorithm_class
from rlhub.training.config import Config, build
from rlhub.training.io_spec import Task
from rlhub.training.networks.action_scaler import ActionUnits
from rlhub.training.networks.actors import Actor
from rlhub.training.runs import RunFolder
from rlhub.trees import Array, Key, as_leaf, dotted, flatten, nest


def _tensors_by_key(tree: Any, prefix: Key) -> dict[Key, Any]:
    """Like `flatten`, but plain enough for `torch.export` to trace."""
    if not isinstance(tree, Mapping | tuple):
        return {prefix: tree}
    members = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {key: leaf for name, sub in members for key, leaf in _tensors_by_key(sub, (*prefix, str(name))).items()}


class Policy(nn.Module):
    """Call it with a batch of observations, nested as the data's are.

    NumPy in gives NumPy out. With a frame stack it then remembers each row's earlier frames until `reset`.
    Tensors in give tensors out, with no memory and no randomness; that form is what `torch.export` takes.
    """

    def __init__(self, actor: Actor, task: Task, config: Config, action_scale: float) -> None:
        super().__init__()
        self._actor, self._task, self._units = actor, task, ActionUnits(task).to(actor.network.weights[0].device)
        self.frame_stack = config.frame_stack
        self.action_scale = action_scale
        """The environment takes this many times the policy's action. `evaluate` applies it."""
        self._samples, self._epsilon = getattr(config, "sample_actions", False), getattr(config, "epsilon", 0.0)
        self.reset(seed=0)

    @property
    def observation_names(self) -> list[str] | None:
        """The columns that make up an observation, in order, if the data came from a table."""
        return self._task.observation_space.get("names")

    @property
    def action_names(self) -> list[str] | None:
        return self._task.action_space.get("names")

    @property
    def action_labels(self) -> list[str] | None:
        """The word for each discrete action, if the data had words."""
        return self._task.action_space.get("labels")

    def reset(self, *, seed: int | None = None) -> None:
        """Forget earlier frames: call it when episodes begin. `seed` restarts a policy that samples."""
        self._history: list[Array] | None = None
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def forward(self, observations: Any) -> Any:
        given = _tensors_by_key(observations, OBSERVATION)
        if all(isinstance(given.get(field.key), Tensor) for field in self._task.observations):
            outputs = self._actor([given[field.key] for field in self._task.observations])
            return self._nested(self._units.to_data(outputs.argmax(-1) if self._task.is_discrete else outputs))
        leaves, is_single = self._batch(observations)
        if self._task.is_discrete:
            cumulative = self._probabilities(leaves).cumsum(-1)
            drawn = (cumulative <= self._rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(-1)
            outputs = torch.from_numpy(drawn)
        else:
            outputs = self._outputs(leaves)
        actions = [action.cpu().numpy() for action in self._units.to_data(outputs)]
        return self._nested([action[0] for action in actions] if is_single else actions)

    def _nested(self, leaves: list[Any]) -> Any:
        tree = nest({field.key: leaf for field, leaf in zip(self._task.actions, leaves, strict=True)})[ACTION[0]]
        return tuple(tree[str(n)] for n in range(len(tree))) if self._task.action_space["type"] == "Tuple" else tree

    @torch.no_grad()
    def _outputs(self, leaves: list[Array]) -> Tensor:
        tensors = [
            torch.from_numpy(leaf.astype(np.float32 if leaf.dtype.kind == "f" else leaf.dtype)) for leaf in leaves
        ]
        return self._actor([tensor.to(self._units.center.device) for tensor in tensors])  # type: ignore[no-any-return]

    def _probabilities(self, leaves: list[Array]) -> Array:
        scores = self._outputs(leaves).cpu().double()
        chosen = scores.softmax(-1) if self._samples else nn.functional.one_hot(scores.argmax(-1), scores.shape[-1])
        probabilities: Array = (1 - self._epsilon) * chosen.numpy() + self._epsilon / scores.shape[-1]
        return probabilities

    def _batch(self, observations: Any) -> tuple[list[Array], bool]:
        """The fields that the networks read, with batch and stack axes, and whether it was one observation."""
        given, fields = flatten(observations, OBSERVATION), self._task.observations
        if (names := self.observation_names) and all((*OBSERVATION, name) in given for name in names):
            given = {OBSERVATION: np.stack([given[*OBSERVATION, name] for name in names], -1)}
        leaves, leading = [], set()
        for field in fields:
            if field.key not in given:
                raise UsageError(
                    f"The policy needs {dotted(field.key)}, and was given {', '.join(map(dotted, given))}."
                )
            try:
                leaves.append(as_leaf(given[field.key], field.key))
            except FormatError as error:
                raise UsageError(f"The policy cannot read its input: {error}.") from error
            shape = leaves[-1].shape
            axes = shape[: max(0, len(shape) - len(field.shape))]
            leading.add(axes)
            is_stack = self.frame_stack > 1 and axes[1:] == (self.frame_stack,)
            if axes + field.shape != shape or (len(axes) > 1 and not is_stack) or len(leading) > 1:
                raise UsageError(
                    f"The policy needs {dotted(field.key)} as a batch of shape {field.shape} each, not {shape}."
                )
        is_single = not axes
        leaves = [leaf[None] for leaf in leaves] if is_single else leaves
        return self._stacked(leaves) if self.frame_stack > 1 and len(axes) < 2 else leaves, is_single

    def _stacked(self, leaves: list[Array]) -> list[Array]:
        if self._history is None:
            self._history = [np.repeat(leaf[:, None], self.frame_stack, axis=1) for leaf in leaves]
        if len(self._history[0]) != len(leaves[0]):
            raise UsageError("The batch changed its size while the policy remembers frames. Call reset() first.")
        pairs = zip(self._history, leaves, strict=True)
        self._history = [np.concatenate([earlier[:, 1:], leaf[:, None]], axis=1) for earlier, leaf in pairs]
        return self._history

    def export(self) -> torch.export.ExportedProgram:
        """The policy as a program for any batch size, which `torch.export.save` writes and runs without rlhub."""
        stack, device = (self.frame_stack,) * (self.frame_stack > 1), self._units.center.device
        examples, axes, batch = {}, {}, torch.export.Dim("batch", max=2**16 - 1)
        for field in self._task.observations:
            dtype = torch.float32 if field.dtype.startswith("float") else getattr(torch, field.dtype)
            examples[field.key] = torch.zeros((2, *stack, *field.shape), dtype=dtype, device=device) + field.start
            axes[field.key] = {0: batch}
        example, dynamic = (nest(leaves)[OBSERVATION[0]] for leaves in (examples, axes))
        return torch.export.export(self, (example,), dynamic_shapes=(dynamic,))


def load_policy(path: str | os.PathLike[str], *, device: str | torch.device | None = None) -> Policy:
    """The policy at a run's latest checkpoint."""
    folder = RunFolder(path)
    described = folder.description()
    weights, _ = folder.checkpoint("algorithm.actor.")
    try:
        task = Task.from_json(described["task"])
        kind = algorithm_class(described["algorithm"], is_discrete=task.is_discrete)
        config = build(kind.Config, described["settings"])
        with torch.random.fork_rng(devices=[]):
            actor = kind(task, config).actor
        actor.load_state_dict(weights)
    except (LookupError, TypeError, RuntimeError) as error:
        raise StoreError(f"The checkpoint in {folder.path} does not fit its run.json ({error!r:.200}).") from error
    actor = actor.requires_grad_(False).to(checked_device(device))
    return Policy(actor, task, config, described["settings"]["action_scale"])
