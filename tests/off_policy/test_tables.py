"""What someone with a DataFrame tries first."""

import warnings

import numpy as np
import pandas as pd
import pytest

import rlhub
from rlhub.errors import DataWarning, UsageError

COLUMNS = {"observation": ["segment", "basket"], "action": "price", "reward": "revenue"}
WEIGHTED = {"propensity": 0.5, "estimators": "wis", "resamples": 10}


@pytest.fixture
def sales():
    rows = np.arange(600)
    table = pd.DataFrame({"segment": np.where(rows % 3, "shop", "firm"), "basket": rows % 5, "price": 9.5 + rows % 2})
    return table.assign(revenue=table["price"])


def test_a_rule_gets_columns_that_combine_and_that_a_policy_takes(sales):
    def rule(seen):
        return np.where((seen["basket"] > 2) & (seen["segment"] == "firm"), 10.5, 9.5)

    ds = rlhub.load_dataset(sales, map=COLUMNS, bandit=True, format_options={"categories": "price"})
    policy = rlhub.train(ds, "bc", steps=1, hidden_sizes=(4,)).policy
    policies = [rule, lambda seen: rule(pd.DataFrame(seen)), policy, lambda seen: policy(seen, labels=True)]
    ranking = rlhub.ope(policies, ds, **WEIGHTED)
    values = [ranking[number]["wis"].value for number in range(4)]
    assert values == pytest.approx([rule(sales).mean()] * 2 + [policy(sales, labels=True).astype(float).mean()] * 2)


def test_a_few_prices_are_not_taken_for_a_density_in_silence(sales):
    def judge(table):
        ds = rlhub.load_dataset(table, map=COLUMNS, bandit=True)
        return rlhub.ope(lambda seen: np.full(len(seen["basket"]), 9.5), ds, **WEIGHTED)

    with pytest.warns(DataWarning, match="takes only 2 values in 600 steps.*categories"):
        judge(sales)
    with warnings.catch_warnings(action="error", category=DataWarning):
        judge(sales.assign(price=np.linspace(9, 11, 600)))


def test_a_data_frame_in_the_place_of_a_dataset_is_told_how_to_load(sales):
    calls = [lambda: rlhub.train(sales), lambda: rlhub.ope(np.ravel, sales)]
    for call in (*calls, *(lambda given=given: rlhub.sweep(given, "bc") for given in (sales, [sales], {"a": sales}))):
        with pytest.raises(UsageError, match=r"not a DataFrame\. Load it first"):
            call()


@pytest.mark.parametrize("as_text", [False, True])
def test_visits_out_of_order_are_noticed_and_the_advice_orders_them(tmp_path, as_text):
    def load(table, **more):
        source = tmp_path / "visits.csv" if as_text else table
        table.to_csv(tmp_path / "visits.csv", index=False)
        return rlhub.load_dataset(source, map={"episode": "stay", "observation": "score"} | more.pop("map", {}), **more)

    rows = np.arange(40)
    visits = pd.DataFrame({"stay": rows // 8, "charttime": pd.Timestamp("2024-01-01") + pd.to_timedelta(rows % 8, "h")})
    visits = visits.assign(score=rows % 8 + 0.5, action=rows % 2, reward=1.0)
    shuffled = visits.sample(frac=1, random_state=0)
    with pytest.warns(DataWarning, match="'charttime' goes back in time") as caught:
        load(shuffled)
    assert 'map={"step": "charttime"}' in str(caught[0].message)
    with warnings.catch_warnings(action="error", category=DataWarning):
        ordered = load(shuffled, map={"step": "charttime"})
        load(shuffled, map={"step": ""})
        load(visits.sort_values("charttime"))
    assert ordered[:]["observation"].flatten().tolist() == visits["score"].tolist()
