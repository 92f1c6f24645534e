"""The peers' solvers. Each gets the rows in its own format before the clock starts."""

import ctypes
import functools
import importlib.util
import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import sklearn
from joblib import cpu_count
from sklearn.linear_model import LogisticRegression
from sklearn.svm._base import _fit_liblinear
from threadpoolctl import threadpool_limits
from timing import Timed

# These solvers penalise the intercept, as the weight of a constant column. A small constant misses
# our optimum and a large one slows them, so each is tried.
SCALINGS = 1, 2, 3, 5, 10
# Past this, scikit-learn's primal solvers are not tried: they win on no smaller matrix of text.
_MOST_NONZEROS_FOR_ALL = 9_000_000
_MOST_ROWS_BY_TOLERANCE = 200_000
GRID = [10 ** (k / 2) for k in range(-8, 9)]


class Peer(NamedTuple):
    convert: Callable  # (X, scaling) -> its own format
    fit: Callable  # (task, converted, y, setting, cores) -> (coef, intercept)
    scalings: tuple = (1,)
    fit_classes: Callable | None = None  # one-vs-all in one call, where each call converts X


class Setting(NamedTuple):
    peer: str
    scaling: int
    effort: int  # iterations or, for a solver that takes no such limit, a step of its tolerance

    def __str__(self):
        return f"{self.peer}, scaling {self.scaling}, effort {self.effort}"


def _tolerance(loosest, effort):
    return loosest * 0.5 ** (effort / 2)


def _sorted_csr(X, scaling):
    return X.sorted_indices()


def scikit_learn(solver, scalings=(1,), by_tolerance=False, dual=False):
    def limits(effort):
        if by_tolerance:
            return {"tol": _tolerance(1, effort), "max_iter": 1000}
        return {"tol": 1e-12, "max_iter": effort}

    def fit(task, X, y, setting, cores):
        model = LogisticRegression(C=task.C, l1_ratio=task.l1_ratio, solver=solver, dual=dual)
        model.set_params(
            intercept_scaling=setting.scaling, random_state=0, **limits(setting.effort)
        )
        model.fit(X, y)
        return model.coef_, model.intercept_

    def fit_classes(task, X, y, setting):
        """LIBLINEAR's own loop over the classes, which `LogisticRegression` no longer offers."""
        penalty = "l1" if task.l1_ratio else "l2"
        problem = task.C, True, setting.scaling, None, penalty, dual, 0
        return _fit_liblinear(X, y, *problem, random_state=0, **limits(setting.effort))[:2]

    return Peer(_sorted_csr, fit, scalings, fit_classes if solver == "liblinear" else None)


def _liblinear_problem(X, scaling):
    from liblinear.liblinearutil import problem

    return problem(np.zeros(X.shape[0]), X.sorted_indices(), scaling)


def liblinear(flags, loosest, scalings=(1,)):
    def fit(task, problem, y, setting, cores):
        from liblinear.liblinearutil import parameter, train

        np.ctypeslib.as_array(problem.y, y.shape)[:] = y
        ctypes.CDLL(None).srand(1)  # its shuffle, so that an effort that was enough stays enough
        tolerance = _tolerance(loosest, setting.effort)
        options = f"{flags} -B {setting.scaling} -c {task.C} -e {tolerance} -q"
        model = train(problem, parameter(options))
        weights = np.ctypeslib.as_array(model.w, (problem.n,))
        weights = weights * (1 if model.get_labels()[0] == 1 else -1)
        return weights[None, :-1], weights[-1:] * setting.scaling

    return Peer(_liblinear_problem, fit, scalings)


def snap_ml(dual):
    def convert(X, scaling):
        """It computes in float32 on unsigned indices, by column in the primal. It would copy
        arrays that have those types already, so they are given a type that does not."""
        importlib.import_module("snapml")
        # Its own intercept stays at 0 in the primal, so it is given the constant column.
        X = sp.hstack([X, sp.csr_matrix(np.full((X.shape[0], 1), float(scaling)))], "csr")
        X = X.sorted_indices() if dual else X.tocsc()
        for name, dtype in {"data": "f4", "indices": "u4", "indptr": "u8"}.items():
            setattr(X, name, getattr(X, name).astype(dtype).view(_Converted))
        return X

    def fit(task, X, y, setting, cores):
        import snapml

        model = snapml.LogisticRegression(
            regularizer=1 / task.C,
            penalty="l1" if task.l1_ratio else "l2",
            fit_intercept=False,
            dual=dual,
            max_iter=setting.effort,
            tol=1e-12,
            n_jobs=cores,
            random_state=0,
        )
        model.fit(X, y.astype(np.float32))
        weights = np.ravel(model.coef_)
        return weights[None, :-1], weights[-1:] * setting.scaling

    # A large constant does not slow descent along one coordinate at a time.
    return Peer(convert, fit, SCALINGS if dual else SCALINGS[-1:])


class _Converted(np.ndarray):
    def astype(self, dtype):
        return np.asarray(self, dtype)


