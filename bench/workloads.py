"""The matrices and texts that the benchmarks run on."""

import functools
import gzip
import json
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import posts
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_svmlight_file
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

DATA = Path(os.environ.get("FASTLR_DATA", "no-data"))
SCRATCH = Path(os.environ.get("FASTLR_BENCH_CACHE", Path(tempfile.gettempdir()) / "fastlr-bench"))

BINARY = ["imdb", "imdb-bigrams", "nsmc-chars", "rcv1-shaped"]
MANY = ["20news", "banking77", "reddit100"]
QUICK = ["imdb", "imdb-bigrams", "20news", "banking77"]
STAND_INS = set()  # the real sets that are missing, and for which generated data has run

tfidf = functools.partial(TfidfVectorizer, sublinear_tf=True)
# name: (text set, vectoriser, the (rows, columns, nonzeros a row, classes) of its stand-in)
REAL = {
    "imdb": ("imdb", tfidf(), (25_000, 75_000, 140, 2)),
    "imdb-bigrams": ("imdb", tfidf(ngram_range=(1, 2)), (25_000, 1_500_000, 340, 2)),
    "imdb-counts": ("imdb", CountVectorizer(dtype=np.float64), (25_000, 75_000, 140, 2)),
    "nsmc-chars": ("nsmc", tfidf(analyzer="char", ngram_range=(1, 3)), (375_000, 900_000, 90, 2)),
    "20news": ("20news", tfidf(), (11_000, 130_000, 160, 20)),
    "banking77": ("banking77", tfidf(), (10_000, 2_300, 10, 77)),
    "reddit100": ("reddit100", tfidf(), (90_000, 200_000, 110, 100)),
}


def case(*values, quick):
    """A benchmark's parameters, named after the first."""
    return pytest.param(*values, id=str(values[0]), marks=[pytest.mark.quick] * quick)


def has_texts(name):
    return posts.CLONE.is_dir() if name in posts.SETS else (DATA / "text" / name).is_dir()


def text_file(name, split):
    if not has_texts(name):
        pytest.skip(
            "FASTLR_POSTS is not set" if name in posts.SETS else f"{name} is not under FASTLR_DATA"
        )
    if name in posts.SETS:
        return posts.file(name, split, SCRATCH)
    return DATA / "text" / name / f"{split}.jsonl.gz"


def texts(name, split="train"):
    if name in posts.SETS:
        return posts.texts(text_file(name, split))
    if not has_texts(name):
        X, y = stand_in(name, 20_000, 50_000, 150)
        return [
            " ".join(f"w{j:x}" for j in row) for row in X.indices.reshape(len(y), -1)
        ], y.tolist()
    with gzip.open(text_file(name, split), "rb") as lines:
        rows = [json.loads(line) for line in lines]
    return [row["text"] for row in rows], [row["label"] for row in rows]


def zipf_rows(rows, columns, per_row, rng):
    """Unit-length rows of exactly `per_row` distinct Zipf columns, weighted like tf-idf."""
    drawn = np.sort((columns ** rng.random((rows, per_row))).astype(np.int32) - 1, axis=1)
    ramp = np.arange(per_row, dtype=np.int32)
    # A repeated column moves up to the next free one.
    drawn = np.minimum(np.maximum.accumulate(drawn - ramp, axis=1), columns - per_row) + ramp
    values = np.log(drawn + 2.0) * rng.uniform(0.5, 1.5, drawn.shape)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    indptr = np.arange(rows + 1, dtype=np.int32) * per_row
    return sp.csr_matrix((values.ravel(), drawn.ravel(), indptr), shape=(rows, columns))


def generated(rows, columns, per_row, classes=2, seed=0):
    """Rows labelled by a hidden linear model, the same for every seed, with 5% label noise."""
    rng = np.random.default_rng(seed)
    X = zipf_rows(rows, columns, per_row, rng)
    hidden = np.random.default_rng(12345).standard_normal((columns, classes), dtype=np.float32)
    scores = X @ hidden
    y = (scores - scores.mean(axis=0)).argmax(axis=1)
    noisy = rng.random(rows) < 0.05
    return X, np.where(noisy, (y + rng.integers(1, classes, rows)) % classes, y)


def stand_in(name, *shape):
    STAND_INS.add(name)
    warnings.warn(f"{name} is not under FASTLR_DATA: running on generated data", stacklevel=2)
    return generated(*shape)


def vectorised(name):
    source, vectoriser, _ = REAL[name]
    documents, labels = texts(source)
    return vectoriser.fit_transform(documents), np.unique(labels, return_inverse=True)[1]


def kept(name, make):
    """`make()`, from the cache on disk after the first time."""
    path = SCRATCH / f"{name}.npz"
    if not path.exists():
        X, y = make()
        SCRATCH.mkdir(parents=True, exist_ok=True)
        np.savez(path, data=X.data, indices=X.indices, indptr=X.indptr, shape=X.shape, y=y)
    with np.load(path) as saved:
        arrays = saved["data"], saved["indices"], saved["indptr"]
        return sp.csr_matrix(arrays, shape=saved["shape"]), saved["y"]


@functools.lru_cache(maxsize=2)
def matrix(name, dtype="float64"):
    """(X, y) with int32 indices, in the order that the vectoriser left them."""
    if name == "rcv1-shaped":
        X, y = kept(name, lambda: generated(700_000, 47_000, 80))
    elif name in REAL and has_texts(REAL[name][0]):
        X, y = kept(name, lambda: vectorised(name))
    elif name in REAL:
        X, y = stand_in(name, *REAL[name][2])
    elif (DATA / "files" / name).exists():
        X, signs = load_svmlight_file(DATA / "files" / name)
        y = (signs > 0).astype(int)
    else:
        X, y = stand_in(name, 32_000, 123, 14)
    arrays = X.data.astype(dtype), X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return sp.csr_matrix(arrays, shape=X.shape), y
