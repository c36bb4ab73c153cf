"""What the trainer needs from an algorithm."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from rlhub.training.io_spec import Task
from rlhub.training.networks.actors import Actor
from rlhub.training.networks.encoders import Observation
from rlhub.training.networks.mlp import Network

M = TypeVar("M", bound=nn.Module)

Terms = dict[str, Tensor]


class Batch(NamedTuple):
    """Continuous actions are (B, size) in [-1, 1]. Everything else but observations is (B,)."""

    observation: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    """What the next value counts for: gamma to the number of steps, or 0 at a termination."""
    next_observation: Observation
    next_action: Tensor


@dataclass(frozen=True)
class Group:
    """Parameters that Adam moves at one rate."""

    parameters: Iterable[Tensor]
    rate: float
    decays: bool = False
    """Whether the rate follows a cosine to 0 over the run."""
    is_delayed: bool = False
    """Whether it moves only in full updates."""


@dataclass(frozen=True)
class Noise:
    """Random numbers that one update takes. The trainer draws them, so that losses are pure functions."""

    shape: tuple[int, ...]
    """With the batch on the last axis but one."""
    is_uniform: bool = False
    """In [0, 1), and not standard normal."""


class Algorithm(nn.Module, ABC):
    """Networks and their losses. All losses use the parameters from before the update.

    The terms named `*_loss` are added up and take one gradient step together, so each stops the gradient into
    the others' parameters. The other terms are only logged.
    """

    Config: ClassVar[type[Any]]
    needs_next_action: ClassVar[bool] = False
    delay = 1
    """One update in this many is full: only then do delayed groups and the targets move."""

    actor: Actor

    def __init__(self, task: Task, config: Any) -> None:
        super().__init__()
        self.task = task
        self.targets: list[tuple[nn.Module, nn.Module]] = []

    @property
    def is_better_in_parts(self) -> bool:
        """Whether a row's activations are large. It must be False unless every loss is a mean over rows."""
        return any(field.kind == "image" for field in self.task.observations)

    def target_of(self, network: M) -> M:
        """A copy that trails `network`."""
        target = copy.deepcopy(network).requires_grad_(False)
        self.targets.append((target, network))
        return target

    def q_of(self, critic: Network, batch: Batch) -> Tensor:
        """(members, B), at the batch's own actions of either kind."""
        if not self.task.is_discrete:
            return critic.q(batch.observation, batch.action)
        q_values: Tensor = critic(batch.observation)
        return q_values.gather(-1, batch.action.expand(q_values.shape[0], -1)[..., None])[..., 0]

    @abstractmethod
    def groups(self) -> list[Group]: ...

    def noise(self, batch_size: int) -> dict[str, Noise]:
        return {}

    @abstractmethod
    def terms(self, batch: Batch, noise: dict[str, Tensor], is_full: bool) -> Terms: ...
