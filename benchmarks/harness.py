"""Timing rivals in turns, so that a noisy moment hits all of them, and recording the results."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

WORK = Path(__file__).parent / "work"
"""Scratch space. It is on the project's disk, because a temporary folder may be in memory."""

Work = Callable[[], object]


@dataclass(frozen=True)
class Result:
    """One piece of work. Lower is better for every figure."""

    name: str
    unit: str
    rlhub: float
    peers: dict[str, float] = field(default_factory=dict)
    floor: float | None = None
    target: str = ""


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def medians(rivals: Mapping[str, Work], *, rounds: int = 9, turn: float = 0.15) -> dict[str, float]:
    """Each rival's median seconds a call. A turn is as many calls as take about `turn` seconds."""
    calls = {}
    for name, work in rivals.items():
        work()  # Compiles, and fills caches.
        start, calls[name] = time.perf_counter(), 0
        while not calls[name] or time.perf_counter() - start < turn:
            work()
            calls[name] += 1
    times: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    gc.freeze()  # Or a peer that keeps millions of objects would slow everyone's garbage collection.
    for _ in range(rounds):
        for name, work in rivals.items():
            start = time.perf_counter()
            for _ in range(calls[name]):
                work()
            times[name].append((time.perf_counter() - start) / calls[name])
    gc.unfreeze()
    return {name: statistics.median(turns) for name, turns in times.items()}


def working(makers: Mapping[str, Callable[[], Work]]) -> dict[str, Work]:
    """Set up each peer and call it once. One that is not installed, or fails to compile, is named and left out."""
    peers = {}
    for label, make in makers.items():
        try:
            work = make()
            work()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            print(f"{label} is left out. {type(error).__name__}: {reason}", flush=True)
        else:
            peers[label] = work
    return peers


def race(
    name: str,
    rivals: Mapping[str, Work],
    *,
    target: str = "",
    rounds: int = 9,
    turn: float = 0.15,
    counts: Mapping[str, int] | None = None,
) -> Result:
    """`rivals` has `rlhub` and perhaps `floor`. Of `Peer: setting` entries, each peer's best counts.

    `counts` names the rivals that do the work several times in one call, and says how often.
    """
    calls = medians(rivals, rounds=rounds, turn=turn)
    times = {label: each / (counts or {}).get(label, 1) for label, each in calls.items()}
    peers: dict[str, float] = {}
    for label in sorted(times.keys() - {"rlhub", "floor"}, key=times.__getitem__):
        if not any(known.partition(":")[0] == label.partition(":")[0] for known in peers):
            peers[label] = times[label]
    return Result(name, "s", times["rlhub"], peers, times.get("floor"), target)


def shown(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.{2 if value < 100 else 0}f} {unit}"
    scale, prefix = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value:,.0f} s" if value >= 100 else f"{value * scale:.3g} {prefix}"


def describe(result: Result) -> str:
    lines = [result.name + (f"  [target: {result.target}]" if result.target else "")]
    lines.append(f"    {'rlhub':42}{shown(result.rlhub, result.unit):>16}")
    for name, value in result.peers.items():
        lines.append(f"    {name:42}{shown(value, result.unit):>16}{value / result.rlhub:9.2f} times rlhub")
    if result.floor is not None:
        lines.append(f"    {'floor':42}{shown(result.floor, result.unit):>16}")
    return "\n".join(lines)
