"""A file, a share of one, or a pipe, as blocks of whole lines in UTF-8."""

import codecs
import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, NamedTuple, cast

import numpy as np

from fastlr.errors import BadRow, InputError
from fastlr.parse import numbers_kernel
from fastlr.parse.spans import Spans
from fastlr.parts import passthrough
from fastlr.parts.columns import Array, Strings
from fastlr.read.compression import Codec, codec_of
from fastlr.read.pipe import Pipe
from fastlr.runtime import progress
from fastlr.settings import limits
from fastlr.settings.layout import Layout

_PIECE = 1 << 16

# The first bytes of the formats that are no text. Arrow has a file format and a stream format.
PARQUET, ZIP, ARROW = b"PAR1", b"PK\x03\x04", (b"ARROW1\0", b"\xff\xff\xff\xff")
BINARY = PARQUET, ZIP, *ARROW
SAMPLED_ROWS = 1000
_SMALLEST_PIECE = 1 << 12

OPENING_BYTES, _SHORT_HEAD, _LONGEST_HEAD = 1 << 16, 1 << 17, 1 << 25
_FEWEST_HEAD_LINES = 32
_SMALL_FILE, _MOST_HELD = 1 << 20, 8  # bytes; times as many of text
_EMPTY_FRAME = 256  # the most bytes that a compressor writes for nothing, with a file name
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE, codecs.BOM_LE, codecs.BOM_BE
_WORTH_A_KERNEL = 1 << 14  # bytes
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
NOT_UTF8 = (
    "this is not UTF-8; name the file's encoding with --encoding, such as latin-1, cp1252 or utf-16"
)
_QUOTED = re.compile(rb'"[^"]*+"?')
# Every parser ends lines at LF. A file that ends them at CR has the two swapped as it is read.
SWAPPED_BREAKS = bytes.maketrans(b"\r\n", b"\n\r")


class Block(NamedTuple):
    text: bytes  # ends with LF
    first_line: int  # counted from 1 at the start of the source

    def from_line(self, line: int) -> "Block":
        """Return what is left of it from that line on."""
        if line <= self.first_line:
            return self
        breaks = itertools.islice(re.finditer(b"\n", self.text), line - self.first_line - 1, None)
        return Block(self.text[last.end() :] if (last := next(breaks, None)) else b"", line)

    def line_edges(self) -> np.ndarray:
        """Return where each line starts, and where the last ends."""
        return np.append(0, np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord("\n")) + 1)

    def run(self, edges: np.ndarray, start: int, stop: int) -> "Block":
        """Return its lines from `start` up to `stop`, counted from 0, given its `line_edges`."""
        return Block(self.text[edges[start] : edges[stop]], self.first_line + start)

    def single_lines(self, numbers: np.ndarray) -> Iterator["Block"]:
        """Yield each of these lines, counted from 0, as a block of its own."""
        edges = self.line_edges()
        return (self.run(edges, k, k + 1) for k in numbers.tolist())

    def lines_at(self, offsets: np.ndarray) -> np.ndarray:
        return self.first_line + np.searchsorted(self.line_edges()[1:], offsets, "right")

    def verbatim(self, lines: Any, next_lines: Any = None) -> Array:
        """Return the rows that start on these lines, as Arrow strings. Each is one line, or ends
        before its `next_lines`."""
        text, edges = np.frombuffer(self.text, np.uint8), self.line_edges()
        if len(lines) == len(edges) - 1:
            return Strings(edges, text).to_arrow()
        firsts = np.array(lines, np.int64) - self.first_line
        ends = firsts + 1 if next_lines is None else np.array(next_lines, int) - self.first_line
        return Spans(text, edges[firsts], edges[ends]).gathered().to_arrow()


class Head(NamedTuple):
    lines: list[str]  # each with its line break
    is_all: bool


def count_lines(text: bytes) -> int:
    if len(text) < _WORTH_A_KERNEL:
        return text.count(b"\n")
    return numbers_kernel.count_lines(np.frombuffer(text, np.uint8))


def _ends_lines_with_cr(start: bytes) -> bool:
    """Return whether the first line ends in CR alone, and LF occurs only within quotes."""
    first_line = start[: start.find(b"\n") + 1 or None]
    return b"\r" in first_line.rstrip(b"\r\n") and b"\n" not in _QUOTED.sub(b"", start)


