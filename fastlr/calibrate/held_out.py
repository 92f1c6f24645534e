"""Scores of held-out rows: their loss, and the calibration and threshold that they suggest."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastlr.calibrate import curves as curves
from fastlr.calibrate.curves import Derivatives, Histogram, Shares
from fastlr.data.grades import entropy
from fastlr.metrics.classes import Scored
from fastlr.metrics.evidence import worth_of_a_row
from fastlr.metrics.grades import grade_quality
from fastlr.model.decision import Decision
from fastlr.model.report import GradeQuality
from fastlr.model.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels

_UNCALIBRATED, _LEAST = np.array([1.0, 0.0]), np.array([1e-3, -np.inf])  # a scale and a shift
_ROW_SUMS = {1: "ij->i", 2: "ij,ij->i", 3: "ij,ij,ij->i"}
_FEWEST_FOR_SLOPES = 500  # rows
_LUCKY_GAIN, _LEAST_GAIN = 8, 0.01  # of the summed loss, and a share of it
_MOST_ROUNDS, _SETTLED = 8, 0.03  # of fitting offsets and slopes in turn; a move of an offset
_TIE = 0.001  # of the best F1: about one label in a thousand


class Resources(NamedTuple):
    """What scoring may use."""

    threads: int
    memory: int


@dataclass(frozen=True)
class HeldOut:
    """The scores that trial fits gave to rows that they never saw.

    They judge those fits, calibrate the final model, and estimate how good it is.
    """

    most_places: ClassVar[float] = np.inf  # scores that it keeps of a row

    decision: Decision  # uncalibrated
    calibrates: bool  # if not, the model keeps its plain probabilities, and is judged by those
    scores: np.ndarray  # (rows, outputs)
    labels: Labels  # their ids are columns of `scores`, or −1 for a label that has none
    sample_weight: np.ndarray
    keys: np.ndarray  # equal for duplicates of a row
    _: KW_ONLY
    ids: np.ndarray | None = None  # the class in each column; None is every class, in order
    offsets: np.ndarray | None = None  # to add to the calibrated logits of `scores`
    grades: np.ndarray | None = None  # from 0 to 1; they stand in for the labels

    @classmethod
    def of(
        cls, rows: Batch, scorer: Any, decision: Decision, calibrates: bool, resources: Resources
    ) -> "HeldOut":
        scores = scorer.scores(rows, resources.threads)
        facts = rows.known_labels, rows.row_weights, rows.row_keys
        return cls(decision, calibrates, scores, *facts, grades=rows.grades)

    @staticmethod
    def concatenate(parts: Sequence["HeldOut"]) -> "HeldOut":
        def joined(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], Labels):
                return Labels.concatenate(values)
            return np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]

        return type(parts[0])(**{field.name: joined(field.name) for field in fields(parts[0])})

    @cached_property
    def _truth(self) -> np.ndarray:
        if self.decision.binary:
            return self.labels.ids[:, None] == 1
        truth, scored = np.zeros(self.scores.shape, bool), self.labels.ids >= 0
        truth[self.labels.rows[scored], self.labels.ids[scored]] = True
        return truth

    @cached_property
    def _signs(self) -> np.ndarray:
        return 2 * self._truth.view(np.int8) - 1

    @cached_property
    def _doubts(self) -> np.ndarray:
        """The share of each grade that is not on the side of its `_truth`."""
        assert self.grades is not None
        return np.abs(self._truth - self.grades[:, None].clip(0, 1))

    @cached_property
    def _weights(self) -> np.ndarray:
        """The sample weights, scaled to a mean of 1."""
        return self.sample_weight / self.sample_weight.mean()

    @cached_property
    def _on_logits(self) -> tuple[Decision, np.ndarray]:
        return self.decision.on_logits(self.scores)

    @property
    def loss(self) -> float:
        """The mean log loss, after any calibration. Trials are compared by it."""
        if self.calibrates:
            return self._platt[1] / len(self.scores)
        return -float(np.average(self._log_likelihoods(1.0, 0.0)[1], weights=self.sample_weight))

    def _log_likelihoods(self, scale: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """Return log-probabilities of the shape (rows, outputs), and each row's log-likelihood.
        Under sigmoids, the first are those of each label's true answer."""
        link, z = self._on_logits
        z = z * scale + (shift if self.offsets is None else shift + self.offsets)
        if link.independent:
            log_p = link.probabilities(z * self._signs, log=True, overwrite=True)
            if self.grades is not None:  # a perfect answer costs 0, as in the solvers
                extra = entropy(self._doubts) - self._doubts * z * self._signs
                return log_p, (log_p + extra)[:, 0]
            return log_p, log_p.sum(axis=1)
        log_p = link.probabilities(z, log=True, overwrite=True)
        return log_p, log_p[self._truth]

    def _derivatives(self, shifts: bool, point: np.ndarray) -> Derivatives:
        """Return the loss and its derivatives in (scale, shift). Softmax ignores a shift."""
        (link, z), weights = self._on_logits, self._weights
        log_p, of_rows = self._log_likelihoods(*point)
        p, loss = np.exp(log_p, out=log_p), -float(np.einsum("i,i", of_rows, weights))

        def total(*factors: np.ndarray) -> float:
            return float(np.einsum("i,i", np.einsum(_ROW_SUMS[len(factors)], *factors), weights))

        if not link.independent:
            means = np.einsum("ij,ij->i", p, z)
            slope = np.einsum("i,i", means - z[self._truth], weights)
            spread = total(p, z, z) - np.einsum("i,i,i", means, means, weights)
            return loss, np.array([slope, 0]), np.diag([spread, 1.0])
        wanted = 1 if self.grades is None else 1 - self._doubts
        residual, curvature = (p - wanted) * self._signs, p * (1 - p)
        mixed = total(curvature, z) * shifts
        hessian = np.array([[total(curvature, z, z), mixed], [mixed, total(curvature)]])
        return loss, np.array([total(residual, z), total(residual) * shifts]), hessian

    @cached_property
    def _platt(self) -> tuple[np.ndarray, float]:
        """The (scale, shift) of temperature or Platt scaling, and its summed loss."""
        return self._scaling(shifts=self.decision.multilabel or self.grades is not None)

    def _scaling(self, *, shifts: bool) -> tuple[np.ndarray, float]:
        return curves.minimum(partial(self._derivatives, shifts), _UNCALIBRATED, _LEAST)

    @cached_property
    def _worth(self) -> float:
        """Of a row as evidence: less than 1 if the weights differ, or rows belong together."""
        is_right = self._truth[np.arange(len(self.scores)), self.scores.argmax(axis=1)]
        is_right = is_right == (self.scores[:, 0] > 0) if self.decision.binary else is_right
        worth = worth_of_a_row(is_right, np.unique(self.keys, return_inverse=True)[1])
        return worth / float(np.square(self._weights).mean())

    def _is_clear(self, gain: float, parameters: int = 1) -> bool:
        """Return whether this much less summed loss is more than luck, and worth having."""
        luck = _LUCKY_GAIN + parameters / 2 + 2 * parameters**0.5
        return gain * self._worth > luck and gain > _LEAST_GAIN * self._platt[1]

    def _of_two_classes(self, *, are_new: bool) -> Decision:
        point, loss = self._scaling(shifts=True)
        scale, shift = point.tolist()
        shifted = replace(self.decision, scale=scale, shift=shift)
        found = Histogram.of(shifted.calibrated_logits(self.scores), self._truth, self._weights)
        bent, gain = curves.with_steep_middle(shifted, found)
        if self._is_clear(gain, parameters=4):
            return bent
        if are_new or self._is_clear(self._platt[1] - loss):
            return shifted
        return replace(self.decision, scale=float(self._platt[0][0]))

    def _with_slopes(self) -> Decision:
        """Fit what all classes share, given the `offsets`."""
        scale, shift = self._platt[0].tolist()
        decision, weights = replace(self.decision, scale=scale, shift=shift), self._weights
        if len(self.scores) < _FEWEST_FOR_SLOPES:
            return decision
        if decision.multilabel:
            found = Histogram.of(decision.calibrated_logits(self.scores), self._truth, weights)
            return replace(decision, bend=found.fit()[0])
        offsets = np.zeros(1) if self.offsets is None else self.offsets
        rows = self.scores, self.labels.ids, weights
        if not decision.softmax:
            bend = curves.fit_piecewise_softmax(*rows, scale, offsets)
            decision = replace(decision, bend=bend)
        flattened, gain = curves.with_flat_tail(decision, *rows, offsets)
        return flattened if self._is_clear(gain, parameters=3) else decision

    def _logits(self, decision: Decision) -> np.ndarray:
        return decision.calibrated_logits(self.scores)

    def _with_offsets(self, decision: Decision, classes: int, *, are_new: bool) -> Decision:
        """Add an offset for each class. Each is drawn toward 0 as far as all look like luck."""
        multilabel = decision.multilabel
        weights = self._weights * self._worth * (multilabel | self._truth.any(axis=1))
        link = Decision(multilabel, softmax=not multilabel)
        shares = Shares(self._truth, weights, self.ids, classes, link)
        surplus, variance = shares.surplus(logits := self._logits(decision))
        spread = (surplus**2 - variance).sum() / ((variance**2).sum() + 1)
        gain = (surplus**2 / (variance + 1)).sum() / 2 / self._worth
        if spread <= 0 or not (are_new or self._is_clear(gain, classes)):
            return decision
        offsets = shares.fit(logits, np.zeros(classes), spread)
        for _ in range(0 if multilabel else _MOST_ROUNDS):
            decision = replace(self, offsets=shares.placed(offsets))._with_slopes()
            spread = max(spread, float(offsets.var()))
            before, offsets = offsets, shares.fit(self._logits(decision), offsets, spread)
            if np.abs(offsets - before).max() < _SETTLED:
                break
        return replace(decision, offsets=tuple(offsets.round(3).tolist()))

    def calibrated(self, classes: int, *, are_new: bool) -> Decision:
        """Fit the calibration. New rows may have other shares of the classes than training had.
        Held-out ones cannot, so they move a class only for a clear gain."""
        if not (self.decision.probabilistic or self.decision.multilabel):
            return self.decision
        if self.grades is not None:
            scale, shift = self._platt[0].tolist()
            return replace(self.decision, scale=scale, shift=shift)
        if self.decision.binary:
            return self._of_two_classes(are_new=are_new)
        decision = self._with_slopes()
        if are_new or not (decision.multilabel or self.ids is not None):
            decision = self._with_offsets(decision, classes, are_new=are_new)
        if not decision.multilabel:
            return decision
        decision = replace(decision, at_least_one=bool(self.labels.per_row.min() > 0))
        return replace(decision, threshold=self._best_threshold(decision))

    def scored(self, model: Model) -> Scored:
        found = model.adjusted(Shortlist(model.by_class(self.scores)))
        return Scored.of(model, self.labels, self.sample_weight, found)

    def grade_quality(self, model: Model) -> GradeQuality:
        assert self.grades is not None
        shares = model.decision.probabilities(model.decision.adjusted(model.by_class(self.scores)))
        predicted, true = model.on_scale(shares[:, 1]), model.on_scale(self.grades)
        return grade_quality(predicted, true, self.sample_weight)

    def calibrate(self, model: Model, *, are_new: bool = False) -> Model:
        if not self.calibrates:
            return model
        return replace(model, decision=self.calibrated(len(model.classes), are_new=are_new))

    def _best_threshold(self, decision: Decision) -> float:
        """Return the calibrated probability above which labels give the best micro-F1. Of
        thresholds that tie, the highest gives the fewest wrong labels."""
        p = replace(decision, probabilistic=True).probabilities(
            decision.adjusted(self.scores, self.ids)
        )
        if decision.at_least_one:
            p[np.arange(len(p)), p.argmax(axis=1)] = 1
        thresholds = np.arange(50, 4, -2.5) / 100
        candidates = np.nonzero(p > thresholds[-1])
        p, correct, weights = p[candidates], self._truth[candidates], self._weights[candidates[0]]
        relevant = self._weights[self.labels.rows].sum()
        f1 = [
            weights[correct & (p > t)].sum() / (relevant + weights[p > t].sum() or 1)
            for t in thresholds
        ]
        return float(thresholds[np.argmax(np.array(f1) >= max(f1) * (1 - _TIE))])
