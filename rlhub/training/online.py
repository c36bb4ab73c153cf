"""Batches for fine-tuning: part from the dataset, and part from the episodes that the policy plays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import REWARD, SEEN, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, Key, Leaves, dotted, starts_of
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.view import View
from rlhub.errors import RlhubError, UsageError
from rlhub.replay.buffer import ReplayBuffer
from rlhub.store.reader import Leaf
from rlhub.training.evaluation.rollout import PolicyPlayer, roll_out
from rlhub.training.evaluation.simulators import Simulator
from rlhub.training.evaluation.vector_envs import Outcome
from rlhub.training.feed import Feed
from rlhub.training.info_values import as_numbers
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.objective import Tensors, leaves_of
from rlhub.training.policy import Policy
from rlhub.training.preprocess import BatchRecipe

_ONLINE, _FAILED = "online", "failed_episodes"
# Far from the seeds of evaluations and of recorded data, and from those of the runs with other seeds.
_FIRST_SEED, _SEEDS_A_RUN = 2_000_000, 1_000_003
_MOST_BYTES_AT_ONCE = 64 << 20
# The updates between a failed episode and the next try, which double while it keeps failing.
_FIRST_WAIT, _LONGEST_WAIT = 10, 10_000


class EpisodeStore:
    """Whole episodes in memory, as a dataset. Its arrays double when they are full."""

    def __init__(self, spec: ObsActionSpec, like: Dataset) -> None:
        kinds = {leaf.key: (leaf.shape, leaf.dtype) for leaf in (*spec.observations, *spec.infos, *spec.actions)}
        kinds |= {REWARD: ((), "float64"), TERMINATED: ((), "bool"), TRUNCATED: ((), "bool")}
        self._arrays = {key: np.zeros((0, *shape), dtype) for key, (shape, dtype) in kinds.items()}
        self._observations, self._infos = spec.observations, spec.infos
        self._like, self._about, self.lengths, self.steps = like, view_behind(like).about, list[int](), 0

    def _rows(self, key: Key) -> int:
        """Observations have one more row after each episode."""
        return self.steps + (len(self.lengths) if key[:1] in SEEN else 0)

    def add(self, episode: Leaves) -> None:
        episode = episode | {leaf.key: as_numbers(episode[leaf.key], leaf) for leaf in self._infos}
        episode |= {leaf.key: leaf.encoded(episode[leaf.key]) for leaf in self._observations}
        for key, array in self._arrays.items():
            first, rows = self._rows(key), episode[key].reshape(-1, *array.shape[1:])
            if first + len(rows) > len(array):
                self._arrays[key] = np.zeros((2 * (first + len(rows)), *array.shape[1:]), array.dtype)
                self._arrays[key][:first] = array[:first]
            self._arrays[key][first : first + len(rows)] = rows
        self.lengths.append(len(episode[REWARD]))
        self.steps += self.lengths[-1]

    def dataset(self) -> Dataset:
        """Until it has an episode, the data that it is like stands in."""
        if not self.lengths:
            return self._like
        lengths = np.array(self.lengths)
        by_step, by_observation = Layout(starts_of(lengths)), Layout(starts_of(lengths + 1))
        columns = {
            key: Column((Leaf(array[: self._rows(key)]),), by_observation if key[:1] in SEEN else by_step)
            for key, array in self._arrays.items()
        }
        known = np.ones(len(lengths), bool)
        view = View(
            lengths=lengths, final_known=known, columns=columns, episode_columns={}, about=self._about, digest=_ONLINE
        )
        return Dataset(view)

    def state_dict(self) -> dict[str, Tensor]:
        arrays = [np.array(self.lengths, np.int64), *(array[: self._rows(key)] for key, array in self._arrays.items())]
        return {f"{_ONLINE}.{number}": torch.from_numpy(array) for number, array in enumerate(arrays)}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        lengths, *arrays = (saved[f"{_ONLINE}.{number}"].numpy() for number in range(1 + len(self._arrays)))
        self._arrays = dict(zip(self._arrays, arrays, strict=True))
        self.lengths, self.steps = lengths.tolist(), int(lengths.sum())


class OnlineFeed:
    """The policy plays a whole episode, and then takes an update for each of its steps.

    So returns and n-step targets are known for every stored step, and a resumed run goes on exactly.
    """

    is_prioritised = False

    def __init__(
        self,
        offline: Feed | None,
        store: EpisodeStore,
        recipe: BatchRecipe,
        open_simulator: Callable[[], Simulator],
        *,
        rows: int,
        seed: int,
        example: Tensors,
        most_updates: int,
        reward_limit: float,
    ) -> None:
        """Each batch has `rows` from the store. `example` is a batch with the right keys."""
        self._offline, self._store, self._recipe, self._open = offline, store, recipe, open_simulator
        self._simulator: Simulator | None = open_simulator()
        self._failures = self._failures_in_a_row = self._unplayed = 0
        """`_unplayed` counts the updates that were granted for episodes that failed."""
        self._rows, self._seed, self._example, self._reward_limit = rows, seed, example, reward_limit
        self._buffer: ReplayBuffer | None = None
        for key in example:
            if key[0] == "info" or key[:2] == ("next", "info") or key in recipe.added_keys:
                raise UsageError(f"The algorithm reads {dotted(key)}, which new episodes lack. Fine-tune another.")
        fitting = _MOST_BYTES_AT_ONCE // sum(leaf.nbytes for leaf in example.values())
        self.capacity = max(1, min(offline.capacity if offline else most_updates, fitting))
        self.gathers_on_device = bool(offline and offline.gathers_on_device)

    def example(self) -> Tensors:
        return {key: values.clone() for key, values in self._example.items()}

    def play_if_due(self, step: int, policy: Callable[[], Policy]) -> dict[str, float]:
        """Play an episode if the updates have caught up with the steps, and return its metrics.

        If the simulator fails, the episode is dropped, and its error raised. Updates can still go on for a while.
        """
        if self.available(step) > 0:
            return {}
        try:
            self._simulator = self._simulator or self._open()
            return self._play(policy(), self._simulator)
        except RlhubError:
            self.close()
            self._failures += 1
            self._failures_in_a_row += 1
            self._unplayed += min(_FIRST_WAIT * 2 ** (self._failures_in_a_row - 1), _LONGEST_WAIT)
            raise

    def _play(self, policy: Policy, simulator: Simulator) -> dict[str, float]:
        steps: list[Leaves] = []
        final: Leaves = {}

        def keep(observations: Leaves, actions: Leaves, outcome: Outcome) -> None:
            rewards = outcome.rewards.clip(-self._reward_limit, self._reward_limit)
            signals = {REWARD: rewards, TERMINATED: outcome.terminated, TRUNCATED: outcome.truncated}
            steps.append(observations | actions | signals)
            final.update(outcome.observations)

        player = PolicyPlayer([policy], deterministic=False)
        seed = (_FIRST_SEED + self._seed * _SEEDS_A_RUN + len(self._store.lengths) + self._failures) % 2**31
        played = roll_out(player, [simulator], 1, seed, policy.action_scale, keep, may_cut=True)
        player.check(final)
        episode = {key: np.concatenate([row[key] for row in steps]) for key in steps[0]}
        episode[TRUNCATED][-1] |= not episode[TERMINATED][-1]
        self._store.add(episode | {key: np.concatenate([episode[key], rows]) for key, rows in final.items()})
        self._buffer, self._failures_in_a_row = None, 0
        metrics: dict[str, Array] = {"return": played.returns, "length": played.lengths, "success": played.success}
        return {f"{_ONLINE}/{name}": values.item() for name, values in metrics.items() if not np.isnan(values).any()}

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()
            self._simulator = None

    def available(self, step: int) -> int:
        return min(self.capacity, self._store.steps + self._unplayed - step)

    def draw(self, step: int, count: int) -> Tensors:
        if self._buffer is None:
            self._buffer = self._recipe.buffer([self._store.dataset()], self._rows, rank=0, world_size=1)
            # Not the offline buffer's seed, whose numbers would choose the same places in both.
            self._buffer.load_state_dict(self._buffer.state_dict() | {"position": step, "seed": self._seed + 2**32})
        batches = [leaves_of(self._buffer.sample()) for _ in range(count)]
        drawn = {(_ONLINE, *key): torch.stack([batch[key] for batch in batches])[:, None] for key in batches[0]}
        return drawn | (self._offline.draw(step, count) if self._offline else {})

    def gather(self, drawn: Tensors) -> Tensors:
        online = {key[1:]: values for key, values in drawn.items() if key[0] == _ONLINE}
        if self._offline is None:
            return online
        offline = self._offline.gather({key: values for key, values in drawn.items() if key[0] != _ONLINE})
        return {key: torch.cat([values, online[key]], 1) for key, values in offline.items()}

    def state(self, seed: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state = self._offline.state(seed)[1] if self._offline else {}
        return self._store.state_dict(), state | {_FAILED: [self._failures, self._failures_in_a_row, self._unplayed]}

    def load_state(self, seed: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self._store.load_state_dict(tensors)
        self._failures, self._failures_in_a_row, self._unplayed = state.get(_FAILED, (0, 0, 0))
        if self._offline:
            self._offline.load_state(seed, tensors, {name: value for name, value in state.items() if name != _FAILED})
