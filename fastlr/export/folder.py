"""Writing the folder: `standalone.py`, and one file with the model's facts and arrays.

Each is replaced by a rename, the data first. The code names the data file that it can read, so at
every moment the folder is the whole of the earlier export or the whole of the new one.
"""

import contextlib
import json
import keyword
import re
import shutil
import warnings
import zipfile
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.export import standalone
from fastlr.featurise.featuriser import Exported
from fastlr.featurise.scripts import BLANK, DIGITS, LETTER_WEIGHT, RANGES, SCRIPTS, SYMBOLS
from fastlr.model.decision import KNEE
from fastlr.model.flat import Flat
from fastlr.model.trained import Model
from fastlr.model.tree import Tree
from fastlr.runtime import archive
from fastlr.runtime import sparse as sp
from fastlr.runtime.archive import Arrays
from fastlr.runtime.atomic import replacing
from fastlr.settings.checks import is_plain

_CODE, _SIGNATURE = "__init__.py", b"# Written by `fastlr export`"
_DATA = re.compile(r"model-\d+\.npz")
# What a killed export leaves behind.
_PARTIAL = re.compile(r"\.(__init__\.py|model-\d+\.npz)\.[0-9a-f]{8}\.partial")


def _scripts(model: Model) -> dict[str, object] | None:
    """Return what it takes to tell that a text is like none in training."""
    if model.schema.scripts is None:
        return None
    weights = {DIGITS: 1, SYMBOLS: 1, BLANK: 0}
    return {
        "known": [name in model.schema.scripts for name in SCRIPTS],
        "weights": [weights.get(k, LETTER_WEIGHT) for k in range(len(SCRIPTS))],
        "ranges": RANGES,
        "blank": BLANK,
    }


def _flat_weights(flat: Flat) -> Exported:
    arrays = {"intercept": flat.intercept.astype(np.float64), "weights": flat.table}
    if sp.issparse(table := flat.table):
        indptr, outputs = table.indptr.astype(np.int64), archive.narrowest(table.indices)
        arrays |= {"weights": table.data, "indptr": indptr, "outputs": outputs}
    return {"tree": None}, arrays | ({} if flat.subset is None else {"columns": flat.subset.ids})


def _tree_weights(tree: Tree) -> Exported:
    """Export one sparse table, with an output for each slot of each tree."""
    shape, (features, counts, children, values) = tree.shape, tree.weights
    slots = shape.nodes + shape.labels
    firsts = np.add.outer(np.arange(tree.trees) * slots, shape.first_children[:-1]).ravel()
    outputs = np.repeat(np.repeat(firsts, tree.node_sizes), counts) + children
    places = outputs, np.repeat(features, counts)
    table = sp.coo_array((values, places), (tree.trees * slots, tree.width))
    arrays = {
        **_flat_weights(Flat.from_coef(table, tree.intercepts.ravel()))[1],
        "labels": tree.labels,
        "corrections": -tree.tau * tree.log_rows,
        "first_children": shape.first_children,
        "parents": shape.parents,
    }
    return {"tree": {"levels": shape.levels, "beam": tree.beam}}, arrays


def _contents(model: Model) -> tuple[dict[str, Any], Arrays]:
    """Return the model as the plain facts and arrays that `standalone` reads."""
    (taken, learnt), scorer = model.featuriser.exported(), model.scorer
    scoring, weights = (
        _tree_weights(scorer) if isinstance(scorer, Tree) else _flat_weights(model.flat)
    )
    classes = model.classes
    objects = classes if classes.dtype.hasobject else ()
    listed = [x.item() if isinstance(x, np.generic) else x for x in objects]
    if odd := [label for label in listed if not is_plain(label) or isinstance(label, list)]:
        raise InputError(f"cannot export a label of type {type(odd[0]).__name__}")
    facts = {
        "input": {"kind": model.featuriser.kind, "names": model.schema.feature_names, **taken},
        "rounded": model.featuriser.is_rounded,
        **scoring,
        "decision": {**vars(model.decision), "knee": KNEE},
        "classes": listed,
        "scripts": _scripts(model),
    }
    return facts, learnt | weights | ({} if classes.dtype.hasobject else {"classes": classes})


def _is_ours(path: Path) -> bool:
    if path.name == "__pycache__":
        return path.is_dir()
    if path.is_symlink() or not path.is_file():
        return False
    if _DATA.fullmatch(path.name):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return "facts.npy" in archive.namelist()
        return (path.parent / _CODE).exists()  # damaged, and the code is judged by itself
    with path.open("rb") as file:
        is_code = path.name == _CODE and file.read(len(_SIGNATURE)) == _SIGNATURE
    return is_code or bool(_PARTIAL.fullmatch(path.name))


def _check(folder: Path) -> None:
    if not folder.exists():
        if not folder.parent.is_dir():
            raise InputError(f"{folder}: the folder {folder.parent} does not exist")
    elif not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder, or a file that ends in .onnx")
    elif other := next((path for path in sorted(folder.iterdir()) if not _is_ours(path)), None):
        raise InputError(
            f"{folder} holds {other.name!r}, which no export wrote; name a new or empty folder"
        )


def write_folder(model: Model, folder: Path) -> None:
    _check(folder)
    facts, arrays = _contents(model)
    arrays["facts"] = np.frombuffer(json.dumps(facts, default=np.generic.item).encode(), np.uint8)
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        with replacing(folder / _CODE) as code:
            code.write(resources.files(__package__).joinpath("standalone.py").read_bytes())
            code.flush()  # a full disk shows before anything is replaced
            with replacing(folder / standalone.DATA) as data:
                np.savez(data, **arrays)  # type: ignore[arg-type]
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    for path in folder.iterdir():
        if path.name != standalone.DATA and (
            _DATA.fullmatch(path.name) or _PARTIAL.fullmatch(path.name)
        ):
            path.unlink()
    if not (name := folder.resolve().name).isidentifier() or keyword.iskeyword(name):
        message = f"`import` cannot spell the name {name!r}"
        warnings.warn(f"{message}; rename the folder, or use importlib.import_module", stacklevel=2)
