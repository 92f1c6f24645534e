"""Scoring rows by a label tree: every label, or those that a beam finds.

All trees of a model have one shape. Its slots are the inner nodes, level by level, and then the
labels' positions; the children of a node are consecutive slots.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import NO_LABEL, NO_SCORE, Rows
from fastlr.kernels.loss import log_sigmoid
from fastlr.kernels.ordering import largest_first
from fastlr.kernels.simd import WIDTH, like, load, load_run, prefetch, store_run
from fastlr.runtime.jit import helper, kernel, subroutine
from fastlr.runtime.tasks import Tasks

_FEATURE, _START, _STOP = range(3)
_CELL = 3
_DENSE = 2**32 - 1  # as a cell's stop: its start is then a place in `Forest.dense`


class Forest(NamedTuple):
    first_children: np.ndarray  # (inner + 1,)
    parents: np.ndarray  # (slots,)
    labels: np.ndarray  # (trees, labels): the label at each position
    positions: np.ndarray  # (trees, labels): its inverse
    intercepts: np.ndarray  # (trees, slots)
    corrections: np.ndarray  # (labels,): added to their scores
    tables: np.ndarray  # (trees·inner + 1,): where each node's hash table starts, in cells
    cells: np.ndarray  # flat: a feature, and the start and stop of its weights; 0 stops no cell
    children: np.ndarray  # of each weight, counted from its node's first
    weights: np.ndarray
    dense: np.ndarray  # lanes: a second copy of the weights of features that have many


class Workspace(NamedTuple):
    """Scratch arrays, each with a leading axis of chunks."""

    opened: np.ndarray  # (trees·inner,): where a node's children are in `paths`, or 0
    trail: np.ndarray  # the nodes that are open
    paths: np.ndarray  # Σ ln σ(z) down to each child of an open node
    found: (
        np.ndarray
    )  # (features of a row, 3): each one's place in it, and its cell's start and stop
    keys: np.ndarray  # candidates: their scores
    items: np.ndarray  # and their slots
    beam: np.ndarray
    nominees: np.ndarray


@helper
def _home(feature: int, size: int) -> np.uint64:
    mixed = np.uint32(np.uint64(feature) * np.uint64(0x9E3779B1))
    return np.uint64(mixed) * np.uint64(size) >> np.uint64(32)


@helper
def _cell(cells: np.ndarray, feature: int, first: int, size: int) -> np.uint64:
    """The feature's cell in the table from `first` on, or the empty one that it would get."""
    at = np.int64(_home(feature, size))
    while True:
        cell = np.uint64(_CELL * (first + at))
        if cells[cell] == np.uint32(feature) or cells[cell + np.uint64(_STOP)] == 0:
            return cell
        at = at + 1 if at + 1 < size else 0


