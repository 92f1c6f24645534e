import copy
import enum
import fractions
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import reference

import fastlr
from fastlr import LogisticRegression, Perceptron, TextClassifier, TextVectorizer
from fastlr.estimators.legacy import ALIASES

X, y = reference.problem(classes=3)
TEXTS, LABELS = reference.labelled_texts(30)


class Colour(enum.StrEnum):
    RED, GREEN, BLUE = "red", "green", "blue"


def named_by(model):
    names = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module.partition(".")[0], name))
            return super().find_class(module, name)

    Watcher(io.BytesIO(pickle.dumps(model))).load()
    return {name for package, name in names if package == "fastlr"}


def test_a_pickle_names_only_estimators():
    assert named_by(LogisticRegression(max_weights=9).fit(X, y)) == {"LogisticRegression"}
    assert named_by(Perceptron().partial_fit(X, y)) == {"Perceptron"}
    assert named_by(TextClassifier().fit(TEXTS, LABELS)) == {"TextClassifier"}
    assert named_by(TextVectorizer().fit(TEXTS)) == {"TextVectorizer"}


def test_what_the_model_file_cannot_hold_comes_back():
    colours = np.fromiter(Colour, object)[y]
    model = LogisticRegression(fractions.Fraction(1, 2), class_weight={Colour.RED: 2}, n_jobs=1)
    model.fit(X, colours).note = "mine"
    for again in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert {type(label) for label in again.predict(X)} == {Colour}
        assert (again.history_, again.note) == (model.history_, "mine")
        assert again.get_params() == model.get_params()


def test_weights_that_were_edited_stay_so_and_can_be_edited_again():
    model = LogisticRegression().fit(X, y)
    model.coef_[0] = 0
    model.intercept_[2] = -np.inf
    again = pickle.loads(pickle.dumps(model))
    assert not again.predict_proba(X)[:, 2].any()
    again.coef_[1:] = 0
    assert not again.coef_.any()
    assert model.coef_[1].any()


@pytest.mark.parametrize("path", ALIASES)
def test_no_real_module_takes_a_name_that_old_pickles_need(path):
    place = Path(fastlr.__file__).parents[1].joinpath(*path.split("."))
    assert not place.with_suffix(".py").exists()
    assert not (place / "__init__.py").exists()
