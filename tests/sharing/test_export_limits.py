"""Exports that fail, that are large, or that are changed afterwards."""

import json
import os
import resource
import signal
import tracemalloc
from contextlib import contextmanager

import google_crc32c
import gymnasium
import h5py
import numcodecs
import numpy as np
import pytest

import rlhub
from rlhub.errors import DamagedFileError, DiskSpaceError, LimitError, UsageError
from rlhub.sharing import hdf5_file

from support.episodes import numbered_episode, numbered_episodes
from support.stored import column, lengths, load

pytestmark = pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
FORMATS = ["zarr", "minari", "d4rl", "torchrl", "lerobot"]


@contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.fixture
def small(tmp_path):
    return rlhub.from_episodes(numbered_episodes(3, 4), tmp_path / "small")


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_write_is_an_error_and_leaves_the_earlier_export(small, tmp_path, format):
    noise, out = np.random.default_rng(0).normal(size=(20, 101, 4)), tmp_path / "out" / "data-v0"
    episodes = [numbered_episode(0, 100) | {"observations": rows, "infos": {"task": ["a"] * 100}} for rows in noise]
    dataset = rlhub.from_episodes(episodes, tmp_path / "data")
    rlhub.export(small, out, format=format)
    for most in (0, 700, 5_000, 20_000, 50_000):
        with pytest.raises(DiskSpaceError, match="no room") as caught, limited(resource.RLIMIT_FSIZE, most):
            rlhub.export(dataset, out, format=format, overwrite=True)
        assert "RLHUB_HOME" not in str(caught.value)
        assert os.listdir(out.parent) == [out.name]
    assert lengths(load(out)) == [3, 4]


def test_ctrl_c_inside_hdf5_waits_for_its_call_to_end(small, tmp_path, monkeypatch):
    write = hdf5_file._PatientFile.write

    def interrupted(self, data):
        signal.raise_signal(signal.SIGINT)
        return write(self, data)

    monkeypatch.setattr(hdf5_file._PatientFile, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        rlhub.export(small, tmp_path / "out" / "data-v0", format="minari")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert os.listdir(tmp_path / "out") == []


def test_no_chunk_outgrows_the_limit_whatever_its_rows_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.sharing.zarr.CHUNK_BYTES", (2_000, 8_000))
    episode = {
        "observations": {"task": ["x"] * 290 + ["é" * 1000] * 11},
        "rewards": np.ones(300),
        "metadata": {"map": np.ones((3, 1000))},
    }
    dataset = rlhub.from_episodes([episode], tmp_path / "data")
    rlhub.export(dataset, tmp_path / "out")

    def chunk(path):
        return json.loads((tmp_path / "out" / path / "zarr.json").read_text())["chunk_grid"]["configuration"]

    assert chunk("observations/observation/task")["chunk_shape"] == [3]
    assert chunk("episodes/info/map")["chunk_shape"] == [1, 3, 250]
    assert load(tmp_path / "out").digest == dataset.digest


@pytest.mark.slow
def test_a_released_export_with_one_huge_chunk_of_text_loads_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.sharing.zarr.CHUNK_BYTES", (1 << 30, 1 << 30))
    episode = {"observations": ["Stack. " * 100_000] * 400, "rewards": np.ones(399)}
    dataset = rlhub.from_episodes([episode], tmp_path / "data")
    rlhub.export(dataset, tmp_path / "out")
    tracemalloc.start()
    try:
        assert load(tmp_path / "out").digest == dataset.digest
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.fixture
def wordy(tmp_path, monkeypatch):
    """Texts in each table, whose export has many chunks and is read in many blocks."""
    monkeypatch.setattr("rlhub.sharing.zarr.CHUNK_BYTES", (300, 300))
    monkeypatch.setattr("rlhub.converters.zarr.export_texts._READ_AHEAD_BYTES", 40)
    episodes = [
        {
            "observations": np.array([[f"{n} {t}" * t, "é"] for t in range(length + 1)], object),
            "rewards": np.ones(length),
            "infos": {"raw": [bytes([n, t]) * n for t in range(length)]},
            "metadata": {"task": "x" * 9 * n},
        }
        for n, length in enumerate([1, 7, 2, 1, 1, 1, 5])
    ]
    dataset = rlhub.from_episodes(episodes, tmp_path / "data")
    rlhub.export(dataset, tmp_path / "out")
    return dataset


def test_texts_are_read_across_chunks_and_blocks(wordy, tmp_path):
    assert load(tmp_path / "out").digest == wordy.digest
    (tmp_path / "out/observations/observation/c/2/0").unlink()
    assert lengths(load(tmp_path / "out", max_episodes=1)) == [1]
    with pytest.raises(rlhub.RlhubError, match="observation/c/2/0"):
        load(tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "error"),
    [(None, DamagedFileError), (b"\5\0\0\0ab", DamagedFileError), (b"", DamagedFileError), (b"\xff" * 4, LimitError)],
)
def test_a_bad_chunk_of_text_is_refused(wordy, tmp_path, content, error):
    chunk = tmp_path / "out/episodes/info/task/c/0"
    count = numcodecs.Zstd().decode(chunk.read_bytes()[:-4])[:4]
    packed = numcodecs.Zstd().encode(count + (content or b""))
    checked = packed + google_crc32c.value(packed).to_bytes(4, "little")
    chunk.write_bytes(chunk.read_bytes()[:-1] if content is None else checked)
    with pytest.raises(error, match="episodes/info/task/c/0"):
        load(tmp_path / "out")


