"""Trees in the model file."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import reference

import fastlr
from fastlr import LogisticRegression

SAVED = Path(__file__).parents[1] / "saved"
X, y = reference.many_labels(600, 130, 400)


@pytest.mark.parametrize("pruned", [False, True])
def test_a_tree_comes_back_whole(pruned, tmp_path, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    if pruned:
        monkeypatch.setattr("fastlr.tree.learner._UNPRUNED_WEIGHTS", 0)
    model = LogisticRegression("auto", multi_class="tree", tol=1e-2, n_trees=2, beam=1).fit(X, y)
    model.save(tmp_path / "first")
    loaded = fastlr.load(tmp_path / "first")
    assert (loaded.get_params(), loaded.gap_) == (model.get_params(), model.gap_)
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict_top_k(X, 3), model.predict_top_k(X, 3))
    loaded.save(tmp_path / "again")
    loaded.fit(X, y).save(tmp_path / "refitted")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def setting(place, value):
    def change(array):
        array = array.copy()
        array.flat[place] = np.iinfo(array.dtype).max if value is None else value
        return array

    return change


ANY_ARRAY = {
    "cut": lambda array: array[:-1],
    "doubled": lambda array: np.concatenate([array, array[:1]]),
    "signed": lambda array: array.astype(np.int64),
    "a table": lambda array: array[None],
    "missing": None,
}
INTEGERS = ["levels", "labels", "node_sizes", "node_features", "weight_counts", "weight_children"]
DAMAGE = [
    *(
        (name, how, ANY_ARRAY[how])
        for name in [*INTEGERS, "intercepts", "weight_halves", "tau", "beam", "label_rows"]
        for how in ANY_ARRAY
    ),
    *((name, "too large", setting(-1, None)) for name in INTEGERS),
    ("levels", "no root", setting(0, 0)),
    ("labels", "twice", lambda array: setting(0, array[1])(array)),
    ("node_features", "twice", setting(1, 0)),
    ("weight_halves", "NaN", setting(0, 0x7FC0)),
    ("intercepts", "NaN", setting(3, np.nan)),
    ("tau", "negative", setting(0, -1)),
    ("beam", "zero", setting(0, 0)),
]


def test_a_damaged_tree_is_refused_by_load(tmp_path):
    with zipfile.ZipFile(SAVED / "v2-matrix.fastlr") as source:
        members = {name: source.read(name) for name in source.namelist()}
    for name, how, change in DAMAGE:
        with zipfile.ZipFile(tmp_path / f"{name} {how}", "w") as copy:
            for member, content in members.items():
                if member != f"{name}.npy":
                    copy.writestr(member, content)
                elif change:
                    with copy.open(member, "w") as file:
                        np.save(file, change(np.load(io.BytesIO(content))))
        with pytest.raises(ValueError, match="cut or damaged"):
            fastlr.load(tmp_path / f"{name} {how}")
