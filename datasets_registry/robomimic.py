"""robomimic's demonstrations. Its generations share task names but not simulators, so each id names its own."""

from collections.abc import Iterator

from rlhub.plugin import DatasetSpec, Environment, Family

from ._shared import hub_url, listed_file
from .tables import optional_int, read_table

_HUB = hub_url("robomimic/robomimic_datasets") + "/v1.5"
_STANFORD = "http://downloads.cs.stanford.edu/downloads/rt_benchmark"
_ENVIRONMENTS = {
    "lift": "Lift",
    "can": "PickPlaceCan",
    "square": "NutAssemblySquare",
    "transport": "TwoArmTransport",
    "tool_hang": "ToolHang",
}
_OPERATORS = {
    "ph": "one skilled operator",
    "mh": "six operators of mixed skill",
    "mg": "SAC's checkpoints",
    "paired": "one operator, with a success and a failure from each start",
}
_GENERATIONS = {"v15": "in robosuite 1.5", "2021": "in the robosuite of 2021", "real": "on a real robot"}
_EPISODES = {"ph": 200, "mh": 300, "paired": 200, "lift/mg": 1500, "can/mg": 3900}


def _spec(row: dict[str, str]) -> DatasetSpec:
    generation, task, operator, kind = (row[name] for name in ("generation", "task", "operator", "kind"))
    path, is_real = f"{task}/{operator}/{kind}", generation == "real"
    url = f"{_HUB}/{path}_v15.hdf5" if generation == "v15" else f"{_STANFORD}/{path}.hdf5"
    size, horizon = optional_int(row["bytes"]), int(row["horizon"])
    bare = " The file has no observations, only the simulator's states." if kind == "demo" and not is_real else ""
    return DatasetSpec(
        id=f"{task}/{operator}" if is_real else f"{path}_{generation}",
        family="robomimic",
        format="robomimic",
        revision="main" if generation == "v15" else "1",
        origins=(listed_file(url, row),),
        description=f"robomimic's {task} by {_OPERATORS[operator]}, {_GENERATIONS[generation]}.{bare}",
        licence="MIT (as reported for the Hub's card)" if generation == "v15" else "unknown (the code is MIT)",
        citation=(
            "Mandlekar, Xu, Wong, Nasiriany, Wang, Kulkarni, Fei-Fei, Savarese, Zhu, Martín-Martín. What Matters "
            "in Learning from Offline Human Demonstrations for Robot Manipulation. CoRL 2021. arXiv:2108.03298"
        ),
        environment=(
            None if is_real else Environment(id=_ENVIRONMENTS[task], library="robosuite", max_episode_steps=horizon)
        ),
        episodes=None if is_real else _EPISODES.get(operator) or _EPISODES[f"{task}/{operator}"],
        # The file holds each observation twice, and frames are nearly all of it.
        disk_bytes=size // 2 if size and kind.startswith("image") else size,
    )


def _specs() -> Iterator[DatasetSpec]:
    return map(_spec, read_table("robomimic_datasets.csv"))


FAMILY = Family(name="robomimic", specs=_specs)
