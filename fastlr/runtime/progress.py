"""How far a pass over the rows has come. The command shows it; in the library nobody listens.

A pass says how much it will do, and then how much it has done. It counts only within a `stage`,
which gives it a name. Any thread may report.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from fastlr.settings.checks import size_in_words

Item = TypeVar("Item")
Show = Callable[[str, float, str], None]


@dataclass
class _State:
    show: Show | None = None
    stage: str = ""
    total: float = 0
    done: float = 0
    is_in_bytes: bool = False
    encoded: int = 0  # texts, in this pass
    to_encode: int = 0  # of those that have been read


_state, _lock = _State(), threading.Lock()


@contextlib.contextmanager
def shown(show: Show | None) -> Iterator[None]:
    """Call `show` with the stage, the share of its pass that is done, and any amount in words."""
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


def expect(total: float, *, in_bytes: bool = False) -> None:
    """Start a pass. A `total` of 0 is unknown."""
    _state.total = _state.done = _state.encoded = _state.to_encode = 0
    advance(0)
    _state.total, _state.is_in_bytes = total, in_bytes


def advance(amount: float) -> None:
    if _state.show is not None and _state.stage and (_state.total or not amount):
        with _lock:
            _state.done += amount
            done, total = _state.done, _state.total
            words = f"{size_in_words(done)} of {size_in_words(total)}" if total else ""
            words = words if _state.is_in_bytes else ""
            tally = f"{_state.encoded:,} texts encoded" if _state.encoded else ""
            remark = ", ".join(filter(None, [words, tally]))
            done *= _state.encoded / _state.to_encode if _state.to_encode else 1
            _state.show(_state.stage, done / (total or 1), remark)


def count_encoded(texts: int, waiting: int = 0) -> None:
    """Count the texts that are encoded. An encoder is so slow that what has been read is far from
    done."""
    if _state.show is not None:
        with _lock:
            _state.encoded += texts
            _state.to_encode += waiting
        advance(0)


def counted(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yield a pass over `count` items."""
    expect(count)
    for item in items:
        yield item
        advance(1)
