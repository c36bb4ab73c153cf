"""An argument has its effect, or gets a warning or an RlhubError."""

from contextlib import suppress

import numpy as np
import pytest

import rlhub
from rlhub.errors import RlhubError, UsageError

from support.envs import Dials, Line, played
from support.training import TINY

ONE_STEP = TINY | {"steps": 1}
IDLE = {
    "pixel_scale": 1, "encoder": "nature", "gamma": 0.5, "eval_every": 3, "eval_episodes": 2,
    "validate_every": 2, "min_gain": 1, "checkpoint_every": 5, "simulator_timeout": 5, "isolate_simulator": False,
    "bfloat16": True, "overwrite": True,
}  # fmt: skip


def said_idle(call, *arguments, **options):
    with pytest.warns(UserWarning, match="has no effect") as caught:
        call(*arguments, **options)
    return {str(warning.message).split()[0] for warning in caught if "has no effect" in str(warning.message)}


def test_a_setting_without_an_effect_is_named(walks, tmp_path):
    assert said_idle(rlhub.train, walks, "bc", **ONE_STEP | IDLE) == IDLE.keys()
    assert said_idle(rlhub.fqe, np.sign, walks, steps=1, pixel_scale=2) == {"pixel_scale"}
    dials = rlhub.train(played(Dials(), tmp_path / "dials", 1), "bc", **ONE_STEP)
    assert said_idle(rlhub.evaluate, dials, Dials, episodes=1, split="train", action_scale=2) == {
        "split",
        "action_scale",
    }
    assert said_idle(rlhub.finetune, dials, env=Dials, action_scale=2, **ONE_STEP) == {"action_scale"}


@pytest.mark.filterwarnings("error:.*has no effect")
def test_a_setting_with_an_effect_is_not(walks, tmp_path):
    used = {name: value for name, value in IDLE.items() if name not in ("pixel_scale", "encoder", "bfloat16")}
    run = rlhub.train(walks, "iql", env=Line, validation=0.4, patience=3, out=tmp_path / "run", **ONE_STEP | used)
    assert len(run.evaluations["test"].returns) == 2


@pytest.mark.parametrize(
    "settings", [{"hidden_sizes": (10**6, 10**6)}, {"batch_size": 10**12}, {"frame_stack": 10**11}]
)
def test_sizes_beyond_the_memory_are_refused(walks, settings):
    with pytest.raises(UsageError, match="fit in memory"):
        rlhub.train(walks, "bc", **ONE_STEP | settings)
    with pytest.raises(UsageError, match="fit in memory"):
        rlhub.fqe(np.sign, walks, **settings)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_any_wrong_type_is_an_rlhub_error(walks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = rlhub.train(walks, "bc", **ONE_STEP)
    shared = "out env device callback tensorboard transform steps seed hidden_sizes encoder monitor"
    calls = {
        rlhub.train: (
            {"dataset": walks, "algo": "bc", **ONE_STEP},
            f"{shared} resume overwrite preset weights sampler validation init_from",
        ),
        rlhub.finetune: (
            {"run": run, "env": Line, **ONE_STEP},
            f"{shared} resume overwrite dataset algo offline_share",
        ),
        rlhub.sweep: (
            {"datasets": walks, "algos": "bc", "seeds": [0], **ONE_STEP},
            f"{shared} grid together jobs ray preset sampler validation init_from",
        ),
        rlhub.evaluate: ({"policy": run, "env": Line, "episodes": 1}, "split seed action_scale simulator_timeout"),
        rlhub.fqe: ({"policy": run, "dataset": walks, "steps": 1}, "device gamma encoder"),
        rlhub.ope: (
            {"policy": run, "dataset": walks, "propensity": 1.0, "estimators": "is"},
            "device gamma level resamples refits bandwidth deterministic seed",
        ),
    }
    escaped = []
    for call, (usual, others) in calls.items():
        for name in dict.fromkeys([*usual, *others.split()]):
            for number, wrong in enumerate((object(), [[None], 2], {1: 2}, b"x", np.full((2, 2), 0.5), 1j)):
                own = {"out": f"{name}-{number}"} if call is rlhub.sweep else {}
                try:
                    with suppress(RlhubError):
                        result = call(**usual | own | {name: wrong})
                        assert getattr(result, "failures", None), "It was accepted."
                except Exception as error:
                    escaped.append(f"{call.__name__}({name}={wrong!r}): {error!r:.80}")
    assert not escaped, "\n".join(escaped)
