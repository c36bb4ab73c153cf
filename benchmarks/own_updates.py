"""rlhub's side of the update benchmarks. No other benchmark knows how the trainer runs an update."""

import itertools
from contextlib import ExitStack

import torch

import rlhub
from benchmarks.harness import Work
from rlhub.training.assembly import assemble
from rlhub.training.distributed import DistributedContext
from rlhub.training.job import Job
from rlhub.training.plan import make_plan


def updates(
    dataset: rlhub.Dataset,
    algo: str,
    device: str,
    *,
    compile: bool,
    seeds: int = 1,
    count: int = 1,
    hidden_sizes: tuple[int, ...] | None = None,
    **settings: object,
) -> Work:
    """Each call does `count` updates of every seed as `train` does, sampling included, and does not wait for them.

    Without `hidden_sizes`, the networks have the algorithm's own sizes.
    """
    settings |= {"compile": compile, "eval_episodes": 0, **({"hidden_sizes": hidden_sizes} if hidden_sizes else {})}
    plan = make_plan(Job(datasets=[dataset], algo=algo, settings=settings), None)
    context = DistributedContext(torch.empty(0, device=device).device)
    updater = assemble(plan, dict.fromkeys(range(seeds)), context, ExitStack()).updater
    firsts, most = itertools.count(0, count), updater.feed.capacity

    def work() -> None:
        first = next(firsts)
        for step in range(first, first + count, most):
            updater.run(step, min(most, first + count - step))

    return work
