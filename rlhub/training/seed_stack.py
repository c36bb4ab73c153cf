"""Several seeds' networks as one model, whose weights have a leading axis of seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlhub.training.algorithm import Algorithm


def map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    """`function` of the tensors at each place in dicts, lists and tuples of one structure."""
    first = trees[0]
    if isinstance(first, Tensor):
        return function(*trees)
    if isinstance(first, dict):
        return {name: map_tensors(function, *(tree[name] for tree in trees)) for name in first}
    return [map_tensors(function, *members) for members in zip(*trees, strict=True)]


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class _Caller(nn.Module):
    """`functional_call` only calls `forward`, and this makes any function of the algorithm that."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.algorithm, *arguments)


class SeedStack:
    """`weights` has every parameter and buffer by name. A lone seed's are its module's own, with no further axis."""

    def __init__(self, algorithms: Sequence[Algorithm]) -> None:
        self.algorithms, self.size = list(algorithms), len(algorithms)
        self.is_vectorised = True
        """If it is turned off, `map` goes through the seeds in turn, which works for any code."""
        self._caller = _Caller(algorithms[0])
        own = [_tensors_of(algorithm) for algorithm in algorithms]
        self.weights = own[0]
        if self.size > 1:
            self.weights = {
                name: torch.stack([tensors[name].detach() for tensors in own]).requires_grad_(first.requires_grad)
                for name, first in own[0].items()
            }

    def share_memory(self) -> None:
        """Make each seed's module a view of the stack, so that it saves and loads as a lone one does."""
        for seed, algorithm in enumerate(self.algorithms if self.size > 1 else ()):
            for name, tensor in _tensors_of(algorithm).items():
                tensor.data = self.weights[name].detach()[seed]

    def of_seed(self, tensor: Tensor, seed: int) -> Tensor:
        """One seed's part of a tensor that is shaped like a weight."""
        return tensor if self.size == 1 else tensor[seed]

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(algorithm, *arguments)` for each seed. Arguments and results have the seeds on their first axis."""
        if self.size == 1:
            result = function(self.algorithms[0], *map_tensors(lambda tensor: tensor[0], arguments))
            return map_tensors(lambda tensor: tensor[None], result)

        def call(weights: dict[str, Tensor], *own: Any) -> Any:
            named = {f"algorithm.{name}": tensor for name, tensor in weights.items()}
            return torch.func.functional_call(self._caller, named, (function, *own))

        if self.is_vectorised:
            return torch.func.vmap(call)(self.weights, *arguments)
        stacked = [self.weights, *arguments]
        results = [call(*map_tensors(lambda tensor, seed=seed: tensor[seed], stacked)) for seed in range(self.size)]
        return map_tensors(lambda *tensors: torch.stack(tensors), *results)
