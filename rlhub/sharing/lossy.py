"""Fitting a view into a format that holds less, and saying what is lost."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, FINAL_INFO, INFO, OBSERVATION, REWARD
from rlhub.core.trees import Key, dotted
from rlhub.core.wording import counted
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.gather import Steps
from rlhub.dataset.summary import ends_terminated
from rlhub.dataset.view import View
from rlhub.errors import UsageError
from rlhub.sharing.hdf5_file import is_hdf5_text
from rlhub.sharing.texts import failing
from rlhub.store.reader import Leaf

_FACTS = {
    "description": "description",
    "licence": "licence",
    "citation": "citation",
    "environment": "environment",
    "reference_scores": "reference scores",
    "fps": "frame rate (fps)",
}


def all_named(keys: Iterable[Key]) -> str:
    return ", ".join(map(dotted, keys))


def require_actions_and_rewards(view: View, format: str) -> None:
    if not view.keys_under(ACTION):
        raise UsageError(f"{format} needs actions, and the data has none. Export it as zarr.")
    if REWARD not in view.columns:
        raise UsageError(f"{format} needs rewards, and the data has none. Add them with relabel, or export as zarr.")


def without(view: View, keys: Collection[Key], reason: str, losses: list[str]) -> View:
    """The view without these fields of its steps. `reason` is a sentence."""
    if not keys:
        return view
    unwanted = set(keys)
    for field in (OBSERVATION, ACTION):
        if (members := view.keys_under(field)) and unwanted.issuperset(members):
            raise UsageError(f"{reason} That leaves no {field[0]} of {all_named(members)}. Export the data as zarr.")
    losses.append(f"{reason} Left out: {all_named(keys)}.")
    return view.with_keys([key for key in view.columns if key not in unwanted])


def with_hdf5_text(view: View, losses: list[str]) -> View:
    """The view without the fields that HDF5's strings cannot hold."""
    reason = "HDF5 holds no bytes, and no text with a NUL or half a surrogate pair."
    return without_anywhere(view, failing(view, is_hdf5_text), reason, losses)


def without_anywhere(view: View, found: list[tuple[str, Key]], reason: str, losses: list[str]) -> View:
    """The view without these fields, each given with its table. They may be episode metadata too."""
    if metadata := [key for table, key in found if table == "episodes" and key[:1] == INFO]:
        losses.append(f"{reason} Left out of the episode metadata: {all_named(metadata)}.")
        view = replace(view, episode_columns={k: c for k, c in view.episode_columns.items() if k not in metadata})
    keys = [key for table, key in found if table != "episodes"]
    keys += [INFO + key[1:] for _, key in found if key[:1] == FINAL_INFO]
    return without(view, dict.fromkeys(keys), reason, losses)


def with_next_observations(view: View, format: str, losses: list[str]) -> View:
    """The view without the last steps that would bootstrap from an invented observation."""
    if view.final_known.all():
        return view
    is_terminated = ends_terminated(view)
    dropped, filled = ~view.final_known & ~is_terminated, ~view.final_known & is_terminated
    if filled.any():
        losses.append(
            f"{format} cannot leave a final observation unknown. The last observation is repeated in its place "
            f"in {counted(int(filled.sum()), 'terminated episode')}."
        )
    if not dropped.any():
        return view
    lengths = np.where(dropped, view.lengths - 1, view.lengths)
    kept = np.flatnonzero(lengths)
    if not len(kept):
        raise UsageError(f"No step has a known next observation, which {format} needs. Export the data as zarr.")
    count, emptied = int(dropped.sum()), len(lengths) - len(kept)
    whose = "its" if count == 1 else "their"
    losses.append(
        f"{counted(count, 'truncated episode')} lost {whose} last step, whose next observation is unknown."
        + (f" That leaves out {counted(emptied, 'episode')} of one step." if emptied else "")
    )
    cut = view.runs(view.starts[kept], lengths[kept], (view.final_known | dropped)[kept])
    ends, layout = Steps(view, kept, lengths[kept] - 1), Layout(np.arange(len(kept)))
    final_infos = {
        key: Column((Leaf(ends.read(("next", *INFO, *key[1:]))),), layout)
        for key in view.episode_columns
        if key[:1] == FINAL_INFO
    }
    return replace(cut, episode_columns=cut.episode_columns | final_infos)


def spelt(keys: Iterable[Key], spell: Callable[[Key], str]) -> dict[Key, Key]:
    """Each key in a format's spelling. `spell` gives it for the last name of a key or of a group above one.

    A changed name that another member of its group has gets an underscore more.
    """
    groups = {key: [key[: depth + 1] for depth in range(len(key))] for key in keys}
    names = {group: spell(group) for above in groups.values() for group in above}
    taken = {group for group, name in names.items() if name == group[-1]}
    for group in [group for group in names if group not in taken]:
        while (*group[:-1], names[group]) in taken:
            names[group] += "_"
        taken.add((*group[:-1], names[group]))
    return {key: tuple(names[group] for group in above) for key, above in groups.items()}


def note_renamed(names: dict[Key, Key], reason: str, losses: list[str]) -> None:
    if changes := [f"{dotted(key)} is called {dotted(name)}" for key, name in names.items() if name != key]:
        losses.append(f"{reason}, so {', '.join(changes)}.")


def note_description(view: View, format: str, place: str, losses: list[str], *, has_next: bool = True) -> None:
    """Add to `losses` the episode metadata and the description, for a format that holds only arrays."""
    metadata = [key for key in view.episode_columns if key[:1] == INFO]
    if (source := (*INFO, "source_episode")) in metadata and has_next:
        numbers = np.arange(len(view.lengths))
        if np.array_equal(view.episode_columns[source].per_episode(numbers), numbers):
            metadata.remove(source)  # Reading rows with next observations numbers the episodes again.
    if metadata:
        losses.append(f"{format} has no place for episode metadata. Left out: {all_named(metadata)}.")
    facts = ", ".join(described_facts(view))
    losses.append(f"{format} has no place for the {facts}. Only rlhub reads that back, from {place}.")


def described_facts(view: View) -> list[str]:
    """The words for each thing that the view's description has."""
    about = dict(view.about)
    leaves = [*spaces.leaf_spaces(view.about["observation_space"], ()).values()]
    leaves += spaces.leaf_spaces(view.about["action_space"], ()).values()
    known = [words for name, words in _FACTS.items() if about.get(name)]
    known.append("spaces")
    known += ["dimension names"] * any("names" in leaf for leaf in leaves)
    known += ["category labels"] * any("labels" in leaf for leaf in leaves)
    return known
