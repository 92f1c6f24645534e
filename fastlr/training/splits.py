"""Folds and samples. A row's key decides where it goes, wherever the row is stored, and copies
of a row share one."""

import math
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.corpus import Corpus, Keyed
from fastlr.data.dataset import Dataset
from fastlr.data.survey import is_drawn, is_plain_text
from fastlr.errors import DataWarning
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.training.examples import Examples

_KEYS = 1 << 32

_MOST_COMPARED_ROWS, _MOST_COMPARED_BYTES = 1 << 19, 256 << 20
_BYTES_A_COMPARED_ROW, FEWEST_SAMPLED_COPIES = 300, 10
_WORTH_SAYING, _WORTH_COMPARING = 0.02, 0.1  # shares of the rows
_ENOUGH_ROWS, _ROWS_A_CLASS = 100_000, 1000
_MOST_SHARE = 1 / 5
_HELD_OUT_SHARE, _MOST_FOLDS = 0.2, 5
_MOST_HELD_OUT = 30_000  # rows; more would not change the choice
_MOST_SCORES = 4_000_000  # calibrating holds several float64 copies of them
_ENOUGH_HELD_OUT = 10_000  # rows, over all folds
_WORK_FOR_FOLDS = 12_000_000  # nonzeros × blocks that more folds may cost in all


class Grouped(NamedTuple):
    data: Dataset[Any]
    copied: float = 0.0  # the share of the rows that have a copy
    recurring: float = 0.0  # the share whose text is too common to be held out whole
    apart: bool = False  # whether near-copies may still be on both sides of a split
    needed: int = 0  # the bytes that comparing all rows would take, if it lacks them

    def report(self, say: Callable[[str], None]) -> None:
        found = f"about {self.copied:.0%} of the rows have a copy or near-copy"
        if self.copied >= _WORTH_SAYING and not self.apart:
            say(f"{found}; copies are held out together")
        elif self.copied >= _WORTH_SAYING:
            mend = f"keeping them together takes {self.needed / 2**30 + 0.05:.1f}G of memory"
            mend = mend if self.needed else "cross-validation keeps them together"
            message = f"{found}, which flatters the held-out estimate; {mend}"
            warnings.warn(message, DataWarning, stacklevel=2)
        if self.recurring >= _WORTH_SAYING:
            say(
                f"a few texts fill {self.recurring:.0%} of the rows; the estimate takes it that "
                "new rows repeat them as often"
            )


def grouped(corpus: Corpus, keyed: Keyed, *, thorough: bool) -> Grouped:
    """Key the rows, and give the copies of a row one key. Very many rows are compared only if
    their sample shows many close copies or, to be `thorough`, any."""
    (rows, size), data = corpus.size, corpus.data.view(keyed)
    if rows > _MOST_COMPARED_ROWS or size > _MOST_COMPARED_BYTES:
        found = corpus.sampled_copies
        if is_plain_text(corpus.sample) and found.rows < corpus.sample_share * rows**0.5:
            return Grouped(corpus.data, recurring=1.0)  # the sample has each text once
        # A sampled row's copy is in the sample only as often as any row is.
        scale = rows / max(found.rows, 1) ** 2 * (len(found.copied) >= FEWEST_SAMPLED_COPIES)
        fits = rows * _BYTES_A_COMPARED_ROW <= data.memory or rows <= _MOST_COMPARED_ROWS
        if not (fits and scale and (thorough or found.close * scale >= _WORTH_COMPARING)):
            needed = 0 if fits else rows * _BYTES_A_COMPARED_ROW
            return Grouped(data, min(len(found.copied) * scale, 1), apart=True, needed=needed)
    found = corpus.all_copies
    if len(found.copied) or len(found.recurring):
        data = corpus.data.with_keys(found.shared(all_keys(data)))
    are_texts = len(found.recurring) > 0 and is_plain_text(corpus.sample)
    return Grouped(data, len(found.copied) / rows, are_texts * len(found.recurring) / rows)


def all_keys(data: Dataset[Any]) -> np.ndarray:
    return np.hstack(list(data.each(operator.attrgetter("row_keys"))))


