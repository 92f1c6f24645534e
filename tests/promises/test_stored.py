"""What users stored with a release opens, whole, and gives the answers that it gave."""

import json
import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
import released

import fastlr

RELEASES = {
    path.parent: json.loads(path.read_text())
    for path in sorted((Path(__file__).parents[1] / "saved").glob("*/answers.json"))
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def each(group):
    cases = [
        pytest.param(folder, name, expected, id=f"{folder.name}-{name}")
        for folder, answers in RELEASES.items()
        for name, expected in answers.get(group, {}).items()
    ]
    return pytest.mark.parametrize(("folder", "name", "expected"), cases)


def assert_holds(found, expected, place="", tolerance=1e-6):
    """A later release may add keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, item in expected.items():
            assert_holds(found[key], item, f"{place}.{key}", tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for k, item in enumerate(expected):
            assert_holds(found[k], item, f"{place}[{k}]", tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, tolerance, tolerance, nan_ok=True), place
    else:
        assert (type(found), found) == (type(expected), expected), place


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@each("models")
def test_models(folder, name, expected, tmp_path):
    kind, answers = expected
    model = fastlr.load(folder / f"{name}.fastlr")
    assert_holds(released.answers(model, kind), answers)
    model.save(tmp_path / "again")
    assert_holds(released.answers(fastlr.load(tmp_path / "again"), kind), answers)


@each("pickles")
def test_pickles(folder, name, expected):
    kind, answers = expected
    model = unpickled(folder, name)
    assert_holds(released.answers(model, kind), answers)
    assert_holds(released.answers(pickle.loads(pickle.dumps(model)), kind), answers)


@each("finished")
def test_a_half_finished_partial_fit_goes_on(folder, name, expected):
    model = unpickled(folder, name)
    again = pickle.loads(pickle.dumps(model))
    for copy in model, again:
        assert_holds(released.finished(copy), expected, tolerance=1e-4)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_other_pickles(folder):
    kind, answers = RELEASES[folder]["pickles"]["pipeline"]
    for mode in None, "r":
        assert_holds(released.answers(joblib.load(folder / "pipeline.joblib", mode), kind), answers)
    unfitted = unpickled(folder, "unfitted")
    assert unfitted.fit(["warm", "dull"], [1, 0]).predict(["warm"]) == [1]
    assert unpickled(folder, "explanation").label == "food"
    if (folder / "prediction.pickle").exists():
        assert np.asarray(unpickled(folder, "prediction")).shape == (4, 3)


@each("keys")
def test_reports_keep_their_keys(folder, name, expected, monkeypatch):
    monkeypatch.chdir(folder)
    assert set(expected) <= released.run(name)[0].keys()


@each("commands")
def test_the_commands_print_the_same_keys_and_values(folder, name, expected, monkeypatch):
    monkeypatch.chdir(folder)
    found = released.command_answers(f"{name}.fastlr", released.COMMANDS[name].split()[0])
    assert_holds(found, expected)
    for command in "predict", "top":
        assert list(found[command][0]) == list(expected[command][0])


@each("checkpoints")
def test_a_checkpoint_goes_on(folder, name, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "rows.svm", ".")
    shutil.copytree(folder / f"checkpoint-{name}", "saved")
    writes, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: writes.append(replace(*paths).name))
    released.run(released.checkpointed(name, "saved"))
    assert writes.count("wave-0.npz") == 3  # of six epochs
    coef = fastlr.load("m").coef_
    if name != "sdca":
        assert_holds(released.plain(coef), expected, tolerance=1e-4)
        return
    # Its steps may change from release to release, but it must not lose the three epochs.
    optimum = fastlr.LogisticRegression(tol=1e-9).fit(*fastlr.load_svmlight("rows.svm")).coef_
    assert np.linalg.norm(coef - optimum) < 1.5 * np.linalg.norm(expected["array"] - optimum)


def test_a_model_with_what_version_2_adds_for_reading(command):
    path = Path(__file__).parents[1] / "saved" / "v2-reading.fastlr"
    Path("rows").write_text('text,urgent,spam\n"\\"icing\\"",0,1\nrye,1,0\n')
    assert command("evaluate", path, "rows", "--json").json["accuracy"] == 1
    assert fastlr.load(path).vectorizer_.tokenize("don't go") == ["go"]
