"""A wave: the classes that are trained together, and their layout in blocks of lanes.

Weights have the shape (blocks, features + 1, width); the last feature is the intercept. A number
for each class, such as its loss, has the shape (blocks, width).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastlr.kernels.simd import NARROW, WIDTH, aligned_zeros, as_lanes
from fastlr.solve import dense_kernel

# With this intercept a lane's probability is exactly 0, so spare lanes need no mask in a kernel.
NEVER = -1e4
NARROW_BLOCKS = 2  # of a large fit; more would take longer than one wide block


@dataclass(frozen=True)
class Wave:
    first: int  # class; a two-class model trains class 1 alone
    count: int
    width: int
    softmax: bool

    @staticmethod
    def of(outputs: int, *, binary: bool, softmax: bool, narrow_blocks: int = 0) -> "Wave":
        """Use narrow lanes if so many blocks of them hold the classes. They take less room, but
        only a large one-vs-all fit pays for their kernels."""
        width = NARROW if outputs <= narrow_blocks * NARROW and not softmax else WIDTH
        return Wave(int(binary), outputs, 1 if outputs == 1 else width, softmax and not binary)

    @property
    def blocks(self) -> int:
        return -(-self.count // self.width)

    @property
    def groups(self) -> int:
        """How many kinds of row a problem tells apart: its classes, or its two sides."""
        return self.count if self.softmax else 2

    def spread(self, values: Any, spare: Any = 0.0) -> np.ndarray:
        """Return a number for each class, in lanes."""
        lanes = np.full(self.blocks * self.width, spare)
        lanes[: self.count] = values
        return lanes.reshape(self.blocks, self.width)

    def collect(self, lanes: np.ndarray) -> np.ndarray:
        return lanes.reshape(-1)[: self.count]

    def per_problem(self, lanes: np.ndarray) -> np.ndarray:
        """Sum over the lanes of each problem. Under softmax all lanes are one problem."""
        return np.full_like(lanes, lanes.sum()) if self.softmax else lanes

    def new_weights(self, n_features: int, dtype: DTypeLike) -> np.ndarray:
        weights = aligned_zeros((self.blocks, n_features + 1, self.width), dtype)
        weights[:, -1] = self.spread(0.0, NEVER)
        return weights

    def pack(self, table: np.ndarray, intercept: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Make lanes of a (features, count) table."""
        weights = self.new_weights(len(table), dtype)
        for block in range(self.blocks):
            classes = table[:, block * self.width : (block + 1) * self.width]
            weights[block, :-1, : classes.shape[1]] = classes
        weights[:, -1] = self.spread(intercept, NEVER)
        return weights

    def tables(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return a (features, classes) view of each block."""
        return [weights[b, :-1, : self.count - b * self.width] for b in range(self.blocks)]


def aligned(array: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a copy that starts on a cache line."""
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


def dots(
    a: np.ndarray, b: np.ndarray, blocks: np.ndarray | None = None, *, with_intercept: bool = False
) -> np.ndarray:
    """Return a·b for each lane, or for those of `blocks`."""
    out = np.zeros((len(a), a.shape[2]))
    count = a.shape[1] if with_intercept else a.shape[1] - 1
    blocks = np.arange(len(a)) if blocks is None else blocks
    dense_kernel.lane_dots(as_lanes(a), as_lanes(b), blocks, count, as_lanes(out))
    return out


def combine(a: Any, x: np.ndarray, b: Any, y: np.ndarray) -> None:
    """Set x ← a·x + b·y, where a and b are numbers or have one for each lane."""
    ones = np.ones((len(x), x.shape[2]))
    dense_kernel.combine(as_lanes(a * ones), as_lanes(x), as_lanes(b * ones), as_lanes(y))
