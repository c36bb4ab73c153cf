"""One update as a function of tensors alone: losses, gradients, Adam, targets and the running record."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from rlhub.errors import TrainingError
from rlhub.training.adam import Adam
from rlhub.training.algorithms.base import Algorithm, Batch, Group
from rlhub.training.config import Config, ValueConfig
from rlhub.training.networks.action_scaler import ActionUnits
from rlhub.trees import Key, dotted

_MOST_TERMS = 16

Slopes = list[Tensor]
"""The terms' values, and then the gradient of each parameter that moves."""


class Learner(nn.Module):
    """All state is in parameters and buffers, so `state_dict` is a whole checkpoint. Nothing is read by the host."""

    step: Tensor
    sums: Tensor
    counts: Tensor
    first_bad: Tensor

    def __init__(self, algorithm: Algorithm, config: Config, *, ranks: int, device: torch.device | None) -> None:
        super().__init__()
        self.algorithm, self.units = algorithm.to(device), ActionUnits(algorithm.task).to(device)
        self.config, self.ranks = config, ranks
        self.steps = 1
        """The length of the run, over which rates decay. Set it before the first update."""
        self.groups = [(group, Adam(list(group.parameters))) for group in algorithm.groups()]
        self.optimisers = nn.ModuleList(adam for _, adam in self.groups)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=device))
        for name in ("sums", "counts", "first_bad"):
            # One row for full updates and one for the others, whose terms may be fewer.
            self.register_buffer(
                name,
                torch.zeros(2, _MOST_TERMS, dtype=torch.int64 if name == "first_bad" else None, device=device),
                persistent=False,
            )
        self.term_names: dict[bool, tuple[str, ...]] = {}

    def batch_keys(self) -> list[Key]:
        task, keys = self.algorithm.task, []
        keys += [field.key for field in (*task.observations, *task.actions)]
        if isinstance(self.config, ValueConfig):
            following = (*task.observations, *(task.actions if self.algorithm.needs_next_action else ()))
            keys += [("next", "reward"), ("next", "discount"), *(("next", *field.key) for field in following)]
        return keys

    def batch(self, tensors: Mapping[str, Tensor]) -> Batch:
        """`tensors` has the batch keys, dotted. What an algorithm does not read is empty."""
        task, nothing = self.algorithm.task, self.sums[0, :0]

        def leaves(prefix: str, fields: Any) -> list[Tensor]:
            names = [prefix + dotted(field.key) for field in fields]
            return [tensors[name] for name in names if name in tensors]

        next_action = leaves("next.", task.actions)
        reward, discount = (
            tensors[name][:, 0] if name in tensors else nothing for name in ("next.reward", "next.discount")
        )
        return Batch(
            observation=leaves("", task.observations),
            action=self.units.from_data(leaves("", task.actions)),
            reward=reward,
            discount=discount,
            next_observation=leaves("next.", task.observations),
            next_action=self.units.from_data(next_action) if next_action else nothing,
        )

    def _moving(self, is_full: bool) -> list[tuple[Group, Adam]]:
        return [(group, adam) for group, adam in self.groups if is_full or not group.is_delayed]

    def update(self, tensors: dict[str, Tensor], noise: dict[str, Tensor], is_full: bool) -> tuple[str, ...]:
        """A whole update. Returns the names of the terms that it recorded."""
        names, slopes = self.slopes(tensors, noise, is_full)
        self.move([slopes], is_full)
        return names

    def slopes(
        self, tensors: dict[str, Tensor], noise: dict[str, Tensor], is_full: bool
    ) -> tuple[tuple[str, ...], Slopes]:
        terms = self.algorithm.terms(self.batch(tensors), noise, is_full)
        loss = torch.stack([value for name, value in terms.items() if name.endswith("_loss")]).sum()
        gradients = torch.autograd.grad(
            loss, [parameter for _, adam in self._moving(is_full) for parameter in adam.moved]
        )
        return tuple(terms), [torch.stack([value.detach() for value in terms.values()]), *gradients]

    def move(self, parts: list[Slopes], is_full: bool) -> None:
        """Take one step along the mean of the slopes of equal parts of a batch, over all ranks."""
        with torch.no_grad():
            mean = (
                parts[0]
                if len(parts) == 1
                else [sum(each[1:], each[0]) / len(parts) for each in zip(*parts, strict=True)]
            )
            values, *gradients = self._averaged(mean) if self.ranks > 1 else mean
            for group, adam in self._moving(is_full):
                fading = (1 + torch.cos(self.step * (math.pi / self.steps))) / 2
                rate = group.rate * (fading if group.decays else torch.ones_like(fading))
                adam.step(gradients[: len(adam.moved)], rate)
                gradients = gradients[len(adam.moved) :]
            self.step.add_(1)
            if is_full and isinstance(self.config, ValueConfig):
                self._move_targets(self.config)
            self._record(values, int(is_full))

    def _averaged(self, tensors: list[Tensor]) -> list[Tensor]:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        distributed.all_reduce(flat)
        parts = (flat / self.ranks).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def _move_targets(self, config: ValueConfig) -> None:
        # A rate of 0 in between, so that one graph serves every step.
        rate = config.target_rate * (self.step // self.algorithm.delay % config.target_every == 0)
        for target, network in self.algorithm.targets:
            for trailing, leading in zip(target.parameters(), network.parameters(), strict=True):
                trailing.lerp_(leading, rate)

    def _record(self, values: Tensor, row: int) -> None:
        sums, counts, first_bad = (table[row, : len(values)] for table in (self.sums, self.counts, self.first_bad))
        sums.add_(values)
        counts.add_(1)
        first_bad.copy_(torch.where((first_bad == 0) & ~values.isfinite(), self.step, first_bad))

    def check_finite(self) -> None:
        """Raise if any term, at any step so far, or any weight now, is NaN or infinite. This waits for the device."""
        first_bad = self.first_bad.tolist()
        bad = [
            (step, name)
            for row, names in self.term_names.items()
            for name, step in zip(names, first_bad[row], strict=False)
            if step
        ]
        if bad:
            step = min(bad)[0]
            raise TrainingError(f"{', '.join(name for at, name in bad if at == step)} became non-finite at step {step}")
        for name, weights in self.algorithm.named_parameters():
            if not weights.isfinite().all():
                raise TrainingError(f"The weights {name} became non-finite at step {int(self.step)}")

    def take_means(self) -> dict[str, float]:
        """Each term's mean since the last call."""
        totals: dict[str, tuple[float, float]] = {}
        for row, names in self.term_names.items():
            for name, total, count in zip(
                names, self.sums[int(row)].tolist(), self.counts[int(row)].tolist(), strict=False
            ):
                before = totals.get(name, (0.0, 0.0))
                totals[name] = before[0] + total, before[1] + count
        self.sums.zero_()
        self.counts.zero_()
        return {name: total / count for name, (total, count) in totals.items() if count}
