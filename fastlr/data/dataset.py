"""`Dataset`: parts of rows, and applying a function to each. They are in memory while they fit,
and past that in a file. `cluster` has the last kind.

Everything above this layer is written against `Dataset`, which is why memory, disk and cluster give
the same model.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from fastlr.data.packing import row_norms
from fastlr.data.sampling import Seekable, by_item, joined
from fastlr.data.spill import Spill
from fastlr.data.survey import LabelCounts
from fastlr.kernels.arrays import Rows, offsets
from fastlr.parts.batch import Batch
from fastlr.parts.part import P, Part
from fastlr.parts.records import BYTES_A_COLUMN
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import ahead, in_threads
from fastlr.settings import limits

Q = TypeVar("Q", bound=Part)
Result = TypeVar("Result")
Group = TypeVar("Group")
Places = slice | np.ndarray
RowFilter = Callable[[Any], np.ndarray]  # a mask of a part's rows, from their metadata alone
Changes = tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]  # functions and their arguments

# Shares of the memory budget. Text exists as strings, counts and weighted rows at one time; a
# mixed part is trained on while the next is read.
_STAGES_HELD = 3
_MIXED_PARTS_HELD, _MIXED_PARTS_A_READER = 6, 3  # a checkpoint depends on the first
_LEFT_BY_A_SOLVER = 1 / 4  # whose own state would fill the budget
_LARGEST_MIXED_PART = 128 << 20
_PIECES_A_MIXED_PART = 128
_LARGEST_PLAIN_PART, _PLAIN_PARTS_HELD = 4 << 20, 128
_SMALLEST_BLOCK, _BLOCK_BYTES_A_COLUMN = 1 << 20, 1 << 16
_PIECE_BYTES_A_COLUMN, _SLICE_BYTES_A_COLUMN = 1 << 12, 1 << 8  # on disk; in memory
_GROUPS_A_SCAN = 64  # each has a file open


def add_up(results: Iterable[Sequence[Any]]) -> list[Any]:
    """Sum the results field by field, in order. The first one's arrays are overwritten."""
    remaining = iter(results)
    totals = list(next(remaining))
    for result in remaining:
        for k, value in enumerate(result):
            totals[k] += value
    return totals


def _taken(part: P, wanted: RowFilter) -> P:
    return part.take(wanted(part))


def _size(part: Part) -> tuple[int, int]:
    return len(part), part.nbytes


