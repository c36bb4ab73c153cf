"""The path for any device and any transform: parallel scans in log T rounds and O(N) memory.

Step t is the map x -> head[t] + (decay * x if goes_on[t] else 0). Each round composes it with the map that
starts where it ends, which doubles the steps that it covers. Masks select and never multiply, so a NaN stays
on its own side of a boundary.
"""

import torch
from torch import Tensor


def _later(values: Tensor, steps: int) -> Tensor:
    """`values[..., t + steps]`, and zero beyond the end."""
    kept = values[..., steps:]
    return torch.cat([kept, torch.zeros_like(values[..., : values.shape[-1] - kept.shape[-1]])], -1)


def going_on(stops: Tensor, decay: float) -> Tensor:
    return ~stops & _later(torch.ones_like(stops), 1) & (decay > 0)


def _scan(head: Tensor, goes_on: Tensor, decay: float) -> Tensor:
    covered = 1
    while covered < head.shape[-1]:
        head = head + torch.where(goes_on, decay**covered * _later(head, covered), 0)
        goes_on = goes_on & _later(goes_on, covered)
        covered *= 2
    return head.clone()


def bootstrap(next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    return gamma * torch.where(terminated | (gamma == 0), 0, next_value)


def lambda_bootstrap(next_value: Tensor, terminated: Tensor, goes_on: Tensor, gamma: float, lmbda: float) -> Tensor:
    """The next value's share in TD(lambda): all of it where the recursion stops, and else 1 - lambda."""
    whole = bootstrap(next_value, terminated, gamma)
    part = (1 - lmbda) * whole if lmbda < 1 else torch.zeros_like(whole)
    return torch.where(goes_on, part, whole)


def td_lambda(
    reward: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lmbda: float
) -> Tensor:
    goes_on = going_on(terminated | done, gamma * lmbda)
    return _scan(reward + lambda_bootstrap(next_value, terminated, goes_on, gamma, lmbda), goes_on, gamma * lmbda)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lmbda: float
) -> Tensor:
    error = reward + bootstrap(next_value, terminated, gamma) - value
    return _scan(error, going_on(terminated | done, gamma * lmbda), gamma * lmbda)


def return_to_go(reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    return _scan(reward, going_on(done, gamma), gamma)


def sum_so_far(reward: Tensor, done: Tensor, gamma: float) -> Tensor:
    """The transpose of `return_to_go`: discounted sums over each episode's earlier steps."""
    return return_to_go(reward.flip(-1), _later(done.flip(-1), 1), gamma).flip(-1)


def n_step(reward: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, n: int) -> Tensor:
    goes_on = going_on(terminated | done, gamma)
    result = reward + bootstrap(next_value, terminated, gamma)
    head, covered = torch.where(goes_on, reward, result), 1
    # The one-step return, with n - 1 further steps put in front of it by their binary digits.
    further = min(n, reward.shape[-1]) - 1
    while further > 0:
        if further & 1:
            result = head + torch.where(goes_on, gamma**covered * _later(result, covered), 0)
        head = head + torch.where(goes_on, gamma**covered * _later(head, covered), 0)
        goes_on = goes_on & _later(goes_on, covered)
        covered, further = 2 * covered, further >> 1
    return result
