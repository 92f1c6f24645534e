"""Accuracy with few labels and with a sentence encoder, and the encoder's share of the time."""

import functools
import time

import numpy as np
import pytest
from workloads import texts

import fastlr
from fastlr.errors import InputError
from fastlr.featurise.encoder import Cache, SentenceEncoder

MINILM, DRAWS = "Xenova/all-MiniLM-L6-v2", 5
# By set and rows a class.
FLOORS = {
    ("20news", 10): 54,
    ("20news", 50): 73,
    ("reddit100", 10): 54,
    ("imdb", 50): 71,
    ("banking77", 10): 73.5,
}
FULL_FLOORS = {"banking77": 93.5, "trec6": 94.5, "sst2": 84.3}
TEST_VECTORS = Cache()


@pytest.fixture(scope="module")
def minilm():
    try:
        SentenceEncoder.named(MINILM)
    except InputError as error:
        pytest.skip(str(error))
    return MINILM


@functools.cache
def split(name, part):
    return tuple(np.array(x, object) for x in texts(name, part))


def drawn(name, each, seed):
    (X, y), rng = split(name, "train"), np.random.default_rng(seed)
    rows = [rng.permutation(np.flatnonzero(y == label))[:each] for label in np.unique(y)]
    return X[rows := rng.permutation(np.concatenate(rows))], y[rows]


def mean_accuracy(name, each, encoder=None, most=None):
    """On the test split, or on at `most` so many of its rows. The models share their vectors."""
    X, y = split(name, "test")
    rows, found = np.random.default_rng(0).permutation(len(y))[:most], []
    for seed in range(DRAWS):
        model = fastlr.TextClassifier(encoder=encoder).fit(*drawn(name, each, seed))
        model._model = model._model.with_encoder(cache=TEST_VECTORS)
        found.append(100 * model.score(X[rows], y[rows]))
    return np.mean(found)


@pytest.mark.parametrize(("name", "each"), FLOORS)
def test_few_labels(race, name, each):
    accuracy = race.ours(lambda: mean_accuracy(name, each), 1, 0)
    race.note("few labels", f"{accuracy:.2f} (floor {FLOORS[name, each]})")
    assert accuracy >= FLOORS[name, each]


@pytest.mark.parametrize(("name", "each"), FLOORS)
def test_few_labels_with_an_encoder(race, name, each, minilm):
    """Long texts are slow, so 1,500 of them stand for the test split."""
    most, floor = (None, 83) if name == "banking77" else (1500, 0)
    accuracy = race.ours(lambda: mean_accuracy(name, each, minilm, most), 1, 0)
    plain = mean_accuracy(name, each, None, most)
    race.note("few labels, with the encoder", f"{accuracy:.2f} against {plain:.2f} without")
    assert accuracy >= max(floor, plain)


@pytest.mark.parametrize("name", FULL_FLOORS)
def test_all_rows_with_an_encoder(race, name, minilm):
    (X, y), test = split(name, "train"), split(name, "test")
    plain = fastlr.TextClassifier().fit(X, y)
    fastlr.TextClassifier(encoder=minilm).fit(*drawn(name, 5, 0))  # loads the kernels
    inside, encode = [], SentenceEncoder._encoded

    def timed(self, texts):
        started = time.perf_counter()
        yield from encode(self, texts)
        inside.append(time.perf_counter() - started)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SentenceEncoder, "_encoded", timed)
        model = race.ours(lambda: fastlr.TextClassifier(encoder=minilm).fit(X, y), 1, 0)
    outside, found = 1 - sum(inside) / race.seconds, []
    for each in model, plain:
        started = time.perf_counter()
        found += 100 * each.score(*test), len(test[0]) / (time.perf_counter() - started)
    race.note(
        "all rows, with the encoder (under 20% of the time outside it)",
        f"{found[0]:.2f} (floor {FULL_FLOORS[name]}) against {found[2]:.2f}; {race.seconds:.1f} s, "
        f"{outside:.0%} outside; scores {found[1]:,.0f} texts a second against {found[3]:,.0f}",
    )
    assert found[0] >= FULL_FLOORS[name]


def test_a_language_that_the_encoder_cannot_read(race, minilm):
    """A tenth of the training rows, and of the test rows."""
    training, test = ([x[::10] for x in split("nsmc", part)] for part in ("train", "test"))
    plain = 100 * fastlr.TextClassifier().fit(*training).score(*test)
    model = race.ours(lambda: fastlr.TextClassifier(encoder=minilm).fit(*training), 1, 0)
    accuracy = 100 * model.score(*test)
    race.note("nsmc with the encoder (within 0.3)", f"{accuracy:.2f} against {plain:.2f}")
    assert accuracy >= plain - 0.3
