"""What the models of a log share: their settings, which kind they are, and how a network is trained and read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import INFO_INPUTS, NEXT, OBSERVATION
from rlhub.core.progress import progress_bar
from rlhub.core.timers import Timers
from rlhub.core.trees import Array, Key
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.gather import Steps
from rlhub.dataset.view import View
from rlhub.errors import unknown_choice
from rlhub.off_policy.targets import ACTIVATION_BYTES, Player, observed, runs_of
from rlhub.training.algorithm import Algorithm
from rlhub.training.categories import with_own_codes
from rlhub.training.config import Count, Fraction, Natural, Positive, Schedule, ValueConfig, build, names_of
from rlhub.training.distributed import DistributedContext
from rlhub.training.features import warn_of_left_out
from rlhub.training.feed import Feed
from rlhub.training.idle_settings import idle_in_config, warn_of_idle
from rlhub.training.info_inputs import with_info_inputs
from rlhub.training.io_spec import ObsActionSpec, spec_of
from rlhub.training.learner import Learner
from rlhub.training.memory import check_sizes
from rlhub.training.networks.scalers import Observation, Scalers
from rlhub.training.objective import Objective
from rlhub.training.policy import agent_of
from rlhub.training.preprocess import BatchRecipe, RewardScaling
from rlhub.training.updater import Updater

_MOST_STATES = 2048
_MOST_PAIRS = 1 << 20
_STEPS_FOR_EACH_PAIR = 5
_MOST_UPDATES = 50_000
_FIRST_CHECK, _CHECK_GROWTH = 10, 1.3
_ROWS_WATCHED = 4096

# The estimate is of one-step backups and raw rewards.
_FIXED = ("n_step", "reward_scale", "reward_shift", "return_range", "ema_decay")
_FOR_ANY_MODEL = ("gamma", "seed", "frame_stack", "info_inputs", "impute")


@dataclass(frozen=True, kw_only=True)
class FitConfig(ValueConfig):
    steps: Count | None = None
    """By default, until the fit settles."""
    seed: Natural = 0
    learning_rate: Positive = 1e-3
    target_rate: Fraction = 0.05
    """Higher than in training: the value needs several times 1 / (1 - gamma) backups to settle."""
    ema_decay: Fraction | None = 1.0
    """The average then spans about the last tenth of the updates, however many there are."""


SETTINGS = [name for name in names_of(FitConfig) if name not in _FIXED]


def fit_config(players: Sequence[Player], given: Mapping[str, Any], **defaults: Any) -> FitConfig:
    """The settings of models that see all that any of the policies sees."""
    for name in given.keys() - set(SETTINGS):
        raise unknown_choice("setting", name, SETTINGS)
    configs = [agent_of(player.policy).algorithm.config for player in players if player.policy]
    configs.append(build(FitConfig, given))
    seen = {
        "info_inputs": tuple(dict.fromkeys(name for config in configs for name in config.info_inputs)),
        "frame_stack": max(config.frame_stack for config in configs),
    }
    return build(FitConfig, {"impute": any(config.impute for config in configs), **defaults, **given, **seen})


@dataclass(frozen=True)
class States:
    """The distinct observations, numbered."""

    count: int
    now: Array
    following: Array
    """Each step's next one, which is `count` if no step starts from it."""


