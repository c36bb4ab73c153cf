"""AntMaze, Maze2D and Adroit against D4RL's rows, its policies, its reference scores and its own code."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict

import h5py
import mujoco
import numpy as np
import pytest

import rlhub
from rlhub.core.spec import OLD_D4RL
from rlhub.dataset.environments import make_env
from rlhub.dataset.scoring import can_be_scored, normalized_score
from rlhub.errors import MissingExtraError, SimulatorError, UsageError

from support.d4rl_source import D4RLSource
from support.training import TINY

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

HANDS = [f"{task}-expert-v1" for task in ("door", "hammer", "pen", "relocate")]
ANTS = ["antmaze-umaze-v2", "antmaze-medium-play-v2", "antmaze-large-diverse-v2"]
ANTS += ["antmaze-eval-umaze-v0", "antmaze-eval-medium-play-v0", "antmaze-eval-large-play-v0"]
POINTS = ["maze2d-open-v0", "maze2d-umaze-dense-v1", "maze2d-medium-v1", "maze2d-large-v1"]
POINTS += ["maze2d-eval-umaze-v1", "maze2d-eval-medium-dense-v1", "maze2d-eval-large-v1"]


def spec_of(name):
    return next(spec for spec in rlhub.list_datasets(name) if spec.id == name)


def simulator(name, **settings):
    return make_env(asdict(spec_of(name).environment), "test", **settings)


def place(task, qpos, qvel):
    task.data.qpos, task.data.qvel = qpos, qvel
    mujoco.mj_forward(task.model, task.data)


def score(name, act, episodes):
    """The mean normalised score, and its standard error."""
    env, returns = simulator(name), np.zeros(episodes)
    for seed in range(episodes):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            observation, reward, *endings, _ = env.step(act(observation))
            returns[seed], ended = returns[seed] + reward, any(endings)
    scores = normalized_score(spec_of(name).reference_scores, returns)
    return scores.mean(), scores.std() / episodes**0.5


@pytest.fixture
def d4rl(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Each of its mazes leaves a file behind.
    yield (source := D4RLSource(monkeypatch))
    source.forget()


@pytest.mark.parametrize(
    "path",
    [
        "samples/d4rl-hdf5/door-human-v0/door-human-v0.hdf5",
        "samples/d4rl-hdf5/pen-human-v1/pen-human-v1.hdf5",
        "learning/d4rl/door-expert-v1.hdf5",
        "learning/d4rl/pen-expert-v1.hdf5",
    ],
)
def test_adroits_rows_replay(request, path):
    folder, _, rest = path.partition("/")
    with h5py.File(file := request.getfixturevalue(folder) / rest) as stored:
        rows = {name: stored[name][:100] for name in ("observations", "actions", "rewards", "infos/qpos", "infos/qvel")}
        task = simulator(file.stem).unwrapped
        first = task.reset(seed=0)[0]
        if "pen" in file.stem:
            task.model.body("target").quat = stored["infos/desired_orien"][0]
        else:
            task.model.body("frame").pos += rows["observations"][0, 32:35] - first[32:35]
    errors = []
    for step in range(99):
        place(task, rows["infos/qpos"][step], rows["infos/qvel"][step])
        observation, reward, *_ = task.step(rows["actions"][step])
        errors.append(np.abs(observation - rows["observations"][step + 1]).max())
        assert reward == pytest.approx(rows["rewards"][step], abs=1e-3)
    assert np.percentile(errors, 90) < 1e-4
    assert max(errors) < 0.01


def test_antmazes_rows_replay_with_its_walls(samples):
    with h5py.File(samples / "d4rl-hdf5/antmaze-umaze-v0/antmaze-umaze-v0.hdf5") as stored:
        observations, actions = stored["observations"][:], stored["actions"][:]
    task, errors = simulator("antmaze-umaze-v0").unwrapped, []
    for step in np.delete(np.arange(1401), 700):
        place(task, observations[step, :15], observations[step, 15:])
        errors.append(np.abs(task.step(actions[step])[0] - observations[step + 1]).max())
    assert np.median(errors) < 1e-5
    assert np.percentile(errors, 99) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("door-expert-v1", 104), ("pen-expert-v1", 112)])
def test_the_experts_score_as_in_d4rl(learning, name, expected):
    with h5py.File(learning / f"d4rl/{name}.hdf5") as stored:
        policy = stored["metadata/policy"]
        layers = [(policy[layer]["weight"][:], policy[layer]["bias"][:]) for layer in ("fc0", "fc1", "last_fc")]

    def act(values):
        for weight, bias in layers[:-1]:
            values = np.tanh(weight @ values + bias)
        return layers[-1][0] @ values + layers[-1][1]

    mean, error = score(name, act, episodes=5 if "door" in name else 40)
    assert mean == pytest.approx(expected, abs=max(2, 2.5 * error))


def mirror_of(theirs, task):
    """Put D4RL's environment into the task's present state."""
    model, data = theirs.physics_state
    if hasattr(theirs, "target_goal"):
        theirs.set_target(task.goal)
    elif model.nu > 2:
        for name in ("body_pos", "body_quat", "site_pos"):
            getattr(model, name)[:] = getattr(task.model, name)
    data.qacc_warmstart = task.data.qacc_warmstart
    theirs.set_state(task.data.qpos, task.data.qvel)


def stir(task, name, rng):
    """Jump near the goal, the walls or the floor, which random actions would never reach."""
    qpos, hand = task.data.qpos.copy(), name.partition("-")[0]
    if hand == "door":
        qpos[-2] = rng.uniform(0, 1.57)
    elif hand == "hammer":
        qpos[-7], qpos[-4], qpos[-3:] = rng.uniform(0.06, 0.09), rng.uniform(0, 0.05), rng.uniform(-1, 1, 3)
    elif hand == "pen":
        qpos[-6:-3], qpos[-3:] = rng.choice([0.01, 0.2]) * rng.normal(size=3), rng.normal(0, 0.3, 3)
        task.model.body("target").quat = task.data.body("Object").xquat
    elif hand == "relocate":
        qpos[-6:-3] = task.model.site("target").pos - task.model.body("Object").pos + rng.normal(0, 0.05, 3)
    else:
        qpos[:2] = task.goal + rng.normal(0, 0.4, 2)
    place(task, qpos, task.data.qvel * (20 if hand == "maze2d" else 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", HANDS + ANTS + POINTS)
def test_steps_are_those_of_d4rls_own_code(d4rl, name):
    theirs, task, rng = d4rl.make(name), simulator(name).unwrapped, np.random.default_rng(0)
    successes, endings = set(), set()
    for step in range(150):
        if step % 3 == 0:
            task.reset(seed=step)
        else:
            stir(task, name, rng)
        mirror_of(theirs, task)
        action = rng.uniform(-1.2, 1.2, task.action_space.shape)
        (observation, reward, terminated, _, info), expected = task.step(action), theirs.step(action)
        np.testing.assert_allclose(observation, expected[0], atol=1e-4)
        assert (reward, terminated) == (pytest.approx(expected[1], abs=1e-6), expected[2])
        assert info["success"] == expected[3].get("goal_achieved", info["success"])
        successes.add(info["success"])
        endings.add(terminated)
    assert len(successes) == 2
    assert len(endings) == (2 if name.startswith(("pen", "antmaze")) else 1)

    def walls(model):
        boxes = model.geom_type == mujoco.mjtGeom.mjGEOM_BOX
        return sorted(np.hstack([model.geom_pos, model.geom_size])[boxes].round(6).tolist())

    assert walls(task.model) == walls(theirs.physics_state[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HANDS, ANTS[1], POINTS[3]])
def test_episodes_start_as_in_d4rls_own_code(d4rl, name):
    theirs, task = d4rl.make(name), simulator(name).unwrapped
    np.random.seed(0)
    ours = np.array([[*task.reset(seed=seed)[0], *(task.goal if "ant" in name else ())] for seed in range(500)], float)
    expected = np.array([[*theirs.reset(), *getattr(theirs, "target_goal", ())] for _ in range(500)])
    assert (np.abs(ours.mean(0) - expected.mean(0)) <= 0.25 * expected.std(0) + 1e-6).all()
    np.testing.assert_allclose(ours.std(0), expected.std(0), rtol=0.2, atol=1e-6)


@pytest.mark.slow
def test_maze2d_gives_d4rls_reference_scores(d4rl):
    """They are the returns of random actions and of D4RL's planner, in the original simulator."""
    name, rng = "maze2d-umaze-v1", np.random.default_rng(0)
    np.random.seed(0)
    planner = d4rl.module("pointmaze.waypoint_controller").WaypointController(d4rl.make(name).str_maze_spec)
    goal = simulator(name).unwrapped.goal
    for act, expected in (
        (lambda _: rng.uniform(-1, 1, 2), 0),
        (lambda seen: planner.get_action(seen[:2], seen[2:], goal)[0], 100),
    ):
        mean, error = score(name, act, episodes=100)
        assert mean == pytest.approx(expected, abs=3 * error * 2**0.5)  # The references are means of 100 too.


