"""GAE and TD(lambda) beside TorchRL's vectorised forms, and on a GPU beside the least that they could take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import data
from benchmarks.harness import Result, Work, race
from rlhub import values

GAMMA, LAMBDA = 0.99, 0.95


def random_steps(rows: int, steps: int, device: str) -> tuple[torch.Tensor, ...]:
    """Rewards, values, next values, terminations and ends, in episodes of 200 steps on average."""
    torch.manual_seed(0)
    reward, value, next_value = torch.randn(3, rows, steps, device=device)
    done = torch.rand(rows, steps, device=device) < 0.005
    return reward, value, next_value, done & (torch.rand(rows, steps, device=device) < 0.5), done


def on_shape(rows: int, steps: int, *, target: str = "", device: str = "cpu") -> Iterator[Result]:
    from torchrl.objectives.value import functional

    reward, value, next_value, terminated, done = random_steps(rows, steps, device)
    ours = {"reward": reward, "next_value": next_value, "terminated": terminated, "done": done}
    theirs = [tensor[..., None] for tensor in (next_value, reward, done, terminated)]
    pairs = {
        "GAE": (
            lambda: values.gae(**ours, value=value, gamma=GAMMA, lmbda=LAMBDA),
            lambda: functional.vec_generalized_advantage_estimate(GAMMA, LAMBDA, value[..., None], *theirs)[0],
        ),
        "TD(lambda)": (
            lambda: values.td_lambda(**ours, gamma=GAMMA, lmbda=LAMBDA),
            lambda: functional.vec_td_lambda_return_estimate(GAMMA, LAMBDA, *theirs),
        ),
    }
    for name, (fast, peer) in pairs.items():
        torch.testing.assert_close(fast(), peer()[..., 0], atol=1e-3, rtol=1e-3)
        rivals = {"rlhub": fast, "TorchRL vectorised": peer, "floor": lambda: torch.add(reward, next_value)}
        if device != "cpu":  # Reading one value waits for the device.
            rivals = {label: lambda work=work: work().flatten()[0].item() for label, work in rivals.items()}
        yield race(f"{name}, {rows} x {steps:,} on {device}", rivals, target=target, rounds=5)


def run(_folder: Path) -> Iterator[Result]:
    yield from on_shape(32, 512, target="50 times TorchRL")
    yield from on_shape(1, 1_000_000, target="100 times TorchRL")


def race_on(
    device: str, name: str, rivals: dict[str, Work], *, calls: int, target: str, rounds: int, turn: float
) -> Result:
    """Each rival is called `calls` times and then waited for, so that its time has the device's work in it."""

    def finished(work: Work) -> None:
        for _ in range(calls):
            work()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)

    waiting = {label: lambda work=work: finished(work) for label, work in rivals.items()}
    found = race(f"{name} on {device}", waiting, target=target, rounds=rounds, turn=turn)
    peers = {label: seconds / calls for label, seconds in found.peers.items()}
    return replace(found, rlhub=found.rlhub / calls, peers=peers, floor=found.floor / calls)


def gae_rivals(steps: int, device: str, *, with_torchrl: bool, one_episode: bool = False) -> dict[str, Work]:
    reward, value, next_value, terminated, done = random_steps(1, steps, device)
    gamma, lmbda = (1.0, 1.0) if one_episode else (GAMMA, LAMBDA)
    if one_episode:
        terminated, done = torch.zeros_like(terminated), torch.zeros_like(done)
    ours = {"reward": reward, "value": value, "next_value": next_value, "terminated": terminated, "done": done}
    rivals = {"rlhub": lambda: values.gae(**ours, gamma=gamma, lmbda=lmbda), "floor": lambda: torch.add(reward, value)}
    if not with_torchrl:
        return rivals
    try:
        from torchrl.objectives.value.functional import vec_generalized_advantage_estimate
    except ImportError:
        return rivals
    theirs = [tensor[..., None] for tensor in (value, next_value, reward, done, terminated)]
    rivals["TorchRL vectorised"] = lambda: vec_generalized_advantage_estimate(gamma, lmbda, *theirs)[0][..., 0]
    torch.testing.assert_close(rivals["rlhub"](), rivals["TorchRL vectorised"](), atol=1e-3, rtol=1e-3)
    return rivals


def estimate_rivals(folder: Path, steps: int, device: str) -> Iterator[tuple[str, dict[str, Work]]]:
    """A 2 x 256 network over HalfCheetah's sizes. The floor is the network alone, on data that is on the device."""
    ds, nn = data.vectors(folder / "values", steps), torch.nn
    network = nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
    resident = torch.randn(len(ds) + ds.num_episodes, 17, device=device)

    @torch.no_grad()
    def alone() -> None:
        for batch in resident.split(1 << 18):
            network(batch)

    yield "again", {"rlhub": lambda: values.estimate(ds, network, device=device), "floor": alone}
    every = list(range(ds.num_episodes))  # A new selection has nothing on the device yet.
    yield "first call", {"rlhub": lambda: values.estimate(ds.select(every), network, device=device), "floor": alone}


def on_gpu(
    folder: Path,
    device: str = "cuda",
    *,
    gae_steps: Sequence[int] = (1_000_000, 100_000_000),
    estimate_steps: int = 1_000_000,
    rounds: int = 5,
    turn: float = 0.1,
) -> Iterator[Result]:
    """GAE against one addition, and `estimate` against its network. TorchRL runs at the smallest size only."""
    timing = {"rounds": rounds, "turn": turn}
    scans = {"calls": 20, "target": "within 5 times of the floor, one addition", **timing}
    for steps in gae_steps:
        rivals = gae_rivals(steps, device, with_torchrl=steps == min(gae_steps))
        yield race_on(device, f"GAE, {steps:,} steps", rivals, **scans)
    rivals = gae_rivals(max(gae_steps), device, with_torchrl=False, one_episode=True)
    yield race_on(device, f"GAE, one undiscounted episode of {max(gae_steps):,} steps", rivals, **scans)
    for kind, rivals in estimate_rivals(folder, estimate_steps, device):
        name, target = (
            f"estimate, {estimate_steps:,} steps, {kind},",
            "within 1.3 times of the floor, the network alone",
        )
        yield race_on(device, name, rivals, calls=1, target=target, **timing)
