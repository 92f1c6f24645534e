"""`Dataset`: parts of rows, and applying a function to each. They are in memory while they fit and
on disk when they do not; `cluster` has the third kind.

Everything above this layer is written against `Dataset`, which is why memory, disk and cluster give
the same model.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from fastlr.data.spill import Spill
from fastlr.parts.labels import Labels
from fastlr.parts.part import P, Part
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import in_threads

Q = TypeVar("Q", bound=Part)
Result = TypeVar("Result")
Group = TypeVar("Group")
Places = slice | np.ndarray

# Shares of the memory budget. Text exists as strings, counts and weighted rows at one time; a
# mixed part is trained on while the next is read.
_STAGES_HELD = 3
_MIXED_PARTS_HELD = 6
_LARGEST_MIXED_PART = 64 << 20
_PIECES_A_MIXED_PART = 128
_LARGEST_PLAIN_PART = 4 << 20
_GROUPS_A_SCAN = 64  # each has a file open


def add_up(results: Iterable[Sequence[Any]]) -> list[Any]:
    """Sum the results field by field, in order. The first one's arrays are overwritten."""
    remaining = iter(results)
    totals = list(next(remaining))
    for result in remaining:
        for k, value in enumerate(result):
            totals[k] += value
    return totals


def _on_labels(part: Part, function: Callable[[Labels], Result]) -> Result:
    return function(part.known_labels)


def _size(part: Part) -> tuple[int, int]:
    return len(part), part.nbytes


class Dataset(ABC, Generic[P]):
    """A sequence of parts. Functions are called as `function(part, *arguments)`, and must be pure
    and picklable."""

    memory: int  # bytes that may be spent on data and solver state
    threads: int  # for the kernels that run on one part

    @abstractmethod
    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """The result for each part, in order."""

    @abstractmethod
    def store(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, computed once and kept."""

    @abstractmethod
    def view(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, for a change that keeps the rows and is cheap to repeat."""

    @abstractmethod
    def mixed(self) -> "Dataset[P]":
        """The same rows in a few large parts, each a fair sample of the whole."""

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

    def each_of_labels(self, function: Callable[[Labels], Result]) -> Iterator[Result]:
        """As `each`, on the labels alone, which are quicker to read."""
        return self.each(_on_labels, function)

    def size(self) -> tuple[int, int]:
        """The numbers of rows and of bytes."""
        rows, size = self.total(_size)
        return rows, size

    def total(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
        return add_up(self.each(function, *arguments))


class LocalDataset(Dataset[P]):
    """A data set whose parts can be brought to this process, which per-example solvers need."""

    @abstractmethod
    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        """Yield each part, with the fixed indices of its rows among all rows.

        `rng` groups the rows anew. With the same groups in each epoch, SDCA takes twice the epochs.
        """


def plain_part_bytes(memory: int, threads: int) -> int:
    """The size of a part, given that each thread holds one and several times as much in results."""
    return max(1 << 16, min(_LARGEST_PLAIN_PART, memory // (16 * threads)))


def _mixed_part_bytes(memory: int) -> int:
    return min(_LARGEST_MIXED_PART, memory // _MIXED_PARTS_HELD)


@dataclass(frozen=True)
class _Local(LocalDataset[P]):
    memory: int
    threads: int
    is_mixed: bool

    @abstractmethod
    def __len__(self) -> int:
        """The number of parts."""

    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        # The kernels of a mixed part use all the threads themselves.
        threads = 1 if self.is_mixed else min(self.threads, len(self))
        parts = (part for _, part in self.parts())
        return in_threads(lambda part: function(part, *arguments), parts, max(threads, 1))

    def store(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        return gather(self.each(function, *arguments), self.memory, self.threads)


@dataclass(frozen=True)
class InMemory(_Local[P]):
    held: Sequence[P]

    def __len__(self) -> int:
        return len(self.held)

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        start = 0
        for part in self.held:
            yield slice(start, start := start + len(part)), part

    def view(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        return InMemory(
            self.memory, self.threads, self.is_mixed, list(self.each(function, *arguments))
        )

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
class OnDisk(_Local[P]):
    spill: Spill[P]
    changes: tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...] = ()

    def __len__(self) -> int:
        size = _mixed_part_bytes(self.memory) if self.is_mixed else plain_part_bytes(self.memory, 4)
        return min(self.spill.pieces, -(-self.spill.nbytes // size))

    def _groups(self, rng: np.random.Generator | None) -> list[np.ndarray]:
        """The pieces of each part. A mixed part gets one from each stretch of the file, which
        makes a sorted file as good as a shuffled one."""
        count, pieces = len(self), self.spill.pieces
        if not self.is_mixed:
            return np.array_split(np.arange(pieces), count)
        stretches = np.arange(-(-pieces // count) * count).reshape(-1, count)
        stretches = stretches if rng is None else rng.permuted(stretches, axis=1)
        return [group[group < pieces] for group in stretches.T]

    def _read(self, pieces: np.ndarray) -> tuple[Places, P]:
        part = self.spill.read(pieces)
        for function, arguments in self.changes:
            part = function(part, *arguments)
        return self.spill.rows(pieces), part

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, pieces) for pieces in self._groups(rng))
            current = next(reads, None)
            while current is not None:
                following = next(reads, None)
                yield current.result()
                current = following

    def view(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        changed: Any = replace(self, changes=(*self.changes, (function, arguments)))
        return changed

    def mixed(self) -> Dataset[P]:
        return replace(self, is_mixed=True)

    def each_of_labels(self, function: Callable[[Labels], Result]) -> Iterator[Result]:
        if self.changes:
            return super().each_of_labels(function)
        return map(function, map(self.spill.labels, self._groups(None)))

    def size(self) -> tuple[int, int]:
        """The numbers of rows and of bytes, as they were written."""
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
    """A data set of parts that the caller already holds."""
    return InMemory(memory or default_memory(), threads, False, parts)


def gather(parts: Iterable[P], memory: int, threads: int) -> Dataset[P]:
    """Keep the parts: in memory, or all on disk from the moment that they outgrow it."""
    remaining = iter(parts)
    held: list[P] = []
    size = 0
    for part in remaining:
        held.append(part)
        size += part.nbytes
        if size > memory // _STAGES_HELD:
            break
    else:
        return InMemory(memory, threads, False, held)
    spill = Spill(held[0], _mixed_part_bytes(memory) // _PIECES_A_MIXED_PART)
    for part in itertools.chain((held.pop(0) for _ in range(len(held))), remaining):
        spill.append(part)
    return OnDisk(memory, threads, False, spill)
