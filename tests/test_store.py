import errno
import json
import pickle
import shutil

import gymnasium
import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from makers import numbered_episode, numbered_episodes
from tensordict import TensorDict

import rlhub
from rlhub.errors import DataWarning, DiskSpaceError, FormatError, StoreError, UsageError
from rlhub.store.reader import verify_store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store é"


def test_the_layout_that_tensordict_sees(path):
    episodes = [numbered_episode(0, 2, ending="terminated"), numbered_episode(1, 3, ending=None, final_known=False)]
    ds = rlhub.from_episodes(episodes, path)
    stored = TensorDict.load_memmap(ds.path)
    assert stored["observations", "observation"].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2], [1, 2]]
    assert stored["steps", "terminated"].tolist() == [False, True, False, False, False]
    assert not stored["steps", "truncated"].any()
    table = {name: values.tolist() for name, values in stored["episodes"].items()}
    assert table == {"start": [0, 2], "length": [2, 3], "final_known": [True, False], "return": [2.125, 6.375]}
    assert ds[:]["next", "truncated"][:, 0].tolist() == [False, False, False, False, True]
    assert str(path.parent) not in (path / "rlhub.json").read_text()


AWKWARD = [
    "shape",
    "device",
    "_type",
    "",
    ".",
    "..",
    "a/b",
    "A",
    "a",
    "a.memmap",
    "meta.json",
    "con",
    "é ~%",
    "x" * 300,
]
names = st.sampled_from(AWKWARD) | st.text(max_size=4)
dtypes = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()
leaves = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3).map(lambda s: (4, *s)))
leaves |= st.lists(st.text(), min_size=4, max_size=4) | st.lists(st.binary(), min_size=4, max_size=4)
trees = st.recursive(
    leaves, lambda t: st.dictionaries(names, t, min_size=1, max_size=4) | st.tuples(t, t), max_leaves=6
)


def walk(tree, key):
    if not isinstance(tree, dict | tuple):
        return {key: tree}
    members = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {path: leaf for name, sub in members for path, leaf in walk(sub, (*key, str(name))).items()}


@settings(max_examples=60)
@given(trees)
def test_any_nested_schema_comes_back_bit_for_bit(path, tree):
    episode = {"observations": tree, "rewards": [0, 1, 2]}
    ds = rlhub.from_episodes([episode, episode], path, overwrite=True)
    steps = ds.episode(1)
    for key, source in walk(tree, ("observation",)).items():
        for found, expected in ((steps[key], source[:3]), (steps["next"][key], source[1:])):
            if isinstance(source, list):
                assert list(found) == expected
            else:
                assert (found.numpy().dtype.name, found.shape) == (source.dtype.name, expected.shape)
                assert found.numpy().tobytes() == expected.astype(source.dtype.newbyteorder("=")).tobytes()
    assert len(list(TensorDict.load_memmap(path).keys(True, True))) == len(ds.manifest["leaves"])
    assert len({name.lower() for name in ds.manifest["files"]}) == len(ds.manifest["files"])
    verify_store(path)


def test_absent_fields_stay_absent(path):
    ds = rlhub.from_episodes([{"observations": np.zeros((3, 2))}], path)
    assert set(ds[0]["next"].keys()) == {"observation", "terminated", "truncated", "done", "last", "valid"}
    assert "action" not in rlhub.ReplayBuffer(ds, batch_size=2).sample()
    assert "return" not in ds.episodes


def test_the_lossless_exceptions_to_the_sources_dtype(path):
    episode = {
        "observations": np.zeros(3, np.int8),
        "actions": np.array([[1], [4]], np.uint8),
        "rewards": [1, 2**24 + 1],
    }
    steps = rlhub.from_episodes([episode], path)[:]
    assert (steps["observation"].dtype, steps["action"].dtype) == (torch.int8, torch.int64)
    assert steps["action"].tolist() == [1, 4]
    assert steps["next", "reward"].tolist() == [[1], [2**24 + 1]]


def test_discrete_settles_what_actions_are(path):
    def space(actions, **options):
        episodes = [{"observations": np.zeros(2), "actions": actions}]
        return rlhub.from_episodes(episodes, path, overwrite=True, **options).manifest["action_space"]

    assert space([0.0, 2.0])["type"] == space([0, 2], discrete=False)["type"] == "Box"
    assert space([0.0, 2.0], discrete=True)["n"] == 3
    assert space([0, 2], action_space=gymnasium.spaces.Discrete(7))["n"] == 7
    with pytest.raises(FormatError, match="not one whole number"):
        space([0.5, 2.0], discrete=True)


