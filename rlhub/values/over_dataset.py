"""Estimates for every step of a dataset. Observations stream through in batches; only scalars are kept."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rlhub.dataset.dataset import Dataset
from rlhub.dataset.steps import Steps, scan
from rlhub.dataset.tensors import checked_device, floats_as_single, tensordict_of
from rlhub.dataset.view import View
from rlhub.episode import OBSERVATION, REWARD
from rlhub.errors import UsageError, check_count, unknown_choice
from rlhub.trees import Array
from rlhub.values import estimators

_METHODS = ("gae", "td0", "td1", "td_lambda", "n_step", "return_to_go")


class Estimate(NamedTuple):
    """One value for each step, on the CPU."""

    values: torch.Tensor
    valid: torch.Tensor
    """False, with the value 0, on a last step that would bootstrap from an unknown observation."""


def _signals(view: View, *names: str) -> list[Array]:
    pieces = [[getattr(steps, name) for name in names] for steps in scan(view, [])]
    return [np.concatenate(piece) for piece in zip(*pieces, strict=True)]


def episode_returns_to_go(view: View, gamma: float, dtype: Any) -> Array:
    """Discounted sums to the end of each episode, whatever flags lie on the way."""
    reward, last = _signals(view, "reward", "last")
    reward = reward.astype(np.promote_types(reward.dtype, dtype), copy=False)
    return estimators.return_to_go(reward=reward, done=last, gamma=gamma).numpy().astype(dtype, copy=False)


def estimate(
    dataset: Dataset,
    value_fn: Callable[[Any], Any] | None,
    method: str = "gae",
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    n: int = 1,
    batch_size: int = 1024,
    device: str | torch.device | None = None,
) -> Estimate:
    """Run an estimator over a whole dataset. Attach the result with `dataset.with_column(name, result.values)`.

    Args:
        value_fn: From a batch of observations on `device` (a tensor, or a TensorDict if they are nested; floats
            as float32) to one value each. It sees each known observation once, without gradients.
        method: `gae`, `td0`, `td1`, `td_lambda`, `n_step`, or `return_to_go`, which needs no `value_fn`.
    """
    view = dataset._view
    if method not in _METHODS:
        raise unknown_choice("method", method, _METHODS)
    if REWARD not in view.columns or not view.size:
        raise UsageError("The dataset has no rewards to estimate from. Select episodes, or add some with relabel().")
    if method == "return_to_go":
        returns = episode_returns_to_go(view, gamma, np.promote_types(view.columns[REWARD].dtype, np.float32))
        return Estimate(torch.from_numpy(returns), torch.ones(view.size, dtype=torch.bool))
    if not callable(value_fn):
        raise UsageError(f"{method} needs a value_fn, from a batch of observations to one value each.")

    values = _values(view, value_fn, check_count("batch_size", batch_size), checked_device(device))
    rows = np.arange(view.size) + np.repeat(np.arange(len(view.lengths)), view.lengths)
    reward, terminated, done, known = _signals(view, "reward", "terminated", "done", "valid")
    valid = known | terminated
    done[:-1] |= ~valid[1:]  # The step before an unknown observation is as far as anything reaches.
    given = {"reward": reward, "next_value": values[rows + 1], "terminated": terminated, "done": done, "gamma": gamma}
    settings: dict[str, dict[str, Any]] = {
        "gae": {"value": values[rows], "lmbda": lmbda},
        "td_lambda": {"lmbda": lmbda},
        "n_step": {"n": n},
    }
    result = getattr(estimators, method)(**given, **settings.get(method, {}))
    return Estimate(result.where(torch.from_numpy(valid), 0), torch.from_numpy(valid))


def _known_observations(view: View, batch_size: int) -> Iterator[Steps]:
    """In stored order, so that a dataset larger than memory is read once, front to back."""
    first_rows = view.starts + np.arange(len(view.lengths))
    total = view.size + len(view.lengths)
    for start in range(0, total, batch_size):
        rows = np.arange(start, min(start + batch_size, total))
        episode = np.searchsorted(first_rows, rows, side="right") - 1
        step = rows - first_rows[episode]
        known = (step < view.lengths[episode]) | view.final_known[episode]
        if known.any():
            yield Steps(view, episode[known], step[known])


@torch.no_grad()
def _values(view: View, value_fn: Callable[[Any], Any], batch_size: int, device: torch.device | None) -> Array:
    """The value of each observation row, and NaN where the observation is unknown."""
    values = np.full(view.size + len(view.lengths), np.nan, np.float32)
    for steps in _known_observations(view, batch_size):
        read = {key: floats_as_single(steps.column(key)) for key in view.keys_under(OBSERVATION)}
        batch = tensordict_of(read, steps.step.shape)
        found = torch.as_tensor(value_fn((batch.to(device) if device else batch)[OBSERVATION]))
        if found.shape not in ((len(batch),), (len(batch), 1)):
            raise UsageError(
                f"value_fn must return one value for each observation: it got {len(batch)}, and returned the "
                f"shape {tuple(found.shape)}."
            )
        if found.dtype == torch.float64:
            values = values.astype(np.float64, copy=False)
        values[steps.index + steps.episode] = found.reshape(-1).cpu().double().numpy()
    return values