PEERS = {
    "LIBLINEAR -s 7": liblinear("-s 7", 32, SCALINGS),
    "LIBLINEAR -s 0": liblinear("-s 0 -R", 1),  # -R frees the intercept, and needs -B 1
    "LIBLINEAR -s 6": liblinear("-s 6 -R", 1),
    "Snap ML dual": snap_ml(dual=True),
    "Snap ML primal": snap_ml(dual=False),
    "scikit-learn liblinear dual": scikit_learn("liblinear", SCALINGS, dual=True),
    # Under L1 its inner tolerance follows `tol`, so `tol` is the cheaper way to ration it.
    "scikit-learn liblinear": scikit_learn("liblinear", SCALINGS, by_tolerance=True),
    **{
        f"scikit-learn {solver}": scikit_learn(solver)
        for solver in ("newton-cg", "lbfgs", "saga", "newton-cholesky")
    },
}


def is_installed(name):
    package = {"LIBLINEAR": "liblinear", "Snap": "snapml"}.get(name.split()[0], "sklearn")
    if not (found := importlib.util.find_spec(package)):
        warnings.warn(f"{package} is not installed: skipping it", stacklevel=2)
    return bool(found)


def contenders(task):
    """Likely winners first, since a contender is dropped once it is slower than the best."""
    general = ["scikit-learn saga", "scikit-learn newton-cg", "scikit-learn lbfgs"]
    primal = ["scikit-learn liblinear", "Snap ML primal"]
    dual = ["scikit-learn liblinear dual", "LIBLINEAR -s 7", "Snap ML dual"]
    if task.softmax:
        names = general
    elif task.l1_ratio:
        names = ["LIBLINEAR -s 6", *primal, "scikit-learn saga"]
    elif task.data[0].nnz > _MOST_NONZEROS_FOR_ALL:
        names = ["Snap ML dual", *dual[:2], "LIBLINEAR -s 0", "Snap ML primal"]
        # It stops only on its worst row, which among this many is long after it has got there.
        # scikit-learn has the same solver with a limit on iterations.
        if len(task.data[1]) > _MOST_ROWS_BY_TOLERANCE:
            names.remove("LIBLINEAR -s 7")
    else:
        names = [*dual, "LIBLINEAR -s 0", *primal, *general]
        names += ["scikit-learn newton-cholesky"] * (task.data[0].shape[1] < 1000)
    return list(filter(is_installed, names))


@functools.lru_cache(maxsize=2)
def _converted(rows, peer, scaling):
    return PEERS[peer].convert(rows.data[0], scaling)


def _fit(task, setting, positives, cores):
    """A problem for each of `positives`, one after another, on rows converted once."""
    scaling = None if setting.peer.startswith("scikit") else setting.scaling  # else it is a column
    X, y = _converted(replace(task, C=1, classes=None), setting.peer, scaling), task.data[1]
    peer, count = PEERS[setting.peer], len(positives)
    targets = [y] if task.softmax else [(y == k).astype(int) for k in positives]
    unchecked = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
    with warnings.catch_warnings(), unchecked, threadpool_limits(cores):
        warnings.simplefilter("ignore")
        started = time.perf_counter()
        if count > 1 and peer.fit_classes:
            # The other workers' classes become one more, whose share of the time is left out.
            ours = np.where(np.isin(y, positives), y - positives[0], count)
            coef, intercept = peer.fit_classes(task, X, ours, setting)
            seconds = (time.perf_counter() - started) * count / len(coef)
            return seconds, [(coef[:count], intercept[:count])]
        fits = [peer.fit(task, X, labels, setting, cores) for labels in targets]
        return time.perf_counter() - started, fits


@functools.cache
def _workers():
    spawn = multiprocessing.get_context("spawn")
    return [ProcessPoolExecutor(1, spawn) for _ in range(cpu_count())]


def run(task, setting):
    """Timed (coef, intercept). One-vs-all deals its classes to a process for each core, and takes
    as long as the slowest of them; sending the weights back is free."""
    task = replace(task, dtype="float64")
    if task.softmax or len(task.positives) == 1:
        ends = [_fit(task, setting, task.positives, cpu_count())]
    else:
        shares = np.array_split(task.positives, cpu_count())
        jobs = [
            worker.submit(_fit, task, setting, share, 1)
            for worker, share in zip(_workers(), shares, strict=True)
        ]
        ends = [job.result() for job in jobs]
    coefs, intercepts = zip(*(fit for _, fits in ends for fit in fits), strict=True)
    return Timed(
        max(seconds for seconds, _ in ends), (np.vstack(coefs), np.concatenate(intercepts))
    )


def choose_c(task, setting):
    """fastlr's own walk along the grid, made with a peer: the same start, share of held-out rows
    and rule for stopping, and then a fit on all rows. Scoring the trials is free."""
    seconds, losses, first = 0.0, {}, GRID.index(10**0.5)

    def loss(place):
        nonlocal seconds
        if place not in losses:
            spent, model = run(replace(task, C=GRID[place], rows="trial"), setting)
            seconds, losses[place] = seconds + spent, task.log_loss("validation", *model)
        return losses[place]

    best, step = first, 1 if loss(first + 1) < loss(first) else -1
    while 0 <= best + step < len(GRID) and loss(best + step) < 0.995 * loss(best):
        best += step
    spent, model = run(replace(task, C=GRID[best]), setting)
    return Timed(seconds + spent, model)
