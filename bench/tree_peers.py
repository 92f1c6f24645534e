"""Omikuji and PECOS, each in a process of its own, since PECOS needs NumPy 1.

    python tree_peers.py omikuji|pecos FOLDER [C]

With a C the peer fits one tree at that cost, and otherwise it runs on its defaults. FOLDER is from
`tree_workloads.folder`. The last line printed is JSON.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import scipy.sparse as sp

TOP, PREDICTIONS = 5, 5


def timed(function):
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def saved_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def omikuji(folder, X_test, saved, C=None):
    """It trains only from a file, so reading that is in its time."""
    from omikuji import Model

    settings = Model.default_hyper_param()
    if C is not None:
        settings.n_trees, settings.linear_c = 1, C
    seconds, model = timed(lambda: Model.train_on_data(str(folder / "train.txt"), settings))
    model.save(saved)
    pairs = (list(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in X_test)
    return {"seconds": seconds, "top": [[k for k, _ in model.predict(p, top_k=TOP)] for p in pairs]}


def pecos(folder, X_test, saved, C=1.0):
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel

    X, Y = (sp.load_npz(folder / f"{name}.npz") for name in "XY")

    def train():
        clusters = Indexer.gen(LabelEmbeddingFactory.create(Y, X, method="pifa"))
        return XLinearModel.train(X, Y, C=clusters, Cp=C, Cn=C)

    seconds, model = timed(train)
    model.save(saved)
    model = XLinearModel.load(saved, is_predict_only=True)  # its quickest form
    runs = [
        timed(lambda: model.predict(X_test, only_topk=TOP, threads=1)) for _ in range(PREDICTIONS)
    ]
    return {
        "seconds": seconds,
        "predicting_seconds": min(seconds for seconds, _ in runs),
        "top": [row.indices[(-row.data).argsort()].tolist() for row in runs[0][1]],
    }


if __name__ == "__main__":
    peer, folder = {"omikuji": omikuji, "pecos": pecos}[sys.argv[1]], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        X_test = sp.load_npz(folder / "X_test.npz")
        result = peer(folder, X_test, f"{scratch}/model", *map(float, sys.argv[3:]))
        print("\n" + json.dumps({**result, "bytes": saved_bytes(scratch)}))
