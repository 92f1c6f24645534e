"""`Union`: the features of several featurisers, side by side, each with a weight."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset
from fastlr.data.vocabulary import Census, Frequencies, Subset
from fastlr.featurisers.featuriser import Featuriser, Notes, Spelling
from fastlr.parts.records import Records
from fastlr.spec.arrays import Rows, offsets
from fastlr.spec.limits import FIRST_ROWS
from fastlr.spec.plan import Plan


class Union(Featuriser):
    @property
    @abstractmethod
    def members(self) -> Sequence[Featuriser]:
        """Its featurisers, in the order of their features."""

    @abstractmethod
    def _with_members(self, members: Iterable[Any]) -> Self: ...

    @cached_property
    def edges(self) -> list[int]:
        """Where the features of each member start, and where the last end."""
        return offsets(np.array([member.n_features for member in self.members])).tolist()

    def _spans(self) -> Iterator[tuple[Featuriser, int, int]]:
        return zip(self.members, self.edges, self.edges[1:], strict=False)

    @property
    def n_features(self) -> int:
        return self.edges[-1]

    # Learning

    def nonzeros(self, corpus: Corpus, plan: Plan) -> float:
        return sum(member.nonzeros(corpus, plan) for member in self.members)

    def _of_subsets(self, fitted: Sequence[tuple[Featuriser, Subset]]) -> tuple[Self, Subset]:
        kept = [own.ids + first for (_, own), first in zip(fitted, self.edges, strict=False)]
        union = self._with_members(member for member, _ in fitted)
        return union, Subset(np.concatenate(kept), self.n_features)

    def with_vocabulary(self, census: Census) -> tuple[Self, Subset]:
        spans = self._spans()
        return self._of_subsets(
            [x.with_vocabulary(census.of_features(*ends)) for x, *ends in spans]
        )

    def _by_member(self, features: np.ndarray) -> Iterator[tuple[Featuriser, np.ndarray]]:
        """Each member's share of these sorted features, numbered as its own."""
        cuts = np.searchsorted(features, np.array(self.edges[1:-1], features.dtype))
        for (member, first, _), own in zip(self._spans(), np.split(features, cuts), strict=True):
            yield member, own - first

    def restricted(self, features: np.ndarray) -> tuple[Self, Subset]:
        return self._of_subsets([x.restricted(own) for x, own in self._by_member(features)])

    def with_text_vocabularies(self, data: Dataset[Records]) -> Self:
        return self._with_members(member.with_text_vocabularies(data) for member in self.members)

    def word_ranges(self) -> np.ndarray:
        return np.vstack([member.word_ranges() + first for member, first, _ in self._spans()])

    def without_vocabulary(self) -> Self:
        return self._with_members(member.without_vocabulary() for member in self.members)

    @property
    def uses_frequencies(self) -> bool:
        return any(member.uses_frequencies for member in self.members)

    def weightings(self, plan: Plan, *, binary: bool) -> list[Self]:
        """The k-th weighting of the union takes the k-th of each member."""
        each = [member.weightings(plan, binary=binary) for member in self.members]
        count = max(map(len, each))
        return [self._with_members(own[k % len(own)] for own in each) for k in range(count)]

    @property
    def uses_labels(self) -> bool:
        return any(member.uses_labels for member in self.members)

    @property
    def leans_on_rare_features(self) -> bool:
        return any(member.leans_on_rare_features for member in self.members)

    def fit_factors(self, frequencies: Frequencies) -> Self:
        fitted = [x.fit_factors(frequencies.of_features(*span)) for x, *span in self._spans()]
        is_same = all(a is b for a, b in zip(fitted, self.members, strict=True))
        return self if is_same else self._with_members(fitted)

    # Making features

    def adapted(self, first_rows: Records, notes: Notes) -> Self:
        first_rows = first_rows.run(0, FIRST_ROWS)
        return self._with_members(member.adapted(first_rows, notes) for member in self.members)

    def _fill(self, out: Rows, blocks: Iterable[Rows], *, weighted: bool = True) -> Rows:
        from fastlr.kernels import cells

        ends = out.indptr[:-1].copy()
        for rows, (member, first, _) in zip(blocks, self._spans(), strict=True):
            factor = float(member.weight) if weighted else 1.0
            cells.append_features(rows.as_input(), first, factor, ends, out)
        return out

    def join(self, blocks: Sequence[Rows], *, weighted: bool = True) -> Rows:
        """The members' rows side by side."""
        if len(blocks) == 1:
            return blocks[0]
        indptr = np.sum([rows.indptr for rows in blocks], axis=0)
        out = Rows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32))
        return self._fill(out, blocks, weighted=weighted)

    def _split(self, rows: Rows) -> Iterator[Rows]:
        """Undo `join`: the rows of each member."""
        from fastlr.kernels import cells

        starts = rows.indptr[:-1].copy()
        for _, first, end in self._spans():
            out = Rows(*map(np.empty_like, rows))  # pages that stay untouched cost nothing
            cells.take_features(rows.as_input(), first, end, starts, out)
            yield Rows(out.indptr, out.indices[: out.indptr[-1]], out.values[: out.indptr[-1]])

    def count(self, part: Records, notes: Notes) -> Rows:
        return self.join([member.count(part, notes) for member in self.members], weighted=False)

    @property
    def weighs(self) -> bool:
        return any(member.weighs or member.weight != 1 for member in self.members)

    def _with_values(self, counts: Rows, blocks: Iterable[Rows]) -> Rows:
        out = Rows(counts.indptr.copy(), np.empty(0, np.int32), np.empty_like(counts.values))
        return counts._replace(values=self._fill(out, blocks).values)

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        pairs = zip(self.members, self._split(counts), strict=True)
        return self._with_values(counts, (member.weigh(own, threads) for member, own in pairs))

    def weigh_by(self, counts: Rows, frequencies: np.ndarray, rows: int, threads: int) -> Rows:
        found = self._split(counts._replace(values=frequencies))
        each = zip(self.members, self._split(counts), found, strict=True)
        return self._with_values(
            counts, (x.weigh_by(a, b.values, rows, threads) for x, a, b in each)
        )

    def features(self, part: Records, notes: Notes) -> Rows:
        return self.join([member.features(part, notes) for member in self.members])

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        members = self._by_member(features)
        return [name for x, own in members if len(own) for name in x.spellings(data, own)]
