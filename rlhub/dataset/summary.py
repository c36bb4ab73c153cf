"""A view in words, for the terminal, the notebook, the report and the Hub's card."""

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import FINAL_INFO, TERMINATED, TRUNCATED
from rlhub.core.trees import Array, dotted
from rlhub.core.wording import counted, format_bytes
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import RETURN, View
from rlhub.store.manifest import EnvironmentEntry, Provenance


def origin_of(view: View) -> Provenance:
    """The provenance of the data itself, behind any saved views of it."""
    provenance = view.about["provenance"]
    while "view_of" in provenance:
        provenance = provenance["view_of"]
    return provenance


def known_name(view: View) -> str | None:
    """The name of the view's source, or else of its store's folder."""
    return origin_of(view).get("name") or (view.store.name if view.store else None)


def name_of(view: View) -> str:
    """A name to show, also for a view that has none."""
    return str(known_name(view) or "Dataset")


def returns_of(view: View) -> Array | None:
    column = view.episode_columns.get(RETURN)
    return column.per_episode(np.arange(len(view.lengths))) if column else None


def ends_terminated(view: View) -> Array:
    return Steps(view, np.arange(len(view.lengths)), view.lengths - 1).terminated


def environment_line(environment: EnvironmentEntry | None) -> str | None:
    if environment is None:
        return None
    original = environment["stand_in_for"]
    return f"{environment['id']} ({environment['library']})" + (f", a stand-in for {original}" if original else "")


def size_line(steps: int, episodes: int) -> str:
    return f"{counted(steps, 'step')} in {counted(episodes, 'episode')}"


def endings_line(terminated: int, episodes: int, unknown: int) -> str:
    return (
        f"{terminated:,} terminated, {episodes - terminated:,} truncated; {unknown:,} with an unknown final observation"
    )


def returns_line(mean: float, low: float, high: float) -> str:
    return f"mean {mean:.6g}, from {low:.6g} to {high:.6g}"


def overview(view: View) -> dict[str, str]:
    about, returns, episodes = view.about, returns_of(view), len(view.lengths)
    lines = {
        "size": size_line(view.size, episodes),
        "on disk": view.store and format_bytes(view.store.size),
        "streamed from": view.store and view.store.address,
        "observation": spaces.summary(about["observation_space"]),
        "action": spaces.summary(about["action_space"]),
        "return": returns is not None and episodes and returns_line(returns.mean(), returns.min(), returns.max()),
        "endings": endings_line(int(ends_terminated(view).sum()), episodes, int((~view.final_known).sum())),
        "environment": environment_line(about["environment"]),
        "licence": about["licence"] or "unknown",
        "synthetic": about["provenance"].get("synthetic") and "yes: random values in the real data's schema",
    }
    return {name: str(line) for name, line in lines.items() if line}


def field_rows(view: View) -> list[tuple[str, str, str, str]]:
    """Each field's name, what it has a row for, its type and the shape of a row."""
    steps = [(key, "step", column) for key, column in view.columns.items() if key not in (TERMINATED, TRUNCATED)]
    episodes = [(key, "episode", column) for key, column in view.episode_columns.items() if key[:1] != FINAL_INFO]
    return [
        (dotted(key), unit, "text or bytes" if column.dtype.hasobject else column.dtype.name, str(column.row_shape))
        for key, unit, column in (*steps, *episodes)
    ]
