"""Tables in memory, and logs of single decisions."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import rlhub
from rlhub.errors import ArgumentTypeError, DataWarning, FormatError, UsageError

from support.stored import lengths, listed
from support.tables import records, transitions

VISITS = {"site": ["north", "south", "north"], "age": [30, 41, 52], "dose": ["low", "high", "low"], "cured": [1, 0, 1]}
OF_VISITS = {"map": {"observation": ["site", "age"], "action": "dose", "reward": "cured"}, "bandit": True}


def as_parquet(frame, folder, **options):
    frame.to_parquet(folder / "saved.parquet")
    return rlhub.load_dataset(folder / "saved.parquet", **options)


def in_chunks(frame):
    return pa.Table.from_batches(pa.table(frame).to_batches(2))


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: pa.table(pl.from_pandas(frame)),
        in_chunks,
        pa.RecordBatch.from_pandas,
        lambda frame: pa.table(frame).to_reader(),
    ],
)
def test_a_frame_gives_what_its_parquet_file_gives(make, tmp_path):
    frame = pd.DataFrame(records()).astype({"obs_0": "Float64", "action": "Int8", "done": "boolean"})
    frame = frame.assign(
        ward=pd.Categorical([*"abcabcab", None]),
        seen=pd.date_range("2024-01-01", periods=9, tz="UTC"),
        weight=pd.array([*range(8), None], "Int64"),
        scan=list(np.arange(18, dtype=np.float32).reshape(9, 2)),
    )
    dataset = rlhub.load_dataset(make(frame))
    assert dataset.digest == as_parquet(frame, tmp_path).digest
    assert lengths(dataset) == [3, 4, 2]
    assert listed(dataset, "observation") == frame[["obs_0", "obs_1"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.set_index(["episode", "step"]),
        lambda frame: frame.set_index("episode", drop=False),
        lambda frame: frame.sample(frac=1, random_state=0).sort_values("episode"),
    ],
)
def test_an_index_is_columns(change, tmp_path):
    frame = pd.DataFrame(records())
    dataset = rlhub.load_dataset(change(frame))
    assert transitions(dataset) == transitions(rlhub.load_dataset(frame))
    assert dataset.digest == as_parquet(change(frame), tmp_path).digest


def test_a_range_with_a_name_is_kept():
    frame = pd.DataFrame(VISITS, index=pd.RangeIndex(7, 10, name="patient"))
    assert listed(rlhub.load_dataset(frame, **OF_VISITS), "info", "patient") == [7, 8, 9]


def test_columns_may_be_named_by_numbers_or_tuples():
    frame = pd.DataFrame(np.arange(8.0).reshape(2, 4))
    dataset = rlhub.load_dataset(frame, map={"observation": [1, 0], "action": 2, "reward": 3}, bandit=True)
    assert listed(dataset, "observation") == [[1, 0], [5, 4]]
    frame.columns = pd.MultiIndex.from_tuples([("x", 0), ("x", 1), ("a", 0), ("r", 0)])
    dataset = rlhub.load_dataset(
        frame, map={"observation": [("x", 1)], "action": [("a", 0)], "reward": [("r", 0)]}, bandit=True
    )
    assert (listed(dataset, "observation"), listed(dataset, "action")) == ([[1], [5]], [[2], [6]])


@pytest.mark.parametrize("cell", [np.asarray, torch.from_numpy])
def test_cells_may_be_matrices_and_tensors(cell):
    values = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)
    cells = [cell(one) for one in values]
    columns = {"action": [0, 1, 0], "reward": [1.0, 2, 3], "note": ["a", "b", "c"]}
    for frame in (
        pd.DataFrame(columns | {"obs": pd.Series(cells, dtype=object), "note": [1, "b", None]}),
        pl.DataFrame(columns | {"obs": pl.Series(cells, dtype=pl.Object)}),
    ):
        found = rlhub.load_dataset(frame, bandit=True)[:]["observation"].numpy()
        np.testing.assert_array_equal(found, values, strict=True)


def test_the_cache_goes_by_content():
    frame = pd.DataFrame(VISITS)
    first = rlhub.load_dataset(frame, **OF_VISITS)
    assert rlhub.load_dataset(frame.copy(), **OF_VISITS).path == first.path
    frame.loc[2, "age"] = 53
    assert listed(rlhub.load_dataset(frame, **OF_VISITS), "observation", "age") == [[30], [41], [53]]
    assert listed(pickle.loads(pickle.dumps(first)), "observation", "age") == [[30], [41], [52]]
    table = pa.table(VISITS)
    ages = [listed(rlhub.load_dataset(table.slice(n, 1), **OF_VISITS), "observation", "age") for n in (0, 2)]
    assert ages == [[[30]], [[52]]]


def test_what_is_no_table_or_does_not_apply_is_refused(tmp_path):
    frame = pd.DataFrame(VISITS)
    with pytest.raises(ArgumentTypeError, match="This Series is no table"):
        rlhub.load_dataset(frame["age"])
    with pytest.raises(FormatError, match="several columns called age"):
        rlhub.load_dataset(frame[["age", "age"]])
    with pytest.raises(FormatError, match="has no rows"):
        rlhub.load_dataset(frame[:0], **OF_VISITS)
    with pytest.raises(FormatError, match="row 2, column 'cured' has no value"):
        rlhub.load_dataset(frame.assign(cured=[1, np.nan, 0]), **OF_VISITS)
    for option in ({"split": "train"}, {"revision": "main"}, {"format": "minari"}):
        with pytest.raises(UsageError, match=f"{next(iter(option))}= does not apply"):
            rlhub.load_dataset(frame, **option)


def test_each_row_of_a_bandit_log_is_a_terminated_episode(tmp_path, cli):
    frame = pd.DataFrame(VISITS).assign(done=["no", "later", "no"], date=[3, 1, 2], episode=[5, 5, 5])
    frame.to_csv(tmp_path / "log.csv", index=False)
    for source in (frame, tmp_path / "log.csv"):
        dataset = rlhub.load_dataset(source, **OF_VISITS)
        assert lengths(dataset) == [1, 1, 1]
        assert listed(dataset, "next", "terminated") == [True] * 3
        assert listed(dataset, "next", "truncated") == [False] * 3
        assert (listed(dataset, "action"), listed(dataset, "next", "reward")) == ([1, 0, 1], [1, 0, 1])
        assert listed(dataset, "info", "date") == [3, 1, 2]
    flags = ["--map", "observation=site,age", "--map", "action=dose", "--map", "reward=cured", "--bandit"]
    assert json.loads(cli("info", tmp_path / "log.csv", "--json", *flags).stdout)["digest"] == dataset.digest


def test_bandit_is_offered_and_refuses_what_it_contradicts(tmp_path):
    frame = pd.DataFrame(VISITS).assign(over=True)
    with pytest.warns(DataWarning, match="pass bandit=True"):
        rlhub.load_dataset(frame, map=OF_VISITS["map"])
    with pytest.raises(UsageError, match="time_limit has nothing to settle"):
        rlhub.load_dataset(frame, **OF_VISITS, time_limit=1)
    with pytest.raises(UsageError, match="done has nothing to settle"):
        rlhub.load_dataset(frame, map=OF_VISITS["map"] | {"dones": "over"}, bandit=True)
    np.savez(tmp_path / "log.npz", observations=np.zeros((3, 2)))
    with pytest.raises(UsageError, match="no option bandit"):
        rlhub.load_dataset(tmp_path / "log.npz", bandit=True)


def test_bandit_skips_only_the_rows_that_lack_a_value():
    frame = pd.DataFrame(VISITS).assign(dose=["low", None, "high"])
    with pytest.warns(DataWarning, match="Skipped 1 bad episode"):
        dataset = rlhub.load_dataset(frame, **OF_VISITS, skip_bad_episodes=True)
    assert listed(dataset, "observation", "age") == [[30], [52]]
