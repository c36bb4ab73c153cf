"""Which policies of a ranking the data can tell apart, and estimates beside SCOPE-RL's."""

import numpy as np
import pytest

import rlhub
from benchmarks import ope, peer_estimators
from rlhub.off_policy.comparison import margins

from support.decisions import WEIGHTS_ALONE, decisions


def right_with(chance):
    return lambda seen: np.where(np.eye(2, dtype=bool)[seen.ravel()], chance, 1 - chance)


def test_the_best_of_equal_policies_is_rarely_called_better():
    rng, wrong, wrong_if_alone = np.random.default_rng(0), 0, 0
    for _ in range(300):
        values = np.sort(rng.normal(size=8))[::-1, None] + np.pad(rng.normal(size=(8, 400)), ((0, 0), (1, 0)))
        wrong += (values[0, 0] - values[1:, 0] > margins(list(values), 0.95)).any()
        wrong_if_alone += values[0, 0] - values[-1, 0] > margins([values[0], values[-1]], 0.95)[0]
    assert 5 <= wrong <= 27
    assert wrong_if_alone > 100


def test_pairing_tells_apart_policies_whose_own_intervals_overlap(tmp_path):
    log = decisions(tmp_path / "log")
    policies = {"a": right_with(0.81), "b": right_with(0.8), "twin": right_with(0.81)}
    ranking = rlhub.ope(policies, log, **WEIGHTS_ALONE)
    assert ranking["b"].estimate.high > ranking["a"].estimate.value
    assert (ranking.best, ranking.tied) == ("a", ["twin"])
    assert 0 < ranking.leads["b"].low < 0.01 < ranking.leads["b"].high
    assert "cannot tell it from twin. It is better than the logging policy." in " ".join(repr(ranking).split())
    for chance, verdict in ((0.6, "cannot tell whether it is better than"), (0.5, "It is worse than")):
        assert verdict in " ".join(repr(rlhub.ope([right_with(chance)], log, **WEIGHTS_ALONE)).split())


@pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
@pytest.mark.parametrize("lengths", ope.episode_lengths(3000).values(), ids=["equal", "ragged", "single"])
def test_the_estimates_equal_those_of_scope_rl(lengths, tmp_path):
    pytest.importorskip("scope_rl")
    log = peer_estimators.make_log(tmp_path / "log", lengths)
    found = peer_estimators.both_estimates(log)
    ours, theirs = zip(*found.values(), strict=True)
    assert list(found) == ["is", "wis", "pdis", "wpdis", "dr", "wdr"]
    assert ours == pytest.approx(theirs, rel=ope.TOLERANCE)
    assert ope.one_pass(log) == pytest.approx(found["pdis"][1])
