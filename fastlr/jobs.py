"""Whole jobs on files, shared by the command and the library."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fastlr.data.classes import number_classes
from fastlr.data.dataset import Dataset
from fastlr.data.local import default_memory, gather, plain_part_bytes
from fastlr.errors import InputError
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.readers.formats import svmlight
from fastlr.readers.opening import Files
from fastlr.readers.request import Request
from fastlr.readers.source import opened
from fastlr.runtime.tasks import in_threads, thread_count
from fastlr.spec.layout import Layout
from fastlr.spec.options import Options
from fastlr.spec.recipe import Recipe
from fastlr.training.examples import Examples
from fastlr.training.pipeline import Watch, train_matrix
from fastlr.training.text_defaults import Corpus, train_text

_STREAMED_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class Loaded:
    """Training files, parsed once."""

    data: Dataset[Any]
    layout: Layout
    lists: bool

    @property
    def is_text(self) -> bool:
        return self.layout.format != "svmlight"


@contextlib.contextmanager
def load_files(
    patterns: Sequence[str], layout: Layout, n_jobs: int | None, memory: int | None, client: Any
) -> Iterator[Loaded]:
    request = Request(layout)
    with contextlib.ExitStack() as stack:
        if client is not None:
            from fastlr.data import cluster

            loaded = Loaded(
                *cluster.read(stack.enter_context(cluster.connected(client)), patterns, request)
            )
        else:
            memory, threads = memory or default_memory(), thread_count(n_jobs)
            with opened(patterns) as sources:
                files = Files(sources, request, plain_part_bytes(memory, threads), threads)
                loaded = Loaded(
                    gather(files, memory, threads), files.first.layout, files.first.lists
                )
        request.notes.warn()
        yield loaded


def _extent(batch: Batch) -> tuple[int, bool]:
    return batch.width, svmlight.has_index_zero(batch)


def train(loaded: Loaded, options: Options, recipe: Recipe | None, watch: Watch) -> Model:
    data, classes, multilabel = number_classes(loaded.data, lists=loaded.lists)
    if loaded.is_text:
        model = train_text(Corpus(data, classes, multilabel), recipe, options, watch)
        return model.described(layout=asdict(loaded.layout))
    widths, zeros = zip(*data.each(_extent), strict=True)
    base = 0 if any(zeros) else 1 if loaded.layout.index_base is None else loaded.layout.index_base
    width = max(max(widths) - base, 1)
    examples = Examples(
        data.view(svmlight.to_columns, base, width), classes, multilabel, width, np.float64
    )
    model = train_matrix(examples, options, watch)
    return model.described(layout=asdict(replace(loaded.layout, index_base=base)))


def batches(
    model: Model, patterns: Sequence[str], layout: Layout, n_jobs: int | None, *, labelled: bool
) -> Iterator[Batch]:
    """The files' rows as the model's features, a few at a time."""
    remembered = Layout(**model.about.get("layout", {}))
    if model.featuriser is None and layout.format is None:
        remembered = replace(remembered, format="svmlight")
    request, threads = Request(layout, remembered, labelled), thread_count(n_jobs)
    with opened(patterns) as sources:
        files = Files(sources, request, _STREAMED_PART_BYTES, threads)
        if files.first.is_text != (model.featuriser is not None):
            wanted = "text" if model.featuriser else "svmlight data"
            raise InputError(
                f"{sources[0].name} reads as {files.first.layout.format}, but the model was "
                f"trained on {wanted}; if that is wrong, name the --format"
            )
        if model.featuriser is not None:
            yield from in_threads(model.featuriser.transform, files, threads)
        else:
            yield from _known_columns(model, files, request)
    request.notes.warn()


def _known_columns(model: Model, files: Files, request: Request) -> Iterator[Batch]:
    base = request.setting("index_base")
    for raw in files:
        if base is None:  # a model fitted on a matrix knows no base; `load_svmlight` has this rule
            base = 0 if svmlight.has_index_zero(raw) else 1
            if base and raw.width <= model.weights.width:
                request.notes["took indices to start at {}; if not, use --index-base 0"] = base
        batch = svmlight.to_columns(raw, base, model.weights.width)
        request.notes["ignored {} values of features that training never saw"] += (
            raw.nonzeros - batch.nonzeros
        )
        if request.labelled and not model.decision.multilabel:
            counts = batch.known_labels.per_row
            request.notes["skipped {} rows with no label"] += int(np.count_nonzero(counts == 0))
            batch = batch if counts.all() else batch.take(counts > 0)
        if len(batch):
            yield batch
