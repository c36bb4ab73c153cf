"""What an author can bring to the trainer, and what they are told of their mistakes."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from torch import nn

import rlhub
from rlhub import algorithms
from rlhub.algorithms import BC, IQL, Algorithm, Config, Encoder, ParamGroup, ValueConfig
from rlhub.errors import UsageError
from rlhub.samplers import Epochs, Goals, Offsets, Prioritized, Slices, Weighted

from support.processes import output_of
from support.training import AWAC, SHORT, TINY, assert_alike, frames, interrupting_at, losses, together, warned, weights


class Plain(Algorithm):
    """It uses nothing of rlhub's but the base class."""

    def __init__(self, spec, config):
        super().__init__(spec, config)
        self.actor = nn.Sequential(nn.Linear(spec.observation_size, 8), nn.ReLU(), nn.Linear(8, spec.action_size))

    def losses(self, batch):
        if self.spec.is_discrete:
            return nn.functional.cross_entropy(self.actor(batch.observation), batch.action), {}
        return (self.actor(batch.observation) - batch.action).square().mean(), {}


def variant(*, then=None, **members):
    """Plain with these members, and with `then` at the end of its constructor."""

    def __init__(self, spec, config):
        Plain.__init__(self, spec, config)
        then and then(self)

    return type("Mine", (Plain,), {"__init__": __init__, **members})


