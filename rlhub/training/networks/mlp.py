"""Networks over observations. An ensemble keeps its members' weights stacked, so each layer is one batched product."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.errors import unknown_choice
from rlhub.training.config import Config
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.networks.encoders import Encoder
from rlhub.training.networks.scalers import Observation, one_hot

Activation = Literal["relu", "gelu"]


class Initializer(Protocol):
    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        """Fill one layer's weight, of shape (inputs, outputs), and its bias."""


@dataclass(frozen=True, kw_only=True)
class Orthogonal:
    """Orthogonal weights with gain sqrt(2), or `last_gain` in the last layer, and zero biases."""

    last_gain: float = math.sqrt(2)

    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        nn.init.orthogonal_(weight, self.last_gain if is_last else math.sqrt(2))
        nn.init.zeros_(bias)


@dataclass(frozen=True, kw_only=True)
class FanIn:
    """Uniform within 1 / sqrt(inputs), as `nn.Linear` starts, unless the hidden bias or the last bound is given."""

    hidden_bias: float | None = None
    last_bound: float | None = None

    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        bound = self.last_bound if is_last and self.last_bound else len(weight) ** -0.5
        nn.init.uniform_(weight, -bound, bound)
        nn.init.uniform_(bias, -bound, bound)
        if not is_last and self.hidden_bias is not None:
            nn.init.constant_(bias, self.hidden_bias)


@dataclass(frozen=True, kw_only=True)
class Xavier:
    """Uniform weights of variance 2 / (inputs + outputs), times `last_gain` in the last layer, and zero biases."""

    last_gain: float = 1.0

    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        nn.init.xavier_uniform_(weight, self.last_gain if is_last else 1.0)
        nn.init.zeros_(bias)


