"""The task of each row, which LeRobot keeps as a number and a table of texts."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlhub.core.episode import INFO, OBSERVATION
from rlhub.core.trees import Array, Key
from rlhub.dataset.gather import Steps, scan
from rlhub.dataset.saving import steps_at_once
from rlhub.dataset.view import View
from rlhub.sharing.lerobot.files import arrow, new_file

_TASK: Key = (*INFO, "task")
_OWN_KEYS = (("task",), _TASK)
_OTHER_NAMES = ("task", "language_instruction", "natural_language_instruction")


@dataclass(frozen=True)
class Tasks:
    texts: list[str]
    numbers: Array
    """Each step's place in `texts`."""
    key: Key | None
    """The field that rlhub reads them back as, which needs no feature of its own."""

    def of_runs(self, starts: Array, lengths: Array) -> list[list[str]]:
        """The distinct tasks of each run of steps."""
        runs = (self.numbers[start : start + length].tolist() for start, length in zip(starts, lengths, strict=True))
        return [[self.texts[number] for number in dict.fromkeys(run)] for run in runs]


def _numbered(texts: Array, known: dict[str, int]) -> Array:
    return np.array([known.setdefault(text, len(known)) for text in texts.tolist()], np.int32)


def _from_steps(view: View, key: Key) -> Tasks:
    known: dict[str, int] = {}
    runs = scan(view, [key], most=steps_at_once(view, [key]))
    numbers, texts = np.concatenate([_numbered(steps.column(key), known) for steps in runs]), list(known)
    earlier = view.columns.get(earlier_key := (*INFO, "task_index"))
    if earlier and earlier.dtype == np.int64 and not earlier.row_shape:  # The order of a LeRobot source is kept.
        first_steps = Steps.at(view, np.unique(numbers, return_index=True)[1])
        order = np.argsort(first_steps.column(earlier_key), kind="stable")
        numbers, texts = np.argsort(order).astype(np.int32)[numbers], [texts[number] for number in order]
    return Tasks(texts, numbers, key if key in _OWN_KEYS else None)


def tasks_of(view: View, given: str | None, losses: list[str]) -> Tasks:
    """`given` for every row, else the data's own: a text for each step, or one for each episode."""
    everywhere = np.broadcast_to(np.int32(0), view.size)
    if given is not None:
        return Tasks([given], everywhere, None if view.keys_under(_TASK) else _TASK)
    of_steps, of_episodes = (
        [key for key, column in columns.items() if column.dtype.hasobject and not column.row_shape]
        for columns in (view.columns, view.episode_columns)
    )
    for key in (*_OWN_KEYS, *((*group, name) for name in _OTHER_NAMES for group in (INFO, OBSERVATION))):
        if key in of_steps:
            return _from_steps(view, key)
        if key in of_episodes:
            known: dict[str, int] = {}
            numbers = _numbered(view.episode_columns[key].per_episode(np.arange(len(view.lengths))), known)
            return Tasks(list(known), numbers.repeat(view.lengths), None)
    losses.append('LeRobot needs a task for each row, and the data names none. It is an empty text. Pass task="...".')
    return Tasks([""], everywhere, None)


def write_tasks(tasks: Tasks, path: Path) -> None:
    """LeRobot reads the texts as a pandas index, which Parquet marks in its metadata."""
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, (kind, dtype) in kinds.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    rows = {"task_index": np.arange(len(tasks.texts)), "task": tasks.texts}
    with new_file(path) as file:
        arrow("pyarrow.parquet").write_table(arrow().table(rows, metadata={"pandas": json.dumps(pandas)}), file)
