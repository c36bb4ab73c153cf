"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlhub


class Dials(gymnasium.Env):
    """Two dials must be set as the observation says, three times over."""

    observation_space = spaces.Box(0, 9, (2,))

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.MultiDiscrete([2, 3], start=[0, 5])

    def _next(self):
        self.action_space.seed(int(self.np_random.integers(1 << 30)))
        self._wanted = self.action_space.sample()
        return self._wanted.astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._next(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self._steps = float((action == self._wanted).all()), self._steps + 1
        return self._next(), reward, self._steps == 3, False, {}


class Line(gymnasium.Env):
    """A walk towards a goal, which is drawn at each reset unless it is given. Reaching it pays 1, and ends it."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, goal=None, *, key="success"):
        self._fixed, self._key = goal, key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._steps = self.np_random.uniform(-0.1, 0.1, 1).astype(np.float32), 0
        self._goal = np.float32([self._fixed or self.np_random.choice([-0.7, 0.7])])
        return self._place.copy(), {"goal": self._goal}

    def step(self, action):
        self._place, self._steps = np.clip(self._place + 0.15 * action, -1, 1).astype(np.float32), self._steps + 1
        reached = bool(abs(self._place - self._goal) < 0.1)
        return self._place.copy(), float(reached), reached, self._steps == 15, {self._key: reached}


def played(env, path, episodes, act=None):
    """A dataset of random episodes, or of those of `act`."""
    env.action_space.seed(0)
    rng = np.random.default_rng(0)
    with rlhub.record(env, path) as recorder:
        for seed in range(episodes):
            (observation, _), ended = recorder.reset(seed=seed), False
            while not ended:
                env.action_space.seed(int(rng.integers(1 << 30)))
                action = act(observation, rng) if act else env.action_space.sample()
                observation, _, terminated, truncated, _ = recorder.step(action)
                ended = terminated or truncated
    return rlhub.load_dataset(path)
