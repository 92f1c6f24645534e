"""`Model`: a featuriser, a scorer and a decision in a row, with the report of its training."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.data.grades import on_scale
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Featuriser
from fastlr.featurise.scripts import SCRIPTS
from fastlr.model.decision import Decision
from fastlr.model.flat import Flat
from fastlr.model.report import InputSchema, TrainingReport
from fastlr.model.scorer import Scorer, Shortlist, Terms
from fastlr.model.tree import Tree
from fastlr.parts.batch import Batch
from fastlr.parts.labels import plain_label
from fastlr.runtime.archive import Arrays
from fastlr.settings.checks import is_count, is_probability, require

_EQUAL = 0.04  # between two classes' shares


class NoTable(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(tree, "coef_")` is False."""


@dataclass(frozen=True)
class Model:
    scorer: Scorer
    classes: np.ndarray
    decision: Decision
    featuriser: Featuriser
    names: dict[int, str] = field(default_factory=dict)  # of the featuriser's strongest features
    schema: InputSchema = field(default_factory=InputSchema)
    report: TrainingReport = field(default_factory=TrainingReport)
    state: Arrays = field(default_factory=dict)  # what an online model needs to go on learning

    @property
    def flat(self) -> Flat:
        if not isinstance(self.scorer, Flat):
            raise NoTable(
                f"a {self.scorer.kind} model has no single table of weights, which coef_, "
                "intercept_, warm_start and partial_fit need; multi_class 'ovr' has one"
            )
        return self.scorer

    @property
    def is_graded(self) -> bool:
        return self.decision.grade_range is not None

    def on_scale(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert probabilities to grades, if the model is graded."""
        ends = self.decision.grade_range
        return probabilities if ends is None else on_scale(probabilities, ends)

    def grades(self, batch: Batch, threads: int = 1) -> np.ndarray:
        return self.on_scale(self.probabilities(batch, threads)[:, 1])

    def with_beam(self, beam: int | None) -> "Model":
        """Return a copy with this beam, if it is a tree and `beam` is not None."""
        if beam is None:
            return self
        require(is_count(beam), "beam", beam, "a positive integer")
        if not isinstance(self.scorer, Tree) or self.scorer.beam == beam:
            return self
        options = self.report.options and replace(self.report.options, beam=beam)
        return replace(self, scorer=self.scorer.with_beam(int(beam))).with_report(options=options)

    def with_encoder(self, **changes: Any) -> "Model":
        return replace(self, featuriser=self.featuriser.with_encoder(**changes))

    def with_encoder_in(self, folder: str | os.PathLike[str] | None) -> "Model":
        """Return a copy that finds its encoder in this folder, unless that is None."""
        if folder is None:
            return self
        if self.featuriser.encoder is None:
            raise InputError("this model was trained with no encoder, so none can be given")
        if os.fspath(folder) == self.featuriser.encoder.description.name:
            return self
        return self.with_encoder(folder=os.path.abspath(os.path.expanduser(folder)))

    def with_min_probability(self, least: float | None) -> "Model":
        """Return a copy with this threshold, unless that is None."""
        if least is None:
            return self
        require(is_probability(least), "min_probability", least, "between 0 and 1")
        self.decision.require_probabilities()
        return replace(self, decision=replace(self.decision, min_probability=float(least)))

    def targets(self) -> dict[str, Any]:
        """Return the settings that its threshold was chosen by, as `make_plan` takes them."""
        promise, number = self.report.promise, self.decision.positive
        own = {"positive": None if number is None else self.classes.tolist()[number]}
        return own | ({f"target_{promise.measure}": promise.target} if promise else {})

    @property
    def labels(self) -> list[Any]:
        """The classes as they are written."""
        return list(map(plain_label, self.classes.tolist()))

    @property
    def class_shares(self) -> np.ndarray | None:
        """Each class's share of the training rows. An earlier release's model may know only those
        of its held-out rows, or none."""
        totals, held_out = np.array(self.report.class_totals or ()), self.report.held_out
        if not len(totals) and held_out and not self.decision.multilabel:
            counts = held_out.per_class
            totals = np.bincount(counts.classes, counts.support, len(self.classes))
        return totals / totals.sum() if totals.any() else None

    @property
    def class_that_matters(self) -> int | None:
        """The positive class, or else the rarer of two."""
        decision = self.decision
        if decision.positive is not None or decision.multilabel or len(self.classes) != 2:
            return decision.positive
        shares = self.class_shares
        return 1 if shares is None else int(shares[1] < shares[0] + 1e-9)

    def with_schema(self, **facts: Any) -> "Model":
        return replace(self, schema=replace(self.schema, **facts))

    def with_report(self, **facts: Any) -> "Model":
        return replace(self, report=replace(self.report, **facts))

    def with_estimate_of(self, other: "Model") -> "Model":
        names = "held_out", "held_out_grades", "promise"
        return self.with_report(**{name: getattr(other.report, name) for name in names})

    @property
    def has_equal_classes(self) -> bool:
        """Whether it has two classes, and no ground to say which of them matters."""
        shares = self.class_shares
        is_open = len(self.classes) == 2 and self.decision.positive is None
        return is_open and shares is not None and abs(shares[0] - shares[1]) < _EQUAL

    @cached_property
    def _known_scripts(self) -> np.ndarray:
        return np.array([x in (self.schema.scripts or ()) for x in SCRIPTS])

    def are_familiar(self, batch: Batch) -> np.ndarray:
        """Return which rows are like some of the training rows."""
        if batch.scripts is None:
            return np.ones(len(batch), bool)
        return self._known_scripts[batch.scripts]

    def may_answer(self, batch: Batch) -> np.ndarray:
        """Return which rows may get an answer. A threshold means nothing for unfamiliar ones."""
        return self.are_familiar(batch) | (not self.decision.min_probability)

    def side(self, number: int) -> tuple[int, int]:
        """Return the output that scores a class, and its sign."""
        return (0, 1 if number else -1) if self.decision.binary else (number, 1)

    def strongest(self, count: int) -> list[Terms]:
        """Return for each class the features that speak most for it. An encoder's have no names,
        and are left out."""
        sides = list(map(self.side, range(len(self.classes))))
        if self.featuriser.encoder is None:
            return self.scorer.strongest(count, sides)
        named = self.featuriser.without_encoder.n_features
        found = self.scorer.strongest(count + self.scorer.n_features - named, sides)
        return [Terms(*(x[terms.features < named][:count] for x in terms)) for terms in found]

    def by_class(self, scores: np.ndarray) -> np.ndarray:
        return np.concatenate([-scores, scores], axis=1) if self.decision.binary else scores

    def adjusted(self, raw: Shortlist) -> Shortlist:
        """Return the shortlist that the decision takes, from one with raw scores."""
        return raw._replace(scores=self.decision.adjusted(*raw))

    def class_scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        """Return raw scores of the shape (rows, classes). Two classes get two columns."""
        return self.by_class(self.scorer.scores(batch, threads))

    def probabilities(self, batch: Batch, threads: int = 1, *, log: bool = False) -> np.ndarray:
        scores = self.decision.adjusted(self.class_scores(batch, threads))
        return self.decision.probabilities(scores, threads, log=log, overwrite=True)