@dataclass(frozen=True)
class Source:
    """The lines of `path` that begin at an offset from `start` up to `stop`."""

    path: str
    name: str
    start: int = 0
    stop: int | None = None
    partition: tuple[tuple[str, str], ...] = ()  # the key=value folders on its path
    label: str | None = None  # of all its texts, where a folder or a file stands for a class
    path_label: str | None = None  # of all its rows, whatever labels they have themselves
    members: tuple["Source", ...] = ()  # of a folder that has a text in each file
    schema: Any = None  # Arrow's, of a table whose older files may lack some columns
    pipe: Pipe | None = None
    content: bytes | None = None  # all its text, if that is held; see `held`
    skips_bad_rows: bool = False
    peeks: bool = False  # it reads only what the pipe began with
    meter: list[float] = field(default_factory=lambda: [0], compare=False)  # bytes read so far

    @cached_property
    def magic(self) -> bytes:
        if self.pipe is not None:
            return self.pipe.start[:8]
        if self.content is not None:
            return self.content[:8]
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
        if self.pipe is not None:
            return not self.pipe.start
        with contextlib.suppress(InputError):  # damage is named when the file is read
            is_tiny = not self.members and self.size <= _EMPTY_FRAME
            return is_tiny and not any(map(bytes.strip, self.from_the_top.raw_chunks(_PIECE)))
        return False

    @property
    def is_compressed(self) -> bool:
        return not self.members and codec_of(self.magic) is not None

    @property
    def compression(self) -> str:
        """Its usual suffix, or "" for none."""
        return "" if self.members or (codec := codec_of(self.magic)) is None else codec.suffix

    def held(self) -> "Source":
        """Return a small file of text with its content, which is then decompressed only once,
        however often its start is looked at."""
        if self.members or self.size > _SMALL_FILE:
            return self
        pieces = list(itertools.islice(self.raw_chunks(_SMALL_FILE), _MOST_HELD + 1))
        content = b"".join(pieces)
        if len(pieces) > _MOST_HELD or content.startswith(BINARY):
            self.advance(-self.meter[0])
            return self
        return replace(self, content=content)

    @property
    def byte_order_mark(self) -> bytes:
        start = next(self.from_the_top.raw_chunks(8), b"")
        return next((mark for mark in _MARKS if start.startswith(mark)), b"")

    @cached_property
    def _lines_before(self) -> int:
        if not self.start:
            return 0
        earlier = Source(self.path, self.name, 0, self.start)
        return sum(count_lines(block.text) for block in earlier.blocks(Layout(), 1 << 22))

    def error(self, line: int, problem: str) -> BadRow:
        return BadRow(f"{self.name}, line {line + self._lines_before}: {problem}", problem, line)

    def changed(self) -> InputError:
        return InputError(f"{self.name} changed while it was being read; run this again on a copy")

    def places(self, lines: Sequence[int] | np.ndarray) -> dict[str, object]:
        """Return the columns that say where rows are. The lines of a folder are its members."""
        if self.members:
            return passthrough.places([self.members[k].name for k in lines], [1] * len(lines))
        return passthrough.places([self.name] * len(lines), np.add(lines, self._lines_before))

    def raw_chunks(self, size: int) -> Iterator[bytes]:
        if (pipe := self.pipe) is not None:
            whole_lines = pipe.start[: None if pipe.has_ended else pipe.start.rfind(b"\n") + 1]
            yield from (
                [whole_lines or pipe.start] if self.peeks else iter(lambda: pipe.read(size), b"")
            )
            return
        if (content := self.content) is not None:
            yield from (content[at : at + size] for at in range(0, len(content), size))
            return
        with open(self.path, "rb") as file:
            codec, told, seen = codec_of(self.magic), 0, os.fstat(file.fileno())
            chunks = _inflated(self, file, codec, size) if codec else _own_bytes(self, file, size)
            for chunk in itertools.chain(chunks, [b""]):
                before, seen = seen, os.fstat(file.fileno())
                if seen.st_size < before.st_size:  # a file that grows, as a log does, loses no row
                    raise self.changed()
                self.advance(file.tell() - told)
                told = file.tell()
                if chunk:
                    yield chunk

    def advance(self, size: float) -> None:
        """Report that so many more bytes of the file were read."""
        if not self.peeks:
            progress.advance(size)
            self.meter[0] += size

    def decompressed(self) -> "Source":
        """Return a compressed pipe as a plain one."""
        codec = codec_of(self.magic)
        assert self.pipe is not None and codec is not None
        pieces = _inflated(self, cast(IO[bytes], self.pipe), codec, _PIECE)
        return replace(self, pipe=Pipe(pieces, steady=True))

    def ends_lines_with_cr(self, layout: Layout) -> bool:
        return _ends_lines_with_cr(_start(self, layout))

    def chunks(self, layout: Layout, size: int) -> Iterator[bytes]:
        """Yield the bytes as UTF-8. A chunk may end anywhere, even within a character."""
        chunks = _utf8(self, layout, size)
        first = next(chunks)
        may_swap = size < OPENING_BYTES or b"\r" in first  # or a second read would find no CR
        swaps = may_swap and self.ends_lines_with_cr(layout)
        chunks = itertools.chain([first], chunks)
        return (chunk.translate(SWAPPED_BREAKS) for chunk in chunks) if swaps else chunks

    def blocks(self, layout: Layout, size: int) -> Iterator[Block]:
        line, waiting = 1, 0
        pending: list[bytes] = []
        for chunk in self.chunks(layout, size):
            end = chunk.rfind(b"\n") + 1
            if waiting + (chunk.find(b"\n") if end else len(chunk)) > limits.LONGEST_LINE:
                raise self.error(line, f"longer than the limit of {limits.LONGEST_LINE >> 20} MiB")
            if end:
                is_whole = end == len(chunk) and not waiting
                text = chunk if is_whole else b"".join([*pending, memoryview(chunk)[:end]])
                pending, waiting = [], 0
                yield Block(text, line)
                line += count_lines(text)
            pending.append(chunk[end:])
            waiting += len(chunk) - end
        if waiting:
            yield Block(b"".join([*pending, b"\n"]), line)

    def not_utf8(self, line: int, error: UnicodeDecodeError) -> InputError:
        """Return the error for bad bytes in a text that starts on `line`."""
        return self.error(line + count_lines(error.object[: error.start]), NOT_UTF8)

    def decoded(self, block: Block) -> str:
        try:
            return block.text.decode()
        except UnicodeDecodeError as error:
            raise self.not_utf8(block.first_line, error) from error

    def lines(self, block: Block) -> list[str]:
        """Return the block's lines, each with its line break."""
        errors = "surrogateescape" if self.skips_bad_rows else "strict"
        try:
            return [line.decode(errors=errors) for line in io.BytesIO(block.text)]
        except UnicodeDecodeError:
            self.decoded(block)  # which names the line
            raise

    def is_garbled(self, text: str) -> bool:
        """Return whether some text from `lines` stands for bytes that are not UTF-8."""
        return self.skips_bad_rows and not text.isascii() and bool(_ESCAPED_BYTE.search(text))

    @cached_property
    def from_the_top(self) -> "Source":
        return replace(self, start=0, stop=None, peeks=True)

    def opening(self, layout: Layout) -> bytes:
        """Return the first bytes of the whole file."""
        start = _start(self, layout)
        return start.translate(SWAPPED_BREAKS) if _ends_lines_with_cr(start) else start

    def head(self, layout: Layout, says_enough: Callable[[str], bool]) -> Head:
        """Return the first lines of the whole file: fewer of them, if the first one
        `says_enough`."""
        lines: list[str] = []
        source, size = self.from_the_top, 0
        for block in source.blocks(layout, _SHORT_HEAD):
            enough = bool(lines) and len(lines) >= _FEWEST_HEAD_LINES and says_enough(lines[0])
            if enough or len(lines) >= SAMPLED_ROWS or size >= _LONGEST_HEAD:
                return Head(lines[:SAMPLED_ROWS], False)
            lines, size = lines + source.lines(block), size + len(block.text)
        is_all = len(lines) <= SAMPLED_ROWS and (self.pipe is None or self.pipe.has_ended)
        return Head(lines[:SAMPLED_ROWS], is_all)


