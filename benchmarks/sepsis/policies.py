"""ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), and the policies that are evaluated on its clinicians' logs."""

from functools import cache
from importlib.metadata import distribution

import numpy as np

from benchmarks.sepsis.mdp import KnownMDP

_PATIENT_STATES = 713
SHARES = (0.1, 0.2)
FAR = ("best", "random")
"""These have little in common with the clinicians."""


def _extreme(mdp: KnownMDP, allowed: np.ndarray, sign: int) -> np.ndarray:
    """By policy iteration, the best policy among the allowed actions, or with a negative sign the worst."""
    policy = allowed / allowed.sum(1, keepdims=True)
    while True:
        q = np.where(allowed, sign * mdp.q(policy), -np.inf)
        if (q.max(1) - (policy * np.where(allowed, q, 0)).sum(1)).max() < 1e-9:
            return policy
        policy = np.eye(policy.shape[1])[q.argmax(1)]


@cache
def icu_sepsis() -> tuple[KnownMDP, np.ndarray, dict[str, np.ndarray]]:
    """The MDP, the clinicians' policy, and the others. Only the package's tables are read, and none of its code."""
    with np.load(str(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))) as tables:
        starts, moves, rewards, clinicians = (
            tables[name][:_PATIENT_STATES] for name in ("d_0", "tx_mat", "r_mat", "expert_policy")
        )
    mdp = KnownMDP(starts, moves, rewards)
    extremes = {"worst": _extreme(mdp, clinicians > 0, -1), "best": _extreme(mdp, clinicians > 0, 1)}
    policies = {
        f"{share:.0%} {name}": share * extreme + (1 - share) * clinicians
        for name, extreme in extremes.items()
        for share in SHARES
    }
    return (
        mdp,
        clinicians,
        policies | {"best": extremes["best"], "random": np.full(clinicians.shape, 1 / clinicians.shape[1])},
    )
