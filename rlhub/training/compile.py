"""Compiling an update, backward pass and optimisers included.

The update is traced by running it, which takes any Python that an author writes. Only the operations that it ran go
to the compiler. Seeds, learning rates and the run's length are tensors, so torch's cache serves all such runs.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhub.training.learner import restored

aten = torch.ops.aten

BACKEND: Any = "inductor"

_REDUCTIONS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_SHORT_REDUCTION = 4096


class CompileError(Exception):
    """Tracing or compiling failed, and nothing has changed."""


def has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


def _product(left: Tensor, right: Tensor) -> Any:
    """A product with a side of one, as a critic's last layer has, fuses with its neighbours if it is a sum."""
    if right.shape[-1] == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if left.shape[-2] == 1:
        return (left.mT * right).sum(-2, keepdim=True)
    return left * right if left.shape[-1] == 1 else NotImplemented


def _affine(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    """Apart from the product, the bias fuses with the activation."""
    return NotImplemented if any(factor != 1 for factor in factors.values()) else torch.bmm(left, right) + bias


def trace(function: Callable[..., Any], arguments: Sequence[Tensor], state: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The operations of one call, as a graph over the same tensors. Those in `state` keep their values."""
    from torch.fx.experimental.proxy_tensor import make_fx  # Importing it takes a second.

    with restored(state):
        rewrites: dict[Any, Any] = {
            aten.bmm.default: _product,
            aten.mm.default: _product,
            aten.baddbmm.default: _affine,
        }
        module = make_fx(function, decomposition_table=rewrites)(*arguments)
    # A reshape was traced as whatever the strides then allowed, and the compiler may lay a convolution out otherwise.
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):  # noqa: SLF001 - an operator's name
            node.target = aten.reshape.default
    module.recompile()
    return module


def gpu_options(module: torch.fx.GraphModule) -> dict[str, Any]:
    """Without convolutions, kernels are so small that their number sets an update's time. These options lower it."""
    nodes = module.graph.nodes
    if any(node.target is aten.convolution.default for node in nodes):
        return {}
    sums = (node for node in nodes if node.target in _REDUCTIONS)
    lengths = (node.all_input_nodes[0].meta["val"].numel() // node.meta["val"].numel() for node in sums)
    # Independent kernels go into one launch, and sums are split in two only if some are long.
    return {"combo_kernels": True, "split_reductions": max(lengths, default=0) > _SHORT_REDUCTION}


class Compiled:
    """A function of tensors, compiled on its first call. `state` has every tensor that it changes."""

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor]) -> None:
        self._function, self._state = function, state
        self._graph: Callable[..., Any] | None = None

    def __call__(self, *arguments: Tensor) -> Any:
        with torch.no_grad():
            if self._graph is not None:
                return self._graph(*arguments)
            try:
                traced = trace(self._function, arguments, self._state)
                options = gpu_options(traced) if self._state[0].is_cuda else None
                graph = torch.compile(traced, fullgraph=True, dynamic=False, backend=BACKEND, options=options)
                result = graph(*arguments)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = getattr(error, "inner_exception", error)  # torch's own first line only names the backend.
                raise CompileError(str(cause).partition("\n")[0]) from error
            self._graph = graph
            return result