def test_a_dtype_that_widens_between_episodes_loses_nothing(path):
    first, second = numbered_episodes(2, 2)
    first["facts"], second["facts"] = {"seed": 5}, {"seed": 2**63 + 1}
    second["rewards"] = np.array([0.1, 1e-300])
    ds = rlhub.from_episodes([first, second], path)
    assert ds[:]["next", "reward"][:, 0].tolist() == [1, 1.125, 0.1, 1e-300]
    assert ds.episodes["info", "seed"].tolist() == [5, 2**63 + 1]
    verify_store(path)


def test_infos_are_aligned_or_skipped_by_name(path):
    episodes = numbered_episodes(2, 3)
    for episode, length in zip(episodes, (2, 3), strict=True):
        episode["infos"] = {
            "step": np.arange(length),
            "seen": np.arange(length + 1) + 10 * length,
            "ragged": [[1] * n for n in range(length)],
            "short": [1],
            f"only{length}": np.zeros(length),
        }
    with pytest.warns(DataWarning) as caught:
        ds = rlhub.from_episodes(episodes, path)
    assert sorted(str(w.message).split(":")[0] for w in caught) == [
        f"Skipped info.{name}" for name in ("only2", "only3", "ragged", "short")
    ]
    steps = ds[:]
    assert set(steps["info"].keys()) == {"step", "seen"}
    assert steps["info", "seen"].tolist() == [20, 21, 30, 31, 32]
    assert steps["next", "info", "seen"].tolist() == [21, 22, 31, 32, 33]
    verify_store(path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"actions": np.zeros((2, 1), "f4")}, "reward has 3 rows, but action has 2"),
        ({"observations": np.zeros((6, 2), "f4")}, "observation has 6 rows"),
        ({"observations": np.zeros((4, 3), "f4")}, r"observation has rows of shape \(3,\)"),
        ({"observations": np.zeros((4, 2), "u1")}, "observation is uint8, but float32"),
        ({"rewards": None}, "reward is in earlier episodes"),
        ({"rewards": np.zeros((3, 2))}, "one number for each step"),
    ],
)
def test_one_bad_episode_among_many(path, change, complaint):
    episodes = numbered_episodes(*[3] * 100)
    episodes[57] |= change
    with pytest.raises(FormatError, match=f"episode 57: .*{complaint}"):
        rlhub.from_episodes(episodes, path)
    assert not list(path.parent.iterdir())
    with pytest.warns(DataWarning, match="episode 57"):
        ds = rlhub.from_episodes(episodes, path, skip_bad_episodes=True)
    assert ds[::3]["observation"][:, 0].tolist() == [n for n in range(100) if n != 57]


def test_a_generator_may_reuse_its_arrays(path):
    def episodes():
        frames = np.empty((300, 100, 100), np.uint8)
        for number in range(8):
            frames[:] = number
            yield {"observations": frames}

    ds = rlhub.from_episodes(episodes(), path)
    assert ds[::300]["observation"][:, 0, 0].tolist() == list(range(8))
    verify_store(path)


def test_misspelt_fields_and_no_episodes(path):
    with pytest.raises(UsageError, match="Did you mean rewards"):
        rlhub.from_episodes([{"observations": [1, 2], "reward": [1]}], path)
    with pytest.raises(FormatError, match="no episodes"):
        rlhub.from_episodes([], path)


def test_flat_arrays_are_cut_where_the_next_observation_breaks(path):
    observations = np.array([0, 1, np.nan, 7, 0.0, 20])
    following = np.array([1, np.nan, 3, -0.0, 9, 21])
    with pytest.warns(DataWarning, match="At 2 rows"):
        ds = rlhub.from_arrays(
            path, observations=observations, next_observations=following, terminals=[0, 0, 0, 0, 1, 0]
        )
    assert ds.episodes["length"].tolist() == [3, 1, 1, 1]
    assert ds.episodes["info", "source_episode"].tolist() == [0, 0, 0, 1]
    assert ds[:]["next", "observation"].numpy().tobytes() == following.tobytes()
    assert ds[:]["next", "truncated"][:, 0].tolist() == [False, False, True, True, False, True]


@pytest.mark.parametrize("ends", [[2, 6], [0, 1, 0, 0, 0, 1], np.arange(6) % 4 == 1])
def test_episode_ends_override_the_flags(path, ends):
    ds = rlhub.from_arrays(path, observations=np.zeros(6), terminals=[1, 0, 0, 1, 1, 0], episode_ends=ends)
    assert ds.episodes["length"].tolist() == [2, 4]
    assert ds[:]["next", "terminated"].sum() == 3


