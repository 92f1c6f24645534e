"""Reading files, for both front ends: as a corpus to train on, or as a model's features."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.data.classes import number_classes
from fastlr.data.dataset import Dataset, OnDisk, gather, plain_part_bytes
from fastlr.errors import InputError
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.table import Table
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
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.plan import Plan
from fastlr.training.callbacks import Callbacks
from fastlr.training.cross_validation import numbered
from fastlr.training.examples import Examples
from fastlr.training.hashed_rows import train_hashed
from fastlr.training.pipeline import Corpus, train_matrix
from fastlr.training.task import Task
from fastlr.training.text_defaults import train_text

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
    """The rows as features, how many those are, and the first index."""
    extent = svmlight.Extent.over(data.each(svmlight.Extent.of))
    base, _ = extent.index_base(None if extent.has_zero else given)  # loses no value
    n_features = extent.n_features(base)
    if base in (0, 1):  # all fit, and each part that comes from disk is a fresh copy
        rows = data.view(svmlight.shifted, base, n_features, isinstance(data, OnDisk))
    else:
        rows = data.view(svmlight.to_features, base, n_features)
    return rows, n_features, base


def task_of(loaded: Loaded) -> Task:
    layout, description = loaded.layout, loaded.description
    hint = svmlight.WEIGHTED_LABELS * (layout.format == "svmlight")
    data, classes, multilabel = number_classes(loaded.data, lists=description.lists, hint=hint)
    if layout.format == "svmlight":
        data, n_features, base = _from_svmlight(data, layout.index_base)
        layout = replace(layout, index_base=base)

    def learn(rows: Dataset[Any], plan: Plan, callbacks: Callbacks) -> Model:
        if layout.columns:
            from fastlr.training.whole_rows.fitting import train_table  # others start sooner

            model = train_table(Corpus(rows, classes, multilabel), layout.columns, plan, callbacks)
            assert isinstance(model.featuriser, Table)
            return model.with_schema(layout=replace(layout, columns=model.featuriser.columns))
        if layout.is_text:
            model = train_text(Corpus(rows, classes, multilabel), plan, callbacks)
        elif layout.format == "vw":
            hashed = Examples(rows, classes, multilabel, HASHED_FEATURES, np.float32)
            model = train_hashed(hashed, description.first_lines, plan, callbacks)
        else:
            examples = Examples(rows, classes, multilabel, n_features, np.float64)
            model = train_matrix(examples, plan, callbacks, counted=bool(description.counts))
        return model.with_schema(layout=layout)

    return Task(data, classes, multilabel, learn)


def train(loaded: Loaded, plan: Plan, callbacks: Callbacks) -> Model:
    return task_of(loaded).train(plan, callbacks)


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
    remembered = model.schema.layout or Layout()
    if isinstance(model.featuriser, Table):  # a model of data frames has no layout
        remembered = replace(remembered, columns=model.featuriser.columns)
    if model.featuriser is None and layout.format is None:
        remembered = replace(remembered, format="svmlight")
    request, threads = Request(layout, remembered, labelled, passthrough), thread_count(n_jobs)
    with opened(patterns, request, streams=not labelled) as sources:
        if any(source.pipe for source in sources):
            threads = 1  # more would read ahead, and hold an answer back until more lines come
        files = Files(sources, request, _STREAMED_PART_BYTES, threads)
        wanted = remembered.content if model.featuriser else Layout("svmlight").content
        if files.first.layout.content != wanted:
            raise InputError(
                f"{sources[0].name} reads as {files.first.layout.format}, but the model was "
                f"trained on {wanted}; if that is wrong, name the --format"
            )
        request.notes.warn()
        if isinstance(model.featuriser, Namespaces):
            yield from _labelled(model, map(model.featuriser.vocabulary.select, files), request)
        elif model.featuriser is not None:
            for batch, notes in in_threads(model.featuriser.transform_noting, files, threads):
                request.notes.update(notes)
                yield batch
        else:
            yield from _labelled(model, _known_features(model, files, request), request)
    request.notes.warn()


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
