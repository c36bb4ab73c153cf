"""Minari's datasets on the Hub. The catalogue is open: the table lists the known ids, and others resolve too."""

import re
from collections.abc import Iterator

from rlhub.plugin import DatasetSpec, Family, Origin

from ._shared import hub_url
from .tables import read_table

_ID = re.compile(r"(?P<namespace>[\w-]{2,}/(?:[\w-]+/)*)?\w[\w.-]*-v\d+")
_REPORTED_BYTES = {
    "D4RL/antmaze/large-diverse-v1": 605_000_000,
    "mujoco/walker2d/medium-v0": 210_762_366,
    "mujoco/humanoid/expert-v0": 2_946_805_796,
}
_REPORTED_COUNTS = {
    "D4RL/antmaze/large-diverse-v1": (10**6, 1000),
    "D4RL/minigrid/fourrooms-v0": (10_010, 590),
}


def _spec(name: str) -> DatasetSpec:
    repository, _, folder = name.partition("/")
    url = hub_url(f"farama-minari/{repository}") + f"/{folder}"
    steps, episodes = _REPORTED_COUNTS.get(name, (None, None))
    remade = " It re-creates a D4RL set, and is not the original data." if repository == "D4RL" else ""
    return DatasetSpec(
        id=name,
        family="minari",
        format="minari",
        revision="main",
        origins=(Origin(f"{url.rstrip('/')}/"),),
        description=f"A Minari dataset. Its spaces, environment and reference scores come with it.{remade}",
        licence="unknown (Minari's metadata states none)",
        citation=(
            "Younis, Perez-Vicente, Balis, Dudley, Davey, Terry. Minari. 2024. doi:10.5281/zenodo.13767625; "
            "and the dataset's authors"
        ),
        steps=steps,
        episodes=episodes,
        disk_bytes=_REPORTED_BYTES.get(name),
    )


def _specs() -> Iterator[DatasetSpec]:
    return (_spec(row["id"]) for row in read_table("minari_datasets.csv"))


def _guess(name: str, family_was_named: bool) -> DatasetSpec | None:
    # Without a namespace it could as well be a mistyped D4RL id, which must never become a look-alike.
    match = _ID.fullmatch(name)
    return _spec(name) if match and (match["namespace"] or family_was_named) else None


FAMILY = Family(name="minari", specs=_specs, guess=_guess)
