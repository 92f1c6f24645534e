"""A model's reasons, in words."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlr.data.subset import Columns
from fastlr.errors import InputError
from fastlr.featurisers import ngrams
from fastlr.featurisers.tokeniser import hashing
from fastlr.model.scorers.flat import Weights
from fastlr.model.trained import Model
from fastlr.parts.batch import Texts

INTERCEPT = "(intercept)"


class Explanation(NamedTuple):
    """`contributions`, the intercept among them and the largest first, add up to `score`."""

    label: Any
    score: float
    probability: float | None
    contributions: list[tuple[str, float]]


def strongest(weights: Weights, count: int, *, binary: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each class, the input columns and weights that speak most for it, strongest first."""
    is_sparse = sp.issparse(weights.table)
    table = weights.table.tocsc() if is_sparse else weights.table
    every_row, columns = np.arange(table.shape[0]), weights.input_columns
    found = []
    for output, sign in [(0, -1), (0, 1)] if binary else [(k, 1) for k in range(weights.outputs)]:
        entries = slice(*table.indptr[output : output + 2]) if is_sparse else slice(None)
        rows = table.indices[entries] if is_sparse else every_row
        values = sign * (table.data[entries] if is_sparse else table[:, output])
        floor = np.partition(values, -count - 1)[-count - 1] if len(values) > count else -np.inf
        best = np.flatnonzero((values >= floor) & (values > 0))
        best = best[np.argsort(-values[best], kind="stable")][:count]
        found.append((columns[rows[best]], values[best]))
    return found


def top_features(model: Model, count: int) -> dict[Any, list[tuple[str, float]]]:
    """For text, it stops where the names that the model has kept end."""
    base = model.about.get("layout", {}).get("index_base") or 0
    headers = model.about.get("feature_names")
    result: dict[Any, list[tuple[str, float]]] = {}
    ranked = strongest(model.weights, count, binary=model.binary)
    for label, (columns, values) in zip(model.classes.tolist(), ranked, strict=True):
        features = result[label] = []
        for column, value in zip(columns.tolist(), values.tolist(), strict=True):
            if model.featuriser is None:
                features.append((headers[column] if headers else f"feature {column + base}", value))
            elif column in model.names:
                features.append((model.names[column], value))
            else:
                break
    return result


def explain(model: Model, text: str, label: Any = None) -> Explanation:
    """Why `text` gets its best label, or its score for `label`."""
    if model.featuriser is None:
        raise InputError("this model was not trained on text; leave the text out")
    texts = Texts.of([text])
    batch = model.featuriser.transform(texts)
    labels = model.classes.tolist()
    if label is not None and label not in labels:
        raise InputError(f"{label!r} is not among the model's classes")
    scores = model.class_scores(batch)[0]
    chosen = int(scores.argmax()) if label is None else labels.index(label)
    output, sign = (0, 1 if chosen else -1) if model.binary else (chosen, 1)
    probability = model.probabilities(batch)[0, chosen] if model.decision.probabilistic else None

    weights = model.weights
    batch = batch if weights.columns is None else weights.columns.select(batch)
    order = batch.indices.argsort()
    rows, values = batch.indices[order], batch.values[order].astype(np.float64)
    shares = sign * values * weights.dense_rows(rows)[:, output]
    buckets = model.featuriser.buckets(
        rows if weights.columns is None else weights.columns.ids[rows]
    )
    recipe = model.featuriser.recipe
    spelled, _ = ngrams.spell(texts, recipe, Columns(buckets, recipe.grams.buckets))
    names = hashing.readable(spelled, buckets, recipe.grams)
    contributions = [pair for pair in zip(names, shares.tolist(), strict=True) if pair[1]]
    contributions.append((INTERCEPT, sign * float(weights.intercept[output])))
    contributions.sort(key=lambda pair: -abs(pair[1]))
    return Explanation(
        labels[chosen], float(scores[chosen]), probability and float(probability), contributions
    )
