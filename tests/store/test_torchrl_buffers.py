"""rlhub's data in TorchRL's buffers and losses."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import data, modules, objectives

import rlhub


def test_to_torchrl_is_a_real_buffer(ds):
    buffer = ds.to_torchrl(batch_size=4, sampler=data.SamplerWithoutReplacement())
    assert isinstance(buffer, data.ReplayBuffer)
    epoch = torch.cat(list(buffer))
    assert sorted(epoch["index"].tolist()) == [n for n in range(14) if n != 8]
    assert (epoch == ds[epoch["index"]].select(*epoch.keys(True, True))).all()
    windows = ds.to_torchrl(batch_size=8, sampler=data.SliceSampler(slice_len=2, traj_key="episode")).sample()
    assert (windows["episode"][::2] == windows["episode"][1::2]).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["IQL", "CQL", "TD3BC", "SAC", "DQN"])
def test_torchrl_losses_take_batches_unchanged(name):
    ds = rlhub.load_dataset("cartpole-mixed" if name == "DQN" else "pendulum-mixed", max_episodes=1)
    spec, critic = data.Bounded(-2, 2, (1,)), modules.ValueOperator(modules.MLP(4, 1), ["observation", "action"])
    head = TensorDictModule(
        torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    actor = modules.ProbabilisticActor(head, ["loc", "scale"], spec=spec, distribution_class=modules.TanhNormal)
    loss = {
        "IQL": lambda: objectives.IQLLoss(actor, critic, modules.ValueOperator(modules.MLP(3, 1))),
        "CQL": lambda: objectives.CQLLoss(actor, critic),
        "SAC": lambda: objectives.SACLoss(actor, critic),
        "TD3BC": lambda: objectives.TD3BCLoss(modules.Actor(torch.nn.Linear(3, 1)), critic, action_spec=spec),
        "DQN": lambda: objectives.DQNLoss(
            modules.QValueActor(torch.nn.Linear(4, 2), spec=data.Categorical(2)), action_space="categorical"
        ),
    }[name]()
    for buffer in (rlhub.ReplayBuffer(ds, batch_size=8), ds.to_torchrl(batch_size=8)):
        total = sum(value for key, value in loss(buffer.sample()).items() if key.startswith("loss"))
        total.backward()
        assert total.isfinite()
