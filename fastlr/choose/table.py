"""Choosing the kinds and the weights of a table's columns. docs/tables.md states the rules."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from fastlr.choose.column_kinds import SampledColumn
from fastlr.choose.columns import field_of, screened
from fastlr.choose.text import measured, nonzeros
from fastlr.data.corpus import Corpus
from fastlr.data.dataset import in_memory
from fastlr.data.survey import power_of_two_share
from fastlr.data.vocabulary import Subset
from fastlr.errors import InputError, some_of
from fastlr.featurise.featuriser import Loss, Say
from fastlr.featurise.fitting import fit_sample, with_text_vocabularies
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import TableUnion, mostly_differ, of_kind
from fastlr.featurise.tabular import ENCODERS, Field, Member
from fastlr.featurise.union import leaves
from fastlr.parse.cell_values import DECIMAL_POINT
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.settings.layout import CATEGORY, DATE, IGNORE, KINDS, NUMBER, TEXT, VECTOR
from fastlr.settings.limits import HASHED_FEATURES
from fastlr.settings.plan import WORTHWHILE, Plan

_MOST_LISTED = 40
_UNFILLED = "empty", "constant"  # reasons to ignore a column, which later rows may undo
_TUNED_NONZEROS = 12_000_000
_MOST_CROSSED, _MOST_PAIRS = 24, 500_000_000  # columns; pairs in all rows
_BESIDE_TEXT, _FEW_COLUMNS = 0.25, 8
_PAIR_SHARE = 0.5  # of a column's weight
_STEP, _MOST_STEPS = 2.5, 2
_MOST_OWN_GROUPS = 3  # texts or vectors that are weighed one by one


def _apart(fields: Sequence[Field]) -> list[Field]:
    """Salt the hashes of columns such as T and t, whose names differ only in letter case."""
    times = Counter(field.name.casefold() for field in of_kind(fields, *ENCODERS))
    return [
        replace(x, salt=x.name.encode(errors="replace").hex())
        if times[x.name.casefold()] > 1
        else x
        for x in fields
    ]


def _account(fields: Sequence[Field], reasons: Sequence[str]) -> str:
    """Return the columns of each kind, in words."""
    said: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for field, why in zip(fields, reasons, strict=True):
        remark = why or (field.spelling != DECIMAL_POINT and field.spelling)
        said[field.kind].append(repr(field.name) + (f" ({remark})" if remark else ""))
    return "; ".join(f"{kind}: {some_of(x, _MOST_LISTED)}" for kind, x in said.items() if x)


def _scaled(table: TableUnion, fields: Sequence[Field], factor: float) -> TableUnion:
    names = {field.name for field in fields}

    def scaled(field: Field) -> Field:
        return replace(field, weight=field.weight * factor) if field.name in names else field

    return table.with_members(member.with_fields(scaled) for member in table.members)


def _with_first_weights(table: TableUnion) -> TableUnion:
    """Set the weights that tuning starts from: small beside a text, or of length 1 in all."""
    weight = 1 / math.sqrt(max(len(table.hashed.columns), 1))
    if table.blocks:
        weight = _BESIDE_TEXT * min(1, weight * math.sqrt(_FEW_COLUMNS))
    return _scaled(table, table.hashed.columns, weight)


def decided_table(table: TableUnion, corpus: Corpus, plan: Plan, say: Say) -> TableUnion:
    sample, fields, reasons = corpus.sample, [], []
    # A row with several labels stands for its first, and one with none for a class of its own.
    labels = np.full(len(sample), len(corpus.classes))
    np.minimum.at(labels, sample.labels.rows, sample.labels.ids)
    has_copies = len(np.unique(sample.keys)) < len(sample)
    for name, given in table.columns:
        column = SampledColumn(name, sample.columns.arrays.get(name), labels, given)
        column = column.without_copies(sample.keys) if has_copies else column
        kind, why = (given, "") if given else column.kind_by_rule()
        kind = CATEGORY if plan.is_partial and why == "constant" else kind  # so far
        fields.append(field_of(column, kind, corpus, plan))
        reasons.append(why)
    fields, account = _apart(fields), _account(fields, reasons)
    way = plan.setting("--column NAME=KIND", "columns={name: kind}")
    if len(of_kind(fields, IGNORE)) == len(fields):
        raise InputError(f"no column is left to learn from ({account}); {way} gives one a kind")
    say(f"{account}. {way} changes one")
    texts = [measured(Ngrams(field=x), corpus, plan) for x in of_kind(fields, TEXT)]
    union = table.of(fields, texts)
    union = _with_first_weights(replace(union, hashed=screened(union.hashed, corpus)))
    pairs = zip(fields, reasons, strict=True)
    unfilled = tuple(x.name for x, why in pairs if x.kind == IGNORE and why in _UNFILLED)
    is_keyed = mostly_differ(union.text_hashes(sample))
    return replace(union, is_keyed_by_texts=is_keyed, unfilled=unfilled)


def _with_pair_weight(table: TableUnion, weight: float) -> TableUnion:
    return replace(table, hashed=replace(table.hashed, pair_weight=weight))


def _groups(table: TableUnion) -> Iterator[list[Field]]:
    """Yield the columns whose weights move together."""
    for kind in TEXT, VECTOR:
        fields = of_kind(table.fields, kind)
        yield from [[x] for x in fields] if len(fields) <= _MOST_OWN_GROUPS else [fields]
    yield from filter(None, (of_kind(table.fields, *x) for x in ([CATEGORY], [NUMBER, DATE])))


def _may_cross(table: TableUnion, corpus: Corpus) -> bool:
    count = len(table.hashed.columns)
    rows = corpus.size[0] * corpus.likely_scale
    return count <= _MOST_CROSSED and 0 < rows * math.comb(count, 2) <= _MOST_PAIRS


class _WeightSearch:
    """Tries other weights for a union on a sample, whose cells are read only once."""

    def __init__(self, union: TableUnion, sample: Records, threads: int, loss: Loss) -> None:
        self._sample, self._loss = sample, loss
        counted = with_text_vocabularies(union, in_memory(sample.runs(), threads, sys.maxsize))
        fitted = [fit_sample(block, sample, threads) for block in leaves(counted)[:-1]]
        self._blocks = [cast(Member, block) for block, _ in fitted]
        self._rows = [rows.arrays for _, rows in fitted]
        self._terms = union.hashed.terms(sample, Counter())
        self._vocabularies: dict[bool, Subset] = {}  # with pairs and without
        self.best = union
        self._least = self._loss_of(union)

    def _loss_of(self, union: TableUnion) -> float:
        hashed, is_crossed = union.hashed, bool(union.hashed.pair_weight)
        buckets = hashed.count_terms(self._terms, len(self._sample))
        if is_crossed not in self._vocabularies:
            ids, _ = np.unique(buckets.indices, return_counts=True)  # sorts; its hashing is slower
            self._vocabularies[is_crossed] = Subset(ids, HASHED_FEATURES)
        vocabulary, fields = self._vocabularies[is_crossed], {x.name: x for x in union.fields}
        blocks = [member.with_fields(lambda x: fields[x.name]) for member in self._blocks]
        fitted = union.with_members([*blocks, replace(hashed, vocabulary=vocabulary)])
        rows = fitted.join([*self._rows, vocabulary.select_rows(buckets)])
        return self._loss(Batch.of(self._sample, rows, fitted.n_features, columns=None))

    def takes(self, union: TableUnion) -> bool:
        """Try a union, and keep it if it is clearly the best so far."""
        loss = self._loss_of(union)
        is_better = loss < self._least * (1 - WORTHWHILE)
        if is_better:
            self.best, self._least = union, loss
        return is_better

    def walk(self, step: Callable[[TableUnion], TableUnion]) -> bool:
        """Take `step` from the best while that gains. Return whether it did at all."""
        steps = 0
        while steps < _MOST_STEPS and self.takes(step(self.best)):
            steps += 1
        return steps > 0


def with_best_weights(table: TableUnion, corpus: Corpus, loss: Loss) -> TableUnion:
    """Cross the columns if that helps, and then move the weight of each group of them."""
    if len(list(_groups(table))) < 2 and not _may_cross(table, corpus):
        return table
    share = corpus.sample_share
    share *= power_of_two_share(_TUNED_NONZEROS / max(nonzeros(table, corpus) * share, 1))
    sample, coded = corpus.keyed_sample(table.keyed, share), table.hashed.columns
    if len(np.unique(sample.labels.ids)) < 2:
        return table
    search = _WeightSearch(table, sample, corpus.data.threads, loss)
    if _may_cross(table, corpus):
        weight = _PAIR_SHARE * max(field.weight for field in coded)
        if search.takes(_with_pair_weight(table, weight)):
            search.walk(lambda x: _with_pair_weight(x, x.hashed.pair_weight * _STEP))
    for group in list(_groups(table))[1:]:  # only ratios count, since C sets the scale
        for factor in 1 / _STEP, _STEP:
            if search.walk(functools.partial(_scaled, fields=group, factor=factor)):
                break
    return search.best
