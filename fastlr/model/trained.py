"""`Model`: a featuriser, a scorer and a decision in a row, with the report of its training."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.grades import on_scale
from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Featuriser
from fastlr.model.decision import Decision
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.scorer import Scorer, Shortlist, Terms
from fastlr.parts.batch import Batch
from fastlr.parts.labels import plain_label, positive_number
from fastlr.runtime.archive import Arrays
from fastlr.spec.arrays import offsets
from fastlr.spec.checks import is_count, is_probability, require
from fastlr.spec.report import InputSchema, TrainingReport
from fastlr.spec.scripts import SCRIPTS

_SCORES_AT_ONCE = 1 << 20
_EQUAL = 0.04  # between two classes' shares


class NoTable(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(tree, "coef_")` is False."""


class Answers(NamedTuple):
    """The numbers of each row's classes, best first. `indptr` cuts the others into rows."""

    indptr: np.ndarray
    ids: np.ndarray
    probabilities: np.ndarray | None
    scores: np.ndarray

    def where(self, kept: np.ndarray) -> "Answers":
        p = None if self.probabilities is None else self.probabilities[kept]
        return Answers(offsets(kept)[self.indptr], self.ids[kept], p, self.scores[kept])

    def of_rows(self, wanted: np.ndarray) -> "Answers":
        """Leave the other rows without answers."""
        return self if wanted.all() else self.where(np.repeat(wanted, np.diff(self.indptr)))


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
        """A copy with this beam, if it is a tree and `beam` is not None."""
        if beam is None:
            return self
        require(is_count(beam), "beam", beam, "a positive integer")
        scorer, options = self.scorer.with_beam(int(beam)), self.report.options
        if scorer is None or scorer is self.scorer:
            return self
        model = replace(self, scorer=scorer)
        return (
            model.with_report(options=replace(options, beam=beam))
            if options and options.is_tree
            else model
        )

    def with_encoder(self, **changes: Any) -> "Model":
        return replace(self, featuriser=self.featuriser.with_encoder(**changes))

    def with_encoder_in(self, folder: str | os.PathLike[str] | None) -> "Model":
        """A copy that finds its encoder in this folder, unless that is None."""
        if folder is None:
            return self
        if self.featuriser.encoder is None:
            raise InputError("this model was trained with no encoder, so none can be given")
        if os.fspath(folder) == self.featuriser.encoder.description.name:
            return self
        return self.with_encoder(folder=os.path.abspath(os.path.expanduser(folder)))

    def with_min_probability(self, least: float | None) -> "Model":
        """A copy with this threshold, unless that is None."""
        if least is None:
            return self
        require(is_probability(least), "min_probability", least, "between 0 and 1")
        self.decision.require_probabilities()
        return replace(self, decision=replace(self.decision, min_probability=float(least)))

    def positive_number(self, name: Any, setting: str) -> int:
        return positive_number(self.labels, name, setting, multilabel=self.decision.multilabel)

    def targets(self) -> dict[str, Any]:
        """The settings that its threshold was chosen by, as `make_plan` takes them."""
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
        """The output that scores a class, and its sign."""
        return (0, 1 if number else -1) if self.decision.binary else (number, 1)

    def strongest(self, count: int) -> list[Terms]:
        """For each class, the features that speak most for it. An encoder's have no names, and
        are left out."""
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
        """Raw scores of the shape (rows, classes). Two classes get two columns."""
        return self.by_class(self.scorer.scores(batch, threads))

    def probabilities(self, batch: Batch, threads: int = 1, *, log: bool = False) -> np.ndarray:
        scores = self.decision.adjusted(self.class_scores(batch, threads))
        return self.decision.probabilities(scores, threads, log=log, overwrite=True)

    def _raw_shortlists(
        self, batch: Batch, k: int, threads: int
    ) -> Iterator[tuple[Batch, Shortlist]]:
        size = max(1, _SCORES_AT_ONCE // self.scorer.listed(k))
        for start in range(0, max(len(batch), 1), size):
            part = batch if len(batch) <= size else batch.run(start, start + size)
            scores, ids = self.scorer.top(part, k, threads)
            yield part, Shortlist(self.by_class(scores), ids)

    def shortlists(
        self, batch: Batch, k: int = 1, threads: int = 1
    ) -> Iterator[tuple[Batch, Shortlist]]:
        """Yield a few rows at a time with their shortlists, so that no score matrix is large."""
        return ((part, self.adjusted(raw)) for part, raw in self._raw_shortlists(batch, k, threads))

    def given_places(self, found: Shortlist) -> np.ndarray:
        """With one label a row, the place of the one that each gets."""
        if (least := self.decision.positive_from) is None:
            return found.scores.argmax(axis=1)
        own = found.places_of_class(self.decision.positive)
        rows, scores = np.flatnonzero(own >= 0), found.scores.copy()
        passes = self._probabilities_at(found, rows, own[rows], 1, overwrite=False) >= least
        scores[rows, own[rows]] = np.where(passes, np.inf, -np.inf)
        return scores.argmax(axis=1)

    def chosen(self, found: Shortlist) -> np.ndarray:
        """A mask of the places of the labels that each row gets, if it does not abstain."""
        if self.decision.multilabel:
            return self.decision.chosen(found.scores)
        return np.arange(found.scores.shape[1]) == self.given_places(found)[:, None]

    def best(self, batch: Batch, threads: int = 1) -> np.ndarray:
        """The number of the class that each row gets."""
        parts = [
            found.classes_at(np.arange(len(part)), self.given_places(found))
            for part, found in self.shortlists(batch, 1, threads)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _places(self, found: Shortlist, k: int | None, ranked: bool) -> tuple[np.ndarray, ...]:
        """The row and the place of each answer, row by row and best first."""
        if k is None and self.decision.multilabel:
            rows, places = np.nonzero(self.decision.chosen(found.scores))
            return rows, places[np.lexsort((-found.scores[rows, places], rows))]
        if self.decision.positive_from is not None and not ranked:
            found = found._replace(scores=np.where(self.chosen(found), np.inf, found.scores))
        best = found.best_places(k or 1)
        return np.repeat(np.arange(len(best)), best.shape[1]), best.ravel()

    def _probabilities_at(
        self,
        found: Shortlist,
        rows: np.ndarray,
        places: np.ndarray,
        threads: int,
        overwrite: bool = True,
    ) -> np.ndarray:
        if self.decision.independent:
            return self.decision.probabilities(found.scores[rows, places, None], threads)[:, 0]
        return self.decision.probabilities(found.scores, threads, overwrite=overwrite)[rows, places]

    def answers(
        self,
        batch: Batch,
        k: int | None = None,
        threads: int = 1,
        *,
        probabilities: bool = False,
        ranked: bool = True,
    ) -> Answers:
        """Each row's k best classes or, with no k, those that the decision chooses. Unless they
        are `ranked`, the one that it chooses comes first."""
        counts, ids, shares, scores = [], [], [], []
        for part, raw in self._raw_shortlists(batch, k or 1, threads):
            found = self.adjusted(raw)
            rows, places = self._places(found, k, ranked and k is not None)
            counts.append(np.bincount(rows, minlength=len(part)))
            ids.append(found.classes_at(rows, places))
            scores.append(raw.scores[rows, places])
            if probabilities:
                shares.append(self._probabilities_at(found, rows, places, threads))
        joined = np.concatenate(shares) if probabilities else None
        indptr = offsets(np.concatenate(counts))
        return Answers(indptr, np.concatenate(ids), joined, np.concatenate(scores))

    def probabilities_of(
        self, batch: Batch, groups: Sequence[Sequence[int]], k: int = 1
    ) -> np.ndarray:
        """For each group of classes, each row's probability of any of them: their sum or, for
        multilabel, the largest. A class has 0 where a tree's beam does not reach it."""
        parts, edges = [], offsets(np.array(list(map(len, groups))))[:-1]
        combine = np.maximum if self.decision.multilabel else np.add
        for part, found in self.shortlists(batch, k):
            rows = np.arange(len(part))
            places = np.array([found.places_of_class(x) for group in groups for x in group])
            each = self._probabilities_at(found, np.tile(rows, len(places)), places.ravel(), 1)
            parts.append(combine.reduceat(each.reshape(places.shape) * (places >= 0), edges))
        return np.minimum(np.concatenate(parts, axis=1), 1)
