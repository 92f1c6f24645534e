"""Reading compressed files, which are told by their first bytes."""

import bz2
import functools
import gzip
import importlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import IO, NamedTuple, cast

Open = Callable[[IO[bytes]], io.BufferedIOBase]

_PIECE = 1 << 16


class Codec(NamedTuple):
    suffix: str
    open: Open
    errors: tuple[type[Exception], ...] = ()
    open_exactly: Open | None = None  # gives all that comes before damage


class _Streams(io.RawIOBase):
    """Compressed streams one after another, with any zeros between them. Python's own readers take
    padding or damage after a stream for the end of the file."""

    def __init__(
        self, file: IO[bytes], start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
    ) -> None:
        self._file, self._start, self._stream = file, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, out: memoryview) -> int:  # type: ignore[override]
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._file.read(_PIECE)):
                        return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (data := self._file.read(_PIECE)):
                raise EOFError("it ends within a stream")
            if found := self._stream.decompress(data, len(out)):
                out[: len(found)] = found
                return len(found)


def _streams(start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> Open:
    return lambda file: io.BufferedReader(_Streams(file, start))


def zstandard() -> ModuleType:
    """Import the module, which Python has from 3.14 on."""
    return importlib.import_module(
        f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
    )


def _gzip() -> Codec:
    from isal import igzip, isal_zlib

    errors = cast(type[Exception], isal_zlib.error), zlib.error
    return Codec(".gz", igzip.open, errors, gzip.open)


@functools.cache
def _zstandard() -> Codec:
    zstd = zstandard()
    any_window = {zstd.DecompressionParameter.window_log_max: 31}
    start = functools.partial(zstd.ZstdDecompressor, options=any_window)
    return Codec(".zst", _streams(start), (zstd.ZstdError,))


_CODECS: dict[bytes, Callable[[], Codec]] = {
    rb"\x1f\x8b": _gzip,
    rb"BZh[1-9](1AY|\x17rE)": lambda: Codec(".bz2", _streams(bz2.BZ2Decompressor)),
    rb"\xfd7zXZ\0": lambda: Codec(".xz", _streams(lzma.LZMADecompressor), (lzma.LZMAError,)),
    rb"\x28\xb5/\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstandard,  # the second is a skippable frame
}


def codec_of(magic: bytes) -> Codec | None:
    return next((codec() for start, codec in _CODECS.items() if re.match(start, magic)), None)