def test_minari_holds_large_episode_metadata_and_a_seed_that_is_no_number(tmp_path):
    import minari

    episode = numbered_episode(0, 2) | {"facts": {"map": np.arange(20_000.0), "seed": "first"}}
    dataset = rlhub.from_episodes([episode], tmp_path / "data")
    (loss,) = rlhub.export(dataset, tmp_path / "out-v0", format="minari")
    assert "info.seed is called info.seed_" in loss
    (theirs,) = minari.MinariDataset(tmp_path / "out-v0" / "data").storage.get_episode_metadata([0])
    assert (theirs["seed_"], theirs["map"][-1]) == ("first", 19_999)


def test_a_changed_export_is_read_as_it_now_is(small, tmp_path):
    rlhub.export(small, out := tmp_path / "out.hdf5", format="d4rl")
    with h5py.File(out, "r+") as file:
        file["terminals"][0], file["next_observations"][4] = True, -1
    assert lengths(dataset := load(out)) == [1, 2, 2, 2]
    assert column(dataset, "next", "observation")[4].tolist() == [-1, -1]
    with h5py.File(out, "r+") as file:
        file["costs"] = np.arange(7)
    assert column(load(out, refresh=True), "info", "costs").tolist() == list(range(7))


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_format_that_would_keep_no_observation_names_one_that_does(tmp_path, format):
    dataset = rlhub.from_episodes([numbered_episode(0, 1) | {"observations": [b"a", b"b"]}], tmp_path / "data")
    with pytest.raises(UsageError, match=r"leaves no observation.* as zarr"):
        rlhub.export(dataset, tmp_path / "out-v0", format=format)
    assert rlhub.export(dataset, tmp_path / "out-v0") == []


@pytest.mark.parametrize(
    "call",
    [
        lambda ds, out: rlhub.export(ds, None),
        lambda ds, out: rlhub.export(ds, out, format=["zarr"]),
        lambda ds, out: rlhub.export(ds, out, overwrite="no"),
        lambda ds, out: rlhub.export(out, ds),
        lambda ds, out: ds.to_numpy(transitions="no"),
        lambda ds, out: ds.to_torchrl("8"),
        lambda ds, out: ds.to_torchrl(8, storage=None),
        lambda ds, out: ds.to_torchrl(8, sampler="slices"),
    ],
)
def test_arguments_that_cannot_work(small, tmp_path, call):
    with pytest.raises(UsageError):
        call(small, tmp_path / "out")
    assert not (tmp_path / "out").exists()


class Wide(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict({f"c{n}": gymnasium.spaces.Discrete(300) for n in range(150)})
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {f"c{n}": n for n in range(150)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.slow
def test_more_fields_than_open_files(tmp_path):
    with limited(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 100):
        with rlhub.record(Wide(), tmp_path / "data") as env:
            env.reset()
            env.step(0)
        for format in FORMATS:
            rlhub.export(load(tmp_path / "data"), tmp_path / f"{format}-v0", format=format)
            assert column(load(tmp_path / f"{format}-v0"), "next", "observation", "c149").tolist() == [149]
