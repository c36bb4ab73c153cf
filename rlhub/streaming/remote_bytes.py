"""Remote files end to end, read through the disk cache: which requests to make, and what to do in an outage."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlhub.core.progress import logger
from rlhub.core.trees import Array, starts_of
from rlhub.errors import DamagedFileError, OfflineError, UnreachableError, UsageError
from rlhub.fetch.files import HubOfflineError, NotMirroredError
from rlhub.streaming.pages import Pages
from rlhub.streaming.quota import PAGE_BYTES, cache_limit
from rlhub.streaming.transfers import NOW, Transfer, transfers_of, wait

_BLOCK_PAGES = 16
"""64 kB, which take about as long to arrive as one more request takes to make. Smaller gaps are fetched too."""
_SMALL_RANGE_BYTES = 16 << 10
_GAP_PAGES_NOW = 1
"""While a reader waits, requests run side by side, and bytes count for more."""
_MOST_PAGES_A_REQUEST = 256
_OUTAGE_PAUSE = 15.0


def outage_seconds() -> float:
    setting = os.environ.get("RLHUB_STREAM_WAIT") or "3600"
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting)
    raise UsageError(f"RLHUB_STREAM_WAIT must be a number of seconds, not {setting!r}.")


def _soonest(firsts: Array, ends: Array, due: Array) -> tuple[Array, Array]:
    """All numbers in these runs, each once and in order, and the earliest `due` of each."""
    counts = ends - firsts
    numbers, due = np.arange(counts.sum()) + (firsts - starts_of(counts)).repeat(counts), due.repeat(counts)
    order = np.lexsort((due, numbers))
    kept = order[np.diff(numbers[order], prepend=-1) != 0]
    return numbers[kept], due[kept]


class RemoteBytes:
    """Files of these `sizes`, as if they were one. `fetch(number, start, stop)` gives bytes of one of them.

    `stem` must change with any of their versions. With `are_whole`, a file can only be had all at once.
    """

    def __init__(
        self, stem: Path, sizes: Array, fetch: Callable[[int, int, int], bytes], *, are_whole: bool = False
    ) -> None:
        self._pages, self._fetch, self._are_whole = Pages(stem), fetch, are_whole
        self._sizes, self._starts, self._size = sizes, starts_of(sizes), int(sizes.sum())
        # In the cache, each file begins a page.
        self._ends = np.cumsum(-(-sizes // PAGE_BYTES))
        self._firsts = np.concatenate([[0], self._ends[:-1]])

    def _placed(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Where these ranges lie among the pages."""
        files = np.searchsorted(self._starts, starts, side="right") - 1
        if ((starts < 0) | (stops < starts) | (stops > self._starts[files] + self._sizes[files])).any():
            raise DamagedFileError("A stream's index points beyond the end of its file. Load it with refresh=True.")
        shift = self._firsts[files] * PAGE_BYTES - self._starts[files]
        return starts + shift, stops + shift

    def read(self, starts: Array, stops: Array) -> list[memoryview]:
        """The bytes of each range, which lies within one file."""
        starts, stops = self._placed(starts, stops)
        firsts, ends = starts // PAGE_BYTES, -(-stops // PAGE_BYTES)
        found = self._pages.read(list(zip(firsts.tolist(), ends.tolist(), strict=True)))
        lacking = [number for number, data in enumerate(found) if data is None]
        fetched = iter(self._waited_for(firsts[lacking], ends[lacking]) if lacking else ())
        within = zip(found, (starts % PAGE_BYTES).tolist(), (stops - starts).tolist(), strict=True)
        return [(next(fetched) if data is None else data)[start : start + size] for data, start, size in within]

    def prefetch(self, starts: Array, stops: Array, due: Array, owner: object) -> int:
        """Begin to fetch ranges, in the order of `due`. Returns about how many bytes of the cache they take."""
        limit, is_now = cache_limit(), bool((due == NOW).all())
        if not len(starts) or not self._pages.is_writable:
            return limit * bool(len(starts))
        starts, stops = self._placed(starts, stops)
        firsts, ends = starts // PAGE_BYTES, -(-stops // PAGE_BYTES)
        files = self._files_of(firsts)
        if self._are_whole:
            files, due = _soonest(files, files + 1, due)
            firsts, ends = self._firsts[files], self._ends[files]
        elif not is_now and self._size < limit and (stops - starts).mean() < _SMALL_RANGE_BYTES:
            # A request costs more than its bytes. All will stay in the cache, so the neighbours are not wasted.
            firsts = np.maximum(firsts - firsts % _BLOCK_PAGES, self._firsts[files])
            ends = np.minimum(ends + -ends % _BLOCK_PAGES, self._ends[files])
        pages, due = _soonest(firsts, ends, due)
        absent, transfers = ~self._pages.has(pages), transfers_of(os.getpid())
        with transfers.lock:
            pending = transfers.pending[self._pages.stem]
            absent[absent] = [page not in pending for page in pages[absent].tolist()]
            planned = self._planned(pages[absent], due[absent], _GAP_PAGES_NOW if is_now else _BLOCK_PAGES, owner)
            planned.sort(key=lambda transfer: transfer.due)
            total = np.cumsum([0, *(len(transfer.pages) * PAGE_BYTES for transfer in planned)])
            # More would push out what is needed sooner.
            transfers.add(self._pages.stem, planned[: np.searchsorted(total[1:], limit // 4, side="right")])
        return int(total[-1]) + int((~absent).sum()) * PAGE_BYTES

    def _files_of(self, pages: Array) -> Array:
        return np.searchsorted(self._firsts, pages, side="right") - 1

    def _planned(self, pages: Array, due: Array, gap: int, owner: object) -> list[Transfer]:
        """Requests for these pages, which are in order. Near ones share a request."""
        if not len(pages):
            return []
        files = self._files_of(pages)
        begins = np.diff(files, prepend=-1) != 0
        if not self._are_whole:
            begins[1:] |= (np.diff(pages) > gap + 1) | (np.diff(pages // _MOST_PAGES_A_REQUEST) != 0)
        edges = np.flatnonzero(begins)
        firsts, ends = pages[edges], np.maximum.reduceat(pages, edges) + 1
        if self._are_whole:
            firsts, ends = self._firsts[files[edges]], self._ends[files[edges]]
        runs = zip(firsts.tolist(), ends.tolist(), np.minimum.reduceat(due, edges).tolist(), strict=True)
        return [Transfer(range(first, end), self._transfer, soonest, owner) for first, end, soonest in runs]

    def _transfer(self, pages: range) -> memoryview:
        (data,) = self._pages.read([(pages.start, pages.stop)])  # Another process may have fetched them by now.
        if data is None:
            file = int(self._firsts.searchsorted(pages.start, side="right")) - 1
            start, size = (pages.start - int(self._firsts[file])) * PAGE_BYTES, len(pages) * PAGE_BYTES
            self._pages.write(pages.start, fetched := self._fetch(file, start, start + size).ljust(size, b"\0"))
            data = memoryview(fetched)
        return data

    def _fetched(self, firsts: Array, ends: Array) -> list[memoryview]:
        """These runs of pages, straight from their transfers, since the cache may not keep them."""
        pages, due = _soonest(firsts, ends, np.full(len(firsts), NOW))
        transfers, name = transfers_of(os.getpid()), self._pages.stem
        with transfers.lock:
            pending = transfers.pending[name]
            is_new = np.array([page not in pending for page in pages.tolist()], bool)
            transfers.misses += bool(is_new.any())
            transfers.add(name, self._planned(pages[is_new], due[is_new], _GAP_PAGES_NOW, None))
            bringers = {page: pending[page] for page in pages.tolist()}
            transfers.hurry(name, bringers.values())
        runs = []
        for page, end in zip(firsts.tolist(), ends.tolist(), strict=True):
            pieces = []
            while page < end:
                transfer = bringers[page]
                stop, first = min(end, transfer.pages.stop), transfer.pages.start
                pieces.append(transfer.result()[(page - first) * PAGE_BYTES : (stop - first) * PAGE_BYTES])
                page = stop
            runs.append(memoryview(b"".join(pieces)))
        return runs

    def _waited_for(self, firsts: Array, ends: Array) -> list[memoryview]:
        """A run of many hours should outlast an outage that a download's retries do not."""
        began, patience, is_told = time.monotonic(), outage_seconds(), False
        while True:
            try:
                return self._fetched(firsts, ends)
            except NotMirroredError:
                raise
            except (OfflineError, HubOfflineError) as error:
                raise type(error)(f"{error}. These frames are not in the cache. Unset it to fetch them.") from None
            except UnreachableError as error:
                if (left := began + patience - time.monotonic()) <= 0:
                    raise UnreachableError(
                        f"{error}. Sampling can go on once the host is back. RLHUB_STREAM_WAIT sets how many seconds "
                        f"a stream waits for that, which are {patience:g}."
                    ) from None
                if not is_told:
                    logger.warning("%s. The stream waits for up to %.0f min more. Ctrl-C stops.", error, left / 60)
                is_told = True
                wait(min(_OUTAGE_PAUSE, left))
