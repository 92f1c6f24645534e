"""A model as the plain facts and arrays that `standalone` reads."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.ngrams import Ngrams
from fastlr.featurisers.table import CODED, Table
from fastlr.model.decision import KNEE
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.tree import Tree
from fastlr.model.trained import Model
from fastlr.runtime import sparse as sp
from fastlr.runtime.archive import Arrays, narrowest
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.typed_json import is_plain

Contents = tuple[dict[str, Any], Arrays]

_SPARE_BITS = 65 - HASHED_FEATURES.bit_length()


def _ngrams(ngrams: Ngrams, prefix: str = "") -> Contents:
    from fastlr.featurisers.tokeniser import cleaning

    recipe, vocabulary = ngrams.applied_recipe, ngrams.vocabulary
    facts = {
        "grams": list(recipe.grams),
        "weighting": recipe.weighting,
        "norm_ends": ngrams.norm_ends.tolist(),
        "dropped": [pattern.pattern for pattern in cleaning.dropped_by(recipe)],
        "stop_words": sorted(cleaning.stop_words_of(recipe)),
        "phrases": cleaning.phrases_by_start(recipe),
        "stem": recipe.stem,
    }
    arrays = {
        "vocabulary": None if vocabulary is None else vocabulary.ids,
        "factors": ngrams.factors,
    }
    return facts, {prefix + name: x for name, x in arrays.items() if x is not None}


def _table(table: Table) -> Contents:
    from fastlr.featurisers.terms import salt

    assert table.vocabulary is not None
    texts = [_ngrams(text, f"text{k}.") for k, text in enumerate(table.texts)]
    coded = [
        {
            **asdict(field),
            "salts": {"": salt(field.name)}
            | {x: salt(field.name, x) for x in ("bin", "trend", *field.cycles)},
        }
        for field in table.of_kind(*CODED)
    ]
    facts = {
        "blocks": list(map(asdict, table.blocks)),
        "texts": [own for own, _ in texts],
        "coded": coded,
        "edges": table.edges.tolist(),
        "pair_weight": table.pair_weight,
        "spare_bits": _SPARE_BITS,
    }
    arrays = {name: array for _, own in texts for name, array in own.items()}
    return facts, {**arrays, "vocabulary": table.vocabulary.ids}


def _input(model: Model) -> Contents:
    featuriser = model.featuriser
    if featuriser is None:
        return {"width": model.scorer.n_features, "names": model.schema.feature_names}, {}
    if isinstance(featuriser, Namespaces):
        return {"spare_bits": _SPARE_BITS}, {"vocabulary": featuriser.vocabulary.ids}
    if isinstance(featuriser, Table):
        return _table(featuriser)
    if isinstance(featuriser, Ngrams):
        return _ngrams(featuriser)
    raise InputError(f"a model with the featuriser {featuriser.kind!r} cannot be exported")


def _flat(flat: Flat) -> Arrays:
    arrays = {"intercept": flat.intercept.astype(np.float64), "weights": flat.table}
    if sp.issparse(table := flat.table):
        indptr = table.indptr.astype(np.int64)
        arrays |= {"weights": table.data, "indptr": indptr, "outputs": narrowest(table.indices)}
    return arrays if flat.subset is None else {**arrays, "columns": flat.subset.ids}


def _tree(tree: Tree) -> Arrays:
    """As one sparse table, with an output for each slot of each tree."""
    shape, (features, counts, children, values) = tree.shape, tree.weights
    slots = shape.nodes + shape.labels
    firsts = np.add.outer(np.arange(tree.trees) * slots, shape.first_children[:-1]).ravel()
    outputs = np.repeat(np.repeat(firsts, tree.node_sizes), counts) + children
    places = outputs, np.repeat(features, counts)
    table = sp.coo_array((values, places), (tree.trees * slots, tree.width))
    return {
        **_flat(Flat.from_coef(table, tree.intercepts.ravel())),
        "labels": tree.labels,
        "corrections": -tree.tau * tree.log_rows,
        "first_children": shape.first_children,
        "parents": shape.parents,
    }


def contents_of(model: Model) -> Contents:
    (described, arrays), scorer, classes = _input(model), model.scorer, model.classes
    objects = classes if classes.dtype.hasobject else ()
    listed = [x.item() if isinstance(x, np.generic) else x for x in objects]
    if odd := [label for label in listed if not is_plain(label) or isinstance(label, list)]:
        raise InputError(f"cannot export a label of type {type(odd[0]).__name__}")
    tree = (
        {"levels": scorer.shape.levels, "beam": scorer.beam} if isinstance(scorer, Tree) else None
    )
    arrays |= _tree(scorer) if isinstance(scorer, Tree) else _flat(model.flat)
    facts = {
        "input": {"kind": model.featuriser.kind if model.featuriser else "matrix", **described},
        "tree": tree,
        "decision": {**vars(model.decision), "knee": KNEE},
        "classes": listed,
    }
    return facts, arrays if classes.dtype.hasobject else {**arrays, "classes": classes}
