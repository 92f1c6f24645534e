"""What a solver is asked to minimise: rows, a wave of classes and a penalty."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.dataset import Dataset, LocalDataset
from fastlr.data.packing import row_norms
from fastlr.parts.batch import Batch
from fastlr.settings.options import Options
from fastlr.solve import passes
from fastlr.solve.wave import NEVER, Wave, dots


class Summary(NamedTuple):
    """Sums over the rows."""

    rows: int
    nonzeros: int
    pairs: float  # of nonzeros within a row: the cost of a Gram matrix
    total_weight: float  # Σ sᵢ
    weighted_norms: float
    class_totals: np.ndarray  # Σ sᵢ over each class
    class_complements: np.ndarray  # rows of positive weight outside each class
    softness: float  # Σ sᵢ·yᵢ·(1 − yᵢ) over grades

    @property
    def mean_norm(self) -> float:
        """The mean of ‖x‖², or 1 if every row is empty."""
        return self.weighted_norms / self.total_weight or 1.0


def summarise(batch: Batch, classes: int, threads: int) -> Summary:
    labels, s = batch.known_labels, batch.row_weights
    lengths = np.diff(batch.indptr)
    label_weights = s if labels.counts is None else np.repeat(s, labels.counts)
    members = labels.ids if batch.sample_weight is None else labels.ids[label_weights > 0]
    counts = np.bincount(members, minlength=classes)
    return Summary(
        len(batch),
        batch.nonzeros,
        float(np.einsum("i,i", lengths, lengths)) / 2,
        float(s.sum()),
        float(np.einsum("i,i", s, row_norms(batch, threads))),
        batch.class_totals(classes),
        (len(batch) if batch.sample_weight is None else np.count_nonzero(s)) - counts,
        0.0 if batch.grades is None else float((s * batch.doubts * (1 - batch.doubts)).sum()),
    )


@dataclass(frozen=True)
class Problem:
    data: Dataset[Batch]
    summary: Summary
    n_features: int
    dtype: Any  # of the rows, and so of the weights returned
    wave: Wave
    options: Options
    is_packed: bool = False

    @property
    def local_data(self) -> LocalDataset[Batch]:
        assert isinstance(self.data, LocalDataset)
        return self.data

    @property
    def context(self) -> passes.Context:
        return passes.Context(self.wave, self.options.cost, self.data.threads)

    @property
    def total_cost(self) -> float:
        """C·Σs, which turns the objective into the mean objective."""
        return self.options.cost * self.summary.total_weight

    @property
    def fits_float32(self) -> bool:
        """Whether a solver's state is far from float32's limits."""
        return 1e-12 < self.summary.mean_norm < 1e12 and 1e-12 < self.options.cost < 1e12

    @cached_property
    def prior(self) -> np.ndarray:
        """The best intercept for zero weights. It is ±NEVER for a class that no row, or every
        row, has: such a class has no optimum, and is left as it is."""
        wave = self.wave
        if not self.options.fit_intercept:
            return wave.spread(0.0, NEVER)
        classes = slice(wave.first, wave.first + wave.count)
        inside = self.summary.class_totals[classes]
        rest = np.maximum(self.summary.total_weight - inside, self.summary.total_weight * 1e-16)
        with np.errstate(divide="ignore"):
            odds = np.log(inside / (self.summary.total_weight if wave.softmax else rest))
        odds[self.summary.class_complements[classes] == 0] = -NEVER
        return wave.spread(np.maximum(odds, NEVER), NEVER)

    @cached_property
    def live(self) -> np.ndarray:
        """The lanes that have something to learn."""
        return np.abs(self.prior) < -NEVER

    def prior_weights(self, dtype: DTypeLike) -> np.ndarray:
        weights = self.wave.new_weights(self.n_features, dtype)
        weights[:, -1] = self.prior
        return weights

    def objective(
        self, loss: np.ndarray, weights: np.ndarray, blocks: np.ndarray | None = None
    ) -> np.ndarray:
        """Return for each lane, or those of `blocks`, the loss and penalty of its problem."""
        total = loss + self.options.l2 / 2 * dots(weights, weights, blocks)
        if self.options.l1:
            total += self.options.l1 * dots(weights, np.sign(weights))
        return self.wave.per_problem(total)

    def fun_grad(
        self, weights: np.ndarray, lanes: np.ndarray, shrink: np.ndarray | None = None
    ) -> passes.Sums:
        """Sum the loss and its gradient over the blocks that hold any of `lanes`."""
        blocks = np.flatnonzero(lanes.any(axis=1))
        return passes.Sums(*self.data.total(passes.fun_grad, self.context, blocks, weights, shrink))

    def fun(self, weights: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Return the loss alone, at half the cost of `fun_grad`."""
        return self.data.total(
            passes.fun, self.context, np.flatnonzero(lanes.any(axis=1)), weights
        )[0]
