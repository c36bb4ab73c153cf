"""A simulator that fails costs its evaluation, and nothing else."""

import faulthandler
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlhub
from rlhub.errors import SimulatorError
from rlhub.training.evaluation.shared_state import shares_state

from support.envs import Line, played
from support.training import TINY, interrupting_at, losses, together, warned, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulators get a process of their own only on Linux")

RUN = TINY | {"steps": 4, "eval_every": 2, "eval_episodes": 1}


class Faulty(Line):
    """It fails in its method `where`, and with a `switch` only while that file exists."""

    def __init__(self, where, how, switch=None):
        super().__init__()
        self._where, self._how, self._switch = where, how, switch
        self._spoilt("make", None)

    def _spoilt(self, where, result):
        if where != self._where or (self._switch and not self._switch.exists()):
            return result
        match self._how:
            case "assert":
                raise AssertionError
            case "import":
                raise ImportError("libGL.so.1")
            case "exit":
                sys.exit(3)
            case "crash":
                faulthandler.disable()
                signal.raise_signal(signal.SIGSEGV)
            case "hang":
                time.sleep(1000)
            case "nan reward":
                return result[0], np.nan, *result[2:]
            case "old gym":
                return result[:-1]
        return {"nan": np.float32([np.nan]), "wide": np.zeros(2), "none": None, "text": ["a"]}[self._how], *result[1:]

    def reset(self, **options):
        return self._spoilt("reset", super().reset(**options))

    def step(self, action):
        return self._spoilt("step", super().step(action))

    def close(self):
        self._spoilt("close", None)


def scored_steps(run):
    return [record["step"] for record in run.metrics if "test/return" in record]


def failed_steps(run):
    return [failure["step"] for failure in run.summary["simulator_failures"]]


@pytest.mark.slow
def test_no_failure_ends_training(walks, tmp_path, caplog):
    expected = weights(rlhub.train(walks, "bc", steps=4, **TINY))
    for where, how, told in [
        ("make", "assert", "AssertionError() while it was being made, at test_simulator_failures.py"),
        ("make", "import", "libGL"),
        ("make", "crash", "Segmentation fault"),
        ("reset", "exit", "SystemExit(3) in reset()"),
        ("reset", "nan", "NaN"),
        ("reset", "wide", "no observation of shape (1,)"),
        ("step", "assert", "AssertionError() in step()"),
        ("step", "crash", "Segmentation fault"),
        ("step", "hang", "hung in step()"),
        ("step", "nan", "NaN"),
        ("step", "nan reward", "reward must be one finite number"),
        ("step", "old gym", "in step()"),
        ("step", "wide", "shapes"),
        ("step", "none", "observation"),
        ("step", "text", "observation"),
    ]:
        caplog.clear()
        limit = {"simulator_timeout": 0.5} if how == "hang" else {}
        run = rlhub.train(walks, "bc", env=partial(Faulty, where, how), out=tmp_path / where / how, **RUN, **limit)
        last = json.loads((run.path / "summary.json").read_text())["simulator_failures"][-1]
        assert (weights(run), run.evaluations, scored_steps(run), last["step"]) == (expected, {}, [], 4), how
        assert told in last["error"]
        assert told in warned(caplog)


def test_evaluate_raises_where_training_goes_on():
    for how in ("assert", "crash", "nan", "wide"):
        with pytest.raises(SimulatorError):
            rlhub.evaluate(lambda seen: 0 * seen, partial(Faulty, "step", how), episodes=1)
    with pytest.raises(SimulatorError, match="hung"):
        rlhub.evaluate(np.sign, partial(Faulty, "step", "hang"), simulator_timeout=0.1, isolate_simulator=False)
    assert rlhub.evaluate(np.zeros_like, partial(Faulty, "close", "crash"), episodes=2).lengths.tolist() == [15, 15]


def test_a_simulator_that_recovers_scores_again_and_a_resume_remembers(walks, tmp_path):
    switch = tmp_path / "broken"
    settings = RUN | {"steps": 8, "log_every": 1, "env": partial(Faulty, "step", "crash", switch)}

    def break_at_4(record):
        switch.touch() if record["step"] == 4 else switch.unlink(missing_ok=True)

    run = rlhub.train(walks, "bc", callback=break_at_4, **settings)
    assert (scored_steps(run), failed_steps(run)) == ([2, 6, 8], [4])
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(
            walks, "bc", out=tmp_path / "r", callback=lambda r: (break_at_4(r), interrupting_at(5)(r)), **settings
        )
    resumed = rlhub.train(walks, "bc", out=tmp_path / "r", resume=True, env=settings["env"])
    assert (losses(resumed), failed_steps(resumed)) == (losses(run), [4])


