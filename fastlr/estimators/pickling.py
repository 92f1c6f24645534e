"""Pickling estimators. A pickle holds the bytes of the model file and plain values. It names no
inner class, so those are free to change.
`legacy` opens those of the first release.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastlr.estimators.legacy import (
    featuriser_of_first_release,
    model_of_first_release,
    stream_of_first_release,
)
from fastlr.featurise.featuriser import Featuriser
from fastlr.model import storage
from fastlr.model.report import EpochRecord
from fastlr.model.trained import Model
from fastlr.runtime import archive
from fastlr.settings.checks import is_plain
from fastlr.settings.options import Options
from fastlr.update.sgd_batches import SgdState

Changes = dict[str, Callable[[Any], Any]]


def _pack_model(model: Model) -> dict[str, object]:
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
        return model_of_first_release(packed)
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
        return featuriser_of_first_release(packed)
    reader = archive.Reader(io.BytesIO(packed))
    return storage.decode_featuriser(reader.metadata, reader.arrays())


def _unpack_stream(packed: Any) -> SgdState:
    return SgdState(**(packed if isinstance(packed, dict) else stream_of_first_release(packed)))


_PACK: Changes = {
    "_model": _pack_model,
    "_featuriser": _pack_featuriser,
    "_stream": SgdState.plain,
}
_UNPACK: Changes = {
    "_model": _unpack_model,
    "_featuriser": _unpack_featuriser,
    "_stream": _unpack_stream,
}


def _changed(state: dict[str, Any], changes: Changes) -> dict[str, object]:
    present = [name for name in changes if state.get(name) is not None]
    return {**state, **{name: changes[name](state[name]) for name in present}}


class PicklesPlainly(BaseEstimator):
    def __getstate__(self) -> dict[str, object]:
        state = dict(super().__getstate__())
        if online := state.pop("_online", None):
            state |= {"_model": online.named}
        return _changed(state, _PACK)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_early", None)  # training rows, which an earlier release kept
        super().__setstate__(_changed(state, _UNPACK))
