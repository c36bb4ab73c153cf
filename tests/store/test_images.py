import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlhub
from benchmarks.writers.images import image_files
from rlhub.core.images import encoded_images
from rlhub.errors import FormatError, UsageError

from support.procgen import procgen_archive, procgen_episode


@pytest.fixture
def archive(tmp_path):
    """A still background with a moving dot, as games have."""
    episodes = [procgen_episode(length, length) for length in (70, 1, 32, 31)]
    for episode in episodes:
        frames = episode["observations"]
        frames[:] = frames[0]
        frames[np.arange(len(frames)), :, np.arange(len(frames)) % 64, 5] ^= 255
    (tmp_path / "bigfish.tar.xz").write_bytes(procgen_archive(episodes))
    return tmp_path / "bigfish.tar.xz"


def disk_bytes(ds):
    return sum(file["size"] for file in ds.manifest["files"].values())


def test_compressed_frames_are_bit_exact_and_smaller(archive, tmp_path):
    raw, packed = rlhub.load_dataset(archive), rlhub.load_dataset(archive, images="compressed")
    assert (raw[:] == packed[:]).all()
    assert (raw[[133, 0, 33, 33]] == pickle.loads(pickle.dumps(packed))[[133, 0, 33, 33]]).all()
    assert disk_bytes(packed) < disk_bytes(raw) / 8
    assert packed.manifest["observation_space"] == raw.manifest["observation_space"]
    assert TensorDict.load_memmap(packed.path)["observations"].batch_size == (138,)

    saved = packed.select([3, 0]).save(tmp_path / "saved")
    assert (saved[:] == raw.select([3, 0])[:]).all()
    assert disk_bytes(saved) < disk_bytes(raw) / 8


def test_buffers_read_compressed_frames(archive):
    datasets = rlhub.load_dataset(archive), rlhub.load_dataset(archive, images="compressed")
    raw, packed = (rlhub.ReplayBuffer(ds, batch_size=40, frame_stack=2).sample() for ds in datasets)
    assert (raw == packed).all()


@pytest.mark.parametrize(("size", "shape"), [(32, (3, 32, 32)), ((16, 48), (3, 16, 48))])
def test_image_size_resamples_and_says_so(archive, size, shape):
    raw, small = rlhub.load_dataset(archive), rlhub.load_dataset(archive, image_size=size)
    expected = torch.nn.functional.interpolate(
        raw[:]["observation"].float(), shape[1:], mode="bilinear", antialias=True
    )
    assert (small[:]["observation"] - expected).abs().max() <= 1.5
    assert small.manifest["observation_space"]["shape"] == list(shape)
    assert any("resized" in note for note in small.manifest["notes"])


def test_a_broken_image_is_named(tmp_path):
    files = image_files(np.zeros((2, 16, 16, 3), np.uint8))
    episode = {"observations": {"wrist": encoded_images([*files, files[0][:40]])}}
    with pytest.raises(FormatError, match=r"episode 0: observation\.wrist: an image is cut short"):
        rlhub.from_episodes([episode], tmp_path / "store")


@pytest.mark.parametrize("options", [{"images": "jpeg"}, {"image_size": 0}, {"image_size": (1, 2, 3)}])
def test_bad_image_options(archive, options):
    with pytest.raises(UsageError, match="image"):
        rlhub.load_dataset(archive, **options)
