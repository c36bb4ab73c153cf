"""Tables for tests, and what loading them gives."""

import csv
import io

import numpy as np

import rlhub

from support.files import written
from support.stored import lengths, listed

LENGTHS = (3, 4, 2)


def records(lengths=LENGTHS):
    """Rows in which every number is different, and needs all of a float64's digits."""
    rng = np.random.default_rng(0)
    rows = []
    for episode, length in enumerate(lengths):
        states = rng.normal(size=(length + 1, 2)).tolist()
        for step in range(length):
            rows.append(
                {"episode": episode, "step": step}
                | {f"obs_{n}": value for n, value in enumerate(states[step])}
                | {"action": int(rng.integers(3)), "reward": float(rng.normal()), "done": step == length - 1}
                | {f"next_obs_{n}": value for n, value in enumerate(states[step + 1])}
            )
    return rows


def without(rows, *prefixes):
    return [{name: value for name, value in row.items() if not name.startswith(prefixes)} for row in rows]


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


class Loader:
    """Writes text, bytes or rows to a new file, or a dict of them to a new folder, and loads that."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def __call__(self, content, name="log.csv", **options):
        self.count += 1
        root = self.folder / f"source{self.count}"
        for relative, one in (content if isinstance(content, dict) else {name: content}).items():
            written(root / relative, as_csv(one) if isinstance(one, list) else one)
        return rlhub.load_dataset(root if isinstance(content, dict) else root / name, **options)


def transitions(dataset):
    """All that training sees."""
    following = [listed(dataset, "next", key) for key in ("observation", "reward", "terminated", "valid")]
    return lengths(dataset), listed(dataset, "observation"), listed(dataset, "action"), *following