def test_every_id_has_the_datas_spaces_and_time_limit():
    specs = [spec for spec in rlhub.list_datasets("d4rl:*") if spec.environment.library == "d4rl"]
    assert len(specs) == 24 + 20 + 32
    for spec in {spec.id.rpartition("-")[0].replace("-cloned", "-expert"): spec for spec in specs}.values():
        env = simulator(spec.id)
        assert env.reset(seed=0)[0].shape == tuple(spec.observation_space["shape"])
        assert env.action_space.shape == tuple(spec.action_space["shape"])
        assert env._max_episode_steps == spec.environment.max_episode_steps
    assert not can_be_scored(asdict(spec_of("kitchen-mixed-v0").environment))


def test_stores_and_runs_of_earlier_releases_are_scored(mirror, unpinned, tmp_path):
    def as_released(path, *keys):
        entry = content = json.loads(path.read_text())
        for key in keys:
            entry = entry[key]
        entry.update(library=OLD_D4RL, stand_in_for=None)
        path.write_text(json.dumps(content))

    with h5py.File(tmp_path / "file", "w") as file:
        rows, flags = np.random.default_rng(0).uniform(-1, 1, (9, 4)), np.arange(9) == 3
        file.update(observations=rows, actions=rows[:, :2], rewards=np.ones(9), terminals=flags & False, timeouts=flags)
    mirror.add(spec_of("maze2d-umaze-v1").urls[0], (tmp_path / "file").read_bytes())
    as_released(rlhub.load_dataset("maze2d-umaze-v1").path / "rlhub.json", "environment")
    run = rlhub.train("maze2d-umaze-v1", "bc", out=tmp_path / "run", **TINY | {"steps": 1, "eval_episodes": 2})
    assert run.summary["evaluations"]["test"]["lengths"] == [300, 300]
    as_released(run.path / "run.json", "task", "environment")
    result = rlhub.evaluate(run.path, episodes=2)
    assert result.normalized == pytest.approx(100 * (result.mean - 23.85) / (161.86 - 23.85))
    assert result.stand_in_for == "maze2d-umaze-v1 on mujoco_py"


