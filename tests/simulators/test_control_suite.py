"""The DeepMind Control Suite, checked against real rows and frames, and against dm_control as its users set it up."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import rlhub
from benchmarks.writers.tfrecords import shard_bytes
from rlhub.core import spaces
from rlhub.core.control_suite import load_task
from rlhub.core.spec import control_environment
from rlhub.dataset.environments import make_env, showing
from rlhub.dataset.old_entries import corrected
from rlhub.errors import FormatError, UsageError
from rlhub.loading.registry import find_spec

from support.files import npz_bytes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mujoco")]

WALKER = "episode-npz/dreamer-walker-walk"


def simulator(name, **settings):
    return make_env(asdict(find_spec(name).environment), "test", **settings)


def put(env, state):
    physics = env.unwrapped.physics
    with physics.reset_context():
        physics.set_state(np.asarray(state))


def in_new_process(code, **variables):
    """MuJoCo chooses its OpenGL library once for each process."""
    others = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "DISPLAY")}
    done = subprocess.run([sys.executable, "-c", code], env=others | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("old_capsules", "is_exact"), [(True, True), (False, False)])
def test_rl_unpluggeds_cartpole_replays_with_the_capsules_of_its_time(samples, old_capsules, is_exact):
    rows = rlhub.load_dataset(samples / "rl-unplugged/cartpole-swingup")[:].to_dict()
    env, errors = simulator("rlu_control_suite/cartpole_swingup", old_capsules=old_capsules), []
    env.reset(seed=0)
    for step, (cart, cosine, sine) in enumerate(rows["observation"]["position"].tolist()):
        put(env, [cart, np.arctan2(sine, cosine), *rows["observation"]["velocity"][step].tolist()])
        seen, reward, terminated, truncated, _ = env.step(rows["action"][step].numpy())
        errors += [
            np.abs(seen[key] - values[step].numpy()).max() for key, values in rows["next"]["observation"].items()
        ]
        errors.append(abs(reward - rows["next"]["reward"][step].item()))
        assert (terminated, truncated) == (rows["next"]["terminated"][step], rows["next"]["truncated"][step])
    assert (max(errors) < 2e-6) == is_exact


def walker_episode(samples):
    """Dreamer's rows, and the states that they show. How far the walker has come is not among them."""
    rows = dict(np.load(min((samples / WALKER).glob("*.npz"))))
    planar = rows["orientations"].astype(float).reshape(-1, 7, 2)
    angles = np.arctan2(planar[..., 1], planar[..., 0])
    joints = (angles[:, [0, 1, 2, 0, 4, 5]] - angles[:, 1:] + np.pi) % (2 * np.pi) - np.pi
    height = rows["height"].astype(float) - 1.3
    return rows, np.column_stack([height, 0 * height, angles[:, 0], joints, rows["velocity"]])


def test_dreamers_walker_replays_with_each_action_repeated(samples):
    rows, states = walker_episode(samples)
    env = make_env(asdict(control_environment("walker_walk", action_repeat=2, flat=True, old_capsules=True)), "test")
    env.reset(seed=0)
    steps = [put(env, state) or env.step(action) for state, action in zip(states[:-1], rows["action"][1:], strict=True)]
    seen, rewards, terminated, truncated, _ = zip(*steps, strict=True)
    expected = np.column_stack([rows[key] for key in ("orientations", "height", "velocity")])[1:]
    # The file has half precision, and now and then that decides whether a foot touches the floor.
    assert np.median(np.abs(seen - expected).max(1)) < 0.01
    assert sum(rewards) == pytest.approx(rows["reward"].astype(float).sum(), rel=1e-3)
    assert (any(terminated), np.flatnonzero(truncated).tolist()) == (False, [499])


def test_frames_are_those_of_real_data_and_leave_the_process_usable(samples, tmp_path):
    rows, states = walker_episode(samples)
    code = f"""
import numpy as np, rlhub
from dataclasses import asdict
from rlhub.dataset.environments import make_env
for name in ("64px", "84px"):
    env = make_env(asdict(rlhub.list_datasets("main/walker_walk/medium/" + name)[0].environment), "test").unwrapped
    print(env.reset(seed=0)[0].shape)
    with env.physics.reset_context():
        env.physics.set_state(np.array({states[0].tolist()}))
    np.save(name, env._observe({{}}))
import triton

def policy(frames):
    raise SystemExit(print("played"))
rlhub.evaluate(policy, "main/cheetah_run/medium/84px", episodes=1)
"""
    assert in_new_process(code).splitlines() == ["(64, 64, 3)", "(3, 84, 84)", "played"]
    small, large = np.load(tmp_path / "64px.npy"), np.load(tmp_path / "84px.npy")
    difference = np.abs(small.astype(int) - rows["image"][0])
    # The stars are random, and edges depend on the graphics driver. With the floor's tiles moved, it is 9 and 21.
    assert difference.mean() < 2
    assert difference[44:].mean() < 2
    np.testing.assert_allclose(large.mean((1, 2)), small.mean((0, 1)), atol=1)


