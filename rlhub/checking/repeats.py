"""Checks for episodes that occur twice: in one dataset, or in two splits."""

import hashlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from rlhub.checking.finding import Finding, without_episodes
from rlhub.checking.scan import runs_of, table
from rlhub.core.episode import ACTION, OBSERVATION
from rlhub.core.trees import Array, Key
from rlhub.core.wording import counted
from rlhub.dataset.gather import Steps
from rlhub.dataset.summary import name_of
from rlhub.dataset.view import View
from rlhub.errors import UsageError


def _behaviour_keys(view: View) -> list[Key]:
    """The keys by which episodes are compared. Rewards are left out, so that a relabelled copy is still a copy."""
    keys = (*view.keys_under(OBSERVATION), *view.keys_under(ACTION))
    return sorted(key for key in keys if not view.columns[key].dtype.hasobject)


def _row_bytes(steps: Steps, keys: list[Key]) -> Array:
    return np.concatenate([np.ascontiguousarray(table(steps, key)).view(np.uint8) for key in keys], axis=1)


def _digests(view: View, keys: list[Key]) -> Array:
    digests, running = np.empty(len(view.lengths), "S16"), hashlib.sha256()
    for steps in runs_of(view, keys):
        rows, start = _row_bytes(steps, keys), 0
        for end in np.flatnonzero(steps.last).tolist():
            running.update(rows[start : end + 1].data)
            digests[steps.episode[end]], running, start = running.digest()[:16], hashlib.sha256(), end + 1
        running.update(rows[start:].tobytes())
    return digests


def _identities(views: list[View], keys: list[Key]) -> Array:
    """A number for each episode of these views, which is equal only for equal episodes."""
    # Lengths and narrow fields tell most episodes apart, which spares reading their frames.
    narrow = [key for key in keys if views[0].columns[key].row_bytes <= 1024]
    rough = np.concatenate([_digests(view, narrow) if narrow else view.lengths.astype("S16") for view in views])
    _, numbers, counts = np.unique(rough, return_inverse=True, return_counts=True)
    if narrow != keys:
        alike = counts[numbers] > 1
        parts = np.split(alike, np.cumsum([len(view.lengths) for view in views])[:-1])
        exact = [_digests(view.select(np.flatnonzero(part)), keys) for view, part in zip(views, parts, strict=True)]
        numbers[alike] = len(counts) + np.unique(np.concatenate(exact), return_inverse=True)[1]
    return numbers


def duplicates(view: View) -> Iterator[Finding]:
    if not (keys := _behaviour_keys(view)):
        return
    numbers = _identities([view], keys)
    copies = np.setdiff1d(np.arange(len(numbers)), np.unique(numbers, return_index=True)[1])
    if len(copies):
        original = int(np.argmax(numbers == numbers[copies[0]]))
        yield Finding(
            kind="duplicate-episode",
            severity="warning",
            message=f"The observations and actions of {counted(len(copies), 'episode')} repeat an earlier one's: "
            f"episode {copies[0]} is episode {original} again.",
            remedy="Copies weigh double, and leak across random splits. The repair keeps the first of each.",
            rows=view.starts[copies],
            _view=view,
            _repair=partial(without_episodes, view, copies),
        )


def _shared(view: View, episodes: Array, elsewhere: str) -> Iterator[Finding]:
    if len(episodes):
        yield Finding(
            kind="shared-episode",
            severity="error",
            message=f"{counted(len(episodes), 'episode')} of {len(view.lengths):,} also in {elsewhere}.",
            remedy="Scores on the other split flatter the policy. The repair leaves them out of this one.",
            rows=view.starts[episodes],
            _view=view,
            _repair=partial(without_episodes, view, episodes),
        )


def shared_with(view: View, other: View) -> Iterator[Finding]:
    def kind(of: View, key: Key) -> object:
        return key in of.columns and (of.columns[key].dtype, of.columns[key].row_shape)

    keys = [key for key in _behaviour_keys(view) if kind(view, key) == kind(other, key)]
    if not any(key[:1] == OBSERVATION for key in keys):
        raise UsageError(
            f"{name_of(other)} has no observation field of the same name, type and shape, so its episodes "
            "cannot be compared. Load both with the same options."
        )
    ours, theirs = np.split(_identities([view, other], keys), [len(view.lengths)])
    yield from _shared(view, np.flatnonzero(np.isin(ours, theirs)), name_of(other))


def tagged_for_two_splits(view: View) -> Iterator[Finding]:
    """Episodes that are tagged both train and valid, in sources that have such tags, as robomimic's do."""
    tags = [view.episode_columns.get(("info", "mask", name)) for name in ("train", "valid")]
    if all(tags):
        both = np.all([tag.per_episode(np.arange(len(view.lengths))) for tag in tags if tag], axis=0)
        yield from _shared(view, np.flatnonzero(both), "valid, while tagged train")
