"""Observations and actions, between the data's units and the networks'."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rlhub.core.episode import OBSERVATION
from rlhub.core.trees import nest
from rlhub.training.io_spec import ObsActionSpec, TensorSpec

Observation: TypeAlias = Any
"""A float tensor, or a dict of them that is nested as the data is."""

# A squashed Gaussian's density is not finite on the bounds themselves.
_INSIDE = 1 - 1e-5


def one_hot(values: Tensor, count: int) -> Tensor:
    """As floats. torch's own reads the values on the host, to check their range."""
    return (values[..., None] == torch.arange(count, device=values.device)).float()


class _LeafScaler(nn.Module):
    center: Tensor
    scale: Tensor

    def __init__(self, leaf: TensorSpec, pixel_scale: float) -> None:
        super().__init__()
        self.leaf, self.pixel_scale = leaf, pixel_scale
        for name in ("center", "scale") if leaf.kind == "vector" else ():
            self.register_buffer(name, torch.tensor(getattr(leaf, name)).view(leaf.scaled_shape), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if self.leaf.kind == "image":
            return values.float() * self.pixel_scale
        if self.leaf.kind == "category":
            return one_hot(values.long() - self.leaf.start, self.leaf.size)  # type: ignore[operator]
        return ((values if self.leaf.shape else values[..., None]).float() - self.center) / self.scale


class ObservationScaler(nn.Module):
    """Networks see floats: numbers standardised, categories one-hot, and pixels times `pixel_scale`."""

    def __init__(self, spec: ObsActionSpec, pixel_scale: float) -> None:
        super().__init__()
        self.keys = [leaf.key for leaf in spec.observations]
        self.leaves = nn.ModuleList(_LeafScaler(leaf, pixel_scale) for leaf in spec.observations)

    def forward(self, leaves: Sequence[Tensor]) -> Observation:
        scaled = [scaler(values) for scaler, values in zip(self.leaves, leaves, strict=True)]
        return nest(dict(zip(self.keys, scaled, strict=True)))[OBSERVATION[0]]


class ActionScaler(nn.Module):
    """Networks have one vector in [-1, 1], or discrete actions that count from 0. Any leading axes are kept."""

    center: Tensor
    scale: Tensor
    start: Tensor

    def __init__(self, spec: ObsActionSpec) -> None:
        super().__init__()
        self.leaves, self.is_discrete = spec.actions, spec.is_discrete
        self.register_buffer("start", torch.tensor(spec.actions[0].start), persistent=False)
        for name in ("center", "scale"):
            values = [value for leaf in spec.actions for value in getattr(leaf, name)]
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def from_data(self, leaves: Sequence[Tensor]) -> Tensor:
        leading = leaves[0].shape[: leaves[0].ndim - len(self.leaves[0].shape)]
        if self.is_discrete:
            return leaves[0].reshape((*leading, *self.start.shape)).long() - self.start
        flat = torch.cat([leaf.reshape(*leading, -1).float() for leaf in leaves], -1)
        return ((flat - self.center) / self.scale.where(self.scale > 0, 1)).clamp(-_INSIDE, _INSIDE)

    def to_data(self, action: Tensor) -> list[Tensor]:
        if self.is_discrete:
            return [(action + self.start).reshape(-1, *self.leaves[0].shape)]
        parts = (self.center + self.scale * action.clamp(-1, 1)).split([leaf.size for leaf in self.leaves], -1)
        actions = []
        for part, leaf in zip(parts, self.leaves, strict=True):
            typed = part if leaf.dtype.startswith("float") else part.round().to(getattr(torch, leaf.dtype))
            actions.append(typed.reshape(-1, *leaf.shape))
        return actions


class Scalers(nn.Module):
    def __init__(self, spec: ObsActionSpec, pixel_scale: float) -> None:
        super().__init__()
        self.observation, self.action = ObservationScaler(spec, pixel_scale), ActionScaler(spec)
