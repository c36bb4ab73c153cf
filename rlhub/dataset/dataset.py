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
from rlhub.core.episode import REWARD
from rlhub.core.trees import Array, Key, KeyLike, dotted, key_list
from rlhub.dataset import arguments
from rlhub.dataset.concat import concatenated
from rlhub.dataset.environments import make_env, showing
from rlhub.dataset.gather import Steps, all_keys, episode_table, scan
from rlhub.dataset.saving import d4rl_dict, save_view
from rlhub.dataset.scoring import normalized_score
from rlhub.dataset.stats import field_statistics
from rlhub.dataset.summary import known_name, size_line
from rlhub.dataset.view import View, match_keys, whole_store
from rlhub.errors import ArgumentTypeError, UsageError, check_path, import_extra, wrong_type
from rlhub.store.reader import Store

if TYPE_CHECKING:
    import gymnasium
    from tensordict import TensorDict


def _tensordict(leaves: dict[Key, Any], batch_shape: tuple[int, ...]) -> TensorDict:
    # Imported here: tensordict takes seconds to import, and opening a dataset does not need it.
    from rlhub.dataset.tensors import tensordict_of

    return tensordict_of(leaves, batch_shape)


class Dataset:
    """The steps and episodes of a store, or of a view of stores. It never changes.

    Get one from `load_dataset`, `from_episodes` or `from_arrays`. `len(ds)` counts steps, and `ds[index]` reads
    them from memory-mapped files. Methods such as `select` and `relabel` return a view, which is a `Dataset` over
    the same files.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> batch = ds[:32]
        >>> batch["observation"].shape, batch["next", "reward"].shape
        (torch.Size([32, 3]), torch.Size([32, 1]))
    """

    def __init__(self, view: View) -> None:
        self._view = view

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
        """One episode for a notebook to display: frames play as a video, and numbers are plotted.

        Args:
            episode: The episode's number. A negative one counts from the end.

        Returns:
            An object that a notebook displays as HTML.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> shown = ds.show(0)  # As a cell's last line, write only ds.show(0).
        """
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
    def fps(self) -> float | None:
        """How many steps were recorded each second, or None if the source does not say.

        Example:
            >>> import rlhub
            >>> rlhub.load_dataset("pendulum-mixed").fps is None
            True
        """
        return self._view.about.get("fps")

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

        A Box has the dtype of the stored values, and is unbounded where no bounds were declared. Bytes, and text
        whose alphabet and length were not declared, get the base class `gymnasium.Space`.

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
        """The number of episodes. `len(ds)` is the number of steps.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.select([0, 5]).num_episodes
            2
        """
        return len(self._view.lengths)

    @property
    def path(self) -> Path:
        """The store's folder, which `TensorDict.load_memmap` opens too.

        Raises:
            UsageError: This is a view or a stream, which has no folder until it is saved.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> (ds.path / "rlhub.json").is_file()
            True
        """
        if self._view.store is None or self._view.store.address:
            kind = "stream" if self._view.store else "view"
            raise UsageError(f"A {kind} has no path. Write it to a store of its own with save(path).")
        return self._view.store.path

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of `rlhub.json`, as a dict: counts, spaces, environment, licence, citation, provenance and notes.

        A view's manifest has the description of its stores, and lists no files.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.manifest["environment"]["id"]
            'Pendulum-v1'
        """
        view = self._view
        counts = {"steps": len(self), "episodes": self.num_episodes, "digest": view.digest}
        return copy.deepcopy({**view.store.manifest, **view.about} if view.store else {**view.about, **counts})

    @property
    def digest(self) -> str:
        """A SHA-256 digest, in hex, of the stored values and the view's changes, wherever the data came from.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.select([0]).digest == ds.select([0]).digest != ds.digest
            True
        """
        return self._view.digest

    def _read(self, index: Array, keys: Iterable[Key]) -> TensorDict:
        flat = Steps.at(self._view, index.reshape(-1)).read_all(keys)
        return _tensordict({key: v.reshape(index.shape + v.shape[1:]) for key, v in flat.items()}, index.shape)

    def __getitem__(self, index: Any) -> TensorDict:
        """Read steps, in their stored dtypes.

        Args:
            index: An int, a slice, an array of step numbers of any shape, or a mask with a flag for each step.

        Returns:
            A TensorDict with all of `keys`, whose batch size `B` is the shape of the index. Observations and actions
            have the shape `(*B, *space.shape)`, the reward and the flags under `next` have `(*B, 1)`, and `index`,
            `episode` and `step` have `B`. Where `next.valid` is false, the next observation is unknown, and the
            step's own stands in its place.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds[[[0, 1], [10, 11]]]["next", "observation"].shape
            torch.Size([2, 2, 3])
        """
        return self._read(arguments.positions(index, len(self), "step"), all_keys(self._view))

    def __getitems__(self, indices: Sequence[int]) -> TensorDict:
        """Lets a `DataLoader` fetch a batch with one gather."""
        return self[indices]

    def episode(self, number: int) -> TensorDict:
        """Read all steps of one episode.

        Args:
            number: The episode's number. A negative one counts from the end.

        Returns:
            A TensorDict of batch size `(T,)` for an episode of T steps, with the keys that indexing gives.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.episode(0)["action"].shape
            torch.Size([200, 1])
        """
        number = self._episode_number(number, "episode")
        start = int(self._view.starts[number])
        return self[start : start + int(self._view.lengths[number])]

    @property
    def episodes(self) -> TensorDict:
        """The episode table, as a TensorDict with a row for each episode.

        It has `start` (the first step's number), `length`, `final_known` (whether the observation after the last
        action is known), `return` if there are rewards, and any episode metadata under `info`.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.episodes["start"][:3]
            tensor([  0, 200, 400])
        """
        return _tensordict(episode_table(self._view), (self.num_episodes,))

    def select(self, episodes: Any) -> Dataset:
        """Choose episodes, without copying them.

        Args:
            episodes: A mask with a flag for each episode, a slice, or episode numbers, which may repeat.

        Returns:
            A view of those episodes, in the order given.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> best = ds.select(ds.episodes["return"].topk(10).indices)
            >>> best.num_episodes, len(best)
            (10, 2000)
        """
        return Dataset(self._view.select(arguments.positions(episodes, self.num_episodes, "episode").ravel()))

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list[Dataset]:
        """Share out whole episodes at random.

        Args:
            fractions: Each part's share of the episodes. They are positive, and add up to 1.
            seed: The same seed gives the same parts.

        Returns:
            A view for each fraction. They are disjoint, and each has at least one episode.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> train, validation = ds.select(slice(10)).split([0.8, 0.2])
            >>> train.num_episodes, validation.num_episodes
            (8, 2)
        """
        return [self.select(part) for part in arguments.shares(self.num_episodes, fractions, seed)]

    def with_column(self, name: KeyLike, values: Any) -> Dataset:
        """Add a key to the batches. To change rewards, use `relabel`.

        Args:
            name: The new key, with dots for nesting. A column that was added under this name is replaced.
            values: An array or a tensor of shape `(len(ds), ...)`, or a dict of them. It is copied into memory.

        Returns:
            A view whose batches also have that key.

        Example:
            >>> import numpy as np
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.with_column("weight", np.ones(len(ds), np.float32))[:2]["weight"]
            tensor([1., 1.])
        """
        key, leaves = arguments.new_column(self._view, name, values)
        return Dataset(self._view.with_columns(leaves, replacing=key))

    def relabel(self, reward_fn: Callable[[TensorDict], Any], *, keys: Iterable[KeyLike] | None = None) -> Dataset:
        """Compute new rewards. The function runs now, once over all steps.

        Args:
            reward_fn: Takes a TensorDict of N consecutive steps, and returns rewards of shape `(N,)` or `(N, 1)`.
            keys: The keys that the function needs, which spares reading frames. By default it gets all.

        Returns:
            A view with those rewards, and with the episodes' returns to match.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> upright = ds.relabel(lambda batch: (batch["observation"][:, 0] > 0.95).float(), keys=["observation"])
            >>> upright[:]["next", "reward"].unique()
            tensor([0., 1.])
        """
        if not callable(reward_fn):
            raise wrong_type("reward_fn", "a function from a batch to its rewards", reward_fn)
        available = all_keys(self._view)
        wanted = available if keys is None else match_keys(key_list(keys), available)
        rewards = [
            arguments.rewards(reward_fn(self._read(steps.index, wanted)), len(steps.index))
            for steps in scan(self._view, wanted)
        ]
        column = np.concatenate(rewards) if rewards else np.empty(0, np.float32)
        return Dataset(self._view.with_columns({REWARD: column}, replacing=REWARD))

    def stats(self, *, keys: Iterable[KeyLike] | None = None) -> TensorDict:
        """Statistics of numeric fields over all steps, for each dimension. They are computed once, in bounded memory.

        Args:
            keys: The fields, with dots for nesting. By default, all numeric ones but the flags, `info` and the
                frames of a stream.

        Returns:
            A TensorDict with `mean`, `std`, `min` and `max` under each field, in float64 and in the shape of one step's
            value. `std` is the population standard deviation. The reward is under both `reward` and `next.reward`.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.stats()["observation", "std"].shape
            torch.Size([3])
        """
        return _tensordict(field_statistics(self._view, keys), ())

    def to_numpy(self, *, transitions: bool = False) -> dict[str, Any]:
        """Read everything into NumPy arrays, under D4RL's names.

        Args:
            transitions: By default the result is like D4RL's `get_dataset()`, with every step. With True it is like
                `qlearning_dataset()`, without the steps that would bootstrap from an unknown next observation.

        Returns:
            A dict of arrays with N rows: `observations`, `actions`, and `rewards` and `terminals` of shape `(N,)`.
            Without `transitions` it also has `timeouts` and `infos/...`, and has `next_observations` only if all
            of them are known. Added columns keep their names.

        Raises:
            UsageError: An added column has one of those names.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> arrays = ds.select([0]).to_numpy(transitions=True)
            >>> arrays["next_observations"].shape, arrays["rewards"].shape
            ((200, 3), (200,))
        """
        return d4rl_dict(self._view, transitions=transitions)

    def to_torchrl(
        self, batch_size: int | None = None, *, keys: Iterable[KeyLike] | None = None, **options: Any
    ) -> Any:
        """Make a TorchRL replay buffer over the same files. It needs `rlhub[torchrl]`.

        Args:
            batch_size: The number of transitions in a sample.
            keys: The keys of a sample. By default, those of a transition and `episode`.
            **options: Passed on to TorchRL's `ReplayBuffer`, such as `sampler` or `transform`.

        Returns:
            A read-only `torchrl.data.ReplayBuffer`, whose samples have their floats as float32.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.to_torchrl(batch_size=32).sample()["observation"].shape
            torch.Size([32, 3])
        """
        import_extra("torchrl", extra="torchrl", purpose="to_torchrl")
        from rlhub.dataset.torchrl import replay_buffer

        return replay_buffer(self._view, keys, batch_size=batch_size, **options)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Dataset:
        """Write these episodes, added columns included, to a new store.

        Args:
            path: The folder to make.
            overwrite: Replace a store that is already there.

        Returns:
            The new store, which `load_dataset(path)` opens again.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> len(ds.select([0, 1]).save("two-episodes"))
            400
        """
        target = check_path("path", path).resolve()
        save_view(self._view, target, overwrite=overwrite)
        return open_store(target)

    def make_env(self, *, split: str = "test", **kwargs: Any) -> Any:
        """Make the environment that the data came from.

        Args:
            split: Which of Procgen's levels to play: `train`, `validation` or `test`.
            **kwargs: Passed on to `gymnasium.make`, such as `render_mode`.

        Returns:
            A `gymnasium.Env`.

        Raises:
            SimulatorError: The dataset names no environment, or it cannot be built here.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("pendulum-mixed")
            >>> ds.make_env().action_space == ds.action_space
            True
        """
        about = self._view.about
        return make_env(showing(about["environment"], about["observation_space"]), split, **kwargs)

    def normalized_score(self, returns: Any) -> Any:
        """Put returns on the scale where the dataset's reference scores are 0 and 100, as D4RL does.

        Args:
            returns: A number, or a list, an array or a tensor of undiscounted returns.

        Returns:
            Scores in the same shape. A list becomes an array.

        Raises:
            UsageError: The dataset has no reference scores.

        Example:
            >>> import rlhub
            >>> ds = rlhub.load_dataset("hopper-medium-v2")  # doctest: +SKIP
            >>> ds.normalized_score([-20.272305, 3234.3]).tolist()  # doctest: +SKIP
            [0.0, 100.0]
        """
        try:
            score = normalized_score(self._view.about["reference_scores"], returns)
        except (TypeError, ValueError) as error:
            raise wrong_type("returns", "a number, or a list, an array or a tensor of numbers", returns) from error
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
    return dataset._view  # noqa: SLF001 - The one way in, which keeps the view out of the public surface.


def view_of(dataset: Dataset, purpose: str) -> View:
    """The view behind what a user passed as a dataset, which must have steps."""
    if not isinstance(dataset, Dataset):
        raise ArgumentTypeError(f"{purpose} takes a dataset, as load_dataset returns it, not {dataset!r:.60}.")
    if not len(dataset):
        raise UsageError(f"The view has no steps, so there is nothing to {purpose}. Select at least one episode.")
    return view_behind(dataset)


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets end to end, without copying them.

    Args:
        datasets: One or more, whose fields have the same names, shapes and dtypes. An `info` field that they do not
            share is left out with a warning.

    Returns:
        A view of all their episodes, in order. Its spaces cover those of every part. Named dimensions are in the first
        one's order. Its action words keep their numbers, and new words get the next ones. Clashing names are an error.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.concat([ds.select([0]), ds.select([5, 6])]).num_episodes
        3
    """
    parts = [] if isinstance(datasets, Dataset) or not np.iterable(datasets) else list(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise ArgumentTypeError("concat takes a list of one or more datasets, as load_dataset returns them.")
    return Dataset(concatenated([view_behind(part) for part in parts]))
