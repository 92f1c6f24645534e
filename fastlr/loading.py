"""From files to the pipeline, as a corpus to train on."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from fastlr.data.corpus import Corpus, keyed_by_number, number_classes
from fastlr.data.dataset import (
    Dataset,
    OnDisk,
    block_bytes,
    gather,
    held_bytes,
    in_memory,
    plain_part_bytes,
    reading_threads,
)
from fastlr.data.grades import graded_corpus, with_grades
from fastlr.data.sampling import ReadBlock, Seekable, from_the_start, is_large
from fastlr.errors import InputError, warn_of
from fastlr.featurise.encoded import Encoded
from fastlr.featurise.encoder import Cache, SentenceEncoder
from fastlr.featurise.featuriser import Featuriser, Matrix
from fastlr.featurise.namespaces import Namespaces
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import TableUnion
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import are_grades
from fastlr.predict.stream import check_content, remembered_layout
from fastlr.read.formats import svmlight
from fastlr.read.opening import Description, Files
from fastlr.read.paths import opened
from fastlr.read.ranges import PlainFiles, ReadInOrder
from fastlr.read.request import Notes, Request
from fastlr.read.source import Source
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.settings import limits
from fastlr.settings.layout import Layout
from fastlr.settings.plan import Plan
from fastlr.train import train
from fastlr.training.callbacks import Callbacks
from fastlr.update.more_rows import update

Result = TypeVar("Result")


@dataclass(frozen=True)
class Loaded:
    """Training files: all their rows, or a sample and a way to the rest. See `Corpus`."""

    data: Dataset[Any]
    description: Description  # of the first
    rest: Iterable[ReadBlock] = ()
    scale: float = 1.0
    in_order: Callable[[], "Loaded"] | None = None  # reads all rows, if these are a sample
    warn: Callable[[], None] = lambda: None  # of the rows, once all are read

    @property
    def layout(self) -> Layout:
        return self.description.layout


def _streams(plan: Plan, *, for_folds: bool) -> bool:
    """Return whether rows are learnt as they come, so that none has to be kept."""
    return plan.options.is_online and not (plan.options.shuffle or for_folds)


def _in_order(
    sources: Sequence[Source], request: Request, plan: Plan, *, for_folds: bool
) -> Loaded:
    """Read all rows, and keep them in memory or on disk. The online solver takes them as they come
    if they need no mixing."""
    memory, threads = plan.memory or default_memory(), thread_count(plan.options.n_jobs)
    sizes = plain_part_bytes(memory), reading_threads(memory, threads), held_bytes(memory) // 2
    files = Files(sources, request, *sizes)
    parts = map(keyed_by_number, files) if for_folds else iter(files)
    if _streams(plan, for_folds=for_folds):
        sample, rest, scale = from_the_start(parts)
        data = in_memory(sample, threads, memory)
        return Loaded(data, files.first, rest=rest, scale=scale, warn=request.notes.warn)
    return Loaded(gather(parts, memory, threads), files.first)


def _sampled(sources: Sequence[Source], request: Request, plan: Plan) -> Loaded | None:
    """Draw a sample from large plain files, or return None if they are to be read in order."""
    memory, options = plan.memory or default_memory(), plan.options
    threads = thread_count(options.n_jobs)
    room = min(limits.SMALL_BYTES, held_bytes(memory)) if options.is_online else limits.SMALL_BYTES
    if not options.shuffle or sum(source.size for source in sources) <= room:
        return None
    if (files := PlainFiles.of(sources, request)) is None:
        return None
    if not (files.first.layout.is_text or options.is_online):
        return None  # such rows are features already, and are stored as they are read
    block = block_bytes(memory, len(files.first.layout.columns or ()))
    seekable = Seekable(files.read, files.size, files.size, block, reading_threads(memory, threads))
    rows, size = seekable.estimated_size()
    files.notes.clear()
    if not is_large(rows, size) and size <= room:
        return None
    sample, rest, scale = seekable.draw(rows, size, options.random_state, mixes=options.is_online)
    if not any(len(part.known_labels.ids) for part in sample):
        return None
    request.notes.update(files.doubts)

    def in_order() -> Loaded:
        with progress.stage("reading"):
            loaded = _in_order(
                sources, replace(request, notes=(notes := Notes())), plan, for_folds=False
            )
        files.notes.clear()
        notes.subtract(notes & files.doubts)
        notes.warn()
        return loaded

    data = in_memory(sample, threads, memory)
    return Loaded(data, files.first, rest, scale, in_order, files.warn)


def _read(sources: Sequence[Source], request: Request, plan: Plan, *, for_folds: bool) -> Loaded:
    with contextlib.suppress(ReadInOrder):
        if not for_folds and (loaded := _sampled(sources, request, plan)):
            return loaded
    return _in_order(sources, request, plan, for_folds=for_folds)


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
    """Read the training files, or a sample of them. `earlier` is a model that goes on to learn
    them."""
    request = Request(plan.layout, passthrough=passthrough, memory=plan.memory, traced=traced)
    if earlier is not None:
        remembered = remembered_layout(earlier, plan.layout)
        weights = plan.layout.weight_column or remembered.weight_column
        groups = plan.layout.group_column or remembered.group_column
        given = replace(plan.layout, weight_column=weights, group_column=groups)
        request = replace(request, given=given, remembered=remembered, updates=True, has_model=True)
        if isinstance(table := earlier.featuriser.without_encoder, TableUnion):
            request = replace(request, unfilled=table.unfilled)
    if (column := request.given.group_column) is not None:
        request = replace(request, passthrough=tuple(dict.fromkeys([*passthrough, column])))
    if plan.options.is_online and client is not None:
        raise InputError(
            "solver 'online' runs on one machine; 'auto', 'newton' and 'gd' run on a cluster"
        )
    encoder_of(plan)  # so that what is wrong with it is known before the rows are read
    with contextlib.ExitStack() as stack:
        if client is not None:
            from fastlr.data.cluster import connected
            from fastlr.read import workers

            if plan.memory:
                request.notes.doubt(
                    "--memory does not apply on a cluster; set dask worker's --memory-limit"
                )
            loaded = Loaded(
                *workers.read(stack.enter_context(connected(client)), patterns, request)
            )
            loaded = (
                replace(loaded, data=loaded.data.store(keyed_by_number)) if for_folds else loaded
            )
        else:
            streams = _streams(plan, for_folds=for_folds)
            sources = stack.enter_context(opened(patterns, request, streams=streams, steady=True))
            with progress.stage("reading"):
                loaded = _read(sources, request, plan, for_folds=for_folds)
            if earlier is not None:
                check_content(earlier, sources[0], loaded.layout)
        request.notes.warn()
        yield loaded


def _from_svmlight(data: Dataset[Batch], given: int | None) -> tuple[Dataset[Batch], int, int]:
    """Return the rows with their indices counted from 0, the number of features, and the file's
    first index."""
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
        return TableUnion(loaded.layout.columns)
    if loaded.layout.is_text:
        return Ngrams()
    return Namespaces(first_lines=loaded.description.first_lines)


def encoder_of(plan: Plan) -> Callable[[Featuriser], Featuriser]:
    """Open the plan's encoder, if it has one. The result adds it to a featuriser."""
    if plan.encoder is None:
        return lambda featuriser: featuriser
    threads = thread_count(plan.options.n_jobs)
    encoder = replace(SentenceEncoder.named(plan.encoder), threads=threads)
    return lambda featuriser: Encoded(featuriser, replace(encoder, cache=Cache()))


