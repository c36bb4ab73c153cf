"""`images="compressed"` on real Procgen frames: a game with a still background, and one that scrolls."""

from collections.abc import Iterator
from pathlib import Path

import rlhub
from benchmarks import data
from benchmarks.harness import Result, race
from rlhub.store.cache import size_of

SETTINGS = {"rlhub": "compressed", "compressed-v1": "compressed-v1", "raw": "raw"}


def on_game(game: str, archive: Path, *, target: str = "") -> Iterator[Result]:
    datasets = {label: rlhub.load_dataset(archive, images=images) for label, images in SETTINGS.items()}
    raw = datasets["raw"]
    for packed in (datasets["rlhub"], datasets["compressed-v1"]):
        assert all((raw.episode(n) == packed.episode(n)).all() for n in range(raw.num_episodes))
    sizes = {label: size_of(dataset.path) / 2**20 for label, dataset in datasets.items()}
    yield Result(f'images="compressed" on {game}, size on disk', "MiB", sizes.pop("rlhub"), sizes)

    datasets["a tenth of the steps"] = rlhub.load_dataset(archive, images="compressed", max_steps=len(raw) // 10)
    rivals = {label: rlhub.ReplayBuffer(dataset, 256).sample for label, dataset in datasets.items()}
    yield race(f'images="compressed" on {game}, 256 frames with next', rivals, target=target)


def run(_folder: Path) -> Iterator[Result]:
    yield from on_game("bigfish", data.procgen_archive(), target="3 ms on 2 cores")
    yield from on_game("coinrun", data.procgen_archive(10_000, game="coinrun", preset=0))
