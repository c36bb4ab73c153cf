"""The threads that fetch, the soonest needed first. Nothing waits for them when the process ends."""

import heapq
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from functools import cache

from rlhub.fetch.http import MOST_CONNECTIONS
from rlhub.streaming.quota import PAGE_BYTES

NOW = -1
"""Comes before the position of any batch."""
_MOST_PAGES_UNDER_WAY = (128 << 20) // PAGE_BYTES
_IDLE_SECONDS = 2.0

_exiting = threading.Event()
# Python joins the threads of executors before it runs atexit's functions, and one of those may be waiting here.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]  # noqa: SLF001


def wait(seconds: float) -> None:
    """Sleep, unless the process is ending."""
    if _exiting.wait(seconds):
        raise CancelledError


class Transfer:
    """A run of pages on its way. Unless a reader waits for it, it is dropped once its `owner` has gone."""

    def __init__(self, pages: range, fetch: Callable[[range], memoryview], due: int, owner: object = None) -> None:
        self.pages, self.due, self.has_begun = pages, due, False
        self._fetch, self._owner = fetch, None if owner is None else weakref.ref(owner)
        self._outcome: memoryview | BaseException = CancelledError()
        self.done = threading.Event()

    @property
    def is_wanted(self) -> bool:
        return self.due == NOW or (self._owner is not None and self._owner() is not None)

    def run(self) -> bool:
        """Whether it worked."""
        try:
            self._outcome = self._fetch(self.pages)
        except BaseException as error:
            self._outcome = error
        return isinstance(self._outcome, memoryview)

    def result(self) -> memoryview:
        while not self.done.wait(0.25):
            wait(0)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome


class Transfers:
    """All transfers of a process. Hold `lock` from looking at `pending` until `add` and `hurry` are through."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.pending: defaultdict[str, dict[int, Transfer]] = defaultdict(dict)
        """For the name of each body of bytes, the transfer that will bring each page."""
        self.misses = 0
        """How often a reader has needed pages that were neither in the cache nor on their way."""
        self._queue: list[tuple[int, int, str, Transfer]] = []
        self._numbers = itertools.count()
        self._threads = self._busy = self._pages_under_way = 0

    def add(self, name: str, transfers: Iterable[Transfer]) -> None:
        for transfer in transfers:
            heapq.heappush(self._queue, (transfer.due, next(self._numbers), name, transfer))
            self.pending[name].update(dict.fromkeys(transfer.pages, transfer))
        wanted = min(MOST_CONNECTIONS, self._busy + len(self._queue))
        while self._threads < wanted:
            threading.Thread(target=self._work, name="rlhub-stream", daemon=True).start()
            self._threads += 1
        self.lock.notify(wanted - self._busy)

    def hurry(self, name: str, transfers: Iterable[Transfer]) -> None:
        """Put these first, since a reader waits for them."""
        for transfer in transfers:
            if not transfer.has_begun and transfer.due != NOW:
                heapq.heappush(self._queue, (NOW, next(self._numbers), name, transfer))
                transfer.due = NOW

    def _forget(self, name: str, transfer: Transfer) -> None:
        pending = self.pending[name]
        for page in transfer.pages:
            if pending.get(page) is transfer:
                del pending[page]
        transfer.has_begun = True

    def _next(self) -> tuple[str, Transfer] | None:
        while True:
            while self._queue:
                *_, name, transfer = self._queue[0]
                if self._busy and self._pages_under_way + len(transfer.pages) > _MOST_PAGES_UNDER_WAY:
                    break
                heapq.heappop(self._queue)
                if not transfer.has_begun:  # One that was hurried is in the queue twice.
                    if transfer.is_wanted:
                        return name, transfer
                    self._forget(name, transfer)
            if not self.lock.wait(_IDLE_SECONDS) and not self._queue:
                return None

    def _work(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self.lock:
            if (found := self._next()) is None:
                self._threads -= 1
                return False
            name, transfer = found
            transfer.has_begun = True
            self._busy += 1
            self._pages_under_way += len(transfer.pages)
        has_worked = transfer.run()
        with self.lock:
            self._busy -= 1
            self._pages_under_way -= len(transfer.pages)
            self._forget(name, transfer)
            if not has_worked:  # The rest would fail too. A reader that needs one asks again, and is told why.
                for _, _, other_name, other in self._queue:
                    if other_name == name and other.due != NOW and not other.has_begun:
                        self._forget(name, other)
            if self._queue:
                self.lock.notify()
        transfer.done.set()
        return True


@cache
def transfers_of(_process: int) -> Transfers:
    """Each process has its own, since threads do not survive a fork."""
    return Transfers()