class Ensemble(nn.Module):
    """`ensemble_size` MLPs, each with an encoder of its own if that has weights."""

    def __init__(
        self,
        spec: ObsActionSpec,
        config: Config,
        outputs: int,
        *,
        init: Initializer | None,
        ensemble_size: int,
        extra_inputs: int = 0,
        hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        activation: Activation = "relu",
        with_goal: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ("relu", "gelu"):
            raise unknown_choice("activation", activation, ("relu", "gelu"))
        self._is_relu = activation == "relu"
        encoders = [Encoder(spec, config, with_goal=with_goal)]
        if list(encoders[0].parameters()):
            encoders += [Encoder(spec, config, with_goal=with_goal) for _ in range(ensemble_size - 1)]
        self.encoders, self.ensemble_size = nn.ModuleList(encoders), ensemble_size
        self.feature_size = encoders[0].size
        hidden, init = hidden_sizes or config.hidden_sizes, init or FanIn()
        shapes = list(itertools.pairwise([self.feature_size + extra_inputs, *hidden, outputs]))
        self.weights = nn.ParameterList(torch.empty(ensemble_size, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(ensemble_size, 1, shape[1]) for shape in shapes)
        self.norm_gains = nn.ParameterList(torch.ones(ensemble_size, 1, size) for size in hidden if layer_norm)
        self.norm_biases = nn.ParameterList(torch.zeros(ensemble_size, 1, size) for size in hidden if layer_norm)
        with torch.no_grad():
            for layer, member in itertools.product(range(len(shapes)), range(ensemble_size)):
                init(self.weights[layer][member], self.biases[layer][member], is_last=layer == len(hidden))

    def encode(self, observation: Observation) -> Tensor:
        """Each member's features, of shape (ensemble_size, batch, features)."""
        features: list[Tensor] = [encoder(observation) for encoder in self.encoders]
        return (
            features[0].expand(self.ensemble_size, *features[0].shape) if len(features) == 1 else torch.stack(features)
        )

    def _layer(self, number: int, inputs: Tensor, *, frozen: bool) -> Tensor:
        weight, bias = self.weights[number], self.biases[number]
        return torch.baddbmm(bias.detach(), inputs, weight.detach()) if frozen else torch.baddbmm(bias, inputs, weight)

    def _after_first(self, hidden: Tensor, *, frozen: bool = False, dropout: Tensor | None = None) -> Tensor:
        for layer in range(1, len(self.weights)):
            hidden, width = hidden.relu() if self._is_relu else functional.gelu(hidden), hidden.shape[-1]
            if len(self.norm_gains):
                gain, bias = self.norm_gains[layer - 1], self.norm_biases[layer - 1]
                gain, bias = (gain.detach(), bias.detach()) if frozen else (gain, bias)
                hidden = torch.addcmul(bias, functional.layer_norm(hidden, (width,)), gain)
            if dropout is not None:
                hidden, dropout = hidden * dropout[:, :width], dropout[:, width:]
            hidden = self._layer(layer, hidden, frozen=frozen)
        return hidden


class Network(Ensemble):
    """An encoder and an MLP, from observations to `outputs` numbers each.

    With `extra_inputs`, the MLP also takes that many numbers for each row, as `extra=`.
    """

    def __init__(
        self,
        spec: ObsActionSpec,
        config: Config,
        outputs: int,
        *,
        init: Initializer | None = None,
        hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        activation: Activation = "relu",
        with_goal: bool = False,
        extra_inputs: int = 0,
    ) -> None:
        super().__init__(
            spec,
            config,
            outputs,
            extra_inputs=extra_inputs,
            init=init,
            ensemble_size=1,
            hidden_sizes=hidden_sizes,
            layer_norm=layer_norm,
            activation=activation,
            with_goal=with_goal,
        )

    def forward(
        self, observation: Observation, *, dropout: Tensor | None = None, extra: Tensor | None = None
    ) -> Tensor:
        """The shape is (..., outputs). `dropout` multiplies the hidden units, of all layers side by side."""
        return self.decode(self.encode(observation), dropout=dropout, extra=extra)

    def decode(self, features: Tensor, *, dropout: Tensor | None = None, extra: Tensor | None = None) -> Tensor:
        """The same from the result of `encode`, so that one encoding serves several calls."""
        features = features if extra is None else torch.cat([features, extra[None]], -1)
        outputs = self._after_first(self._layer(0, features.flatten(1, -2), frozen=False), dropout=dropout)
        return outputs.view(*features.shape[1:-1], outputs.shape[-1])


class Critic(Ensemble):
    """An ensemble of Q-networks, for actions of any kind.

    With `action_size`, it scores vectors of that many numbers in place of the data's actions, such as chunks of them.
    """

    def __init__(
        self,
        spec: ObsActionSpec,
        config: Config,
        *,
        ensemble_size: int = 2,
        init: Initializer | None = None,
        hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        activation: Activation = "relu",
        with_goal: bool = False,
        action_size: int | None = None,
    ) -> None:
        counts = spec.actions[0].counts
        # One discrete action picks among the outputs. Several are inputs, as they have too many combinations.
        if action_size:
            outputs, action_inputs = 1, action_size
        elif spec.is_multi_discrete:
            outputs, action_inputs = 1, len(counts) * max(counts)
        else:
            outputs, action_inputs = (spec.action_size, 0) if spec.is_discrete else (1, spec.action_size)
        super().__init__(
            spec,
            config,
            outputs,
            extra_inputs=action_inputs,
            init=init,
            ensemble_size=ensemble_size,
            hidden_sizes=hidden_sizes,
            layer_norm=layer_norm,
            activation=activation,
            with_goal=with_goal,
        )
        self._action_is_input = action_inputs > 0
        self._one_hot_width = max(counts) if spec.is_multi_discrete and not action_size else 0

    def forward(self, observation: Observation, action: Tensor, *, frozen: bool = False) -> Tensor:
        """Q-values of shape (ensemble_size, ..., batch). `action` may have axes before the batch's.

        With `frozen`, gradients reach the action and not the critic's weights, as an actor's loss needs.
        """
        return self.score(self.encode(observation), action, frozen=frozen)

    def score(self, features: Tensor, action: Tensor, *, frozen: bool = False) -> Tensor:
        """The same from the result of `encode`, so that one encoding serves several calls."""
        features = features.detach() if frozen else features
        if not self._action_is_input:
            values = self._after_first(self._layer(0, features, frozen=frozen), frozen=frozen)
            chosen = action.reshape(-1, features.shape[1]).mT.expand(self.ensemble_size, -1, -1)
            return values.gather(-1, chosen).mT.reshape(self.ensemble_size, *action.shape)
        if self._one_hot_width:
            action = one_hot(action, self._one_hot_width).flatten(-2)
        if action.ndim == 2:
            inputs = torch.cat([features, action.expand(self.ensemble_size, -1, -1)], -1)
            first = self._layer(0, inputs, frozen=frozen)
        else:
            first = self._first_layer_for_many(features, action, frozen=frozen)
        return self._after_first(first, frozen=frozen).reshape(self.ensemble_size, *action.shape[:-1])

    def _first_layer_for_many(self, features: Tensor, actions: Tensor, *, frozen: bool) -> Tensor:
        """The observation's share is worked out once, however many actions are scored."""
        weight, bias, split = self.weights[0], self.biases[0], features.shape[-1]
        weight, bias = (weight.detach(), bias.detach()) if frozen else (weight, bias)
        seen = torch.baddbmm(bias, features, weight[:, :split])
        rows = actions.reshape(1, -1, actions.shape[-1]).expand(self.ensemble_size, -1, -1)
        acted = torch.bmm(rows, weight[:, split:])
        return (acted.view(self.ensemble_size, -1, *seen.shape[1:]) + seen[:, None]).flatten(1, 2)
