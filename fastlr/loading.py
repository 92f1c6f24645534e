"""From files to the pipeline: as a corpus to train on, or as a model's features to score."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastlr.data.corpus import Corpus, number_classes
from fastlr.data.dataset import (
    Dataset,
    InFiles,
    OnDisk,
    draining,
    gather,
    held_bytes,
    in_memory,
    plain_part_bytes,
    reading_threads,
)
from fastlr.data.vocabulary import Census, Counts
from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Featuriser, Matrix, Notes
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.ngrams import Ngrams
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.readers.formats import svmlight
from fastlr.readers.opening import Description, Files
from fastlr.readers.paths import opened
from fastlr.readers.request import Notes as ReaderNotes
from fastlr.readers.request import Request
from fastlr.readers.source import Source
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.spec.layout import Layout
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.plan import Plan
from fastlr.training import pipeline
from fastlr.training.callbacks import Callbacks
from fastlr.training.cross_validation import numbered

Result = TypeVar("Result")
Features = Callable[[], tuple[Batch, Notes]]  # any thread may run it

_STREAMED_PART_BYTES, _STREAMED_AHEAD = 1 << 20, 128 << 20
_LARGEST_HELD = 256 << 20  # fresh memory for more would take longer than a second reading
_SLOW_FORMATS = "json", "xlsx", "folder"


@dataclass(frozen=True)
class Loaded:
    """Training files, after the first pass over them."""

    data: Dataset[Any]
    description: Description  # of the first
    census: Census | None = None  # of features that the reader has hashed

    @property
    def layout(self) -> Layout:
        return self.description.layout


def _read(sources: Sequence[Source], request: Request, plan: Plan, *, for_folds: bool) -> Loaded:
    """Features are kept, on disk if need be. Texts and cells are kept only if they are few or slow
    to read; otherwise this pass only surveys them."""
    memory, threads = plan.memory or default_memory(), thread_count(plan.options.n_jobs)
    sizes = plain_part_bytes(memory), reading_threads(memory, threads), held_bytes(memory) // 2
    stamps = [source.stamp for source in sources]

    def parts(files: Files) -> Iterator[Any]:
        yield from map(numbered, files) if for_folds else files

    def again() -> Iterator[Any]:
        _check_unchanged(sources, stamps)
        yield from parts(Files(sources, replace(request, notes=ReaderNotes()), *sizes))
        _check_unchanged(sources, stamps)

    files = Files(sources, request, *sizes)
    if files.first.layout.format == "vw" and not for_folds:  # each fold takes its own census
        counts = Counts.gathered(parts(files), HASHED_FEATURES, memory, threads)
        return Loaded(counts.data, files.first, counts.census)
    if not files.first.layout.is_text:
        return Loaded(gather(parts(files), memory, threads), files.first)
    is_slow = files.first.layout.format in _SLOW_FORMATS or any(
        x.is_compressed for x in sources if not x.members
    )
    room = held_bytes(memory) if is_slow else min(held_bytes(memory), _LARGEST_HELD)
    held: list[Any] = []
    remaining, size = parts(files), 0 if is_slow or files.size <= room else files.size
    while size <= room:
        if (part := next(remaining, None)) is None:
            return Loaded(in_memory(held, threads, memory), files.first)
        held.append(part)
        size += part.nbytes
    data = InFiles(memory, threads, lambda: draining(held, remaining)).surveyed()
    return Loaded(replace(data, read=again), files.first)


def _check_unchanged(sources: Sequence[Source], stamps: Sequence[Any]) -> None:
    for source, stamp in zip(sources, stamps, strict=True):
        if source.stamp != stamp:
            raise InputError(f"{source.name} changed while it was being read; train on a copy")


@contextlib.contextmanager
def load_files(
    patterns: Sequence[str],
    plan: Plan,
    client: Any = None,
    *,
    for_folds: bool = False,
    passthrough: tuple[str, ...] = (),
    traced: bool = False,
) -> Iterator[Loaded]:
    request = Request(plan.layout, passthrough=passthrough, memory=plan.memory, traced=traced)
    with contextlib.ExitStack() as stack:
        if client is not None:
            from fastlr.data.cluster import connected
            from fastlr.readers import workers

            if plan.memory:
                request.notes.doubt(
                    "--memory does not apply on a cluster; set dask worker's --memory-limit"
                )
            loaded = Loaded(
                *workers.read(stack.enter_context(connected(client)), patterns, request)
            )
            loaded = replace(loaded, data=loaded.data.store(numbered)) if for_folds else loaded
        else:
            sources = stack.enter_context(opened(patterns, request))
            with progress.stage("reading"):
                loaded = _read(sources, request, plan, for_folds=for_folds)
        request.notes.warn()
        yield loaded


def _from_svmlight(data: Dataset[Batch], given: int | None) -> tuple[Dataset[Batch], int, int]:
    """The rows with their indices counted from 0, the number of features, and the file's first
    index."""
    extent = svmlight.Extent.over(data.each(svmlight.Extent.of))
    base, _ = extent.index_base(None if extent.has_zero else given)  # loses no value
    n_features = extent.n_features(base)
    if base in (0, 1):  # all fit, and each part that comes from disk is a fresh copy
        rows = data.view(svmlight.shifted, base, n_features, isinstance(data, OnDisk))
    else:
        rows = data.view(svmlight.to_features, base, n_features)
    return rows, n_features, base


def _featuriser_of(loaded: Loaded) -> Featuriser:
    if loaded.layout.columns:
        from fastlr.featurisers.union import Union  # other inputs start sooner

        return Union(loaded.layout.columns)
    if loaded.layout.is_text:
        return Ngrams()
    return Namespaces(first_lines=loaded.description.first_lines, census=loaded.census)


class TrainingSet(NamedTuple):
    """What `pipeline.train` takes, and the layout for its model to remember."""

    corpus: Corpus
    featuriser: Featuriser
    plan: Plan
    layout: Layout


def training_set(loaded: Loaded, plan: Plan) -> TrainingSet:
    layout, description = loaded.layout, loaded.description
    if layout.format != "svmlight":
        corpus = number_classes(loaded.data, lists=description.lists)
        return TrainingSet(corpus, _featuriser_of(loaded), plan, layout)
    corpus = number_classes(loaded.data, lists=description.lists, hint=svmlight.WEIGHTED_LABELS)
    data, n_features, base = _from_svmlight(corpus.data, layout.index_base)
    # A first line of counts marks a set for extreme classification.
    plan = replace(plan, tree_if_slow=bool(description.counts))
    layout = replace(layout, index_base=base)
    return TrainingSet(replace(corpus, data=data), Matrix(n_features), plan, layout)


def train(loaded: Loaded, plan: Plan, callbacks: Callbacks) -> Model:
    corpus, featuriser, plan, layout = training_set(loaded, plan)
    model = pipeline.train(corpus, featuriser, plan, callbacks)
    return model.with_schema(layout=layout.with_kinds(model.featuriser.kinds))


def each_batch(
    model: Model,
    patterns: Sequence[str],
    layout: Layout,
    n_jobs: int | None,
    work: Callable[[Batch], Result],
    *,
    labelled: bool,
    passthrough: tuple[str, ...] = (),
    keeps_types: bool = False,
) -> Iterator[Result]:
    """Turn the files' rows into the model's features, a few at a time, and yield what `work` makes
    of each batch. All threads do both, and the results come in order."""
    featuriser, threads = model.featuriser, thread_count(n_jobs)
    # A model of data frames or of a matrix has no layout.
    remembered = (model.schema.layout or Layout()).with_kinds(featuriser.kinds)
    wanted = (remembered if featuriser.makes_features else Layout("svmlight")).content
    if not featuriser.makes_features and layout.format is None:
        remembered = replace(remembered, format="svmlight")
    request = Request(layout, remembered, labelled, passthrough, keeps_types=keeps_types)
    with opened(patterns, request, streams=not labelled) as sources:
        if any(source.pipe for source in sources):
            threads = 1  # more would read ahead, and hold an answer back until more lines come
        files = Files(sources, request, _STREAMED_PART_BYTES, threads, _STREAMED_AHEAD)
        if (found := files.first.layout).content != wanted:
            raise InputError(
                f"{sources[0].name} reads as {found.format}, but the model was trained on "
                f"{wanted}; if that is wrong, name the --format"
            )
        request.notes.warn()
        needs_labels = labelled and not (found.is_text or model.decision.multilabel)

        def run(features: Features) -> tuple[list[Result], Notes]:
            batch, notes = features()
            if needs_labels and not (counts := batch.known_labels.per_row).all():
                notes["skipped {} rows with no label"] += int(np.count_nonzero(counts == 0))
                batch = batch.take(counts > 0)
            return [work(batch)] if len(batch) else [], notes

        tasks = _known_features if found.format == "svmlight" else _featurised
        for results, notes in in_threads(run, tasks(model, files, request), threads):
            request.notes.update(notes)
            yield from results
    request.notes.warn()


def _featurised(model: Model, files: Files, request: Request) -> Iterator[Features]:
    for parts in files.by_file():
        own = None
        for part in parts:
            own = own or model.featuriser.adapted(part, request.notes)
            yield functools.partial(own.transform_noting, part)


def _known_features(model: Model, files: Files, request: Request) -> Iterator[Features]:
    base, n_features = files.first.layout.index_base, model.scorer.n_features

    def known(raw: Batch, base: int) -> tuple[Batch, Notes]:
        batch = svmlight.to_features(raw, base, n_features)
        lost = raw.nonzeros - batch.nonzeros
        return batch, Counter({"ignored {} values of features that training never saw": lost})

    for raw in files:
        if base is None:  # a model fitted on a matrix knows none, so the first part settles it
            base, in_doubt = svmlight.Extent.of(raw).index_base(None, n_features)
            request.notes["took indices to start at {}; if not, use --index-base 0"] = int(in_doubt)
        yield functools.partial(known, raw, base)
