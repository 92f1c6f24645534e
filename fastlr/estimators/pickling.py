"""Pickling estimators. A pickle holds the bytes of the model file and plain values. It names no
inner class, so those are free to change.

Pickles of the first release do name inner classes, and `ALIASES` maps those names to plain
namespaces. A pickle names its estimator first, and importing that imports this module. No real
module may take one of those paths.
"""

import io
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastlr.data.vocabulary import Subset
from fastlr.featurisers.featuriser import Featuriser, Matrix
from fastlr.featurisers.ngrams import Ngrams
from fastlr.model import storage
from fastlr.model.decision import Decision
from fastlr.model.scorers.flat import Flat
from fastlr.model.trained import Model
from fastlr.runtime import archive
from fastlr.spec.checks import is_plain
from fastlr.spec.options import Options
from fastlr.spec.recipe import Recipe
from fastlr.spec.report import EpochRecord, from_about
from fastlr.training.learners.partial_fit import Stream

ALIASES: dict[str, dict[str, type]] = {
    "fastlr.data.columns": {"Columns": Subset},
    "fastlr.model.model": {"Model": SimpleNamespace, "Decision": SimpleNamespace},
    "fastlr.model.weights": {"Weights": SimpleNamespace},
    "fastlr.text.featuriser": {"Featuriser": SimpleNamespace},
    "fastlr.text.recipe": {"Recipe": SimpleNamespace},
    "fastlr.training.stream": {"Stream": SimpleNamespace},
}

Changes = dict[str, Callable[[Any], Any]]


for _path, _classes in ALIASES.items():
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_classes)


def _first_featuriser(old: Any) -> Ngrams:
    return Ngrams(Recipe(**vars(old.recipe)), old.vocabulary, old.factors, False)


def _first_model(old: Any) -> Model:
    scorer = Flat(old.weights.table, old.weights.intercept, old.weights.columns)
    binary = scorer.outputs == 1 and not old.decision.multilabel
    decision = Decision(**vars(old.decision), binary=binary)
    featuriser = _first_featuriser(old.featuriser) if old.featuriser else Matrix(scorer.n_features)
    described = from_about(old.about)
    return Model(scorer, old.classes, decision, featuriser, old.names, *described)


def _first_stream(old: Any) -> dict[str, Any]:
    return {"total_weight" if name == "weight" else name: x for name, x in vars(old).items()}


def _pack_model(model: Model) -> dict[str, Any]:
    options, classes = model.report.options, model.classes
    packed: dict[str, Any] = {"seconds": [epoch["seconds"] for epoch in model.report.history]}
    if classes.dtype.hasobject and not (classes.dtype == object and is_plain(classes.tolist())):
        packed["classes"], model = classes, replace(model, classes=np.arange(len(classes)))
    if options is not None and not is_plain(settings := options.to_json()):
        packed["options"], model = settings, model.with_report(options=None)
    if encoder := model.featuriser.encoder:
        packed["encoder"] = encoder.folder
    storage.write(model, file := io.BytesIO(), compress=False)
    return {**packed, "file": file.getvalue()}


def _unpack_model(packed: Any) -> Model:
    if not isinstance(packed, dict):
        return _first_model(packed)
    # A user may have set an intercept to −inf in place, which a file would refuse.
    model = storage.read(io.BytesIO(packed["file"]), "the pickle", finite=False)
    timed = zip(model.report.history, packed["seconds"], strict=True)
    history: list[EpochRecord] = [{**epoch, "seconds": seconds} for epoch, seconds in timed]
    model = model.with_encoder_in(packed.get("encoder"))
    if "options" in packed:
        model = model.with_report(options=Options.from_json(packed["options"], "options"))
    return replace(model, classes=packed.get("classes", model.classes)).with_report(history=history)


def _pack_featuriser(featuriser: Featuriser) -> bytes:
    archive.write(file := io.BytesIO(), *storage.encode_featuriser(featuriser), compress=False)
    return file.getvalue()


def _unpack_featuriser(packed: Any) -> Featuriser:
    if not isinstance(packed, bytes):
        return _first_featuriser(packed)
    reader = archive.Reader(io.BytesIO(packed))
    return storage.decode_featuriser(reader.metadata, reader.arrays())


def _unpack_stream(packed: Any) -> Stream:
    return Stream(**(packed if isinstance(packed, dict) else _first_stream(packed)))


_PACK: Changes = {
    "_model": _pack_model,
    "_featuriser": _pack_featuriser,
    "_stream": Stream.plain,
}
_UNPACK: Changes = {
    "_model": _unpack_model,
    "_featuriser": _unpack_featuriser,
    "_stream": _unpack_stream,
}


def _changed(state: dict[str, Any], changes: Changes) -> dict[str, Any]:
    present = [name for name in changes if state.get(name) is not None]
    return {**state, **{name: changes[name](state[name]) for name in present}}


class PicklesPlainly(BaseEstimator):
    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if online := state.pop("_online", None):
            state |= {"_model": online.named}
        return _changed(state, _PACK)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_early", None)  # training rows, which an earlier release kept
        super().__setstate__(_changed(state, _UNPACK))
