"""The label audit: find the rows whose labels cross-validated models find least likely."""

import functools
import heapq
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.grades import as_typed
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Featuriser
from fastlr.folds.cross_validation import Scheme, assign_folds, each_fold
from fastlr.metrics.classes import LEAST_LIKELY, Scored
from fastlr.model.answers import shortlists
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.parts.records import Records
from fastlr.settings.checks import is_count, require
from fastlr.settings.plan import Plan
from fastlr.training.callbacks import Callbacks


class _Doubt(NamedTuple):
    belief: float  # the log-odds of the row's label against the suggestion
    number: int
    suggested: list[int]
    probability: float


class Suspect(NamedTuple):
    number: int
    finding: dict[str, Any]  # its label, the suggested one and its probability, and its text
    row: Part  # with its passthrough columns


def _of_one_label(scored: Scored, log_p: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each row the log-odds of its label against the likeliest other class, a mask of
    that class, and its log-probability."""
    truth, rows = scored.truth()[0], np.arange(len(log_p))
    places = np.where(truth, -np.inf, scored.found.scores).argmax(axis=1)
    own, rival = np.where(truth, log_p, LEAST_LIKELY).max(axis=1), log_p[rows, places]
    return own - rival, np.arange(log_p.shape[1]) == places[:, None], rival


def _of_several(scored: Scored, log_p: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do as `_of_one_label`, against the likeliest set of labels other than the row's own."""
    (truth, listed), rows = scored.truth(), np.arange(len(log_p))
    log_p = log_p.clip(LEAST_LIKELY, -1e-15)
    log_q = np.log(-np.expm1(log_p))
    own, other = np.where(truth, log_p, log_q), np.where(truth, log_q, log_p)
    changed = other > own
    unlisted = np.bincount(scored.labels.rows[~listed], minlength=len(rows))
    changed[rows, (other - own).argmax(axis=1)] |= unlisted == 0
    belief = ((own - other) * changed).sum(axis=1) + LEAST_LIKELY * unlisted
    return belief, truth ^ changed, np.where(changed, other, own).sum(axis=1)


def _far_grades(top: int, model: Model, batch: Batch) -> list[_Doubt]:
    shares = model.probabilities(batch)[:, 1]
    belief = -np.abs(shares - batch.grades)
    rows = belief.argsort(kind="stable")[:top].tolist()
    return [_Doubt(float(belief[k]), int(batch.row_keys[k]), [], float(shares[k])) for k in rows]


def _doubts(top: int, model: Model, batch: Batch) -> list[_Doubt]:
    doubts: list[_Doubt] = []
    for part, found in shortlists(model, batch, 2):
        scored = Scored.of(model, part.known_labels, part.row_weights, found)
        assert scored.log_p is not None
        judge = _of_several if model.decision.multilabel else _of_one_label
        belief, suggested, log_p = judge(scored, scored.log_p)
        for row in belief.argsort(kind="stable")[:top].tolist():
            places = np.flatnonzero(suggested[row])
            ids = sorted(found.classes_at(np.full(len(places), row), places).tolist())
            number, probability = int(part.row_keys[row]), float(np.exp(log_p[row]))
            doubts.append(_Doubt(float(belief[row]), number, ids, probability))
    return heapq.nsmallest(top, doubts)


def _among(part: Part, numbers: np.ndarray) -> Part:
    return part.take(np.isin(part.row_keys, numbers))


def check_audit(top: int, plan: Plan) -> None:
    require(is_count(top), "top", top, "a positive integer")
    if plan.options.perceptron:
        raise InputError("an audit needs probabilities, and a perceptron has none")


def find_suspects(
    corpus: Corpus,
    featuriser: Featuriser,
    scheme: Scheme,
    top: int,
    plan: Plan,
    callbacks: Callbacks,
) -> list[Suspect]:
    """Return the `top` rows whose labels are hardest to believe, worst first."""
    assigned = assign_folds(corpus, featuriser, scheme, plan.options.random_state)
    plan = replace(plan, target=None)
    doubts: list[_Doubt] = []
    measure = functools.partial(_far_grades if corpus.grade_range else _doubts, top)
    for model, parts in each_fold(corpus, featuriser, assigned, plan, callbacks, measure):
        names, texts = model.labels, model.featuriser.text_columns
        for part in parts:
            doubts = heapq.nsmallest(top, doubts + part)
    rows = {
        number: part.run(k, k + 1)
        for part in corpus.data.each(_among, np.array([doubt.number for doubt in doubts]))
        for k, number in enumerate(part.row_keys.tolist())
    }

    def named(ids: list[int]) -> Any:
        return [names[k] for k in ids] if corpus.multilabel else names[ids[0]]

    def text_of(row: Part) -> str | None:
        if not (texts and isinstance(row, Records)):
            return None
        return "\n".join(filter(None, (row.columns.strings(name).text(0) for name in texts)))

    def suspect(doubt: _Doubt) -> Suspect:
        row = rows[doubt.number]
        if (ends := corpus.grade_range) and row.grades is not None:
            label, suggested = as_typed(row.grades[0], ends), as_typed(doubt.probability, ends)
            finding = {"label": label, "suggested": suggested}
        else:
            label, suggested = named(sorted(row.known_labels.ids.tolist())), named(doubt.suggested)
            finding = {"label": label, "suggested": suggested, "probability": doubt.probability}
        return Suspect(doubt.number, {**finding, "text": text_of(row)}, row)

    return list(map(suspect, doubts))
