"""The model file, which is checked here once and trusted after. See docs/model-format.md."""

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any, NotRequired, TypedDict, TypeVar

import numpy as np

from fastlr.errors import InputError
from fastlr.featurise.encoded import Encoded
from fastlr.featurise.featuriser import Featuriser, Matrix
from fastlr.featurise.namespaces import Namespaces
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import TableUnion
from fastlr.kernels.arrays import PACKED_FEATURES
from fastlr.model.decision import Decision
from fastlr.model.flat import Flat
from fastlr.model.report import from_about, to_about
from fastlr.model.scorer import Scorer
from fastlr.model.trained import Model
from fastlr.model.tree import Tree
from fastlr.runtime import archive
from fastlr.runtime.archive import Arrays, check
from fastlr.runtime.atomic import replacing
from fastlr.settings import limits
from fastlr.settings.checks import fields_of, parse

VERSION = 4

# In version 3 these held training rows, which no model needs any more.
_KEPT_ROWS = "lengths indices values label_counts labels sample_weight keys steps share"
_SCORERS: dict[str, type[Scorer]] = {"flat": Flat, "tree": Tree}
_FEATURISERS = {kind.kind: kind for kind in (Ngrams, TableUnion, Namespaces, Encoded)}
_USUAL_KINDS = {"scorer": "flat", "featuriser": "ngrams"}  # which older files do not name
_IMPLIED = "binary", "of_logarithms"  # fields of the decision that follow from the scorer
_ONLINE = "online."  # starts the names of the arrays of `Model.state`
_BULKY_STATE = [_ONLINE + name for name in ("curvatures", "usual")]

Kind = TypeVar("Kind")
Location = str | os.PathLike[str]


class _Metadata(TypedDict):
    version: int
    width: int
    classes: Any
    decision: Any
    recipe: Any
    names: Any
    about: Any
    scorer: NotRequired[str]
    featuriser: NotRequired[str]
    rounded: NotRequired[bool]


def _kind(kinds: Mapping[str, Kind], role: str, metadata: dict[str, Any]) -> Kind:
    if (name := parse(str, metadata.get(role, _USUAL_KINDS[role]), role)) not in kinds:
        raise InputError(f"this fastlr has no {role} of the kind {name!r:.40}")
    return kinds[name]


def encode_featuriser(featuriser: Featuriser) -> tuple[dict[str, Any], Arrays]:
    if (settings := featuriser.settings()) is None:
        return {"recipe": None}, {}
    described = {"featuriser": featuriser.kind, "recipe": settings}
    return described | {"rounded": featuriser.is_rounded}, featuriser.stored()


def decode_featuriser(metadata: dict[str, Any], arrays: Arrays) -> Featuriser:
    if (settings := metadata["recipe"]) is None:
        return Matrix(metadata["width"])
    featuriser = _kind(_FEATURISERS, "featuriser", metadata).restored(settings, arrays)
    if not parse(bool, metadata.get("rounded", False), "rounded"):
        return featuriser
    if not isinstance(featuriser, Ngrams | TableUnion) or featuriser.n_features > PACKED_FEATURES:
        raise InputError("its features cannot be rounded")
    return replace(featuriser, is_rounded=True)


def write(model: Model, file: IO[bytes], *, compress: bool = True) -> None:
    described, learnt = encode_featuriser(model.featuriser)
    arrays = {**model.scorer.stored(), **learnt}
    arrays |= {_ONLINE + name: array for name, array in model.state.items()}
    if not model.classes.dtype.hasobject:
        arrays["classes"] = model.classes
    elif any(isinstance(label, tuple) for label in model.classes):
        raise InputError("cannot save a label of type tuple")
    metadata = {
        "version": VERSION,
        "width": model.scorer.n_features,
        "classes": model.classes.tolist() if model.classes.dtype.hasobject else None,
        "decision": {
            k: x for k, x in vars(model.decision).items() if not (k in _IMPLIED or x is None)
        },
        "names": sorted(model.names.items()),
        "about": to_about(model.schema, model.report),
        **described,
        "scorer": model.scorer.kind,
    }
    bulky, tightly = (*model.scorer.bulky, *_BULKY_STATE), model.report.budget is not None
    archive.write(file, metadata, arrays, compress=compress, but=bulky, tightly=tightly)


