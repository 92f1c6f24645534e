"""Copying the rows that score high enough."""

import contextlib
import functools
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from fastlr.model.answers import probabilities_of
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.predict.outputs import Shard
from fastlr.predict.quantiles import Ranks
from fastlr.predict.shards import Job, Run, Steps
from fastlr.predict.stream import Stream
from fastlr.read.request import Request
from fastlr.runtime import progress
from fastlr.runtime.atomic import writing_temporary
from fastlr.write import verbatim
from fastlr.write.files import writing
from fastlr.write.folder import Folder, Tally

USUAL_THRESHOLD = 0.5


@dataclass(frozen=True)
class Filter(Job):
    model: Model
    request: Request
    classes: Sequence[int]
    least: float = 0.0  # score: a probability, or a grade
    invert: bool = False
    positive_below: float | None = None  # a row must also be less likely to be the positive class
    is_ranked: bool = False

    def with_models_threshold(self) -> "Filter":
        """Pass no row that the model gives to its positive class, unless that class is wanted."""
        positive, least = self.model.decision.positive, self.model.decision.positive_from
        least = USUAL_THRESHOLD if least is None else least
        if positive is None or positive in self.classes:
            return replace(self, least=least if self.classes == [positive] else USUAL_THRESHOLD)
        are_all_others = len(self.classes) == len(self.model.classes) - 1
        return replace(self, least=0 if are_all_others else USUAL_THRESHOLD, positive_below=least)

    @property
    def threshold(self) -> float:
        """The score from which rows pass."""
        is_the_rest = self.positive_below is not None and not self.least
        return 1 - (self.positive_below or 0) if is_the_rest else self.least

    def _scores(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's probability, and whether it passes."""
        if self.positive_below is None:
            (scores,) = probabilities_of(self.model, batch, [self.classes])
            passes = self.model.on_scale(scores) >= self.least
        else:
            groups = self.classes, [self.model.decision.positive or 0]
            scores, positive = probabilities_of(self.model, batch, groups)
            passes = (scores >= self.least) & (positive < self.positive_below)
        passes_all = self.threshold <= self.model.on_scale(np.zeros(1))
        return scores, passes & (self.model.are_familiar(batch) | passes_all)

    def _signed_scores(self, batch: Batch) -> np.ndarray:
        """Return the scores, with a minus on those of unfamiliar rows, which rank last."""
        return self._scores(batch)[0] * np.where(self.model.are_familiar(batch), 1, -1)

    def rank(self, stream: Stream, scratch: str) -> Ranks:
        """Score the rows, and keep the scores in a file, below the stamps of the inputs."""

        def summaries(file: BinaryIO) -> Iterator[Ranks]:
            for scores in stream.each(self._signed_scores):
                file.write(scores.data)
                yield Ranks.of(self.model.on_scale(scores.clip(min=0)))

        with open(scratch, "wb") as file:
            file.write(stream.stamps)
            return Ranks.merged(summaries(file))

    def _ranked(
        self, stream: Stream, scratch: str
    ) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        with open(scratch, "rb") as file:
            stamps = file.read(len(stream.stamps))
            for part in stream.parts():
                if len(scores := np.frombuffer(file.read(8 * len(part)))) < len(part):
                    raise stream.source.changed()
                yield part, np.abs(scores), self.model.on_scale(scores.clip(min=0)) >= self.least
        if stamps != stream.stamps:
            raise stream.source.changed()

    def write(self, stream: Stream, outs: Sequence[BinaryIO], scratch: str) -> Tally:
        """Write the rows that pass. The second of `outs`, if there is one, gets the other rows."""
        rows = passed = 0
        with contextlib.ExitStack() as stack:
            opened = stream.source, stream.description, stream.request
            copiers = [stack.enter_context(verbatim.copier(*opened, out)) for out in outs]

            def encoded(
                part: Part, scores: np.ndarray, passes: np.ndarray
            ) -> tuple[np.ndarray, list[object]]:
                sides = zip(copiers, (passes != self.invert, passes == self.invert), strict=False)
                scores = self.model.on_scale(scores)
                return passes, [each.encoded(part, scores, wanted) for each, wanted in sides]

            if self.is_ranked:
                results: Iterator[tuple[np.ndarray, list[object]]]
                results = itertools.starmap(encoded, self._ranked(stream, scratch))
            else:
                results = stream.each(lambda batch: encoded(batch, *self._scores(batch)))
            for passes, runs in results:
                rows, passed = rows + len(passes), passed + int(np.count_nonzero(passes))
                for each, run in zip(copiers, runs, strict=True):
                    each.write(run)
        return Tally(rows, passed, self.threshold)


def _ranked(job: Filter, ranks: Ranks, share: float) -> Filter:
    return replace(job, least=ranks.threshold(share), is_ranked=True)


def _without_warnings(job: Filter) -> AbstractContextManager[object]:
    """Silence the notes on the rows, since the pass that ranks them has given those."""
    return warnings.catch_warnings(action="ignore") if job.is_ranked else contextlib.nullcontext()


def into_files(
    job: Filter,
    opened: Callable[[], AbstractContextManager[Stream]],
    paths: Sequence[str],
    share: float | None,
) -> list[Tally]:
    """Filter all inputs into one file, or two. With a `share`, that many of the rows pass."""
    with contextlib.ExitStack() as stack:
        scratch = ""
        if share:
            with writing_temporary("the scores"):
                scratch = os.path.join(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="fastlr-")), "scores"
                )
            with progress.stage("ranking"), opened() as stream:
                verbatim.check(stream.source, stream.description, stream.request, paths)
                job = _ranked(job, job.rank(stream, scratch), share)
        stack.enter_context(_without_warnings(job))
        stream = stack.enter_context(opened())
        verbatim.check(stream.source, stream.description, stream.request, paths)
        outs = [stack.enter_context(writing(path, stream.threads)) for path in paths]
        return [job.write(stream, outs, scratch)]


def _rank(job: Filter, folder: Folder, shard: Shard, stream: Stream) -> Steps[Ranks]:
    verbatim.check(stream.source, stream.description, stream.request, [])
    yield from stream.read_ahead(featurises=True)
    return job.rank(stream, folder.scratch(shard.record.name))


def into_folders(job: Filter, run: Run, share: float | None) -> list[Tally]:
    if share and run.done:  # they have the threshold of these very inputs
        job = replace(job, least=run.done[0].threshold)
    elif share:
        with progress.stage("ranking"):
            each = run.each(job, functools.partial(_rank, job, run.outputs.folders[0]))
            job = _ranked(job, Ranks.merged(each), share)
    with _without_warnings(job):
        return run.write(job)