@kernel
def fill_tables(
    forest: Forest,
    edges: np.ndarray,
    features: np.ndarray,
    counts: np.ndarray,
    dense_from: np.ndarray,
    cells: np.ndarray,
    dense: np.ndarray,
) -> None:
    """Fill the forest's zeroed `cells` and `dense`. Node n has `features[edges[n]:edges[n + 1]]`,
    and more cells than that. Features with `dense_from[n]` weights or more get lanes."""
    tables, first_children = forest.tables, forest.first_children
    start = lanes = 0
    for node in range(len(edges) - 1):
        slot, size = node % (len(first_children) - 1), tables[node + 1] - tables[node]
        for k in range(edges[node], edges[node + 1]):
            cell, stop = np.int64(_cell(cells, features[k], tables[node], size)), start + counts[k]
            cells[cell + _FEATURE] = features[k]
            cells[cell + _START], cells[cell + _STOP] = start, stop
            if counts[k] >= dense_from[node]:
                cells[cell + _START], cells[cell + _STOP] = lanes, _DENSE
                for at in range(start, stop):
                    child = forest.children[at]
                    dense[lanes + child // WIDTH, child % WIDTH] += forest.weights[at]
                lanes += (first_children[slot + 1] - first_children[slot] + WIDTH - 1) // WIDTH
            start = stop


@helper
def _fetch(forest: Forest, node: int, features: np.ndarray) -> None:
    first, size = forest.tables[node], forest.tables[node + 1] - forest.tables[node]
    for j in features:
        prefetch(forest.cells, _CELL * (first + np.int64(_home(j, size))))


@subroutine
def _score_children(
    forest: Forest,
    tree: int,
    slot: int,
    features: np.ndarray,
    values: np.ndarray,
    above: float,
    found: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = above + ln σ(w·x + b), for each child of the node at `slot`."""
    node, cells = tree * (len(forest.first_children) - 1) + slot, forest.cells
    first, size = forest.tables[node], forest.tables[node + 1] - forest.tables[node]
    blocks, sparse, dense = (len(out) + WIDTH - 1) // WIDTH, 0, len(features)
    for k, j in enumerate(features):
        cell = _cell(cells, j, first, size)
        start, stop = cells[cell + np.uint64(_START)], cells[cell + np.uint64(_STOP)]
        if stop == _DENSE:  # these fill `found` from its end
            dense -= 1
            found[dense, 0], found[dense, 1] = k, start
            for block in range(blocks):
                prefetch(forest.dense, start + block)
        else:
            found[sparse, 0], found[sparse, 1], found[sparse, 2] = k, start, stop
            sparse += stop != 0
            prefetch(forest.weights, start)
            prefetch(forest.children, start)
    intercepts = forest.intercepts[tree, forest.first_children[slot] :]
    for child in range(len(out)):
        out[child] = intercepts[child]
    for k in range(sparse):
        x = np.float64(values[found[k, 0]])
        for at in range(np.uint64(found[k, 1]), np.uint64(found[k, 2])):
            out[forest.children[at]] += x * forest.weights[at]
    for block in range(blocks):
        z = load_run(out, block * WIDTH, len(out), 0.0)
        for k in range(dense, len(features)):
            z += like(z, load(forest.dense, found[k, 1] + block)) * values[found[k, 0]]
        store_run(out, block * WIDTH, len(out), log_sigmoid(z) + above)


@Tasks
def score_all(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    forest: Forest,
    found: np.ndarray,
    paths: np.ndarray,
    out: np.ndarray,
) -> None:
    """Score every label for a chunk of rows. `paths` has room for every slot."""
    edges, ours, (trees, labels) = forest.first_children, paths[chunk], forest.labels.shape
    inner = len(edges) - 1
    ours[0] = 0
    for i in range(chunks[chunk], chunks[chunk + 1]):
        entries = slice(rows.indptr[i], rows.indptr[i + 1])
        features, values = rows.indices[entries], rows.values[entries]
        for label in range(labels):
            out[i, label] = 0
        for tree in range(trees):
            for slot in range(inner):
                _fetch(forest, tree * inner + min(slot + 1, inner - 1), features)
                below = ours[edges[slot] : edges[slot + 1]]
                _score_children(
                    forest, tree, slot, features, values, ours[slot], found[chunk], below
                )
            for position in range(labels):
                out[i, forest.labels[tree, position]] += ours[inner + position]
        for label in range(labels):
            out[i, label] = out[i, label] / trees + forest.corrections[label]


class _Walk(NamedTuple):
    """One row on its way down. `trail[0]` counts the open nodes, and `paths[0]` is the root's."""

    features: np.ndarray
    values: np.ndarray
    opened: np.ndarray
    trail: np.ndarray
    paths: np.ndarray
    found: np.ndarray
    widest: int


@helper
def _place(forest: Forest, walk: _Walk, tree: int, slot: int) -> int:
    """The slot's index in `paths`, or −1 if its parent is not open."""
    if slot == 0:
        return 0
    parent = forest.parents[slot]
    first = walk.opened[tree * (len(forest.first_children) - 1) + parent]
    return first + slot - forest.first_children[parent] if first else -1


@helper
def _open(forest: Forest, walk: _Walk, tree: int, slot: int) -> int:
    """Score the children of a node whose parent is open. Return where they are in `paths`."""
    edges, first = forest.first_children, 1 + walk.trail[0] * walk.widest
    node = tree * (len(edges) - 1) + slot
    walk.trail[0] += 1
    walk.trail[walk.trail[0]], walk.opened[node] = node, first
    out = walk.paths[first : first + edges[slot + 1] - edges[slot]]
    above = walk.paths[_place(forest, walk, tree, slot)]
    _score_children(forest, tree, slot, walk.features, walk.values, above, walk.found, out)
    return first


@helper
def _descend(
    forest: Forest, walk: _Walk, tree: int, beam: np.ndarray, keys: np.ndarray, items: np.ndarray
) -> int:
    """Fill `keys` and `items` with the paths and the slots of the labels that the beam reaches.
    Returns how many they are."""
    edges = forest.first_children
    inner = len(edges) - 1
    count, keys[0], items[0] = 1, 0.0, 0
    while items[0] < inner:
        kept = min(count, len(beam))
        largest_first(keys[:count], items[:count], kept)
        for k in range(kept):
            beam[k] = items[k]
            _fetch(forest, tree * inner + beam[k], walk.features)
        count = 0
        for slot in beam[:kept]:
            first = _open(forest, walk, tree, slot) - edges[slot]
            for child in range(edges[slot], edges[slot + 1]):
                keys[count], items[count] = walk.paths[first + child], child
                count += 1
    return count


@subroutine
def _mean_path(forest: Forest, walk: _Walk, label: int, opens: bool) -> float:
    """A label's mean score over all trees. NO_SCORE if a node on its way stays closed."""
    inner, total = len(forest.first_children) - 1, 0.0
    for tree in range(len(forest.labels)):
        slot = inner + forest.positions[tree, label]
        while _place(forest, walk, tree, slot) < 0:
            if not opens:
                return NO_SCORE
            closed = forest.parents[slot]
            while _place(forest, walk, tree, closed) < 0:
                closed = forest.parents[closed]
            _open(forest, walk, tree, closed)
        total += walk.paths[_place(forest, walk, tree, slot)]
    return total / len(forest.labels)


@helper
def _list_from_all(
    forest: Forest, walk: _Walk, room: Workspace, chunk: int, scores: np.ndarray, ids: np.ndarray
) -> int:
    """Each tree names its best labels, whose paths are then opened in every tree. The list has
    the best of the labels that all trees have scored by then."""
    keys, items, nominees = room.keys[chunk], room.items[chunk], room.nominees[chunk]
    edges, trees = forest.first_children, len(forest.labels)
    inner, each = len(edges) - 1, len(nominees) // trees
    for tree in range(trees):
        count = _descend(forest, walk, tree, room.beam[chunk], keys, items)
        for k in range(count):
            items[k] = forest.labels[tree, items[k] - inner]
            keys[k] += forest.corrections[items[k]]
        largest_first(keys[:count], items[:count], each)
        for k in range(each):
            nominees[tree * each + k] = items[k]
    for label in nominees:
        _mean_path(forest, walk, label, True)
    count = 0
    for node in walk.trail[1 : walk.trail[0] + 1]:
        if node < inner <= edges[node]:  # a leaf of the first tree
            for label in forest.labels[0, edges[node] - inner : edges[node + 1] - inner]:
                path = _mean_path(forest, walk, label, False)
                keys[count], items[count] = path + forest.corrections[label], label
                count += path > NO_SCORE
    largest_first(keys[:count], items[:count], len(ids))
    for k in range(min(count, len(ids))):
        scores[k], ids[k] = keys[k], items[k]
    return count


@Tasks
def shortlist(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    forest: Forest,
    room: Workspace,
    widest: int,
    scores: np.ndarray,
    ids: np.ndarray,
) -> None:
    """List each row's best labels with their exact scores. Places left over get NO_LABEL."""
    keys, items, inner = room.keys[chunk], room.items[chunk], len(forest.first_children) - 1
    opened, trail, paths = room.opened[chunk], room.trail[chunk], room.paths[chunk]
    for i in range(chunks[chunk], chunks[chunk + 1]):
        entries = slice(rows.indptr[i], rows.indptr[i + 1])
        features, values = rows.indices[entries], rows.values[entries]
        walk = _Walk(features, values, opened, trail, paths, room.found[chunk], widest)
        trail[0], paths[0] = 0, 0.0
        if len(forest.labels) > 1:
            count = _list_from_all(forest, walk, room, chunk, scores[i], ids[i])
        else:
            count = _descend(forest, walk, 0, room.beam[chunk], keys, items)
            for k in range(count):
                ids[i, k] = label = forest.labels[0, items[k] - inner]
                scores[i, k] = keys[k] + forest.corrections[label]
        for k in range(count, ids.shape[1]):
            scores[i, k], ids[i, k] = NO_SCORE, NO_LABEL
        for node in trail[1 : trail[0] + 1]:
            opened[node] = 0
