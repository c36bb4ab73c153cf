"""A view: an episode index and the columns behind it. Every operation gives a new one, and copies no step."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, FINAL_INFO, INFO, INFO_INPUTS, OBSERVATION, REWARD, TERMINATED, TRUNCATED
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key, KeyLike, Leaves, covers, dotted, keys_by_name, starts_of
from rlhub.core.wording import listed
from rlhub.dataset.columns import Column, Columns, Layout, selected
from rlhub.dataset.old_entries import corrected, entry_of
from rlhub.errors import UsageError, did_you_mean
from rlhub.store.manifest import About, digest_of
from rlhub.store.reader import Leaf, Store

RETURN: Key = ("return",)
_OWN_GROUPS = {key[0] for key in (OBSERVATION, ACTION, REWARD, TERMINATED, TRUNCATED, INFO, INFO_INPUTS)}


def index_dtype(size: int) -> type[np.signedinteger[Any]]:
    """The smaller integer type that can count this far. Tables with a row a step use it."""
    return np.int32 if size < 2**31 else np.int64


@dataclass(frozen=True, eq=False, kw_only=True)
class View:
    lengths: Array
    final_known: Array
    columns: Columns
    """A row a step. Observations have one more after each episode."""
    episode_columns: Columns
    about: About
    """The manifest's description of the data: spaces, environment, licence, provenance and notes."""
    digest: str
    store: Store | None = None
    """Set only if this is one whole store, unchanged."""
    starts: Array = field(init=False)
    size: int = field(init=False)
    xp: ClassVar[Any] = np
    """The array functions that the gather uses. A copy of the view on a device has torch's, under NumPy's names."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", starts_of(self.lengths))
        object.__setattr__(self, "size", int(self.lengths.sum()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (whole_store, (self.store,)) if self.store else super().__reduce_ex__(protocol)

    @property
    def added_keys(self) -> list[Key]:
        return [key for key in self.columns if key[0] not in _OWN_GROUPS]

    def keys_under(self, group: Key) -> list[Key]:
        return [key for key in self.columns if key[: len(group)] == group]

    @property
    def frame_keys(self) -> list[Key]:
        observed = ((key, self.columns[key]) for key in self.keys_under(OBSERVATION))
        return [key for key, column in observed if is_image(column.dtype, column.row_shape)]

    def _changed(self, change: list[Any], **fields: Any) -> "View":
        return replace(self, digest=digest_of([self.digest, *change]), store=None, **fields)

    def select(self, episodes: Array) -> "View":
        return self._changed(
            ["select", _fingerprint(episodes.astype("<i8"))],
            lengths=self.lengths[episodes],
            final_known=self.final_known[episodes],
            columns=selected(self.columns, episodes),
            episode_columns=selected(self.episode_columns, episodes),
        )

    def runs(self, starts: Array, lengths: Array, final_known: Array) -> "View":
        """A view whose episodes are runs of steps, each from inside one episode, whose metadata it keeps."""
        episodes = np.searchsorted(self.starts, starts, side="right") - 1
        skipped = starts - self.starts[episodes]
        keep_ends = bool((skipped + lengths == self.lengths[episodes]).all())
        metadata = {key: c for key, c in self.episode_columns.items() if keep_ends or key[:1] != FINAL_INFO}
        columns, metadata = selected(self.columns, episodes, skipped), selected(metadata, episodes)
        if REWARD in columns and len(starts):
            owners = np.repeat(np.arange(len(starts)), lengths)
            rows = columns[REWARD].layout.first_rows[owners] + np.arange(len(owners)) - starts_of(lengths)[owners]
            metadata[RETURN] = _returns(columns[REWARD].take(rows, owners), starts_of(lengths))
        change = ["runs", [_fingerprint(values.astype("<i8")) for values in (starts, lengths, final_known)]]
        return self._changed(
            change, lengths=lengths, final_known=final_known, columns=columns, episode_columns=metadata
        )

    def noting(self, text: str) -> "View":
        return replace(self, about=self.about | {"notes": [*self.about["notes"], text]}, store=None)

    def first(self, *, steps: int | None, episodes: int | None) -> "View":
        """The first whole episodes that reach either limit."""
        count = len(self.lengths) if steps is None else int(np.searchsorted(self.starts, steps))
        return self.select(np.arange(min(count, episodes or count)))

    def with_keys(self, names: Iterable[KeyLike]) -> "View":
        kept = {*match_keys(names, self.columns), REWARD, TERMINATED, TRUNCATED}
        columns = {key: column for key, column in self.columns.items() if key in kept}
        observation_space = spaces.only(self.about["observation_space"], OBSERVATION, kept)
        if observation_space is None:
            raise UsageError("keys must keep at least one observation field.")
        episode_columns = {
            key: column
            for key, column in self.episode_columns.items()
            if key[:1] != FINAL_INFO or INFO + key[1:] in kept
        }
        about = self.about.copy()
        about["observation_space"] = observation_space
        about["action_space"] = spaces.only(about["action_space"], ACTION, kept)
        change = ["keys", sorted(columns)]
        return self._changed(change, columns=columns, episode_columns=episode_columns, about=about)

    def with_spaces(self, leaves: dict[Key, spaces.Space], columns: Columns) -> "View":
        """This view with other spaces for some leaves, and with the columns whose values change with them."""
        about = cast(About, dict(self.about))
        about["observation_space"] = cast(
            spaces.Space, spaces.with_leaves(about["observation_space"], OBSERVATION, leaves)
        )
        about["action_space"] = spaces.with_leaves(about["action_space"], ACTION, leaves)
        if not columns:
            return replace(self, about=about, store=None)
        change = ["spaces", [(key, leaves[key]) for key in sorted(columns)]]
        return self._changed(change, columns=self.columns | columns, about=about)

    def with_columns(self, leaves: Leaves, *, replacing: Key) -> "View":
        """This view with arrays of a row a step in the place of whatever was under `replacing`."""
        layout = Layout(self.starts)
        columns = {key: column for key, column in self.columns.items() if not covers(replacing, key)}
        columns |= {key: Column((Leaf(values),), layout) for key, values in leaves.items()}
        episode_columns = dict(self.episode_columns)
        if REWARD in leaves and self.size:
            episode_columns[RETURN] = _returns(leaves[REWARD], self.starts)
        change = ["columns", [(key, _fingerprint(values)) for key, values in sorted(leaves.items())]]
        return self._changed(change, columns=columns, episode_columns=episode_columns)


def _returns(rewards: Array, starts: Array) -> Column:
    return Column((Leaf(np.add.reduceat(rewards.astype(np.float64), starts)),), Layout(np.arange(len(starts))))


def _fingerprint(values: Array) -> list[Any]:
    data = repr(values.tolist()).encode() if values.dtype.hasobject else np.ascontiguousarray(values).tobytes()
    return [values.dtype.name, values.shape, hashlib.sha256(data).hexdigest()]


def match_keys(names: Iterable[KeyLike], available: Iterable[Key]) -> list[Key]:
    """The available keys that the names cover. A name that covers none is an error."""
    names, keys = list(names), list(available)
    # The index pays off only for many names.
    covered = keys_by_name(keys) if len(names) > 8 else {n: [key for key in keys if covers(n, key)] for n in names}
    for name in names:
        if not covered.get(name):
            known = list(map(dotted, keys))
            raise UsageError(
                f"There is no key {dotted(name)!r}.{did_you_mean(dotted(name), known)} "
                f"The keys are: {listed(known, 60)}."
            )
    matched = {key for name in names for key in covered[name]}
    return [key for key in keys if key in matched]


def whole_store(store: Store) -> View:
    starts, lengths, final_known = (store.leaf(("episodes", name)).array for name in ("start", "length", "final_known"))
    numbers = np.arange(len(starts))
    layouts = {"observations": Layout(starts + numbers), "steps": Layout(starts), "episodes": Layout(numbers)}
    columns: Columns = {}
    episode_columns: Columns = {}
    for (table, *key), leaf in store.leaves.items():
        if table in ("observations", "steps"):
            columns[*key,] = Column((leaf,), layouts[table])
        elif table == "episodes" and key[0] not in ("start", "length", "final_known"):
            episode_columns[*key,] = Column((leaf,), layouts[table])
    about = {name: value for name, value in store.manifest.items() if name not in ("leaves", "files", "checksum")}
    about["environment"] = corrected(about["environment"]) or entry_of(store.manifest["provenance"].get("name"))
    return View(
        lengths=lengths,
        final_known=final_known,
        columns=columns,
        episode_columns=episode_columns,
        about=cast(About, about),
        digest=store.manifest["digest"],
        store=store,
    )
