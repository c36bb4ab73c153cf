"""Made-up archives in Gen-DGRL's layout, and where the registry looks for one."""

import lzma

import numpy as np

from support.files import npy_bytes, tar_bytes

ID = "bigfish-1M_E"
BIGFISH = "https://dl.fbaipublicfiles.com/DGRL/Procgen/Datasets/Compressed/1M/level_200/expert/bigfish.tar.xz"


BIGFISH_OLDER = "https://dl.fbaipublicfiles.com/DGRL/1M/expert/bigfish.tar.xz"


def procgen_episode(length, seed=0, *, dtype=np.uint8, side=64):
    rng = np.random.default_rng(seed)
    return {
        "observations": rng.integers(0, 256, (length + 1, 3, side, side)).astype(dtype),
        "actions": rng.integers(0, 15, (length, 1)),
        "rewards": rng.integers(0, 2, (length, 1)).astype(np.float32),
        "dones": (np.arange(length) == length - 1).astype(np.float32),
    }


def procgen_members(episodes, game="bigfish"):
    """Upstream's member names. The level seed of episode n is 10 + n."""
    members = {}
    for number, episode in enumerate(episodes):
        length, total = len(episode["dones"]), episode["rewards"].sum()
        members[f"{game}/20230329T100243_{number}_{length}_{10 + number}_{total:.2f}.npy"] = npy_bytes(episode)
    return members


def procgen_archive(episodes, game="bigfish"):
    return lzma.compress(tar_bytes(procgen_members(episodes, game)), preset=0)


ARCHIVE = procgen_archive([procgen_episode(10, seed) for seed in range(10)])
OTHER = procgen_archive([procgen_episode(10, seed) for seed in range(20, 30)])
PART = len(ARCHIVE) * 2 // 5
"""Where a transfer of either breaks."""


def serve(mirror, game="bigfish", seed=0):
    episodes = [procgen_episode(3 + n, seed + n) for n in range(3)]
    mirror.add(BIGFISH.replace("bigfish", game), procgen_archive(episodes, game))


LOAD = f"import rlhub; print(rlhub.load_dataset({ID!r}).digest)"
