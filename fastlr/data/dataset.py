"""`Dataset`: parts of rows, and applying a function to each. They are in memory while they fit.
Past that, features go to a cache on disk, and texts and cells are read from their files again.
`cluster` has the last kind.

Everything above this layer is written against `Dataset`, which is why memory, disk and cluster give
the same model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from fastlr.data.survey import LabelCounts, Survey, TextSizes, sample_share
from fastlr.parts.batch import Batch
from fastlr.parts.part import P, Part
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import ahead, in_threads
from fastlr.spec.arrays import Rows, offsets

if TYPE_CHECKING:
    from fastlr.data.spill import Spill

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
_LARGEST_MIXED_PART = 64 << 20
_PIECES_A_MIXED_PART = 128
_LARGEST_PLAIN_PART, _PLAIN_PARTS_HELD = 4 << 20, 128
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
    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """The result for each part, in order."""

    @abstractmethod
    def store(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, computed once and kept."""

    @abstractmethod
    def view(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, for a change that keeps the rows and is cheap to repeat."""

    @abstractmethod
    def with_keys(self, keys: np.ndarray) -> "Dataset[P]":
        """The same rows with these keys, which are in the order that `each` has now."""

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

    @property
    def bare(self) -> "Dataset[P]":
        """The rows for a look at their labels, weights and keys. Features may be left out."""
        return self

    def where(self, wanted: RowFilter) -> "Dataset[P]":
        return self.store(_taken, wanted)

    def survey(self, *, draws: bool) -> Survey:
        """The sums of `Records` and, if it `draws`, their sample."""
        return Survey.joined(self.each(Survey.of, sample_share(*self.size()) if draws else 0))

    def surveyed(self) -> "Dataset[P]":
        """The same rows, with their size, survey and label counts at hand."""
        return self

    def label_counts(self) -> LabelCounts:
        return LabelCounts.joined(self.bare.each(LabelCounts.of))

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

    def store(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        return gather(self.each(function, *arguments), self.memory, self.threads)

    @property
    def bare(self) -> "LocalDataset[P]":
        return self

    def numbered_rows(self, numbers: np.ndarray) -> P:
        """The rows with these sorted numbers. Nothing past the last of them is read."""
        found: list[P] = []
        for places, part in self.parts():
            assert isinstance(places, slice)
            wanted = np.zeros(len(part), bool)
            first, end = np.searchsorted(numbers, [places.start, places.stop])
            wanted[numbers[first:end] - places.start] = True
            found += [part.take(wanted)] if end > first or not found else []
            if end == len(numbers):
                break
        return found[0].concatenate(found)


def plain_part_bytes(memory: int) -> int:
    """The size of a part. The thread count must not change it."""
    return max(1 << 16, min(_LARGEST_PLAIN_PART, memory // _PLAIN_PARTS_HELD))


def reading_threads(memory: int, threads: int) -> int:
    """As many as can each hold a part and several times as much in results."""
    return max(min(threads, memory // (16 * plain_part_bytes(memory))), 1)


def held_bytes(memory: int) -> int:
    """How large one form of the rows may be in memory."""
    return memory // _STAGES_HELD


def _changed(part: Any, changes: Changes) -> Any:
    for function, arguments in changes:
        part = function(part, *arguments)
    return part


def _placed(parts: Iterable[P]) -> Iterator[tuple[Places, P]]:
    start = 0
    for part in parts:
        yield slice(start, start := start + len(part)), part


def _keyed(parts: Iterable[tuple[Places, P]], keys: np.ndarray) -> Iterator[P]:
    return (replace(part, keys=keys[places]) for places, part in parts)


def _new_spill(first: Batch, piece_bytes: int) -> "Spill":
    from fastlr.data.spill import Spill  # so that a model can be described without Numba

    return Spill(first, piece_bytes)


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
        parts = (part for _, part in progress.counted(self.parts(), len(self)))
        return in_threads(lambda part: function(part, *arguments), parts, max(threads, 1))


@dataclass(frozen=True)
class InMemory(_Local[P]):
    held: Sequence[P]

    def __len__(self) -> int:
        return len(self.held)

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        return _placed(self.held)

    def view(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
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
class OnDisk(_Local[Batch]):
    spill: "Spill"
    changes: Changes = ()
    is_bare: bool = False
    keys: np.ndarray | None = None  # in place of the stored ones

    def __len__(self) -> int:
        size = _mixed_part_bytes(self.memory) if self.is_mixed else plain_part_bytes(self.memory)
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

    def _stored(self, pieces: np.ndarray) -> Batch:
        batch = self.spill.read(pieces, bare=self.is_bare)
        return (
            batch if self.keys is None else replace(batch, keys=self.keys[self.spill.rows(pieces)])
        )

    def _read(self, pieces: np.ndarray) -> tuple[Places, Batch]:
        return self.spill.rows(pieces), _changed(self._stored(pieces), self.changes)

    @property
    def _readers(self) -> int:
        """The threads that read parts ahead. Each holds a few copies of one."""
        affordable = self.memory // (_MIXED_PARTS_A_READER * _mixed_part_bytes(self.memory))
        return min(self.threads, affordable) if self.is_mixed else self.threads

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, Batch]]:
        return ahead(self._read, self._groups(rng), self._readers)

    @property
    def bare(self) -> LocalDataset[Batch]:
        return replace(self, is_bare=True, is_mixed=True)

    def where(self, wanted: RowFilter) -> Dataset[Batch]:
        """Takes the rows first, so that only they go through the changes."""

        def taken(pieces: np.ndarray) -> Batch:
            stored = self._stored(pieces)
            return _changed(
                stored.take(wanted(_changed(stored.bare(), self.changes))), self.changes
            )

        groups = np.array_split(np.arange(self.spill.pieces), len(self.mixed()))
        parts = ahead(taken, progress.counted(groups, len(groups)), self.mixed()._readers)
        return gather(parts, self.memory, self.threads)

    def view(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        changed: Any = replace(self, changes=(*self.changes, (function, arguments)))
        return changed

    def with_keys(self, keys: np.ndarray) -> Dataset[Batch]:
        assert not self.is_mixed
        return replace(self, keys=keys)

    def survey(self, *, draws: bool) -> Survey:
        """Its sample is of whole pieces, which needs no pass over the cache."""
        (rows, size), pieces = self.size(), self.spill.pieces
        some = np.random.default_rng(0).permutation(pieces)
        some = np.sort(some[: int(pieces * sample_share(rows, size)) + 1])
        return Survey(rows, size, TextSizes(), self._read(some)[1])

    def mixed(self) -> "OnDisk":
        return replace(self, is_mixed=True)

    def size(self) -> tuple[int, int]:
        """The numbers of rows and of bytes, as they were written."""
        return self.spill.row_count, self.spill.nbytes

    def loaded(self) -> InMemory[Batch]:
        """The changed rows in memory, as one mixed part. No change may add a nonzero."""
        kinds = self._read(np.arange(1))[1].arrays[1:]
        indices, values = (np.empty(self.spill.nonzeros, x.dtype) for x in kinds)
        bare, lengths, end = [], [], 0
        for batch in replace(self, is_mixed=False).each(lambda batch: batch):
            own = slice(end, end := end + batch.nonzeros)
            indices[own], values[own] = batch.indices, batch.values
            bare.append(batch.bare())
            lengths.append(np.diff(batch.indptr))
        rows = Rows(offsets(np.concatenate(lengths)), indices[:end], values[:end])
        whole = Batch.of(Batch.concatenate(bare), rows, batch.n_features)
        return InMemory(self.memory, self.threads, True, [whole])

    def _sorted_out(
        self, pick: Callable[[Batch, Group], Batch], groups: Sequence[Group]
    ) -> list["Spill"]:
        spills: list[Spill] = []
        for pieces in np.array_split(np.arange(self.spill.pieces), len(self)):
            part = self._read(pieces)[1]
            for k, picked in enumerate(pick(part, group) for group in groups):
                if k == len(spills):
                    spills.append(_new_spill(picked, _LARGEST_PLAIN_PART))
                spills[k].append(picked)
        return spills

    def regrouped(
        self,
        pick: Callable[[Batch, Group], Batch],
        work: Callable[[Batch, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        for first in range(0, len(groups), _GROUPS_A_SCAN):
            some = groups[first : first + _GROUPS_A_SCAN]
            spills = self._sorted_out(pick, some)
            for group in some:
                yield from work(spills.pop(0).whole(), group)


@dataclass(frozen=True)
class InFiles(LocalDataset[Any]):
    """`Records` that are parsed again for each pass. That is about as quick as a cache of them."""

    memory: int
    threads: int
    read: Callable[[], Iterable[Any]]
    known: Survey | None = None  # these two are from the first pass, while they still hold
    labels: LabelCounts | None = None
    changes: Changes = ()

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, Any]]:
        return _placed(_changed(part, self.changes) for part in self.read())

    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        changes = (*self.changes, (function, arguments))
        threads = reading_threads(self.memory, self.threads)
        return in_threads(lambda part: _changed(part, changes), self.read(), threads)

    def view(self, function: Callable[..., Any], *arguments: Any) -> Dataset[Any]:
        known = self.known and self.known._replace(sample=function(self.known.sample, *arguments))
        changes = (*self.changes, (function, arguments))
        return replace(self, known=known, labels=None, changes=changes)

    def with_keys(self, keys: np.ndarray) -> Dataset[Any]:
        return replace(self, read=lambda: _keyed(self.parts(), keys), changes=())

    def where(self, wanted: RowFilter) -> Dataset[Any]:
        return replace(self, known=None).view(_taken, wanted)

    def survey(self, *, draws: bool) -> Survey:
        return self.known or self.surveyed().survey(draws=draws)

    def label_counts(self) -> LabelCounts:
        return self.labels or super().label_counts()

    def surveyed(self) -> "InFiles":
        labels: list[LabelCounts] = []

        def surveys() -> Iterator[Survey]:
            for survey, counts in self.each(lambda x: (Survey.of(x, 1), LabelCounts.of(x))):
                labels.append(counts)
                yield survey

        known = Survey.joined(surveys())
        return replace(self, known=known, labels=LabelCounts.joined(labels))

    def size(self) -> tuple[int, int]:
        return (self.known.rows, self.known.nbytes) if self.known else super().size()

    def mixed(self) -> Dataset[Any]:
        raise TypeError("only features are mixed")

    def regrouped(self, *_: Any) -> Iterator[Any]:
        raise TypeError("only features are regrouped")


def in_memory(parts: Sequence[P], threads: int, memory: int | None = None) -> Dataset[P]:
    """A data set of parts that the caller already holds."""
    return InMemory(memory or default_memory(), threads, False, parts)


def draining(held: list[Result], remaining: Iterator[Result]) -> Iterator[Result]:
    """The `held` parts and then the rest. Each leaves the list as it goes, which frees it."""
    while held:
        yield held.pop(0)
    yield from remaining


def gather(parts: Iterable[P], memory: int, threads: int, rows: int = 0) -> Dataset[P]:
    """Keep the parts: in memory or, if they are batches, all on disk from the moment that they
    outgrow it. Given the number of `rows`, that is foreseen."""
    remaining: Iterator[Any] = iter(parts)
    held: list[Any] = []
    size = seen = 0
    for part in remaining:
        held.append(part)
        size, seen = size + part.nbytes, seen + len(part)
        is_sure = size * rows > 2 * held_bytes(memory) * seen and size > held_bytes(memory) / 16
        if isinstance(part, Batch) and (size > held_bytes(memory) or is_sure):
            break
    else:
        return InMemory(memory, threads, False, held)
    spill = _new_spill(held[0], _mixed_part_bytes(memory) // _PIECES_A_MIXED_PART)
    # One is written while the next is made.
    for _ in ahead(spill.append, draining(held, remaining), 1):
        pass
    on_disk: Any = OnDisk(memory, threads, False, spill)
    return on_disk
