"""Work spread over threads, for transfers and for decoders that release the GIL."""

import os
import sys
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


def cores(*, most: int = 8) -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, most)


class CancellableExecutor(ThreadPoolExecutor):
    """A thread pool whose waits for the network can be interrupted, so that Ctrl-C does not wait for a download.

    Each thread knows its `owners`, which are its own executor and those whose threads started that one. It also
    knows the executors that are `running` inside the same `no_threads_left`, in the order in which they began.
    """

    def __init__(self, threads: int) -> None:
        self._running: dict[CancellableExecutor, None] = getattr(_THREAD, "running", {})
        inherited = {"owners": (*getattr(_THREAD, "owners", ()), self), "running": self._running}
        super().__init__(threads, "rlhub-read", initializer=lambda: vars(_THREAD).update(inherited))
        self._running[self] = None
        self.is_cancelled = False
        self.waits: set[Callable[[], object]] = set()

    def cancel(self) -> None:
        """Interrupt the waits, drop the work that has not begun, and join the threads."""
        if self.is_cancelled:
            return
        self.is_cancelled = True
        self._running.pop(self, None)
        for interrupt in list(self.waits):
            with suppress(OSError, ValueError, RuntimeError):  # The wait has just ended by itself.
                interrupt()
        self.shutdown(cancel_futures=True)


@contextmanager
def no_threads_left() -> Iterator[None]:
    """Stop, at the end, the threads of each `ordered_map` and `read_ahead` that was begun inside.

    A traceback keeps a failed reader's generators alive. Their threads would go on fetching, and the garbage
    collector, which runs in any thread and under any lock, could deadlock when it joins them.
    """
    outer = getattr(_THREAD, "running", {})
    running: dict[CancellableExecutor, None] = {}
    _THREAD.running = running
    try:
        yield
    finally:
        _THREAD.running = outer
        while executors := list(running):
            executors[0].cancel()  # The oldest first: it may be waiting for those that it started.
            running.pop(executors[0], None)


@contextmanager
def cancellable(interrupt: Callable[[], object]) -> Iterator[None]:
    """Mark a wait that `interrupt` can end. It raises `CancelledError` if this thread's executor is cancelled."""
    owners: Sequence[CancellableExecutor] = getattr(_THREAD, "owners", ())
    for executor in owners:
        executor.waits.add(interrupt)
    try:
        if not any(executor.is_cancelled for executor in owners):
            yield
    finally:
        for executor in owners:
            executor.waits.discard(interrupt)
        if any(executor.is_cancelled for executor in owners):
            raise CancelledError


def ordered_map(work: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """`map` on threads, with at most `ahead` results waiting, so that memory stays bounded."""
    executor = CancellableExecutor(ahead)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.cancel()


def read_ahead(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, made on another thread. It works up to `depth` ahead, so that a short read wastes little."""
    end: Any = object()
    with closing(items):
        executor = CancellableExecutor(1)
        try:
            pending, taken = deque([executor.submit(next, items, end)]), 0
            while (item := pending.popleft().result()) is not end:
                taken += 1
                while len(pending) < min(depth, 1 + taken // 2):
                    pending.append(executor.submit(next, items, end))
                yield item
        finally:
            executor.cancel()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """The decoders' thread pool. Each process has its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(cores(most=sys.maxsize), thread_name_prefix="rlhub-decode")


def in_runs(work: Callable[[range], None], count: int, *, least: int = 8, threads: int | None = None) -> None:
    """Call `work` on runs that together cover `range(count)`, one for each thread. By default those are `cores()`."""
    runs = max(1, min(threads or cores(), count // least))
    parts: Sequence[range] = [range(count * run // runs, count * (run + 1) // runs) for run in range(runs)]
    others = [_pool(os.getpid()).submit(work, part) for part in parts[1:]]
    work(parts[0])
    for other in others:
        other.result()
