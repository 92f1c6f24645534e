"""`Scorer`: the part of a model that turns features into scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastlr.data.vocabulary import Subset
from fastlr.parts.batch import Batch
from fastlr.runtime.archive import Arrays

_SHORT, _FEW = 16, 1 << 16  # places and scores that are sorted before a kernel would have loaded


class Shortlist(NamedTuple):
    """The classes that are in the running for each row, and their scores."""

    scores: np.ndarray  # (rows, places)
    ids: np.ndarray | None = None  # the class in each place; None is every class, in order

    def classes_at(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return places if self.ids is None else self.ids[rows, places]

    def places_of(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return the place of each class on the list of its row, or −1."""
        if self.ids is None:
            return classes
        found = self.ids[rows] == classes[:, None]
        return np.where(found.any(axis=1), found.argmax(axis=1), -1)

    def places_of_class(self, number: Any) -> np.ndarray:
        return self.places_of(rows := np.arange(len(self.scores)), np.full(len(rows), number))

    def best_places(self, k: int) -> np.ndarray:
        """Return each row's k best places, best first. Of equal scores, the earlier comes first."""
        if k == 1:
            return self.scores.argmax(axis=1)[:, None]
        if self.scores.shape[1] <= _SHORT and self.scores.size <= _FEW:
            return np.argsort(-self.scores, axis=1, kind="stable")[:, :k]
        from fastlr.model import scoring_kernel  # so that a model can be described without Numba

        best = np.empty((len(self.scores), min(k, self.scores.shape[1])), np.int64)
        scoring_kernel.best_places(np.ascontiguousarray(self.scores), best)
        return best


class Terms(NamedTuple):
    """Some features, and a weight or a share of the score for each."""

    features: np.ndarray
    values: np.ndarray


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the places of up to `count` positive values, largest first."""
    floor = np.partition(values, -count - 1)[-count - 1] if len(values) > count else -np.inf
    best = np.flatnonzero((values >= floor) & (values > 0))
    return best[np.argsort(-values[best], kind="stable")][:count]


class Scorer(ABC):
    kind: ClassVar[str]  # which the model file records
    gives_logarithms: ClassVar[bool] = False  # its scores are logs of probabilities, not logits
    names_a_class: ClassVar[int] = 100  # the fewest features whose names a model keeps

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of scores a row: one for each class, or one in all for two classes."""

    @property
    @abstractmethod
    def nonzeros(self) -> int:
        """The number of weights that are not 0."""

    @property
    def bulky(self) -> tuple[str, ...]:
        """The names of stored arrays that are not worth compressing."""
        return ()

    @property
    def takes_dense(self) -> bool:
        """Whether `scores` and `top` take `DenseRows` too."""
        return False

    @abstractmethod
    def scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        """Return a new float64 array of the shape (rows, outputs)."""

    def top(self, batch: Batch, k: int, threads: int = 1) -> Shortlist:
        """Return a shortlist that has each row's k best outputs. Predicting and evaluating ask for
        nothing else, so a scorer that can find those without scoring all overrides this and
        `listed`."""
        return Shortlist(self.scores(batch, threads))

    def listed(self, k: int) -> int:
        """Return how many places a shortlist from `top` has."""
        return self.outputs

    @abstractmethod
    def contributions(self, row: Batch, output: int) -> tuple[Terms, float]:
        """Return the shares of one row's sorted features in its score, and the rest of that
        score."""

    @abstractmethod
    def strongest(self, count: int, sides: Sequence[tuple[int, int]]) -> list[Terms]:
        """Return for each (output, sign) the features that most raise sign · score, strongest
        first."""

    @abstractmethod
    def entries(self) -> Terms:
        """Return each weight that it holds, and its feature."""

    @abstractmethod
    def with_weights(self, values: np.ndarray, kept: Subset) -> Self:
        """Return a copy with these values for its `entries`, less those that are 0. The features
        are numbered as in `kept`, which has all that are left."""

    @abstractmethod
    def stored(self) -> Arrays: ...

    @classmethod
    @abstractmethod
    def restored(cls, arrays: Arrays, n_features: int) -> Self:
        """Rebuild it from `stored`, checking all that a kernel will trust."""

    def expanded(self) -> "Scorer":
        """Return the same scores, in the form that an estimator of matrices keeps."""
        return self
