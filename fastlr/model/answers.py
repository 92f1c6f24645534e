"""Choosing each row's labels from a model's scores, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import offsets
from fastlr.model.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch

_SCORES_AT_ONCE = 1 << 20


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


def _raw_shortlists(
    model: Model, batch: Batch, k: int, threads: int
) -> Iterator[tuple[Batch, Shortlist]]:
    size = max(1, _SCORES_AT_ONCE // model.scorer.listed(k))
    for start in range(0, max(len(batch), 1), size):
        part = batch if len(batch) <= size else batch.run(start, start + size)
        scores, ids = model.scorer.top(part, k, threads)
        yield part, Shortlist(model.by_class(scores), ids)


def shortlists(
    model: Model, batch: Batch, k: int = 1, threads: int = 1
) -> Iterator[tuple[Batch, Shortlist]]:
    """Yield a few rows at a time with their shortlists, so that no score matrix is large."""
    return ((part, model.adjusted(raw)) for part, raw in _raw_shortlists(model, batch, k, threads))


def given_places(model: Model, found: Shortlist) -> np.ndarray:
    """Return the place of the label that each row gets, where it gets one."""
    if (least := model.decision.positive_from) is None:
        return found.scores.argmax(axis=1)
    own = found.places_of_class(model.decision.positive)
    rows, scores = np.flatnonzero(own >= 0), found.scores.copy()
    passes = _probabilities_at(model, found, rows, own[rows], 1, overwrite=False) >= least
    scores[rows, own[rows]] = np.where(passes, np.inf, -np.inf)
    return scores.argmax(axis=1)


def chosen_places(model: Model, found: Shortlist) -> np.ndarray:
    """Return a mask of the places of the labels that each row gets, if it does not abstain."""
    if model.decision.multilabel:
        return model.decision.chosen(found.scores)
    return np.arange(found.scores.shape[1]) == given_places(model, found)[:, None]


def best_classes(model: Model, batch: Batch, threads: int = 1) -> np.ndarray:
    """Return the number of the class that each row gets."""
    parts = [
        found.classes_at(np.arange(len(part)), given_places(model, found))
        for part, found in shortlists(model, batch, 1, threads)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _places(model: Model, found: Shortlist, k: int | None, ranked: bool) -> tuple[np.ndarray, ...]:
    """Return the row and the place of each answer, row by row and best first."""
    if k is None and model.decision.multilabel:
        rows, places = np.nonzero(model.decision.chosen(found.scores))
        return rows, places[np.lexsort((-found.scores[rows, places], rows))]
    if model.decision.positive_from is not None and not ranked:
        found = found._replace(scores=np.where(chosen_places(model, found), np.inf, found.scores))
    best = found.best_places(k or 1)
    return np.repeat(np.arange(len(best)), best.shape[1]), best.ravel()


def _probabilities_at(
    model: Model,
    found: Shortlist,
    rows: np.ndarray,
    places: np.ndarray,
    threads: int,
    overwrite: bool = True,
) -> np.ndarray:
    if model.decision.independent:
        return model.decision.probabilities(found.scores[rows, places, None], threads)[:, 0]
    return model.decision.probabilities(found.scores, threads, overwrite=overwrite)[rows, places]


def answers_for(
    model: Model,
    batch: Batch,
    k: int | None = None,
    threads: int = 1,
    *,
    probabilities: bool = False,
    ranked: bool = True,
) -> Answers:
    """Return each row's k best classes or, with no k, those that the decision chooses. Unless they
    are `ranked`, the one that it chooses comes first."""
    counts, ids, shares, scores = [], [], [], []
    for part, raw in _raw_shortlists(model, batch, k or 1, threads):
        found = model.adjusted(raw)
        rows, places = _places(model, found, k, ranked and k is not None)
        counts.append(np.bincount(rows, minlength=len(part)))
        ids.append(found.classes_at(rows, places))
        scores.append(raw.scores[rows, places])
        if probabilities:
            shares.append(_probabilities_at(model, found, rows, places, threads))
    joined = np.concatenate(shares) if probabilities else None
    indptr = offsets(np.concatenate(counts))
    return Answers(indptr, np.concatenate(ids), joined, np.concatenate(scores))


def probabilities_of(
    model: Model, batch: Batch, groups: Sequence[Sequence[int]], k: int = 1
) -> np.ndarray:
    """Return for each group of classes each row's probability of any of them: their sum or, for
    multilabel, the largest. A class has 0 where a tree's beam does not reach it."""
    parts, edges = [], offsets(np.array(list(map(len, groups))))[:-1]
    combine = np.maximum if model.decision.multilabel else np.add
    for part, found in shortlists(model, batch, k):
        rows = np.arange(len(part))
        places = np.array([found.places_of_class(x) for group in groups for x in group])
        each = _probabilities_at(model, found, np.tile(rows, len(places)), places.ravel(), 1)
        parts.append(combine.reduceat(each.reshape(places.shape) * (places >= 0), edges))
    return np.minimum(np.concatenate(parts, axis=1), 1)
