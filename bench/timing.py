"""Timing a peer."""

import os
import time

ROUNDS = 3
# How often to run a peer that takes over SLOW seconds. Fewer than 3 makes a quicker, rougher table.
SLOW, SLOW_ROUNDS = 20, int(os.environ.get("FASTLR_BENCH_SLOW_ROUNDS", ROUNDS))


def best_time(function):
    """(seconds, the last result)."""
    times = []
    while len(times) < (SLOW_ROUNDS if times and min(times) > SLOW else ROUNDS):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
    return min(times), result
