"""The peers' updates, with their data on the device where they allow it, and with their own ways to compile.

Each call of a peer's work does `count` updates, sampling included. A peer is imported only when it is asked for.
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator

import torch
from torch import nn

import rlhub
from benchmarks import peer_buffers
from benchmarks.data import has_discrete_actions
from benchmarks.harness import Work
from benchmarks.peer_networks import BATCH, HIDDEN, Impala

WARM_UP = 5
"""Updates of each kind after which a peer has compiled, and has captured its CUDA graphs."""


@contextlib.contextmanager
def _tf32_on(device: str) -> Iterator[None]:
    """TorchRL's examples turn TF32 on. The setting is global, and must not reach the other rivals."""
    if device == "cpu":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _room_to_compile() -> contextlib.AbstractContextManager[None]:
    """The cases share a peer's functions, which torch would run eagerly after a few compilations of each."""
    return torch._dynamo.config.patch(recompile_limit=64, automatic_dynamic_shapes=False)


def torchrl(
    dataset: rlhub.Dataset, algo: str, device: str, *, compile: bool = False, graph: bool = False, count: int = 1
) -> Work:
    """As in TorchRL's examples, `compile` and the CUDA `graph` cover all of an update but its sampling."""
    from tensordict.nn import CudaGraphModule
    from torchrl.data import ReplayBuffer, TensorStorage

    from benchmarks import torchrl_algorithms

    logging.getLogger("tensordict").setLevel(logging.ERROR)
    rows = peer_buffers.with_next_action(dataset) if algo == "rebrac" else peer_buffers.usual_keys(dataset)
    buffer = ReplayBuffer(storage=TensorStorage(rows.to(device)), batch_size=BATCH)
    steps = torchrl_algorithms.steps(dataset, algo, device, capturable=graph)
    if compile or graph:
        with _tf32_on(device), _room_to_compile():
            for step in steps:  # This makes Adam's state and the loss's caches, so that one compilation serves.
                step(buffer.sample())
            if compile:
                steps = [torch.compile(step) for step in steps]
            if graph:  # A graph replays one branch, so each kind of update has its own.
                steps = [CudaGraphModule(step, warmup=WARM_UP - 1) for step in steps]
            for step in steps * WARM_UP:
                step(buffer.sample())
    turns = itertools.cycle(steps)

    def work() -> torch.Tensor:
        with _tf32_on(device):
            for step in itertools.islice(turns, count):
                loss = step(buffer.sample())
        return loss

    return work


def d3rlpy(dataset: rlhub.Dataset, algo: str, device: str, *, compile: bool = False, count: int = 1) -> Work:
    """IQL or CQL. `compile` is its `compile_graph`: torch.compile inside CUDA graphs, and nothing on a CPU."""
    from d3rlpy import algos, models

    @dataclasses.dataclass
    class ImpalaFactory(models.EncoderFactory):
        def create(self, _shape: object) -> nn.Module:
            return Impala(dataset)

        @staticmethod
        def get_type() -> str:
            return "impala"

    mlp, shared = models.VectorEncoderFactory(list(HIDDEN)), {"batch_size": BATCH, "compile_graph": compile}
    networks = {"actor_encoder_factory": mlp, "critic_encoder_factory": mlp}
    if has_discrete_actions(dataset):
        config = algos.DiscreteCQLConfig(**shared, encoder_factory=ImpalaFactory())
    elif algo == "iql":
        config = algos.IQLConfig(**shared, **networks, value_encoder_factory=mlp)
    else:  # Without the Lagrange multiplier's update, which rlhub's default does not have either.
        config = algos.CQLConfig(**shared, **networks, n_action_samples=10, alpha_learning_rate=0)
    buffer, learner = peer_buffers.d3rlpy_buffer(dataset), config.create(device=f"{device}:0")
    learner.build_with_dataset(buffer)

    def work(count: int = count) -> None:
        for _ in range(count):
            learner.update(buffer.sample_transition_batch(BATCH))

    if learner.compiled:
        with _room_to_compile():
            work(WARM_UP)
    return work


def jax(dataset: rlhub.Dataset, device: str, *, seeds: int = 1, count: int = 1) -> Work:
    """IQL, the only algorithm that is written in JAX here."""
    from benchmarks import jax_iql

    return jax_iql.updates(dataset, device, seeds=seeds, count=count)
