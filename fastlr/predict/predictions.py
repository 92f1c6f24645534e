"""The columns that `predict` writes: each row's labels, with their probabilities."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.model.answers import answers_for, probabilities_of
from fastlr.model.trained import Model
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.predict.shards import Job
from fastlr.predict.stream import Stream
from fastlr.read.chunks import Parsed
from fastlr.read.request import Request
from fastlr.write import cells
from fastlr.write.folder import Tally
from fastlr.write.results import Output, is_flat, kept_names, separator_of

_ANSWERS_AT_ONCE = 1 << 18
_NOUNS = ("label", "labels"), ("probability", "probabilities"), ("score", "scores")


@dataclass(frozen=True)
class Predictions(Job):
    model: Model
    request: Request
    path: str
    top: int | None
    probability_of: int | None
    scores: bool

    @cached_property
    def _classes(self) -> cells.Classes:
        return cells.Classes(self.model.labels)

    @property
    def _ranks(self) -> int:
        """How many of a row's best labels get columns of their own."""
        if self.top and is_flat(self.path):
            return min(self.top, len(self.model.classes))
        return int(not self.model.decision.multilabel)

    @property
    def _has_lists(self) -> bool:
        return not self._ranks or bool(self.top and not is_flat(self.path))

    @property
    def _names(self) -> list[str]:
        if self.model.is_graded:
            return ["grade", "score"] if self.scores else ["grade"]
        nouns = _NOUNS if self.scores else _NOUNS[:2]
        ends = [f"_{rank + 1}" if rank else "" for rank in range(self._ranks)]
        names = [noun + end for end in ends for noun, _ in nouns]
        names += [plural for _, plural in nouns] if self._has_lists else []
        return names + (["probability_of"] if self.probability_of is not None else [])

    @cached_property
    def output(self) -> Output:
        names = self._names
        return Output(self.path, [*kept_names(self.request.passthrough, names), *names])

    def _answers(self, ids: np.ndarray, p: np.ndarray, scores: np.ndarray) -> list[cells.Column]:
        columns = [cells.Answers(self._classes, ids), cells.Floats(p), cells.Floats(scores)]
        return columns if self.scores else columns[:2]

    def _found(self, rows: Batch, *, ranked: bool) -> tuple[np.ndarray, ...]:
        decision = self.model.decision
        found = answers_for(
            self.model, rows, self.top, probabilities=decision.probabilistic, ranked=ranked
        )
        if decision.multilabel and decision.min_probability and found.probabilities is not None:
            found = found.where(found.probabilities >= decision.min_probability)
            found = found.of_rows(self.model.may_answer(rows))
        indptr, ids, p, scores = found
        return indptr, ids, np.full(len(ids), np.nan) if p is None else p, scores

    def _own_columns(self, rows: Batch) -> Iterator[cells.Column]:
        model, least = self.model, self.model.decision.abstains_below
        if model.is_graded:
            yield cells.Floats(model.grades(rows))
            if self.scores:
                yield cells.Floats(model.class_scores(rows)[:, 1])
            return
        indptr, ids, p, scores = self._found(rows, ranked=False)
        padded = np.append(ids, -1), np.append(p, np.nan), np.append(scores, np.nan)
        for rank in range(self._ranks):
            places = np.where(indptr[:-1] + rank < indptr[1:], indptr[:-1] + rank, -1)
            own_ids, own_p, own_scores = (each[places] for each in padded)
            if rank == 0 and model.decision.min_probability:
                own_ids[(own_p < (least or 0)) | ~model.may_answer(rows)] = -1
            yield from self._answers(own_ids, own_p, own_scores)
        if self._has_lists and model.decision.positive_from is not None:
            indptr, ids, p, scores = self._found(rows, ranked=True)
        for items in self._answers(ids, p, scores) if self._has_lists else []:
            yield cells.Lists(items, indptr, separator_of(model.schema.layout))
        if self.probability_of is not None:
            (p,) = probabilities_of(model, rows, [[self.probability_of]], self.top or 1)
            yield cells.Floats(p)

    def _columns(self, rows: Batch) -> list[cells.Column]:
        names = self.request.passthrough
        kept = [cells.kept_column(name, passthrough.kept_cells(rows, name)) for name in names]
        return [*kept, *self._own_columns(rows)]

    def _encoded(self, parsed: Parsed) -> list[Any]:
        """Encode a block, in runs of few enough answers. A row that was skipped gets nulls."""
        batch, _, skipped = parsed
        skipped = np.zeros(len(batch or ()), bool) if skipped is None else skipped
        size = max(1, _ANSWERS_AT_ONCE // min(self.top or 1, len(self.model.classes)))
        runs, start = [], 0
        for gaps in (skipped[k : k + size] for k in range(0, len(skipped), size)):
            count = len(gaps) - int(gaps.sum())
            rows = batch.run(start, start := start + count) if batch and count else None
            columns = self._columns(rows) if isinstance(rows, Batch) else self.empty()
            columns = [cells.WithGaps(x, gaps) for x in columns] if gaps.any() else columns
            runs.append(self.output.encoded(columns))
        return runs

    def empty(self) -> list[cells.Column]:
        nothing = Rows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        rows = Batch(**nothing._asdict(), n_features=self.model.scorer.n_features)
        return [
            *(cells.Kept.of(name, []) for name in self.request.passthrough),
            *self._own_columns(rows),
        ]

    def runs(self, stream: Stream) -> Iterator[Any]:
        return itertools.chain.from_iterable(stream.blocks(self._encoded))

    def write(self, stream: Stream, outs: Sequence[BinaryIO], scratch: str) -> Tally:
        self.output.write_to(outs[0], self.runs(stream), self.empty)
        return Tally()
