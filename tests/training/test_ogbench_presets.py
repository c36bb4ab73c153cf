from collections import Counter

import pytest

import rlhub
from rlhub.training.config import Schedule, build, names_of
from rlhub.training.presets import default_algorithm, preset_for

from support.training import ALGORITHMS

IDS = [f"ogbench:{spec.id}" for spec in rlhub.list_datasets("ogbench:*")]


@pytest.mark.parametrize(
    ("algo", "source", "count"),
    [("gcbc", "OGBench", 85), ("gciql", "OGBench", 85), ("hiql", "OGBench", 85), ("fql", "the reference FQL", 55)],
)
def test_every_id_has_real_settings_and_only_published_ones_name_a_source(algo, source, count):
    config, sources = ALGORITHMS[algo].forms[0].Config, Counter()
    for name in IDS:
        settings, applied = preset_for(name, algo)
        assert settings.keys() <= {*names_of(config), *names_of(Schedule)}
        assert settings["normalize_observations"] is False
        if "-singletask-" not in name:
            build(config, settings)
        sources[applied[0]["source"]] += 1
    assert sources == {source: count, "rlhub": len(IDS) - count}


@pytest.mark.parametrize(
    ("name", "algo", "expected"),
    [
        ("pointmaze-giant-stitch", "gciql", {"alpha": 0.003, "gamma": 0.995, "random_actor_goals": 0.5}),
        ("pointmaze-giant-stitch", "gcbc", {"random_actor_goals": None, "gamma": None, "eval_episodes": 250}),
        ("visual-antmaze-large-explore", "gciql", {"alpha": 0.01, "batch_size": 256, "random_shift": None}),
        ("antmaze-large-explore", "hiql", {"random_actor_goals": 1, "low_beta": 10, "high_beta": 10}),
        ("humanoidmaze-medium-navigate", "hiql", {"waypoint_steps": 100, "gamma": 0.995}),
        ("antsoccer-arena-navigate", "gciql", {"alpha": 0.1, "gamma": None}),
        ("visual-scene-noisy", "gciql", {"alpha": 0.03, "random_shift": 3, "steps": 500_000}),
        ("powderworld-hard-play", "gciql", {"actor_loss": "awr", "eval_temperature": 0.3, "alpha": None}),
        ("antmaze-giant-navigate-singletask-task2", "fql", {"alpha": 10, "critics_by": "min", "gamma": 0.995}),
        ("puzzle-4x4-play-singletask-task4", "fql", {"alpha": 1000, "normalize_q": False, "eval_episodes": 50}),
        ("visual-puzzle-4x4-play-singletask-task1", "fql", {"alpha": 300, "frame_stack": 3}),
        ("visual-cube-double-play-singletask-task1", "fql", {"alpha": 100}),
        ("pointmaze-medium-navigate-singletask-task1", "fql", {"alpha": 0.003, "normalize_q": None}),
    ],
)
def test_values(name, algo, expected):
    settings, _ = preset_for(f"ogbench:{name}-v0", algo)
    assert {name: settings.get(name) for name in expected} == expected


def test_each_id_has_a_default_that_suits_it():
    defaults = Counter((default_algorithm(name)[0], "-singletask-" in name) for name in IDS)
    assert defaults == {("fql", True): 410, ("gciql", False): 21, ("hiql", False): 64}
