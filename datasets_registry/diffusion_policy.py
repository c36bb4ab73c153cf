"""The Zarr replay buffers published with Diffusion Policy."""

from collections.abc import Iterator
from typing import Any

from rlhub.core.spec import PUSHT
from rlhub.plugin import DatasetSpec, Family, Origin

_HOST = "https://diffusion-policy.cs.columbia.edu/data/training"
_PUSHT_STEP_BYTES = 96 * 96 * 3 + 106


def _spec(name: str, archive: str, description: str, **known: Any) -> DatasetSpec:
    return DatasetSpec(
        id=f"diffusion_policy/{name}",
        family="diffusion_policy",
        format="zarr",
        origins=(Origin(f"{_HOST}/{archive}.zip"),),
        description=description,
        licence="MIT (the repository's licence; none is known for the data)",
        citation=(
            "Chi, Feng, Du, Xu, Cousineau, Burchfiel, Song. Diffusion Policy: Visuomotor Policy Learning via "
            "Action Diffusion. RSS 2023. arXiv:2303.04137"
        ),
        **known,
    )


def _specs() -> Iterator[DatasetSpec]:
    yield _spec(
        "pusht",
        "pusht",
        "People pushing a T-shaped block in simulation, with 96 x 96 frames, keypoints and states. No rewards.",
        aliases=("pusht_cchi_v7_replay",),
        environment=PUSHT,
        steps=25_650,
        episodes=206,
        disk_bytes=(25_650 + 206) * _PUSHT_STEP_BYTES,
    )
    for suffix, actions in (("", "relative"), ("_abs", "absolute")):
        yield _spec(
            f"block_pushing{suffix}",
            "block_pushing",
            f"A script pushing two blocks into two targets, with {actions} actions. No rewards.",
            options={"split": f"multimodal_push_seed{suffix}", "last_row": "final"},
        )
    yield _spec("pusht_real", "pusht_real", "PushT on a real arm: its states and actions, and its videos on request.")


FAMILY = Family(name="diffusion_policy", specs=_specs)
