"""Updates and value estimation on a CUDA device, beside TorchRL and a JAX IQL, in under 8 minutes.

The rows with targets come first. The peers' compiled updates follow while there is time, since they take long to
compile, and since a CUDA graph whose capture fails can spoil the device for the rest of the process.
"""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import rlhub
from benchmarks import data, own_updates, peer_updates
from benchmarks.harness import Result, Work, race, working
from benchmarks.peer_networks import HIDDEN_AFTER_FRAMES

MILLION = 1_000_000
SECONDS = 450
"""The suite's time. What is left of 8 minutes is for Python's imports."""
SECONDS_FOR_A_ROW, SECONDS_FOR_A_COMPILED_PEER = 30, 90
"""Work starts only if this much time is left, as nothing interrupts it."""

JAX, TORCHRL = "JAX, jit and scan", "TorchRL, eager"


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much the suite does. The counts are updates between two waits for the device."""

    vector_steps: int = MILLION
    frame_steps: int = 10_000
    frame_side: int = 64
    seeds: int = 32
    count: int = 1000
    count_on_frames: int = 100
    peer_count: int = 20
    """For the torch peers. It is even, so that every call has its share of a delayed actor's updates."""
    rounds: int = 5
    turn: float = 0.5


@dataclass(frozen=True)
class Case:
    name: str
    dataset: rlhub.Dataset
    algo: str
    count: int
    target: str
    hidden_sizes: tuple[int, ...] | None = None


def for_a_million(result: Result) -> Result:
    """The time of one update, projected."""
    peers = {name: each * MILLION for name, each in result.peers.items()}
    return replace(result, rlhub=result.rlhub * MILLION, peers=peers)


class Rows:
    """The suite's rows. Each rival is set up once, and kept for the later rows that it is in."""

    def __init__(self, device: str, sizes: Sizes, *, compile: bool) -> None:
        self._device, self._sizes, self._compile = device, sizes, compile
        self._ours: dict[str, Work] = {}

    def _waiting(self, work: Work) -> Work:
        def call() -> None:
            work()
            if self._device != "cpu":
                torch.cuda.synchronize()

        return call

    def _set_up(self, case: Case, seeds: int = 1) -> Work:
        options = {"seeds": seeds, "count": case.count, "hidden_sizes": case.hidden_sizes}
        return own_updates.updates(case.dataset, case.algo, self._device, compile=self._compile, **options)

    def _rlhub(self, case: Case) -> Work:
        if case.name not in self._ours:
            self._ours[case.name] = self._set_up(case)
        return self._ours[case.name]

    def _jax(self, case: Case, seeds: int = 1) -> dict[str, Work]:
        return working({JAX: partial(peer_updates.jax, case.dataset, self._device, seeds=seeds, count=case.count)})

    def _peer(self, update: Callable[..., Work], case: Case, **options: bool) -> Callable[[], Work]:
        return partial(update, case.dataset, case.algo, self._device, count=self._sizes.peer_count, **options)

    def _race(self, name: str, case: Case, rivals: Mapping[str, Work], target: str = "") -> Result:
        """The time of one update."""
        sizes = self._sizes
        counts = {label: case.count if label.startswith(("rlhub", JAX)) else sizes.peer_count for label in rivals}
        waiting = {label: self._waiting(work) for label, work in rivals.items()}
        return race(name, waiting, target=target, rounds=sizes.rounds, turn=sizes.turn, counts=counts)

    def million(self, case: Case) -> Iterator[Result]:
        start = time.perf_counter()
        self._waiting(self._rlhub(case))()
        middle = time.perf_counter()
        jax = self._jax(case)
        set_up = dict.fromkeys(jax, time.perf_counter() - middle)
        yield Result(f"{case.name} set-up, with compilation and {case.count:,} updates", "s", middle - start, set_up)

        rivals = {"rlhub": self._rlhub(case), **jax, **working({TORCHRL: self._peer(peer_updates.torchrl, case)})}
        name = f"1M {case.name} updates without set-up, projected from a few seconds"
        yield for_a_million(self._race(name, case, rivals, case.target))

    def seeds_together(self, case: Case) -> Iterator[Result]:
        seeds = self._sizes.seeds
        rivals = {"rlhub": self._set_up(case, seeds), "rlhub, one seed": self._rlhub(case), **self._jax(case, seeds)}
        name = f"1M {case.name} updates of {seeds} seeds together without set-up, projected from a few seconds"
        yield for_a_million(self._race(name, case, rivals, "within 3 times one seed's time"))

    def beside_eager(self, case: Case) -> Iterator[Result]:
        rivals = {"rlhub": self._rlhub(case), **working({TORCHRL: self._peer(peer_updates.torchrl, case)})}
        yield self._race(f"{case.name} update", case, rivals, case.target)

    def beside_compiled(self, case: Case, peer: str) -> Iterator[Result]:
        if peer == "d3rlpy":
            forms = {"d3rlpy, compile_graph": self._peer(peer_updates.d3rlpy, case, compile=True)}
        elif self._device == "cpu":
            forms = {"TorchRL: torch.compile": self._peer(peer_updates.torchrl, case, compile=True)}
        else:  # The graph alone costs no compilation, and may work where torch.compile does not.
            graphed = partial(self._peer, peer_updates.torchrl, case, graph=True)
            forms = {"TorchRL: CUDA graph": graphed(), "TorchRL: torch.compile, CUDA graph": graphed(compile=True)}
        if peers := working(forms):
            yield self._race(f"{case.name} update, beside compiled {peer}", case, {"rlhub": self._rlhub(case), **peers})


