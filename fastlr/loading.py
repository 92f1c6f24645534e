"""From files to the pipeline: as a corpus to train on, or as a model's features to score."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.corpus import Corpus, number_classes
from fastlr.data.dataset import Dataset, OnDisk, gather, plain_part_bytes
from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Featuriser, Matrix, Notes
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.ngrams import Ngrams
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.readers.formats import svmlight
from fastlr.readers.opening import Description, Files
from fastlr.readers.paths import opened
from fastlr.readers.request import Request
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.spec.layout import Layout
from fastlr.spec.plan import Plan
from fastlr.training import pipeline
from fastlr.training.callbacks import Callbacks
from fastlr.training.cross_validation import numbered

_STREAMED_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class Loaded:
    """Training files, parsed once."""

    data: Dataset[Any]
    description: Description  # of the first

    @property
    def layout(self) -> Layout:
        return self.description.layout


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
            memory, threads = plan.memory or default_memory(), thread_count(plan.options.n_jobs)
            with opened(patterns, request) as sources:
                files = Files(sources, request, plain_part_bytes(memory, threads), threads)
                parts = map(numbered, files) if for_folds else files
                loaded = Loaded(gather(parts, memory, threads), files.first)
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
    return Namespaces(first_lines=loaded.description.first_lines)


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


def batches(
    model: Model,
    patterns: Sequence[str],
    layout: Layout,
    n_jobs: int | None,
    *,
    labelled: bool,
    passthrough: tuple[str, ...] = (),
) -> Iterator[Batch]:
    """The files' rows as the model's features, a few at a time."""
    featuriser, threads = model.featuriser, thread_count(n_jobs)
    # A model of data frames or of a matrix has no layout.
    remembered = (model.schema.layout or Layout()).with_kinds(featuriser.kinds)
    wanted = (remembered if featuriser.makes_features else Layout("svmlight")).content
    if not featuriser.makes_features and layout.format is None:
        remembered = replace(remembered, format="svmlight")
    request = Request(layout, remembered, labelled, passthrough)
    with opened(patterns, request, streams=not labelled) as sources:
        if any(source.pipe for source in sources):
            threads = 1  # more would read ahead, and hold an answer back until more lines come
        files = Files(sources, request, _STREAMED_PART_BYTES, threads)
        if (found := files.first.layout).content != wanted:
            raise InputError(
                f"{sources[0].name} reads as {found.format}, but the model was trained on "
                f"{wanted}; if that is wrong, name the --format"
            )
        request.notes.warn()
        if found.format == "svmlight":
            made = _known_features(model, files, request)
        else:
            made = _featurised(featuriser, files, request, threads)
        yield from made if found.is_text else _labelled(model, made, request)
    request.notes.warn()


def _featurised(
    featuriser: Featuriser, files: Files, request: Request, threads: int
) -> Iterator[Batch]:
    def tasks() -> Iterator[Callable[[], tuple[Batch, Notes]]]:
        for parts in files.by_file():
            own = None
            for part in parts:
                own = own or featuriser.adapted(part, request.notes)
                yield functools.partial(own.transform_noting, part)

    for batch, notes in in_threads(operator.call, tasks(), threads):
        request.notes.update(notes)
        yield batch


def _known_features(model: Model, files: Files, request: Request) -> Iterator[Batch]:
    base, n_features = files.first.layout.index_base, model.scorer.n_features
    for raw in files:
        if base is None:  # a model fitted on a matrix knows none, so the first part settles it
            base, in_doubt = svmlight.Extent.of(raw).index_base(None, n_features)
            request.notes["took indices to start at {}; if not, use --index-base 0"] = int(in_doubt)
        batch = svmlight.to_features(raw, base, n_features)
        request.notes["ignored {} values of features that training never saw"] += (
            raw.nonzeros - batch.nonzeros
        )
        yield batch


def _labelled(model: Model, batches: Iterable[Batch], request: Request) -> Iterator[Batch]:
    for batch in batches:
        if request.labelled and not model.decision.multilabel:
            counts = batch.known_labels.per_row
            request.notes["skipped {} rows with no label"] += int(np.count_nonzero(counts == 0))
            batch = batch if counts.all() else batch.take(counts > 0)
        if len(batch):
            yield batch
