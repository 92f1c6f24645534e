"""Hash functions, and rows of hashed features. Saved models depend on every constant here."""

import numpy as np

from fastlr.runtime.jit import helper, kernel
from fastlr.settings.limits import HASHED_FEATURES, SPARE_HASH_BITS

BUCKETS = HASHED_FEATURES
SEED = np.uint64(0xCBF29CE484222325)  # FNV-1a's basis and prime

_SPARE_BITS = np.uint64(SPARE_HASH_BITS)
PRIME = np.uint64(0x100000001B3)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@helper
def extended(running: np.uint64, byte: int) -> np.uint64:
    return (running ^ np.uint64(byte)) * PRIME


@helper
def mixed(running: np.uint64) -> np.uint64:
    return (running ^ running >> np.uint64(32)) * _MIXER


@helper
def bucket_of(running: np.uint64) -> int:
    return np.int64(mixed(running) >> _SPARE_BITS)


@helper
def home_of(hashed: np.uint64, table: np.ndarray) -> np.uint64:
    return hashed * _MIXER >> np.uint64(32) & np.uint64(len(table) - 1)


@helper
def place_of(hashed: np.uint64, table: np.ndarray) -> np.uint64:
    """Where a table of hashes has this one, or else an empty place for it, which holds 0."""
    place = home_of(hashed, table)
    while table[place] and table[place] != hashed:
        place = place + np.uint64(1) & np.uint64(len(table) - 1)
    return place


@helper
def merge_repeats(
    indices: np.ndarray, values: np.ndarray, start: int, stop: int, slots: np.ndarray
) -> int:
    """Add up the values of equal indices from `start` to `stop`, and return where they now end.

    `slots` is room for a hash table of places: a power of two of them, and more than a row has.
    """
    size, filled = 64, start
    while size < min(4 * (stop - start), len(slots)):
        size *= 2
    for slot in range(size):
        slots[slot] = 0
    for k in range(start, stop):
        index, value = indices[np.uint64(k)], values[np.uint64(k)]
        slot = bucket_of(np.uint64(index)) & (size - 1)
        place = slots[np.uint64(slot)] - 1
        while place >= start and indices[np.uint64(place)] != index:
            slot = (slot + 1) & (size - 1)
            place = slots[np.uint64(slot)] - 1
        if place >= start:
            values[np.uint64(place)] += value
        else:
            indices[np.uint64(filled)], values[np.uint64(filled)] = index, value
            filled += 1
            slots[np.uint64(slot)] = filled
    return filled


def _tables() -> np.ndarray:
    """CRC-32 tables for eight bytes at a time. Row k is for a byte that k more follow."""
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
