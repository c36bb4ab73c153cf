"""No option is ignored, and a message spells options as the user does."""

import json
import pickle
import re
from pathlib import Path

import click
import gymnasium
import numpy as np
import pytest

import rlhub
from rlhub.cli import main
from rlhub.cli.spelling import as_flags
from rlhub.errors import DataWarning, UsageError
from rlhub.plugin import Conversion

from support.advice import advised
from support.episodes import numbered_episodes
from support.files import json_lines, npz_bytes, written

WITHOUT_ACTIONS = {"observations": np.arange(40.0).reshape(20, 2), "rewards": np.ones(20)}


@pytest.fixture
def store(tmp_path):
    return rlhub.from_episodes(numbered_episodes(3, 4), tmp_path / "store").path


@pytest.fixture
def source(tmp_path):
    return written(tmp_path / "a.npz", npz_bytes(**WITHOUT_ACTIONS, terminals=np.arange(20) % 10 == 9))


@pytest.mark.parametrize(
    ("command", "message", "shown"),
    [
        ("info", "Pass time_limit=200.", "Pass --time-limit 200."),
        ("info", "Use skip_bad_episodes=True, or keys=.", "Use --skip-bad-episodes, or --keys."),
        ("info", 'Use map={"step": "", "action": ["a", "b c"]}.', "Use --map step='' --map action='a,b c'."),
        ("info", 'Use format_options={"decimal": ","} here', "Use --format-option decimal=, here"),
        (
            "info",
            "Pass discrete=False, or leave discrete= out.",
            "Pass --continuous, or leave --discrete or --continuous out.",
        ),
        ("info", "max_steps must be a whole number.", "--max-steps must be a whole number."),
        ("info", "Load it with refresh=True.", "Load it with `rlhub download --refresh`."),
        ("download", "Load it with refresh=True.", "Load it with --refresh."),
        ("export", "Name one with format=.", "Name one with --source-format."),
        ("sweep", "iql batch_size=64 failed. Give seeds=[0, 1].", "iql batch_size=64 failed. Give --seeds 0,1."),
        ("sweep", "bc validation=0.1 seed 0: Pass validation=.", "bc validation=0.1 seed 0: Pass --validation."),
        ("train", "Pass out=. algo= chooses another.", "Pass --out. --algo chooses another."),
        ("train", 'Pass impute="mean".', "Pass --set impute=mean."),
        ("train", "Give it, as alpha=VALUE.", "Give it, as --set alpha=VALUE."),
        ("eval", 'As in encoder="FILE.py:NAME".', "As in --encoder FILE.py:NAME."),
        ("finetune", "Pass dataset=, or train with init_from=.", "Pass DATASET, or train with --init-from."),
        ("cache", "Leave revision= out.", "Leave --revision out."),
        (
            "train",
            "Pass env=. In Python, a function is env= too.",
            "Pass --env. In Python, a function is env= too.",
        ),
        ("info", "split=train/a.csv has max_steps, keys and map.", "split=train/a.csv has max_steps, keys and map."),
    ],
)
def test_keywords_become_flags(command, message, shown):
    context = click.Context(main)
    context.invoked_subcommand = command
    assert as_flags(message, context) == shown


def test_the_library_s_messages_name_no_flag():
    root, flag = Path(__file__).parents[1], re.compile(r"(?<![\w;-])--[a-z]")
    files = [path for folder in ("converters", "rlhub") for path in (root / folder).rglob("*.py")]
    files = [path for path in files if path.parent.name not in ("cli", "html")]  # CSS has variables of that form.
    assert len(files) > 100
    found = [
        f"{path.name}: {line}"
        for path in files
        for line in path.read_text().splitlines()
        if flag.search(re.sub("`[^`]*`", "", line)) and path.name != "processes.py"  # Only commands use Ray.
    ]
    assert not found


def test_a_table_s_advice_works_in_either_spelling(tmp_path, cli):
    path = written(tmp_path / "a.csv", b"FIRST,SECOND,action,reward,done\n1,2,0,1,0\n3,4,1,1,1\n")
    with pytest.raises(rlhub.RlhubError) as caught:
        rlhub.load_dataset(path)
    flags = re.search(r"--map \S+(?=,)", cli("info", path, fails=True).stderr)[0].split()
    followed = rlhub.load_dataset(path, **advised(caught.value)[0])
    assert json.loads(cli("info", path, "--json", *flags).stdout)["digest"] == followed.digest


