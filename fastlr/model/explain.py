"""Explaining a model: its strongest features, and the parts of one row's score."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.dataset import in_memory
from fastlr.errors import InputError, warn_of
from fastlr.model.answers import given_places
from fastlr.model.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.records import Records

INTERCEPT, ENCODER = "(intercept)", "(encoder)"


class Explanation(NamedTuple):
    """`contributions`, the intercept among them and the largest first, add up to `score`. For a
    graded model, `label` is the grade, and `probability` its place on the scale, from 0 to 1."""

    label: Any
    score: float
    probability: float | None
    contributions: list[tuple[str, float]]

    @property
    def log_odds(self) -> float | None:
        """The score after calibration and, among several classes, beside the others' scores."""
        if self.probability is None:
            return None
        p = min(max(self.probability, 1e-300), 1 - 1e-16)
        return math.log(p) - math.log1p(-p)


def _name(model: Model, feature: int) -> str | None:
    if model.featuriser.makes_features:
        return model.names.get(feature)
    layout, headers = model.schema.layout, model.schema.feature_names or ()
    if len(headers) == model.scorer.n_features:
        return headers[feature]
    return f"feature {feature + ((layout and layout.index_base) or 0)}"


def top_features(model: Model, count: int) -> dict[Any, list[tuple[str, float]]]:
    """Return each class's strongest features. The list ends early where the model has kept no
    name."""
    result: dict[Any, list[tuple[str, float]]] = {}
    for label, terms in zip(model.classes.tolist(), model.strongest(count), strict=True):
        result[label] = []
        for feature, value in zip(terms.features.tolist(), terms.values.tolist(), strict=True):
            if (name := _name(model, feature)) is None:
                break
            result[label].append((name, value))
    return result


def explain(model: Model, row: Records, label: object = None) -> Explanation:
    """Explain why one row gets its label, or its score for `label`."""
    labels, decision = model.classes.tolist(), model.decision
    if label is not None and label not in labels:
        raise InputError(f"{label!r} is not among the model's classes")
    label = labels[1] if model.is_graded else label
    batch, notes = model.featuriser.transform_noting(row)
    warn_of(notes)
    scores = model.class_scores(batch)
    found, sure = model.adjusted(Shortlist(scores)), None
    chosen = int(given_places(model, found)[0]) if label is None else labels.index(label)
    if decision.probabilistic:
        sure = float(decision.probabilities(found.scores)[0, chosen])

    output, sign = model.side(chosen)
    (features, shares), rest = model.scorer.contributions(batch, output)
    own, shares = model.featuriser.without_encoder, sign * shares
    named = features < (own.n_features if model.featuriser.encoder else np.inf)
    names = [x.text for x in own.spellings(in_memory([row], 1), features[named])]
    pairs = *zip(names, shares[named].tolist(), strict=True), (ENCODER, float(shares[~named].sum()))
    contributions = [pair for pair in pairs if pair[1]]
    contributions.append((INTERCEPT, sign * rest))
    contributions.sort(key=lambda pair: -abs(pair[1]))
    answer = float(model.grades(batch)[0]) if model.is_graded else labels[chosen]
    return Explanation(answer, float(scores[0, chosen]), sure, contributions)
