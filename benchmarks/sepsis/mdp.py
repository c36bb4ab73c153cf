"""A finite MDP whose tables are known, so that any policy's value is exact. A policy is a (states, actions) table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

import rlhub


class _Draws:
    """Draws from any rows of a table of probabilities, by one search in all rows' running sums."""

    def __init__(self, table: np.ndarray) -> None:
        rows, self._outcomes = np.nonzero(table)
        sums = table.cumsum(1)
        self._edges = rows + (sums / sums[:, -1:])[rows, self._outcomes]

    def __call__(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._outcomes[np.searchsorted(self._edges, rows + rng.random(len(rows)), side="right")]


@dataclass(frozen=True)
class KnownMDP:
    """`moves` and `rewards` have the shape (states, actions, outcomes). Outcomes beyond the states end an episode."""

    starts: np.ndarray
    moves: np.ndarray
    rewards: np.ndarray

    @cached_property
    def _earned(self) -> np.ndarray:
        return (self.moves * self.rewards).sum(2)

    @cached_property
    def _outcome(self) -> _Draws:
        return _Draws(self.moves.reshape(-1, self.moves.shape[2]))

    def q(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        onward = gamma * self.moves[..., : len(self.starts)]
        system = np.eye(len(self.starts)) - np.einsum("sa,san->sn", policy, onward)
        return self._earned + onward @ np.linalg.solve(system, (policy * self._earned).sum(1))

    def value(self, policy: np.ndarray, gamma: float = 1.0) -> float:
        return float(self.starts @ (policy * self.q(policy, gamma)).sum(1))

    def play(self, policy: np.ndarray, episodes: int, seed: int) -> dict[str, np.ndarray]:
        """The steps of whole episodes under D4RL's names, with each action's probability as `p`."""
        rng, (states, actions), action_in = np.random.default_rng(seed), policy.shape, _Draws(policy)
        episode, state, steps = np.arange(episodes), rng.choice(states, episodes, p=self.starts), []
        while len(episode):
            action = action_in(state, rng)
            outcome = self._outcome(state * actions + action, rng)
            steps.append((episode, state, action, outcome))
            episode, state = episode[outcome < states], outcome[outcome < states]
        columns = np.hstack(steps)
        _, state, action, outcome = columns[:, np.argsort(columns[0], kind="stable")]
        return {
            "observations": state,
            "actions": action,
            "rewards": self.rewards[state, action, outcome],
            "terminals": outcome >= states,
            "episode_ends": outcome >= states,
            "p": policy[state, action],
        }

    def log(self, policy: np.ndarray, episodes: int, seed: int, path: Path) -> rlhub.Dataset:
        """The same as a dataset, with the probabilities in `info.p`."""
        steps, (states, actions) = self.play(policy, episodes, seed), policy.shape
        spaces = {"observation_space": Discrete(states), "action_space": Discrete(actions)}
        return rlhub.from_arrays(path, infos={"p": steps.pop("p")}, **steps, **spaces, overwrite=True)
