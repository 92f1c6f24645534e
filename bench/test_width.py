"""Wide tables: thousands of columns of numbers, and hundreds of texts."""

import numpy as np
import pandas as pd
import processes
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from timing import best_time
from workloads import SCRATCH

ROWS, TELLING = 5000, 20  # columns


def written(name, make):
    if not (path := SCRATCH / f"{name}.csv").exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        make().to_csv(partial := path.with_suffix(".partial"), index=False)
        partial.rename(path)
    return path


def numbers(columns, seed=0):
    """The label is a noisy sum of a few of them."""

    def make():
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(ROWS, columns)).round(4)
        y = X[:, :TELLING].sum(axis=1) > rng.logistic(size=ROWS)
        return pd.DataFrame(X).add_prefix("x").assign(label=y.astype(int))

    return written(f"numbers-{columns}-{seed}", make)


def texts(columns):
    """Six words in each, by Zipf's law. The label shifts those of three columns."""

    def make():
        rng, words = np.random.default_rng(0), np.array([f"w{k}" for k in range(3001)])
        y = rng.integers(2, size=ROWS)
        ranks = (3000 ** rng.random((columns, ROWS, 6))).astype(int)
        ranks[:3] -= y[:, None]
        cells = {f"t{k}": list(map(" ".join, words[own])) for k, own in enumerate(ranks)}
        return pd.DataFrame(cells).assign(label=y)

    return written(f"texts-{columns}", make)


def train(path, model, *flags):
    return processes.train(path, "-o", model, "--all-columns", *flags)


def test_two_thousand_numbers(race, tmp_path):
    path, test = numbers(2000), pd.read_csv(numbers(2000, 1))
    race.ours(lambda: train(path, tmp_path / "model"), rounds=2)
    ours = processes.report("evaluate", tmp_path / "model", numbers(2000, 1))["accuracy"]

    def peer(trees):
        rows = pd.read_csv(path)
        return HistGradientBoostingClassifier(max_iter=trees).fit(rows.iloc[:, :-1], rows["label"])

    # It gets the fewest trees that match our accuracy.
    stages = peer(100).staged_predict(test.iloc[:, :-1])
    curve = np.array([np.mean(stage == test["label"]) for stage in stages])
    trees = int(np.argmax(curve >= min(ours, curve.max()))) + 1
    name = f"gradient boosting, {trees} trees; {ours:.1%} against {curve[trees - 1]:.1%}"
    race.against(
        "2,000 numbers", 1, name, lambda: peer(trees), lambda *_: ours >= curve[trees - 1] - 0.005
    )
    seconds = best_time(lambda: peer(100)).seconds
    race.note("the same peer on its defaults", f"{curve[-1]:.1%} in {seconds:.1f} s")


@pytest.mark.parametrize(("table", "few"), [(numbers, 500), (texts, 30)], ids=["numbers", "texts"])
def test_ten_times_the_columns(race, tmp_path, table, few):
    narrow, wide, flags = table(few), table(10 * few), ("--ngrams", 2) * (table is texts)
    peak = race.ours(lambda: train(wide, tmp_path / "model", *flags), rounds=1)
    seconds, smaller = best_time(lambda: train(narrow, tmp_path / "model", *flags))
    race.note(
        "ten times the columns (target: at most 11 times the time and memory)",
        f"{race.seconds:.1f} s and {peak:.0f} MiB, against {seconds:.1f} s and {smaller:.0f} MiB",
    )
    assert race.seconds <= 11 * seconds and peak <= 11 * smaller


@pytest.mark.parametrize(("table", "columns"), [(numbers, 2000), (texts, 100), (texts, 300)])
def test_within_a_budget(race, tmp_path, table, columns):
    path, model = table(columns), tmp_path / "model"
    peak = race.ours(lambda: train(path, model, "--memory", "128M"), rounds=1)
    race.note("--memory 128M (target: 400 MB more)", f"{race.seconds:.1f} s, {peak:.0f} MiB")
    assert peak * 2**20 <= (128 << 20) + 400e6
