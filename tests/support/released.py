"""The values in tests/released. They come from plain arithmetic, so no library's version can change them."""

import numpy as np

LOCKED = "https://example.org/log.csv"
OBSERVATIONS = np.array([[1, 0, 0.5], [0, -1, 2]], np.float32)
RUN_SETTINGS = {"hidden_sizes": (4,), "batch_size": 2, "eval_episodes": 0}
FRAMES = (np.arange(3 * 16 * 16 * 3) % 251).astype(np.uint8).reshape(3, 16, 16, 3)
FLAT_FRAMES = FRAMES[:, :4, :4].repeat(4, 1).repeat(4, 2)


def episodes():
    first = {
        "observations": {"arm": np.arange(6.0).reshape(3, 2), "shape": ["a", "é", "a"]},
        "actions": [1, 0],
        "rewards": np.array([0.5, 2], np.float32),
        "terminations": [False, True],
        "infos": {"raw": [b"\0", b"\xff", b""]},
        "facts": {"seed": 7},
    }
    unknown_final = {"observations": {"arm": np.ones((2, 2)), "shape": ["b", "b"]}, "terminations": [False, False]}
    return [first, first | unknown_final | {"facts": {"seed": 8}}]


def image_source(folder, frames=FRAMES):
    np.savez(folder / "frames.npz", observations=frames, actions=[0, 1, 2], rewards=np.ones(3), terminals=[0, 0, 1])
    return folder / "frames.npz"


def mirror_file(mirror):
    (mirror / "example.org").mkdir(parents=True)
    (mirror / "example.org" / "log.csv").write_bytes(b"obs,action,reward,done\n0.5,1,1,0\n1.5,0,2,1\n")
