"""Folds and samples. A row's key decides where it goes, wherever the row is stored."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastlr.data.survey import is_drawn
from fastlr.parts.batch import Batch
from fastlr.training.examples import Examples

_KEYS = 1 << 32

_ENOUGH_ROWS, _ROWS_A_CLASS = 100_000, 1000
_MOST_SHARE = 1 / 5
_HELD_OUT_SHARE, _MOST_FOLDS = 0.2, 5
_ENOUGH_HELD_OUT = 10_000  # rows, over all folds
_WORK_FOR_FOLDS = 12_000_000  # nonzeros × blocks that more folds may cost in all


def _smallest_keys(batch: Batch, classes: int) -> np.ndarray:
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

    def holds_out(self, batch: Batch) -> np.ndarray:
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


def anchors_of(examples: Examples) -> np.ndarray:
    """The key of one row of each class. It is never held out, so every fit sees the class."""
    return np.min(list(examples.data.bare.each(_smallest_keys, len(examples.classes))), axis=0)


def folds(share: float, count: int, seed: int, anchors: np.ndarray | None) -> list[Fold]:
    first = int(np.random.default_rng(seed).integers(_KEYS))
    return [Fold(int(first + k * share * _KEYS) % _KEYS, share, anchors) for k in range(count)]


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


def row_sample(examples: Examples) -> Examples:
    """A sample of very many rows, to choose C on. The best C is the variance of the true weights,
    which does not depend on how many rows there are, once they are many.

    Returns `examples` themselves if a sample would save little, or would lack a class.
    """
    enough = max(_ENOUGH_ROWS, _ROWS_A_CLASS * len(examples.classes))
    if (share := enough / max(examples.totals.rows, 1)) > _MOST_SHARE:
        return examples
    sample = replace(examples, data=examples.data.where(partial(is_drawn, share)).mixed())
    is_fair = ((sample.totals.class_totals > 0) == (examples.totals.class_totals > 0)).all()
    return sample if is_fair else examples
