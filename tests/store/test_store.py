"""A store's files: their layout, their digest, and what damage does."""

import errno
import json
import pickle
import shutil

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rlhub
from rlhub.errors import DiskSpaceError, FormatError, StoreError
from rlhub.store.reader import verify_store

from support.episodes import numbered_episode, numbered_episodes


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


AWKWARD = ["shape", "device", "_type", "con", "meta.json", "a.memmap", "", ".", "..", "a/b", "A", "a"]
AWKWARD += ["é ~%", "x" * 300]
names = st.sampled_from(AWKWARD) | st.text(max_size=4)
dtypes = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()
fields = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3).map(lambda s: (4, *s)))
fields |= st.lists(st.text(), min_size=4, max_size=4) | st.lists(st.binary(), min_size=4, max_size=4)
trees = st.recursive(
    fields, lambda t: st.dictionaries(names, t, min_size=1, max_size=4) | st.tuples(t, t), max_leaves=6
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
    # Older releases of tensordict leave out an array without elements, which has no file.
    has_file = [leaf["file"] in ds.manifest["files"] for leaf in ds.manifest["leaves"]]
    assert len(list(TensorDict.load_memmap(path).keys(True, True))) in (len(has_file), sum(has_file))
    assert len({name.lower() for name in ds.manifest["files"]}) == len(ds.manifest["files"])
    verify_store(path)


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
        (lambda manifest: manifest.update(format_version=3), "Upgrade rlhub"),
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


def test_no_flipped_bit_of_a_manifest_passes_verify(tmp_path):

    path = rlhub.from_episodes(numbered_episodes(2), tmp_path / "data", env="Pendulum-v1").path / "rlhub.json"
    original = path.read_bytes()
    for position in range(0, len(original), 3):
        flipped = bytearray(original)
        flipped[position] ^= 1 << position % 7
        path.write_bytes(flipped)
        with pytest.raises(StoreError):
            verify_store(path.parent)