def size_of(model: Model) -> int:
    write(model, file := io.BytesIO())
    return file.tell()


def save(model: Model, path: Location) -> None:
    with replacing(path) as file:
        write(model, file)


def _classes(listed: Any, arrays: Arrays) -> np.ndarray:
    if listed is None:
        return arrays["classes"]
    check(isinstance(listed, list), "classes")
    # They could be sorted, so they are all strings, all numbers or all lists.
    check(
        any(all(isinstance(x, kind) for x in listed) for kind in (str, int | float, list)),
        "classes",
    )
    return np.fromiter(listed, object)


def _decode(metadata: dict[str, Any], arrays: Arrays) -> Model:
    fields_of(_Metadata, metadata, archive.METADATA)
    n_features = parse(int, metadata["width"], "width")
    check(0 <= n_features <= limits.LARGEST_INDEX + 1, "width")
    scorer = _kind(_SCORERS, "scorer", metadata).restored(arrays, n_features)
    featuriser = decode_featuriser(metadata, arrays)
    check(featuriser.n_features == n_features, "vocabulary")
    decision, classes = (
        parse(Decision, metadata["decision"], "decision"),
        _classes(metadata["classes"], arrays),
    )
    schema, report = from_about(metadata["about"])
    is_single = classes.shape == (1,) and "online" in report.solvers  # after a first batch
    decision = replace(
        decision,
        binary=scorer.outputs == 1 and not (decision.multilabel or is_single),
        of_logarithms=scorer.gives_logarithms and decision.multilabel,
    )
    check(classes.shape == (2 if decision.binary else scorer.outputs,) and len(classes), "classes")
    check(decision.grade_range is None or decision.binary, "grade_range")
    check((decision.positive or 0) < len(classes), "positive")
    check(decision.offsets is None or len(decision.offsets) == len(classes), "offsets")
    names = metadata["names"]
    # There are tens of thousands, which `parse` would take longer over than the rest of the file.
    pairs = isinstance(names, list) and all(type(x) is list and len(x) == 2 for x in names)
    check(pairs and all(type(k) is int and type(name) is str for k, name in names), "names")
    check(report.held_out is None or report.held_out.fits(len(classes)), "held_out")
    totals = report.class_totals
    check(totals is None or (len(totals) == len(classes) and min(totals) >= 0), "class_totals")
    state = {k.removeprefix(_ONLINE): x for k, x in arrays.items() if k.startswith(_ONLINE)}
    state = {name: array for name, array in state.items() if name not in _KEPT_ROWS.split()}
    return Model(scorer, classes, decision, featuriser, dict(names), schema, report, state)


def read(file: IO[bytes], name: str, *, finite: bool = True) -> Model:
    try:
        reader = archive.Reader(file)
        version = parse(int, reader.metadata["version"], "version")
        check(version >= 1, "version")
        if version <= VERSION:
            arrays = reader.arrays()
            for key, array in arrays.items():
                is_learnt = array.dtype.kind == "f" and key != "classes"
                check(not (finite and is_learnt) or np.isfinite(array).all(), key)
            return _decode(reader.metadata, arrays)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy each have several kinds
        file.seek(0)
        if archive.METADATA.encode() not in file.read(64):
            raise InputError(f"{name}: this is not a fastlr model") from error
        cause = f": {error}" if isinstance(error, InputError) else ""
        raise InputError(f"{name}: this model is cut or damaged{cause}") from error
    raise InputError(
        f"{name}: this model has format version {version}, from a newer fastlr than this one, "
        f"which reads up to {VERSION}; upgrade fastlr"
    )


def load(path: Location) -> Model:
    with open(path, "rb") as file:
        return read(file, os.fspath(path))
