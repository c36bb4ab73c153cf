"""Whatever an export changes is in its list of losses, and whatever is in that list was changed."""

import json
import os
import re

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.core import spaces
from rlhub.core.trees import dotted, flatten
from rlhub.dataset.dataset import view_behind
from rlhub.dataset.gather import Steps, all_keys
from rlhub.errors import UsageError

from support.stored import load
from support.varied import varied_dataset

pytestmark = pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
SEEDS = [
    *range(4),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, int(os.environ.get("SEEDS", 14)))),
]
FACTS = {"description": "description", "licence": "licence", "citation": "citation", "environment": "environment"}
FACTS |= {"reference_scores": "reference scores", "fps": "fps"}


def steps_of(dataset):
    steps = Steps.at(view := view_behind(dataset), np.arange(len(dataset)))
    return {key: steps.read(key) for key in all_keys(view) if key != ("index",)}


def metadata_of(dataset):
    columns = view_behind(dataset).episode_columns.items()
    return {key: column.per_episode(np.arange(dataset.num_episodes)) for key, column in columns if key[0] == "info"}


def is_same(first, second):
    if second is None or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.tolist() == second.tolist() if first.dtype.hasobject else first.tobytes() == second.tobytes()


class Losses:
    """Each sentence, and each name in one, has to be claimed by a difference."""

    def __init__(self, sentences):
        self.sentences, self.left_out, self.renamed = [], [], []
        for sentence in sentences:
            if named := re.fullmatch(r"(?s).*?[Ll]eft out(?: of the episode metadata)?: (.*)\.", sentence):
                self.left_out += [("metadata" in sentence[: named.start(1)], name) for name in named[1].split(", ")]
            elif named := re.fullmatch(r"(?s).*?, so (.* is called .*)\.", sentence):
                pairs = (pair.split(" is called ") for pair in named[1].split(", "))
                self.renamed += [("metadata" in sentence[: named.start(1)], *pair) for pair in pairs]
            else:
                self.sentences.append(sentence)

    def claim(self, words):
        sentence = next((sentence for sentence in self.sentences if words in sentence), None)
        assert sentence, f"{words!r} is not among {self.sentences}"
        self.sentences.remove(sentence)
        return sentence

    def claim_differences(self, ours, theirs, *, is_metadata, spelt=None):
        """Returns the key that each field which was kept now has. `spelt` is what a consumer other than rlhub sees."""
        kept = {}
        for key, values in ours.items():
            own, is_next = dotted(key).removeprefix("next."), key[0] == "next"
            called = [new for table, old, new in self.renamed if (table, old) == (is_metadata, own)]
            if spelt is not None and called and key in theirs:
                assert any(is_same(values, spelt.get("next." * is_next + new)) for new in called), key
                kept[key] = key
            names = [] if spelt is not None else ["next." * is_next + new for new in called]
            places = [*(other for other in theirs if dotted(other) in names), key]
            place = next((other for other in places if is_same(values, theirs.get(other))), None)
            if place is None:
                assert {(is_metadata, dotted(key)), (is_metadata, own)} & set(self.left_out), (
                    f"{key} changed in silence"
                )
            else:
                kept[key] = place
        lost = {dotted(key) for key in ours if key not in kept}
        moved = {dotted(key) for key, place in kept.items() if place != key or spelt is not None}
        assert {name for table, name in self.left_out if table == is_metadata} <= lost
        assert {old for table, old, _ in self.renamed if table == is_metadata} <= moved
        return kept


def with_next_observations(steps, metadata, losses):
    """What must become of unknown final observations in a format that needs them."""
    unknown, terminated = ~steps["next", "valid"][:, 0], steps["next", "terminated"][:, 0]
    if (unknown & terminated).any():
        losses.claim(f"in {(unknown & terminated).sum()} terminated episode")
    if not (dropped := unknown & ~terminated).any():
        return steps, metadata
    emptied = (dropped & (steps["step",] == 0)).sum()
    assert (f"leaves out {emptied} episode" in losses.claim(f"{dropped.sum()} truncated episode")) == bool(emptied)
    steps = {key: values[~dropped] for key, values in steps.items()}
    episodes, steps["episode",] = np.unique(steps["episode",], return_inverse=True)
    steps["next", "last"] = last = (np.diff(steps["episode",], append=-1) != 0)[:, None]
    steps["next", "truncated"] |= last & ~steps["next", "terminated"]
    steps["next", "done"] |= last
    return steps, {key: values[episodes] for key, values in metadata.items()}


def as_d4rl_has_them(steps, losses):
    if (steps["next", "done"] & ~steps["next", "last"]).any():
        losses.claim("inside one")
    last, valid = steps["next", "last"][:, 0], steps["next", "valid"][:, 0]
    if valid[last].any() and not valid.all():
        losses.claim("Some final observations are unknown")
        steps["next", "valid"] = ~steps["next", "last"]
        for key in [key for key in steps if key[0] == "observation"]:
            steps["next", *key][last] = steps[key][last]
    return steps


def seen_by_h5py(path):
    """Every array, under the name that its batch key would have."""
    fields = {"observations": "observation", "actions": "action", "infos": "info"}
    fields["next_observations"], found = "next.observation", {}

    def visit(name, node):
        if isinstance(node, h5py.Dataset):
            first, *others = name.split("/")
            found[".".join([fields.get(first, first), *others])] = node.asstr()[:] if node.dtype.hasobject else node[:]

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


def seen_by_tensordict(path):
    from tensordict import TensorDict

    return {dotted(key): values.numpy() for key, values in TensorDict.load_memmap(path).items(True, True)}


