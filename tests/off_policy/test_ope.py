"""`rlhub.ope` with discrete actions and few states, against exact values and plain arithmetic."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Discrete
from torch.distributions import Bernoulli, Normal

import rlhub
from benchmarks.sepsis.mdp import KnownMDP
from rlhub.errors import UsageError

LOGGING = np.array([[0.5, 0.3, 0.2], [0.2, 0.4, 0.4], [0.3, 0.3, 0.4], [0.4, 0.4, 0.2]])
BETTER = np.array([[0.3, 0.3, 0.4], [0.1, 0.3, 0.6], [0.2, 0.2, 0.6], [0.2, 0.4, 0.4]])
WORSE = np.array([[0.7, 0.2, 0.1], [0.4, 0.4, 0.2], [0.5, 0.3, 0.2], [0.6, 0.3, 0.1]])
ARMS = np.arange(600) % 3


def acting(table):
    return lambda seen: table[seen]


def always(*chances):
    return lambda seen: np.tile(chances, (len(seen), 1))


@pytest.fixture
def log(mdp, tmp_path):
    return mdp.log(LOGGING, 3000, 0, tmp_path / "log")


@pytest.fixture
def arms(log_of):
    """Each of three arms pays its number."""
    return log_of(0 * ARMS, ARMS, ARMS)


def test_the_worked_example(log_of):
    ds = log_of(
        [0, 1, 2], [0, 0, 1], [1, 2, 4], observation_space=Discrete(3), lengths=[2, 1], terminals=[False, True, True]
    )
    policy = acting(np.array([[0.8, 0.2], [0.25, 0.75], [0.8, 0.2]]))
    found = rlhub.ope(policy, ds, gamma=0.5, propensity=[0.4, 0.5, 0.4])
    values = [found[name].value for name in ("is", "wis", "pdis", "wpdis")]
    assert values == pytest.approx([2, 8 / 3, 5 / 2, 34 / 15], rel=1e-12)
    assert (found.effective_size, found.largest_weight, found.logged.value) == pytest.approx((9 / 5, 2 / 3, 3))
    assert found.recommended is found.estimate is found.gain is None


@pytest.mark.parametrize("propensity", ["info.p", None])
@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_every_interval_holds_the_exact_value_and_gain(mdp, log, propensity, gamma):
    found = rlhub.ope(acting(BETTER), log, gamma=gamma, propensity=propensity, level=0.999)
    value, usual = mdp.value(BETTER, gamma), mdp.value(LOGGING, gamma)
    assert (found.recommended, found.model, found.converged, found.unsupported) == ("wdr", "table", True, 0)
    assert found.logged.low < usual < found.logged.high < found.estimate.low
    for name in ("is", "wis", "pdis", "wpdis", "dr", "wdr", "fqe"):
        assert found[name].low < value < found[name].high, name
        assert found.gains[name].low < value - usual < found.gains[name].high, name


def test_the_logging_policy_is_worth_the_mean_return_and_gains_nothing(mdp, log):
    steps = mdp.play(LOGGING, 3000, 0)
    rewards = np.split(steps["rewards"], np.flatnonzero(steps["terminals"])[:-1] + 1)
    returns = np.array([own @ 0.9 ** np.arange(len(own)) for own in rewards])
    found = rlhub.ope(acting(LOGGING), log, gamma=0.9, propensity="p", estimators=["is", "wis", "pdis", "wpdis"])
    assert (found.effective_size, found.mean_weight, found.model) == (pytest.approx(3000), pytest.approx(1), None)
    for name, estimate in found.items():
        assert estimate.value == pytest.approx(returns.mean())
        assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * returns.std() / 3000**0.5, rel=0.15)
        assert [found.gains[name].low, found.gains[name].high] == pytest.approx([0, 0], abs=1e-9)


def test_doubly_robust_is_exact_where_nothing_is_random(tmp_path):
    """A chain of three states. Only the last action leaves it early."""
    moves = np.eye(4)[[[1, 1, 3], [2, 2, 3], [3, 3, 3]]]
    chain = KnownMDP(np.eye(3)[0], moves, np.arange(9.0).reshape(3, 3, 1) * np.ones(4))
    found = rlhub.ope(acting(BETTER[:3]), chain.log(LOGGING[:3], 1000, 0, tmp_path / "log"), gamma=0.9)
    values = [found["dr"].value, found["wdr"].value, found["fqe"].low, found["fqe"].high]
    assert values == pytest.approx([chain.value(BETTER[:3], 0.9)] * 4)


def test_fitted_q_is_the_value_in_the_logs_own_model(mdp, log):
    steps = mdp.play(LOGGING, 3000, 0)
    states, actions, ends = steps["observations"], steps["actions"], steps["terminals"]
    q = np.zeros((4, 3))
    for _ in range(150):
        backups = steps["rewards"] + 0.9 * ~ends * (BETTER * q).sum(1)[np.roll(states, -1)]
        q = np.bincount(3 * states + actions, backups).reshape(4, 3) / np.bincount(3 * states + actions).reshape(4, 3)
    value = (BETTER * q).sum(1)[states[np.roll(ends, 1)]].mean()
    assert rlhub.ope(acting(BETTER), log, gamma=0.9, estimators="fqe")["fqe"].value == pytest.approx(value)
    assert rlhub.fqe(acting(BETTER), log, gamma=0.9) == pytest.approx(value)


def test_no_episode_is_judged_by_a_model_that_saw_it(log_of):
    """Each state occurs once, so a model that saw it would know its reward, and DR would have no error to weigh."""
    rewards, actions = np.random.default_rng(0).normal(size=400), np.arange(400) % 2
    found = rlhub.ope(
        np.ones_like, log_of(np.arange(400), actions, rewards, observation_space=Discrete(400)), propensity=0.5
    )
    assert found.model == "table"
    assert found["fqe"].value == pytest.approx(rewards.mean())
    assert found["dr"].value == pytest.approx(rewards[1::2].mean(), abs=0.01)
    assert abs(rewards.mean() - rewards[1::2].mean()) > 0.03


@pytest.mark.slow
@pytest.mark.parametrize("propensity", ["p", None])
def test_intervals_cover_as_often_as_they_say(mdp, tmp_path, propensity):
    truth, hits = mdp.value(BETTER, 0.9), []
    for seed in range(200):
        ds = mdp.log(LOGGING, 600, seed, tmp_path / "log")
        found = rlhub.ope(acting(BETTER), ds, gamma=0.9, propensity=propensity, level=0.8, resamples=300, seed=seed)
        hits.append([own.low <= truth <= own.high for own in (found["fqe"], found["wdr"], found["wpdis"])])
    fqe, wdr, wpdis = np.mean(hits, 0)
    assert (fqe, wdr) == pytest.approx((0.8, 0.8), abs=0.08)
    # Estimated propensities take out the luck of the actions, and the interval of WPDIS does not know that.
    assert 0.72 < wpdis < (0.88 if propensity else 1.01)


def test_each_way_to_give_propensities_gives_the_same(mdp, log):
    steps = mdp.play(LOGGING, 3000, 0)
    ways = ["info.p", "p", steps["p"], steps["p"][:, None], LOGGING[steps["observations"]], acting(LOGGING)]
    found = [rlhub.ope(acting(BETTER), log, propensity=way, estimators="pdis")["pdis"].value for way in ways]
    found.append(rlhub.ope(acting(BETTER), log.with_column("chance", steps["p"]), propensity="chance")["pdis"].value)
    assert found == pytest.approx([found[0]] * 7, rel=1e-6)


def test_a_view_is_judged_as_a_store_of_its_episodes(log, tmp_path):
    view = log.select(np.arange(2999, 0, -2))
    found = [rlhub.ope(acting(BETTER), own, propensity="p").as_json() for own in (view, view.save(tmp_path / "copy"))]
    assert found[0] == found[1]
    assert found[0]["episodes"] == 1500


def test_a_ranking_is_best_first_and_its_gains_are_paired(mdp, log):
    near = 0.95 * LOGGING + 0.05 * BETTER
    policies = {"worse": acting(WORSE), "near": acting(near), "better": acting(BETTER)}
    ranking = rlhub.ope(policies, log, propensity="p", estimators=["wpdis"])
    assert (list(ranking), ranking.best) == (["better", "near", "worse"], "better")
    assert ranking["worse"].gain.high < 0 < ranking["near"].gain.low
    assert ranking["near"].estimate.low < ranking["near"].logged.value, "only the pairing tells these two apart"
    assert ranking["worse"] == rlhub.ope(acting(WORSE), log, propensity="p", estimators=["wpdis"])
    assert list(rlhub.ope(list(policies.values()), log, estimators="wis")) == [2, 1, 0]
    assert [line.split()[0] for line in repr(ranking).split("\n\n")[1].splitlines()[1:4]] == list(ranking)
    assert json.loads(json.dumps(ranking.as_json(), allow_nan=False))["policies"][0]["name"] == "better"


def test_a_policy_that_the_data_cannot_judge_is_never_the_best(log_of):
    rare = np.where(np.arange(600) < 6, 2, np.arange(600) % 2)
    policies = {"rare": always(0, 0, 1), "usual": always(0.5, 0.5, 0)}
    ranking = rlhub.ope(policies, log_of(0 * rare, rare, 1.0 * rare))
    assert (list(ranking), ranking["rare"]["wis"].value) == (["usual", "rare"], 2)
    assert "worth only 6 of" in ranking["rare"].reasons[0]
    assert "cannot tell" in repr(ranking)
    assert repr(ranking["rare"]).startswith("The data cannot tell")


@pytest.mark.parametrize("propensity", [0.5, None])
@pytest.mark.parametrize(("share", "reason"), [(0.3, "of a kind that the log does not have"), (1, "No episode")])
def test_an_action_that_was_never_logged_is_refused(log_of, propensity, share, reason):
    ds = log_of(0 * ARMS, ARMS.argsort() % 2, ARMS, action_space=Discrete(3))
    found = rlhub.ope(always((1 - share) / 2, (1 - share) / 2, share), ds, propensity=propensity)
    assert (found.recommended, found.unsupported) == (None, pytest.approx(share))
    assert reason in found.reasons[0]
    json.dumps(found.as_json(), allow_nan=False)


def test_chance_is_not_taken_for_a_lack_of_support(log_of):
    actions = (np.arange(400) < 190).astype(int)
    assert rlhub.ope(np.ones_like, log_of(0 * actions, actions, actions), propensity=0.5).unsupported == 0


def test_wrong_propensities_are_noticed(arms):
    found = rlhub.ope(always(0.2, 0.3, 0.5), arms, propensity=0.2)
    assert found.recommended is None
    assert "average 1.67, and should average 1. So the propensities are wrong" in found.reasons[0]


@pytest.mark.parametrize(("wins", "reason"), [(2, "rare episodes"), (0, "the same return")])
def test_rewards_that_are_too_rare_are_refused(log_of, wins, reason):
    found = rlhub.ope(always(0.2, 0.3, 0.5), log_of(0 * ARMS, ARMS, np.arange(600) < wins), propensity=1 / 3)
    assert found.recommended is None
    assert reason in found.reasons[0]


def test_a_policy_that_never_failed_in_the_log_still_may(log_of):
    found = rlhub.ope(np.ones_like, log_of(0 * ARMS, ARMS, ARMS == 1), propensity=1 / 3).estimate
    assert (found.low, found.value, found.high) == pytest.approx((0.025 ** (1 / 200), 1, 1))


def test_actions_that_chance_left_out_are_made_up_for_and_no_others(log_of):
    """Each state has 10 steps, drawn from five actions of six. So it lacks each of those with a chance of 0.8^10."""
    rng, spaces = np.random.default_rng(0), {"observation_space": Discrete(1000), "action_space": Discrete(6)}
    actions = rng.integers(5, size=10_000)
    ds = log_of(np.arange(10_000) // 10, actions, rng.normal(actions), **spaces)
    policies = [always(0.1, 0.1, 0.2, 0.3, 0.3, 0), always(0.17, 0.17, 0.17, 0.17, 0.17, 0.15)]
    ranking = rlhub.ope(policies, ds, estimators="wis")
    assert (ranking[0].unsupported, ranking[0].mean_weight) == pytest.approx((0.8**10, 1), abs=0.015)
    assert ranking[0].estimate.low < 2.6 < ranking[0].estimate.high
    assert "no example of" in ranking[0].notes[0]
    assert ranking[1].recommended is None


def test_cut_episodes_are_valued_by_their_steps_and_fqe_goes_on(log_of):
    """Every episode is cut after three steps, which pay 1 on average."""
    actions = np.arange(600) % 2
    ds = log_of(0 * ARMS, actions, 2.0 * actions, lengths=[3] * 200, next_observations=0 * ARMS)
    found = rlhub.ope(always(0.5, 0.5), ds, gamma=0.5, propensity=0.5)
    assert (found["wpdis"].value, found.estimate.value) == pytest.approx((1.75, 1.75), abs=0.01)
    assert (found["fqe"].value, found.truncated) == pytest.approx((2, 0.125))
    assert "fqe" not in found.gains
    assert "FQE goes on past the cuts" in " ".join(found.notes)
    endless = rlhub.ope(always(0.5, 0.5), ds, gamma=1, propensity=0.5)
    assert (endless.converged, endless.recommended, endless.estimate.value) == (False, "wis", pytest.approx(3))
    assert np.isnan(endless["fqe"].value)


def test_an_unlogged_cause_fools_every_estimator_and_the_result_warns_of_it(log_of):
    """The treatment does nothing, and is given to those who recover anyway."""
    rng = np.random.default_rng(0)
    recovers = rng.random(2000) < 0.5
    treated = (rng.random(2000) < np.where(recovers, 0.8, 0.2)).astype(int)
    found = rlhub.ope(np.ones_like, log_of(0 * treated, treated, recovers))
    assert min(estimate.low for estimate in found.values()) > 0.6
    assert "anything that was not logged" in " ".join(repr(found).split())


def test_each_form_of_an_answer_is_the_same_policy(tmp_path):
    doses = np.array(["high", "low", "none"])[ARMS]
    table = pd.DataFrame({"age": np.zeros(600), "dose": doses, "cured": 1.0 * ARMS})
    ds = rlhub.load_dataset(table, map={"observation": ["age"], "action": "dose", "reward": "cured"}, bandit=True)
    answers = [
        lambda seen: np.ones(len(seen), int),
        lambda seen: ["low"] * len(seen),
        lambda seen: {"low": 1},
        lambda seen: pd.DataFrame({"none": 0, "low": np.ones(len(seen))}),
        lambda seen: torch.distributions.Categorical(torch.eye(3)[[1] * len(seen)]),
        always(0, 1, 0),
    ]
    ranking = rlhub.ope(answers, ds, estimators="is")
    assert [found["is"].value for found in ranking.values()] == pytest.approx([1] * 6)
    with pytest.raises(UsageError, match="names the action 'medium'"):
        rlhub.ope(lambda seen: ["medium"] * len(seen), ds)


def test_a_coin_is_a_policy_and_a_density_is_none(log_of):
    ds = log_of(0 * ARMS, ARMS.argsort() % 2, ARMS.argsort() % 2)
    found = rlhub.ope(lambda seen: Bernoulli(torch.full((len(seen),), 0.8)), ds, propensity=0.5)
    assert found["is"].value == pytest.approx(0.8)
    with pytest.raises(UsageError, match="gave a Normal"):
        rlhub.ope(lambda _: Normal(0, 1), ds)


def test_the_seed_alone_decides_the_intervals(log):
    first, again, other = (rlhub.ope(acting(BETTER), log, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first["is"].value == pytest.approx(other["is"].value)
    assert first["is"].low != other["is"].low


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": always(1.0, 2.0, 3.0)}, "take their softmax"),
        ({"policy": always(np.nan, 0.5, 0.5)}, "add up to 1"),
        ({"policy": always(0.5, 0.5)}, r"Give probabilities of shape \(600, 3\)"),
        ({"policy": lambda seen: seen + 3}, "not among the data's 3"),
        ({"policy": lambda seen: seen + 0.5}, "not among the data's 3"),
        ({"policy": []}, "no policy"),
        ({"propensity": "chance"}, "no field of the dataset"),
        ({"propensity": 0}, "above 0"),
        ({"propensity": 33}, "at most 1"),
        ({"propensity": np.log(np.full(600, 1 / 3))}, "logarithms"),
        ({"propensity": np.where(ARMS == 2, np.nan, 0.3)}, "nan in step 2"),
        ({"propensity": np.full(599, 0.3)}, "each of the 600 steps"),
        ({"propensity": np.ones((600, 3))}, "do not add up to 1"),
        ({"propensity": always(0.5, 0.5, 0)}, "never takes the action of step 2"),
        ({"estimators": ["wpdi"]}, "wpdis"),
        ({"estimators": []}, "one or more"),
        ({"level": 95}, "such as 0.95"),
        ({"gamma": 1.5}, "gamma"),
        ({"refits": 3}, "even"),
        ({"resamples": 1}, "resamples"),
        ({"n_step": 3}, "n_step"),
    ],
)
def test_bad_input_is_named(arms, options, message):
    with pytest.raises(UsageError, match=message):
        rlhub.ope(**{"policy": always(0.2, 0.3, 0.5), "dataset": arms, **options})


def test_data_that_cannot_be_judged_is_named(log_of):
    with pytest.raises(UsageError, match="bandit=True"):
        rlhub.ope(np.zeros_like, log_of(0 * ARMS, ARMS, ARMS, lengths=[600]))
    with pytest.raises(UsageError, match="reward"):
        rlhub.ope(np.zeros_like, log_of(0 * ARMS, ARMS, None, lengths=[300, 300]))
