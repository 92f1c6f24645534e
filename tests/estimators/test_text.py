import pickle
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import reference
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import fastlr
from fastlr import LogisticRegression, Perceptron, TextClassifier, TextVectorizer
from fastlr.features import ClassFrequencies, LexiconFeatures

TEXTS, LABELS = reference.labelled_texts()


@pytest.fixture(scope="module")
def model():
    return TextClassifier().fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("आधुनिक मानक हिन्दी", ["आधुनिक", "मानक", "हिन्दी"]),
        ("café CAFÉ " + unicodedata.normalize("NFD", "café"), ["café"] * 3),
        ("我爱NLP。", ["我", "爱", "nlp", "。"]),
        ("ที่นี่", ["ที่", "นี่"]),
        ("ok👍🏽👨‍👩‍👧🇩🇪🇫🇷", ["ok", "👍🏽", "👨‍👩‍👧", "🇩🇪", "🇫🇷"]),
        ("Don’t  STOP!", ["don", "'", "t", "stop", "!"]),
        ("", []),
    ],
)
def test_tokens(text, tokens):
    assert TextVectorizer().tokenize(text) == tokens


def test_tweet_cleaning():
    vectorizer = TextVectorizer(
        drop_handles=True, drop_urls=True, stop_words="english", stem="english"
    )
    tweet = "@alice and @bob are tuning a GREAT AI model at https://example.org!!!"
    assert vectorizer.tokenize(tweet) == ["tune", "great", "ai", "model"]
    X = vectorizer.fit_transform([tweet, "tuned great AI models"])
    assert (X[0] != X[1]).nnz == 0


@pytest.mark.parametrize("min_df", [1, 3])
def test_tfidf_is_scikit_learns_up_to_the_order_of_columns(min_df):
    theirs = TfidfVectorizer(
        ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True, min_df=min_df
    )
    expected, X = theirs.fit_transform(TEXTS), TextVectorizer(min_df=min_df).fit_transform(TEXTS)
    assert X.shape == expected.shape
    np.testing.assert_allclose((X @ X.T).toarray(), (expected @ expected.T).toarray(), atol=1e-6)


def test_counts_presence_and_naive_bayes():
    def values(weighting):
        vectorizer = TextVectorizer(ngrams=1, weighting=weighting, norm=None)
        return vectorizer.fit(["a a b", "b c", "a"], [1, 0, 1]).transform(["a a b"]).data

    assert values("count").tolist() == [2, 1]
    assert values("binary").tolist() == [1, 1]
    assert values("nb") == pytest.approx(np.abs(np.log([(3 / 6) / (1 / 5), (2 / 6) / (2 / 5)])))


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        pd.Series,
        iter,
        pd.DataFrame,
        lambda texts: pa.chunked_array([["x"], texts], pa.large_string())[1:],
    ],
)
def test_containers(form):
    vectorizer = TextVectorizer(weighting="count")
    assert (vectorizer.transform(form(TEXTS)) != vectorizer.transform(TEXTS)).nnz == 0


def test_what_is_not_a_list_of_texts_is_refused(model):
    with pytest.raises(ValueError, match="row 1 is 7"):
        model.predict(["a", 7])
    with pytest.raises(ValueError, match="list of texts"):
        model.predict("one text")


def test_it_learns_and_is_a_citizen(model):
    texts, labels = reference.labelled_texts(seed=1)
    assert model.score(texts, labels) == 1
    assert len(model.predict(["", "zzz qqq"])) == 2
    assert model.predict_proba([]).shape == (0, 3)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(texts), model.predict_proba(texts)
    )
    assert (
        make_pipeline(TextVectorizer(), LogisticRegression())
        .fit(TEXTS, LABELS)
        .score(texts, labels)
        > 0.9
    )
    assert (
        TextClassifier(TextVectorizer(weighting="binary"), Perceptron())
        .fit(TEXTS, LABELS)
        .score(texts, labels)
        > 0.9
    )


