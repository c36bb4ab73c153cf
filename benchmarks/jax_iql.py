"""IQL as fast JAX code is written: the data on the device, many updates in one `lax.scan`, and seeds under `vmap`.

The networks, losses and rates are rlhub's defaults. On a GPU, JAX's matrix products use TF32.
"""

import functools
import itertools
import math
import os
from typing import Any, NamedTuple

# JAX would take three quarters of the card, which it shares with torch.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlhub
from benchmarks.harness import Work
from benchmarks.peer_networks import BATCH, HIDDEN

RATE, RUN_LENGTH, GAMMA, TARGET_RATE = 3e-4, 1_000_000, 0.99, 0.005
EXPECTILE, BETA, MAX_WEIGHT = 0.7, 3.0, 100.0

Layers = list[tuple[Array, Array]]
Weights = dict[str, Any]


class Transitions(NamedTuple):
    observation: Array
    action: Array
    reward: Array
    discount: Array
    next_observation: Array


class State(NamedTuple):
    """All that one seed carries from an update to the next."""

    weights: Weights
    target_critics: Layers
    first_moments: Weights
    second_moments: Weights
    step: Array
    key: Array


def _layers(rng: np.random.Generator, inputs: int, outputs: int, members: tuple[int, ...] = ()) -> Layers:
    return [
        (rng.normal(0, rows**-0.5, (*members, rows, columns)), np.zeros((*members, 1, columns)))
        for rows, columns in itertools.pairwise((inputs, *HIDDEN, outputs))
    ]


def _first_state(seed: int, seen: int, size: int) -> State:
    """It is made on the host, where nothing has to be compiled."""
    rng = np.random.default_rng(seed)
    weights = {
        "actor": (_layers(rng, seen, size), np.zeros(size)),
        "critics": _layers(rng, seen + size, 1, members=(2,)),
        "value": _layers(rng, seen, 1),
    }
    first_moments, second_moments = (jax.tree.map(np.zeros_like, weights) for _ in range(2))
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return State(weights, jax.tree.map(np.copy, weights["critics"]), first_moments, second_moments, np.int32(0), key)


def _mlp(layers: Layers, hidden: Array) -> Array:
    """Twin critics have their weights stacked, so each of their layers is one batched product."""
    *inner, (last_weight, last_bias) = layers
    for weight, bias in inner:
        hidden = jax.nn.relu(hidden @ weight + bias)
    return hidden @ last_weight + last_bias


def _losses(weights: Weights, target_critics: Layers, batch: Transitions) -> tuple[Array, dict[str, Array]]:
    pairs = jnp.concatenate([batch.observation, batch.action], axis=-1)
    advantage = (_mlp(target_critics, pairs).min(0) - _mlp(weights["value"], batch.observation))[:, 0]
    next_value = jax.lax.stop_gradient(_mlp(weights["value"], batch.next_observation))[:, 0]
    error = _mlp(weights["critics"], pairs)[..., 0] - (batch.reward + batch.discount * next_value)

    actor, log_std = weights["actor"]
    log_std = log_std.clip(-5, 2)
    standardised = (batch.action - jnp.tanh(_mlp(actor, batch.observation))) * jnp.exp(-log_std)
    surprise = (standardised**2 / 2 + log_std + math.log(math.tau) / 2).sum(-1)
    emphasis = jnp.exp(jnp.minimum(BETA * jax.lax.stop_gradient(advantage), math.log(MAX_WEIGHT)))
    losses = {
        "value": (jnp.abs(EXPECTILE - (advantage < 0)) * advantage**2).mean(),
        "critics": (error**2).mean(-1).sum(),
        "actor": (emphasis * surprise).mean(),
    }
    return sum(losses.values()), losses


def _adam(rate: Array | float, step: Array, weight: Array, first: Array, second: Array) -> Array:
    return weight - rate * first / (1 - 0.9**step) / (jnp.sqrt(second / (1 - 0.999**step)) + 1e-8)


def _update(data: Transitions, state: State, rows: Array) -> tuple[State, dict[str, Array]]:
    batch = Transitions(*(column.at[rows].get(mode="promise_in_bounds") for column in data))
    slopes, losses = jax.grad(_losses, has_aux=True)(state.weights, state.target_critics, batch)
    first = jax.tree.map(lambda mean, slope: 0.9 * mean + 0.1 * slope, state.first_moments, slopes)
    second = jax.tree.map(lambda mean, slope: 0.999 * mean + 0.001 * slope**2, state.second_moments, slopes)
    step = state.step + 1
    rates = {"actor": RATE * (1 + jnp.cos(state.step * (math.pi / RUN_LENGTH))) / 2, "critics": RATE, "value": RATE}
    weights = {
        name: jax.tree.map(functools.partial(_adam, rate, step), state.weights[name], first[name], second[name])
        for name, rate in rates.items()
    }
    targets = jax.tree.map(lambda old, new: old + TARGET_RATE * (new - old), state.target_critics, weights["critics"])
    return State(weights, targets, first, second, step, state.key), losses


def _train(state: State, data: Transitions, *, count: int) -> tuple[State, dict[str, Array]]:
    def sample_and_update(state: State, key: Array) -> tuple[State, dict[str, Array]]:
        return _update(data, state, jax.random.randint(key, (BATCH,), 0, len(data.reward)))

    keys = jax.random.split(state.key, count + 1)
    state, losses = jax.lax.scan(sample_and_update, state._replace(key=keys[0]), keys[1:])
    return state, jax.tree.map(jnp.mean, losses)


def updates(dataset: rlhub.Dataset, device: str, *, seeds: int = 1, count: int = 1) -> Work:
    """Each call does `count` updates of every seed, waits for them, and returns their mean losses."""
    place = jax.devices(device)[0]  # This raises where JAX lacks the backend, so it never falls back to the CPU.
    arrays = dataset.to_numpy()
    data = Transitions(
        observation=arrays["observations"],
        action=arrays["actions"],
        reward=arrays["rewards"],
        discount=np.where(arrays["terminals"], 0, GAMMA),
        next_observation=arrays["next_observations"],
    )
    states = [_first_state(seed, data.observation.shape[1], data.action.shape[1]) for seed in range(seeds)]
    train, state = functools.partial(_train, count=count), states[0]
    if seeds > 1:
        train, state = jax.vmap(train, in_axes=(0, None)), jax.tree.map(lambda *each: np.stack(each), *states)
    train = jax.jit(train, donate_argnums=0)
    state, data = jax.device_put((state, data), place)  # Doubles become float32 here.

    def work() -> dict[str, Array]:
        nonlocal state
        state, losses = train(state, data)
        return jax.block_until_ready(losses)

    return work
