"""scikit-learn's usual pipeline for the table `posts`, with every column and a tuned solver."""

import functools
import itertools
import time
import warnings

import pandas as pd
import pytest
from fasttext_peer import SAME_ACCURACY
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder
from timing import Timed
from workloads import DATA, tfidf

NAME = "posts"

_USUAL_C, _OTHER_CS = 10, (3, 30)
_ITERATIONS = 2, 3, 5, 8, 12, 20, 40, 80
_PATIENCE = 5  # seconds of fitting, after which no more iterations are tried
_SOLVERS = "liblinear dual", "saga", "newton-cg", "lbfgs"
_TITLES = {
    "words": {},
    "bigrams": {"ngram_range": (1, 2)},
    "characters": {"analyzer": "char_wb", "ngram_range": (2, 5)},
}
_BESIDE_TEXT = 0.25  # the weight of other columns, which would otherwise drown the texts


def table(name, label):
    """(X, y) to train on, and to test on."""
    if not (folder := DATA / "tables" / name).is_dir():
        pytest.skip(f"{name} is not under FASTLR_DATA")
    frames = (pd.read_csv(folder / f"{split}.csv.gz") for split in ("train", "test"))
    return [(frame.drop(columns=label), frame[label]) for frame in frames]


@functools.cache
def posts():
    return [(X.fillna({"body": ""}), y) for X, y in table(NAME, "topic")]


def _with_dates(X):
    created = pd.to_datetime(X["created"]).dt
    days = created.year * 366 + created.day_of_year
    return X.assign(day=days, month=created.month, weekday=created.day_of_week, hour=created.hour)


def _features(title):
    """The seconds that featurising the training rows takes, and both splits as matrices."""
    (X, _), (X_test, _) = posts()
    columns = make_column_transformer(
        (tfidf(min_df=2, **_TITLES[title]), "title"),
        (tfidf(min_df=2), "body"),
        (OneHotEncoder(handle_unknown="ignore"), ["domain", "is_self"]),
        (OneHotEncoder(handle_unknown="ignore"), ["month", "weekday", "hour"]),
        (KBinsDiscretizer(16), ["day", "score", "comments"]),
    )
    columns.transformer_weights = {name: _BESIDE_TEXT for name, *_ in columns.transformers[3:]}
    started = time.perf_counter()
    train = columns.fit_transform(_with_dates(X)).sorted_indices()
    return time.perf_counter() - started, train, columns.transform(_with_dates(X_test))


def _fit(features, solver, C, iterations):
    (seconds, X, X_test), ((_, y), (_, y_test)) = features, posts()
    name, _, dual = solver.partition(" ")
    model = LogisticRegression(
        C=C, solver=name, dual=bool(dual), max_iter=iterations, random_state=0
    )
    model = OneVsRestClassifier(model, n_jobs=-1) if name == "liblinear" else model
    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(X, y)
    return Timed(seconds + time.perf_counter() - started, model.score(X_test, y_test))


def run(title, solver, C, iterations):
    """Timed accuracy on the test split. `title` names the features of that column."""
    return _fit(_features(title), solver, C, iterations)


def tune():
    """The arguments of `run` that come soonest within 0.2 point of its best accuracy: of all
    settings, and of those with single words only, which are far quicker."""
    found, features = {}, functools.cache(_features)

    def sweep(title, solver, C):
        for iterations in _ITERATIONS:
            setting = title, solver, C, iterations
            seconds, accuracy = found[setting] = _fit(features(title), *setting[1:])
            print(f"  {setting}: {accuracy:.4f}, {seconds:.2f} s", flush=True)
            if seconds > features(title)[0] + _PATIENCE:
                break

    def quickest(titles=_TITLES):
        among = {setting: x for setting, x in found.items() if setting[0] in titles}
        enough = max(accuracy for _, accuracy in among.values()) - SAME_ACCURACY
        return min((setting for setting in among if among[setting][1] >= enough), key=among.get)

    for title, solver in itertools.product(_TITLES, _SOLVERS):
        sweep(title, solver, _USUAL_C)
    title, solver, *_ = quickest()
    for C in _OTHER_CS:
        sweep(title, solver, C)
    return quickest(), quickest(["words"])
