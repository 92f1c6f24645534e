"""Opening the pickles of the first release, which name inner classes that have since gone.

`ALIASES` maps those names to plain namespaces. A pickle names its estimator first, and importing
that imports this module. No real module may take one of those paths.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from fastlr.data.vocabulary import Subset
from fastlr.featurise.featuriser import Matrix
from fastlr.featurise.ngrams import Ngrams
from fastlr.model.decision import Decision
from fastlr.model.flat import Flat
from fastlr.model.report import from_about
from fastlr.model.trained import Model
from fastlr.settings.recipe import Recipe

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


def featuriser_of_first_release(old: Any) -> Ngrams:
    return Ngrams(Recipe(**vars(old.recipe)), old.vocabulary, old.factors, False)


def model_of_first_release(old: Any) -> Model:
    scorer = Flat(old.weights.table, old.weights.intercept, old.weights.columns)
    binary = scorer.outputs == 1 and not old.decision.multilabel
    decision = Decision(**vars(old.decision), binary=binary)
    featuriser = (
        featuriser_of_first_release(old.featuriser) if old.featuriser else Matrix(scorer.n_features)
    )
    described = from_about(old.about)
    return Model(scorer, old.classes, decision, featuriser, old.names, *described)


def stream_of_first_release(old: Any) -> dict[str, object]:
    return {"total_weight" if name == "weight" else name: x for name, x in vars(old).items()}
