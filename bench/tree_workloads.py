"""Sets with many labels: two real ones as matrices, and generated ones of any size."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import workloads
from sklearn.preprocessing import MultiLabelBinarizer, normalize

_WORDS, _TOPIC = 500_000, 50  # labels that share some of their words


class Split(NamedTuple):
    X: Any
    Y: Any  # a 0/1 matrix
    X_test: Any
    Y_test: Any

    @property
    def y(self):
        """As fastlr takes it."""
        return self.Y.indices if (np.diff(self.Y.indptr) == 1).all() else self.Y

    def precisions(self, top):
        """At 1, 3 and 5, in percent, from each test row's five best labels."""
        hits = self.Y_test[np.arange(len(top))[:, None], np.asarray(top)].toarray()
        return [100 * float(hits[:, :k].mean()) for k in (1, 3, 5)]


def _made(name):
    vectoriser = workloads.tfidf(ngram_range=(1, 2), min_df=2, dtype=np.float32)
    binariser, matrices = MultiLabelBinarizer(sparse_output=True), []
    for split, step in ("train", "fit_transform"), ("test", "transform"):
        texts, labels = workloads.texts(name, split)
        lists = [label if isinstance(label, list) else [label] for label in labels]
        matrices += [getattr(vectoriser, step)(texts), getattr(binariser, step)(lists)]
    return Split(*(matrix.astype(np.float32).sorted_indices() for matrix in matrices))


@functools.cache
def folder(name):
    """It has a file for each matrix, which a peer in another environment can read, and the
    training rows as svmlight."""
    workloads.text_file(name, "train")
    path = workloads.SCRATCH / name
    if not (path / "Y_test.npz").exists():
        split = _made(name)
        write_svmlight(path / "train.txt", split.X, split.Y)
        for field, matrix in split._asdict().items():
            sp.save_npz(path / field, matrix, compressed=False)
    return path


def real(name):
    return Split(*(sp.load_npz(folder(name) / f"{field}.npz") for field in Split._fields))


def _rows_of(columns, values, width):
    rows, each = columns.shape
    matrix = sp.csr_matrix(
        (values.ravel(), columns.ravel(), np.arange(rows + 1) * each), (rows, width)
    )
    matrix.sum_duplicates()
    return matrix


def generated(rows, labels, test_rows=10_000):
    """Long-tailed labels, two a row, mostly of one topic. Of a row's 30 words, 6 are its labels'
    own, 8 are their topics', and 16 are noise by Zipf's law."""
    rng, count = np.random.default_rng(0), rows + test_rows
    first = (labels * rng.random(count) ** 2).astype(np.int64)
    near = first // _TOPIC * _TOPIC + rng.integers(_TOPIC, size=count)
    second = np.where(rng.random(count) < 0.8, near, rng.permutation(first))
    ids = np.c_[first, second] % labels

    def words(owners, vocabulary, drawn):
        keys = owners[:, :, None] * vocabulary + rng.integers(vocabulary, size=(count, 2, drawn))
        return (keys * 2654435761 % 2**32 % _WORDS).reshape(count, -1)

    noise = (_WORDS ** rng.random((count, 16))).astype(np.int64) - 1
    columns = np.c_[words(ids, 12, 3), words(labels + ids // _TOPIC, 100, 4), noise]
    X = normalize(_rows_of(columns, np.log(columns + 2, dtype=np.float32), _WORDS))
    Y = _rows_of(ids, np.ones(ids.shape, np.float32), labels).sign()
    return Split(X[:rows], Y[:rows], X[rows:], Y[rows:])


def write_svmlight(path, X, Y):
    """With a first line of counts, as these sets are published."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w") as file:
        print(*X.shape, Y.shape[1], file=file)
        for i in range(X.shape[0]):
            entries, labels = slice(*X.indptr[i : i + 2]), Y.indices[Y.indptr[i] : Y.indptr[i + 1]]
            pairs = map("{}:{:.6g}".format, X.indices[entries].tolist(), X.data[entries].tolist())
            print(",".join(map(str, labels.tolist())), *pairs, file=file)
