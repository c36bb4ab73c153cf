"""Running a learner's update: its noise, compilation, and CUDA graphs."""

import functools
import os
import shutil
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhub.progress import logger
from rlhub.training.learner import Learner
from rlhub.trees import dotted

Tensors = dict[str, Tensor]
Update = Callable[[Tensors, Tensors, bool], tuple[str, ...]]

_GRAPH_WARM_UP = 3
_ROWS_IN_A_PART = 64


def has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


def _one_graph(method: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """A learner's method as a single graph, backward pass included. Its last argument is `is_full`."""
    # torch keeps few compilations for each code object, and a process may train many learners.
    own = types.FunctionType(method.__code__.replace(), method.__globals__, method.__name__)
    graph = torch.compile(own, fullgraph=True, dynamic=False, backend=backend)
    traced: set[bool] = set()

    def call(*arguments: Any) -> Any:
        if arguments[-1] in traced:
            return graph(*arguments)
        traced.add(arguments[-1])
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            return graph(*arguments)

    return call


def make_update(learner: Learner, *, parts: int = 1, backend: str | None = None) -> Update:
    """The learner's update, compiled if a backend is given, and with the batch taken in equal `parts`."""
    methods: list[Callable[..., Any]] = [Learner.update, Learner.slopes, Learner.move]
    update, slopes, move = [_one_graph(method, backend) for method in methods] if backend else methods
    if parts == 1:
        return functools.partial(update, learner)

    def in_parts(tensors: Tensors, noise: Tensors, is_full: bool) -> tuple[str, ...]:
        found = []
        for part in range(parts):
            rows = {name: tensor.chunk(parts)[part].clone() for name, tensor in tensors.items()}
            own_noise = {
                name: tensor.chunk(parts, -2)[part].clone(memory_format=torch.contiguous_format)
                for name, tensor in noise.items()
            }
            found.append(slopes(learner, rows, own_noise, is_full))
        move(learner, [part_slopes for _, part_slopes in found], is_full)
        return found[0][0]  # type: ignore[no-any-return]

    return in_parts


def parts_of(learner: Learner) -> int:
    """On a CPU, large activations cost more in page faults and cache misses than taking a batch in parts does."""
    rows = learner.config.batch_size // learner.ranks
    is_worth_it = learner.step.is_cpu and learner.algorithm.is_better_in_parts
    return rows // _ROWS_IN_A_PART if is_worth_it and rows % _ROWS_IN_A_PART == 0 else 1


class _CudaGraph:
    """Replays one kind of update from fixed input buffers, so that a step costs one launch."""

    def __init__(self, update: Update, is_full: bool, device: torch.device) -> None:
        self._update, self._is_full = update, is_full
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self._calls = 0
        self._inputs: list[Tensors] = []
        self._names: tuple[str, ...] = ()

    def __call__(self, *inputs: Tensors) -> tuple[str, ...]:
        self._inputs = self._inputs or [{name: torch.empty_like(t) for name, t in part.items()} for part in inputs]
        for fixed, given in zip(self._inputs, inputs, strict=True):
            for name, tensor in given.items():
                fixed[name].copy_(tensor)
        self._calls += 1
        arguments = self._inputs[0], self._inputs[1], self._is_full
        current = torch.cuda.current_stream(self._stream.device)
        if self._calls <= _GRAPH_WARM_UP:  # Real updates, on the side stream that the capture will use.
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                self._names = self._update(*arguments)
            current.wait_stream(self._stream)
            return self._names
        if self._calls == _GRAPH_WARM_UP + 1:  # A capture runs nothing. The buffer's thread may go on pinning memory.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._update(*arguments)
        self._graph.replay()
        return self._names


class Updater:
    """Call it with a batch and the step's number. Its noise depends only on that, the seed and the rank."""

    def __init__(self, learner: Learner, *, seed: int, rank: int = 0, compile: bool = False) -> None:
        self._learner, self._device = learner, learner.step.device
        self._keys = {dotted(key): key for key in learner.batch_keys()}
        self._noise = learner.algorithm.noise(learner.config.batch_size // learner.ranks)
        self._generator, self._seed, self._rank = torch.Generator(self._device), seed, rank
        self.is_compiled = compile and has_compiler()
        if compile and not self.is_compiled:
            logger.info("No C++ compiler was found, so updates run eagerly.")
        parts = parts_of(learner)
        self._eager = make_update(learner, parts=parts)
        self._compiled = make_update(learner, parts=parts, backend="inductor") if self.is_compiled else self._eager
        self._graphs: dict[bool, _CudaGraph] = {}
        if self._device.type == "cuda" and learner.ranks == 1:
            self._graphs = {is_full: _CudaGraph(self._update, is_full, self._device) for is_full in (False, True)}

    def _update(self, tensors: Tensors, noise: Tensors, is_full: bool) -> tuple[str, ...]:
        if self.is_compiled:
            try:
                return self._compiled(tensors, noise, is_full)
            except torch._dynamo.exc.TorchDynamoException as error:  # Raised before anything has run.
                logger.warning("Compiling failed, so updates run eagerly: %s", str(error).partition("\n")[0])
                self.is_compiled = False
        return self._eager(tensors, noise, is_full)

    def __call__(self, batch: Any, step: int) -> None:
        tensors = {name: batch.get(key) for name, key in self._keys.items()}
        if self._noise:
            self._generator.manual_seed(hash((self._seed, self._rank, step)) % 2**63)
        noise = {
            name: (torch.rand if kind.is_uniform else torch.randn)(
                kind.shape, generator=self._generator, device=self._device
            )
            for name, kind in self._noise.items()
        }
        is_full = (step + 1) % self._learner.algorithm.delay == 0
        with torch.enable_grad():
            names = self._graphs[is_full](tensors, noise) if self._graphs else self._update(tensors, noise, is_full)
        self._learner.term_names[is_full] = names
