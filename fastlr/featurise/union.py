"""`Union`: the features of several featurisers, side by side, each with a weight."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.featurise.featuriser import Featuriser, NoteCounts, Spelling
from fastlr.kernels.arrays import Rows, offsets
from fastlr.parts.records import Records
from fastlr.settings.limits import FIRST_ROWS


class Union(Featuriser):
    @property
    @abstractmethod
    def members(self) -> Sequence[Featuriser]:
        """Its featurisers, in the order of their features."""

    @abstractmethod
    def with_members(self, members: Iterable[Any]) -> Self: ...

    @cached_property
    def edges(self) -> list[int]:
        """Where the features of each member start, and where the last end."""
        return offsets(np.array([member.n_features for member in self.members])).tolist()

    def spans(self) -> Iterator[tuple[Featuriser, int, int]]:
        return zip(self.members, self.edges, self.edges[1:], strict=False)

    @property
    def n_features(self) -> int:
        return self.edges[-1]

    def by_member(self, features: np.ndarray) -> Iterator[tuple[Featuriser, np.ndarray]]:
        """Yield each member's share of these sorted features, numbered as its own."""
        cuts = np.searchsorted(features, np.array(self.edges[1:-1], features.dtype))
        for (member, first, _), own in zip(self.spans(), np.split(features, cuts), strict=True):
            yield member, own - first

    def adapted(self, first_rows: Records, notes: NoteCounts) -> Self:
        first_rows = first_rows.run(0, FIRST_ROWS)
        return self.with_members(member.adapted(first_rows, notes) for member in self.members)

    def _fill(self, out: Rows, blocks: Iterable[Rows], *, weighted: bool = True) -> Rows:
        from fastlr.parse import cells_kernel

        ends = out.indptr[:-1].copy()
        for rows, (member, first, _) in zip(blocks, self.spans(), strict=True):
            factor = float(member.weight) if weighted else 1.0
            cells_kernel.append_features(rows.as_input(), first, factor, ends, out)
        return out

    def join(self, blocks: Sequence[Rows], *, weighted: bool = True) -> Rows:
        """Return the members' rows side by side."""
        if len(blocks) == 1:
            return blocks[0]
        indptr = np.sum([rows.indptr for rows in blocks], axis=0)
        out = Rows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32))
        return self._fill(out, blocks, weighted=weighted)

    def split(self, rows: Rows) -> Iterator[Rows]:
        """Undo `join`: the rows of each member."""
        from fastlr.parse import cells_kernel

        starts = rows.indptr[:-1].copy()
        for _, first, end in self.spans():
            out = Rows(*map(np.empty_like, rows))  # pages that stay untouched cost nothing
            cells_kernel.take_features(rows.as_input(), first, end, starts, out)
            yield Rows(out.indptr, out.indices[: out.indptr[-1]], out.values[: out.indptr[-1]])

    def count(self, part: Records, notes: NoteCounts) -> Rows:
        return self.join([member.count(part, notes) for member in self.members], weighted=False)

    @property
    def weighs(self) -> bool:
        return any(member.weighs or member.weight != 1 for member in self.members)

    def with_values(self, counts: Rows, blocks: Iterable[Rows]) -> Rows:
        out = Rows(counts.indptr.copy(), np.empty(0, np.int32), np.empty_like(counts.values))
        return counts._replace(values=self._fill(out, blocks).values)

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        pairs = zip(self.members, self.split(counts), strict=True)
        return self.with_values(counts, (member.weigh(own, threads) for member, own in pairs))

    def features(self, part: Records, notes: NoteCounts) -> Rows:
        return self.join([member.features(part, notes) for member in self.members])

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        members = self.by_member(features)
        return [name for x, own in members if len(own) for name in x.spellings(data, own)]


def leaves(featuriser: Featuriser) -> list[Featuriser]:
    """List the featurisers that make the features, within any unions."""
    if not isinstance(featuriser, Union):
        return [featuriser]
    return [leaf for member in featuriser.members for leaf in leaves(member)]


def mapped(featuriser: Featuriser, change: Callable[[Featuriser], Featuriser]) -> Featuriser:
    """Apply `change` to each of its `leaves`."""
    if not isinstance(featuriser, Union):
        return change(featuriser)
    return featuriser.with_members(mapped(member, change) for member in featuriser.members)
