"""Policy heads. Continuous actions are in [-1, 1] here, and discrete ones count from 0."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.training.config import Config
from rlhub.training.io_spec import Task
from rlhub.training.networks.encoders import Observation
from rlhub.training.networks.mlp import FanIn, Network, Orthogonal, Start

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


class Actor(nn.Module):
    """A deterministic policy: tanh of the network's output, or a score for each discrete action."""

    def __init__(self, task: Task, config: Config, start: Start, *, outputs_per_action: int = 1) -> None:
        super().__init__()
        self.is_discrete = task.is_discrete
        self.network = Network(task, config, outputs_per_action * task.action_size, start)

    def forward(self, observation: Observation, dropout: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.network(observation, dropout)[0]
        return outputs if self.is_discrete else outputs.tanh()

    def log_prob(self, observation: Observation, action: Tensor, dropout: Tensor | None = None) -> Tensor:
        """Of a discrete action."""
        return -functional.cross_entropy(self(observation, dropout), action, reduction="none")


class Gaussian(Actor):
    """A Gaussian around the deterministic action, with a free log deviation. It is not squashed."""

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config, Orthogonal())
        self.log_std = nn.Parameter(torch.zeros(task.action_size))

    def log_prob(self, observation: Observation, action: Tensor, dropout: Tensor | None = None) -> Tensor:
        log_std = self.log_std.clamp(-5, 2)
        standardised: Tensor = (action - self(observation, dropout)) * (-log_std).exp()
        return (-0.5 * standardised.square() - log_std - _LOG_SQRT_TAU).sum(-1)


class SquashedGaussian(Actor):
    """tanh of a Gaussian whose deviation depends on the observation."""

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config, FanIn(last_bound=1e-2), outputs_per_action=2)
        self.log_std_scale, self.log_std_offset = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(-1.0))

    def forward(self, observation: Observation, dropout: Tensor | None = None) -> Tensor:
        return super().forward(observation, dropout).chunk(2, -1)[0]

    def sample(self, observation: Observation, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log densities, from standard normal `noise` of shape (samples, batch, size)."""
        mean, spread = self.network(observation)[0].chunk(2, -1)
        log_std = (self.log_std_scale * spread + self.log_std_offset).clamp(-20, 2)
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # log(1 - tanh^2), without overflow
        return raw.tanh(), (-0.5 * noise.square() - log_std - _LOG_SQRT_TAU - log_slope).sum(-1)