def test_the_rule_for_features():
    def chosen(texts):
        return TextClassifier().fit(texts, LABELS).vectorizer_.char_ngrams

    assert chosen(TEXTS) == (2, 5)
    assert chosen([text * 12 for text in TEXTS]) is None
    assert chosen(["".join(chr(0x4E00 + ord(c)) for c in text) for text in TEXTS]) == (1, 3)


def test_probabilities_are_calibrated_under_label_noise():
    def noisy(seed):
        texts, labels = reference.labelled_texts(4000, seed)
        rng = np.random.default_rng(seed)
        return texts, np.where(rng.random(4000) < 0.3, rng.permutation(labels), labels)

    model, test = TextClassifier().fit(*noisy(0)), noisy(1)
    assert model.predict_proba(test[0]).max(axis=1).mean() == pytest.approx(
        model.score(*test), abs=0.03
    )


@pytest.mark.parametrize("labels", [LABELS, [label == "food" for label in LABELS]])
def test_explanations_are_words_that_add_up(labels):
    model = TextClassifier(TextVectorizer()).fit(TEXTS, labels)
    assert {word for word, _ in model.top_features(3)[labels[0]]} <= {
        "bread",
        "café",
        "soup",
        "tasty",
        "oven",
    }
    for text in "the CAFÉ was tasty", "we saw a goal", "":
        explanation = model.explain(text)
        assert explanation.label == model.predict([text])[0]
        assert sum(share for _, share in explanation.contributions) == pytest.approx(
            explanation.score
        )
        assert explanation.probability == pytest.approx(model.predict_proba([text]).max())
    assert {"café", "was tasty"} <= dict(model.explain("the CAFÉ was tasty").contributions).keys()


def test_character_ngrams_are_spelled_in_brackets(model):
    assert {"soup", "[ sou]", "[up ]"} <= dict(model.explain("soup").contributions).keys()


def test_multilabel():
    labels = [
        [label] + ["happy"] * ("good" in text) for text, label in zip(TEXTS, LABELS, strict=True)
    ]
    model = TextClassifier().fit(TEXTS, labels)
    assert [set(found) for found in model.predict(["good soup and bread", "the team goal"])] == [
        {"food", "happy"},
        {"sport"},
    ]
    assert model.score(TEXTS, labels) > 0.95


@pytest.mark.parametrize("texts", [["a", "b"], ["", ""]])
def test_two_rows_train(texts):
    assert TextClassifier().fit(texts, [0, 1]).predict_proba(texts).sum() == pytest.approx(2)


def test_lexicon_features(tmp_path):
    (tmp_path / "negative").write_text("; a comment\n\nhokey\nSecond-rate\n")
    features = LexiconFeatures(["great", "nice"], tmp_path / "negative")
    X = features.fit_transform(
        ["It's hokey, second-rate: no GREAT fun for me or you!", "nothing", ""]
    )
    np.testing.assert_allclose(X, [[1, 2, 1, 2, 1, np.log(10)], [0] * 6, [0] * 6])


def test_the_published_lexicon(real_file):
    features = LexiconFeatures(real_file("positive-words.txt"), real_file("negative-words.txt"))
    assert features.fit_transform(["an enjoyable, nice but dull film"])[0, :2].tolist() == [2, 1]


def test_class_frequencies():
    tweets = [
        "I am happy because I am learning NLP",
        "I am happy",
        "I am sad, I am not learning NLP",
        "I am sad",
    ]
    features = ClassFrequencies().fit(tweets, [1, 1, 0, 0])
    assert features.classes_.tolist() == [1, 0]
    assert features.transform([tweets[2], "unseen"]).tolist() == [[8, 11], [0, 0]]
    assert (
        make_pipeline(ClassFrequencies(), LogisticRegression())
        .fit(TEXTS, LABELS)
        .score(TEXTS, LABELS)
        > 0.9
    )


def test_a_wrapped_perceptron_claims_no_probabilities():
    for wrapper in fastlr.TextClassifier, fastlr.TableClassifier:
        assert hasattr(wrapper(), "predict_proba")
        assert not hasattr(wrapper(classifier=fastlr.Perceptron()), "predict_proba")
