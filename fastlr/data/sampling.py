"""A sample from all over large data, with no pass over it, and the other rows in a mixed order."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.parts.columns import Columns
from fastlr.parts.part import Part, keys_of
from fastlr.runtime import progress
from fastlr.runtime.threads import in_threads
from fastlr.settings import limits

_RUNS_A_CLASS, _FEWEST_RUNS, _MOST_RUNS = 2, 16, 128  # in a block that is mixed
_PROBED_PIECES = 64
_GOLDEN_RATIO = 0.6180339887498949

ReadBlock = Callable[[], Part | None]  # any thread may call it; None is a block with no rows


def is_large(rows: float, size: float) -> bool:
    return rows > limits.SMALL_ROWS or size > limits.SMALL_BYTES


def drawn_share(rows: float, size: float) -> float:
    """Return the share of so many rows and bytes that their sample has."""
    return min(1, limits.SAMPLED_ROWS / rows, limits.SAMPLED_BYTES / size)


def by_item(ranges: np.ndarray, edges: np.ndarray) -> Iterator[tuple[int, list[list[int]]]]:
    """Cut sorted ranges at the `edges` of items. Yield each item with its own, counted from 0."""
    found: dict[int, list[list[int]]] = {}
    firsts = np.searchsorted(edges, ranges[:, 0], "right") - 1
    for item, (start, stop) in zip(firsts.tolist(), ranges.tolist(), strict=True):
        while start < stop:
            first, end = int(edges[item]), min(stop, int(edges[item + 1]))
            found.setdefault(item, []).append([start - first, end - first])
            start, item = end, item + 1
    yield from found.items()


def joined(parts: Sequence[Part]) -> Part | None:
    filled = [part for part in parts if len(part)]
    return filled[0].concatenate(filled) if filled else None


def _copied(part: Part | None) -> Part | None:
    """Return the part with columns of its own, which lets go of the block that they were in."""
    if part is None or part.columns is None:
        return part
    return replace(part, columns=Columns(dict(part.columns.arrays)))


class Drawn(NamedTuple):
    sample: list[Part]
    rest: Iterator[ReadBlock]
    scale: float  # about how many rows there are in all for each one of the sample


def _cut(ranges: np.ndarray, length: int) -> np.ndarray:
    """Cut each range into equal ones of at most `length`."""
    sizes = ranges[:, 1] - ranges[:, 0]
    counts = -(-sizes // length)
    own = np.repeat(np.arange(len(ranges)), counts)
    steps = np.arange(len(own)) - np.repeat(np.cumsum(counts) - counts, counts)
    edges = (ranges[own, 0] + (steps + k) * sizes[own] // counts[own] for k in range(2))
    return np.column_stack(list(edges))


@dataclass(frozen=True)
class Seekable:
    """Rows that can be read from anywhere, by ranges of units: bytes, rows or pieces of a cache."""

    read: Callable[[np.ndarray], Part | None]  # takes sorted (start, stop) pairs
    units: int
    nbytes: int
    block_bytes: int  # what a thread takes at a time
    threads: int
    least_piece: int = 0  # bytes, where a piece costs a call for each column

    def _units_of(self, size: float) -> int:
        return max(int(size * self.units / self.nbytes), 1)

    def _pieces(self, share: float, seed: int) -> np.ndarray:
        """Return a short range from each of many equal stretches, which together hold this
        share."""
        length = self._units_of(max(limits.SAMPLED_PIECE, self.least_piece))
        count = max(int(share * self.units / length), 1)
        edges = np.arange(count + 1) * self.units // count
        lengths = np.ceil(np.diff(edges) * share).astype(np.int64)
        starts = np.random.default_rng(seed).integers(edges[:-1], edges[1:] - lengths + 1)
        return np.column_stack([starts, starts + lengths])

    def _blocks(self, ranges: np.ndarray) -> list[np.ndarray]:
        filled = np.cumsum(ranges[:, 1] - ranges[:, 0]) // self._units_of(self.block_bytes)
        blocks = np.split(ranges, np.flatnonzero(np.diff(filled)) + 1)
        return [block[block[:, 0].argsort()] for block in blocks if len(block)]

    def _block(self, number: int, ranges: np.ndarray) -> Part | None:
        part = self.read(ranges)
        progress.advance(np.diff(ranges).sum() * self.nbytes / self.units)
        if part is None:
            return None
        return replace(part, keys=keys_of(np.arange(len(part)) + (number << 32)))

    def estimated_size(self) -> tuple[float, float]:
        """Guess the number of rows, and their bytes once they are read, from a few pieces."""
        pieces = self._pieces(min(_PROBED_PIECES * limits.SAMPLED_PIECE / self.nbytes, 1), 0)
        if (part := self.read(pieces)) is None:
            return 1, self.nbytes
        scale = self.units / np.diff(pieces).sum()
        return len(part) * scale, part.nbytes * scale

    def _rest(self, pieces: np.ndarray, runs: int, first: int) -> Iterator[ReadBlock]:
        gaps = np.concatenate([[0], pieces.ravel(), [self.units]]).reshape(-1, 2)
        ranges = _cut(gaps, self._units_of(max(self.block_bytes / runs, limits.SAMPLED_PIECE)))
        # In this order any few neighbours lie evenly over all rows.
        ranges = ranges[np.argsort(np.arange(len(ranges)) * _GOLDEN_RATIO % 1, kind="stable")]
        progress.expect(self.nbytes * np.diff(gaps).sum() / self.units, in_bytes=True)
        for number, block in enumerate(self._blocks(ranges), first):
            yield functools.partial(self._block, number, block)

    def draw(self, rows: float, size: float, seed: int, *, mixes: bool) -> Drawn:
        """Read a sample of data with about so many `rows` and bytes. If it `mixes`, each block of
        the rest has short runs from all over the data, so that sorted rows do no harm."""
        share = drawn_share(rows, size)
        pieces = self._pieces(share, seed)
        blocks = self._blocks(pieces)
        progress.expect(self.nbytes * share, in_bytes=True)
        read = in_threads(lambda x: _copied(self._block(*x)), enumerate(blocks), self.threads)
        sample = [part for part in read if part is not None]
        classes = len(set(itertools.chain(*(part.known_labels.names for part in sample))))
        runs = min(max(_RUNS_A_CLASS * classes, _FEWEST_RUNS), _MOST_RUNS) if mixes else 1
        scale = self.units / float(np.diff(pieces).sum())
        return Drawn(sample, self._rest(pieces, runs, len(blocks)), scale)


def from_the_start(parts: Iterator[Part]) -> Drawn:
    """Take the first rows as the sample, for rows that must keep their order."""
    sample, rows, size = [], 0, 0
    for part in parts:
        sample.append(part)
        rows, size = rows + len(part), size + part.nbytes
        if rows >= limits.SAMPLED_ROWS or size >= limits.SAMPLED_BYTES:
            return Drawn(sample, (functools.partial(joined, [x]) for x in parts), math.inf)
    return Drawn(sample, iter(()), 1.0)
