"""Weights, classes and the rules that turn scores into labels and probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.featurisers.ngrams import Featuriser
from fastlr.kernels import scoring
from fastlr.model.probabilities import log_sigmoid, log_softmax
from fastlr.model.scorers.flat import Weights
from fastlr.parts.batch import Batch

_SCORES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Decision:
    multilabel: bool = False
    softmax: bool = False  # otherwise many classes share normalised sigmoids
    probabilistic: bool = True
    scale: float = 1.0  # the calibration; see `log_probabilities`
    shift: float = 0.0
    threshold: float = 0.5  # multilabel: the probability that a label must pass
    at_least_one: bool = False  # multilabel: the best label is always given


@dataclass(frozen=True)
class Model:
    weights: Weights
    classes: np.ndarray
    decision: Decision = Decision()
    featuriser: Featuriser | None = None
    names: dict[int, str] = field(default_factory=dict)  # of the strongest columns, for text
    about: dict[str, Any] = field(default_factory=dict)  # how it was trained, as JSON values

    @property
    def binary(self) -> bool:
        return self.weights.outputs == 1 and not self.decision.multilabel

    def described(self, **facts: Any) -> "Model":
        return replace(self, about={**self.about, **facts})

    def scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        return self.weights.apply(batch, scoring.SCORES, threads)

    def _require_probabilities(self) -> None:
        if not self.decision.probabilistic:
            raise InputError("a perceptron has no probabilities")

    def probabilities(self, batch: Batch, threads: int = 1) -> np.ndarray:
        rule = self.decision
        if self.binary or (rule.scale, rule.shift) != (1, 0):
            return np.exp(self.log_probabilities(batch, threads))
        self._require_probabilities()
        shared = scoring.SOFTMAX if rule.softmax else scoring.NORMALISED_SIGMOID
        return self.weights.apply(batch, scoring.SIGMOID if rule.multilabel else shared, threads)

    def log_probabilities(self, batch: Batch, threads: int = 1) -> np.ndarray:
        self._require_probabilities()
        rule, z = self.decision, self.class_scores(batch, threads)
        if self.binary or rule.multilabel:
            return log_sigmoid(z * rule.scale + rule.shift)
        return log_softmax(rule.scale * (z if rule.softmax else log_sigmoid(z)))

    def slices(self, batch: Batch) -> Iterator[Batch]:
        """So few rows at a time that their scores are never a large matrix."""
        size = max(1, _SCORES_AT_ONCE // self.weights.outputs)
        if len(batch) <= size:
            yield batch
        else:
            yield from (batch.run(at, at + size) for at in range(0, len(batch), size))

    def class_scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        """A column for every class, for two classes too."""
        scores = self.scores(batch, threads)
        return np.concatenate([-scores, scores], axis=1) if self.binary else scores

    def best(self, batch: Batch, threads: int = 1) -> np.ndarray:
        """The number of each row's class."""
        parts = [self.class_scores(part, threads).argmax(axis=1) for part in self.slices(batch)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        """A mask of the labels that each row gets, from its `class_scores`."""
        rule = self.decision
        if rule.multilabel:
            mask = scores * rule.scale + rule.shift > np.log(rule.threshold / (1 - rule.threshold))
        else:
            mask = np.zeros(scores.shape, bool)
        if rule.at_least_one or not rule.multilabel:
            mask[np.arange(len(scores)), scores.argmax(axis=1)] = True
        return mask

    def label_sets(self, batch: Batch, threads: int = 1) -> list[np.ndarray]:
        """The numbers of each row's chosen classes, best first."""
        scores = self.class_scores(batch, threads)
        rows, ids = np.nonzero(self.chosen(scores))
        ranked = ids[np.lexsort((-scores[rows, ids], rows))]
        return np.split(ranked, np.searchsorted(rows, np.arange(1, len(scores))))[: len(scores)]

    def ranked(self, batch: Batch, k: int, threads: int = 1) -> np.ndarray:
        """The numbers of each row's k best classes, best first."""
        costs = -self.class_scores(batch, threads)
        if k == 1:
            return costs.argmin(axis=1)[:, None]
        best = np.sort(np.argpartition(costs, min(k, costs.shape[1]) - 1, axis=1)[:, :k], axis=1)
        return np.take_along_axis(best, np.take_along_axis(costs, best, 1).argsort(1, "stable"), 1)

    def top(self, batch: Batch, k: int, threads: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """`ranked`, and the probabilities of those classes."""
        ids, probabilities = [], []
        for part in self.slices(batch):
            ids.append(self.ranked(part, k, threads))
            probabilities.append(np.take_along_axis(self.probabilities(part, threads), ids[-1], 1))
        return np.concatenate(ids), np.concatenate(probabilities)