class TrainingSet(NamedTuple):
    """What `train.train` takes, and the layout for its model to remember."""

    corpus: Corpus
    featuriser: Featuriser
    plan: Plan
    layout: Layout


def _corpus(loaded: Loaded, given: Layout, earlier: Model | None = None) -> Corpus:
    """Number the classes, or scale the grades. `earlier` is a model that goes on to learn them."""
    counts, layout = loaded.data.label_counts(), loaded.layout
    lists = earlier.decision.multilabel if earlier else loaded.description.lists
    is_open = given.graded is None and not (lists or counts.has_several)
    if layout.graded or given.graded or (is_open and are_grades(counts.names)):
        # Only a table's reader knows grades, and only if it is told or its first rows show them.
        data = loaded.data if layout.graded else loaded.data.store(with_grades)
        known = earlier.decision.grade_range if earlier else None
        corpus = graded_corpus(data, given.grade_range, known, loaded.rest)
    else:
        hint = svmlight.WEIGHTED_LABELS if layout.format == "svmlight" else ""
        facts = {"is_sample": loaded.scale > 1, "is_update": earlier is not None}
        corpus = number_classes(loaded.data, counts, lists=lists, hint=hint, **facts)
        corpus = replace(corpus, rest=loaded.rest)
    if (in_order := loaded.in_order) is not None:
        corpus = replace(corpus, whole=lambda: _corpus(in_order(), given, earlier))
    return replace(corpus, scale=loaded.scale, has_groups=layout.group_column is not None)


