"""A file, a share of one, or standard input, as blocks of whole lines in UTF-8."""

import bz2
import codecs
import contextlib
import glob
import gzip
import io
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.spec import limits
from fastlr.spec.layout import Layout


def _zstandard(path: str) -> Any:
    import pyarrow as pa

    return pa.input_stream(path, compression="zstd")


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"(\xb5/\xfd": _zstandard,
}
_OPENERS.update({b"BZh%d1AY" % level: bz2.open for level in range(1, 9)})


class Block(NamedTuple):
    text: bytes  # ends with a line break
    first_line: int  # counted from 1 at the start of the source


def count_lines(text: bytes) -> int:
    codes = np.frombuffer(text, np.uint8)
    lines = np.count_nonzero(codes == ord("\n"))
    if b"\r" in text:
        lines += text.count(b"\r") - text.count(b"\r\n")
    return int(lines)


@dataclass(frozen=True)
class Source:
    """The lines of `path` that begin at an offset from `start` up to `stop`."""

    path: str
    name: str
    start: int = 0
    stop: int | None = None

    @property
    def magic(self) -> bytes:
        with open(self.path, "rb") as file:
            return file.read(8)

    @property
    def is_blank(self) -> bool:
        return not self.magic.strip() and os.path.getsize(self.path) <= len(self.magic)

    @property
    def is_compressed(self) -> bool:
        return self.magic.startswith(tuple(_OPENERS))

    def error(self, line: int, problem: str) -> InputError:
        if self.start:
            earlier = Source(self.path, self.name, 0, self.start)
            line += sum(count_lines(block.text) for block in earlier.blocks(Layout(), 1 << 22))
        return InputError(f"{self.name}, line {line}: {problem}")

    def _chunks(self, size: int) -> Iterator[bytes]:
        magic = self.magic
        opener = next((o for prefix, o in _OPENERS.items() if magic.startswith(prefix)), None)
        try:
            with opener(self.path) if opener else open(self.path, "rb") as file:
                yield from self._own_bytes(file, size)
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if opener is None:
                raise
            raise InputError(
                f"{self.name}: the compressed data is cut or damaged ({error})"
            ) from error

    def _own_bytes(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        if self.stop is None:
            yield from iter(lambda: file.read(size), b"")
            return
        edges = []
        for offset in self.start, self.stop:
            file.seek(max(offset - 1, 0))
            edges.append(offset and offset - 1 + len(file.readline(limits.LONGEST_LINE + 1)))
        file.seek(edges[0])
        for at in range(edges[0], edges[1], size):
            yield file.read(min(size, edges[1] - at))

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

    def blocks(self, layout: Layout, size: int) -> Iterator[Block]:
        chunks = self._chunks(size)
        if not layout.is_utf8:
            chunks = self._transcoded(chunks, str(layout.encoding))
        line, waiting = 1, 0
        pending: list[bytes] = []
        for number, chunk in enumerate(chunks):
            if number == 0:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
            end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if waiting + (chunk.find(b"\n") if end else len(chunk)) > limits.LONGEST_LINE:
                raise self.error(line, f"longer than the limit of {limits.LONGEST_LINE >> 20} MiB")
            if end:
                text = b"".join([*pending, memoryview(chunk)[:end]])
                yield Block(text, line)
                line, pending, waiting = line + count_lines(text), [], 0
            pending.append(chunk[end:])
            waiting += len(chunk) - end
        if waiting:
            yield Block(b"".join([*pending, b"\n"]), line)

    def lines(self, layout: Layout) -> Iterator[str]:
        """Each with its line break."""
        for text, line in self.blocks(layout, 1 << 20):
            try:
                yield from io.StringIO(text.decode(), newline="")
            except UnicodeDecodeError as error:
                raise self.error(
                    line + count_lines(text[: error.start]),
                    "this is not UTF-8; name the file's encoding with --encoding, "
                    "such as latin-1, cp1252 or utf-16",
                ) from error


def expand(patterns: Iterable[str]) -> list[str]:
    paths = []
    for pattern in patterns:
        found = [pattern] if pattern == "-" or os.path.exists(pattern) else glob.glob(pattern)
        if not found:
            raise InputError(f"{pattern}: no such file")
        paths += sorted(found)
    if folders := [path for path in paths if os.path.isdir(path)]:
        raise InputError(f"{folders[0]} is a folder: name its files, as in '{folders[0]}/*'")
    return paths


@contextlib.contextmanager
def opened(patterns: Iterable[str]) -> Iterator[list[Source]]:
    """A pipe is first copied to a temporary file, because readers look at a file's start twice."""
    with contextlib.ExitStack() as stack:
        sources = []
        for path in expand(patterns):
            if path != "-" and os.path.isfile(path):
                sources.append(Source(path, path))
                continue
            copy = os.path.join(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="fastlr-")), "in"
            )
            pipe = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            with open(copy, "wb") as file:
                shutil.copyfileobj(pipe, file)
            sources.append(Source(copy, "standard input" if path == "-" else path))
        yield sources
