"""What an update does with the losses: eagerly, as one graph, and in parts."""

import copy

import pytest
import torch

import rlhub
from rlhub.training.compile import Updater, make_update
from rlhub.training.learner import Learner

from support.algorithms import ROWS, Case


def learner_and_batch(case):
    learner = Learner(copy.deepcopy(case.algorithm), case.config, ranks=1, device=torch.device("cpu"))
    learner.steps = 4
    batch = rlhub.ReplayBuffer(case.dataset, ROWS, keys=learner.batch_keys()).sample()
    return learner, batch, dict(batch.flatten_keys().exclude("index").items())


def test_an_update_is_adam_with_a_cosine_actor_and_polyak_targets(tmp_path):
    case = Case(tmp_path, "iql", learning_rate=0.01, target_rate=0.25, target_every=2)
    (learner, _, tensors), twin = learner_and_batch(case), case.algorithm
    actor, others = (torch.optim.Adam(group.parameters, 0.01) for group in twin.groups())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(actor, 4)
    for step in range(1, 5):
        learner.update(tensors, {}, True)
        twin.zero_grad()
        sum(term for name, term in twin.terms(learner.batch(tensors), {}, True).items() if "loss" in name).backward()
        actor.step(), others.step(), cosine.step()
        for trailing, leading in zip(twin.target_critic.parameters(), twin.critic.parameters(), strict=True):
            trailing.data = 0.75 * trailing + 0.25 * leading.data if step % 2 == 0 else trailing.data
        torch.testing.assert_close(learner.algorithm.state_dict(), twin.state_dict())


def test_the_actor_and_the_targets_move_every_second_update(tmp_path):
    learner, batch, _ = learner_and_batch(Case(tmp_path, "td3bc"))
    updater = Updater(learner, seed=0)
    for step, moving in enumerate([{"critic"}, {"critic", "actor", "target_actor", "target_critic"}]):
        before = copy.deepcopy(learner.algorithm.state_dict())
        updater(batch, step)
        assert {
            name.partition(".")[0]
            for name, now in learner.algorithm.state_dict().items()
            if (now != before[name]).any()
        } == moving


@pytest.mark.parametrize(
    ("algo", "discrete", "parts"),
    [
        ("bc", False, 1),
        ("iql", False, 1),
        ("iql", True, 2),
        ("cql", False, 2),
        ("cql", True, 1),
        ("td3bc", False, 1),
        ("rebrac", False, 1),
    ],
)
def test_one_graph_and_parts_give_the_eager_update(tmp_path, algo, discrete, parts):
    case = Case(
        tmp_path, algo, discrete=discrete, **({"lagrange_threshold": 1.0} if (algo, discrete) == ("cql", False) else {})
    )
    (eager, _, tensors), (traced, _, _) = learner_and_batch(case), learner_and_batch(case)
    graph = make_update(traced, parts=parts, backend="aot_eager")
    for step in range(1, 5):
        is_full = step % case.algorithm.delay == 0
        assert graph(tensors, case.noise, is_full) == eager.update(tensors, case.noise, is_full)
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(traced.sums, eager.sums, atol=1e-4, rtol=1e-4)
