"""Actions between the data's units and the networks'."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlhub.training.io_spec import Task

# A squashed Gaussian's density is not finite on the bounds themselves.
_INSIDE = 1 - 1e-5


class ActionUnits(nn.Module):
    """Networks have one vector in [-1, 1], or a discrete action that counts from 0."""

    center: Tensor
    scale: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.fields, self.is_discrete = task.actions, task.is_discrete
        for name in ("center", "scale"):
            values = [value for field in task.actions for value in getattr(field, name)]
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def from_data(self, leaves: Sequence[Tensor]) -> Tensor:
        if self.is_discrete:
            return leaves[0] - self.fields[0].start
        flat = torch.cat([leaf.reshape(leaf.shape[0], -1).float() for leaf in leaves], -1)
        return ((flat - self.center) / self.scale.where(self.scale > 0, 1)).clamp(-_INSIDE, _INSIDE)

    def to_data(self, action: Tensor) -> list[Tensor]:
        if self.is_discrete:
            return [action + self.fields[0].start]
        parts = (self.center + self.scale * action).split([field.size for field in self.fields], -1)
        return [
            (part if field.dtype.startswith("float") else part.round().to(getattr(torch, field.dtype))).reshape(
                -1, *field.shape
            )
            for part, field in zip(parts, self.fields, strict=True)
        ]
