"""Rows made ready for a solver: class numbers, sample weights, and only the features that occur."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.data.corpus import Corpus, class_factors
from fastlr.data.dataset import Dataset, OnDisk, store_final
from fastlr.data.vocabulary import Subset, occurring
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Featuriser
from fastlr.model.decision import Decision
from fastlr.parts.batch import Batch
from fastlr.settings.options import Options
from fastlr.solve.problem import Summary, summarise

NO_WEIGHT = "all sample weights are zero: at least one must be above zero"
_MOST_LOADED = 7 / 8  # of the budget
_STATE_A_ROW, _STATE_A_SCORE, _STATE_A_WEIGHT = 40, 8, 12  # bytes that a solver adds


@dataclass(frozen=True)
class Examples(Corpus):
    """A corpus whose parts are batches of features."""

    n_features: int
    dtype: Any
    subset: Subset | None = None  # where the features came from, if some were dropped
    needed: np.ndarray | None = None  # features that stay even if no row has them
    is_packed: bool = False
    like: Summary | None = None  # of some of the rows, which saves a pass over a cache
    plain_totals: np.ndarray | None = None  # of each class before its class weight, if it has one

    @staticmethod
    def of(corpus: Corpus, data: Dataset[Batch], featuriser: Featuriser) -> "Examples":
        shape = featuriser.n_features, featuriser.dtype
        labels = corpus.classes, corpus.multilabel
        return Examples(data, *labels, *shape, groups=corpus.groups, grade_range=corpus.grade_range)

    def _summary_of(self, data: Dataset[Batch]) -> Summary:
        return Summary(*data.total(summarise, len(self.classes), data.threads))

    @cached_property
    def totals(self) -> Summary:
        """A summary that may lack the sums of features, and so needs no pass over a cache."""
        return self._summary_of(self.data.bare) if self.is_cached else self.summary

    @cached_property
    def summary(self) -> Summary:
        if not self.is_cached or (like := self.like) is None:
            return self._summary_of(self.data)
        more, norms = self.totals.rows / like.rows, like.mean_norm * self.totals.total_weight
        return self.totals._replace(
            nonzeros=round(like.nonzeros * more), pairs=like.pairs * more, weighted_norms=norms
        )

    @property
    def class_totals(self) -> list[float] | None:
        """The sample weight of each class, for a model's report."""
        totals = self.totals.class_totals if self.plain_totals is None else self.plain_totals
        return None if self.multilabel else totals.tolist()

    def reweighted(self, data: Dataset[Batch]) -> "Examples":
        """Return the same rows, with a few weights changed. On disk, that is not worth a new mean
        norm."""
        return replace(self, data=data, like=self.summary if self.is_cached else None)

    @property
    def is_cached(self) -> bool:
        return isinstance(self.data, OnDisk)

    @property
    def table_bytes(self) -> int:
        """The size of a flat model's weights."""
        return self.n_features * self.outputs * np.dtype(self.dtype).itemsize

    def decision(self, options: Options) -> Decision:
        """Return the uncalibrated decision rule of a flat model."""
        if options.multi_class == "multinomial" and self.multilabel:
            raise InputError("multi_class='multinomial' needs one label a row; 'ovr' takes several")
        softmax = options.multi_class == "multinomial" and not self.binary
        decision = Decision(self.multilabel, softmax, not options.perceptron, binary=self.binary)
        return replace(decision, grade_range=self.grade_range)


def with_class_weights(examples: Examples, class_weight: Any) -> Examples:
    if class_weight is None:
        return examples
    if examples.multilabel:
        raise InputError("class_weight needs one label a row; sample_weight works with several")
    factors = class_factors(class_weight, examples.classes, totals := examples.totals.class_totals)
    return replace(examples, data=examples.data.view(weighted, factors), plain_totals=totals)


def weighted(batch: Batch, factors: np.ndarray) -> Batch:
    return batch.with_targets(batch.labels, batch.row_weights * factors[batch.known_labels.ids])


def room_for_rows(memory: int, rows: float, n_features: int, outputs: int) -> float:
    """Return the bytes of the budget that a solver leaves for its rows."""
    state = rows * _STATE_A_ROW + outputs * (rows * _STATE_A_SCORE + n_features * _STATE_A_WEIGHT)
    return _MOST_LOADED * memory - state


def stored(examples: Examples) -> Examples:
    """Store rows from a cache in their final form, so that no epoch weighs them again. Counts go to
    disk since several forms of them would not fit memory, but this last one may."""
    if not isinstance(data := examples.data, OnDisk) or not data.changes:
        return examples
    rows, size = data.size()
    room = room_for_rows(data.memory, rows, examples.n_features, examples.outputs)
    batches = replace(data, is_mixed=False).each(lambda batch: batch)
    return replace(examples, data=store_final(batches, data.memory, data.threads, room, size))


def compacted(examples: Examples) -> Examples:
    """Drop the features that never occur, where weights for them would outweigh the rows."""
    if examples.n_features * examples.outputs < 2 * examples.summary.nonzeros + (1 << 16):
        return examples
    return restricted(examples, occurring(examples.data, examples.n_features, examples.needed))


def restricted(examples: Examples, ids: np.ndarray) -> Examples:
    """Keep only the features `ids`, if that saves enough to pay for the copy."""
    if len(ids) > examples.n_features // 2:
        return examples
    subset = Subset(ids.astype(np.int32), examples.n_features)
    data, earlier = examples.data.view(subset.select, examples.is_cached), examples.subset
    origin = subset if earlier is None else Subset(earlier.ids[ids], earlier.n_features)
    return replace(
        examples, data=data, n_features=len(subset), subset=origin, needed=None, like=None
    )


def prepared(examples: Examples, options: Options) -> Examples:
    """Apply the class weights, and refuse rows that nothing can be learnt from."""
    if examples.totals.total_weight > 0:
        examples = with_class_weights(examples, options.class_weight)
    if examples.totals.total_weight == 0:
        raise InputError(NO_WEIGHT)
    check_classes(examples.classes, examples.totals.class_totals, multilabel=examples.multilabel)
    return examples


def check_classes(classes: np.ndarray, totals: np.ndarray, *, multilabel: bool) -> None:
    if not multilabel and np.count_nonzero(totals) < 2:
        name = classes.tolist()[totals.argmax()]
        only = f"training needs at least two classes, but has only one class: {name!r}"
        raise InputError(only if totals.any() else NO_WEIGHT)
