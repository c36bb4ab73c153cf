"""Where a loop's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timers:
    """Adds up wall-clock time by name: `with timers("update"): ...`.

    Time inside a nested block counts for the inner name only, so the parts add up to the whole. Nothing
    synchronises a device: a GPU's work counts for the block that first waits for it.

    Attributes:
        seconds: The total for each name, in the order in which they were first timed.

    Example:
        >>> import time
        >>> import rlhub
        >>> timers = rlhub.Timers()
        >>> for _ in range(3):
        ...     with timers("update"):
        ...         time.sleep(0.01)
        >>> timers.seconds["update"] > 0.02
        True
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
        """A context manager that adds the time inside it to `seconds[name]`."""
        self._charge()
        self._running.append(name)
        try:
            yield
        finally:
            self._charge()
            self._running.pop()

    def summary(self) -> str:
        """Each name's seconds and share of the total, as one line.

        Example:
            >>> import rlhub
            >>> timers = rlhub.Timers()
            >>> timers.seconds.update(sampling=0.4, update=19.6)
            >>> timers.summary()
            'sampling 0.4 s (2%), update 19.6 s (98%)'
        """
        total = sum(self.seconds.values()) or 1.0
        return ", ".join(f"{name} {spent:.1f} s ({spent / total:.0%})" for name, spent in self.seconds.items())
