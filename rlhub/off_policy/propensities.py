"""How likely the logging policy was to take each logged action: as it was logged, or estimated on other episodes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.episode import ACTION, INFO
from rlhub.core.trees import Array, dotted
from rlhub.core.wording import counted, listed
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.gather import Steps
from rlhub.errors import UsageError, did_you_mean, wrong_type
from rlhub.off_policy.fitting import Models, Networks, States
from rlhub.training.algorithm import Algorithm, Metrics
from rlhub.training.batch import Batch
from rlhub.training.config import Config, names_of
from rlhub.training.io_spec import actions_of
from rlhub.training.learner import seeded
from rlhub.training.networks.actors import by_dimension
from rlhub.training.networks.mlp import Ensemble, FanIn
from rlhub.training.networks.scalers import Observation

_ROUNDING = 1e-3
_COMPONENTS = 8
_LEAST_UPDATES, _PATIENCE, _LEAST_GAIN = 300, 3, 1e-3


@dataclass(frozen=True)
class Propensities:
    logs: Array
    """For each step, the logarithm of its action's probability or density."""
    is_lone: Array | None = None
    """Where they were counted: the steps whose state is in other episodes too, but never with this action."""


def _column(name: str, steps: Steps) -> Array:
    view = steps.view
    known = {dotted(key): key for key in (*view.keys_under(INFO), *view.added_keys)}
    # A column that is constant within each episode may be stored once for each.
    of_episodes = {dotted(key): column for key, column in view.episode_columns.items() if key[:1] == INFO}
    for candidate in (name, f"{INFO[0]}.{name}"):
        if candidate in known:
            return steps.column(known[candidate])
        if candidate in of_episodes:
            return of_episodes[candidate].per_episode(steps.episode)
    names = [*known, *of_episodes]
    raise UsageError(
        f"propensity names {name!r}, which is no field of the dataset.{did_you_mean(name, names)} "
        f"It has {listed(names, 60) or 'none besides its observations, actions and rewards'}. "
        "Leave propensity out to have it estimated."
    )


def logged(given: Any, dataset: Dataset, steps: Steps) -> Array:
    """The logarithms of the propensities in a field or an array, or of one for all of the `steps`."""
    expected = "a field's name, a number, an array with a row for each step, or the logging policy"
    try:
        values = _column(given, steps) if isinstance(given, str) else np.asarray(given)
    except UsageError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise wrong_type("propensity", expected, given) from error
    subject, leaf, rows = given if isinstance(given, str) else "propensity", actions_of(dataset)[0], len(dataset)
    if values.dtype.kind not in "iuf":
        raise wrong_type(subject, "numbers" if isinstance(given, str) else expected, values.ravel()[:3].tolist())
    is_discrete = leaf.kind == "category"
    if is_discrete and isinstance(leaf.count, int) and leaf.count > 1 and values.shape == (rows, leaf.count):
        if not (abs(values.sum(1) - 1) <= _ROUNDING * leaf.count).all():
            raise UsageError(
                f"{subject} has a number for each action, and they do not add up to 1. Pass probabilities."
            )
        values = values[np.arange(rows), steps.column(ACTION).reshape(rows).astype(np.int64) - np.array(leaf.start)]
    if values.shape not in ((), (rows,), (rows, 1)):
        raise UsageError(
            f"{subject} has the shape {values.shape}, and needs one number for each of the {counted(rows, 'step')}: "
            "the probability, or the density, of the whole action that was taken."
        )
    values = np.broadcast_to(values.reshape(-1), rows)
    highest = 1 + _ROUNDING if is_discrete else np.finfo(np.float64).max
    if not (values.min() > 0 and values.max() <= highest):
        wrong = np.flatnonzero(~((values > 0) & (values <= highest)))
        remedy = "Leave out those episodes, or leave out propensity to have it estimated."
        if (values < 0).any():
            remedy = "If these are logarithms, pass an array of their exp()."
        raise UsageError(
            f"{subject} must be {'a probability above 0 and at most 1' if is_discrete else 'a density above 0'}, since "
            f"the action was taken. It is not in {counted(len(wrong), 'step')}, such as {values[wrong[0]]:g} in step "
            f"{wrong[0]}. {remedy}"
        )
    return np.asarray(np.log(values, dtype=np.float64))


def _in_other_episodes(codes: Array, episodes: Array) -> Array:
    """How often each step's code occurs outside its own episode."""
    _, places, own = np.unique(episodes * (codes.max() + 1) + codes, return_inverse=True, return_counts=True)
    return np.asarray(np.bincount(codes).take(codes) - own.take(places))


def _counted(states: States, steps: Steps) -> Propensities:
    """Each episode is a fold of its own.

    With k of n visits in the other episodes, the mean of (n + 1) / (k + 1) is 1 / p, but for the chance of never
    seeing the action. Other ways to smooth a count make every weight too large, and so favour long episodes.
    """
    actions = steps.column(ACTION).reshape(-1).astype(np.int64)
    pairs = (actions - actions.min()) * states.count + states.now
    taken, visits = (_in_other_episodes(codes, steps.episode) + 1 for codes in (pairs, states.now))
    return Propensities(np.log(taken / visits), (taken == 1) & (visits > 1))


