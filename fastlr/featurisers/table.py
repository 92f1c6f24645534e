"""The features of a table: a union of the featurisers of its columns, side by side.

Their order is each text, each vector, and then the hashed terms of the other columns. The union
gives each column its kind and its weight. docs/tables.md and docs/method.md state the rules.
"""

import copy
import functools
import json
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.cell_values import DECIMAL_POINT, hashes_of
from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset, in_memory
from fastlr.data.survey import power_of_two_share
from fastlr.data.vocabulary import SortedTally, Subset
from fastlr.errors import DataWarning, InputError
from fastlr.featurisers.association import leak_in
from fastlr.featurisers.column_types import Column
from fastlr.featurisers.featuriser import Exported, Loss, Say
from fastlr.featurisers.ngrams import Ngrams, with_paying_characters
from fastlr.featurisers.tabular import ENCODERS, Field, Hashed, Member, Vectors
from fastlr.featurisers.union import Union
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records, row_records
from fastlr.runtime import archive
from fastlr.spec.checks import parse
from fastlr.spec.layout import CATEGORY, DATE, IGNORE, KINDS, NUMBER, TEXT, VECTOR
from fastlr.spec.limits import HASH_BITS, HASHED_FEATURES
from fastlr.spec.plan import WORTHWHILE, Plan

_MOST_LISTED = 40
_UNFILLED = "empty", "constant"  # reasons to ignore a column, which later rows may undo
_MOST_TEXTS_AT_ONCE, _MEMORY_A_TEXT = 4, 512 << 20  # that each have a table of all buckets
_MANY_TEXTS = 8
_MOST_BUCKETS = 1 << 30  # of all texts in a stream, so that a feature's number fits 31 bits
_MOSTLY_DISTINCT = 0.5
_TUNED_NONZEROS = 12_000_000
_MOST_CROSSED, _MOST_PAIRS = 24, 500_000_000  # columns; pairs in all rows
_BESIDE_TEXT, _FEW_COLUMNS = 0.25, 8
_PAIR_SHARE = 0.5  # of a column's weight
_STEP, _MOST_STEPS = 2.5, 2
_MOST_OWN_GROUPS = 3  # texts or vectors that are weighed one by one


def _field_of(column: Column, kind: str, corpus: Corpus, plan: Plan) -> Field:
    """Learn a column of this kind from the sample, and warn if it gives the label away."""
    if kind == IGNORE:
        return Field(column.name, kind)
    learner: Any = Vectors if kind == VECTOR else ENCODERS.get(kind)
    field = Field(column.name, kind) if learner is None else learner.field_of(column)
    if kind == DATE and column.has_far_short_years():
        message = f"took the years 00 to 68 in the column {column.name!r} as 2000 to 2068"
        warnings.warn(f"{message}; if some are earlier, write four digits", DataWarning, 2)
    if not corpus.multilabel and (
        how := leak_in(column.filled, column.comparable(kind), column.labels, corpus.classes)
    ):
        name = column.name
        way = plan.setting(f"--column '{name}=ignore'", f"columns={{{name!r}: 'ignore'}}")
        warnings.warn(
            f"the column {name!r} may give the label away: {how}. If new rows will not have that, "
            f"leave it out, as {way} does",
            DataWarning,
            stacklevel=2,
        )
    return field


def _apart(fields: Sequence[Field]) -> list[Field]:
    """Hashes ignore the letter case of a name, so columns such as T and t need their own salts."""
    times = Counter(field.name.casefold() for field in _of_kind(fields, *ENCODERS))
    return [
        replace(x, salt=x.name.encode(errors="replace").hex())
        if times[x.name.casefold()] > 1
        else x
        for x in fields
    ]


def _account(fields: Sequence[Field], reasons: Sequence[str]) -> str:
    """The columns of each kind, in words."""
    said: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for field, why in zip(fields, reasons, strict=True):
        remark = why or (field.spelling != DECIMAL_POINT and field.spelling)
        said[field.kind].append(repr(field.name) + f" ({remark})" * bool(remark))
    return "; ".join(
        f"{kind}: {', '.join(names[:_MOST_LISTED])}"
        + f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
        for kind, names in said.items()
        if names
    )


def _mostly_differ(hashes: np.ndarray) -> bool:
    return len(np.unique(hashes)) > _MOSTLY_DISTINCT * len(hashes)


def _of_kind(fields: Sequence[Field], *kinds: str) -> list[Field]:
    return [field for field in fields if field.kind in kinds]