def _inflated(source: Source, file: IO[bytes], codec: Codec, size: int) -> Iterator[bytes]:
    damage: tuple[type[Exception], ...] = EOFError, OSError, *codec.errors
    try:
        with codec.open(file) as inner:
            yield from iter(lambda: inner.read(size), b"")
    except damage as error:
        problem = f"the compressed data is cut or damaged ({error})"
        if source.pipe is not None:
            raise InputError(f"{source.name}: {problem}") from error
        line = 1
        with open(source.path, "rb") as again, contextlib.suppress(*damage):
            inner = (codec.open_exactly or codec.open)(again)
            while piece := inner.read1(_SMALLEST_PIECE):  # a step that fails gives nothing
                line += piece.count(b"\n")
        raise source.error(line, problem) from error


def _own_bytes(source: Source, file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield its share of the file. Chunks end with a line where they can, to save a copy."""

    def line_start(offset: int, reach: int) -> int:
        file.seek(max(offset - 1, 0))
        return offset and offset - 1 + len(file.readline(reach + 1))

    at = line_start(source.start, limits.LONGEST_LINE)
    stop = sys.maxsize if source.stop is None else line_start(source.stop, limits.LONGEST_LINE)
    while at < stop:
        end = min(max(line_start(at + size, size), at + size), stop)
        file.seek(at)
        if not (chunk := file.read(end - at)):
            return
        yield chunk
        at += len(chunk)


def _transcoded(source: Source, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            yield text.encode()
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        line += before.count(b"\n") if isinstance(before, bytes) else 0
        raise source.error(line, f"this is not {encoding}; name the right --encoding") from error


def _utf8(source: Source, layout: Layout, size: int) -> Iterator[bytes]:
    chunks = source.raw_chunks(size)
    if not layout.is_utf8:
        chunks = _transcoded(source, chunks, str(layout.encoding))
    yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    yield from chunks


def _start(source: Source, layout: Layout) -> bytes:
    return next(_utf8(source.from_the_top, layout, OPENING_BYTES))[:OPENING_BYTES]
