"""A scorer that only ever shortlists the three nearest centroids, as a tree's beam would."""

from dataclasses import dataclass

import numpy as np

from fastlr.data.validation import to_csr
from fastlr.model.scorers.scorer import Scorer, Shortlist, Terms
from fastlr.runtime import archive


@dataclass(frozen=True)
class Nearest(Scorer):
    kind = "nearest"

    centroids: np.ndarray

    n_features = property(lambda self: self.centroids.shape[1])
    outputs = property(lambda self: len(self.centroids))
    nonzeros = property(lambda self: int(np.count_nonzero(self.centroids)))

    def scores(self, batch, threads=1):
        return to_csr(batch) @ self.centroids.T

    def top(self, batch, k, threads=1):
        scores = to_csr(batch) @ self.centroids.T
        ids = np.argsort(scores, axis=1)[:, -self.listed(k) :]  # worst first, and out of order
        return Shortlist(np.take_along_axis(scores, ids, 1), ids)

    def listed(self, k):
        return min(max(k, 3), self.outputs)

    def contributions(self, row, output):
        features = np.sort(row.indices)
        return Terms(features, (to_csr(row).toarray()[0] * self.centroids[output])[features]), 0.0

    def strongest(self, count, sides):
        best = np.argsort(-self.centroids, axis=1)[:, :count]
        return [Terms(best[k], self.centroids[k, best[k]]) for k, _ in sides]

    def stored(self):
        return {"centroids": self.centroids}

    @classmethod
    def restored(cls, arrays, n_features):
        return cls(archive.floats(arrays, "centroids").reshape(-1, n_features))