def value_rows(folder: Path, device: str) -> Iterator[Result]:
    from benchmarks import values  # It imports TorchRL, without which the other rows can still run.

    yield from values.on_gpu(folder, device)


def in_time(rows: Mapping[str, tuple[Iterator[Result], float]], deadline: float) -> Iterator[Result]:
    """Run each row for which its seconds are left. One that fails costs only itself, and the exit status."""
    failed = []
    for name, (results, needed) in rows.items():
        if time.monotonic() + needed > deadline:
            print(f"{name} is skipped: time is short.", flush=True)
            continue
        try:
            yield from results
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These rows failed: {'; '.join(failed)}.")


def run(
    folder: Path, *, device: str = "cuda", sizes: Sizes | None = None, compile: bool = True, seconds: float = SECONDS
) -> Iterator[Result]:
    """Without `compile`, neither rlhub nor a torch peer compiles. Every batch has 256 steps."""
    deadline, sizes = time.monotonic() + seconds, sizes or Sizes()
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("The gpu suite needs a CUDA device, and torch sees none.")
    vectors = data.vectors(folder / "vectors", sizes.vector_steps)
    frames = data.frames(folder / "frames", sizes.frame_steps, side=sizes.frame_side)
    tenfold, threefold = (f"{times} times TorchRL's eager update" for times in (10, 3))
    iql = Case("IQL", vectors, "iql", sizes.count, "under 2 minutes, and no slower than JAX")
    others = [
        Case("CQL", vectors, "cql", sizes.count, tenfold),
        Case("TD3+BC", vectors, "td3bc", sizes.count, tenfold),
        Case("ReBRAC", vectors, "rebrac", sizes.count, tenfold),
        Case("discrete CQL on frames", frames, "cql", sizes.count_on_frames, threefold, HIDDEN_AFTER_FRAMES),
    ]

    # These are generators, so a row costs nothing until its turn comes.
    rows = Rows(device, sizes, compile=compile)
    with_targets = {
        "IQL": rows.million(iql),
        "IQL with many seeds": rows.seeds_together(iql),
        **{case.name: rows.beside_eager(case) for case in others},
        "Value estimation": value_rows(folder, device),
    }
    plan = {name: (results, SECONDS_FOR_A_ROW) for name, results in with_targets.items()}
    if compile:
        pairs = [(case, "TorchRL") for case in (iql, *others)]
        pairs += [(case, "d3rlpy") for case in (iql, *others) if case.algo in ("iql", "cql") and device != "cpu"]
        for case, peer in pairs:
            plan[f"{case.name} beside compiled {peer}"] = rows.beside_compiled(case, peer), SECONDS_FOR_A_COMPILED_PEER
    yield from in_time(plan, deadline)
