"""Holding back Ctrl-C and SIGTERM until a run can save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a run can stop between two updates. A second Ctrl-C is not held back."""
    caught: list[int] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and caught.count(number) >= 1 + ("TORCHELASTIC_RUN_ID" in os.environ):
            raise KeyboardInterrupt  # torchrun passes on the signal that its workers also get from the terminal.
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
