"""The weights of a label tree: node after node, and within a node feature after feature."""

from typing import NamedTuple

import numpy as np

from fastlr.runtime import archive
from fastlr.spec.arrays import offsets
from fastlr.spec.shape import MOST_CHILDREN

MOST_WEIGHTS = 2**32 - 2  # the hash tables point to them in 32 bits


class Weights(NamedTuple):
    features: np.ndarray  # uint32, rising within a node
    counts: np.ndarray  # uint16: how many weights each feature has
    children: np.ndarray  # uint8
    values: np.ndarray  # float32

    def stored(self, node_sizes: np.ndarray) -> archive.Arrays:
        gaps, firsts = np.diff(self.features, prepend=np.uint32(0)), offsets(node_sizes)[:-1]
        firsts = firsts[node_sizes > 0]
        gaps[firsts] = self.features[firsts]
        bits = self.values.view(np.uint32)
        arrays = {
            "node_sizes": archive.narrowest(node_sizes),
            "node_features": archive.narrowest(gaps),
            "weight_counts": archive.narrowest(self.counts),
            "weight_children": self.children,
        }
        if np.bitwise_or.reduce(bits) & 0xFFFF:
            return {**arrays, "weights": self.values}
        return {**arrays, "weight_halves": (bits >> 16).astype(np.uint16)}


def _values(arrays: archive.Arrays) -> np.ndarray:
    if "weight_halves" not in arrays:
        return arrays["weights"]
    halves = archive.counts(arrays, "weight_halves")
    archive.check(halves.dtype == np.uint16, "weight_halves")
    return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def restored(
    arrays: archive.Arrays, fanouts: np.ndarray, n_features: int
) -> tuple[np.ndarray, Weights]:
    """The sizes of nodes that have these `fanouts`, and their weights."""
    names = "node_sizes", "node_features", "weight_counts", "weight_children"
    sizes, gaps, counts, children = (archive.counts(arrays, name) for name in names)
    sizes, values = sizes.astype(np.int64), _values(arrays)
    edges, filled = offsets(sizes), sizes > 0
    archive.check(len(sizes) == len(fanouts) and edges[-1] == len(gaps), "node_sizes")

    sums, firsts = offsets(gaps), edges[:-1][filled]
    features = sums[1:] - np.repeat(sums[edges[:-1]], sizes)
    rising = np.count_nonzero(gaps == 0) == np.count_nonzero(gaps[firsts] == 0)
    archive.check(rising and features.max(initial=-1) < n_features, "node_features")

    starts = offsets(counts)
    sound = len(counts) == len(gaps) and counts.all() and counts.max(initial=0) <= MOST_CHILDREN
    archive.check(sound and starts[-1] == len(children) <= MOST_WEIGHTS, "weight_counts")
    largest = np.maximum.reduceat(children, starts[firsts])
    archive.check(
        children.dtype == np.uint8 and (largest < fanouts[filled]).all(), "weight_children"
    )
    sound = values.dtype == np.float32 and values.shape == children.shape
    archive.check(sound and np.isfinite(values).all(), "weights")
    return sizes, Weights(features.astype(np.uint32), counts.astype(np.uint16), children, values)
