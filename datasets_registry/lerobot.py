"""LeRobot's datasets on the Hub. The catalogue is open: the table lists LeRobot's own, and any repository resolves."""

import re
from collections.abc import Iterator

from rlhub.core.spec import PUSHT, PUSHT_DATASETS
from rlhub.plugin import DatasetSpec, Family, Origin

from ._shared import hub_url
from .tables import read_table

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MINARI_ID_OR_FILE = re.compile(r".*(-v\d+|\.[A-Za-z]\w*)")
# Steps, episodes, the side of the one camera's frames, and the size of the repository.
_REPORTED = {
    "lerobot/pusht": (25_650, 206, 96, 7_500_000),
    "lerobot/umi_cup_in_the_wild": (699_432, 1447, 224, 3_150_000_000),
}


def _spec(name: str, licence: str = "") -> DatasetSpec:
    steps, episodes, side, size = _REPORTED.get(name, (0, 0, 0, 0))
    return DatasetSpec(
        id=name,
        family="lerobot",
        format="lerobot",
        # LeRobot itself takes the tag of its format version. Many repositories lack it, and in others it is stale.
        revision="main",
        origins=(Origin(f"{hub_url(name)}/"),),
        description="A LeRobot dataset.",
        licence=f"{licence} (as its card states)" if licence else "unknown (see its card on the Hub)",
        citation=(
            "Cadene et al. LeRobot: State-of-the-art Machine Learning for Real-World Robotics in Pytorch. 2024. "
            "github.com/huggingface/lerobot; and the dataset's authors"
        ),
        environment=PUSHT if name in PUSHT_DATASETS else None,
        steps=steps or None,
        episodes=episodes or None,
        disk_bytes=(steps + episodes) * side * side * 3 or None,
        disk_bytes_by_images={"video": size} if size else {},
    )


def _specs() -> Iterator[DatasetSpec]:
    return (_spec(row["id"], row["licence"]) for row in read_table("lerobot_datasets.csv"))


def _guess(name: str, family_was_named: bool) -> DatasetSpec | None:
    is_ours = family_was_named or not _MINARI_ID_OR_FILE.fullmatch(name)
    return _spec(name) if is_ours and _REPOSITORY.fullmatch(name) else None


FAMILY = Family(name="lerobot", specs=_specs, guess=_guess)
