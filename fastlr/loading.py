"""From files to the pipeline, as a corpus to train on."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from fastlr.errors import InputError, warn_of
from fastlr.featurisers.featuriser import Featuriser, Matrix
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.ngrams import Ngrams
from fastlr.inference import check_content, remembered_layout
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.part import keys_of
from fastlr.readers.formats import svmlight
from fastlr.readers.mixing import MixedFiles
from fastlr.readers.opening import Description, Files
from fastlr.readers.paths import opened
from fastlr.readers.request import Notes as ReaderNotes
from fastlr.readers.request import Request
from fastlr.readers.source import RowWasCut, Source
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.spec.layout import Layout
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.plan import Plan
from fastlr.training import pipeline
from fastlr.training.callbacks import Callbacks
from fastlr.training.cross_validation import numbered

_LARGEST_HELD = 256 << 20  # fresh memory for more would take longer than a second reading
_HELD_OF_A_STREAM, _SURELY_HELD = 64 << 20, 1 / 32  # files of this share of it need no mixing
_LEAST_SCALE = 1.5
_SLOW_FORMATS = "json", "xlsx", "folder"


@dataclass(frozen=True)
class Loaded:
    """Training files, after the first pass over them."""

    data: Dataset[Any]
    description: Description  # of the first
    census: Census | None = None  # of features that the reader has hashed
    rest: Iterable[Any] = ()  # of a stream, whose start is `data`; see `Corpus`
    scale: float = 1.0
    again: Callable[[], "Loaded"] | None = None  # for when its pieces turn out to cut a row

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
    is_slow = files.first.layout.format in _SLOW_FORMATS or any(x.is_compressed for x in sources)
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


def _read_once(sources: Sequence[Source], request: Request, plan: Plan, known: int) -> Loaded:
    """Hold the first rows of a stream that mixes the files. `known` rows came before them."""
    memory, threads = plan.memory or default_memory(), thread_count(plan.options.n_jobs)
    sizes = plain_part_bytes(memory), reading_threads(memory, threads)
    room, on_disk = _HELD_OF_A_STREAM, sum(source.size for source in sources)
    mixes = plan.options.shuffle and on_disk > min(room, held_bytes(memory)) * _SURELY_HELD
    if not (is_piped := any(source.pipe for source in sources)):
        is_compressed = any(source.is_compressed for source in sources)
        if is_compressed and on_disk <= room:
            room = _LARGEST_HELD  # it has no pieces to mix, but may well fit
        elif not is_compressed and on_disk > room:
            room //= 4  # its pieces are mixed already, so these rows only serve as the sample
    room = min(room, held_bytes(memory))
    files = (
        MixedFiles(sources, request, *sizes, plan.options.random_state)
        if mixes
        else Files(sources, request, *sizes)
    )

    def again() -> Loaded:
        request.notes.clear()
        return _read_once(sources, replace(request, finds_rows=True), plan, known)

    def keyed(rows: int) -> Iterator[Any]:
        for part in files:
            yield replace(part, keys=keys_of(np.arange(rows, rows := rows + len(part))))

    def rest() -> Iterator[Any]:
        files.show_progress()
        yield from draining(following, remaining)
        request.notes.warn()

    held, size, remaining = [], 0, keyed(known)
    try:
        while size <= room and (part := next(remaining, None)) is not None:
            held.append(part)
            size += part.nbytes
        following = list(itertools.islice(remaining, 1))
    except RowWasCut:
        if request.finds_rows:
            raise
        return again()
    loaded = Loaded(in_memory(held, threads, memory), files.first)
    if not following:
        return loaded
    scale = math.inf if is_piped else max(files.size / (len(held) * sizes[0]), _LEAST_SCALE)
    return replace(loaded, rest=rest(), scale=scale, again=None if request.finds_rows else again)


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
    earlier: Model | None = None,
) -> Iterator[Loaded]:
    """`earlier` is a model that goes on to learn these rows."""
    request = Request(plan.layout, passthrough=passthrough, memory=plan.memory, traced=traced)
    if earlier is not None:
        remembered = remembered_layout(earlier, plan.layout)
        weights = plan.layout.weight_column or remembered.weight_column
        given = replace(plan.layout, weight_column=weights)
        request = replace(request, given=given, remembered=remembered, updates=True)
    if plan.options.is_online and client is not None:
        raise InputError(
            "solver 'online' runs on one machine; 'auto', 'newton' and 'gd' run on a cluster"
        )
    encoder_of(plan)  # so that what is wrong with it is known before the rows are read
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
            once, known = plan.options.is_online and not for_folds, earlier and earlier.report.rows
            sources = stack.enter_context(opened(patterns, request, streams=once, steady=True))
            with progress.stage("reading"):
                if once:
                    loaded = _read_once(sources, request, plan, known or 0)
                else:
                    loaded = _read(sources, request, plan, for_folds=for_folds)
            if earlier is not None:
                check_content(earlier, sources[0], loaded.layout)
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
        from fastlr.featurisers.table import TableUnion  # other inputs start sooner

        return TableUnion(loaded.layout.columns)
    if loaded.layout.is_text:
        return Ngrams()
    return Namespaces(first_lines=loaded.description.first_lines, census=loaded.census)


def encoder_of(plan: Plan) -> Callable[[Featuriser], Featuriser]:
    """Open the plan's encoder, if it has one. The result adds it to a featuriser."""
    if plan.encoder is None:
        return lambda featuriser: featuriser
    from fastlr.featurisers.encoded import Encoded
    from fastlr.featurisers.encoder import Cache, SentenceEncoder

    threads = thread_count(plan.options.n_jobs)
    encoder = replace(SentenceEncoder.named(plan.encoder), threads=threads)
    return lambda featuriser: Encoded(featuriser, replace(encoder, cache=Cache()))


