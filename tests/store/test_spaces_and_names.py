"""What a dataset says about itself, and the usual second names for rlhub's words."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import Space, spaces

import rlhub
from rlhub.errors import UsageError
from rlhub.plugin import Conversion, DatasetSpec, Episode

SPACES = [
    spaces.Box(-0.1, 0.3, (2,)),
    spaces.Box(-1, 1, ()),
    spaces.Box(np.array([[-np.inf, 0.1], [2, 3]]), np.array([[1, np.inf], [4, 5]]), dtype=np.float64),
    spaces.Box(0, 255, (4, 4, 3), np.uint8),
    spaces.Box(-5, 5, (2,), np.int16),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 3]),
    spaces.Dict(b=spaces.Discrete(2), a=spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(4)])),
    spaces.Dict({"0": spaces.Discrete(2), "1": spaces.Discrete(3)}),
]


def rows_of(space):
    if isinstance(space, spaces.Dict):
        return {name: rows_of(member) for name, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(rows_of, space))
    return np.stack([space.sample() for _ in range(3)])


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_spaces_are_the_declared_ones(space, path):
    episode = {"observations": rows_of(space), "actions": rows_of(space)}
    ds = rlhub.from_episodes([episode], path, observation_space=space, action_space=space)
    for view in (ds, ds.select([0]), rlhub.concat([ds, ds])):
        assert (view.observation_space, view.action_space) == (space, space)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint8"])
def test_an_undeclared_box_of_integers_has_its_dtypes_range(dtype, path):
    ds = rlhub.from_episodes([{"observations": np.ones((2, 1), dtype)}], path)
    space, limits = ds.observation_space, np.iinfo(dtype)
    assert (space.low.tolist(), space.high.tolist(), space.dtype) == ([limits.min], [limits.max], dtype)
    assert ds.action_space is None


def test_text_has_a_plain_space_and_keys_narrow_the_space(path):
    ds = rlhub.from_episodes([{"observations": {"x": np.zeros((2, 3), "f4"), "task": ["go", "on"]}}], path)
    assert type(ds.observation_space["task"]) is Space
    narrow = rlhub.load_dataset(path, keys=["observation.x"])
    assert narrow.observation_space == spaces.Dict(x=spaces.Box(-np.inf, np.inf, (3,)))


def test_a_space_keeps_its_seed(ds):
    draws = []
    for _ in range(2):
        ds.observation_space.seed(0)
        draws.append(ds.observation_space.sample().tolist())
    assert draws[0] == draws[1]


def test_keys_are_those_of_a_batch(ds):
    view = ds.with_column("extra.weight", np.ones(len(ds)))
    for batch in (view[:2], rlhub.ReplayBuffer(view, batch_size=2, keys=view.keys).sample()):
        found = {key if isinstance(key, str) else ".".join(key) for key in batch.keys(True, True)}
        assert found == set(view.keys)


def test_keys_do_not_make_a_dataset_a_mapping(ds):
    loader = torch.utils.data.DataLoader(ds, batch_size=5, collate_fn=lambda batch: batch)
    assert torch.cat([batch["index"] for batch in loader]).tolist() == list(range(len(ds)))
    assert len(list(ds)) == len(torch.utils.data.ConcatDataset([ds])) == len(ds)
    assert torch.utils.data.default_convert(ds) is ds


def test_names(ds, tmp_path):
    assert (ds.name, ds.select([0]).name, rlhub.concat([ds, ds]).name) == ("store", None, None)
    part = rlhub.load_dataset("pendulum-mixed").select([0])
    assert part.name == part.save(tmp_path / "part").name == "pendulum-mixed"


def test_one_step_is_not_plural(path):
    ds = rlhub.from_episodes([{"observations": np.zeros((1, 2))}], path)
    assert "1 step in 1 episode," in repr(ds)
    assert "1 step in 1 episode<" in ds._repr_html_()


def test_metadata_is_another_name_for_facts(tmp_path):
    episode = {"observations": np.zeros((2, 1))}
    given = [episode | {"facts": {"seed": 7}}, episode | {"metadata": {"seed": 7}}]
    given.append(Episode(**episode, metadata={"seed": 7}))
    stores = [rlhub.from_episodes([one], tmp_path / str(number)) for number, one in enumerate(given)]
    assert len({store.digest for store in stores}) == 1
    assert stores[1].episodes["info", "seed"].tolist() == [7]
    with pytest.raises(UsageError, match="two names for one field"):
        rlhub.from_episodes([given[0] | given[1]], tmp_path / "both")
    with pytest.raises(UsageError, match="metadata is a dict"):
        rlhub.from_episodes([episode | {"metadata": 7}], tmp_path / "number")


@pytest.mark.parametrize("name", ["facts", "metadata"])
def test_either_name_can_be_replaced(name):
    changed = dataclasses.replace(Episode(observations=[0], metadata={"a": 1}), **{name: {"b": 2}})
    assert changed.facts == pickle.loads(pickle.dumps(changed)).metadata == {"b": 2}


def test_license_is_another_name_for_licence():
    spec = DatasetSpec(id="a", family="b", format="d4rl", license="MIT")
    assert (spec.license, spec.licence, spec.as_json()["licence"]) == ("MIT",) * 3
    assert "license" not in spec.as_json()
    conversion = Conversion()
    conversion.describe(license="MIT")
    assert conversion.about.licence == "MIT"


def test_importing_rlhub_and_finding_loads_neither_torch_nor_gymnasium():
    code = "import sys; from rlhub import Finding; assert not {'torch', 'gymnasium'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
