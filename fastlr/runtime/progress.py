"""How far a pass over the rows has come. The command shows it; in the library nobody listens.

A pass says how much it will do, and then how much it has done. It counts only within a `stage`,
which gives it a name. Any thread may report.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass
class _State:
    show: Callable[[str, float], None] | None = None
    stage: str = ""
    total: float = 0
    done: float = 0


_state, _lock = _State(), threading.Lock()


@contextlib.contextmanager
def shown(show: Callable[[str, float], None]) -> Iterator[None]:
    """Call `show` with the stage and the share of its pass that is done."""
    _state.show = show
    try:
        yield
    finally:
        _state.show = None


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    outer, _state.stage = _state.stage, name
    expect(0)
    try:
        yield
    finally:
        _state.stage, _state.total = outer, 0


def expect(total: float) -> None:
    """Start a pass. A `total` of 0 is unknown."""
    _state.total = _state.done = 0
    advance(0)
    _state.total = total


def advance(amount: float) -> None:
    if _state.show is not None and _state.stage and (_state.total or not amount):
        with _lock:
            _state.done += amount
            _state.show(_state.stage, _state.done / (_state.total or 1))


def counted(items: Iterable[Item], count: int) -> Iterator[Item]:
    """A pass over `count` items."""
    expect(count)
    for item in items:
        yield item
        advance(1)
