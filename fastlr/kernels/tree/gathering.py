"""Copying a node's rows with their features renumbered, and sorting its weights by feature.

`places` has an entry for each feature of the whole data, and is zeros before and after a call.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.simd.access import prefetch
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.runtime.jit import kernel
from fastlr.spec.arrays import Members, Rows

_ROWS_AHEAD = 4


class Node(NamedTuple):
    """A feature that only one of the rows has is private: its weight is that row's dual times its
    value, so it needs no place among the weights while they are fitted."""

    shared: Rows  # numbered from 0
    private: Rows  # numbered as in the whole data
    features: np.ndarray  # the number that each shared feature has in the whole data
    costs: np.ndarray  # (rows,): C·s
    squares: np.ndarray  # ‖x‖²
    private_squares: np.ndarray  # the part of that which is private
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the child in lane k


@kernel
def gather(rows: Rows, picked: np.ndarray, places: np.ndarray, node: Node) -> int:
    """Fill `node`, but for its costs and bits. Returns the number of shared features. The arrays
    of entries need room for all, and one to spare."""
    shared, private = node.shared, node.private
    at = np.uint64(0)
    for place, i in enumerate(picked):
        prefetch(rows.indptr, picked[min(place + 2 * _ROWS_AHEAD, len(picked) - 1)])
        coming = rows.indptr[picked[min(place + _ROWS_AHEAD, len(picked) - 1)]]
        for line in range(2):
            prefetch(rows.indices, coming + 16 * line)
            prefetch(rows.values, coming + 16 * line)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            shared.indices[at], shared.values[at] = rows.indices[k], rows.values[k]
            places[rows.indices[k]] -= 1
            at += np.uint64(1)
        shared.indptr[place + 1] = at

    # A count is negative and a new number positive. Nothing below branches on a feature.
    k = kept = aside = np.uint64(0)
    count = shared.indptr[0] = private.indptr[0] = 0
    for i in range(len(picked)):
        square = private_square = 0.0
        while k < np.uint64(shared.indptr[i + 1]):
            j, x = shared.indices[k], shared.values[k]
            known = places[j]
            is_private, is_new = known == -1, known < -1
            node.features[np.uint64(count)] = j
            count += is_new
            places[j] = number = max(known, 0) + is_new * count
            shared.indices[kept], shared.values[kept] = number - 1, x
            private.indices[aside], private.values[aside] = j, x
            kept, aside = kept + np.uint64(not is_private), aside + np.uint64(is_private)
            square += np.float64(x) * x
            private_square += np.float64(x) * x * is_private
            k += np.uint64(1)
        shared.indptr[i + 1], private.indptr[i + 1] = kept, aside
        node.squares[i], node.private_squares[i] = square, private_square
    for j in node.features[:count]:
        places[j] = 0
    return count


@kernel
def mark(
    members: Members, edges: np.ndarray, picked: np.ndarray, row_places: np.ndarray, node: Node
) -> None:
    """Fill `node.bits`. Child k has the labels from `edges[k]` up to `edges[k + 1]`."""
    for place, i in enumerate(picked):
        row_places[i] = place
    for block in range(len(node.bits)):
        for place in range(len(picked)):
            node.bits[block, place] = 0
    for child in range(len(edges) - 1):
        for i in members.rows[members.starts[edges[child]] : members.starts[edges[child + 1]]]:
            node.bits[child // WIDTH, row_places[i]] |= 1 << child % WIDTH


class Entries(NamedTuple):
    """Weights of one node, in any order."""

    features: np.ndarray
    children: np.ndarray
    values: np.ndarray


@kernel
def tally(features: np.ndarray, places: np.ndarray, distinct: np.ndarray) -> int:
    """List the distinct features and return their number. It leaves their counts in `places`, for
    `arrange` to use and clear."""
    count = np.uint64(0)
    for j in features:
        distinct[count] = j
        count += np.uint64(places[j] == 0)
        places[j] += 1
    return np.int64(count)


@kernel
def arrange(entries: Entries, places: np.ndarray, out: Entries, counts: np.ndarray) -> None:
    """A stable counting sort into the order of `out.features`, which has each feature once."""
    start = 0
    for k, j in enumerate(out.features):
        counts[k] = places[j]
        places[j], start = start, start + places[j]
    for k, j in enumerate(entries.features):
        at = np.uint64(places[j])
        out.children[at], out.values[at] = entries.children[k], entries.values[k]
        places[j] += 1
    for j in out.features:
        places[j] = 0
