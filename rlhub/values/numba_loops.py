"""The CPU path: one backward pass over (rows, time) arrays, carried in float64."""

from rlhub.core.numba_kernels import kernel
from rlhub.core.trees import Array


@kernel
def td_lambda(
    out: Array, reward: Array, next_value: Array, terminated: Array, done: Array, gamma: float, lmbda: float
) -> None:
    last, onward, here = reward.shape[1] - 1, gamma * lmbda, gamma * (1 - lmbda)
    for row in range(reward.shape[0]):
        later = 0.0
        for t in range(last, -1, -1):
            if terminated[row, t] or gamma == 0:
                later = reward[row, t]
            elif done[row, t] or t == last or onward == 0:
                later = reward[row, t] + gamma * next_value[row, t]
            else:
                later = (reward[row, t] + (here * next_value[row, t] if here else 0.0)) + onward * later
            out[row, t] = later


@kernel
def gae(
    out: Array,
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    done: Array,
    gamma: float,
    lmbda: float,
) -> None:
    last, onward = reward.shape[1] - 1, gamma * lmbda
    for row in range(reward.shape[0]):
        later = 0.0
        for t in range(last, -1, -1):
            bootstrap = 0.0 if terminated[row, t] or gamma == 0 else gamma * next_value[row, t]
            error = reward[row, t] + bootstrap - value[row, t]
            stops = terminated[row, t] or done[row, t] or t == last or onward == 0
            later = error if stops else error + onward * later
            out[row, t] = later


@kernel
def return_to_go(out: Array, reward: Array, done: Array, gamma: float) -> None:
    for row in range(reward.shape[0]):
        later = 0.0
        for t in range(reward.shape[1] - 1, -1, -1):
            later = reward[row, t] + (0.0 if done[row, t] or gamma == 0 else gamma * later)
            out[row, t] = later


@kernel
def n_step(out: Array, reward: Array, next_value: Array, terminated: Array, done: Array, gamma: float, n: int) -> None:
    for row in range(reward.shape[0]):
        stop = reward.shape[1] - 1
        for t in range(stop, -1, -1):
            if terminated[row, t] or done[row, t] or gamma == 0:
                stop = t
            end = min(t + n - 1, stop)
            total = 0.0 if terminated[row, end] or gamma == 0 else next_value[row, end]
            for step in range(end, t - 1, -1):
                total = reward[row, step] + gamma * total
            out[row, t] = total
