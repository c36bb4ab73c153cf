"""Observations and actions, between the data's units and the networks'."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rlhub.core.episode import INFO, OBSERVATION
from rlhub.core.trees import Key, nest
from rlhub.replay.batch_spec import source_of
from rlhub.training.io_spec import ObsActionSpec, double_keys
from rlhub.training.tensor_spec import TensorSpec

Observation: TypeAlias = Any
"""A float tensor, or a dict of them that is nested as the data is.

With `info_inputs` it is a dict with that under `observation`, and with each of those fields under `info`.
"""

# A squashed Gaussian's density is not finite on the bounds themselves.
_INSIDE = 1 - 1e-5


def one_hot(values: Tensor, count: int) -> Tensor:
    """As floats. torch's own reads the values on the host, to check their range."""
    return (values[..., None] == torch.arange(count, device=values.device)).float()


def _divisor(scale: Tensor) -> Tensor:
    """A constant's scale is 0, and it becomes 0 whatever value it has."""
    return scale.where(scale > 0, torch.inf)


class _LeafScaler(nn.Module):
    center: Tensor
    scale: Tensor
    limit: Tensor
    codes: Tensor
    fill: Tensor
    flagged: Tensor

    def __init__(self, leaf: TensorSpec, pixel_scale: float) -> None:
        super().__init__()
        self.leaf, self.pixel_scale = leaf, pixel_scale
        if leaf.kind == "vector":
            precision = torch.float64 if leaf.is_double else torch.float32
            center = torch.tensor(leaf.center, dtype=torch.int64 if leaf.has_whole_center else precision)
            tensors = {"center": center, "scale": _divisor(torch.tensor(leaf.scale, dtype=precision))}
            tensors |= {"limit": torch.tensor(leaf.limit)} if leaf.limit else {}
            tensors |= {"fill": torch.tensor(leaf.fill, dtype=precision)} if leaf.fill else {}
            for name, tensor in tensors.items():
                self.register_buffer(name, tensor.view(leaf.shape or (1,)), persistent=False)
        for name, numbers in {"codes": list(leaf.vocabulary.codes.values()), "flagged": leaf.flagged}.items():
            if numbers:
                self.register_buffer(name, torch.tensor(numbers), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if self.leaf.kind == "image":
            return values.float() * self.pixel_scale
        if self.leaf.kind == "text":
            return values.float()
        if self.leaf.labels:
            return (values[..., None] == self.codes).float().flatten(-1 - len(self.leaf.shape))
        if self.leaf.kind == "category":
            return one_hot(values.long() - self.leaf.start, self.leaf.size)  # type: ignore[operator]
        values = values if self.leaf.shape else values[..., None]
        if not self.leaf.fill or not (values.is_floating_point() or self.leaf.flagged):
            return self._scaled(values)
        is_missing, axis = values.isnan(), -self.fill.ndim
        scaled = self._scaled(torch.where(is_missing, self.fill, values))
        if not self.leaf.flagged:
            return scaled
        return torch.cat([scaled.flatten(axis), is_missing.flatten(axis).float().index_select(-1, self.flagged)], -1)

    def _scaled(self, values: Tensor) -> Tensor:
        if not self.leaf.is_double:
            scaled = (values.float() - self.center) / self.scale
        elif self.leaf.has_whole_center and values.is_floating_point():
            scaled = ((values.double() - self.center) / self.scale).float()
        else:
            # No cast, which an exported program would hold its input's dtype to.
            scaled = ((values - self.center) / self.scale).float()
        return scaled.clamp(-self.limit, self.limit) if self.leaf.limit else scaled


class ObservationScaler(nn.Module):
    """Networks see floats: numbers filled in and standardised, categories one-hot, and pixels times `pixel_scale`."""

    def __init__(self, spec: ObsActionSpec, pixel_scale: float) -> None:
        super().__init__()
        self.keys = [leaf.key for leaf in spec.observations]
        self.info_keys = [leaf.key for leaf in spec.infos]
        self.leaves = nn.ModuleList(_LeafScaler(leaf, pixel_scale) for leaf in (*spec.observations, *spec.infos))

    def forward(self, leaves: Sequence[Tensor]) -> Observation:
        """The observation's leaves come first, and then those of any `info_inputs`, which a goal lacks."""
        keys = [*self.keys, *((*INFO, name) for _, name in self.info_keys)]
        tree = nest({key: scaler(values) for key, scaler, values in zip(keys, self.leaves, leaves, strict=False)})
        return tree if self.info_keys else tree[OBSERVATION[0]]


class ActionScaler(nn.Module):
    """Networks have one vector in [-1, 1], or discrete actions that count from 0. Any leading axes are kept."""

    center: Tensor
    scale: Tensor
    start: Tensor

    def __init__(self, spec: ObsActionSpec) -> None:
        super().__init__()
        self.leaves, self.is_discrete = spec.actions, spec.is_discrete
        self.register_buffer("start", torch.tensor(spec.actions[0].start), persistent=False)
        precision = torch.float64 if any(leaf.is_double for leaf in spec.actions) else torch.float32
        for name in ("center", "scale"):
            values = [value for leaf in spec.actions for value in getattr(leaf, name)]
            self.register_buffer(name, torch.tensor(values, dtype=precision), persistent=False)

    def from_data(self, leaves: Sequence[Tensor]) -> Tensor:
        leading = leaves[0].shape[: leaves[0].ndim - len(self.leaves[0].shape)]
        if self.is_discrete:
            return leaves[0].reshape((*leading, *self.start.shape)).long() - self.start
        flat = torch.cat([leaf.reshape(*leading, -1).to(self.center.dtype) for leaf in leaves], -1)
        return ((flat - self.center) / _divisor(self.scale)).float().clamp(-_INSIDE, _INSIDE)

    def to_data(self, action: Tensor) -> list[Tensor]:
        if self.is_discrete:
            return [(action + self.start).reshape(-1, *self.leaves[0].shape)]
        parts = (self.center + self.scale * action.clamp(-1, 1)).split([leaf.size for leaf in self.leaves], -1)
        actions = []
        for part, leaf in zip(parts, self.leaves, strict=True):
            if leaf.dtype.startswith("float"):
                typed = part if leaf.is_double else part.float()
            else:
                typed = part.round().to(getattr(torch, leaf.dtype))
            actions.append(typed.reshape(-1, *leaf.shape))
        return actions


class Scalers(nn.Module):
    def __init__(self, spec: ObsActionSpec, pixel_scale: float) -> None:
        super().__init__()
        self.observation, self.action = ObservationScaler(spec, pixel_scale), ActionScaler(spec)
        self.double_keys = double_keys(spec)

    def narrowed(self, leaves: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """A batch's floats as float32, except for the fields that need more until they are scaled."""
        return {
            key: values.float() if values.is_floating_point() and source_of(key) not in self.double_keys else values
            for key, values in leaves.items()
        }
