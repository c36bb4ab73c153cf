"""Categories and missing values among a table's columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rlhub
from rlhub.errors import FormatError, UsageError

from support.advice import advised, heard
from support.stored import lengths, listed

COLUMNS = {"zone": ["7", "12", "7"], "age": [30.0, 41.0, 52.0], "action": [0, 1, 0], "reward": [1.0, 0, 1]}
KEEP = {"missing": "keep"}


def load(source, observation=("zone", "age"), **options):
    return rlhub.load_dataset(source, map={"observation": list(observation)}, bandit=True, **options)


def table(**columns):
    return pd.DataFrame(COLUMNS | columns)


def saved(frame, path):
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


def zones(dataset, *prefix):
    return dataset[:][*prefix, "observation", "zone"].tolist()


def test_a_category_is_its_label_however_it_is_declared(tmp_path):
    numbers = table(zone=pd.Categorical([7, 12, 7], [12, 99, 7]))
    sources = [
        numbers,
        table(zone=pd.Categorical(COLUMNS["zone"])),
        pl.DataFrame(COLUMNS, schema_overrides={"zone": pl.Enum(["99", "12", "7"])}),
        pl.DataFrame(COLUMNS, schema_overrides={"zone": pl.Categorical}),
        pa.table(COLUMNS | {"zone": pa.array(COLUMNS["zone"]).dictionary_encode()}),
    ]
    datasets = [load(source) for source in sources]
    datasets += [
        load(source, format_options={"categories": "zone"})
        for source in (
            table(zone=[7, 12, 7]),
            table(zone=[7.0, 12, 7]),
            *(saved(numbers, tmp_path / name) for name in ("a.csv", "a.parquet")),
        )
    ]
    assert zones(datasets[0]) == ["7", "12", "7"]
    assert {dataset.digest for dataset in datasets} == {datasets[0].digest}


def test_a_file_has_its_declared_categories_but_its_numbers_only_on_request(tmp_path):
    frame = table(zone=pd.Categorical(["18-25", "65", "18-25"]), age=pd.Categorical([7, 12, 7]))
    dataset, said = heard(load, saved(frame, tmp_path / "log.parquet"))
    assert (zones(dataset), listed(dataset, "observation", "age")) == (["18-25", "65", "18-25"], [[7], [12], [7]])
    assert load(tmp_path / "log.parquet", **advised(said)[1]).digest == load(frame).digest


def test_labels_that_look_alike_stay_two_with_a_warning():
    dataset, said = heard(load, table(zone=["north", "North", "north"]), format_options={"categories": "ZONE"})
    assert zones(dataset) == ["north", "North", "north"]
    assert "row 2, column 'zone': 'North' and 'north' were kept as two categories" in said


def test_an_empty_option_reads_declared_categories_as_numbers():
    declared = load(table(zone=pd.Categorical([7, 12, 7])), format_options={"categories": ""})
    assert declared.digest == load(table(zone=[7, 12, 7])).digest


def test_digits_in_a_column_of_text_get_a_warning_with_both_readings():
    frame = table(zone=["007", "12", "7"])
    guessed, said = heard(load, frame)
    (confirmed, silence), (other, more) = (heard(load, frame, **advice) for advice in advised(said))
    assert (confirmed.digest, silence, more) == (guessed.digest, "", "")
    assert zones(other) == ["007", "12", "7"]


def test_one_piece_of_advice_settles_every_column_of_mixed_cells(tmp_path):
    path = saved(table(zone=["3", "ICU", "3"], age=["18-25", "65+", "18-25"]), tmp_path / "log.csv")
    with pytest.raises(FormatError, match="line 3, column 'zone'") as caught:
        load(path)
    dataset = load(path, **advised(caught.value)[-1])
    assert dataset[:]["observation"].to_dict() == {"zone": ["3", "ICU", "3"], "age": ["18-25", "65+", "18-25"]}


def test_the_next_observation_and_other_files_keep_a_category_as_it_is_written(tmp_path):
    (tmp_path / "logs").mkdir()
    header = "zone,age,next_zone,next_age,action,reward,done\n"
    (tmp_path / "logs" / "a.csv").write_text(header + "007,1,7,2,0,0,0\n7,2,010,3,1,1,1\n")
    (tmp_path / "logs" / "b.csv").write_text(header.upper() + "010,1,007,2,0,0,1\n")
    options = {"map": {"observation": ["zone", "age"]}, "format_options": {"categories": "zone", "files": "runs"}}
    dataset = rlhub.load_dataset(tmp_path / "logs", **options)
    assert (lengths(dataset), zones(dataset), zones(dataset, "next")) == (
        [2, 1],
        ["007", "7", "010"],
        ["7", "010", "007"],
    )


def test_actions_that_are_numbers_get_labels_in_order_of_their_values():
    frame = table(zone=[1, 2, 3])
    prices = load(frame.assign(action=pd.Categorical([14.5, 9.99, 100.0])))
    items = load(frame.assign(action=[70001, 9, 500]), format_options={"categories": "action"})
    assert (prices.manifest["action_space"]["labels"], listed(prices, "action")) == (["9.99", "14.5", "100"], [1, 0, 2])
    assert (items.manifest["action_space"]["labels"], listed(items, "action")) == (["9", "500", "70001"], [2, 0, 1])
    assert listed(load(frame.assign(action=pd.Categorical([10, 2, 0]))), "action") == [10, 2, 0]


def test_missing_values_are_kept_on_request(tmp_path):
    frame = table(zone=["a", None, "b"], age=pd.array([30, 41, None], "Int64"), smokes=[None, True, False])
    columns = ("zone", "age", "smokes")
    for source in (frame, pl.from_pandas(frame), *(saved(frame, tmp_path / name) for name in ("a.csv", "a.parquet"))):
        with pytest.raises(FormatError, match="column 'smokes' has no value") as caught:
            load(source, columns)
        dataset = load(source, columns, **advised(caught.value)[0])
        assert zones(dataset) == ["a", "", "b"]
        np.testing.assert_array_equal(listed(dataset, "observation", "age"), [[30], [41], [np.nan]])
        np.testing.assert_array_equal(listed(dataset, "observation", "smokes"), [[np.nan], [1], [0]])


def test_only_the_empty_cells_of_a_vector_are_missing_and_rewards_never_are():
    frame = table(zone=[1, None, 3], age=[[1.0, 2], [3, 4], None])
    found = listed(load(frame, format_options=KEEP), "observation")
    np.testing.assert_array_equal(found, [[1, 1, 2], [np.nan, 3, 4], [3, np.nan, np.nan]])
    with pytest.raises(FormatError, match="column 'reward' has no value"):
        load(frame.assign(reward=[1, None, 0]), format_options=KEEP)


def test_joined_tables_keep_their_labels():
    first = load(table(zone=pd.Categorical([*"aba"], [*"ab"]), action=["x", "y", "x"]))
    second = load(table(zone=pd.Categorical([*"cbb"], [*"bc"]), action=["y", "a", "y"]))
    both = rlhub.concat([first, second])
    labels = both.manifest["action_space"]["labels"]
    assert (zones(both), [labels[n] for n in listed(both, "action")]) == ([*"abacbb"], [*"xyxyay"])


@pytest.mark.parametrize(("given", "expected"), [([7, 12, 7], ["7", "12", "7"]), (None, ["", "", ""])])
def test_a_table_that_shows_no_category_gets_the_advice_to_name_it(given, expected):
    first = load(table(zone=[*"aba"]), format_options=KEEP)
    with pytest.raises(UsageError, match="has the categories zone in the first") as caught:
        rlhub.concat([first, load(table(zone=given), format_options=KEEP)])
    second = load(table(zone=given), format_options=KEEP | advised(caught.value)[0]["format_options"])
    assert zones(rlhub.concat([first, second])) == [*"aba", *expected]


def test_what_cannot_be_matched_is_refused(tmp_path):
    frame = table(zone=[7, 12, 7], ward=[*"abc"])
    as_text = load(frame, ("zone", "ward"), format_options={"categories": "zone"})
    with pytest.raises(UsageError, match="text in the first, and numbers in dataset 1") as caught:
        rlhub.concat([as_text, load(frame, ("zone", "ward"))])
    assert load(frame, ("zone", "ward"), **advised(caught.value)[0]).digest == as_text.digest
    with pytest.raises(UsageError, match="zone"):
        load(frame, format_options={"categories": "zon"})
    times = [frame.assign(zone=np.array([1, 2, 3], f"datetime64[{unit}]")) for unit in ("ms", "us")]
    with pytest.raises(UsageError, match="one unit of time"):
        rlhub.concat([load(one) for one in times])
    (tmp_path / "logs").mkdir()
    for number, one in enumerate(times):
        saved(one, tmp_path / "logs" / f"{number}.parquet")
    with pytest.raises(FormatError, match="one unit of time"):
        load(tmp_path / "logs")
    episodes = pa.table({"observations": [[1.0, 2, 3]], "actions": [[0, 1]], "rewards": [[1.0, 2]]})
    with pytest.raises(UsageError, match="missing has nothing to settle"):
        rlhub.load_dataset(episodes, format_options=KEEP)
