"""The arithmetic behind the figures on ICU-Sepsis."""

import numpy as np
import pytest

from benchmarks.sepsis import tables


def test_played_episodes_average_the_exact_value(mdp):
    policy = np.array([[0.5, 0.5, 0], [0, 0, 1], [0.1, 0.2, 0.7], [1, 0, 0]])
    steps = mdp.play(policy, 50_000, 0)
    assert steps["p"].min() == 0.1
    assert steps["rewards"].sum() / 50_000 == pytest.approx(mdp.value(policy), rel=0.02)


def test_the_tables_count_misses_and_leave_refusals_out():
    def result(value, recommended="wis"):
        estimate, gain = ({"wis": {"value": own, "low": own - 1, "high": own + 1}} for own in (value, value - 1))
        return {"recommended": recommended, "estimates": estimate, "gains": gain, "effective_size": 7}

    logs, truths = [{"a": result(0), "b": result(1)}, {"a": result(4), "b": result(1, None)}], {"a": 0, "b": 1}
    assert list(tables.by_estimator(logs, truths)) == [["`wis`", "75.0%", "2.000", "2.000", "0.00"]]
    assert list(tables.by_policy(logs, truths, 1))[-1] == ["all", "", "", "3 of 4", "66.7%", "2.000", "2.309", "66.7%"]