@dataclass(frozen=True)
class TableUnion(Union):
    kind = "table"

    columns: tuple[tuple[str, str | None], ...]  # names and kinds; None is still to be decided
    blocks: tuple[Member, ...] = ()  # of each text, and then of each vector
    hashed: Hashed = Hashed(())
    is_keyed_by_texts: bool | None = None  # not saved; None leaves it to each part
    is_rounded: bool = False
    unfilled: tuple[str, ...] = ()

    @classmethod
    def _of(cls, fields: Sequence[Field], texts: Sequence[Ngrams], **hashed: Any) -> Self:
        if not _of_kind(fields, *ENCODERS):
            hashed.setdefault("vocabulary", Subset(np.zeros(0, np.int32), HASHED_FEATURES))
        texts = [text.among_many() for text in texts] if len(texts) > _MANY_TEXTS else texts
        return cls(
            tuple((field.name, field.kind) for field in fields),
            (*texts, *map(Vectors, _of_kind(fields, VECTOR))),
            Hashed(tuple(_of_kind(fields, *ENCODERS)), **hashed),
        )

    @property
    def members(self) -> tuple[Member, ...]:
        return (*self.blocks, self.hashed)

    def _with_members(self, members: Any) -> Self:
        *blocks, hashed = members
        return replace(self, blocks=tuple(blocks), hashed=hashed)

    @property
    def fields(self) -> list[Field]:
        """A field for each column, in the table's order."""
        used = {field.name: field for member in self.members for field in member.fields}
        return [used.get(name) or Field(name, IGNORE) for name, _ in self.columns]

    @property
    def inputs(self) -> Sequence[str]:
        return [name for name, _ in self.columns]

    @property
    def text_columns(self) -> Sequence[str]:
        return [name for member in self.members for name in member.text_columns]

    @property
    def kinds(self) -> dict[str, str | None]:
        return dict(self.columns)

    def typed_row(self, text: str) -> Records:
        try:
            row = dict(**json.loads(text))
        except (ValueError, TypeError) as error:
            some = [name for name, kind in self.columns if kind != IGNORE][:3]
            example = json.dumps(dict.fromkeys(some, "…"), ensure_ascii=False)
            raise InputError(f"this model takes a table; give a row as JSON: {example}") from error
        return row_records(row, self.kinds)

    # Learning

    def decide(self, corpus: Corpus, plan: Plan, say: Say) -> Self:
        sample, fields, reasons = corpus.sample, [], []
        # A row with several labels stands for its first, and one with none for a class of its own.
        labels = np.full(len(sample), len(corpus.classes))
        np.minimum.at(labels, sample.labels.rows, sample.labels.ids)
        has_copies = len(np.unique(sample.keys)) < len(sample)
        for name, given in self.columns:
            column = Column(name, sample.columns.arrays.get(name), labels, given)
            column = column.without_copies(sample.keys) if has_copies else column
            kind, why = (given, "") if given else column.kind_by_rule()
            kind = CATEGORY if plan.is_partial and why == "constant" else kind  # so far
            fields.append(_field_of(column, kind, corpus, plan))
            reasons.append(why)
        fields, account = _apart(fields), _account(fields, reasons)
        way = plan.setting("--column NAME=KIND", "columns={name: kind}")
        if len(_of_kind(fields, IGNORE)) == len(fields):
            raise InputError(f"no column is left to learn from ({account}); {way} gives one a kind")
        say(f"{account}. {way} changes one")
        texts = [Ngrams(field=x).decide(corpus, plan, say) for x in _of_kind(fields, TEXT)]
        union = self._of(fields, texts)
        union = replace(union, hashed=union.hashed.screened(corpus))._with_first_weights()
        pairs = zip(fields, reasons, strict=True)
        unfilled = tuple(x.name for x, why in pairs if x.kind == IGNORE and why in _UNFILLED)
        is_keyed = _mostly_differ(union._text_hashes(sample))
        return replace(union, is_keyed_by_texts=is_keyed, unfilled=unfilled)

    def _scaled(self, fields: Sequence[Field], factor: float) -> Self:
        names = {field.name for field in fields}

        def scaled(field: Field) -> Field:
            return replace(field, weight=field.weight * factor) if field.name in names else field

        return self._with_members(member.with_fields(scaled) for member in self.members)

    def _with_first_weights(self) -> Self:
        """Set the weights that tuning starts from: small beside a text, or of length 1 in all."""
        weight = 1 / math.sqrt(max(len(self.hashed.columns), 1))
        if self.blocks:
            weight = _BESIDE_TEXT * min(1, weight * math.sqrt(_FEW_COLUMNS))
        return self._scaled(self.hashed.columns, weight)

    def _with_pair_weight(self, weight: float) -> Self:
        return replace(self, hashed=replace(self.hashed, pair_weight=weight))

    def _groups(self) -> Iterator[list[Field]]:
        """The columns whose weights move together."""
        for kind in TEXT, VECTOR:
            fields = _of_kind(self.fields, kind)
            yield from [[x] for x in fields] if len(fields) <= _MOST_OWN_GROUPS else [fields]
        yield from filter(None, (_of_kind(self.fields, *x) for x in ([CATEGORY], [NUMBER, DATE])))

    def _with_texts(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, blocks=(*map(change, self._texts), *self.blocks[len(self._texts) :]))

    def with_characters(self, count: int) -> Self:
        return self._with_texts(lambda text: text.with_characters(count))

    def tune(self, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Self:
        if len(self._texts) <= _MANY_TEXTS:
            union = self._with_members(
                x.tune(corpus, plan, copy.copy(loss), say) for x in self.members
            )
        else:  # each alone may cost little
            union = self._with_texts(lambda text: text.planned(plan))
            if any(text.settings()["char_ngrams"] for text in union._texts):
                what = f"n-grams of {len(self._texts):,} texts"
                union = with_paying_characters(union, what, corpus, plan, copy.copy(loss), say)
        return union._with_best_weights(corpus, plan, loss)

    def _may_cross(self, corpus: Corpus) -> bool:
        count = len(self.hashed.columns)
        rows = corpus.size[0] * corpus.likely_scale
        return count <= _MOST_CROSSED and 0 < rows * math.comb(count, 2) <= _MOST_PAIRS

    def _with_best_weights(self, corpus: Corpus, plan: Plan, loss: Loss) -> Self:
        """Cross the columns if that helps, and then move the weight of each group of them."""
        if len(list(self._groups())) < 2 and not self._may_cross(corpus):
            return self
        share = corpus.sample_share
        share *= power_of_two_share(_TUNED_NONZEROS / max(self.nonzeros(corpus, plan) * share, 1))
        sample, coded = corpus.keyed_sample(self.keyed, share), self.hashed.columns
        if len(np.unique(sample.labels.ids)) < 2:
            return self
        search = _WeightSearch(self, sample, corpus.data.threads, loss)
        if self._may_cross(corpus):
            weight = _PAIR_SHARE * max(field.weight for field in coded)
            if search.takes(self._with_pair_weight(weight)):
                search.walk(lambda x: x._with_pair_weight(x.hashed.pair_weight * _STEP))
        for group in list(self._groups())[1:]:  # only ratios count, since C sets the scale
            for factor in 1 / _STEP, _STEP:
                if search.walk(functools.partial(TableUnion._scaled, fields=group, factor=factor)):
                    break
        return search.best

    def with_text_vocabularies(self, data: Dataset[Records]) -> Self:
        """Learn the vocabularies of all texts in a pass of their own, if they are too many to each
        have a table of all buckets while the rows are counted."""
        texts = self._texts
        if len(texts) <= min(max(data.memory // _MEMORY_A_TEXT, 1), _MOST_TEXTS_AT_ONCE):
            return self
        tallies = [SortedTally() for _ in texts]
        for runs in data.each(_tallied, texts):
            for tally, run in zip(tallies, runs, strict=True):
                tally.add(run)
        rows, remaining = data.size()[0], iter(tallies)
        union = self._with_texts(lambda x: x.with_vocabulary(next(remaining).census(rows))[0])
        return union._with_texts(Ngrams.among_many) if len(texts) > _MANY_TEXTS else union

    def frozen(self, sample: Corpus, buckets: int, plan: Plan) -> Self | None:
        if len(self._texts) > _MANY_TEXTS:
            return None
        share = buckets // (len(self.blocks) + bool(self.hashed.columns))
        members = [member.frozen(sample, share, plan) for member in self.members]
        return self._with_members(members) if all(members) else None

    def without_vocabulary(self) -> Self:
        most = _MOST_BUCKETS >> len(self._texts).bit_length()
        return Union.without_vocabulary(self)._with_texts(lambda text: text.with_most_buckets(most))

    def _text_hashes(self, records: Records) -> np.ndarray:
        hashes = [hashes_of(field.strings(records)) for field in _of_kind(self.fields, TEXT)]
        return np.bitwise_xor.reduce([np.zeros(len(records), np.uint64), *hashes])

    def keyed(self, part: Records) -> Records:
        """Key each row by its texts, unless they repeat so much that they are like categories."""
        if len(self.blocks) == 1 and not self.hashed.columns:
            return self.blocks[0].keyed(part)
        if self.is_keyed_by_texts is False or not self._texts:
            return part
        hashes = self._text_hashes(part)
        if not (self.is_keyed_by_texts or _mostly_differ(hashes)):
            return part
        keys = (hashes * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32)
        return replace(part, keys=np.where(hashes == 0, part.row_keys, keys))

    # Describing and storing it

    def facts(self) -> dict[str, Any]:
        return {
            "vectorizer": None,
            "columns": self.kinds,
            "column_weights": {x.name: x.weight for x in self.fields if x.kind != IGNORE},
            "pair_weight": self.hashed.pair_weight,
        }

    @cached_property
    def _texts(self) -> Sequence[Member]:
        return self.blocks[: len(self.text_columns)]

    def settings(self) -> dict[str, Any]:
        return {
            "fields": [asdict(field) for field in self.fields],
            "texts": [text.settings() for text in self._texts],
            "pair_weight": self.hashed.pair_weight,
            "hash_bits": self.hashed.bits,
            "unfilled": list(self.unfilled),
        }

    def stored(self) -> archive.Arrays:
        arrays, vocabulary = _prefixed([x.stored() for x in self._texts]), self.hashed.vocabulary
        return arrays if vocabulary is None else {**arrays, "vocabulary": vocabulary.gaps()}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        def text(number: int, field: Field) -> Ngrams:
            prefix = f"text{number}."
            own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
            return replace(Ngrams.restored(settings["texts"][number], own), field=field)

        fields = parse(tuple[Field, ...], settings["fields"], "recipe.fields")
        pair_weight = parse(float, settings["pair_weight"], "recipe.pair_weight")
        vocabulary = Subset.from_gaps(arrays, "vocabulary", HASHED_FEATURES)
        texts = _of_kind(fields, TEXT)
        archive.check(len(settings["texts"]) == len(texts) and np.isfinite(pair_weight), "recipe")
        bits = parse(int, settings.get("hash_bits", HASH_BITS), "recipe.hash_bits")
        archive.check(
            bits == HASH_BITS or (0 < bits < HASH_BITS and vocabulary is None), "hash_bits"
        )
        archive.check(
            bits == HASH_BITS or not any(x.has_trend and x.knots for x in fields), "recipe"
        )
        ngrams = [text(*each) for each in enumerate(texts)]
        union = cls._of(fields, ngrams, pair_weight=pair_weight, vocabulary=vocabulary, bits=bits)
        unfilled = parse(tuple[str, ...], settings.get("unfilled", ()), "recipe.unfilled")
        return replace(union, unfilled=unfilled)

    def exported(self) -> Exported:
        texts, (facts, arrays) = [text.exported() for text in self._texts], self.hashed.exported()
        facts |= {
            "blocks": [asdict(field) for member in self.blocks for field in member.fields],
            "texts": [own for own, _ in texts],
            "edges": self.edges,
        }
        return facts, arrays | _prefixed([own for _, own in texts])


def _tallied(part: Records, texts: Sequence[Member]) -> list[np.ndarray]:
    return [SortedTally.of(text.count(part, Counter())) for text in texts]


def _prefixed(texts: Sequence[archive.Arrays]) -> archive.Arrays:
    return {f"text{k}.{name}": x for k, arrays in enumerate(texts) for name, x in arrays.items()}


class _WeightSearch:
    """Tries other weights for a union on a sample, whose cells are read only once."""

    def __init__(self, union: TableUnion, sample: Records, threads: int, loss: Loss) -> None:
        self._sample, self._loss = sample, loss
        blocks = union.with_text_vocabularies(in_memory(sample.runs(), threads, sys.maxsize)).blocks
        fitted = [member.fit_transform(sample, threads) for member in blocks]
        self._blocks, self._rows = [x for x, _ in fitted], [x.arrays for _, x in fitted]
        self._terms = union.hashed.terms(sample, Counter())
        self._vocabularies: dict[bool, Subset] = {}  # with pairs and without
        self.best: Any = union
        self._least = self._loss_of(union)

    def _loss_of(self, union: TableUnion) -> float:
        hashed, is_crossed = union.hashed, bool(union.hashed.pair_weight)
        buckets = hashed.count_terms(self._terms, len(self._sample))
        if is_crossed not in self._vocabularies:
            ids, _ = np.unique(buckets.indices, return_counts=True)  # sorts; its hashing is slower
            self._vocabularies[is_crossed] = Subset(ids, HASHED_FEATURES)
        vocabulary, fields = self._vocabularies[is_crossed], {x.name: x for x in union.fields}
        blocks = [member.with_fields(lambda x: fields[x.name]) for member in self._blocks]
        fitted = union._with_members([*blocks, replace(hashed, vocabulary=vocabulary)])
        rows = fitted.join([*self._rows, vocabulary.select_rows(buckets)])
        return self._loss(Batch.of(self._sample, rows, fitted.n_features, columns=None))

    def takes(self, union: TableUnion) -> bool:
        """Try a union, and keep it if it is clearly the best so far."""
        loss = self._loss_of(union)
        is_better = loss < self._least * (1 - WORTHWHILE)
        if is_better:
            self.best, self._least = union, loss
        return is_better

    def walk(self, step: Callable[[Any], TableUnion]) -> bool:
        """Take `step` from the best while that gains. Returns whether it did at all."""
        steps = 0
        while steps < _MOST_STEPS and self.takes(step(self.best)):
            steps += 1
        return steps > 0
