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
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.export import standalone
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.ngrams import Ngrams
from fastlr.featurisers.table import CODED, Table
from fastlr.model.decision import KNEE
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.tree import Tree
from fastlr.model.trained import Model
from fastlr.runtime import sparse as sp
from fastlr.runtime.archive import Arrays, narrowest
from fastlr.runtime.atomic import replacing
from fastlr.spec.checks import is_plain
from fastlr.spec.limits import HASHED_FEATURES

Contents = tuple[dict[str, Any], Arrays]

_SPARE_BITS = 65 - HASHED_FEATURES.bit_length()

_CODE, _SIGNATURE = "__init__.py", b"# Written by `fastlr export`"
_DATA = re.compile(r"model-\d+\.npz")
_PARTIAL = re.compile(
    r"\.(__init__\.py|model-\d+\.npz)\.[0-9a-f]{8}\.partial"
)  # of a killed export


def _ngrams(ngrams: Ngrams, prefix: str = "") -> Contents:
    from fastlr.featurisers import tokeniser

    recipe, vocabulary = ngrams.applied_recipe, ngrams.vocabulary
    facts = {
        "grams": list(recipe.grams),
        "weighting": recipe.weighting,
        "norm_ends": ngrams.norm_ends.tolist(),
        "dropped": [pattern.pattern for pattern in tokeniser.dropped_by(recipe)],
        "stop_words": sorted(tokeniser.stop_words_of(recipe)),
        "phrases": tokeniser.phrases_by_start(recipe),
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
    facts, arrays = contents_of(model)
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
