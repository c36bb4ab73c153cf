"""RoboSet: RoboHive's traces, with an HDF5 group for each trial and a last row that holds no action."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, OBSERVATION, REWARD, TERMINATED, Episode, as_flags, check_rows, row_leaves
from rlhub.core.format import Conversion, Format
from rlhub.core.hdf5 import is_group, lazy_tree, member, open_hdf5
from rlhub.core.source import Source
from rlhub.core.trees import Key, dotted, flatten, nest
from rlhub.errors import FormatError

from ._common.episode_fields import kept, observations_and_infos, read_fields
from ._common.episode_files import HDF5_SUFFIXES, files_ending, first_hdf5_fits, in_number_order

_TRIAL = re.compile(r"Trial(\d+)")
_CORE = {"actions": ACTION, "rewards": REWARD, "done": TERMINATED}
_SENSORS = ("qp_", "qv_", "tau_", "rgb_", "d_")


def _holds_trials(file: Any) -> bool:
    first = next(filter(_TRIAL.fullmatch, file), None)
    return first is not None and is_group(trial := member(file, first)) and ("actions" in trial or "data" in trial)


def _detect(source: Source) -> bool:
    return first_hdf5_fits(source, _holds_trials)


def _read(source: Source, conversion: Conversion) -> Iterator[Episode]:
    names = files_ending(source, HDF5_SUFFIXES, prefix=conversion.options.get("prefix", ""))
    for name, _ in zip(names, conversion.parallel(source.path, names), strict=True):
        with open_hdf5(source, name) as file:
            trials = in_number_order(filter(_TRIAL.fullmatch, file))
            if not trials:
                raise FormatError(f"{source.label(name)} has no group Trial0, Trial1 and so on. Move it away.")
            for trial in trials:
                with conversion.episode(f"{source.label(name)}, {trial}"):
                    yield _episode(member(file, trial), name or source.name, trial, conversion)


def _simulated(arrays: dict[str, Any], conversion: Conversion) -> dict[Key, Any]:
    others = {name: values for name, values in arrays.items() if name not in (*_CORE, "env_infos")}
    fields = observations_and_infos(others | arrays.get("env_infos", {}), ["observations"], conversion)
    return fields | {key: arrays[name] for name, key in _CORE.items() if name in arrays}


def _real_robot(arrays: dict[str, Any], conversion: Conversion) -> dict[Key, Any]:
    controls = {name: values for name, values in arrays["data"].items() if name.startswith("ctrl_")}
    others = {name: values for name, values in (arrays | arrays["data"]).items() if name not in controls}
    del others["data"]
    metadata = flatten(others.pop("config", None), ("config",))
    sensors = [name for name in others if name.startswith(_SENSORS)]
    return observations_and_infos(others, sensors, conversion) | flatten(controls, ACTION) | metadata


def _episode(group: Any, file: str, trial: str, conversion: Conversion) -> Episode:
    arrays = lazy_tree(group)
    layout = _real_robot if isinstance(arrays.get("data"), dict) else _simulated
    tree = nest(read_fields(kept(layout(arrays, conversion), conversion)))
    actions = row_leaves(tree.get("action"), ACTION)
    if not actions:
        raise FormatError("actions is missing")
    first = next(iter(actions))
    rows = len(actions[first])
    results = row_leaves(tree.get("reward"), REWARD) | row_leaves(tree.get("terminated"), TERMINATED)
    check_rows(actions | results | row_leaves(tree.get("observation"), OBSERVATION), rows, dotted(first))

    if all(values.dtype.kind == "f" and np.isnan(values[-1:]).all() for values in actions.values()):
        conversion.note("A trial's last row holds only its final observation. Rewards and flags moved up one row.")
        actions = {key: values[:-1] for key, values in actions.items()}
        results = {key: values[1:] for key, values in results.items()}
    elif results:
        conversion.warn(
            "Some trials do not end in a row of NaN actions, as RoboHive's have since March 2023. Each reward "
            "was taken to be the result of the action beside it, and the final observation is unknown."
        )
    terminations = truncations = None
    if TERMINATED in results:
        terminations = as_flags(results[TERMINATED], TERMINATED)
        truncations = np.zeros_like(terminations)
        truncations[-1:] = ~terminations[-1:]
    return Episode(
        observations=tree.get("observation"),
        actions=nest(actions)["action"],
        rewards=results.get(REWARD),
        terminations=terminations,
        truncations=truncations,
        infos=tree.get("info", {}),
        facts=tree.get("config", {}) | {"file": file, "trial": int(trial.removeprefix("Trial"))},
        name=f"{file}, {trial}",
    )


FORMAT = Format(name="roboset", version=1, detect=_detect, read=_read, options=("map",))
