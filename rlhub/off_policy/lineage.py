"""Whether a policy was trained on the episodes that judge it."""

from typing import Any

import numpy as np

from rlhub.core.episode import TERMINATED
from rlhub.core.trees import Array
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.view import View
from rlhub.off_policy.targets import Player
from rlhub.store.reader import StoredLeaf
from rlhub.training.policy import agent_of
from rlhub.training.result import Run, saved_run


def _stored_rows(view: View) -> list[tuple[str, Array]]:
    """The digest of each store behind a view, and the rows at which the view's episodes start in it."""
    column = view.columns[TERMINATED]
    rows, parts = column.layout.first_rows, column.layout.parts
    return [
        (leaf.store.manifest["digest"], own)
        for part, leaf in enumerate(column.leaves)
        if isinstance(leaf, StoredLeaf) and len(own := rows if parts is None else rows[parts == part])
    ]


def was_trained_on(given: Any, player: Player, dataset: Dataset) -> bool:
    """A run in memory knows its episodes. A policy knows only the digests of its datasets, and a function nothing."""
    if player.policy is None or dataset.digest == agent_of(player.policy).held_out_digest:
        return False
    ours = _stored_rows(view_behind(dataset))
    if agent_of(player.policy).data_digests & {dataset.digest, *(digest for digest, _ in ours)}:
        return True
    trained = (saved_run(given).datasets or ()) if isinstance(given, Run) else ()
    theirs = [stored for own in trained for stored in _stored_rows(view_behind(own))]
    return any(one == other and np.isin(rows, others).any() for one, rows in ours for other, others in theirs)
