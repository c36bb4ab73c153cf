"""AdamW for one parameter group, with its schedule and clipping, as tensor arithmetic that a graph can hold."""

# ruff: noqa: SLF001 - torch documents its _foreach operations under these names.

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from rlhub.training.algorithm import ParamGroup
from rlhub.training.config import Config

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class Optimizer:
    def __init__(self, group: ParamGroup, params: Sequence[Tensor], config: Config, seeds: int) -> None:
        self.group, self.params, self._config, self._seeds = group, list(params), config, seeds
        self.means = [torch.zeros_like(param) for param in params]
        self.squares = [torch.zeros_like(param) for param in params]
        self.counts = torch.zeros(len(params), device=params[0].device)
        """How often each parameter has moved. They are all equal."""
        self._each_count = list(self.counts.unbind())
        # A tensor, so that runs with other learning rates share a compiled update.
        self._lr = torch.tensor(group.lr, dtype=torch.float32, device=params[0].device)

    def step(self, grads: Sequence[Tensor], step: Tensor, steps: Tensor, *, is_traced: bool) -> None:
        """Take update number `step`, counted from 0, of a run of `steps`."""
        lr, warmup = self._lr, self._config.warmup_steps
        if self.group.cosine_schedule:
            lr = lr * ((1 + torch.cos(step * (math.pi / steps))) / 2)
        if warmup:
            lr = lr * ((step + 1) / warmup).clamp(max=1)
        (self._traceable if is_traced else self._fused)(self._clipped(grads), lr)

    def _clipped(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Each seed's gradient has a norm of its own."""
        if self._config.max_grad_norm is None:
            return list(grads)
        rows = [grad.reshape(self._seeds, -1) for grad in grads]
        norm = torch.stack([row.square().sum(1, keepdim=True) for row in rows]).sum(0).sqrt()
        factor = (self._config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        return [(row * factor).view(grad.shape) for row, grad in zip(rows, grads, strict=True)]

    def _fused(self, grads: list[Tensor], lr: Tensor) -> None:
        # The fused kernel walks all four tensors in memory order, so their layouts must agree.
        alike = [
            grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)
            for grad, param in zip(grads, self.params, strict=True)
        ]
        adam(
            self.params,
            alike,
            self.means,
            self.squares,
            [],
            self._each_count,
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=_BETA_1,
            beta2=_BETA_2,
            lr=lr,
            weight_decay=self._config.weight_decay,
            eps=_EPSILON,
            maximize=False,
        )

    def _traceable(self, grads: list[Tensor], lr: Tensor) -> None:
        """The same in operations that the compiler fuses with the gradients. torch's own read the count on the host."""
        count = self.counts.add_(1)[0]
        if self._config.weight_decay:
            torch._foreach_mul_(self.params, 1 - lr * self._config.weight_decay)
        torch._foreach_lerp_(self.means, grads, 1 - _BETA_1)
        torch._foreach_mul_(self.squares, _BETA_2)
        torch._foreach_addcmul_(self.squares, grads, grads, 1 - _BETA_2)
        roots = torch._foreach_mul(torch._foreach_sqrt(self.squares), (1 - _BETA_2**count).rsqrt())
        directions = torch._foreach_div(self.means, torch._foreach_add(roots, _EPSILON))
        torch._foreach_sub_(self.params, torch._foreach_mul(directions, lr / (1 - _BETA_1**count)))
