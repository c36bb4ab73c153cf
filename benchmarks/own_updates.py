"""rlhub's side of the update benchmarks. No other benchmark knows how the trainer runs an update."""

import itertools

import torch

import rlhub
from benchmarks.data import has_discrete_actions
from benchmarks.harness import Work
from rlhub.training.algorithms import algorithm_class
from rlhub.training.compile import Updater
from rlhub.training.io_spec import task_of
from rlhub.training.learner import Learner


def updates(
    dataset: rlhub.Dataset,
    algo: str,
    device: str,
    *,
    compile: bool,
    seeds: int = 1,
    count: int = 1,
    hidden_sizes: tuple[int, ...] | None = None,
) -> Work:
    """Each call does `count` updates of every seed, sampling included, and does not wait for the device.

    Without `hidden_sizes`, the networks have the algorithm's own sizes.
    """
    kind = algorithm_class(algo, is_discrete=has_discrete_actions(dataset))
    config = kind.Config(hidden_sizes=hidden_sizes) if hidden_sizes else kind.Config()
    task, updaters = task_of(dataset, config), []
    for seed in range(seeds):
        learner = Learner(kind(task, config), config, ranks=1, device=torch.device(device))
        learner.steps = 1_000_000
        updaters.append(Updater(learner, seed=seed, compile=compile))
    buffer = rlhub.ReplayBuffer(dataset, config.batch_size, keys=learner.batch_keys(), device=device)
    steps = itertools.count()

    def work() -> None:
        for step in itertools.islice(steps, count):
            for updater in updaters:
                updater(buffer.sample(), step)

    return work
