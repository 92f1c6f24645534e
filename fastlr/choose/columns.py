"""Choosing how each column of a table is used: its spelling, its bins and its first weight."""

import math
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

from fastlr.choose.association import is_predictive, leak_in, mean_differences
from fastlr.choose.column_kinds import SampledColumn, blurred, knots_of
from fastlr.data.corpus import Corpus
from fastlr.data.survey import drawn, power_of_two_share
from fastlr.errors import DataWarning, InputError
from fastlr.featurise.featuriser import ROWS_TO_SPELL
from fastlr.featurise.tabular import (
    CYCLES,
    ENCODERS,
    MANY_ROWS,
    Categories,
    Field,
    Hashed,
    Numbers,
    place_in_cycle,
)
from fastlr.parse import cell_values
from fastlr.parse.cell_values import AS_WRITTEN, IN_SECONDS
from fastlr.parts.records import Records
from fastlr.settings.layout import CATEGORY, DATE, IGNORE, NUMBER, VECTOR
from fastlr.settings.plan import Plan

_DOUBTED_WEIGHT = 0.4  # of a column that alone tells nothing; it may still, with others
_MANY_DOUBTED, _LEAST_WEIGHT = 64, 0.1
_SCREENED_ROWS, _MOST_SCREENED_CLASSES = 1 << 14, 256
# Rows of the rarest class for each value of a column, from which on its prior hardly counts.
_ROWS_A_VALUE, _LIGHTEST = 5000, 1 / 8


def _vector_field(column: SampledColumn) -> Field:
    lengths, numbers = cell_values.vectors_of(column.array)
    size = int(np.bincount(lengths)[1:].argmax()) + 1 if lengths.any() else 1
    rows = numbers[np.repeat(lengths == size, lengths)].reshape(-1, size).astype(np.float64)
    if not len(rows := rows[np.isfinite(rows).all(axis=1)]):
        raise InputError(f"the column {column.name!r} has no lists of numbers, so it is no vector")
    centre = rows.mean(axis=0)
    spread = float(np.sqrt(((rows - centre) ** 2).sum(axis=1).mean())) or 1.0
    return Field(column.name, VECTOR, centre=tuple(centre.tolist()), spread=spread)


def _category_field(column: SampledColumn) -> Field:
    spelling = IN_SECONDS if column.is_duration else AS_WRITTEN if column.twice_spelt else None
    hashes = column.exact_hashes if spelling == AS_WRITTEN else column.hashes
    weight = 1.0 if is_predictive(hashes, column.labels) else _DOUBTED_WEIGHT
    return Field(column.name, CATEGORY, weight, spelling=spelling)


