"""Finds each peer's best settings: the least effort with which it reaches the quality of the race.

The search takes most of an hour, so what it found on the real data is in peer_settings.json.
`make bench-tune` searches again; `python bench/tuning.py imdb-C1-float64` does so for one race.
"""

import functools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import fasttext_peer
import peers
import table_peer
from peers import PEERS, Setting
from problems import CHOOSING_C, CLOSE_ENOUGH, TO_THE_OPTIMUM
from workloads import DATA, SCRATCH

SAME_LOSS = 0.01  # relative, on test rows, in the choice of C

_KEPT = Path(__file__).parent if DATA.is_dir() else SCRATCH
_PATH = _KEPT / "peer_settings.json"
_NEAR = 1.15  # a peer this near the fastest may win on another day, so the race times it too
_PATIENCE = 60  # seconds, until some peer has got there
_SAMPLED_CLASSES, _MOST_WORK = 6, 200_000_000  # past these nonzeros × classes, rank on a sample


class Outcome(NamedTuple):
    seconds: float
    effort: int
    shortfall: float  # as a multiple of what the race allows, so 1 or less is enough


def least_effort(attempt, patience, effort):
    """`attempt(effort)` gives (seconds, shortfall). Returns the least effort that is enough, or the
    last one tried, once runs take longer than `patience` or gain nothing."""
    failed, passed, shortfalls, step = 0, None, [], 1
    while passed is None or passed.effort - failed > max(1, passed.effort // 16):
        seconds, shortfall = attempt(effort)
        if shortfall <= 1:
            passed = Outcome(seconds, effort, shortfall)
        else:
            failed, shortfalls = effort, [*shortfalls, shortfall]
            stalled = len(shortfalls) > 3 and shortfall > 0.99 * shortfalls[-4]
            if passed is None and (seconds > patience or stalled):
                return Outcome(seconds, effort, shortfall)
        if passed is None:
            effort = math.ceil(effort * min(1.1 * patience / seconds, 1.5 if shortfall < 30 else 2))
        else:  # the first guess is often near, so step down gently
            effort, step = max((failed + passed.effort + 1) // 2, passed.effort - step), step * 2
    return passed


def _has_turned(outcomes):
    """Whether the largest scaling so far did worse than the one below it. A larger one then only
    slows the solver more."""
    below, largest = (outcomes[scaling] for scaling in sorted(outcomes)[-2:])
    if largest.shortfall <= 1:
        return below.shortfall <= 1 and below.seconds < largest.seconds
    return below.shortfall < largest.shortfall


def sweep(names, attempt, patience=_PATIENCE):
    """(seconds, setting) for each peer and scaling that gets there in good time, fastest first."""
    found = []
    for name in names:
        outcomes, start = {}, 8 if name.startswith("Snap") else 4  # its iterations are short
        for scaling in PEERS[name].scalings:
            if scaling > 3 and len(outcomes) > 1 and _has_turned(outcomes):
                break
            outcome = least_effort(
                lambda effort, setting=(name, scaling): attempt(Setting(*setting, effort)),
                min(found)[0] * _NEAR if found else patience,
                start,
            )
            outcomes[scaling], start = outcome, min(outcome.effort, 1000 if found else 12)
            setting, short = Setting(name, scaling, outcome.effort), bool(outcome.shortfall > 1)
            print(f"  {setting}: {outcome.seconds:.3f} s{', short' * short}", flush=True)
            if not short:
                found.append((outcome.seconds, setting))
    return sorted(found)


def attempt_optimum(task, setting):
    seconds, model = peers.run(task, setting)
    return seconds, task.distance(*model) / CLOSE_ENOUGH


def _to_the_optimum(task):
    if task.softmax or task.data[0].nnz * len(task.positives) <= _MOST_WORK:
        return sweep(peers.contenders(task), functools.partial(attempt_optimum, task))
    sample = replace(task, classes=_SAMPLED_CLASSES)
    for seconds, setting in sweep(
        peers.contenders(task), functools.partial(attempt_optimum, sample)
    ):
        seconds, effort, shortfall = least_effort(
            lambda effort, setting=setting: attempt_optimum(task, setting._replace(effort=effort)),
            1.5 * seconds * len(task.positives) / _SAMPLED_CLASSES,
            setting.effort,
        )
        if shortfall <= 1:
            return [(seconds, setting._replace(effort=effort))]
    return []


def _choosing_c(task):
    ours = task.fastlr()
    goal = task.log_loss("test", ours.coef_, ours.intercept_)

    def attempt(setting):
        seconds, model = peers.choose_c(task, setting)
        return seconds, (task.log_loss("test", *model) / goal - 1) / SAME_LOSS

    return sweep(peers.contenders(task)[:4], attempt)


def _search(task):
    if task == table_peer.NAME:
        return table_peer.tune()
    if isinstance(task, str):
        return fasttext_peer.tune(task)
    found = (_choosing_c if task.C == "auto" else _to_the_optimum)(task)
    return [setting for seconds, setting in found[:2] if seconds <= found[0][0] * _NEAR]


def settings(task, again=False):
    """The settings worth timing: for a `Task`, or for the peer of the data set of that name."""
    known = json.loads(_PATH.read_text()) if _PATH.exists() else {}
    if again or str(task) not in known:
        known[str(task)] = _search(task)
        lines = (f" {json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known))
        _KEPT.mkdir(parents=True, exist_ok=True)
        _PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return known[str(task)]


if __name__ == "__main__":
    races = [task for tasks in TO_THE_OPTIMUM.values() for task in tasks]
    for race in [*races, *CHOOSING_C, *fasttext_peer.SETTINGS, table_peer.NAME]:
        if str(race) in sys.argv[1:] or not sys.argv[1:]:
            print(race, settings(race, again=True), flush=True)
