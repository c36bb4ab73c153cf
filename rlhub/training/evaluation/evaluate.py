"""`evaluate`: raw returns, and normalised scores where the dataset has references."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rlhub.core.progress import progress_bar
from rlhub.core.trees import Array
from rlhub.core.wording import counted
from rlhub.dataset.environments import SPLITS, showing
from rlhub.dataset.old_entries import corrected
from rlhub.dataset.scoring import normalized_score, scores_by_best_reward, scores_by_success
from rlhub.errors import UsageError, check_count, unknown_choice
from rlhub.training.config import SIMULATOR_TIMEOUT, Schedule, build
from rlhub.training.evaluation.rollout import FunctionPlayer, Player, PolicyPlayer, roll_out
from rlhub.training.evaluation.simulators import Simulators
from rlhub.training.evaluation.vector_envs import EnvLike, check_fit, dataset_named, environment_of, splits_of
from rlhub.training.idle_settings import say_idle
from rlhub.training.policy import Policy, agent_of
from rlhub.training.saved_policy import load_policy


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of a policy's roll-outs. `float()` of it is the mean return.

    Example:
        >>> import rlhub
        >>> result = rlhub.evaluate(lambda seen: 0 * seen[:, :1], "Pendulum-v1", episodes=3)
        >>> result.lengths.tolist(), result.mean < 0, result.normalized
        ([200, 200, 200], True, None)
    """

    returns: Array
    """Each episode's raw, undiscounted return."""
    lengths: Array
    """Each episode's number of steps."""
    environment: str
    split: str
    normalized: float | None
    """The mean on the scale where the reference scores are 0 and 100, or None without references.

    Where the benchmark scores by success, as OGBench does, it is the success rate in percent. In PushT it is
    `best_reward` in percent.
    """
    stand_in_for: str | None
    """The data's original simulator, if this one is only a newer relative of it."""
    success_rate: float | None = None
    """The share of episodes in which `info["success"]` or `info["is_success"]` was ever true, if there is either."""
    task_success_rates: dict[str, float] | None = None
    """Each task's own, where the benchmark has several. `success_rate` is then their mean."""
    best_reward: float | None = None
    """The mean of each episode's best reward, where that is the benchmark's score. It is PushT's coverage."""

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns, over episodes."""
        return float(self.returns.std())

    def __float__(self) -> float:
        return self.mean

    def __str__(self) -> str:
        score = "not available" if self.normalized is None else f"{self.normalized:.1f}"
        stand_in = f" (a stand-in for {self.stand_in_for})" if self.stand_in_for else ""
        success = "" if self.success_rate is None else f"; success rate {self.success_rate:.0%}"
        if self.task_success_rates:
            success += f" ({', '.join(f'{task} {rate:.0%}' for task, rate in self.task_success_rates.items())})"
        best = "" if self.best_reward is None else f"; best reward {self.best_reward:.3f}"
        return (
            f"return {self.mean:.1f} +- {self.std:.1f} over {counted(len(self.returns), 'episode')} of "
            f"{self.environment}{stand_in}{best}; normalised score {score}{success}"
        )

    def as_json(self) -> dict[str, Any]:
        """Give the fields, the mean and the standard deviation as plain numbers and lists."""
        return {
            "mean": self.mean,
            "std": self.std,
            **vars(self),
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
        }


def evaluation_from_json(saved: Mapping[str, Any]) -> Evaluation:
    values: dict[str, Any] = {field.name: saved.get(field.name) for field in fields(Evaluation)}
    values.update(returns=np.array(saved["returns"]), lengths=np.array(saved["lengths"]))
    return Evaluation(**values)


def generalisation_gap(evaluations: Mapping[str, Evaluation]) -> float | None:
    """How much better the training levels went than unseen ones."""
    unseen = evaluations.get("test") or evaluations.get("validation")
    return evaluations["train"].mean - unseen.mean if "train" in evaluations and unseen else None


def scores_of(evaluations: Mapping[str, Evaluation]) -> dict[str, float]:
    """The results by split, as a run logs them."""
    scores: dict[str, float | None] = {f"{split}/return": result.mean for split, result in evaluations.items()}
    for name in ("normalized", "success_rate"):
        scores |= {f"{split}/{name}": getattr(result, name) for split, result in evaluations.items()}
    for split, result in evaluations.items():
        scores |= {f"{split}/success_rate/{task}": rate for task, rate in (result.task_success_rates or {}).items()}
    scores["generalisation_gap"] = generalisation_gap(evaluations)
    return {name: score for name, score in scores.items() if score is not None}


def as_policy(policy: Any) -> Callable[[Any], Any]:
    """A policy from itself, a run or a run's folder."""
    policy = load_policy(policy) if isinstance(policy, str | os.PathLike) else getattr(policy, "policy", policy)
    if not callable(policy):
        raise UsageError(
            f"A policy is a run, its folder, or a function from observations to actions, not {policy!r:.60}."
        )
    return policy  # type: ignore[no-any-return]


