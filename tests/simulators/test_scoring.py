import json
import sys

import pytest
from click.testing import CliRunner

import rlhub
from rlhub.cli import main
from rlhub.dataset.environments import environment_named, make_env
from rlhub.dataset.scoring import can_be_scored
from rlhub.errors import MissingExtraError


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (None, False),
        ({"id": "Pendulum-v1"}, True),
        ({"id": "Pendulum-v1", "library": "gymnasium", "wrappers": ["Doubled"]}, False),
        ({"id": "scene-v0", "library": "ogbench"}, True),
        ({"id": "lab", "library": "deepmind_lab"}, False),
    ],
)
def test_an_entry_says_whether_it_can_be_scored(entry, expected):
    assert can_be_scored(entry) is expected


@pytest.mark.parametrize(
    ("pattern", "answer", "line"),
    [
        ("ogbench:scene-play-v0", True, "yes, with the extra ogbench"),
        ("umi:*", False, "only in a simulator of your own"),
        ("minari:*", None, "if its files name a Gymnasium environment"),
    ],
)
def test_list_and_info_say_it_too(pattern, answer, line):
    listed = json.loads(CliRunner().invoke(main, ["list", pattern, "--json"]).stdout)[0]
    assert listed["can_be_scored"] is answer
    assert line in CliRunner().invoke(main, ["info", f"{listed['family']}:{listed['id']}"]).stdout


def test_every_ogbench_environment_can_be_named():
    names = {spec.environment.id for spec in rlhub.list_datasets("ogbench:*")}
    assert {environment_named(name, None)["library"] for name in names} == {"ogbench"}


def test_a_missing_simulator_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ogbench", None)
    with pytest.raises(MissingExtraError, match=r"rlhub\[ogbench\]"):
        make_env(environment_named("scene-v0", None), "test")


@pytest.mark.parametrize(
    ("env", "library"),
    [("FruitbotEasy-v0", "procgen"), ("pointmaze-medium-v0", "ogbench"), ("Pendulum-v1", "gymnasium")],
)
def test_own_data_names_the_library_of_its_simulator(tmp_path, env, library):
    dataset = rlhub.from_episodes([{"observations": [[0.0], [1.0]], "actions": [0]}], tmp_path / "store", env=env)
    assert dataset.manifest["environment"]["library"] == library
