"""Sampling rows and holding them out by their keys, which pick the same rows anywhere."""

from dataclasses import dataclass, replace

import numpy as np

from fastlr.kernels.hashing import crc32
from fastlr.parts.batch import Batch
from fastlr.parts.part import P
from fastlr.parts.records import Records
from fastlr.training.examples import Examples

_KEYS = 1 << 32

_ENOUGH_ROWS, _ROWS_A_CLASS = 250_000, 1000
_LEAST_SHARE, _MOST_SHARE = 1 / 16, 1 / 4
_LOTS = 1 << 12  # a fold goes by the high bits of a key, and a sample by these low ones


def keyed_by_text(records: Records) -> Records:
    """So that the order of a file changes nothing, and no text is on both sides of a split."""
    texts, keys = records.texts, np.empty(len(records), np.uint32)
    crc32(texts.utf8, texts.indptr, keys)
    return replace(records, keys=keys)


def _smallest_keys(batch: Batch, classes: int) -> np.ndarray:
    labels = batch.known_labels
    keys = np.where(batch.row_weights > 0, batch.row_keys, np.int64(_KEYS))
    smallest = np.full(classes, _KEYS, np.int64)
    np.minimum.at(smallest, labels.ids, keys[labels.rows])
    return smallest


@dataclass(frozen=True)
class Fold:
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

    def following(self, share: float) -> "Fold":
        """One that holds out other rows."""
        return replace(self, start=int(self.start + self.share * _KEYS) % _KEYS, share=share)

    def _side(self, batch: Batch, held: bool) -> Batch:
        return batch.with_targets(batch.labels, batch.row_weights * (self.holds_out(batch) == held))

    def side(self, examples: Examples, *, held: bool) -> Examples:
        """One side of the split. Rows of the other weigh 0 and are skipped: nothing is copied."""
        return replace(examples, data=examples.data.view(self._side, held))


def anchors_of(examples: Examples) -> np.ndarray:
    return np.min(list(examples.data.each(_smallest_keys, len(examples.classes))), axis=0)


def folds(share: float, count: int, seed: int, anchors: np.ndarray | None) -> list[Fold]:
    first = int(np.random.default_rng(seed).integers(_KEYS))
    return [Fold(int(first + k * share * _KEYS) % _KEYS, share, anchors) for k in range(count)]


def sample_share(rows: int, classes: int) -> float:
    """1 where a sample would save too little."""
    share = max(max(_ENOUGH_ROWS, _ROWS_A_CLASS * classes) / max(rows, 1), _LEAST_SHARE)
    return share if share <= _MOST_SHARE else 1.0


def drawn(part: P, share: float) -> P:
    if share == 1:
        return part
    return part.take(part.row_keys % np.uint32(_LOTS) < share * _LOTS)


def row_sample(examples: Examples) -> Examples:
    """`examples` themselves if they are few, or if the sample would lack a class."""
    if (share := sample_share(examples.summary.rows, len(examples.classes))) == 1:
        return examples
    sample = replace(examples, data=examples.data.store(drawn, share).mixed())
    is_fair = ((sample.summary.class_totals > 0) == (examples.summary.class_totals > 0)).all()
    return sample if is_fair else examples
