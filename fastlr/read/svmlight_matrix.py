"""`load_svmlight`: a whole file as a matrix."""

import operator
import os
import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from fastlr.data.validation import to_csr
from fastlr.errors import DataWarning, InputError
from fastlr.kernels.arrays import offsets
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.read.formats import svmlight
from fastlr.read.paths import opened
from fastlr.read.request import Request
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.settings import limits
from fastlr.settings.checks import is_count, is_flag, require
from fastlr.settings.layout import Layout

_PART_BYTES = 1 << 21


def _indicator(path: str, labels: Labels, count: int | None) -> Any:
    names = np.array(labels.names)
    if ((names < 0) | (names % 1 != 0) | (names >= limits.MOST_CLASSES)).any():
        raise InputError(
            f"{path}: multilabel labels must be whole numbers from 0 to {limits.MOST_CLASSES - 1:,}"
        )
    arrays = (
        np.ones(len(labels.ids), np.int8),
        names.astype(np.int32)[labels.ids],
        offsets(labels.per_row),
    )
    return sp.csr_matrix(arrays, (len(labels), count or int(names.max()) + 1))


def _joined(parts: list[Batch], base: int, n_features: int, threads: int) -> Batch:
    """Renumber and join the batches on all cores: the copy is a third of the time."""
    if not all(svmlight.fits(part, base, n_features) for part in parts):
        parts, base = [svmlight.to_features(part, base, n_features) for part in parts], 0
    edges = offsets(np.array([part.nonzeros for part in parts]))
    indices, values = np.empty(edges[-1], np.int32), np.empty(edges[-1], parts[0].values.dtype)

    def copy(k: int) -> None:
        np.subtract(parts[k].indices, base, out=indices[edges[k] : edges[k + 1]])
        values[edges[k] : edges[k + 1]] = parts[k].values

    list(in_threads(copy, range(len(parts)), threads))
    indptr = offsets(np.concatenate([np.diff(part.indptr) for part in parts]))
    labels = Labels.concatenate([part.known_labels for part in parts])
    return Batch(
        indptr=indptr, indices=indices, values=values, n_features=n_features, labels=labels
    )


def load_svmlight(
    path: str | os.PathLike[str],
    *,
    n_features: int | None = None,
    zero_based: bool | str = "auto",
    dtype: DTypeLike = np.float64,
    n_jobs: int | None = None,
) -> tuple[Any, Any]:
    """Read an svmlight or LIBSVM file, plain or compressed, as `(X, y)`.

    X is a CSR matrix. y is an array of floats or, if any row has several labels, a sparse 0/1
    matrix whose column k stands for the label k.

    With `zero_based="auto"`, indices start at 1 unless the file has an index 0. For a test file,
    pass the training file's `n_features` and `zero_based`; features past them are ignored, with
    a warning that counts them.

    A first line of `rows features labels` gives the shapes of X and y, and indices start at 0.
    """
    require(
        n_features is None or is_count(n_features), "n_features", n_features, "positive or None"
    )
    require(
        zero_based == "auto" or is_flag(zero_based), "zero_based", zero_based, "a bool or 'auto'"
    )
    require(np.dtype(dtype) in (np.float32, np.float64), "dtype", dtype, "float32 or float64")
    name, threads = os.fspath(path), thread_count(n_jobs)
    if name != "-":
        os.stat(name)  # a missing file is FileNotFoundError, as elsewhere in Python
    if os.path.isdir(name):
        raise InputError(
            f"{name} is a folder; load_svmlight reads one file, and fit_files a folder"
        )
    given = None if zero_based == "auto" else int(not zero_based)
    with opened([name], Request()) as (source,):
        layout, counts = svmlight.described(source, Layout(index_base=given))
        blocks = source.blocks(layout, _PART_BYTES)
        tasks = svmlight.tasks(source, layout, Request(), blocks, counts, threads, np.dtype(dtype))
        parts = [
            x.part for x in in_threads(operator.call, tasks, threads) if isinstance(x.part, Batch)
        ]
    if not sum(map(len, parts)):
        raise InputError(f"{name}: there are no rows")

    def warn(message: str) -> None:
        warnings.warn(f"{name}: {message}", DataWarning, stacklevel=3)

    extent = svmlight.Extent.over(map(svmlight.Extent.of, parts))
    base, in_doubt = extent.index_base(layout.index_base, n_features or 0)
    if in_doubt:
        warn("took indices to start at 1, though 0 would fit too; set zero_based")
    batch = _joined(parts, base, n_features or extent.n_features(base), threads)
    if ignored := sum(part.nonzeros for part in parts) - batch.nonzeros:
        warn(f"ignored {ignored:,} values outside the {batch.n_features:,} features")
    labels = batch.known_labels
    if labels.per_row.max() > 1:
        return to_csr(batch), _indicator(name, labels, counts.labels if counts else None)
    y = np.full(len(batch), np.nan)
    y[labels.rows] = np.array(labels.names)[labels.ids]
    if missing := len(batch) - len(labels.ids):
        warn(f"{missing:,} rows have no label, and NaN in y")
    return to_csr(batch), y
