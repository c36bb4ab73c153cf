"""Write tests/released/<version>: what users can store with this release, and the values that it holds.

Run it once for each new format version, whose folder gets what that version brought. A folder that exists is
never written again: later releases must open it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium

import rlhub
from rlhub.loading.lockfile import Pin, write_lock
from rlhub.store.manifest import FORMAT_VERSION

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

from support.lerobot import make_lerobot  # noqa: E402
from support.released import FLAT_FRAMES, LOCKED, OBSERVATIONS, RUN_SETTINGS, episodes, image_source, mirror_file  # noqa: E402


def write(folder: Path, scratch: Path) -> None:
    dataset = rlhub.from_episodes(episodes(), folder / "store")
    rlhub.export(dataset, folder / "export.zarr")
    rlhub.load_dataset(image_source(scratch), images="compressed").save(folder / "compressed")

    with rlhub.record(gymnasium.make("Pendulum-v1", max_episode_steps=3), scratch / "recording") as env:
        env.reset(seed=0)
        for _ in range(3):
            env.step([0.5])
        shutil.copytree(scratch / "recording", folder / "recording", ignore=shutil.ignore_patterns("*.lock"))

    run = rlhub.train(rlhub.load_dataset(folder / "recording"), "iql", out=folder / "run", steps=2, **RUN_SETTINGS)
    (folder / "actions.json").write_text(json.dumps(run.policy(OBSERVATIONS).tolist()))

    mirror_file(scratch / "mirror")
    write_lock(folder / "rlhub.lock", [Pin.of(LOCKED, rlhub.load_dataset(LOCKED).manifest)])


def write_second(folder: Path, scratch: Path) -> None:
    source = make_lerobot(scratch / "robot", (5, 3), cameras={"top": 2})
    rlhub.load_dataset(source, images="video", keys=["observation.images.top"]).save(folder / "video")
    rlhub.load_dataset(image_source(scratch, FLAT_FRAMES), images="compressed").save(folder / "compressed")


if __name__ == "__main__":
    (target := TESTS / "released" / str(FORMAT_VERSION)).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(RLHUB_HOME=f"{temporary}/cache", RLHUB_MIRROR=f"{temporary}/mirror")
        os.chdir(target)  # So that no path of this machine ends up in the files.
        {1: write, 2: write_second}[FORMAT_VERSION](Path(), Path(temporary))
