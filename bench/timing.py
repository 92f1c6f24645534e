"""Timing a peer."""

import os
import time
from typing import Any, NamedTuple

ROUNDS = 3
# How often to run a peer that takes over SLOW seconds. Fewer than 3 makes a quicker, rougher table.
SLOW = float(os.environ.get("FASTLR_BENCH_SLOW_SECONDS", 20))
SLOW_ROUNDS = int(os.environ.get("FASTLR_BENCH_SLOW_ROUNDS", ROUNDS))


class Timed(NamedTuple):
    """A function returns this to leave its preparations out of its time."""

    seconds: float
    result: Any


def best_time(function, rounds=ROUNDS):
    """The least time, and the last result."""
    times = []
    while len(times) < (SLOW_ROUNDS if times and min(times) > SLOW else rounds):
        started = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - started
        if isinstance(result, Timed):
            seconds, result = result
        times.append(seconds)
    return Timed(min(times), result)
