"""`--config FILE`, for `sweep` and `train`."""

import json
from pathlib import Path

import pytest

from rlhub.sweeps import running
from rlhub.training.runs import RunFolder

from support.sweeps import stand_in_trainer

FILES = {
    "toml": """datasets = ["pendulum"]
algos = ["bc", "iql"]
seeds = [0, 2]
out = "s"
together = true
steps = 1e2
learning-rate = 3e-4
[grid]
expectile = [0.7, 0.9]
hidden_sizes = [[8, 8]]
""",
    "yaml": """dataset: pendulum
algo: bc, iql
seeds: 0,2
out: s
together: yes
steps: 100
learning_rate: 3e-4
grid:
  expectile: [7e-1, 0.9]
  hidden_sizes: [8x8]
""",
    "json": """{"datasets": "pendulum", "algos": ["bc", "iql"], "seeds": [0.0, 2], "out": "s", "together": true,
"env": null, "steps": 100, "learning_rate": 0.0003, "grid": {"expectile": "0.7,0.9", "hidden_sizes": [[8, 8]]}}
""",
}


@pytest.fixture(autouse=True)
def jobs(store, tmp_path, monkeypatch):
    """The store is `pendulum` in the working folder, and sweeps use the stand-in trainer of this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "locally", lambda work, items, _: ((item, work(item)) for item in items))
    return stand_in_trainer(monkeypatch)


def saved(folder):
    return RunFolder(folder).description()["settings"]


@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.parametrize("suffix", FILES)
def test_every_format_gives_the_same_sweep(cli, jobs, suffix, saved_on_windows):
    encoding, newline = ("utf-8-sig", "\r\n") if saved_on_windows else ("utf-8", "\n")
    Path(f"c.{suffix}").write_text(FILES[suffix], encoding, newline=newline)
    cli("sweep", "--config", f"c.{suffix}")
    assert [(job["algo"], job["seeds"]) for job in jobs] == [("bc", [0, 2]), ("iql", [0, 2]), ("iql", [0, 2])]
    settings = saved("s/pendulum/iql-expectile=0.7,hidden_sizes=8x8/seed-2")
    assert (settings["learning_rate"], settings["steps"], settings["hidden_sizes"]) == (3e-4, 100, [8, 8])


def test_flags_override_the_file(cli, jobs):
    Path("c.toml").write_text(FILES["toml"])
    flags = ["--algo", "iql", "--seeds", "4-5", "--no-together", "--epochs", 2, "--hidden-sizes", 4]
    cli("sweep", "--config", "c.toml", *flags, "--grid", "learning_rate=0.1")
    assert [job["seeds"] for job in jobs] == [[4], [5], [4], [5]]
    settings = saved("s/pendulum/iql-expectile=0.9,learning_rate=0.1/seed-5")
    assert (settings["steps"], settings["epochs"], settings["hidden_sizes"]) == (None, 2, [4])
    cli("sweep", "pendulum-mixed", "--max-episodes", 1, "--config", "c.toml", "--grid", "expectile=0.8")
    assert sorted(path.name for path in Path("s/pendulum-mixed").iterdir()) == [
        "bc-hidden_sizes=8x8",
        "iql-expectile=0.8,hidden_sizes=8x8",
    ]


def test_train_takes_a_file(cli):
    keys = "dataset: pendulum\nalgo: bc\nout: run\nseed: 3\nmax_episodes: 1\njson: true\n"
    Path("c.yml").write_text(keys + "steps: 4\nhidden_sizes: [8]\neval_episodes: 0\ncompile: false\n")
    summary = json.loads(cli("train", "--config", "c.yml").stdout)
    assert [summary["algorithm"], summary["seed"], summary["steps"], summary["dataset"]["episodes"]] == ["bc", 3, 4, 1]
    cli("train", "--config", "c.yml", "--overwrite", "--set", "seed=5", "--set", "steps=2")
    assert (saved("run")["seed"], saved("run")["steps"]) == (5, 2)
    Path("c.yml").write_text(keys + "top_fracton: 1")
    error = cli("train", "--config", "c.yml", "--overwrite", fails=True).stderr
    assert all(part in error for part in ("Did you mean top_fraction", "top_fracton is in c.yml"))


def test_tables_are_merged_with_flags_by_name(cli):
    Path("log.csv").write_text("x,u,pay,done\n0.5,0.1,1,0\n1.5,0.2,2,0\n2.5,0.3,4,1\n")
    Path("c.toml").write_text('steps = 1\nhidden_sizes = [4]\n[map]\nobservation = "x"\naction = "u"\nreward = "x"\n')
    printed = cli("train", "log.csv", "--config", "c.toml", "--map", "reward=pay", "--json").stdout
    assert json.loads(printed)["dataset_mean_return"] == 7


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("c.toml", "expectil = 0.7", ["expectil", "Did you mean expectile"]),
        ("c.toml", "algoss = 'bc'", ["algoss", "Did you mean algos"]),
        ("c.toml", "[grid]\nbet = [1]", ["bet", "Did you mean beta"]),
        ("c.toml", "steps = 1\nsteps = 2\n", ["line 2", "steps = 2"]),
        ("c.yaml", "grid:\n  beta: [1]\n  beta: [2]", ["beta is there twice"]),
        ("c.json", '{"steps": 1, "steps": 2}', ["steps is there twice"]),
        ("c.yaml", "algo: bc\nalgos: [iql]", ["both algo and algos"]),
        ("c.yaml", "batch-size: 1\nbatch_size: 2", ["both batch-size and batch_size"]),
        ("c.yaml", "steps: many", ["steps must be", "many"]),
        ("c.yaml", "seeds: 5", ["key seeds", "0-4"]),
        ("c.yaml", "jobs: 2.5", ["key jobs", "whole number"]),
        ("c.yaml", "jobs: 0", ["key jobs", "range"]),
        ("c.yaml", "together: [1]", ["key together", "true or false"]),
        ("c.yaml", "env: [a, b]", ["key env", "one name"]),
        ("c.yaml", "grid: [beta]", ["key grid", "table"]),
        ("c.yaml", "grid: {beta: 1}", ["key grid", "beta takes"]),
        ("c.yaml", "algo: iqll", ["key algo", "Did you mean iql"]),
        ("c.yaml", "resume: true", ["resume is no setting"]),
        ("c.yaml", "steps: [1\nbeta: 2", ["line 2"]),
        ("c.yaml", "steps: !!python/name:os.getcwd", ["not valid YAML"]),
        ("c.json", '{"steps": 1,,}', ["line 1"]),
        ("c.toml", "algo = iql\n", ["algo = iql"]),
        ("c.toml", "out = 'é'", ["Save it as UTF-8"]),
        ("c.yaml", "", ["no keys"]),
        ("c.toml", "", ["no keys"]),
        ("c.ini", "", [".toml"]),
        ("c.toml", None, ["cannot be read"]),
    ],
)
def test_errors_name_the_file_and_the_key(cli, jobs, name, text, parts):
    if text is not None:
        Path(name).write_text(text, "latin-1")
    error = cli("sweep", "pendulum", "--config", name, fails=True).stderr
    assert all(part in error for part in (name, *parts)), error
    assert not jobs
