"""What an update does with the loss: the optimisers, the targets, the averages and micro-batches."""

import copy

import pytest
import torch

import rlhub
from rlhub.algorithms import BC, Batch, Noise
from rlhub.training.networks.scalers import Scalers
from rlhub.training.objective import leaves_of

from support.training import TINY, assert_alike, frames, loop_of, weights


def by_torch(dataset, twin, steps, *, clip=None, warmup=0, decay=0.0):
    """The same updates with torch's own optimisers and schedules. It yields after each."""
    groups = [list(group.params) for group in twin.param_groups()]
    optimizers = [torch.optim.AdamW(params, 0.01, weight_decay=decay) for params in groups]
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD(groups[0], 0.01), steps)
    buffer = rlhub.ReplayBuffer(dataset, 16, keys=["observation", "action", "next", "next.discount"])
    for step in range(1, steps + 1):
        twin.zero_grad()
        batch = Batch(leaves_of(buffer.sample()), Scalers(twin.spec, 1), Noise(torch.tensor([0, 0])), True)
        twin.losses(batch)[0].backward()
        for params, optimizer, lr in zip(groups, optimizers, (cosine.get_last_lr()[0], 0.01), strict=True):
            if clip:
                torch.nn.utils.clip_grad_norm_(params, clip)
            optimizer.param_groups[0]["lr"] = lr * min(1, step / (warmup or 1))
            optimizer.step()
        cosine.optimizer.zero_grad(), cosine.optimizer.step(), cosine.step()
        for trailing, leading in zip(twin.target_critic.parameters(), twin.critic.parameters(), strict=True):
            trailing.data = 0.75 * trailing + 0.25 * leading.data if step % 2 == 0 else trailing.data
        yield step


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("clip", "warmup", "decay"), [(None, 0, 0.0), (0.5, 3, 0.5)])
def test_an_update_is_adamw_with_its_schedule_and_polyak_targets(pendulum, monkeypatch, backend, clip, warmup, decay):
    monkeypatch.setattr("rlhub.training.compile.BACKEND", backend)
    settings = {"max_grad_norm": clip, "warmup_steps": warmup, "weight_decay": decay, "compile": bool(backend)}
    loop = loop_of(pendulum, "iql", steps=5, learning_rate=0.01, target_rate=0.25, target_every=2, **settings)
    twin = copy.deepcopy(loop.learner.algorithm)
    for step in by_torch(pendulum, twin, 5, clip=clip, warmup=warmup, decay=decay):
        loop.updater.run(step - 1, 1)
        torch.testing.assert_close(loop.learner.algorithm.state_dict(), twin.state_dict())


def test_the_actor_and_the_targets_move_every_second_update(pendulum):
    loop = loop_of(pendulum, "td3bc")
    for step, moving in enumerate([{"critic"}, {"critic", "actor", "target_actor", "target_critic"}]):
        before = copy.deepcopy(loop.learner.algorithm.state_dict())
        loop.updater.run(step, 1)
        now = loop.learner.algorithm.state_dict()
        assert {name.partition(".")[0] for name in now if (now[name] != before[name]).any()} == moving


def test_a_policy_acts_with_the_averaged_weights(pendulum, tmp_path):
    loop = loop_of(pendulum, "bc", learning_rate=0.1)
    expected = copy.deepcopy(loop.learner.algorithm.state_dict())
    for step in range(1, 7):
        loop.updater.run(step - 1, 1)
        decay, now = min(0.3, (1 + step) / (10 + step)), loop.learner.algorithm.state_dict()
        expected = {name: decay * expected[name] + (1 - decay) * now[name] for name in now}
    run = rlhub.train(pendulum, "bc", steps=6, learning_rate=0.1, ema_decay=0.3, out=tmp_path / "run", **TINY)
    assert weights(run) == weights(rlhub.train(pendulum, "bc", steps=6, learning_rate=0.1, **TINY))
    for policy in (run.policy, rlhub.load_policy(tmp_path / "run")):
        torch.testing.assert_close(policy._algorithm.state_dict(), expected)


def test_micro_batches_give_the_whole_batchs_update(tmp_path, monkeypatch):
    dataset, settings = frames(tmp_path / "store"), TINY | {"batch_size": 128, "steps": 2}
    options = {"sampler": rlhub.samplers.Prioritized()}
    assert loop_of(dataset, "cql", batch_size=128).updater._micro_batches == 2
    in_parts = rlhub.train(dataset, "cql", **options, **settings)
    monkeypatch.setattr("rlhub.training.updater._MICRO_BATCH_ROWS", 128)
    assert_alike(in_parts, rlhub.train(dataset, "cql", **options, **settings), 1e-4)


def test_a_subclass_with_its_own_loss_takes_whole_batches(tmp_path):
    class Contrastive(BC):
        def losses(self, batch):
            assert len(batch.action) == 128
            return super().losses(batch)

    assert rlhub.train(frames(tmp_path / "store"), Contrastive, steps=1, **TINY | {"batch_size": 128}).metrics
