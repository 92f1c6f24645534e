"""Collecting the weights of the waves into one table, pruned if there is a budget."""

from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.model.scorers.flat import Flat
from fastlr.runtime import sparse as sp
from fastlr.runtime.threads import in_threads
from fastlr.solvers.wave import NEVER, Wave
from fastlr.spec import limits
from fastlr.spec.arrays import offsets
from fastlr.spec.options import Options
from fastlr.training.examples import Examples

_CERTAIN = 40.0  # the intercept that stands for probability 0 or 1
_SAMPLE_STEP, _SAMPLE_ROOM = 101, 1.2  # the step is a prime, so that it meets every lane
_STRIPE = 4096  # rows of the table that one thread fills at a time


def _candidates(weights: np.ndarray, keep: int) -> np.ndarray:
    """The places of more than `keep` of the largest weights, or of all that are not 0. A sample
    gives a floor, which spares sorting the rest."""
    sample = np.sort(np.abs(weights[::_SAMPLE_STEP]))
    rank = len(sample) - int(_SAMPLE_ROOM * keep / _SAMPLE_STEP) - _SAMPLE_STEP
    floor = sample[rank] if rank > 0 else 0
    places = np.flatnonzero((weights > floor) | (weights < -floor))
    return places if len(places) > keep or not floor else np.flatnonzero(weights)


def _prune(block: np.ndarray, classes: int, keep: int) -> Any:
    """Zero all but the `keep` largest weights of a block, in place, and return those as a sparse
    table."""
    block[:-1, classes:] = 0
    weights, shape = block[:-1].reshape(-1), (len(block) - 1, classes)
    places = _candidates(weights, keep)
    if keep < len(places):
        sizes = np.abs(weights[places])
        places = places[sizes > np.partition(sizes, len(sizes) - keep - 1)[len(sizes) - keep - 1]]
    kept = weights[places]
    weights.fill(0)
    weights[places] = kept
    features, lanes = np.divmod(places, block.shape[1])
    indptr = offsets(np.bincount(features, minlength=shape[0]))
    return sp.csr_array((kept, lanes.astype(np.int32), indptr.astype(np.int32)), shape)


class Tables:
    def __init__(self, examples: Examples, options: Options) -> None:
        self._examples = examples
        self._softmax = examples.decision(options).softmax
        size = examples.n_features * examples.outputs
        self._budget = options.max_weights or size
        self.prunes = self._budget < size
        if not self.prunes and examples.table_bytes > limits.LARGEST_MODEL:
            raise InputError(
                f"{examples.n_features:,} features for {examples.outputs:,} classes are past the "
                f"limit of {limits.LARGEST_MODEL >> 30} GiB of weights; set max_weights "
                "(--max-weights), or multi_class 'tree' (--multi-class tree)"
            )
        self._pruned: list[Any] = []
        self._dense: Any = None
        self._intercepts: list[np.ndarray] = []

    def add(self, wave: Wave, weights: np.ndarray) -> None:
        """Pruning changes `weights` too."""
        examples, tables = self._examples, wave.tables(weights)
        self._intercepts.append(wave.collect(weights[:, -1]).astype(np.float64))
        if self.prunes:
            share = self._budget / examples.outputs
            self._pruned += in_threads(
                lambda block: _prune(*block, int(share * block[1])).astype(examples.dtype),
                [(block, table.shape[1]) for block, table in zip(weights, tables, strict=True)],
                examples.data.threads,
            )
        elif examples.outputs == 1:
            self._dense = tables[0].astype(examples.dtype, copy=False)
        else:
            self._fill(slice(wave.first, wave.first + wave.count), tables)

    def _fill(self, classes: slice, tables: list[np.ndarray]) -> None:
        examples = self._examples
        if self._dense is None:
            self._dense = np.empty((examples.n_features, examples.outputs), examples.dtype)

        def fill(rows: slice) -> None:
            pieces = [table[rows] for table in tables]
            np.concatenate(pieces, 1, self._dense[rows, classes], casting="same_kind")

        stripes = [slice(k, k + _STRIPE) for k in range(0, examples.n_features, _STRIPE)]
        list(in_threads(fill, stripes, min(examples.data.threads, len(stripes) // 4 + 1)))

    def scorer(self) -> Flat:
        dtype, intercept = self._examples.dtype, np.concatenate(self._intercepts)
        constant = np.abs(intercept) == -NEVER
        if self._softmax and dtype == np.float64:  # a shift would round float32, and void the proof
            intercept = intercept - intercept[~constant].mean()
        intercept = np.where(constant, np.sign(intercept) * _CERTAIN, intercept).astype(dtype)
        table = sp.hstack(self._pruned, format="csr") if self.prunes else self._dense
        return Flat(table, intercept)