def _smallest_keys(batch: Part, classes: int) -> np.ndarray:
    labels = batch.known_labels
    keys = np.where(batch.row_weights > 0, batch.row_keys, np.int64(_KEYS))
    smallest = np.full(classes, _KEYS, np.int64)
    np.minimum.at(smallest, labels.ids, keys[labels.rows])
    return smallest


@dataclass(frozen=True)
class Fold:
    """Holds out the rows whose keys are in a range: this share of all keys, from `start` on."""

    start: int
    share: float
    anchors: np.ndarray | None  # for each class, the key of a row that always stays in training

    def holds_out(self, batch: Part) -> np.ndarray:
        keys, labels = batch.row_keys, batch.known_labels
        held = keys - np.uint32(self.start) < self.share * _KEYS
        if self.anchors is not None:
            rows = labels.rows
            held[rows[keys[rows] == self.anchors[labels.ids]]] = False
        return held

    def following(self) -> "Fold":
        """A fold that holds out the next range of keys."""
        start = int(self.start + self.share * _KEYS) % _KEYS
        return replace(self, start=start, share=_HELD_OUT_SHARE)

    def _side(self, batch: Batch, held: bool) -> Batch:
        return batch.with_targets(batch.labels, batch.row_weights * (self.holds_out(batch) == held))

    def side(self, examples: Examples, *, held: bool) -> Examples:
        """One side of the split. Rows of the other weigh 0 and are skipped: nothing is copied."""
        return examples.reweighted(examples.data.view(self._side, held))


def anchors_of(examples: Corpus) -> np.ndarray:
    """The key of one row of each class. It is never held out, so every fit sees the class."""
    return np.min(list(examples.data.bare.each(_smallest_keys, len(examples.classes))), axis=0)


def folds(share: float, count: int, seed: int, anchors: np.ndarray | None) -> list[Fold]:
    first = int(np.random.default_rng(seed).integers(_KEYS))
    return [Fold(int(first + k * share * _KEYS) % _KEYS, share, anchors) for k in range(count)]


def most_held_out(outputs: int) -> float:
    return min(_MOST_HELD_OUT, _MOST_SCORES / outputs)


def held_out_share(corpus: Corpus) -> float:
    return min(_HELD_OUT_SHARE, most_held_out(corpus.outputs) / corpus.size[0])


def one_fold(corpus: Corpus, seed: int) -> Fold:
    return folds(held_out_share(corpus), 1, seed, anchors_of(corpus))[0]


def plan_folds(
    examples: Examples, most_rows: float, blocks: int, seed: int, anchors: np.ndarray | None
) -> list[Fold]:
    """One split for large data, and up to five for small, where one would be too noisy.

    Each holds out at most `most_rows`. A fit costs as much as `blocks` blocks of a flat model.
    """
    rows = examples.totals.rows
    share = min(_HELD_OUT_SHARE, most_rows / rows)
    count = min(round(_ENOUGH_HELD_OUT / (share * rows)), _MOST_FOLDS)
    if count > 1:
        count = min(count, _WORK_FOR_FOLDS // (max(examples.summary.nonzeros, 1) * blocks))
    return folds(share, max(count, 1), seed, anchors)


def widened(usual: list[Fold], share: float) -> list[Fold]:
    """Folds that together hold out at least this share of the rows, or all of them."""
    first, share = usual[0], min(share, 1)
    if len(usual) * first.share >= share:
        return usual
    count = min(math.ceil(share / _HELD_OUT_SHARE), _MOST_FOLDS)
    each = max(share / count, first.share)
    starts = (int(first.start + k * each * _KEYS) % _KEYS for k in range(count))
    return [Fold(start, each, first.anchors) for start in starts]


def row_sample(examples: Examples) -> Examples:
    """A sample of very many rows, to choose C on; or `examples` themselves, if it saves little."""
    enough = max(_ENOUGH_ROWS, _ROWS_A_CLASS * len(examples.classes))
    if (share := enough / max(examples.totals.rows, 1)) > _MOST_SHARE:
        return examples
    sample = replace(examples, data=examples.data.where(partial(is_drawn, share)).mixed())
    return sample if np.count_nonzero(sample.totals.class_totals) > 1 else examples
