"""CRC-32, as zlib computes it, of each of many strings."""

import numpy as np

from fastlr.runtime.jit import kernel


def _tables() -> np.ndarray:
    """Row k is for a byte that k more bytes follow, so that eight can be taken at a time."""
    tables = np.zeros((8, 256), np.uint32)
    sums = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            sums = (sums >> 1) ^ (sums & 1) * np.uint32(0xEDB88320)
        table[:] = sums
    return tables


_TABLES = _tables()


@kernel
def crc32(utf8: np.ndarray, indptr: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        at, stop, crc = indptr[row], indptr[row + 1], np.uint32(0xFFFFFFFF)
        while at + 8 <= stop:
            before, crc = np.int64(crc), np.uint32(0)
            for k in range(8):
                crc ^= _TABLES[7 - k, np.uint8(utf8[np.uint64(at + k)] ^ before >> 8 * k)]
            at += 8
        for k in range(at, stop):
            crc = _TABLES[0, np.uint8(utf8[np.uint64(k)] ^ crc)] ^ np.uint32(crc >> 8)
        out[row] = ~crc
