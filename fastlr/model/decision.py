"""The one place where scores become probabilities, and labels are chosen by them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.kernels.arrays import NO_SCORE

_WORK_A_SCORE = 4  # in visits of a nonzero
_NEARLY_CERTAIN = -1e-300  # a logarithm with a finite logit

KNEE = -3.0  # the logit of about 5%


class PiecewiseLinear(NamedTuple):
    """A calibration curve from logits to logits, with slopes below `KNEE`, up to 0, and above."""

    low: float
    middle: float
    high: float
    level: float  # at 0

    @staticmethod
    def pieces(z: np.ndarray) -> list[np.ndarray]:
        return [np.minimum(z - KNEE, 0), np.maximum(np.minimum(z, 0), KNEE), np.maximum(z, 0)]

    def of(self, z: np.ndarray) -> np.ndarray:
        from fastlr.model import scoring_kernel

        out = np.array(z, np.float64, order="C")
        scoring_kernel.bend(out.reshape(-1), KNEE, tuple(map(float, self)))
        return out

    def undone(self, value: float) -> float:
        above, knee = value - self.level, self.middle * KNEE
        if above < knee:
            return KNEE + (above - knee) / self.low
        return above / (self.middle if above < 0 else self.high)


@dataclass(frozen=True)
class Decision:
    """The rule from scores to probabilities and labels. Scores are (rows, classes), for all classes
    or a shortlist, and go through `adjusted` first."""

    multilabel: bool = False
    softmax: bool = False  # otherwise many classes share normalised sigmoids
    probabilistic: bool = True
    scale: float = 1.0  # the calibration: a probability comes from scale · logit + shift
    shift: float = 0.0
    threshold: float = 0.5  # multilabel: the probability that a label must pass
    at_least_one: bool = False  # multilabel: the best label is always given
    binary: bool = False  # two classes share one output z, and score −z and z
    of_logarithms: bool = False  # multilabel: a score is no logit, but the log of a probability
    # A `PiecewiseLinear`. With sigmoids it follows scale and shift; otherwise it replaces ln σ.
    bend: tuple[float, float, float, float] | None = None
    # No answer is less likely. For multilabel it stands in for `threshold` and `at_least_one`.
    # With a `positive` class, that is given from here on, and otherwise the likeliest other one.
    min_probability: float | None = None
    positive: int | None = None
    offsets: tuple[float, ...] | None = None  # added to each class's calibrated logit
    # For several classes: (width, slope, far slope). A class's logit falls by the first slope for
    # so far behind the best class's, and from there on by the second.
    tail: tuple[float, float, float] | None = None
    grade_range: tuple[float, float] | None = None  # the grades at a probability of 0 and of 1

    def __post_init__(self) -> None:
        sound = 0 < self.threshold < 1 and self.scale > 0 and math.isfinite(self.scale + self.shift)
        sound &= self.bend is None or (min(self.bend[:3]) > 0 and math.isfinite(sum(self.bend)))
        sound &= self.min_probability is None or (self.probabilistic and self.min_probability >= 0)
        sound &= self.offsets is None or math.isfinite(sum(self.offsets))
        sound &= self.tail is None or (min(self.tail) > 0 and math.isfinite(sum(self.tail)))
        sound &= self.positive is None or (self.positive >= 0 and not self.multilabel)
        low, high = self.grade_range or (0, 1)
        sound &= 0 < high - low < math.inf
        if not sound or (self.softmax if self.multilabel else self.of_logarithms):
            raise InputError("bad decision")

    @property
    def independent(self) -> bool:
        """Whether a class's probability comes from its own score alone."""
        return self.binary or self.multilabel

    @property
    def abstains_below(self) -> float | None:
        return self.min_probability if self.positive is None else None

    @property
    def positive_from(self) -> float | None:
        return None if self.positive is None else self.min_probability

    def require_probabilities(self) -> None:
        if not self.probabilistic:
            raise InputError("a perceptron has no probabilities")

    @property
    def uncalibrated(self) -> "Decision":
        return replace(self, scale=1.0, shift=0.0, bend=None, offsets=None, tail=None)

    @property
    def adjusts(self) -> bool:
        """Whether the calibration is applied before classes are chosen. A shift or offsets can
        change which is the likeliest."""
        return bool(self.offsets or self.tail) or (self.binary and bool(self.shift or self.bend))

    @property
    def after_adjusting(self) -> "Decision":
        """The rule for `adjusted` scores."""
        if not self.adjusts:
            return self
        return replace(self.uncalibrated, softmax=not self.independent, of_logarithms=False)

    def adjusted(self, scores: np.ndarray, ids: np.ndarray | None = None) -> np.ndarray:
        """Return scores that rank the classes as their probabilities do: the calibrated logits if
        it `adjusts`, and else the same scores. `ids` has the class of each."""
        if not self.adjusts:
            return scores
        if self.binary:
            return self.calibrated_logits(scores[:, 1:]) * [-1, 1]
        offsets = np.array(self.offsets)[slice(None) if ids is None else ids] if self.offsets else 0
        return np.where(scores > NO_SCORE, self.calibrated_logits(scores) + offsets, NO_SCORE)

    def calibrated_logits(self, scores: np.ndarray) -> np.ndarray:
        """Apply all of the calibration but the offsets to a scorer's outputs."""
        if not self.independent:
            logits = replace(self, offsets=None, tail=None).probabilities(scores, log=True)
            if self.tail is None:
                return logits
            (width, slope, far), behind = self.tail, logits.max(axis=1, keepdims=True) - logits
            return -far * behind - (slope - far) * np.minimum(behind, width)
        logits = self._logits(scores) * self.scale + self.shift
        return PiecewiseLinear(*self.bend).of(logits) if self.bend else logits

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        if not self.of_logarithms:
            return scores
        return scores - np.log(-np.expm1(np.minimum(scores, _NEARLY_CERTAIN)))

    def probabilities(
        self, scores: np.ndarray, threads: int = 1, *, log: bool = False, overwrite: bool = False
    ) -> np.ndarray:
        from fastlr.model import scoring_kernel  # so that a model can be described without Numba

        self.require_probabilities()
        if self.adjusts:
            return self.after_adjusting.probabilities(scores, threads, log=log, overwrite=overwrite)
        shared = (
            scoring_kernel.SOFTMAX
            if self.softmax or self.bend
            else scoring_kernel.NORMALISED_SIGMOID
        )
        kind = scoring_kernel.SIGMOID if self.independent else shared
        logits, scale, shift = self._logits(scores), float(self.scale), float(self.shift)
        if self.bend and self.multilabel:
            logits, scale, shift = logits * scale + shift, 1.0, 0.0
        logits = PiecewiseLinear(*self.bend).of(logits) if self.bend else logits
        link = scoring_kernel.Link(kind, scale, shift, int(log))
        out = np.array(logits, np.float64, copy=None if overwrite or self.bend else True, order="C")
        work = _WORK_A_SCORE * out.size
        chunks = threads if len(out) > threads else 1
        arguments = chunks, link, out.reshape(-1), out.shape[1]
        scoring_kernel.apply_link.run(range(chunks), *arguments, threads=threads, work=work)
        return out

    def on_logits(self, scores: np.ndarray) -> tuple["Decision", np.ndarray]:
        """Return a plain decision that takes logits, and the logits that calibration scales."""
        sigmoid = Decision(multilabel=True)
        if self.independent:
            return sigmoid, self._logits(scores)
        logits = scores if self.softmax else sigmoid.probabilities(scores, log=True)
        return Decision(softmax=True), logits

    @property
    def least_logit(self) -> float:
        """`threshold` as a logit that is scaled and shifted, but not yet bent."""
        least = math.log(self.threshold / (1 - self.threshold))
        return PiecewiseLinear(*self.bend).undone(least) if self.bend else least

    def chosen(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the labels that each row gets, for multilabel."""
        if self.adjusts:
            return self.after_adjusting.chosen(scores)
        if self.min_probability is not None:
            return (self.probabilities(scores) >= self.min_probability) & (scores > NO_SCORE)
        least = self.least_logit
        if self.of_logarithms:
            mask = scores > -np.logaddexp(0, (self.shift - least) / self.scale)
        else:
            mask = scores * self.scale + self.shift > least
        if self.at_least_one:
            mask[np.arange(len(scores)), scores.argmax(axis=1)] = True
        return mask
