"""Pure functions of one batch, whose results add up over a data set, wherever it lives."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.dataset import add_up
from fastlr.data.vocabulary import Subset
from fastlr.kernels.rows import Targets
from fastlr.kernels.simd import aligned_zeros, as_lanes
from fastlr.parts.batch import Batch
from fastlr.solve import passes_kernel
from fastlr.solve.wave import Wave

_MOST_CHUNKS = 16  # work for as many cores
_NONZEROS_A_SUM = 16  # so that clearing and adding a chunk's sums is a small part of its time
_LANES_COST = 4  # a block of sums costs about as much as this many single ones
_SPARE_SCRATCH = 32  # keeps two threads' scratch out of one cache line


class Context(NamedTuple):
    wave: Wave
    cost: float
    threads: int


class Sums(NamedTuple):
    """See `solve.passes_kernel.Sums`."""

    fun: np.ndarray
    entropy: np.ndarray
    dual_sums: np.ndarray
    neg_grad: np.ndarray


class Expansion(NamedTuple):
    """Where a Hessian is taken. `key` is new for every point, so that batches can remember."""

    key: Any
    weights: np.ndarray
    subset: Subset | None
    blocks: np.ndarray


def targets(batch: Batch, wave: Wave, cost: float) -> Targets:
    layout = wave.first, wave.blocks, wave.width
    bits = batch.remember("bits", layout, lambda: batch.sides(*layout))
    return Targets(bits, batch.row_weights, batch.doubts, cost)


def scratch(wave: Wave, tasks: int, dtype: DTypeLike = np.float64) -> np.ndarray:
    span = wave.blocks if wave.softmax else 1
    return as_lanes(aligned_zeros((tasks, span + _SPARE_SCRATCH, wave.width), dtype))


def _plan(
    batch: Batch, wave: Wave, blocks: np.ndarray, *, sums: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return chunks of rows, and the tasks that cover them. Each chunk needs sums of its own, so
    there are only as many as the nonzeros pay for."""
    affordable = batch.nonzeros // ((batch.n_features + 1) * _NONZEROS_A_SUM)
    affordable = affordable if sums else _MOST_CHUNKS * _LANES_COST
    if wave.softmax:
        chunks = batch.chunks(min(_MOST_CHUNKS, max(2, affordable // _LANES_COST)))
        return chunks, np.arange(len(chunks) - 1) * wave.blocks
    chunks = batch.chunks(
        min(_MOST_CHUNKS // wave.blocks, affordable // min(wave.width, _LANES_COST))
    )
    return chunks, (np.arange(len(chunks) - 1)[:, None] * wave.blocks + blocks).ravel()


def _run(
    tasks: Any, indices: np.ndarray, batch: Batch, context: Context, *arguments: object
) -> None:
    work = batch.nonzeros * context.wave.blocks
    rows_and_targets = batch.rows, targets(batch, context.wave, context.cost)
    tasks.run(indices, *rows_and_targets, *arguments, threads=context.threads, work=work)


def _chunk_sum(sums: np.ndarray) -> np.ndarray:
    return sums[0] if len(sums) == 1 else sums.sum(axis=0)


def fun_grad(
    batch: Batch,
    context: Context,
    blocks: np.ndarray,
    weights: np.ndarray,
    shrink: np.ndarray | None,
    duals: np.ndarray | None = None,
    *,
    with_grad: bool = True,
    onto: Sums | None = None,
) -> Sums:
    """Return the loss and its gradient, for `weights` of shape (blocks, features + 1, width).

    The entropy is taken only where `shrink` is given, since only a certificate needs it. The
    result is added `onto` that of earlier rows in place, which saves a copy of the gradient.
    """
    wave = context.wave
    chunks, tasks = _plan(batch, wave, blocks, sums=with_grad)
    lanes, groups = (wave.blocks, wave.width), (wave.groups, wave.blocks, wave.width)
    shapes = lanes, lanes, groups, (wave.blocks, weights.shape[1] if with_grad else 0, wave.width)
    sums = [aligned_zeros((len(chunks) - 1, *shape), np.float64) for shape in shapes]
    if onto is not None and len(chunks) == 2:
        sums[-1] = onto.neg_grad[None]
    if duals is None:
        duals = np.empty((wave.blocks, 0, wave.width), weights.dtype)
    factors = np.ones(groups) if shrink is None else shrink
    # Where more chunks would need too many sums, the two sides of a proof can still part.
    split = (
        duals.size > 0
        and with_grad
        and wave.blocks * (len(chunks) - 1) < _MOST_CHUNKS
        and not wave.softmax
    )
    if split:
        tasks = np.concatenate([tasks + wave.blocks * (len(chunks) - 1), tasks])  # longest first
    arrays = as_lanes(weights), as_lanes(duals), as_lanes(factors)
    point = passes_kernel.Point(*arrays, int(shrink is not None), int(split))
    arguments = chunks, point, passes_kernel.Sums(*map(as_lanes, sums))
    if wave.softmax:
        extra = batch.known_labels.ids, scratch(wave, len(tasks))
        _run(passes_kernel.multinomial, tasks // wave.blocks, batch, context, *arguments, *extra)
    else:
        _run(passes_kernel.logistic, tasks, batch, context, *arguments)
    own = Sums(*map(_chunk_sum, sums))
    if onto is None:
        return own
    if len(chunks) == 2:
        onto = onto._replace(neg_grad=np.zeros(()))  # `own` has it already
    return Sums(*add_up([own, onto]))


def fun(
    batch: Batch, context: Context, blocks: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray]:
    return (fun_grad(batch, context, blocks, weights, None, with_grad=False).fun,)


class _Expanded(NamedTuple):
    batch: Batch
    tasks: np.ndarray
    state: passes_kernel.Pass
    diagonal: np.ndarray


def _expand(
    batch: Batch, context: Context, at: Expansion, *, with_diagonal: bool = False
) -> _Expanded:
    def compute() -> _Expanded:
        wave = context.wave
        narrow = batch if at.subset is None else at.subset.select(batch)
        chunks, tasks = _plan(narrow, wave, at.blocks)
        curvature = aligned_zeros((wave.blocks, len(batch), wave.width), np.float64)
        room = scratch(wave, tasks[-1] + 1)
        state = passes_kernel.Pass(chunks, int(wave.softmax), as_lanes(curvature), room)
        size = narrow.n_features + 1 if with_diagonal else 0
        shape = len(chunks) - 1, wave.blocks, size, wave.width
        diagonal = aligned_zeros(shape, np.float64)
        _run(
            passes_kernel.curvature,
            tasks,
            narrow,
            context,
            state,
            as_lanes(at.weights),
            as_lanes(diagonal),
        )
        # A batch that remembered itself would outlive its pass, until garbage is next collected.
        return _Expanded(replace(narrow), tasks, state, _chunk_sum(diagonal))

    return batch.remember("expansion", at.key, compute)


def diagonal(batch: Batch, context: Context, at: Expansion) -> tuple[np.ndarray, int, float]:
    """Return the Hessian's diagonal, and the nonzeros and pairs of them in its features. Call it
    first."""
    expanded = _expand(batch, context, at, with_diagonal=True)
    lengths = np.diff(expanded.batch.indptr)
    pairs = float(np.einsum("i,i", lengths, lengths)) / 2
    return expanded.diagonal.copy(), expanded.batch.nonzeros, pairs


def Hv(batch: Batch, context: Context, at: Expansion, v: np.ndarray) -> tuple[np.ndarray]:
    """Return the Hessian of the loss times v."""
    narrow, tasks, state, _ = _expand(batch, context, at)
    out = aligned_zeros((len(state.chunks) - 1, *v.shape), np.float64)
    _run(passes_kernel.Hv, tasks, narrow, context, state, as_lanes(v), as_lanes(out))
    return (_chunk_sum(out),)


def grams(batch: Batch, context: Context, at: Expansion, lanes: np.ndarray) -> list[np.ndarray]:
    """Return for each (block, lane) the Hessian of the loss in that class's own weights."""
    narrow, _, state, _ = _expand(batch, context, at)
    curvature = state.curvature.reshape(context.wave.blocks, len(batch), context.wave.width)
    size = narrow.n_features + 1
    chunks = narrow.chunks(min(_MOST_CHUNKS, max(2, narrow.nonzeros // size**2)))
    results = []
    for block, lane in lanes:
        slope = curvature[block, :, lane]
        slope = slope * (1 - slope) if context.wave.softmax else slope
        halves = np.zeros((len(chunks) - 1, size, size))
        arguments = narrow.rows, chunks, slope * batch.row_weights * context.cost, halves
        passes_kernel.gram.run(
            range(len(halves)), *arguments, threads=context.threads, work=narrow.nonzeros
        )
        half = _chunk_sum(halves)
        results.append(half + half.T - np.diag(half.diagonal()))
    return results
