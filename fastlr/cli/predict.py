"""`fastlr predict`, and what all commands share that run a model over files."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from fastlr.cli import cells, shards
from fastlr.cli.console import announce_compilation, progress_bar, say
from fastlr.cli.describe import opened_model
from fastlr.cli.options import Flags, given
from fastlr.cli.output import (
    Output,
    check_output,
    input_folder_around,
    is_flat,
    is_parquet,
    kept_names,
    separator_of,
)
from fastlr.errors import DataWarning, InputError
from fastlr.inference import Stream, request_for, streaming
from fastlr.model.trained import Model
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.labels import class_number
from fastlr.readers.request import Request
from fastlr.runtime import progress
from fastlr.runtime.memory import reuse_freed
from fastlr.runtime.tasks import thread_count
from fastlr.spec.arrays import Rows
from fastlr.spec.layout import Layout
from fastlr.spec.plan import settings_of

_ANSWERS_AT_ONCE = 1 << 18
_NOUNS = ("label", "labels"), ("probability", "probabilities"), ("score", "scores")


def load_model(flags: Flags) -> Model:
    model = opened_model(flags)
    if flags["beam"] and model.scorer.with_beam(flags["beam"]) is None:
        raise InputError(f"{flags['model']} is no label tree, so --beam does not apply")
    return model.with_beam(flags["beam"])


def layout_of(flags: Flags) -> Layout:
    return Layout(**settings_of(Layout, given(flags)))


@contextlib.contextmanager
def scoring(flags: Flags) -> Iterator[None]:
    """Show the progress, unless the results go to the terminal."""
    reuse_freed()
    if not flags["quiet"]:
        announce_compilation()
    is_printed = flags.get("output", "") in (None, "-") and sys.stdout.isatty()
    with progress_bar(quiet=is_printed or flags["quiet"]), progress.stage("scoring"):
        yield


def stream_of(flags: Flags, model: Model, request: Request) -> AbstractContextManager[Stream]:
    if flags.get("scheduler"):
        raise InputError("--scheduler writes a file for each input, so it needs -o FOLDER/")
    return streaming(model, flags["data"], request, thread_count(flags["n_jobs"]))


@dataclass(frozen=True)
class _Predictions(shards.Job):
    """The columns that `predict` writes."""

    added_suffix = ".jsonl"

    model: Model
    request: Request
    path: str | None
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

    @cached_property
    def output(self) -> Output:
        nouns = _NOUNS[: 2 + self.scores]
        ends = [f"_{rank + 1}" * bool(rank) for rank in range(self._ranks)]
        names = [noun + end for end in ends for noun, _ in nouns]
        names += [plural for _, plural in nouns] * self._has_lists
        names += ["probability_of"] * (self.probability_of is not None)
        return Output(self.path, [*kept_names(self.request.passthrough, names), *names])

    def _answers(self, ids: np.ndarray, p: np.ndarray, scores: np.ndarray) -> list[cells.Column]:
        columns = [cells.Answers(self._classes, ids), cells.Numbers(p), cells.Numbers(scores)]
        return columns[: 2 + self.scores]

    def _found(self, rows: Batch, *, ranked: bool) -> tuple[np.ndarray, ...]:
        decision = self.model.decision
        found = self.model.answers(
            rows, self.top, probabilities=decision.probabilistic, ranked=ranked
        )
        if decision.multilabel and decision.min_probability is not None:
            found = found.from_probability(decision.min_probability)
        indptr, ids, p, scores = found
        return indptr, ids, np.full(len(ids), np.nan) if p is None else p, scores

    def _own_columns(self, rows: Batch) -> Iterator[cells.Column]:
        model, least = self.model, self.model.decision.abstains_below
        indptr, ids, p, scores = self._found(rows, ranked=False)
        padded = np.append(ids, -1), np.append(p, np.nan), np.append(scores, np.nan)
        for rank in range(self._ranks):
            places = np.where(indptr[:-1] + rank < indptr[1:], indptr[:-1] + rank, -1)
            own_ids, own_p, own_scores = (each[places] for each in padded)
            if rank == 0 and least is not None:
                own_ids[own_p < least] = -1
            yield from self._answers(own_ids, own_p, own_scores)
        if self._has_lists and model.decision.positive_from is not None:
            indptr, ids, p, scores = self._found(rows, ranked=True)
        for items in self._answers(ids, p, scores) * self._has_lists:
            yield cells.Lists(items, indptr, separator_of(model.schema.layout))
        if self.probability_of is not None:
            yield cells.Numbers(model.probability_of(rows, [self.probability_of], self.top or 1))

    def encoded(self, batch: Batch) -> list[Any]:
        size = max(1, _ANSWERS_AT_ONCE // min(self.top or 1, len(self.model.classes)))
        runs = []
        for start in range(0, len(batch), size):
            rows = batch.run(start, start + size)
            kept = [
                cells.kept_column(name, passthrough.kept_cells(rows, name))
                for name in self.request.passthrough
            ]
            runs.append(self.output.encoded([*kept, *self._own_columns(rows)]))
        return runs

    def empty(self) -> list[cells.Column]:
        nothing = Rows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        rows = Batch(**nothing._asdict(), n_features=self.model.scorer.n_features)
        return [
            *(cells.Kept.of(name, []) for name in self.request.passthrough),
            *self._own_columns(rows),
        ]

    def runs(self, stream: Stream) -> Iterator[Any]:
        return itertools.chain.from_iterable(stream.each(self.encoded))

    def write(self, stream: Stream, outs: Sequence[BinaryIO]) -> shards.Record:
        self.output.write_to(outs[0], self.runs(stream), self.empty)
        return {"counts": {}}


def run_predict(flags: Flags) -> None:
    model = load_model(flags).with_min_probability(flags["min_probability"])
    path, kept = flags["output"], tuple(dict.fromkeys(flags["keep"]))
    if (wanted := flags["probability_of"]) is not None:
        model.decision.require_probabilities()
        wanted = class_number(model.labels, wanted, "--probability-of")
    path = None if (is_sharded := shards.is_folder(path)) else path
    wishes = {"labelled": False, "passthrough": kept, "keeps_types": is_parquet(path)}
    request = request_for(model, layout_of(flags), **wishes)
    job = _Predictions(model, request, path, flags["top"], wanted, flags["scores"])
    if is_sharded:
        with scoring(flags), shards.sharded(flags, job) as run:
            files = run.write(job)["files"]
        if not flags["quiet"]:
            say(f"{flags['output']} has the predictions of {files:,} file" + "s" * (files != 1))
        run.check()
        return
    if path not in (None, "-"):
        check_output(path, [flags["model"], *flags["data"]])
        if around := input_folder_around(path, flags["data"]):
            message = f"{path} is within the input {around}, so a later run would read it as data"
            warnings.warn(message, DataWarning, stacklevel=1)
    with scoring(flags), stream_of(flags, model, request) as stream:
        job.output.write(job.runs(stream), job.empty)
