import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import reference

import fastlr
from fastlr import LogisticRegression, Perceptron, TextClassifier, TextVectorizer

SAVED = Path(__file__).parents[1] / "saved"
X, y = reference.problem(classes=3)
TEXTS, LABELS = reference.labelled_texts()


@pytest.mark.parametrize(
    ("model", "data", "labels"),
    [
        (LogisticRegression(2, class_weight={0: 2.0}), X, y),
        (
            LogisticRegression(np.inf, multi_class="multinomial"),
            X.astype(np.float32),
            np.array(list("abc"))[y],
        ),
        (LogisticRegression(max_weights=20), X, np.eye(3)[y]),
        (LogisticRegression(), X, np.array(["2020", "2021", "2022"], "datetime64[Y]")[y]),
        (Perceptron(max_iter=3), X, y == 0),
        (TextClassifier(), TEXTS, LABELS),
        (TextClassifier(), TEXTS, [[label, "all"] for label in LABELS]),
        (
            TextClassifier(TextVectorizer(weighting="count", stop_words=["the"]), Perceptron()),
            TEXTS,
            LABELS,
        ),
    ],
)
def test_a_model_comes_back_whole_and_saves_to_the_same_bytes(model, data, labels, tmp_path):
    model.fit(data, labels).save(tmp_path / "first")
    loaded = fastlr.load(tmp_path / "first")
    assert type(loaded) is type(model)
    assert loaded.classes_.dtype == model.classes_.dtype
    assert (loaded.n_iter_, loaded.C_) == (model.n_iter_, model.C_)
    np.testing.assert_array_equal(loaded.gap_, model.gap_)
    np.testing.assert_array_equal(loaded.decision_function(data), model.decision_function(data))
    loaded.save(tmp_path / "again")
    loaded.fit(data, labels).save(tmp_path / "refitted")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("name", ["v1-text", "v1-matrix", "v2-text", "v2-matrix", "v3-budget"])
def test_models_of_every_format_version_still_open(name):
    expected = json.loads((SAVED / "expected.json").read_text("utf-8"))[name]
    model = fastlr.load(SAVED / f"{name}.fastlr")
    assert model.classes_.tolist() == expected["classes"]
    np.testing.assert_allclose(
        model.predict_proba(expected["rows"]), expected["probabilities"], rtol=1e-5
    )


def test_other_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("fastlr.json", '{"version": 99}')
    np.savez(tmp_path / "other.npz", weights=np.zeros(3))
    (tmp_path / "text").write_text("1 1:1")
    for name, message in {
        "newer": "version 99.*upgrade",
        "other.npz": "not a fastlr",
        "text": "not a fastlr",
    }.items():
        with pytest.raises(ValueError, match=message):
            fastlr.load(tmp_path / name)


def edited(path, change, name="v1-text"):
    """A saved model whose metadata was changed by hand, so that its checksums hold."""
    with zipfile.ZipFile(SAVED / f"{name}.fastlr") as source, zipfile.ZipFile(path, "w") as copy:
        members = {name: source.read(name) for name in source.namelist()}
        metadata = json.loads(members["fastlr.json"])
        change(metadata)
        for name, content in {**members, "fastlr.json": json.dumps(metadata)}.items():
            copy.writestr(name, content)
    return path


def test_a_model_predicts_without_the_account_of_its_training(tmp_path):
    bare = fastlr.load(edited(tmp_path / "bare", lambda m: m.update(about={"history": []})))
    whole = fastlr.load(SAVED / "v1-text.fastlr")
    np.testing.assert_array_equal(bare.predict_proba(TEXTS), whole.predict_proba(TEXTS))


@pytest.mark.parametrize(
    "fields",
    [
        {"recipe": []},
        {"about": {"history": [], "options": 1}},
        {"about": {"history": [], "layout": "csv"}},
    ],
)
def test_metadata_of_the_wrong_shape_is_refused(fields, tmp_path):
    with pytest.raises(ValueError, match="damaged"):
        fastlr.load(edited(tmp_path / "model", lambda metadata: metadata.update(fields)))


def places(value, path=()):
    """The path to each value inside JSON, taking two items of a list for all."""
    inside = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value[:2]) if isinstance(value, list) else inside:
        yield (*path, key), item
        yield from places(item, (*path, key))


def setting(path, value):
    def change(metadata):
        for key in path[:-1]:
            metadata = metadata[key]
        metadata[path[-1]] = value

    return change


@pytest.mark.parametrize("name", ["command-csv", "command-svmlight", "frame"])
def test_an_edited_value_is_refused_by_load_or_does_no_harm(name, command):
    folder = SAVED / "7b2e3e3"
    with zipfile.ZipFile(folder / f"{name}.fastlr") as source:
        metadata = json.loads(source.read("fastlr.json"))
    for path, _ in places(metadata):
        for value in {"a": 1}, [[[]]], "x", None:
            edited("m", setting(path, value), f"{folder.name}/{name}")
            try:
                model = fastlr.load("m")
            except ValueError as error:
                assert str(error).startswith("m: this model is cut or damaged"), (path, value)
                continue
            assert not isinstance(value, dict | list), path
            model.save("again")
            assert command("info", "m").status == command("explain", "m").status == 0, path


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("about", "options", "class_weight"), [1], "about.options.class_weight must be a list of"),
        (("about", "options", "C"), -1, "C must be a positive number"),
        (("about", "layout"), {"page": 1}, "about.layout has the unknown key 'page'"),
        (("about", "rows"), True, "about.rows must be a whole number or null"),
        (("about", "history"), [{"epoch": 1}], "about.history lacks the key 'loss'"),
        (("decision", "scale"), -1, "bad decision"),
        (("classes",), ["a", 1, "b"], "bad classes"),
        (("scorer",), "scorer", "no scorer of the kind 'scorer'"),
        (("featuriser",), "..os", "no featuriser of the kind '..os'"),
    ],
)
def test_a_refusal_names_the_value(path, value, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fastlr.load(edited(tmp_path / "model", setting(path, value)))


def test_a_model_without_its_factors_is_refused(tmp_path):
    with (
        zipfile.ZipFile(SAVED / "v1-text.fastlr") as source,
        zipfile.ZipFile(tmp_path / "model", "w") as copy,
    ):
        for name in sorted(set(source.namelist()) - {"factors.npy"}, key=source.namelist().index):
            copy.writestr(name, source.read(name))
    with pytest.raises(ValueError, match="damaged"):
        fastlr.load(tmp_path / "model")


def test_weights_that_are_not_finite_are_refused(tmp_path):
    model = LogisticRegression().fit(X, y)
    model.coef_[0, 0] = np.nan
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="damaged: bad weights"):
        fastlr.load(tmp_path / "model")
