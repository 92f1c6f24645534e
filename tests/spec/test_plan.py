import math

import numpy as np
import pytest
import reference

import fastlr
from fastlr import LogisticRegression, Perceptron, TextClassifier, TextVectorizer
from fastlr.settings.plan import make_plan


def test_defaults_follow_the_kind_of_input():
    matrix, text = make_plan({}), make_plan({}).with_text_defaults()
    assert (matrix.options.C, matrix.most_weights(20)) == (1, None)
    assert (text.options.C, text.most_weights(20), text.recipe) == ("auto", 6_000_000, None)
    assert make_plan({"C": 1.0, "max_weights": 9}).with_text_defaults().most_weights(20) == 9
    assert math.inf == make_plan({"perceptron": True}).with_text_defaults().options.C
    assert make_plan({"memory": "1.5GB"}).memory == 3 << 29


def test_a_seed_may_be_drawn():
    given = ({"random_state": np.random.RandomState(1)} for _ in range(2))
    assert len({make_plan(settings).options.random_state for settings in given}) == 1
    assert make_plan({"random_state": None}).options.random_state >= 0


def test_only_the_command_calls_the_perceptron_a_solver(command):
    with pytest.raises(ValueError, match="solver must be one of"):
        LogisticRegression(solver="perceptron").fit([[0], [1]], [0, 1])
    result = command("train", "rows", "-o", "m", "--solver", "perceptron", "-C", "2")
    assert "perceptron has no C" in result.err


@pytest.mark.parametrize(
    ("name", "flags", "estimator"),
    [
        ("text", "", None),
        ("text", "--solver perceptron --no-average", Perceptron(average=False)),
        (
            "text",
            "--ngrams 1 -C 2",
            TextClassifier(TextVectorizer(ngrams=1), LogisticRegression(2.0)),
        ),
        ("svmlight", "", None),
        ("svmlight", "-C auto --seed 4", LogisticRegression("auto", random_state=4)),
    ],
)
def test_both_front_ends_save_the_same_bytes(name, flags, estimator, command, tmp_path):
    rows = zip(*reference.labelled_texts(30), strict=True)
    (tmp_path / "text").write_text("".join(f"__label__{y} {x}\n" for x, y in rows), "utf-8")
    (tmp_path / "svmlight").write_text("1 1:1\n0 2:1\n1 1:2 2:1\n" * 9)
    assert command("train", name, "-o", "command", *flags.split()).status == 0
    fastlr.fit_files(name, estimator).save("library")
    assert (tmp_path / "command").read_bytes() == (tmp_path / "library").read_bytes()