def _binned_field(column: SampledColumn, kind: str) -> Field:
    """Learn a column of numbers or dates."""
    found, spelling = column.read_as(kind)
    if np.isnan(numbers := found.numbers).all() and column.filled.any():
        cell = column.strings[int(column.filled.argmax())].as_py()
        raise InputError(
            f"the column {column.name!r} has no {kind}s; its first cell is {cell!r:.40}"
        )
    knots, spelling = knots_of(numbers), IN_SECONDS if column.is_duration else spelling
    knots = blurred(knots, numbers, ROWS_TO_SPELL) if kind == NUMBER else knots
    field = Field(column.name, kind, knots=tuple(knots.tolist()), spelling=spelling)
    if kind == NUMBER:
        field = replace(field, percent=column.percent)
    elif cycles := tuple(
        x for x in CYCLES if is_predictive(place_in_cycle(x, numbers), column.labels)
    ):
        return replace(field, cycles=cycles)
    bins, _ = Numbers(field).binned(numbers)
    helps = any(is_predictive(x, column.labels) for x in (bins, (bins + 3) // 4))
    return field if helps else replace(field, weight=_DOUBTED_WEIGHT)


def _learnt(column: SampledColumn, kind: str) -> Field:
    if kind in (NUMBER, DATE):
        return _binned_field(column, kind)
    if kind == VECTOR:
        return _vector_field(column)
    return _category_field(column) if kind == CATEGORY else Field(column.name, kind)


def field_of(column: SampledColumn, kind: str, corpus: Corpus, plan: Plan) -> Field:
    """Learn a column of this kind from the sample, and warn if it gives the label away."""
    if kind == IGNORE:
        return Field(column.name, kind)
    field = _learnt(column, kind)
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


def _most_categories(field: Field, sample: Records, rows: float) -> float:
    """Estimate from above how many values a column has among so many rows. New ones are as likely
    as the sample's single ones (Good 1953)."""
    _, times = np.unique(Categories(field).hashes(field.strings(sample)), return_counts=True)
    return len(times) + np.count_nonzero(times == 1) * rows / len(sample)


def _rank_sums(part: Records, hashed: Hashed, share: float, classes: int) -> list[np.ndarray]:
    """Return the rows of each class, and each column's ranks summed by class and squared."""
    labels, sums = (
        (part := drawn(part, share)).known_labels,
        np.zeros((len(hashed.columns), classes + 1)),
    )
    for field, own in zip(hashed.columns, sums, strict=True):
        if field.kind != CATEGORY:
            ranks = np.asarray(ENCODERS[field.kind](field).terms(part, Counter())[1].values)[
                labels.rows
            ]
            own[:] = *np.bincount(labels.ids, ranks, classes), np.square(ranks).sum()
    return [np.bincount(labels.ids, minlength=classes), sums]


def screened(hashed: Hashed, corpus: Corpus) -> Hashed:
    """Lower the weights of columns that look like noise. Among very many columns, noise would drown
    the few that tell. The sample of a wide table is too short to find those, so this looks at more
    rows. Very many rows learn from a column whose use no sample shows."""
    doubted, classes = sum(x.weight < 1 for x in hashed.columns), len(corpus.classes)
    if doubted <= _MANY_DOUBTED and corpus.size[0] * corpus.likely_scale >= MANY_ROWS:
        return hashed.with_fields(lambda field: replace(field, weight=1.0))
    if doubted <= _MANY_DOUBTED or classes > _MOST_SCREENED_CLASSES:
        return hashed
    share = power_of_two_share(_SCREENED_ROWS / corpus.size[0])
    if share > corpus.sample_share:
        rows, sums = corpus.data.total(_rank_sums, hashed, share, classes)
    else:
        rows, sums = _rank_sums(corpus.sample, hashed, 1, classes)
    excess, luck = mean_differences(rows, sums[:, :-1], sums[:, -1])
    tells = (excess > luck) | [x.weight == 1 for x in hashed.columns]
    # The others may each tell a little. A weight goes as the root of that, as a prior would.
    weak, strong = (excess[x].sum() / max(x.sum(), 1) for x in (~tells, tells))
    low = np.sqrt(np.clip(weak / max(strong, luck), _LEAST_WEIGHT**2, _DOUBTED_WEIGHT**2))
    low = low if tells.any() else _DOUBTED_WEIGHT
    weights = iter(np.where(tells, 1.0, low).tolist())
    return hashed.with_fields(lambda field: replace(field, weight=next(weights)))


def _lightened(hashed: Hashed, sample: Corpus) -> Hashed:
    """Lower the weights of the columns that have few values for their rows. They learn the
    same, and SDCA needs fewer epochs, since its steps disturb each other less."""
    rows = sample.size[0] * sample.scale
    rarest = min(sample.data.label_counts().names.values()) * sample.scale

    def lightened(field: Field) -> Field:
        values = len(field.knots) or _most_categories(field, sample.sample, rows)
        share = math.sqrt(_ROWS_A_VALUE * values / max(rarest, 1))
        return replace(field, weight=field.weight * min(max(share, _LIGHTEST), 1))

    return hashed.with_fields(lightened)


def frozen_columns(hashed: Hashed, sample: Corpus, buckets: int, plan: Plan) -> Hashed:
    if not hashed.columns:
        return hashed
    binned = hashed.with_fields(lambda field: replace(field, has_trend=False))
    binned = binned if plan.options.is_online else _lightened(binned, sample)
    return replace(binned, bits=buckets.bit_length() - 1)
