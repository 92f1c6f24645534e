"""The text estimators among scikit-learn, pandas, polars and Arrow."""

import pickle
from dataclasses import replace

import files
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import estimator_checks

import fastlr
from fastlr import DataWarning, LogisticRegression, TextClassifier, TextVectorizer
from fastlr.features import ClassFrequencies, LexiconFeatures

pytestmark = pytest.mark.usefixtures("one_fold")

TEXTS, LABELS = map(list, reference.labelled_texts())
FLAGS = np.array([[label == name for name in sorted(set(LABELS))] + [0] for label in LABELS], int)
COLUMNS = {
    "pandas": pd.Series,
    "pandas objects": lambda x: pd.Series(x, dtype=object),
    "pandas frame": lambda x: pd.DataFrame({"a": x}, index=range(5, 5 + len(x))),
    "polars": pl.Series,
    "polars frame": lambda x: pl.DataFrame({"a": x}),
    "arrow": lambda x: pa.chunked_array([pa.array(x)[:3], pa.array(x)[3:]]),
    "arrow table": lambda x: pa.table({"a": x}),
}


def quick(**settings):
    return TextClassifier(TextVectorizer(ngrams=1), LogisticRegression(10, **settings))


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("y", [LABELS, [[label, "all"] for label in LABELS]], ids=["one", "lists"])
def test_any_column_is_a_list(column, y):
    made, texts = COLUMNS[column], [None, *TEXTS[1:]]
    expected = quick().fit(["", *TEXTS[1:]], y)
    with pytest.warns(DataWarning, match="1 texts are missing"):
        model = quick().fit(made(texts), made(y))
    np.testing.assert_array_equal(model.predict_proba(made(TEXTS)), expected.predict_proba(TEXTS))
    assert model.score(made(TEXTS), made(y)) == expected.score(TEXTS, y) > 0.9


@pytest.mark.parametrize("column", COLUMNS)
def test_every_column_has_the_same_limit_on_length(column, monkeypatch):
    monkeypatch.setattr("fastlr.settings.limits.LONGEST_LINE", 9)
    vectorizer, made = TextVectorizer(weighting="count"), COLUMNS[column]
    assert vectorizer.transform(made(["é" * 9] * 4)).shape[0] == 4
    with pytest.raises(ValueError, match="row 3 is longer"):
        vectorizer.transform(made(["a", "b", "c", "d" * 10]))


def test_a_weight_is_a_repeated_row():
    counts = TextVectorizer(weighting="count")  # idf would count the rows
    model = TextClassifier(counts, LogisticRegression(tol=1e-8, solver="newton"))
    weights = np.arange(len(TEXTS)) % 4
    weighted = clone(model).fit(TEXTS, LABELS, weights)
    repeated = clone(model).fit(np.repeat(TEXTS, weights), np.repeat(LABELS, weights))
    scores = (each.decision_function(TEXTS) for each in (weighted, repeated))
    np.testing.assert_allclose(*scores, atol=2e-3)


def test_rows_of_no_weight_leave_no_trace():
    junk = TextClassifier().fit(
        TEXTS + ["zzz"] * 9, LABELS + LABELS[:9], [1] * len(TEXTS) + [0] * 9
    )
    expected = TextClassifier().fit(TEXTS, LABELS)
    np.testing.assert_allclose(junk.predict_proba(TEXTS), expected.predict_proba(TEXTS))
    with pytest.raises(ValueError, match="all sample weights are zero"):
        quick().fit(TEXTS, LABELS, np.zeros(len(TEXTS)))


def test_nested_parameters_need_no_halves():
    grid = {"classifier__C": [1e-4, 10], "vectorizer__ngrams": [1]}
    search = GridSearchCV(TextClassifier(), grid, cv=2, error_score="raise").fit(TEXTS, LABELS)
    assert search.best_params_["classifier__C"] == search.best_estimator_.C_
    assert TextClassifier().set_params(classifier__class_weight="balanced").classifier.C == "auto"


@pytest.mark.parametrize("made", [np.array, pd.DataFrame, np.ndarray.tolist])
@pytest.mark.filterwarnings("ignore:took each list")
def test_a_matrix_of_flags(made, tmp_path):
    y = made(FLAGS)
    assert (
        cross_val_score(quick(), TEXTS, y, scoring="f1_micro", cv=2, error_score="raise").min()
        > 0.9
    )
    quick().fit(TEXTS, y).save(tmp_path / "m")
    model = fastlr.load(tmp_path / "m")
    predicted = model.predict(TEXTS)
    assert predicted == [np.flatnonzero(row).tolist() for row in FLAGS]
    np.testing.assert_array_equal(np.asarray(pickle.loads(pickle.dumps(predicted))), FLAGS)
    assert model.score(TEXTS, y) == model.score(TEXTS, predicted) == 1


def test_lists_of_flags_are_said_aloud():
    with pytest.warns(DataWarning, match=f"each of {FLAGS.shape[1]} labels"):
        quick().fit(TEXTS, FLAGS.tolist())