def test_the_datas_own_simulator_may_be_broken_or_of_other_widths(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Walk-v0", gymnasium.envs.registration.EnvSpec("Walk-v0", Line))
    data = played(gymnasium.make("Walk-v0"), tmp_path / "store", 1)
    for maker, told in ((partial(Faulty, "make", "assert"), "AssertionError"), ("support.envs:Dials", "does not fit")):
        gymnasium.registry["Walk-v0"].entry_point = maker
        printed = cli("train", data.path, "--steps", 1, "--hidden-sizes", 4, "--out", tmp_path / told).stdout
        assert "failed 1 time" in printed
        assert told in " ".join(printed.split())


def test_a_package_that_breaks_on_import_is_named(walks, tmp_path, monkeypatch):
    (tmp_path / "broken_robots.py").write_text("assert False")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rlhub.dataset.simulators.registered._REGISTERING_PACKAGES", ("broken_robots",))
    (failure,) = rlhub.train(walks, "bc", env="Robot-v0", **RUN).summary["simulator_failures"]
    assert "broken_robots failed to import (AssertionError" in failure["error"]


def test_an_episode_without_an_end_has_no_return(monkeypatch):
    monkeypatch.setattr("rlhub.training.evaluation.vector_envs.LONGEST_EPISODE", 5)
    with pytest.raises(SimulatorError, match="did not end within 5 steps"):
        rlhub.evaluate(np.zeros_like, Line, episodes=1)


def test_one_seeds_failure_costs_the_others_nothing(walks):
    first_actions = []

    class Fussy(Line):
        def step(self, action):
            if self._steps == 0:
                first_actions.append(float(action[0]))
                assert abs(first_actions[-1] - first_actions[0]) > 1e-5
            return super().step(action)

    runs = together(walks, "bc", [0, 1], options={"env": Fussy}, **RUN | {"steps": 1})
    assert [(scored_steps(run), failed_steps(run)) for run in runs.values()] == [([], [1]), ([1], [])]


def test_fine_tuning_drops_a_failed_episode_and_goes_on(walks, tmp_path):
    start, switch = rlhub.train(walks, "iql", steps=1, **TINY), tmp_path / "broken"
    switch.touch()
    settings = {"steps": 20, "log_every": 5, "eval_episodes": 0, "callback": lambda _: switch.unlink(missing_ok=True)}
    run = rlhub.finetune(start, env=partial(Faulty, "step", "crash", switch), **settings)
    assert (run.summary["steps"], failed_steps(run)) == (20, [0])
    assert next(record["step"] for record in run.metrics if "online/return" in record) == 10


def test_a_sweep_leaves_out_a_run_without_a_last_score_and_scores_it_later(walks, tmp_path, caplog):
    switch = tmp_path / "broken"
    options = RUN | {"seeds": [0], "out": tmp_path / "s", "env": partial(Faulty, "step", "assert", switch)}
    result = rlhub.sweep(walks, "bc", callback=lambda _: switch.touch(), **options)
    assert (scored_steps(result.runs[0]), list(result.table()), result.failures) == ([2], [], {})
    assert "bc seed 0 has no return" in warned(caplog)
    switch.unlink()
    result = rlhub.sweep(walks, "bc", **options)
    assert (result.table()[0]["scores"], failed_steps(result.runs[0])) == (
        [result.runs[0].evaluations["test"].mean],
        [],
    )


def test_ctrl_c_does_not_wait_for_a_simulator_and_leaves_no_process(walks, tmp_path):
    note = tmp_path / "process"

    class Interrupting(Line):
        def step(self, action):
            note.write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(1000)

    with pytest.raises(KeyboardInterrupt):
        rlhub.train(walks, "bc", env=Interrupting, isolate_simulator=True, out=tmp_path / "run", **RUN)
    assert not Path("/proc", note.read_text()).exists()
    resumed = rlhub.train(walks, "bc", env=Line, out=tmp_path / "run", resume=True)
    assert (losses(resumed), failed_steps(resumed)) == (losses(rlhub.train(walks, "bc", env=Line, **RUN)), [])


def test_a_function_that_holds_the_users_objects_stays_in_this_process():
    made, count, name = [], 0, "Pendulum-v1"

    def counting():
        nonlocal count
        count += 1

    assert all(map(shares_state, (counting, lambda: made.append(1), partial(Line, made), made.copy)))
    assert not any(map(shares_state, (Line, lambda: gymnasium.make(name), partial(Faulty, "step", "nan"))))
    rlhub.evaluate(np.sign, lambda: made.append(os.getpid()) or Line(), episodes=1)
    assert made == [os.getpid()]
