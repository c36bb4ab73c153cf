"""The cases that have a published score, or a target, to compare with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import rlhub
from benchmarks.learning import stand_ins


@dataclass(frozen=True)
class Case:
    data: Callable[[], rlhub.Dataset]
    algo: str
    score: Callable[[rlhub.Run], float]
    settings: dict[str, Any] = field(default_factory=dict)
    for_a_cpu: dict[str, Any] = field(default_factory=dict)
    """Fewer updates and smaller networks than the presets', which `full` leaves out."""

    def __call__(self, seed: int, folder: Path, *, full: bool) -> float:
        # Short runs compile too, since every seed after the first finds the code in torch's cache.
        settings = {"compile": True} | self.settings | ({} if full else self.for_a_cpu)
        return self.score(rlhub.train(self.data(), self.algo, seed=seed, out=folder, resume=True, **settings))


def benchmarks_score(run: rlhub.Run, episodes: int, env: str | None = None) -> float:
    return rlhub.evaluate(run, env, episodes=episodes).normalized


def locomotion(task: str, algo: str, steps: int, **smaller: Any) -> Case:
    name = f"{task}-medium-v2"
    score, settings = partial(benchmarks_score, episodes=50, env=name), {"preset": name, "env": name}
    small = {"steps": steps, "hidden_sizes": (128, 128), "learning_rate": 1e-3, "eval_episodes": 2}
    return Case(partial(stand_ins.locomotion, task), algo, score, settings, small | smaller)


def pointmaze(name: str, algo: str, steps: int, **smaller: Any) -> Case:
    data = partial(stand_ins.pointmaze, f"pointmaze-medium-{name}-v0")
    small = {"steps": steps, "hidden_sizes": (64, 64, 64), "batch_size": 256, "learning_rate": 1e-3}
    small["normalize_observations"] = True
    if not algo.endswith("bc"):
        # A value travels one step of the maze in 1 / target_rate updates, and a task is 200 steps long.
        small["target_rate"] = 0.05
    return Case(data, algo, partial(benchmarks_score, episodes=100), {"eval_episodes": 0}, small | smaller)


def pusht(algo: str, **settings: Any) -> Case:
    score = partial(benchmarks_score, episodes=500, env="gym_pusht/PushT-v0")
    return Case(stand_ins.pusht, algo, score, {"eval_episodes": 0} | settings)


CASES = {
    "halfcheetah/iql": locomotion("halfcheetah", "iql", 100_000),
    "halfcheetah/td3bc": locomotion("halfcheetah", "td3bc", 100_000),
    "halfcheetah/cql": locomotion(
        "halfcheetah", "cql", 40_000, proposals=3, actor_learning_rate=3e-4, target_rate=0.02
    ),
    "halfcheetah/dt": locomotion(
        "halfcheetah", "dt", 15_000, hidden_sizes=(64, 64, 64), batch_size=16, warmup_steps=500, ema_decay=0.995
    ),
    "halfcheetah/rebrac": locomotion(
        "halfcheetah",
        "rebrac",
        120_000,
        hidden_sizes=(128, 128, 128),
        batch_size=256,
        target_rate=0.02,
        normalize_observations=True,
        ema_decay=0.999,
    ),
    "walker2d/iql": locomotion("walker2d", "iql", 200_000),
    "walker2d/td3bc": locomotion("walker2d", "td3bc", 120_000, ema_decay=0.999),
    "pusht/flow_bc": pusht("flow_bc", steps=50_000, mask_padding=False),
    "pusht/bc": pusht("bc", steps=20_000),
    "pointmaze/hiql": pointmaze("navigate", "hiql", 20_000),
    # In narrower networks, values leak through the walls, and the policy follows them.
    "pointmaze/gciql": pointmaze("navigate", "gciql", 100_000, hidden_sizes=(128, 128, 128), ema_decay=0.999),
    "pointmaze/gcbc": pointmaze("navigate", "gcbc", 20_000),
    "single-task/fql": pointmaze("navigate-singletask", "fql", 20_000),
    "single-task/bc": pointmaze("navigate-singletask", "bc", 20_000),
}
