"""A file, a share of one, or a pipe, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import contextlib
import gzip
import importlib
import io
import itertools
import lzma
import os
import queue
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.kernels import parsing
from fastlr.parts import passthrough
from fastlr.runtime import progress
from fastlr.spec import limits
from fastlr.spec.layout import Layout

_PIECE, _PIECES_HELD = 1 << 16, 64
_LONGEST_START = 1 << 20
_PATIENCE = 0.2  # seconds after the first line, for more lines to tell the format by

SAMPLED_ROWS = 1000

_OPENING_BYTES, _SHORT_HEAD, _LONGEST_HEAD = 1 << 16, 1 << 17, 1 << 25
_FEWEST_HEAD_LINES = 32
_WORTH_A_KERNEL = 1 << 14  # bytes
_LINE_BREAK = re.compile(rb"\r\n?|\n")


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
        """The next bytes, or none if nothing comes in time."""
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
        """Yield all bytes, once. It waits only when it has none to give."""
        yield self.start
        while not self.has_ended:
            yield self._until(0, size, bytearray(self._next(None)))


class _Codec(NamedTuple):
    open: Callable[[IO[bytes]], Any]
    errors: tuple[type[Exception], ...] = ()


def zstandard() -> Any:
    """The module, which Python has from 3.14 on."""
    return importlib.import_module(
        f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
    )


def _zstandard() -> _Codec:
    zstd = zstandard()
    any_window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    return _Codec(lambda file: zstd.open(file, options=any_window), (zstd.ZstdError,))


_CODECS: dict[bytes, Callable[[], _Codec]] = {
    rb"\x1f\x8b": lambda: _Codec(gzip.open, (zlib.error,)),
    rb"BZh[1-9]1AY": lambda: _Codec(bz2.open),
    rb"\xfd7zXZ\0": lambda: _Codec(lzma.open, (lzma.LZMAError,)),
    rb"\x28\xb5/\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstandard,  # the second is a skippable frame
}


class Block(NamedTuple):
    text: bytes  # ends with a line break
    first_line: int  # counted from 1 at the start of the source

    def from_line(self, line: int) -> "Block":
        """What is left of it from that line on."""
        if line <= self.first_line:
            return self
        breaks = itertools.islice(_LINE_BREAK.finditer(self.text), line - self.first_line - 1, None)
        return Block(self.text[last.end() :] if (last := next(breaks, None)) else b"", line)

    def lines_at(self, offsets: np.ndarray) -> np.ndarray:
        ends = [found.end() for found in _LINE_BREAK.finditer(self.text)]
        return self.first_line + np.searchsorted(ends, offsets, "right")

    def lines_of(self, rows: int, parse: Callable[[], Sequence[int]]) -> Sequence[int]:
        """Where its rows start. `parse` finds them if not each line is one."""
        is_plain = count_lines(self.text) == rows
        return range(self.first_line, self.first_line + rows) if is_plain else parse()


class Head(NamedTuple):
    lines: list[str]  # each with its line break
    is_all: bool


def count_lines(text: bytes) -> int:
    if len(text) < _WORTH_A_KERNEL:
        return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")
    return parsing.count_lines(np.frombuffer(text, np.uint8))


@dataclass(frozen=True)
class Source:
    """The lines of `path` that begin at an offset from `start` up to `stop`."""

    path: str
    name: str
    start: int = 0
    stop: int | None = None
    partition: tuple[tuple[str, str], ...] = ()  # the key=value folders on its path
    label: str | None = None  # of all its texts, where a folder or a file stands for a class
    members: tuple["Source", ...] = ()  # of a folder that has a text in each file
    pipe: Pipe | None = None
    peeks: bool = False  # it reads only what the pipe began with

    @property
    def magic(self) -> bytes:
        if self.pipe is not None:
            return self.pipe.start[:8]
        with open(self.path, "rb") as file:
            return file.read(8)

    @property
    def stamp(self) -> list[tuple[int, int]]:
        """It changes when one of its files does."""
        return [
            (x.st_size, x.st_mtime_ns) for x in (os.stat(x.path) for x in self.members or [self])
        ]

    @property
    def size(self) -> int:
        """The bytes of its files, or 0 for a pipe."""
        return 0 if self.pipe else sum(size for size, _ in self.stamp)

    @property
    def is_blank(self) -> bool:
        if self.members or self.magic.strip():
            return False
        return not self.pipe.start if self.pipe else os.path.getsize(self.path) <= len(self.magic)

    @property
    def _codec(self) -> _Codec | None:
        magic = self.magic
        return next((codec() for start, codec in _CODECS.items() if re.match(start, magic)), None)

    @property
    def is_compressed(self) -> bool:
        return self._codec is not None

    @cached_property
    def _lines_before(self) -> int:
        if not self.start:
            return 0
        earlier = Source(self.path, self.name, 0, self.start)
        return sum(count_lines(block.text) for block in earlier.blocks(Layout(), 1 << 22))

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line + self._lines_before}: {problem}")

    def places(self, lines: Sequence[int] | np.ndarray) -> dict[str, Any]:
        """The columns that say where rows are. The lines of a folder are its members."""
        if self.members:
            return passthrough.places([self.members[k].name for k in lines], [1] * len(lines))
        return passthrough.places([self.name] * len(lines), np.add(lines, self._lines_before))

    def _bytes(self, size: int) -> Iterator[bytes]:
        if (pipe := self.pipe) is not None:
            whole_lines = pipe.start[: None if pipe.has_ended else pipe.start.rfind(b"\n") + 1]
            yield from [whole_lines or pipe.start] if self.peeks else pipe.chunks(size)
            return
        with open(self.path, "rb") as file:
            codec, told = self._codec, 0
            for chunk in (
                self._inflated(file, codec, size) if codec else self._own_bytes(file, size)
            ):
                if not self.peeks:
                    progress.advance(file.tell() - told)
                    told = file.tell()
                yield chunk

    def _inflated(self, file: IO[bytes], codec: _Codec, size: int) -> Iterator[bytes]:
        damage: tuple[type[Exception], ...] = EOFError, OSError, *codec.errors
        try:
            with codec.open(file) as inner:
                yield from iter(lambda: inner.read(size), b"")
        except damage as error:
            raise InputError(
                f"{self.name}: the compressed data is cut or damaged ({error})"
            ) from error

    def _own_bytes(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        """Yield its share of the file. Chunks end with a line where they can, to save a copy."""

        def line_start(offset: int, reach: int) -> int:
            file.seek(max(offset - 1, 0))
            return offset and offset - 1 + len(file.readline(reach + 1))

        at = line_start(self.start, limits.LONGEST_LINE)
        stop = sys.maxsize if self.stop is None else line_start(self.stop, limits.LONGEST_LINE)
        while at < stop:
            end = min(max(line_start(at + size, size), at + size), stop)
            file.seek(at)
            if not (chunk := file.read(end - at)):
                return
            yield chunk
            at += len(chunk)

    def _transcoded(self, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
        line = 1
        try:
            for text in codecs.iterdecode(chunks, encoding):
                line += text.count("\n")
                yield text.encode()
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line += before.count(b"\n") if isinstance(before, bytes) else 0
            raise self.error(line, f"this is not {encoding}; name the right --encoding") from error

    def chunks(self, layout: Layout, size: int) -> Iterator[bytes]:
        """Yield the bytes as UTF-8. A chunk may end anywhere, even within a character."""
        chunks = self._bytes(size)
        if not layout.is_utf8:
            chunks = self._transcoded(chunks, str(layout.encoding))
        yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        yield from chunks

    def blocks(self, layout: Layout, size: int) -> Iterator[Block]:
        line, waiting = 1, 0
        pending: list[bytes] = []
        for chunk in self.chunks(layout, size):
            end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if waiting + (chunk.find(b"\n") if end else len(chunk)) > limits.LONGEST_LINE:
                raise self.error(line, f"longer than the limit of {limits.LONGEST_LINE >> 20} MiB")
            if end:
                is_whole = end == len(chunk) and not waiting
                text = chunk if is_whole else b"".join([*pending, memoryview(chunk)[:end]])
                yield Block(text, line)
                line, pending, waiting = line + count_lines(text), [], 0
            pending.append(chunk[end:])
            waiting += len(chunk) - end
        if waiting:
            yield Block(b"".join([*pending, b"\n"]), line)

    def not_utf8(self, line: int, error: UnicodeDecodeError) -> InputError:
        """The error for bad bytes in a text that starts on `line`."""
        return self.error(
            line + count_lines(error.object[: error.start]),
            "this is not UTF-8; name the file's encoding with --encoding, "
            "such as latin-1, cp1252 or utf-16",
        )

    def decoded(self, block: Block) -> str:
        try:
            return block.text.decode()
        except UnicodeDecodeError as error:
            raise self.not_utf8(block.first_line, error) from error

    def lines(self, block: Block) -> list[str]:
        """The block's lines, each with its line break."""
        return io.StringIO(self.decoded(block), newline="").readlines()

    @property
    def from_the_top(self) -> "Source":
        return replace(self, start=0, stop=None, peeks=True)

    def opening(self, layout: Layout) -> bytes:
        """The first bytes of the whole file."""
        return next(self.from_the_top.chunks(layout, _OPENING_BYTES))[:_OPENING_BYTES]

    def head(self, layout: Layout, says_enough: Callable[[str], bool]) -> Head:
        """The first lines of the whole file: fewer of them, if the first one `says_enough`."""
        lines: list[str] = []
        source, size = self.from_the_top, 0
        for block in source.blocks(layout, _SHORT_HEAD):
            enough = bool(lines) and len(lines) >= _FEWEST_HEAD_LINES and says_enough(lines[0])
            if enough or len(lines) >= SAMPLED_ROWS or size >= _LONGEST_HEAD:
                return Head(lines[:SAMPLED_ROWS], False)
            lines, size = lines + source.lines(block), size + len(block.text)
        is_all = len(lines) <= SAMPLED_ROWS and (self.pipe is None or self.pipe.has_ended)
        return Head(lines[:SAMPLED_ROWS], is_all)
