"""The peers' solvers, and the least effort with which each comes within 1e-4 of the optimum."""

import importlib.util
import json
import time
import warnings
from dataclasses import dataclass, replace

import numpy as np
import scipy.special
from joblib import Parallel, cpu_count, delayed
from sklearn.linear_model import LogisticRegression
from workloads import DATA, SCRATCH, matrix

CLOSE_ENOUGH = 1e-4
SAMPLED_CLASSES = 4  # enough to rank the peers; the winner is then checked on all


@dataclass(frozen=True)
class Task:
    workload: str
    C: float = 1.0
    l1_ratio: float = 0.0
    softmax: bool = False
    dtype: str = "float64"
    classes: int | None = None  # train only the first few

    def __str__(self):
        kind = "-l1" * bool(self.l1_ratio) + "-softmax" * self.softmax
        return f"{self.workload}-C{self.C:g}{kind}-{self.dtype}"

    @property
    def data(self):
        return matrix(self.workload, self.dtype)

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

    def fastlr(self, **options):
        import fastlr

        multi_class = "multinomial" if self.softmax else "ovr"
        model = fastlr.LogisticRegression(
            C=self.C, l1_ratio=self.l1_ratio, multi_class=multi_class, **options
        )
        return model.fit(*self.data)

    def optimum(self):
        """The best objective known: fastlr's at a proven gap of 1e-8, recomputed here."""
        model = replace(self, dtype="float64").fastlr(tol=1e-8)
        return self.objective(model.coef_, model.intercept_)


def scikit_learn(solver, **settings):
    def fit(task, X, y, effort):
        model = LogisticRegression(
            C=task.C, l1_ratio=task.l1_ratio, solver=solver, tol=1e-12, max_iter=effort
        )
        model.set_params(random_state=0, **settings).fit(X, y)
        return model.coef_, model.intercept_

    return fit


def scikit_learn_l1(task, X, y, effort):
    """Its inner tolerance follows `tol`, so `tol` is the cheaper way to ration it."""
    model = LogisticRegression(C=task.C, l1_ratio=1, solver="liblinear", tol=0.5**effort)
    model.set_params(intercept_scaling=10, random_state=0).fit(X, y)
    return model.coef_, model.intercept_


def liblinear(flags, loosest):
    def fit(task, X, y, effort):
        from liblinear.liblinearutil import train

        model = train(y.astype(float), X, f"{flags} -B 1 -c {task.C} -e {loosest * 0.5**effort} -q")
        weights = np.ctypeslib.as_array(model.w, (X.shape[1] + 1,))
        weights = weights * (1 if model.get_labels()[0] == 1 else -1)
        return weights[None, :-1], weights[-1:]

    return fit


def snap_ml(**settings):
    def fit(task, X, y, effort):
        import snapml

        model = snapml.LogisticRegression(
            regularizer=1 / task.C,
            penalty="l1" if task.l1_ratio else "l2",
            fit_intercept=True,
            max_iter=effort,
            tol=1e-12,
            **settings,
        )
        model.fit(X, y.astype(np.float32))
        return np.reshape(model.coef_, (1, -1)), np.ravel(model.intercept_)

    return fit


def contenders(task):
    """Likely winners first, since a contender is dropped once it is slower than the best."""
    cores = cpu_count() if len(task.positives) == 1 else 1
    if task.softmax:
        found = {f"scikit-learn {s}": scikit_learn(s) for s in ("saga", "newton-cg", "lbfgs")}
    elif task.l1_ratio:
        found = {
            "scikit-learn liblinear": scikit_learn_l1,
            "liblinear -s 6": liblinear("-s 6 -R", 1),
            "snapml primal": snap_ml(dual=False, n_jobs=cores, intercept_scaling=10),
            "scikit-learn saga": scikit_learn("saga"),
        }
    else:
        found = {
            "liblinear -s 0": liblinear("-s 0 -R", 1),
            "scikit-learn liblinear dual": scikit_learn("liblinear", dual=True),
            "scikit-learn liblinear dual, bias 10": scikit_learn(
                "liblinear", dual=True, intercept_scaling=10
            ),
            "snapml dual": snap_ml(dual=True, n_jobs=cores),
            "snapml dual, bias 10": snap_ml(dual=True, n_jobs=cores, intercept_scaling=10),
            "liblinear -s 7": liblinear("-s 7", 32),
            "scikit-learn liblinear primal": scikit_learn("liblinear", intercept_scaling=10),
            **{f"scikit-learn {s}": scikit_learn(s) for s in ("newton-cg", "lbfgs", "saga")},
            "snapml primal": snap_ml(dual=False, n_jobs=cores),
        }
        if task.data[0].shape[1] < 1000:
            found["scikit-learn newton-cholesky"] = scikit_learn("newton-cholesky")
    for package in "liblinear", "snapml":
        if importlib.util.find_spec(package) is None:
            warnings.warn(f"{package} is not installed: skipping it", stacklevel=2)
            found = {name: fit for name, fit in found.items() if not name.startswith(package)}
    return found


def run(task, name, effort):
    """(coef, intercept). One-vs-rest uses a process for each core."""
    fit = contenders(task)[name]
    X, y = task.data

    def quietly(labels, X):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return fit(task, X, labels, effort)

    if task.softmax or len(task.positives) == 1:
        return quietly(y, X)
    jobs = (delayed(quietly)((y == k).astype(int), X) for k in task.positives)
    coefs, intercepts = zip(*Parallel(n_jobs=-1, mmap_mode="c")(jobs), strict=True)
    return np.vstack(coefs), np.concatenate(intercepts)


def attempt(task, name, effort, optimum):
    """(seconds, relative distance from the optimum)."""
    started = time.perf_counter()
    model = run(task, name, effort)
    return time.perf_counter() - started, task.objective(*model) / optimum - 1


def least_effort(task, name, optimum, patience, effort=4):
    """(seconds, effort), or None if a run takes longer than `patience` and is still short."""
    failed, passed, last = 0, None, np.inf
    while passed is None or passed[1] - failed > max(1, passed[1] // 16):
        seconds, distance = attempt(task, name, effort, optimum)
        if distance <= CLOSE_ENOUGH:
            passed = seconds, effort
        elif seconds > patience or effort > 5000 or (passed is None and distance == last):
            return None
        else:
            failed, last = effort, distance
        effort = effort * 3 // 2 + 1 if passed is None else (failed + passed[1] + 1) // 2
    return passed


def fastest(task):
    """(name, effort) of the fastest peer. The search is slow, so its result is kept."""
    task = replace(task, dtype="float64")
    path = SCRATCH / f"peer-{task}-{'real' if DATA.is_dir() else 'generated'}.json"
    if not path.exists():
        sample = task if task.softmax else replace(task, classes=SAMPLED_CLASSES)
        optimum, found = sample.optimum(), {}
        for name in contenders(sample):
            patience = min(found.values(), default=(60,))[0]
            if result := least_effort(sample, name, optimum, patience):
                found[name] = result
        name = min(found, key=found.get)
        effort = found[name][1]
        if sample.positives != task.positives:
            optimum = task.optimum()
            while attempt(task, name, effort - 1, optimum)[1] <= CLOSE_ENOUGH:
                effort -= 1
            while attempt(task, name, effort, optimum)[1] > CLOSE_ENOUGH:
                effort += 1
        SCRATCH.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, "effort": effort, "all": found}))
    chosen = json.loads(path.read_text())
    return chosen["name"], chosen["effort"]
