"""The formats of dm_env time steps: V-D4RL's shards, its episode files, and ExORL's zips."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.formats import Case
from rlhub.core.trees import Array

_RNG = np.random.default_rng(0)


def _time_steps(rows: int) -> dict[str, Array]:
    acted = (np.arange(rows) > 0).astype(np.float32)
    action = _RNG.random((rows, 6), np.float32) * acted[:, None]
    return {"action": action, "reward": _RNG.random(rows, np.float32) * acted, "discount": np.ones(rows, np.float32)}


def _frames(side: int) -> Array:
    return _RNG.integers(0, 256, (501, side // 4, side // 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)


def _make_shard(folder: Path) -> Path:
    episode = _time_steps(501) | {"observation": _frames(84).transpose(0, 3, 1, 2)}
    with h5py.File(folder / "0.hdf5", "w") as file:
        for name, rows in (episode | {"step_type": np.array([0, *[1] * 499, 2])}).items():
            file.create_dataset(name, data=np.concatenate([rows] * 20), compression="gzip")
    return folder / "0.hdf5"


def _decode_shard(path: Path) -> None:
    with h5py.File(path) as file:
        for dataset in file.values():
            dataset[()]


def _npz(arrays: dict[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def _make_folder(folder: Path) -> Path:
    data = _npz(_time_steps(501) | {"image": _frames(64)})
    for number in range(60):
        (folder / f"{number}-501.npz").write_bytes(data)
    return folder


def _decode_folder(folder: Path) -> None:
    for path in folder.iterdir():
        with np.load(path) as file:
            dict(file)


def _make_zip(folder: Path) -> Path:
    state = {"observation": _RNG.random((1001, 24), np.float32), "physics": _RNG.random((1001, 18))}
    data = _npz(_time_steps(1001) | state)
    with zipfile.ZipFile(folder / "proto.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(400):
            archive.writestr(f"buffer/episode_{number:06}_1000.npz", data)
    return folder / "proto.zip"


def _decode_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            dict(np.load(io.BytesIO(archive.read(name))))


CASES = [
    Case("vd4rl 84px", _make_shard, _decode_shard),
    Case("vd4rl 64px", _make_folder, _decode_folder),
    Case("exorl", _make_zip, _decode_zip),
]
