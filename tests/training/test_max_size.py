"""A model within a size."""

import os
import pickle

import files
import numpy as np
import pytest

import fastlr
from fastlr.data.vocabulary import Subset
from fastlr.kernels.arrays import rounded_to_bits
from fastlr.parts.records import Records

SIZE = 5 << 10


def rows(count, classes, seed=0):
    """A few words tell the class, among many that do not."""
    rng, (texts, labels) = np.random.default_rng(seed), files.topics(count, classes, seed, 0.6)
    noise = (" ".join(f"n{k}" for k in own) for own in rng.integers(400, size=(count, 6)))
    return [{"label": y, "text": f"{x} {z}"} for x, y, z in zip(texts, labels, noise, strict=True)]


def as_features(row, form):
    words = {int(word[1:]) + 100 * (word[0] == "n") + 1 for word in row["text"].split()}
    return f"{row['label'][1:]} {form}" + " ".join(f"{k}:1" for k in sorted(words)) + "\n"


@pytest.mark.parametrize(
    ("kind", "classes", "flags"),
    [
        ("jsonl", 2, "--target-precision 0.8"),
        ("jsonl", 6, "--memory 1M -C 10 --tol 0.01 --ngrams 2"),
        ("jsonl", 6, "--solver online"),
        ("jsonl", 6, "--multi-class tree"),
        ("csv", 3, "--all-columns --label-separator |"),
        ("svm", 6, ""),
        ("vw", 6, ""),
    ],
)
def test_the_file_fits_and_the_cost_is_true(command, kind, classes, flags):
    for name, own in {"a": rows(1000, classes), "b": rows(1000, classes, 1)}.items():
        if kind in ("svm", "vw"):
            files.put(
                f"{name}.{kind}", "".join(as_features(x, "|f " * (kind == "vw")) for x in own)
            )
        else:
            files.write(f"{name}.{kind}", [x | {"shop": f"s{k % 9}"} for k, x in enumerate(own)])
    for name, more in {"whole": [], "small": ["--max-size", SIZE]}.items():
        result = command("train", f"a.{kind}", "-o", name, *flags.split(), *more)
        assert result.status == 0, result.err
    assert 0.8 * SIZE < os.path.getsize("small") <= SIZE < os.path.getsize("whole")
    whole, small = (command("evaluate", x, f"b.{kind}", "--json").json for x in ("whole", "small"))
    budget = command("info", "small", "--json").json["budget"]
    assert small["precision_at_1"] > whole["precision_at_1"] - 0.03
    assert budget["accuracy"] == pytest.approx(small["precision_at_1"], abs=0.03)
    assert budget["accuracy_without"] == pytest.approx(whole["precision_at_1"], abs=0.03)
    assert "with no budget" in command("info", "small").out
    assert (
        "online" not in flags
        or "--max-size" in command("update", "small", "b.jsonl", "-o", "m").err
    )


def test_in_the_library(tmp_path):
    labels, texts = zip(*(row.values() for row in rows(300, 3)), strict=True)
    model = fastlr.TextClassifier(max_size="4K").fit(texts, labels)
    model.save(path := tmp_path / "model")
    assert path.stat().st_size <= 4096 and fastlr.load(path).max_size == 4096
    for copy in fastlr.load(path), pickle.loads(pickle.dumps(model)):
        assert (copy.predict_proba(texts) == model.predict_proba(texts)).all()
    assert model.top_features(1)["c1"][0][0].strip("[ ]").startswith(("w1", "1"))
    for size in "1K", 10, "small":
        with pytest.raises(ValueError, match="no model fits"):
            fastlr.TextClassifier(max_size=size).fit(texts, labels)
    with pytest.raises(ValueError, match="partial_fit needs"):
        model.partial_fit(texts, labels)


@pytest.mark.parametrize("multi_class", ["ovr", "tree"])
@pytest.mark.parametrize("share", [0.01, 0.2, 0.9])
def test_thinning_drops_only_the_zeros(multi_class, share):
    texts, labels = files.topics(100, 5)
    classifier = fastlr.LogisticRegression(multi_class=multi_class)
    model = fastlr.TextClassifier(classifier=classifier).fit(texts, labels)._model
    batch, (features, values) = (
        model.featuriser.transform(Records.of(texts)),
        model.scorer.entries(),
    )
    kept = Subset(np.arange(0, batch.n_features, 2, dtype=np.int32), batch.n_features)
    is_kept = (np.random.default_rng(0).random(len(values)) < share) & (features % 2 == 0)
    found = model.scorer.with_weights(values * is_kept, kept).scores(kept.select(batch))
    values *= is_kept  # in the scorer itself
    assert found == pytest.approx(model.scorer.scores(batch))


def test_rounding():
    assert rounded_to_bits(np.array([0, 1.1, 1.2, -1.9, 3e-9]), 2).tolist()[:4] == [0, 1, 1.25, -2]