def assert_minari_sees(path, dataset):
    import minari

    theirs, steps = minari.MinariDataset(path / "data"), steps_of(dataset)
    assert (theirs.total_steps, theirs.total_episodes) == (len(dataset), dataset.num_episodes)
    assert len(list(theirs.storage.get_episode_metadata(range(len(theirs))))) == len(theirs)
    for episode in theirs:
        rows = steps["episode",] == episode.id
        fields = flatten(episode.observations, ("observation",)) | flatten(episode.actions, ("action",))
        assert fields.keys() == {key for key in steps if key[0] in ("observation", "action")}
        for key, values in fields.items():
            assert is_same(steps[key][rows], np.array(values, steps[key].dtype)[: rows.sum()]), key


def assert_spaces_kept(ours, theirs, kept):
    for field in ("observation", "action"):
        before, after = (spaces.leaf_spaces(side[f"{field}_space"], (field,)) for side in (ours, theirs))
        for key in before.keys() & kept.keys():
            first, second = before[key], after[kept[key]]
            if first != second:  # Minari spells out that integers are bounded.
                assert first["type"] == "Box"
                assert spaces.to_gymnasium(first) == spaces.to_gymnasium(second)
                assert first.get("names") == second.get("names")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", ["zarr", "minari", "d4rl", "torchrl"])
def test_the_losses_are_the_differences(tmp_path, format, seed):
    dataset, out = varied_dataset(seed, tmp_path / "data"), tmp_path / "antmaze-v0"
    losses = Losses(rlhub.export(dataset, out, format=format))
    back, steps, metadata, spelt = load(out), steps_of(dataset), metadata_of(dataset), None
    if format in ("minari", "torchrl"):
        steps, metadata = with_next_observations(steps, metadata, losses)
    if format == "d4rl":
        steps, spelt = as_d4rl_has_them(steps, losses), seen_by_h5py(out)
        if not {"observation", "action"} <= spelt.keys():
            losses.claim("Nested fields")
    elif format == "torchrl":
        spelt = seen_by_tensordict(out)
    elif format == "minari":
        assert_minari_sees(out, back)
    kept = losses.claim_differences(steps, steps_of(back), is_metadata=False, spelt=spelt)
    assert set(steps_of(back)) == set(kept.values())
    losses.claim_differences(metadata, metadata_of(back), is_metadata=True)
    if spelt is not None:
        renamed = {old for _, old, _ in losses.renamed}
        for key in kept:
            if key[0] in ("observation", "action", "info") and dotted(key) not in renamed:
                assert is_same(steps[key], spelt[dotted(key)]), key

    ours, theirs = (json.loads(json.dumps(side.manifest)) for side in (dataset, back))
    assert {name: ours.get(name) for name in FACTS} == {name: theirs.get(name) for name in FACTS}
    assert_spaces_kept(ours, theirs, kept)
    if format == "minari" and ours["environment"] and ours["environment"]["library"] == "other":
        losses.claim("names an environment by its code")
    described = json.dumps([theirs["observation_space"], theirs["action_space"]])
    unseen = {words: bool(ours.get(name)) for name, words in FACTS.items()}
    unseen |= {"dimension names": '"names"' in described, "category labels": '"labels"' in described}
    if spelt is not None:
        sentence = losses.claim("has no place for the")
        assert {words: words in sentence for words in unseen} == unseen
    assert losses.sentences == []


@pytest.mark.parametrize("seed", SEEDS)
def test_only_what_lerobot_leaves_out_is_lost(tmp_path, seed):
    dataset = varied_dataset(seed, tmp_path / "data")
    losses, back = Losses(rlhub.export(dataset, tmp_path / "out", format="lerobot")), load(tmp_path / "out")
    losses.renamed = []  # The label has each field's own name.
    kept = losses.claim_differences(steps_of(dataset), steps_of(back), is_metadata=False)
    assert set(steps_of(back)) == set(kept.values())
    losses.claim_differences(metadata_of(dataset), metadata_of(back), is_metadata=True)
    ours, theirs = (json.loads(json.dumps(side.manifest)) for side in (dataset, back))
    assert {name: ours.get(name) for name in FACTS} == {name: theirs.get(name) for name in FACTS}
    assert_spaces_kept(ours, theirs, kept)


@pytest.mark.parametrize("seed", SEEDS)
def test_to_numpy_and_to_torchrl_hide_no_field(tmp_path, seed):
    dataset = varied_dataset(seed, tmp_path / "data")
    steps, usable = steps_of(dataset), dataset[:]["next", "valid"] | dataset[:]["next", "terminated"]
    stored = [key for key in steps if key[0] not in ("next", "episode", "step")]
    tops = {"observation": "observations", "action": "actions"}
    names = [
        ("/".join(["infos", *key[1:]]),) if key[0] == "info" else (tops.get(key[0], key[0]), *key[1:]) for key in stored
    ]
    own = {
        "actions",
        "rewards",
        "timeouts",
        *(name[0] for key, name in zip(stored, names, strict=True) if key[0] == "info"),
    }
    if len(set(names)) < len(names) or any(key[0] in own for key in stored):
        with pytest.raises(UsageError, match="would call both"):
            dataset.to_numpy()
    else:
        arrays = flatten(dataset.to_numpy(), ())
        assert all(is_same(steps[key], arrays[name]) for key, name in zip(stored, names, strict=True))
        assert is_same(steps["next", "reward"][:, 0], arrays["rewards",])

    buffer = dataset.to_torchrl()
    batch = buffer[np.arange(len(buffer))]
    assert batch["index"].tolist() == np.flatnonzero(usable).tolist()
    for key in [key for key in stored if key[0] != "info"]:
        expected = steps[key][batch["index"].numpy()]
        np.testing.assert_equal(
            batch.get(key).tolist(), expected.astype("f4" if expected.dtype.kind == "f" else expected.dtype).tolist()
        )
