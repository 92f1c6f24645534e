"""Reading a pipe on a thread of its own, so that a line can be answered as it arrives."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fastlr.errors import InputError

_LONGEST_START = 1 << 20
_PATIENCE = 0.2  # seconds after the first line, for more lines to tell the format by
_PIECE, _PIECES_HELD = 1 << 16, 64


class Pipe:
    """Bytes that come once. Unless it is `steady`, it gives what it has as soon as it has any."""

    def __init__(self, pieces: Iterator[bytes], *, steady: bool) -> None:
        self._pieces: queue.Queue[bytes | Exception] = queue.Queue(_PIECES_HELD)
        self._is_steady, self._held, self._is_begun = steady, bytearray(), False
        self.has_ended = False
        threading.Thread(target=self._pump, args=(pieces,), daemon=True).start()

    @staticmethod
    def of(stream: Any, *, steady: bool) -> "Pipe":
        # The unbuffered stream has no lock, which a waiting thread would hold at exit.
        unbuffered = getattr(stream, "raw", stream)
        return Pipe(iter(lambda: unbuffered.read(_PIECE), b""), steady=steady)

    def _pump(self, pieces: Iterator[bytes]) -> None:
        try:
            for piece in pieces:
                self._pieces.put(piece)
            self._pieces.put(b"")
        except (OSError, InputError) as error:
            self._pieces.put(error)

    def _wait(self, seconds: float | None) -> bool:
        """Hold the next bytes, if they come in time."""
        with contextlib.suppress(queue.Empty):
            if isinstance(piece := self._pieces.get(timeout=seconds), Exception):
                raise piece
            self._held += piece
            self.has_ended = not piece
            return not self.has_ended
        return False

    def _take(self, size: int, deadline: float) -> bytes:
        held = self._held
        while len(held) < size and not self.has_ended:
            if not self._wait(None if self._is_steady else max(deadline - time.monotonic(), 0)):
                break
        taken = bytes(memoryview(held)[:size])
        del held[:size]
        return taken

    @cached_property
    def start(self) -> bytes:
        """The first line that is not blank, and what comes soon after it."""
        held = self._held
        while not (self.has_ended or b"\n" in held.lstrip() or len(held) >= _LONGEST_START):
            self._wait(None)
        return self._take(_LONGEST_START, time.monotonic() + _PATIENCE)

    def read(self, size: int = _PIECE) -> bytes:
        """Return the next bytes, from the very first on; none at the end."""
        if not self._is_begun:
            start, self._is_begun = self.start, True
            self._held[:0] = start
        if not (self._held or self.has_ended):
            self._wait(None)
        return self._take(size, 0)
