"""From a sample of the rows to a `Field` for each column, and what the user should hear of them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastlr.data import cell_values
from fastlr.errors import DataWarning, InputError
from fastlr.featurisers import terms
from fastlr.featurisers.table import CODED
from fastlr.parts.records import Records
from fastlr.spec import fields as kinds
from fastlr.spec.fields import Field
from fastlr.training.callbacks import Callbacks
from fastlr.training.pipeline import Corpus
from fastlr.training.whole_rows.evidence import tells_of
from fastlr.training.whole_rows.kinds import Column, knots_of
from fastlr.training.whole_rows.leaks import leak_in

Given = Sequence[tuple[str, str | None]]

_DOUBTED_WEIGHT = 0.4  # of a column that alone tells nothing; it may still, with others
_MOST_LISTED = 40


def _vector(column: Column) -> Field:
    lengths, numbers = cell_values.vectors_of(column.array)
    size = int(np.bincount(lengths)[1:].argmax()) + 1 if lengths.any() else 1
    rows = numbers[np.repeat(lengths == size, lengths)].reshape(-1, size).astype(np.float64)
    if not len(rows := rows[np.isfinite(rows).all(axis=1)]):
        raise InputError(f"the column {column.name!r} has no lists of numbers, so it is no vector")
    centre = rows.mean(axis=0)
    spread = float(np.sqrt(((rows - centre) ** 2).sum(axis=1).mean())) or 1.0
    return Field(column.name, kinds.VECTOR, centre=tuple(centre.tolist()), spread=spread)


def _binned(column: Column, kind: str) -> tuple[Field, np.ndarray, bool]:
    """Also its numbers, and whether they tell anything of the labels."""
    found = column.dates if kind == kinds.DATE else column.numbers
    if np.isnan(found.numbers).all() and column.filled.any():
        cell = column.strings[int(column.filled.argmax())].as_py()
        raise InputError(
            f"the column {column.name!r} has no {kind}s; its first cell is {cell!r:.40}"
        )
    knots = tuple(knots_of(found.numbers).tolist())
    bins, _ = terms.binned(Field(column.name, kind, knots=knots), found.numbers)
    cycles = tuple(
        cycle
        for cycle in (kinds.CYCLES if kind == kinds.DATE else ())
        if tells_of(terms.cycle_of(found.numbers, cycle), column.labels)
    )
    tells = bool(cycles) or any(tells_of(x, column.labels) for x in (bins, (bins + 3) // 4))
    field = Field(column.name, kind, knots=knots, spelling=found.spelling, cycles=cycles)
    return field, found.numbers, tells


def _field(column: Column, kind: str, corpus: Corpus) -> Field:
    known, tells = None, True
    if kind in (kinds.NUMBER, kinds.DATE):
        field, known, tells = _binned(column, kind)
    else:
        field = _vector(column) if kind == kinds.VECTOR else Field(column.name, kind)
    if kind == kinds.CATEGORY:
        known, tells = column.hashes, tells_of(column.hashes, column.labels)
    if not corpus.multilabel and (
        how := leak_in(column.filled, known, column.labels, corpus.classes)
    ):
        warnings.warn(
            f"the column {column.name!r} may give the label away: {how}. If new rows will not have "
            f"that, leave it out, as --column '{column.name}=ignore' does",
            DataWarning,
            stacklevel=2,
        )
    return field if tells or kind not in CODED else replace(field, weight=_DOUBTED_WEIGHT)


def _one_class_each(sample: Records, classes: int) -> np.ndarray:
    """A row with several stands for its first, and one with none for a class of its own."""
    labels, first = sample.known_labels, np.full(len(sample), classes)
    np.minimum.at(first, labels.rows, labels.ids)
    return first


def fields_of(
    sample: Records, given: Given, corpus: Corpus, callbacks: Callbacks
) -> tuple[Field, ...]:
    labels, fields = _one_class_each(sample, len(corpus.classes)), []
    said: dict[str, list[str]] = {kind: [] for kind in kinds.KINDS}
    for name, asked in given:
        column = Column(name, sample.columns.arrays.get(name), labels)
        kind, why = (asked, "") if asked else column.kind_by_rule()
        fields.append(Field(name, kind) if kind == kinds.IGNORE else _field(column, kind, corpus))
        spelling = (
            fields[-1].spelling not in (None, cell_values.DECIMAL_POINT) and fields[-1].spelling
        )
        said[kind].append(repr(name) + f" ({why or spelling})" * bool(why or spelling))
    account = "; ".join(
        f"{kind}: {', '.join(names[:_MOST_LISTED])}"
        + f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
        for kind, names in said.items()
        if names
    )
    if len(said[kinds.IGNORE]) == len(fields):
        raise InputError(
            f"no column is left to learn from ({account}); give one a kind with --column"
        )
    callbacks.say(f"{account}. --column NAME=KIND changes one")
    return tuple(fields)
