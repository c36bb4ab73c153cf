"""`rlhub.ope` and `rlhub.fqe` where the models are networks, with actions of each kind, and with trained policies."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch.distributions import Normal, Uniform

import rlhub
from rlhub.errors import UsageError

SMALL = {"hidden_sizes": (16,), "learning_rate": 0.01, "refits": 4}


def holds(estimate, truth, within):
    return estimate.low <= truth <= estimate.high and estimate.high - estimate.low < 2 * within


@pytest.fixture
def treatments(log_of):
    """The sicker are treated more often, and only they gain by it. Treating all of them alone is worth 0.25."""
    rng = np.random.default_rng(0)
    sickness = rng.uniform(-1, 1, 3000)
    treated = (rng.random(3000) < 0.5 + 0.35 * sickness).astype(int)
    return log_of(sickness[:, None], treated, (treated - 2) * sickness + rng.normal(0, 0.1, 3000))


@pytest.fixture
def doses(log_of):
    """Doses are normal around half of the observation, and pay minus their squared distance from it."""
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (4000, 1))
    dose = seen / 2 + rng.normal(size=seen.shape)
    density = np.exp(-0.5 * (dose - seen / 2)[:, 0] ** 2) / np.sqrt(2 * np.pi)
    return log_of(seen, dose, -((dose - seen)[:, 0] ** 2), infos={"density": density})


@pytest.fixture
def corridor(log_of):
    """Episodes of three steps, each of which pays its action. The observation counts them, with some noise."""
    rng = np.random.default_rng(0)
    step, actions = np.arange(3000) % 3, rng.integers(2, size=3000)
    return log_of(
        (step + rng.normal(0, 0.05, 3000))[:, None], actions, actions, lengths=[3] * 1000, terminals=step == 2
    )


def test_estimated_propensities_undo_the_choice_of_whom_to_treat(treatments):
    found = rlhub.ope(lambda seen: (seen[:, 0] > 0).astype(int), treatments, level=0.99, **SMALL)
    assert (found.model, found.propensity, found.recommended, found.converged) == ("network", "estimated", "wdr", True)
    assert holds(found["wis"], 0.25, 0.12)
    assert holds(found.estimate, 0.25, 0.08)
    assert found["fqe"].value == pytest.approx(0.25, abs=0.06)


def test_fitted_q_trains_until_it_settles_or_says_that_it_did_not(corridor):
    def mostly(seen):
        return np.tile([0.2, 0.8], (len(seen), 1))

    found = rlhub.ope(mostly, corridor, gamma=0.5, propensity=0.5, **SMALL)
    assert (found.converged, found.recommended) == (True, "wdr")
    assert (found["fqe"].value, found["wdr"].value) == pytest.approx((1.4, 1.4), abs=0.02)
    hasty = rlhub.ope(mostly, corridor, gamma=0.5, propensity=0.5, steps=20, **SMALL)
    assert (hasty.converged, hasty.recommended) == (False, "wis")
    assert "did not converge" in hasty.notes[0]
    with pytest.warns(UserWarning, match="did not converge"):
        assert type(rlhub.fqe(mostly, corridor, steps=20, hidden_sizes=(8,))) is float


@pytest.mark.slow
def test_the_interval_of_fqe_has_the_error_of_its_fit(log_of):
    """All episodes start alike, so resampling first states would give no width at all."""
    rng = np.random.default_rng(0)
    ds = log_of(np.zeros((200, 1)), np.arange(200) % 2, rng.normal(size=200))
    found = rlhub.ope(np.ones_like, ds, propensity=0.5, estimators="fqe", **SMALL | {"refits": 40})
    assert found.model == "network"
    assert found["fqe"].high - found["fqe"].value == pytest.approx(2.09 / 10, rel=0.35)


def test_a_density_is_weighed_as_it_is(doses):
    steps = doses.to_numpy()
    seen, dose, reward = steps["observations"][:, 0], steps["actions"][:, 0], steps["rewards"]
    weights = 2 * np.exp(-2 * (dose - seen) ** 2 + 0.5 * (dose - seen / 2) ** 2)
    policies = [lambda seen: Normal(torch.tensor(seen), 0.5), lambda _: Uniform(-1.0, 1.0)]
    ranking = rlhub.ope(policies, doses, propensity="density", estimators=["is", "wis"], level=0.99)
    assert ranking[0]["is"].value == pytest.approx((weights * reward).mean(), rel=1e-5)
    assert holds(ranking[0].estimate, -0.25, 0.03)
    assert holds(ranking[1].estimate, -2 / 3, 0.06)
    assert ranking[0].bandwidth is None


def test_a_kernel_has_the_constant_of_each_dimension(log_of):
    actions = np.random.default_rng(0).uniform(-5, 5, (20_000, 2))
    ds = log_of(np.zeros((20_000, 1)), actions, actions.sum(1), action_space=Box(-5, 5, (2,), np.float64))
    options = {"propensity": 0.01, "estimators": ["is", "wis"], "bandwidth": [0.5, 0.25]}
    found = rlhub.ope(lambda seen: np.ones((len(seen), 2)), ds, **options)
    kernel = np.exp(-0.5 * (((actions - 1) / [0.5, 0.25]) ** 2).sum(1)) / (2 * np.pi * 0.5 * 0.25)
    assert found["is"].value == pytest.approx((100 * kernel * actions.sum(1)).mean())
    assert (found.bandwidth, found.recommended) == ((0.5, 0.25), "wis")
    assert "blurred by a kernel" in found.notes[0]
    at_the_bound = rlhub.ope(lambda seen: np.tile([5.0, 0], (len(seen), 1)), ds, **options)
    assert at_the_bound.mean_weight == pytest.approx(1, abs=0.2)
    assert rlhub.ope(lambda seen: np.tile([6.0, 0], (len(seen), 1)), ds, **options).recommended is None
    with pytest.raises(UsageError, match="one for each of the action's 2"):
        rlhub.ope(lambda seen: np.ones((len(seen), 2)), ds, bandwidth=[1, 2, 3])


def test_continuous_actions_need_no_logged_density(doses):
    found = rlhub.ope(lambda seen: seen + 0.5, doses, **SMALL)
    assert (found.recommended, found.mean_weight) == ("wdr", pytest.approx(1, abs=0.08))
    assert found.estimate.value == pytest.approx(-0.25, abs=0.03)


@pytest.mark.slow
def test_the_dimensions_of_a_logged_action_may_depend_on_each_other(log_of):
    rng = np.random.default_rng(0)
    first = rng.integers(2, size=3000)
    actions = np.stack([first, np.where(rng.random(3000) < 0.7, first, 2)], 1)
    ds = log_of(rng.normal(size=(3000, 1)), actions, actions.sum(1), action_space=MultiDiscrete([2, 3]))
    found = rlhub.ope(lambda seen: np.ones((len(seen), 2), int), ds, **SMALL)
    assert (found["is"].value, found.estimate.value) == pytest.approx((2, 2), abs=0.1)


def test_a_trained_policy_is_judged_as_it_acts(treatments, tmp_path):
    train, test = treatments.split([0.5, 0.5])
    run = rlhub.train(train, "bc", out=tmp_path / "run", steps=20, hidden_sizes=(8,))
    options = {"propensity": 0.5, "estimators": "wis"}
    forms = [run, run.policy, tmp_path / "run", lambda seen: run.policy(seen)]
    greedy = rlhub.ope(forms, test, **options)
    assert [found["wis"].value for found in greedy.values()] == pytest.approx([greedy[0]["wis"].value] * 4)
    assert not any(found.trained_on_data for found in greedy.values())
    sampled = rlhub.ope([run, lambda seen: run.policy.probabilities(seen)], test, deterministic=False, **options)
    assert sampled[0]["wis"].value == pytest.approx(sampled[1]["wis"].value)
    assert sampled[0].effective_size > greedy[0].effective_size
    assert all(rlhub.ope(form, train, **options).trained_on_data for form in forms[:3])
    assert "may look better than it is" in rlhub.ope(run, treatments, **options).notes[0]


def test_the_logging_policy_is_shown_its_own_fields(log_of):
    rng = np.random.default_rng(0)
    seen, age, actions = rng.normal(size=(300, 1)), rng.normal(size=300), rng.integers(2, size=300)
    ds = log_of(seen, actions, actions, infos={"age": age})
    logger = rlhub.train(ds, "bc", steps=1, hidden_sizes=(8,), info_inputs=("age",)).policy
    ways = logger, logger.probabilities(seen, info={"age": age})
    found = [rlhub.ope(lambda seen: 1 * (seen[:, 0] > 0), ds, propensity=way, estimators="is") for way in ways]
    assert found[0]["is"].value == pytest.approx(found[1]["is"].value)


@pytest.mark.parametrize("algo", ["dt", "gcbc"])
def test_a_policy_that_needs_more_than_the_log_has_is_refused(corridor, algo):
    run = rlhub.train(corridor, algo, steps=1, batch_size=4)
    with pytest.raises(UsageError, match=r"without a memory|needs a goal"):
        rlhub.ope(run, corridor)