def _shifted(batch: Batch, base: int, n_features: int) -> Batch:
    if base and svmlight.Extent.of(batch).has_zero:
        raise ReadInOrder(
            "a row has the index 0, but the earlier rows were taken to start at 1; train with "
            "--index-base 0"
        )
    return svmlight.shifted(batch, base, max(batch.n_features - base, n_features))


def _all_shifted(rest: Iterable[ReadBlock], base: int, n_features: int) -> Iterator[ReadBlock]:
    def shifted(read: ReadBlock) -> Batch | None:
        return _shifted(part, base, n_features) if isinstance(part := read(), Batch) else None

    return (functools.partial(shifted, read) for read in rest)


def training_set(loaded: Loaded, plan: Plan) -> TrainingSet:
    layout, description = loaded.layout, loaded.description
    corpus = _corpus(loaded, plan.layout)
    graded = None if corpus.grade_range is None else True
    layout = replace(layout, graded=graded, grade_range=plan.layout.grade_range)
    plan = replace(plan, is_from_files=True, layout=layout)
    if plan.encoder and not layout.is_text:
        raise InputError(f"an encoder needs texts, and these rows are {layout.content}")
    if layout.format != "svmlight":
        return TrainingSet(corpus, encoder_of(plan)(_featuriser_of(loaded)), plan, layout)
    data, n_features, base = _from_svmlight(corpus.data, layout.index_base)
    corpus = replace(corpus, data=data, rest=_all_shifted(corpus.rest, base, n_features))
    # A first line of counts marks a set for extreme classification.
    plan = replace(plan, tree_if_slow=bool(description.counts))
    return TrainingSet(corpus, Matrix(n_features), plan, replace(layout, index_base=base))


def _with_whole_rows(learn: Callable[[Loaded], Result], loaded: Loaded) -> Result:
    try:
        result = learn(loaded)
    except ReadInOrder:
        if loaded.in_order is None:
            raise
        return learn(loaded.in_order())
    loaded.warn()
    return result


def train_on(loaded: Loaded, plan: Plan, callbacks: Callbacks) -> Model:
    def learn(loaded: Loaded) -> Model:
        corpus, featuriser, own, layout = training_set(loaded, plan)
        model = train(corpus, featuriser, own, callbacks)
        return model.with_schema(layout=layout.with_kinds(model.featuriser.kinds))

    return _with_whole_rows(learn, loaded)


def update_with(
    model: Model, loaded: Loaded, plan: Plan, callbacks: Callbacks
) -> tuple[Model, str]:
    """Go on from an online model, with the rows that `load_files` has read for it. Also returns
    how the result is worse, if it is."""

    def learn(loaded: Loaded) -> tuple[Model, str]:
        corpus = _corpus(loaded, remembered_layout(model, plan.layout), model)
        featuriser, width = model.featuriser, model.scorer.n_features
        if isinstance(featuriser, Namespaces):
            featuriser = replace(featuriser, first_lines=loaded.description.first_lines)
        elif not featuriser.makes_features:
            extent = svmlight.Extent.over(corpus.data.each(svmlight.Extent.of))
            base, in_doubt = extent.index_base(loaded.layout.index_base, width)
            warn_of({svmlight.BASE_IN_DOUBT: int(in_doubt)})
            data = corpus.data.view(_shifted, base, extent.n_features(base))
            corpus = replace(corpus, data=data, rest=_all_shifted(corpus.rest, base, width))
        return update(
            replace(model, featuriser=featuriser),
            corpus,
            replace(plan, is_from_files=True),
            callbacks,
        )

    return _with_whole_rows(learn, loaded)
