"""Two small datasets that are recorded on first use, and so need no network."""

from collections.abc import Iterator
from typing import Any

from rlhub.core import spaces
from rlhub.plugin import DatasetSpec, Environment, Family

_EPISODES = 150


def _spec(controller: str, skill: str, environment: str, **known: Any) -> DatasetSpec:
    return DatasetSpec(
        id=f"{controller}-mixed",
        family="builtin",
        format="scripted",
        options={"controller": controller, "episodes": _EPISODES, "seed": 0},
        description=(
            f"Recorded on first use in {environment}, with fixed seeds, by a scripted {skill} controller that "
            "takes a random action on 10, 40, 70, 90 or 100% of its steps, by episode."
        ),
        licence="none needed (generated on your machine)",
        environment=Environment(id=environment),
        episodes=_EPISODES,
        **known,
    )


def _specs() -> Iterator[DatasetSpec]:
    yield _spec(
        "pendulum",
        "swing-up",
        "Pendulum-v1",
        observation_space=spaces.box((3,), low=(-1, -1, -8), high=(1, 1, 8)),
        action_space=spaces.box((1,), low=-2, high=2),
        steps=200 * _EPISODES,
    )
    yield _spec(
        "cartpole", "balancing", "CartPole-v1", observation_space=spaces.box((4,)), action_space=spaces.discrete(2)
    )


FAMILY = Family(name="builtin", specs=_specs)
