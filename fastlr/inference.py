"""From files to a model's features, a batch at a time, for the commands that score rows."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Notes
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.readers.formats import svmlight
from fastlr.readers.opening import Description, Files, open_file
from fastlr.readers.paths import opened
from fastlr.readers.request import Request
from fastlr.readers.source import Source
from fastlr.runtime import progress
from fastlr.runtime.threads import in_threads
from fastlr.spec.layout import Layout

Result = TypeVar("Result")
Features = Callable[[], tuple[Batch, Notes]]  # any thread may run it

PART_BYTES, _AHEAD = 1 << 20, 128 << 20
_ENCODED_BYTES = 128 << 10  # a second or two of work, so that the progress bar tells the truth


def part_bytes(model: Model) -> int:
    return _ENCODED_BYTES if model.featuriser.encoder else PART_BYTES


def remembered_layout(model: Model, given: Layout) -> Layout:
    """How the model's training files were read. One of data frames or of a matrix has no layout."""
    remembered = (model.schema.layout or Layout()).with_kinds(model.featuriser.kinds)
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
    return Request(given, remembered_layout(model, given), **wishes)


@dataclass(frozen=True)
class Stream:
    """The rows of some open files, on their way through a model."""

    model: Model
    request: Request  # its notes are the caller's to tell
    threads: int
    source: Source  # the first
    description: Description  # of that
    files: Iterable[Iterator[Any]]  # the parts of each

    def __post_init__(self) -> None:
        check_content(self.model, self.source, self.description.layout)

    @staticmethod
    def of(model: Model, source: Source, request: Request, threads: int) -> "Stream":
        file = open_file(source, request, part_bytes(model), threads)
        return Stream(model, request, threads, source, file.description, [file.parts])

    def each(self, work: Callable[[Batch], Result]) -> Iterator[Result]:
        """Yield what `work` makes of each batch of features. All threads do both, and the results
        come in order."""
        layout, labelled = self.description.layout, self.request.labelled
        needs_labels = labelled and not (layout.is_text or self.model.decision.multilabel)

        def run(features: Features) -> tuple[list[Result], Notes]:
            batch, notes = features()
            if needs_labels and not (counts := batch.known_labels.per_row).all():
                notes["skipped {} rows with no label"] += int(np.count_nonzero(counts == 0))
                batch = batch.take(counts > 0)
            return [work(batch)] if len(batch) else [], notes

        tasks = self._known_features() if layout.format == "svmlight" else self._featurised()
        for results, notes in in_threads(run, tasks, self.threads):
            self.request.notes.update(notes)
            yield from results

    def _featurised(self) -> Iterator[Features]:
        featuriser = self.model.featuriser.with_encoder(threads=self.threads)
        for parts in self.files:
            own = None
            for part in parts:
                own = own or featuriser.adapted(part, self.request.notes)
                if own.encoder:
                    progress.count_encoded(0, len(part) * len(own.text_columns))
                yield functools.partial(own.transform_noting, part)

    def _known_features(self) -> Iterator[Features]:
        base, n_features = self.description.layout.index_base, self.model.scorer.n_features

        def known(raw: Batch, base: int) -> tuple[Batch, Notes]:
            batch = svmlight.to_features(raw, base, n_features)
            lost = raw.nonzeros - batch.nonzeros
            return batch, Counter({"ignored {} values of features that training never saw": lost})

        for raw in (part for parts in self.files for part in parts):
            if base is None:  # a model fitted on a matrix knows none, so the first part settles it
                base, in_doubt = svmlight.Extent.of(raw).index_base(None, n_features)
                self.request.notes[svmlight.BASE_IN_DOUBT] = int(in_doubt)
            yield functools.partial(known, raw, base)


@contextlib.contextmanager
def streaming_from(
    model: Model, sources: Sequence[Source], request: Request, threads: int
) -> Iterator[Stream]:
    """All the sources as one stream. The notes are told at its start and its end."""
    if any(source.pipe for source in sources):
        threads = 1  # more would read ahead, and hold an answer back until more lines come
    readers = 1 if model.featuriser.encoder else threads
    files = Files(sources, request, part_bytes(model), readers, _AHEAD)
    stream = Stream(model, request, threads, files.first_source, files.first, files.by_file())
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
