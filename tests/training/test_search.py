import numpy as np
import pytest
import reference

from fastlr import LogisticRegression, TextClassifier, TextVectorizer
from fastlr.choose.text import planned
from fastlr.data.vocabulary import Census
from fastlr.featurise.fitting import with_vocabulary
from fastlr.featurise.ngrams import Ngrams, TextSizes
from fastlr.settings.plan import make_plan
from fastlr.training.search import GRID


@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (4, "ovr"), (4, "multinomial")])
def test_the_choice_is_near_the_best_of_the_grid(classes, multi_class):
    X, y = reference.text_like(30_000, 2000, classes)
    train, test = (X[:6000], y[:6000]), (X[6000:], y[6000:])
    model = LogisticRegression("auto", multi_class=multi_class).fit(*train)
    best = max(
        LogisticRegression(C, multi_class=multi_class).fit(*train).score(*test) for C in GRID[6:14]
    )
    assert model.score(*test) >= best - 0.003
    np.testing.assert_array_equal(
        model.coef_, LogisticRegression(model.C_, multi_class=multi_class).fit(*train).coef_
    )


def test_noise_gets_a_strong_penalty():
    X, _ = reference.problem(400, 100)
    assert LogisticRegression("auto").fit(X, np.arange(400) % 2).C_ <= 0.01


@pytest.mark.parametrize(
    "settings", [{"C": "auto"}, {"early_stopping": True}, {"early_stopping": True, "solver": "sgd"}]
)
@pytest.mark.parametrize("counts", [(20, 20, 1), (1, 1), (2, 1, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_a_single_row_stays_in_training(settings, counts, seed):
    y = np.repeat(range(len(counts)), counts)
    model = LogisticRegression(**settings, random_state=seed).fit(np.eye(len(counts))[y] * 5, y)
    assert model.coef_[-1, -1] > 0


def test_the_weighting_of_few_texts_moves_smoothly_to_that_of_many():
    """One word, one pair and one character n-gram in a tenth of the texts, and a word in one."""

    def factors(texts):
        sizes = TextSizes(texts, 0, 50 * texts, 0)
        ngrams = planned(Ngrams(sizes=sizes), make_plan({}))
        grams = ngrams.recipe.grams
        ids = np.array([0, 1, grams.unigram_end, grams.word_end], np.int32)
        census = Census(ids, np.array([1, *[texts // 10] * 3]), texts)
        found = with_vocabulary(ngrams, census)[0].factors
        return found / found[-3]

    single, _, pair, characters = factors(100)
    assert single > 1
    assert pair < 0.5 < 1.5 < characters
    steps = np.diff([factors(texts) for texts in range(500, 4900, 10)], axis=0)
    assert np.abs(steps).max() < 0.1
    np.testing.assert_allclose(factors(4999), [0, 1, 1, 1], atol=0.05)
    np.testing.assert_allclose(factors(5000), 1)


@pytest.mark.parametrize("multi_class", ["ovr", "multinomial"])
def test_a_fit_goes_on_from_its_trial_where_weights_outnumber_nonzeros(multi_class):
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=600)
    texts = [" ".join(f"w{k}" for k in rng.integers(400, size=12) + 60 * label) for label in y]
    linear = LogisticRegression("auto", multi_class=multi_class, solver="sdca", max_iter=50)
    model = TextClassifier(TextVectorizer(), linear).fit(texts, y)
    assert model.gap_ <= 1e-4