def test_labels_match_across_types(tmp_path):
    data = [row | {"label": k % 2} for k, row in enumerate(files.rows())]
    model = fastlr.fit_files(files.write(tmp_path / "a.csv", data), quick())
    assert model.classes_.tolist() == ["0", "1"] and model.score(["rye", "icing"], [0, 1]) == 1
    X, y = reference.problem()
    cases = (y == 1, {1: 3}), (y, {True: 3}), (y, {1: 3})
    fits = [LogisticRegression(class_weight=weight).fit(X, y).coef_ for y, weight in cases]
    assert (fits[0] == fits[2]).all() and (fits[1] == fits[2]).all()
    assert len(quick().fit(["a", "b", "c"], ["é", "e\u0301", "x"]).classes_) == 2


@pytest.mark.parametrize("weighting", ["tfidf", "count"])
def test_feature_names(weighting):
    vectorizer = pickle.loads(
        pickle.dumps(
            TextVectorizer(weighting=weighting).fit(["So funny", "so funny!", "so funny?"])
        )
    )
    names, row = vectorizer.get_feature_names_out(), vectorizer.transform(["so funny"])
    assert sorted(names[row.indices]) == ["funny", "so", "so funny"]
    assert len(set(names)) == row.shape[1]
    table = ColumnTransformer([("t", vectorizer, "a")]).fit(pd.DataFrame({"a": ["so funny"]}))
    assert "t__funny" in table.get_feature_names_out()


def test_a_column_with_no_spelling_is_named_by_its_bucket():
    assert TextVectorizer(weighting="count", n_features=8).get_feature_names_out()[5] == "#5"


def test_a_stop_word_may_be_several_tokens(tmp_path):
    vectorizer = TextVectorizer(stop_words=["don't", "New York", "new"])
    assert vectorizer.tokenize("I DON’T don a new york t") == ["i", "don", "a", "t"]
    model = TextClassifier(vectorizer, LogisticRegression()).fit(["don t", "a"], ["x", "y"])
    model.save(tmp_path / "m")
    assert fastlr.load(tmp_path / "m").vectorizer_.transform(["don't"]).nnz == 0

    # As the first release would have stored it.
    featuriser = replace(model._model.featuriser, drops_phrases=False)
    model._adopt(replace(model._model, featuriser=featuriser)).save(tmp_path / "old")
    old = pickle.loads(pickle.dumps(fastlr.load(tmp_path / "old"))).vectorizer_
    assert old.transform(["don't"]).nnz == 2 and old.tokenize("don't") == ["don", "'", "t"]


def as_words(X):
    """scikit-learn's checks make numbers. Each becomes a word that says its column and its size."""
    if getattr(np.asarray(X), "ndim", 0) != 2:
        return X
    rows = np.asarray(X, float)
    return [
        " ".join(f"c{j}v{round(2 * x)}".replace("-", "m") for j, x in enumerate(row))
        for row in rows
    ]


class OnWords(TextClassifier):
    def fit(self, X, y, sample_weight=None):
        return super().fit(as_words(X), y, sample_weight)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = False, True
        return tags

    def partial_fit(self, X, y, classes=None, sample_weight=None):
        # scikit-learn calls it after fit, whose solver cannot go on.
        vars(self).pop("_model", None)
        return super().partial_fit(as_words(X), y, classes, sample_weight)

    def _scoring(self, X):
        return super()._scoring(as_words(X))


GENERAL = """
    estimator_cloneable estimator_repr no_attributes_set_in_init get_params_invariance
    set_params parameters_default_constructible do_not_raise_errors_in_init_or_set_params
    valid_tag_types mixin_order estimator_tags_renamed
"""
ON_ROWS = """
    estimators_fit_returns_self estimators_overwrite_params dont_overwrite_parameters
    dict_unchanged estimators_unfitted estimators_pickle fit_idempotent fit_check_is_fitted
    fit_score_takes_y methods_sample_order_invariance methods_subset_invariance
    pipeline_consistency classifiers_classes classifiers_one_label classifiers_regression_target
    decision_proba_consistency requires_y_none supervised_y_no_nan sample_weights_list
    sample_weights_shape sample_weights_not_overwritten sample_weights_pandas_series
    sample_weights_not_an_array classifiers_one_label_sample_weights
    classifiers_multilabel_output_format_predict_proba
    classifiers_multilabel_output_format_decision_function classifier_data_not_an_array
    readonly_memmap_input
"""


@pytest.mark.parametrize("check", GENERAL.split())
@pytest.mark.parametrize(
    "estimator", [TextClassifier(), TextVectorizer(), ClassFrequencies(), LexiconFeatures((), ())]
)
def test_general_conformance(check, estimator):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, estimator)


@pytest.mark.parametrize("check", ON_ROWS.split())
@pytest.mark.filterwarnings("ignore")
def test_conformance_on_rows(check):
    getattr(estimator_checks, f"check_{check}")("OnWords", OnWords())
