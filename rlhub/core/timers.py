"""Where a loop's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timers:
    """Adds up wall-clock time by name: `with timers("update"): ...`.

    Time inside a nested block counts for the inner name only, so the parts add up to the whole. Nothing
    synchronises a device: a GPU's work counts for the block that first waits for it.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._running: list[str] = []
        self._since = 0.0

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._running:
            self.seconds[self._running[-1]] = self.seconds.get(self._running[-1], 0.0) + now - self._since
        self._since = now

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._charge()
        self._running.append(name)
        try:
            yield
        finally:
            self._charge()
            self._running.pop()

    def summary(self) -> str:
        """One line, such as `sampling 0.4 s (2%), update 19.1 s (98%)`."""
        total = sum(self.seconds.values()) or 1.0
        return ", ".join(f"{name} {spent:.1f} s ({spent / total:.0%})" for name, spent in self.seconds.items())