def test_the_built_in_algorithms_and_the_example_use_only_the_public_interface():
    example = Path(AWAC.rpartition(":")[0])
    for path in [example, *Path(algorithms.__file__).parent.glob("[!_]*.py")]:
        for node in ast.walk(ast.parse(text := path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rlhub"):
                assert node.module == "rlhub.algorithms"
                assert {name.name for name in node.names} <= set(algorithms.__all__)
        assert not re.search(r"import rlhub|(self\.spec|batch|inputs)\._", text)
    assert len(example.read_text().splitlines()) < 100


def test_the_example_from_the_command_line(cli, store, tmp_path):
    out = tmp_path / "run"
    cli("train", store, "--algo", AWAC, "--out", out, "--set", "temperature=0.5", *SHORT)
    longer = json.loads(cli("train", store, "--algo", AWAC, "--out", out, "--resume", "--steps", 9, "--json").stdout)
    assert longer["weights_sha256"] == weights(
        rlhub.train(store, AWAC, steps=9, temperature=0.5, **TINY | {"batch_size": 8})
    )
    assert "--algo FILE.py:CLASS" in cli("eval", out, fails=True).stderr
    assert "return" in cli("eval", out, "--algo", AWAC, "--episodes", 1).stdout
    cli("record", "Pendulum-v1", tmp_path / "played", "--policy", out, "--algo", AWAC, "--episodes", 1)

    words = ["sweep", store, "--algo", f"iql,{AWAC}", "--seeds", "0-1", "--together", "--out", tmp_path / "sweep"]
    assert "awac" in cli(*words, "--jobs", 1, *SHORT).stdout
    cli("report", tmp_path / "sweep", "--out", tmp_path / "page.html")
    assert "awac" in (tmp_path / "page.html").read_text()


def test_a_run_never_makes_rlhub_import_a_path(pendulum, tmp_path, monkeypatch):
    out, marker = tmp_path / "run", tmp_path / "ran"
    (tmp_path / "code.py").write_text(f"open({str(marker)!r}, 'w')")
    rlhub.train(pendulum, "bc", steps=1, out=out, **TINY)
    described, address = json.loads((out / "run.json").read_text()), f"{tmp_path / 'code.py'}:Name"
    for change in ({"algorithm": address}, {"settings": described["settings"] | {"encoder": address}}):
        (out / "run.json").write_text(json.dumps(described | change))
        for use in (rlhub.load_policy, rlhub.finetune, lambda out: rlhub.train(pendulum, "bc", out=out, resume=True)):
            with pytest.raises(UsageError):
                use(out)
    assert not marker.exists()


def test_registering_and_entry_points(pendulum, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.training.registry._REGISTERED", {})
    run, seen = rlhub.train(pendulum, Plain, steps=2, out=tmp_path / "run", **TINY), np.ones((2, 3))
    with pytest.raises(UsageError, match="trained plain, not bc"):
        rlhub.load_policy(run.path, algo="bc")
    np.testing.assert_array_equal(rlhub.load_policy(run.path, algo=Plain)(seen), run.policy(seen))
    algorithms.register(Plain)
    np.testing.assert_array_equal(rlhub.load_policy(run.path)(seen), run.policy(seen))
    assert weights(rlhub.train(pendulum, "plain", steps=2, **TINY)) == weights(run)

    (info := tmp_path / "site/theirs-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rlhub.algorithms]\nawac = awac:AWAC\n")
    for folder in (info.parent, Path(AWAC).parent):
        monkeypatch.syspath_prepend(folder)
    installed = rlhub.train(pendulum, "awac", steps=2, out=tmp_path / "awac", **TINY)
    np.testing.assert_array_equal(rlhub.load_policy(installed.path)(seen), installed.policy(seen))


def test_a_plain_module_as_the_actor_and_many_metrics(pendulum, cartpole, tmp_path):
    def many(self, batch):
        loss, _ = Plain.losses(self, batch)
        return loss, {f"metric_{number}": loss * 0 + number for number in range(40)} | {"constant": 2.5}

    for dataset in (pendulum, cartpole):
        run = rlhub.train(dataset, variant(losses=many), steps=3, **TINY | {"eval_episodes": 1})
        assert (run.metrics[0]["metric_39"], run.metrics[0]["constant"]) == (39, 2.5)
        seen = dataset[:4]["observation"]
        torch.testing.assert_close(run.policy.export().module()(seen), run.policy(seen))


def test_own_settings_of_each_type(pendulum, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Own(Config):
        word: str = "a"
        kind: Literal["x", "y"] = "x"
        betas: tuple[float, float] = (0.1, 0.2)
        limit: int | None = None

    given = {"word": "none_1", "kind": "y", "betas": "0.5, 1e-2", "limit": "3"}
    rlhub.train(pendulum, variant(Config=Own), steps=1, out=tmp_path / "run", **given, **TINY)
    run = rlhub.train(pendulum, variant(Config=Own), out=tmp_path / "run", resume=True)
    assert [run.settings[name] for name in given] == ["none_1", "y", (0.5, 0.01), 3]


def test_a_subclass_gets_its_parents_presets_and_not_its_name(pendulum):
    run = rlhub.train(pendulum, type("Improved", (IQL,), {}), preset="antmaze-umaze-v2", steps=1, **TINY)
    assert (run.summary["algorithm"], run.settings["expectile"]) == ("improved", 0.9)


class Undecorated(Config):
    beta: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Unannotated(Config):
    learning_rate = 0.1


@dataclass(frozen=True, kw_only=True)
class WithAList(Config):
    sizes: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class WithASeed(Config):
    seed: int = 0


def loss_of(function):
    return variant(losses=lambda self, batch: function(self.actor(batch.observation).mean(), batch))


MISTAKES = {
    "Derive the algorithm's Config from ValueConfig": loss_of(lambda loss, batch: (loss * batch.reward.mean(), {})),
    "Target networks need target_rate": variant(then=lambda self: self.target_of(self.actor)),
    'Add "next.action" to': loss_of(lambda loss, batch: (loss * batch.next_action.mean(), {})),
    'Add "return_to_go" to': loss_of(lambda loss, batch: (loss * batch["return_to_go"].mean(), {})),
    r"Goals\(\) from the algorithm's sampler": loss_of(lambda loss, batch: (loss * batch.goal.mean(), {})),
    "Did you mean return_to_go": variant(batch_keys=["returns_to_go"]),
    "must return the loss and a dict": loss_of(lambda loss, batch: {"loss": loss}),
    r"has the shape \(16, 1\)": loss_of(lambda loss, batch: (loss * batch.action, {})),
    "depends on no trainable parameter": loss_of(lambda loss, batch: (loss.detach(), {})),
    "cannot name a metric 'step'": loss_of(lambda loss, batch: (loss, {"step": loss})),
    r"must not call backward\(\)": loss_of(lambda loss, batch: (loss.backward() or loss, {})),
    "is a str": loss_of(lambda loss, batch: (loss, {"note": "text"})),
    "must be a subclass of rlhub.algorithms.Config": variant(Config=dict),
    "Put @dataclass": variant(Config=Undecorated),
    "learning_rate needs a type annotation": variant(Config=Unannotated),
    "which a run cannot save": variant(Config=WithAList),
    "name of one of the trainer's own": variant(Config=WithASeed),
    "lacks the method losses": type("Empty", (Algorithm,), {}),
    "belongs to a built-in": variant(name="IQL"),
    "or a subclass of rlhub.algorithms.Algorithm": nn.Linear,
    "Mine.critics holds tensors": variant(then=lambda self: setattr(self, "critics", [nn.Linear(1, 1)])),
    "Mine.features holds tensors": variant(then=lambda self: setattr(self, "features", torch.randn(3))),
    r"what target_of\(\) gives for it": variant(Config=ValueConfig, then=lambda self: self.target_of(self.actor)),
    "which no group": variant(param_groups=lambda self: [ParamGroup(self.actor[0].parameters(), 0.1)]),
    "in two groups": variant(param_groups=lambda self: [ParamGroup(self.parameters(), 0.1) for _ in range(2)]),
    "The trainer makes the optimisers": variant(param_groups=lambda self: [torch.optim.SGD(self.parameters(), 0.1)]),
    "returns the action and the state": variant(act=lambda self, inputs: self.actor(inputs.observation)),
    r"need floats of shape \(2, 1\)": variant(act=lambda self, inputs: (inputs.observation, {})),
    "each with a row": variant(initial_state=lambda self, rows: {"hidden": torch.zeros(7)}),
    "must return Slices": variant(sampler=lambda self: Prioritized()),
    "There is no file": "absent.py:AWAC",
    "Did you mean AWAC": AWAC.replace(":AWAC", ":AWAK"),
    "FILE.py:NAME": AWAC.removesuffix(":AWAC"),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_an_authors_mistakes_fail_before_the_first_update(pendulum, tmp_path, complaint):
    with pytest.raises(UsageError, match=complaint):
        rlhub.train(pendulum, MISTAKES[complaint], out=tmp_path / "run", steps=1, **TINY)
    assert not (tmp_path / "run").exists()


def test_what_cannot_be_repeated_or_never_learns_gets_a_warning(pendulum, caplog):
    rng = np.random.default_rng(0)
    rlhub.train(pendulum, loss_of(lambda loss, batch: (loss * rng.normal(), {})), steps=1, compile=True, **TINY)
    assert "gives another result for the same batch" in caplog.text
    rlhub.train(pendulum, variant(then=lambda self: setattr(self, "spare", nn.Linear(1, 1))), steps=1, **TINY)
    assert "No gradient reaches spare" in caplog.text
    assert "combines the shapes" not in caplog.text
    wrong = variant(losses=lambda self, batch: ((self.actor(batch.observation) - batch.action[:, 0]).mean(), {}))
    rlhub.train(pendulum, wrong, steps=1, **TINY)
    assert "combines the shapes (B, 1) and (B,)" in caplog.text


def test_a_list_of_networks_that_torch_tracks_anyway_is_no_mistake(pendulum):
    assert rlhub.train(pendulum, variant(then=lambda self: setattr(self, "all", [self.actor])), steps=1, **TINY).metrics


def test_torch_distributions_resume_stack_and_trace(pendulum, tmp_path, monkeypatch, caplog):
    def sampled(self, batch):
        mean = self.actor(batch.observation)
        chosen = torch.distributions.Categorical(logits=torch.zeros(16, 3)).sample() + torch.randint(2, (16,))
        drawn = torch.distributions.Normal(mean, 0.5).rsample() + torch.distributions.Normal(mean, 0.1).sample()
        return (chosen[:, None] * (drawn - batch.action[torch.randperm(16)]).square()).mean(), {}

    mine, settings = variant(losses=sampled), TINY | {"steps": 8, "log_every": 2, "learning_rate": 0.01}
    straight = rlhub.train(pendulum, mine, **settings)
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(pendulum, mine, out=tmp_path / "run", callback=interrupting_at(4), **settings)
    assert weights(rlhub.train(pendulum, mine, out=tmp_path / "run", resume=True)) == weights(straight)
    caplog.clear()
    monkeypatch.setattr("rlhub.training.compile.BACKEND", "aot_eager")
    assert_alike(together(pendulum, mine, (1, 0), compile=True, **settings)[0], straight)
    assert not warned(caplog)


def test_an_own_encoder(pendulum, tmp_path, cli):
    spaces = []

    def encoder(space):
        spaces.append(space)
        return nn.Linear(3, 5)

    run, seen = rlhub.train(pendulum, "iql", steps=2, encoder=encoder, out=tmp_path / "run", **TINY), np.ones((2, 3))
    assert [space.shape for space in spaces] == [(3,)] * 4  # The actor, two critics and the value.
    with pytest.raises(UsageError, match="an encoder of your own"):
        rlhub.load_policy(run.path)
    with pytest.raises(UsageError, match="an encoder of your own"):
        rlhub.train(pendulum, "iql", out=run.path, resume=True)
    np.testing.assert_array_equal(rlhub.load_policy(run.path, encoder=encoder)(seen), run.policy(seen))
    (tmp_path / "nets.py").write_text("from torch import nn\ndef small(space): return nn.Linear(3, 5)")
    cli("train", pendulum.path, "--out", run.path, "--resume", "--steps", 3, "--encoder", f"{tmp_path}/nets.py:small")
    cli("eval", run.path, "--episodes", 1, "--encoder", f"{tmp_path}/nets.py:small")

    shared = nn.Linear(3, 5)
    for complaint, wrong in {
        "must be a function from a space": shared,
        "the same layers twice": lambda space: nn.Sequential(shared),
        "cannot read a batch": lambda space: nn.Linear(4, 5),
        r"not \(2, features\)": lambda space: nn.Unflatten(1, (3, 1)),
    }.items():
        with pytest.raises(UsageError, match=complaint):
            rlhub.train(pendulum, "iql", steps=1, encoder=wrong, **TINY)


def test_an_own_encoder_gets_scaled_nested_observations(tmp_path):
    class Joined(nn.Module):
        def forward(self, seen):
            assert (seen["camera"].shape[1:], seen["arm"].shape[1:]) == ((2, 16, 16, 3), (2, 2))
            largest.append(seen["camera"].max())
            return torch.cat([seen["camera"].mean((2, 3)), seen["arm"]], -1).flatten(1)

    largest = []
    rlhub.train(frames(tmp_path / "store"), "bc", steps=1, frame_stack=2, encoder=lambda space: Joined(), **TINY)
    assert 0.9 < max(largest) <= 1


def drawn_by(dataset, algo="bc", steps=50, **options):
    drawn = []
    rlhub.train(dataset, algo, steps=steps, transform=lambda batch: drawn.append(batch) or batch, **TINY | options)
    return torch.cat(drawn[-steps:])


def test_lists_of_datasets_and_samplers(pendulum):
    first, second = pendulum.select([0]), pendulum.select([1, 2])
    assert (drawn_by([first, second], weights=[3, 1])["index"] < 200).float().mean() == 0.75
    assert (drawn_by([first, second])["index"] < 200).float().mean() == pytest.approx(1 / 3, abs=0.05)
    assert sorted(drawn_by(second, steps=25, sampler=Epochs())["index"].tolist()) == list(range(400))

    class LastEpisode(Weighted):
        def weights(self, dataset):
            return np.arange(dataset.num_episodes) == dataset.num_episodes - 1

    assert drawn_by(pendulum, sampler=LastEpisode())["index"].min() >= 800
    for sampler in (Goals(), Prioritized(over=Slices(2))):
        with pytest.raises(UsageError, match="iql learns from single steps"):
            rlhub.train(pendulum, "iql", sampler=sampler)
    with pytest.raises(UsageError, match='needs the metric "priority"'):
        rlhub.train(pendulum, Plain, sampler=Prioritized())


def test_priorities_follow_the_errors_and_resume(tmp_path):
    actions = np.where(np.arange(200) < 10, 1.0, 0.0)
    episode = {"observations": np.zeros(201), "actions": np.append(actions[:-1], -1), "rewards": np.ones(200)}
    dataset, options = rlhub.from_episodes([episode], tmp_path / "store"), {"sampler": Prioritized(alpha=1)}
    late = drawn_by(dataset, steps=150, learning_rate=0.01, **options)[-800:]
    assert (late["index"] < 10).float().mean() > 0.3
    assert late["priority_weight"].min() < 0.1

    settings = TINY | options | {"steps": 12, "log_every": 5}
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(dataset, "iql", out=tmp_path / "run", callback=interrupting_at(5), **settings)
    with pytest.raises(UsageError, match="began with sampler=Prioritized"):
        rlhub.train(dataset, "iql", out=tmp_path / "run", resume=True)
    resumed, straight = (
        rlhub.train(dataset, "iql", out=tmp_path / "run", resume=True, **options),
        rlhub.train(dataset, "iql", **settings),
    )
    assert (weights(resumed), losses(resumed)) == (weights(straight), losses(straight))


def test_a_transform_changes_what_is_learnt(pendulum):
    def doubled(batch):
        return batch.set(("next", "reward"), 2 * batch["next", "reward"])

    run = rlhub.train(pendulum, "iql", steps=5, transform=doubled, **TINY)
    assert weights(run) == weights(rlhub.train(pendulum, "iql", steps=5, reward_scale=2, **TINY))
    with pytest.raises(UsageError, match="return batch"):
        rlhub.train(pendulum, "iql", transform=lambda batch: None)


@pytest.mark.parametrize(
    ("layout", "observation", "action"),
    [(Slices(5), (16, 5, 3), (16, 5, 1)), (Offsets({"action": range(4)}), (16, 3), (16, 4, 1))],
)
def test_an_algorithm_declares_its_rows_and_keys(pendulum, layout, observation, action):
    def checked(self, batch):
        assert (batch.observation.shape, batch.action.shape) == (observation, action)
        assert batch["return_to_go"].shape == (*observation[:-1], 1)
        return self.actor(self.encoder(batch.observation)).square().mean(), {
            "priority": batch["index"].reshape(16, -1)[:, 0]
        }

    mine = variant(
        then=lambda self: setattr(self, "encoder", Encoder(self.spec, self.config)),
        losses=checked,
        sampler=lambda self: layout,
        batch_keys=("return_to_go",),
    )
    for sampler in (None, Prioritized()):
        assert len(together(pendulum, mine, (0, 1), options={"sampler": sampler}, steps=2, **TINY)[1].metrics) == 1


def test_the_public_interface_can_be_imported_first():
    assert output_of("-c", "from rlhub.algorithms.iql import IQL; print(IQL.Config().expectile)").strip() == "0.7"
    assert BC.loss_ranks_policies
