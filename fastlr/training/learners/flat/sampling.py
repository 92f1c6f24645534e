"""Some of the classes, against all rows: a smaller problem that is best at the same C."""

from dataclasses import replace

import numpy as np

from fastlr.kernels.simd.lanes import WIDTH
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec.options import Options
from fastlr.training.examples import Examples

_SAMPLED = 2 * WIDTH
_LEAST_SAVED_WORK = 50_000_000  # visits of a nonzero by a block, in each epoch


def _with_classes(batch: Batch, places: np.ndarray) -> Batch:
    labels = batch.known_labels
    ids = places[labels.ids]
    counts = np.bincount(labels.rows[ids >= 0], minlength=len(batch)).astype(np.int32)
    return batch.with_targets(Labels(ids[ids >= 0], range(_SAMPLED), counts), batch.sample_weight)


def class_sample(examples: Examples, options: Options) -> Examples | None:
    """Classes of all sizes, as multilabel data. None if that saves too little to be worth its
    noise, or under softmax, where no class stands alone."""
    saved = (examples.outputs - _SAMPLED) // WIDTH * examples.summary.nonzeros
    if examples.outputs < 2 * _SAMPLED or saved < _LEAST_SAVED_WORK or options.multi_class != "ovr":
        return None
    sizes = examples.summary.class_totals
    by_size = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    if len(by_size) < _SAMPLED:
        return None
    chosen = by_size[(2 * np.arange(_SAMPLED) + 1) * len(by_size) // (2 * _SAMPLED)]
    places = np.full(examples.outputs, -1, np.int32)
    places[chosen] = np.arange(_SAMPLED)
    data = examples.data.view(_with_classes, places)
    return replace(examples, data=data, classes=examples.classes[chosen], multilabel=True)