def test_without_a_renderer_states_work_and_frames_say_what_to_install():
    code = """
import rlhub
from dataclasses import asdict
from rlhub.dataset.environments import make_env
for name in ("rlu_control_suite/walker_walk", "main/walker_walk/medium/84px"):
    try:
        print(len(make_env(asdict(rlhub.list_datasets(name)[0].environment), "test").reset()[0]))
    except rlhub.errors.SimulatorError as error:
        print(error)
"""
    states, frames = in_new_process(code, MUJOCO_GL="off").splitlines()
    assert states == "3"
    assert "cannot render here" in frames
    assert "libegl1" in frames


@pytest.mark.parametrize(
    "spec",
    [spec for name in ("rlu_control_suite/*", "exorl:*/rnd") for spec in rlhub.list_datasets(name) if spec.environment],
    ids=lambda spec: spec.id,
)
def test_every_task_has_the_spaces_of_its_data_and_depends_only_on_its_seed(spec):
    env = simulator(spec.id)
    found, expected = (
        {key: spaces.shape_of(leaf) for key, leaf in spaces.leaf_spaces(space, ()).items() if key != ("touch",)}
        for space in (spaces.from_gymnasium(env.observation_space), spec.observation_space)
    )
    assert (found, env.action_space.shape) == (expected, spaces.shape_of(spec.action_space))
    first, other, again = ((env.reset(seed=seed), env.step(np.ones(env.action_space.shape)))[1] for seed in (1, 2, 1))
    assert env.observation_space.contains(first[0])
    np.testing.assert_equal(first, again)
    assert str(first) != str(other)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("task", ["humanoid_run", "cheetah_run"])
def test_old_capsules_move_as_in_a_model_compiled_with_their_inertias(task):
    env = load_task(task, old_capsules=True)
    import mujoco
    from dm_control import suite

    model, data = env.physics.model.ptr, env.physics.data.ptr
    spec = mujoco.MjSpec.from_file(str(Path(suite.__path__[0], f"{task.split('_')[0]}.xml")))
    spec.compiler.inertiafromgeom = 0
    for body in spec.bodies[1:]:
        body.explicitinertial, body.mass = True, model.body(body.name).mass[0]
        body.ipos, body.iquat, body.inertia = (getattr(model.body(body.name), n) for n in ("ipos", "iquat", "inertia"))
    compiled, rng = spec.compile(), np.random.default_rng(0)
    theirs = mujoco.MjData(compiled)
    env.task.random.seed(0)
    env.reset()
    for _ in range(100):
        theirs.qpos, theirs.qvel, theirs.qacc_warmstart = data.qpos, data.qvel, data.qacc_warmstart
        env.step(rng.uniform(-1, 1, model.nu))
        theirs.ctrl = data.ctrl
        mujoco.mj_step(compiled, theirs, round(env.control_timestep() / model.opt.timestep))
        np.testing.assert_allclose(data.qvel, theirs.qvel, atol=1e-3)
    assert not np.allclose(model.body_inertia, load_task(task).physics.model.body_inertia, rtol=0.01)


def exorl_episode(task, steps=20):
    """Random actions in dm_control's own wrappers, as ExORL's recorder writes them, and the task's real rewards."""
    env = load_task(task, old_capsules=True)
    from dm_control.rl.control import flatten_observation
    from dm_control.suite.wrappers import action_scale

    env = action_scale.Wrapper(env, minimum=-1.0, maximum=1.0)
    env.task.random.seed(0)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps + 1, *env.action_spec().shape)).astype("f")
    actions[0] = 0
    played = [(env.step(action) if row else env.reset(), env.physics.get_state()) for row, action in enumerate(actions)]
    rows = {
        "observation": np.array([flatten_observation(step.observation)["observations"] for step, _ in played], "f"),
        "action": actions,
        "reward": np.full((steps + 1, 1), -7, "f"),
        "discount": np.ones((steps + 1, 1), "f"),
        "physics": np.array([state for _, state in played]),
    }
    return rows, [step.reward for step, _ in played[1:]]


