"""The notebook view and the report, in a real browser."""

import base64
import io
import os
import re
import shutil

import numpy as np
import pytest

import rlhub
from rlhub.errors import StoreError, UsageError

from support.decisions import QUICK, WEIGHTS_ALONE, contrary, decisions
from support.episodes import numbered_episodes, rich_episode
from support.skipping import skip_unless_forbidden
from support.sweeps import scored, stand_in_trainer, write_run

HOSTILE = '<img src=x onerror="document.title=1"></title><script>document.title=1</script>\x1b[2J'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        skip_unless_forbidden("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = [
        "headless",
        *quiet.split(),
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    ]
    flags += [f"user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def open_page(browser, path):
    browser.get(path.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    return browser.find_element("tag name", "body").text


def test_the_page_has_every_part_and_its_browser_works(browser, cli, tmp_path):
    episodes = [rich_episode(n, 4 + 3 * n) for n in range(5)]
    episodes[1]["actions"][2] = np.nan
    dataset = rlhub.from_episodes(episodes, tmp_path / "data")
    cli("report", dataset.path, "--out", tmp_path / "page.html")
    text = open_page(browser, tmp_path / "page.html")
    for part in (
        "Returns",
        "Lengths",
        "terminated 3 60.0%",
        "action[1]",
        "joints[2]",
        "NaN or infinite",
        dataset.digest,
    ):
        assert part in text
    ranked = np.argsort(dataset.episodes["return"].numpy())
    for tab, number in zip(browser.find_elements("css selector", "nav button"), ranked[[4, 2, 0]], strict=True):
        tab.click()
        (panel,) = browser.find_elements("css selector", "[data-tab]:not([hidden])")
        assert panel.text.startswith(f"Episode {number}: {4 + 3 * number} steps")
    panel.find_element("tag name", "input").send_keys("\ue010")  # The End key.
    assert panel.find_element("tag name", "output").text == f"step {4 + 3 * number}"
    assert panel.find_element("class name", "frames").value_of_css_property("background-position") == "0px 100%"


def test_text_from_data_stays_text(browser, cli, tmp_path):
    episode = numbered_episodes(30)[0] | {"infos": {HOSTILE: [HOSTILE] * 30}}
    episode["observations"] = {HOSTILE: np.ones((31, 2)) / 2}
    dataset = rlhub.from_episodes([episode], tmp_path / "data", env=HOSTILE)
    (tmp_path / "cell.html").write_text(dataset._repr_html_() + dataset.show(0)._repr_html_(), "utf-8")
    for path in (rlhub.report(dataset, tmp_path / "page.html"), tmp_path / "cell.html"):
        browser.get(path.as_uri())
        assert "<script>document.title=1</script>" in browser.find_element("tag name", "body").text
        assert browser.title != "1"
        assert not browser.find_elements("tag name", "img")
    for command in ("check", "info"):
        output = cli(command, dataset.path).output
        assert "\\x1b[2J" in output
        assert "\x1b" not in output


def test_runs_are_plotted_side_by_side(browser, cli, tmp_path):
    dataset = rlhub.load_dataset("pendulum-mixed", max_episodes=2)
    settings = {"steps": 6, "log_every": 2, "eval_every": 3, "eval_episodes": 1, "hidden_sizes": (8,), "batch_size": 8}
    runs = [rlhub.train(dataset, algo, out=tmp_path / "runs" / algo, **settings) for algo in ("bc", "iql")]
    (runs[0].path / "summary.json").unlink()
    cli("report", tmp_path / "runs", "--out", tmp_path / "page.html")
    text = open_page(browser, tmp_path / "page.html")
    for part in ("2 runs", "6 (unfinished)", "test/return", "critic_loss", "updates_per_second", "evaluation"):
        assert part in text
    curves = browser.find_elements("css selector", "svg[aria-label^='test/return'] path")
    assert [curve.get_attribute("d").count("L") for curve in curves] == [1, 1]
    assert rlhub.report(runs, tmp_path / "same.html").read_bytes() == (tmp_path / "page.html").read_bytes()


def test_a_sweeps_seeds_become_one_line_and_one_band(browser, cli, tmp_path, monkeypatch):
    stand_in_trainer(monkeypatch, lambda algo, seed: scored([seed, seed + 1, seed + 2], success_rate=0.5))
    dataset = rlhub.load_dataset("pendulum-mixed", max_episodes=1)
    result = rlhub.sweep(dataset, ["bc", "iql"], seeds=range(32), out=tmp_path / "runs/deep/sweep")
    cli("report", tmp_path / "runs", "--out", tmp_path / "page.html")
    text = open_page(browser, tmp_path / "page.html")
    for part in ("64 runs", "test 17.5 ± 9.38", "test 0.5 ± 0", "standard deviation", "0 to 31", "test/success_rate"):
        assert part in text
    assert "seed-31" not in text
    for shape in ("path", "polygon"):
        assert len(browser.find_elements("css selector", f"svg[aria-label^='test/return'] {shape}")) == 2
    browser.find_element("tag name", "summary").click()
    assert "iql/seed-31" in browser.find_element("tag name", "details").text
    assert rlhub.report(result, tmp_path / "same.html").read_bytes() == (tmp_path / "page.html").read_bytes()
    smaller = rlhub.sweep(dataset, "bc", seeds=range(2), out=result.path)
    assert "<h1>2 runs</h1>" in rlhub.report(smaller, tmp_path / "page.html").read_text("utf-8")


def test_only_other_seeds_of_the_same_settings_are_grouped(tmp_path):
    dataset = rlhub.load_dataset("pendulum-mixed", max_episodes=1)
    for name, settings in {"a": {}, "b": {"seed": 1}, "c": {"seed": 2, "beta": 1}, "d": {"seed": 1}}.items():
        best = {"metric": "validation/loss", "value": 0.25, "step": 5}
        write_run(tmp_path / "runs" / name, dataset, "iql", settings, [{"step": 5, "validation/loss": 0.25}], best=best)
    page = rlhub.report(tmp_path / "runs", tmp_path / "page.html").read_text("utf-8")
    assert "<th>setting</th><th>a and 1 more</th><th>c</th><th>d</th>" in page
    assert "best validation/loss 0.25 ± 0" in page


def test_a_notebook_shows_the_schema_the_licence_and_the_true_frames(rlhub_fake):
    from PIL import Image

    dataset = rlhub_fake("bigfish-1M_E", episodes=4, length=5)
    html = dataset._repr_html_()
    assert all(part in html for part in ("20 steps in 4 episodes", "(3, 64, 64)", "licence", "Returns", "image/png"))
    (video,) = re.findall(r"base64,([^)]+)", dataset.show(3)._repr_html_())
    frames = np.asarray(Image.open(io.BytesIO(base64.b64decode(video)))).reshape(5, 64, 64, 3)
    np.testing.assert_array_equal(frames, dataset.episode(3)["observation"].permute(0, 2, 3, 1))
    assert "0 steps" in dataset.select([])._repr_html_()
    with pytest.raises(IndexError):
        dataset.show(4)


def test_frames_that_do_not_compress_still_make_a_small_page(rlhub_fake, tmp_path):
    assert rlhub.report(rlhub_fake("bigfish-1M_E", length=400), tmp_path / "page.html").stat().st_size < 7e6


@pytest.mark.parametrize(
    "values", [[0.0] * 4, [np.nan] * 4, [1e308, -1e308, 0, 1], [1e-320, 0, 0, 0], [1e17, 1e17 + 16] * 2]
)
def test_awkward_numbers_are_drawn(tmp_path, values):
    dataset = rlhub.from_episodes([{"observations": np.array(values)}], tmp_path / "data")
    assert '"nan"' not in rlhub.report(dataset, tmp_path / "page.html").read_text("utf-8")


def test_a_report_replaces_no_other_file(rlhub_fake, tmp_path):
    (tmp_path / "data.csv").write_text("1,2")
    with pytest.raises(StoreError, match="no HTML page"):
        rlhub.report(rlhub_fake("hopper-medium-v2"), tmp_path / "data.csv")
    with pytest.raises(UsageError, match="one dataset, one result of ope, or runs"):
        rlhub.report(tmp_path, tmp_path / "page.html")


def marks_of(browser, name):
    """The left and right of a row's interval, its point, and the line of the log, in pixels."""
    strip = browser.find_element("css selector", f"svg[aria-label='The interval of {name}']")
    log, *rest = (mark.rect for mark in strip.find_elements("css selector", "path, circle"))
    middles = [mark["x"] + mark["width"] / 2 for mark in (*rest[1:], log)]
    return [rest[0]["x"], rest[0]["x"] + rest[0]["width"], *middles] if rest else None


def test_a_rankings_intervals_are_drawn_to_scale_and_a_refusal_has_none(browser, tmp_path):
    def rarely_logged(seen):
        return 1 - seen.ravel()

    policies = {HOSTILE: lambda seen: np.full((len(seen), 2), 0.5), "right": np.ravel, "wrong": rarely_logged}
    ranking = rlhub.ope(policies, decisions(tmp_path / "log", 220), **WEIGHTS_ALONE)
    text = open_page(browser, rlhub.report(ranking, tmp_path / "page.html"))
    assert all(part in text for part in ("The best is right", "cannot tell", "Log more episodes", "</script>"))
    assert not browser.find_elements("tag name", "img")
    assert marks_of(browser, "wrong") is None
    (low, high, point, line), log = marks_of(browser, "right"), marks_of(browser, "the log")
    found, logged = ranking["right"].estimate, ranking["right"].logged
    values = np.array([found.low, found.high, found.value, logged.value, logged.low, logged.high])
    pixels = line + (values - logged.value) * (point - line) / (found.value - logged.value)
    assert point > line + 100
    assert [low, high, point, line, *log[:2]] == pytest.approx(pixels, abs=2)
    assert "no estimate is recommended" in open_page(browser, rlhub.report(ranking["wrong"], tmp_path / "one.html"))


def test_a_sweeps_page_has_its_ranking_and_later_evaluations_apart(cli, tmp_path):
    grid = {"transform": {"wrong": contrary, "right": None}}
    result = rlhub.sweep(decisions(tmp_path / "log"), "bc", seeds=[0], grid=grid, out=tmp_path / "s", **QUICK)
    cli("eval", result.best().path, decisions(tmp_path / "later", 500, seed=1).path, "--ope")
    cli("report", tmp_path / "s", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "2 runs, on 300 episodes of a dataset" in page
    assert "The best is bc-transform=right/seed-0" in page
    assert "bc-transform=right/seed-0, on 500 episodes of later" in page
