"""From scaled observations to one feature vector each: numbers side by side, CNN features, or a user's module."""

import functools
import math
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.core.episode import OBSERVATION
from rlhub.core.images import channel_axis
from rlhub.core.trees import nest
from rlhub.errors import UsageError
from rlhub.training.config import Config, EncoderFactory
from rlhub.training.io_spec import ObsActionSpec, TensorSpec
from rlhub.training.networks.scalers import Observation


class _Convolution(nn.Conv2d):
    """It computes in its input's precision, and keeps float32 weights. Autocast would not reach stacked seeds."""

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, size: int = 3, *, stride: int = 1, padding: int = 1) -> None:
        super().__init__(inputs, outputs, size, stride, padding)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, planes: Tensor) -> Tensor:
        weight, bias = self.weight.to(planes.dtype), self.bias.to(planes.dtype)
        return functional.conv2d(planes, weight, bias, self.stride, self.padding)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _Convolution(channels, channels), _Convolution(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        # The skip carries the activation, as in the network behind Gen-DGRL's published results.
        features = features.relu()
        residual: Tensor = self.second(self.first(features).relu_())
        return residual.add_(features)


def impala(channels: int) -> nn.Sequential:
    """Espeholt et al., arXiv:1802.01561."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 32)):
        layers += [_Convolution(inputs, outputs), nn.MaxPool2d(3, 2, 1), _Residual(outputs), _Residual(outputs)]
    return nn.Sequential(*layers, nn.ReLU())


def nature(channels: int) -> nn.Sequential:
    """Mnih et al., Nature 518, 2015."""
    layers: list[nn.Module] = []
    for inputs, outputs, size, stride in ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [_Convolution(inputs, outputs, size, stride=stride, padding=0), nn.ReLU()]
    return nn.Sequential(*layers)


class FrameEncoder(nn.Module):
    def __init__(self, leaf: TensorSpec, config: Config) -> None:
        super().__init__()
        axis = channel_axis(leaf.shape)
        self.sides = [size for dimension, size in enumerate(leaf.shape) if dimension != axis]
        self.channels_last = axis == 2
        self.precision = torch.float32
        channels = config.frame_stack * (1 if axis is None else leaf.shape[axis])
        is_impala = config.encoder == "impala" or (config.encoder == "auto" and max(self.sides) <= 64)
        if not is_impala and min(self.sides) < 36:
            raise UsageError(
                f'The Nature CNN needs frames of 36 pixels or more, not {self.sides}. Use encoder="impala".'
            )
        # Channels last is the layout of the fast convolutions, on CPUs and on GPUs.
        self.layers = (impala if is_impala else nature)(channels).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.no_grad():
            self.size: int = self.layers(torch.zeros(1, channels, *self.sides)).numel()

    def forward(self, frames: Tensor) -> Tensor:
        planes = (frames.movedim(-1, -3) if self.channels_last else frames).reshape(frames.shape[0], -1, *self.sides)
        # The same as asking for the channels-last format, which stacked seeds cannot.
        planes = planes.to(self.precision).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        features: Tensor = self.layers(planes)
        return features.permute(0, 2, 3, 1).flatten(1).float()


class Encoder(nn.Module):
    """From a batch of observations, with any leading axes, to `size` features each, as `config.encoder` says."""

    def __init__(self, spec: ObsActionSpec, config: Config) -> None:
        super().__init__()
        stack = (spec.frame_stack,) if spec.frame_stack > 1 else ()
        self._shapes = {leaf.key: (*stack, *leaf.scaled_shape) for leaf in spec.observations}
        self.custom: nn.Module | None = None
        if callable(config.encoder):
            self.custom, self.size = _made_by(config.encoder, self._shapes)
            return
        parts = [FrameEncoder(leaf, config) if leaf.kind == "image" else nn.Flatten() for leaf in spec.observations]
        self.parts = nn.ModuleList(parts)
        self.size = sum(
            part.size if isinstance(part, FrameEncoder) else math.prod(shape)
            for part, shape in zip(parts, self._shapes.values(), strict=True)
        )

    def forward(self, observation: Observation) -> Tensor:
        rows = {}
        for key, shape in self._shapes.items():
            values = functools.reduce(operator.getitem, key[1:], observation)
            leading = values.shape[: -len(shape)]
            rows[key] = values if len(leading) == 1 else values.reshape(-1, *shape)
        if self.custom is not None:
            features: Tensor = self.custom(nest(rows)[OBSERVATION[0]])
        else:
            encoded = [part(values) for part, values in zip(self.parts, rows.values(), strict=True)]
            features = encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1)
        return features if len(leading) == 1 else features.reshape(*leading, self.size)


_IN_USE: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _space_of(shapes: Any) -> gymnasium.Space[Any]:
    if isinstance(shapes, Mapping):
        return gymnasium.spaces.Dict({name: _space_of(member) for name, member in shapes.items()})
    return gymnasium.spaces.Box(-np.inf, np.inf, shapes, np.float32)


def _made_by(factory: EncoderFactory, shapes: Mapping[Any, tuple[int, ...]]) -> tuple[nn.Module, int]:
    """A user's encoder, and how many features it gives."""
    remedy = "Pass a function that makes a new one, such as lambda space: nn.Linear(space.shape[0], 64)."
    space = _space_of(nest(shapes)[OBSERVATION[0]])
    module = None if isinstance(factory, nn.Module) else factory(space)
    if not isinstance(module, nn.Module):
        raise UsageError(f"encoder must be a function from a space to an nn.Module. {remedy}")
    layers = [layer for layer in module.modules() if any(p.requires_grad for p in layer.parameters(recurse=False))]
    if any(layer in _IN_USE for layer in layers):
        raise UsageError(f"encoder gave the same layers twice, and each network needs its own. {remedy}")
    _IN_USE.update(layers)
    example = nest({key: torch.zeros(2, *shape) for key, shape in shapes.items()})[OBSERVATION[0]]
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad():
            features = module.cpu().eval()(example)
    except (RuntimeError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(f"The encoder cannot read a batch from {space}: {error}. Size it by its argument.") from error
    for layer, is_training in modes.items():
        layer.training = is_training
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UsageError(
            f"For 2 observations the encoder gave {found}, and not (2, features). End it with nn.Flatten()."
        )
    return module, features.shape[1]
