"""Networks over observations. An ensemble keeps its members' weights stacked, so each layer is one batched product."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.training.config import Config
from rlhub.training.io_spec import Task
from rlhub.training.networks.encoders import Encoder, Observation


@dataclass(frozen=True)
class Orthogonal:
    """Orthogonal weights with gain sqrt(2), or `last_gain` in the last layer, and zero biases."""

    last_gain: float = math.sqrt(2)

    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        nn.init.orthogonal_(weight, self.last_gain if is_last else math.sqrt(2))
        nn.init.zeros_(bias)


@dataclass(frozen=True)
class FanIn:
    """Uniform within 1 / sqrt(inputs), as `nn.Linear` starts, unless the hidden bias or the last bound is given."""

    hidden_bias: float | None = None
    last_bound: float | None = None

    def __call__(self, weight: Tensor, bias: Tensor, *, is_last: bool) -> None:
        bound = (is_last and self.last_bound) or len(weight) ** -0.5
        nn.init.uniform_(weight, -bound, bound)
        nn.init.uniform_(bias, -bound, bound)
        if not is_last and self.hidden_bias is not None:
            nn.init.constant_(bias, self.hidden_bias)


Start = Orthogonal | FanIn


def _affine(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(members, rows, in) through (members, in, out)."""
    if weight.shape[-1] == 1 and torch.compiler.is_compiling():
        # As a sum, it fuses with the activation before it, and its gradient with that activation's.
        return (inputs * weight.mT).sum(-1, keepdim=True) + bias
    return torch.bmm(inputs, weight) + bias if torch.compiler.is_compiling() else torch.baddbmm(bias, inputs, weight)


class Network(nn.Module):
    """`members` MLPs, each with a CNN of its own where there are frames. Outputs have the members on axis 0."""

    def __init__(
        self,
        task: Task,
        config: Config,
        outputs: int,
        start: Start,
        *,
        members: int = 1,
        actions: int = 0,
        hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        has_frames = any(field.kind == "image" for field in task.observations)
        encoders = [Encoder(task, config) for _ in range(members if has_frames else 1)]
        self.encoders, self.members = nn.ModuleList(encoders), members
        hidden = hidden_sizes or config.hidden_sizes
        shapes = list(itertools.pairwise([encoders[0].size + actions, *hidden, outputs]))
        self.weights = nn.ParameterList(torch.empty(members, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.empty(members, 1, shape[1]) for shape in shapes)
        self.norm_gains = nn.ParameterList(torch.ones(members, 1, size) for size in hidden if layer_norm)
        self.norm_biases = nn.ParameterList(torch.zeros(members, 1, size) for size in hidden if layer_norm)
        with torch.no_grad():
            for layer, member in itertools.product(range(len(shapes)), range(members)):
                start(self.weights[layer][member], self.biases[layer][member], is_last=layer == len(hidden))

    def encode(self, observation: Observation) -> Tensor:
        """(members, batch, features)."""
        features = [encoder(observation) for encoder in self.encoders]
        return features[0].expand(self.members, -1, -1) if len(features) == 1 else torch.stack(features)

    def forward(self, observation: Observation, dropout: Tensor | None = None) -> Tensor:
        """(members, batch, outputs). `dropout` multiplies the hidden units, of all layers side by side."""
        first = _affine(self.encode(observation), self.weights[0], self.biases[0])
        return self._after_first(first, frozen=False, dropout=dropout)

    def score(self, features: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """Q-values (members, ..., batch) of `actions` (..., batch, size). With `frozen`, only those get a gradient."""
        weight, bias = self.weights[0], self.biases[0]
        if frozen:
            features, weight, bias = features.detach(), weight.detach(), bias.detach()
        # The observation's share of the first layer is worked out once, however many actions are scored.
        split = features.shape[-1]
        seen = _affine(features, weight[:, :split], bias)
        acted = torch.bmm(actions.reshape(1, -1, actions.shape[-1]).expand(self.members, -1, -1), weight[:, split:])
        first = (acted.unflatten(1, (-1, features.shape[1])) + seen[:, None]).flatten(1, 2)
        return self._after_first(first, frozen=frozen).reshape(self.members, *actions.shape[:-1])

    def q(self, observation: Observation, actions: Tensor) -> Tensor:
        return self.score(self.encode(observation), actions)

    def _after_first(self, hidden: Tensor, *, frozen: bool, dropout: Tensor | None = None) -> Tensor:
        def used(parameter: Tensor) -> Tensor:
            return parameter.detach() if frozen else parameter

        for layer in range(1, len(self.weights)):
            hidden, width = hidden.relu(), hidden.shape[-1]
            if len(self.norm_gains):
                gain, bias = used(self.norm_gains[layer - 1]), used(self.norm_biases[layer - 1])
                hidden = torch.addcmul(bias, functional.layer_norm(hidden, (width,)), gain)
            if dropout is not None:
                hidden, dropout = hidden * dropout[:, :width], dropout[:, width:]
            hidden = _affine(hidden, used(self.weights[layer]), used(self.biases[layer]))
        return hidden
