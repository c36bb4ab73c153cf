"""The built-in datasets: seeded scripted controllers of mixed quality, recorded in Gymnasium."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhub.errors import UsageError
from rlhub.plugin import Conversion, Episode, Episodes, Format, Source

_RANDOM_SHARES = (0.1, 0.4, 0.7, 0.9, 1.0)


def _swing_up(observation: NDArray[Any]) -> NDArray[Any]:
    """Pump energy until the pendulum can just reach the top, then balance it there."""
    cosine, sine, speed = observation.astype(np.float64)
    if cosine > 0.85:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    else:
        missing_energy = 15 * (1 - cosine) - speed**2 / 2
        torque = missing_energy * (1 if speed >= 0 else -1)
    return np.array([np.clip(torque, -2, 2)], np.float32)


def _balance(observation: NDArray[Any]) -> int:
    """Push the cart under the pole, leaning towards the middle of the track."""
    return int(observation @ np.array([0.05, 0.2, 3.0, 0.6]) > 0)


_CONTROLLERS: dict[str, tuple[str, Callable[[NDArray[Any]], Any], Callable[["np.random.Generator"], Any]]] = {
    "pendulum": ("Pendulum-v1", _swing_up, lambda rng: rng.uniform(-2, 2, 1).astype(np.float32)),
    "cartpole": ("CartPole-v1", _balance, lambda rng: int(rng.integers(2))),
}


def _read(_source: Source, conversion: Conversion) -> Episodes:
    import gymnasium

    options = conversion.options
    if "controller" not in options:
        raise UsageError("The format scripted reads no files. Load pendulum-mixed or cartpole-mixed by id.")
    name, controller, random_action = _CONTROLLERS[options["controller"]]
    with gymnasium.make(name) as env:
        for number in range(options["episodes"]):
            seed, share = options["seed"] + number, _RANDOM_SHARES[number % len(_RANDOM_SHARES)]
            rng = np.random.default_rng([seed, 1])
            observations, steps, ended = [env.reset(seed=seed)[0]], [], False
            while not ended:
                action = random_action(rng) if rng.random() < share else controller(observations[-1])
                observation, reward, terminated, truncated, _ = env.step(action)
                observations.append(observation)
                steps.append((action, reward, terminated, truncated))
                ended = terminated or truncated
            actions, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
            yield Episode(
                observations=np.array(observations),
                actions=actions,
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
                facts={"seed": seed, "random_share": share},
            )


FORMAT = Format(name="scripted", version=1, detect=lambda _source: False, read=_read)
