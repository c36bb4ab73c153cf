"""`Dataset`: what users hold."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import FINAL_INFO, INFO, NEXT, REWARD, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, Key, KeyLike, dotted, key_list
from rlhub.dataset import arguments
from rlhub.dataset.concat import concatenated
from rlhub.dataset.environments import make_env, normalized_score
from rlhub.dataset.gather import Steps, all_keys, scan
from rlhub.dataset.saving import d4rl_dict, write_view
from rlhub.dataset.stats import column_statistics
from rlhub.dataset.summary import known_name, size_line
from rlhub.dataset.view import View, match_keys, whole_store
from rlhub.errors import UsageError, import_extra
from rlhub.store.reader import Store
from rlhub.store.staging import new_store

if TYPE_CHECKING:
    import gymnasium
    from tensordict import TensorDict


def _tensordict(leaves: dict[Key, Any], batch_shape: tuple[int, ...]) -> TensorDict:
    # Imported here: tensordict takes seconds to import, and opening a dataset does not need it.
    from rlhub.dataset.tensors import tensordict_of

    return tensordict_of(leaves, batch_shape)


class Dataset:
    """The steps and episodes of a store, or of a view of stores. It never changes.

    Get one from `load_dataset`, `from_episodes` or `from_arrays`.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._statistics: dict[Key, dict[str, Array]] = {}

    def __len__(self) -> int:
        return self._view.size

    def __repr__(self) -> str:
        about = self._view.about
        name = about["provenance"].get("name")
        kind = f"{'' if self._view.store else 'view of '}{name}: " if name else ""
        return (
            f"Dataset({kind}{size_line(len(self), self.num_episodes)}, observation "
            f"{spaces.summary(about['observation_space'])}, action {spaces.summary(about['action_space'])})"
        )

    def _repr_html_(self) -> str:
        from rlhub.reporting.notebook import summary

        return str(summary(self._view))

    def show(self, episode: int = 0) -> object:
        """One episode for a notebook to display: frames play as a film, and numbers are plotted."""
        from rlhub.reporting import notebook

        return notebook.Shown(notebook.episode(self._view, self._episode_number(episode, "show")))

    def _episode_number(self, number: int, method: str) -> int:
        index = arguments.positions(number, self.num_episodes, "episode")
        if index.ndim:
            raise UsageError(f"{method}() takes one number. For several episodes use select().")
        return int(index)

    @property
    def name(self) -> str | None:
        """The id or name of the source, or for your own data the name of the store's folder.

        A view keeps its source's name. A concatenation, and an unsaved view of your own data, have None.

        Example:
            >>> import rlhub
            >>> rlhub.load_dataset("pendulum-mixed").name
            'pendulum-mixed'
        """
        return known_name(self._view)

    @property
    def keys(self) -> list[str]:
        """The keys that a batch can have, with dots for nesting, as `ReplayBuffer(keys=...)` takes them.

        Indexing gives all of them. In a batch, `"next.reward"` is read as `batch["next", "reward"]`. Samplers
        may add keys of their own, such as `mask` and `goal`.

        Example:
            >>> import rlhub
            >>> rlhub.load_dataset("pendulum-mixed").keys[:4]
            ['observation', 'action', 'next.observation', 'next.reward']
        """
        return [dotted(key) for key in all_keys(self._view)]

    @cached_property
    def observation_space(self) -> gymnasium.Space[Any]:
        """The Gymnasium space of one observation: the declared one, or else one that was taken from the data.

        A Box has the dtype of the stored values, and is unbounded where no bounds were declared. Text and bytes
        get the base class `gymnasium.Space`, since a store keeps neither their alphabet nor a length limit.

        Example:
            >>> import rlhub
            >>> rlhub.load_dataset("pendulum-mixed").observation_space.shape
            (3,)
        """
        return spaces.to_gymnasium(self._view.about["observation_space"])

    @cached_property
    def action_space(self) -> gymnasium.Space[Any] | None:
        """The Gymnasium space of one action, found as `observation_space` is. It is None without actions.

        Example:
            >>> import rlhub
            >>> rlhub.load_dataset("pendulum-mixed").action_space
            Box(-2.0, 2.0, (1,), float32)
        """
        space = self._view.about["action_space"]
        return None if space is None else spaces.to_gymnasium(space)

    @property
    def num_episodes(self) -> int:
        return len(self._view.lengths)

    @property
    def path(self) -> Path:
        """The store's folder, which `TensorDict.load_memmap` opens too."""
        if self._view.store is None:
            raise UsageError("A view has no path. Write it to a store of its own with save(path).")
        return self._view.store.path

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of `rlhub.json`. A view's has the description of its stores, and lists no files."""
        view = self._view
        counts = {"steps": len(self), "episodes": self.num_episodes, "digest": view.digest}
        return copy.deepcopy(dict(view.store.manifest) if view.store else {**view.about, **counts})

    @property
    def digest(self) -> str:
        """Identifies the values and the view, wherever they came from."""
        return self._view.digest

    def _read(self, index: Array, keys: Iterable[Key]) -> TensorDict:
        steps = Steps.at(self._view, index.reshape(-1))
        flat = {key: steps.read(key) for key in keys}
        return _tensordict({key: v.reshape(index.shape + v.shape[1:]) for key, v in flat.items()}, index.shape)

    def __getitem__(self, index: Any) -> TensorDict:
        """The steps at an int, a slice, an array of any shape or a mask, in their stored dtypes."""
        return self._read(arguments.positions(index, len(self), "step"), all_keys(self._view))

    def __getitems__(self, indices: Sequence[int]) -> TensorDict:
        """Lets a `DataLoader` fetch a batch with one gather."""
        return self[indices]

    def episode(self, number: int) -> TensorDict:
        """All steps of one episode."""
        number = self._episode_number(number, "episode")
        start = int(self._view.starts[number])
        return self[start : start + int(self._view.lengths[number])]

    @property
    def episodes(self) -> TensorDict:
        """The episode table: `start`, `length`, `return`, `final_known`, and the source's facts in `info`."""
        view, numbers = self._view, np.arange(self.num_episodes)
        table = {"start": view.starts, "length": view.lengths, "final_known": view.final_known}
        leaves: dict[Key, Array] = {(name,): values.copy() for name, values in table.items()}
        for key, column in view.episode_columns.items():
            if key[:1] != FINAL_INFO:
                leaves[key] = column.per_episode(numbers)
        return _tensordict(leaves, numbers.shape)

    def select(self, episodes: Any) -> Dataset:
        """A view of some episodes, given as a mask, a slice or their numbers."""
        return Dataset(self._view.select(arguments.positions(episodes, self.num_episodes, "episode").ravel()))

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Dataset]:
        """Disjoint views that share out the episodes at random. Each gets at least one."""
        return [self.select(part) for part in arguments.shares(self.num_episodes, fractions, seed)]

    def with_column(self, name: KeyLike, values: Any) -> Dataset:
        """A view whose batches have one more key. `values` has a row a step, and may be nested."""
        key, leaves = arguments.new_column(self._view, name, values)
        return Dataset(self._view.with_columns(leaves, replacing=key))

    def relabel(self, reward_fn: Callable[[TensorDict], Any], *, keys: Iterable[KeyLike] | None = None) -> Dataset:
        """A view with the rewards that `reward_fn` gives for batches of steps. It runs now, and only once.

        `keys` limits what is read for it, which spares reading frames.
        """
        available = all_keys(self._view)
        wanted = available if keys is None else match_keys(key_list(keys), available)
        rewards = [
            arguments.rewards(reward_fn(self._read(steps.index, wanted)), len(steps.index))
            for steps in scan(self._view, wanted)
        ]
        column = np.concatenate(rewards) if rewards else np.empty(0, np.float32)
        return Dataset(self._view.with_columns({REWARD: column}, replacing=REWARD))

    def stats(self, *, keys: Iterable[KeyLike] | None = None) -> TensorDict:
        """`mean`, `std`, `min` and `max` over the steps, for each numeric field, as in `["action", "std"]`."""
        numeric = {
            key: key
            for key, column in self._view.columns.items()
            if column.dtype.kind in "biuf" and key not in (TERMINATED, TRUNCATED)
        }
        if REWARD in numeric:
            numeric[NEXT + REWARD] = REWARD
        names = [key for key in numeric if key[:1] != INFO] if keys is None else match_keys(key_list(keys), numeric)
        for key in {numeric[name] for name in names} - self._statistics.keys():
            self._statistics[key] = column_statistics(self._view, key)
        found = {(*name, kind): v.copy() for name in names for kind, v in self._statistics[numeric[name]].items()}
        return _tensordict(found, ())

    def to_numpy(self, *, transitions: bool = False) -> dict[str, Any]:
        """D4RL's `get_dataset()`, with every row, or with `transitions` its `qlearning_dataset()`."""
        return d4rl_dict(self._view, transitions=transitions)

    def to_torchrl(
        self, batch_size: int | None = None, *, keys: Iterable[KeyLike] | None = None, **options: Any
    ) -> Any:
        """A TorchRL `ReplayBuffer` over the same files. `options`, such as `sampler`, are passed to it."""
        import_extra("torchrl", extra="torchrl", purpose="to_torchrl")
        from rlhub.dataset.torchrl import replay_buffer

        return replay_buffer(self._view, keys, batch_size=batch_size, **options)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Dataset:
        """Write these episodes, added columns included, to a new store, and open it."""
        target, view = Path(path).expanduser().resolve(), self._view
        provenance = view.about["provenance"]
        if view.store is None:
            provenance = {"made_by": "save", "view": view.digest, "view_of": provenance}
        with new_store(target, overwrite=overwrite) as folder:
            write_view(folder, view, provenance)
        return open_store(target)

    def make_env(self, *, split: str = "test", **kwargs: Any) -> Any:
        """The Gymnasium environment that the data came from. `split` chooses Procgen's levels."""
        return make_env(self._view.about["environment"], split, **kwargs)

    def normalized_score(self, returns: Any) -> Any:
        """Raw returns on the scale where the dataset's reference scores are 0 and 100."""
        score = normalized_score(self._view.about["reference_scores"], returns)
        if score is None:
            name = self._view.about["provenance"].get("name", "this dataset")
            raise UsageError(
                f"A normalised score is not available: {name} has no reference scores. Report raw returns."
            )
        return score


def open_store(path: Path) -> Dataset:
    return Dataset(whole_store(Store(path)))


def view_behind(dataset: Dataset) -> View:
    """A dataset's episode index and columns, for rlhub's other packages."""
    return dataset._view


def view_of(dataset: Dataset, purpose: str) -> View:
    """The view behind what a user passed as a dataset, which must have steps."""
    if not isinstance(dataset, Dataset):
        raise UsageError(f"{purpose} takes a dataset, as load_dataset returns it, not {dataset!r:.60}.")
    if not len(dataset):
        raise UsageError(f"The view has no steps, so there is nothing to {purpose}. Select at least one episode.")
    return view_behind(dataset)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """A view of several datasets end to end. They must have the same fields."""
    parts = [] if isinstance(datasets, Dataset) else list(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise UsageError("concat takes a list of one or more datasets, as load_dataset returns them.")
    return Dataset(concatenated([view_behind(part) for part in parts]))
