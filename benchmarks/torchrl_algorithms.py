"""Each algorithm in TorchRL's modules, with rlhub's network sizes and fused Adam."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, Actor, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator

import rlhub
from benchmarks.data import has_discrete_actions
from benchmarks.peer_networks import HIDDEN, REBRAC_HIDDEN, Impala

GAMMA, TARGET_RATE = 0.99, 0.005

Step = Callable[[TensorDictBase], Tensor]
"""One update on a batch. It returns its loss."""


class ReBRACLoss(objectives.LossModule):
    """TorchRL has no loss for ReBRAC. This one has the two methods of `TD3BCLoss`, and reads the next action."""

    PENALTY = 0.05

    actor: TensorDictModule
    critic: TensorDictModule
    actor_params: TensorDictBase
    critic_params: TensorDictBase
    target_actor_params: TensorDictBase
    target_critic_params: TensorDictBase

    def __init__(self, actor: TensorDictModule, critic: TensorDictModule) -> None:
        super().__init__()
        self.convert_to_functional(actor, "actor", create_target_params=True)
        self.convert_to_functional(critic, "critic", expand_dim=2, create_target_params=True)

    def _act(self, parameters: TensorDictBase, observation: Tensor) -> Tensor:
        with parameters.to_module(self.actor, preserve_module_state=False):
            return self.actor(observation)

    def _twin_q(self, parameters: TensorDictBase, observation: Tensor, action: Tensor) -> Tensor:
        def q(member: TensorDictBase) -> Tensor:
            with member.to_module(self.critic, preserve_module_state=False):
                return self.critic(observation, action)

        return torch.vmap(q)(parameters)

    def _penalty(self, action: Tensor, recorded: Tensor) -> Tensor:
        return self.PENALTY * (action - recorded).square().sum(-1, keepdim=True)

    def qvalue_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        after = batch["next"]
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(after["action"])).clamp(-0.5, 0.5)
            action = (self._act(self.target_actor_params, after["observation"]) + noise).clamp(-1, 1)
            next_q = self._twin_q(self.target_critic_params, after["observation"], action).amin(0)
            backup = after["reward"] + GAMMA * ~after["terminated"] * (next_q - self._penalty(action, after["action"]))
        q = self._twin_q(self.critic_params, batch["observation"], batch["action"])
        return (q - backup).square().sum(0).mean(), {}

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        action = self._act(self.actor_params, batch["observation"])
        q = self._twin_q(self.critic_params.detach(), batch["observation"], action).amin(0)
        return (self._penalty(action, batch["action"]) - q / q.detach().abs().mean()).mean(), {}


def _mlp(inputs: int, outputs: int, hidden: Sequence[int] = HIDDEN, **options: Any) -> nn.Module:
    return MLP(inputs, outputs, num_cells=list(hidden), activation_class=nn.ReLU, **options)


def _critic(inputs: int, hidden: Sequence[int] = HIDDEN, **options: Any) -> TensorDictModule:
    return ValueOperator(_mlp(inputs, 1, hidden, **options), in_keys=["observation", "action"])


def _deterministic_actor(seen: int, size: int, hidden: Sequence[int] = HIDDEN) -> TensorDictModule:
    return Actor(nn.Sequential(_mlp(seen, size, hidden), nn.Tanh()))


def _gaussian_actor(seen: int, size: int, device: str) -> TensorDictModule:
    network = nn.Sequential(_mlp(seen, 2 * size), NormalParamExtractor())
    # As numbers, the bounds would be copied from the host in every update, which a CUDA graph cannot hold.
    bounds = {"low": torch.full((size,), -1.0, device=device), "high": torch.ones(size, device=device)}
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (size,), device=device),
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
    )


def _loss(dataset: rlhub.Dataset, algo: str, device: str) -> objectives.LossModule:
    if has_discrete_actions(dataset):
        encoder, actions = Impala(dataset), dataset.manifest["action_space"]["n"]
        network = QValueActor(nn.Sequential(encoder, nn.Linear(encoder.size, actions)), spec=Categorical(actions))
        return objectives.DiscreteCQLLoss(network, action_space="categorical", loss_function="smooth_l1")
    (seen,), (size,) = dataset[0]["observation"].shape, dataset[0]["action"].shape
    if algo == "rebrac":
        norms = {"norm_class": nn.LayerNorm, "norm_kwargs": [{"normalized_shape": width} for width in REBRAC_HIDDEN]}
        return ReBRACLoss(_deterministic_actor(seen, size, REBRAC_HIDDEN), _critic(seen + size, REBRAC_HIDDEN, **norms))
    critic = _critic(seen + size)
    if algo == "td3bc":
        return objectives.TD3BCLoss(_deterministic_actor(seen, size), critic, bounds=(-1.0, 1.0), loss_function="l2")
    actor = _gaussian_actor(seen, size, device)
    if algo == "iql":
        return objectives.IQLLoss(actor, critic, ValueOperator(_mlp(seen, 1)), loss_function="l2")
    return objectives.CQLLoss(actor, critic, loss_function="l2", num_random=10)


def _descend(adam: torch.optim.Adam, loss: Tensor) -> Tensor:
    adam.zero_grad()
    loss.backward()
    adam.step()
    return loss.detach()


def steps(dataset: rlhub.Dataset, algo: str, device: str, *, capturable: bool) -> list[Step]:
    """The kinds of update, to be taken in turns. An algorithm whose actor is delayed has two."""
    loss = _loss(dataset, algo, device).to(device)
    if algo != "rebrac":
        loss.make_value_estimator(gamma=GAMMA, device=device)
    targets = objectives.SoftUpdate(loss, tau=TARGET_RATE)

    def adam(parameters: Iterable[Tensor]) -> torch.optim.Adam:
        return torch.optim.Adam(parameters, 3e-4, fused=True, capturable=capturable)

    if algo in ("td3bc", "rebrac"):
        learnt = {name: weights for name, weights in loss.named_parameters() if weights.requires_grad}
        actor_adam = adam(weights for name, weights in learnt.items() if name.startswith("actor"))
        critic_adam = adam(weights for name, weights in learnt.items() if not name.startswith("actor"))

        def critic_step(batch: TensorDictBase) -> Tensor:
            return _descend(critic_adam, loss.qvalue_loss(batch)[0])

        def critic_and_actor_step(batch: TensorDictBase) -> Tensor:
            total = critic_step(batch) + _descend(actor_adam, loss.actor_loss(batch)[0])
            targets.step()
            return total

        return [critic_step, critic_and_actor_step]

    joint_adam = adam(loss.parameters())

    def step(batch: TensorDictBase) -> Tensor:
        terms = [value for name, value in loss(batch).items() if name.startswith("loss") and name != "loss_actor_bc"]
        total = _descend(joint_adam, sum(terms))
        targets.step()
        return total

    return [step]
