"""One update of all seeds as a function of tensors alone: losses, gradients, optimisers, targets and averages."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from rlhub.errors import TrainingError
from rlhub.training.algorithm import Algorithm, target_pairs
from rlhub.training.declarations import check_state, checked_groups
from rlhub.training.metrics import MetricSums
from rlhub.training.objective import Objective, Tensors
from rlhub.training.optimizer import Optimizer
from rlhub.training.runs import AVERAGES, WEIGHTS
from rlhub.training.seed_stack import SeedStack


@contextmanager
def restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo whatever the block does to these tensors."""
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in zip(tensors, copies, strict=True):
            tensor.detach().copy_(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building networks, which happens on the CPU. The caller's own random numbers go on afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Learner:
    """It holds one algorithm for each seed. Updates change its tensors in place, and the host reads none of them."""

    def __init__(self, algorithms: Sequence[Algorithm], objective: Objective, steps: int, device: torch.device) -> None:
        """`steps` is the length of the run, over which learning rates decay."""
        check_state(algorithms[0])
        self.stack = SeedStack([algorithm.to(device) for algorithm in algorithms])
        self.algorithm, self.objective, self.device = algorithms[0], objective, device
        self.config, weights = self.algorithm.config, self.stack.weights
        self.optimizers = [
            Optimizer(group, [weights[name] for name in names], self.config, self.stack.size)
            for group, names in checked_groups(self.algorithm)
        ]
        self._find_targets()
        self.stack.share_memory()
        trained = {id(param) for optimizer in self.optimizers for param in optimizer.params}
        averaged = [] if self.config.ema_decay is None else [name for name in weights if id(weights[name]) in trained]
        self._averages = {name: weights[name].detach().clone() for name in averaged}
        self._step = torch.zeros((), dtype=torch.int64, device=device)
        self._steps = torch.tensor(float(steps), device=device)
        self.metrics = MetricSums({}, self.stack.size, device)

    def _find_targets(self) -> None:
        module = self.algorithm
        named = (*module.named_parameters(), *module.named_buffers())
        stacked = {id(tensor): self.stack.weights[name] for name, tensor in named}
        self._trailing: list[tuple[Tensor, Tensor]] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        for target, network in target_pairs(module):
            for pairs, kind in ((self._trailing, "parameters"), (self._copied, "buffers")):
                own = zip(getattr(target, kind)(), getattr(network, kind)(), strict=True)
                pairs += [(stacked[id(old)], stacked[id(new)]) for old, new in own]

    @property
    def cases(self) -> list[bool]:
        """The values that `update_actor` takes."""
        return [True, False] if self.algorithm.policy_delay > 1 else [True]

    def updates_actor(self, step: int) -> bool:
        return (step + 1) % self.algorithm.policy_delay == 0

    def count_metrics(self) -> None:
        """Make room for the metrics that a trial update gave."""
        names = {case: self.objective.names[True, case] for case in self.cases}
        self.metrics = MetricSums(names, self.stack.size, self.device)

    @property
    def tensors(self) -> list[Tensor]:
        """All that an update changes."""
        moments = [tensor for own in self.optimizers for tensor in (*own.means, *own.squares, own.counts)]
        return [*self.stack.weights.values(), *moments, *self._averages.values(), self._step, *self.metrics.tensors]

    def _optimizers(self, update_actor: bool) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if update_actor or not optimizer.group.delayed]

    def compute_gradients(self, leaves: Tensors, keys: Tensor, update_actor: bool) -> list[Tensor]:
        """The metrics, then the gradient of each parameter that moves, and last the priorities if they are needed."""
        with torch.enable_grad():
            loss, metrics, *priority = self.stack.map(partial(self.objective, update_actor=update_actor), leaves, keys)
            params = [param for optimizer in self._optimizers(update_actor) for param in optimizer.params]
            # No seed's loss depends on another's weights, so the sum gives each its own gradient.
            grads = torch.autograd.grad(loss.sum(), params, materialize_grads=True) if params else ()
        return [metrics, *grads, *priority]

    @torch.no_grad()
    def apply_gradients(self, metrics: Tensor, grads: Sequence[Tensor], update_actor: bool, *, is_traced: bool) -> None:
        for optimizer in self._optimizers(update_actor):
            optimizer.step(grads[: len(optimizer.params)], self._step, self._steps, is_traced=is_traced)
            grads = grads[len(optimizer.params) :]
        self._step.add_(1)
        if update_actor and self._trailing:
            self._soft_update()
        if self._averages:
            # The decay starts low, so that the first, random weights soon stop counting.
            decay = ((1 + self._step) / (10 + self._step)).clamp(max=self.config.ema_decay)
            for name, average in self._averages.items():
                average.lerp_(self.stack.weights[name], 1 - decay)
        self.metrics.add(metrics, self._step, update_actor)

    def _soft_update(self) -> None:
        rate, every = self.config.target_rate, self.config.target_every
        if every == 1:
            torch._foreach_lerp_(*map(list, zip(*self._trailing, strict=True)), rate)  # type: ignore[call-overload]
            for target, buffer in self._copied:
                target.copy_(buffer)
            return
        # A rate of 0 in between, so that one graph serves every step.
        is_due = self._step // self.algorithm.policy_delay % every == 0
        for target, param in self._trailing:
            target.lerp_(param, rate * is_due)
        for target, buffer in self._copied:
            target.copy_(buffer.where(is_due, target))

    def check_finite(self, seed: int) -> None:
        """Raise if a metric, at any step so far, or a weight now, is NaN or infinite. This waits for the device."""
        self.metrics.check_finite(seed)
        params = dict(self.stack.algorithms[seed].named_parameters())
        if not torch.cat([param.detach().reshape(-1) for param in params.values()]).isfinite().all():
            name = next(name for name, param in params.items() if not param.isfinite().all())
            raise TrainingError(f"The weights {name} became non-finite at step {int(self._step)}")

    def acting_weights(self, seed: int) -> dict[str, Tensor]:
        """One seed's weights, with the averages in the place of those that have one. They are not copied."""
        averages = {name: self.stack.of_seed(average, seed) for name, average in self._averages.items()}
        return self.stack.algorithms[seed].state_dict() | averages

    def snapshot(self, seed: int) -> Algorithm:
        """A frozen copy of one seed's algorithm, to act with."""
        algorithm = copy.deepcopy(self.stack.algorithms[seed]).requires_grad_(False).eval()
        algorithm.load_state_dict(self.acting_weights(seed))
        return algorithm

    def _optimizer_state(self, seed: int) -> dict[str, Tensor]:
        state = {AVERAGES + name: average for name, average in self._averages.items()}
        for group, optimizer in enumerate(self.optimizers):
            for kind, moments in (("mean", optimizer.means), ("square", optimizer.squares)):
                state |= {f"optimisers.{group}.{kind}_{number}": moment for number, moment in enumerate(moments)}
        return {name: self.stack.of_seed(tensor, seed) for name, tensor in state.items()}

    def state_dict(self, seed: int) -> dict[str, Tensor]:
        """One seed's checkpoint, which is the same whether it trains alone or stacked."""
        counts = {f"optimisers.{group}.count": own.counts[0] for group, own in enumerate(self.optimizers)}
        weights = self.stack.algorithms[seed].state_dict(prefix=WEIGHTS)
        return {"step": self._step, **weights, **counts, **self._optimizer_state(seed)}

    def load_state_dict(self, seed: int, saved: Mapping[str, Tensor]) -> None:
        """It raises a LookupError or a RuntimeError if the checkpoint is of other networks."""
        weights = {name.removeprefix(WEIGHTS): tensor for name, tensor in saved.items() if name.startswith(WEIGHTS)}
        self.stack.algorithms[seed].load_state_dict(weights)
        for name, tensor in self._optimizer_state(seed).items():
            tensor.copy_(saved[name].view(tensor.shape))
        for group, optimizer in enumerate(self.optimizers):
            optimizer.counts.copy_(saved[f"optimisers.{group}.count"])
        self._step.copy_(saved["step"])
