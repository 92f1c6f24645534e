"""The one place where scores become probabilities, and labels are chosen by them."""

import math
from dataclasses import dataclass

import numpy as np

from fastlr.errors import InputError

_WORK_A_SCORE = 4  # in visits of a nonzero
_NEARLY_CERTAIN = -1e-300  # a logarithm with a finite logit


@dataclass(frozen=True)
class Decision:
    """Its methods take scores of the shape (rows, classes), for all classes or a shortlist."""

    multilabel: bool = False
    softmax: bool = False  # otherwise many classes share normalised sigmoids
    probabilistic: bool = True
    scale: float = 1.0  # the calibration: a probability comes from scale · logit + shift
    shift: float = 0.0
    threshold: float = 0.5  # multilabel: the probability that a label must pass
    at_least_one: bool = False  # multilabel: the best label is always given
    binary: bool = False  # two classes share one output z, and score −z and z
    of_logarithms: bool = False  # multilabel: a score is no logit, but the log of a probability

    def __post_init__(self) -> None:
        sound = 0 < self.threshold < 1 and self.scale > 0 and math.isfinite(self.scale + self.shift)
        if not sound or (self.softmax if self.multilabel else self.of_logarithms):
            raise InputError("bad decision")

    @property
    def independent(self) -> bool:
        """Whether a class's probability comes from its own score alone."""
        return self.binary or self.multilabel

    def require_probabilities(self) -> None:
        if not self.probabilistic:
            raise InputError("a perceptron has no probabilities")

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        if not self.of_logarithms:
            return scores
        return scores - np.log(-np.expm1(np.minimum(scores, _NEARLY_CERTAIN)))

    def probabilities(
        self, scores: np.ndarray, threads: int = 1, *, log: bool = False, overwrite: bool = False
    ) -> np.ndarray:
        from fastlr.kernels import links  # so that a model can be described without Numba

        self.require_probabilities()
        shared = links.SOFTMAX if self.softmax else links.NORMALISED_SIGMOID
        kind = links.SIGMOID if self.independent else shared
        link = links.Link(kind, float(self.scale), float(self.shift), int(log))
        out = np.array(
            self._logits(scores), np.float64, copy=None if overwrite else True, order="C"
        )
        work = _WORK_A_SCORE * out.size
        chunks = threads if len(out) > threads else 1
        arguments = chunks, link, out.reshape(-1), out.shape[1]
        links.apply.run(range(chunks), *arguments, threads=threads, work=work)
        return out

    def on_logits(self, scores: np.ndarray) -> tuple["Decision", np.ndarray]:
        """What the calibration scales, and the uncalibrated decision that takes those as scores."""
        sigmoid = Decision(multilabel=True)
        if self.independent:
            return sigmoid, self._logits(scores)
        logits = scores if self.softmax else sigmoid.probabilities(scores, log=True)
        return Decision(softmax=True), logits

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        """A mask of the labels that each row gets."""
        least = np.log(self.threshold / (1 - self.threshold))
        if self.of_logarithms:
            mask = scores > -np.logaddexp(0, (self.shift - least) / self.scale)
        elif self.multilabel:
            mask = scores * self.scale + self.shift > least
        else:
            mask = np.zeros(scores.shape, bool)
        if self.at_least_one or not self.multilabel:
            mask[np.arange(len(scores)), scores.argmax(axis=1)] = True
        return mask
