"""Policy heads. Continuous actions are in [-1, 1] here, and discrete ones count from 0."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.errors import UsageError
from rlhub.training.config import Config
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.networks.mlp import FanIn, Initializer, Network, Orthogonal, Xavier
from rlhub.training.networks.scalers import Observation
from rlhub.training.noise import Noise

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def by_dimension(logits: Tensor, spec: ObsActionSpec) -> Tensor:
    """A multi-discrete action's logits as (..., dimensions, most choices), with -inf where there are fewer."""
    counts = spec.actions[0].counts
    if not spec.is_multi_discrete:
        return logits
    if len(set(counts)) == 1:
        return logits.unflatten(-1, (len(counts), counts[0]))  # type: ignore[no-any-return]
    padded = [
        functional.pad(part, (0, max(counts) - part.shape[-1]), value=-math.inf) for part in logits.split(counts, -1)
    ]
    return torch.stack(padded, -2)


def _log_chance(logits: Tensor, action: Tensor, spec: ObsActionSpec) -> Tensor:
    chosen = logits.log_softmax(-1).gather(-1, action[..., None])[..., 0]
    return chosen.sum(-1) if spec.is_multi_discrete else chosen


class Actor(nn.Module):
    """A deterministic policy, which is tanh of a network, or a categorical one for discrete actions.

    Calling it gives the action, or the logits: (batch, choices), or (batch, dimensions, choices) if multi-discrete.
    With `chunk`, it gives that many continuous actions for each row, end to end.
    """

    _outputs_per_action = 1

    def __init__(self, spec: ObsActionSpec, config: Config, *, init: Initializer | None = None, chunk: int = 1) -> None:
        super().__init__()
        if chunk > 1 and spec.is_discrete:
            raise UsageError("Action chunks need continuous actions, and the dataset's are discrete. Leave them out.")
        self._spec = spec
        self.network = Network(spec, config, self._outputs_per_action * chunk * spec.action_size, init=init)

    def forward(self, observation: Observation, *, dropout: Tensor | None = None) -> Tensor:
        outputs: Tensor = self.network(observation, dropout=dropout)
        return by_dimension(outputs, self._spec) if self._spec.is_discrete else outputs.tanh()

    def log_prob(self, observation: Observation, action: Tensor, *, dropout: Tensor | None = None) -> Tensor:
        """The log-probability of each row's action."""
        if not self._spec.is_discrete:
            raise UsageError("A deterministic Actor has no density. Use GaussianActor or SquashedGaussianActor.")
        return _log_chance(self(observation, dropout=dropout), action, self._spec)

    def sample(self, observation: Observation, noise: Noise) -> Tensor:
        """An action for each row. A deterministic policy has only its one."""
        outputs: Tensor = self(observation)
        return noise.categorical(outputs.softmax(-1)) if self._spec.is_discrete else outputs


def _check_continuous(actor: nn.Module, spec: ObsActionSpec) -> None:
    if spec.is_discrete:
        raise UsageError(
            f"{type(actor).__name__} needs continuous actions, and the dataset's are discrete. "
            "Build an Actor where spec.is_discrete, or train on other data."
        )


class GaussianActor(Actor):
    """A Gaussian around the deterministic action, with a free log standard deviation. It is not squashed."""

    def __init__(self, spec: ObsActionSpec, config: Config, *, init: Initializer | None = None) -> None:
        _check_continuous(self, spec)
        super().__init__(spec, config, init=init or Orthogonal())
        self.log_std = nn.Parameter(torch.zeros(spec.action_size))

    def log_prob(self, observation: Observation, action: Tensor, *, dropout: Tensor | None = None) -> Tensor:
        log_std = self.log_std.clamp(-5, 2)
        standardised: Tensor = (action - self(observation, dropout=dropout)) * (-log_std).exp()
        return (-0.5 * standardised.square() - log_std - _LOG_SQRT_TAU).sum(-1)

    def sample(self, observation: Observation, noise: Noise) -> Tensor:
        """An action for each row, clipped to the bounds."""
        mean: Tensor = self(observation)
        return (mean + self.log_std.clamp(-5, 2).exp() * noise.normal(mean.shape)).clamp(-1, 1)