def test_a_local_file_is_scored_by_its_id(samples):
    local = samples / "d4rl-hdf5/pen-human-v1/pen-human-v1.hdf5"
    run = rlhub.train(local, "bc", env="pen-human-v1", **TINY | {"steps": 1, "eval_episodes": 1})
    result = run.summary["evaluations"]["test"]
    assert result["normalized"] == pytest.approx(100 * (result["mean"] - 96.262799) / (3076.833102 - 96.262799))


@pytest.mark.slow
def test_frames_show_the_scene(tmp_path):
    script = f"""
import numpy, rlhub.dataset.environments as environments
env = environments.make_env({asdict(spec_of("maze2d-umaze-v1").environment)}, "test", render_mode="rgb_array")
env.reset(seed=0)
numpy.save("frame", env.render())
env.close()
"""
    # MuJoCo has chosen its OpenGL in this process.
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "frame.npy").std() > 10


def test_what_is_missing_or_unknown_is_named(monkeypatch):
    with pytest.raises(UsageError, match="gravity"):
        simulator("door-human-v1", gravity=0)
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(MissingExtraError, match=r"gymnasium_robotics.*rlhub\[d4rl\]"):
        simulator("door-human-v1")
    monkeypatch.setattr(mujoco, "__version__", "3.3.7")
    with pytest.raises(SimulatorError, match=r"needs mujoco 3\.8 or later, not 3\.3\.7"):
        simulator("maze2d-open-v0")


@pytest.mark.usefixtures("mujoco")
@pytest.mark.filterwarnings("ignore:.*settotalmass")
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("hopper-medium-v2", "samples/d4rl-hdf5/hopper-medium-v2/hopper_medium-v2.hdf5"),
        ("halfcheetah-medium-v2", "learning/d4rl/halfcheetah_medium-v2.hdf5"),
        ("walker2d-medium-v2", "learning/d4rl/walker2d_medium-v2.hdf5"),
        ("ant-medium-v2", "learning/d4rl/ant_medium-v2.hdf5"),
    ],
)
def test_locomotion_replays_real_rows_where_plain_gymnasium_does_not(request, name, path):
    folder, _, rest = path.partition("/")
    with h5py.File(request.getfixturevalue(folder) / rest) as file:
        columns = ("infos/qpos", "infos/qvel", "actions", "next_observations", "rewards")
        rows = list(zip(*(file[column][:200] for column in columns), strict=True))

    def median_error(environment):
        env, errors = make_env(environment, "test").unwrapped, []
        for qpos, qvel, action, following, reward in rows:
            env.set_state(qpos, qvel)
            observation, earned, *_ = env.step(action)
            errors.append([np.abs(observation - following).max(), abs(earned - reward)])
        return np.median(errors, axis=0).max()

    environment = asdict(spec_of(name).environment)
    assert median_error(environment) < 1e-3 < median_error(environment | {"stand_in_for": None})
