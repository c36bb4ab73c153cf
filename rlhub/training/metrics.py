"""Metrics are summed on the device, and read only when they are logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhub.errors import TrainingError


class MetricSums:
    """For updates with the actor and without, whose metrics may differ: each seed's sums, and the first bad step."""

    def __init__(self, names: Mapping[bool, Sequence[str]], seeds: int, device: torch.device) -> None:
        self._names = names
        self._sums = {case: torch.zeros(seeds, len(own), device=device) for case, own in names.items()}
        self._counts = {case: torch.zeros((), dtype=torch.int64, device=device) for case in names}
        self._first_bad = {case: torch.zeros_like(sums, dtype=torch.int64) for case, sums in self._sums.items()}

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._sums.values(), *self._counts.values(), *self._first_bad.values()]

    def add(self, values: Tensor, step: Tensor, update_actor: bool) -> None:
        first_bad = self._first_bad[update_actor]
        self._sums[update_actor].add_(values)
        self._counts[update_actor].add_(1)
        first_bad.copy_(torch.where((first_bad == 0) & ~(values.abs() < math.inf), step, first_bad))

    def check_finite(self, seed: int) -> None:
        """Raise if any metric, at any step so far, was NaN or infinite."""
        bad = [
            (step, name)
            for case, names in self._names.items()
            for name, step in zip(names, self._first_bad[case][seed].tolist(), strict=True)
            if step
        ]
        if bad:
            first = min(bad)[0]
            names = [name for step, name in bad if step == first]
            terms = [name for name in names if name != "loss"] or names
            raise TrainingError(f"{', '.join(terms)} became non-finite at step {first}")

    def means(self, seed: int) -> dict[str, float]:
        """Each metric's mean since `clear`."""
        totals: dict[str, tuple[float, int]] = {}
        for case, names in self._names.items():
            count = int(self._counts[case])
            for name, total in zip(names, self._sums[case][seed].tolist(), strict=True):
                before = totals.get(name, (0.0, 0))
                totals[name] = before[0] + total, before[1] + count
        return {name: total / count for name, (total, count) in totals.items() if count}

    def clear(self) -> None:
        for tensor in (*self._sums.values(), *self._counts.values()):
            tensor.zero_()

    def state(self, seed: int) -> list[Any]:
        """The sums so far, so that a resumed run logs what an unbroken one does."""
        return [
            [case, list(names), int(self._counts[case]), self._sums[case][seed].tolist()]
            for case, names in self._names.items()
        ]

    def load_state(self, seed: int, state: Sequence[Any]) -> None:
        for case, names, count, sums in state:
            if list(self._names.get(case, ())) == names:  # The author may have added a metric since.
                self._counts[case].fill_(count)
                self._sums[case][seed] = torch.tensor(sums)