class SquashedGaussianActor(Actor):
    """tanh of a Gaussian whose standard deviation depends on the observation, as in SAC."""

    _outputs_per_action = 2

    def __init__(self, spec: ObsActionSpec, config: Config, *, init: Initializer | None = None) -> None:
        _check_continuous(self, spec)
        super().__init__(spec, config, init=init or FanIn(last_bound=1e-2))
        self.log_std_scale, self.log_std_offset = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(-1.0))

    def forward(self, observation: Observation, *, dropout: Tensor | None = None) -> Tensor:
        return self._gaussian(observation, dropout)[0].tanh()

    def _gaussian(self, observation: Observation, dropout: Tensor | None = None) -> tuple[Tensor, Tensor]:
        mean, spread = self.network(observation, dropout=dropout).chunk(2, -1)
        return mean, (self.log_std_scale * spread + self.log_std_offset).clamp(-20, 2)

    @staticmethod
    def _log_density(raw: Tensor, standardised: Tensor, log_std: Tensor) -> Tensor:
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # log(1 - tanh^2), without overflow
        return (-0.5 * standardised.square() - log_std - _LOG_SQRT_TAU - log_slope).sum(-1)

    def log_prob(self, observation: Observation, action: Tensor, *, dropout: Tensor | None = None) -> Tensor:
        mean, log_std = self._gaussian(observation, dropout)
        raw = action.atanh()
        return self._log_density(raw, (raw - mean) * (-log_std).exp(), log_std)

    def sample(self, observation: Observation, noise: Noise) -> Tensor:
        mean, log_std = self._gaussian(observation)
        return (mean + log_std.exp() * noise.normal(mean.shape)).tanh()

    def sample_many(self, observation: Observation, noise: Noise, count: int) -> tuple[Tensor, Tensor]:
        """`count` actions for each row, of shape (count, batch, size), and their log densities."""
        mean, log_std = self._gaussian(observation)
        standard = noise.normal((count, *mean.shape))
        raw = mean + log_std.exp() * standard
        return raw.tanh(), self._log_density(raw, standard, log_std)


class GoalActor(nn.Module):
    """A Gaussian of variance 1 that is not squashed, or a categorical policy for discrete actions, as in OGBench.

    Calling it with an observation and a goal gives the mean, or the logits. With `code_size`, the goal is not an
    observation but a vector of that many numbers.
    """

    def __init__(self, spec: ObsActionSpec, config: Config, *, code_size: int = 0) -> None:
        super().__init__()
        self._spec, self._takes_codes = spec, code_size > 0
        self.network = Network(
            spec,
            config,
            spec.action_size,
            init=Xavier(last_gain=0.1),
            activation="gelu",
            with_goal=not code_size,
            extra_inputs=code_size,
        )

    def forward(self, observation: Observation, goal: Observation) -> Tensor:
        outputs: Tensor = (
            self.network(observation, extra=goal) if self._takes_codes else self.network((observation, goal))
        )
        return by_dimension(outputs, self._spec)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """The log-probability of each row's action, from the result of a call."""
        if self._spec.is_discrete:
            return _log_chance(outputs, action, self._spec)
        return (-0.5 * (action - outputs).square() - _LOG_SQRT_TAU).sum(-1)


class FlowActor(nn.Module):
    """A velocity field that carries standard normal noise at time 0 to `chunk` actions, end to end, at time 1.

    It works on actions divided by `noise_scale`, so a smaller one makes fine differences between them count for more.
    """

    def __init__(
        self,
        spec: ObsActionSpec,
        config: Config,
        *,
        chunk: int = 1,
        steps: int = 10,
        noise_scale: float = 1.0,
        init: Initializer | None = None,
    ) -> None:
        super().__init__()
        _check_continuous(self, spec)
        self.size, self._steps, self._noise_scale = chunk * spec.action_size, steps, noise_scale
        self.network = Network(
            spec, config, self.size, init=init or Xavier(), activation="gelu", extra_inputs=self.size + 1
        )

    def encode(self, observation: Observation) -> Tensor:
        """The features that the other methods take."""
        return self.network.encode(observation)

    def errors(self, features: Tensor, actions: Tensor, noise: Noise) -> Tensor:
        """The squared error of each number's velocity, at a random place on the line from noise to `actions`."""
        start, time, end = noise.normal(actions.shape), noise.uniform((len(actions), 1)), actions / self._noise_scale
        velocity = self.network.decode(features, extra=torch.cat([start.lerp(end, time), time], -1))
        return (velocity - (end - start)).square()

    def integrate(self, features: Tensor, start: Tensor, *, origin: Tensor | float = 0.0) -> Tensor:
        """Where Euler's method carries the noise `start`, plus `origin`, clipped to the bounds."""
        place = start
        for step in range(self._steps):
            time = torch.full_like(start[:, :1], step / self._steps)
            place = place + self.network.decode(features, extra=torch.cat([place, time], -1)) / self._steps
        return (origin + self._noise_scale * place).clamp(-1, 1)
