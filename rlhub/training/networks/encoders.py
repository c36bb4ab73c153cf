"""From a batch of observations to one feature vector each: scaled numbers, one-hot categories and CNN features."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhub.errors import UsageError
from rlhub.reading.images import channel_axis
from rlhub.training.config import Config
from rlhub.training.io_spec import Field, Task

Observation: TypeAlias = Sequence[Tensor]
"""A tensor for each of the task's observation fields."""


def _convolution(inputs: int, outputs: int, size: int = 3, *, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding)
    nn.init.xavier_uniform_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(channels, channels), _convolution(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        # The skip carries the activation, as in the network behind Gen-DGRL's published results.
        features = features.relu()
        residual: Tensor = self.second(self.first(features).relu_())
        return residual.add_(features)


def impala(channels: int) -> nn.Sequential:
    """Espeholt et al., arXiv:1802.01561."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 32)):
        layers += [_convolution(inputs, outputs), nn.MaxPool2d(3, 2, 1), _Residual(outputs), _Residual(outputs)]
    return nn.Sequential(*layers, nn.ReLU())


def nature(channels: int) -> nn.Sequential:
    """Mnih et al., Nature 518, 2015."""
    layers: list[nn.Module] = []
    for inputs, outputs, size, stride in ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [_convolution(inputs, outputs, size, stride=stride, padding=0), nn.ReLU()]
    return nn.Sequential(*layers)


class _Frames(nn.Module):
    def __init__(self, field: Field, config: Config) -> None:
        super().__init__()
        axis = channel_axis(field.shape)
        self.sides = [size for position, size in enumerate(field.shape) if position != axis]
        self.channels_last, self.scale = axis == 2, config.pixel_scale
        channels = config.frame_stack * (1 if axis is None else field.shape[axis])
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
        features: Tensor = self.layers(planes.contiguous(memory_format=torch.channels_last).float() * self.scale)
        return features.permute(0, 2, 3, 1).flatten(1)


class _Vector(nn.Module):
    center: Tensor
    scale: Tensor

    def __init__(self, field: Field, config: Config) -> None:
        super().__init__()
        self.size = field.size * config.frame_stack
        for name in ("center", "scale"):
            self.register_buffer(name, torch.tensor(getattr(field, name) * config.frame_stack), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(values.shape[0], self.size).float() - self.center) / self.scale


class _Category(nn.Module):
    def __init__(self, field: Field, config: Config) -> None:
        super().__init__()
        self.start, self.count, self.size = field.start, field.count, field.count * config.frame_stack

    def forward(self, values: Tensor) -> Tensor:
        return functional.one_hot(values.long() - self.start, self.count).reshape(values.shape[0], self.size).float()


class Encoder(nn.Module):
    def __init__(self, task: Task, config: Config) -> None:
        super().__init__()
        kinds: dict[str, type[_Vector | _Category | _Frames]] = {
            "vector": _Vector,
            "category": _Category,
            "image": _Frames,
        }
        parts = [kinds[field.kind](field, config) for field in task.observations]
        self.parts, self.size = nn.ModuleList(parts), sum(part.size for part in parts)

    def forward(self, observation: Observation) -> Tensor:
        features: list[Tensor] = [part(values) for part, values in zip(self.parts, observation, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)
