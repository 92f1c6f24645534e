"""Pickles of the first release name its inner classes. Here those names lead to bags of fields.

A pickle names its estimator before anything inside it, and importing that brings in this module.
No real module may take one of these paths.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from fastlr.data.subset import Subset
from fastlr.featurisers.ngrams import Ngrams
from fastlr.model.decision import Decision
from fastlr.model.scorers.flat import Flat
from fastlr.model.trained import Model
from fastlr.spec.recipe import Recipe
from fastlr.spec.report import from_about

ALIASES: dict[str, dict[str, type]] = {
    "fastlr.data.columns": {"Columns": Subset},
    "fastlr.model.model": {"Model": SimpleNamespace, "Decision": SimpleNamespace},
    "fastlr.model.weights": {"Weights": SimpleNamespace},
    "fastlr.text.featuriser": {"Featuriser": SimpleNamespace},
    "fastlr.text.recipe": {"Recipe": SimpleNamespace},
    "fastlr.training.stream": {"Stream": SimpleNamespace},
}

for _path, _classes in ALIASES.items():
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_classes)


def featuriser(old: Any) -> Ngrams | None:
    return old and Ngrams(Recipe(**vars(old.recipe)), old.vocabulary, old.factors, False)


def model(old: Any) -> Model:
    scorer = Flat(old.weights.table, old.weights.intercept, old.weights.columns)
    binary = scorer.outputs == 1 and not old.decision.multilabel
    decision = Decision(**vars(old.decision), binary=binary)
    described = from_about(old.about)
    return Model(scorer, old.classes, decision, featuriser(old.featuriser), old.names, *described)


def stream(old: Any) -> dict[str, Any]:
    return {"total_weight" if name == "weight" else name: x for name, x in vars(old).items()}
