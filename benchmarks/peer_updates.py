"""The peers' updates, with rlhub's network sizes, their data in memory, and fused Adam where it can be chosen."""

import dataclasses

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical, ReplayBuffer, TensorStorage
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator

import rlhub
from benchmarks import peer_buffers
from benchmarks.harness import Work
from rlhub.training.io_spec import has_discrete_actions
from rlhub.training.networks.encoders import impala

BATCH, HIDDEN, ACTIONS = 256, [256, 256], 15


class Impala(nn.Module):
    """rlhub's own convolutions, in torch's default memory layout, and one hidden layer."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(impala(3), nn.Flatten(), nn.Linear(2048, 256), nn.ReLU())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames.float() / 255)


def _torchrl_loss(dataset: rlhub.Dataset, algo: str) -> nn.Module:
    if has_discrete_actions(dataset):
        network = QValueActor(nn.Sequential(Impala(), nn.Linear(256, ACTIONS)), spec=Categorical(ACTIONS))
        return objectives.DiscreteCQLLoss(network, action_space="categorical", loss_function="smooth_l1")
    (seen,), (size,) = dataset[0]["observation"].shape, dataset[0]["action"].shape

    def mlp(inputs: int, outputs: int) -> nn.Module:
        return MLP(inputs, outputs, num_cells=HIDDEN, activation_class=nn.ReLU)

    parameters = TensorDictModule(
        nn.Sequential(mlp(seen, 2 * size), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    actor = ProbabilisticActor(
        parameters, ["loc", "scale"], spec=Bounded(-1, 1, (size,)), distribution_class=TanhNormal
    )
    critic = ValueOperator(mlp(seen + size, 1), in_keys=["observation", "action"])
    if algo == "iql":
        return objectives.IQLLoss(actor, critic, ValueOperator(mlp(seen, 1)), loss_function="l2")
    return objectives.CQLLoss(actor, critic, loss_function="l2", num_random=10)


def torchrl(dataset: rlhub.Dataset, algo: str, device: str) -> Work:
    loss = _torchrl_loss(dataset, algo).to(device)
    loss.make_value_estimator(gamma=0.99, device=device)
    targets, adam = objectives.SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
    buffer = ReplayBuffer(storage=TensorStorage(peer_buffers.usual_keys(dataset).to(device)), batch_size=BATCH)

    def update() -> None:
        terms = loss(buffer.sample())
        adam.zero_grad()
        sum(value for name, value in terms.items() if name.startswith("loss") and name != "loss_actor_bc").backward()
        adam.step()
        targets.step()

    return update


def d3rlpy(dataset: rlhub.Dataset, algo: str, device: str) -> Work:
    from d3rlpy import algos, models

    @dataclasses.dataclass
    class ImpalaFactory(models.EncoderFactory):
        def create(self, _shape: object) -> nn.Module:
            return Impala()

        @staticmethod
        def get_type() -> str:
            return "impala"

    mlp = models.VectorEncoderFactory(HIDDEN)
    networks = {"actor_encoder_factory": mlp, "critic_encoder_factory": mlp, "batch_size": BATCH}
    if has_discrete_actions(dataset):
        config = algos.DiscreteCQLConfig(encoder_factory=ImpalaFactory(), batch_size=BATCH)
    elif algo == "iql":
        config = algos.IQLConfig(**networks, value_encoder_factory=mlp)
    else:  # Without the Lagrange multiplier's update, which rlhub's default does not have either.
        config = algos.CQLConfig(**networks, n_action_samples=10, alpha_learning_rate=0)
    buffer, learner = peer_buffers.d3rlpy_buffer(dataset), config.create(device=f"{device}:0")
    learner.build_with_dataset(buffer)
    return lambda: learner.update(buffer.sample_transition_batch(BATCH))
