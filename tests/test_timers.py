"""`rlhub.Timers`."""

import rlhub


def test_timers_add_up_without_counting_twice(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr("rlhub.core.timers.time.perf_counter", lambda: next(clock))
    timers = rlhub.Timers()
    with timers("outer"), timers("inner"):
        pass
    monkeypatch.undo()
    assert timers.summary() == "outer 2.0 s (67%), inner 1.0 s (33%)"