class _Heads(Ensemble):
    def forward(self, observation: Observation) -> Tensor:
        """Each member's outputs, of shape (members, rows, outputs)."""
        return self._after_first(self._layer(0, self.encode(observation), frozen=False))


class Cloning(Algorithm):
    """The logging policy: a softmax, or a mixture of Gaussians. Each member is blind to half of the episodes.

    The dimensions of a multi-discrete action are modelled one after another, each given those before it.
    """

    batch_keys = ("episode",)
    halves: Tensor
    usual: Tensor
    varies: Tensor
    dimension: Tensor
    choice: Tensor

    def __init__(self, networks: Networks, halves: Array, actions: Tensor) -> None:
        spec = networks.spec
        super().__init__(spec, Config(**{name: getattr(networks.config, name) for name in names_of(Config)}))
        self.register_buffer("halves", torch.from_numpy(halves))
        # The networks start from the actions' frequencies, and learn how an observation changes them.
        if spec.is_discrete:
            columns = zip(actions.reshape(len(actions), -1).T, spec.actions[0].counts, strict=True)
            usual = torch.cat([(column.bincount(minlength=count) + 0.5).log() for column, count in columns])
        else:
            centers = actions[torch.randint(len(actions), (_COMPONENTS,))]
            log_scales = (actions.std(0) + 1e-3).log().expand_as(centers)
            usual = torch.cat([torch.zeros(_COMPONENTS, 1), centers, log_scales], 1).flatten()
        self.register_buffer("usual", usual)
        self.network = _Heads(spec, self.config, len(usual), ensemble_size=len(halves), init=FanIn(last_bound=1e-3))
        if spec.is_multi_discrete:
            counts = spec.actions[0].counts
            self.register_buffer("dimension", torch.repeat_interleave(torch.tensor(counts)))
            self.register_buffer("choice", torch.cat([torch.arange(count) for count in counts]))
            self.given_earlier = torch.nn.Parameter(torch.zeros(len(halves), len(usual), len(usual)))
        self.register_buffer("varies", torch.tensor([scale > 0 for leaf in spec.actions for scale in leaf.scale]))

    def log_chances(self, observation: Observation, action: Tensor) -> Tensor:
        """Of shape (members, rows). A density is in the networks' units."""
        outputs: Tensor = self.network(observation) + self.usual
        if not self.spec.is_discrete:
            logits, centers, log_scales = outputs.unflatten(-1, (_COMPONENTS, -1)).tensor_split(
                [1, 1 + action.shape[1]], -1
            )
            log_scales = log_scales.clamp(-7, 1)
            logs = (
                -0.5 * ((action[:, None] - centers) / log_scales.exp()).square() - log_scales - math.log(math.tau) / 2
            )
            return torch.logsumexp(logits[..., 0].log_softmax(-1) + (logs * self.varies).sum(-1), -1)
        if self.spec.is_multi_discrete:
            chosen = (action[:, self.dimension] == self.choice).float()
            outputs = outputs + chosen @ (self.given_earlier * (self.dimension[:, None] < self.dimension))
        logs = by_dimension(outputs, self.spec).log_softmax(-1)
        taken = logs.gather(-1, action.expand(len(logs), *action.shape)[..., None])
        return taken.flatten(2).sum(-1)

    def losses(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = -(self.log_chances(batch.observation, batch.action) * self.halves[:, batch["episode"]]).mean()
        return loss, {"actor_loss": loss}


def _held_out(fitted: Cloning, networks: Networks, steps: Steps) -> Array:
    """The mean probability by the members that never saw the step's episode, as a logarithm."""
    logs = fitted.log_chances(networks.observation(steps), networks.action(steps))
    unseen = logs.masked_fill(fitted.halves[:, networks.tensor(steps.episode)], -math.inf)
    return (unseen.logsumexp(0) - math.log(len(logs) // 2)).numpy(force=True).astype(np.float64)


def _cloned(models: Models, halves: Array) -> Array:
    networks, view = models.networks(models.dataset, len(halves)), view_behind(models.dataset)
    watched = networks.sample(view, np.arange(view.size))
    with seeded(models.config.seed):
        algorithm = Cloning(networks, halves, torch.cat([networks.action(steps) for steps in watched]).cpu())
    scores: list[float] = []
    for updates, fitted in networks.train(algorithm, models.dataset, "Estimating propensities"):
        scores.append(np.concatenate([_held_out(fitted, networks, steps) for steps in watched]).mean())
        if scores[-1] == max(scores):
            best = fitted
        if updates >= _LEAST_UPDATES and max(scores) < max(scores[:-_PATIENCE]) + _LEAST_GAIN:
            break
    log_volume = sum(math.log(scale) for leaf in networks.spec.actions for scale in leaf.scale if scale > 0)
    return np.concatenate([_held_out(best, networks, steps) - log_volume for steps in networks.runs(view)])


def estimated(models: Models, steps: Steps, halves: Array) -> Propensities:
    """The propensities at all `steps`, each by a model that never saw its episode."""
    return Propensities(_cloned(models, halves)) if models.states is None else _counted(models.states, steps)