class Dataset(ABC, Generic[P]):
    """A sequence of parts. Functions are called as `function(part, *arguments)`, and must be pure
    and picklable."""

    memory: int  # bytes that may be spent on data and solver state
    threads: int  # for the kernels that run on one part

    @abstractmethod
    def each(self, function: Callable[..., Result], *arguments: object) -> Iterator[Result]:
        """Yield the result for each part, in order."""

    @abstractmethod
    def store(self, function: Callable[..., Q], *arguments: object) -> "Dataset[Q]":
        """Return the changed parts, computed once and kept."""

    @abstractmethod
    def view(self, function: Callable[..., Q], *arguments: object) -> "Dataset[Q]":
        """Return the changed parts, for a change that keeps the rows and is cheap to repeat."""

    @abstractmethod
    def with_keys(self, keys: np.ndarray) -> "Dataset[P]":
        """Give the rows these keys, which are in the order that `each` has now."""

    @abstractmethod
    def mixed(self) -> "Dataset[P]":
        """Return the same rows in a few large parts, each a fair sample of the whole."""

    @abstractmethod
    def regrouped(
        self,
        pick: Callable[[P, Group], P],
        work: Callable[[P, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        """Gather each group's rows, and yield from `work(rows, group)`. `pick(part, group)` takes
        those rows from each part, and they are joined in the order of the files."""

    @property
    def groups_at_once(self) -> int:
        return 1

    @property
    def group_memory(self) -> int:
        """Bytes that the work on one group may spend."""
        return self.memory

    @property
    def bare(self) -> "Dataset[P]":
        """The rows for a look at their labels, weights and keys. Features may be left out."""
        return self

    def where(self, wanted: RowFilter) -> "Dataset[P]":
        return self.store(_taken, wanted)

    def label_counts(self) -> LabelCounts:
        return LabelCounts.joined(self.bare.each(LabelCounts.of))

    def size(self) -> tuple[int, int]:
        """Return the numbers of rows and of bytes."""
        rows, size = self.total(_size)
        return rows, size

    def total(self, function: Callable[..., Sequence[Any]], *arguments: object) -> list[Any]:
        return add_up(self.each(function, *arguments))


def plain_part_bytes(memory: int, columns: int = 0) -> int:
    """Return the size of a part. The thread count must not change it."""
    largest = max(_LARGEST_PLAIN_PART, columns * BYTES_A_COLUMN)
    return max(1 << 16, min(largest, memory // _PLAIN_PARTS_HELD))


def block_bytes(memory: int, columns: int) -> int:
    """Return the size of a block of the one pass. A near cache holds it, unless it has many
    columns."""
    wanted = max(columns * _BLOCK_BYTES_A_COLUMN, _SMALLEST_BLOCK)
    return min(wanted, plain_part_bytes(memory, columns))


def _column_count(part: Part) -> int:
    return 0 if part.columns is None else len(part.columns.arrays)


def reading_threads(memory: int, threads: int) -> int:
    """Return how many threads can each hold a part, and several times as much in results."""
    return max(min(threads, memory // (16 * plain_part_bytes(memory))), 1)


def held_bytes(memory: int) -> int:
    """Return how large one form of the rows may be in memory."""
    return memory // _STAGES_HELD


def _changed(part: Part, changes: Changes) -> Any:
    for function, arguments in changes:
        part = function(part, *arguments)
    return part


def _placed(parts: Iterable[P]) -> Iterator[tuple[Places, P]]:
    start = 0
    for part in parts:
        yield slice(start, start := start + len(part)), part


def _keyed(parts: Iterable[tuple[Places, P]], keys: np.ndarray) -> Iterator[P]:
    return (replace(part, keys=keys[places]) for places, part in parts)


def _mixed_part_bytes(memory: int) -> int:
    return min(_LARGEST_MIXED_PART, memory // _MIXED_PARTS_HELD)


@dataclass(frozen=True)
class LocalDataset(Dataset[P]):
    """A data set whose parts can be brought to this process, which per-example solvers need."""

    memory: int
    threads: int
    is_mixed: bool

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of parts."""

    @abstractmethod
    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        """Yield each part, with the fixed indices of its rows among all rows.

        `rng` groups the rows anew. With the same groups in each epoch, SDCA takes twice the epochs.
        """

    @abstractmethod
    def seekable(self) -> Seekable: ...

    def store(self, function: Callable[..., Q], *arguments: object) -> Dataset[Q]:
        return gather(self.each(function, *arguments), self.memory, self.threads)

    @property
    def bare(self) -> "LocalDataset[P]":
        return self

    def each(self, function: Callable[..., Result], *arguments: object) -> Iterator[Result]:
        # The kernels of a mixed part use all the threads themselves.
        threads = 1 if self.is_mixed else min(self.threads, len(self))
        parts = (part for _, part in progress.counted(self.parts(), len(self)))
        return in_threads(lambda part: function(part, *arguments), parts, max(threads, 1))

    def _seekable(
        self, read: Callable[[np.ndarray], Part | None], units: int, like: Part
    ) -> Seekable:
        columns, threads = _column_count(like), reading_threads(self.memory, self.threads)
        block, piece = block_bytes(self.memory, columns), columns * _SLICE_BYTES_A_COLUMN
        return Seekable(read, units, self.size()[1], block, threads, piece)


@dataclass(frozen=True)
class InMemory(LocalDataset[P]):
    held: Sequence[P]

    def __len__(self) -> int:
        return len(self.held)

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        return _placed(self.held)

    def seekable(self) -> Seekable:
        edges = offsets(np.array(list(map(len, self.held))))

        def read(ranges: np.ndarray) -> Part | None:
            return joined([self.held[k].run(*x) for k, own in by_item(ranges, edges) for x in own])

        return self._seekable(read, int(edges[-1]), self.held[0])

    def view(self, function: Callable[..., Q], *arguments: object) -> Dataset[Q]:
        return InMemory(
            self.memory, self.threads, self.is_mixed, list(self.each(function, *arguments))
        )

    def with_keys(self, keys: np.ndarray) -> Dataset[P]:
        return replace(self, held=list(_keyed(self.parts(), keys)))

    def mixed(self) -> Dataset[P]:
        return replace(self, held=[self.held[0].concatenate(self.held)], is_mixed=True)

    def regrouped(
        self,
        pick: Callable[[P, Group], P],
        work: Callable[[P, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        for group in groups:
            yield from work(self.held[0].concatenate(list(self.each(pick, group))), group)


@dataclass(frozen=True)
class OnDisk(LocalDataset[P]):
    spill: Spill[P]
    room: int  # the part of the budget that mixed parts are cut for
    changes: Changes = ()
    is_bare: bool = False
    keys: np.ndarray | None = None  # in place of the stored ones

    def __len__(self) -> int:
        size = _mixed_part_bytes(self.room) if self.is_mixed else plain_part_bytes(self.memory)
        return min(self.spill.pieces, -(-self.spill.nbytes // size))

    def _groups(self, rng: np.random.Generator | None) -> list[np.ndarray]:
        """Return the pieces of each part. A mixed part gets one from each stretch of the file,
        which makes a sorted file as good as a shuffled one."""
        count, pieces = len(self), self.spill.pieces
        if not self.is_mixed:
            return np.array_split(np.arange(pieces), count)
        stretches = np.arange(-(-pieces // count) * count).reshape(-1, count)
        stretches = stretches if rng is None else rng.permuted(stretches, axis=1)
        return [group[group < pieces] for group in stretches.T]

    def _stored(self, pieces: np.ndarray) -> P:
        part = self.spill.read(pieces, bare=self.is_bare)
        return part if self.keys is None else replace(part, keys=self.keys[self.spill.rows(pieces)])

    def _read(self, pieces: np.ndarray) -> tuple[Places, P]:
        return self.spill.rows(pieces), _changed(self._stored(pieces), self.changes)

    def seekable(self) -> Seekable:
        def read(ranges: np.ndarray) -> P:
            return self._read(np.concatenate([np.arange(*pair) for pair in ranges]))[1]

        return self._seekable(read, self.spill.pieces, self._stored(np.arange(1)))

    @property
    def _readers(self) -> int:
        """The threads that read parts ahead. Each holds a few copies of one."""
        affordable = self.room // (_MIXED_PARTS_A_READER * _mixed_part_bytes(self.room))
        return min(self.threads, affordable) if self.is_mixed else self.threads

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        return ahead(self._read, self._groups(rng), self._readers)

    @property
    def bare(self) -> LocalDataset[P]:
        return replace(self, is_bare=True, is_mixed=True)

    def where(self, wanted: RowFilter) -> Dataset[P]:
        """Take the rows first, so that only they go through the changes."""

        def taken(pieces: np.ndarray) -> P:
            stored = self._stored(pieces)
            looked_at = stored.bare() if isinstance(stored, Batch) else stored
            return _changed(stored.take(wanted(_changed(looked_at, self.changes))), self.changes)

        groups = np.array_split(np.arange(self.spill.pieces), len(self))
        parts = ahead(taken, progress.counted(groups, len(groups)), self._readers)
        return gather(parts, self.memory, self.threads)

    def view(self, function: Callable[..., Q], *arguments: object) -> Dataset[Q]:
        changed: Any = replace(self, changes=(*self.changes, (function, arguments)))
        return changed

    def with_keys(self, keys: np.ndarray) -> Dataset[P]:
        assert not self.is_mixed
        return replace(self, keys=keys)

    def mixed(self) -> "OnDisk[P]":
        return replace(self, is_mixed=True)

    def size(self) -> tuple[int, int]:
        """Return the numbers of rows and of bytes, as they were written."""
        return self.spill.row_count, self.spill.nbytes

    def _sorted_out(self, pick: Callable[[P, Group], P], groups: Sequence[Group]) -> list[Spill[P]]:
        spills: list[Spill[P]] = []
        for pieces in np.array_split(np.arange(self.spill.pieces), len(self)):
            part = self._read(pieces)[1]
            for k, picked in enumerate(pick(part, group) for group in groups):
                if k == len(spills):
                    spills.append(Spill(picked, _LARGEST_PLAIN_PART))
                spills[k].append(picked)
        return spills

    def regrouped(
        self,
        pick: Callable[[P, Group], P],
        work: Callable[[P, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        for first in range(0, len(groups), _GROUPS_A_SCAN):
            some = groups[first : first + _GROUPS_A_SCAN]
            spills = self._sorted_out(pick, some)
            for group in some:
                yield from work(spills.pop(0).whole(), group)


def in_memory(parts: Sequence[P], threads: int, memory: int | None = None) -> Dataset[P]:
    """Return a data set of parts that the caller already holds."""
    return InMemory(memory or default_memory(), threads, False, parts)


def draining(held: list[Result], remaining: Iterator[Result]) -> Iterator[Result]:
    """Yield the `held` parts and then the rest. Each leaves the list as it goes, which frees it."""
    while held:
        yield held.pop(0)
    yield from remaining


def _on_disk(parts: Iterator[P], memory: int, threads: int, room: int) -> OnDisk[P]:
    first = next(parts)
    size = _mixed_part_bytes(room) // _PIECES_A_MIXED_PART
    if not isinstance(first, Batch):  # texts and cells are sampled and mixed by their pieces
        size = max(limits.SAMPLED_PIECE, _column_count(first) * _PIECE_BYTES_A_COLUMN)
    spill = Spill(first, size)
    spill.append(first)
    del first
    for _ in ahead(spill.append, parts, 1):  # one is written while the next is made
        pass
    return OnDisk(memory, threads, False, spill, room)


def gather(parts: Iterable[P], memory: int, threads: int, rows: int = 0) -> Dataset[P]:
    """Keep the parts in memory, or all on disk from the moment that they outgrow it. Given the
    number of `rows`, that is foreseen."""
    remaining, held, room = iter(parts), [], held_bytes(memory)
    size = seen = 0
    for part in remaining:
        held.append(part)
        size, seen = size + part.nbytes, seen + len(part)
        if size > room or (size * rows > 2 * room * seen and size > room / 16):
            return _on_disk(draining(held, remaining), memory, threads, memory)
    return InMemory(memory, threads, False, held)


def store_final(
    batches: Iterator[Batch], memory: int, threads: int, room: float, expected: float
) -> Dataset[Batch]:
    """Keep rows that the solvers read in every epoch: as one part in memory if they fit `room`, and
    else on disk. About `expected` bytes will come."""

    def on_disk(batches: Iterator[Batch]) -> Dataset[Batch]:
        left = memory if room > 0 else int(memory * _LEFT_BY_A_SOLVER)
        return _on_disk(batches, memory, threads, left).mixed()

    if expected > room:
        return on_disk(batches)
    first = next(batches)
    # Each batch is copied to its place as it comes. Pages that stay untouched cost nothing.
    size = int(min(room, 2 * expected + _LARGEST_MIXED_PART))
    size //= first.indices.itemsize + (0 if first.is_packed else first.values.itemsize)
    indices = np.empty(size, first.indices.dtype)
    values = indices if first.is_packed else np.empty(size, first.values.dtype)
    held: list[Batch] = []
    end = used = 0
    for batch in itertools.chain([first], batches):
        own, used = slice(end, end := end + batch.nonzeros), used + batch.nbytes
        if used > room or end > size:
            return on_disk(draining([*held, batch], batches))
        indices[own] = batch.indices
        if not batch.is_packed:
            values[own] = batch.values
        placed = replace(batch, indices=indices[own], values=values[own])
        held.append(placed.with_norms(row_norms(batch)))
    indptr = offsets(np.concatenate([np.diff(batch.indptr) for batch in held]))
    bare = Batch.concatenate([batch.bare() for batch in held])
    whole = Batch.of(bare, Rows(indptr, indices[:end], values[:end]), bare.n_features)
    norms = np.concatenate([row_norms(batch) for batch in held])
    return InMemory(memory, threads, True, [whole.with_norms(norms)])
