"""One output file: the checks that it harms no input, its lock, and its compression."""

import bz2
import contextlib
import fnmatch
import io
import lzma
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, cast

from fastlr.errors import InputError
from fastlr.read.compression import zstandard
from fastlr.read.patterns import all_files, expanded
from fastlr.runtime.atomic import is_stream, locked, replacing

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")
_GZIP_LEVEL = 2  # of 3, which is no smaller on text


def _gzip(file: BinaryIO, threads: int) -> object:
    from isal import igzip, igzip_threaded

    if threads:
        return igzip_threaded.open(file, "wb", _GZIP_LEVEL, threads=threads)
    return igzip.IGzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)


def _zstandard(file: BinaryIO, threads: int) -> object:
    names = zstandard().CompressionParameter
    options = {names.checksum_flag: 1, names.nb_workers: min(threads, names.nb_workers.bounds()[1])}
    (out := zstandard().open(file, "wb", options=options)).write(b"")  # or no rows are no frame
    return out


_COMPRESSORS: dict[str, Callable[[BinaryIO, int], object]] = {
    ".gz": _gzip,
    ".bz2": lambda file, _: bz2.BZ2File(file, "wb"),
    ".xz": lambda file, _: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
    **dict.fromkeys([".zst", ".zstd"], _zstandard),
}


def compressed(file: BinaryIO, suffix: str, threads: int = 0) -> AbstractContextManager[BinaryIO]:
    """Write to `file` with the compression that `suffix` names, if any: on so many threads, or with
    0 on the caller's."""
    if suffix not in _COMPRESSORS:
        return contextlib.nullcontext(file)
    return cast(BinaryIO, _COMPRESSORS[suffix](file, threads))


def _suffixes(path: str) -> tuple[str, str]:
    """Return the suffix of the format, and that of any compression."""
    stem, last = os.path.splitext("x" + os.path.basename(path).lower())
    return (os.path.splitext(stem)[1], last) if last in _COMPRESSORS else (last, "")


def format_suffix(path: str) -> str:
    return _suffixes(path)[0]


def compression_suffix(path: str) -> str:
    return _suffixes(path)[1]


def is_folder(path: str) -> bool:
    return path != "-" and (path.endswith(("/", os.sep)) or os.path.isdir(path))


def _is_written_in_place(path: str) -> bool:
    return path == "-" or bool(_DESCRIPTOR.fullmatch(path)) or is_stream(path)


def _opened(path: str) -> AbstractContextManager[BinaryIO]:
    if path == "-":
        return contextlib.nullcontext(sys.stdout.buffer)
    # The shell may have opened a descriptor to add to a file.
    return open(path, "ab") if _is_written_in_place(path) else replacing(path)


@contextlib.contextmanager
def writing(path: str, threads: int = 1) -> Iterator[BinaryIO]:
    """Yield a file that appears once it is whole, compressed as its name says. `-` is standard
    output."""
    with _opened(path) as file, compressed(file, compression_suffix(path), threads) as out:
        yield out


def write_now(out: BinaryIO, content: bytes | memoryview) -> None:
    """Write some rows, whose reader may be waiting for them unless they are compressed."""
    out.write(content)
    if type(out) is io.BufferedWriter:
        out.flush()


def _status(path: str, stream: object) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the stream may be no file
        return os.stat(cast(BinaryIO, stream).fileno() if path == "-" else path)
    return None


def _is_an_input(path: str, inputs: Sequence[str]) -> bool:
    if (own := _status(path, sys.stdout)) is None or not stat.S_ISREG(own.st_mode):
        return False
    others = filter(None, (_status(other, sys.stdin) for other in all_files(inputs)))
    return any(os.path.samestat(own, other) for other in others)


def input_folder_around(path: str, inputs: Sequence[str]) -> str | None:
    """Return the input folder that `path` is, or lies in."""
    own = Path(path).resolve()
    folders = filter(os.path.isdir, expanded(inputs))
    return next((x for x in folders if own.is_relative_to(Path(x).resolve())), None)


def _is_matched(path: str, pattern: str) -> bool:
    path, pattern = os.path.abspath(path), os.path.abspath(os.path.expanduser(pattern))
    if "**" in pattern:
        return fnmatch.fnmatch(path, pattern.replace(f"**{os.sep}", "*"))
    return Path(path).match(pattern)


def check_output(path: str, inputs: Sequence[str]) -> None:
    """Refuse an output that cannot be written or is an input, before any work is done."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not path:
        raise InputError(f"{path} is a folder; name a file to write")
    if not os.path.isdir(folder):
        raise InputError(f"{path}: the folder {folder} does not exist")
    needed = [path] if _is_written_in_place(path) else [path, folder]
    if path != "-" and not all(os.access(x, os.W_OK) for x in filter(os.path.exists, needed)):
        raise InputError(f"{path}: no permission to write here")
    if _is_an_input(path, inputs):
        name = "standard output" if path == "-" else path
        raise InputError(f"{name} is also an input, and would be lost; name another file to write")


def check_results(path: str, inputs: Sequence[str]) -> None:
    """Refuse rows in a place where the next run would read them as data."""
    if _is_written_in_place(path):
        return
    patterns = (pattern for pattern in inputs if _is_matched(path, pattern))
    if around := input_folder_around(path, inputs) or next(patterns, None):
        raise InputError(f"{path} is within the input {around}; name a file outside it")


@contextlib.contextmanager
def claimed(path: str, inputs: Sequence[str]) -> Iterator[None]:
    """Check an output, and keep other runs from it."""
    check_output(path, inputs)
    with contextlib.nullcontext() if _is_written_in_place(path) else locked(path, waits=False):
        yield
