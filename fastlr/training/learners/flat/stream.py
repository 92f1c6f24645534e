"""What SGD carries from batch to batch, kept so that a batch touches only its own features.

The others owe the penalties, and their share of the average, until they are next looked at. That is
how `kernels.sgd_epoch` defers them within a batch.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.kernels.sgd_epoch import SMALLEST_AVERAGED_SCALE, SMALLEST_SCALE
from fastlr.model.scorers.flat import Flat
from fastlr.parts.batch import Batch
from fastlr.parts.dense import DenseRows

Tables = dict[str, np.ndarray]  # "weights" and "totals" end with the intercepts; "shrunk" has none
Features = np.ndarray | slice

ALL = np.s_[:]


def narrowed(batch: Batch, spare: int = 0) -> tuple[np.ndarray, Batch]:
    """The features that occur, and the batch over those and `spare` more."""
    features, indices = np.unique(batch.indices, return_inverse=True)
    rows = batch.arrays._replace(indices=indices.astype(np.int32))
    return features, Batch.of(batch, rows, len(features) + spare)


def is_narrow(batch: Batch) -> bool:
    """Whether picking out its features is quicker than going over all."""
    return 4 * batch.nonzeros + 1024 < batch.n_features


def _norms(weights: np.ndarray) -> np.ndarray:
    """‖w‖₁ and ‖w‖², over all outputs."""
    return np.array([np.abs(weights).sum(), np.square(weights).sum()], np.float64)


@dataclass
class Stream:
    """`tables` have a column for each output. A pickle holds the fields that `plain` gives."""

    tables: Tables
    owed: float = 0.0
    steps: int = 0
    rows: int = 0
    total_weight: float = 0.0
    weighted_norms: float = 0.0
    _scale: float = field(default=1.0, init=False)  # of "weights" and "shrunk"
    _scale_sum: float = field(default=0.0, init=False)  # "totals" lack this times "weights"
    _stored_norms: np.ndarray | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tables = {name: table for name, table in self.tables.items() if len(table)}

    @staticmethod
    def of_zeros(n_features: int, outputs: int, kinds: dict[str, np.dtype]) -> "Stream":
        shapes = {name: (n_features + (name != "shrunk"), outputs) for name in kinds}
        stream = Stream({name: np.zeros(shapes[name], kinds[name]) for name in kinds})
        stream._stored_norms = np.zeros(2)
        return stream

    @property
    def n_features(self) -> int:
        return len(self.tables["weights"]) - 1

    def take(self, features: Features) -> Tables:
        """Copies of their true rows."""
        end = self.n_features
        taken = {name: np.vstack([x[:end][features], x[end:]]) for name, x in self.tables.items()}
        weights = taken["weights"][:-1]
        if "totals" in taken:
            taken["totals"][:-1] += weights * self._scale_sum
        if self._scale != 1:
            weights *= self._scale
        if "shrunk" in taken:
            taken["shrunk"] *= self._scale
            debt = np.maximum(self.owed + np.sign(weights) * taken["shrunk"], 0)
            payment = weights.clip(-debt, debt)
            weights -= payment
            taken["shrunk"] -= payment
        return taken

    def plain(self) -> dict[str, Any]:
        given = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.init}
        return {**given, "tables": self.take(ALL)}

    def put(
        self, features: np.ndarray, taken: Tables, scale: float, scale_sum: float
    ) -> np.ndarray:
        """After a batch that left these rows, shrank the others by `scale`, and added them
        `scale_sum` times to the totals. Returns the `_norms` of those others, which count without
        what they owe to L1."""
        self._scale_sum += self._scale * scale_sum
        self._scale *= scale
        smallest = SMALLEST_AVERAGED_SCALE if "totals" in self.tables else SMALLEST_SCALE
        if not smallest < self._scale <= 1:
            self.tables = self.take(ALL)
            self._scale, self._scale_sum, self._stored_norms = 1.0, 0.0, None
        stored = taken["weights"][:-1] / self._scale
        if self._stored_norms is None:
            self._stored_norms = _norms(self.tables["weights"][:-1])
        others = (self._stored_norms - _norms(self.tables["weights"][features])).clip(min=0)
        self._stored_norms = others + _norms(stored)
        for name, table in self.tables.items():
            rows = taken[name][: len(features)]
            if name == "totals":
                table[features] = rows - stored * self._scale_sum
            else:
                table[features] = stored if name == "weights" else rows / self._scale
            table[self.n_features :] = taken[name][len(features) :]
        return others * [self._scale, self._scale**2]

    def grown(self, old: np.ndarray, new: np.ndarray) -> "Stream":
        """With weights of zero for the classes that `new` adds."""

        def grow(table: np.ndarray) -> np.ndarray:
            wider = np.zeros((len(table), len(new)), table.dtype)
            wider[:, np.searchsorted(new, old)] = (
                np.hstack([-table, table]) if len(old) == 2 else table
            )
            return wider

        return replace(self, tables={name: grow(table) for name, table in self.take(ALL).items()})

    def flat(self, features: Features, dtype: Any) -> Flat:
        """The model over some features."""
        taken = self.take(features)
        table = taken["totals"] / self.steps if "totals" in taken else taken["weights"]
        table = table.astype(dtype, copy=False)
        return Flat(table[:-1], table[-1].copy())


class Streaming(Flat):
    """The model of a stream. Its table is made when it is first asked for."""

    _stream: Stream

    def __init__(self, stream: Stream, dtype: Any) -> None:
        vars(self).update(_stream=stream, intercept=stream.flat(np.s_[:0], dtype).intercept)

    @cached_property
    def table(self) -> np.ndarray:
        return self._stream.flat(ALL, self.dtype).table

    @property
    def n_features(self) -> int:
        return self._stream.n_features

    @property
    def dtype(self) -> np.dtype:
        return self.intercept.dtype

    def expanded(self) -> Flat:
        return self

    def scores(self, batch: Batch | DenseRows, threads: int = 1) -> np.ndarray:
        if "table" in vars(self) or isinstance(batch, DenseRows) or not is_narrow(batch):
            return super().scores(batch, threads)
        features, batch = narrowed(batch)
        return Flat(self._stream.flat(features, self.dtype).table, self.intercept).scores(batch)