def evaluate(
    policy: Any,
    env: EnvLike = None,
    *,
    split: str = "test",
    episodes: int = 100,
    seed: int = 0,
    action_scale: float | None = None,
    simulator_timeout: float | None = SIMULATOR_TIMEOUT,
    isolate_simulator: bool | None = None,
) -> Evaluation:
    """Roll a policy out, many episodes at a time. A simulator that fails in any way raises a `SimulatorError`.

    Args:
        policy: A policy, a run, a run's folder, or any function from a NumPy batch of observations to actions.
        env: A Gymnasium id, a dataset's id, or a function that makes an environment. By default, the data's.
        split: Procgen's `train`, `validation` or `test` levels. Other environments have only `test`.
        episodes: How many to play.
        seed: Episode n is reset with this seed plus n.
        action_scale: The environment takes this many times the policy's action. By default, as in training.
        simulator_timeout: The seconds after which a reset or a step counts as hung, or None for no limit.
        isolate_simulator: Run the simulator in a process of its own. By default, unless `env` holds objects of yours.

    Returns:
        The returns and lengths, each of shape (episodes,), and the normalised score where there is one.

    Example:
        >>> import rlhub
        >>> def push_with_the_pole(observations):
        ...     return (observations[:, 2] + observations[:, 3] > 0).astype(int)
        >>> rlhub.evaluate(push_with_the_pole, "CartPole-v1", episodes=2).mean > 100
        True
    """
    policy, episodes, seed = as_policy(policy), check_count("episodes", episodes), check_count("seed", seed, least=0)
    if not isinstance(split, str) or split not in SPLITS:
        raise unknown_choice("split", split, SPLITS)
    spec = agent_of(policy).spec if isinstance(policy, Policy) else None
    environment = environment_of(env, spec.environment if spec else None)
    if split != "test" and splits_of(environment) == ("test",):
        say_idle("split", "this environment has only one kind of episode")
    scale = getattr(policy, "action_scale", 1.0) if action_scale is None else action_scale
    given = {"action_scale": scale, "simulator_timeout": simulator_timeout, "isolate_simulator": isolate_simulator}
    settings = build(Schedule, given)
    if action_scale not in (None, 1) and spec and spec.is_discrete:
        say_idle("action_scale", "the actions are discrete")
    return evaluate_together([policy], env, split, episodes, seed, settings.action_scale, settings)[0]


def evaluate_together(
    policies: Sequence[Any],
    env: EnvLike,
    split: str,
    episodes: int,
    seed: int,
    action_scale: float,
    settings: Schedule | None = None,
) -> list[Evaluation]:
    """`play_together`, in simulators that last only for this call."""
    with closing(Simulators(env, settings or Schedule())) as host:
        return play_together(policies, host, split, episodes, seed, action_scale)


def play_together(
    policies: Sequence[Any], host: Simulators, split: str, episodes: int, seed: int, action_scale: float
) -> list[Evaluation]:
    """One function, or the policies of several seeds, which play the same episodes with one forward pass a step."""
    spec = agent_of(policies[0]).spec if isinstance(policies[0], Policy) else None
    own, references = (corrected(spec.environment), spec.reference_scores) if spec else (None, None)
    if lender := dataset_named(host.env):
        own, references = lender.as_json()["environment"], lender.reference_scores
    environment = showing(environment_of(host.env, own), spec.observation_space if spec else None)
    name = environment["id"] if environment else "the given environment"
    with ExitStack() as held, progress_bar("Evaluating", episodes, "episode") as bar:
        simulators = [held.enter_context(closing(host.open(environment, split))) for _ in policies]
        if spec:
            check_fit(simulators[0], spec, name)
        player: Player = PolicyPlayer(policies) if spec else FunctionPlayer(policies[0], simulators[0])
        rounds, width = [], simulators[0].width
        for first in range(0, episodes, width):
            count = min(width, episodes - first)
            rounds.append(roll_out(player, simulators, count, seed + first, action_scale))
            bar.update(count)
    original = own and (own["stand_in_for"] or (own["id"] if environment and own["id"] != name else None))
    evaluations, played = [], (np.concatenate(part, 1) for part in zip(*rounds, strict=True))
    for returns, lengths, success, tasks, best_rewards in zip(*played, strict=True):
        rates = _success_by_task(success, tasks)
        # Tasks count alike, even where the episodes do not divide evenly among them.
        rate = float(np.mean(list(rates.values()))) if rates else None
        score = normalized_score(references, float(returns.mean()))
        best = float(best_rewards.mean()) if scores_by_best_reward(environment or own) else None
        share = rate if scores_by_success(environment or own) else best
        evaluations.append(
            Evaluation(
                returns=returns,
                lengths=lengths,
                environment=name,
                split=split,
                normalized=score if share is None else 100 * share,
                stand_in_for=original or None,
                success_rate=rate,
                task_success_rates=rates if len(rates) > 1 else None,
                best_reward=best,
            )
        )
    return evaluations


def _success_by_task(success: Array, tasks: Array) -> dict[str, float]:
    """Empty if the environment never reported on success."""
    names = [] if np.isnan(success).all() else np.unique(tasks).tolist()
    return {task: float((success[tasks == task] == 1).mean()) for task in names}
