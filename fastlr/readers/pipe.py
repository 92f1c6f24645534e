"""A pipe whose bytes are wanted as they arrive."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

_PIECE, _PIECES_HELD = 1 << 16, 64
_LONGEST_START = 1 << 20
_PATIENCE = 0.2  # seconds after the first line, for more lines to tell the format by


class Pipe:
    def __init__(self, stream: Any) -> None:
        self._pieces: queue.Queue[bytes | OSError] = queue.Queue(_PIECES_HELD)
        self.has_ended = False
        # The unbuffered stream has no lock, which a waiting thread would hold at exit.
        unbuffered = getattr(stream, "raw", stream)
        threading.Thread(target=self._pump, args=(unbuffered,), daemon=True).start()

    def _pump(self, stream: Any) -> None:
        try:
            while piece := stream.read(_PIECE):
                self._pieces.put(piece)
            self._pieces.put(b"")
        except OSError as error:
            self._pieces.put(error)

    def _next(self, seconds: float | None) -> bytes:
        """Nothing, if nothing comes in time."""
        with contextlib.suppress(queue.Empty):
            if isinstance(piece := self._pieces.get(timeout=seconds), OSError):
                raise piece
            self.has_ended = not piece
            return piece
        return b""

    def _until(self, deadline: float, size: int, found: bytearray) -> bytes:
        while len(found) < size and not self.has_ended:
            if not (piece := self._next(max(deadline - time.monotonic(), 0))):
                break
            found += piece
        return bytes(found)

    @cached_property
    def start(self) -> bytes:
        """The first line that is not blank, and what comes soon after it."""
        found = bytearray()
        while not (self.has_ended or b"\n" in found.lstrip() or len(found) >= _LONGEST_START):
            found += self._next(None)
        return self._until(time.monotonic() + _PATIENCE, _LONGEST_START, found)

    def chunks(self, size: int) -> Iterator[bytes]:
        """All bytes, once. It waits only when it has none to give."""
        yield self.start
        while not self.has_ended:
            yield self._until(0, size, bytearray(self._next(None)))
