"""Choosing the weights of the columns, and whether to cross them, on held-out rows of a sample."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fastlr.data.dataset import in_memory
from fastlr.data.subset import Subset
from fastlr.featurisers.table import CODED, Table
from fastlr.parts.records import Records
from fastlr.spec import fields as kinds
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.options import Options
from fastlr.training.calibration import HeldOut
from fastlr.training.callbacks import Progress
from fastlr.training.examples import Examples, prepared
from fastlr.training.pipeline import Corpus
from fastlr.training.search import Trial, plan_folds, search

_BESIDE_TEXT, _FEW_COLUMNS = 0.25, 8
_PAIR_SHARE = 0.5  # of a column's weight
_STEP, _MOST_STEPS = 2.5, 2
_WORTHWHILE = 0.005  # of the held-out loss, as for C
_MOST_OWN_GROUPS = 3  # texts or vectors that are weighed one by one


def _scaled(table: Table, names: list[str], factor: float) -> Table:
    fields = (replace(x, weight=x.weight * factor) if x.name in names else x for x in table.fields)
    return replace(table, fields=tuple(fields))


def _names(table: Table, *wanted: str) -> list[str]:
    return [field.name for field in table.of_kind(*wanted)]


def first_weights(table: Table) -> Table:
    """Beside a text of length 1, the other columns start small. Alone, they have that length."""
    coded = _names(table, *CODED)
    weight = 1 / math.sqrt(max(len(coded), 1))
    if table.of_kind(kinds.TEXT, kinds.VECTOR):
        weight = _BESIDE_TEXT * min(1, weight * math.sqrt(_FEW_COLUMNS))
    return _scaled(table, coded, weight)


def _groups(table: Table) -> Iterator[list[str]]:
    """The columns whose weights move together."""
    for kind in kinds.TEXT, kinds.VECTOR:
        names = _names(table, kind)
        yield from [[name] for name in names] if len(names) <= _MOST_OWN_GROUPS else [names]
    yield from filter(
        None, [_names(table, kinds.CATEGORY), _names(table, kinds.NUMBER, kinds.DATE)]
    )


class Weighing:
    """`table` is the best so far."""

    def __init__(
        self, table: Table, sample: Records, corpus: Corpus, options: Options, progress: Progress
    ) -> None:
        self._sample, self._corpus, self._progress = sample, corpus, progress
        self._encoded = table.encode(sample, Counter())
        self._options, self._vocabularies = options, dict[bool, Subset]()
        examples = self._examples(table)
        self._folds = plan_folds(examples, options)
        self.table, self.best = table, self._trial(examples)
        self._options = replace(options, C=self.best.C)

    def _examples(self, table: Table) -> Examples:
        corpus, is_crossed = self._corpus, bool(table.pair_weight)
        if is_crossed not in self._vocabularies:
            buckets = table.buckets(self._encoded.terms, len(self._sample), traced=True).indices
            ids, _ = np.unique(buckets, return_counts=True)  # which sorts; its hashing is slower
            self._vocabularies[is_crossed] = Subset(ids, HASHED_FEATURES)
        table = replace(table, vocabulary=self._vocabularies[is_crossed])
        data = in_memory([table.assemble(self._encoded, self._sample)], corpus.records.threads)
        examples = Examples(data, corpus.classes, corpus.multilabel, table.n_features, np.float32)
        return prepared(examples, self._options)

    def _trial(self, examples: Examples) -> Trial:
        splits = [(examples, fold) for fold in self._folds]
        return search(splits, self._options, HeldOut.calibrated_loss, self._progress)

    def _takes(self, table: Table) -> bool:
        trial = self._trial(self._examples(table))
        is_better = trial.loss < self.best.loss * (1 - _WORTHWHILE)
        if is_better:
            self.table, self.best = table, trial
        return is_better

    def _walk(self, moved: Callable[[float], Table], factor: float) -> int:
        """Returns how many steps were worth taking."""
        steps = 0
        while steps < _MOST_STEPS and self._takes(moved(factor)):
            steps += 1
        return steps

    def try_pairs(self) -> None:
        weight = _PAIR_SHARE * max(field.weight for field in self.table.of_kind(*CODED))
        if self._takes(replace(self.table, pair_weight=weight)):
            self._walk(lambda x: replace(self.table, pair_weight=self.table.pair_weight * x), _STEP)

    def try_weights(self) -> None:
        """Only ratios count, since C sets the scale, so the first group stays as it is."""
        for names in list(_groups(self.table))[1:]:

            def moved(factor: float, names: list[str] = names) -> Table:
                return _scaled(self.table, names, factor)

            if not self._walk(moved, 1 / _STEP):
                self._walk(moved, _STEP)
