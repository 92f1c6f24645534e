"""From files to a model's features, for the commands that score rows.

One thread takes a block of the file from its bytes to the results, which come in order.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from fastlr.errors import BadVector, InputError
from fastlr.model import familiarity
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.read.chunks import Parsed, Task, done
from fastlr.read.formats import svmlight
from fastlr.read.opening import File, Files, open_file
from fastlr.read.paths import opened
from fastlr.read.request import Notes, Request
from fastlr.read.source import Source
from fastlr.runtime import progress
from fastlr.runtime.threads import in_threads
from fastlr.settings.layout import Layout

Result = TypeVar("Result")
Featurise = Callable[[Any], tuple[Batch, Counter[str]]]

PART_BYTES, _AHEAD = 1 << 20, 128 << 20
_ENCODED_BYTES = 128 << 10  # a second or two of work, so that the progress bar tells the truth


def part_bytes(model: Model) -> int:
    return _ENCODED_BYTES if model.featuriser.encoder else PART_BYTES


def remembered_layout(model: Model, given: Layout) -> Layout:
    """Return how the model's training files were read. One of data frames or of a matrix has no
    layout."""
    remembered = (model.schema.layout or Layout()).with_kinds(model.featuriser.kinds)
    remembered = replace(remembered, graded=model.is_graded)
    is_matrix = not model.featuriser.makes_features and given.format is None
    return replace(remembered, format="svmlight") if is_matrix else remembered


def check_content(model: Model, source: Source, found: Layout) -> None:
    wanted = remembered_layout(model, Layout()).content
    if found.content != wanted:
        raise InputError(
            f"{source.name} reads as {found.format}, but the model was trained on {wanted}; if "
            "that is wrong, name the --format"
        )


def request_for(model: Model, given: Layout, **wishes: Any) -> Request:
    is_passing = model.featuriser.is_rounded  # only frozen features are made of cells as they lie
    remembered = remembered_layout(model, given)
    return Request(given, remembered, has_model=True, is_passing=is_passing, **wishes)


def _known_features(n_features: int, base: int, raw: Batch) -> tuple[Batch, Counter[str]]:
    batch = svmlight.to_features(raw, base, n_features)
    lost = raw.nonzeros - batch.nonzeros
    return batch, Counter({"ignored {} values of features that training never saw": lost})


@dataclass
class Stream:
    """The rows of some open files, on their way through a model."""

    model: Model
    request: Request  # its notes are the caller's to tell
    threads: int
    sources: Sequence[Source]
    first: File
    each_file: Callable[[Callable[[File], Iterator[Task]]], Iterator[Task]]
    is_over: Callable[[], bool] = bool  # whether the results are no longer wanted

    def __post_init__(self) -> None:
        self.source, self.description = self.first.source, self.first.description
        self._index_base = self.description.layout.index_base
        self._ready: Iterator[Task] | None = None  # see `read_ahead`
        check_content(self.model, self.source, self.description.layout)

    @staticmethod
    def of(
        model: Model, source: Source, request: Request, threads: int, is_over: Callable[[], bool]
    ) -> "Stream":
        file = open_file(source, request, part_bytes(model), threads)
        return Stream(model, request, threads, [source], file, lambda x: x(file), is_over)

    @property
    def stamps(self) -> bytes:
        """They change when a file does."""
        return np.array([x for source in self.sources for x in source.stamp], np.int64).tobytes()

    def _featurise(self, first_rows: Part, notes: Notes) -> Featurise:
        """Return how the rows of a file become features, which its first rows may settle."""
        if self.description.layout.format != "svmlight":
            own = self.model.featuriser.with_encoder(threads=self.threads).adapted(
                first_rows, notes
            )
            return own.packed if own.is_rounded else own.transform_noting
        assert isinstance(first_rows, Batch)
        n_features = self.model.scorer.n_features
        if self._index_base is None:  # a model that was fitted on a matrix knows none
            self._index_base, in_doubt = svmlight.Extent.of(first_rows).index_base(None, n_features)
            notes[svmlight.BASE_IN_DOUBT] = int(in_doubt)
        return functools.partial(_known_features, n_features, self._index_base)

    def _featurised(self, featurise: Featurise, task: Task) -> Parsed:
        part, notes, skipped = task()
        if not part:
            return Parsed(None, notes, skipped)
        if self.model.featuriser.encoder:
            progress.count_encoded(0, len(part) * len(self.model.featuriser.text_columns))
        batch, own = featurise(part)
        notes.update(own)
        batch = familiarity.marked(batch, part, self.model)
        if not (self.request.labelled or self.request.given.label_from_path):
            notes[familiarity.NOTE] += int(np.count_nonzero(~self.model.are_familiar(batch)))
        return Parsed(batch, notes, skipped)

    def _tasks(self, file: File) -> Iterator[Task]:
        """Yield the file's tasks, which then give batches of features."""
        featurise = None
        for task in file.tasks:
            if featurise is None:
                task = done(parsed := task())
                featurise = self._featurise(parsed.part, file.notes) if parsed.part else None
            yield functools.partial(self._featurised, featurise, task) if featurise else task

    def _results(self, work: Callable[[Parsed], Result], tasks: Iterator[Task]) -> Iterator[Result]:
        def run(task: Task) -> tuple[Result, Notes, int]:
            if self.is_over():
                raise InterruptedError
            parsed = task()
            return work(parsed), parsed.notes, len(parsed.part or ())

        rows = 0
        try:
            for result, notes, count in in_threads(run, tasks, self.threads):
                self.request.notes.update(notes)
                rows += count
                yield result
        except BadVector as error:
            raise InputError(f"row {rows + error.row + 1} {error.problem}") from error

    def _finished(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Run the tasks now. Their notes are taken, so they come back without."""
        return iter(list(self._results(lambda x: done(x._replace(notes=Notes())), tasks)))

    def read_ahead(self, *, featurises: bool) -> Iterator[None]:
        """Parse a file that is held in memory, and make its features. It yields after each step."""
        if self.source.content is None:
            return
        file = replace(self.first, tasks=self._finished(self.first.tasks))
        self.each_file = lambda tasks_of: tasks_of(file)
        yield
        if featurises:
            self._ready = self._finished(self._tasks(file))
            yield

    def blocks(self, work: Callable[[Parsed], Result]) -> Iterator[Result]:
        """Yield what `work` makes of each block, whose part is a batch of features or empty."""
        return self._results(work, self._ready or self.each_file(self._tasks))

    def each(self, work: Callable[[Batch], Result]) -> Iterator[Result]:
        """Yield what `work` makes of each batch of features that has rows."""
        layout, labelled = self.description.layout, self.request.labelled
        needs_labels = labelled and not (layout.is_text or self.model.decision.multilabel)

        def results(parsed: Parsed) -> list[Result]:
            batch = parsed.part
            if batch and needs_labels and not (counts := batch.known_labels.per_row).all():
                parsed.notes["skipped {} rows with no label"] += int(np.count_nonzero(counts == 0))
                batch = batch.take(counts > 0)
            return [work(cast(Batch, batch))] if batch else []

        return itertools.chain.from_iterable(self.blocks(results))

    def parts(self) -> Iterator[Part]:
        """Yield the rows as they are read, with no features."""
        tasks = self.each_file(lambda file: file.tasks)
        return filter(None, self._results(lambda parsed: parsed.part, tasks))


@contextlib.contextmanager
def streaming_from(
    model: Model, sources: Sequence[Source], request: Request, threads: int
) -> Iterator[Stream]:
    """Yield all the sources as one stream. The notes are told at its start and its end."""
    if any(source.pipe for source in sources):
        threads = 1  # more would read ahead, and hold an answer back until more lines come
    files = Files(sources, request, part_bytes(model), threads, _AHEAD)
    stream = Stream(model, request, threads, sources, files.first_file, files.each)
    request.notes.warn()
    yield stream
    request.notes.warn()


@contextlib.contextmanager
def streaming(
    model: Model, patterns: Sequence[str], request: Request, threads: int
) -> Iterator[Stream]:
    with (
        opened(patterns, request, streams=not request.labelled) as sources,
        streaming_from(model, sources, request, threads) as stream,
    ):
        yield stream
