"""The weights of an online model and their curvatures, which `online.posterior_kernel` updates."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastlr.errors import InputError
from fastlr.kernels.arrays import Rows, offsets
from fastlr.kernels.simd import aligned_zeros, as_lanes
from fastlr.model.flat import Flat
from fastlr.online import posterior_kernel
from fastlr.parse.spans import Spans
from fastlr.parts.batch import Batch
from fastlr.runtime import sparse as sp
from fastlr.runtime.threads import in_threads
from fastlr.settings import limits
from fastlr.settings.options import Options
from fastlr.solve.wave import NEVER, Wave
from fastlr.training.waves import pruned

# Of the intercept about `base_rates`. A looser one would follow the chance of the first labels.
INTERCEPT_PRECISION = 1000.0
_SURE = 2  # standard errors
_GROWTH = 4  # of the room for slots


def base_rates(totals: np.ndarray, weight: float, *, multilabel: bool) -> np.ndarray:
    """Return the prior mean of each class's intercept: the log odds of its share of the rows.
    Shares that differ by no more than chance are taken as equal (James and Stein)."""
    shares = (totals + 0.5) / (weight + (1 if multilabel else len(totals) / 2))
    if len(totals) == 1 and not multilabel:
        return np.zeros(1)
    even, free = 0.5, len(totals) - 1
    if not multilabel:
        even = 1 / len(totals)
        spread = weight * np.square(shares - even).sum() / even  # χ²
        chance = free + _SURE * math.sqrt(2 * free)
        shares = even + (shares - even) * (1 - chance / max(spread, chance))
    return np.log(shares / (1 - shares) * (1 - even) / even)


def _in_order(batch: Batch, order: np.ndarray, dtype: np.dtype) -> Rows:
    """Copy some rows, so that the kernel can fetch their weights far ahead."""
    starts, stops = batch.indptr[order], batch.indptr[order + 1]

    def gathered(array: np.ndarray) -> np.ndarray:
        size, text = array.itemsize, np.ascontiguousarray(array).view(np.uint8)
        return Spans(text, starts * size, stops * size).gathered().utf8.view(array.dtype)

    indices = gathered(batch.indices)
    values = indices if batch.is_packed else gathered(batch.values.astype(dtype, copy=False))
    return Rows(offsets(stops - starts), indices, values).as_input()


class OnlineWeights(NamedTuple):
    """A flat model, and the curvatures in the form of its table."""

    flat: Flat
    curvatures: np.ndarray  # of the stored weights
    intercept_curvatures: np.ndarray
    usual: np.ndarray  # for each feature, the mean curvature of its pruned weights


class Posterior:
    """The weights and curvatures of some slots, in lanes. Both slots and outputs can be added.

    The labels of its batches are numbers of outputs; with one output, it learns the label 1.
    """

    def __init__(
        self,
        outputs: int,
        dtype: DTypeLike,
        slots: int = 0,
        intercept: int = 0,
        *,
        is_large: bool = False,
    ) -> None:
        self._is_large = is_large
        self.wave, self.slots, self._intercept = self._wave(outputs), slots + 1, intercept
        self._table = self._zeros(self.wave, self.slots, dtype)
        self._table[:, intercept, 0] = self.wave.spread(0.0, NEVER)

    def _wave(self, outputs: int) -> Wave:
        return Wave.of(
            outputs, binary=outputs == 1, softmax=False, narrow_blocks=int(self._is_large)
        )

    @staticmethod
    def bytes_a_slot(wave: Wave, dtype: DTypeLike) -> int:
        return 2 * np.dtype(dtype).itemsize * wave.blocks * wave.width

    def _zeros(self, wave: Wave, room: int, dtype: DTypeLike) -> np.ndarray:
        if self.slots * self.bytes_a_slot(wave, dtype) > limits.LARGEST_MODEL:
            raise InputError(
                f"{self.slots:,} features for {wave.count:,} classes are past the limit of "
                f"{limits.LARGEST_MODEL >> 30} GiB of weights; solver 'auto' can prune"
            )
        return aligned_zeros((wave.blocks, room, 2, wave.width), dtype)

    @property
    def dtype(self) -> np.dtype:
        return self._table.dtype

    def reserve(self, slots: int, most: int) -> None:
        """Make room for the slots up to this one. There will never be more than `most`."""
        old, self.slots = self._table[:, : self.slots], max(self.slots, slots + 1)
        if self.slots > self._table.shape[1]:
            is_last = _GROWTH**2 * self.slots > most  # a copy of nearly all would double the peak
            room = max(most + 1 if is_last else _GROWTH * self.slots, self.slots)
            self._table = self._zeros(self.wave, room, self.dtype)
            self._table[:, : old.shape[1]] = old

    def shift(self, amounts: np.ndarray) -> None:
        """Add to the intercept of each output."""
        self._table[:, self._intercept, 0] += self.wave.spread(amounts)

    def loosen(self, factor: float) -> None:
        self._table[:, : self.slots, 1] /= factor

    def negate(self) -> None:
        self._table[:, : self.slots, 0] *= -1

    def widen(self, outputs: int) -> None:
        """Add outputs that know nothing yet. A single one first becomes its two sides."""
        old, before, self.wave = self._table[:, : self.slots], self.wave, self._wave(outputs)
        if self.wave.blocks * self.wave.width > before.blocks * before.width:
            self._table = self._zeros(self.wave, self._table.shape[1], self.dtype)
            if before.count == 1:
                old = np.concatenate([old * np.array([[-1], [1]], self.dtype), old], axis=3)
            self._table[: len(old), : self.slots, :, : old.shape[3]] = old
        known = self._table[:, self._intercept, 0].reshape(-1)[: max(before.count, 2)]
        intercepts = np.pad(known, (0, outputs - len(known)))
        self._table[:, self._intercept, 0] = self.wave.spread(intercepts, NEVER)

    def _lanes(self, values: np.ndarray) -> np.ndarray:
        """Convert (n, outputs) to (blocks, n, width)."""
        wave, lanes = self.wave, self.wave.blocks * self.wave.width
        padded = np.pad(values.astype(self.dtype), [(0, 0), (0, lanes - values.shape[1])])
        return np.ascontiguousarray(padded.reshape(-1, wave.blocks, wave.width).swapaxes(0, 1))

    def _columns(self, lanes: np.ndarray) -> np.ndarray:
        """Undo `_lanes`."""
        return np.hstack(list(lanes))[:, : self.wave.count]

    def learn(self, batch: Batch, order: np.ndarray, options: Options, threads: int) -> float:
        """Visit these rows. Return their summed loss, each from before its step."""
        wave, losses = self.wave, self.wave.spread(0.0)
        if not len(order := order[batch.row_weights[order] > 0]):
            return 0.0
        bits = batch.sides(wave.first, wave.blocks, wave.width).take(order, axis=1)
        doubts = batch.doubts if batch.grades is None else batch.doubts[order]
        targets = posterior_kernel.Targets(bits, batch.row_weights[order], doubts)
        rows = _in_order(batch, order, self.dtype)
        room = aligned_zeros((wave.blocks, np.diff(rows.indptr).max() + 1, wave.width), self.dtype)
        table = as_lanes(self._table.reshape(wave.blocks, -1, wave.width))
        stiffness = INTERCEPT_PRECISION if options.fit_intercept else math.inf
        posterior = posterior_kernel.Posterior(
            table, 1 / float(options.C), self._intercept, stiffness
        )
        arguments = rows, targets, posterior, as_lanes(room), as_lanes(losses)
        work = batch.nonzeros * wave.blocks
        posterior_kernel.learn.run(range(wave.blocks), *arguments, threads=threads, work=work)
        return float(wave.collect(losses).mean())

    def scores(self, batch: Batch, outputs: np.ndarray, threads: int) -> np.ndarray:
        """Score rows over its slots, as (rows, outputs)."""
        blocks = []
        for table in self._table[:, : self.slots]:
            # Curvatures are scored along with the weights, which saves a copy of those.
            both = table.reshape(self.slots, -1)
            blocks.append(Flat(both, both[self._intercept]).scores(batch, threads))
        return np.hstack([block[:, : self.wave.width] for block in blocks])[:, outputs]

    def weights(
        self, slots: np.ndarray, outputs: np.ndarray, most: int | None, threads: int
    ) -> OnlineWeights:
        """Return the model of these slots and outputs, pruned to about `most` weights."""
        wave, intercept = self.wave, self._table[:, self._intercept, :, None]
        intercepts = (self._columns(intercept[:, k])[0, outputs] for k in range(2))
        if most is None or len(slots) * len(outputs) <= most:
            both = self._table.take(slots, axis=1)
            table, curvatures = (self._columns(both[:, :, k]).take(outputs, 1) for k in range(2))
            usual = np.zeros(0, self.dtype)
        else:

            def prune(block: int) -> tuple[Any, np.ndarray]:
                count = min(wave.width, wave.count - block * wave.width)
                own, curvatures = self._table[block, :, 0], self._table[block, :, 1, :count]
                kept = pruned(own[np.append(slots, 0)], count, most * count // wave.count)
                rows = np.repeat(np.arange(len(slots)), np.diff(kept.indptr))
                found = curvatures[slots[rows], kept.indices]
                # Complex entries carry each curvature along with its weight.
                kept.data = kept.data + 1j * found
                totals = np.einsum("ij->i", curvatures[: self.slots], dtype=float)[slots]
                return kept, (totals - np.bincount(rows, found, len(slots))).clip(min=0)

            blocks, sums = zip(*in_threads(prune, range(wave.blocks), threads), strict=True)
            table = sp.hstack(blocks, format="csr")
            del blocks
            (table := table[:, outputs]).sort_indices()
            usual = (sum(sums) / (wave.count - np.diff(table.indptr)).clip(1)).astype(self.dtype)
            curvatures, table.data = table.data.imag.copy(), table.data.real.copy()
        flat = Flat(table, next(intercepts))
        if not np.isfinite(curvatures.sum(dtype=float) + table.sum(dtype=float)):
            raise InputError("the values are too large for solver 'online'; scale the columns down")
        return OnlineWeights(flat, curvatures, next(intercepts), usual)

    @staticmethod
    def of(weights: OnlineWeights, *, is_large: bool) -> "Posterior":
        """Undo `weights`. The rows of its table become the slots from 1 or, if it `is_large`, those
        before the intercept's."""
        flat, curvatures, intercept_curvatures, usual = weights
        count = flat.table.shape[0]
        intercept, own = (count, slice(count)) if is_large else (0, slice(1, None))
        posterior = Posterior(flat.outputs, flat.dtype, count, intercept, is_large=is_large)
        wave, table = posterior.wave, posterior._table
        if sp.issparse(flat.table):
            slots = np.repeat(np.arange(posterior.slots)[own], np.diff(flat.table.indptr))
            blocks, lanes = np.divmod(flat.table.indices, wave.width)
            table[:, own, 1] = usual[:, None]
            table[blocks, slots, 0, lanes], table[blocks, slots, 1, lanes] = (
                flat.table.data,
                curvatures,
            )
        else:
            for k, values in enumerate([flat.table, curvatures]):
                table[:, own, k] = posterior._lanes(values)
        table[-1, :, 1, wave.count - (wave.blocks - 1) * wave.width :] = 0
        table[:, intercept, 0] = wave.spread(flat.intercept, NEVER)
        table[:, intercept, 1] = wave.spread(intercept_curvatures)
        return posterior
