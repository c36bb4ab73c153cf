"""A sweep's table, CSV, LaTeX and curves, from runs whose numbers are known."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import rlhub
from rlhub.reporting.html.bands import band_of

from support.sweeps import scored, stand_in_trainer

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def sweep_of(pendulum, tmp_path, monkeypatch):
    def run(outcome, names=("data",), algos="iql", **options):
        stand_in_trainer(monkeypatch, outcome)
        return rlhub.sweep(dict.fromkeys(names, pendulum), algos, out=tmp_path / "sweep", **options)

    return run


def csv_rows(result):
    with (result.path / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def latex(result):
    return (result.path / "results.tex").read_text("utf-8")


def drawing(result):
    return ElementTree.parse(result.path / "curves.svg").getroot()


def words(result):
    return " ".join(text.text for text in drawing(result).iter(f"{SVG}text"))


def test_every_format_has_the_numbers_and_says_what_their_spread_is(sweep_of):
    result = sweep_of(lambda algo, seed: scored([0, 10 + 10 * seed]), algos=["bc", "iql"], grid={"beta": [1, 2]})
    row, line = result.table()[2], csv_rows(result)[2]
    assert (row["algo"], row["grid"], row["scores"], row["mean"], row["std"]) == (
        "iql",
        {"beta": 2},
        [10, 20, 30],
        20,
        10,
    )
    assert [other["grid.beta"] for other in csv_rows(result)] == ["", "1.0", "2.0"]
    assert (line["mean"], line["std_over_seeds"], line["mean_bootstrap95_high"]) == ("20.0", "10.0", "30.0")
    for shown in (str(result.table()), result.table()._repr_html_(), repr(result)):
        assert all(part in shown for part in ("iql beta=2", "20.0 [10.0, 30.0]", "95% bootstrap intervals over seeds"))
        assert "success" not in shown
    assert r"data & return & $20.0 \pm 10.0$ & $20.0 \pm 10.0$ & $20.0 \pm 10.0$ \\" in latex(result)
    assert r"$\pm$ sample standard deviation over 3 seeds" in latex(result)
    assert len(list(drawing(result).iter(f"{SVG}polygon"))) == 3
    assert all(part in words(result) for part in ("data updates test return", "iql beta=2 (3 seeds)", "deviation"))


def test_one_seed_has_no_spread(sweep_of, cli, pendulum):
    result = sweep_of(lambda algo, seed: scored([1, 2]), names=["pendulum-mixed"], seeds=[0])
    assert "[" not in str(result.table())
    assert r"\pm" not in latex(result)
    assert not list(drawing(result).iter(f"{SVG}polygon"))
    assert {value for name, value in csv_rows(result)[0].items() if "std" in name or "95" in name} == {""}
    printed = cli("sweep", "pendulum-mixed", "--max-episodes", 5, "--seeds", 0, "--out", result.path, "--json").stdout
    (row,) = json.loads(printed)["scores"]
    assert row.keys() >= {"dataset", "algo", "score", "scores", "runs", "mean", "iqm"}
    assert (row["mean"], row["mean_interval"], row["iqm_interval"], row["std"]) == (2, None, None, None)


def test_normalised_scores_add_up_and_success_rates_show(sweep_of):
    result = sweep_of(lambda algo, seed: scored([1, 2], normalized=50 + seed, success_rate=seed / 4), names="ab")
    assert [(row["dataset"], row["runs"], row["mean"], row["success_rate"]) for row in result.table()] == [
        ("a", 3, 51, 0.25),
        ("b", 3, 51, 0.25),
        ("all 2 normalised", 6, 51, None),
    ]
    assert "25.0%" in str(result.table())
    assert csv_rows(result)[0]["success_rate"] == "0.25"
    assert r"a & success rate & $0.250 \pm 0.250$" in latex(result)
    assert [words(result).count(label) for label in ("test normalised score", "test success rate")] == [2, 2]


@pytest.mark.parametrize(
    ("best", "measure", "mean", "drawn"),
    [
        ({"metric": "validation/error", "value": 0.004, "step": 1}, "best validation/error", "0.00400", "error"),
        (None, "last validation/loss", "0.500", "loss"),
    ],
)
def test_without_returns_validation_is_shown_as_such(sweep_of, best, measure, mean, drawn):
    records = [{"step": step, "validation/loss": 1 / step, "validation/error": 0.004 * step} for step in (1, 2)]
    result = sweep_of(lambda algo, seed: {"records": records, "best": best})
    assert csv_rows(result)[0]["score"] == measure
    for text in (str(result.table()), latex(result)):
        assert all(part in text for part in (measure, mean, "no returns"))
    assert f"validation/{drawn} (held-out data)" in words(result)


def test_a_sweep_without_any_score_says_so(sweep_of):
    result = sweep_of(lambda algo, seed: {"records": [{"step": 1, "loss": 1}]})
    assert result.table() == csv_rows(result) == []
    assert all("No run has a" in text for text in (str(result.table()), latex(result), words(result)))


def test_a_mean_ends_where_its_first_seed_stops(sweep_of):
    band = band_of([{1: 0, 2: 0}, {1: 10, 2: 10, 3: 10}, {}])
    assert (band.seeds, band.x.tolist(), band.mean.tolist()) == (2, [1, 2], [5, 5])
    np.testing.assert_allclose(band.std, 50**0.5)
    np.testing.assert_array_equal(band.tails, [[[2, 3], [10, 10]]])
    result = sweep_of(lambda algo, seed: scored([seed] * (2 + seed)))
    assert "20 to 40" in str(result.table())
    assert all("stopped at different updates" in text for text in (str(result.table()), latex(result)))
    assert "Thin lines are the seeds that went on" in words(result)


@pytest.mark.parametrize("returns", [[np.nan], [1, np.nan, 2], [0, 0], [1e200, 1]])
def test_awkward_returns_are_drawn(sweep_of, returns):
    result = sweep_of(lambda algo, seed: scored([value * (1 + seed) for value in returns]))
    assert not any("nan" in value for shape in drawing(result).iter() for value in shape.attrib.values())
    assert "nan" not in latex(result)


def test_names_stay_text(sweep_of):
    names = ["=1+1", "+b", "-c", "@d", r"[50%_a&b] \x{$#}~^<é>", 'e,"f"\x1b']
    result = sweep_of(lambda algo, seed: scored([-5]), names=names, seeds=[0], grid={"reward_shift": [-1]})
    rows = csv_rows(result)
    assert [row["dataset"] for row in rows] == ["'=1+1", "'+b", "'-c", "'@d", names[4], r'e,"f"\x1b']
    assert (rows[0]["mean"], rows[0]["grid.reward_shift"]) == ("-5.0", "-1.0")
    escaped = r"{[}50\%\_a\&b{]} \textbackslash{}x\{\$\#\}\textasciitilde{}\textasciicircum{}\textless{}é\textgreater{}"
    assert escaped in latex(result)
    assert names[4] in words(result)
    assert "\x1b" not in str(result.table())


def test_a_wide_grid_runs_down_the_page(sweep_of):
    result = sweep_of(lambda algo, seed: scored([1]), seeds=[0], grid={"beta": range(1, 11)})
    assert r"iql beta=10 & $1.00$ \\" in latex(result)
    strokes = {(line.get("stroke"), line.get("stroke-dasharray")) for line in drawing(result).iter(f"{SVG}path")}
    assert len(strokes) == 10
