"""The CUDA path: launching the fused scan, and its gradient. Importing this needs Triton."""

import math
from typing import Any

import torch
from torch import Tensor

from rlhub.values import torch_scans, tracing
from rlhub.values.triton_kernels import join_spans, scan_spans

TILE = 1024
"""Steps that a program scans at a time."""
MOST_SPANS = 1024
"""Enough programs to fill a GPU, and few enough that each can read all the others' summaries."""

_compiled: dict[tuple[Any, ...], Any] = {}


def _launch(kernel: Any, variant: tuple[Any, ...], programs: int, *arguments: Any) -> None:
    """Triton's own look-up of a compiled kernel takes longer than a scan of a million steps, so it is done once.

    `variant` must tell apart all that Triton specialises on.
    """
    if (known := _compiled.get(variant)) is None:
        _compiled[variant] = kernel[programs, 1, 1](*arguments)
    else:
        known[programs, 1, 1](*arguments)


def _scan(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor | None,
    terminated: Tensor | None,
    done: Tensor,
    gamma: float,
    lmbda: float,
    forwards: bool,
) -> Tensor:
    device = reward.get_device()
    if reward.is_cuda and device != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are.
            return _scan(reward, value, next_value, terminated, done, gamma, lmbda, forwards)

    inputs = [None if given is None else given.contiguous() for given in (reward, value, next_value, terminated, done)]
    size, steps, decay = reward.numel(), reward.shape[-1], gamma * lmbda
    span = TILE * -(-size // (TILE * MOST_SPANS))
    spans = -(-size // span)
    out = torch.empty_like(reward, memory_format=torch.contiguous_format)
    crosses_spans = spans > 1 and span % steps > 0 and decay > 0
    summaries = reward.new_empty(2 * spans, dtype=torch.float64) if crosses_spans else None

    # What torch has just allocated is aligned, but the inputs may be slices.
    aligned = [None if given is None else given.data_ptr() % 16 == 0 for given in inputs]
    shared = (device, reward.dtype, forwards, TILE, MOST_SPANS)
    variant = (*shared, crosses_spans, size % 16 == 0, *aligned)
    _launch(scan_spans, variant, spans, out, summaries, *inputs, size, steps, span, gamma, lmbda, forwards, TILE)
    if crosses_spans:
        _launch(join_spans, shared, spans, out, summaries, span, math.log2(decay), forwards, TILE, MOST_SPANS)
    return out


class _Scan(torch.autograd.Function):
    """The scan is linear, and its transpose is the same scan in the other direction."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, value, _, terminated, done, ctx.gamma, ctx.lmbda, ctx.forwards = arguments
        ctx.is_gae = value is not None
        # Copies, so that the caller may fill the flags' buffers again before the backward pass.
        stops = done.clone() if terminated is None else terminated | done
        ctx.save_for_backward(stops, terminated.clone() if ctx.needs_input_grad[2] else None)
        return _scan(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (stops, terminated) = gradients, ctx.saved_tensors
        decay = ctx.gamma * ctx.lmbda
        if tracing.is_transformed() or not tracing.are_plain([gradient]):
            fallback = torch_scans.return_to_go if ctx.forwards else torch_scans.sum_so_far
            of_reward = fallback(gradient, stops, decay)
        else:
            of_reward = _run(gradient, None, None, None, stops, decay, 1.0, not ctx.forwards)
        of_value = -of_reward if ctx.needs_input_grad[1] else None
        # A bootstrap scales each step by itself, so it is its own transpose.
        if terminated is None:
            of_next_value = None
        elif ctx.is_gae:
            of_next_value = torch_scans.bootstrap(of_reward, terminated, ctx.gamma)
        else:
            goes_on = torch_scans.going_on(stops, decay)
            of_next_value = torch_scans.lambda_bootstrap(of_reward, terminated, goes_on, ctx.gamma, ctx.lmbda)
        return of_reward, of_value, of_next_value, None, None, None, None, None


def _run(*arguments: Any) -> Tensor:
    """`_scan`, through autograd only where a gradient is wanted."""
    if torch.is_grad_enabled():
        for number in arguments[:3]:
            if number is not None and number.requires_grad:
                result: Tensor = _Scan.apply(*arguments)  # type: ignore[no-untyped-call]
                return result
    return _scan(*arguments)


def td_lambda(
    reward: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lmbda: float
) -> Tensor:
    return _run(reward, None, next_value, terminated, done, gamma, lmbda, False)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lmbda: float
) -> Tensor:
    return _run(reward, value, next_value, terminated, done, gamma, lmbda, False)


def return_to_go(reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    return _run(reward, None, None, None, done, gamma, 1.0, False)