def test_a_warning_s_advice_works_as_it_is_spelt(source, cli):
    with pytest.warns(DataWarning, match=r"pass time_limit=10\.$"):
        rlhub.load_dataset(source)
    assert "pass --time-limit 10." in cli("download", source, "--refresh").stderr
    assert "time limit" not in cli("download", source, "--time-limit", 10).stderr


@pytest.mark.slow
def test_workers_warnings_are_spelt_as_flags(source, store, cli):
    assert "pass --time-limit 10." in cli("download", source, store, "--jobs", 2).stderr


def test_overwrite_is_offered_only_where_it_would_work(source, store, cli):
    assert "pass --overwrite." in cli("convert", source, store, fails=True).stderr
    assert "--overwrite" not in cli("convert", store, source, fails=True).stderr


@pytest.mark.filterwarnings("ignore:.*looks like a time limit")
@pytest.mark.parametrize("option", [{"discrete": True}, {"image_size": 8}, {"images": "compressed"}])
def test_an_option_with_nothing_to_act_on_is_told(source, option):
    with pytest.warns(DataWarning, match=f"{next(iter(option))}="):
        assert len(rlhub.load_dataset(source, **option)) == 20


def test_an_option_for_another_layout_of_the_format_is_told(tmp_path):
    path = written(tmp_path / "a.jsonl", json_lines({"obs": n, "action": 0, "reward": 1, "done": n} for n in (0, 1)))
    with pytest.warns(DataWarning) as caught:
        rlhub.load_dataset(path, map={"reward": "reward"}, format_options={"delimiter": ";"})
    assert [str(one.message).split()[2] for one in caught if "changed nothing" in str(one.message)] == ["delimiter"]


@pytest.mark.parametrize("look", [dict, json.dumps, pickle.dumps, lambda o: o | {}, lambda o: o.keys() & {"own"}])
def test_any_way_of_reading_an_option_counts(look):
    options = Conversion({"own": 1}).options
    assert "own" not in options.looked_up
    look(Conversion(options).options)
    assert "own" in options.looked_up


def test_a_time_limit_that_episodes_exceed_is_told(tmp_path):
    with pytest.warns(DataWarning, match="longer than time_limit=3"):
        assert rlhub.from_episodes(numbered_episodes(3, 4), tmp_path / "store", time_limit=3).num_episodes == 2


def test_an_action_space_without_actions_is_told(tmp_path):
    with pytest.warns(DataWarning, match="action_space= changed nothing"):
        rlhub.from_episodes([WITHOUT_ACTIONS], tmp_path / "store", action_space=gymnasium.spaces.Discrete(2))


def test_a_store_takes_only_the_options_that_narrow_it(store):
    assert len(rlhub.load_dataset(store, format="store", max_episodes=1)) == 3
    with pytest.raises(UsageError, match="discrete=, time_limit= cannot apply"):
        rlhub.load_dataset(store, time_limit=3, discrete=True)
    with pytest.warns(DataWarning, match="no source to refresh from"):
        rlhub.load_dataset(store, refresh=True)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("verify STORE --max-steps 3", "--max-steps cannot apply"),
        ("download STORE --keys action", "--keys cannot apply"),
        ("cache key --split train", "--split cannot apply"),
        ("check STORE --overwrite", "--overwrite belongs to"),
        ("info pendulum-mixed --split train", "no option split"),
        ("info STORE --map action=a --map action=b", "gives action twice"),
        ("record CartPole-v1 STORE --algo a.py:A", "--policy"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(store, cli, words, says):
    assert says in cli(*(store if word == "STORE" else word for word in words.split()), fails=True).stderr


def test_json_before_a_cache_command_counts(cli):
    assert json.loads(cli("cache", "--json", "prune").stdout) == {"freed_bytes": 0}


@pytest.mark.parametrize("command", ["info", "verify", "download"])
def test_a_name_cannot_drive_the_terminal(tmp_path, cli, command):
    store = rlhub.from_episodes(numbered_episodes(3), tmp_path / "a\x1b[31mb\nOK").path
    assert r"a\x1b[31mb\nOK" in (printed := cli(command, store).output)
    assert "\nOK\n" not in printed
    assert r"\x1b" in cli(command, store, store, "--\x1b[31m", fails=True).output
