"""Work spread over threads, for transfers and for decoders that release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREAD = threading.local()


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 8)


class _Crew(ThreadPoolExecutor):
    """Threads whose waits for the network can be broken off, so that Ctrl-C does not wait for a download."""

    def __init__(self, threads: int) -> None:
        self._roster: dict[_Crew, None] = getattr(_THREAD, "roster", {})
        inherited = {"crews": (*getattr(_THREAD, "crews", ()), self), "roster": self._roster}
        super().__init__(threads, "rlhub-read", initializer=lambda: vars(_THREAD).update(inherited))
        self._roster[self] = None
        self.is_dismissed = False
        self.waits: set[Callable[[], object]] = set()

    def dismiss(self) -> None:
        if self.is_dismissed:
            return
        self.is_dismissed = True
        self._roster.pop(self, None)
        for break_off in list(self.waits):
            with suppress(OSError, ValueError, RuntimeError):  # The wait has just ended by itself.
                break_off()
        self.shutdown(cancel_futures=True)


@contextmanager
def no_threads_left() -> Iterator[None]:
    """Stop, at the end, the threads of each `ordered_map` and `read_ahead` that was begun inside.

    A traceback keeps a failed reader's generators alive. Their threads would go on fetching, and the garbage
    collector, which runs in any thread and under any lock, could deadlock when it joins them.
    """
    outer = getattr(_THREAD, "roster", {})
    roster: dict[_Crew, None] = {}
    _THREAD.roster = roster
    try:
        yield
    finally:
        _THREAD.roster = outer
        while crews := list(roster):
            crews[0].dismiss()  # The oldest first: it may be waiting for those that it started.
            roster.pop(crews[0], None)


@contextmanager
def breakable(break_off: Callable[[], object]) -> Iterator[None]:
    """Around a wait that `break_off` ends. It is cancelled if this thread's work is no longer wanted."""
    crews: Sequence[_Crew] = getattr(_THREAD, "crews", ())
    for crew in crews:
        crew.waits.add(break_off)
    try:
        if not any(crew.is_dismissed for crew in crews):
            yield
    finally:
        for crew in crews:
            crew.waits.discard(break_off)
        if any(crew.is_dismissed for crew in crews):
            raise CancelledError


def ordered_map(work: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """`map` on threads, with at most `ahead` results waiting, so that memory stays bounded."""
    crew = _Crew(ahead)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(crew.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        crew.dismiss()


def read_ahead(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, made on another thread. It works up to `depth` ahead, so that a short read wastes little."""
    end: Any = object()
    with closing(items):
        crew = _Crew(1)
        try:
            pending, taken = deque([crew.submit(next, items, end)]), 0
            while (item := pending.popleft().result()) is not end:
                taken += 1
                while len(pending) < min(depth, 1 + taken // 2):
                    pending.append(crew.submit(next, items, end))
                yield item
        finally:
            crew.dismiss()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(cores(), thread_name_prefix="rlhub-decode")


def in_runs(work: Callable[[range], None], count: int, *, least: int = 8) -> None:
    """Call `work` on runs that together cover `range(count)`, one for each core."""
    runs = max(1, min(cores(), count // least))
    parts: Sequence[range] = [range(count * run // runs, count * (run + 1) // runs) for run in range(runs)]
    others = [_pool(os.getpid()).submit(work, part) for part in parts[1:]]
    work(parts[0])
    for other in others:
        other.result()