def _states(view: View, frames: int) -> States | None:
    """None if there are too many."""
    keys, numbers = view.keys_under(OBSERVATION) + view.keys_under(INFO_INPUTS), dict[bytes, int]()
    view = with_own_codes(view)
    if view.frame_keys or any(view.columns[key].dtype.hasobject for key in keys):
        return None

    def rows(steps: Steps, prefix: Key = ()) -> list[bytes]:
        leaves = observed(steps, keys, frames, prefix).values()
        joined = np.hstack([np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
        return joined.view(f"V{joined.shape[1]}").ravel().tolist()  # type: ignore[no-any-return]

    pieces = []
    for steps in runs_of(view, frames, 256):
        pieces.append(np.array([numbers.setdefault(row, len(numbers)) for row in rows(steps)]))
        if len(numbers) > _MOST_STATES:
            return None
    now, lasts = np.concatenate(pieces), view.starts + view.lengths - 1
    following = np.roll(now, -1)
    following[lasts] = len(numbers)
    if len(cut := lasts[~Steps.at(view, lasts).terminated]):
        following[cut] = [numbers.get(row, len(numbers)) for row in rows(Steps.at(view, cut), NEXT)]
    return States(len(numbers), now, following)


class Models:
    """How one log's models are made. `given` has the user's settings, and `dataset` has their `info_inputs`."""

    def __init__(self, dataset: Dataset, config: FitConfig, given: Mapping[str, Any], device: torch.device) -> None:
        self.config, self.device, self._given = config, device, given
        (self.dataset,) = with_info_inputs({"the dataset": dataset}, config.info_inputs)
        self.view = view_behind(self.dataset)
        self.double_device = torch.device("cpu") if device.type == "mps" else device
        """Where float64 is worked on, which Apple's GPUs do not have."""
        check_sizes(config, 1, device)

    @cached_property
    def states(self) -> States | None:
        """The table's rows, or None where the models are networks. Any setting of a network asks for one."""
        space = self.view.about["action_space"]
        if self._given.keys() - set(_FOR_ANY_MODEL) or not space or space["type"] != "Discrete":
            return None
        states = _states(self.view, self.config.frame_stack)
        if states is None or (pairs := states.count * space["n"]) > _MOST_PAIRS:
            return None
        # A network has nothing to generalise from in a lone category. Elsewhere a table must be well filled.
        seen = self.view.about["observation_space"]
        is_category = seen["type"] in ("Discrete", "Text") and not self.config.info_inputs
        return states if is_category or self.view.size >= _STEPS_FOR_EACH_PAIR * pairs else None

    @property
    def kind(self) -> str:
        return "network" if self.states is None else "table"

    def networks(self, dataset: Dataset, members: int) -> "Networks":
        """For this log, in its own terms or in a policy's."""
        check_sizes(self.config, members, self.device)
        spec = spec_of(dataset, self.config)
        warn_of_left_out(spec.observations, view_behind(dataset), self.config, for_new_data=False)
        warn_of_idle(self.config, idle_in_config(self.config, spec), self._given)
        return Networks(spec, self.config, self.device, members)


class Networks:
    """Trains an ensemble on the log, and reads the log as it needs it."""

    def __init__(self, spec: ObsActionSpec, config: FitConfig, device: torch.device, members: int) -> None:
        self.spec, self.config, self.device, self._members = spec, config, device, members
        self.scalers = Scalers(spec, config.pixel_scale).to(device)

    def runs(self, view: View) -> Iterator[Steps]:
        return runs_of(view, self.spec.frame_stack, self._members * (ACTIVATION_BYTES + 16 * self.spec.action_size))

    def sample(self, view: View, index: Array) -> list[Steps]:
        """Enough of these steps to watch the fit on, in runs."""
        chosen = np.random.default_rng(self.config.seed).choice(index, min(len(index), _ROWS_WATCHED), replace=False)
        rows = len(next(self.runs(view)).step)
        return [Steps.at(view, chosen[first : first + rows]) for first in range(0, len(chosen), rows)]

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def observation(self, steps: Steps) -> Observation:
        leaves = (*self.spec.observations, *self.spec.infos)
        values = observed(steps, [leaf.key for leaf in leaves], self.spec.frame_stack)
        return self.scalers.observation([self.tensor(leaf.encoded(values[leaf.key])) for leaf in leaves])

    def action(self, steps: Steps) -> Tensor:
        return self.scalers.action.from_data([self.tensor(steps.column(leaf.key)) for leaf in self.spec.actions])

    def train(self, algorithm: Algorithm, dataset: Dataset, purpose: str) -> Iterator[tuple[int, Any]]:
        """The number of updates and a copy with the averaged weights, at ever longer intervals, up to the limit."""
        limit, seeds, schedule = self.config.steps or _MOST_UPDATES, [self.config.seed], Schedule()
        checks = [limit]
        while checks[0] > _FIRST_CHECK:
            checks.insert(0, int(checks[0] / _CHECK_GROWTH))
        context = DistributedContext(self.device, alone=True)
        recipe = BatchRecipe(algorithm, purpose, RewardScaling(), None)
        buffer = partial(recipe.buffer, [dataset], self.config.batch_size, rank=0, world_size=1)
        feed = Feed(buffer, seeds, schedule, context)
        learner = Learner([algorithm], Objective(self.scalers, None), limit, self.device)
        updater = Updater(learner, feed, seeds, schedule, context, Timers())
        with closing(updater), progress_bar(purpose, self.config.steps, " updates") as bar:
            for done, check in zip([0, *checks], checks, strict=False):
                for step in range(done, check, feed.capacity):
                    updater.run(step, count := min(feed.capacity, check - step))
                    bar.update(count)
                learner.check_finite(0)
                yield check, learner.snapshot(0)