class TrainingSet(NamedTuple):
    """What `pipeline.train` takes, and the layout for its model to remember."""

    corpus: Corpus
    featuriser: Featuriser
    plan: Plan
    layout: Layout


def _corpus(loaded: Loaded, *, lists: bool, is_all: bool) -> Corpus:
    hint = svmlight.WEIGHTED_LABELS * (loaded.layout.format == "svmlight")
    corpus = number_classes(loaded.data, lists=lists, hint=hint, is_all=is_all)
    return replace(corpus, rest=loaded.rest, scale=loaded.scale)


def _shifted(batch: Batch, base: int, n_features: int) -> Batch:
    if base and svmlight.Extent.of(batch).has_zero:
        raise InputError(
            "a row has the index 0, but the earlier rows were taken to start at 1; train with "
            "--index-base 0"
        )
    return svmlight.shifted(batch, base, max(batch.n_features - base, n_features))


def training_set(loaded: Loaded, plan: Plan) -> TrainingSet:
    layout, description = loaded.layout, loaded.description
    corpus = _corpus(loaded, lists=description.lists, is_all=loaded.scale == 1)
    plan = replace(plan, is_from_files=True, layout=layout)
    if plan.encoder and not layout.is_text:
        raise InputError(f"an encoder needs texts, and these rows are {layout.content}")
    if layout.format != "svmlight":
        return TrainingSet(corpus, encoder_of(plan)(_featuriser_of(loaded)), plan, layout)
    data, n_features, base = _from_svmlight(corpus.data, layout.index_base)
    corpus = replace(
        corpus,
        data=data,
        rest=(_shifted(x, base, n_features) for x in loaded.rest) if loaded.scale > 1 else (),
    )
    # A first line of counts marks a set for extreme classification.
    plan = replace(plan, tree_if_slow=bool(description.counts))
    return TrainingSet(corpus, Matrix(n_features), plan, replace(layout, index_base=base))


def _with_whole_rows(learn: Callable[[Loaded], Model], loaded: Loaded) -> Model:
    try:
        return learn(loaded)
    except RowWasCut:
        if loaded.again is None:
            raise
    return learn(loaded.again())


def train(loaded: Loaded, plan: Plan, callbacks: Callbacks) -> Model:
    def learn(loaded: Loaded) -> Model:
        corpus, featuriser, own, layout = training_set(loaded, plan)
        model = pipeline.train(corpus, featuriser, own, callbacks)
        return model.with_schema(layout=layout.with_kinds(model.featuriser.kinds))

    return _with_whole_rows(learn, loaded)


def update(model: Model, loaded: Loaded, plan: Plan, callbacks: Callbacks) -> Model:
    """Go on from an online model, with the rows that `load_files` has read for it."""

    def learn(loaded: Loaded) -> Model:
        corpus = _corpus(loaded, lists=model.decision.multilabel, is_all=False)
        featuriser, width = model.featuriser, model.scorer.n_features
        if isinstance(featuriser, Namespaces):
            featuriser = replace(featuriser, first_lines=loaded.description.first_lines)
        elif not featuriser.makes_features:
            extent = svmlight.Extent.over(corpus.data.each(svmlight.Extent.of))
            base, in_doubt = extent.index_base(loaded.layout.index_base, width)
            warn_of({svmlight.BASE_IN_DOUBT: int(in_doubt)})
            data = corpus.data.view(_shifted, base, extent.n_features(base))
            corpus = replace(
                corpus, data=data, rest=(_shifted(x, base, width) for x in corpus.rest)
            )
        return pipeline.update(
            replace(model, featuriser=featuriser),
            corpus,
            replace(plan, is_from_files=True),
            callbacks,
        )

    return _with_whole_rows(learn, loaded)
