"""The model file: a NumPy .npz with JSON metadata and no pickle. See docs/model-format.md."""

import io
import json
import math
import os
import zipfile
from dataclasses import asdict
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlr.data.subset import Columns
from fastlr.errors import InputError
from fastlr.featurisers.ngrams import Featuriser
from fastlr.model.scorers.flat import Weights
from fastlr.model.trained import Decision, Model
from fastlr.parts.labels import offsets
from fastlr.runtime.atomic import replacing
from fastlr.spec import limits
from fastlr.spec.recipe import Recipe

VERSION = 1

_METADATA = "fastlr.json"
_BEST_DEFLATE_RATIO = 1040

Arrays = dict[str, np.ndarray]
Location = str | os.PathLike[str]


def _json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"cannot save a label or option of type {type(value).__name__}")


def _narrowest(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.min_scalar_type(integers.max(initial=0)))


def _gaps(columns: Columns) -> np.ndarray:
    """Sorted ids as differences, which compress."""
    return _narrowest(np.diff(columns.ids, prepend=0))


def _encode(model: Model) -> tuple[dict[str, Any], Arrays]:
    weights, featuriser = model.weights, model.featuriser
    arrays = {"intercept": weights.intercept}
    if sp.issparse(table := weights.table):
        arrays["weight_counts"] = _narrowest(np.diff(table.indptr))
        arrays["weight_classes"] = _narrowest(table.indices)
    arrays["weights"] = table.data if sp.issparse(table) else table
    if weights.columns is not None:
        arrays["columns"] = _gaps(weights.columns)
    if featuriser is not None and featuriser.vocabulary is not None:
        arrays["vocabulary"] = _gaps(featuriser.vocabulary)
    if featuriser is not None and featuriser.factors is not None:
        arrays["factors"] = featuriser.factors
    if not model.classes.dtype.hasobject:
        arrays["classes"] = model.classes
    elif any(isinstance(label, tuple) for label in model.classes):
        raise InputError("cannot save a label of type tuple")
    # Timings would make two saves of the same model differ.
    history = [
        {k: v for k, v in e.items() if k != "seconds"} for e in model.about.get("history", [])
    ]
    metadata = {
        "version": VERSION,
        "width": weights.width,
        "classes": model.classes.tolist() if model.classes.dtype.hasobject else None,
        "decision": asdict(model.decision),
        "recipe": featuriser and asdict(featuriser.recipe),
        "names": sorted(model.names.items()),
        "about": {**model.about, "history": history},
    }
    return metadata, arrays


def save(model: Model, path: Location) -> None:
    metadata, arrays = _encode(model)
    text = json.dumps(metadata, sort_keys=True, default=_json_value)
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        with archive.open(_METADATA, "w") as member:
            member.write(text.encode())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 1 << 30) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)


def _check(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"bad {what}")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """NumPy's own loader would allocate whatever the header claims, before any checksum."""
    content = archive.read(name)
    header = io.BytesIO(content)
    np.lib.format.read_magic(header)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(header)
    array = np.frombuffer(content, dtype, offset=header.tell())
    return array.reshape(shape, order="F" if fortran else "C").astype(dtype.newbyteorder("="), "C")


def _counts(array: np.ndarray, what: str) -> np.ndarray:
    _check(array.ndim == 1 and array.dtype.kind == "u" and array.itemsize <= 4, what)
    return array


def _columns(gaps: np.ndarray | None, width: int) -> Columns | None:
    if gaps is None:
        return None
    ids = np.cumsum(_counts(gaps, "columns"), dtype=np.int64)
    _check(gaps[1:].all() and (ids[-1:] < width).all(), "columns")
    return Columns(ids.astype(np.int32), width)


def _finite(array: np.ndarray, what: str) -> np.ndarray:
    _check(array.dtype in (np.float32, np.float64) and np.isfinite(array).all(), what)
    return array


def _weights(arrays: Arrays, width: int) -> Weights:
    intercept, table = (
        _finite(arrays["intercept"], "intercept"),
        _finite(arrays["weights"], "weights"),
    )
    columns = _columns(arrays.get("columns"), width)
    shape = width if columns is None else len(columns), len(intercept)
    if "weight_counts" in arrays:
        indptr = offsets(_counts(arrays["weight_counts"], "weights"))
        classes = _counts(arrays["weight_classes"], "weights")
        _check(indptr[-1] == len(classes) == table.size and (classes < shape[1]).all(), "weights")
        table = sp.csr_array((table, classes.astype(np.int32), indptr.astype(np.int32)), shape)
    _check(table.shape == shape and intercept.ndim == 1, "weights")
    return Weights(table, intercept, columns)


def _featuriser(settings: dict[str, Any], arrays: Arrays, width: int) -> Featuriser:
    recipe = Recipe(**settings)
    factors = arrays.get("factors")
    featuriser = Featuriser(
        recipe, _columns(arrays.get("vocabulary"), recipe.grams.buckets), factors
    )
    _check(featuriser.width == width, "vocabulary")
    _check(factors is None or _finite(factors, "factors").shape == (width,), "factors")
    return featuriser


def _decode(metadata: dict[str, Any], arrays: Arrays) -> Model:
    """Checks all that a kernel will trust."""
    width, decision = metadata["width"], Decision(**metadata["decision"])
    _check(isinstance(width, int) and 0 <= width <= limits.LARGEST_INDEX + 1, "width")
    _check(
        0 < decision.threshold < 1 and math.isfinite(decision.scale + decision.shift), "decision"
    )
    weights = _weights(arrays, width)
    listed = metadata["classes"]
    classes = arrays["classes"] if listed is None else np.array(listed, object)
    recipe, about = metadata["recipe"], metadata["about"]
    featuriser = None if recipe is None else _featuriser(recipe, arrays, width)
    _check(all(isinstance(about.get(key, {}), dict) for key in ("options", "layout")), "about")
    about["history"] = [{**epoch, "seconds": math.nan} for epoch in about["history"]]
    model = Model(weights, classes, decision, featuriser, dict(metadata["names"]), about)
    _check(classes.shape == (2 if model.binary else weights.outputs,) and len(classes), "classes")
    return model


def load(path: Location) -> Model:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                size = sum(member.file_size for member in archive.infolist())
                _check(size <= _BEST_DEFLATE_RATIO * os.fstat(file.fileno()).st_size, "sizes")
                _check(size <= 2 * limits.LARGEST_MODEL, "sizes")
                metadata = json.loads(archive.read(_METADATA))
                if (version := metadata["version"]) <= VERSION:
                    names = [name for name in archive.namelist() if name != _METADATA]
                    arrays = {
                        name.removesuffix(".npy"): _read_array(archive, name) for name in names
                    }
                    return _decode(metadata, arrays)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib, json and NumPy each have several kinds
            file.seek(0)
            ours = _METADATA.encode() in file.read(64)
            problem = "this model is cut or damaged" if ours else "this is not a fastlr model"
            raise InputError(f"{os.fspath(path)}: {problem}") from error
    raise InputError(
        f"{os.fspath(path)}: this model has format version {version}, from a newer fastlr than "
        f"this one, which reads up to {VERSION}; upgrade fastlr"
    )
