"""Fitted Q evaluation where observations are few. Its fixed point is then one linear solve."""

import numpy as np
import torch

from rlhub.core.trees import Array
from rlhub.dataset.gather import Steps
from rlhub.off_policy.fitting import States
from rlhub.off_policy.q_fit import Backups, QFit
from rlhub.off_policy.targets import Target

# Without a discount the system must stay solvable where the policy never terminates.
_HIGHEST_GAMMA = 1 - 1e-12
# An action that was seen to lead back to its state a few times is no endless loop. So it leaks, by too little to
# change any other value, into what the state's other actions do.
_FEW, _LEAK = 5, 1e-7


class _Table:
    """The empirical model of some of the log's episodes.

    An action that they never took in a state counts as the mean of those that they did, and a state that they never
    left as the mean of all steps. The last state stands for those that no step of the whole log starts from.
    """

    def __init__(self, target: Target, states: States, backups: Backups, device: torch.device) -> None:
        self._size, self._backups, self._device = states.count + 1, backups, device
        chances, now = torch.zeros(self._size, target.leaves[0].size, dtype=torch.float64), torch.from_numpy(states.now)
        for steps in target.runs():
            chances.index_add_(0, now[steps.index], torch.from_numpy(target.chances(steps)[:, 0]).double())
        chances[-1] = 1
        self._policy = (chances / chances.sum(1, keepdim=True)).numpy()
        on_target = Steps(target.view, backups.steps.episode, backups.steps.step)
        self.pairs = states.now * chances.shape[1] + target.logged_actions(on_target)[:, 0]
        self._states, self._usable = states, backups.usable
        self._discounts = np.where(backups.steps.terminated, 0, min(backups.gamma, _HIGHEST_GAMMA))

    def solve(self, episodes: Array) -> tuple[Array, Array, Array]:
        """Q for each pair of a state and an action, V, and the discounted number of guesses from each state on."""
        size, policy = self._size, self._policy
        rows = np.flatnonzero(episodes.take(self._backups.steps.episode) & self._usable)
        if not len(rows):
            return np.zeros(policy.size), np.zeros(size), np.ones(size)
        pairs, now, following, rewards, discounts = (
            own.take(rows)
            for own in (self.pairs, self._states.now, self._states.following, self._backups.rewards, self._discounts)
        )
        counts = np.bincount(pairs, minlength=policy.size).reshape(policy.shape)
        visits, trust = counts.sum(1), np.where(counts < _FEW, (counts > 0) * (1 - _LEAK), 1)
        guessed = (policy * (1 - trust)).sum(1)
        shares = (policy * trust / counts.clip(1) + (guessed / visits.clip(1))[:, None]).take(pairs)
        moves = np.bincount(now * size + following, -shares * discounts, size * size).reshape(size, size)
        earned = np.bincount(now, shares * rewards, size)
        moves[visits == 0] = -np.bincount(following, discounts, size) / len(rows)
        earned[visits == 0] = rewards.mean()
        moves.flat[:: size + 1] += 1
        system, sides = (torch.from_numpy(own).to(self._device) for own in (moves, np.stack([earned, guessed], 1)))
        values, guesses = torch.linalg.solve(system, sides).numpy(force=True).T

        sums = np.bincount(pairs, rewards + discounts * values.take(following), policy.size).reshape(policy.shape)
        usual = np.where(visits > 0, sums.sum(1) / visits.clip(1), values)[:, None]
        q = (trust * sums / counts.clip(1) + (1 - trust) * usual).clip(*self._backups.bounds)
        return q.ravel(), (policy * q).sum(1), guesses


def fit_table(target: Target, states: States, backups: Backups, halves: Array, device: torch.device) -> QFit:
    table, episode = _Table(target, states, backups, device), backups.steps.episode
    firsts = states.now.take(backups.view.starts)
    _, values, guesses = table.solve(np.ones(len(firsts), bool))
    q, v, refitted = np.zeros(len(episode)), np.zeros(len(episode)), []
    for half in halves:
        own_q, own_v, _ = table.solve(half)
        refitted.append(own_v[firsts[half]].mean())
        share = (~half / (len(halves) // 2)).take(episode)
        q += share * own_q.take(table.pairs)
        v += share * own_v.take(states.now)
    is_endless = (
        backups.gamma == 1
        and backups.horizon > 1
        and any(bound and np.isclose(values[firsts], bound).any() for bound in backups.bounds)
    )
    return QFit(
        value=float(values[firsts].mean()),
        refitted=np.array(refitted),
        q=q,
        v=v,
        trouble="by the data, the policy may never terminate. Give a gamma below 1" if is_endless else None,
        guesses=float(guesses[firsts].mean()),
    )
