"""Gen-DGRL: PPO's play on the 16 Procgen games, in 8 categories."""

from collections.abc import Iterator
from typing import NamedTuple

from rlhub.core import spaces
from rlhub.core.spec import procgen_environment
from rlhub.plugin import DatasetSpec, Family, Origin

from .tables import read_table

_HOST = "https://dl.fbaipublicfiles.com/DGRL"
_FRAME = (3, 64, 64)
_STEP_BYTES = 3 * 64 * 64 + 14


class _Category(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    steps: int
    newer_folder: str
    older_file: str
    content: str
    level: int | None = None


def _single_level(level: int, quality: str) -> _Category:
    folder, suffix, content = {
        "E": ("expert", "", "Expert"),
        "S": ("suboptimal", "_suboptimal", "Mixed-quality"),
    }[quality]
    return _Category(
        f"level_{level}_{quality}",
        (f"100k_{level}_{quality}",),
        100_000,
        f"100k/level_{level}/{folder}",
        f"100k_procgen_dataset_{level}{suffix}.tar",
        f"{content} play on the one level with seed {level}",
        level,
    )


_FINAL = "The final PPO checkpoint on levels 0 to 199"
_PARTLY_TRAINED = "PPO checkpoints aimed at 75% of the expert's return, on levels 0 to 199"
_HISTORY = "PPO's whole training history on levels 0 to 199 (not expert data, despite its path)"
_CATEGORIES = (
    _Category("1M_E", ("1M_200_E",), 10**6, "1M/level_200/expert", "1M/expert/{}.tar.xz", _FINAL),
    _Category("1M_S", ("1M_200_S",), 10**6, "1M/level_200/suboptimal", "1M/suboptimal/{}.tar.xz", _PARTLY_TRAINED),
    _Category("10M", ("10M_200_E", "10M_200"), 10**7, "10M/level_200/expert", "10M/{}.tar.xz", _FINAL),
    _Category("25M", ("25M_200_E", "25M_200"), 25 * 10**6, "25M/level_200/expert", "25M/{}.tar.xz", _HISTORY),
    *(_single_level(level, quality) for level in (1, 40) for quality in "ES"),
)

# Reported for the older tree only. The newer one serves other bytes.
_OLDER_SIZES = {"coinrun-1M_E": 785_564_900, "chaser-1M_E": 178_687_792, "chaser-1M_S": 177_259_832}
_OLDER_DIGESTS = {"coinrun-1M_E": "15d18d3d74bca49f65961b5340766720c33eedfaa900372509d4f0a56eaf7cd4"}


def _specs() -> Iterator[DatasetSpec]:
    frames = spaces.box(_FRAME, "uint8", low=0, high=255)
    for row in read_table("gendgrl_games.csv"):
        game = row["game"]
        for category in _CATEGORIES:
            name = f"{game}-{category.name}"
            is_counted = category.name == "1M_E"
            steps = int(row["steps_1M_E"]) if is_counted else category.steps
            older = f"{_HOST}/{category.older_file.format(game)}"
            yield DatasetSpec(
                id=name,
                family="gendgrl",
                format="gendgrl",
                aliases=tuple(f"{game}-{alias}" for alias in category.aliases),
                origins=(
                    Origin(f"{_HOST}/Procgen/Datasets/Compressed/{category.newer_folder}/{game}.tar.xz"),
                    Origin(older, size=_OLDER_SIZES.get(name), sha256=_OLDER_DIGESTS.get(name)),
                ),
                options={"game": game},
                description=f"{category.content}, in Procgen's {game} (easy mode).",
                licence="CC BY-NC 4.0 (non-commercial; the repository's licence, as the data states none)",
                citation=(
                    "Mediratta, You, Jiang, Raileanu. The Generalization Gap in Offline Reinforcement "
                    "Learning. ICLR 2024. arXiv:2312.05742"
                ),
                environment=procgen_environment(game, only_level=category.level),
                reference_scores=(float(row["easy_min"]), float(row["easy_max"])),
                observation_space=frames,
                action_space=spaces.discrete(15),
                has_final_observations=False,
                episode_facts=("level_seed",),
                steps=steps,
                episodes=int(row["episodes_1M_E"]) if is_counted else None,
                disk_bytes=steps * _STEP_BYTES,
            )


FAMILY = Family(name="gendgrl", specs=_specs)
