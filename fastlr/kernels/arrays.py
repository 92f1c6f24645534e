"""The named tuples of arrays that kernels take, and helpers to make them."""

from typing import NamedTuple

import numpy as np

# What fills the places of a shortlist that have no label. The score is finite, so that its
# product with a probability of 0 is 0.
NO_LABEL, NO_SCORE = -2, -1e300
_NONZEROS_A_CHUNK = 50_000

# A packed nonzero is one int32: a sign, 4 bits of exponent and 5 of mantissa, and then the feature.
# Shifted right, masked and added to the bias, it is a float32 from 2⁻¹² to 15.75 in size.
PACKED_FEATURES = 1 << 22
PACKED_SHIFT, PACKED_MAGNITUDE, PACKED_BIAS = 4, 0x07FC0000, 115 << 23

# What a factor of one byte stands for. A table of those for all buckets fits the CPU's cache.
FACTOR_LEVELS = (2 ** (np.arange(256) / 56)).astype(np.float32)


class Rows(NamedTuple):
    """A CSR matrix. If it is packed, `indices` and `values` are one array of int32."""

    indptr: np.ndarray  # int64
    indices: np.ndarray
    values: np.ndarray

    @property
    def is_packed(self) -> bool:
        return self.values.dtype.kind == "i"

    def as_input(self) -> "Rows":
        """A view for a kernel to read. Unsigned indices spare it a test for negative ones."""
        unsigned = self.indices.view(np.uint32 if self.indices.itemsize == 4 else np.uint64)
        return Rows(read_only(self.indptr), read_only(unsigned), read_only(self.values))

    def chunks(self, most: int) -> np.ndarray:
        """The edges of up to `most` runs of rows with about equal work: a power of two of them."""
        count = max(1, min(most, int(self.indptr[-1] - self.indptr[0]) // _NONZEROS_A_CHUNK))
        if count == 1:
            return np.array([0, len(self.indptr) - 1], np.int64)
        shares = np.linspace(self.indptr[0], self.indptr[-1], (1 << count.bit_length() - 1) + 1)
        edges = np.searchsorted(self.indptr, shares.astype(np.int64))
        edges[-1] = len(self.indptr) - 1
        return edges


class Members(NamedTuple):
    """The rows of each label. Label k has `rows[starts[k]:starts[k + 1]]`."""

    starts: np.ndarray
    rows: np.ndarray


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. Kernels get all inputs so, or Numba would compile them for both kinds."""
    if not array.flags.writeable:
        return array
    view = array.view()
    view.setflags(write=False)
    return view


def rounded_to_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """With only so many bits after the leading one, so that they compress."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fractions, bits + 1)), exponents - bits - 1)


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of a series of runs starts, and where the last one ends."""
    result = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=result[1:])
    return result
