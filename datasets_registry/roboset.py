"""RoboSet's simulated data. An id is the start of its files' paths on the Hub, so fetching it takes a listing."""

from collections.abc import Iterator
from urllib.parse import quote

from rlhub.plugin import DatasetSpec, Environment, Family, Origin

from ._shared import hub_url

_HUB = hub_url("jdvakil/RoboSet_Sim")
_HAND = {f"{task}_v2d-v1": 100 if task == "pen" else 200 for task in ("door", "relocate", "hammer", "pen")}
_KITCHEN = {f"FK1_{task}Random_v2d-v4": 50 for task in ("MicroOpen", "Knob2Off", "LdoorOpen", "SdoorOpen", "Knob1On")}
_HORIZONS = _HAND | _KITCHEN
_FOLDERS = {
    "DAPG(expert)": ("An expert policy with the Adroit hand", _HAND),
    "DAPG(human)": ("Human demonstrations with the Adroit hand", _HAND),
    "FK1-v4(expert)": ("An expert policy in the Franka kitchen", _KITCHEN),
    "FK1-v4(human)/human_demos_by_task": (
        "Human demonstrations in the Franka kitchen",
        (*_KITCHEN, "human_demo_singleTask_Fixed-v4"),
    ),
    "FK1-v4(human)": ("Human play in the Franka kitchen", ("human_demos_by_playdata",)),
}


def _specs() -> Iterator[DatasetSpec]:
    for folder, (content, names) in _FOLDERS.items():
        for name in names:
            horizon = _HORIZONS.get(name)
            yield DatasetSpec(
                id=f"{folder}/{name}",
                family="roboset",
                format="roboset",
                revision="main",
                origins=(Origin(f"{_HUB}/{quote(folder)}/"),),
                options={"prefix": name},
                description=f"{content}: {name}.",
                licence="unknown (RoboHive's code is Apache-2.0)",
                citation=(
                    "Kumar, Shah, Zhou, Moens, Caggiano, Vakil, Gupta, Rajeswaran. RoboHive: A Unified Framework "
                    "for Robot Learning. NeurIPS 2023. arXiv:2310.06828"
                ),
                environment=Environment(id=name, library="RoboHive", max_episode_steps=horizon) if horizon else None,
            )


FAMILY = Family(name="roboset", specs=_specs)
