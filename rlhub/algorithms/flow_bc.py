"""Behaviour cloning by flow matching, on chunks of actions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhub.algorithms import (
    Algorithm,
    Batch,
    ChunkConfig,
    Chunks,
    Count,
    FanIn,
    FlowActor,
    Metrics,
    NotNegative,
    ObsActionSpec,
    Offsets,
    ParamGroup,
    PolicyInput,
    Positive,
    Sizes,
    State,
)


@dataclass(frozen=True, kw_only=True)
class FlowBCConfig(ChunkConfig):
    action_chunk: Count = 8
    hidden_sizes: Sizes = (256, 256, 256)
    learning_rate: Positive = 1e-3
    weight_decay: NotNegative = 0.01
    rate_decays: bool = True
    flow_steps: Count = 10
    """How many Euler steps turn noise into a chunk."""
    noise_scale: Positive = 0.2
    """The noise's standard deviation, where actions run from -1 to 1. Demonstrations differ by much less than 1."""
    relative_actions: bool | None = None
    """Learn a chunk as its difference from a linear guess at its first action. By default, unless there are frames.

    Where actions are target positions, the guess is about where the robot is, so a move looks the same everywhere.
    """
    mask_padding: bool = True
    """Leave the actions past an episode's end out of the loss. Otherwise they teach the policy to hold its last one."""


class FlowBC(Algorithm):
    """Flow matching (Lipman et al., arXiv:2210.02747), which keeps apart the ways of acting that a mean would blur."""

    name = "flow_bc"
    Config = FlowBCConfig
    config: FlowBCConfig
    action_kinds = ("continuous",)
    always_samples = True
    hidden_sizes_for_frames = None

    def __init__(self, spec: ObsActionSpec, config: FlowBCConfig) -> None:
        super().__init__(spec, config)
        self.chunks = Chunks(spec, config)
        self.flow = FlowActor(
            spec,
            config,
            chunk=config.action_chunk,
            steps=config.flow_steps,
            noise_scale=config.noise_scale,
            init=FanIn(),
        )
        self.guess = None
        if config.relative_actions or (config.relative_actions is None and not spec.has_frames):
            self.guess = nn.Linear(self.flow.network.feature_size, spec.action_size)
            for parameter in self.guess.parameters():
                nn.init.zeros_(parameter)

    def idle_settings(self) -> dict[str, str]:
        idle = {"gamma": "cloning reads no rewards"}
        if self.chunks.length == 1:
            idle["mask_padding"] = "a chunk of one action is never padded"
        return idle

    def sampler(self) -> Offsets | None:
        return self.chunks.sampler()

    def param_groups(self) -> list[ParamGroup]:
        return [ParamGroup(self.parameters(), self.config.learning_rate, cosine_schedule=self.config.rate_decays)]

    def use_micro_batches(self) -> bool:
        return self.spec.has_frames

    def _origin(self, features: Tensor) -> Tensor | float:
        """What a chunk is measured from: the guess, once for each of its actions."""
        return 0.0 if self.guess is None else self.guess(features[0].detach()).repeat(1, self.chunks.length)

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.flow.encode(batch.observation)
        moves = self.chunks.actions(batch) - self._origin(features)
        errors = self.flow.errors(features, moves.detach(), batch.noise)
        errors = self.chunks.mean(batch, errors) if self.config.mask_padding else errors.mean(-1)
        losses = {"flow_loss": batch.mean(errors)}
        if self.guess is not None:
            losses["guess_loss"] = batch.mean(moves[:, : self.spec.action_size].square().mean(-1))
        return torch.stack(list(losses.values())).sum(), {**losses, "priority": errors}

    def initial_state(self, rows: int) -> State:
        return self.chunks.initial_state(rows)

    def act(self, inputs: PolicyInput) -> tuple[Tensor, State]:
        def choose() -> Tensor:
            features = self.flow.encode(inputs.observation)
            shape = (features.shape[1], self.chunks.size)
            start = features.new_zeros(shape) if inputs.deterministic else inputs.noise.normal(shape)
            return self.flow.integrate(features, start, origin=self._origin(features))

        return self.chunks.act(inputs, choose)
