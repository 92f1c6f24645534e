"""What an estimator's pickle holds for its model: the bytes of the model file, and plain values
for what that cannot hold. It names no inner class, so those are free to change."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastlr.estimators import first_pickles
from fastlr.featurisers.featuriser import Featuriser
from fastlr.model import storage
from fastlr.model.trained import Model
from fastlr.runtime import archive
from fastlr.spec.options import Options
from fastlr.spec.report import EpochRecord
from fastlr.spec.typed_json import is_plain
from fastlr.training.learners.flat.stream import Stream


def _pack_model(model: Model) -> dict[str, Any]:
    options, classes = model.report.options, model.classes
    packed: dict[str, Any] = {"seconds": [epoch["seconds"] for epoch in model.report.history]}
    if classes.dtype.hasobject and not (classes.dtype == object and is_plain(classes.tolist())):
        packed["classes"], model = classes, replace(model, classes=np.arange(len(classes)))
    if options is not None and not is_plain(settings := options.to_json()):
        packed["options"], model = settings, model.with_report(options=None)
    storage.write(model, file := io.BytesIO(), compress=False)
    return {**packed, "file": file.getvalue()}


def _unpack_model(packed: Any) -> Model:
    if not isinstance(packed, dict):
        return first_pickles.model(packed)
    # A user may have set an intercept to −inf in place, which a file would refuse.
    model = storage.read(io.BytesIO(packed["file"]), "the pickle", finite=False)
    timed = zip(model.report.history, packed["seconds"], strict=True)
    history: list[EpochRecord] = [{**epoch, "seconds": seconds} for epoch, seconds in timed]
    if "options" in packed:
        model = model.with_report(options=Options.from_json(packed["options"], "options"))
    return replace(model, classes=packed.get("classes", model.classes)).with_report(history=history)


def _pack_featuriser(featuriser: Featuriser) -> bytes:
    archive.write(file := io.BytesIO(), *storage.encode_featuriser(featuriser), compress=False)
    return file.getvalue()


def _unpack_featuriser(packed: Any) -> Featuriser | None:
    if not isinstance(packed, bytes):
        return first_pickles.featuriser(packed)
    reader = archive.Reader(io.BytesIO(packed))
    return storage.decode_featuriser(reader.metadata, reader.arrays())


def _unpack_stream(packed: Any) -> Stream:
    return Stream(**(packed if isinstance(packed, dict) else first_pickles.stream(packed)))


Changes = dict[str, Callable[[Any], Any]]
_PACK: Changes = {"_model": _pack_model, "_featuriser": _pack_featuriser, "_stream": Stream.plain}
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
        return _changed(super().__getstate__(), _PACK)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_changed(state, _UNPACK))