def test_episode_ends_that_do_not_reach_the_last_row(path):
    with pytest.raises(FormatError, match="of which the last is 6"):
        rlhub.from_arrays(path, observations=np.zeros(6), episode_ends=[1, 5])


def test_time_limits_are_noticed_and_can_be_marked(path):
    terminals = np.isin(np.arange(27), [9, 12, 22])
    with pytest.warns(DataWarning, match="time_limit=10"):
        rlhub.from_arrays(path, observations=np.zeros(27), terminals=terminals)
    ds = rlhub.from_arrays(path, observations=np.zeros(27), terminals=terminals, time_limit=10, overwrite=True)
    assert np.flatnonzero(ds[:]["next", "terminated"]).tolist() == [12]
    unflagged = rlhub.from_arrays(path, observations=np.zeros(27), time_limit=10, overwrite=True)
    assert unflagged.episodes["length"].tolist() == [10, 10, 7]


def test_existing_paths_are_safe(path, tmp_path):
    first = rlhub.from_episodes(numbered_episodes(2), path)
    with pytest.raises(StoreError, match="overwrite=True"):
        rlhub.from_episodes(numbered_episodes(3), path)
    with pytest.raises(FormatError):
        rlhub.from_episodes([{}], path, overwrite=True)
    assert rlhub.load_dataset(path).digest == first.digest
    with pytest.raises(StoreError, match="not an rlhub store"):
        rlhub.from_episodes(numbered_episodes(3), tmp_path, overwrite=True)
    pickled = pickle.dumps(first)
    assert len(rlhub.from_episodes(numbered_episodes(3), path, overwrite=True)) == 3
    with pytest.raises(StoreError, match="replaced"):
        pickle.loads(pickled)


def test_a_full_disk_publishes_nothing(path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(DiskSpaceError, match="No space"):
        rlhub.from_episodes(numbered_episodes(2), path)
    assert not list(path.parent.iterdir())


def test_damage_is_named_and_nothing_is_padded(path):
    rlhub.from_episodes(numbered_episodes(3, 3), path)
    file = path / "steps/action.memmap"
    data = file.read_bytes()
    file.write_bytes(b"\1" + data[1:])
    with pytest.raises(StoreError, match=r"steps/action\.memmap changed"):
        verify_store(path)
    file.write_bytes(data[:-4])
    with pytest.raises(StoreError, match=r"steps/action\.memmap has 20 bytes"):
        rlhub.load_dataset(path)
    assert file.stat().st_size == 20
    file.unlink()
    with pytest.raises(StoreError, match=r"steps/action\.memmap is missing"):
        rlhub.load_dataset(path)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda manifest: manifest.update(format_version=2), "Upgrade rlhub"),
        (lambda manifest: manifest["leaves"][0].update(encoding="new"), "encoding 'new'"),
        (lambda manifest: manifest["leaves"][0].update(dtype="int32"), "does not match its digest"),
        (lambda manifest: manifest["files"].update({"../outside": {"size": 0}}), "outside its own folder"),
        (lambda manifest: manifest.pop("steps"), "cannot be read"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(path, edit, complaint):
    manifest = rlhub.from_episodes(numbered_episodes(3), path).manifest
    edit(manifest)
    (path / "rlhub.json").write_text(json.dumps(manifest))
    with pytest.raises(StoreError, match=complaint):
        rlhub.load_dataset(path)


def test_the_digest_covers_content_and_not_provenance(path, tmp_path):
    ds = rlhub.from_episodes(numbered_episodes(2, 3), path)
    assert ds.save(tmp_path / "copy").digest == ds.select([0, 1]).save(tmp_path / "view").digest == ds.digest
    assert rlhub.load_dataset(shutil.copytree(path, tmp_path / "moved")).digest == ds.digest
    assert rlhub.from_episodes(numbered_episodes(3, 2), tmp_path / "other").digest != ds.digest


@pytest.mark.parametrize("fields", [1, 20], ids=["in large pieces", "with too many fields for those"])
def test_files_of_many_pieces_are_whole_and_in_order(path, fields):
    rng = np.random.default_rng(0)
    lengths = [4095, 1, 70_000, 4096, 250_000 if fields == 1 else 9]
    episodes = [{"observations": {str(n): rng.random((rows, 2)) for n in range(fields)}} for rows in lengths]
    dataset = rlhub.from_episodes(episodes, path)
    verify_store(path)
    for name, values in dataset[:]["observation"].items():
        assert np.array_equal(values, np.concatenate([episode["observations"][name] for episode in episodes]))