def zipped(*episodes):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number, rows in enumerate(episodes):
            archive.writestr(f"buffer/episode_{number:06}.npz", npz_bytes(**rows))
    return buffer.getvalue()


@pytest.mark.parametrize("task", ["walker_run", "quadruped_walk"])
def test_an_exorl_task_has_its_rewards_and_replays(mirror, tmp_path, task):
    (rows, rewards), (shorter, fewer) = exorl_episode(task), exorl_episode(task, steps=5)
    domain = task.split("_")[0]
    mirror.add(f"https://dl.fbaipublicfiles.com/exorl/{domain}/rnd.zip", zipped(rows, shorter))
    assert rlhub.load_dataset(f"{domain}/rnd")[:]["next", "reward"].unique().tolist() == [-7]
    dataset = rlhub.load_dataset(f"{task}/rnd", keys=["observation", "action"])
    assert len(mirror.gets()) == 1
    (tmp_path / "rnd.zip").write_bytes(zipped(rows, shorter))
    for each in (dataset, rlhub.load_dataset(tmp_path / "rnd.zip", keys="observation", format_options={"task": task})):
        np.testing.assert_allclose(each[:]["next", "reward"].flatten(), rewards + fewer, atol=1e-6)
    env = dataset.make_env()
    replayed = [env.reset(seed=0)[0], *(env.step(action)[0] for action in rows["action"][1:])]
    np.testing.assert_allclose(replayed, rows["observation"], rtol=1e-3, atol=1e-3)


def test_a_local_exorl_copy_takes_a_task_and_trains_to_its_return(tmp_path):
    rows, _ = exorl_episode("cartpole_balance")
    (path := tmp_path / "rnd.zip").write_bytes(zipped(rows))
    run = rlhub.train(
        rlhub.load_dataset(path, format_options={"task": "cartpole_balance"}), "bc", steps=1, eval_episodes=0
    )
    result = rlhub.evaluate(run, episodes=1)
    assert (result.lengths.tolist(), result.stand_in_for) == ([1000], "dm_control on MuJoCo 2")
    assert 0 < result.mean < 1000
    with pytest.raises(UsageError, match="Unknown dm_control task 'jaco_reach_top_left'"):
        rlhub.load_dataset(path, format_options={"task": "jaco_reach_top_left"})
    with pytest.raises(FormatError, match=r"physics has rows of \(4,\), but the task's are \(18,\)"):
        rlhub.load_dataset(path, format_options={"task": "walker_walk"})
    path.write_bytes(zipped({name: values for name, values in rows.items() if name != "physics"}))
    with pytest.raises(FormatError, match="rewards need physics"):
        rlhub.load_dataset(path, format_options={"task": "cartpole_balance"})


def test_v_d4rls_entries_of_earlier_releases_get_their_frames():
    for spec in rlhub.list_datasets("vd4rl:main/cheetah_run/medium/*"):
        released = asdict(spec.environment) | {"kwargs": {}, "stand_in_for": None}
        assert showing(released, spec.observation_space) == asdict(spec.environment)


def test_a_store_of_an_earlier_release_trains_to_its_score(mirror):
    record = {"observation/position": np.arange(9.0), "observation/velocity": np.arange(6.0)}
    record |= {
        "action": np.array([-1, 1.0, 0]),
        "reward": np.ones(3),
        "discount": np.ones(3),
        "step_type": np.arange(3.0),
    }
    folder = "https://storage.googleapis.com/rl_unplugged/dm_control_suite_episodes/cartpole_swingup"
    mirror.add(f"{folder}/train-00000-of-00100", gzip.compress(shard_bytes([record])))
    name, options = "rlu_control_suite/cartpole_swingup", {"shards": 0}
    manifest = rlhub.load_dataset(name, format_options=options).path / "rlhub.json"
    released = json.loads(manifest.read_text())
    released["environment"].update(kwargs={}, stand_in_for=None)
    manifest.write_text(json.dumps(released))
    assert corrected(released["environment"]) == asdict(find_spec(name).environment)
    run = rlhub.train(rlhub.load_dataset(name, format_options=options), "bc", steps=1, eval_episodes=1)
    result = run.evaluations["test"]
    assert result.normalized == pytest.approx(result.mean / 10)
