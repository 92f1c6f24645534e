"""Packing a cache's arrays with no loss: indices in three bytes, and common values in one."""

import numpy as np

from fastlr.kernels.simd import BYTES, bits_of, bytes_at, low_bits, lowest_bit, word_at
from fastlr.runtime.jit import kernel

ESCAPE = 255  # the code of a value that is not in the palette
SLOTS = 1 << 12
_MIXER = np.uint32(0x9E3779B1)
_SHIFT = np.uint32(33 - SLOTS.bit_length())


def slots_of(bits: np.ndarray) -> np.ndarray:
    return bits * _MIXER >> _SHIFT


@kernel
def pack_indices(indices: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(indices)):
        for byte in range(3):
            out[3 * k + byte] = indices[k] >> 8 * byte


@kernel
def unpack_indices(packed: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] = packed[3 * k] | packed[3 * k + 1] << 8 | packed[3 * k + 2] << 16


@kernel
def pack_values(
    bits: np.ndarray, palette: np.ndarray, slots: np.ndarray, codes: np.ndarray, rest: np.ndarray
) -> int:
    """Give each value its place in `palette`, which the hash table `slots` has, or else ESCAPE and
    a place in `rest`. Returns how many are there."""
    count = np.uint64(0)
    for k in range(len(bits)):
        code = slots[np.uint32(np.uint32(bits[k] * _MIXER) >> _SHIFT)]
        is_other = (palette[code] != bits[k]) | (code == ESCAPE)
        codes[k], rest[count] = code | ESCAPE * is_other, bits[k]
        count += np.uint64(is_other)
    return np.int64(count)


@kernel
def unpack_values(
    codes: np.ndarray, palette: np.ndarray, rest: np.ndarray, out: np.ndarray
) -> None:
    """`rest` is bytes, with eight to spare."""
    at = 0
    for first in range(0, len(out), BYTES):
        for k in range(np.uint64(first), np.uint64(min(first + BYTES, len(out)))):
            out[k] = palette[codes[k]]
        others = bits_of(bytes_at(codes, first) == ESCAPE) & low_bits(len(out) - first)
        while others:
            out[np.uint64(first + lowest_bit(others))] = word_at(rest, at)
            at, others = at + 4, others & (others - 1)
