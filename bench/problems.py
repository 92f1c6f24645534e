"""What fastlr and its peers are asked to minimise, and how an answer is judged."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import scipy.special
from workloads import BINARY, DATA, MANY, QUICK, SCRATCH, matrix

import fastlr

CLOSE_ENOUGH = 1e-4
# For the choice of C. A fifth of the rows judges the result; the search holds out a fifth of the
# rest, as fastlr does.
_SHARES = {"test": (0.8, 1), "train": (0, 0.8), "trial": (0, 0.64), "validation": (0.64, 0.8)}


@functools.lru_cache(maxsize=len(_SHARES))
def _some_rows(workload, dtype, rows):
    X, y = matrix(workload, dtype)
    start, stop = (round(share * len(y)) for share in _SHARES[rows])
    chosen = np.random.default_rng(0).permutation(len(y))[start:stop]
    return X[chosen], y[chosen]


@dataclass(frozen=True)
class Task:
    workload: str
    C: float | str = 1.0
    l1_ratio: float = 0.0
    softmax: bool = False
    dtype: str = "float64"
    classes: int | None = None  # train only the first few
    rows: str | None = None  # one of _SHARES

    def __str__(self):
        kind = "-l1" * bool(self.l1_ratio) + "-softmax" * self.softmax
        return f"{self.workload}-C{self.C}{kind}-{self.dtype}".replace(".0-", "-")

    @property
    def is_quick(self):
        usual = self.C in (1, 10) and not (self.l1_ratio or self.softmax)
        return usual and self.workload in QUICK

    def in_both_precisions(self):
        return [replace(self, dtype=dtype) for dtype in ("float64", "float32")]

    @property
    def data(self):
        if self.rows is None:
            return matrix(self.workload, self.dtype)
        return _some_rows(self.workload, self.dtype, self.rows)

    @property
    def positives(self):
        count = self.data[1].max() + 1
        return [1] if count == 2 else list(range(count))[: self.classes]

    def objective(self, coef, intercept):
        """In float64, summed over the classes."""
        X, y = self.data
        coef = np.asarray(coef, np.float64)[: len(self.positives)]
        z = X @ coef.T + np.asarray(intercept, np.float64)[: len(coef)]
        if self.softmax:
            loss = (scipy.special.logsumexp(z, axis=1) - z[np.arange(len(y)), y]).sum()
        else:
            loss = np.logaddexp(0, np.where(y[:, None] == self.positives, -z, z)).sum()
        penalty = (1 - self.l1_ratio) / 2 * (coef**2).sum() + self.l1_ratio * np.abs(coef).sum()
        return self.C * loss + penalty

    def distance(self, coef, intercept):
        """From the optimum, relative to it."""
        return self.objective(coef, intercept) / _optimum(replace(self, dtype="float64")) - 1

    def log_loss(self, rows, coef, intercept):
        X, y = replace(self, rows=rows).data
        z = X @ coef.T + intercept
        z = np.c_[-z, z] if len(coef) == 1 else z
        z = z if self.softmax and len(coef) > 1 else scipy.special.log_expit(z)
        return -scipy.special.log_softmax(z, axis=1)[np.arange(len(y)), y].mean()

    def fastlr(self, **options):
        multi_class = "multinomial" if self.softmax else "ovr"
        model = fastlr.LogisticRegression(
            C=self.C, l1_ratio=self.l1_ratio, multi_class=multi_class, **options
        )
        return model.fit(*self.data)


@functools.cache
def _optimum(task):
    """The best objective known: fastlr's at a proven gap of 1e-7, recomputed here."""
    path = SCRATCH / f"optimum-{task}-{task.classes}-{'real' if DATA.is_dir() else 'generated'}"
    if not path.exists():
        if task.classes is None:
            model = task.fastlr(tol=1e-7)
        else:
            X, y = task.data
            model = fastlr.LogisticRegression(task.C, l1_ratio=task.l1_ratio, tol=1e-7)
            model.fit(X, y[:, None] == task.positives)
        assert model.gap_ <= 1e-6
        SCRATCH.mkdir(parents=True, exist_ok=True)
        path.write_text(str(task.objective(model.coef_, model.intercept_)))
    return float(path.read_text())


# (group, target): its tasks
TO_THE_OPTIMUM = {
    ("two classes", 5): [Task(name, C) for name in BINARY for C in (1, 10)],
    ("many classes", 18): [Task(name, C) for name in MANY for C in (1, 10)],
    ("softmax", 5): [Task(name, softmax=True) for name in MANY[:2]],
    ("L1", 1): [Task("imdb", 1, 1), Task("imdb", 10, 1), Task("20news", 1, 1)],
    ("awkward", 1): [Task("a9a"), Task("imdb-counts"), Task("imdb", 100)],
}
CHOOSING_C = [Task(name, "auto", rows="train") for name in ("imdb", "20news", "banking77")]
